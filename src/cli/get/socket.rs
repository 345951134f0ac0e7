//! Copies an object from the descriptors that the node lends.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use http::{Method, header};
use indicatif::ProgressBar;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};

use crate::api::control;
use crate::cli::exec::trust;
use crate::origin::{OriginRequest, Payload, S3Client, SigningScope};
use crate::s3::loan::{self, MAX_UNLENT_BYTES, Opening, Piece};
use crate::s3::{HeadersExt, Target, batch, encode_path, range_header, sigv4};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the node tries for one block.
const TIMEOUT: Duration = Duration::from_secs(180);
const MAX_UNCLAIMED: usize = 64;

pub struct Socket {
    path: PathBuf,
    /// The process at the endpoint. The socket refuses a request that names another.
    node: String,
}

/// What is still to be read with GETs.
pub struct Rest {
    pub version: Opening,
    pub ranges: Vec<Range<u64>>,
}

impl Socket {
    /// `None` if there is none, or the endpoint is not a nearside that lends.
    pub async fn find(path: PathBuf, client: &S3Client, bucket: &str) -> Option<Self> {
        path.exists().then_some(())?;
        let probe = OriginRequest::new(Method::POST, &Target::object(bucket, "").with(control::PARAMETER, batch::CALL));
        let empty = Payload::Bytes(serde_json::to_vec(&batch::Batch::default()).ok()?.into());
        let reply = tokio::time::timeout(PROBE_TIMEOUT, client.call(&probe, empty)).await.ok()?.ok()?;
        Some(Self { path, node: reply.headers().text(batch::NODE)?.to_owned() })
    }

    pub async fn request(&self, client: &S3Client, object: &Target) -> anyhow::Result<Vec<u8>> {
        // The range bounds what the node sends if it does not lend.
        let open = OriginRequest::new(Method::GET, &object.clone().with(control::PARAMETER, loan::CALL))
            .with_header(header::RANGE, range_header(&(0..MAX_UNLENT_BYTES)))
            .with_header(batch::NODE, &self.node);
        let credentials = client.signer.credentials().await?;
        let path = format!("/{}/{}", object.bucket, object.key);
        let scope = SigningScope {
            scheme: "http",
            host: &client.origin.endpoint.authority,
            path: &encode_path(&path),
            region: &client.origin.region_of(&object.bucket),
            service: "s3",
            credentials: credentials.as_deref(),
        };
        let signed = scope.seal(&open, sigv4::EMPTY_SHA256)?;
        let mut head = format!("GET {}?{} HTTP/1.1\r\n", scope.path, open.target.query.canonical()).into_bytes();
        for (name, value) in signed.headers() {
            head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        head.extend(format!("connection: upgrade\r\nupgrade: {}\r\n\r\n", loan::PROTOCOL).as_bytes());
        Ok(head)
    }

    /// Blocks. `None` if nothing was lent; GETs will then find out why. An error is the copy's.
    pub fn copy(&self, request: &[u8], to: &File, bar: &ProgressBar) -> io::Result<Option<Rest>> {
        let Ok(Some((mut reply, version))) = self.open(request) else { return Ok(None) };
        let (mut offset, mut ranges) = (0, Vec::new());
        while offset < version.size {
            let Ok(Piece { length, lent }) = Piece::read(&mut reply, version.size - offset) else {
                ranges.push(offset..version.size);
                break;
            };
            match lent.then(|| reply.get_mut().files.pop_front()).flatten() {
                Some(block) => copy_block(block, length, to, offset).map(|()| bar.inc(length))?,
                None => ranges.push(offset..offset + length),
            }
            offset += length;
        }
        Ok(Some(Rest { version, ranges }))
    }

    fn open(&self, request: &[u8]) -> anyhow::Result<Option<(BufReader<Receiver>, Opening)>> {
        let mut stream = UnixStream::connect(&self.path)?;
        // The request holds a session token, and the reply is taken for the object.
        if !trust::is_own_user(rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw()) {
            trust::check_path(&self.path)?;
        }
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.write_all(request)?;
        let mut reply = BufReader::new(Receiver { stream, files: VecDeque::new() });
        Ok(Opening::read(&mut reply)?.map(|version| (reply, version)))
    }
}

/// Between two files the standard library uses `copy_file_range`, which reflinks where it can, or else `sendfile`.
fn copy_block(block: File, length: u64, mut to: &File, offset: u64) -> io::Result<()> {
    to.seek(SeekFrom::Start(offset))?;
    let copied = io::copy(&mut block.take(length), &mut to)?;
    if copied == length { Ok(()) } else { Err(io::Error::other("the node lent a block that is too short")) }
}

struct Receiver {
    stream: UnixStream,
    files: VecDeque<File>,
}

impl Read for Receiver {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let received =
            rustix::net::recvmsg(&self.stream, &mut [IoSliceMut::new(buffer)], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.files.extend(descriptors.map(File::from));
            }
        }
        // After a lost descriptor, the next would be taken for its block.
        if received.flags.contains(ReturnFlags::CTRUNC) || self.files.len() > MAX_UNCLAIMED {
            return Err(io::Error::other("a descriptor was lost"));
        }
        Ok(received.bytes)
    }
}

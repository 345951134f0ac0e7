//! The batch read: `POST /BUCKET?x-nearside=read`. `docs/python.md` describes it.
//!
//! Its reply is a row of frames, as is a peer's to a bundle. A frame is a line of JSON, and the bytes that it announces.

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use http::HeaderName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::s3::error::S3Error;
use crate::s3::stream::ByteStream;
use crate::s3::target::Target;

pub const CALL: &str = "read";
pub const CONTENT_TYPE: &str = "application/x-nearside-batch";
/// Names the process that answered, so that a client can tell whether a socket is the same node's.
pub const NODE: HeaderName = HeaderName::from_static("x-nearside-node");
pub const MAX_OBJECTS: usize = 1000;
pub const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_FIELD_BYTES: usize = 1024;
const MAX_LINE_BYTES: usize = 128 << 10;

/// A field that is not known may be a condition, so it is refused.
#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    pub objects: Vec<Wanted>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    pub key: String,
    pub range: Option<String>,
    pub if_match: Option<String>,
    pub version_id: Option<String>,
}

impl Batch {
    pub fn parse(body: &[u8]) -> Result<Self, S3Error> {
        let invalid = |cause: String| S3Error::bad_request("InvalidRequest", format!("The batch {cause}."));
        let batch: Self = serde_json::from_slice(body).map_err(|error| invalid(format!("is not valid: {error}")))?;
        if batch.objects.len() > MAX_OBJECTS {
            return Err(invalid(format!("has {} objects, and may have {MAX_OBJECTS}", batch.objects.len())));
        }
        let is_odd = |field: &String| field.len() > MAX_FIELD_BYTES || field.contains(char::is_control);
        for (index, Wanted { key, range, if_match, version_id }) in batch.objects.iter().enumerate() {
            // A GET without a key would be a listing.
            if key.is_empty() {
                return Err(invalid(format!("has an empty key at index {index}")));
            }
            if [range, if_match, version_id].into_iter().flatten().any(is_odd) {
                let fault = format!("a control character or over {MAX_FIELD_BYTES} bytes");
                return Err(invalid(format!("has {fault} in the range, if_match or version_id at index {index}")));
            }
            // They become headers.
            if [range, if_match].into_iter().flatten().any(|field| !field.is_ascii()) {
                return Err(invalid(format!("has a range or if_match that is not ASCII at index {index}")));
            }
        }
        Ok(batch)
    }
}

impl Wanted {
    pub fn target(&self, bucket: &str) -> Target {
        Target::object(bucket, &self.key).with_version(self.version_id.as_deref())
    }
}

/// The line before an object's bytes, or before its error's document.
#[derive(Serialize)]
pub struct ObjectHead<'a> {
    pub status: u16,
    pub length: u64,
    /// Of the whole object.
    pub size: Option<u64>,
    pub etag: Option<&'a str>,
    /// In Unix seconds.
    pub last_modified: Option<u64>,
    pub version_id: Option<&'a str>,
    pub source: Option<&'a str>,
}

pub struct FrameReader {
    body: ByteStream,
    unread: Bytes,
}

impl FrameReader {
    pub fn new(body: ByteStream) -> Self {
        Self { body: body.fuse().boxed(), unread: Bytes::new() }
    }

    /// `None` at the end of the reply.
    pub async fn head<T: DeserializeOwned>(&mut self) -> Result<Option<T>, S3Error> {
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            if !self.fill().await? {
                return if line.is_empty() { Ok(None) } else { Err(broken("ends within a line")) };
            }
            let count = memchr::memchr(b'\n', &self.unread).map_or(self.unread.len(), |end| end + 1);
            if line.len() + count > MAX_LINE_BYTES {
                return Err(broken("has a line that is too long"));
            }
            line.extend_from_slice(&self.unread.split_to(count));
        }
        serde_json::from_slice(&line).map(Some).map_err(|_| broken("has a line that is not understood"))
    }

    /// Copies them, so that they do not pin the connection's buffer.
    pub async fn bytes(&mut self, length: u64, limit: usize) -> Result<Bytes, S3Error> {
        let length = usize::try_from(length).ok().filter(|length| *length <= limit);
        let length = length.ok_or_else(|| broken("has a frame that is too long"))?;
        let mut bytes = BytesMut::with_capacity(length);
        while bytes.len() < length {
            if !self.fill().await? {
                return Err(broken("ends within a frame"));
            }
            bytes.extend_from_slice(&self.unread.split_to(self.unread.len().min(length - bytes.len())));
        }
        Ok(bytes.freeze())
    }

    async fn fill(&mut self) -> Result<bool, S3Error> {
        while self.unread.is_empty() {
            let Some(piece) = self.body.next().await else { return Ok(false) };
            self.unread = piece?;
        }
        Ok(true)
    }
}

fn broken(fault: &str) -> S3Error {
    S3Error::unavailable(format!("The reply {fault}."))
}

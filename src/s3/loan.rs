//! What the node's Unix socket says when it lends an object's blocks. `docs/python.md` describes it.

use std::io::{self, BufRead, Read};

use http::{HeaderMap, header};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::s3::condition::same_etag;
use crate::s3::date;
use crate::s3::headers::{CACHE_SOURCE, HeadersExt, version_in};

pub const CALL: &str = "open";
pub const PROTOCOL: &str = "nearside-blocks";
/// An object up to this size may share its file with others, and so is sent as bytes.
pub const MAX_UNLENT_BYTES: u64 = 1 << 20;
const MAX_LINE_BYTES: u64 = 16 << 10;
const MAX_HEADERS: usize = 512;

/// The first line after the reply's head, which names the version.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Opening {
    pub size: u64,
    pub etag: String,
    /// In Unix seconds.
    pub last_modified: Option<u64>,
    pub version_id: Option<String>,
}

/// A line for each block, in order. If it is lent, its descriptor comes with the line.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Piece {
    pub length: u64,
    pub lent: bool,
}

/// A pending write has neither, as it gets others when it reaches the origin.
pub fn date_and_version_id(reply: &HeaderMap) -> (Option<u64>, Option<&str>) {
    match reply.text(CACHE_SOURCE) {
        Some("staged") => (None, None),
        _ => (date::last_modified(reply), version_in(reply)),
    }
}

impl Opening {
    pub fn of(size: u64, reply: &HeaderMap) -> Self {
        let (etag, (last_modified, id)) = (reply.text(header::ETAG).unwrap_or_default(), date_and_version_id(reply));
        Self { size, etag: etag.to_owned(), last_modified, version_id: id.map(str::to_owned) }
    }

    /// Whether `If-Match` can name it.
    pub fn has_strong_etag(&self) -> bool {
        !self.etag.trim_matches('"').is_empty() && !self.etag.starts_with("W/")
    }

    /// The date and the version id count where both sides state them.
    pub fn matches(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
            one.zip(other).is_none_or(|(one, other)| one == other)
        }
        self.size == other.size
            && same_etag(&self.etag, &other.etag)
            && agree(self.last_modified, other.last_modified)
            && agree(self.version_id.as_ref(), other.version_id.as_ref())
    }

    /// `None` if the node has answered as it would a GET.
    pub fn read(reply: &mut impl BufRead) -> io::Result<Option<Self>> {
        if !line(reply)?.starts_with(b"HTTP/1.1 101 ") {
            return Ok(None);
        }
        for _ in 0..MAX_HEADERS {
            if line(reply)? == b"\r\n" {
                return message(reply).map(Some);
            }
        }
        Err(broken("too many headers"))
    }
}

impl Piece {
    /// `left` is how much of the object has not been announced.
    pub fn read(reply: &mut impl BufRead, left: u64) -> io::Result<Self> {
        let piece: Self = message(reply)?;
        if (1..=left).contains(&piece.length) { Ok(piece) } else { Err(broken("a block outside the object")) }
    }
}

fn message<T: DeserializeOwned>(reply: &mut impl BufRead) -> io::Result<T> {
    serde_json::from_slice(&line(reply)?).map_err(|_| broken("a line that is not understood"))
}

fn line(reply: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reply.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") { Ok(line) } else { Err(broken("a line without an end")) }
}

fn broken(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the node's socket sent {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_date_or_version_id_is_another_version() {
        let with = |more: &str| message::<Opening>(&mut format!("{{\"size\":9,\"etag\":\"e\"{more}}}\n").as_bytes());
        let version = with(r#","last_modified":1,"version_id":"a""#).unwrap();
        assert!(version.matches(&version) && version.matches(&with("").unwrap()));
        assert!(!version.matches(&with(r#","last_modified":2"#).unwrap()));
        assert!(!version.matches(&with(r#","version_id":"b""#).unwrap()));
    }
}

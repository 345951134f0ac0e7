//! What the node's Unix socket says when it lends an object's blocks. `docs/python.md` describes it.

use std::io::{self, BufRead, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const CALL: &str = "open";
pub const PROTOCOL: &str = "nearside-blocks";
/// An object up to this size may share its file with others, and so is sent as bytes.
pub const MAX_UNLENT_BYTES: u64 = 1 << 20;
const MAX_LINE_BYTES: u64 = 16 << 10;
const MAX_HEADERS: usize = 512;

/// The first line after the reply's head.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Opening {
    pub size: u64,
    pub etag: String,
}

/// A line for each block, in order. If it is lent, its descriptor comes with the line.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Piece {
    pub length: u64,
    pub lent: bool,
}

impl Opening {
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

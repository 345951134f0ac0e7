//! A file of signed requests, each with the reply that it must get. Numbers are big-endian.
//!
//! ```text
//! { status (u16) | Content-Length (u64) | request's length (u16) | request }
//! ```

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};

#[derive(Default)]
pub struct Request {
    pub bytes: Vec<u8>,
    pub status: u16,
    pub content_length: u64,
}

impl Request {
    pub fn body_len(&self) -> u64 {
        if self.bytes.starts_with(b"HEAD ") { 0 } else { self.content_length }
    }

    /// For errors. The other lines hold credentials.
    pub fn first_line(&self) -> String {
        String::from_utf8_lossy(&self.bytes).lines().next().unwrap_or_default().to_owned()
    }
}

/// Read as it is sent, since a million requests take hundreds of megabytes.
pub struct Requests {
    file: BufReader<File>,
    repeats: bool,
}

impl Requests {
    pub fn open(path: &Path, offset: u64, repeats: bool) -> Result<Self> {
        let mut file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(file.metadata()?.len() > 0, "{} holds no request", path.display());
        file.seek(SeekFrom::Start(offset))?;
        Ok(Self { file: BufReader::with_capacity(64 << 10, file), repeats })
    }

    /// `false` if none is left.
    pub fn read_next(&mut self, request: &mut Request) -> Result<bool> {
        if self.file.fill_buf()?.is_empty() {
            if !self.repeats {
                return Ok(false);
            }
            self.file.rewind()?;
        }
        request.status = u16::from_be_bytes(self.field()?);
        request.content_length = u64::from_be_bytes(self.field()?);
        request.bytes.resize(u16::from_be_bytes(self.field()?).into(), 0);
        self.file.read_exact(&mut request.bytes).context("the file ends inside a request")?;
        Ok(true)
    }

    /// Of the next request.
    pub fn offset(&mut self) -> Result<u64> {
        Ok(self.file.stream_position()?)
    }

    fn field<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes).context("the file ends inside a request")?;
        Ok(bytes)
    }
}

//! Reading and replacing the label of a checked file. These calls block.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use crate::disk::checked::FileError;
use crate::disk::marks::{Marks, Reading};
use crate::disk::trailer::{CHUNK_BYTES, Trailer, last_chunk, trailer_len};

pub struct Labelled {
    trailer: Trailer,
    pub written_at: SystemTime,
    _reading: Reading,
}

impl Labelled {
    /// The file must hold `len` bytes of data, which are not read.
    pub fn read(path: &Path, len: u64) -> Result<Self, FileError> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let mut bytes = vec![0; trailer_len(len, metadata.len()).ok_or(FileError::Damaged("its length is wrong"))?];
        let _reading = Marks::of(&file, len, CHUNK_BYTES).begin_read(last_chunk(len)..metadata.len());
        file.read_exact_at(&mut bytes, len)?;
        let trailer = Trailer::decode(&bytes, metadata.len()).map_err(FileError::Damaged)?;
        Ok(Self { trailer, written_at: metadata.modified()?, _reading })
    }

    pub fn label(&self) -> &[u8] {
        &self.trailer.label
    }

    /// The data stays as it is, as sockets may hold its pages. A crash in between leaves a file that fails its checks.
    pub fn replace(self, path: &Path, label: Vec<u8>) -> io::Result<()> {
        let (file, len) = (File::options().write(true).open(path)?, self.trailer.data_len);
        let bytes = Trailer { label, ..self.trailer }.encode();
        file.write_all_at(&bytes, len)?;
        file.set_len(len + bytes.len() as u64)
    }
}

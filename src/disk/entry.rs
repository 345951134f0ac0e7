//! A checked file's bytes as one entry among many in a larger file.
//!
//! An entry that leaves by `splice` must share no page with another, whose read would bring that page in unchecked.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use rustix::io::Errno;

use crate::disk::checked::{CheckedFile, FileError, Span};
use crate::disk::engine::SCRATCH_BYTES;
use crate::disk::marks::Marks;
use crate::disk::pages;
use crate::disk::trailer::{CHUNK_BYTES, Trailer, checksum, last_chunk, stored_size};
use crate::disk::trust::TrustedFile;
use crate::faults;

pub struct Entry {
    pub source: Arc<TrustedFile>,
    pub offset: u64,
    /// Of its data.
    pub len: u64,
    pub label_len: usize,
}

/// The data, with its trailer.
pub fn encode(pieces: &[impl AsRef<[u8]>], label: &[u8]) -> Vec<u8> {
    let len: usize = pieces.iter().map(|piece| piece.as_ref().len()).sum();
    let mut data = Vec::with_capacity(stored_size(len as u64, label.len()) as usize);
    pieces.iter().for_each(|piece| data.extend_from_slice(piece.as_ref()));
    let sums = data.chunks(CHUNK_BYTES as usize).map(checksum).collect();
    data.extend(Trailer { data_len: data.len() as u64, sums, label: label.to_vec() }.encode());
    data
}

/// The checked data, and the label, of all the bytes of a checked file with `len` bytes of data.
pub fn decode(mut bytes: Vec<u8>, len: u64) -> Result<(Vec<u8>, Vec<u8>), FileError> {
    let (data, trailer) = bytes.split_at_checked(len as usize).ok_or(FileError::Damaged("it is too short"))?;
    let trailer = Trailer::decode(trailer, bytes.len() as u64).map_err(FileError::Damaged)?;
    if !data.chunks(CHUNK_BYTES as usize).map(checksum).eq(trailer.sums) && !faults::is_on("mutant_no_checksum") {
        return Err(FileError::Damaged("its data fails its checksum"));
    }
    bytes.truncate(len as usize);
    Ok((bytes, trailer.label))
}

/// The same of a checked file of its own. It blocks.
pub fn read_file(path: &Path, len: u64) -> Result<(Vec<u8>, Vec<u8>), FileError> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let _reading = Marks::of(&file, len, CHUNK_BYTES).begin_read(0..len);
    file.read_to_end(&mut bytes)?;
    decode(bytes, len)
}

const FOREIGN: FileError = FileError::Damaged("it holds something else");

impl Entry {
    pub fn end(&self) -> u64 {
        self.offset + stored_size(self.len, self.label_len)
    }

    /// `bytes` are from `encode`. It blocks, and the entry must lie beyond all others.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if faults::is_on("disk_full") {
            return Err(Errno::NOSPC.into());
        }
        self.source.extend(|file| file.write_all_at(bytes, self.offset))?;
        self.source.marks.set(&(self.offset..self.offset + self.len));
        Ok(())
    }

    /// The checked data and the label. It blocks.
    pub fn read_blocking(&self) -> Result<(Vec<u8>, Vec<u8>), FileError> {
        let mut bytes = vec![0; (self.end() - self.offset) as usize];
        let _reading = self.source.marks.begin_read(self.offset..self.end());
        self.source.file.read_exact_at(&mut bytes, self.offset)?;
        decode(bytes, self.len)
    }

    /// The checked data. Only for an entry that never leaves by `splice`.
    pub async fn read(&self, label: &[u8]) -> Result<Bytes, FileError> {
        let len = (self.end() - self.offset) as usize;
        self.own_data(self.source.disk.read(&self.source.file, self.offset, vec![0; len], len).await?, label)
    }

    /// The same without a wait for the disk. `None` also if anything is wrong; `read` then says what.
    pub fn read_resident(&self, label: &[u8]) -> Option<Bytes> {
        self.own_data(self.source.read_resident(self.offset..self.end())?, label).ok()
    }

    fn own_data(&self, bytes: Vec<u8>, label: &[u8]) -> Result<Bytes, FileError> {
        let (data, found) = decode(bytes, self.len)?;
        if found == label { Ok(data.into()) } else { Err(FOREIGN) }
    }

    /// One read brings the trailer and as much of the data before it as a buffer holds.
    pub async fn open(self, label: &[u8]) -> Result<Arc<CheckedFile>, FileError> {
        let (source, stored) = (&self.source, self.end() - self.offset);
        let start = stored.saturating_sub(SCRATCH_BYTES as u64).next_multiple_of(CHUNK_BYTES);
        let (buffer, _slot) = source.disk.borrow_scratch().await?;
        source.is_unchanged();
        let (stamp, len) = (source.stamp(), (stored - start) as usize);
        let (buffer, reading) = source.read(self.offset + start..self.end(), buffer).await?;
        let (data, trailer) = buffer[..len].split_at((self.len - start) as usize);
        let file = self.checked_file(trailer, label)?;
        file.check_read(&reading, start, data, stamp)?;
        source.disk.return_scratch(buffer);
        Ok(file)
    }

    /// The same if all of the entry is in the page cache.
    pub fn open_resident(&self, label: &[u8]) -> Option<Arc<CheckedFile>> {
        pages::are_resident(&self.source.file, &(self.offset..self.end())).then_some(())?;
        let reading = self.source.marks.begin_read(self.offset + last_chunk(self.len)..self.end());
        let (trailer, was_resident) = pages::watch(|| self.source.read_resident(self.offset + self.len..self.end()));
        let file = self.checked_file(&trailer?, label).ok()?;
        if was_resident {
            reading.note_resident();
        }
        Some(file)
    }

    /// A range of its data, if that is checked and in the page cache.
    pub fn trusted_span(&self, label: &[u8], range: Range<u64>) -> Option<Span> {
        let trusted_at = Instant::now();
        self.open_resident(label)?.resident_span(range, trusted_at)
    }

    fn checked_file(&self, trailer: &[u8], label: &[u8]) -> Result<Arc<CheckedFile>, FileError> {
        let trailer = Trailer::decode(trailer, self.end() - self.offset).map_err(FileError::Damaged)?;
        if trailer.label != label {
            return Err(FOREIGN);
        }
        Ok(CheckedFile::within(self.source.clone(), self.offset, self.len, trailer.sums.into_iter()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_longer_or_shorter_entry_is_read() {
        let stored = encode(&["some ", "data"], b"key");
        assert_eq!(decode(stored.clone(), 9).unwrap(), (b"some data".to_vec(), b"key".to_vec()));
        let flipped = |at: usize| [&stored[..at], &[stored[at] ^ 1], &stored[at + 1..]].concat();
        let damaged = (0..stored.len()).flat_map(|at| [flipped(at), stored[..at].to_vec()]);
        for bytes in damaged.chain([[&stored[..], &[0]].concat()]) {
            assert!(decode(bytes, 9).is_err());
        }
    }
}

//! Writes a checked file. What is written can be read before the file is whole.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use crate::disk::checked::CheckedFile;
use crate::disk::direct::DirectWriter;
use crate::disk::engine::Disk;
use crate::disk::trailer::{CHUNK_BYTES, Trailer};

pub struct CheckedWriter {
    file: Arc<CheckedFile>,
    written: u64,
    open_chunk: Digest,
    /// What the last page holds so far.
    open_page: Bytes,
    /// Set by `bypass_page_cache`.
    direct: Option<DirectWriter>,
}

impl CheckedWriter {
    /// Creates a new file for exactly `len` bytes. Space is never reused in place, as sockets may still hold its pages.
    pub async fn create(disk: &Arc<Disk>, path: PathBuf, len: u64) -> io::Result<Self> {
        let sums = std::iter::repeat_n(0, len.div_ceil(CHUNK_BYTES) as usize);
        let file = CheckedFile::new(disk, Arc::new(disk.create(path).await?), len, sums);
        let open_chunk = Digest::new(CrcAlgorithm::Crc32Iscsi);
        Ok(Self { file, written: 0, open_chunk, open_page: Bytes::new(), direct: None })
    }

    /// For a file that is not read until it is sealed. See `DirectWriter`; a later call may report a write's error.
    pub fn bypass_page_cache(&mut self) {
        self.direct = Some(DirectWriter::new(&self.file.source.disk, &self.file.source.file));
    }

    pub fn file(&self) -> &Arc<CheckedFile> {
        &self.file
    }

    /// How many bytes from the start have their checksums, and so can be read.
    pub fn readable(&self) -> u64 {
        if self.written == self.file.len() { self.written } else { self.written / CHUNK_BYTES * CHUNK_BYTES }
    }

    /// After an error the writer is of no more use.
    pub async fn append(&mut self, pieces: Vec<Bytes>) -> io::Result<()> {
        if self.written + pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() > self.file.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "more data came than was announced"));
        }
        match &mut self.direct {
            Some(direct) => direct.write(self.written, pieces.clone()).await?,
            None => self.write(&pieces).await?,
        }
        for piece in &pieces {
            let mut rest = &piece[..];
            while !rest.is_empty() {
                let chunk = self.written / CHUNK_BYTES;
                let room = (CHUNK_BYTES - self.written % CHUNK_BYTES) as usize;
                let (now, later) = rest.split_at(room.min(rest.len()));
                self.open_chunk.update(now);
                self.written += now.len() as u64;
                if now.len() == room || self.written == self.file.len() {
                    self.file.sums[chunk as usize].store(self.open_chunk.finalize_reset() as u32, SeqCst);
                    self.file.source.marks.set(&(chunk * CHUNK_BYTES..self.written));
                }
                rest = later;
            }
        }
        Ok(())
    }

    /// Writes the trailer, without syncing.
    pub async fn seal(mut self, label: &[u8]) -> io::Result<Arc<CheckedFile>> {
        if self.written != self.file.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "less data came than was announced"));
        }
        if let Some(direct) = self.direct.take() {
            direct.finish().await?;
        }
        let sums = self.file.sums.iter().map(|sum| sum.load(SeqCst)).collect();
        let trailer = Trailer { data_len: self.written, sums, label: label.to_vec() }.encode();
        self.write(&[trailer.into()]).await?;
        Ok(self.file)
    }

    /// Begins with the page that the last write ended in. Had the kernel dropped it, it would come back unchecked.
    async fn write(&mut self, pieces: &[Bytes]) -> io::Result<()> {
        let start = self.written - self.open_page.len() as u64;
        let pieces = [&[std::mem::take(&mut self.open_page)], pieces].concat();
        let end = start as usize + pieces.iter().map(Bytes::len).sum::<usize>();
        let mut open_page = vec![0; (end % rustix::param::page_size()).min(end - start as usize)];
        let mut rest = &mut open_page[..];
        for piece in pieces.iter().rev() {
            let (earlier, own) = rest.split_at_mut(rest.len().saturating_sub(piece.len()));
            own.copy_from_slice(&piece[piece.len() - own.len()..]);
            rest = earlier;
        }
        self.open_page = open_page.into();
        self.file.source.disk.write(&self.file.source.file, start, pieces).await
    }
}

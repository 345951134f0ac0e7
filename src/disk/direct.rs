//! Writes that bypass the page cache (`O_DIRECT`), for data that is synced at once and read much later.
//!
//! The kernel then has no pages to clear, fill and write back, and a checkpoint pushes no cached block out of memory.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use tokio::task::JoinHandle;

use crate::disk::engine::Disk;
use crate::faults;

/// Of a piece's address, its length and its offset in the file.
pub const DIRECT_ALIGNMENT: usize = 4096;

/// Keeps one write in flight while its caller gathers the next. From the first write that is not aligned, or that the
/// file system refuses, the rest go through the page cache.
pub struct DirectWriter {
    disk: Arc<Disk>,
    file: Arc<File>,
    is_direct: bool,
    /// Gives whether the file is still direct.
    in_flight: Option<JoinHandle<io::Result<bool>>>,
}

fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    let mut flags = fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, is_direct);
    Ok(fcntl_setfl(file, flags)?)
}

impl DirectWriter {
    pub fn new(disk: &Arc<Disk>, file: &Arc<File>) -> Self {
        Self { disk: disk.clone(), file: file.clone(), is_direct: set_direct(file, true).is_ok(), in_flight: None }
    }

    /// Waits for the write before this one, and gives its error.
    pub async fn write(&mut self, offset: u64, pieces: Vec<Bytes>) -> io::Result<()> {
        self.settle().await?;
        let (disk, file, is_direct) = (self.disk.clone(), self.file.clone(), self.is_direct);
        // A task, so that the write needs no polling by a caller that waits for a slow client.
        self.in_flight = Some(tokio::spawn(async move {
            if is_direct {
                let numbers = pieces.iter().flat_map(|piece| [piece.as_ptr().addr(), piece.len()]);
                if numbers.chain([offset as usize]).all(|number| number.is_multiple_of(DIRECT_ALIGNMENT)) {
                    let written = match faults::is_on("direct_io_refused") {
                        true => Err(io::ErrorKind::InvalidInput.into()),
                        false => disk.write(&file, offset, pieces.clone()).await,
                    };
                    // A device may need a larger alignment.
                    if !written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
                        return written.map(|()| true);
                    }
                }
                set_direct(&file, false)?;
            }
            disk.write(&file, offset, pieces).await.map(|()| false)
        }));
        Ok(())
    }

    /// Waits for the last write, and leaves the file as an ordinary one. It still has to be synced.
    pub async fn finish(mut self) -> io::Result<()> {
        self.settle().await?;
        if self.is_direct { set_direct(&self.file, false) } else { Ok(()) }
    }

    async fn settle(&mut self) -> io::Result<()> {
        if let Some(write) = self.in_flight.take() {
            self.is_direct = write.await.map_err(io::Error::other)??;
        }
        Ok(())
    }
}

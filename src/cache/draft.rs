//! A block's reserved space, and the way of its bytes into a file of its own or into a segment.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::cache::block::Block;
use crate::cache::eviction::Priority;
use crate::cache::label::LabelName;
use crate::cache::segments::store::Arrival;
use crate::cache::segments::table::Location;
use crate::cache::volume::Volume;
use crate::disk::{CheckedWriter, folder};

/// Set if the object is dropped meanwhile. A block is listed under its lock, so that a drop either sets it or finds the
/// block.
pub type IsVoid = Arc<Mutex<bool>>;

/// Dropping it gives up the space and the unfinished file.
pub struct Draft {
    volume: Arc<Volume>,
    block: Block,
    name: LabelName,
    priority: Priority,
    reserved: u64,
    path: Option<PathBuf>,
}

impl Draft {
    /// Makes room for the block. `None` if fills in flight hold all the space.
    pub async fn begin(volume: &Arc<Volume>, block: Block, name: &LabelName, priority: Priority) -> Option<Self> {
        let victims = volume.index.reserve(block.cost(), priority)?;
        let draft =
            Self { volume: volume.clone(), block, name: name.clone(), priority, reserved: block.cost(), path: None };
        volume.await_room(victims).await.then_some(draft)
    }

    pub async fn create(&mut self) -> io::Result<CheckedWriter> {
        let path = self.path.insert(self.volume.new_draft_path()).clone();
        self.volume.with_folders(|| CheckedWriter::create(&self.volume.disk, path.clone(), self.block.len())).await
    }

    /// Nothing is synced: after a power cut a torn file fails its checks, and is fetched again.
    pub async fn publish(mut self, writer: CheckedWriter, is_void: &IsVoid) -> io::Result<()> {
        let (block, file) = (self.block, writer.seal(&self.name.label(&self.block)).await?);
        let (from, to) = (self.path.clone().unwrap_or_default(), self.volume.path_of(&block));
        self.volume.disk.run(move || rename(&from, &to)).await?;
        file.finalize();
        self.path = None;
        let spent = match &*is_void.lock() {
            true => {
                self.volume.index.remove_file(&block);
                Some(block)
            }
            false => {
                let replaced = self.volume.insert(block, self.priority, std::mem::take(&mut self.reserved));
                self.volume.index.keep_open(&block, file);
                replaced
            }
        };
        self.volume.unlink(spent.into_iter().collect()).await;
        Ok(())
    }

    /// Appends and lists it in one call on a disk's thread. `None` if it has been voided.
    pub async fn pack(mut self, pieces: Arc<[Bytes]>, is_void: IsVoid) -> io::Result<Option<Location>> {
        let disk = self.volume.disk.clone();
        disk.run(move || match self.append(&pieces, &is_void) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.volume.restore_folders().and_then(|()| self.append(&pieces, &is_void))
            }
            appended => appended,
        })
        .await
    }

    fn append(&mut self, pieces: &[Bytes], is_void: &IsVoid) -> io::Result<Option<Location>> {
        let (volume, block) = (&self.volume, &self.block);
        let (index, priority) = (&volume.index, volume.priority_of(block, self.priority));
        let list = |location| {
            let is_void = is_void.lock();
            if *is_void {
                index.discard(location);
                return None;
            }
            let replaced = index.change(|order| index.insert_packed(order, block, location, priority));
            volume.unlink_in_background(replaced.into_iter());
            Some(location)
        };
        let tier = index.change(|order| index.tier_of_new(order, block, priority));
        volume.segments.append((block, &self.name.0), pieces, tier, Arrival::Fetched(&mut self.reserved), list)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.volume.index.release(self.reserved);
        }
        if let Some(path) = self.path.take() {
            self.volume.disk.in_background(move || drop(std::fs::remove_file(path)));
        }
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to).or_else(|_| {
        folder::create(to.parent().unwrap_or(to))?;
        std::fs::rename(from, to)
    })
}

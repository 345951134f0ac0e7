//! Copies a block that is already here into a segment: from a file of its own, or under another version.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::cache::block::{Block, MAX_LABEL_BYTES};
use crate::cache::eviction::{Priority, Table, Tier, Unit};
use crate::cache::label::LabelName;
use crate::cache::segments::store::Arrival;
use crate::cache::volume::Volume;
use crate::disk::{entry, stored_size};

/// Beyond these, a file waits for its next read.
static FILES: Semaphore = Semaphore::const_new(64);

impl Volume {
    /// For a small object that release 0.1 has cached. If anything fails, its file stays.
    pub(super) fn pack_file(self: &Arc<Self>, block: Block) {
        if let Some(slot) = FILES.try_acquire().ok().filter(|_| self.scanned.is_cancelled() && self.takes_writes()) {
            let volume = self.clone();
            self.disk.in_background(move || drop((volume.pack_file_now(&block), slot)));
        }
    }

    fn pack_file_now(&self, block: &Block) -> Option<()> {
        let (_alone, index, path) = (self.renaming.lock(), &self.index, self.path_of(block));
        let stats = index.stats(&Unit::File(block.key)).filter(|_| index.file_at(&block.key) == Some(*block))?;
        (path.metadata().ok()?.len() <= stored_size(block.len(), MAX_LABEL_BYTES)).then_some(())?;
        let (data, label) = entry::read_file(&path, block.len()).ok()?;
        let name = LabelName::in_label(&label).filter(|_| label.starts_with(&block.id()))?;
        let priority =
            self.priority_of(block, if stats.tier == Tier::Spare { Priority::Spare } else { Priority::Wanted });
        let list = |location| {
            // In one step, so that a drop of the object finds one of the two.
            let replace = |order: &mut _| {
                let is_there = index.file_at(&block.key) == Some(*block);
                is_there.then(|| index.insert_packed(order, block, location, priority))
            };
            index.change(replace).or_else(|| {
                index.discard(location);
                None
            })
        };
        self.segments.append((block, &name.0), &[data], stats.tier, Arrival::Moved(stats.last_use), list).ok()??;
        std::fs::remove_file(path).ok()
    }

    /// The caller knows that both versions have the same bytes. It blocks on the disk.
    pub(super) fn repack_as(&self, old: &Block, new: &Block, name: &LabelName) -> Option<()> {
        let packed = self.index.locate(old.key.object, |entry| entry.location_of(old))?;
        let (_, data) = self.segments.read_blocking(&packed).ok().filter(|(found, _)| found == old)?;
        let (tier, now) = (self.index.objects.read(old.key.object, |entry| Some(entry.tier))?, self.index.now());
        let list = |to| self.index.relocate(&packed, new, to);
        self.segments.append((new, &name.0), &[data], tier, Arrival::Moved(now), list).ok()?.then_some(())
    }
}

//! Changing how long blocks that are already here stay: for `warm`, for pins, and when owners change.

use std::io;

use crate::cache::Cache;
use crate::cache::block::{Block, BlockKey};
use crate::cache::eviction::{Priority, Tier};
use crate::cache::pins::MAX_PINNED_PREFIXES;

impl Cache {
    fn transfer(&self, block: &Block, from: &[Tier], priority: Priority) -> Option<Tier> {
        self.volumes.iter().find_map(|volume| volume.index.transfer(block, from, priority))
    }

    /// Gives the block the priority of one that was asked to be cached. False if it is on no disk.
    pub fn keep(&self, block: &Block) -> bool {
        self.transfer(block, &[Tier::Spare, Tier::Window], Priority::Wanted).is_some()
    }

    /// If this is an object's first block, pins the object's record too. Gives the record's cost.
    fn pin_record_with(&self, key: &BlockKey) -> Option<u64> {
        let (record, ..) =
            self.volumes.iter().find_map(|it| it.index.record_of(key.object)).filter(|_| key.is_first())?;
        self.transfer(&record, &[Tier::Spare, Tier::Window, Tier::Main], Priority::Pinned);
        Some(record.cost())
    }

    /// So that the next fill writes the block's file again.
    pub fn drop_from_memory(&self, block: &Block) {
        self.small.remove(&block.key);
    }

    /// It lasts beyond a restart once `save_pins` has run.
    pub fn pin(&self, prefix: &str, block: &Block) -> Result<(), String> {
        if !self.pins.has_room_for(prefix) {
            return Err(format!("{MAX_PINNED_PREFIXES} prefixes are pinned already"));
        }
        if self.transfer(block, &[Tier::Spare, Tier::Window, Tier::Main], Priority::Pinned) != Some(Tier::Pinned) {
            return Err("there is no more room for pinned blocks".to_owned());
        }
        self.pins.add(prefix, block.key, block.cost() + self.pin_record_with(&block.key).unwrap_or(0));
        Ok(())
    }

    pub async fn save_pins(&self) -> io::Result<()> {
        let pins = self.pins.clone();
        tokio::task::spawn_blocking(move || pins.save()).await?
    }

    /// How much of this prefix can stay here, beside the pins that have nothing in common with it.
    pub fn space_for(&self, prefix: &str) -> u64 {
        let sizes = self.pins.sizes().into_iter();
        let others = sizes.filter(|(pinned, _)| !pinned.starts_with(prefix) && !prefix.starts_with(pinned));
        let lasting: u64 = self.healthy_volumes().map(|volume| volume.index.lasting_capacity()).sum();
        lasting.saturating_sub(others.map(|(_, size)| size).sum())
    }

    /// Makes spare copies of the blocks that are other nodes' to keep. It blocks on the disk.
    pub fn demote(&self, is_anothers: impl Fn(&BlockKey) -> bool) {
        for volume in self.healthy_volumes() {
            let (index, from) = (&volume.index, [Tier::Window, Tier::Main]);
            for block in index.files.blocks().filter(|block| is_anothers(&block.key)) {
                index.transfer(&block, &from, Priority::Spare);
            }
            for segment in index.segments.all() {
                let _ = volume.segments.visit(&segment, |block, _| {
                    if is_anothers(&block.key) {
                        index.transfer_packed(block.key.object, &from, Priority::Spare);
                    }
                });
                index.demote_if_spare(&segment);
            }
        }
    }
}

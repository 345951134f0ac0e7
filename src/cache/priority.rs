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
        let is_on_disk = self.transfer(block, &[Tier::Spare, Tier::Window], Priority::Wanted).is_some();
        self.rank_record_with(&block.key);
        is_on_disk
    }

    /// If this is an object's first block, lets the object's record stay as long. Gives the record's cost.
    pub(super) fn rank_record_with(&self, key: &BlockKey) -> Option<u64> {
        let held = |key| self.volumes.iter().find_map(|volume| volume.index.held(key));
        let record_key = key.is_first().then(|| BlockKey::record_of(key.object))?;
        let record = held(&record_key)?;
        match self.transfer(&held(key)?, &[], Priority::Wanted)? {
            Tier::Pinned => self.transfer(&record, &[Tier::Spare, Tier::Window, Tier::Main], Priority::Pinned),
            Tier::Main => self.transfer(&record, &[Tier::Spare, Tier::Window], Priority::Wanted),
            Tier::Spare | Tier::Window => None,
        };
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
        self.pins.add(prefix, block.key, block.cost() + self.rank_record_with(&block.key).unwrap_or(0));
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

    /// Makes spare copies of the blocks that are other nodes' to keep. It takes a few microseconds for each block.
    pub fn demote(&self, is_anothers: impl Fn(&BlockKey) -> bool) {
        for index in self.volumes.iter().map(|volume| &volume.index) {
            for block in index.blocks().filter(|block| is_anothers(&block.key)) {
                index.transfer(&block, &[Tier::Window, Tier::Main], Priority::Spare);
            }
        }
    }
}

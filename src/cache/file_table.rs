//! The blocks that have a file of their own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;
use parking_lot::RwLock;

use crate::cache::block::{Block, BlockKey};
use crate::cache::eviction::{EntryStats, Tick, Tier};
use crate::cache::object::{ObjectId, Version};
use crate::disk::CheckedFile;

const SHARDS: u64 = 256;

pub struct FileEntry {
    pub version: Version,
    len: u32,
    pub last_use: AtomicU64,
    earlier: [Tick; 2],
    pub listed: Tick,
    pub tier: Tier,
    pub file: Option<Arc<CheckedFile>>,
}

impl FileEntry {
    pub fn block(&self, key: &BlockKey) -> Block {
        Block { key: *key, version: self.version, len: self.len }
    }

    pub fn stats(&self) -> EntryStats {
        let (cost, last_use) = (Block::file_cost(self.len.into()), self.last_use.load(Relaxed));
        EntryStats { cost, last_use, earlier: self.earlier, listed: self.listed, tier: self.tier }
    }
}

/// Its entries lie side by side, where a plain hash table would leave room for up to as many again.
type Shard = RwLock<IndexMap<BlockKey, FileEntry, foldhash::fast::RandomState>>;

pub struct FileTable {
    shards: Box<[Shard]>,
    /// The places other than an object's first, so that all blocks of an object can be found.
    later_places: RwLock<BTreeSet<BlockKey>>,
}

impl FileTable {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), later_places: RwLock::default() }
    }

    fn shard(&self, key: &BlockKey) -> &Shard {
        &self.shards[(key.spread() % SHARDS) as usize]
    }

    pub fn read<T>(&self, key: &BlockKey, read: impl FnOnce(&FileEntry) -> T) -> Option<T> {
        self.shard(key).read().get(key).map(read)
    }

    pub fn update<T>(&self, key: &BlockKey, update: impl FnOnce(&mut FileEntry) -> T) -> Option<T> {
        self.shard(key).write().get_mut(key).map(update)
    }

    pub fn insert(&self, Block { key, version, len }: Block, stats: EntryStats) {
        let EntryStats { last_use, earlier, listed, tier, .. } = stats;
        let entry = FileEntry { version, len, last_use: last_use.into(), earlier, listed, tier, file: None };
        self.shard(&key).write().insert(key, entry);
        if !key.is_first() {
            self.later_places.write().insert(key);
        }
    }

    pub fn remove(&self, key: &BlockKey) -> Option<FileEntry> {
        let entry = self.shard(key).write().swap_remove(key)?;
        if !key.is_first() {
            self.later_places.write().remove(key);
        }
        Some(entry)
    }

    /// Those of the object's places that may be held.
    pub fn places_of(&self, object: ObjectId) -> Vec<BlockKey> {
        let (first, later) = (BlockKey::first_of(object), self.later_places.read());
        later.range(first..).take_while(|key| key.object == object).copied().chain([first]).collect()
    }

    /// It locks a shard at a time, and only to copy it.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let copy = |shard: &Shard| shard.read().iter().map(|(key, entry)| entry.block(key)).collect::<Vec<_>>();
        self.shards.iter().flat_map(copy)
    }
}

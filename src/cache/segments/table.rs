//! Where each packed object and its record lie, in 48 bytes and a slot of a hash table.
//!
//! It keeps only parts of an object's id and version. The entry's own label has them whole, and every read checks it.

use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU8;

use hashbrown::HashTable;
use parking_lot::RwLock;

use crate::cache::block::{Block, BlockKey};
use crate::cache::eviction::{Tick, Tier};
use crate::cache::object::{ObjectId, Version};
use crate::cache::segments::format::ALIGNMENT;

/// With a hundred million objects, a shard grows in about a millisecond.
pub const SHARDS: usize = 4096;
/// Entries are allocated so many at a time, and never copied to make room.
const CHUNK_ENTRIES: usize = 32;
pub const MAX_SEGMENTS: u32 = 1 << 21;

/// The number of a segment (21 bits), an offset in it (22) and a length (21).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location(NonZeroU64);

impl Location {
    pub fn new(segment: u32, offset: u32, len: u32) -> Self {
        let bits = u64::from(segment) << 43 | (u64::from(offset) / ALIGNMENT) << 21 | u64::from(len);
        Self(NonZeroU64::new(bits).unwrap_or(NonZeroU64::MIN))
    }

    pub fn segment(self) -> u32 {
        (self.0.get() >> 43) as u32
    }

    pub fn offset(self) -> u64 {
        (self.0.get() >> 21 & 0x3f_ffff) * ALIGNMENT
    }

    pub fn len(self) -> u64 {
        self.0.get() & 0x1f_ffff
    }

    pub fn cost(self) -> u64 {
        Block::packed_cost(self.len())
    }
}

pub const BLOCK: usize = 0;
pub const RECORD: usize = 1;

/// `None` for a place that is never packed.
pub fn kind_of(key: &BlockKey) -> Option<usize> {
    key.anchor().is_first().then(|| usize::from(key.is_record()))
}

#[derive(Default)]
pub struct ObjectEntry {
    hash: u64,
    /// By kind.
    pub locations: [Option<Location>; 2],
    /// By kind, the generation of its segment in which it was last used.
    pub marks: [AtomicU8; 2],
    pub tier: Tier,
    /// Three bytes of each half of the block's version.
    tag: [[u8; 3]; 2],
    /// All that is not zero of the record's version.
    summary: [u8; 8],
    /// When the origin confirmed the record, or 0.
    confirmed: [u8; 7],
}

const _: () = assert!(size_of::<ObjectEntry>() == 48);

fn tag_of(Version(version): Version) -> [[u8; 3]; 2] {
    [0, 8].map(|at| [version[at], version[at + 1], version[at + 2]])
}

impl ObjectEntry {
    pub fn location_of(&self, block: &Block) -> Option<Location> {
        let kind = kind_of(&block.key)?;
        let is_same =
            if kind == RECORD { self.record_version() == block.version } else { self.tag == tag_of(block.version) };
        self.locations[kind].filter(|location| is_same && location.len() == block.len())
    }

    /// Of a version of the block that seems to have the same ETag, but another date.
    pub fn location_of_predecessor(&self, block: &Block) -> Option<Location> {
        let [etag, date] = tag_of(block.version);
        self.locations[BLOCK].filter(|_| block.key.is_first() && self.tag[0] == etag && self.tag[1] != date)
    }

    pub fn set(&mut self, block: &Block, location: Location) {
        let kind = usize::from(block.key.is_record());
        (self.locations[kind], self.marks[kind]) = (Some(location), 0.into());
        if kind == RECORD {
            self.summary.copy_from_slice(&block.version.0[..8]);
        } else {
            self.tag = tag_of(block.version);
        }
    }

    pub fn record_version(&self) -> Version {
        let mut version = [0; 16];
        version[..8].copy_from_slice(&self.summary);
        Version(version)
    }

    pub fn confirmed(&self) -> Tick {
        self.confirmed.iter().fold(0, |tick, byte| tick << 8 | Tick::from(*byte))
    }

    pub fn set_confirmed(&mut self, tick: Tick) {
        self.confirmed.copy_from_slice(&tick.to_be_bytes()[1..]);
    }
}

#[derive(Default)]
struct Entries {
    chunks: Vec<Box<[ObjectEntry]>>,
    len: u32,
}

impl Entries {
    fn at(&self, position: u32) -> &ObjectEntry {
        &self.chunks[position as usize / CHUNK_ENTRIES][position as usize % CHUNK_ENTRIES]
    }

    fn at_mut(&mut self, position: u32) -> &mut ObjectEntry {
        &mut self.chunks[position as usize / CHUNK_ENTRIES][position as usize % CHUNK_ENTRIES]
    }

    fn push(&mut self, entry: ObjectEntry) {
        if self.len as usize == self.chunks.len() * CHUNK_ENTRIES {
            self.chunks.push((0..CHUNK_ENTRIES).map(|_| ObjectEntry::default()).collect());
        }
        *self.at_mut(self.len) = entry;
        self.len += 1;
    }

    fn pop(&mut self) -> ObjectEntry {
        self.len -= 1;
        let entry = std::mem::take(self.at_mut(self.len));
        self.chunks.truncate((self.len as usize).div_ceil(CHUNK_ENTRIES));
        entry
    }
}

#[derive(Default)]
struct Shard {
    positions: HashTable<u32>,
    entries: Entries,
}

impl Shard {
    fn find(&self, hash: u64) -> Option<u32> {
        self.positions.find(hash, |position| self.entries.at(*position).hash == hash).copied()
    }

    fn add(&mut self, entry: ObjectEntry) {
        let Self { positions, entries } = self;
        positions.insert_unique(entry.hash, entries.len, |position| entries.at(*position).hash);
        entries.push(entry);
    }

    /// The last entry takes its position.
    fn remove(&mut self, hash: u64, position: u32) {
        let _ = self.positions.find_entry(hash, |found| *found == position).map(|found| found.remove());
        let last = self.entries.pop();
        if let Some(found) = self.positions.find_mut(last.hash, |found| *found == self.entries.len) {
            *found = position;
            *self.entries.at_mut(position) = last;
        }
    }
}

/// Names an object in this process alone, so that nobody can choose two that collide.
#[derive(Clone, Copy)]
pub struct ObjectHash(u64);

pub struct ObjectTable {
    shards: Box<[RwLock<Shard>]>,
    hasher: foldhash::quality::RandomState,
}

impl ObjectTable {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| RwLock::default()).collect(), hasher: Default::default() }
    }

    pub fn hash(&self, object: ObjectId) -> ObjectHash {
        ObjectHash(self.hasher.hash_one(u128::from_ne_bytes(object.0)))
    }

    /// By bits that the shard's own table does not use.
    fn shard(&self, hash: u64) -> &RwLock<Shard> {
        &self.shards[(hash >> 40) as usize % SHARDS]
    }

    pub fn read<T>(&self, object: ObjectId, read: impl FnOnce(&ObjectEntry) -> Option<T>) -> Option<T> {
        let ObjectHash(hash) = self.hash(object);
        let shard = self.shard(hash).read();
        read(shard.entries.at(shard.find(hash)?))
    }

    /// An entry is there for as long as it has a location.
    pub fn update<T>(&self, ObjectHash(hash): ObjectHash, update: impl FnOnce(&mut ObjectEntry) -> T) -> T {
        let (mut shard, mut new) = (self.shard(hash).write(), ObjectEntry { hash, ..ObjectEntry::default() });
        let position = shard.find(hash);
        let entry = position.map_or(&mut new, |position| shard.entries.at_mut(position));
        let result = update(entry);
        match (position, entry.locations == [None; 2]) {
            (Some(position), true) => shard.remove(hash, position),
            (None, false) => shard.add(new),
            _ => {}
        }
        result
    }

    /// The objects of one shard that have something in this segment.
    pub fn objects_in(&self, shard: usize, segment: u32) -> Vec<ObjectHash> {
        let Shard { entries, .. } = &*self.shards[shard].read();
        let is_in = |entry: &&ObjectEntry| entry.locations.iter().flatten().any(|it| it.segment() == segment);
        (0..entries.len).map(|position| entries.at(position)).filter(is_in).map(|it| ObjectHash(it.hash)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_acts_as_a_map_also_where_a_shard_grows_and_shrinks() {
        let (table, mut model, mut random) = (ObjectTable::new(), HashMap::new(), fastrand::Rng::with_seed(3));
        let hashes: Vec<_> = (0..300).map(|_| random.u64(..) & !(0xfff << 40)).collect();
        for step in 0..20_000 {
            let (hash, is_set) = (hashes[random.usize(..hashes.len())], random.u32(..10_000) > step % 10_000);
            let location = is_set.then(|| Location::new(MAX_SEGMENTS - 1, 8 * step, 1 << 20));
            let found = table.update(ObjectHash(hash), |it| std::mem::replace(&mut it.locations[RECORD], location));
            assert_eq!(found, model.insert(hash, location).flatten());
            let parts = location.map(|it| (it.segment(), it.offset(), it.len()));
            assert!(parts.is_none_or(|parts| parts == (MAX_SEGMENTS - 1, 8 * u64::from(step), 1 << 20)));
        }
        assert_eq!(table.objects_in(0, MAX_SEGMENTS - 1).len(), model.values().flatten().count());
    }
}

//! Which blocks one folder holds, how much space they take, and which of their files are open.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use parking_lot::{Mutex, RwLock};

use crate::cache::block::{Block, BlockKey};
use crate::cache::eviction::{EntryStats, EvictionOrder, Priority, Table, Tick, Tier};
use crate::cache::object::{ObjectId, Version};
use crate::clock;
use crate::disk::CheckedFile;
use crate::telemetry::metrics;

const SHARDS: u64 = 256;

struct Entry {
    version: Version,
    len: u32,
    serial: u32,
    last_use: AtomicU64,
    earlier: [Tick; 2],
    tier: Tier,
    /// For a record, the tick at which the origin confirmed it, or 0. It takes bytes that would be padding.
    confirmed: [u8; 7],
    file: Option<Arc<CheckedFile>>,
}

impl Entry {
    fn confirmed(&self) -> Tick {
        self.confirmed.iter().fold(0, |tick, byte| tick << 8 | Tick::from(*byte))
    }

    fn block(&self, key: &BlockKey) -> Block {
        Block { key: *key, version: self.version, len: self.len }
    }

    fn stats(&self, key: &BlockKey) -> EntryStats {
        let (cost, last_use) = (self.block(key).cost(), self.last_use.load(Relaxed));
        EntryStats { cost, last_use, earlier: self.earlier, serial: self.serial, tier: self.tier }
    }
}

/// Its entries lie side by side, where a plain hash table would leave room for up to as many again.
type Shard = RwLock<IndexMap<BlockKey, Entry, foldhash::fast::RandomState>>;

struct Entries(Box<[Shard]>);

impl Entries {
    fn shard(&self, key: &BlockKey) -> &Shard {
        &self.0[(key.spread() % SHARDS) as usize]
    }
}

impl Table for Entries {
    fn stats(&self, key: &BlockKey) -> Option<EntryStats> {
        let mut stats = self.shard(key).read().get(key).map(|entry| entry.stats(key))?;
        // A hit on an object that is known in memory does not touch its record.
        if key.is_record()
            && let Some(first) = self.stats(&key.anchor())
        {
            stats.last_use = stats.last_use.max(first.last_use);
        }
        Some(stats)
    }

    fn leave_window(&self, key: &BlockKey) {
        if let Some(entry) = self.shard(key).write().get_mut(key) {
            entry.tier = Tier::Main;
        }
    }
}

/// Entries come and go only under the lock on `order`, which is taken before a shard's.
pub struct Index {
    entries: Entries,
    order: Mutex<EvictionOrder>,
    /// The places other than an object's first, so that all blocks of an object can be found. Small objects have none.
    later_places: RwLock<BTreeSet<BlockKey>>,
    records: AtomicU64,
    capacity: u64,
    born: Instant,
    /// The longest open first.
    open_files: Mutex<VecDeque<BlockKey>>,
    max_open_files: usize,
}

impl Index {
    pub fn new(capacity: u64, max_open_files: usize) -> Self {
        Self {
            entries: Entries((0..SHARDS).map(|_| Shard::default()).collect()),
            order: Mutex::new(EvictionOrder::new(capacity)),
            later_places: RwLock::default(),
            records: 0.into(),
            capacity,
            born: clock::now(),
            open_files: Mutex::default(),
            max_open_files,
        }
    }

    fn now(&self) -> Tick {
        clock::since(self.born).as_micros() as Tick + 1
    }

    /// Notes a use. The outer option says whether the block is here, the inner whether its file is open.
    pub fn touch(&self, block: &Block) -> Option<Option<Arc<CheckedFile>>> {
        let shard = self.entries.shard(&block.key).read();
        let entry = shard.get(&block.key).filter(|entry| entry.version == block.version)?;
        entry.last_use.store(self.now(), Relaxed);
        Some(entry.file.clone())
    }

    /// The version that is held of this place.
    pub fn held(&self, key: &BlockKey) -> Option<Block> {
        self.entries.shard(key).read().get(key).map(|entry| entry.block(key))
    }

    /// The record that is held in this place, and when it was confirmed.
    pub fn confirmed(&self, key: &BlockKey) -> Option<(Block, Option<Instant>)> {
        let (block, tick) = self.entries.shard(key).read().get(key).map(|it| (it.block(key), it.confirmed()))?;
        Some((block, (tick > 0).then(|| self.born + Duration::from_micros(tick))))
    }

    pub fn confirm(&self, block: &Block, at: Instant) {
        let mut shard = self.entries.shard(&block.key).write();
        if let Some(entry) = shard.get_mut(&block.key).filter(|entry| entry.version == block.version) {
            let [_, tick @ ..] = clock::micros(at.saturating_duration_since(self.born)).to_be_bytes();
            entry.confirmed = entry.confirmed.max(tick);
        }
    }

    pub fn record_count(&self) -> u64 {
        self.records.load(Relaxed)
    }

    /// Removes every block of the object, and gives them.
    pub fn remove_object(&self, object: ObjectId) -> Vec<Block> {
        let first = BlockKey::first_of(object);
        let mut places = vec![first, BlockKey::record_of(object)];
        places.extend(self.later_places.read().range(first..).take_while(|key| key.object == object));
        places.iter().filter_map(|key| self.held(key)).filter(|block| self.remove(block)).collect()
    }

    /// Lists a block under another version, and keeps its place in the eviction order. False if it is not here.
    pub fn rename(&self, block: &Block, version: Version) -> bool {
        let _order = self.order.lock();
        let mut shard = self.entries.shard(&block.key).write();
        let entry = shard.get_mut(&block.key).filter(|entry| entry.version == block.version);
        entry.map(|entry| (entry.version, entry.file) = (version, None)).is_some()
    }

    pub fn keep_open(&self, block: &Block, file: Arc<CheckedFile>) {
        match self.entries.shard(&block.key).write().get_mut(&block.key) {
            Some(entry) if entry.version == block.version && entry.file.is_none() => entry.file = Some(file),
            _ => return,
        }
        let mut open_files = self.open_files.lock();
        open_files.push_back(block.key);
        if open_files.len() > self.max_open_files
            && let Some(key) = open_files.pop_front()
            && let Some(entry) = self.entries.shard(&key).write().get_mut(&key)
        {
            entry.file = None;
        }
    }

    /// Promises `cost` bytes, and gives the blocks whose files must go first.
    pub fn reserve(&self, cost: u64, priority: Priority) -> Option<Vec<Block>> {
        self.change(|order| self.make_room(order, cost, priority))
    }

    /// The same for a spool, which may have half of the space.
    pub fn reserve_for_spool(&self, cost: u64) -> Option<Vec<Block>> {
        self.change(|order| {
            (order.spooled + cost <= self.capacity / 2).then_some(())?;
            let victims = self.make_room(order, cost, Priority::Wanted)?;
            (order.reserved, order.spooled) = (order.reserved - cost, order.spooled + cost);
            Some(victims)
        })
    }

    fn make_room(&self, order: &mut EvictionOrder, cost: u64, priority: Priority) -> Option<Vec<Block>> {
        let held = order.reserved + order.spooled + order.pinned_bytes();
        if (if priority == Priority::Spare { order.used() } else { held }) + cost > self.capacity {
            return None;
        }
        order.reserved += cost;
        let mut victims = Vec::new();
        while order.used() > self.capacity
            && let Some(key) = order.victim(priority, self.now(), &self.entries)
        {
            victims.extend(self.take(order, &key));
        }
        Some(victims)
    }

    pub fn release_from_spool(&self, cost: u64) {
        self.change(|order| order.spooled -= cost);
    }

    pub fn release(&self, cost: u64) {
        self.change(|order| order.reserved -= cost);
    }

    /// Adds a block in place of `reserved` bytes, and gives the other version that it replaces.
    pub fn insert(&self, block: Block, priority: Priority, reserved: u64) -> Option<Block> {
        self.change(|order| {
            order.reserved -= reserved;
            let replaced = self.take(order, &block.key);
            let EntryStats { last_use, earlier, serial, tier, .. } =
                order.admit(block.key, block.cost(), priority, self.now());
            let entry = Entry {
                version: block.version,
                len: block.len,
                serial,
                last_use: last_use.into(),
                earlier,
                tier,
                confirmed: [0; 7],
                file: None,
            };
            self.entries.shard(&block.key).write().insert(block.key, entry);
            if block.key.is_record() {
                self.records.fetch_add(1, Relaxed);
            } else if !block.key.is_first() {
                self.later_places.write().insert(block.key);
            }
            order.rebalance(&self.entries);
            replaced.filter(|replaced| *replaced != block)
        })
    }

    pub fn remove(&self, block: &Block) -> bool {
        self.change(|order| self.held(&block.key) == Some(*block) && self.take(order, &block.key).is_some())
    }

    /// If the block is in one of the parts `from`, it has `priority` from now on. Gives the part that it ends up in.
    pub fn transfer(&self, block: &Block, from: &[Tier], priority: Priority) -> Option<Tier> {
        self.change(|order| {
            let mut shard = self.entries.shard(&block.key).write();
            let entry = shard.get_mut(&block.key).filter(|entry| entry.version == block.version)?;
            if from.contains(&entry.tier) {
                let stats = order.transfer(block.key, entry.stats(&block.key), priority);
                (entry.serial, entry.tier) = (stats.serial, stats.tier);
            }
            Some(entry.tier)
        })
    }

    /// Gives the token that all loans of the block's file share, and whether this is the first of them.
    pub fn begin_loan(&self, block: &Block) -> Option<(Arc<Tier>, bool)> {
        let mut order = self.order.lock();
        let stats = self.entries.stats(&block.key).filter(|_| self.held(&block.key) == Some(*block))?;
        let token = order.lent.entry(block.key).or_insert_with(|| Arc::new(stats.tier));
        let is_first = Arc::strong_count(token) == 1;
        Some((token.clone(), is_first))
    }

    /// After a file's last loan, says whether it is still listed. Tokens are made and dropped only under the lock.
    pub fn end_loan(&self, block: &Block, token: Arc<Tier>) -> Option<bool> {
        self.change(move |order| {
            let is_listed = order.lent.get(&block.key).is_some_and(|listed| Arc::ptr_eq(listed, &token));
            let is_last = Arc::strong_count(&token) == 1 + usize::from(is_listed);
            drop(token);
            if is_last && is_listed {
                order.lent.remove(&block.key);
            } else if is_last {
                order.spooled -= block.cost();
            }
            is_last.then_some(is_listed)
        })
    }

    /// Every block that is held. It locks a shard at a time, and only to copy it.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let copy = |shard: &Shard| shard.read().iter().map(|(key, entry)| entry.block(key)).collect::<Vec<_>>();
        self.entries.0.iter().flat_map(copy)
    }

    pub fn has_free_space(&self, cost: u64) -> bool {
        self.order.lock().used() + cost <= self.capacity
    }

    pub fn lasting_capacity(&self) -> u64 {
        self.order.lock().lasting_capacity()
    }

    /// How much can be prefetched without evicting earlier prefetches before they are read.
    pub fn prefetch_budget(&self) -> u64 {
        let order = self.order.lock();
        let free = (self.capacity + order.spare_bytes()).saturating_sub(order.used());
        free.max((order.window_capacity() / 2).saturating_sub(order.reserved))
    }

    fn take(&self, order: &mut EvictionOrder, key: &BlockKey) -> Option<Block> {
        let entry = self.entries.shard(key).write().swap_remove(key)?;
        order.note_gone(key, &entry.stats(key));
        if key.is_record() {
            self.records.fetch_sub(1, Relaxed);
        } else if !key.is_first() {
            self.later_places.write().remove(key);
        }
        Some(entry.block(key))
    }

    fn change<T>(&self, change: impl FnOnce(&mut EvictionOrder) -> T) -> T {
        let mut order = self.order.lock();
        let sizes = |order: &EvictionOrder| [order.used(), order.pinned_bytes(), order.spare_bytes()];
        let before = sizes(&order);
        let result = change(&mut order);
        let gauges = [&metrics::CACHE_USED_BYTES, &metrics::CACHE_PINNED_BYTES, &metrics::CACHE_SPARE_BYTES];
        for ((gauge, after), before) in gauges.into_iter().zip(sizes(&order)).zip(before) {
            gauge.add(after as i64 - before as i64);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::block::Grain;
    use crate::s3::checksum::fingerprint;

    const ROOM: u32 = 500;

    fn block(number: u32) -> Block {
        let object = ObjectId(fingerprint(&[&number.to_le_bytes()]).to_be_bytes());
        Block { key: BlockKey::at(object, Grain::Block, 0), version: Version([0; 16]), len: 1 << 20 }
    }

    /// Reads the blocks in a new order, and gives the percentage of hits.
    fn epoch(index: &Index, numbers: std::ops::Range<u32>, priority: Priority, random: &mut fastrand::Rng) -> usize {
        let mut blocks: Vec<_> = numbers.map(block).collect();
        random.shuffle(&mut blocks);
        let hits = blocks.iter().filter(|block| {
            let is_hit = index.touch(block).is_some();
            if !is_hit {
                index.reserve(block.cost(), priority).unwrap();
                index.insert(**block, priority, block.cost());
                assert!(index.order.lock().used() <= index.capacity);
            }
            is_hit
        });
        hits.count() * 100 / blocks.len()
    }

    fn setup() -> (Index, fastrand::Rng) {
        (Index::new(u64::from(ROOM) * block(0).cost(), 8), fastrand::Rng::with_seed(1))
    }

    #[test]
    fn epochs_over_twice_the_cache_come_near_the_limit_of_one_half() {
        let (index, mut random) = setup();
        let rates: Vec<_> = (0..8).map(|_| epoch(&index, 0..2 * ROOM, Priority::IfReused, &mut random)).collect();
        assert!(rates[1..].iter().all(|rate| *rate >= 44), "{rates:?}");
    }

    #[test]
    fn spare_copies_go_first_and_pinned_blocks_never() {
        let (index, mut random) = setup();
        let (pinned, spare, own) = (0..ROOM / 5, 1000..1000 + ROOM * 4 / 5, 2000..2000 + ROOM * 4 / 5);
        epoch(&index, pinned.clone(), Priority::Pinned, &mut random);
        epoch(&index, spare.clone(), Priority::Spare, &mut random);
        assert_eq!(index.reserve(block(0).cost(), Priority::Spare), None);
        epoch(&index, own.clone(), Priority::IfReused, &mut random);
        assert_eq!(epoch(&index, own, Priority::IfReused, &mut random), 100);
        assert!(spare.map(block).all(|block| index.touch(&block).is_none()));
        epoch(&index, 3000..3000 + 2 * ROOM, Priority::Wanted, &mut random);
        assert_eq!(epoch(&index, pinned, Priority::IfReused, &mut random), 100);
    }

    #[test]
    fn a_new_data_set_that_fits_is_all_hits_on_its_fourth_pass_or_at_once_if_wanted() {
        for (priority, passes) in [(Priority::IfReused, 3), (Priority::Wanted, 1)] {
            let (index, mut random) = setup();
            epoch(&index, 0..ROOM, Priority::IfReused, &mut random);
            let new = 1000..1000 + ROOM * 8 / 10;
            (0..passes).for_each(|_| _ = epoch(&index, new.clone(), priority, &mut random));
            let rate = epoch(&index, new, Priority::IfReused, &mut random);
            assert!(rate >= 90, "{priority:?} {rate}");
        }
    }
}

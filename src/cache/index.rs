//! What one folder holds, how much space that takes, and which of its files are open.
//!
//! This file has the space and the blocks with files of their own. `segments/index.rs` has the packed ones.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use crate::cache::block::{Block, BlockKey};
use crate::cache::eviction::{EntryStats, EvictionOrder, Priority, Table, Tick, Tier, Unit};
use crate::cache::file_table::{FileEntry, FileTable};
use crate::cache::object::{ObjectId, Version};
use crate::cache::segments::backlog::Backlog;
use crate::cache::segments::file::SegmentFiles;
use crate::cache::segments::format::MAX_SEGMENT_BYTES;
use crate::cache::segments::table::ObjectTable;
use crate::clock;
use crate::disk::CheckedFile;
use crate::telemetry::metrics;

/// Evicted while the lock is held once.
const VICTIMS_AT_ONCE: usize = 64;
/// A small cache has smaller segments, so that one is never much of it.
const MIN_SEGMENTS: u64 = 128;
const MIN_SEGMENT_BYTES: u64 = 256 << 10;

/// Entries come and go only under the lock on `order`, which is taken before any other here.
pub struct Index {
    pub(super) files: FileTable,
    pub(super) objects: ObjectTable,
    pub(super) segments: SegmentFiles,
    pub(super) backlog: Backlog,
    order: Mutex<EvictionOrder>,
    pub(super) records: AtomicU64,
    pub(super) segment_bytes: u64,
    capacity: u64,
    pub(super) born: Instant,
    /// The longest open first.
    open_files: Mutex<VecDeque<Unit>>,
    max_open_files: usize,
}

impl Table for Index {
    fn stats(&self, unit: &Unit) -> Option<EntryStats> {
        match unit {
            Unit::File(key) => self.files.read(key, FileEntry::stats),
            Unit::Segment(number) => self.segments.get(*number)?.stats(),
        }
    }

    fn relist(&self, unit: &Unit, listed: Tick, tier: Tier) {
        match unit {
            Unit::File(key) => self.files.update(key, |entry| (entry.listed, entry.tier) = (listed, tier)),
            Unit::Segment(number) => {
                self.segments.get(*number).map(|it| it.state.lock().listing = Some((listed, tier)))
            }
        };
    }
}

impl Index {
    pub fn new(space: u64, max_open_files: usize) -> Self {
        let segment_bytes = (space / MIN_SEGMENTS).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES).min(space / 16);
        // The room of two segments lets fills go on, and survivors be copied, while an evicted one is still there.
        let capacity = space - 2 * segment_bytes;
        Self {
            files: FileTable::new(),
            objects: ObjectTable::new(),
            segments: SegmentFiles::new(),
            backlog: Backlog::default(),
            order: Mutex::new(EvictionOrder::new(capacity)),
            records: 0.into(),
            segment_bytes,
            capacity,
            born: clock::now(),
            open_files: Mutex::default(),
            max_open_files,
        }
    }

    pub(super) fn now(&self) -> Tick {
        clock::micros(clock::since(self.born)) + 1
    }

    /// Notes a use. The outer option says whether the block has a file, the inner whether that is open.
    pub fn touch(&self, block: &Block) -> Option<Option<Arc<CheckedFile>>> {
        let touch = |entry: &FileEntry| {
            entry.last_use.store(self.now(), Relaxed);
            entry.file.clone()
        };
        self.files.read(&block.key, |entry| (entry.version == block.version).then(|| touch(entry)))?
    }

    /// The version of this place that has a file.
    pub fn file_at(&self, key: &BlockKey) -> Option<Block> {
        self.files.read(key, |entry| entry.block(key))
    }

    pub fn holds(&self, block: &Block) -> bool {
        self.holds_packed(block) || self.file_at(&block.key) == Some(*block)
    }

    /// Whether some version of this place is here.
    pub fn has_place(&self, key: &BlockKey) -> bool {
        self.has_packed_place(key) || self.file_at(key).is_some()
    }

    /// Removes all that is held of the object, and gives the blocks that have files.
    pub fn remove_object(&self, object: ObjectId) -> Vec<Block> {
        self.remove_packed_object(object);
        let places = self.files.places_of(object);
        let files = places.iter().filter_map(|key| self.file_at(key)).filter(|block| self.remove_file(block)).collect();
        // A file may have been packed meanwhile.
        self.remove_packed_object(object);
        files
    }

    /// Lists a file under another version, and keeps its place in the eviction order. False if it is not here.
    pub fn rename(&self, block: &Block, version: Version) -> bool {
        let _order = self.order.lock();
        let rename = |entry: &mut FileEntry| {
            (entry.version == block.version).then(|| (entry.version, entry.file) = (version, None))
        };
        self.files.update(&block.key, rename).flatten().is_some()
    }

    pub fn keep_open(&self, block: &Block, file: Arc<CheckedFile>) {
        let keep = |entry: &mut FileEntry| {
            (entry.version == block.version && entry.file.is_none()).then(|| entry.file = Some(file))
        };
        if self.files.update(&block.key, keep).flatten().is_some() {
            self.note_opened(Unit::File(block.key));
        }
    }

    /// Closes another file if too many are open.
    pub(super) fn note_opened(&self, unit: Unit) {
        let mut open_files = self.open_files.lock();
        open_files.push_back(unit);
        match (open_files.len() > self.max_open_files).then(|| open_files.pop_front()).flatten() {
            Some(Unit::File(key)) => self.files.update(&key, |entry| entry.file = None),
            Some(Unit::Segment(number)) => self.segments.get(number).map(|segment| *segment.open.write() = None),
            None => None,
        };
    }

    /// Promises `cost` bytes, and gives the blocks whose files must go first. Segments go to the backlog.
    pub fn reserve(&self, cost: u64, priority: Priority) -> Option<Vec<Block>> {
        self.trim_after(priority, |order| self.promise(order, cost, priority))
    }

    /// The same for a spool, which may have half of the space.
    pub fn reserve_for_spool(&self, cost: u64) -> Option<Vec<Block>> {
        self.trim_after(Priority::Wanted, |order| {
            (order.spooled + cost <= self.capacity / 2).then_some(())?;
            self.promise(order, cost, Priority::Wanted)?;
            (order.reserved, order.spooled) = (order.reserved - cost, order.spooled + cost);
            Some(())
        })
    }

    fn promise(&self, order: &mut EvictionOrder, cost: u64, priority: Priority) -> Option<()> {
        let taken = if priority == Priority::Spare { order.used() } else { order.held() };
        (taken + cost <= self.capacity).then(|| order.reserved += cost)
    }

    /// Evicts until all fits, and gives the blocks whose files must go.
    pub fn trim(&self, priority: Priority) -> Vec<Block> {
        self.trim_after(priority, |_| Some(())).unwrap_or_default()
    }

    fn trim_after(
        &self,
        priority: Priority,
        first: impl FnOnce(&mut EvictionOrder) -> Option<()>,
    ) -> Option<Vec<Block>> {
        let mut victims = Vec::new();
        let mut evict_one = |order: &mut EvictionOrder| {
            match (order.used() > self.capacity).then(|| order.victim(priority, self.now(), self)).flatten() {
                Some(Unit::File(key)) => victims.extend(self.take_file(order, &key)),
                Some(Unit::Segment(number)) => self.displace(order, number),
                None => return false,
            }
            true
        };
        let mut evict_some = |order: &mut EvictionOrder| (0..VICTIMS_AT_ONCE).all(|_| evict_one(order));
        let mut has_more = self.change(|order| first(order).map(|()| evict_some(order)))?;
        while has_more {
            has_more = self.change(&mut evict_some);
        }
        Some(victims)
    }

    /// So that the first miss after many hits finds the oldest block at once.
    pub fn catch_up(&self, steps: usize) {
        (0..steps).all(|_| self.order.lock().catch_up(self));
    }

    /// False while evicted segments take space that has been promised.
    pub fn is_reclaimed(&self) -> bool {
        let order = self.order.lock();
        order.reclaiming == 0 || order.used() + order.reclaiming <= self.capacity + self.segment_bytes
    }

    pub fn release_from_spool(&self, cost: u64) {
        self.change(|order| order.spooled -= cost);
    }

    pub fn release(&self, cost: u64) {
        self.change(|order| order.reserved -= cost);
    }

    /// Adds a file in place of `reserved` bytes, and gives the other version's file that it replaces.
    pub fn insert(&self, block: Block, priority: Priority, reserved: u64) -> Option<Block> {
        self.change(|order| {
            order.reserved -= reserved;
            let replaced = self.take_file(order, &block.key);
            self.take_packed(order, &block.key);
            let (cost, now) = (Block::file_cost(block.len()), self.now());
            let (earlier, tier) = (order.take_ghost(&block.key), order.tier_for(priority, cost));
            let stats = EntryStats { cost, last_use: now, earlier, listed: now, tier };
            order.add(Unit::File(block.key), &stats);
            self.files.insert(block, stats);
            order.rebalance(self);
            replaced.filter(|replaced| *replaced != block)
        })
    }

    pub fn remove_file(&self, block: &Block) -> bool {
        self.change(|order| self.file_at(&block.key) == Some(*block) && self.take_file(order, &block.key).is_some())
    }

    /// If the block is in one of the parts `from`, it has `priority` from now on. Gives the part that it ends up in.
    pub fn transfer(&self, block: &Block, from: &[Tier], priority: Priority) -> Option<Tier> {
        if self.holds_packed(block) {
            return self.transfer_packed(block.key.object, from, priority);
        }
        self.change(|order| {
            let stats =
                self.files.read(&block.key, |entry| (entry.version == block.version).then(|| entry.stats()))??;
            let tier = if from.contains(&stats.tier) { order.tier_for(priority, stats.cost) } else { stats.tier };
            order.transfer(Unit::File(block.key), &stats, tier, self);
            Some(tier)
        })
    }

    /// Pins the block's file. Gives the token that all its loans share, and whether this is the first of them.
    pub fn begin_loan(&self, block: &Block) -> Option<(Arc<Tier>, bool)> {
        self.change(|order| {
            let unit = Unit::File(block.key);
            let stats = self.stats(&unit).filter(|_| self.file_at(&block.key) == Some(*block))?;
            let is_first = !order.lent.contains_key(&block.key);
            if is_first && stats.tier != Tier::Pinned {
                order.lent_from_window += if stats.tier == Tier::Window { block.cost() } else { 0 };
                order.transfer(unit, &stats, order.tier_for(Priority::Pinned, stats.cost), self);
            }
            Some((order.lent.entry(block.key).or_insert_with(|| Arc::new(stats.tier)).clone(), is_first))
        })
    }

    /// True for a file's last loan, which puts it back in its earlier part unless it `stays_pinned`. Tokens are made and
    /// dropped only under the lock.
    pub fn end_loan(&self, block: &Block, token: Arc<Tier>, stays_pinned: impl FnOnce() -> bool) -> bool {
        self.change(move |order| {
            let is_listed = order.lent.get(&block.key).is_some_and(|listed| Arc::ptr_eq(listed, &token));
            let (is_last, before) = (Arc::strong_count(&token) == 1 + usize::from(is_listed), *token);
            drop(token);
            if !is_last {
                return false;
            }
            order.lent_from_window -= if before == Tier::Window { block.cost() } else { 0 };
            if !is_listed {
                order.spooled -= block.cost();
                return true;
            }
            order.lent.remove(&block.key);
            // By its place, as `rename` may have given the file another version.
            let unit = Unit::File(block.key);
            if let Some(stats) = self.stats(&unit).filter(|stats| stats.tier == Tier::Pinned && !stays_pinned()) {
                order.transfer(unit, &stats, before.min(Tier::Main), self);
            }
            true
        })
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

    pub(super) fn take_file(&self, order: &mut EvictionOrder, key: &BlockKey) -> Option<Block> {
        let entry = self.files.remove(key)?;
        let stats = entry.stats();
        order.remove(Unit::File(*key), &stats);
        if order.lent.remove(key).is_some() {
            order.spooled += stats.cost;
        }
        order.leave_ghost(key, [stats.last_use, stats.earlier[0]]);
        Some(entry.block(key))
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut EvictionOrder) -> T) -> T {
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
        Block { key: BlockKey::at(object, Grain::Block, 0), version: Version([0; 16]), len: 2 << 20 }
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
        (
            Index::new((u64::from(ROOM) * block(0).cost() + 4096) * MIN_SEGMENTS / (MIN_SEGMENTS - 2), 8),
            fastrand::Rng::with_seed(1),
        )
    }

    #[test]
    fn epochs_over_twice_the_cache_come_near_the_limit_of_one_half() {
        let (index, mut random) = setup();
        let rates: Vec<_> = (0..8).map(|_| epoch(&index, 0..2 * ROOM, Priority::IfReused, &mut random)).collect();
        assert!(rates[1..].iter().all(|rate| *rate >= 44), "{rates:?}");
    }

    #[test]
    fn epochs_by_loan_keep_the_main_part_too() {
        let (index, mut random) = setup();
        let mut blocks: Vec<_> = (0..2 * ROOM).map(block).collect();
        for pass in 0..4 {
            random.shuffle(&mut blocks);
            let mut hits = 0;
            for object in blocks.chunks(10) {
                let mut loans = Vec::new();
                for block in object {
                    if index.touch(block).is_some() {
                        hits += 1;
                    } else {
                        index.reserve(block.cost(), Priority::IfReused).unwrap();
                        index.insert(*block, Priority::IfReused, block.cost());
                    }
                    loans.push((block, index.begin_loan(block).unwrap().0));
                }
                assert!(loans.into_iter().all(|(block, token)| index.end_loan(block, token, || false)));
            }
            assert!(pass == 0 || hits * 100 / blocks.len() >= 35, "{hits} in pass {pass}");
        }
    }

    #[test]
    fn a_lent_block_that_was_renamed_goes_back_to_its_part() {
        let (index, lent) = (setup().0, block(0));
        let tier = || index.stats(&Unit::File(lent.key)).unwrap().tier;
        index.insert(lent, Priority::IfReused, 0);
        let (token, _) = index.begin_loan(&lent).unwrap();
        assert!(index.rename(&lent, Version([1; 16])) && tier() == Tier::Pinned);
        assert!(index.end_loan(&lent, token, || false) && tier() == Tier::Window);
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

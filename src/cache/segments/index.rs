//! The packed blocks in a folder's index, and the accounts of their segments.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::cache::block::{Block, BlockKey, SMALL_BYTES};
use crate::cache::eviction::{EvictionOrder, Priority, SAMPLES_PER_SEGMENT, Table, Tick, Tier, Unit};
use crate::cache::index::Index;
use crate::cache::object::ObjectId;
use crate::cache::segments::backlog::Job;
use crate::cache::segments::file::{SegmentFile, State};
use crate::cache::segments::table::{BLOCK, Location, ObjectEntry, ObjectHash, RECORD, SHARDS, kind_of};
use crate::clock;

/// An entry. Unlike a location alone, it cannot come to mean another segment's.
#[derive(Clone)]
pub struct Packed {
    pub segment: Arc<SegmentFile>,
    pub location: Location,
}

/// For readers.
impl Index {
    /// Notes a use, and gives `read` the block's entry.
    pub fn touch_packed<T>(&self, block: &Block, read: impl FnOnce(&Arc<SegmentFile>, Location) -> T) -> Option<T> {
        let kind = kind_of(&block.key).filter(|_| block.is_packed())?;
        self.objects.read(block.key.object, |entry| {
            let (location, now) = (entry.location_of(block)?, self.now());
            let (is_new_use, result) = self.segments.with(location.segment(), |segment| {
                (segment.note_use(&entry.marks[kind], location.cost(), now), read(segment, location))
            })?;
            // A hit on an object that is known in memory does not read its record.
            if let Some(record) = entry.locations[RECORD].filter(|_| is_new_use && kind == BLOCK) {
                self.segments.with(record.segment(), |it| it.note_use(&entry.marks[RECORD], record.cost(), now));
            }
            Some(result)
        })
    }

    pub fn locate(&self, object: ObjectId, find: impl FnOnce(&ObjectEntry) -> Option<Location>) -> Option<Packed> {
        self.objects.read(object, |entry| {
            let location = find(entry)?;
            Some(Packed { segment: self.segments.get(location.segment())?, location })
        })
    }

    pub fn holds_packed(&self, block: &Block) -> bool {
        block.is_packed() && self.objects.read(block.key.object, |entry| entry.location_of(block)).is_some()
    }

    pub fn has_packed_place(&self, key: &BlockKey) -> bool {
        kind_of(key).and_then(|kind| self.objects.read(key.object, |entry| entry.locations[kind])).is_some()
    }

    /// The object's record, where it lies, and when it was confirmed.
    pub fn record_of(&self, object: ObjectId) -> Option<(Block, Location, Option<Instant>)> {
        self.objects.read(object, |entry| {
            let (location, tick) = (entry.locations[RECORD]?, entry.confirmed());
            let block =
                Block { key: BlockKey::record_of(object), version: entry.record_version(), len: location.len() as u32 };
            Some((block, location, (tick > 0).then(|| self.born + Duration::from_micros(tick))))
        })
    }

    pub fn confirm(&self, record: &Block, location: Location, at: Instant) {
        self.objects.update(self.objects.hash(record.key.object), |entry| {
            if entry.location_of(record) == Some(location) {
                entry.set_confirmed(entry.confirmed().max(clock::micros(at.saturating_duration_since(self.born))));
            }
        });
    }

    pub fn record_count(&self) -> u64 {
        self.records.load(Relaxed)
    }
}

/// For objects.
impl Index {
    /// Every change to where an object lies, or to its tier, goes through here.
    fn edit<T>(&self, order: &mut EvictionOrder, object: ObjectHash, edit: impl FnOnce(&mut ObjectEntry) -> T) -> T {
        let places = |entry: &ObjectEntry| entry.locations.map(|location| Some((location?, entry.tier)));
        let (before, result, after) = self.objects.update(object, |entry| (places(entry), edit(entry), places(entry)));
        for (before, after) in before.into_iter().zip(after).filter(|(before, after)| before != after) {
            for (place, sign) in [(after, 1), (before, -1)] {
                let Some((location, tier)) = place else { continue };
                let add = |sum: &mut u64| *sum = sum.wrapping_add_signed(sign * location.cost() as i64);
                add(&mut order.packed[tier as usize]);
                self.segments.with(location.segment(), |segment| {
                    let mut state = segment.state.lock();
                    add(&mut state.live[tier as usize]);
                    segment.live_bytes.store(state.live_from(Tier::Spare), Relaxed);
                });
            }
            if let Some((dead, _)) = before.filter(|(old, _)| after.is_none_or(|(new, _)| new != *old)) {
                self.discard(dead);
            }
        }
        match (before[RECORD], after[RECORD]) {
            (None, Some(_)) => self.records.fetch_add(1, Relaxed),
            (Some(_), None) => self.records.fetch_sub(1, Relaxed),
            _ => 0,
        };
        result
    }

    /// The tier for a new entry. A record goes with what is there of its object.
    pub fn tier_of_new(&self, order: &EvictionOrder, block: &Block, priority: Priority) -> Tier {
        match self.objects.read(block.key.object, |entry| Some((entry.tier, entry.locations[BLOCK]))) {
            Some((held, first)) if block.key.is_record() && (first.is_some() || priority != Priority::Pinned) => held,
            Some((Tier::Pinned, first)) => {
                order.tier_for(Priority::Pinned, block.cost().saturating_sub(first.map_or(0, Location::cost)))
            }
            _ => order.tier_for(priority, block.cost()),
        }
    }

    /// Gives the file that it replaces.
    pub fn insert_packed(
        &self,
        order: &mut EvictionOrder,
        block: &Block,
        location: Location,
        priority: Priority,
    ) -> Option<Block> {
        let tier = self.tier_of_new(order, block, priority);
        self.edit(order, self.objects.hash(block.key.object), |entry| {
            entry.set(block, location);
            entry.tier = tier;
            if block.key.is_record() {
                entry.set_confirmed(0);
            }
        });
        self.take_file(order, &block.key)
    }

    /// Lists a copy in place of the entry at `from`, unless that has died meanwhile. The copy may be another version's.
    pub fn relocate(&self, from: &Packed, block: &Block, to: Location) -> bool {
        let is_moved = self.edit_at(from, &block.key, |entry, _| entry.set(block, to));
        if !is_moved {
            self.discard(to);
        }
        is_moved
    }

    pub fn remove_at(&self, packed: &Packed, key: &BlockKey) -> bool {
        self.edit_at(packed, key, |entry, kind| entry.locations[kind] = None)
    }

    fn edit_at(&self, packed: &Packed, key: &BlockKey, edit: impl FnOnce(&mut ObjectEntry, usize)) -> bool {
        let Some(kind) = kind_of(key) else { return false };
        self.change(|order| {
            self.segments.with(packed.segment.number, |found| Arc::ptr_eq(found, &packed.segment)) == Some(true)
                && self.edit(order, self.objects.hash(key.object), |entry| {
                    (entry.locations[kind] == Some(packed.location)).then(|| edit(entry, kind)).is_some()
                })
        })
    }

    pub fn remove_packed(&self, block: &Block) -> bool {
        let packed = self.locate(block.key.object, |entry| entry.location_of(block));
        packed.is_some_and(|packed| self.remove_at(&packed, &block.key))
    }

    /// Removes whatever version is packed of this place.
    pub fn take_packed(&self, order: &mut EvictionOrder, key: &BlockKey) {
        if let Some(kind) = kind_of(key) {
            self.edit(order, self.objects.hash(key.object), |entry| entry.locations[kind] = None);
        }
    }

    pub fn remove_record(&self, object: ObjectId) {
        let key = BlockKey::record_of(object);
        if self.has_packed_place(&key) {
            self.change(|order| self.take_packed(order, &key));
        }
    }

    /// Gives what its entries cost.
    pub fn remove_packed_object(&self, object: ObjectId) -> u64 {
        if self.objects.read(object, |_| Some(())).is_none() {
            return 0;
        }
        let take = |entry: &mut ObjectEntry| std::mem::take(&mut entry.locations);
        let taken = self.change(|order| self.edit(order, self.objects.hash(object), take));
        taken.into_iter().flatten().map(Location::cost).sum()
    }

    /// Its entries stay where they are until their segment is evicted.
    pub fn transfer_packed(&self, object: ObjectId, from: &[Tier], priority: Priority) -> Option<Tier> {
        self.change(|order| {
            let (held, locations) = self.objects.read(object, |entry| Some((entry.tier, entry.locations)))?;
            let cost = locations.into_iter().flatten().map(Location::cost).sum();
            let tier = if from.contains(&held) { order.tier_for(priority, cost) } else { held };
            self.edit(order, self.objects.hash(object), |entry| entry.tier = tier);
            // Or the rest of a `warm` could displace what it has just found.
            for location in locations.into_iter().flatten().filter(|_| priority == Priority::Wanted) {
                self.segments.with(location.segment(), |segment| segment.last_use.store(self.now(), Relaxed));
            }
            Some(tier)
        })
    }

    /// For a sample of the objects, by size: when it was fetched the time before last.
    pub fn note_miss(&self, order: &mut EvictionOrder, block: &Block) -> Option<Tick> {
        let stride = (self.segment_bytes / SAMPLES_PER_SEGMENT).max(1);
        (block.key.is_first() && block.key.spread() % stride < block.cost()).then(|| {
            let [last, before_last] = order.take_ghost(&block.key);
            order.leave_ghost(&block.key, [self.now(), last]);
            before_last
        })
    }

    /// The part in which the object's first block lies.
    pub fn part_of(&self, object: ObjectId) -> Option<Tier> {
        let packed = self.objects.read(object, |entry| entry.locations[BLOCK]);
        let unit = packed.map_or(Unit::File(BlockKey::first_of(object)), |it| Unit::Segment(it.segment()));
        Some(self.stats(&unit)?.tier)
    }
}

/// For segments.
impl Index {
    pub fn add_segment(&self, name: u64, state: State, tier: Tier, last_use: Tick) -> Option<Arc<SegmentFile>> {
        self.change(|order| {
            let segment = self.segments.add(name, State { listing: Some((last_use, tier)), ..state }, last_use)?;
            order.add(Unit::Segment(segment.number), &segment.stats()?);
            Some(segment)
        })
    }

    /// `grow` changes its lengths.
    pub fn grow(&self, order: &mut EvictionOrder, segment: &SegmentFile, grow: impl FnOnce(&mut State)) {
        let (unit, before) = (Unit::Segment(segment.number), segment.stats());
        let growth = {
            let mut state = segment.state.lock();
            let size = state.size();
            grow(&mut state);
            state.size() - size
        };
        match before.zip(segment.stats()) {
            Some((before, after)) => {
                order.remove(unit, &before);
                order.add(unit, &after);
                order.rebalance(self);
            }
            None => order.reclaiming += growth,
        }
    }

    /// For an entry that is listed no more, or never was.
    pub fn discard(&self, location: Location) {
        let Some(segment) = self.segments.get(location.segment()) else { return };
        let mut state = segment.state.lock();
        if state.is_leaving {
            return;
        }
        state.dead.push(location.offset() as u32);
        if state.dead.len() == 1 {
            self.backlog.add(Job::Erase, &segment);
        }
        // A socket may still hold the pages of a large entry, so they are never overwritten.
        let is_due = location.len() > SMALL_BYTES || state.is_wasteful();
        drop(state);
        if is_due {
            self.ask_for_rewrite(&segment);
        }
    }

    pub fn ask_for_rewrite(&self, segment: &Arc<SegmentFile>) {
        if !std::mem::replace(&mut segment.state.lock().awaits_rewrite, true) {
            self.backlog.add(Job::Rewrite, segment);
        }
    }

    /// Evicts the segment. If nearly all of it has come to deserve a better part, it goes there instead.
    pub fn displace(&self, order: &mut EvictionOrder, number: u32) {
        let Some((segment, stats)) = self.segments.get(number).and_then(|it| Some((it.clone(), it.stats()?))) else {
            return;
        };
        let mut state = segment.state.lock();
        state.takes_entries = false;
        let is_deserved = |tier: &Tier| *tier > stats.tier && 8 * state.live_from(*tier) > 7 * state.written;
        if let Some(tier) = [Tier::Pinned, Tier::Main, Tier::Window].into_iter().find(is_deserved) {
            drop(state);
            return order.transfer(Unit::Segment(number), &stats, tier, self);
        }
        (state.listing, state.evicted_from) = (None, stats.tier);
        order.remove(Unit::Segment(number), &stats);
        order.reclaiming += stats.cost;
        self.backlog.add(Job::Evict, &segment);
    }

    /// Lets a segment go first if a quarter of it is spare copies. Its other objects outlast its eviction.
    pub fn demote_if_spare(&self, segment: &SegmentFile) {
        self.change(|order| {
            let (stats, mut state) = (segment.stats()?, segment.state.lock());
            (4 * state.live[Tier::Spare as usize] > state.written).then_some(())?;
            state.takes_entries = false;
            drop(state);
            order.transfer(Unit::Segment(segment.number), &stats, Tier::Spare, self);
            Some(())
        });
    }

    /// In a full cache: the segment with the most bytes that it keeps from being evicted in their turn. Those are spare
    /// copies, and in the pinned part, if that has grown too large, whatever is not pinned.
    pub fn most_mixed(&self) -> Option<Arc<SegmentFile>> {
        let (has_spares, is_overpinned) = self.change(|order| {
            (
                order.packed[Tier::Spare as usize] > 0,
                order.held() - order.reserved - order.spooled > order.lasting_capacity(),
            )
        });
        (is_overpinned || (has_spares && !self.has_free_space(self.segment_bytes))).then_some(())?;
        let misplaced = |segment: Arc<SegmentFile>| {
            let state = segment.state.lock();
            let bytes = match state.listing?.1 {
                Tier::Pinned if is_overpinned => state.written - state.live[Tier::Pinned as usize],
                Tier::Spare => 0,
                _ => state.live[Tier::Spare as usize],
            };
            (32 * bytes > state.written).then(|| (bytes, segment.clone()))
        };
        self.segments.all().into_iter().filter_map(misplaced).max_by_key(|(bytes, _)| *bytes).map(|(_, it)| it)
    }

    /// Drops the entries that a damaged index file did not list. It looks at every object.
    pub fn drop_rest(&self, segment: &SegmentFile) {
        for shard in (0..SHARDS).take_while(|_| segment.live_bytes.load(Relaxed) > 0) {
            for object in self.objects.objects_in(shard, segment.number) {
                let take = |location: &mut Option<Location>| _ = location.take_if(|it| it.segment() == segment.number);
                self.change(|order| self.edit(order, object, |entry| entry.locations.iter_mut().for_each(take)));
            }
        }
    }

    /// Its entries and its files are gone.
    pub fn remove_segment(&self, segment: &SegmentFile) {
        self.change(|order| {
            match segment.stats() {
                Some(stats) => order.remove(Unit::Segment(segment.number), &stats),
                None => order.reclaiming -= segment.state.lock().size(),
            }
            segment.state.lock().listing = None;
            self.segments.remove(segment);
        });
        *segment.open.write() = None;
    }
}

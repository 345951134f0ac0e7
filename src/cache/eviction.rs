//! Chooses which block leaves a full disk.
//!
//! Training reads a data set once an epoch, each time in a new order. If the set is larger than the cache, LRU drops
//! each block shortly before its next use. So new blocks only pass through a window, a tenth of the space. One that
//! leaves the window displaces the main part's oldest block only if it had already been asked for twice since that
//! block's last use, or if that block has long been idle. Spare copies of peers' blocks go before all others, and
//! pinned blocks never. A segment full of small objects counts as one block.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::cache::block::BlockKey;
use crate::cache::ghosts::Ghosts;

/// Microseconds since the index was made.
pub type Tick = u64;

/// Longer than most epochs.
const LONG_IDLE: Tick = 24 * 3600 * 1_000_000;
/// How many blocks one search for the oldest looks at, so that the lock on the order is held only briefly.
const MAX_LOOKS: usize = 32;
/// About so many of a segment's objects leave a ghost.
pub const SAMPLES_PER_SEGMENT: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// It came in for a reader, and must earn its place.
    IfReused,
    /// Somebody asked for it to be cached, so it displaces at once.
    Wanted,
    /// Another node keeps it, so it displaces nothing.
    Spare,
    Pinned,
}

/// The later ones stay longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Spare,
    #[default]
    Window,
    Main,
    Pinned,
}

/// What is evicted as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    File(BlockKey),
    Segment(u32),
}

/// What the order needs to know of a unit.
#[derive(Clone, Copy)]
pub struct EntryStats {
    pub cost: u64,
    pub last_use: Tick,
    /// Its last use in each of its two previous stays, the later first.
    pub earlier: [Tick; 2],
    /// The use by which its queue lists it.
    pub listed: Tick,
    pub tier: Tier,
}

/// Hits update the table alone and take no lock on the order, which catches up when it looks at a unit.
pub trait Table {
    fn stats(&self, unit: &Unit) -> Option<EntryStats>;
    fn relist(&self, unit: &Unit, listed: Tick, tier: Tier);
}

#[derive(Default)]
struct Queue {
    units: BTreeSet<(Tick, Unit)>,
    bytes: u64,
    segment_bytes: u64,
    segments: u64,
}

impl Queue {
    fn add(&mut self, unit: Unit, stats: &EntryStats) {
        self.units.insert((stats.listed, unit));
        self.bytes += stats.cost;
        if let Unit::Segment(_) = unit {
            (self.segment_bytes, self.segments) = (self.segment_bytes + stats.cost, self.segments + 1);
        }
    }

    fn remove(&mut self, unit: Unit, stats: &EntryStats) {
        self.units.remove(&(stats.listed, unit));
        self.bytes -= stats.cost;
        if let Unit::Segment(_) = unit {
            (self.segment_bytes, self.segments) = (self.segment_bytes - stats.cost, self.segments - 1);
        }
    }

    /// The least recently used unit. `Err` has the best of those that it has looked at, if there were too many.
    fn search(&mut self, table: &impl Table) -> Result<Option<Unit>, Option<Unit>> {
        let mut best = None;
        for _ in 0..MAX_LOOKS {
            let Some(&(listed, unit)) = self.units.first() else { return Ok(None) };
            let Some(stats) = table.stats(&unit).filter(|stats| stats.last_use > listed) else { return Ok(Some(unit)) };
            self.units.pop_first();
            self.units.insert((stats.last_use, unit));
            table.relist(&unit, stats.last_use, stats.tier);
            best = best.into_iter().chain([(stats.last_use, unit)]).min();
        }
        Err(best.map(|(_, unit)| unit))
    }

    fn oldest(&mut self, table: &impl Table) -> Option<(Unit, EntryStats)> {
        let (Ok(unit) | Err(unit)) = self.search(table);
        Some((unit?, table.stats(&unit?)?))
    }

    fn file_bytes(&self) -> u64 {
        self.bytes - self.segment_bytes
    }
}

pub struct EvictionOrder {
    capacity: u64,
    /// Space promised to fills in flight.
    pub reserved: u64,
    /// Space that holds the bodies of writes, and deleted blocks that are still lent. It can be held for long, so it
    /// does not count against the window.
    pub spooled: u64,
    /// The listed blocks that are lent. See `loan.rs`.
    pub lent: HashMap<BlockKey, Arc<Tier>>,
    /// What the lent blocks that will go back to the window cost.
    pub lent_from_window: u64,
    /// The space of evicted segments whose files are still there. It does not count as used.
    pub reclaiming: u64,
    /// What the packed objects of each tier cost. An object's tier may differ from its segment's.
    pub packed: [u64; 4],
    /// By tier.
    queues: [Queue; 4],
    ghosts: Ghosts,
}

impl EvictionOrder {
    pub fn new(capacity: u64) -> Self {
        let (lent, packed, queues, ghosts) = Default::default();
        Self { capacity, reserved: 0, spooled: 0, reclaiming: 0, lent, lent_from_window: 0, packed, queues, ghosts }
    }

    fn queue(&self, tier: Tier) -> &Queue {
        &self.queues[tier as usize]
    }

    pub fn used(&self) -> u64 {
        self.queues.iter().map(|queue| queue.bytes).sum::<u64>() + self.reserved + self.spooled
    }

    pub fn spare_bytes(&self) -> u64 {
        self.queue(Tier::Spare).file_bytes() + self.packed[Tier::Spare as usize]
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.queue(Tier::Pinned).file_bytes() + self.packed[Tier::Pinned as usize]
    }

    /// The space that no eviction frees.
    pub fn held(&self) -> u64 {
        self.reserved + self.spooled + self.pinned_bytes().max(self.queue(Tier::Pinned).bytes)
    }

    /// For the main part and the pinned blocks together.
    pub fn lasting_capacity(&self) -> u64 {
        self.capacity - self.window_capacity()
    }

    pub fn window_capacity(&self) -> u64 {
        self.capacity / 10
    }

    pub fn tier_for(&self, priority: Priority, cost: u64) -> Tier {
        match priority {
            Priority::Spare => Tier::Spare,
            Priority::IfReused => Tier::Window,
            Priority::Pinned if self.pinned_bytes() + cost <= self.lasting_capacity() => Tier::Pinned,
            Priority::Pinned | Priority::Wanted => Tier::Main,
        }
    }

    /// The last uses of the block in its two previous stays, which it forgets.
    pub fn take_ghost(&mut self, key: &BlockKey) -> [Tick; 2] {
        self.ghosts.take(key.spread())
    }

    pub fn leave_ghost(&mut self, key: &BlockKey, uses: [Tick; 2]) {
        let count = |queue: &Queue| queue.units.len() + (queue.segments * SAMPLES_PER_SEGMENT) as usize;
        self.ghosts.add(key.spread(), uses, 2 * (count(self.queue(Tier::Window)) + count(self.queue(Tier::Main))));
    }

    /// The caller puts the unit in the table, and then calls `rebalance`.
    pub fn add(&mut self, unit: Unit, stats: &EntryStats) {
        self.queues[stats.tier as usize].add(unit, stats);
    }

    pub fn remove(&mut self, unit: Unit, stats: &EntryStats) {
        self.queues[stats.tier as usize].remove(unit, stats);
    }

    pub fn transfer(&mut self, unit: Unit, stats: &EntryStats, tier: Tier, table: &impl Table) {
        self.remove(unit, stats);
        self.add(unit, &EntryStats { tier, listed: stats.last_use, ..*stats });
        table.relist(&unit, stats.last_use, tier);
    }

    /// While the main part has room, the window overflows into it.
    pub fn rebalance(&mut self, table: &impl Table) {
        for _ in 0..MAX_LOOKS {
            let lasting = self.queue(Tier::Main).bytes + self.queue(Tier::Pinned).bytes;
            if self.queue(Tier::Window).bytes > self.window_capacity()
                && let Some((unit, stats)) = self.queues[Tier::Window as usize].oldest(table)
                && lasting + stats.cost <= self.lasting_capacity()
            {
                self.transfer(unit, &stats, Tier::Main, table);
            } else {
                return;
            }
        }
    }

    /// Takes a few hits into account. False once the oldest of each part is known.
    pub fn catch_up(&mut self, table: &impl Table) -> bool {
        self.queues[..Tier::Pinned as usize].iter_mut().any(|queue| queue.search(table).is_err())
    }

    /// The unit to remove for a block of this `priority`, whose space `reserved` already counts.
    pub fn victim(&mut self, priority: Priority, now: Tick, table: &impl Table) -> Option<Unit> {
        let [spare, window, main, _] = &mut self.queues;
        if let Some((unit, _)) = spare.oldest(table) {
            return Some(unit);
        }
        let (candidate, oldest) = (window.oldest(table), main.oldest(table));
        let (Some((candidate, candidate_stats)), Some((oldest, oldest_stats))) = (candidate, oldest) else {
            return candidate.or(oldest).map(|(unit, _)| unit);
        };
        if priority == Priority::Wanted {
            return Some(if candidate_stats.last_use < oldest_stats.last_use { candidate } else { oldest });
        }
        // Else each block that a loan takes out of the window would cost the main part one. Half is left to readers.
        let lent = self.lent_from_window.min(self.window_capacity() / 2);
        if self.queue(Tier::Window).bytes + self.reserved + lent <= self.window_capacity() {
            return Some(oldest);
        }
        if candidate_stats.earlier[1] > oldest_stats.last_use || now.saturating_sub(oldest_stats.last_use) > LONG_IDLE {
            self.transfer(candidate, &candidate_stats, Tier::Main, table);
            return Some(oldest);
        }
        Some(candidate)
    }
}

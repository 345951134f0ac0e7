//! Chooses which block leaves a full disk.
//!
//! Training reads a data set once an epoch, each time in a new order. If the set is larger than the cache, LRU drops
//! each block shortly before its next use. So new blocks only pass through a window, a tenth of the space. One that
//! leaves the window displaces the main part's oldest block only if it had already been asked for twice since that
//! block's last use, or if that block has long been idle. Spare copies of peers' blocks go before all others, and
//! pinned blocks never.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use crate::cache::block::BlockKey;

/// Microseconds since the index was made.
pub type Tick = u64;

/// Longer than most epochs.
const LONG_IDLE: Tick = 24 * 3600 * 1_000_000;
const MIN_GHOSTS: usize = 4096;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Spare,
    Window,
    Main,
    Pinned,
}

/// What the order needs to know of a block.
#[derive(Clone, Copy)]
pub struct EntryStats {
    pub cost: u64,
    pub last_use: Tick,
    /// Its last use in each of its two previous stays, the later first.
    pub earlier: [Tick; 2],
    /// Tells this stay from an earlier one that a queue may still list.
    pub serial: u32,
    pub tier: Tier,
}

/// Hits update the table alone and take no lock on the order, which catches up when it looks at a block.
pub trait Table {
    fn stats(&self, key: &BlockKey) -> Option<EntryStats>;
    fn leave_window(&self, key: &BlockKey);
}

#[derive(Default)]
struct Queue {
    heap: BinaryHeap<Reverse<(Tick, BlockKey, u32)>>,
    bytes: u64,
    blocks: usize,
}

impl Queue {
    fn add(&mut self, key: BlockKey, stats: &EntryStats) {
        self.heap.push(Reverse((stats.last_use, key, stats.serial)));
        self.bytes += stats.cost;
        self.blocks += 1;
    }

    fn subtract(&mut self, stats: &EntryStats) {
        self.bytes -= stats.cost;
        self.blocks -= 1;
    }

    /// The least recently used block, which is left on top of the heap.
    fn oldest(&mut self, table: &impl Table) -> Option<(BlockKey, EntryStats)> {
        loop {
            let &Reverse((listed_use, key, serial)) = self.heap.peek()?;
            let stats = table.stats(&key).filter(|stats| stats.serial == serial);
            if let Some(stats) = stats.filter(|stats| stats.last_use <= listed_use) {
                return Some((key, stats));
            }
            self.heap.pop();
            self.heap.extend(stats.map(|stats| Reverse((stats.last_use, key, serial))));
        }
    }

    fn drop_stale_items(&mut self, table: &impl Table) {
        if self.heap.len() > 2 * self.blocks + 1024 {
            self.heap.retain(|Reverse((_, key, serial))| table.stats(key).is_some_and(|found| found.serial == *serial));
        }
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
    spare: Queue,
    window: Queue,
    main: Queue,
    pinned: Queue,
    serial: u32,
    /// The uses of evicted blocks, in two generations, of which the older is dropped when the newer is full.
    ghosts: [HashMap<u64, [Tick; 2], foldhash::fast::RandomState>; 2],
}

impl EvictionOrder {
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            reserved: 0,
            spooled: 0,
            lent: HashMap::new(),
            spare: Queue::default(),
            window: Queue::default(),
            main: Queue::default(),
            pinned: Queue::default(),
            serial: 0,
            ghosts: Default::default(),
        }
    }

    pub fn used(&self) -> u64 {
        self.spare.bytes + self.window.bytes + self.main.bytes + self.pinned.bytes + self.reserved + self.spooled
    }

    pub fn spare_bytes(&self) -> u64 {
        self.spare.bytes
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.pinned.bytes
    }

    /// For the main part and the pinned blocks together.
    pub fn lasting_capacity(&self) -> u64 {
        self.capacity - self.window_capacity()
    }

    pub fn window_capacity(&self) -> u64 {
        self.capacity / 10
    }

    /// Lists a block. The caller puts the result in the table, and then calls `rebalance`.
    pub fn admit(&mut self, key: BlockKey, cost: u64, priority: Priority, now: Tick) -> EntryStats {
        let earlier = self.ghosts.iter_mut().find_map(|ghosts| ghosts.remove(&key.spread())).unwrap_or_default();
        self.list(key, EntryStats { cost, last_use: now, earlier, serial: 0, tier: Tier::Main }, priority)
    }

    /// Lists a block anew. The caller puts the result in the table.
    pub fn transfer(&mut self, key: BlockKey, stats: EntryStats, priority: Priority) -> EntryStats {
        self.queue_of(&stats).subtract(&stats);
        self.list(key, stats, priority)
    }

    fn list(&mut self, key: BlockKey, stats: EntryStats, priority: Priority) -> EntryStats {
        let tier = match priority {
            Priority::Spare => Tier::Spare,
            Priority::IfReused => Tier::Window,
            Priority::Pinned if self.pinned.bytes + stats.cost <= self.lasting_capacity() => Tier::Pinned,
            Priority::Pinned | Priority::Wanted => Tier::Main,
        };
        self.serial = self.serial.wrapping_add(1);
        let stats = EntryStats { serial: self.serial, tier, ..stats };
        self.queue_of(&stats).add(key, &stats);
        stats
    }

    /// While the main part has room, the window overflows into it.
    pub fn rebalance(&mut self, table: &impl Table) {
        while self.window.bytes > self.window_capacity()
            && let Some((key, stats)) = self.window.oldest(table)
            && self.main.bytes + self.pinned.bytes + stats.cost <= self.lasting_capacity()
        {
            self.promote(key, &stats, table);
        }
        for queue in [&mut self.spare, &mut self.window, &mut self.main, &mut self.pinned] {
            queue.drop_stale_items(table);
        }
    }

    /// The block has left the table.
    pub fn note_gone(&mut self, key: &BlockKey, stats: &EntryStats) {
        self.queue_of(stats).subtract(stats);
        if self.lent.remove(key).is_some() {
            self.spooled += stats.cost;
        }
        if self.ghosts[0].len() >= MIN_GHOSTS.max(2 * (self.window.blocks + self.main.blocks)) {
            self.ghosts = [HashMap::default(), std::mem::take(&mut self.ghosts[0])];
        }
        self.ghosts[0].insert(key.spread(), [stats.last_use, stats.earlier[0]]);
    }

    /// The block to remove for one of this `priority`, whose space `reserved` already counts.
    pub fn victim(&mut self, priority: Priority, now: Tick, table: &impl Table) -> Option<BlockKey> {
        if let Some((key, _)) = self.spare.oldest(table) {
            return Some(key);
        }
        let (candidate, oldest) = (self.window.oldest(table), self.main.oldest(table));
        let (Some((candidate, candidate_stats)), Some((oldest, oldest_stats))) = (candidate, oldest) else {
            return candidate.or(oldest).map(|(key, _)| key);
        };
        if priority == Priority::Wanted {
            return Some(if candidate_stats.last_use < oldest_stats.last_use { candidate } else { oldest });
        }
        if self.window.bytes + self.reserved <= self.window_capacity() {
            return Some(oldest);
        }
        if candidate_stats.earlier[1] > oldest_stats.last_use || now.saturating_sub(oldest_stats.last_use) > LONG_IDLE {
            self.promote(candidate, &candidate_stats, table);
            return Some(oldest);
        }
        Some(candidate)
    }

    /// `key` must be on top of the window's heap.
    fn promote(&mut self, key: BlockKey, stats: &EntryStats, table: &impl Table) {
        self.window.heap.pop();
        self.window.subtract(stats);
        self.main.add(key, stats);
        table.leave_window(&key);
    }

    fn queue_of(&mut self, stats: &EntryStats) -> &mut Queue {
        match stats.tier {
            Tier::Spare => &mut self.spare,
            Tier::Window => &mut self.window,
            Tier::Main => &mut self.main,
            Tier::Pinned => &mut self.pinned,
        }
    }
}

//! What is known of each segment: its size, how much of it lives, and when it was used.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use parking_lot::{Mutex, RwLock};

use crate::cache::eviction::{EntryStats, Tick, Tier};
use crate::cache::segments::table::MAX_SEGMENTS;
use crate::disk::TrustedFile;

const SHARDS: u32 = 256;
/// The unused ends of two files' last pages, and their directory entries.
const OVERHEAD_BYTES: u64 = 8704;
const LANDMARK_BYTES: u32 = 8 << 10;
/// A hit writes the time only if it has moved this far.
const HIT_GRAIN: Tick = 1000;

#[derive(Default)]
pub struct State {
    /// How the eviction order lists it. `None` once it is evicted.
    pub listing: Option<(Tick, Tier)>,
    pub evicted_from: Tier,
    /// The median of its objects' last uses two stays ago.
    pub earlier: Tick,
    pub data_len: u64,
    pub index_len: u64,
    /// What all entries cost that it ever had.
    pub written: u64,
    /// The same for those that live, by the tier of their objects.
    pub live: [u64; 4],
    /// The offsets of dead entries that are not yet erased.
    pub dead: Vec<u32>,
    /// For a line in each few pages of the index file: its entry's offset, and its own.
    pub landmarks: Vec<(u32, u32)>,
    pub takes_entries: bool,
    pub awaits_rewrite: bool,
    /// Its entries are being moved or dropped, or have been.
    pub is_leaving: bool,
    /// The number of the latest move into it.
    pub last_move: u64,
}

impl State {
    pub fn size(&self) -> u64 {
        self.data_len + self.index_len + OVERHEAD_BYTES
    }

    pub fn note_line(&mut self, offset: u32, at: u32) {
        if self.landmarks.last().is_none_or(|(_, last)| at - last >= LANDMARK_BYTES) {
            self.landmarks.push((offset, at));
        }
    }

    /// The part of the index file with the line of the entry at `offset`.
    pub fn lines_around(&self, offset: u32) -> Option<Range<u64>> {
        let next = self.landmarks.partition_point(|(first, _)| *first <= offset);
        let start_of = |place| self.landmarks.get(place).map(|(_, at): &(u32, u32)| u64::from(*at));
        Some(start_of(next.checked_sub(1)?)?..start_of(next).unwrap_or(self.index_len))
    }

    /// Whether over a quarter of it is dead.
    pub fn is_wasteful(&self) -> bool {
        4 * self.live_from(Tier::Spare) < 3 * self.written
    }

    /// For the objects of this tier and of those that stay longer.
    pub fn live_from(&self, tier: Tier) -> u64 {
        self.live[tier as usize..].iter().sum()
    }
}

/// A segment counts as used each time that half of its bytes have been. That ends a generation.
pub struct SegmentFile {
    /// Its name in this process, which is given out again.
    pub number: u32,
    /// Of its files. Later segments have greater ones.
    pub name: u64,
    pub open: RwLock<Option<Arc<TrustedFile>>>,
    pub state: Mutex<State>,
    pub last_use: AtomicU64,
    pub last_hit: AtomicU64,
    /// Never 0, which is the mark of an entry that was not used.
    generation: AtomicU8,
    used_bytes: AtomicU64,
    pub live_bytes: AtomicU64,
}

impl SegmentFile {
    pub fn stats(&self) -> Option<EntryStats> {
        let state = self.state.lock();
        let (listed, tier) = state.listing?;
        let (last_use, earlier) = (self.last_use.load(Relaxed), [0, state.earlier]);
        Some(EntryStats { cost: state.size(), last_use, earlier, listed, tier })
    }

    /// Says whether it is the entry's first use in this generation.
    pub fn note_use(&self, mark: &AtomicU8, cost: u64, now: Tick) -> bool {
        if now > self.last_hit.load(Relaxed) + HIT_GRAIN {
            self.last_hit.store(now, Relaxed);
        }
        let generation = self.generation.load(Relaxed);
        if mark.load(Relaxed) == generation {
            return false;
        }
        mark.store(generation, Relaxed);
        if 2 * (self.used_bytes.fetch_add(cost, Relaxed) + cost) >= self.live_bytes.load(Relaxed) {
            self.used_bytes.store(0, Relaxed);
            self.generation.store(generation % u8::MAX + 1, Relaxed);
            self.last_use.store(now, Relaxed);
        }
        true
    }

    /// Whether the entry with this mark seems to be in use, though the segment as a whole is not.
    pub fn is_in_use(&self, mark: &AtomicU8, now: Tick) -> bool {
        mark.load(Relaxed) == self.generation.load(Relaxed)
            && self.last_hit.load(Relaxed) > self.last_use.load(Relaxed).midpoint(now)
    }
}

type Shard = RwLock<HashMap<u32, Arc<SegmentFile>, foldhash::fast::RandomState>>;

pub struct SegmentFiles {
    shards: Box<[Shard]>,
    /// The numbers that are free again, and the first that was never given out.
    numbers: Mutex<(Vec<u32>, u32)>,
}

impl SegmentFiles {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), numbers: Mutex::default() }
    }

    fn shard(&self, number: u32) -> &Shard {
        &self.shards[(number % SHARDS) as usize]
    }

    pub fn with<T>(&self, number: u32, read: impl FnOnce(&Arc<SegmentFile>) -> T) -> Option<T> {
        self.shard(number).read().get(&number).map(read)
    }

    pub fn get(&self, number: u32) -> Option<Arc<SegmentFile>> {
        self.with(number, Arc::clone)
    }

    pub fn all(&self) -> Vec<Arc<SegmentFile>> {
        self.shards.iter().flat_map(|shard| shard.read().values().cloned().collect::<Vec<_>>()).collect()
    }

    /// `None` if there are too many.
    pub fn add(&self, name: u64, state: State, last_use: Tick) -> Option<Arc<SegmentFile>> {
        let (free, next) = &mut *self.numbers.lock();
        let number = free.pop().or_else(|| (*next < MAX_SEGMENTS).then(|| std::mem::replace(next, *next + 1)))?;
        let (open, last_hit, used_bytes, live_bytes) = Default::default();
        let (state, last_use, generation) = (Mutex::new(state), last_use.into(), 1.into());
        let segment = SegmentFile { number, name, open, state, last_use, last_hit, generation, used_bytes, live_bytes };
        Some(self.shard(number).write().entry(number).or_insert(Arc::new(segment)).clone())
    }

    /// No entry may be in it any more.
    pub fn remove(&self, segment: &SegmentFile) {
        self.shard(segment.number).write().remove(&segment.number);
        self.numbers.lock().0.push(segment.number);
    }
}

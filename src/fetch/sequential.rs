//! Detects a client that reads an object in ranges, each beginning where the last one ended.

use std::ops::Range;

use parking_lot::Mutex;

use crate::cache::ObjectId;

const SLOTS: u64 = 4096;
/// Readers of one object are followed apart while they are in different regions of this size.
const REGION_BYTES: u64 = 256 << 20;
/// Two neighbours in a row are too often chance.
const MIN_STEPS: u32 = 3;

#[derive(Clone, Copy, Default)]
struct SequentialRead {
    object: u64,
    start: u64,
    end: u64,
    steps: u32,
    prefetched_until: u64,
}

/// A newcomer takes the slot of whoever had it, who then only begins its count anew.
pub struct SequentialReads(Box<[Mutex<SequentialRead>]>);

impl Default for SequentialReads {
    fn default() -> Self {
        Self((0..SLOTS).map(|_| Mutex::default()).collect())
    }
}

impl SequentialReads {
    fn slot(&self, object: u64, offset: u64) -> &Mutex<SequentialRead> {
        &self.0[(object.wrapping_add(offset / REGION_BYTES) % SLOTS) as usize]
    }

    /// How a read stands to the one before it. It counts once it is noted.
    pub fn step(&self, object: ObjectId, range: &Range<u64>) -> Step {
        let object = object.spread();
        let last = *self.slot(object, range.start).lock();
        Step(match last {
            // Another reader, in step with the first.
            SequentialRead { end, .. } if last.object == object && end == range.end => None,
            SequentialRead { end, steps, .. } if last.object == object && end == range.start => {
                Some(SequentialRead { end: range.end, steps: steps.saturating_add(1), ..last })
            }
            _ => Some(SequentialRead { object, start: range.start, end: range.end, steps: 1, prefetched_until: 0 }),
        })
    }

    /// `prefetched_until` keeps the next read from asking peers for the same blocks again.
    pub fn note(&self, Step(read): Step, prefetched_until: u64) {
        if let Some(read) = read {
            let prefetched_until = prefetched_until.max(read.prefetched_until);
            *self.slot(read.object, read.end).lock() = SequentialRead { prefetched_until, ..read };
        }
    }
}

pub struct Step(Option<SequentialRead>);

impl Step {
    /// If the read is sequential: the bytes read so far, and the offset that prefetch has reached.
    pub fn progress(&self) -> Option<(u64, u64)> {
        self.0.filter(|read| read.steps >= MIN_STEPS).map(|read| (read.end - read.start, read.prefetched_until))
    }
}

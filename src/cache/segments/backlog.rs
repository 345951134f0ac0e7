//! The segments that wait for the cleaner. Each is in each queue at most once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::cache::segments::file::SegmentFile;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// Its space has been promised to others.
    Evict,
    /// It has dead entries that are not yet erased.
    Erase,
    /// It holds too much garbage, or dead bytes that cannot be overwritten.
    Rewrite,
}

#[derive(Default)]
pub struct Backlog {
    queues: Mutex<[VecDeque<Arc<SegmentFile>>; 3]>,
    evicted: Condvar,
}

impl Backlog {
    pub fn add(&self, job: Job, segment: &Arc<SegmentFile>) {
        self.queues.lock()[job as usize].push_back(segment.clone());
        if job == Job::Evict {
            self.evicted.notify_one();
        }
    }

    pub fn take(&self, job: Job) -> Option<Arc<SegmentFile>> {
        self.queues.lock()[job as usize].pop_front()
    }

    pub fn count(&self, job: Job) -> usize {
        self.queues.lock()[job as usize].len()
    }

    /// Only an eviction cuts the pause short. The other jobs gain from being gathered.
    pub fn pause(&self, pause: Duration) {
        let mut queues = self.queues.lock();
        if queues[Job::Evict as usize].is_empty() {
            self.evicted.wait_for(&mut queues, pause);
        }
    }
}

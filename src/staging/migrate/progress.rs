//! How far the current try of a move has come, and whether it is getting anywhere.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::faults;

/// A move that has neither sent a byte nor waited for its turn in this time has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Idle,
    /// It has seen its pointer.
    Starting,
    /// Its PUT or its upload is open at the origin.
    Sending,
}

pub struct Progress {
    size: u64,
    sent: AtomicU64,
    activity: Mutex<(Activity, Instant)>,
}

impl Progress {
    pub fn new(size: u64) -> Self {
        Self { size, sent: 0.into(), activity: Mutex::new((Activity::Idle, Instant::now())) }
    }

    pub fn begin_try(&self) {
        self.sent.store(0, Relaxed);
        self.set(Activity::Idle);
    }

    pub fn set(&self, activity: Activity) {
        *self.activity.lock() = (activity, Instant::now());
    }

    pub fn activity(&self) -> Activity {
        self.activity.lock().0
    }

    /// Also with no bytes, it shows that the move has not stalled.
    pub fn add(&self, bytes: u64) {
        self.sent.fetch_add(bytes, Relaxed);
        self.activity.lock().1 = Instant::now();
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed).min(self.size)
    }

    pub fn unsent(&self) -> u64 {
        self.size - self.sent()
    }

    pub fn has_stalled(&self) -> bool {
        self.activity.lock().1.elapsed() > faults::duration_or("move_stall_ms", STALL_TIMEOUT)
    }
}

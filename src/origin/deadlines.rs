//! How long an origin may stay silent. None of these bounds a whole request: each piece sent or received starts it anew.

use std::time::Duration;

use crate::faults;

/// For an object's bytes or headers.
pub const READ: Deadline = Deadline(120);
/// A store may search a large bucket for minutes before it says a word.
pub const LISTING: Deadline = Deadline(300);
/// Some stores say nothing while they complete or copy a large object. A client's write has the client's timeout too.
pub const LONG_WRITE: Deadline = Deadline(900);
/// After these a read is sent again beside the silent one, even with no hedge to spare.
pub const READ_OVERDUE: Deadline = Deadline(10);
pub const LISTING_OVERDUE: Deadline = Deadline(60);
/// How long a reply that has begun is tried for without progress, and a block for `warm`.
pub const BEGUN_REPLY: Deadline = Deadline(90);
pub const WARM: Deadline = Deadline(30);
/// A silent request counts as a stall after the first, and is remembered as one for the second.
pub const STALL: Deadline = Deadline(30);
pub const STALL_MEMORY: Deadline = Deadline(60);

/// In seconds.
#[derive(Clone, Copy)]
pub struct Deadline(u64);

impl Deadline {
    /// For a write of nearside's own, with a second for each MiB that the store must make durable.
    pub fn of_own_write(bytes: u64) -> Self {
        Self(LONG_WRITE.0.min(50 + (bytes >> 20)))
    }

    pub fn get(self) -> Duration {
        Duration::from_secs(self.0).div_f64(faults::value("origin_deadline_divisor").max(1) as f64)
    }
}

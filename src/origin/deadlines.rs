//! How long an origin may stay silent. None of these bounds a whole request: each piece sent or received starts it anew.

use std::time::Duration;

use crate::faults;
use crate::s3::{Target, fingerprint};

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
const MAX_SILENCES_KEPT: u64 = 10_000;

/// In seconds.
#[derive(Clone, Copy)]
pub struct Deadline(u64);

impl Deadline {
    /// For a write of nearside's own, with a second for each MiB that the store must make durable.
    pub fn of_own_write(bytes: u64) -> Self {
        Self(LONG_WRITE.0.min(45 + (bytes >> 20)))
    }

    /// For a write to a stage, which is near by. The client that waits for it must have time left for the origin.
    pub fn of_stage_write(bytes: u64) -> Self {
        Self(LONG_WRITE.0.min(15 + (bytes >> 23)))
    }

    pub fn get(self) -> Duration {
        Duration::from_secs(self.0).div_f64(faults::value("origin_deadline_divisor").max(1) as f64)
    }
}

/// The writes whose last try met its deadline. Each gets twice as long next time, so that a slow store is not taken
/// for a silent one for ever.
pub struct Silences(moka::sync::Cache<u128, Deadline>);

impl Default for Silences {
    fn default() -> Self {
        Self(moka::sync::Cache::new(MAX_SILENCES_KEPT))
    }
}

impl Silences {
    pub fn deadline(&self, target: &Target, usual: Deadline) -> Deadline {
        Deadline(self.0.get(&name_of(target)).map_or(usual.0, |longer| longer.0.max(usual.0)))
    }

    pub fn note(&self, target: &Target, met: Deadline) {
        self.0.insert(name_of(target), Deadline(LONG_WRITE.0.min(2 * met.0)));
    }

    pub fn forget(&self, target: &Target) {
        self.0.invalidate(&name_of(target));
    }
}

/// Without the upload's id, which changes when a move begins again.
fn name_of(Target { bucket, key, query, .. }: &Target) -> u128 {
    fingerprint(&[bucket.as_str(), key, query.get("partNumber").unwrap_or_default()].map(str::as_bytes))
}

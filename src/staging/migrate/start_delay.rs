//! Delays a large move until this node's clients pause in their writing.
//!
//! A checkpoint ends with small calls that the job waits for, such as the write and the rename of its metadata. They go
//! to the origin one after another, and each would queue behind the move on the link.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::staging::migrate::rate_limiter::{MovePriority, RateLimiter};
use crate::{clock, faults};

/// A smaller move does not fill the link for long.
const MIN_BYTES: u64 = 16 << 20;
/// Longer than the few reads between two of those calls take.
const PAUSE: Duration = Duration::from_millis(500);
/// From the write's acknowledgement, so that steady writers cost the link no throughput.
const MAX_DELAY: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct StartDelay {
    /// The clients' writes under way, and when the last one ended.
    writes: Mutex<(usize, Option<Instant>)>,
}

/// Held for as long as a client's write is handled.
pub struct ClientWrite<'a>(&'a StartDelay);

impl Drop for ClientWrite<'_> {
    fn drop(&mut self) {
        let mut writes = self.0.writes.lock();
        *writes = (writes.0 - 1, Some(Instant::now()));
    }
}

impl StartDelay {
    pub fn note_write(&self) -> ClientWrite<'_> {
        self.writes.lock().0 += 1;
        ClientWrite(self)
    }

    /// Ends at once for a move that somebody waits for, or whose data is at risk.
    pub async fn wait(&self, size: u64, acknowledged: Instant, limiter: &RateLimiter) {
        let is_busy = || {
            let (under_way, last_end) = *self.writes.lock();
            under_way > 0 || last_end.is_some_and(|at| at.elapsed() < PAUSE)
        };
        while size >= MIN_BYTES
            && is_busy()
            && (limiter.priority)() == MovePriority::Background
            && clock::now() < acknowledged + faults::duration_or("move_delay_ms", MAX_DELAY)
        {
            limiter.progress.add(0);
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }
}

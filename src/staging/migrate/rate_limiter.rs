//! Shares the link among moves: a cap on their bandwidth and their parts in flight, which urgent moves pass.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::Bandwidth;
use crate::staging::migrate::progress::Progress;
use crate::staging::store::DataStream;
use crate::telemetry::metrics;

/// For each `MovePriority`. A part holds a connection and up to about 2 MiB.
const MAX_PARTS: u64 = 32;
/// Fewer parts run under a low cap, so that none trickles until the origin hangs up.
const MIN_BYTES_PER_SECOND_PER_PART: u64 = 1 << 20;
const STEP_BYTES: usize = 64 << 10;
/// How soon a waiting move notices that it has become urgent.
const POLL_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MovePriority {
    /// A request waits for it.
    Awaited,
    /// A flush or a shutdown does.
    Flushing,
    Background,
}

pub struct Link {
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
    parts: [Arc<Semaphore>; 3],
}

impl Link {
    pub fn new(Bandwidth(bytes_per_second): Bandwidth) -> Arc<Self> {
        let capped =
            bytes_per_second.map_or(MAX_PARTS, |rate| (rate / MIN_BYTES_PER_SECOND_PER_PART).clamp(1, MAX_PARTS));
        let parts = [MAX_PARTS, MAX_PARTS, capped].map(|parts| Arc::new(Semaphore::new(parts as usize)));
        Arc::new(Self { bytes_per_second, free_at: Mutex::new(Instant::now()), parts })
    }
}

/// One move's use of the link.
#[derive(Clone)]
pub struct RateLimiter {
    pub link: Arc<Link>,
    pub priority: Arc<dyn Fn() -> MovePriority + Send + Sync>,
    pub progress: Arc<Progress>,
}

impl RateLimiter {
    /// The right to send one part.
    pub async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        loop {
            let priority = (self.priority)();
            tokio::select! {
                permit = self.link.parts[priority as usize].clone().acquire_owned() => return permit.ok(),
                () = self.until_priority_is_not(priority) => {}
            }
        }
    }

    async fn until_priority_is_not(&self, priority: MovePriority) {
        while (self.priority)() == priority {
            // To wait for the link is not to stall.
            self.progress.add(0);
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }

    pub fn throttle(&self, data: DataStream) -> DataStream {
        let progress = self.progress.clone();
        let count = move |piece: &Bytes| {
            progress.add(piece.len() as u64);
            metrics::MOVED_BYTES.inc_by(piece.len() as u64);
        };
        let Some(rate) = self.link.bytes_per_second else { return data.inspect_ok(count).boxed() };
        let limiter = self.clone();
        let steps = |piece: Bytes| {
            stream::iter(
                (0..piece.len())
                    .step_by(STEP_BYTES)
                    .map(move |at| Ok(piece.slice(at..piece.len().min(at + STEP_BYTES)))),
            )
        };
        let limited = data.map_ok(steps).try_flatten().and_then(move |step: Bytes| {
            let limiter = limiter.clone();
            async move {
                limiter.spend(Duration::from_secs_f64(step.len() as f64 / rate as f64)).await;
                Ok(step)
            }
        });
        limited.inspect_ok(count).boxed()
    }

    async fn spend(&self, cost: Duration) {
        if (self.priority)() != MovePriority::Background {
            return;
        }
        let until = {
            let mut free_at = self.link.free_at.lock();
            // A little credit makes up for timers that fire late.
            *free_at = (*free_at).max(Instant::now() - POLL_PERIOD / 4) + cost;
            *free_at
        };
        let _ = tokio::time::timeout_at(until.into(), self.until_priority_is_not(MovePriority::Background)).await;
    }
}

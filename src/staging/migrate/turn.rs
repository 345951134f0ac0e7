//! Lands a node's moves under one rule in the order in which their writes were acknowledged.
//!
//! Some stores date an object by the start of its upload and others by its end, so a move both starts and ends in its
//! turn. In between, the moves run side by side.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};

use crate::staging::migrate::progress::{Activity, Progress};
use crate::staging::store::DataStream;

const POLL_PERIOD: Duration = Duration::from_millis(50);
/// A PUT waits for its turn over its last bytes, with pauses that no store takes for a dead client.
const TAIL_BYTES: u64 = 120;
const TAIL_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Turn {
    pub own: Arc<Progress>,
    /// The earlier moves that are still to land, without those that are stuck.
    pub earlier: Arc<dyn Fn() -> Vec<Arc<Progress>> + Send + Sync>,
    /// Whenever a move has started or landed.
    pub changed: Arc<Notify>,
}

impl Turn {
    /// An upload in parts may be opened once the earlier moves have started.
    pub async fn to_open_upload(&self) {
        self.until_each(|earlier| earlier.activity() == Activity::Sending).await;
    }

    /// A PUT cannot wait for long once it has started, so it starts when no earlier move has more left than it has.
    pub async fn to_put(&self) {
        self.until_each(|earlier| earlier.activity() == Activity::Sending && earlier.unsent() <= self.own.unsent())
            .await;
    }

    pub fn note_started(&self) {
        self.own.set(Activity::Sending);
        self.changed.notify_waiters();
    }

    pub async fn to_land(&self) {
        self.until_each(|_| false).await;
    }

    /// The same body, whose last byte comes in its turn or after ten minutes. Meanwhile it gives up `permit`.
    pub fn hold_tail(&self, data: DataStream, size: u64, permit: Option<OwnedSemaphorePermit>) -> DataStream {
        let (turn, permit, mut rest) = (self.clone(), Arc::new(Mutex::new(permit)), size);
        let pieces = data.map_ok(move |mut piece| {
            rest = rest.saturating_sub(piece.len() as u64);
            let tail = piece.split_off(piece.len().saturating_sub(TAIL_BYTES.saturating_sub(rest) as usize));
            let tail = stream::unfold((tail, turn.clone(), permit.clone()), |(mut tail, turn, permit)| async move {
                if tail.is_empty() {
                    return None;
                }
                drop(permit.lock().take());
                let is_due = tokio::time::timeout(TAIL_PAUSE, turn.to_land()).await.is_ok();
                Some((tail.split_to(if is_due { tail.len() } else { 1 }), (tail, turn, permit)))
            });
            stream::iter((!piece.is_empty()).then_some(piece)).chain(tail).map(Ok)
        });
        pieces.try_flatten().boxed()
    }

    async fn until_each(&self, is_far_enough: impl Fn(&Progress) -> bool) {
        loop {
            let changed = self.changed.notified();
            if (self.earlier)().iter().all(|earlier| earlier.has_stalled() || is_far_enough(earlier)) {
                return;
            }
            let _ = tokio::time::timeout(POLL_PERIOD, changed).await;
            self.own.add(0);
        }
    }
}

//! The fills under way: one for each block however many ask, which all of them read as its bytes arrive.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cache::block::{Block, BlockKey};
use crate::cache::data::Data;
use crate::cache::label::LabelName;

#[derive(Clone)]
pub(super) struct Progress {
    pub(super) block: Block,
    pub(super) data: Data,
    pub(super) readable: u64,
}

#[derive(Default)]
pub(super) struct Fills {
    pub(super) by_place: HashMap<BlockKey, Fill>,
    /// Those that still run for their readers, after another version's took their place or they were voided.
    pub(super) overtaken: Vec<(BlockKey, Fill)>,
    /// How many of them all share another's request.
    pub(super) followers: usize,
}

impl Fills {
    /// The fills that `is_chosen` picks get no new readers, and leave nothing in the cache.
    pub fn void(&mut self, is_chosen: impl Fn(&BlockKey, Option<&LabelName>) -> bool) {
        self.overtaken.extend(self.by_place.extract_if(|key, fill| is_chosen(key, fill.1.name.get())));
        for (_, fill) in self.overtaken.iter().filter(|(key, fill)| is_chosen(key, fill.1.name.get())) {
            *fill.1.is_void.lock() = true;
        }
    }
}

/// Through how many other nodes a fill's bytes may come. A read for a peer waits only for a fill with fewer hops than
/// its requester's, so nodes that disagree on a block's owner never wait for each other in a ring.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hops {
    None,
    One,
    Two,
}

pub struct Provenance {
    pub hops: Hops,
    pub(super) is_peer_hit: AtomicBool,
    /// Unknown while the GET that validates is under way.
    pub(super) name: OnceLock<LabelName>,
    pub(super) is_void: Arc<Mutex<bool>>,
    pub(super) abandoned: CancellationToken,
    /// When it began, or last gave its readers more.
    pub(super) advanced_at: Mutex<Instant>,
}

impl Provenance {
    pub fn set_peer_hit(&self, is_peer_hit: bool) {
        self.is_peer_hit.store(is_peer_hit, Relaxed);
    }

    /// Whether the bytes were in a peer's cache already.
    pub fn is_peer_hit(&self) -> bool {
        self.is_peer_hit.load(Relaxed)
    }
}

/// A reader's view of a fill.
#[derive(Clone)]
pub struct Fill(pub(super) watch::Receiver<Option<Progress>>, pub(super) Arc<Provenance>);

impl Fill {
    pub fn provenance(&self) -> &Provenance {
        &self.1
    }

    /// Ends the fill, unless somebody else waits for it.
    pub fn abandon(&self) {
        // The fill's task, the table of fills and this view.
        if Arc::strong_count(&self.1) <= 3 {
            self.1.abandoned.cancel();
        }
    }

    pub async fn stalled_for(&self, time: Duration) {
        let left = || time.checked_sub(self.1.advanced_at.lock().elapsed());
        while let Some(left) = left() {
            tokio::time::sleep(left).await;
        }
    }

    /// Waits until the fill is over, however it went.
    pub async fn ended(&mut self) {
        while self.0.changed().await.is_ok() {}
    }

    /// Waits for the byte at `offset` in the block, and gives the data and how much of it can be read. `None` if the
    /// fill has failed or is of another version.
    pub async fn reach(&mut self, block: &Block, offset: u64) -> Option<(Data, u64)> {
        let is_settled = |progress: &Progress| progress.block != *block || progress.readable > offset;
        let progress = self.0.wait_for(|progress| progress.as_ref().is_some_and(is_settled)).await.ok()?.clone()?;
        (progress.block == *block).then_some((progress.data, progress.readable))
    }
}

//! One staged write that this node looks after, from its commit until its data is freed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, header};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::clock;
use crate::cluster::Cluster;
use crate::origin::StallWatch;
use crate::s3::{HeadersExt, Target, etag_of_bytes, same_etag};
use crate::staging::migrate::progress::Progress;
use crate::staging::migrate::state::MoveState;
use crate::staging::pointer::Pointer;
use crate::staging::store::{Location, Mirror, MoveRecord, PeerDisk, StagedWrite, Store};

/// No commit is acknowledged later than this after its record.
const COMMIT_SECONDS: u64 = 35;
/// The cap on bandwidth is back this soon after a flush has gone.
const URGENCY_LIFE: Duration = Duration::from_secs(3);

pub struct Job {
    /// In a bucket, or on this node's own disk. Each holder frees its own copy.
    pub write: StagedWrite,
    /// The other holders in their order, of which `rank` are ahead of this node.
    pub others: Vec<PeerDisk>,
    pub rank: usize,
    state: Mutex<MoveState>,
    /// The move's record as the stage has it, and when it was saved.
    saved: Mutex<Option<(MoveRecord, Instant)>>,
    /// Has a running move look whether its pointer is still there.
    pub interrupt: Notify,
    /// Held while a move notes its upload. A note that is broken off may land after the write has been freed.
    pub noting: tokio::sync::Mutex<()>,
    pub progress: Arc<Progress>,
    pub stalls: StallWatch,
}

impl Job {
    pub fn new(write: StagedWrite, cluster: &Arc<Cluster>) -> Arc<Self> {
        let holders =
            write.record.stage.as_ref().and_then(|name| Mirror::holders_in(name, Some(&write.store), cluster));
        let holders = holders.unwrap_or_default();
        let of_peer = |holder: &Arc<dyn Store>| match holder.location() {
            Location::Peer(disk) => Some(disk.clone()),
            _ => None,
        };
        let rank = holders.iter().take_while(|holder| !holder.is_own_disk()).count();
        Arc::new(Self {
            others: holders.iter().filter_map(of_peer).collect(),
            rank,
            state: Mutex::new(MoveState::new(rank > 0)),
            saved: Mutex::default(),
            interrupt: Notify::new(),
            noting: tokio::sync::Mutex::default(),
            progress: Arc::new(Progress::new(write.record.size)),
            stalls: StallWatch::default(),
            write,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, MoveState> {
        self.state.lock()
    }

    /// Why the move does not get on, though no try of it has failed.
    pub fn stall(&self) -> Option<&'static str> {
        self.stalls.is_stalled().then_some("a store has left one of its requests unanswered")
    }

    pub fn target(&self) -> Target {
        self.write.record.to.target()
    }

    pub async fn reload_record(&self) {
        if let Ok(Some(saved)) = self.write.store.load::<MoveRecord>(&self.write.record.id.move_name()).await {
            self.state().merge(saved);
        }
    }

    /// Saves the move's record if it has changed or is older than `max_age`. A failure costs only time, so it is not
    /// one.
    pub async fn save_record(&self, max_age: Duration) {
        let record = self.state().record();
        let is_saved =
            self.saved.lock().as_ref().is_some_and(|(saved, at)| *saved == record && clock::since(*at) < max_age);
        if is_saved || self.state().is_freed() {
            return;
        }
        match self.write.store.save(&self.write.record.id.move_name(), &record).await {
            Ok(()) => *self.saved.lock() = Some((record, clock::now())),
            Err(error) => tracing::debug!(%error, "cannot note a move's progress"),
        }
    }

    /// Whether it is pending, or its commit is so recent that a client may still be told of it.
    pub fn may_be_acknowledged(&self) -> bool {
        let state = self.state();
        state.is_pending() || (!state.is_settled() && clock::unix_seconds() < self.write.record.time + COMMIT_SECONDS)
    }

    /// To be called again and again for as long as the flush waits.
    pub fn note_flush(&self) {
        self.state().set_flushing_until(Instant::now() + URGENCY_LIFE);
    }

    /// Where to read the data: here, and at the other holders where this copy is damaged.
    pub fn copies(&self) -> Arc<dyn Store> {
        let others = self.others.iter().map(|disk| Arc::new(disk.clone()) as Arc<dyn Store>);
        Mirror::of(std::iter::once(self.write.store.clone()).chain(others).collect())
    }

    /// By its header or else by its body, as a client that edits an object's metadata drops the header.
    pub fn is_own_pointer(&self, head: &HeaderMap) -> bool {
        let own = Pointer::new(&self.write.record, self.write.store.name());
        Pointer::in_head(head).is_some_and(|pointer| pointer.id == own.id)
            || head.text(header::ETAG).is_some_and(|etag| same_etag(etag, &etag_of_bytes(&own.body())))
    }
}

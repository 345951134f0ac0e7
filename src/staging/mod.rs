//! Writes that wait near by while the origin holds a pointer in their place. See `docs/write-acceleration.md`.
//!
//! The one invariant: staged data is freed only after a HEAD, begun once the commit was settled, has shown that the key
//! does not hold the write's pointer. `migrate/step.rs` keeps it for each copy, and `sweep.rs` frees only data that no record names.

pub mod admit;
pub mod cache_writes;
pub mod commit;
pub mod copy;
pub mod flush;
pub mod guard;
pub mod holders;
pub mod hurry;
pub mod keep_alive;
pub mod linger;
pub mod lookup;
pub mod losses;
pub mod migrate;
pub mod multipart;
pub mod only_copies;
pub mod ordering;
pub mod origin_fence;
pub mod own_uploads;
pub mod peer_server;
pub mod pointer;
pub mod probe;
pub mod put;
pub mod receive;
pub mod recent;
pub mod release;
pub mod reload;
pub mod replay;
pub mod request;
pub mod route;
pub mod rule_probe;
pub mod stage_probe;
pub mod start;
pub mod status;
pub mod store;
pub mod submit;
pub mod sweep;
pub mod write_through;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Cluster;
use crate::config::{Rule, Rules};
use crate::live::Live;
use crate::metadata::Metadata;
use crate::origin::Origins;
use crate::s3::Target;
use crate::staging::migrate::job::Job;
use crate::staging::migrate::mover::Mover;
use crate::staging::migrate::start_delay::ClientWrite;
use crate::staging::multipart::journal::Journal;
use crate::staging::recent::RecentCalls;
use crate::staging::rule_probe::{Plan, RuleProbe};
use crate::staging::store::{DiskStore, Location, Mirror, Record, Store, WriteId};
use crate::staging::write_through::WriteThroughReason;

pub use lookup::{IfLost, KeyState, Lookup};
pub use pointer::{POINTER_BYTES, POINTER_HEADER, Pointer, refuse_reserved};
pub use request::WriteRequest;

/// How long a write waits for the first probe before it goes through.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Staging {
    /// Names this node's disk in pointers.
    node: String,
    origins: Arc<Origins>,
    rules: Live<Rules>,
    metadata: Arc<Metadata>,
    cluster: Arc<Cluster>,
    recent: RecentCalls,
    pub write_cache: Arc<cache_writes::WriteCache>,
    pub losses: Arc<losses::Losses>,
    probes: Live<Vec<Arc<RuleProbe>>>,
    probe_tasks: parking_lot::Mutex<Vec<(Arc<RuleProbe>, AbortOnDropHandle<()>)>>,
    /// Open also without a rule, if earlier writes may be waiting in it.
    disk: Option<Arc<DiskStore>>,
    /// The same behind a breaker.
    disk_for_peers: Option<Arc<dyn Store>>,
    /// Each behind a breaker.
    buckets: Vec<Arc<dyn Store>>,
    journal: Arc<Journal>,
    mover: Arc<Mover>,
    records: moka::sync::Cache<WriteId, Arc<Record>>,
    is_stopping: AtomicBool,
    tasks: parking_lot::Mutex<Vec<AbortOnDropHandle<()>>>,
}

impl Staging {
    pub fn note_client_write(&self) -> ClientWrite<'_> {
        self.mover.start_delay.note_write()
    }

    pub fn has_rule_for(&self, target: &Target) -> bool {
        self.probes.load().iter().any(|probe| probe.prefix.covers(&target.bucket, &target.key))
    }

    pub async fn plan(&self, rule: &Rule) -> Result<Plan, WriteThroughReason> {
        let probes = self.probes.load_full();
        let probe =
            probes.iter().find(|probe| probe.rule.prefix == rule.prefix).ok_or(WriteThroughReason::Unsupported)?;
        let _ = tokio::time::timeout(FIRST_PROBE_TIMEOUT, probe.verdict.subscribe().wait_for(Option::is_some))
            .await
            .map(drop);
        match *probe.verdict.borrow() {
            _ if self.is_stopping.load(SeqCst) => Err(WriteThroughReason::Stopping),
            _ if self.mover.is_full() => Err(WriteThroughReason::Full),
            _ if probe.store.outage().is_some() => Err(WriteThroughReason::Unreachable),
            Some(Ok(_)) if self.lack_of_holders(rule).is_some() => Err(WriteThroughReason::Copies),
            Some(Ok(protocol)) => Ok(Plan { probe: probe.clone(), protocol }),
            _ => Err(WriteThroughReason::Unsupported),
        }
    }

    /// It refuses any name that is not a stage's.
    pub fn disk(&self) -> Option<Arc<dyn Store>> {
        self.disk.clone().map(|disk| disk as Arc<dyn Store>)
    }

    /// The stages that this node reaches by itself.
    fn own_stores(&self) -> impl Iterator<Item = Arc<dyn Store>> {
        self.disk().into_iter().chain(self.buckets.iter().cloned())
    }

    /// A stage is looked up among those configured, and never dialled on the word of a pointer or a client.
    pub fn store_named(&self, name: &str) -> Option<Arc<dyn Store>> {
        let of_disks = || {
            let is_known =
                |holder: &Arc<dyn Store>| !matches!(holder.location(), Location::Peer(it) if it.peer().is_err());
            let holders = Mirror::holders_in(name, self.disk().as_ref(), &self.cluster)?;
            holders.iter().any(is_known).then(|| Mirror::of(holders))
        };
        self.own_stores().find(|store| store.name() == name).or_else(of_disks)
    }

    /// While the node is about to go, its disk takes no new data, and what is there moves at full speed.
    pub fn set_draining(&self, is_draining: bool) {
        self.disk.iter().for_each(|disk| disk.set_draining(is_draining));
        self.mover.set_uncapped(is_draining || self.is_stopping.load(SeqCst));
    }

    /// Whether this node's disk has a copy of an acknowledged write that has not moved.
    pub fn holds_writes_on_disk(&self) -> bool {
        let is_on_disk = |job: &Arc<Job>| job.write.store.is_own_disk() && job.state().is_pending();
        self.mover.jobs().iter().any(is_on_disk) || !self.mover.unreadable().is_empty()
    }

    /// From now on every write goes through.
    pub fn stop_staging(&self) {
        self.is_stopping.store(true, SeqCst);
        self.set_draining(true);
    }

    /// Ends the background work. What has not moved stays in its stage.
    pub fn close(&self) {
        self.tasks.lock().clear();
        self.probe_tasks.lock().clear();
    }
}

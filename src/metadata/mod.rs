//! Who may read which version of an object, and how a write through any node ends that.

pub mod answers;
pub mod change;
pub mod effect;
pub mod epochs;
pub mod fence;
pub mod invalidation;
pub mod ledger;
pub mod outages;
pub mod restart;
pub mod sweeps;
pub mod turns;
pub mod validations;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tokio::sync::{Semaphore, mpsc};

use crate::cache::{Cache, ObjectId, Search};
use crate::cluster::{Cluster, Peer};
use crate::listing::Listings;
use crate::metadata::change::Change;
use crate::metadata::invalidation::{Invalidation, InvalidationLog};
use crate::metadata::outages::Outages;
use crate::metadata::sweeps::Sweeps;
use crate::metadata::validations::Validations;
use crate::s3::Prefix;

const MAX_BACKGROUND_EVICTIONS: usize = 1024;

/// Who else must learn of the writes through this process.
pub enum Audience {
    Nobody,
    Peers(Arc<Cluster>, InvalidationLog),
    /// The node that this process will run once it has the folders.
    Successor(mpsc::Sender<Change>),
}

pub struct Metadata {
    pub validations: Arc<Validations>,
    pub listings: Arc<Listings>,
    pub outages: Outages,
    /// Those of which this node is the coordinator.
    pub sweeps: Sweeps,
    scanned_at: OnceLock<Instant>,
    /// Of the writes that the ledger notes.
    writes_begun: AtomicU64,
    writes_ended: AtomicU64,
    cache: Arc<Cache>,
    audience: Audience,
    background_evictions: Arc<Semaphore>,
}

impl Metadata {
    pub fn new(
        memory_bytes: u64,
        cache: &Arc<Cache>,
        listings: Arc<Listings>,
        state_dir: &Path,
        audience: Audience,
    ) -> Arc<Self> {
        Arc::new(Self {
            validations: Arc::new(Validations::new(memory_bytes, cache, state_dir)),
            outages: Outages::new(),
            sweeps: Sweeps::default(),
            scanned_at: OnceLock::new(),
            writes_begun: 0.into(),
            writes_ended: 0.into(),
            listings,
            cache: cache.clone(),
            audience,
            background_evictions: Arc::new(Semaphore::new(MAX_BACKGROUND_EVICTIONS)),
        })
    }

    /// For a write through this node.
    pub fn announce(&self, changes: &[Change]) {
        self.apply(changes);
        match &self.audience {
            Audience::Nobody => {}
            Audience::Peers(_, log) => {
                let is_heeded = |it: &&Change| !matches!(it, Change::Listing(event) if !self.listings.heeds(event));
                changes.iter().filter(is_heeded).for_each(|change| log.add(change))
            }
            Audience::Successor(sender) => changes.iter().for_each(|change| drop(sender.try_send(change.clone()))),
        }
    }

    /// For the writes through a peer.
    pub fn invalidate(&self, invalidation: &Invalidation) {
        let changes = invalidation.changes();
        self.apply(&changes);
        if changes.iter().any(|change| matches!(change, Change::Object(_) | Change::Attributes(_))) {
            self.listings.check_names_given(invalidation.listings.as_ref());
        }
        if invalidation.everything {
            self.listings.forget(None);
            self.validations.doubt(None);
        }
    }

    /// Never ends for a node that has peers.
    pub async fn keep_invalidating(&self) {
        if let Audience::Peers(cluster, log) = &self.audience {
            log.keep_delivering(cluster).await;
        }
    }

    /// Sends the invalidations that are still owed.
    pub async fn flush(&self) {
        if let Audience::Peers(cluster, log) = &self.audience {
            log.deliver(&cluster.view()).await;
        }
    }

    /// Whether the peer has heard of every write of the object through this node. It is told now if need be.
    pub async fn catch_up(&self, peer: &Arc<Peer>, object: ObjectId) -> bool {
        let Audience::Peers(_, log) = &self.audience else { return true };
        log.catch_up(peer, object).await
    }

    /// Whether the peer has heard of every write through this node.
    #[cfg(feature = "testing")]
    pub fn has_told(&self, name: &str) -> bool {
        let Audience::Peers(cluster, log) = &self.audience else { return false };
        cluster.view().named(name).is_some_and(|peer| log.has_told(&peer))
    }

    fn apply(&self, changes: &[Change]) {
        let written =
            changes.iter().filter_map(|it| if let Change::Object(object) = it { Some(*object) } else { None });
        self.cache.drop_objects(&written.collect::<Vec<_>>());
        for change in changes {
            match change {
                Change::Attributes(object) | Change::Object(object) => self.validations.forget(*object),
                Change::Bucket(bucket) => {
                    self.validations.doubt(Some(bucket));
                    self.listings.forget(Some(bucket));
                }
                Change::Listing(event) => self.listings.apply(event),
                Change::Prefix(prefix) => {
                    self.validations.doubt(Some(&prefix.bucket));
                    self.listings.forget(Some(&prefix.bucket));
                    self.evict_in_background(Prefix::clone(prefix));
                }
            }
        }
    }

    fn evict_in_background(&self, prefix: Prefix) {
        let (cache, permit) = (self.cache.clone(), self.background_evictions.clone().try_acquire_owned());
        let evict = async move {
            let evicted = match permit {
                Ok(_held) => cache.evict(prefix.clone(), Default::default(), Search::Deleted).await,
                Err(_) => Err(std::io::Error::other("too many prefixes were deleted at once")),
            };
            if let Err(error) = evicted {
                tracing::warn!(%prefix, %error, "cannot drop the blocks of a deleted prefix; run `nearside evict`");
            }
        };
        // A fence can be dropped while the runtime shuts down.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(evict);
        }
    }
}

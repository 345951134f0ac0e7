//! Who may read which version of an object, and how a write through any node ends that.

pub mod change;
pub mod effect;
pub mod epochs;
pub mod fence;
pub mod invalidation;
pub mod validations;

use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc};

use crate::cache::{Cache, ObjectId, Search};
use crate::cluster::{Cluster, Peer};
use crate::listing::Listings;
use crate::metadata::change::Change;
use crate::metadata::invalidation::{Invalidation, InvalidationLog};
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
    pub validations: Validations,
    pub listings: Arc<Listings>,
    cache: Arc<Cache>,
    audience: Audience,
    background_evictions: Arc<Semaphore>,
}

impl Metadata {
    pub fn new(memory_bytes: u64, cache: &Arc<Cache>, listings: Arc<Listings>, audience: Audience) -> Arc<Self> {
        Arc::new(Self {
            validations: Validations::new(memory_bytes),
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
            self.validations.forget_all();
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

    fn apply(&self, changes: &[Change]) {
        let written =
            changes.iter().filter_map(|it| if let Change::Object(object) = it { Some(*object) } else { None });
        self.cache.drop_objects(&written.collect::<Vec<_>>());
        for change in changes {
            match change {
                Change::Attributes(object) | Change::Object(object) => self.validations.forget(*object),
                Change::Bucket(bucket) => {
                    self.validations.forget_bucket(bucket);
                    self.listings.forget(Some(bucket));
                }
                Change::Listing(event) => self.listings.apply(event),
                Change::Prefix(prefix) => {
                    self.validations.forget_bucket(&prefix.bucket);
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

//! Tells the other nodes of writes through this one, so that they end their validations and drop the old blocks.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::cache::ObjectId;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::cluster::{Cluster, MAX_CALLS_AT_ONCE, Peer, Release, View};
use crate::listing::{Listings, News};
use crate::metadata::change::Change;

/// A peer that is further behind than this ends all its validations, and keeps the blocks of the changes it missed.
const MAX_CHANGES_KEPT: usize = 1 << 18;
const MAX_CHANGES_PER_MESSAGE: usize = 1 << 13;
const MAX_NAMES_KEPT: usize = 1 << 16;
const MIN_PAUSE: Duration = Duration::from_millis(5);
/// So that a node which never stops writing sends at most a thousand invalidations a second.
const PAUSE_PER_PEER: Duration = Duration::from_millis(1);
/// How soon a peer that has come up, or that missed an invalidation, is told.
const RETRY_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Invalidation {
    objects: Vec<ObjectId>,
    /// Those of `objects` that were written or deleted.
    replaced: BTreeSet<ObjectId>,
    buckets: Vec<String>,
    /// As `s3://BUCKET/PREFIX`.
    deleted_prefixes: Vec<String>,
    pub everything: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listings: Option<News>,
}

impl Invalidation {
    pub fn changes(&self) -> Vec<Change> {
        let objects = self.objects.iter().map(|object| match self.replaced.contains(object) {
            true => Change::Object(*object),
            false => Change::Attributes(*object),
        });
        let buckets = self.buckets.iter().map(|bucket| Change::Bucket(bucket.as_str().into()));
        let prefixes = self.deleted_prefixes.iter().filter_map(|it| Some(Change::Prefix(Arc::new(it.parse().ok()?))));
        let events = self.listings.iter().flat_map(|news| &news.events).map(|it| Change::Listing(Arc::new(it.clone())));
        objects.chain(buckets).chain(prefixes).chain(events).collect()
    }

    fn add(&mut self, change: &Change, drops_blocks: bool) {
        match change {
            Change::Attributes(object) => self.objects.push(*object),
            Change::Object(object) => {
                self.objects.push(*object);
                self.replaced.extend(drops_blocks.then_some(object));
            }
            Change::Prefix(prefix) => {
                self.buckets.push(prefix.bucket.clone());
                self.deleted_prefixes.extend(drops_blocks.then(|| prefix.to_string()));
            }
            Change::Bucket(bucket) => self.buckets.push(bucket.to_string()),
            Change::Listing(event) => {
                self.listings.iter_mut().filter(|_| drops_blocks).for_each(|news| news.add(event))
            }
        }
    }
}

#[derive(Default)]
struct Log {
    latest: VecDeque<Change>,
    /// How many changes the node of each name has had. One that comes back under another address goes on from there, and
    /// so keeps the blocks, records and permissions that it has got since.
    applied: HashMap<String, u64>,
}

pub struct InvalidationLog {
    listings: Arc<Listings>,
    log: Mutex<Log>,
    /// Of all changes so far. It changes under the lock on `log`.
    count: AtomicU64,
    added: Notify,
}

impl InvalidationLog {
    pub fn new(listings: &Arc<Listings>) -> Self {
        Self { listings: listings.clone(), log: Mutex::default(), count: 0.into(), added: Notify::new() }
    }

    pub fn add(&self, change: &Change) {
        let mut log = self.log.lock();
        if log.latest.len() == MAX_CHANGES_KEPT {
            log.latest.pop_front();
        }
        log.latest.push_back(change.clone());
        self.count.fetch_add(1, SeqCst);
        self.added.notify_one();
    }

    /// Never ends.
    pub async fn keep_delivering(&self, cluster: &Cluster) {
        loop {
            let sent = self.deliver(&cluster.view()).await;
            tokio::time::sleep(MIN_PAUSE.max(PAUSE_PER_PEER * sent as u32)).await;
            let _ = tokio::time::timeout(RETRY_PERIOD, self.added.notified()).await;
        }
    }

    /// Brings every peer that is up to the end of the log, and says how many were behind. One that is down keeps its
    /// place.
    pub async fn deliver(&self, view: &View) -> usize {
        let count = self.count.load(SeqCst);
        let behind: Vec<_> = view.up.iter().filter(|peer| peer.invalidations_sent.load(SeqCst) < count).collect();
        let calls: Vec<_> = behind.iter().map(|peer| self.send(peer, count)).collect();
        stream::iter(calls).buffer_unordered(MAX_CALLS_AT_ONCE).count().await
    }

    pub fn has_told(&self, peer: &Peer) -> bool {
        peer.invalidations_sent.load(SeqCst) == self.count.load(SeqCst)
    }

    /// To be called before the peer is asked for the object's blocks or given any, so that it neither sends those from
    /// before a write through this node, nor drops those from after it. False if it may still do so.
    pub async fn catch_up(&self, peer: &Arc<Peer>, object: ObjectId) -> bool {
        if self.has_told(peer) {
            return true;
        }
        let (count, is_owed) = {
            let (log, count) = (self.log.lock(), self.count.load(SeqCst));
            let owed = (count - peer.invalidations_sent.load(SeqCst)) as usize;
            let mut latest = log.latest.iter().rev().take(owed);
            (count, owed > MAX_CHANGES_PER_MESSAGE || latest.any(|change| *change == Change::Object(object)))
        };
        !is_owed || self.send(peer, count).await
    }

    /// Says whether the peer has had the first `count` changes.
    async fn send(&self, peer: &Arc<Peer>, count: u64) -> bool {
        let _alone = peer.invalidating.lock().await;
        while peer.invalidations_sent.load(SeqCst) < count {
            let name = peer.name();
            if cfg!(feature = "testing") && crate::faults::is_on(&format!("lose_invalidations_to_{name}")) {
                return false;
            }
            let (mut invalidation, sent) = self.next_for(&name, peer.invalidations_sent.load(SeqCst));
            // It would get the keys in the clear, and has no use for them.
            invalidation.listings.take_if(|_| peer.health().release == Release::Old);
            if peer.call_any_release::<serde::de::IgnoredAny>(route::INVALIDATE, &invalidation, TIMEOUT).await.is_err()
            {
                return false;
            }
            peer.invalidations_sent.store(sent, SeqCst);
            let applied = &mut self.log.lock().applied;
            if applied.len() == MAX_NAMES_KEPT {
                applied.clear();
            }
            applied.entry(name).and_modify(|applied| *applied = sent.max(*applied)).or_insert(sent);
        }
        true
    }

    /// The invalidation that follows the first `sent` changes, and how many the peer has had with it.
    fn next_for(&self, name: &str, sent: u64) -> (Invalidation, u64) {
        let log = self.log.lock();
        let oldest = self.count.load(SeqCst) - log.latest.len() as u64;
        let applied = log.applied.get(name).copied().unwrap_or(0);
        let sent = if sent == 0 { applied } else { sent };
        let (mut invalidation, mut number) =
            (Invalidation { everything: sent < oldest, ..Invalidation::default() }, sent.max(oldest));
        invalidation.listings = Some(self.listings.news());
        for change in log.latest.range((number - oldest) as usize..).take(MAX_CHANGES_PER_MESSAGE) {
            invalidation.add(change, number >= applied);
            number += 1;
            if invalidation.listings.as_ref().is_some_and(News::is_full) {
                break;
            }
        }
        (invalidation, number)
    }
}

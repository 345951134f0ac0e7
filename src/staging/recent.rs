//! What this node remembers of recent staged calls. No acknowledged write depends on it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use crate::clock;
use crate::staging::store::{Group, UploadId, UploadRecord};

const MAX_REMEMBERED: u64 = 50_000;
const RECEIPT_LIFE: Duration = Duration::from_secs(3600);
const MAX_UPLOAD_BYTES: u64 = 32 << 20;
/// An upload may have been closed without this node's hearing of it.
const UPLOAD_IDLE_LIFE: Duration = Duration::from_secs(3600);
/// Longer than it takes to note a hand-over.
const OFFER_LIFE: Duration = Duration::from_secs(300);

/// The origin's word that the caller may write the key, with the time on the origin's clock.
#[derive(Clone, Copy)]
pub struct Permit {
    pub origin_time: u64,
    pub at: Instant,
}

impl Permit {
    /// It errs on the late side, as `at` is from before the request.
    pub fn origin_time(&self) -> u64 {
        self.origin_time + clock::since(self.at).as_secs() + 1
    }
}

pub struct RecentCalls {
    pub permits: Cache<u128, Permit>,
    /// The answers to Completes, for when they are sent again.
    pub receipts: Cache<u128, Bytes>,
    /// The origin's ids of uploads that were handed to it while a disk could not note that.
    pub handed_over: Cache<Group, String>,
    /// The records of open uploads in buckets, for when those are out of reach.
    pub uploads: Cache<UploadId, UploadRecord>,
    /// The uploads in buckets that are known to have been completed or aborted.
    pub closed: Cache<UploadId, ()>,
    /// The first of the origin's uploads that was offered for each, while the hand-over is being noted.
    pub offers: Cache<Group, String>,
    /// Who began each upload, by `S3Request::identity_id`.
    pub initiators: Cache<Group, u128>,
    locks: parking_lot::Mutex<HashMap<Group, Weak<tokio::sync::Mutex<()>>>>,
}

impl Default for RecentCalls {
    fn default() -> Self {
        let receipts = Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(RECEIPT_LIFE).build();
        let weigh = |_: &UploadId, UploadRecord { to, .. }: &UploadRecord| {
            let headers: usize = to.headers.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
            (512 + to.key.len() + headers) as u32
        };
        let uploads = Cache::builder().max_capacity(MAX_UPLOAD_BYTES).eviction_policy(EvictionPolicy::lru());
        Self {
            uploads: uploads.weigher(weigh).time_to_idle(UPLOAD_IDLE_LIFE).build(),
            closed: Cache::builder().max_capacity(MAX_REMEMBERED).eviction_policy(EvictionPolicy::lru()).build(),
            offers: Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(OFFER_LIFE).build(),
            permits: Cache::new(MAX_REMEMBERED),
            receipts,
            handed_over: Cache::new(MAX_REMEMBERED),
            initiators: Cache::new(MAX_REMEMBERED),
            locks: parking_lot::Mutex::default(),
        }
    }
}

impl RecentCalls {
    /// Puts in order the calls on this node that change an upload as a whole.
    pub async fn lock(&self, group: &Group) -> tokio::sync::OwnedMutexGuard<()> {
        self.lock_of(group).lock_owned().await
    }

    pub fn try_lock(&self, group: &Group) -> Option<tokio::sync::OwnedMutexGuard<()>> {
        self.lock_of(group).try_lock_owned().ok()
    }

    fn lock_of(&self, group: &Group) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(group).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(group.clone(), Arc::downgrade(&lock));
        lock
    }
}

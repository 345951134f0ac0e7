//! Keeps batches within the fills that the cache allows. Beyond those an object is served, but not cached.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::cache::{BlockKey, Cache, Grain, ObjectId};
use crate::fetch::Sources;

/// For all batches together. The cache's other fills are left to single reads.
static SLOTS: Semaphore = Semaphore::const_new(160);
/// So that one origin which hangs does not stop the batches for another.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// It is free again once it is dropped and the object's first fill has ended.
pub struct FillSlot {
    cache: Arc<Cache>,
    key: BlockKey,
    permit: Option<SemaphorePermit<'static>>,
}

impl FillSlot {
    /// `None` if this node will not fetch the object, or the wait was too long.
    pub async fn take(sources: &Sources, object: ObjectId) -> Option<Self> {
        let (cache, key) = (&sources.cache, BlockKey::at(object, Grain::Block, 0));
        if cache.may_hold(&key) || !cache.takes_writes() || sources.cluster.route(key.place()).is_some() {
            return None;
        }
        let permit = tokio::time::timeout(MAX_WAIT, SLOTS.acquire()).await.ok()?.ok();
        Some(Self { cache: cache.clone(), key, permit })
    }
}

impl Drop for FillSlot {
    fn drop(&mut self) {
        if let Some(mut fill) = self.cache.filling(&self.key) {
            let permit = self.permit.take();
            tokio::spawn(async move {
                let _held = permit;
                fill.ended().await;
            });
        }
    }
}

//! Where pages lie: each in a block of the cache, which bounds and checks them, and the latest also in memory.

use std::sync::Arc;

use moka::policy::EvictionPolicy;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::cache::{BLOCK_BYTES, Block, Cache, Grain, LabelName, ObjectId, ObjectInfo, Priority};
use crate::listing::name::Listing;
use crate::listing::page::Page;
use crate::s3::{Target, once};

/// Beyond these, a page is kept in memory alone.
static WRITES: Semaphore = Semaphore::const_new(32);

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PageId {
    /// Names the listing and where the page begins, so that a page replaces the block of its earlier version.
    pub place: u128,
    pub serial: u64,
    pub len: u64,
}

impl PageId {
    fn object(&self) -> ObjectId {
        ObjectId::of_fingerprint(self.place)
    }

    fn block(&self) -> Option<Block> {
        let info = ObjectInfo::undated(&format!("listing-{:x}", self.serial), self.len)?;
        (1..=BLOCK_BYTES).contains(&self.len).then(|| Block::at(self.object(), &info, Grain::Block, 0))
    }
}

/// A page that is ready to be kept.
pub struct Packed {
    pub id: PageId,
    page: Arc<Page>,
    bytes: Vec<u8>,
}

impl Packed {
    pub fn new(listing: &Listing, after: &str, page: &Arc<Page>) -> Self {
        let bytes = serde_json::to_vec(&page.text).unwrap_or_default();
        let id =
            PageId { place: listing.id_with(after.as_bytes()), serial: fastrand::u64(..), len: bytes.len() as u64 };
        Self { id, page: page.clone(), bytes }
    }
}

pub struct PageStore {
    memory: moka::sync::Cache<PageId, Arc<Page>>,
    cache: Arc<Cache>,
}

impl PageStore {
    pub fn new(cache: &Arc<Cache>, memory_bytes: u64) -> Self {
        let memory = moka::sync::Cache::builder().max_capacity(memory_bytes).eviction_policy(EvictionPolicy::lru());
        Self { memory: memory.weigher(|_, page: &Arc<Page>| page.memory_bytes() as u32).build(), cache: cache.clone() }
    }

    pub async fn get(&self, listing: &Listing, id: PageId) -> Option<Arc<Page>> {
        if let Some(page) = self.memory.get(&id) {
            return Some(page);
        }
        let block = id.block()?;
        match self.cache.find(&block).await?.into_bytes().await {
            Ok(bytes) => {
                let page = Arc::new(Page::parse(listing, serde_json::from_slice(&bytes).ok()?).ok()?);
                self.keep_in_memory(id, page.clone());
                Some(page)
            }
            Err(error) => {
                self.cache.reject(&block, &error).await;
                None
            }
        }
    }

    pub fn keep(&self, listing: &Listing, Packed { id, page, bytes }: Packed) {
        self.keep_in_memory(id, page);
        let (Some(block), Ok(slot), Ok(runtime)) =
            (id.block(), WRITES.try_acquire(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        // By this name `evict` finds it.
        let (cache, name) = (self.cache.clone(), LabelName::of(&Target::object(&listing.bucket, &listing.prefix)));
        runtime.spawn(async move {
            let _held = slot;
            cache.insert(block, name, Priority::IfReused, once(bytes.into())).await
        });
    }

    pub fn remove(&self, ids: &[PageId]) {
        if !ids.is_empty() {
            ids.iter().for_each(|id| self.memory.invalidate(id));
            self.cache.drop_objects(&ids.iter().map(PageId::object).collect::<Vec<_>>());
        }
    }

    fn keep_in_memory(&self, id: PageId, page: Arc<Page>) {
        self.memory.insert(id, page);
        // Left to itself, moka lets dozens of entries in before it evicts any.
        self.memory.run_pending_tasks();
    }
}

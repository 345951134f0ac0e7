//! Loads a whole object into the caches of its blocks' owners, without sending it anywhere.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::cache::{BLOCK_BYTES, Block, Grain, ObjectInfo, Priority, Urgency};
use crate::cluster::rpc::route;
use crate::cluster::{PeerError, View};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::messages::{Load, Purpose};

const MAX_BLOCKS_PER_NODE: u64 = 16;
const MAX_BLOCKS_AT_ONCE: u64 = 1024;
/// Bytes in flight are counted in these, so that more small objects are under way than large ones.
const UNIT_BYTES: u64 = 1 << 20;
const MAX_FAILED_FILLS: u32 = 3;
/// Others' fills may fail for reasons of their own, such as a caller whom the origin refuses.
const MAX_JOINED_FILLS: u32 = 30;
/// While the node has all the fills that it allows, a block waits for up to a minute.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const MAX_BUSY_WAITS: u32 = 1200;
pub const PEER_TIMEOUT: Duration = Duration::from_secs(180);
/// A node that is scanning its cache is asked again for up to an hour.
const SCAN_PAUSE: Duration = Duration::from_millis(500);
const MAX_SCAN_WAITS: u32 = 7200;

pub const SCANNING: &str = "the node is still scanning its cache";
pub const KMS_REFUSAL: &str = "it is under SSE-KMS, which is cached only with cache.encrypted_disk = true";

/// Says whether every block came in.
pub async fn whole_object(fetcher: &Arc<Fetcher>, info: &Arc<ObjectInfo>) -> bool {
    let view = fetcher.sources.cluster.view();
    // A client waits for this.
    let loader = Loader { max_scan_waits: 0, ..Loader::new(&view, Purpose::Warm) };
    info.size <= view.pool_bytes() && loader.object(fetcher, info, |_| {}).await.is_ok()
}

/// Bounds what is in flight for any number of objects.
pub struct Loader {
    pub purpose: Purpose,
    blocks_at_once: usize,
    max_scan_waits: u32,
    units: Semaphore,
}

impl Loader {
    pub fn new(view: &View, purpose: Purpose) -> Self {
        let of_node = |bytes: u64| (bytes / BLOCK_BYTES / 4).clamp(1, MAX_BLOCKS_PER_NODE);
        let blocks =
            view.pool.iter().map(|member| of_node(member.info.cache_bytes)).sum::<u64>().min(MAX_BLOCKS_AT_ONCE);
        let units = Semaphore::new((blocks * BLOCK_BYTES / UNIT_BYTES) as usize);
        Self { purpose, blocks_at_once: blocks as usize, max_scan_waits: MAX_SCAN_WAITS, units }
    }

    /// Waits until so many more bytes, of at most a block, may be in flight.
    pub async fn reserve(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.units.acquire_many(bytes.div_ceil(UNIT_BYTES) as u32).await.ok()
    }

    /// `loaded` is told each block's length.
    pub async fn object(
        &self,
        fetcher: &Arc<Fetcher>,
        info: &Arc<ObjectInfo>,
        loaded: impl Fn(u64) + Sync,
    ) -> Result<(), String> {
        let load = |offset| {
            let (block, loaded) = (fetcher.block_at(info, Grain::Block, offset), &loaded);
            async move {
                let _in_flight = self.reserve(block.len()).await;
                self.at_owner(fetcher, info, block).await.map(|()| loaded(block.len()))
            }
        };
        let offsets = stream::iter((0..info.size).step_by(BLOCK_BYTES as usize));
        offsets.map(load).buffer_unordered(self.blocks_at_once).try_collect().await
    }

    async fn at_owner(&self, fetcher: &Arc<Fetcher>, info: &Arc<ObjectInfo>, block: Block) -> Result<(), String> {
        let (mut failures, mut scan_waits) = (0, 0..self.max_scan_waits);
        while let Some(route) = fetcher.sources.cluster.route(block.key.place()) {
            let wanted = fetcher.wanted(&route, info, block.range(), Grain::Block).await;
            failures += 1;
            let Some(wanted) = wanted else {
                if failures < MAX_FAILED_FILLS {
                    continue;
                }
                return Err(format!("the GET cannot be signed, or {} does not answer", route.owner.name()));
            };
            match route.owner.call(route::LOAD, &Load { wanted, purpose: self.purpose.clone() }, PEER_TIMEOUT).await {
                // The block may have another owner now.
                Err(PeerError::Down(_) | PeerError::Broken(_)) if failures < MAX_FAILED_FILLS => {}
                Err(PeerError::Refused(StatusCode::TOO_EARLY, _)) if scan_waits.next().is_some() => {
                    failures -= 1;
                    tokio::time::sleep(SCAN_PAUSE).await;
                }
                outcome => return outcome.map_err(|error| format!("at {}: {error}", route.owner.name())),
            }
        }
        let scanned = tokio::time::timeout(SCAN_PAUSE * scan_waits.len() as u32, fetcher.sources.cache.scanned());
        scanned.await.map_err(|_| SCANNING)?;
        here(fetcher, info, block, &self.purpose).await
    }
}

/// Loads one block into this node's cache.
pub async fn here(
    fetcher: &Arc<Fetcher>,
    info: &Arc<ObjectInfo>,
    block: Block,
    purpose: &Purpose,
) -> Result<(), String> {
    let cache = &fetcher.sources.cache;
    let (mut failures, mut joined, mut busy_waits) = (0, 0, 0);
    if !cache.may_store(info) {
        return Err(KMS_REFUSAL.to_owned());
    }
    loop {
        if fetcher.find(info, &block).await.is_some() {
            let is_on_disk = cache.keep(&block);
            match purpose {
                Purpose::Pin(prefix) if is_on_disk => return cache.pin(prefix, &block),
                Purpose::Pin(_) => cache.drop_from_memory(&block),
                Purpose::Prefetch | Purpose::Warm | Purpose::FreeSpace => return Ok(()),
            }
        }
        if !cache.takes_writes() {
            return Err("the cache takes no writes".to_owned());
        }
        if failures == MAX_FAILED_FILLS || joined == MAX_JOINED_FILLS || busy_waits == MAX_BUSY_WAITS {
            return Err("the origin did not send a block, or the cache had no room for it".to_owned());
        }
        let count = if cache.filling(&block.key).is_some() { &mut joined } else { &mut failures };
        let priority = if matches!(purpose, Purpose::FreeSpace) { Priority::Spare } else { Priority::Wanted };
        match fetcher.fill(info, block, priority, Urgency::Prefetch) {
            Some(mut fill) => {
                fill.ended().await;
                *count += 1;
            }
            None => {
                tokio::time::sleep(BUSY_PAUSE).await;
                busy_waits += 1;
            }
        }
    }
}

//! A validated version whose blocks are brought to this node, and lent.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};

use crate::cache::loan::Loan;
use crate::cache::{BLOCK_BYTES, Block, Fill, Grain, ObjectInfo, Priority, Urgency};
use crate::fetch::fetcher::{FetchError, Fetcher};
use crate::fetch::options::ReadOptions;
use crate::fetch::source::CacheStatus;
use crate::origin::is_trouble;
use crate::s3::loan::MAX_UNLENT_BYTES;

/// A fill that was joined may have been another caller's, whom the origin refused.
const MAX_FILLS: usize = 3;
/// For all loans together. The cache's other fills are left to reads.
static SLOTS: Semaphore = Semaphore::const_new(96);
/// How long a block waits for the scan to end, and for its turn to be fetched.
const MAX_WAIT: Duration = Duration::from_secs(60);
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// In a reply's extensions, it stands for the body.
#[derive(Clone)]
pub struct Lendable {
    fetcher: Arc<Fetcher>,
    pub info: Arc<ObjectInfo>,
    setbacks: Arc<Setbacks>,
}

/// What one block has met, and bears on the others.
#[derive(Default)]
struct Setbacks {
    /// The others do not wait too.
    has_timed_out: AtomicBool,
    /// The others are not fetched. The client's own GET will learn why.
    has_origin_failed: AtomicBool,
    is_refused: AtomicBool,
}

impl Lendable {
    /// A descriptor would outlive the revocation of a KMS key.
    pub fn of(fetcher: &Arc<Fetcher>, info: &Arc<ObjectInfo>, options: &ReadOptions) -> Option<Self> {
        let has_disk = fetcher.sources.cache.working_capacity() > 0;
        (info.size > MAX_UNLENT_BYTES && !info.uses_kms() && options.cache_mode.may_fill() && has_disk).then(|| Self {
            fetcher: fetcher.clone(),
            info: info.clone(),
            setbacks: Arc::default(),
        })
    }

    pub fn status(&self) -> CacheStatus {
        if self.fetcher.holds_start(&self.info) { CacheStatus::Hit } else { CacheStatus::Miss }
    }

    /// To be called once the client has its status.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        self.fetcher.tries.note_reply_begun();
        let Self { fetcher, info, .. } = self.clone();
        (0..info.size).step_by(BLOCK_BYTES as usize).map(move |offset| fetcher.block_at(&info, Grain::Block, offset))
    }

    /// Whether the origin has refused the caller since the validation. Nothing more may then be lent.
    pub fn is_refused(&self) -> bool {
        self.setbacks.is_refused.load(Relaxed)
    }

    /// Also says where the bytes were. `None` if the block cannot be had as a file here.
    pub async fn lend(&self, block: Block, may_fetch: bool) -> Option<(File, Loan, CacheStatus)> {
        let (Self { fetcher, info, setbacks }, cache) = (self, &self.fetcher.sources.cache);
        let deadline = Instant::now() + if setbacks.has_timed_out.load(Relaxed) { Duration::ZERO } else { MAX_WAIT };
        let (mut status, mut fills, mut priority) = (CacheStatus::Hit, 0, Priority::IfReused);
        while !self.is_refused() {
            // Before the scan has ended, a block may be here and not yet be listed.
            if (cache.holds(&block) || fetcher.find(info, &block).await.is_some())
                && let Some((file, loan)) = cache.lend(&block).await
            {
                return Some((file, loan, status));
            }
            if !may_fetch || fills == MAX_FILLS {
                break;
            }
            // After any failure the origin is next.
            let (mut fill, _slot) = self.begin_fill(block, priority, fills == 0, deadline).await?;
            if fill.reach(&block, block.len() - 1).await.is_some() {
                // If it is needed again, it has left a small window before it could be pinned.
                priority = Priority::Wanted;
            }
            fill.ended().await;
            status = if fill.provenance().is_peer_hit() { CacheStatus::Peer } else { CacheStatus::Miss };
            fills += 1;
            self.note_failure(&block).await;
        }
        None
    }

    /// Waits while the cache is busy or being scanned. Joining another's fill holds no slot.
    async fn begin_fill(
        &self,
        block: Block,
        priority: Priority,
        asks_peer: bool,
        deadline: Instant,
    ) -> Option<(Fill, Option<SemaphorePermit<'static>>)> {
        let (Self { fetcher, info, setbacks }, cache) = (self, &self.fetcher.sources.cache);
        let may_try = || !setbacks.has_origin_failed.load(Relaxed) && cache.takes_writes();
        let trying = async {
            while may_try() {
                let slot = SLOTS.acquire().await.ok().filter(|_| cache.filling(&block.key).is_none());
                let fill = match fetcher.route(&block.key).filter(|_| asks_peer) {
                    _ if !may_try() => break,
                    Some(route) if cache.has_free_space(&block) => {
                        fetcher.copy_as(&route, info, block, Priority::Spare)
                    }
                    Some(route) => fetcher.copy_as(&route, info, block, priority),
                    None => fetcher.fill(info, block, priority, Urgency::Now),
                };
                if let Some(fill) = fill {
                    return Some((fill, slot));
                }
                drop(slot);
                cache.scanned().await;
                sleep(BUSY_PAUSE).await;
            }
            None
        };
        timeout_at(deadline, trying).await.inspect_err(|_| setbacks.has_timed_out.store(true, Relaxed)).ok()?
    }

    async fn note_failure(&self, block: &Block) {
        let is_refusal = |failure| matches!(failure, FetchError::Refused(reply) if !is_trouble(reply.status()));
        let Some(is_refused) = self.fetcher.take_failure(block).map(is_refusal) else { return };
        self.setbacks.is_refused.fetch_or(is_refused, Relaxed);
        self.setbacks.has_origin_failed.store(true, Relaxed);
        if is_refused {
            self.fetcher.note_refusal().await;
        }
    }
}

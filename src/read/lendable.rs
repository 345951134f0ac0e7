//! A validated version whose blocks are brought to this node, and lent.

use std::fs::File;
use std::sync::Arc;

use crate::cache::loan::Loan;
use crate::cache::{BLOCK_BYTES, Block, Grain, ObjectInfo, Priority, Urgency};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::options::ReadOptions;
use crate::fetch::source::CacheStatus;
use crate::s3::loan::MAX_UNLENT_BYTES;

/// A fill that was joined may have been another caller's, whom the origin refused.
const MAX_FILLS: usize = 3;

/// In a reply's extensions, it stands for the body.
#[derive(Clone)]
pub struct Lendable {
    fetcher: Arc<Fetcher>,
    pub info: Arc<ObjectInfo>,
}

impl Lendable {
    /// A descriptor would outlive the revocation of a KMS key.
    pub fn of(fetcher: &Arc<Fetcher>, info: &Arc<ObjectInfo>, options: &ReadOptions) -> Option<Self> {
        let has_disk = fetcher.sources.cache.working_capacity() > 0;
        (info.size > MAX_UNLENT_BYTES && !info.uses_kms() && options.cache_mode.may_fill() && has_disk)
            .then(|| Self { fetcher: fetcher.clone(), info: info.clone() })
    }

    pub fn status(&self) -> CacheStatus {
        if self.fetcher.holds_start(&self.info) { CacheStatus::Hit } else { CacheStatus::Miss }
    }

    /// To be called once the client has its status.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        self.fetcher.tries.note_reply_begun();
        let Self { fetcher, info } = self.clone();
        (0..info.size).step_by(BLOCK_BYTES as usize).map(move |offset| fetcher.block_at(&info, Grain::Block, offset))
    }

    /// Also says where the bytes were. `None` if the block cannot be had as a file here.
    pub async fn lend(&self, block: Block, may_fetch: bool) -> Option<(File, Loan, CacheStatus)> {
        let (Self { fetcher, info }, cache) = (self, &self.fetcher.sources.cache);
        let (mut status, mut fills) = (CacheStatus::Hit, 0);
        loop {
            // Before the scan has ended, a block may be here and not yet be listed.
            if (cache.holds(&block) || fetcher.find(info, &block).await.is_some())
                && let Some((file, loan)) = cache.lend(&block).await
            {
                return Some((file, loan, status));
            }
            if !may_fetch || fills == MAX_FILLS {
                return None;
            }
            // After any failure the origin is next.
            let fill = match fetcher.route(&block.key).filter(|_| fills == 0) {
                Some(route) if cache.has_free_space(&block) => fetcher.copy_as(&route, info, block, Priority::Spare),
                Some(route) => fetcher.copy_as(&route, info, block, Priority::Wanted),
                None => fetcher.fill(info, block, Priority::Wanted, Urgency::Now),
            }?;
            fill.clone().ended().await;
            status = if fill.provenance().is_peer_hit() { CacheStatus::Peer } else { CacheStatus::Miss };
            fills += 1;
        }
    }
}

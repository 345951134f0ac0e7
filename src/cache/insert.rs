//! Caching a block whose bytes the caller supplies, such as a staged write's.
//!
//! Another fill of the block's place is no reason to skip it: that of a reader who finds a pointer comes to nothing.

use std::sync::Arc;
use std::time::Duration;

use crate::cache::Cache;
use crate::cache::block::Block;
use crate::cache::eviction::Priority;
use crate::cache::fill::{FillEntry, Urgency};
use crate::cache::label::LabelName;
use crate::s3::ByteStream;

/// How long one other fill is waited for, and how many in a row. Together well below a peer's timeout.
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_WAITS: u32 = 4;

impl Cache {
    /// Whether the block is missing even after the fill that has its place, if any.
    pub async fn lacks(&self, block: &Block) -> bool {
        self.detach_other_version(block);
        if let Some(mut fill) = self.filling(&block.key).filter(|_| !self.holds(block)) {
            let _ = tokio::time::timeout(TIMEOUT, fill.ended()).await;
        }
        !self.holds(block)
    }

    /// Says whether the block is in the cache afterwards.
    pub async fn insert(
        self: &Arc<Self>,
        block: Block,
        name: LabelName,
        priority: Priority,
        bytes: ByteStream,
    ) -> bool {
        for _ in 0..MAX_WAITS {
            if !self.lacks(&block).await {
                break;
            }
            // Unlike a prefetched block, it gets no second chance.
            match self.claim(block.key, Urgency::Now) {
                FillEntry::Ours(claim) => {
                    claim.fill(block, name, priority, async { Some(bytes) }).ended().await;
                    break;
                }
                FillEntry::Theirs(_) => {}
                FillEntry::Refused => break,
            }
        }
        self.holds(&block)
    }
}

//! Lending a block's file to a process on this host.
//!
//! A lent block is pinned, so that all who map it share one copy. If it is deleted all the same, its file lives on for
//! them, and its space stays counted until the last loan ends.

use std::fs::File;
use std::sync::Arc;

use crate::cache::Cache;
use crate::cache::block::{Block, MAX_PACKED_BYTES};
use crate::cache::data::Data;
use crate::cache::eviction::Tier;
use crate::cache::volume::Volume;
use crate::disk::Reading;
use crate::s3::loan::MAX_UNLENT_BYTES;
use crate::telemetry::metrics;

const _: () = assert!(MAX_PACKED_BYTES <= MAX_UNLENT_BYTES, "a block that is lent has a file of its own");

/// It holds no descriptor, as a large model has thousands of blocks.
pub struct Loan {
    cache: Arc<Cache>,
    volume: Arc<Volume>,
    block: Block,
    /// Shared by all loans of one file, with the part of the cache that it was in before them.
    token: Option<Arc<Tier>>,
    /// The borrower may bring a dropped page back unchecked, which must not reach others.
    reading: Option<Reading>,
}

impl Cache {
    /// A new read-only descriptor of a block that has just been checked. The block's data begins the file.
    ///
    /// The block must be of an object over `MAX_UNLENT_BYTES`, so that the file holds nothing of any other.
    pub async fn lend(self: &Arc<Self>, block: &Block) -> Option<(File, Loan)> {
        let begin = |volume: &Arc<Volume>| Some((volume.clone(), volume.index.begin_loan(block)?));
        let (volume, (token, is_first)) = self.healthy_volumes().find_map(begin)?;
        if is_first {
            metrics::CACHE_LENT_BYTES.add(block.cost() as i64);
        }
        let mut loan =
            Loan { cache: self.clone(), volume: volume.clone(), block: *block, token: Some(token), reading: None };
        let Data::File(file) = volume.find(block).await? else { return None };
        if let Err(error) = file.check_all().await {
            volume.reject(block, &error).await;
            return None;
        }
        // The node's own descriptor may be open for writing.
        let path = Volume::path_in(volume.read_only_view.as_ref().unwrap_or(&volume.dir), block);
        let descriptor = volume.disk.run(move || File::open(path)).await.ok()?;
        loan.reading = Some(file.lend(&descriptor)?);
        Some((descriptor, loan))
    }

    /// Whether not even root could write through a descriptor that is lent.
    pub fn lends_read_only(&self) -> bool {
        self.volumes.iter().all(|volume| volume.read_only_view.is_some())
    }
}

impl Loan {
    /// The same for all loans of one file, while any of them lasts.
    pub fn id(&self) -> usize {
        self.token.as_ref().map_or(0, |token| Arc::as_ptr(token).addr())
    }

    pub fn cost(&self) -> u64 {
        self.block.cost()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(token) = self.token.take() else { return };
        if self.volume.index.end_loan(&self.block, token, || self.cache.pins.covers(&self.block.key)) {
            metrics::CACHE_LENT_BYTES.add(-(self.block.cost() as i64));
        }
    }
}

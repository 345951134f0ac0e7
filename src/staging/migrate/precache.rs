//! Caches a staged write, so that a job which resumes from its latest checkpoint need not fetch it back.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use crate::cache::{BLOCK_BYTES, Block, Cache, Grain, LabelName, ObjectId, ObjectInfo, Priority};
use crate::cluster::Cluster;
use crate::cluster::view::Route;
use crate::config::Rules;
use crate::live::Live;
use crate::metadata::Metadata;
use crate::metadata::change::Change;
use crate::origin::Origin;
use crate::s3::{ByteStream, S3Error, Target};
use crate::staging::migrate::block_push::BlockPush;
use crate::staging::store::StagedWrite;

/// So many blocks in a row that no cache took say that the rest would fare no better.
pub const MAX_FAILURES: u32 = 8;

#[derive(Clone)]
pub struct Precacher {
    pub cache: Arc<Cache>,
    pub metadata: Arc<Metadata>,
    pub cluster: Arc<Cluster>,
    pub rules: Live<Rules>,
}

impl Precacher {
    pub fn is_pooled(&self) -> bool {
        self.cluster.view().pool.len() > 1
    }

    /// `info` is undated before the move. After it, blocks that are cached already only get its date. False if the
    /// write is not one to cache.
    pub async fn fill(&self, write: &StagedWrite, origin: &Origin, info: &ObjectInfo) -> bool {
        let capacity = if self.is_pooled() { self.cluster.view().pool_bytes() } else { self.cache.capacity };
        // A write can outlast its rule.
        let is_off =
            self.rules.load().for_object(&write.record.to.bucket, &write.record.to.key).cache_writes == Some(false);
        if is_off || info.size != write.record.size || info.size > capacity / 2 || !self.cache.may_store(info) {
            return false;
        }
        let (target, mut failures) = (write.record.to.target(), 0);
        let (object, name) = (ObjectId::new(&origin.endpoint, &target), LabelName::of(&target));
        for offset in (0..info.size).step_by(BLOCK_BYTES as usize) {
            let block = Block::at(object, info, Grain::Block, offset);
            self.cache.adopt_staged(&block, &name, info).await;
            let read = || write.read(block.range()).map_err(S3Error::from).boxed();
            let is_cached = self.put(origin, &target, info, block, Priority::IfReused, read).await;
            failures = if is_cached { 0 } else { failures + 1 };
            if failures == MAX_FAILURES {
                break;
            }
        }
        true
    }

    /// Caches the block at its owner, or else here. `read` gives its bytes.
    pub async fn put(
        &self,
        origin: &Origin,
        target: &Target,
        info: &ObjectInfo,
        block: Block,
        priority: Priority,
        read: impl Fn() -> ByteStream,
    ) -> bool {
        let is_pushed = match self.cluster.route(block.key.place()) {
            Some(Route { owner, .. }) => {
                self.metadata.catch_up(&owner, ObjectId::new(&origin.endpoint, target)).await
                    && BlockPush::new(origin, target, info, &block, priority).send(&owner, read()).await
            }
            None => false,
        };
        is_pushed || self.cache.insert(block, LabelName::of(target), priority, read()).await
    }

    /// For a write that was replaced while it was being cached. The later write dropped only the blocks before it.
    pub fn undo(&self, write: &StagedWrite, origin: &Origin) {
        self.drop_object(ObjectId::new(&origin.endpoint, &write.record.to.target()));
    }

    /// On every node.
    pub fn drop_object(&self, object: ObjectId) {
        self.metadata.announce(&[Change::Object(object)]);
    }
}

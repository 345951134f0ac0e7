//! Pushes the blocks of a write to their owners, so that a job which resumes on any node finds them in the
//! cache.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::{Block, Cache, Grain, LabelName, ObjectId, ObjectInfo, Priority, Stamp};
use crate::cluster::Peer;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::origin::{ObjectName, Origin, Origins};
use crate::s3::{ByteStream, S3Error, Target, one_behind};

/// The only way in which a block is named on a peer's word. That peer computed the ETag from these very bytes, or
/// was given it by the origin for them.
#[derive(Serialize, Deserialize)]
pub struct BlockPush {
    object: ObjectName,
    etag: String,
    size: u64,
    offset: u64,
    /// Empty until the write has moved.
    #[serde(default)]
    stamp: Stamp,
    /// It has `Priority::Wanted`.
    #[serde(default)]
    displaces: bool,
}

impl BlockPush {
    pub fn new(origin: &Origin, target: &Target, info: &ObjectInfo, block: &Block, priority: Priority) -> Self {
        let (object, offset) = (ObjectName::new(origin, target), block.range().start);
        Self {
            object,
            etag: info.etag.to_string(),
            size: info.size,
            offset,
            stamp: info.stamp(),
            displaces: priority == Priority::Wanted,
        }
    }

    /// False if the owner does not take it.
    pub async fn send(&self, owner: &Arc<Peer>, bytes: ByteStream) -> bool {
        match owner.call(route::OFFER_BLOCK, self, TIMEOUT).await {
            Ok(true) => owner.call_with_body(route::PUSH_BLOCK, self, bytes, TIMEOUT).await.unwrap_or(false),
            Ok(false) => true,
            Err(_) => false,
        }
    }

    pub async fn is_wanted(&self, cache: &Cache, origins: &Origins) -> Result<bool, S3Error> {
        let (block, name, info) = self.block(origins)?;
        cache.adopt_staged(&block, &name, &info).await;
        Ok(cache.may_store(&info) && cache.lacks(&block).await)
    }

    /// Says whether the block is in the cache afterwards.
    pub async fn accept(&self, cache: &Arc<Cache>, origins: &Origins, bytes: ByteStream) -> Result<bool, S3Error> {
        let (block, name, info) = self.block(origins)?;
        let priority = if self.displaces { Priority::Wanted } else { Priority::IfReused };
        Ok(cache.may_store(&info) && cache.insert(block, name, priority, one_behind(bytes)).await)
    }

    pub fn block(&self, origins: &Origins) -> Result<(Block, LabelName, ObjectInfo), S3Error> {
        let origin = origins.for_bucket(&self.object.bucket)?;
        let info = ObjectInfo::stamped(&self.etag, self.size, &self.stamp).filter(|_| self.offset < self.size);
        let info = info.ok_or_else(|| S3Error::bad_request("InvalidRequest", "That is no block of any version."))?;
        let target = self.object.at(origin)?;
        Ok((
            Block::at(ObjectId::new(&origin.endpoint, &target), &info, Grain::Block, self.offset),
            LabelName::of(&target),
            info,
        ))
    }
}

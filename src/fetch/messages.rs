//! What nodes ask of each other about blocks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cache::{BLOCK_BYTES, Grain, ObjectInfo, Stamp};
use crate::origin::DelegatedGet;

/// The requester has validated its caller for this version. `get` is for the owner to use on a miss.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockRequest {
    pub get: DelegatedGet,
    /// Of the whole object.
    pub size: u64,
    #[serde(default)]
    pub stamp: Stamp,
    pub range: Range<u64>,
    pub grain: Grain,
}

impl BlockRequest {
    /// `None` unless the range lies in one block of the version that it names.
    pub fn version(&self) -> Option<ObjectInfo> {
        let Self { get, size, stamp, range, .. } = self;
        let is_in_one_block =
            !range.is_empty() && range.end <= *size && range.start / BLOCK_BYTES == (range.end - 1) / BLOCK_BYTES;
        ObjectInfo::stamped(get.etag()?, *size, stamp).filter(|_| is_in_one_block)
    }
}

/// The answer is the bytes, with `x-nearside-cache`; or 429 from an owner that is crowded.
#[derive(Serialize, Deserialize)]
pub struct Read {
    pub wanted: BlockRequest,
    pub may_fill: bool,
    /// The requester has a relay to turn to.
    pub may_refer: bool,
    /// The owner has referred the requester here.
    pub is_referred: bool,
}

/// Brings the block at the start of the range into the owner's cache.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub wanted: BlockRequest,
    pub purpose: Purpose,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A reader will soon be there. The answer does not wait for the block.
    #[serde(rename = "ahead")]
    Prefetch,
    Warm,
    /// As `Warm`, but it displaces nothing.
    FreeSpace,
    /// Under this `s3://BUCKET/PREFIX`.
    Pin(String),
}

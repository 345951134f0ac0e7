//! What nodes ask of each other about blocks and objects.

use std::ops::Range;

use http::HeaderName;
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
#[derive(Clone, Serialize, Deserialize)]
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
    /// A reader will soon be there. The fill ends if the call does.
    #[serde(rename = "ahead")]
    Prefetch,
    Warm,
    /// As `Warm`, but it displaces nothing.
    FreeSpace,
    /// Under this `s3://BUCKET/PREFIX`.
    Pin(String),
}

/// Holds the answer to `Describe`, as JSON.
pub const DESCRIPTION: HeaderName = HeaderName::from_static("x-nearside-description");

/// Asks what is known of an object. The requester's caller has a grant, or wants the object loaded. The reply's body is
/// the object's first bytes, if the owner sends them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Describe {
    /// A HEAD or GET of whatever version there is.
    pub get: DelegatedGet,
    pub need: Need,
    pub max_age_us: u64,
    /// How long ago the requester heard that the object had changed, and that anything in its bucket may have.
    pub changed_us: Option<u64>,
    pub doubted_us: Option<u64>,
    pub wants_checksums: bool,
    pub max_bytes: u64,
    /// The requester has a relay to turn to for the bytes.
    pub may_refer: bool,
    /// The caller reads the bytes, as opposed to the headers.
    pub is_access: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// What the owner knows, or else what the origin says.
    Fresh,
    /// The same, but a record in doubt is reported as such.
    ListFirst,
    /// What the origin says now, for `warm`.
    Load,
    /// The same, and the bytes displace nothing.
    LoadIntoFreeSpace,
    /// Only what the owner knows, as the origin cannot be reached.
    Known,
    /// The same, and a record will do that has not been confirmed since a restart.
    Unconfirmed,
}

/// Ages are those at the question's arrival.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Description {
    Known {
        /// `ObjectInfo::description`, in base64.
        object: String,
        age_us: u64,
        confirmed_us: u64,
        /// The requester is to show the origin a GET, so that the object is not archived.
        is_access_due: bool,
    },
    Doubted {
        since_us: u64,
    },
    /// The owner has the bytes, so the GET would fetch them for nothing.
    NeedsHead,
    Missing,
    /// The origin has failed one of the read's tries.
    Failed,
    /// The requester is to ask the origin itself.
    Unknown,
}

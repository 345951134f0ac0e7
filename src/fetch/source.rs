//! Where the bytes of a block come from, and how that is reported.

use http::{HeaderMap, HeaderValue, Response};

use crate::cache::{Block, Data, Fill};
use crate::net::Body;
use crate::s3::{ByteStream, HeadersExt, headers};
use crate::telemetry::metrics::rule::SOURCES;
use crate::telemetry::trace;

pub enum BlockSource {
    Stored(Block, Data),
    Filling(Block, Fill),
    /// Straight from the origin or a peer, up to this offset.
    Direct(ByteStream, u64, CacheStatus),
}

impl BlockSource {
    pub fn end(&self) -> u64 {
        match self {
            Self::Stored(block, _) | Self::Filling(block, _) => block.range().end,
            Self::Direct(_, end, _) => *end,
        }
    }

    pub fn status(&self) -> CacheStatus {
        match self {
            Self::Stored(..) => CacheStatus::Hit,
            Self::Filling(_, fill) if fill.provenance().is_peer_hit() => CacheStatus::Peer,
            Self::Filling(..) => CacheStatus::Miss,
            Self::Direct(_, _, status) => *status,
        }
    }
}

/// The value of `x-nearside-cache`, in the order of `SOURCES`.
#[derive(Clone, Copy)]
pub enum CacheStatus {
    Hit,
    Peer,
    Miss,
    Bypass,
    Staged,
}

impl CacheStatus {
    /// For the bytes in a peer's reply.
    pub fn of_peer(reply: &HeaderMap) -> Self {
        if matches!(reply.text(headers::CACHE_SOURCE), Some("hit" | "peer")) { Self::Peer } else { Self::Miss }
    }

    pub fn label(self) -> &'static str {
        SOURCES[self as usize]
    }

    /// Counts the read, and tells the client.
    pub fn mark(self, mut response: Response<Body>) -> Response<Body> {
        trace::rule().reads[self as usize].inc();
        response.headers_mut().insert(headers::CACHE_SOURCE, HeaderValue::from_static(self.label()));
        response
    }

    pub fn count_bytes(self, bytes: usize) {
        trace::rule().read_bytes[self as usize].inc_by(bytes as u64);
    }
}

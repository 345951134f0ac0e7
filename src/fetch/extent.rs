//! How much of a block is fetched for a read that wants only a part of it.

use std::ops::Range;

use crate::cache::Grain;

/// A whole block is fetched for a range that covers at least one in so many of its bytes.
const MAX_EXCESS: u64 = 3;
/// From further into a block, sockets would take in its rest unread, and so have the next block fetched too.
const MAX_SKIPPED_BYTES: u64 = 3 << 20;

/// What a request says of how far its client will read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Stated,
    /// The rest of the object. A client that seeks asks for that, and soon hangs up.
    Open,
    /// A peer wants whole blocks cached.
    Blocks,
}

impl Extent {
    /// The grain in which to fetch what `wanted` covers of `block`.
    pub fn grain(self, wanted: &Range<u64>, block: &Range<u64>) -> Grain {
        let is_whole = match self {
            Self::Stated => MAX_EXCESS * overlap(wanted, block) >= block.end - block.start,
            Self::Open => wanted.start <= block.start + MAX_SKIPPED_BYTES,
            Self::Blocks => true,
        };
        if is_whole { Grain::Block } else { Grain::Slice }
    }
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> u64 {
    one.end.min(other.end).saturating_sub(one.start.max(other.start))
}

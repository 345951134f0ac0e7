//! The validations under way, for which other reads wait instead of asking the same.

use std::time::Instant;

use http::{HeaderMap, StatusCode};

use crate::cache::{ClockCache, ObjectId};
use crate::metadata::turns::Turns;
use crate::metadata::validations::Ticket;
use crate::s3::S3Error;

/// Room for about 10,000.
const UNLISTED_BYTES: u64 = 1 << 20;

pub struct SharedHead {
    pub began: Instant,
    pub outcome: Result<(Ticket, StatusCode, HeaderMap), S3Error>,
}

pub struct Flights {
    /// By object, caller and queue, with the latest that has ended.
    pub heads: Turns<(ObjectId, u128, u8), Option<SharedHead>>,
    /// By caller and rule, with whether a read has ended without bringing the grant.
    pub grants: Turns<(u128, u64), bool>,
    /// For an answer that holds for every caller.
    pub answers: Turns<ObjectId>,
    /// When a caller's listing of a rule's prefix last failed.
    pub failed_listings: ClockCache<(u128, u64), Instant>,
}

impl Default for Flights {
    fn default() -> Self {
        let (heads, grants, answers) = Default::default();
        Self { heads, grants, answers, failed_listings: ClockCache::new(UNLISTED_BYTES) }
    }
}

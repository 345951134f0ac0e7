//! Gets the bytes of a version from their best source: this node, a fill under way, a peer, or the origin.

pub mod ask_origin;
pub mod ask_owner;
pub mod bundle;
pub mod bundle_server;
pub mod describe;
pub mod download;
pub mod extent;
pub mod fetcher;
pub mod fill_slot;
pub mod flights;
pub mod load;
pub mod messages;
pub mod options;
pub mod peer_client;
pub mod peer_server;
pub mod popularity;
pub mod prefetch;
pub mod rebalance;
pub mod run;
pub mod sequential;
pub mod source;
pub mod stale;
pub mod sweep;
pub mod validate;

use std::sync::Arc;

use crate::access::Access;
use crate::auth::S3Request;
use crate::cache::{Cache, ObjectId};
use crate::cluster::Cluster;
use crate::config::Rules;
use crate::fetch::flights::Flights;
use crate::fetch::popularity::Popularity;
use crate::fetch::sequential::SequentialReads;
use crate::live::Live;
use crate::metadata::Metadata;
use crate::metadata::validations::ValidationKey;
use crate::origin::Origin;
use crate::s3::Target;

/// What every read on this node draws on.
pub struct Sources {
    pub cache: Arc<Cache>,
    pub metadata: Arc<Metadata>,
    pub cluster: Arc<Cluster>,
    pub rules: Live<Rules>,
    pub access: Arc<Access>,
    pub flights: Flights,
    pub sequential_reads: SequentialReads,
    pub popularity: Popularity,
}

impl Sources {
    pub fn validation_key(&self, origin: &Origin, call: &S3Request) -> ValidationKey {
        self.validation_key_for(origin, &call.target, call.permission_id(), call.identity.is_some())
    }

    fn validation_key_for(&self, origin: &Origin, target: &Target, identity: u128, is_signed: bool) -> ValidationKey {
        let rules = self.rules.load();
        let rule = rules.for_object(&target.bucket, &target.key);
        self.metadata.validations.key(
            ObjectId::new(&origin.endpoint, target),
            &target.bucket,
            rule,
            identity,
            is_signed,
        )
    }

    /// A peer is taken to be full, and so to have half of its window for blocks that wait for their reader.
    fn prefetch_budget(&self) -> u64 {
        let view = self.cluster.view();
        self.cache.prefetch_budget() + (view.pool_bytes() - view.pool[0].info.cache_bytes) / 20
    }
}

//! `evict`: dropping all objects under a prefix from every node's cache.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::cache::{ObjectId, Search};
use crate::cluster::call_each;
use crate::cluster::rpc::route;
use crate::fetch::Sources;
use crate::origin::{Origin, S3Client};
use crate::s3::{Prefix, S3Error};
use crate::warm::{Job, Progress};

/// An eviction reads the label of every object that a node holds.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// Each batch costs every node a pass over its index.
const OBJECTS_PER_EVICTION: usize = 50_000;

/// Drops these objects' blocks, and every pin within the prefix. The answer is how many bytes were freed.
#[derive(Serialize, Deserialize)]
pub struct Evict {
    pub prefix: String,
    pub objects: Vec<ObjectId>,
    #[serde(default)]
    pub search: Search,
}

/// Without a `caller` it is the operator's eviction, and lists with the node's own credentials.
pub fn evict(
    sources: &Arc<Sources>,
    origin: &Arc<Origin>,
    caller: Option<S3Client>,
    prefix: Prefix,
) -> BoxStream<'static, Progress> {
    let search = if caller.is_some() { Search::Named } else { Search::NamedAndUnnamed };
    let job = Job::new(sources, caller.unwrap_or_else(|| S3Client::as_node(origin)), prefix, None);
    job.clone().report(async move { job.evict(search).await })
}

/// Gives the bytes freed on this node.
pub async fn evict_here(sources: &Arc<Sources>, Evict { prefix, objects, search }: &Evict) -> Result<u64, S3Error> {
    let prefix: Prefix = prefix.parse().map_err(|cause: String| S3Error::bad_request("InvalidRequest", cause))?;
    // Validations are kept under hashes of names, so those of unlisted objects end only with their bucket's.
    sources.metadata.validations.forget_bucket(&prefix.bucket);
    sources.metadata.listings.forget(Some(&prefix.bucket));
    let evicted = sources.cache.evict(prefix, objects.iter().copied().collect(), *search).await;
    evicted.map_err(|error| S3Error::internal(error.to_string()))
}

impl Job {
    /// The listing finds the blocks whose labels hold no name, and the search those of objects that it does not show.
    async fn evict(&self, search: Search) -> Result<(), String> {
        let view = self.sources.cluster.view();
        self.fail_for_down_peers(&view);
        let (mut peers, mut objects) = (view.up.clone(), self.objects());
        let mut evict = Evict { prefix: self.prefix.to_string(), objects: Vec::new(), search: Search::None };
        loop {
            let next = objects.try_next().await;
            if let Ok(Some((target, size))) = &next {
                evict.objects.push(self.count(target, *size));
            }
            let has_more = matches!(next, Ok(Some(_)));
            if has_more && evict.objects.len() < OBJECTS_PER_EVICTION {
                continue;
            }
            evict.search = if has_more { Search::None } else { search };
            let theirs = call_each::<u64>(&peers, route::EVICT, &evict, EVICTION_TIMEOUT);
            let (theirs, own) = tokio::join!(theirs, evict_here(&self.sources, &evict));
            let mut failed = HashSet::new();
            for (peer, freed) in peers.iter().zip(theirs) {
                match freed {
                    Ok(bytes) => self.progress.lock().done_bytes += bytes,
                    Err(error) => {
                        self.fail_at(peer, &error);
                        failed.insert(peer.address);
                    }
                }
            }
            peers.retain(|peer| !failed.contains(&peer.address));
            match own {
                Ok(bytes) => self.progress.lock().done_bytes += bytes,
                Err(error) => self.fail(error.message.into_owned()),
            }
            if !has_more && search == Search::NamedAndUnnamed {
                self.progress.lock().unlisted = next.err();
                return Ok(());
            } else if !has_more {
                return next.map(drop);
            }
            evict.objects.clear();
        }
    }
}

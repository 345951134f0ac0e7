//! `warm`: loading all objects under a prefix into the cluster's cache.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::auth::S3Request;
use crate::cache::{BLOCK_BYTES, Block, BlockKey, Grain, MAX_PACKED_BYTES, ObjectId};
use crate::cluster::rpc::route;
use crate::cluster::view::Member;
use crate::cluster::{OLD_PEER, Peer, View, call_each};
use crate::config::Size;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::load::Loader;
use crate::fetch::messages::Purpose;
use crate::fetch::{Sources, validate};
use crate::origin::{ClientError, Origin};
use crate::s3::{Listed, Prefix, S3Error, Target};
use crate::warm::names::{Found, Names, pattern_note};
use crate::warm::{Job, Progress, everywhere};

/// A prefix that takes longer than this to list is refused in the last line of progress, not by the reply's status.
const PLAN_TIMEOUT: Duration = Duration::from_secs(10);
const PEER_TIMEOUT: Duration = Duration::from_secs(120);
const OBJECTS_PER_NODE: usize = 32;
const MAX_OBJECTS_AT_ONCE: usize = 512;
const USUAL_RECORD_BYTES: u64 = 1 << 10;
static WARMS: Semaphore = Semaphore::const_new(16);

/// The answer is how many bytes of this prefix the node can hold beside its other pins.
#[derive(Serialize, Deserialize)]
pub struct FreeSpace {
    pub prefix: String,
}

pub struct Options {
    pub pins: bool,
    /// A copy on each node, and not only with each block's owner.
    pub is_everywhere: bool,
}

/// Lists and reads as the caller. The work stops when the stream is dropped.
pub async fn warm(
    sources: &Arc<Sources>,
    origin: &Arc<Origin>,
    call: S3Request,
    (prefix, names): (Prefix, Option<Names>),
    options: Options,
) -> Result<BoxStream<'static, Progress>, S3Error> {
    let slot = WARMS.try_acquire().map_err(|_| S3Error::unavailable("This node runs too many warms already."))?;
    let job = Job::new(sources, call.client(origin), prefix, names);
    let (planning, is_everywhere) = (job.clone(), options.is_everywhere);
    let mut plan = Box::pin(async move { planning.plan(is_everywhere).await });
    let is_planned = tokio::time::timeout(PLAN_TIMEOUT, &mut plan).await.ok().transpose()?.is_some();
    Ok(job.clone().report(async move {
        let _held = slot;
        if !is_planned {
            plan.await.map_err(|refusal| refusal.message.into_owned())?;
        }
        job.load(&call, &options).await
    }))
}

/// The nodes that get blocks.
fn holders(view: &View, is_everywhere: bool) -> Vec<Member> {
    let all = is_everywhere.then(|| everywhere::holders(view));
    all.filter(|all| !all.is_empty()).unwrap_or_else(|| view.pool.clone())
}

fn peers_among(members: &[Member]) -> Vec<Arc<Peer>> {
    members.iter().filter_map(|member| member.peer.clone()).collect()
}

/// Keeps the status of a refusal, so that a client does not take it for an outage and try again.
pub fn listing_refusal(prefix: &Prefix, error: &ClientError) -> S3Error {
    let message = format!("cannot list {prefix}: {error}");
    match error.status() {
        Some(status @ StatusCode::NOT_FOUND) => {
            S3Error::new(status, "NoSuchBucket", format!("there is no bucket `{}`: {error}", prefix.bucket))
        }
        Some(StatusCode::FORBIDDEN) => S3Error::forbidden("AccessDenied", message),
        Some(status) if status.is_client_error() => S3Error::new(status, "InvalidRequest", message),
        _ => S3Error::unavailable(message),
    }
}

impl Job {
    /// The space that each has for the prefix. This node comes first, if it is one of them.
    async fn free_spaces(&self, holders: &[Member]) -> Vec<u64> {
        let asked = FreeSpace { prefix: self.prefix.to_string() };
        let answers = call_each(&peers_among(holders), route::FREE_SPACE, &asked, PEER_TIMEOUT).await;
        // One that does not answer is left out of the placement by the time its blocks are loaded.
        let theirs = answers.into_iter().map(|space| space.unwrap_or(u64::MAX));
        let own = holders[0].peer.is_none().then(|| self.sources.cache.space_for(&asked.prefix));
        own.into_iter().chain(theirs).collect()
    }

    /// Counts the objects and sums each node's share. It fails if there are none, or at the first share that is too large.
    async fn plan(&self, is_everywhere: bool) -> Result<(), S3Error> {
        let view = self.sources.cluster.view();
        let holders = holders(&view, is_everywhere);
        let spaces = self.free_spaces(&holders).await;
        let smallest = (0..spaces.len()).min_by_key(|index| spaces[*index]).filter(|_| is_everywhere);
        let (mut shares, mut findings, mut has_any) = (vec![0; spaces.len()], self.findings(), false);
        let is_recorded = self.sources.rules.load().for_object(&self.prefix.bucket, &self.prefix.key).is_recorded();
        while let Some(found) = findings.try_next().await.map_err(|error| listing_refusal(&self.prefix, &error))? {
            has_any = true;
            let Some((object, size)) = self.count_found(found) else { continue };
            let record_cost = if is_recorded { Block::packed_cost(USUAL_RECORD_BYTES) } else { 0 };
            let cost_of = if size <= MAX_PACKED_BYTES { Block::packed_cost } else { Block::file_cost };
            for offset in (0..size).step_by(BLOCK_BYTES as usize) {
                let holder = smallest.unwrap_or_else(|| view.owner(BlockKey::at(object, Grain::Block, offset).place()));
                shares[holder] += cost_of(BLOCK_BYTES.min(size - offset)) + if offset == 0 { record_cost } else { 0 };
                if shares[holder] > spaces[holder] {
                    let message = format!(
                        "{} does not fit in the cache. It holds at least {}, and the share of node {} is more than the \
                         {} that it can give. Warm a narrower prefix, evict a pinned one, or add disks.",
                        self.prefix,
                        Size(self.progress.lock().bytes),
                        holders[holder].info.name,
                        Size(spaces[holder]),
                    );
                    return Err(S3Error::bad_request("InsufficientCache", message));
                }
                tokio::task::coop::consume_budget().await;
            }
        }
        let (Progress { objects, failed, .. }, prefix) = (self.progress.lock().clone(), &self.prefix);
        let cause = match has_any {
            _ if objects + failed > 0 => return Ok(()),
            true => format!("{prefix} has only empty objects, or keys that are never cached"),
            false => format!("no object's name begins with {prefix}{}", pattern_note(&prefix.key)),
        };
        Err(S3Error::new(StatusCode::NOT_FOUND, "NoSuchKey", format!("nothing to warm: {cause}")))
    }

    /// Gives an object that is to be loaded, and its size.
    fn count_found(&self, found: Found) -> Option<(ObjectId, u64)> {
        match found {
            Found::Nothing(cause) => self.fail(cause),
            Found::Object(Listed { size: 0, .. }) => {}
            Found::Object(Listed { key, size, .. }) => match Target::object(&self.prefix.bucket, &key) {
                target if target.is_plain() => return Some((self.count(&target, size), size)),
                _ => self.progress.lock().skipped += 1,
            },
        }
        None
    }

    /// Lists again, so that memory does not grow with the number of objects.
    async fn load(&self, call: &S3Request, &Options { pins, is_everywhere }: &Options) -> Result<(), String> {
        let view = self.sources.cluster.view();
        let holders = holders(&view, is_everywhere);
        let copies = if is_everywhere { &holders[..] } else { &[] };
        if is_everywhere {
            self.progress.lock().copies = copies.len() as u64;
            self.fail_for_down_peers(&view);
            view.old.iter().for_each(|peer| self.fail(format!("node {}: {OLD_PEER}", peer.name())));
        }
        let loader = Loader::new(&view, if pins { Purpose::Pin(self.prefix.to_string()) } else { Purpose::Warm });
        let at_once = MAX_OBJECTS_AT_ONCE.min(OBJECTS_PER_NODE * view.pool.len());
        let at_once = if is_everywhere { everywhere::OBJECTS_AT_ONCE } else { at_once };
        let listed = self.objects().try_for_each_concurrent(at_once, |(target, size)| {
            let loader = &loader;
            async move {
                if let Err(cause) = self.load_object(loader, copies, call, (&target, size)).await {
                    self.fail(format!("{target}: {cause}"));
                }
                Ok(())
            }
        });
        let listed = listed.await;
        if pins {
            let peers = peers_among(&holders);
            let saved = call_each::<()>(&peers, route::SAVE_PINS, &(), PEER_TIMEOUT).await;
            peers.iter().zip(saved).for_each(|(peer, saved)| saved.unwrap_or_else(|error| self.fail_at(peer, &error)));
            self.sources.cache.save_pins().await.map_err(|error| format!("cannot save the pins: {error}"))?;
        }
        listed
    }

    async fn load_object(
        &self,
        loader: &Loader,
        copies: &[Member],
        call: &S3Request,
        (target, size): (&Target, u64),
    ) -> Result<(), String> {
        let fetcher = Fetcher::new(&self.sources, &self.client.origin, &call.clone().into_get(target));
        let info = validate::for_warming(&fetcher, loader, size).await?;
        self.sources.access.note_object(target).await.map_err(|error| error.message)?;
        let loaded = |len| self.progress.lock().done_bytes += len;
        match info {
            Some(info) if copies.is_empty() => loader.object(&fetcher, &info, loaded).await,
            Some(info) => {
                loader.object(&fetcher, &info, |_| {}).await?;
                everywhere::spread(copies, &fetcher, &info, &loader.purpose, loaded).await
            }
            None if matches!(loader.purpose, Purpose::Pin(_)) || !copies.is_empty() => {
                Err("it is a pending write; flush it first".to_owned())
            }
            // Its stage is near, and its move caches it.
            None => Ok(()),
        }
    }
}

//! Gets a block from the node that owns it.
//!
//! The owner's refusals are never passed to a client: after any failure this node goes to the origin itself, and gets
//! its caller's own answer.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use http::{StatusCode, header};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::cache::{Block, Fill, FillEntry, FillGuard, Grain, Hops, ObjectInfo, Priority, Urgency};
use crate::cluster::PeerError;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::cluster::view::Route;
use crate::fetch::bundle;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::load::PEER_TIMEOUT;
use crate::fetch::messages::{Load, Purpose, Read};
use crate::fetch::source::CacheStatus;
use crate::s3::{ByteStream, HeadersExt};
use crate::telemetry::trace;

/// Beyond these, no block is prefetched at a peer.
static PREFETCH_CALLS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(256)));

impl Fetcher {
    /// `None` if the origin must be asked instead.
    pub async fn get_from_peer(
        &self,
        route: &Route,
        info: &ObjectInfo,
        (range, grain): (Range<u64>, Grain),
        may_fill: bool,
    ) -> Option<(ByteStream, CacheStatus)> {
        let len = range.end - range.start;
        let relay = route.relay.as_ref().filter(|_| may_fill && self.hops == Hops::Two);
        let wanted = self.wanted(route, info, range, grain).await?;
        let mut read = Read { wanted, may_fill, may_refer: relay.is_some(), is_referred: false };
        let mut answer = bundle::read(&route.owner, &read).await;
        if let (Err(PeerError::Refused(StatusCode::TOO_MANY_REQUESTS, _)), Some(relay)) = (&answer, relay) {
            (read.may_refer, read.is_referred) = (false, true);
            answer = relay.post(route::READ, &read, TIMEOUT).await;
            if answer.is_err() {
                read.is_referred = false;
                answer = route.owner.post(route::READ, &read, TIMEOUT).await;
            }
        }
        if matches!(answer, Err(PeerError::Refused(StatusCode::SERVICE_UNAVAILABLE, _))) {
            self.tries.spend();
        }
        let reply = answer.inspect_err(|error| tracing::debug!(peer = route.owner.name(), %error, "no block")).ok()?;
        let status = CacheStatus::of_peer(reply.headers());
        (reply.headers().number(header::CONTENT_LENGTH) == Some(len)).then(|| (reply.into_body(), status))
    }

    /// Starts or joins a local copy of a peer's block, if one is worth having for a read of `part`.
    pub fn copy(
        self: &Arc<Self>,
        route: &Route,
        info: &Arc<ObjectInfo>,
        block: Block,
        part: &Range<u64>,
    ) -> Option<Fill> {
        let (cache, offset) = (&self.sources.cache, part.start);
        if let Some(fill) = cache.filling(&block.key) {
            return self.may_join(fill);
        }
        let priority = match cache.has_free_space(&block) {
            true => Priority::Spare,
            false if self.hops == Hops::One || self.sources.popularity.is_hot(block.key, offset) => Priority::IfReused,
            false => return None,
        };
        self.copy_until(route, info, (block, part.end), priority)
    }

    pub fn copy_as(
        self: &Arc<Self>,
        route: &Route,
        info: &Arc<ObjectInfo>,
        block: Block,
        priority: Priority,
    ) -> Option<Fill> {
        self.copy_until(route, info, (block, 0), priority)
    }

    fn copy_until(
        self: &Arc<Self>,
        route: &Route,
        info: &Arc<ObjectInfo>,
        (block, until): (Block, u64),
        priority: Priority,
    ) -> Option<Fill> {
        let hops = if route.relay.is_some() { self.hops } else { Hops::One };
        match self.sources.cache.claim_from(block.key, Urgency::Now, hops) {
            FillEntry::Ours(claim) => {
                let (fetcher, route, info) = (self.clone(), route.clone(), info.clone());
                let followers = self.claim_followers(&info, (block, until), hops);
                let claims = followers.0.iter().map(|(claim, _)| claim).chain([&claim]);
                let provenances: Vec<_> = claims.map(FillGuard::provenance).collect();
                let run = (block.range().start..followers.end(&block), block.grain());
                let source = bundle::carry(async move {
                    let (body, status) = fetcher.get_from_peer(&route, &info, run, true).await?;
                    provenances.iter().for_each(|it| it.set_peer_hit(matches!(status, CacheStatus::Peer)));
                    Some(body)
                });
                Some(claim.fill(block, self.name(), priority, followers.share(block, self.name(), priority, source)))
            }
            FillEntry::Theirs(fill) => self.may_join(fill),
            FillEntry::Refused => None,
        }
    }

    /// Has the owner fetch a block that a reader will soon want, for as long as the call lasts. `None` if too many such
    /// calls are under way.
    pub fn prefetch_at_owner(
        self: &Arc<Self>,
        route: &Route,
        info: &Arc<ObjectInfo>,
        block: Block,
    ) -> Option<AbortHandle> {
        let slot = PREFETCH_CALLS.clone().try_acquire_owned().ok()?;
        let (fetcher, route, info) = (self.clone(), route.clone(), info.clone());
        let call = tokio::spawn(trace::carry(async move {
            let (_held, wanted) = (slot, fetcher.wanted(&route, &info, block.range(), block.grain()).await?);
            route.owner.call::<()>(route::LOAD, &Load { wanted, purpose: Purpose::Prefetch }, PEER_TIMEOUT).await.ok()
        }));
        Some(call.abort_handle())
    }
}

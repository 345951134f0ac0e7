//! The requests that nearside makes to the origin for one caller and one object.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, header};
use parking_lot::Mutex;

use crate::auth::S3Request;
use crate::cache::{
    BLOCK_BYTES, Block, BlockKey, Data, Fill, FillEntry, Grain, Hops, LabelName, ObjectInfo, Priority, Urgency,
};
use crate::cluster::view::Route;
use crate::fetch::Sources;
use crate::fetch::messages::BlockRequest;
use crate::fetch::run::Followers;
use crate::metadata::ledger::PassId;
use crate::metadata::validations::{Ticket, ValidationKey};
use crate::origin::{DelegatedGet, Origin, OriginRequest, Signer, TrafficClass, Tries};
use crate::s3::{
    ByteStream, Reply, S3Error, Target, bears_on_permission, fingerprint, headers, range_header, range_in,
};

/// `nearside tier` records a copy a moment after it has landed, so a read that is under way polls for that receipt.
const RECEIPT_POLLS: u32 = 5;
const RECEIPT_POLL_PERIOD: Duration = Duration::from_millis(250);

/// Why bytes of a validated version could not be had.
pub enum FetchError {
    Changed,
    Refused(Box<Reply>),
    Failed(S3Error),
}

impl From<FetchError> for S3Error {
    fn from(error: FetchError) -> Self {
        match error {
            FetchError::Changed => Self::unavailable("The object changed while it was being read."),
            FetchError::Refused(reply) => {
                Self::unavailable(format!("The origin answered {} in the middle of a read.", reply.status()))
            }
            FetchError::Failed(error) => error,
        }
    }
}

/// In whose name the origin is asked.
enum Principal {
    Caller(Signer),
    /// A peer has validated its own caller, and signed this one request.
    Peer(DelegatedGet),
}

pub struct Fetcher {
    pub sources: Arc<Sources>,
    pub key: ValidationKey,
    /// How many other nodes its bytes may come through: two for a client, one for a relay, none for an owner.
    pub hops: Hops,
    pub tries: Arc<Tries>,
    origin: Arc<Origin>,
    principal: Principal,
    /// A plain GET of the object.
    request: OriginRequest,
    /// Why the origin did not send a block that this caller was waiting for.
    failure: Mutex<Option<(BlockKey, FetchError)>>,
}

impl Fetcher {
    pub fn new(sources: &Arc<Sources>, origin: &Arc<Origin>, call: &S3Request) -> Arc<Self> {
        let mut request = call.outgoing_with(bears_on_permission).with_method(Method::GET);
        request.target.query.retain(|name| name == "versionId");
        let (key, principal) = (sources.validation_key(origin, call), Principal::Caller(call.signer().clone()));
        Arc::new(Self {
            sources: sources.clone(),
            key,
            hops: Hops::Two,
            tries: call.tries().clone(),
            origin: origin.clone(),
            principal,
            request,
            failure: Mutex::default(),
        })
    }

    pub fn for_peer(
        sources: &Arc<Sources>,
        origin: &Arc<Origin>,
        get: DelegatedGet,
        hops: Hops,
    ) -> Result<Arc<Self>, S3Error> {
        let request = OriginRequest::new(Method::GET, &get.object.at(origin)?);
        let (key, principal) =
            (sources.validation_key_for(origin, &request.target, 0, false).for_peer(), Principal::Peer(get));
        Ok(Arc::new(Self {
            sources: sources.clone(),
            key,
            hops,
            tries: Tries::single().into(),
            origin: origin.clone(),
            principal,
            request,
            failure: Mutex::default(),
        }))
    }

    /// Whether the caller's keys are good now, but not for much longer.
    pub fn keys_expire_soon(&self) -> bool {
        matches!(&self.principal, Principal::Caller(signer) if signer.expires_soon())
    }

    pub fn is_for_peer(&self) -> bool {
        matches!(self.principal, Principal::Peer(_))
    }

    /// `None` if the block is to come from the origin.
    pub fn route(&self, key: &BlockKey) -> Option<Route> {
        if self.hops == Hops::None { None } else { self.sources.cluster.route(key.place()) }
    }

    /// The way to the node that keeps what is known of the object. `None` if that is this node.
    pub fn home(&self) -> Option<Route> {
        self.route(&BlockKey::at(self.key.object, Grain::Block, 0))
    }

    pub fn origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    pub fn target(&self) -> &Target {
        &self.request.target
    }

    /// `None` unless the rule has `stale_if_error`.
    pub fn pass(&self) -> Option<PassId> {
        let caller = self.key.caller().filter(|_| !self.key.stale_if_error.is_zero())?;
        let (rules, Target { bucket, key, .. }) = (self.sources.rules.load(), self.target());
        let names = [&self.origin.endpoint.authority, bucket, &rules.for_object(bucket, key).prefix];
        let [origin, bucket, prefix] = names.map(|name| name.as_bytes());
        Some(PassId(format!("{:032x}", fingerprint(&[&caller.to_le_bytes(), origin, bucket, prefix]))))
    }

    /// The origin has allowed a request that began with `ticket`.
    pub fn note_yes(&self, ticket: &Ticket, info: &Arc<ObjectInfo>) {
        if let Some(pass) = self.pass() {
            self.sources.metadata.validations.ledger.allow(pass, &self.target().bucket, ticket.at);
        }
        self.sources.metadata.confirm(&self.key, || self.name(), ticket, info);
    }

    pub async fn note_refusal(&self) {
        self.sources.metadata.validations.deny(&self.key);
        if let Some(pass) = self.pass() {
            self.sources.metadata.validations.ledger.refuse(pass).await;
        }
    }

    /// False if the keys that stand for the caller at the origin cannot be had.
    pub async fn can_sign(&self) -> bool {
        match &self.principal {
            Principal::Caller(signer) => signer.credentials().await.is_ok(),
            Principal::Peer(_) => true,
        }
    }

    /// A HEAD or GET of whatever version there is, for its owner to send.
    pub async fn delegate_unpinned(&self, is_head: bool) -> Option<DelegatedGet> {
        let Principal::Caller(signer) = &self.principal else { return None };
        let method = if is_head { Method::HEAD } else { Method::GET };
        self.origin.delegate(signer, &self.with_checksums().with_method(method)).await
    }

    fn with_checksums(&self) -> OriginRequest {
        self.request.clone().with_header(headers::CHECKSUM_MODE, "ENABLED")
    }

    pub fn may_join(&self, fill: Fill) -> Option<Fill> {
        (fill.provenance().hops <= self.hops).then_some(fill)
    }

    /// What an owner needs in order to serve these bytes. `None` if it cannot be asked.
    pub async fn wanted(
        &self,
        route: &Route,
        info: &ObjectInfo,
        range: Range<u64>,
        grain: Grain,
    ) -> Option<BlockRequest> {
        let get = match &self.principal {
            Principal::Peer(get) => get.clone(),
            Principal::Caller(signer) => {
                // The owner keeps what the reply shows, for readers that ask for checksums too.
                let is_kept = self.key.shares_answers && info.size <= BLOCK_BYTES && !info.uses_kms();
                let get = if is_kept { self.with_checksums() } else { self.request.clone() };
                self.origin.delegate(signer, &get.with_header(header::IF_MATCH, &info.etag)).await?
            }
        };
        for peer in route.relay.iter().chain([&route.owner]) {
            self.sources.metadata.catch_up(peer, self.key.object).await.then_some(())?;
        }
        Some(BlockRequest { get, size: info.size, stamp: info.stamp(), range, grain })
    }

    pub fn name(&self) -> LabelName {
        LabelName::of(&self.request.target)
    }

    /// The block's bytes, if this node holds them under this version or under one with the same bytes.
    pub async fn find(&self, info: &ObjectInfo, block: &Block) -> Option<Data> {
        if let Some(data) = self.sources.cache.find(block).await {
            return Some(data);
        }
        Box::pin(self.adopt(info, block)).await;
        if self.sources.cache.holds(block) { self.sources.cache.find(block).await } else { None }
    }

    async fn adopt(&self, info: &ObjectInfo, block: &Block) {
        let (cache, name) = (&self.sources.cache, self.name());
        cache.adopt_undated(block, &name, info).await;
        if let Some(earlier) = cache.predecessor(block).await
            && self.sources.access.is_copy(&self.request.target, earlier, info.version).await == Some(true)
        {
            cache.adopt(block, &name, earlier).await;
        }
    }

    /// Whether `nearside tier` has made `sent` by copying the version that is being read.
    async fn is_copy(&self, info: &ObjectInfo, sent: &ObjectInfo) -> bool {
        if sent.uses_kms() || !sent.version.has_etag_of(&info.version) {
            return false;
        }
        for _ in 0..RECEIPT_POLLS {
            match self.sources.access.is_copy(&self.request.target, info.version, sent.version).await {
                Some(false) => tokio::time::sleep(RECEIPT_POLL_PERIOD).await,
                answer => return answer.is_some(),
            }
        }
        false
    }

    pub fn block_at(&self, info: &ObjectInfo, grain: Grain, offset: u64) -> Block {
        Block::at(self.key.object, info, grain, offset)
    }

    pub fn holds_start(&self, info: &ObjectInfo) -> bool {
        self.sources.cache.holds(&self.block_at(info, Grain::Block, 0))
    }

    /// In place of `request`, a peer's own goes out. Only the range is this node's to choose.
    async fn send(&self, mut request: OriginRequest, range: Option<&Range<u64>>) -> Result<Reply, S3Error> {
        match &self.principal {
            Principal::Caller(signer) => {
                if let Some(range) = range {
                    request = request.with_header(header::RANGE, range_header(range));
                }
                self.origin.read_within(&self.tries, signer, &request).await
            }
            Principal::Peer(get) if get.is_head == (request.method == Method::HEAD) => {
                Box::pin(self.origin.send_delegated(&self.tries, get, range)).await
            }
            Principal::Peer(_) => Err(S3Error::internal("A peer has signed another request.")),
        }
    }

    pub async fn head(&self) -> Result<Reply, S3Error> {
        self.send(self.with_checksums().with_method(Method::HEAD), None).await
    }

    /// A range of whatever version there is, or all of it with its checksums.
    pub async fn get(&self, range: Option<&Range<u64>>) -> Result<Reply, S3Error> {
        self.send(if range.is_some() { self.request.clone() } else { self.with_checksums() }, range).await
    }

    /// Exactly these bytes of exactly this version.
    pub async fn get_pinned(&self, info: &ObjectInfo, range: &Range<u64>) -> Result<ByteStream, FetchError> {
        let is_home = self.hops == Hops::None && self.key.shares_answers && range.start < BLOCK_BYTES;
        let ticket = is_home.then(|| self.sources.metadata.validations.begin(&self.key));
        let shows_checksums =
            *range == (0..info.size) && matches!(&self.principal, Principal::Peer(get) if get.asks_for_checksums());
        let request = self.request.clone().with_header(header::IF_MATCH, &info.etag);
        let reply = self.send(request, Some(range).filter(|_| !shows_checksums)).await;
        let reply = reply.map_err(FetchError::Failed)?;
        let status = reply.status();
        // The condition names only the ETag, and a store may ignore it.
        let sent = ObjectInfo::from_reply(status, reply.headers());
        let is_same = match &sent {
            Some(sent) => Some(info.is_sent_as(sent) || Box::pin(self.is_copy(info, sent)).await),
            None => None,
        };
        if matches!(status.as_u16(), 404 | 412 | 416) || is_same == Some(false) {
            self.sources.metadata.validations.forget(self.key.object);
            Err(FetchError::Changed)
        } else if is_same == Some(true) && range_in(status, reply.headers()).as_ref() == Some(range) {
            if let Some((ticket, mut sent)) = ticket.zip(sent).filter(|(_, sent)| !sent.uses_kms()) {
                sent.checksums.take_if(|_| !shows_checksums);
                self.note_yes(&ticket, &Arc::new(sent));
            }
            Ok(reply.into_body())
        } else {
            Err(FetchError::Refused(Box::new(reply)))
        }
    }

    /// Starts the block's fill, or joins the one that is under way.
    pub fn fill(
        self: &Arc<Self>,
        info: &Arc<ObjectInfo>,
        block: Block,
        priority: Priority,
        urgency: Urgency,
    ) -> Option<Fill> {
        self.fill_until(info, (block, 0), priority, urgency).map(|(fill, _)| fill)
    }

    /// The same, and a slice's request also brings the missing slices before `until`. Gives where they end.
    pub fn fill_until(
        self: &Arc<Self>,
        info: &Arc<ObjectInfo>,
        (block, until): (Block, u64),
        priority: Priority,
        urgency: Urgency,
    ) -> Option<(Fill, u64)> {
        if !self.sources.cache.may_store(info) {
            return None;
        }
        self.sources.cache.detach_other_version(&block);
        let claim = match self.sources.cache.claim(block.key, urgency) {
            FillEntry::Ours(claim) => claim,
            FillEntry::Theirs(fill) => return Some((self.may_join(fill)?, block.range().end)),
            FillEntry::Refused => return None,
        };
        let followers = self.claim_followers(info, (block, until), Hops::None);
        let (end, [first, second]) = (followers.end(&block), [(); 2].map(|()| (self.clone(), info.clone())));
        let adopt = async move { first.0.adopt(&first.1, &block).await };
        let source = async move {
            let (fetcher, info) = second;
            let keep = |error| {
                if urgency == Urgency::Now {
                    *fetcher.failure.lock() = Some((block.key, error));
                }
            };
            fetcher.get_pinned(&info, &(block.range().start..end)).await.map_err(keep).ok()
        };
        let class = match (urgency, priority) {
            (Urgency::Now | Urgency::Follower, _) => TrafficClass::Client,
            (Urgency::Prefetch, Priority::Wanted) => TrafficClass::Warm,
            (Urgency::Prefetch, _) => TrafficClass::Prefetch,
        };
        let source = followers.share(block, self.name(), priority, class.scope(source));
        Some((claim.fill_after(adopt, block, self.name(), priority, source), end))
    }

    /// The slices from `first` to `until`, as far as none of them is here or on its way.
    pub fn claim_followers(&self, info: &ObjectInfo, (first, until): (Block, u64), hops: Hops) -> Followers {
        let cache = &self.sources.cache;
        let slices = (first.range().end..until).step_by(Grain::Slice.bytes() as usize);
        let missing = slices.map(|at| self.block_at(info, Grain::Slice, at)).take_while(|slice| !cache.holds(slice));
        let claim = |slice: Block| match cache.claim_from(slice.key, Urgency::Follower, hops) {
            FillEntry::Ours(claim) => Some((claim, slice)),
            FillEntry::Theirs(_) | FillEntry::Refused => None,
        };
        Followers(missing.map_while(claim).collect())
    }

    /// The origin's own answer to this caller, if that is why the block's fill has failed.
    pub fn take_failure(&self, block: &Block) -> Option<FetchError> {
        self.failure.lock().take_if(|(key, _)| *key == block.key).map(|(_, error)| error)
    }
}

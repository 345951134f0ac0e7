//! The two requests that validate a read: a HEAD, which readers who arrive together share, and the GET that opens it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};

use crate::cache::{BLOCK_BYTES, BlockKey, FillEntry, FillGuard, Grain, ObjectInfo, Priority, Urgency};
use crate::faults;
use crate::fetch::Sources;
use crate::fetch::fetcher::FetchError;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::flights::SharedHead;
use crate::fetch::options::Bypass;
use crate::fetch::run::Followers;
use crate::fetch::source::BlockSource;
use crate::metadata::validations::Ticket;
use crate::origin::{TrafficClass, is_trouble};
use crate::s3::{ByteStream, Reply, S3Error, range_in, stream};
use crate::staging::{POINTER_HEADER, Pointer};
use crate::telemetry::trace;

/// An origin that is silent for this long counts as unreachable, though the request goes on.
const SILENCE: Duration = Duration::from_secs(5);
/// Readers that a HEAD has kept waiting share another, so many times.
const MAX_HEAD_QUEUES: u8 = 3;

pub struct Validated {
    pub info: Arc<ObjectInfo>,
    /// The bytes that came with the validation.
    pub opening: Option<Box<BlockSource>>,
    /// Whether this node already knew this version.
    pub was_known: bool,
}

impl Validated {
    pub fn known(info: Arc<ObjectInfo>) -> Self {
        Self { info, opening: None, was_known: true }
    }
}

pub enum Verdict {
    Allowed(Validated),
    /// The origin's own answer to this request.
    Refused(Box<Reply>),
    /// Only the client's own request will get the right answer.
    Unclear(Bypass),
    /// The HEAD, which this caller was allowed, shows a pointer.
    Pointer(HeaderMap),
}

#[derive(Clone, Copy)]
pub enum Opening {
    /// The range of one block, or of some of its slices. Its reply shows no checksums, so a HEAD goes with it if they are wanted.
    Part { grain: Grain, wants_checksums: bool },
    /// An object that is expected to fit in one block.
    Whole(Priority),
}

/// Tells the circuit breaker how a request to the origin fares.
async fn watched(fetcher: &Fetcher, request: impl Future<Output = Result<Reply, S3Error>>) -> Result<Reply, S3Error> {
    // The node's own limit delays and sheds other requests, which says nothing of the origin.
    let is_telling =
        TrafficClass::current() == TrafficClass::Client || fetcher.sources.metadata.outages.is_on(&fetcher.key);
    if !fetcher.key.outlasts_outages() || !is_telling {
        return request.await;
    }
    let (outages, mut request) = (&fetcher.sources.metadata.outages, Box::pin(request));
    let outcome = loop {
        match tokio::time::timeout(faults::duration_or("silence_ms", SILENCE), &mut request).await {
            Ok(outcome) => break outcome,
            Err(_) => outages.note_failure(&fetcher.key),
        }
    };
    let is_outage = match &outcome {
        Ok(reply) => is_trouble(reply.status()),
        // A role that can no longer be assumed may have been revoked.
        Err(_) => fetcher.can_sign().await,
    };
    if is_outage {
        outages.note_failure(&fetcher.key);
    } else {
        outages.note_answer(&fetcher.key);
    }
    outcome
}

async fn note_status(fetcher: &Fetcher, status: StatusCode) {
    if status == StatusCode::NOT_FOUND {
        fetcher.sources.metadata.validations.forget(fetcher.key.object);
    } else if status.is_client_error() && !is_trouble(status) {
        fetcher.note_refusal().await;
    }
}

/// Leaves the object to the origin if it may not be stored here, and remembers that for its next read.
fn bypass_unless_storable(fetcher: &Fetcher, info: &ObjectInfo) -> Option<Verdict> {
    let (Sources { cache, metadata, .. }, object) = (&*fetcher.sources, fetcher.key.object);
    (!cache.may_store(info)).then(|| {
        cache.drop_objects(&[object]);
        metadata.validations.note_hint(object, &Arc::new(info.clone()));
        metadata.validations.note_sample(&fetcher.key, info);
        Verdict::Unclear(Bypass::SseKms)
    })
}

/// The right to fill a block, or a run of its slices, from one GET of whatever version there is.
pub struct Claim {
    first: (FillGuard, BlockKey),
    followers: Vec<(FillGuard, BlockKey)>,
}

impl Claim {
    fn reach(&self) -> Range<u64> {
        self.first.1.reach().start..self.followers.last().unwrap_or(&self.first).1.reach().end
    }

    /// `body` is all that the object has of the claim's reach.
    fn fill(
        self,
        fetcher: &Fetcher,
        info: &ObjectInfo,
        grain: Grain,
        priority: Priority,
        body: ByteStream,
    ) -> BlockSource {
        let (reach, name, source) = (self.reach(), fetcher.name(), async { Some(body) });
        let [first, whole] = [grain, Grain::Block].map(|grain| fetcher.block_at(info, grain, reach.start));
        // Only now is it known that these slices are all of their block.
        if first != whole
            && whole.range() == (reach.start..reach.end.min(info.size))
            && let FillEntry::Ours(claim) = fetcher.sources.cache.claim(whole.key, Urgency::Now)
        {
            return BlockSource::Filling(whole, claim.fill(whole, name, priority, source));
        }
        let within = self.followers.into_iter().filter(|(_, key)| key.reach().start < info.size);
        let slices = within.map(|(claim, key)| (claim, fetcher.block_at(info, grain, key.reach().start)));
        let source = Followers(slices.collect()).share(first, name.clone(), priority, source);
        BlockSource::Filling(first, self.first.0.fill(first, name, priority, source))
    }
}

/// `None` if some version of the start of `part` is here or on its way. `part` lies within one block.
pub fn claim(fetcher: &Fetcher, grain: Grain, part: Range<u64>) -> Option<Claim> {
    let (cache, whole) = (&fetcher.sources.cache, BlockKey::at(fetcher.key.object, Grain::Block, part.start));
    // Another node's block must be fetched there, and once only.
    if cache.may_hold(&whole) || cache.filling(&whole).is_some() || fetcher.route(&whole).is_some() {
        return None;
    }
    let claim = |offset, urgency| {
        let key = Some(BlockKey::at(fetcher.key.object, grain, offset)).filter(|key| !cache.may_hold(key))?;
        if let FillEntry::Ours(claim) = cache.claim(key, urgency) { Some((claim, key)) } else { None }
    };
    let first = claim(part.start, Urgency::Now)?;
    let rest = (first.1.reach().end..part.end).step_by(grain.bytes() as usize);
    Some(Claim { followers: rest.map_while(|offset| claim(offset, Urgency::Follower)).collect(), first })
}

pub fn claim_first_block(fetcher: &Fetcher) -> Option<Claim> {
    claim(fetcher, Grain::Block, 0..1)
}

/// `None` if a HEAD must decide after all, as for an empty object.
pub async fn by_opening(fetcher: &Fetcher, opening: Opening, claim: Claim) -> Result<Option<Verdict>, S3Error> {
    let ticket = fetcher.sources.metadata.validations.begin(&fetcher.key);
    let (range, grain, needs_head, priority) = match opening {
        Opening::Part { grain, wants_checksums } => (Some(claim.reach()), grain, wants_checksums, Priority::IfReused),
        Opening::Whole(priority) => (None, Grain::Block, false, priority),
    };
    let for_checksums = async { if needs_head { Some(fetcher.head().await) } else { None } };
    let (reply, head) = tokio::join!(watched(fetcher, fetcher.get(range.as_ref())), for_checksums);
    let reply = reply?;
    if matches!(reply.status().as_u16(), 403 | 404 | 500..) {
        note_status(fetcher, reply.status()).await;
        return Ok(Some(Verdict::Refused(Box::new(reply))));
    }
    if reply.headers().contains_key(POINTER_HEADER) {
        return Ok(None);
    }
    let Some(mut info) = ObjectInfo::from_reply(reply.status(), reply.headers()) else { return Ok(None) };
    if let Some(verdict) = bypass_unless_storable(fetcher, &info) {
        return Ok(Some(verdict));
    }
    let expected = claim.reach().start..claim.reach().end.min(info.size);
    let source = if range.is_none() && !(1..=BLOCK_BYTES).contains(&info.size) {
        None
    } else if expected.is_empty() || range_in(reply.status(), reply.headers()) != Some(expected) {
        return Ok(None);
    } else {
        Some(Box::new(claim.fill(fetcher, &info, grain, priority, reply.into_body())))
    };
    if range.is_some() {
        let whole = head.transpose()?.and_then(|head| ObjectInfo::from_reply(head.status(), head.headers()));
        info.checksums = whole.filter(|whole| whole.version == info.version).and_then(|whole| whole.checksums);
    }
    if needs_head && info.checksums.is_none() {
        return Ok(None);
    }
    let info = Arc::new(info);
    fetcher.note_yes(&ticket, &info);
    Ok(Some(Verdict::Allowed(Validated { info, opening: source, was_known: false })))
}

/// A HEAD in this caller's name that began after this call, so it is as good as one of the call's own.
async fn shared_head(fetcher: &Fetcher) -> Result<(Ticket, StatusCode, HeaderMap), S3Error> {
    let arrived = Instant::now();
    // The read waits for the origin, whoever sends the HEAD.
    trace::note_origin_request();
    let send = async || {
        let ticket = fetcher.sources.metadata.validations.begin(&fetcher.key);
        let (head, _) = watched(fetcher, fetcher.head()).await?.into_parts();
        // Before any reader that shares it goes on, and once for all.
        note_status(fetcher, head.status).await;
        Ok::<_, S3Error>((ticket, head.status, head.headers))
    };
    let Some(caller) = fetcher.key.caller() else { return send().await };
    for queue in 0..MAX_HEAD_QUEUES {
        let place = fetcher.sources.flights.heads.join((fetcher.key.object, caller, queue));
        let Some(mut latest) = place.turn().await else { continue };
        if let Some(head) = latest.as_ref().filter(|head| head.began > arrived) {
            return head.outcome.clone();
        }
        let (began, outcome) = (Instant::now(), send().await);
        if place.has_company() {
            *latest = Some(SharedHead { began, outcome: outcome.clone() });
        }
        return outcome;
    }
    send().await
}

/// `method` is the client's.
pub async fn by_head(fetcher: &Fetcher, method: &Method) -> Result<Verdict, S3Error> {
    let (ticket, status, head) = shared_head(fetcher).await?;
    if !status.is_success() {
        // A GET needs the error's document. And the checksums asked for here can need more rights than a plain HEAD.
        if method != Method::HEAD || !(status == StatusCode::NOT_FOUND || is_trouble(status)) {
            return Ok(Verdict::Unclear(Bypass::Refused));
        }
        let mut reply = Reply::new(stream::once(Default::default()));
        (*reply.status_mut(), *reply.headers_mut()) = (status, head);
        return Ok(Verdict::Refused(Box::new(reply)));
    }
    if Pointer::is_in(&head) {
        fetcher.sources.metadata.validations.forget(fetcher.key.object);
        return Ok(Verdict::Pointer(head));
    }
    let Some(info) = ObjectInfo::from_reply(status, &head).map(Arc::new) else {
        return Ok(Verdict::Unclear(Bypass::Unpinnable));
    };
    if let Some(verdict) = bypass_unless_storable(fetcher, &info) {
        return Ok(verdict);
    }
    // HEAD does not consult the KMS key's policy, so it gives no permit, and a GET must read a byte.
    if info.uses_kms() && method == Method::GET {
        let byte = match if info.size == 0 { None } else { Some(fetcher.get_pinned(&info, &(0..1)).await) } {
            Some(Ok(byte)) => byte,
            failed => {
                let is_refusal = |error| matches!(error, FetchError::Refused(reply) if !is_trouble(reply.status()));
                if failed.and_then(Result::err).is_none_or(is_refusal) {
                    fetcher.note_refusal().await;
                }
                return Ok(Verdict::Unclear(Bypass::Refused));
            }
        };
        stream::collect(byte, 1).await?;
    }
    if !info.uses_kms() || method == Method::GET {
        fetcher.note_yes(&ticket, &info);
    }
    Ok(Verdict::Allowed(Validated { info, opening: None, was_known: false }))
}

/// Asks the origin in the background, and holds `held` until it has answered.
pub fn revalidate(fetcher: Arc<Fetcher>, held: impl Send + 'static) {
    tokio::spawn(async move {
        let _held = held;
        TrafficClass::Background.scope(by_head(&fetcher, &Method::HEAD)).await.map(drop)
    });
}

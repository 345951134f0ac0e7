//! Gets the origin's word that this caller may read this key, and on which version it holds.

use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode, header};
use tokio::sync::Semaphore;

use crate::auth::S3Request;
use crate::cache::{Block, BlockKey, Fill, FillEntry, FillGuard, Grain, ObjectInfo, Priority, Urgency};
use crate::fetch::Sources;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::load::KMS_REFUSAL;
use crate::fetch::options::{Bypass, CacheMode, ReadOptions};
use crate::metadata::validations::{Freshness, ValidationKey, Validations};
use crate::s3::{ByteRange, Reply, S3Error, condition, range_in, stream};
use crate::staging::{POINTER_HEADER, Pointer};

/// Beyond these, an access waits for the object's next GET.
static ACCESSES: Semaphore = Semaphore::const_new(64);

pub struct Validated {
    pub info: Arc<ObjectInfo>,
    /// The fill that the validating GET began.
    pub opening: Option<(Block, Fill)>,
    /// Whether this node already knew this version.
    pub was_known: bool,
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

/// An earlier validation, if one will do. `fetcher` is called only to renew a grant or to show an access.
pub fn reuse(
    validations: &Validations,
    key: &ValidationKey,
    call: &S3Request,
    options: &ReadOptions,
    fetcher: impl Fn() -> Arc<Fetcher>,
) -> Option<Validated> {
    if options.cache_mode != CacheMode::Normal {
        return None;
    }
    let is_pinned = |info: &ObjectInfo| condition::pins(&call.headers, &info.etag);
    let (info, freshness) = validations.reuse(key, |info| options.range.is_some() && is_pinned(info))?;
    if freshness == Freshness::RenewGrant {
        let fetcher = fetcher();
        tokio::spawn(async move { by_head(&fetcher, &Method::HEAD).await.map(drop) });
    }
    // A client that names another version may know better than this node.
    let is_enough = (!call.headers.contains_key(header::IF_MATCH) || is_pinned(&info))
        && (!options.wants_checksums || info.checksums.is_some());
    if is_enough && call.method == Method::GET && info.tiers_by_access() && take_access_due(validations, key) {
        show_access(fetcher());
    }
    is_enough.then_some(Validated { info, opening: None, was_known: true })
}

pub async fn with_origin(fetcher: &Arc<Fetcher>, call: &S3Request, options: &ReadOptions) -> Result<Verdict, S3Error> {
    let heard = fetcher.sources.metadata.validations.last_heard(fetcher.key.object);
    if heard.as_ref().is_some_and(|heard| !fetcher.sources.cache.may_store(heard)) {
        return Ok(Verdict::Unclear(Bypass::SseKms));
    }
    let opening = claim_opening(fetcher, call, options, heard.as_deref());
    let opened = match opening {
        Some((claim, key)) => by_opening(fetcher, options, claim, key).await?,
        None => None,
    };
    let mut verdict = match opened {
        Some(verdict) => verdict,
        None => by_head(fetcher, &call.method).await?,
    };
    if let Verdict::Allowed(validated) = &mut verdict {
        validated.was_known = heard.is_some_and(|heard| heard.version == validated.info.version);
        let is_access = call.method == Method::GET && validated.info.tiers_by_access();
        if is_access
            && take_access_due(&fetcher.sources.metadata.validations, &fetcher.key)
            && validated.opening.is_none()
        {
            show_access(fetcher.clone());
        }
    }
    Ok(verdict)
}

fn take_access_due(validations: &Validations, key: &ValidationKey) -> bool {
    ACCESSES.available_permits() > 0 && validations.take_access_due(key.object)
}

/// A HEAD is no access to Intelligent-Tiering, which would archive an object that is always a hit.
fn show_access(fetcher: Arc<Fetcher>) {
    let slot = ACCESSES.try_acquire();
    tokio::spawn(async move {
        let _held = slot;
        stream::collect(fetcher.get(&(0..1)).await?.into_body(), 1).await
    });
}

/// Leaves the object to the origin if it may not be stored here, and remembers that for its next read.
fn bypass_unless_storable(fetcher: &Fetcher, info: &ObjectInfo) -> Option<Verdict> {
    let (Sources { cache, metadata, .. }, object) = (&*fetcher.sources, fetcher.key.object);
    (!cache.may_store(info)).then(|| {
        cache.drop_objects(&[object]);
        metadata.validations.note_hint(object, &Arc::new(info.clone()));
        Verdict::Unclear(Bypass::SseKms)
    })
}

/// On a miss, the GET for the first block can be the validation, which saves a round trip.
fn claim_opening(
    fetcher: &Fetcher,
    call: &S3Request,
    options: &ReadOptions,
    heard: Option<&ObjectInfo>,
) -> Option<(FillGuard, BlockKey)> {
    let offset = match options.range {
        None => 0,
        Some(ByteRange::Between(first, _) | ByteRange::From(first)) => first,
        Some(ByteRange::Last(_)) => return None,
    };
    let may_need_no_bytes =
        [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE].iter().any(|name| call.headers.contains_key(name));
    if call.method != Method::GET
        || !options.cache_mode.may_fill()
        || may_need_no_bytes
        || heard.is_some_and(|heard| heard.size <= offset || fetcher.holds_start(heard) && offset == 0)
    {
        return None;
    }
    let cache = &fetcher.sources.cache;
    let [key, whole] = [options.grain(), Grain::Block].map(|grain| BlockKey::at(fetcher.key.object, grain, offset));
    // For a further slice of a known object, the download decides whether the whole block is worth having.
    if cache.may_hold(&key)
        || cache.may_hold(&whole)
        || cache.filling(&whole).is_some()
        || (key != whole && heard.is_some())
    {
        return None;
    }
    // Another node's block must be fetched there, and once only.
    if fetcher.route(&whole).is_some() {
        return None;
    }
    match cache.claim(key, Urgency::Now) {
        FillEntry::Ours(claim) => Some((claim, key)),
        FillEntry::Theirs(_) | FillEntry::Refused => None,
    }
}

/// `None` if a HEAD must decide after all, as for an empty object.
async fn by_opening(
    fetcher: &Fetcher,
    options: &ReadOptions,
    claim: FillGuard,
    key: BlockKey,
) -> Result<Option<Verdict>, S3Error> {
    let ticket = fetcher.sources.metadata.validations.begin(&fetcher.key);
    let reach = key.reach();
    // A ranged reply shows no checksums.
    let for_checksums = async { if options.wants_checksums { Some(fetcher.head().await) } else { None } };
    let (reply, head) = tokio::join!(fetcher.get(&reach), for_checksums);
    let reply = reply?;
    if matches!(reply.status().as_u16(), 403 | 404 | 500..) {
        note_refusal(fetcher, reply.status());
        return Ok(Some(Verdict::Refused(Box::new(reply))));
    }
    if reply.headers().contains_key(POINTER_HEADER) {
        return Ok(None);
    }
    let Some(mut info) = ObjectInfo::from_reply(reply.status(), reply.headers()) else { return Ok(None) };
    if let Some(verdict) = bypass_unless_storable(fetcher, &info) {
        return Ok(Some(verdict));
    }
    let block = fetcher.block_at(&info, options.grain(), reach.start);
    if block.len() == 0 || range_in(reply.status(), reply.headers()) != Some(block.range()) {
        return Ok(None);
    }
    let fill = claim.fill(block, fetcher.name(), Priority::IfReused, async { Some(reply.into_body()) });
    let whole = head.transpose()?.and_then(|head| ObjectInfo::from_reply(head.status(), head.headers()));
    info.checksums = whole.filter(|whole| whole.version == info.version).and_then(|whole| whole.checksums);
    if options.wants_checksums && info.checksums.is_none() {
        return Ok(None);
    }
    let info = Arc::new(info);
    fetcher.sources.metadata.validations.confirm(&fetcher.key, &ticket, &info);
    Ok(Some(Verdict::Allowed(Validated { info, opening: Some((block, fill)), was_known: false })))
}

/// For a caller who wants the object cached, and nothing sent. `None` for a pending write.
pub async fn for_loading(fetcher: &Fetcher) -> Result<Option<Arc<ObjectInfo>>, String> {
    match by_head(fetcher, &Method::GET).await.map_err(|error| error.message)? {
        Verdict::Allowed(Validated { info, .. }) if info.is_archived() => Err("it is archived".to_owned()),
        Verdict::Allowed(validated) => Ok(Some(validated.info)),
        Verdict::Pointer(_) => Ok(None),
        Verdict::Unclear(Bypass::Unpinnable) => Err("the origin gives it no ETag".to_owned()),
        Verdict::Unclear(Bypass::SseKms) => Err(KMS_REFUSAL.to_owned()),
        _ => Err("the origin does not let this caller read it, or it is gone".to_owned()),
    }
}

/// `method` is the client's.
async fn by_head(fetcher: &Fetcher, method: &Method) -> Result<Verdict, S3Error> {
    let ticket = fetcher.sources.metadata.validations.begin(&fetcher.key);
    let reply = fetcher.head().await?;
    let status = reply.status();
    if !status.is_success() {
        note_refusal(fetcher, status);
        // A GET needs the error's document. And the checksums asked for here can need more rights than a plain HEAD.
        let is_the_answer = method == Method::HEAD && (status == StatusCode::NOT_FOUND || status.is_server_error());
        return Ok(if is_the_answer { Verdict::Refused(Box::new(reply)) } else { Verdict::Unclear(Bypass::Refused) });
    }
    if Pointer::is_in(reply.headers()) {
        fetcher.sources.metadata.validations.forget(fetcher.key.object);
        return Ok(Verdict::Pointer(reply.into_parts().0.headers));
    }
    let Some(info) = ObjectInfo::from_reply(status, reply.headers()).map(Arc::new) else {
        return Ok(Verdict::Unclear(Bypass::Unpinnable));
    };
    if let Some(verdict) = bypass_unless_storable(fetcher, &info) {
        return Ok(verdict);
    }
    // HEAD does not consult the KMS key's policy, so it gives no permit, and a GET must read a byte.
    if info.uses_kms() && method == Method::GET {
        let byte = if info.size == 0 { None } else { fetcher.get_pinned(&info, &(0..1)).await.ok() };
        let Some(byte) = byte else {
            fetcher.sources.metadata.validations.deny(&fetcher.key);
            return Ok(Verdict::Unclear(Bypass::Refused));
        };
        stream::collect(byte, 1).await?;
    }
    if !info.uses_kms() || method == Method::GET {
        fetcher.sources.metadata.validations.confirm(&fetcher.key, &ticket, &info);
    }
    Ok(Verdict::Allowed(Validated { info, opening: None, was_known: false }))
}

fn note_refusal(fetcher: &Fetcher, status: StatusCode) {
    if status == StatusCode::NOT_FOUND {
        fetcher.sources.metadata.validations.forget(fetcher.key.object);
    } else if status.is_client_error() {
        fetcher.sources.metadata.validations.deny(&fetcher.key);
    }
}

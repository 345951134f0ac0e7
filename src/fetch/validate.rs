//! Gets the origin's word that this caller may read this key, and on which version it holds.
//!
//! The word on the caller is always this node's own. Under a grant, the word on the version may be the cluster's.

use std::sync::Arc;

use http::{Method, header};
use tokio::sync::Semaphore;

use crate::auth::S3Request;
use crate::cache::object::MAX_OBJECT_BYTES;
use crate::cache::{BLOCK_BYTES, BlockKey, Grain, ObjectInfo, Priority};
use crate::cluster::peer::TIMEOUT;
use crate::cluster::view::Route;
use crate::fetch::ask_origin::{self, Opening, by_head, by_opening};
use crate::fetch::ask_owner::{Question, Unanswered};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::load::{KMS_REFUSAL, Loader, PEER_TIMEOUT};
use crate::fetch::messages::{Need, Purpose};
use crate::fetch::options::{Bypass, CacheMode, ReadOptions};
use crate::fetch::source::BlockSource;
use crate::fetch::{Sources, stale, sweep};
use crate::metadata::answers::{Recalled, Terms};
use crate::metadata::validations::{Freshness, Sample, ValidationKey, Validations};
use crate::s3::{ByteRange, S3Error, condition, stream};

pub use crate::fetch::ask_origin::{Validated, Verdict};

/// Beyond these, an access waits for the object's next GET.
static ACCESSES: Semaphore = Semaphore::const_new(64);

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
    if freshness == Freshness::RenewGrant && validations.take_renewal(key) {
        ask_origin::revalidate(fetcher(), ());
    }
    // A client that names another version may know better than this node.
    let is_enough = (!call.headers.contains_key(header::IF_MATCH) || is_pinned(&info))
        && (!options.wants_checksums || info.checksums.is_some());
    if is_enough && call.method == Method::GET && info.tiers_by_access() && take_access_due(validations, key) {
        show_access(fetcher());
    }
    is_enough.then(|| Validated::known(info))
}

/// For a read that `reuse` had nothing for.
pub async fn anew(fetcher: &Arc<Fetcher>, call: &S3Request, options: &ReadOptions) -> Result<Verdict, S3Error> {
    let heard = fetcher.sources.metadata.validations.last_heard(fetcher.key.object);
    if heard.as_ref().is_some_and(|heard| !fetcher.sources.cache.may_store(heard)) {
        return Ok(Verdict::Unclear(Bypass::SseKms));
    }
    let read = Read { fetcher, call, options, heard };
    match options.cache_mode == CacheMode::Normal && fetcher.key.outlasts_outages() {
        true => Box::pin(stale::unless_outage(fetcher, read.by_rule())).await,
        false => read.with_origin(false).await,
    }
}

/// Runs `validate` with the size of some object under the caller's grant, if it has one. Of the reads that find none,
/// one goes first, as its validation brings the grant for all.
async fn under_grant<T, F: Future<Output = T>>(fetcher: &Fetcher, validate: impl FnOnce(Option<Sample>) -> F) -> T {
    let sample = || fetcher.sources.metadata.validations.sample(&fetcher.key);
    let Some(grant) = fetcher.key.grant().filter(|_| sample().is_none()) else { return validate(sample()).await };
    let place = fetcher.sources.flights.grants.join(grant);
    let turn = place.lead_or_wait().await.filter(|was_in_vain| !**was_in_vain && sample().is_none());
    let outcome = validate(sample()).await;
    if let Some(mut was_in_vain) = turn {
        *was_in_vain = sample().is_none();
    }
    outcome
}

struct Read<'a> {
    fetcher: &'a Arc<Fetcher>,
    call: &'a S3Request,
    options: &'a ReadOptions,
    heard: Option<Arc<ObjectInfo>>,
}

impl Read<'_> {
    async fn by_rule(&self) -> Result<Verdict, S3Error> {
        under_grant(self.fetcher, |sample| async move {
            match sample {
                Some(Sample::Size(size)) => self.with_cluster(size).await,
                Some(Sample::Kms) | None => self.with_origin(false).await,
            }
        })
        .await
    }

    fn reuse(&self) -> Option<Validated> {
        let Self { fetcher, call, options, .. } = *self;
        reuse(&fetcher.sources.metadata.validations, &fetcher.key, call, options, || fetcher.clone())
    }

    /// Where the bytes begin that this read is sure to need, if they may be cached.
    fn first_needed(&self) -> Option<u64> {
        let Self { call, options, .. } = self;
        let may_need_none =
            [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE].iter().any(|name| call.headers.contains_key(name));
        let offset = match options.range {
            None => 0,
            Some(ByteRange::Between(first, _) | ByteRange::From(first)) => first,
            Some(ByteRange::Last(_)) => return None,
        };
        (call.method == Method::GET && options.cache_mode.may_fill() && !may_need_none).then_some(offset)
    }

    /// `sample` is the size of another object of the rule. If that is small, this one is fetched whole.
    async fn with_cluster(&self, sample: u64) -> Result<Verdict, S3Error> {
        let (fetcher, Sources { cache, flights, .. }) = (self.fetcher, &*self.fetcher.sources);
        let place = flights.answers.join(fetcher.key.object);
        let _turn = place.lead_or_wait().await;
        let size = self.heard.as_ref().map_or(sample, |heard| heard.size);
        let opens = self.first_needed() == Some(0)
            && size <= BLOCK_BYTES
            && (size <= Grain::Slice.bytes()
                || self.options.extent().grain(&self.options.wanted(size), &(0..size)) == Grain::Block)
            && !cache.may_hold(&BlockKey::at(fetcher.key.object, Grain::Block, 0));
        let mut may_list = sweep::may_list(fetcher);
        loop {
            match self.recall(opens, may_list).await {
                Ok(validated) => return Ok(Verdict::Allowed(validated)),
                Err(Unanswered::Doubted(since)) if std::mem::take(&mut may_list) => {
                    sweep::list_for(fetcher, self.call.client(fetcher.origin()), since).await;
                }
                Err(Unanswered::Missing) if self.call.method == Method::GET => {
                    fetcher.sources.metadata.validations.forget(fetcher.key.object);
                    return Ok(Verdict::Unclear(Bypass::Refused));
                }
                Err(_) => return self.with_origin(opens).await,
            }
        }
    }

    /// Whatever is found goes into this node's validations, which then decide as for any hit.
    async fn recall(&self, opens: bool, may_list: bool) -> Result<Validated, Unanswered> {
        let (fetcher, metadata) = (self.fetcher, &self.fetcher.sources.metadata);
        if let Some(validated) = self.reuse() {
            return Ok(validated);
        }
        let ticket = metadata.validations.begin(&fetcher.key);
        let terms = Terms::new(&fetcher.key, &ticket, self.options.wants_checksums);
        let route = match (metadata.recall(&fetcher.key, &fetcher.name(), &ticket, &terms).await, fetcher.home()) {
            (Recalled::Answer(_), _) => return self.reuse().ok_or(Unanswered::Unknown),
            (_, Some(route)) if ticket.is_quiet() => route,
            (Recalled::Doubted(since), None) if fetcher.sources.is_worth_listing() => {
                return Err(Unanswered::Doubted(since));
            }
            _ => return Err(Unanswered::Unknown),
        };
        let question = Question {
            terms,
            need: if may_list { Need::ListFirst } else { Need::Fresh },
            opens,
            max_bytes: self.options.range.and_then(|range| range.within(BLOCK_BYTES)).map_or(BLOCK_BYTES, |it| it.end),
            is_access: self.call.method == Method::GET,
            timeout: TIMEOUT,
        };
        let lent = fetcher.ask_owner(&route, question).await?;
        let info = &lent.answer.info;
        metadata.validations.adopt(&fetcher.key, &ticket, &lent.answer, true);
        // The owner keeps the count for the cluster.
        if question.is_access && info.tiers_by_access() && !lent.is_access_due {
            metadata.validations.take_access_due(fetcher.key.object);
        }
        let mut validated = self.reuse().ok_or(Unanswered::Unknown)?;
        let bytes = lent.bytes.filter(|_| validated.info.version == info.version);
        validated.opening = bytes.map(|bytes| Box::new(fetcher.source_of(info, bytes)));
        Ok(validated)
    }

    /// On a miss, the GET for the first block can be the validation, which saves a round trip.
    async fn with_origin(&self, is_whole: bool) -> Result<Verdict, S3Error> {
        let Self { fetcher, call, options, ref heard } = *self;
        let wanted = options.wanted(heard.as_ref().map_or(MAX_OBJECT_BYTES, |heard| heard.size));
        let block = BlockKey::at(fetcher.key.object, Grain::Block, wanted.start).reach();
        let block = block.start..heard.as_ref().map_or(block.end, |heard| heard.size.clamp(block.start, block.end));
        let (grain, opening) = match is_whole {
            true => (Grain::Block, Opening::Whole(Priority::IfReused)),
            false => {
                let grain = options.extent().grain(&wanted, &block);
                (grain, Opening::Part { grain, wants_checksums: options.wants_checksums })
            }
        };
        // For a further slice of a known object, the download decides whether the whole block is worth having.
        let is_known_enough = |offset| {
            heard.as_ref().is_some_and(|heard| {
                grain == Grain::Slice || heard.size <= offset || (offset == 0 && fetcher.holds_start(heard))
            })
        };
        let offset = self.first_needed().filter(|offset| !is_known_enough(*offset));
        let opened =
            match offset.and_then(|offset| ask_origin::claim(fetcher, grain, offset..wanted.end.min(block.end))) {
                Some(claim) => by_opening(fetcher, opening, claim).await?,
                None => None,
            };
        let mut verdict = match opened {
            Some(verdict) => verdict,
            None => by_head(fetcher, &call.method).await?,
        };
        if let Verdict::Allowed(validated) = &mut verdict {
            validated.was_known = heard.as_ref().is_some_and(|heard| heard.version == validated.info.version);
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
}

fn take_access_due(validations: &Validations, key: &ValidationKey) -> bool {
    ACCESSES.available_permits() > 0 && validations.take_access_due(key.object)
}

/// A HEAD is no access to Intelligent-Tiering, which would archive an object that is always a hit.
fn show_access(fetcher: Arc<Fetcher>) {
    let slot = ACCESSES.try_acquire();
    tokio::spawn(async move {
        let _held = slot;
        stream::collect(fetcher.get(Some(&(0..1))).await?.into_body(), 1).await
    });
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

/// The same for an object that was listed with this `size`. If it is small, its owner's GET is the only request.
pub async fn for_warming(fetcher: &Fetcher, loader: &Loader, size: u64) -> Result<Option<Arc<ObjectInfo>>, String> {
    under_grant(fetcher, |sample| async move {
        let home = fetcher.home();
        // Only this node's own request gives a permission, which under these rules is worth having.
        let wants_own_word = home.is_some() && fetcher.key.keeps_permissions() && sample.is_none();
        let opens = size <= BLOCK_BYTES && !fetcher.key.is_staged;
        let opened = match sample != Some(Sample::Kms) && !wants_own_word && (opens || sample.is_some()) {
            true => open_at_home(fetcher, loader, home, opens.then_some(size)).await,
            false => None,
        };
        match opened.filter(|info| !info.is_archived()) {
            Some(info) => Ok(Some(info)),
            // Its HEAD finds out what is wrong.
            None => for_loading(fetcher).await,
        }
    })
    .await
}

/// Has the owner send a GET of an object of `size`, or without one a HEAD.
async fn open_at_home(
    fetcher: &Fetcher,
    loader: &Loader,
    home: Option<Route>,
    size: Option<u64>,
) -> Option<Arc<ObjectInfo>> {
    let _in_flight = loader.reserve(size.unwrap_or(0)).await;
    let (need, priority) = match loader.purpose {
        Purpose::FreeSpace => (Need::LoadIntoFreeSpace, Priority::Spare),
        _ => (Need::Load, Priority::Wanted),
    };
    if let Some(route) = home {
        let terms = Terms::new(&fetcher.key, &fetcher.sources.metadata.validations.begin(&fetcher.key), false);
        let opens = size.is_some();
        let question = Question { terms, need, opens, max_bytes: 0, is_access: false, timeout: PEER_TIMEOUT };
        return Some(fetcher.ask_owner(&route, question).await.ok()?.answer.info);
    }
    // A read and a prefetch of one object share the first one's request.
    let place = fetcher.sources.flights.answers.join(fetcher.key.object);
    let turn = if need == Need::LoadIntoFreeSpace { Some(place.lead_or_wait().await) } else { None };
    let Some(claim) = size.and_then(|_| ask_origin::claim_first_block(fetcher)) else {
        return turn.and_then(|_| fetcher.sources.metadata.validations.last_heard(fetcher.key.object));
    };
    let Verdict::Allowed(validated) = by_opening(fetcher, Opening::Whole(priority), claim).await.ok()?? else {
        return None;
    };
    drop(turn);
    if let Some(BlockSource::Filling(_, mut fill)) = validated.opening.map(|source| *source) {
        fill.ended().await;
    }
    Some(validated.info)
}

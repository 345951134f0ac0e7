//! The owner's end of a question about an object: what it knows, or else what the origin says, with the first bytes.
//!
//! The owner learns only from replies that the origin has sent to it, so that it knows what came after which write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, Response, StatusCode, header};

use crate::cache::{BLOCK_BYTES, Grain, Hops, Priority};
use crate::clock;
use crate::fetch::Sources;
use crate::fetch::ask_origin::{self, Opening, Validated, Verdict};
use crate::fetch::download::Download;
use crate::fetch::extent::Extent;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::messages::{DESCRIPTION, Describe, Description, Need};
use crate::fetch::source::BlockSource;
use crate::metadata::answers::{Recalled, Terms};
use crate::net::Body;
use crate::origin::{Origins, TrafficClass, is_trouble};
use crate::s3::{HeadersExt, S3Error, headers, to_base64};

/// With fewer records in the pool, HEADs are cheaper than a page of a listing.
const MIN_RECORDS_TO_LIST: u64 = 16;

/// With the times at which it was asked for and confirmed.
type Found = (Validated, [Instant; 2]);

impl Sources {
    pub fn is_worth_listing(&self) -> bool {
        self.cache.record_count() * self.cluster.view().pool.len() as u64 >= MIN_RECORDS_TO_LIST
    }

    pub async fn describe_for_peer(
        self: &Arc<Self>,
        origins: &Origins,
        asked: Describe,
    ) -> Result<Response<Body>, S3Error> {
        let (arrived, origin) = (clock::now(), origins.for_bucket(&asked.get.object.bucket)?);
        let fetcher = Fetcher::for_peer(self, origin, asked.get.clone(), Hops::None)?;
        let mut response = Response::new(Body::default());
        let description = match find(&fetcher, &asked, arrived).await {
            Ok(found) => describe(&fetcher, &asked, found, arrived, &mut response).await,
            Err(description) => description,
        };
        let description = serde_json::to_string(&description).map_err(|error| S3Error::internal(error.to_string()))?;
        response.headers_mut().set(DESCRIPTION, description);
        Ok(response)
    }
}

async fn find(fetcher: &Fetcher, asked: &Describe, arrived: Instant) -> Result<Found, Description> {
    let Sources { metadata, flights, .. } = &*fetcher.sources;
    if asked.need == Need::Load {
        return TrafficClass::Warm.scope(from_origin(fetcher, asked, Priority::Wanted)).await;
    }
    let recall = async || {
        let ticket = metadata.validations.begin(&fetcher.key);
        // The time on the way makes the requester's moments later, and so stricter.
        let moment = |micros: Option<u64>| micros.map(|micros| clock::before(arrived, micros));
        let terms = Terms {
            max_age: Duration::from_micros(asked.max_age_us),
            changed: ticket.changed.max(moment(asked.changed_us)),
            doubted: ticket.doubted.max(moment(asked.doubted_us)),
            wants_checksums: asked.wants_checksums,
            takes_unconfirmed: asked.need == Need::Unconfirmed,
        };
        match metadata.recall(&fetcher.key, &fetcher.name(), &ticket, &terms).await {
            Recalled::Answer(answer) => Some(Ok((Validated::known(answer.info), [answer.at, answer.confirmed]))),
            Recalled::Doubted(since) if asked.need == Need::ListFirst && fetcher.sources.is_worth_listing() => {
                Some(Err(Description::Doubted { since_us: clock::micros(clock::since(since)) }))
            }
            _ if matches!(asked.need, Need::Known | Need::Unconfirmed) => Some(Err(Description::Unknown)),
            _ => None,
        }
    };
    if let Some(outcome) = recall().await {
        return outcome;
    }
    let place = flights.answers.join(fetcher.key.object);
    let _turn = place.lead_or_wait().await;
    match recall().await {
        Some(outcome) => outcome,
        None if asked.need == Need::LoadIntoFreeSpace => {
            TrafficClass::Prefetch.scope(from_origin(fetcher, asked, Priority::Spare)).await
        }
        None => from_origin(fetcher, asked, Priority::IfReused).await,
    }
}

async fn from_origin(fetcher: &Fetcher, asked: &Describe, priority: Priority) -> Result<Found, Description> {
    let began = clock::now();
    let verdict = if asked.get.is_head {
        ask_origin::by_head(fetcher, &Method::HEAD).await.map(Some)
    } else {
        let claim = ask_origin::claim_first_block(fetcher).ok_or(Description::NeedsHead)?;
        ask_origin::by_opening(fetcher, Opening::Whole(priority), claim).await
    };
    match verdict {
        Ok(Some(Verdict::Allowed(validated))) => Ok((validated, [began; 2])),
        Ok(Some(Verdict::Refused(reply))) if reply.status() == StatusCode::NOT_FOUND => Err(Description::Missing),
        Ok(Some(Verdict::Refused(reply))) if is_trouble(reply.status()) => Err(Description::Failed),
        Err(_) => Err(Description::Failed),
        _ => Err(Description::Unknown),
    }
}

async fn describe(
    fetcher: &Arc<Fetcher>,
    asked: &Describe,
    (Validated { info, opening, .. }, times): Found,
    arrived: Instant,
    response: &mut Response<Body>,
) -> Description {
    // Only the caller's own GET shows that it may use the key.
    if info.uses_kms() {
        return Description::Unknown;
    }
    let Sources { metadata, popularity, .. } = &*fetcher.sources;
    let is_access_due = asked.is_access
        && info.tiers_by_access()
        && metadata.validations.take_access_due(fetcher.key.object)
        && opening.is_none();
    let (len, first) = (asked.max_bytes.min(info.size), fetcher.block_at(&info, Grain::Block, 0));
    let is_sent = len > 0 && info.size <= BLOCK_BYTES && !asked.get.is_head && !info.is_archived();
    if is_sent && !(asked.may_refer && popularity.is_crowded(first.key, 0)) {
        let download = Download::of_range(fetcher.clone(), info.clone(), Extent::Blocks, true, 0..len);
        let Ok((body, status)) = download.opened_by(opening).start().await else { return Description::Unknown };
        *response.body_mut() = body;
        response.headers_mut().insert(header::CONTENT_LENGTH, len.into());
        response.headers_mut().set(headers::CACHE_SOURCE, status.label());
    } else if let (Need::Load | Need::LoadIntoFreeSpace, Some(BlockSource::Filling(_, mut fill))) =
        (asked.need, opening.map(|source| *source))
    {
        // So that the requester's bound on the bytes in flight holds.
        fill.ended().await;
    }
    let [age_us, confirmed_us] = times.map(|at| clock::micros(arrived.saturating_duration_since(at)));
    Description::Known { object: to_base64(&info.description()), age_us, confirmed_us, is_access_due }
}

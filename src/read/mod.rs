//! The flow of a GET or HEAD: validate with the origin, then serve blocks; or leave it to the origin.

pub mod cached_listing;
pub mod hide_notes;
pub mod lendable;
pub mod listed;
pub mod listing;
pub mod pages;
pub mod prefix_prefetch;
pub mod reply;
pub mod show_pointers;
pub mod staged;
pub mod vacancies;
pub mod waiting;

use std::sync::{Arc, LazyLock};

use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, Method, Response, StatusCode, header};

use crate::auth::S3Request;
use crate::cache::{Block, Grain};
use crate::fetch::download::Download;
use crate::fetch::fetcher::{FetchError, Fetcher};
use crate::fetch::options::{Bypass, ReadOptions};
use crate::fetch::source::CacheStatus;
use crate::fetch::validate::{self, Validated, Verdict};
use crate::fetch::{Sources, load, prefetch};
use crate::net::Body;
use crate::origin::{Origin, S3Client, is_trouble};
use crate::read::lendable::Lendable;
use crate::read::staged::{Checked, Starts};
use crate::s3::{HeadersExt, Operation, Reply, S3Error, condition, headers, without_query};
use crate::staging::{IfLost, Staging};
use crate::telemetry::metrics;

/// How often a read starts again because the object changed under it. From halfway on it is left to the origin.
const MAX_STARTS: usize = 6;

pub struct Reader {
    pub sources: Arc<Sources>,
    pub staging: Arc<Staging>,
    /// Whether a GET's reply may have a `Lendable` in place of its body.
    pub lends: bool,
}

enum Outcome {
    Served(Response<Body>, CacheStatus),
    /// The origin's error for a request that was as good as the client's.
    Relayed(Reply),
    Bypass(Bypass),
    Pointer(HeaderMap),
    Changed,
}

impl Reader {
    pub async fn serve(&self, origin: &Arc<Origin>, call: &S3Request) -> Result<Response<Body>, S3Error> {
        if call.target.key.is_empty() {
            return Box::pin(listing::serve(&self.sources, &self.staging, origin, call)).await;
        }
        let options = ReadOptions::of(call);
        // Its ACL and attributes are the object's only once it has moved. The AWS CLI reads tags before a rename.
        if call.operation == Operation::ReadSubresource {
            let (caller, head) = (S3Client::new(origin, call.signer()), call.head_of(&call.target));
            let is_about_tags = call.target.query.has_only(|name| name == "tagging");
            if !(is_about_tags && Box::pin(self.staging.has_own_tags(&caller, &head)).await) {
                Box::pin(self.staging.wait_for_move(&caller, &head, IfLost::Fail)).await?;
            }
        }
        let mut starts = Starts::default();
        for start in 1..=MAX_STARTS {
            starts.is_last = start == MAX_STARTS;
            let outcome = match &options {
                Ok(options) => self.through_cache(origin, call, options).await?,
                Err(reason) => Outcome::Bypass(*reason),
            };
            let served = match outcome {
                Outcome::Served(response, source) => Some(source.mark(response)),
                Outcome::Changed if start < MAX_STARTS / 2 => None,
                other => Box::pin(self.beside_cache(origin, call, other, &mut starts)).await?,
            };
            if let Some(response) = served {
                self.sources.access.note(call, response.status()).await?;
                return Ok(response);
            }
        }
        Err(S3Error::unavailable("The object kept changing while it was being read; try again."))
    }

    /// Answers from the origin, or from a stage if the key holds a pointer. `None` if the read must begin again.
    async fn beside_cache(
        &self,
        origin: &Arc<Origin>,
        call: &S3Request,
        outcome: Outcome,
        starts: &mut Starts,
    ) -> Result<Option<Response<Body>>, S3Error> {
        let (checked, source) = match outcome {
            Outcome::Pointer(head) => (Checked::Pointer(head), CacheStatus::Staged),
            Outcome::Relayed(reply) => (staged::check(origin, call, reply, starts).await?, CacheStatus::Miss),
            other => {
                let reason = if let Outcome::Bypass(reason) = other { reason } else { Bypass::Changing };
                let reply = bypass(origin, call, reason).await?;
                if matches!(reason, Bypass::Refused | Bypass::NoStore) && reply.status() == StatusCode::FORBIDDEN {
                    Fetcher::new(&self.sources, origin, call).note_refusal().await;
                }
                if reason == Bypass::SseKms && reply.status().is_success() && !headers::uses_kms(reply.headers()) {
                    self.sources.metadata.validations.forget(self.sources.validation_key(origin, call).object);
                }
                (staged::check(origin, call, reply, starts).await?, CacheStatus::Bypass)
            }
        };
        Ok(match checked {
            Checked::Genuine(reply) if reply.status().is_success() => {
                let counted = reply.map(|body| body.inspect_ok(move |piece| source.count_bytes(piece.len())).boxed());
                Some(source.mark(counted.map(Body::from)))
            }
            Checked::Genuine(reply) => Some(source.mark(reply.map(Body::from))),
            Checked::Pointer(head) => staged::serve(&self.sources, &self.staging, origin, call, head)
                .await?
                .map(|response| CacheStatus::Staged.mark(response)),
            Checked::Outdated => None,
        })
    }

    async fn through_cache(
        &self,
        origin: &Arc<Origin>,
        call: &S3Request,
        options: &ReadOptions,
    ) -> Result<Outcome, S3Error> {
        let key = self.sources.validation_key(origin, call);
        // A hit needs none.
        let fetcher = LazyLock::new(|| Fetcher::new(&self.sources, origin, call));
        let verdict = match validate::reuse(&self.sources.metadata.validations, &key, call, options, || fetcher.clone())
        {
            Some(validated) => Verdict::Allowed(validated),
            None => Box::pin(validate::anew(&fetcher, call, options)).await?,
        };
        let Validated { info, opening, was_known } = match verdict {
            Verdict::Allowed(validated) => validated,
            Verdict::Refused(reply) => return Ok(Outcome::Relayed(*reply)),
            Verdict::Pointer(head) => return Ok(Outcome::Pointer(head)),
            Verdict::Unclear(reason) => return Ok(Outcome::Bypass(reason)),
        };
        let Some(range) = options.range.map_or(Some(0..info.size), |range| range.within(info.size)) else {
            return Ok(Outcome::Bypass(Bypass::Range));
        };
        let mut response = reply::head(&info, options.range.map(|_| &range));
        if !condition::plainly_pass(&call.headers, &info.etag, response.headers().text(header::LAST_MODIFIED)) {
            return Ok(Outcome::Bypass(Bypass::Condition));
        }
        if info.is_archived() && (call.method == Method::GET || options.loads_object) {
            return Ok(Outcome::Bypass(Bypass::Archived));
        }
        if let Some(checksums) = info.checksums.as_ref().filter(|_| options.wants_checksums) {
            checksums.add_to(response.headers_mut());
        }
        if self.lends
            && let Some(lendable) = Lendable::of(&fetcher, &info, options)
        {
            let status = lendable.status();
            response.extensions_mut().insert(lendable);
            return Ok(Outcome::Served(response, status));
        }
        if call.method == Method::HEAD || range.is_empty() {
            let first = || Block::at(key.object, &info, Grain::Block, 0);
            let is_cached = if info.size == 0 { was_known } else { self.sources.cache.holds(&first()) };
            if options.loads_object && !Box::pin(load::whole_object(&fetcher, &info)).await {
                return Ok(Outcome::Bypass(Bypass::NotLoaded));
            }
            return Ok(Outcome::Served(response, if is_cached { CacheStatus::Hit } else { CacheStatus::Miss }));
        }
        // Only for a read that succeeds, or each prefetch would add to what a throttled one costs.
        let follow = || {
            if options.range.is_some() && options.cache_mode.may_fill() {
                prefetch::follow_sequential_read(&self.sources, key.object, &info, &range, || fetcher.clone());
            }
        };
        if opening.is_none()
            && let Some(segment) = self.sources.cache.try_get_range(key.object, &info, &range)
        {
            follow();
            CacheStatus::Hit.count_bytes(segment.len());
            return Ok(Outcome::Served(response.map(|_| Body::new(segment, None)), CacheStatus::Hit));
        }
        let download = || Download::new(fetcher.clone(), info.clone(), options, range.clone());
        Ok(match Box::pin(download().opened_by(opening).start()).await {
            Ok((body, source)) => {
                follow();
                Outcome::Served(response.map(|_| body), source)
            }
            Err(FetchError::Changed) => Outcome::Changed,
            Err(FetchError::Refused(reply)) if is_trouble(reply.status()) => Outcome::Relayed(*reply),
            Err(FetchError::Refused(_)) => {
                Box::pin(fetcher.note_refusal()).await;
                Outcome::Bypass(Bypass::Refused)
            }
            Err(FetchError::Failed(error)) => return Err(error),
        })
    }
}

async fn bypass(origin: &Origin, call: &S3Request, reason: Bypass) -> Result<Reply, S3Error> {
    let reason: &str = reason.into();
    metrics::BYPASSES.with_label_values(&[reason]).inc();
    tracing::debug!(object = &*without_query(&call.target.to_string()), reason = reason, "bypass");
    origin.read_within(call.tries(), call.signer(), &call.outgoing()).await
}

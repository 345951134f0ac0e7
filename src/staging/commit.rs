//! Makes a staged write count: its record goes into the stage, and then its pointer to the origin, as the caller.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::{HeaderMap, Method, StatusCode, header};

use crate::metadata::effect::Effect;
use crate::origin::{OriginRequest, Payload, S3Client};
use crate::s3::{Checksum, HeadersExt, Reply, S3Error, Target, etag_of_bytes, etag_of_parts, headers};
use crate::staging::admit;
use crate::staging::migrate::state::Commit;
use crate::staging::ordering::pending;
use crate::staging::pointer::Pointer;
use crate::staging::recent::Permit;
use crate::staging::request::WriteRequest;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Destination, Group, Part, Record, StageError, StagedWrite, Store, sums};
use crate::staging::write_through::WriteThroughReason;
use crate::telemetry::{metrics, trace};
use crate::{clock, faults};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A commit is signed within 15 minutes of its record's time, with room for its own waits. Freeing relies on that.
const SIGNING_WINDOW: Duration = Duration::from_secs(14 * 60);

pub enum Outcome {
    /// With the headers that the object's own write would have got.
    Done(HeaderMap),
    /// The origin's answer, which is the client's.
    Refused(Reply),
    /// The origin will not have the pointer, but may have the object.
    Through(WriteThroughReason),
}

/// A PUT of the key with the client's conditions, and with `headers`.
pub fn conditional_put(incoming: &WriteRequest, write: &StagedWrite, headers: HeaderMap) -> OriginRequest {
    let mut request = incoming.call.outgoing_with(|name| name == header::IF_MATCH || name == header::IF_NONE_MATCH);
    request.headers.extend(headers);
    OriginRequest { method: Method::PUT, target: write.record.to.target(), ..request }
}

/// A write whose data is in its stage.
pub struct Draft {
    pub store: Arc<dyn Store>,
    pub group: Group,
    pub to: Destination,
    pub parts: Vec<Part>,
    pub checksum: Option<Checksum>,
    pub is_multipart: bool,
    /// Its parts are those of an open upload.
    pub has_upload: bool,
    pub permit: Permit,
}

/// A write whose commit has been tried. Its holders must be told so with `submit`, whatever the outcome.
pub struct Tried {
    pub write: StagedWrite,
    commit: Commit,
    began: Instant,
}

impl Tried {
    pub async fn submit(&self, incoming: &WriteRequest) {
        incoming.staging.submit(&self.write, self.commit, self.began).await;
    }
}

/// Runs `work` in a task of its own, so that the holders hear of a commit even if the client hangs up.
pub async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, S3Error>> + Send + 'static,
) -> Result<T, S3Error> {
    tokio::spawn(trace::carry(work)).await.unwrap_or_else(|_| Err(S3Error::internal("The commit was broken off.")))
}

pub async fn commit(incoming: &WriteRequest, plan: &Plan, draft: Draft) -> (Tried, Result<Outcome, S3Error>) {
    let Draft { store, group, to, parts, checksum, is_multipart, has_upload, permit } = draft;
    let (is_fenced, began) = (plan.protocol.is_fenced, clock::now());
    let etag = match &parts[..] {
        [part] if !is_multipart && !is_fenced => part.etag.clone(),
        _ => etag_of_parts(parts.iter().map(|part| part.etag.as_str())).unwrap_or_default(),
    };
    let record = Record {
        id: incoming.staging.new_write_id(&group),
        to,
        size: parts.iter().map(|part| part.size).sum(),
        etag,
        // A PUT that must move as an upload cannot keep its checksum on every store.
        checksum: checksum.filter(|_| is_multipart || !is_fenced),
        is_multipart: is_multipart || is_fenced,
        guard: plan.protocol.guard,
        time: permit.origin_time(),
        parts: sums::fit_in_record(parts),
        stage: store.mirror_name(),
        is_fenced,
    };
    let write = StagedWrite { record: Arc::new(record), store };
    let (commit, outcome) = put_pointer(incoming, plan, &write, has_upload, began).await;
    (Tried { write, commit, began }, outcome)
}

/// Each holder must have the record and all the data, synced.
async fn record_at(holder: &Arc<dyn Store>, record: &Record, has_upload: bool) -> Result<(), StageError> {
    holder.put_document(&record.id.record_name(), record.encode()).await?;
    // An Abort that came first may be freeing the parts. See `release::group`.
    if has_upload && holder.get_document(&record.id.group().upload_name()).await?.is_none() {
        return Err(StageError::Lost(format!("{} has closed the upload", holder.name())));
    }
    holder.confirm(record).await
}

/// What the holders are to be told, and what the client. `recorded_at` is when the record's time was taken.
async fn put_pointer(
    incoming: &WriteRequest,
    plan: &Plan,
    write: &StagedWrite,
    has_upload: bool,
    recorded_at: Instant,
) -> (Commit, Result<Outcome, S3Error>) {
    let (record, target) = (&write.record, write.record.to.target());
    let effect = Effect::write(vec![target.clone()]);
    let recording = join_all(write.store.holders().iter().map(|holder| record_at(holder, record, has_upload)));
    let (recorded, origin_fence) = tokio::join!(recording, incoming.fence_origin(&effect));
    if has_upload && recorded.iter().all(|at_holder| matches!(at_holder, Err(StageError::Lost(_)))) {
        let closed = S3Error::internal("The upload was closed while it was being completed; try again.");
        return (Commit::Refused, Err(closed));
    }
    if let Some((holder, error)) = recorded.iter().enumerate().find_map(|(at, it)| Some((at, it.as_ref().err()?))) {
        tracing::warn!(object = %target, %error, "cannot record a write, so it goes through");
        let reason = match holder {
            _ if write.store.is_bucket() => WriteThroughReason::Unreachable,
            0 => WriteThroughReason::Full,
            _ => WriteThroughReason::Copies,
        };
        return (Commit::Refused, Ok(Outcome::Through(reason)));
    }
    let origin_fence = match origin_fence {
        Ok(fence) => fence,
        Err(error) => return (Commit::Refused, Err(error)),
    };
    faults::crash_point("recorded");
    if clock::since(recorded_at) > SIGNING_WINDOW {
        return (Commit::Refused, Err(S3Error::internal("Recording the write took too long; try again.")));
    }
    let pointer = Pointer::new(record, write.store.name());
    let mut request = conditional_put(incoming, write, record.pointer_headers(&pointer));
    let adds_condition =
        admit::must_be_new(plan) && !record.is_fenced && incoming.call.headers.text(header::IF_NONE_MATCH) != Some("*");
    if adds_condition {
        if [header::IF_MATCH, header::IF_NONE_MATCH].iter().any(|name| incoming.call.headers.contains_key(name)) {
            return (Commit::Refused, Ok(Outcome::Through(WriteThroughReason::Overwrite)));
        }
        request.headers.set(header::IF_NONE_MATCH, "*");
    }

    let earlier = incoming.staging.earlier_writes(std::slice::from_ref(&target)).except(&record.id);
    let fence = incoming.fence(&effect);
    let timeout = faults::duration_or("commit_timeout_ms", TIMEOUT);
    let send_once = |request: OriginRequest| {
        let body = Payload::Bytes(pointer.body());
        async move { incoming.origin.send(incoming.call.signer(), &request, body).await }
    };
    let landed = match tokio::time::timeout(timeout, pending::send(incoming, request, send_once)).await {
        // Something in front of the store may answer 200 in its place.
        Ok(Ok(reply)) if reply.status().is_success() && reply.headers().contains_key(header::ETAG) => {
            reply.into_parts().0.headers
        }
        Ok(Ok(reply)) if reply.status().is_client_error() => {
            fence.finalize(reply.status());
            let outcome = match reply.status() {
                StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN => Outcome::Through(WriteThroughReason::Refused),
                StatusCode::PRECONDITION_FAILED | StatusCode::CONFLICT if adds_condition => {
                    Outcome::Through(WriteThroughReason::Overwrite)
                }
                _ => Outcome::Refused(reply),
            };
            return (Commit::Refused, Ok(outcome));
        }
        Ok(Err(failure)) if !failure.may_land() => {
            fence.cancel();
            return (Commit::Refused, Err(failure.error));
        }
        // It is not sent again, as a late first try could undo a later delete. The client's retry is a new commit.
        unclear => {
            if !shows(incoming, &target, &pointer).await {
                let unconfirmed = || S3Error::internal("The origin did not confirm the write; try again.");
                let error = unclear.ok().and_then(Result::ok).filter(|reply| !reply.status().is_success());
                return (Commit::Unknown, error.map(Outcome::Refused).ok_or_else(unconfirmed));
            }
            HeaderMap::new()
        }
    };
    fence.lift();
    faults::crash_point("committed");
    earlier.supersede();
    if let Some(origin_fence) = origin_fence
        && let Err(error) = origin_fence.confirm(Some(&etag_of_bytes(&pointer.body()))).await
    {
        return (Commit::Landed, Err(error));
    }
    if let Some(objection) = plan.protocol.objection(&landed) {
        plan.stop(objection.to_owned());
    }
    metrics::STAGED_WRITES.inc();
    metrics::STAGED_BYTES.inc_by(record.size);
    let mut presented = record.present(&landed);
    presented.remove(headers::STORAGE_CLASS);
    (Commit::Landed, Ok(Outcome::Done(presented)))
}

async fn shows(incoming: &WriteRequest, target: &Target, pointer: &Pointer) -> bool {
    let head = tokio::time::timeout(TIMEOUT / 2, S3Client::as_node(&incoming.origin).head(target)).await;
    matches!(head, Ok(Ok(Some(head))) if Pointer::in_head(&head).is_some_and(|found| found.id == pointer.id))
}

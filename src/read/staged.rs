//! Presents a pending write as the object that it will be. A pointer's own body is never sent.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderName, Method, Response, StatusCode, header};

use crate::auth::S3Request;
use crate::cache::{ObjectInfo, Version};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::source::CacheStatus;
use crate::fetch::{Sources, options};
use crate::net::{Body, Segment};
use crate::origin::{Origin, OriginRequest, S3Client};
use crate::read::reply;
use crate::s3::{
    ByteRange, ByteStream, HeadersExt, Operation, Reply, S3Error, condition, headers, parse_content_range,
};
use crate::staging::store::StagedWrite;
use crate::staging::{KeyState, Lookup, POINTER_BYTES, POINTER_HEADER, Pointer, Staging};

const OVERRIDES: [&str; 6] =
    ["cache-control", "content-disposition", "content-encoding", "content-language", "content-type", "expires"];

fn is_override(parameter: &str) -> bool {
    parameter.strip_prefix("response-").is_some_and(|name| OVERRIDES.contains(&name))
}

pub enum Checked {
    Genuine(Reply),
    Pointer(HeaderMap),
    /// The reply was about a pointer that has gone since.
    Outdated,
}

/// What one read has met in its earlier starts.
#[derive(Default)]
pub struct Starts {
    pub is_last: bool,
    /// What the key held just after the origin had refused the GET.
    refused: Option<Option<Version>>,
}

/// Finds out whether the origin's reply to the client's own request is about a pointer.
pub async fn check(
    origin: &Arc<Origin>,
    call: &S3Request,
    reply: Reply,
    starts: &mut Starts,
) -> Result<Checked, S3Error> {
    let (status, headers) = (reply.status().as_u16(), reply.headers());
    let size = headers
        .text(header::CONTENT_RANGE)
        .and_then(parse_content_range)
        .map(|(_, size)| size)
        .or(headers.number(header::CONTENT_LENGTH));
    let is_pointer =
        headers.contains_key(POINTER_HEADER) && (status == 304 || size.is_none_or(|size| size == POINTER_BYTES));
    let may_be_pointer = match status {
        403 => call.method == Method::GET,
        412 | 416 => true,
        304 => !call.headers.contains_key(header::IF_NONE_MATCH),
        400 => call.target.query.has("partNumber"),
        _ => false,
    };
    if !is_pointer && (!may_be_pointer || call.operation == Operation::ListParts) {
        return Ok(Checked::Genuine(reply));
    }
    // No staged byte is sent unless this HEAD, as the caller, succeeds.
    let object = match KeyState::of(&S3Client::new(origin, call.signer()), &call.head_of(&call.target)).await? {
        KeyState::Pointer(_, head) => return Ok(Checked::Pointer(head)),
        _ if is_pointer && status < 400 => return Ok(Checked::Outdated),
        KeyState::Missing if !starts.is_last && starts.refused.replace(None) != Some(None) => {
            return Ok(Checked::Outdated);
        }
        KeyState::Object(head) if !starts.is_last => ObjectInfo::from_reply(StatusCode::OK, &head),
        _ => None,
    };
    let is_outdated = object.is_some_and(|object| match status {
        // If the object was there before the GET too, no pointer caused the refusal.
        403 => {
            starts.refused.replace(Some(object.version)) != Some(Some(object.version))
                && !object.is_archived()
                && !object.uses_kms()
                && call.target.query.iter().all(|(name, _)| name != "versionId")
        }
        412 => condition::evaluate(&call.headers, &object.etag, object.headers().text(header::LAST_MODIFIED)).is_none(),
        416 => call
            .headers
            .text(header::RANGE)
            .and_then(ByteRange::parse)
            .is_none_or(|range| range.within(object.size).is_some()),
        _ => status == 400,
    });
    Ok(if is_outdated { Checked::Outdated } else { Checked::Genuine(reply) })
}

/// `head` is the origin's reply to this caller's HEAD. `None` says that the pointer has gone, and the read must begin
/// again.
pub async fn serve(
    sources: &Arc<Sources>,
    staging: &Arc<Staging>,
    origin: &Arc<Origin>,
    call: &S3Request,
    head: HeaderMap,
) -> Result<Option<Response<Body>>, S3Error> {
    let KeyState::Pointer(pointer, head) = KeyState::in_head(head)? else { return Ok(None) };
    let pending = Pending {
        staging: staging.clone(),
        client: S3Client::new(origin, call.signer()),
        request: call.head_of(&call.target),
        pointer,
    };
    let range = call.headers.get(header::RANGE).map(|range| range.to_str().ok().and_then(ByteRange::parse));
    let is_understood =
        call.target.query.has_only(is_override) && options::understands_headers(call) && range != Some(None);
    let lookup = staging.look_up(&pending.client, &call.target, &pending.pointer).await;
    let (Lookup::Found(write), true) = (lookup, is_understood) else {
        return pending.await_move().await.map(|()| None);
    };

    let mut headers = write.record.present(&head);
    headers.insert(header::CONTENT_LENGTH, write.record.size.into());
    let info = ObjectInfo::from_reply(StatusCode::OK, &headers)
        .ok_or_else(|| S3Error::internal("The write's record has no ETag."))?;
    match condition::evaluate(&call.headers, &info.etag, headers.text(header::LAST_MODIFIED)) {
        Some(StatusCode::NOT_MODIFIED) => return Ok(Some(not_modified(&info))),
        Some(status) => {
            return Err(S3Error::new(status, "PreconditionFailed", "At least one of the preconditions did not hold."));
        }
        None => {}
    }
    let unsatisfiable =
        || S3Error::new(StatusCode::RANGE_NOT_SATISFIABLE, "InvalidRange", "The range lies outside the object.");
    let part = range.flatten().map(|range| range.within(info.size).ok_or_else(unsatisfiable)).transpose()?;
    let mut response = reply::head(&info, part.as_ref());
    if part.is_none() && call.headers.contains_key(headers::CHECKSUM_MODE) {
        response.headers_mut().extend(write.record.checksum_headers());
    }
    for (parameter, value) in call.target.query.iter().filter(|(name, _)| is_override(name)) {
        HeaderName::try_from(&parameter["response-".len()..])
            .into_iter()
            .for_each(|name| response.headers_mut().set(name, value));
    }
    let rest = part.unwrap_or(0..info.size);
    if call.method == Method::HEAD || rest.is_empty() {
        return Ok(Some(response));
    }

    let mut body = from_stage(&write, &rest);
    let Some(Ok(first)) = body.next().await else { return pending.await_move().await.map(|()| None) };
    CacheStatus::Staged.count_bytes(first.len());
    let rest = rest.start + first.len() as u64..rest.end;
    // The move will give the object another date.
    let info = ObjectInfo::undated(&info.etag, info.size).unwrap_or(info);
    call.tries().note_reply_begun();
    let reading =
        Reading { pending, fetcher: Fetcher::new(sources, origin, call), info, rest, body, is_from_stage: true };
    let segments = stream::try_unfold(reading, |mut reading| async move {
        Ok(reading.next().await?.map(|bytes| (Segment::Memory(bytes), reading)))
    });
    Ok(Some(response.map(|_| Body::new(Segment::Memory(first), Some(segments.boxed())))))
}

fn not_modified(info: &ObjectInfo) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::NOT_MODIFIED;
    *response.headers_mut() = headers::filtered(&info.headers(), |name| {
        matches!(*name, header::ETAG | header::LAST_MODIFIED | header::CACHE_CONTROL | header::EXPIRES)
    });
    response
}

fn from_stage(write: &StagedWrite, range: &Range<u64>) -> ByteStream {
    write.read(range.clone()).map_err(S3Error::from).boxed()
}

struct Pending {
    staging: Arc<Staging>,
    client: S3Client,
    request: OriginRequest,
    pointer: Pointer,
}

impl Pending {
    async fn await_move(&self) -> Result<(), S3Error> {
        Ok(self.staging.wait_until_replaced(&self.client, &self.request, &self.pointer).await?)
    }
}

/// The stage may free the write under a reader, who then goes on from the origin.
struct Reading {
    pending: Pending,
    fetcher: Arc<Fetcher>,
    info: ObjectInfo,
    rest: Range<u64>,
    body: ByteStream,
    is_from_stage: bool,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<Bytes>, S3Error> {
        while !self.rest.is_empty() {
            match self.body.next().await {
                Some(Ok(bytes)) => {
                    (if self.is_from_stage { CacheStatus::Staged } else { CacheStatus::Miss }).count_bytes(bytes.len());
                    self.rest.start += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
                _ if self.is_from_stage => {
                    self.pending.await_move().await?;
                    self.body = self.fetcher.get_pinned(&self.info, &self.rest).await?;
                    self.is_from_stage = false;
                }
                broken => {
                    return Err(broken
                        .and_then(Result::err)
                        .unwrap_or_else(|| S3Error::unavailable("The origin's reply broke off.")));
                }
            }
        }
        Ok(None)
    }
}

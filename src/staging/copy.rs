//! CopyObject and UploadPartCopy from a pending write, done in the stage. A rename is a copy and then a delete.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderName, StatusCode, header};

use crate::config::Rule;
use crate::origin::ClientError;
use crate::s3::{ByteRange, Checksum, HeadersExt, MAX_PART_BYTES, Reply, S3Error, condition, headers, xml, xml_reply};
use crate::staging::commit::{Draft, Outcome, commit, to_its_end};
use crate::staging::lookup::{KeyState, Lookup};
use crate::staging::multipart::part::{self, Admitted, Placed};
use crate::staging::ordering::copy;
use crate::staging::receive::with_checksum;
use crate::staging::request::WriteRequest;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{CALLS_AT_ONCE, Destination, Group, Part, StageError, StagedWrite, Store};
use crate::staging::write_through::WriteThroughReason;
use crate::staging::{admit, release};

const RANGE: &str = "x-amz-copy-source-range";
const METADATA_DIRECTIVE: &str = "x-amz-metadata-directive";
const TAGGING_DIRECTIVE: &str = "x-amz-tagging-directive";
const CHECKSUM_ALGORITHM: &str = "x-amz-checksum-algorithm";
const CONDITIONS: [(&str, HeaderName); 4] = [
    ("x-amz-copy-source-if-match", header::IF_MATCH),
    ("x-amz-copy-source-if-none-match", header::IF_NONE_MATCH),
    ("x-amz-copy-source-if-modified-since", header::IF_MODIFIED_SINCE),
    ("x-amz-copy-source-if-unmodified-since", header::IF_UNMODIFIED_SINCE),
];

fn is_about_copying(name: &str) -> bool {
    [headers::COPY_SOURCE.as_str(), RANGE, METADATA_DIRECTIVE, TAGGING_DIRECTIVE].contains(&name)
        || CONDITIONS.iter().any(|(condition, _)| *condition == name)
}

/// Whether a copy takes the header from its source, unless it replaces the metadata.
fn is_metadata(name: &str) -> bool {
    name.starts_with("x-amz-meta-")
        || matches!(
            name,
            "cache-control"
                | "content-disposition"
                | "content-encoding"
                | "content-language"
                | "content-type"
                | "expires"
        )
}

/// The same call without the headers that `is_dropped` picks.
fn without(incoming: &WriteRequest, is_dropped: impl Fn(&str) -> bool) -> WriteRequest {
    let mut rest = incoming.clone();
    rest.call.headers = headers::filtered(&incoming.call.headers, |name| !is_dropped(name.as_str()));
    rest
}

/// The call's source, if it is a pending write that the caller may read.
async fn pending_source(incoming: &WriteRequest) -> Result<Option<StagedWrite>, S3Error> {
    let call = &incoming.call;
    let is_plain = |name: &HeaderName| call.has_signed(name) && call.headers.get_all(name).iter().count() == 1;
    let source =
        copy::source(call).filter(|source| !source.is_version && call.headers.contains_key(headers::COPY_SOURCE));
    let Some([source]) = source.as_ref().map(|source| &source.readings[..]) else { return Ok(None) };
    if !call.headers.keys().filter(|name| is_about_copying(name.as_str())).all(is_plain) {
        return Ok(None);
    }
    let caller = incoming.as_caller();
    let Ok(KeyState::Pointer(pointer, head)) = KeyState::of(&caller, &call.head_of(source)).await else {
        return Ok(None);
    };
    let Lookup::Found(write) = incoming.staging.look_up(&caller, source, &pointer).await else { return Ok(None) };
    let conditions = CONDITIONS.into_iter().filter_map(|(name, read)| Some((read, call.headers.get(name)?.clone())));
    if condition::evaluate(&conditions.collect(), &write.record.etag, head.text(header::LAST_MODIFIED)).is_some() {
        let message = "At least one of the preconditions did not hold.";
        return Err(S3Error::new(StatusCode::PRECONDITION_FAILED, "PreconditionFailed", message));
    }
    incoming.keep_alive.start();
    Ok(Some(write))
}

/// `None` leaves the copy to the origin, after the source's move.
pub async fn object(incoming: &WriteRequest, rule: &Rule) -> Result<Option<Reply>, S3Error> {
    let Ok(plan) = incoming.staging.plan(rule).await else { return Ok(None) };
    let Some(source) = pending_source(incoming).await? else { return Ok(None) };
    let (incoming, draft) = match draft(incoming, &plan, &source).await {
        Ok(drafted) => drafted,
        Err(reason) => {
            reason.count(&incoming.call.target);
            return Ok(None);
        }
    };
    let committing = to_its_end(async move {
        let (tried, outcome) = commit(&incoming, &plan, draft).await;
        tried.submit(&incoming).await;
        let record = &tried.write.record;
        Ok(match outcome? {
            Outcome::Done(landed) => {
                let kind = record.checksum.as_ref().map(|checksum| xml::element("ChecksumType", checksum.kind()));
                let mut reply = result("CopyObjectResult", &record.etag, &record.checksum, &kind.unwrap_or_default());
                let is_passed = |name: &HeaderName| name.as_str().starts_with("x-amz-");
                reply.headers_mut().extend(headers::filtered(&landed, is_passed));
                Some(reply)
            }
            Outcome::Refused(reply) => Some(reply),
            Outcome::Through(reason) => {
                reason.count(&incoming.call.target);
                None
            }
        })
    });
    committing.await
}

/// The copy keeps the source's parts, and so its ETag. Also gives the call as a PUT of that object would be.
async fn draft(
    incoming: &WriteRequest,
    plan: &Plan,
    source: &StagedWrite,
) -> Result<(WriteRequest, Draft), WriteThroughReason> {
    let record = &source.record;
    // Stores differ on which of these they refuse.
    if record.size > MAX_PART_BYTES || record.to.is(&incoming.origin, &incoming.call.target) {
        return Err(WriteThroughReason::Size);
    }
    let (put, to) = destination(incoming, plan, source).await?;
    let (permit, _) = admit::ask_origin(&put, plan, &to).await?;
    let group = Group::random();
    let is_fit = match plan.store().is_bucket() {
        true => source.store.name() == plan.store().name(),
        false => !source.store.is_bucket() && source.store.holders().len() >= plan.rule().stage_copies(),
    };
    let store = match is_fit && source.store.reserve(&group.new_data_name(0), 0).await {
        true => source.store.clone(),
        false => incoming.staging.place(plan, &group.new_data_name(0), 0).await?,
    };
    admit::check_room_for_pointer(&to, plan, &store)?;
    let copy_part = async |index: usize| {
        let part = &record.parts[index];
        let name = group.new_data_name(part.number);
        if let Some(linked) = link(source, part, &store, &name).await {
            return Ok(linked);
        }
        if !store.reserve(&name, part.size).await {
            return Err(StageError::Unavailable("it is full".to_owned()));
        }
        let body = source.store.read_data(part, 0..part.size).map_err(S3Error::from).boxed();
        let stored = store.put_data(&name, part.size, body).await?;
        let damaged = || StageError::Unavailable("a copy has another MD5".to_owned());
        let copied = Part { data: name, sums: stored.sums, label: None, ..part.clone() };
        (stored.etag == part.etag).then_some(copied).ok_or_else(damaged)
    };
    let copies: Vec<_> = (0..record.parts.len()).map(copy_part).collect();
    let parts = match stream::iter(copies).buffered(CALLS_AT_ONCE).try_collect().await {
        Ok(parts) => parts,
        Err(error) => {
            tracing::debug!(object = %to.target(), %error, "cannot copy within the stage");
            let _ = release::group(&store, &group).await;
            return Err(WriteThroughReason::PartCopy);
        }
    };
    let (checksum, is_multipart) = (record.checksum.clone(), record.is_multipart);
    Ok((put, Draft { store, group, to, parts, checksum, is_multipart, has_upload: false, permit }))
}

async fn destination(
    incoming: &WriteRequest,
    plan: &Plan,
    source: &StagedWrite,
) -> Result<(WriteRequest, Destination), WriteThroughReason> {
    let (stated, from) = (&incoming.call.headers, &source.record.to);
    let inherits = |directive| match stated.get(directive).map(|value| value.as_bytes()) {
        None | Some(b"COPY") => Ok(true),
        Some(b"REPLACE") => Ok(false),
        Some(_) => Err(WriteThroughReason::Header),
    };
    let (inherits_metadata, inherits_tags) = (inherits(METADATA_DIRECTIVE)?, inherits(TAGGING_DIRECTIVE)?);
    let has_algorithm =
        |name: &str| source.record.checksum.as_ref().is_some_and(|it| it.algorithm.name().eq_ignore_ascii_case(name));
    if stated.contains_key(RANGE) || !stated.text(CHECKSUM_ALGORITHM).is_none_or(has_algorithm) {
        return Err(WriteThroughReason::Header);
    }
    let is_inherited = |name: &str| {
        (inherits_metadata && is_metadata(name))
            || (inherits_tags && name == headers::TAGGING)
            || matches!(name, CHECKSUM_ALGORITHM | "x-amz-checksum-type")
    };
    // Reading tags takes a right of its own.
    if inherits_tags && from.header(headers::TAGGING.as_str()).is_some() {
        incoming.call.client(&incoming.origin).tags(&from.target()).await.map_err(|_| WriteThroughReason::Refused)?;
    }
    let put = without(incoming, |name| is_about_copying(name) || is_inherited(name));
    admit::check_headers(&put)?;
    let mut to = admit::destination(&put, plan)?;
    to.headers.extend(from.headers.iter().filter(|(name, _)| is_inherited(name)).cloned());
    Ok((put, to))
}

/// The part under a name of its own in the same stage, unless that cannot be had without reading it.
async fn link(source: &StagedWrite, part: &Part, store: &Arc<dyn Store>, name: &str) -> Option<Part> {
    if store.name() != source.store.name() {
        return None;
    }
    store.link_data(part, name).await.ok()?;
    let label = (!store.is_bucket()).then(|| part.label.clone().unwrap_or_else(|| part.data.clone()));
    Some(Part { data: name.to_owned(), label, ..part.clone() })
}

/// `None` leaves the part to the origin, after the source's move.
pub async fn part(incoming: &WriteRequest) -> Result<Option<Reply>, ClientError> {
    let Some(source) = pending_source(incoming).await? else { return Ok(None) };
    let range = match incoming.call.headers.get(RANGE).map(|range| range.to_str().ok().and_then(ByteRange::parse)) {
        None => 0..source.record.size,
        Some(Some(ByteRange::Between(first, last))) if last < source.record.size => first..last + 1,
        Some(_) => return Ok(None),
    };
    let upload_part = without(incoming, is_about_copying);
    let Placed::Stage(admitted) = part::admit(&upload_part, Some(range.end - range.start), Vec::new()).await? else {
        return Ok(None);
    };
    let part = match copy_range(&source, range, &admitted).await {
        Ok(part) => part,
        Err(error) => {
            tracing::debug!(object = %incoming.call.target, %error, "cannot copy within the stage");
            return Ok(None);
        }
    };
    let open = &admitted.open;
    open.store.save(&open.group.part_name(part.number), &part).await.map_err(S3Error::from)?;
    Ok(Some(result("CopyPartResult", &part.etag, &part.checksum, "")))
}

async fn copy_range(source: &StagedWrite, range: Range<u64>, admitted: &Admitted) -> Result<Part, StageError> {
    let Admitted { open, number, size, data_name } = admitted;
    let (algorithm, mut start) = (open.record.to.algorithm(), 0);
    let same = source.record.parts.iter().find(|part| {
        start += part.size;
        (start - part.size..start) == range
            && algorithm.is_none_or(|wanted| part.checksum.as_ref().is_some_and(|it| it.algorithm == wanted))
    });
    if let Some(same) = same
        && let Some(linked) = link(source, same, &open.store, data_name).await
    {
        let checksum = linked.checksum.clone().filter(|_| algorithm.is_some());
        return Ok(Part { number: *number, checksum, ..linked });
    }
    let (body, checksum) = with_checksum(source.read(range).map_err(S3Error::from).boxed(), algorithm);
    let stored = open.store.put_data(data_name, *size, body).await?;
    let (number, size, data) = (*number, *size, data_name.clone());
    Ok(Part { number, size, etag: stored.etag, checksum: checksum(), data, sums: stored.sums, label: None })
}

fn result(root: &str, etag: &str, checksum: &Option<Checksum>, more: &str) -> Reply {
    let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let checksum = checksum.as_ref().map(Checksum::element).unwrap_or_default();
    let fields = [xml::element("LastModified", &now), xml::element("ETag", etag), checksum];
    xml_reply(xml::document(root, &(fields.concat() + more)))
}

//! The Complete of a staged multipart upload.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header};

use crate::auth::Upload;
use crate::faults;
use crate::metadata::effect::Effect;
use crate::origin::{ClientError, Payload, S3Client, max_object_bytes};
use crate::s3::{
    Algorithm, Checksum, HeadersExt, MAX_PARTS, MIN_PART_BYTES, PartName, Reply, S3Error, check_length, collect,
    encode_path, fingerprint, headers, multipart, once, same_etag, xml, xml_reply,
};
use crate::staging::commit::{Draft, Outcome, commit, to_its_end};
use crate::staging::lookup::KeyState;
use crate::staging::migrate::transfer::Transfer;
use crate::staging::multipart::error::UploadError;
use crate::staging::multipart::home::Closing;
use crate::staging::multipart::upload::{OpenUpload, locate, no_such_upload, redirected};
use crate::staging::request::WriteRequest;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Group, Part};
use crate::staging::write_through::WriteThroughReason;
use crate::staging::{admit, ordering};

/// Ten thousand parts, each with a checksum.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// How long a Complete waits for a stage that has some of its parts.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(incoming: &WriteRequest, upload: Upload) -> Result<Reply, S3Error> {
    check_length(upload.length, MAX_DOCUMENT_BYTES)?;
    let document = collect(upload.body, MAX_DOCUMENT_BYTES).await?;
    xml::check_bounds(&document, "Part", MAX_PARTS as usize)?;
    incoming.keep_alive.start();
    let deadline = tokio::time::Instant::now() + faults::duration_or("stage_wait_ms", OUTAGE_TIMEOUT);
    loop {
        let (own, document) = (incoming.clone(), document.clone());
        let attempt = to_its_end(async move {
            match complete(&own, document).await {
                Ok(reply) => Ok(Ok(reply)),
                Err(UploadError::Stage(error)) => Ok(Err(error)),
                // A pointer or a Complete may have been sent, and a second could undo a write that came in between.
                Err(UploadError::Other(error)) => error.into_reply().map(Ok),
            }
        });
        let error = match attempt.await? {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let (store, _) = locate(incoming)?;
        let Some(outage) = store.outage().filter(|_| error.may_pass()) else { return Err(error.into()) };
        // The wait holds no lock and ends if the client hangs up, so no Complete lands long after its client has gone.
        if tokio::time::timeout_at(deadline, store.until_up()).await.is_err() {
            let message = format!("The upload cannot be completed yet, as {outage}. It stays open; try again.");
            return Err(S3Error::unavailable(message));
        }
    }
}

async fn complete(incoming: &WriteRequest, document: Bytes) -> Result<Reply, UploadError> {
    let (call, recent) = (&incoming.call, &incoming.staging.recent);
    let named = PartName::all_in(&document)?;
    let _lock = recent.lock(&locate(incoming)?.1).await;
    let upload_id = call.target.query.get("uploadId").unwrap_or_default();
    let receipt_key = fingerprint(&[
        &call.identity_id().to_le_bytes(),
        upload_id.as_bytes(),
        call.target.to_string().as_bytes(),
        &document,
    ]);
    if let Some(receipt) = recent.receipts.get(&receipt_key) {
        return Ok(xml_reply(receipt));
    }
    let Some(mut open) = OpenUpload::find(incoming).await? else {
        return Ok(answer_again(incoming, &named, |_| true).await?);
    };
    let outcome = complete_open(incoming, &mut open, &named, document).await;
    // An earlier try may have landed unconfirmed. Its move closes the upload, and frees the parts under this one.
    let has_failed = !outcome.as_ref().is_ok_and(|reply| reply.status().is_success());
    if has_failed
        && open.store.outage().is_none()
        && matches!(open.store.get_document(&open.group.upload_name()).await, Ok(None))
    {
        return Ok(answer_again(incoming, &named, |_| true).await?);
    }
    let reply = outcome?;
    let (head, body) = reply.into_parts();
    let answer = collect(body, MAX_DOCUMENT_BYTES).await?;
    if head.status.is_success() && !xml::is_error(&answer) {
        recent.receipts.insert(receipt_key, answer.clone());
        if let Err(error) = open.close(incoming, Closing::Completed).await {
            tracing::warn!(object = %call.target, %error, "cannot close a completed upload");
        }
    }
    Ok(Response::from_parts(head, once(answer)))
}

enum Staged {
    Answered(Reply),
    Declined(WriteThroughReason),
}

async fn complete_open(
    incoming: &WriteRequest,
    open: &mut OpenUpload,
    named: &[PartName],
    document: Bytes,
) -> Result<Reply, UploadError> {
    let mut missing = missing_at_origin(incoming, open, named).await;
    let mut staged = HashMap::new();
    if open.at_origin().is_none() || !missing.is_empty() {
        let parts = open.store.load_parts(&open.group).await?;
        staged.extend(parts.into_iter().map(|part| (part.number, part)));
    }
    let as_staged = |name: &PartName| staged.get(&name.number).filter(|part| same_etag(&part.etag, &name.etag));
    if open.at_origin().is_none() && !named.iter().all(|name| as_staged(name).is_some()) {
        open.find_hand_over(incoming).await?;
        missing = missing_at_origin(incoming, open, named).await;
    }
    let outcome = match open.at_origin() {
        Some(_) => Staged::Declined(WriteThroughReason::Full),
        None => {
            let parts = pick_parts(named, &staged)?;
            let checksum = whole_checksum(incoming, open, &parts)?;
            match plan_for(incoming, open, &parts).await {
                Ok(plan) => commit_parts(incoming, open, &plan, parts, checksum, named).await?,
                Err(reason) => Staged::Declined(reason),
            }
        }
    };
    match outcome {
        Staged::Answered(reply) => Ok(reply),
        // An earlier try of this Complete may have landed unconfirmed.
        Staged::Declined(reason) => match answer_again(incoming, named, is_pointer_of(&open.group)).await {
            Ok(reply) => Ok(reply),
            Err(_) => {
                let parts = missing.into_iter().filter_map(as_staged).cloned().collect();
                complete_at_origin(incoming, open, reason, named, parts, document).await
            }
        },
    }
}

/// The parts that the origin is not known to have.
async fn missing_at_origin<'a>(incoming: &WriteRequest, open: &OpenUpload, named: &'a [PartName]) -> Vec<&'a PartName> {
    let Some(upload) = open.at_origin() else { return named.iter().collect() };
    let there = match incoming.as_caller().list_parts(&upload).await {
        // A Complete takes no right to list parts.
        Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
            S3Client::as_node(&incoming.origin).list_parts(&upload).await
        }
        there => there,
    };
    let there: HashMap<_, _> = there.unwrap_or_default().into_iter().map(|part| (part.number, part.etag)).collect();
    named.iter().filter(|name| there.get(&name.number).is_none_or(|etag| !same_etag(etag, &name.etag))).collect()
}

/// Applies the origin's rules on the order, identity and size of parts.
fn pick_parts(named: &[PartName], staged: &HashMap<u32, Part>) -> Result<Vec<Part>, S3Error> {
    if named.is_empty() {
        return Err(S3Error::bad_request("MalformedXML", "The Complete names no part."));
    }
    if !named.is_sorted_by(|earlier, later| earlier.number < later.number) {
        return Err(S3Error::bad_request("InvalidPartOrder", "The parts must be listed in ascending order."));
    }
    let pick = |name: &PartName| {
        let is_meant = |part: &&Part| {
            same_etag(&part.etag, &name.etag) && (name.checksum.is_none() || name.checksum == part.checksum)
        };
        let missing = || {
            S3Error::bad_request(
                "InvalidPart",
                format!("Part {} was not uploaded with that ETag and checksum.", name.number),
            )
        };
        staged.get(&name.number).filter(is_meant).cloned().ok_or_else(missing)
    };
    let parts = named.iter().map(pick).collect::<Result<Vec<_>, _>>()?;
    match parts[..parts.len() - 1].iter().find(|part| part.size < MIN_PART_BYTES) {
        Some(small) => Err(S3Error::bad_request(
            "EntityTooSmall",
            format!("Part {} is smaller than 5 MiB and is not the last.", small.number),
        )),
        None => Ok(parts),
    }
}

/// The object's checksum, held against what the Complete says about the whole.
fn whole_checksum(incoming: &WriteRequest, open: &OpenUpload, parts: &[Part]) -> Result<Option<Checksum>, S3Error> {
    let (to, size) = (&open.record.to, parts.iter().map(|part| part.size).sum::<u64>());
    if incoming.call.headers.number("x-amz-mp-object-size").is_some_and(|stated| stated != size) {
        return Err(S3Error::bad_request(
            "InvalidRequest",
            format!("x-amz-mp-object-size is not the parts' {size} bytes."),
        ));
    }
    let Some(algorithm) = to.algorithm() else { return Ok(None) };
    let is_composite =
        to.header("x-amz-checksum-type").map_or(algorithm != Algorithm::Crc64Nvme, |kind| kind == "COMPOSITE");
    let whole = multipart::checksum_of_parts(
        algorithm,
        is_composite,
        parts.iter().map(|part| (part.size, part.checksum.as_ref())),
    );
    let whole = whole.ok_or_else(|| {
        S3Error::bad_request("InvalidRequest", "The parts' checksums do not make one of the upload's kind.")
    })?;
    let bare = |checksum: &Checksum| (checksum.algorithm, checksum.value.split('-').next().map(str::to_owned));
    if admit::checksum_in_headers(incoming).is_some_and(|stated| bare(&stated) != bare(&whole)) {
        return Err(S3Error::bad_request(
            "BadDigest",
            "The object does not match the checksum that the Complete states.",
        ));
    }
    Ok(Some(whole))
}

async fn plan_for(incoming: &WriteRequest, open: &OpenUpload, parts: &[Part]) -> Result<Plan, WriteThroughReason> {
    let to = &open.record.to;
    let plan = incoming.staging.plan(incoming.staging.rules.load_full().for_object(&to.bucket, &to.key)).await?;
    admit::check_headers(incoming)?;
    // Garage takes no empty part.
    if plan.protocol.is_fenced && parts.iter().any(|part| part.size == 0) {
        return Err(WriteThroughReason::Size);
    }
    // The upload may be older than the rule.
    if !open.store.is_bucket() && open.store.holders().len() < plan.rule().stage_copies() {
        return Err(WriteThroughReason::Copies);
    }
    // Stores differ on gaps between checksummed parts, and on a checksum that the Create did not announce.
    let is_doubtful = match to.algorithm() {
        Some(_) => parts.iter().zip(1..).any(|(part, number)| part.number != number),
        None => admit::checksum_in_headers(incoming).is_some(),
    };
    if is_doubtful {
        return Err(WriteThroughReason::Header);
    }
    let size = parts.iter().map(|part| part.size).sum();
    (plan.rule().stage_min_size.0..=max_object_bytes(&incoming.origin.endpoint))
        .contains(&size)
        .then_some(plan)
        .ok_or(WriteThroughReason::Size)
}

async fn commit_parts(
    incoming: &WriteRequest,
    open: &OpenUpload,
    plan: &Plan,
    parts: Vec<Part>,
    checksum: Option<Checksum>,
    named: &[PartName],
) -> Result<Staged, ClientError> {
    let permit = admit::recent_permit(incoming, open.record.to.header_map()).await?;
    let (store, group, to) = (open.store.clone(), open.group.clone(), open.record.to.clone());
    let draft = Draft { store, group, to, parts, checksum, is_multipart: true, has_upload: true, permit };
    let (tried, outcome) = commit(incoming, plan, draft).await;
    tried.submit(incoming).await;
    let write = &tried.write;
    Ok(match outcome? {
        Outcome::Done(landed) => {
            let mut reply = result(incoming, &write.record.etag, write.record.checksum.as_ref());
            reply.headers_mut().extend(headers::filtered(&landed, |name| name.as_str().starts_with("x-amz-")));
            Staged::Answered(reply)
        }
        // With `If-None-Match`, an earlier try of this Complete that landed unconfirmed is in its own way.
        Outcome::Refused(reply) if reply.status() == StatusCode::PRECONDITION_FAILED => {
            Staged::Answered(answer_again(incoming, named, is_pointer_of(&open.group)).await.unwrap_or(reply))
        }
        Outcome::Refused(reply) => Staged::Answered(reply),
        Outcome::Through(reason) => Staged::Declined(reason),
    })
}

/// Sends the staged parts, and then the client's own Complete.
async fn complete_at_origin(
    incoming: &WriteRequest,
    open: &mut OpenUpload,
    reason: WriteThroughReason,
    named: &[PartName],
    parts: Vec<Part>,
    document: Bytes,
) -> Result<Reply, UploadError> {
    let upload = open.hand_to_origin(incoming, reason, None).await?;
    let sent = Transfer::new(incoming.as_caller(), &open.store)
        .caching(incoming.cache_writer())
        .parts(&upload, parts, true)
        .await?;
    // Under KMS the origin's ETags are not the MD5s that the client was given.
    let sent: HashMap<_, _> = sent.into_iter().map(|part| (part.number, part.etag)).collect();
    let renamed: Vec<_> = named
        .iter()
        .map(|name| PartName { etag: sent.get(&name.number).unwrap_or(&name.etag).clone(), ..name.clone() })
        .collect();
    let incoming = redirected(incoming, &upload);
    let (request, document) = match renamed.iter().zip(named).all(|(new, old)| same_etag(&new.etag, &old.etag)) {
        true => (incoming.call.outgoing(), document),
        false => (
            incoming.call.outgoing_with(|name| name != headers::CONTENT_MD5),
            multipart::complete_request(&renamed).into(),
        ),
    };
    let reply = ordering::send(&incoming, request, Payload::Bytes(document.clone())).await?;
    Ok(match incoming.cache_writer() {
        Some(writer) => writer.note_complete(&upload, document, reply),
        None => reply,
    })
}

fn is_pointer_of(group: &Group) -> impl Fn(&KeyState) -> bool {
    move |state| matches!(state, KeyState::Pointer(pointer, _) if pointer.id.group() == *group)
}

/// A Complete that is sent again succeeds if the key holds what it would have made.
async fn answer_again(
    incoming: &WriteRequest,
    named: &[PartName],
    accepts: impl Fn(&KeyState) -> bool,
) -> Result<Reply, ClientError> {
    let etag = multipart::etag_of_parts(named.iter().map(|part| part.etag.as_str())).ok_or_else(no_such_upload)?;
    // First, as the HEAD may be made with the node's own credentials.
    admit::recent_permit(incoming, HeaderMap::new()).await?;
    let state = incoming.key_state(&incoming.call.target).await?;
    let held = match &state {
        KeyState::Pointer(pointer, _) => Some(pointer.etag.as_str()),
        KeyState::Object(head) => head.text(header::ETAG),
        KeyState::Missing | KeyState::Hidden => None,
    };
    if !accepts(&state) || held.is_none_or(|held| !same_etag(held, &etag)) {
        return Err(no_such_upload().into());
    }
    // The earlier try may have ended before it had fenced off the moves before it.
    let fence = incoming.fence_origin(&Effect::write(vec![incoming.call.target.clone()])).await?;
    Ok(incoming.confirm(fence.as_ref(), result(incoming, &etag, None)).await?)
}

fn result(incoming: &WriteRequest, etag: &str, checksum: Option<&Checksum>) -> Reply {
    let (bucket, key) = (&incoming.call.target.bucket, &incoming.call.target.key);
    let location = format!("{}/{bucket}/{}", incoming.origin.endpoint, encode_path(key));
    let fields = [("Location", location.as_str()), ("Bucket", bucket), ("Key", key), ("ETag", etag)];
    let mut content = fields.map(|(name, text)| xml::element(name, text)).concat();
    content.extend(checksum.map(|checksum| checksum.element() + &xml::element("ChecksumType", checksum.kind())));
    xml_reply(xml::document("CompleteMultipartUploadResult", &content))
}

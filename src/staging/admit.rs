//! Whether a write may be staged. Nothing is acknowledged that could not move later, and no stranger fills the stage.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, header};

use crate::auth::{Upload, is_made_anew};
use crate::clock;
use crate::config::Stage;
use crate::origin::{ClientError, S3Client};
use crate::s3::{Algorithm, Checksum, HeadersExt, Query, S3Error, Target, date, fingerprint, headers, needs_restore};
use crate::staging::guard::Guard;
use crate::staging::origin_fence;
use crate::staging::own_uploads;
use crate::staging::pointer::Pointer;
use crate::staging::recent::Permit;
use crate::staging::request::WriteRequest;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Destination, Store};
use crate::staging::write_through::WriteThroughReason;

const MAX_METADATA_BYTES: usize = 2048;
/// For the further calls of a multipart upload. The commit asks the origin again in any case.
const PERMIT_LIFE: Duration = Duration::from_secs(300);

enum Role {
    /// It belongs to the object, and goes with the pointer and the move.
    Stored,
    /// It has done its work once the body is checked.
    Spent,
}

fn role_of(name: &HeaderName, headers: &HeaderMap) -> Result<Role, WriteThroughReason> {
    let value = headers.text(name).unwrap_or_default();
    match name.as_str() {
        "cache-control" | "content-disposition" | "content-encoding" | "content-language" => Ok(Role::Stored),
        "content-type" | "expires" | "x-amz-acl" | "x-amz-tagging" | "x-amz-website-redirect-location" => {
            Ok(Role::Stored)
        }
        "x-amz-checksum-algorithm" | "x-amz-checksum-type" => Ok(Role::Stored),
        _ if headers::bears_on_permission(name) => Ok(Role::Stored),
        "x-amz-storage-class" if !needs_restore(value) => Ok(Role::Stored),
        "x-amz-server-side-encryption" if value == "AES256" => Ok(Role::Stored),
        text if text.starts_with("x-amz-server-side-encryption") => Err(WriteThroughReason::Encryption),
        "x-amz-meta-snowball-auto-extract" | "origin" => Err(WriteThroughReason::Header),
        // Only the origin can check it.
        "x-amz-trailer" if Algorithm::from_header(value).is_none() => Err(WriteThroughReason::Header),
        text if text.starts_with("x-amz-meta-") || text.starts_with("x-amz-grant-") => Ok(Role::Stored),
        "x-amz-sdk-checksum-algorithm" | "x-amz-user-agent" | "x-amz-api-version" | "x-amz-mp-object-size" => {
            Ok(Role::Spent)
        }
        text if is_made_anew(name) || Algorithm::from_header(text).is_some() || !headers::is_for_a_store(name) => {
            Ok(Role::Spent)
        }
        _ => Err(WriteThroughReason::Header),
    }
}

/// Whether nearside knows what each of the call's headers means, and any that the origin may find in its query.
pub fn check_headers(incoming: &WriteRequest) -> Result<(), WriteThroughReason> {
    // The permit was asked for with these signed, so the origin has not judged them as they came.
    let is_unsigned =
        |name| headers::bears_on_permission(name) && name != header::REFERER && !incoming.call.has_signed(name);
    if incoming.call.target.query.iter().any(|(name, _)| name.to_ascii_lowercase().starts_with("x-amz-"))
        || incoming.call.headers.keys().any(is_unsigned)
    {
        return Err(WriteThroughReason::Header);
    }
    incoming.call.headers.keys().try_for_each(|name| role_of(name, &incoming.call.headers).map(drop))
}

/// The object that a PUT or a Create describes.
pub fn destination(incoming: &WriteRequest, plan: &Plan) -> Result<Destination, WriteThroughReason> {
    let call = &incoming.call;
    if call.identity.is_none() {
        return Err(WriteThroughReason::Unsigned);
    }
    let key = &call.target.key;
    if !call.target.is_plain() || key.contains('\\') || (plan.protocol.is_fenced && !origin_fence::can_fence(key)) {
        return Err(WriteThroughReason::Key);
    }
    let mut stored = Vec::new();
    for (name, value) in &call.headers {
        if matches!(role_of(name, &call.headers)?, Role::Spent) {
            continue;
        }
        let mut value = value.to_str().map_err(|_| WriteThroughReason::Header)?.to_owned();
        if name == header::CONTENT_ENCODING && headers::lists(&call.headers, name, "aws-chunked") {
            value = headers::content_encoding(&call.headers, false);
            if value.is_empty() {
                continue;
            }
        }
        // The move signs all that it sends, and with the node's keys.
        if !call.has_signed(name) || call.headers.get_all(name).iter().count() > 1 {
            return Err(WriteThroughReason::Header);
        }
        stored.push((name.to_string(), value));
    }
    let Target { bucket, key, .. } = call.target.clone();
    let to = Destination { origin: incoming.origin.endpoint.to_string(), bucket, key, headers: stored };
    check_room_for_pointer(&to, plan, plan.store())?;
    Ok(to)
}

pub fn check_room_for_pointer(to: &Destination, plan: &Plan, store: &Arc<dyn Store>) -> Result<(), WriteThroughReason> {
    let metadata = to.headers.iter().filter(|(name, _)| name.starts_with("x-amz-meta-"));
    let metadata_bytes: usize = metadata.map(|(name, value)| name.len() + value.len()).sum();
    let tags = Query::parse(to.header("x-amz-tagging").unwrap_or_default())
        .map_err(|_| WriteThroughReason::Header)?
        .iter()
        .count();
    if metadata_bytes + Pointer::max_header_bytes(store.name()) > MAX_METADATA_BYTES
        || (plan.protocol.guard == Guard::Policy && tags >= headers::MAX_TAGS)
    {
        return Err(WriteThroughReason::NoRoomForPointer);
    }
    Ok(())
}

/// Losing the only copy of a staged write would lose the version that it has replaced, too.
pub fn must_be_new(plan: &Plan) -> bool {
    plan.rule().stage == Some(Stage::Disk) && plan.rule().stage_copies() == 1 && !plan.rule().stage_overwrites
}

/// Asks the origin about a PUT or a Create. Whatever it refuses goes through, and so gets the origin's own error.
pub async fn ask_origin(
    incoming: &WriteRequest,
    plan: &Plan,
    to: &Destination,
) -> Result<(Permit, HeaderMap), WriteThroughReason> {
    let target = to.target();
    let is_overwrite =
        async { must_be_new(plan) && !matches!(S3Client::as_node(&incoming.origin).head(&target).await, Ok(None)) };
    let (allowed, is_overwrite) = tokio::join!(trial_upload(incoming, to.header_map()), is_overwrite);
    let (permit, reply) = allowed.map_err(|_| WriteThroughReason::Refused)?;
    if headers::uses_kms(&reply) {
        plan.stop(plan.protocol.objection(&reply).unwrap_or_default().to_owned());
        return Err(WriteThroughReason::Encryption);
    }
    if is_overwrite { Err(WriteThroughReason::Overwrite) } else { Ok((permit, reply)) }
}

/// For the calls that follow a Create, which had these `headers`.
pub async fn recent_permit(incoming: &WriteRequest, headers: HeaderMap) -> Result<Permit, ClientError> {
    if incoming.call.identity.is_none() {
        return Err(S3Error::forbidden("AccessDenied", "A call on a staged upload must be signed.").into());
    }
    match incoming
        .staging
        .recent
        .permits
        .get(&permit_key(incoming))
        .filter(|permit| clock::since(permit.at) < PERMIT_LIFE)
    {
        Some(permit) => Ok(permit),
        None => new_permit(incoming, headers).await,
    }
}

/// Asks the origin now. Of the headers that bear on permission, this call's count, and not the Create's.
pub async fn new_permit(incoming: &WriteRequest, of_create: HeaderMap) -> Result<Permit, ClientError> {
    incoming.staging.recent.permits.invalidate(&permit_key(incoming));
    let mut asked = headers::filtered(&of_create, |name| !headers::bears_on_permission(name));
    asked.extend(headers::filtered(&incoming.call.headers, headers::bears_on_permission));
    Ok(trial_upload(incoming, asked).await?.0)
}

fn permit_key(incoming: &WriteRequest) -> u128 {
    let (call, target) = (&incoming.call, &incoming.call.target);
    let mut stated: Vec<_> = call.headers.iter().filter(|(name, _)| headers::bears_on_permission(name)).collect();
    stated.sort_by_key(|(name, _)| name.as_str());
    let identity = call.identity_id().to_le_bytes();
    let mut fields = vec![&identity[..], target.bucket.as_bytes(), target.key.as_bytes()];
    fields.extend(stated.into_iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]));
    fingerprint(&fields)
}

/// Opening an upload needs the right to write, has the origin check the headers, and changes nothing.
async fn trial_upload(incoming: &WriteRequest, headers: HeaderMap) -> Result<(Permit, HeaderMap), ClientError> {
    let (caller, at) = (incoming.as_caller(), clock::now());
    let target = Target::object(&incoming.call.target.bucket, &incoming.call.target.key);
    let (id, reply) = own_uploads::create(&caller, &target, headers).await?;
    tokio::spawn(own_uploads::abort(caller, target.with("uploadId", id)));
    let permit = Permit { origin_time: date::of_reply(&reply).unwrap_or_else(clock::unix_seconds), at };
    incoming.staging.recent.permits.insert(permit_key(incoming), permit);
    Ok((permit, reply))
}

/// The algorithms of the checksums that come with a body, in headers or as a trailer.
pub fn stated_algorithms(incoming: &WriteRequest, upload: &Upload) -> Vec<Algorithm> {
    let is_stated = |algorithm: &Algorithm| {
        incoming.call.headers.contains_key(algorithm.header())
            || upload.announced.as_ref().is_some_and(|name| name == algorithm.header())
    };
    Algorithm::ALL.into_iter().filter(is_stated).collect()
}

pub fn checksum_in_headers(incoming: &WriteRequest) -> Option<Checksum> {
    Algorithm::ALL.into_iter().find_map(|algorithm| {
        Some(Checksum { algorithm, value: incoming.call.headers.text(algorithm.header())?.to_owned() })
    })
}

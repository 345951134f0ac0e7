//! The calls that make, change or remove an object in one step.

use base64::prelude::*;
use bytes::Bytes;
use http::HeaderMap;
use md5::{Digest, Md5};
use s3s::dto::{Delete, Tagging};

use super::access::Action;
use super::call::{Call, decode, parse_query};
use super::checksum::{Algorithm, Checksum};
use super::encryption::{SSE, SSE_C_KEY_MD5, encryption};
use super::object::Object;
use super::read;
use super::reply::{Failure, Outcome, Reply, Xml, set_header};
use super::state::{Behaviour, State};

const STORED_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-language",
    "content-type",
    "expires",
    "x-amz-website-redirect-location",
];
const STORAGE_CLASSES: [&str; 8] = [
    "STANDARD",
    "REDUCED_REDUNDANCY",
    "STANDARD_IA",
    "ONEZONE_IA",
    "INTELLIGENT_TIERING",
    "GLACIER_IR",
    "GLACIER",
    "DEEP_ARCHIVE",
];
const MAX_METADATA_BYTES: usize = 2048;
const MAX_TAGS: usize = 10;

pub(super) fn put(call: &Call, state: &mut State) -> Outcome {
    call.require(Action::Write)?;
    let checksum = verify_body(call, &state.behaviour)?;
    let object = commit(call, state, Object { checksum, ..described(call, call.body.clone())? })?;
    Ok(Reply::new(200).with("etag", &object.etag).with_checksum(object.checksum.as_ref()).with_written(&object))
}

pub(super) fn copy(call: &Call, state: &mut State) -> Outcome {
    call.require(Action::Write)?;
    let (source_path, source) = read::copy_source(call, state)?;
    let replaces = |directive| call.header(directive) == Some("REPLACE");
    let changes_something = replaces("x-amz-metadata-directive")
        || ["x-amz-storage-class", SSE, SSE_C_KEY_MD5].iter().any(|name| call.headers.contains_key(*name))
        || source.version_id.is_some();
    if source_path == format!("{}/{}", call.bucket, call.key) && !changes_something {
        return Err(Failure::invalid_request("A copy of an object onto itself must change something."));
    }
    let mut object = described(call, source.data.clone())?;
    if !replaces("x-amz-metadata-directive") {
        object.headers = stored_headers(&source.headers)?;
        object.headers.extend(encryption(call)?);
    }
    if !replaces("x-amz-tagging-directive") {
        object.tags = source.tags;
    }
    object.annotations = source.annotations;
    let algorithm = call.header("x-amz-checksum-algorithm").and_then(Algorithm::named);
    let algorithm = algorithm.or(source.checksum.map(|checksum| checksum.algorithm));
    object.checksum = algorithm.map(|algorithm| Checksum::of(algorithm, &object.data));
    let object = commit(call, state, object)?;
    Ok(copied("CopyObjectResult", &object).with_some("x-amz-copy-source-version-id", source.version_id))
}

pub(super) fn copied(root: &str, object: &Object) -> Reply {
    let content = Xml::default().time("LastModified", object.modified).text("ETag", &object.etag);
    Reply::xml(root, content.checksum(object.checksum.as_ref())).with_written(object)
}

/// RenameObject. The source is a key of the same bucket, with or without the bucket's name before it.
pub(super) fn rename(call: &Call, state: &mut State) -> Outcome {
    let source = decode(call.header("x-amz-rename-source").unwrap_or_default());
    let source = source.strip_prefix('/').unwrap_or(&source);
    let source = source.strip_prefix(&format!("{}/", call.bucket)).unwrap_or(source);
    call.require(Action::Write)?;
    call.require_on(Action::Delete, &call.bucket, source)?;
    let object = state.bucket(&call.bucket)?.current(source).cloned().ok_or_else(Failure::no_such_key)?;
    commit(call, state, object)?;
    if source != call.key {
        state.bucket(&call.bucket)?.versions.remove(source);
    }
    Ok(Reply::new(200))
}

pub(super) fn set_tags(call: &Call, state: &mut State) -> Outcome {
    call.require(Action::Tag)?;
    let is_put = call.method == http::Method::PUT;
    let tags = if is_put { call.xml::<Tagging>()?.tag_set } else { Vec::new() };
    check_tag_count(tags.len())?;
    let versions = state.bucket(&call.bucket)?.versions.get_mut(&call.key).into_iter().flatten();
    let mut versions = versions.filter(|object| call.param("versionId").is_none_or(|id| object.version() == id));
    let object = versions.next_back().filter(|object| !object.is_delete_marker).ok_or_else(Failure::no_such_key)?;
    object.tags = tags.into_iter().map(|tag| (tag.key.unwrap_or_default(), tag.value.unwrap_or_default())).collect();
    Ok(Reply::new(if is_put { 200 } else { 204 }).with_some("x-amz-version-id", object.version_id.as_ref()))
}

pub(super) fn delete(call: &Call, state: &mut State) -> Outcome {
    let affected = delete_one(call, state, &call.key, call.param("versionId"), call.header("if-match"))?;
    Ok(affected.into_iter().fold(Reply::new(204), |reply, object| {
        reply
            .with_some("x-amz-delete-marker", object.is_delete_marker.then_some(true))
            .with_some("x-amz-version-id", object.version_id)
    }))
}

pub(super) fn delete_many(call: &Call, state: &mut State) -> Outcome {
    if verify_body(call, &state.behaviour)?.is_none() && !call.headers.contains_key("content-md5") {
        return Err(Failure::invalid_request("DeleteObjects needs Content-MD5 or a checksum."));
    }
    let request: Delete = call.xml()?;
    let mut results = Xml::default();
    for object in request.objects {
        let version = object.version_id.as_deref();
        let if_match = object.e_tag.as_ref().map(|etag| etag.value());
        results = match delete_one(call, state, &object.key, version, if_match) {
            Ok(_) if request.quiet == Some(true) => results,
            Ok(_) => results.child("Deleted", Xml::default().text("Key", &object.key).some("VersionId", version)),
            Err(failure) => results.child("Error", failure.content().text("Key", &object.key)),
        };
    }
    Ok(Reply::xml("DeleteResult", results))
}

/// Returns the version that was removed, or the delete marker that was added.
fn delete_one(
    call: &Call,
    state: &mut State,
    key: &str,
    version: Option<&str>,
    if_match: Option<&str>,
) -> Outcome<Option<Object>> {
    call.require_on(Action::Delete, &call.bucket, key)?;
    let now = state.now();
    let if_match = if_match.filter(|_| !state.behaviour.ignores_write_conditions);
    let bucket = state.bucket(&call.bucket)?;
    if let Some(condition) = if_match
        && !bucket.current(key).ok_or_else(Failure::no_such_key)?.matches(condition)
    {
        return Err(Failure::precondition_failed());
    }
    if bucket.versioned && version.is_none() {
        return Ok(Some(bucket.insert(key, Object { is_delete_marker: true, ..Object::new(Bytes::new()) }, now)));
    }
    let Some(versions) = bucket.versions.get_mut(key) else { return Ok(None) };
    let removed = versions.extract_if(.., |object| version.is_none_or(|id| object.version() == id)).last();
    if versions.is_empty() {
        bucket.versions.remove(key);
    }
    Ok(removed)
}

/// Stores `object` at the call's key if the call's conditions hold.
pub(super) fn commit(call: &Call, state: &mut State, mut object: Object) -> Outcome<Object> {
    let (now, behaviour) = (state.now(), state.behaviour.clone());
    let bucket = state.bucket(&call.bucket)?;
    let current = bucket.current(&call.key);
    let is_exempt = behaviour.ignores_conditions_under.is_some_and(|prefix| call.key.starts_with(prefix));
    if !behaviour.ignores_write_conditions && !is_exempt {
        match call.header("if-none-match") {
            Some("*") if current.is_some() => return Err(Failure::precondition_failed()),
            Some("*") | None => {}
            Some(_) => return Err(Failure::not_implemented()),
        }
        if let Some(condition) = call.header("if-match") {
            call.require(Action::Read)?;
            match current {
                Some(current) if !current.matches(condition) => return Err(Failure::precondition_failed()),
                None if !behaviour.if_match_creates => return Err(Failure::no_such_key()),
                _ => {}
            }
        }
    }
    if behaviour.ignores_storage_class {
        object.storage_class = "STANDARD".into();
    }
    Ok(bucket.insert(&call.key, object, now))
}

/// Checks `Content-MD5` and the checksum, if the call has them, and returns the checksum.
pub(super) fn verify_body(call: &Call, behaviour: &Behaviour) -> Outcome<Option<Checksum>> {
    let bad_digest = || Failure::new(400, "BadDigest", "The body does not match its digest.");
    if call.header("content-md5").is_some_and(|md5| md5 != BASE64_STANDARD.encode(Md5::digest(&call.body))) {
        return Err(bad_digest());
    }
    // It stands for the algorithms that nearside leaves to the origin, and is checked but not stored.
    let sha512 = || BASE64_STANDARD.encode(<sha2::Sha512 as sha2::Digest>::digest(&call.body));
    if call.header("x-amz-checksum-sha512").is_some_and(|claimed| claimed != sha512()) {
        return Err(bad_digest());
    }
    match claimed_checksum(call)? {
        Some(claim) if !behaviour.ignores_checksums && claim != Checksum::of(claim.algorithm, &call.body) => {
            Err(bad_digest())
        }
        claim => Ok(claim),
    }
}

pub(super) fn claimed_checksum(call: &Call) -> Outcome<Option<Checksum>> {
    let claim = |algorithm: Algorithm| Some(Checksum { algorithm, value: call.header(&algorithm.header())?.into() });
    let mut claims = Algorithm::ALL.into_iter().filter_map(claim);
    match (claims.next(), claims.next()) {
        (None, _) if call.headers.contains_key("x-amz-sdk-checksum-algorithm") => {
            Err(Failure::invalid_request("A checksum algorithm is named, but there is no checksum."))
        }
        (only, None) => Ok(only),
        _ => Err(Failure::invalid_request("A request may have only one checksum.")),
    }
}

/// An object of `data` with the headers, tags, storage class and encryption that the call asks for.
pub(super) fn described(call: &Call, data: Bytes) -> Outcome<Object> {
    let mut object = Object::new(data);
    object.headers = stored_headers(&call.headers)?;
    object.headers.extend(encryption(call)?);
    if object.header(SSE) == Some("aws:kms") || object.headers.contains_key(SSE_C_KEY_MD5) {
        // With these kinds of encryption the ETag is not the MD5 of the data.
        object.etag = format!("\"{:032x}\"", fastrand::u128(..));
    }
    if let Some(tags) = call.header("x-amz-tagging") {
        call.require(Action::Tag)?;
        object.tags = parse_query(tags).into_iter().collect();
        check_tag_count(object.tags.len())?;
    }
    let grantees = call.header("x-amz-grant-read").into_iter().flat_map(|grantees| grantees.split(','));
    object.readers = grantees.filter_map(|it| Some(it.trim().strip_prefix("id=")?.trim_matches('"').into())).collect();
    if let Some(class) = call.header("x-amz-storage-class") {
        if !STORAGE_CLASSES.contains(&class) {
            return Err(Failure::new(400, "InvalidStorageClass", "There is no such storage class."));
        }
        object.storage_class = class.into();
    }
    Ok(object)
}

fn check_tag_count(count: usize) -> Outcome<()> {
    if count > MAX_TAGS { Err(Failure::new(400, "BadRequest", "An object may have 10 tags at most.")) } else { Ok(()) }
}

fn stored_headers(given: &HeaderMap) -> Outcome<HeaderMap> {
    let mut stored = HeaderMap::new();
    let mut metadata_bytes = 0;
    for (name, value) in given {
        if let Some(user_name) = name.as_str().strip_prefix("x-amz-meta-") {
            metadata_bytes += user_name.len() + value.len();
        } else if !STORED_HEADERS.contains(&name.as_str()) {
            continue;
        }
        stored.append(name, value.clone());
    }
    if metadata_bytes > MAX_METADATA_BYTES {
        return Err(Failure::new(400, "MetadataTooLarge", "User metadata may take 2 KiB at most."));
    }
    let encodings = given.get_all("content-encoding").iter().filter_map(|value| value.to_str().ok());
    let encodings: Vec<_> =
        encodings.flat_map(|value| value.split(',')).filter(|e| e.trim() != "aws-chunked").collect();
    if !encodings.is_empty() {
        set_header(&mut stored, "content-encoding", encodings.join(",").trim());
    }
    Ok(stored)
}

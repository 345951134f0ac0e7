//! ListMultipartUploads: the origin's page, with the staged uploads merged in and nearside's own left out.
//!
//! The client's own request goes to the origin first, which so decides who may list what. Of one key's uploads the
//! origin's come first, so that a marker shows its place also after its upload has been aborted.

use std::collections::HashSet;
use std::sync::Arc;

use http::{Method, StatusCode, header};

use crate::auth::S3Request;
use crate::origin::Origin;
use crate::s3::{Reply, S3Error, collect, encode_path, listing, number, once, xml};
use crate::staging::Staging;
use crate::staging::multipart::open_uploads::{MAX_LISTED, PageRequest, StagedUpload};
use crate::staging::probe::KEY_MARK;
use crate::staging::store::UploadId;

const ROOT: &str = "ListMultipartUploadsResult";
const PARAMETERS: [&str; 7] =
    ["uploads", "prefix", "delimiter", "key-marker", "upload-id-marker", "max-uploads", "encoding-type"];
const MAX_PAGE_BYTES: usize = 32 << 20;

/// Whether it is such a call, on a bucket with a staged rule. With a parameter that is unknown or repeated, the origin
/// may judge another listing than nearside would give.
pub fn is_served(staging: &Staging, call: &S3Request) -> bool {
    let (target, mut seen) = (&call.target, HashSet::new());
    call.method == Method::GET
        && target.key.is_empty()
        && target.query.has("uploads")
        && target.query.parameters().all(|(name, _)| PARAMETERS.contains(&name) && seen.insert(name))
        && staging.probes.load().iter().any(|probe| probe.prefix.bucket == target.bucket)
}

/// An upload, or a common prefix.
#[derive(Clone)]
struct Item {
    name: String,
    id: Option<String>,
    element: String,
}

pub async fn serve(staging: &Staging, origin: &Arc<Origin>, call: &S3Request) -> Result<Reply, S3Error> {
    let text = |name| call.target.query.get(name).unwrap_or_default().to_owned();
    let (key_marker, id_marker) = (text("key-marker"), text("upload-id-marker"));
    let is_past_origins = UploadId::is_ours(&id_marker);
    let mut outgoing = call.outgoing_with(|name| name != header::ACCEPT_ENCODING);
    outgoing.target.query.retain(|name| !is_past_origins || name != "upload-id-marker");
    let reply = origin.read(call.signer(), &outgoing).await?;
    if reply.status() != StatusCode::OK {
        return Ok(reply);
    }
    let (mut head, body) = reply.into_parts();
    let document = collect(body, MAX_PAGE_BYTES).await.map_err(|error| S3Error::unavailable(error.message))?;
    let is_encoded = listing::is_url_encoded(&document);
    let Some(mut items) = items_in(&document, is_encoded) else { return Ok(Reply::from_parts(head, once(document))) };
    let listed = items.len();
    // Some stores go by the id's marker alone.
    items.retain(|item| !is_past_origins || item.name > key_marker);
    let is_truncated = xml::text(&document, "IsTruncated").is_some_and(|is_so| is_so.trim() == "true");
    // What follows it must wait for the origin's next page.
    let last_of_origin = items.last().filter(|_| is_truncated).cloned();

    let is_staged = |key: &str| staging.probes.load().iter().any(|probe| probe.prefix.covers(&call.target.bucket, key));
    let suspects = items.iter().filter(|item| is_staged(&item.name));
    let request = PageRequest {
        origin: origin.endpoint.to_string(),
        bucket: call.target.bucket.clone(),
        prefix: text("prefix"),
        delimiter: text("delimiter"),
        key_marker,
        id_marker,
        at_origin: suspects.filter_map(|item| Some((item.name.clone(), item.id.clone()?))).collect(),
    };
    let mut found = staging.find_uploads(&request).await?;
    let is_own = |name: &str, id: &str| found.hidden.contains(id) || (name.contains(KEY_MARK) && is_staged(name));
    items.retain(|item| !item.id.as_ref().is_some_and(|id| is_own(&item.name, id)));
    found.staged.retain(|(name, _)| last_of_origin.as_ref().is_none_or(|last| *name < last.name));
    if (found.staged.is_empty() && items.len() == listed && !is_past_origins) || (is_truncated && listed == 0) {
        return Ok(Reply::from_parts(head, once(document)));
    }

    let named = |element, name: &str| xml::element(element, &if is_encoded { encode_path(name) } else { name.into() });
    items.extend(found.staged.into_iter().map(|(name, upload)| match upload {
        Some(upload) => Item { element: element_of(&named("Key", &name), &upload), name, id: Some(upload.id) },
        None => {
            Item { element: format!("<CommonPrefixes>{}</CommonPrefixes>", named("Prefix", &name)), name, id: None }
        }
    }));
    items.sort_by(|one, other| one.name.cmp(&other.name));
    items.dedup_by(|one, other| one.id.is_none() && other.id.is_none() && one.name == other.name);
    let limit = number(&text("max-uploads")).map_or(MAX_LISTED, |limit| limit.min(MAX_LISTED as u64) as usize);
    let is_cut = items.len() > limit;
    items.truncate(limit);
    let next = if is_cut { items.last() } else { last_of_origin.as_ref() };

    let mut content = [
        xml::element("Bucket", &request.bucket),
        named("KeyMarker", &request.key_marker),
        xml::element("UploadIdMarker", &request.id_marker),
        named("NextKeyMarker", next.or(items.last()).map_or("", |item| &item.name)),
        xml::element("NextUploadIdMarker", next.or(items.last()).and_then(|item| item.id.as_deref()).unwrap_or("")),
        named("Prefix", &request.prefix),
        if request.delimiter.is_empty() { String::new() } else { named("Delimiter", &request.delimiter) },
        xml::element("MaxUploads", &limit.to_string()),
        xml::element("IsTruncated", &next.is_some().to_string()),
        if is_encoded { xml::element("EncodingType", "url") } else { String::new() },
    ]
    .concat();
    items.sort_by_key(|item| item.id.is_none());
    content.extend(items.into_iter().map(|item| item.element));
    let document = xml::document(ROOT, &content);
    head.headers.insert(header::CONTENT_LENGTH, document.len().into());
    Ok(Reply::from_parts(head, once(document.into())))
}

/// In the order of their names. `None` unless the document is such a listing, and all of it is understood.
fn items_in(document: &[u8], is_encoded: bool) -> Option<Vec<Item>> {
    xml::elements(document, ROOT).next()?;
    let mut items = Vec::new();
    for (tag, field) in [("Upload", "Key"), ("CommonPrefixes", "Prefix")] {
        for element in xml::elements(document, tag).map(|at| &document[at]) {
            let id = if tag == "Upload" { Some(xml::text(element, "UploadId")?) } else { None };
            let name = listing::name_in(element, field, is_encoded)?;
            items.push(Item { name, id, element: str::from_utf8(element).ok()?.to_owned() });
        }
    }
    items.sort_by(|one, other| one.name.cmp(&other.name));
    Some(items)
}

fn element_of(key: &str, upload: &StagedUpload) -> String {
    let initiated = humantime::format_rfc3339_millis(upload.initiated.max(std::time::UNIX_EPOCH)).to_string();
    let fields =
        [("UploadId", upload.id.clone()), ("StorageClass", upload.storage_class.clone()), ("Initiated", initiated)];
    let fields = fields.into_iter().chain(upload.algorithm.map(|algorithm| ("ChecksumAlgorithm", algorithm.name())));
    format!("<Upload>{key}{}</Upload>", fields.map(|(name, text)| xml::element(name, &text)).collect::<String>())
}

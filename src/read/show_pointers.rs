//! Shows each pointer in a listing as the object that it stands for.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header;
use memchr::memmem;

use crate::auth::S3Request;
use crate::origin::{Origin, OriginRequest, Payload, S3Client};
use crate::s3::{HeadersExt, S3Error, STANDARD, Target, headers, listing, same_etag, xml};
use crate::staging::{KeyState, POINTER_BYTES, Staging};

const HEADS_AT_ONCE: usize = 32;

/// What a HEAD shows of an entry that has the size of a pointer.
enum Finding {
    Object,
    Unknown,
    /// The entry as it should be; empty if the key is gone.
    Other(Range<usize>, Vec<u8>),
}

/// Also says whether it is certain that the document held no pointer. `again` repeats the listing.
pub async fn show_pointers(
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
    document: Bytes,
    again: impl Future<Output = Result<Bytes, S3Error>>,
) -> Result<(Bytes, bool), S3Error> {
    let odd_size = format!("<Size>{POINTER_BYTES}</Size>");
    if memmem::find(&document, odd_size.as_bytes()).is_none() {
        return Ok((document, true));
    }
    let is_url_encoded = listing::is_url_encoded(&document);
    let entries = xml::elements(&document, "Contents").chain(xml::elements(&document, "Version"));
    let suspects: Vec<_> =
        entries.filter(|entry| memmem::find(&document[entry.clone()], odd_size.as_bytes()).is_some()).collect();
    let lookups = stream::iter(suspects)
        .map(|entry| examine(staging, origin, call, document.slice(entry.clone()), entry, is_url_encoded));
    let findings: Vec<_> = lookups.buffered(HEADS_AT_ONCE).try_collect().await?;
    let has_none = findings.iter().all(|finding| matches!(finding, Finding::Object));
    let change = |finding| if let Finding::Other(entry, text) = finding { Some((entry, text)) } else { None };
    let mut changes: Vec<_> = findings.into_iter().filter_map(change).collect();
    // A store may list a key by a name that does not find it, so only a second listing shows that it is gone.
    if changes.iter().any(|(_, replacement)| replacement.is_empty()) {
        let again = again.await?;
        changes.retain(|(entry, replacement)| {
            !replacement.is_empty() || memmem::find(&again, &document[entry.clone()]).is_none()
        });
    }
    Ok((xml::spliced(&document, changes), has_none))
}

pub async fn list_again(client: &S3Client, request: &OriginRequest) -> Result<Bytes, S3Error> {
    let reply = client.call(request, Payload::EMPTY).await;
    Ok(reply.map_err(|error| S3Error::unavailable(format!("The listing cannot be repeated: {error}.")))?.into_body())
}

async fn examine(
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
    entry: Bytes,
    place: Range<usize>,
    is_url_encoded: bool,
) -> Result<Finding, S3Error> {
    let is_current = xml::text(&entry, "IsLatest").is_none_or(|is_latest| is_latest == "true");
    let Some(key) = listing::key_in(&entry, is_url_encoded).filter(|_| is_current) else { return Ok(Finding::Unknown) };
    let request = call.head_of(&Target::object(&call.target.bucket, &key));
    let is_as_listed = |etag: &str| xml::text(&entry, "ETag").is_some_and(|listed| same_etag(&listed, etag));
    let (size, etag, class) = match staging.key_state(&S3Client::new(origin, call.signer()), &request).await?.0 {
        KeyState::Pointer(pointer, _) => (pointer.size, pointer.etag, pointer.storage_class),
        KeyState::Object(head) if head.text(header::ETAG).is_none_or(is_as_listed) => return Ok(Finding::Object),
        // It has moved or been replaced since the listing was made.
        KeyState::Object(head) => (
            head.number(header::CONTENT_LENGTH).unwrap_or_default(),
            head.text(header::ETAG).unwrap_or_default().to_owned(),
            head.text(headers::STORAGE_CLASS).map(str::to_owned),
        ),
        KeyState::Missing if request.target.is_plain() => return Ok(Finding::Other(place, Vec::new())),
        _ => return Ok(Finding::Unknown),
    };
    let mut entry = entry.to_vec();
    let fields =
        [("Size", size.to_string()), ("ETag", etag), ("StorageClass", class.unwrap_or_else(|| STANDARD.to_owned()))];
    for (name, text) in fields {
        let field = xml::elements(&entry, name).next();
        if let Some(field) = field {
            entry.splice(field, xml::element(name, &text).into_bytes());
        }
    }
    Ok(Finding::Other(place, entry))
}

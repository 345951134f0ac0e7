//! GETs on a bucket. A listing comes from the cache where a rule allows it, and all else from the origin.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};

use crate::access::FOLDER;
use crate::auth::S3Request;
use crate::fetch::Sources;
use crate::fetch::options::understands_headers;
use crate::listing::request::position_in;
use crate::listing::{ListRequest, Listing};
use crate::net::Body;
use crate::origin::{Origin, S3Client};
use crate::read::cached_listing;
use crate::read::hide_notes::hide_notes;
use crate::read::pages::{Failure, MAX_LISTING_BYTES, Pages, Source, note_refusal};
use crate::read::show_pointers::{list_again, show_pointers};
use crate::s3::{Operation, Query, S3Error, collect, headers, listing, xml};
use crate::staging::Staging;
use crate::telemetry::metrics;

pub async fn serve(
    sources: &Sources,
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
) -> Result<Response<Body>, S3Error> {
    if call.operation != Operation::ListObjects || call.target.query.has("versions") {
        return forward(sources, staging, origin, call).await;
    }
    let listing = Listing::of(&call.target, origin.endpoint.to_string());
    // The nodes write their notes without telling each other.
    let terms = sources.metadata.listings.terms(&listing);
    let Some(terms) = terms.filter(|_| !listing.prefix.starts_with(FOLDER.trim_end_matches('/'))) else {
        return forward_from_token(sources, staging, origin, call).await;
    };
    let wants_origin =
        ["no-cache", "no-store"].iter().any(|it| headers::lists(&call.headers, header::CACHE_CONTROL, it));
    let cached = match ListRequest::parse(&listing, &call.target.query) {
        Some(request) if !wants_origin && understands_headers(call) => {
            let ListRequest { wants_owners, max_keys, .. } = request;
            let pages = Pages { sources, staging, origin, call, listing: &listing, terms, wants_owners, max_keys };
            cached_listing::reply(&pages, &request).await
        }
        _ => Err(Failure::Unclear),
    };
    let (mut response, source) = match cached {
        Ok(cached) => cached,
        Err(Failure::Unreachable(reply)) => (reply?.map(Body::from), Source::Miss),
        Err(Failure::Unclear | Failure::Refused) => {
            (forward_from_token(sources, staging, origin, call).await?, Source::Bypass)
        }
    };
    if matches!(response.status().as_u16(), 401 | 403 | 404) {
        note_refusal(sources, call, &listing).await;
    }
    metrics::LISTINGS.with_label_values(&[source.into()]).inc();
    response.headers_mut().insert(headers::CACHE_SOURCE, HeaderValue::from_static(source.into()));
    Ok(response)
}

/// A token of nearside's own becomes `start-after`, also where no rule caches the listing any more.
async fn forward_from_token(
    sources: &Sources,
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
) -> Result<Response<Body>, S3Error> {
    let query = &call.target.query;
    let Some(after) = query.get("continuation-token").and_then(position_in).filter(|_| query.has("list-type")) else {
        return forward(sources, staging, origin, call).await;
    };
    let mut translated = call.clone();
    translated.target.query.retain(|name| !matches!(name, "continuation-token" | "start-after"));
    translated.target.query.push("start-after", after);
    forward_with(sources, staging, origin, &translated, |document| with_cursor_of(query, document)).await
}

/// The reply to a translated request, repeating the client's own token and `start-after`.
fn with_cursor_of(query: &Query, document: Bytes) -> Bytes {
    let mut cursor = xml::element("ContinuationToken", query.get("continuation-token").unwrap_or_default());
    if let Some(start) = query.get("start-after").filter(|start| !start.is_empty()) {
        cursor += &xml::element("StartAfter", &listing::encoded(start, listing::is_url_encoded(&document)));
    }
    let place = xml::elements(&document, "StartAfter").next();
    xml::spliced(&document, place.map(|place| (place, cursor.into_bytes())))
}

async fn forward(
    sources: &Sources,
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
) -> Result<Response<Body>, S3Error> {
    forward_with(sources, staging, origin, call, |document| document).await
}

async fn forward_with(
    sources: &Sources,
    staging: &Staging,
    origin: &Arc<Origin>,
    call: &S3Request,
    edit: impl FnOnce(Bytes) -> Bytes,
) -> Result<Response<Body>, S3Error> {
    let may_list = call.method == Method::GET && !call.target.bucket.is_empty();
    // A compressed listing could not be searched.
    let request = call.outgoing_with(|name| !may_list || name != header::ACCEPT_ENCODING);
    let reply = origin.read(call.signer(), &request).await?;
    if call.operation != Operation::ListObjects || reply.status() != StatusCode::OK {
        return Ok(reply.map(Body::from));
    }
    let (mut head, body) = reply.into_parts();
    let document = collect(body, MAX_LISTING_BYTES).await.map_err(|error| S3Error::unavailable(error.message))?;
    let client = S3Client::new(origin, call.signer());
    let document = hide_notes(&sources.access, &client, call, document).await?;
    let again = async { hide_notes(&sources.access, &client, call, list_again(&client, &request).await?).await };
    let document = edit(show_pointers(staging, origin, call, document, again).await?.0);
    head.headers.insert(header::CONTENT_LENGTH, document.len().into());
    Ok(Response::from_parts(head, document.into()))
}

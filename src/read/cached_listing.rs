//! Answers ListObjects and ListObjectsV2 under `list_max_age`, from pages of whatever size the origin gave.

use http::{HeaderName, HeaderValue, Response, header};

use crate::access::FOLDER;
use crate::listing::{ListRequest, PAGE_ENTRIES, Shown};
use crate::net::Body;
use crate::read::hide_notes::PAST_THE_NOTES;
use crate::read::pages::{Failure, Pages, Served, Source};
use crate::s3::Prefix;

/// For one reply. Past it the reply goes out short, as S3's own may.
const MAX_PAGES: usize = 64;

/// What the reply to a request for the entries past `after` shows, the last page that was read, and the worst source.
async fn entries(pages: &Pages<'_>, after: &str) -> Result<(Shown, Served), Failure> {
    let listed = Prefix { bucket: pages.listing.bucket.clone(), key: pages.listing.prefix.clone() };
    let hides_notes = pages.sources.access.hides_notes_from(&listed);
    let (wanted, mut entries) = (pages.max_keys.min(PAGE_ENTRIES) as usize, Vec::new());
    let (mut after, mut source) = (after.to_owned(), Source::Hit);
    for pages_left in (0..MAX_PAGES).rev() {
        let served = pages.after(&after).await?;
        let (span, mut has_more) = (&served.span, false);
        source = source.max(served.source);
        for index in span.following(&after) {
            let entry = &span.page.entries[index];
            if hides_notes && entry.name.starts_with(FOLDER) {
                continue;
            } else if hides_notes && entry.size.is_none() && FOLDER.starts_with(&*entry.name) {
                // Only another listing can show whether that common prefix holds more than notes.
                return Err(Failure::Unclear);
            } else if entries.len() == wanted {
                has_more = true;
                break;
            }
            entries.push((span.page.clone(), index));
        }
        // All that followed a page when it was cached may be deleted by now, so a full reply looks at the next page.
        let is_done = entries.len() == wanted && served.source == Source::Miss && !hides_notes;
        match span.last.as_deref() {
            Some(last) if !has_more && !is_done && (pages_left > 0 || entries.is_empty()) => {
                let is_in_notes = hides_notes && FOLDER < last && last < PAST_THE_NOTES;
                after = if is_in_notes { PAST_THE_NOTES } else { last }.to_owned();
            }
            last => {
                let shown = Shown { entries, is_truncated: has_more || last.is_some(), max_keys: served.max_keys };
                return Ok((shown, Served { source, ..served }));
            }
        }
    }
    Err(Failure::Unclear)
}

pub async fn reply(pages: &Pages<'_>, request: &ListRequest<'_>) -> Result<(Response<Body>, Source), Failure> {
    let (shown, Served { span, source, .. }) = entries(pages, &request.after).await?;
    let document = request.reply(pages.listing, &span.page, &shown).ok_or(Failure::Unclear)?;
    let mut response = Response::new(Body::default());
    let headers = response.headers_mut();
    for (name, value) in &span.page.text.headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            headers.append(name, value);
        }
    }
    if !pages.call.headers.contains_key("x-amz-request-payer") {
        headers.remove("x-amz-request-charged");
    }
    headers.insert(header::CONTENT_LENGTH, document.len().into());
    Ok((response.map(|_| document.into()), source))
}

//! Keeps nearside's own folder out of listings. A page that loses entries by that is filled up from the next ones.

use bytes::Bytes;
use http::header;

use crate::access::Access;
use crate::access::store::FOLDER;
use crate::auth::S3Request;
use crate::origin::{OriginRequest, Payload, S3Client};
use crate::s3::{Prefix, S3Error, encode_path, listing, xml};

/// Sorts after every note, so that one request skips them all.
pub const PAST_THE_NOTES: &str = ".nearside/~";
/// To fill one page. Past it the page goes out short, as S3's own may.
const MAX_REFILLS: usize = 8;
/// The elements that say where a listing goes on, each with the parameter that takes its value.
const CURSORS: [(&str, &str); 4] = [
    ("NextContinuationToken", "continuation-token"),
    ("NextMarker", "marker"),
    ("NextKeyMarker", "key-marker"),
    ("NextVersionIdMarker", "version-id-marker"),
];

/// `document` is the origin's answer to `call`: ListObjects, ListObjectsV2 or ListObjectVersions.
pub async fn hide_notes(
    access: &Access,
    client: &S3Client,
    call: &S3Request,
    document: Bytes,
) -> Result<Bytes, S3Error> {
    let key = call.target.query.get("prefix").unwrap_or_default().to_owned();
    if !access.hides_notes_from(&Prefix { bucket: call.target.bucket.clone(), key }) {
        return Ok(document);
    }
    let Some(first) = Page::parse(document.clone()) else { return Ok(document) };
    if !first.entries.iter().any(|entry| entry.is_hidden() || entry.may_hold_notes()) {
        return Ok(document);
    }
    let lister = Lister { client, request: call.outgoing_with(|name| name != header::ACCEPT_ENCODING) };
    let (shown, last) = lister.fill(first.clone()).await?;
    Ok(first.rewritten(&shown, &last, lister.request.target.query.has("list-type")))
}

struct Lister<'a> {
    client: &'a S3Client,
    request: OriginRequest,
}

impl Lister<'_> {
    /// As many entries to show as `page` has in all, and the page on which they end.
    async fn fill(&self, mut page: Page) -> Result<(Vec<Entry>, Page), S3Error> {
        let (wanted, mut shown, mut refills) = (page.entries.len(), Vec::new(), 0);
        loop {
            for entry in page.entries.iter().filter(|entry| !entry.is_hidden()) {
                if !entry.may_hold_notes() || Box::pin(self.has_objects_under(&entry.name)).await? {
                    shown.push(entry.clone());
                }
            }
            if !page.is_truncated || shown.len() >= wanted || refills == MAX_REFILLS {
                return Ok((shown, page));
            }
            let mut next = self.without_cursor();
            let query = &mut next.target.query;
            query.push("max-keys", (wanted - shown.len()).to_string());
            let start = match (query.has("list-type"), query.has("versions")) {
                (true, _) => "start-after",
                (_, true) => "key-marker",
                _ => "marker",
            };
            let end = page.end().unwrap_or_default();
            if refills == 0 && FOLDER < end && end < PAST_THE_NOTES {
                query.push(start, PAST_THE_NOTES);
            } else if page.cursor.is_empty() {
                query.push(start, end);
            } else {
                page.cursor.iter().for_each(|(parameter, value)| query.push(parameter, value));
            }
            (page, refills) = (self.get(&next).await?, refills + 1);
        }
    }

    async fn has_objects_under(&self, prefix: &str) -> Result<bool, S3Error> {
        let mut request = self.without_cursor();
        request.target.query.retain(|name| !matches!(name, "delimiter" | "prefix"));
        request.target = request.target.with("prefix", prefix).with("max-keys", "1");
        let lister = Lister { client: self.client, request };
        let (shown, last) = lister.fill(lister.get(&lister.request).await?).await?;
        Ok(!shown.is_empty() || last.is_truncated)
    }

    fn without_cursor(&self) -> OriginRequest {
        let mut request = self.request.clone();
        let is_cursor = |name: &str| CURSORS.iter().any(|(_, parameter)| name == *parameter);
        request.target.query.retain(|name| !is_cursor(name) && !matches!(name, "max-keys" | "start-after"));
        request
    }

    async fn get(&self, request: &OriginRequest) -> Result<Page, S3Error> {
        let failed = |cause: String| S3Error::unavailable(format!("The listing cannot go on past {FOLDER}: {cause}."));
        let reply = self.client.call(request, Payload::EMPTY).await.map_err(|error| failed(error.to_string()))?;
        Page::parse(reply.into_body()).ok_or_else(|| failed("the origin's reply cannot be read".to_owned()))
    }
}

#[derive(Clone)]
struct Entry {
    xml: Bytes,
    /// The key or the common prefix, decoded.
    name: String,
    is_prefix: bool,
}

impl Entry {
    fn is_hidden(&self) -> bool {
        self.name.starts_with(FOLDER)
    }

    /// A delimiter such as `s` puts the notes under a common prefix that other keys may share.
    fn may_hold_notes(&self) -> bool {
        self.is_prefix && FOLDER.starts_with(&self.name)
    }
}

#[derive(Clone, Default)]
struct Page {
    /// The document up to its closing tag, less all that the fields below stand for.
    head: Vec<u8>,
    closing_tag: Bytes,
    entries: Vec<Entry>,
    has_key_count: bool,
    is_truncated: bool,
    /// `IsTruncated` and the cursor, as the origin wrote them.
    paging: Vec<u8>,
    /// The parameters that ask for the next page.
    cursor: Vec<(&'static str, String)>,
    is_url_encoded: bool,
}

impl Page {
    fn parse(document: Bytes) -> Option<Self> {
        let mut page = Self { is_url_encoded: listing::is_url_encoded(&document), ..Self::default() };
        let mut copied = 0;
        for (name, at) in xml::children(&document)? {
            page.head.extend_from_slice(document.get(copied..at.start)?);
            copied = at.end;
            let xml = document.slice(at);
            let cursor = CURSORS.iter().find(|(element, _)| name == *element);
            match (name.as_str(), cursor) {
                ("Contents" | "Version" | "DeleteMarker" | "CommonPrefixes", _) => {
                    let is_prefix = name == "CommonPrefixes";
                    let name = listing::name_in(&xml, if is_prefix { "Prefix" } else { "Key" }, page.is_url_encoded);
                    page.entries.push(Entry { xml, name: name.unwrap_or_default(), is_prefix });
                }
                ("KeyCount", _) => page.has_key_count = true,
                ("IsTruncated", _) => {
                    page.is_truncated = xml::text(&xml, &name).as_deref() == Some("true");
                    page.paging.extend_from_slice(&xml);
                }
                (_, Some((_, parameter))) => {
                    let is_encoded = page.is_url_encoded && matches!(*parameter, "marker" | "key-marker");
                    if let Some(value) = listing::name_in(&xml, &name, is_encoded).filter(|value| !value.is_empty()) {
                        page.cursor.push((parameter, value));
                        page.paging.extend_from_slice(&xml);
                    }
                }
                _ => page.head.extend_from_slice(&xml),
            }
        }
        page.closing_tag = document.slice(copied..);
        Some(page)
    }

    fn end(&self) -> Option<&str> {
        self.entries.iter().map(|entry| entry.name.as_str()).max()
    }

    /// This page with other entries, going on where `last` does.
    fn rewritten(self, entries: &[Entry], last: &Self, is_v2: bool) -> Bytes {
        let mut document = self.head;
        if self.has_key_count {
            document.extend(xml::element("KeyCount", &entries.len().to_string()).bytes());
        }
        document.extend(&last.paging);
        // A client of ListObjects would go on from the last key that it sees, and there may be none.
        if let Some(end) = last.end().filter(|_| last.is_truncated && last.cursor.is_empty() && !is_v2) {
            let marker = if self.is_url_encoded { encode_path(end) } else { end.into() };
            document.extend(xml::element("NextMarker", &marker).bytes());
        }
        // Some parsers want the entries of each kind together.
        for is_prefix in [false, true] {
            entries.iter().filter(|entry| entry.is_prefix == is_prefix).for_each(|entry| document.extend(&entry.xml));
        }
        document.extend(&self.closing_tag);
        document.into()
    }
}

//! What a client's ListObjects or ListObjectsV2 asks for, and the reply that is made for it from cached pages.

use std::ops::Range;
use std::sync::Arc;

use base64::prelude::*;

use crate::listing::name::Listing;
use crate::listing::page::{Entry, Page};
use crate::s3::listing::encoded;
use crate::s3::{Query, Target, number, xml};

/// The most that Amazon S3 gives in one reply.
pub const PAGE_ENTRIES: u64 = 1000;
/// The rest of such a token is the last name shown, so it needs no state and never expires.
const TOKEN_MARK: &str = "nearside1.";
/// MinIO adds its own state to a `NextMarker`, which is then no key.
const MINIO_MARK: &str = "[minio_cache:";

/// Where one of nearside's own continuation tokens goes on. `None` for any other.
pub fn position_in(token: &str) -> Option<String> {
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_MARK)?).ok()?).ok()
}

pub struct ListRequest<'a> {
    query: &'a Query,
    is_v2: bool,
    wants_url_encoding: bool,
    pub wants_owners: bool,
    pub max_keys: u64,
    /// Empty at the start of the listing.
    pub after: String,
}

impl Listing {
    pub fn of(target: &Target, origin: String) -> Self {
        let [prefix, delimiter] = ["prefix", "delimiter"].map(|name| target.query.get(name).unwrap_or_default().into());
        Self { bucket: target.bucket.clone(), prefix, delimiter, origin }
    }

    /// The one form in which the cache asks the origin, from which every other can be made.
    pub fn target(&self, max_keys: u64) -> Target {
        let mut target = Target::object(&self.bucket, "").with("list-type", "2").with("prefix", &self.prefix);
        if !self.delimiter.is_empty() {
            target.query.push("delimiter", &self.delimiter);
        }
        target.with("encoding-type", "url").with("fetch-owner", "true").with("max-keys", max_keys.to_string())
    }
}

impl<'a> ListRequest<'a> {
    /// `None` if a parameter is unknown, or one that stores answer in different ways.
    pub fn parse(listing: &Listing, query: &'a Query) -> Option<Self> {
        let is_v2 = query.has("list-type");
        let is_understood = |(name, value): (&str, &str)| {
            let is_known = match name {
                "prefix" | "delimiter" | "max-keys" => true,
                "encoding-type" => value == "url",
                "list-type" => value == "2",
                "fetch-owner" => is_v2 && matches!(value, "true" | "false"),
                "continuation-token" | "start-after" => is_v2,
                "marker" => !is_v2 && !value.contains(MINIO_MARK),
                _ => false,
            };
            is_known && query.iter().filter(|(other, _)| *other == name).count() == 1
        };
        if !query.parameters().all(is_understood) {
            return None;
        }
        let after = match query.get("continuation-token") {
            Some(token) => position_in(token)?,
            None => query.get("start-after").or(query.get("marker")).unwrap_or_default().to_owned(),
        };
        let max_keys = query.get("max-keys").map_or(Some(PAGE_ENTRIES), number)?;
        // Not a place outside the prefix, or inside a common prefix.
        let is_at_entry = after.is_empty() || listing.entry_of(&after) == Some(&after);
        (is_at_entry && (1..=i32::MAX as u64).contains(&max_keys)).then(|| Self {
            query,
            is_v2,
            wants_url_encoding: query.has("encoding-type"),
            wants_owners: !is_v2 || query.get("fetch-owner") == Some("true"),
            max_keys,
            after,
        })
    }

    /// `model` is any page of the listing. `None` if a name has a character that each store writes in its own way.
    pub fn reply(&self, listing: &Listing, model: &Page, shown: &Shown) -> Option<String> {
        let is_encoded = self.wants_url_encoding && model.is_url_encoded;
        let named = |element: &str, name: &str| {
            (is_encoded || is_xml_text(name)).then(|| xml::element(element, &encoded(name, is_encoded)))
        };
        let echo = |element: &str, name: &str, origins: &Option<Range<usize>>| match origins {
            Some(at) if is_encoded => Some(model.text.document[at.clone()].to_owned()),
            _ => named(element, name),
        };
        let mut content = xml::element("Name", &listing.bucket) + &echo("Prefix", &listing.prefix, &model.prefix)?;
        let next = shown.entries().next_back().filter(|_| shown.is_truncated).map(|(_, last)| &*last.name);
        if self.is_v2 {
            if let Some(start) = self.query.get("start-after").filter(|start| !start.is_empty()) {
                content += &named("StartAfter", start)?;
            }
            content.extend(self.query.get("continuation-token").map(|it| xml::element("ContinuationToken", it)));
            let token = next.map(|name| format!("{TOKEN_MARK}{}", BASE64_URL_SAFE_NO_PAD.encode(name)));
            content.extend(token.map(|token| xml::element("NextContinuationToken", &token)));
            content += &xml::element("KeyCount", &shown.entries.len().to_string());
        } else {
            content += &named("Marker", &self.after)?;
            if let Some(next) = next.filter(|_| !listing.delimiter.is_empty()) {
                content += &named("NextMarker", next)?;
            }
        }
        content += &xml::element("MaxKeys", &shown.max_keys.to_string());
        if !listing.delimiter.is_empty() {
            content += &echo("Delimiter", &listing.delimiter, &model.delimiter)?;
        }
        content.extend(is_encoded.then(|| xml::element("EncodingType", "url")));
        content += &xml::element("IsTruncated", &shown.is_truncated.to_string());
        for are_objects in [true, false] {
            for (page, entry) in shown.entries().filter(|(_, entry)| entry.size.is_some() == are_objects) {
                self.write_entry(&mut content, page, entry, is_encoded)?;
            }
        }
        Some(xml::document("ListBucketResult", &content))
    }

    fn write_entry(&self, content: &mut String, page: &Page, entry: &Entry, is_encoded: bool) -> Option<()> {
        let plain_name = match (page.is_url_encoded, is_encoded) {
            (true, false) => Some(is_xml_text(&entry.name).then(|| xml::escaped(&entry.name))?),
            (false, true) => return None,
            _ => None,
        };
        let mut edits = [
            plain_name.as_deref().map(|name| (&entry.written_name, name)),
            (!self.wants_owners).then_some((&entry.owner, "")),
        ];
        edits.sort_by_key(|edit| edit.map(|(place, _)| place.start));
        let mut copied = entry.whole.start;
        for (place, text) in edits.into_iter().flatten() {
            content.extend([&page.text.document[copied..place.start], text]);
            copied = place.end;
        }
        content.push_str(&page.text.document[copied..entry.whole.end]);
        Some(())
    }
}

/// What one reply shows.
pub struct Shown {
    /// Each as a page and an index into its entries.
    pub entries: Vec<(Arc<Page>, usize)>,
    pub is_truncated: bool,
    /// As the origin would repeat it.
    pub max_keys: u64,
}

impl Shown {
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (&Page, &Entry)> {
        self.entries.iter().map(|(page, index)| (&**page, &page.entries[*index]))
    }
}

fn is_xml_text(name: &str) -> bool {
    !name.contains(|c| matches!(c, '\0'..' ' | '\u{fffe}' | '\u{ffff}') && !matches!(c, '\t' | '\n' | '\r'))
}

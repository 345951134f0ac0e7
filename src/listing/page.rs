//! One of the origin's replies to ListObjectsV2. Its entries keep the origin's own text, with any unknown fields.

use std::ops::Range;

use http::HeaderMap;
use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::listing::name::Listing;
use crate::s3::{listing, number, xml};

const VERSION: u32 = 1;
/// A thousand keys of 1,024 bytes, all escaped, take two thirds of it. As JSON it still fits in a peer's message.
const MAX_DOCUMENT_BYTES: usize = 5 << 20;
/// The headers that are about the listing, and not about one reply.
const KEPT_HEADERS: [&str; 9] = [
    "accept-ranges",
    "content-type",
    "server",
    "strict-transport-security",
    "vary",
    "x-amz-bucket-region",
    "x-amz-request-charged",
    "x-content-type-options",
    "x-xss-protection",
];

/// A page as it lies in a block, and as it goes to a peer.
#[derive(Clone, Serialize, Deserialize)]
pub struct PageText {
    version: u32,
    pub headers: Vec<(String, String)>,
    pub document: String,
}

impl PageText {
    pub fn new(headers: &HeaderMap, document: &[u8]) -> Option<Self> {
        let kept = headers.iter().filter(|(name, _)| KEPT_HEADERS.contains(&name.as_str()));
        let headers = kept.filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())));
        Some(Self { version: VERSION, headers: headers.collect(), document: str::from_utf8(document).ok()?.to_owned() })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unusable {
    Unreadable,
    /// The store does not list in the order of the keys' bytes, so a key says nothing about where a listing is.
    Unsorted,
}

pub struct Entry {
    /// The key or the common prefix, decoded.
    pub name: Box<str>,
    /// `None` for a common prefix.
    pub size: Option<u64>,
    /// Places in the document: the whole element, the text of its name, and its `Owner` or else nothing.
    pub(super) whole: Range<usize>,
    pub(super) written_name: Range<usize>,
    pub(super) owner: Range<usize>,
}

pub struct Page {
    pub text: PageText,
    /// In the order of their names.
    pub entries: Vec<Entry>,
    /// `None` for the last page.
    pub next_token: Option<String>,
    /// A store may hide owners from some callers. `None` if the page has no object.
    pub has_owners: Option<bool>,
    pub(super) is_url_encoded: bool,
    /// The elements that repeat the request's prefix and delimiter.
    pub(super) prefix: Option<Range<usize>>,
    pub(super) delimiter: Option<Range<usize>>,
}

impl Page {
    pub fn parse(listing: &Listing, text: PageText) -> Result<Self, Unusable> {
        let mut page = Self::read(listing, text).ok_or(Unusable::Unreadable)?;
        let is_sorted = |are_objects: bool| {
            let of_kind = page.entries.iter().filter(|entry| entry.size.is_some() == are_objects);
            of_kind.is_sorted_by(|first, second| first.name < second.name)
        };
        if !is_sorted(true) || !is_sorted(false) {
            return Err(Unusable::Unsorted);
        }
        page.entries.sort_by(|first, second| first.name.cmp(&second.name));
        let is_unique = page.entries.is_sorted_by(|first, second| first.name < second.name);
        if is_unique { Ok(page) } else { Err(Unusable::Unreadable) }
    }

    /// `None` unless all of it is understood, as a short list could be taken for the whole.
    fn read(listing: &Listing, text: PageText) -> Option<Self> {
        let document = text.document.as_bytes();
        // Without comments and CDATA, each `<` begins a tag.
        if text.version != VERSION || document.len() > MAX_DOCUMENT_BYTES || memmem::find(document, b"<!").is_some() {
            return None;
        }
        let children = xml::children(document)?;
        let place = |wanted: &str| children.iter().find(|(name, _)| name == wanted).map(|(_, at)| at.clone());
        let field = |name: &str| xml::text(&document[place(name)?], name);
        // A store that knows only the first version of the call gives no count, and ignores `start-after`.
        place("KeyCount")?;
        let next_token = match field("IsTruncated")?.parse().ok()? {
            true => Some(field("NextContinuationToken").filter(|token| !token.is_empty())?),
            false => None,
        };
        let is_url_encoded = field("EncodingType").is_some_and(|encoding| encoding == "url");
        let entries = children.iter().filter(|(name, _)| matches!(name.as_str(), "Contents" | "CommonPrefixes"));
        let entries = entries.map(|(name, at)| {
            let entry = Entry::read(&text.document, at.clone(), name == "Contents", is_url_encoded)?;
            (listing.entry_of(&entry.name) == Some(&entry.name)).then_some(entry)
        });
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        let objects = entries.iter().filter(|entry| entry.size.is_some());
        let has_owners = objects.map(|entry| !entry.owner.is_empty()).reduce(|some, this| some || this);
        let (prefix, delimiter) = (place("Prefix"), place("Delimiter"));
        Some(Self { text, entries, next_token, has_owners, is_url_encoded, prefix, delimiter })
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let entries = self.entries.iter().map(|entry| size_of::<Entry>() + entry.name.len().next_multiple_of(16));
        size_of::<Self>() + self.text.document.len() + entries.sum::<usize>() + 1024
    }
}

impl Entry {
    fn read(document: &str, whole: Range<usize>, is_object: bool, is_url_encoded: bool) -> Option<Self> {
        let element = document.get(whole.clone())?;
        let between = |open: &str, close: &str| {
            let start = element.find(open)? + open.len();
            Some(whole.start + start..whole.start + start + element[start..].find(close)?)
        };
        let written_name = if is_object { between("<Key>", "</Key>") } else { between("<Prefix>", "</Prefix>") }?;
        let written = &document[written_name.clone()];
        if written.contains(['<', '\r']) {
            return None;
        }
        let name = listing::decoded(quick_xml::escape::unescape(written).ok()?.into_owned(), is_url_encoded)?;
        let size = if is_object { Some(number(&document[between("<Size>", "</Size>")?])?) } else { None };
        let owner = between("<Owner>", "</Owner>").map(|at| at.start - "<Owner>".len()..at.end + "</Owner>".len());
        let owner = owner.unwrap_or(whole.end..whole.end);
        let is_apart = owner.end <= written_name.start || written_name.end <= owner.start;
        is_apart.then(|| Self { name: name.into(), size, whole, written_name, owner })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = concat!(
        r#"{"version":1,"headers":[["content-type","application/xml"]],"document":"<ListBucketResult>"#,
        "<KeyCount>3</KeyCount><IsTruncated>false</IsTruncated><EncodingType>url</EncodingType>",
        "<Contents><Key>a+b</Key><Size>1</Size></Contents><Contents><Key>c%2B</Key><Size>2</Size></Contents>",
        r#"<CommonPrefixes><Prefix>b/</Prefix></CommonPrefixes></ListBucketResult>"}"#,
    );

    fn names_in(stored: &str) -> Result<Vec<Box<str>>, Unusable> {
        let listing = Listing { delimiter: "/".into(), ..Listing::default() };
        let page = Page::parse(&listing, serde_json::from_str(stored).unwrap())?;
        assert_eq!(serde_json::to_string(&page.text).unwrap(), stored);
        Ok(page.entries.into_iter().map(|entry| entry.name).collect())
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        assert_eq!(names_in(STORED).unwrap(), ["a b", "b/", "c+"].map(Box::from));
    }

    #[test]
    fn a_page_that_is_not_understood_is_not_used() {
        assert_eq!(names_in(&STORED.replace("a+b", "d")), Err(Unusable::Unsorted));
        for (old, new) in [
            (r#""version":1"#, r#""version":2"#),
            ("</ListBucketResult>", ""),
            ("<KeyCount>3</KeyCount>", ""),
            ("false", "true"),
            ("<Size>1</Size>", ""),
            ("a+b", "a/b"),
            ("a+b", "b/"),
            ("a+b", "<![CDATA[a]]>"),
        ] {
            assert_eq!(names_in(&STORED.replace(old, new)), Err(Unusable::Unreadable), "{new}");
        }
    }
}

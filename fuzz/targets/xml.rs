//! XML from clients, origins and STS. The input is one document.

#![cfg_attr(fuzzing, no_main)]

use futures_util::FutureExt;
use nearside::internals::listing::{self, ListRequest, Listing, PageText, Shown};
use nearside::internals::origin::client::listing::{LISTING, list_call};
use nearside::internals::origin::sts;
use nearside::internals::s3::checksum::Algorithm;
use nearside::internals::s3::error::S3Error;
use nearside::internals::s3::listing::Page;
use nearside::internals::s3::multipart::{self, PartName};
use nearside::internals::s3::target::Target;
use nearside::internals::s3::{date, xml};
use nearside_fuzz::input;

nearside_fuzz::target!(check);

const FEW: usize = 2;

fn check(document: &[u8]) {
    for name in ["Key", "Contents", "Part"] {
        elements_are_found_whole(document, name);
        let is_within_bounds = xml::check_bounds(document, name, FEW).is_ok();
        assert!(!is_within_bounds || xml::elements(document, name).count() <= FEW);
    }
    if let Ok(text) = str::from_utf8(document) {
        assert_eq!(xml::text(xml::element("Key", text).as_bytes(), "Key").as_deref(), Some(text));
        let error = S3Error::internal(text.to_owned()).element("id");
        assert!(
            xml::is_error(error.as_bytes()) && xml::texts(error.as_bytes(), "Code").is_some_and(|it| it.len() == 1)
        );
    }
    assert!(!xml::is_error(document) || memchr::memmem::find(document, b"Error").is_some());
    if let Some(expires) = sts::credentials_in(document).and_then(|keys| keys.expires) {
        assert!(date::parse_stamp(&date::stamp(expires)).is_some());
    }
    if let Some(page) = page_in(document) {
        cut_listing_is_refused(&page);
    }
    cached_page_is_served_whole(document);
    if let Ok(parts) = PartName::all_in(document) {
        parts_come_back(parts);
    }
}

fn elements_are_found_whole(document: &[u8], name: &str) {
    let mut end = 0;
    for place in xml::elements(document, name) {
        let element = &document[place.clone()];
        assert!(place.start >= end && element.starts_with(b"<") && element.ends_with(b">"), "{place:?}");
        assert_eq!(xml::elements(element, name).next(), Some(0..element.len()));
        end = place.end;
    }
    assert!(xml::texts(document, name).iter().flatten().map(String::len).sum::<usize>() <= document.len());
}

fn page_in(document: &[u8]) -> Option<Page> {
    let parsed = async { list_call(&Target::object("b", ""), None).await.unwrap().parse(LISTING, document).await };
    Page::of(parsed.now_or_never().expect("the SDK waits for nothing")?)
}

/// A short list could be taken for the whole.
fn cut_listing_is_refused(page: &Page) {
    let rest = "<Size>1</Size><LastModified>2026-12-25T09:15:00Z</LastModified>";
    let keys = || page.objects.iter().map(|object| &object.key);
    let entries: String =
        keys().map(|key| format!("<Contents>{}{rest}</Contents>", xml::element("Key", key))).collect();
    let listing = xml::document("ListBucketResult", &format!("<IsTruncated>false</IsTruncated>{entries}"));
    let again = page_in(listing.as_bytes()).expect("a listing is understood");
    assert!(again.objects.iter().map(|object| &object.key).eq(keys()));
    assert!(cuts(&listing).all(|cut| page_in(cut).is_none()));
}

fn cached_page_is_served_whole(document: &[u8]) {
    let name = Listing::default();
    let parse = |document: &[u8]| listing::Page::parse(&name, PageText::new(&Default::default(), document)?).ok();
    let Some(page) = parse(document).map(std::sync::Arc::new) else { return };
    let entries = (0..page.entries.len()).map(|index| (page.clone(), index)).collect();
    let (shown, target) = (Shown { entries, is_truncated: false, max_keys: 1000 }, name.target(1000));
    let bare = Target::default().with("list-type", "2");
    let reply = |target: &Target| ListRequest::parse(&name, &target.query)?.reply(&name, &page, &shown);
    reply(&bare);
    if let Some(again) = reply(&target).and_then(|reply| parse(reply.as_bytes())) {
        assert!(again.entries.iter().map(|entry| &entry.name).eq(page.entries.iter().map(|entry| &entry.name)));
    }
}

fn parts_come_back(parts: Vec<PartName>) {
    let etag = multipart::etag_of_parts(parts.iter().map(|part| part.etag.as_str()));
    assert!(etag.is_none_or(|etag| etag.ends_with(&format!("-{}\"", parts.len()))));
    for (algorithm, is_composite) in Algorithm::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let sums = parts.iter().map(|part| (part.size.unwrap_or(1), part.checksum.as_ref()));
        let whole = multipart::checksum_of_parts(algorithm, is_composite, sums);
        assert!(whole.is_none_or(|whole| whole.is_composite() == is_composite));
    }
    let request = multipart::complete_request(&parts);
    let named: Vec<_> = parts.into_iter().map(|part| PartName { size: None, ..part }).collect();
    assert_eq!(PartName::all_in(request.as_bytes()).ok(), Some(named));
    assert!(cuts(&request).all(|cut| PartName::all_in(cut).unwrap_or_default().is_empty()));
}

/// The document without its last tag, and cut at some other place.
fn cuts(document: &str) -> impl Iterator<Item = &[u8]> {
    let anywhere = input::dice(document.as_bytes()).usize(..document.len());
    document.rfind('<').into_iter().chain([anywhere]).map(|end| &document.as_bytes()[..end])
}

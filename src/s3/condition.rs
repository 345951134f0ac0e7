//! The conditions of a read.

use http::header::{IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderMap, StatusCode};

use crate::s3::headers::HeadersExt;

/// For a condition that must fail.
pub const WRONG_ETAG: &str = "\"00000000000000000000000000000000\"";

/// Whether two ETags are the same, with or without their quotes.
pub fn same_etag(left: &str, right: &str) -> bool {
    left.trim_matches('"') == right.trim_matches('"')
}

/// Whether every store would answer this request with the object. Stores differ on lists, wildcards and dates that
/// are equal or malformed, and each words its 304 and 412 in its own way, so anything less is left to the origin.
pub fn plainly_pass(request: &HeaderMap, etag: &str, last_modified: Option<&str>) -> bool {
    let holds =
        |name, test: &dyn Fn(&str) -> bool| request.get(name).is_none_or(|value| value.to_str().is_ok_and(test));
    let dates = |given: &str| {
        Some((httpdate::parse_http_date(last_modified?).ok()?, httpdate::parse_http_date(given).ok()?))
            .filter(|(_, parsed)| httpdate::fmt_http_date(*parsed) == given)
    };
    let is_one_tag = |given: &str| {
        let bare = given.trim_matches('"');
        !bare.is_empty() && bare.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    holds(IF_MATCH, &|given| names_exactly(given, etag))
        && holds(IF_NONE_MATCH, &|given| is_one_tag(given) && !same_etag(given, etag))
        && holds(IF_MODIFIED_SINCE, &|given| dates(given).is_some_and(|(modified, given)| modified > given))
        && holds(IF_UNMODIFIED_SINCE, &|given| dates(given).is_some_and(|(modified, given)| modified < given))
}

/// The status, if any, that takes the place of the object, by the rules that Amazon S3 documents.
pub fn evaluate(request: &HeaderMap, etag: &str, last_modified: Option<&str>) -> Option<StatusCode> {
    let matches = |name| {
        request.text(name).map(|list| list.split(',').any(|tag| tag.trim() == "*" || same_etag(tag.trim(), etag)))
    };
    let is_newer = |name| {
        Some(httpdate::parse_http_date(last_modified?).ok()? > httpdate::parse_http_date(request.text(name)?).ok()?)
    };
    if !matches(IF_MATCH).unwrap_or_else(|| is_newer(IF_UNMODIFIED_SINCE) != Some(true)) {
        return Some(StatusCode::PRECONDITION_FAILED);
    }
    matches(IF_NONE_MATCH)
        .unwrap_or_else(|| is_newer(IF_MODIFIED_SINCE) == Some(false))
        .then_some(StatusCode::NOT_MODIFIED)
}

/// Whether the request's `If-Match` names this ETag and no other.
pub fn pins(request: &HeaderMap, etag: &str) -> bool {
    request.text(IF_MATCH).is_some_and(|given| names_exactly(given, etag))
}

pub fn names_exactly(given: &str, etag: &str) -> bool {
    given == etag || given == etag.trim_matches('"')
}

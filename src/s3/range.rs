//! `Range` and `Content-Range`.

use std::ops::Range;

use http::{HeaderMap, StatusCode, header};

/// One range in the forms on which all stores agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteRange {
    /// `bytes=first-last`
    Between(u64, u64),
    /// `bytes=first-`
    From(u64),
    /// `bytes=-count`
    Last(u64),
}

impl ByteRange {
    pub fn parse(header: &str) -> Option<Self> {
        match header.strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Some(Self::Last(number(count)?)),
            (first, "") => Some(Self::From(number(first)?)),
            (first, last) => {
                let (first, last) = (number(first)?, number(last)?);
                (first <= last).then_some(Self::Between(first, last))
            }
        }
    }

    /// The bytes that it selects of an object of `size`, if any.
    pub fn within(self, size: u64) -> Option<Range<u64>> {
        let range = match self {
            Self::Between(first, last) => first..size.min(last + 1),
            Self::From(first) => first..size,
            Self::Last(count) => size.saturating_sub(count)..size,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// Digits only, and within what stores parse as a signed 64-bit number.
pub fn number(text: &str) -> Option<u64> {
    let number: i64 = text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())??;
    number.try_into().ok()
}

pub fn range_header(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

pub fn content_range(range: &Range<u64>, size: u64) -> String {
    format!("bytes {}-{}/{size}", range.start, range.end - 1)
}

/// The range and the object's size.
pub fn parse_content_range(header: &str) -> Option<(Range<u64>, u64)> {
    let (range, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last, size) = (number(first)?, number(last)?, number(size)?);
    (first <= last && last < size).then_some((first..last + 1, size))
}

/// The bytes of the object that the reply to a GET holds.
pub fn range_in(status: StatusCode, reply: &HeaderMap) -> Option<Range<u64>> {
    let text = |name| reply.get(name)?.to_str().ok();
    let length = text(header::CONTENT_LENGTH).and_then(number);
    match status {
        StatusCode::OK => Some(0..length?),
        StatusCode::PARTIAL_CONTENT => {
            let (range, _) = parse_content_range(text(header::CONTENT_RANGE)?)?;
            length.is_none_or(|length| length == range.end - range.start).then_some(range)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_cut_to_the_object() {
        let of_ten = |header| ByteRange::parse(header).unwrap().within(10);
        assert_eq!(of_ten("bytes=5-15"), Some(5..10));
        assert_eq!(of_ten("bytes=-99"), Some(0..10));
        assert_eq!(of_ten("bytes=0-9223372036854775807"), Some(0..10));
        assert_eq!(of_ten("bytes=10-"), None);
        assert_eq!(of_ten("bytes=-0"), None);
    }

    #[test]
    fn doubtful_ranges_are_not_parsed() {
        for header in ["bytes=5-4", "bytes=0-1,3-4", "bytes=-", "bytes=+1-2", "bytes=0-18446744073709551615", "0-1"] {
            assert_eq!(ByteRange::parse(header), None, "{header}");
        }
        assert_eq!(parse_content_range("bytes 2-4/5"), Some((2..5, 5)));
        assert_eq!(parse_content_range("bytes 2-5/5"), None);
    }
}

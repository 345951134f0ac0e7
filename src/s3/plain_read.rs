//! A GET or HEAD of an object that asks for nothing unusual, read in place from the bytes on the wire.
//!
//! It knows each header that such a request may have. Any other request, also a malformed one, is left to the full
//! parser, so nothing here ever refuses one.

use std::mem::MaybeUninit;

use crate::s3::range::ByteRange;
use crate::s3::sigv4::HeaderValues;

/// None of them bears on permission, and those after the first eight change nothing about a reply from the cache.
const KNOWN: [&str; 19] = [
    "host",
    "authorization",
    "x-amz-date",
    "x-amz-content-sha256",
    "x-amz-security-token",
    "range",
    "if-match",
    "x-amz-checksum-mode",
    "connection",
    "content-length",
    "content-type",
    "accept",
    "accept-encoding",
    "user-agent",
    "x-amz-user-agent",
    "x-amz-api-version",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "amz-sdk-retry",
];

pub struct PlainRead<'a> {
    /// Of its head.
    pub len: usize,
    pub is_head: bool,
    /// As it was sent.
    pub path: &'a str,
    /// Empty, or the name of the operation, which some SDKs add.
    pub query: &'a str,
    pub range: Option<ByteRange>,
    /// In the order of `KNOWN`. Each is printable ASCII.
    values: [Option<&'a str>; KNOWN.len()],
}

impl<'a> PlainRead<'a> {
    pub fn parse(input: &'a [u8]) -> Option<Self> {
        let mut headers = [const { MaybeUninit::uninit() }; KNOWN.len()];
        let mut request = httparse::Request::new(&mut []);
        let httparse::Status::Complete(len) = request.parse_with_uninit_headers(input, &mut headers).ok()? else {
            return None;
        };
        let (target, is_head) = (request.path?, request.method? == "HEAD");
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        // Parsers differ on any other byte in a path.
        let is_usual = |byte: u8| byte.is_ascii_alphanumeric() || b"/.-_~%=+,:@!$&'()*;".contains(&byte);
        let is_plain = (is_head || request.method? == "GET")
            && request.version? == 1
            && path.bytes().all(is_usual)
            && matches!(query, "" | "x-id=GetObject");
        is_plain.then_some(())?;
        let mut values = [None; KNOWN.len()];
        for header in request.headers.iter() {
            let place = KNOWN.iter().position(|known| known.eq_ignore_ascii_case(header.name))?;
            let is_printable = header.value.iter().fold(true, |so_far, byte| so_far & (b' '..=b'~').contains(byte));
            (is_printable && values[place].is_none()).then_some(())?;
            values[place] = Some(str::from_utf8(header.value).ok()?);
        }
        let [.., range, _, checksum_mode, connection, length] = *values.first_chunk::<10>()?;
        let range = if let Some(range) = range { Some(ByteRange::parse(range)?) } else { None };
        let is_understood = connection.is_none_or(|value| value.eq_ignore_ascii_case("keep-alive"))
            && length.is_none_or(|length| length == "0")
            && checksum_mode.is_none_or(|mode| mode == "ENABLED" || (mode == "enabled" && range.is_some()))
            && !(is_head && range.is_some());
        is_understood.then_some(Self { len, is_head, path, query, range, values })
    }

    pub fn method(&self) -> &'static str {
        if self.is_head { "HEAD" } else { "GET" }
    }

    pub fn host(&self) -> Option<&'a str> {
        self.values[0]
    }

    pub fn authorization(&self) -> Option<&'a str> {
        self.values[1]
    }

    pub fn date(&self) -> Option<&'a str> {
        self.values[2]
    }

    pub fn payload_hash(&self) -> Option<&'a str> {
        self.values[3]
    }

    pub fn token(&self) -> Option<&'a str> {
        self.values[4]
    }

    pub fn if_match(&self) -> Option<&'a str> {
        self.values[6]
    }

    /// Only a reply with the whole object carries them.
    pub fn wants_checksums(&self) -> bool {
        self.values[7].is_some() && self.range.is_none()
    }
}

impl HeaderValues for PlainRead<'_> {
    fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        KNOWN
            .iter()
            .position(|known| *known == name)
            .and_then(|place| self.values[place])
            .map(str::as_bytes)
            .into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::headers::bears_on_permission;

    #[test]
    fn no_known_header_bears_on_permission() {
        assert!(!KNOWN.iter().any(|name| bears_on_permission(&name.parse().unwrap())));
    }

    #[test]
    fn anything_unusual_is_left_to_the_full_parser() {
        let parse = |line: &str, header: &str| {
            let head = format!("{line}\r\nHost: h\r\n{header}\r\n");
            PlainRead::parse(format!("{head}next").as_bytes()).map(|read| (read.len == head.len(), read.range))
        };
        assert_eq!(parse("GET /b/k%20 HTTP/1.1", "RANGE: bytes=1-\r\n"), Some((true, Some(ByteRange::From(1)))));
        for line in ["PUT /b/k HTTP/1.1", "GET /b/k HTTP/1.0", "GET /b/k?acl HTTP/1.1", "GET /b/k#x HTTP/1.1"] {
            assert_eq!(parse(line, ""), None, "{line}");
        }
        for header in [
            "Host: other",
            "Content-Length: 4",
            "Transfer-Encoding: chunked",
            "Connection: close",
            "Range: bytes=0-1,3-4",
            "Cache-Control: no-cache",
            "x-amz-request-payer: requester",
            "x-amz-checksum-mode: enabled",
            "User-Agent: \u{e9}",
        ] {
            assert_eq!(parse("GET /b/k HTTP/1.1", &format!("{header}\r\n")), None, "{header}");
        }
    }
}

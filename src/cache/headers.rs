//! An object's headers in little memory. As a `HeaderMap` they would take 2 KB, and a node may know millions of
//! objects.

use std::collections::HashMap;
use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use parking_lot::RwLock;

use crate::net::header_case::spelling_of;
use crate::net::shortcut::write_header;

/// Shared sets are never freed. Beyond these limits, an object keeps all its headers itself.
const MAX_SHARED_SETS: usize = 512;
const MAX_SHARED_BYTES: usize = 1024;
/// Those that each reply adds.
const ADDED_HEADERS: usize = 6;

static SHARED: LazyLock<RwLock<HashMap<Lines, &'static Shared>>> = LazyLock::new(RwLock::default);

/// Headers as `name:value` lines. A name holds no colon, and a value no line feed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Lines(Box<[u8]>);

impl Lines {
    pub fn of(headers: &HeaderMap, keep: impl Fn(&HeaderName) -> bool) -> Self {
        let kept = headers.iter().filter(|(name, _)| keep(name));
        let pieces: Vec<&[u8]> =
            kept.flat_map(|(name, value)| [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"]).collect();
        Self(pieces.concat().into())
    }

    fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (colon, end) = (memchr::memchr(b':', rest)?, memchr::memchr(b'\n', rest)?);
            let header = (&rest[..colon], &rest[colon + 1..end]);
            rest = &rest[end + 1..];
            Some(header)
        })
    }

    pub fn add_to(&self, headers: &mut HeaderMap) {
        for (name, value) in self.iter() {
            if let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value)) {
                headers.append(name, value);
            }
        }
    }

    pub fn write_to(&self, head: &mut Vec<u8>) {
        self.iter().for_each(|(name, value)| write_header(head, spelling_of(name), value));
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// From bytes that may be anything.
    pub fn parse(bytes: &[u8]) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for line in bytes.strip_suffix(b"\n")?.split(|byte| *byte == b'\n') {
            let (name, value) = line.split_at(memchr::memchr(b':', line)?);
            headers.try_append(HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?).ok()?;
        }
        Some(headers)
    }

    pub fn heap_bytes(&self) -> usize {
        self.0.len().next_multiple_of(16)
    }
}

struct Shared {
    /// Its values are static, so a copy touches no count that threads share.
    headers: HeaderMap,
    on_the_wire: Vec<u8>,
}

#[derive(Clone)]
pub struct Packed {
    shared: Option<&'static Shared>,
    own: Lines,
}

impl Packed {
    pub fn of(headers: &HeaderMap, keep: impl Fn(&HeaderName) -> bool) -> Self {
        let shared = share(Lines::of(headers, |name| keep(name) && is_alike_among_objects(name)));
        let own = Lines::of(headers, |name| keep(name) && !(shared.is_some() && is_alike_among_objects(name)));
        Self { shared, own }
    }

    pub fn unpack(&self) -> HeaderMap {
        let mut headers = self.shared.map(|shared| shared.headers.clone()).unwrap_or_default();
        self.own.add_to(&mut headers);
        headers
    }

    /// Adds them to the head of a reply.
    pub fn write_to(&self, head: &mut Vec<u8>) {
        self.shared.iter().for_each(|shared| head.extend_from_slice(&shared.on_the_wire));
        self.own.write_to(head);
    }

    pub fn heap_bytes(&self) -> usize {
        self.own.heap_bytes()
    }
}

fn share(lines: Lines) -> Option<&'static Shared> {
    if let Some(headers) = SHARED.read().get(&lines) {
        return Some(headers);
    }
    let mut sets = SHARED.write();
    if sets.len() >= MAX_SHARED_SETS || lines.0.len() > MAX_SHARED_BYTES {
        return None;
    }
    Some(sets.entry(lines).or_insert_with_key(|lines| {
        let mut headers = HeaderMap::with_capacity(lines.iter().count() + ADDED_HEADERS);
        for (name, value) in Box::leak(Box::new(lines.clone())).iter() {
            let name = ALIKE.iter().find(|known| known.as_str().as_bytes() == name);
            if let (Some(name), Ok(value)) = (name, HeaderValue::from_maybe_shared(Bytes::from_static(value))) {
                headers.append(name, value);
            }
        }
        let mut on_the_wire = Vec::new();
        lines.write_to(&mut on_the_wire);
        Box::leak(Box::new(Shared { headers, on_the_wire }))
    }))
}

static ALIKE: [HeaderName; 13] = [
    header::ACCEPT_RANGES,
    header::CACHE_CONTROL,
    header::CONTENT_ENCODING,
    header::CONTENT_TYPE,
    header::SERVER,
    header::STRICT_TRANSPORT_SECURITY,
    header::VARY,
    header::X_CONTENT_TYPE_OPTIONS,
    header::X_XSS_PROTECTION,
    HeaderName::from_static("x-amz-replication-status"),
    HeaderName::from_static("x-amz-server-side-encryption"),
    HeaderName::from_static("x-amz-server-side-encryption-aws-kms-key-id"),
    HeaderName::from_static("x-amz-storage-class"),
];

fn is_alike_among_objects(name: &HeaderName) -> bool {
    ALIKE.contains(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_come_back_the_same_also_beyond_the_limits_on_sharing() {
        for number in 0..2 * MAX_SHARED_SETS {
            let kind = format!("type/{}", "x".repeat(2 * number));
            let given: [(&str, &[u8]); 6] = [
                ("vary", b"Origin"),
                ("x-amz-meta-a", b"b: c\t\xc3\xa9"),
                ("content-type", kind.as_bytes()),
                ("vary", b"\xff"),
                ("x-amz-meta-a", b""),
                ("last-modified", b"Fri, 25 Dec 2026 09:15:00 GMT"),
            ];
            let pair = |(name, value)| (HeaderName::from_static(name), HeaderValue::from_bytes(value).unwrap());
            let headers: HeaderMap = given.into_iter().map(pair).collect();
            assert_eq!(Packed::of(&headers, |_| true).unpack(), headers);
        }
        assert!(SHARED.read().len() <= MAX_SHARED_SETS);
    }
}

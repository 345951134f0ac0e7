//! What a GET or HEAD asks for, if the cache understands all of it.

use std::ops::Range;

use http::{HeaderName, Method, header};

use crate::auth::{S3Request, is_made_anew};
use crate::fetch::extent::Extent;
use crate::s3::{ByteRange, HeadersExt, headers};

/// Why a read is left to the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Bypass {
    Archived,
    Changing,
    Condition,
    Header,
    Key,
    NoStore,
    NotLoaded,
    Query,
    Range,
    Refused,
    SseC,
    SseKms,
    Unpinnable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheMode {
    Normal,
    /// An earlier validation will not do.
    Revalidate,
    /// Nor does it add to the cache: `Cache-Control: no-cache`.
    ReadOnly,
}

impl CacheMode {
    pub fn may_fill(self) -> bool {
        self != Self::ReadOnly
    }
}

pub struct ReadOptions {
    pub range: Option<ByteRange>,
    /// Only a reply with the whole object carries them.
    pub wants_checksums: bool,
    pub cache_mode: CacheMode,
    /// A HEAD with `Range: bytes=0-0`.
    pub loads_object: bool,
}

impl ReadOptions {
    pub fn of(call: &S3Request) -> Result<Self, Bypass> {
        if !call.target.is_plain() {
            return Err(Bypass::Key);
        }
        // A write that names no version can replace the version `null`.
        let mut parameters = call.target.query.parameters();
        if parameters.next().is_some_and(|(name, id)| name != "versionId" || matches!(id, "" | "null"))
            || parameters.next().is_some()
        {
            return Err(Bypass::Query);
        }
        call.headers.keys().try_for_each(|name| check_header(call, name))?;
        if headers::lists(&call.headers, header::CACHE_CONTROL, "no-store") {
            return Err(Bypass::NoStore);
        }
        let range = call
            .headers
            .get(header::RANGE)
            .map(|range| range.to_str().ok().and_then(ByteRange::parse).ok_or(Bypass::Range));
        let range = range.transpose()?;
        let cache_mode = match call.target.query.has("versionId") {
            _ if headers::lists(&call.headers, header::CACHE_CONTROL, "no-cache") => CacheMode::ReadOnly,
            // A delete of that version, through this node, would not know which entry to end.
            true => CacheMode::Revalidate,
            false => CacheMode::Normal,
        };
        let loads_object =
            call.method == Method::HEAD && range == Some(ByteRange::Between(0, 0)) && cache_mode.may_fill();
        if call.method == Method::HEAD && range.is_some() && !loads_object {
            return Err(Bypass::Range);
        }
        Ok(Self {
            range,
            wants_checksums: range.is_none() && call.headers.contains_key(headers::CHECKSUM_MODE),
            cache_mode,
            loads_object,
        })
    }

    pub fn extent(&self) -> Extent {
        match self.range {
            Some(ByteRange::Between(..) | ByteRange::Last(_)) => Extent::Stated,
            Some(ByteRange::From(_)) | None => Extent::Open,
        }
    }

    /// What is wanted of an object of `size`. It is empty if the range lies beyond the end.
    pub fn wanted(&self, size: u64) -> Range<u64> {
        self.range.map_or(Some(0..size), |range| range.within(size)).unwrap_or_default()
    }
}

pub fn understands_headers(call: &S3Request) -> bool {
    call.headers.keys().all(|name| check_header(call, name).is_ok())
}

fn check_header(call: &S3Request, name: &HeaderName) -> Result<(), Bypass> {
    let is_single = || call.headers.get_all(name).iter().nth(1).is_none();
    let is_understood = match name.as_str() {
        "range" | "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since" => is_single(),
        // The CRT clients write `enabled`, which stores read differently. A range has no checksum either way.
        "x-amz-checksum-mode" => match call.headers.text(name) {
            Some("ENABLED") => true,
            Some("enabled") => call.headers.contains_key(header::RANGE),
            _ => false,
        },
        // A browser's `Origin` changes the reply's CORS headers.
        "if-range" | "origin" => false,
        // These only say who sent the request, or which API it was built for.
        "x-amz-user-agent" | "x-amz-api-version" => true,
        name if name.starts_with("x-amz-server-side-encryption-customer-") => return Err(Bypass::SseC),
        _ if headers::is_for_a_store(name) => is_made_anew(name) || headers::bears_on_permission(name),
        _ => true,
    };
    if is_understood { Ok(()) } else { Err(Bypass::Header) }
}

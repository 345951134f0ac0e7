//! An object's name in the cache, and what the origin says about one version of it.

use http::{HeaderMap, HeaderName, StatusCode, header};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::cache::headers::{Lines, Packed};
use crate::config::Endpoint;
use crate::net::shortcut::write_header;
use crate::s3::{HeadersExt, Target, date, fingerprint, headers, needs_restore, parse_content_range, tiers_by_access};

/// Far above any store's limit.
pub const MAX_OBJECT_BYTES: u64 = (1 << 49) - (256 << 10);

/// Too short for more headers than a `HeaderMap` can hold.
const MAX_DESCRIPTION_BYTES: usize = 32 << 10;

/// A hash of origin, bucket, key and the version id asked for. No key is ever used as a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(pub(super) [u8; 16]);

impl Serialize for ObjectId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(self.0))
    }
}

impl<'de> Deserialize<'de> for ObjectId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        hex::FromHex::from_hex(String::deserialize(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

impl ObjectId {
    pub fn new(origin: &Endpoint, target: &Target) -> Self {
        let version_id = target.query.get("versionId").unwrap_or_default();
        Self(
            fingerprint(&[&origin.authority, &target.bucket, &target.key, version_id].map(str::as_bytes)).to_be_bytes(),
        )
    }

    /// For blocks that hold something else than an object, and have a hash for a name.
    pub fn of_fingerprint(fingerprint: u128) -> Self {
        Self(fingerprint.to_be_bytes())
    }

    /// Evenly spread, for picking a shard or a disk.
    pub fn spread(&self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }
}

/// Its first half is a hash of ETag and size. The second also covers `Last-Modified` and the version id, as some stores
/// keep an ETag over other bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(pub [u8; 16]);

impl Version {
    /// The version of which only ETag and size are known.
    fn undated(etag: &str, size: u64) -> Self {
        Self(fingerprint(&[etag.trim_matches('"').as_bytes(), &size.to_le_bytes()]).to_be_bytes())
    }

    fn dated(mut self, reply: &HeaderMap) -> Self {
        let (modified, id) = (date::last_modified(reply), headers::version_in(reply));
        if modified.is_some() || id.is_some() {
            let parts = [&self.0, &modified.unwrap_or(0).to_le_bytes()[..], id.unwrap_or_default().as_bytes()];
            let hash = fingerprint(&parts).to_be_bytes();
            self.0[8..].copy_from_slice(&hash[8..]);
        }
        self
    }

    pub fn has_etag_of(&self, other: &Self) -> bool {
        self.0[..8] == other.0[..8]
    }
}

/// What a peer needs, beside ETag and size, to name a version's blocks and to know whether it may store them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stamp {
    last_modified: Option<String>,
    version_id: Option<String>,
    uses_kms: bool,
}

#[derive(Clone)]
pub struct ObjectInfo {
    pub etag: Box<str>,
    pub size: u64,
    pub version: Version,
    /// The headers that every reply about this version carries, but for the ETag.
    headers: Packed,
    /// The whole object's checksum headers; `None` if the reply was one that would not show them.
    pub checksums: Option<Lines>,
    uses_kms: bool,
    is_archived: bool,
    tiers_by_access: bool,
}

impl ObjectInfo {
    /// From the 200 of a HEAD with checksum mode, or the 206 of a GET. `None` if the version cannot be pinned.
    pub fn from_reply(status: StatusCode, reply: &HeaderMap) -> Option<Self> {
        let etag =
            reply.text(header::ETAG).filter(|etag| !etag.trim_matches('"').is_empty() && !etag.starts_with("W/"))?;
        let (size, checksums) = match status {
            StatusCode::OK => (reply.number(header::CONTENT_LENGTH)?, Some(Lines::of(reply, is_checksum))),
            StatusCode::PARTIAL_CONTENT => (parse_content_range(reply.text(header::CONTENT_RANGE)?)?.1, None),
            _ => return None,
        };
        let (version, class) = (Version::undated(etag, size).dated(reply), reply.text(headers::STORAGE_CLASS));
        let is_restored = reply.text("x-amz-restore").is_some_and(|it| it.contains("ongoing-request=\"false\""));
        let headers = Packed::of(reply, |name| name != header::ETAG && !is_checksum(name) && !is_about_one_reply(name));
        (size <= MAX_OBJECT_BYTES).then(|| Self {
            etag: etag.into(),
            size,
            version,
            headers,
            checksums,
            uses_kms: headers::uses_kms(reply),
            is_archived: !is_restored
                && (class.is_some_and(needs_restore) || reply.contains_key("x-amz-archive-status")),
            tiers_by_access: class.is_some_and(|class| tiers_by_access(class, size)),
        })
    }

    /// For a write that has not reached the origin, and so has no date yet.
    pub fn undated(etag: &str, size: u64) -> Option<Self> {
        Self::stamped(etag, size, &Stamp::default())
    }

    /// Enough to name the version's blocks, and no more.
    pub fn stamped(etag: &str, size: u64, stamp: &Stamp) -> Option<Self> {
        let mut head =
            HeaderMap::from_iter([(header::ETAG, etag.parse().ok()?), (header::CONTENT_LENGTH, size.into())]);
        stamp.last_modified.iter().for_each(|date| head.set(header::LAST_MODIFIED, date));
        stamp.version_id.iter().for_each(|id| head.set(headers::VERSION_ID, id));
        if stamp.uses_kms {
            head.set(headers::ENCRYPTION, "aws:kms");
        }
        Self::from_reply(StatusCode::OK, &head)
    }

    /// All of it, for a record or a peer. `record.rs` has the format.
    pub fn description(&self) -> Vec<u8> {
        let (lines, checksums) = (Lines::of(&self.headers(), |_| true), self.checksums.as_ref());
        let head = [&self.size.to_be_bytes()[..], &[checksums.is_some().into()]].concat();
        [&head, lines.as_bytes(), checksums.map(Lines::as_bytes).unwrap_or_default()].concat()
    }

    pub fn from_description(bytes: &[u8]) -> Option<Self> {
        let (size, rest) = bytes.split_first_chunk().filter(|_| bytes.len() <= MAX_DESCRIPTION_BYTES)?;
        let (has_checksums, lines) = rest.split_first()?;
        let mut head = Lines::parse(lines)?;
        head.insert(header::CONTENT_LENGTH, u64::from_be_bytes(*size).into());
        let info = Self::from_reply(StatusCode::OK, &head)?;
        Some(Self { checksums: info.checksums.filter(|_| *has_checksums == 1), ..info })
    }

    pub fn stamp(&self) -> Stamp {
        let head = self.headers.unpack();
        let text = |name| head.text(name).map(str::to_owned);
        Stamp {
            last_modified: text(header::LAST_MODIFIED),
            version_id: text(headers::VERSION_ID),
            uses_kms: self.uses_kms,
        }
    }

    pub(super) fn undated_version(&self) -> Version {
        Version::undated(&self.etag, self.size)
    }

    /// In Unix seconds.
    pub(super) fn last_modified(&self) -> Option<u64> {
        date::last_modified(&self.headers.unpack())
    }

    /// Whether a reply about `sent` holds this version's bytes. An object can be put under KMS without a new date.
    pub fn is_sent_as(&self, sent: &Self) -> bool {
        [sent.version, sent.undated_version()].contains(&self.version) && (self.uses_kms || !sent.uses_kms)
    }

    /// Those that every reply about this version carries.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = self.headers.unpack();
        headers.set(header::ETAG, &self.etag);
        headers
    }

    /// The same, added to the head of a reply.
    pub fn write_headers(&self, head: &mut Vec<u8>) {
        self.headers.write_to(head);
        write_header(head, b"ETag", self.etag.as_bytes());
    }

    pub fn uses_kms(&self) -> bool {
        self.uses_kms
    }

    /// Whether a GET may need a restore first, which a HEAD does not show by its status.
    pub fn is_archived(&self) -> bool {
        self.is_archived
    }

    /// Whether the origin moves it to colder storage when it sees no GET.
    pub fn tiers_by_access(&self) -> bool {
        self.tiers_by_access
    }

    /// The memory that it takes in an `Arc`.
    pub fn heap_bytes(&self) -> usize {
        let checksums = self.checksums.as_ref().map_or(0, Lines::heap_bytes);
        (16 + size_of::<Self>() + self.etag.len()).next_multiple_of(16) + self.headers.heap_bytes() + checksums
    }
}

fn is_checksum(name: &HeaderName) -> bool {
    name.as_str().starts_with("x-amz-checksum-")
}

fn is_about_one_reply(name: &HeaderName) -> bool {
    matches!(*name, header::AGE | header::CONTENT_LENGTH | header::CONTENT_RANGE | header::DATE | header::SET_COOKIE)
        || matches!(
            name.as_str(),
            "content-md5" | "x-amz-id-2" | "x-amz-request-id" | "x-nearside-cache" | "x-nearside-request-id"
        )
        || name.as_str().starts_with("x-ratelimit-")
}

//! The records in a stage. Each is one line of JSON, and a second with the format's version and a checksum.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};

use crate::s3::{Algorithm, Checksum, MAX_PART_BYTES, Target};
use crate::staging::guard::Guard;
use crate::staging::store::error::StageError;
use crate::staging::store::names::WriteId;

/// Version 2 is for the records of writes that release 0.1.0 would move wrongly. All others stay at 1.
const LATEST_VERSION: u32 = 2;

#[derive(Deserialize)]
struct Seal {
    version: u32,
    crc32c: u32,
}

pub fn encode(record: &impl Serialize) -> Bytes {
    encode_as(1, record)
}

fn encode_as(version: u32, record: &impl Serialize) -> Bytes {
    let line = serde_json::to_string(record).expect("records have only string keys");
    let sum = crc_fast::crc32_iscsi(line.as_bytes());
    format!("{line}\n{{\"version\":{version},\"crc32c\":{sum}}}\n").into()
}

pub fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, StageError> {
    let damaged = |what: &str| StageError::Lost(format!("{name} {what}"));
    let (line, seal) = bytes.split_at(memchr::memchr(b'\n', bytes).ok_or_else(|| damaged("is cut short"))?);
    let seal: Seal = serde_json::from_slice(seal).map_err(|_| damaged("is cut short"))?;
    if !(1..=LATEST_VERSION).contains(&seal.version) {
        return Err(StageError::Unavailable(format!("{name} has format version {}; upgrade this node", seal.version)));
    }
    if seal.crc32c != crc_fast::crc32_iscsi(line) {
        return Err(damaged("fails its checksum"));
    }
    serde_json::from_slice(line).map_err(|_| damaged("is not what its name says"))
}

/// Which object a write is for, and what the client said about it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Destination {
    pub origin: String,
    pub bucket: String,
    pub key: String,
    /// Those that the object is to have, as the client signed them.
    pub headers: Vec<(String, String)>,
}

impl Destination {
    pub fn target(&self) -> Target {
        Target::object(&self.bucket, &self.key)
    }

    pub fn is(&self, origin: &crate::origin::Origin, target: &Target) -> bool {
        self.bucket == target.bucket && self.key == target.key && self.origin == origin.endpoint.to_string()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn header_map(&self) -> HeaderMap {
        let pairs = self.headers.iter().map(|(name, value)| (HeaderName::try_from(name), HeaderValue::try_from(value)));
        pairs.filter_map(|(name, value)| Some((name.ok()?, value.ok()?))).collect()
    }

    /// The checksum that a multipart upload was opened with.
    pub fn algorithm(&self) -> Option<Algorithm> {
        let name = self.header("x-amz-checksum-algorithm")?;
        Algorithm::ALL.into_iter().find(|algorithm| algorithm.name().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Part {
    pub number: u32,
    #[serde(deserialize_with = "part_size")]
    pub size: u64,
    pub etag: String,
    pub checksum: Option<Checksum>,
    /// The name of its bytes in the stage.
    pub data: String,
    /// In a bucket: its checksums, as `sums.rs` defines them. A file on disk carries its own.
    pub sums: String,
    /// The name inside the file, if `data` is a hard link that a copy has made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// A read makes room for a part's checksums by its size.
fn part_size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Some(u64::deserialize(from)?).filter(|size| *size <= MAX_PART_BYTES).ok_or_else(|| D::Error::custom("too large"))
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Record {
    pub id: WriteId,
    #[serde(flatten)]
    pub to: Destination,
    pub size: u64,
    pub etag: String,
    pub checksum: Option<Checksum>,
    pub is_multipart: bool,
    pub guard: Guard,
    /// Unix seconds by the origin's clock.
    pub time: u64,
    pub parts: Vec<Part>,
    /// The stage's name, if several disks hold the write.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// The origin may ignore conditions, so the move follows `origin_fence.rs`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fenced: bool,
}

impl Record {
    pub fn encode(&self) -> Bytes {
        let is_plain = self.stage.is_none()
            && self.guard != Guard::Exclusive
            && self.parts.iter().all(|part| part.label.is_none());
        encode_as(if is_plain { 1 } else { LATEST_VERSION }, self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct UploadRecord {
    #[serde(flatten)]
    pub to: Destination,
    /// Set once the upload has been handed to the origin, which then takes all further parts.
    pub origin_upload_id: Option<String>,
    /// The stage's name, if several disks hold the upload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// In a bucket: the node that began the upload. See `multipart/home.rs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
}

impl UploadRecord {
    pub fn at_origin(&self) -> Option<Target> {
        Some(self.to.target().with("uploadId", self.origin_upload_id.clone()?))
    }
}

/// Losing it costs time, never data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct MoveRecord {
    /// The commit can no longer land, because it has or never will.
    pub is_settled: bool,
    pub origin_upload_id: Option<String>,
    /// When the pointer was first seen to be gone, though the write had not moved. Unix seconds.
    pub vanished_at: Option<u64>,
}

/// Losing it costs a second move of the same write, never data.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Lease {
    /// The node that moves the write, or that will if no other answers.
    pub node: String,
    /// Unix seconds by that node's clock.
    pub at: u64,
    pub is_pending: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: &str = r#"{"id":"0123456789abcdef0123456789abcdef.aaaaaaaaaaaaaaaaaaaaaaaa","origin":"https://store","bucket":"b","key":"k","headers":[["content-type","a/b"]],"size":9,"etag":"\"25f9e794323b453885f5181f1b624d0b\"","checksum":{"algorithm":"CRC32","value":"y/Q5Jg=="},"is_multipart":false,"guard":"archive","time":1800000000,"parts":[{"number":1,"size":9,"etag":"\"25f9e794323b453885f5181f1b624d0b\"","checksum":null,"data":"data/0123456789abcdef0123456789abcdef.00001.00","sums":"e3069283"}]}
{"version":1,"crc32c":3378407655}
"#;
    const UPLOAD: &str = r#"{"origin":"https://store","bucket":"b","key":"k","headers":[["x-amz-checksum-algorithm","CRC64NVME"]],"origin_upload_id":null}
{"version":1,"crc32c":1680570749}
"#;
    const MOVE: &str = r#"{"is_settled":true,"origin_upload_id":"u","vanished_at":1800000000}
{"version":1,"crc32c":1285869328}
"#;

    const RECORD_2: &str = r#"{"id":"0123456789abcdef0123456789abcdef.aaaaaaaaaaaaaaaaaaaaaaaa","origin":"https://store","bucket":"b","key":"k","headers":[],"size":9,"etag":"\"0-1\"","checksum":null,"is_multipart":true,"guard":"exclusive","time":1800000000,"parts":[{"number":1,"size":9,"etag":"\"0\"","checksum":null,"data":"data/0123456789abcdef0123456789abcdef.00001.00","sums":"","label":"data/00.00001.00"}],"stage":"disk:a disk:b","is_fenced":true}
{"version":2,"crc32c":773109692}
"#;
    const LEASE: &str = r#"{"node":"a","at":1800000000,"is_pending":true}
{"version":1,"crc32c":781350181}
"#;

    fn round_trip<T: Serialize + DeserializeOwned>(stored: &str) -> T {
        let record = decode("record", stored.as_bytes()).unwrap();
        assert_eq!(encode(&record), stored);
        record
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let record: Record = round_trip(RECORD);
        assert_eq!((record.to.key.as_str(), record.parts[0].size, record.guard), ("k", 9, Guard::Archive));
        assert_eq!(round_trip::<UploadRecord>(UPLOAD).to.algorithm(), Some(Algorithm::Crc64Nvme));
        assert!(round_trip::<MoveRecord>(MOVE).is_settled);
        assert_eq!(round_trip::<Lease>(LEASE).node, "a");
        assert_eq!(record.encode(), RECORD);
    }

    #[test]
    fn version_2_keeps_its_bytes() {
        let record: Record = decode("record", RECORD_2.as_bytes()).unwrap();
        assert!(record.is_fenced && record.stage.as_deref() == Some("disk:a disk:b"));
        assert_eq!(record.encode(), RECORD_2);
    }

    #[test]
    fn damage_to_any_byte_is_found() {
        for at in 0..RECORD.len() {
            let mut damaged = RECORD.as_bytes().to_vec();
            damaged[at] ^= 1;
            assert!(decode::<Record>("record", &damaged).is_err(), "{at}");
        }
    }
}

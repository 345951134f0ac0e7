//! What the origin said of an object, kept as one more entry of a segment. Its data is:
//!
//! ```text
//! 1 (u8) | answered (u64) | confirmed (u64) | count (u8) | { caller (16) | allowed (u64) } | description
//! description: size (u64) | whether checksums were asked for (u8) | a "name:value\n" for each header
//! ```
//!
//! Numbers are big-endian, and times are Unix microseconds. In place of a version, its id holds `summary (8) | 0 (8)`,
//! so a listing confirms it unread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::cache::block::{Block, BlockKey, SMALL_BYTES};
use crate::cache::draft::Draft;
use crate::cache::eviction::Priority;
use crate::cache::label::LabelName;
use crate::cache::object::{ObjectId, ObjectInfo, Version};
use crate::cache::segments::table::Location;
use crate::s3::{HeadersExt, Listed, STANDARD, fingerprint, headers};

const VERSION: u8 = 1;
/// A record that differs only in its times is written again at most this often.
const REWRITE_MICROS: u64 = 30_000_000;

/// A hash of what a listing shows of an object: ETag, size, date and storage class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary(u64);

impl Summary {
    fn new(etag: &str, size: u64, modified: u64, class: &str) -> Self {
        let parts = [etag.trim_matches('"').as_bytes(), &size.to_le_bytes(), &modified.to_le_bytes(), class.as_bytes()];
        Self(fingerprint(&parts) as u64)
    }

    pub fn of(info: &ObjectInfo) -> Self {
        let head = info.headers();
        let class = head.text(headers::STORAGE_CLASS).unwrap_or(STANDARD);
        // No listing confirms an object that has no date.
        Self::new(&info.etag, info.size, info.last_modified().unwrap_or(u64::MAX), class)
    }

    pub fn of_listed(listed: &Listed) -> Self {
        let modified = listed.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self::new(&listed.etag, listed.size, modified, &listed.storage_class)
    }
}

pub struct Record {
    pub info: Arc<ObjectInfo>,
    pub answered: u64,
    /// When the origin was last known to hold this version.
    pub confirmed: u64,
    /// Who was allowed to read it, and when.
    pub permits: Vec<(u128, u64)>,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.put_u64(self.answered);
        bytes.put_u64(self.confirmed);
        bytes.put_u8(self.permits.len() as u8);
        for (caller, allowed) in &self.permits {
            bytes.put_u128(*caller);
            bytes.put_u64(*allowed);
        }
        bytes.put_slice(&self.info.description());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(&[VERSION])?;
        let (answered, confirmed, count) =
            (rest.try_get_u64().ok()?, rest.try_get_u64().ok()?, rest.try_get_u8().ok()?);
        let permits =
            (0..count).map(|_| rest.try_get_u128().ok().zip(rest.try_get_u64().ok())).collect::<Option<_>>()?;
        Some(Self { info: Arc::new(ObjectInfo::from_description(rest)?), answered, confirmed, permits })
    }

    fn block(&self, object: ObjectId, len: usize) -> Block {
        let version = Version((u128::from(Summary::of(&self.info).0) << 64).to_be_bytes());
        Block { key: BlockKey::record_of(object), version, len: len as u32 }
    }

    fn makes_needless(&self, other: &Self) -> bool {
        let callers = |record: &Self| record.permits.iter().map(|(caller, _)| *caller).collect::<BTreeSet<_>>();
        self.confirmed.abs_diff(other.confirmed) < REWRITE_MICROS
            && callers(self) == callers(other)
            && self.info.description() == other.info.description()
    }
}

/// A record as the index lists it.
#[derive(Clone, Copy)]
pub struct RecordEntry {
    block: Block,
    location: Location,
    /// When the origin confirmed it, if it has since this process began.
    pub confirmed: Option<Instant>,
}

impl RecordEntry {
    pub fn summary(&self) -> Summary {
        Summary((&self.block.version.0[..]).get_u64())
    }
}

impl Cache {
    pub fn record_entry(&self, object: ObjectId) -> Option<RecordEntry> {
        let (block, location, confirmed) = self.healthy_volumes().find_map(|volume| volume.index.record_of(object))?;
        Some(RecordEntry { block, location, confirmed })
    }

    pub fn record_count(&self) -> u64 {
        self.volumes.iter().map(|volume| volume.index.record_count()).sum()
    }

    pub async fn read_record(&self, entry: &RecordEntry) -> Option<Record> {
        Record::decode(&self.find(&entry.block).await?.into_bytes().await.ok()?)
    }

    pub fn confirm_record(&self, entry: &RecordEntry, at: Instant) {
        self.volumes.iter().for_each(|volume| volume.index.confirm(&entry.block, entry.location, at));
    }

    /// It is out of reach at once, and is erased in the background.
    pub fn drop_record(&self, object: ObjectId) {
        self.volumes.iter().for_each(|volume| volume.index.remove_record(object));
    }

    /// Gives the entry of this record, or of one as good, which is not confirmed by that. `None` if it is too long or
    /// no disk takes it.
    pub async fn write_record(&self, object: ObjectId, name: &LabelName, record: &Record) -> Option<RecordEntry> {
        let bytes = record.encode();
        let (block, first) = (record.block(object, bytes.len()), BlockKey::first_of(object));
        if let Some(held) = self.record_entry(object).filter(|held| held.block == block)
            && self.read_record(&held).await.is_some_and(|stored| stored.makes_needless(record))
        {
            return Some(held);
        }
        // On the disk of the first block, whose uses count for both.
        let volume = self.volume_for(&first).filter(|_| block.len() <= SMALL_BYTES)?;
        let others = self.volumes.iter().filter(|other| !Arc::ptr_eq(other, volume));
        others.for_each(|other| other.index.remove_record(object));
        // Until then the folder's space is unknown.
        volume.scanned.cancelled().await;
        let draft = Draft::begin(volume, block, name, Priority::IfReused).await?;
        let packed = draft.pack([bytes.into()].into(), Default::default()).await;
        let location = packed.inspect_err(|error| volume.note_failed_write(error)).ok()??;
        Some(RecordEntry { block, location, confirmed: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version_1() -> Vec<u8> {
        let numbers = "01 0000000000000007 00000000002dc6c0 01 000102030405060708090a0b0c0d0e0f 0000000000000009 \
                       0000000000000005 01";
        let lines = "last-modified:Fri, 25 Dec 2026 09:15:00 GMT\netag:\"abc\"\nx-amz-checksum-crc32:AAAAAA==\n";
        [hex::decode(numbers.replace(' ', "")).unwrap(), lines.into()].concat()
    }

    #[test]
    fn version_1_keeps_its_bytes_and_its_id() {
        let record = Record::decode(&version_1()).unwrap();
        assert_eq!((record.answered, record.confirmed, record.permits[0].1, record.info.size), (7, 3_000_000, 9, 5));
        assert_eq!(record.encode(), version_1());
        assert_eq!(
            hex::encode(record.block(ObjectId([7; 16]), version_1().len()).id()),
            "070707070707070707070707070707077fffffff33ed167142f4c4810000000000000000"
        );
    }

    #[test]
    fn a_listing_confirms_only_the_same_etag_size_second_and_class() {
        let stored = Summary::of(&Record::decode(&version_1()).unwrap().info);
        let modified = crate::s3::date::parse_iso("2026-12-25T09:15:00.900Z").unwrap();
        let listed = Listed { key: "k".into(), size: 5, etag: "abc".into(), modified, storage_class: STANDARD.into() };
        assert_eq!(Summary::of_listed(&listed), stored);
        for other in [
            Listed { size: 6, ..listed.clone() },
            Listed { etag: "abd".into(), ..listed.clone() },
            Listed { modified: modified + std::time::Duration::from_millis(100), ..listed.clone() },
            Listed { storage_class: "GLACIER".into(), ..listed.clone() },
        ] {
            assert_ne!(Summary::of_listed(&other), stored, "{other:?}");
        }
    }
}

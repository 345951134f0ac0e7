//! How objects are cut into blocks, and what a block's file is called.

use std::ops::Range;

use crate::cache::object::{MAX_OBJECT_BYTES, ObjectId, ObjectInfo, Version};
use crate::disk::stored_size;

pub const BLOCK_BYTES: u64 = 8 << 20;
const SLICE_BYTES: u64 = 256 << 10;
/// Whole objects up to this size lie in segments, as do records.
pub const MAX_PACKED_BYTES: u64 = 1 << 20;
/// Up to this size, one write from memory is cheaper than `splice` and its checks.
pub(super) const SMALL_BYTES: u64 = 32 << 10;
const SLICE_FLAG: u32 = 1 << 31;
/// The place of an object's record, which is far beyond its last block.
const RECORD_SLOT: u32 = SLICE_FLAG - 1;
const _: () = assert!(MAX_OBJECT_BYTES / SLICE_BYTES < SLICE_FLAG as u64, "a slice's number fits beside its flag");

pub(super) const ID_BYTES: usize = 36;
/// See `label.rs`.
pub(super) const MAX_LABEL_BYTES: usize = 292;
/// The longest line of a segment's index.
const MAX_LINE_BYTES: u64 = 304;

/// Slices exist so that a small cold range fetches little more than itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grain {
    Block,
    Slice,
}

impl Grain {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Block => BLOCK_BYTES,
            Self::Slice => SLICE_BYTES,
        }
    }
}

/// A place in an object. The cache holds at most one version of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockKey {
    pub(super) object: ObjectId,
    pub(super) slot: u32,
}

impl BlockKey {
    pub fn at(object: ObjectId, grain: Grain, offset: u64) -> Self {
        let flag = if grain == Grain::Slice { SLICE_FLAG } else { 0 };
        Self { object, slot: (offset.min(MAX_OBJECT_BYTES) / grain.bytes()) as u32 | flag }
    }

    /// The bytes that it covers of an object that is long enough.
    pub fn reach(&self) -> Range<u64> {
        let bytes = if self.slot & SLICE_FLAG == 0 { BLOCK_BYTES } else { SLICE_BYTES };
        let start = u64::from(self.slot & !SLICE_FLAG) * bytes;
        start..start + bytes
    }

    pub(super) fn first_of(object: ObjectId) -> Self {
        Self { object, slot: 0 }
    }

    pub(super) fn is_first(&self) -> bool {
        self.slot == 0
    }

    pub(super) fn record_of(object: ObjectId) -> Self {
        Self { object, slot: RECORD_SLOT }
    }

    pub(super) fn is_record(&self) -> bool {
        self.slot == RECORD_SLOT
    }

    /// A record has the owner and the pins of its object's first block.
    pub(super) fn anchor(&self) -> Self {
        if self.is_record() { Self::first_of(self.object) } else { *self }
    }

    /// What decides its owner in a cluster. A slice goes with its block.
    pub fn place(&self) -> u64 {
        Self::at(self.object, Grain::Block, self.anchor().reach().start).spread()
    }

    pub(super) fn spread(&self) -> u64 {
        self.object.spread() ^ u64::from(self.slot).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub key: BlockKey,
    pub(super) version: Version,
    pub(super) len: u32,
}

impl Block {
    /// The block that holds `offset`, which must be within the object.
    pub fn at(object: ObjectId, info: &ObjectInfo, grain: Grain, offset: u64) -> Self {
        // An object within one slice is the same bytes in either grain, and is kept once.
        let key = BlockKey::at(object, if info.size <= SLICE_BYTES { Grain::Block } else { grain }, offset);
        let reach = key.reach();
        Self { key, version: info.version, len: reach.end.min(info.size).saturating_sub(reach.start) as u32 }
    }

    pub fn len(&self) -> u64 {
        self.len.into()
    }

    /// Its bytes' place in the object.
    pub fn range(&self) -> Range<u64> {
        let start = self.key.reach().start;
        start..start + self.len()
    }

    pub fn is_packed(&self) -> bool {
        self.len() <= MAX_PACKED_BYTES && self.key.anchor().is_first()
    }

    /// The most space that it takes when it comes in.
    pub fn cost(&self) -> u64 {
        if self.is_packed() { Self::packed_cost(self.len()) } else { Self::file_cost(self.len()) }
    }

    /// Whole pages, and a directory entry.
    pub fn file_cost(len: u64) -> u64 {
        stored_size(len, MAX_LABEL_BYTES).next_multiple_of(4096) + 256
    }

    pub fn packed_cost(len: u64) -> u64 {
        stored_size(len, ID_BYTES).next_multiple_of(if len <= SMALL_BYTES { 8 } else { 4096 }) + MAX_LINE_BYTES
    }

    pub fn grain(&self) -> Grain {
        if self.key.slot & SLICE_FLAG == 0 { Grain::Block } else { Grain::Slice }
    }

    /// Also stored inside the file, so that a file under the wrong name is found out.
    pub(super) fn id(&self) -> [u8; ID_BYTES] {
        let mut id = [0; ID_BYTES];
        id[..16].copy_from_slice(&self.key.object.0);
        id[16..20].copy_from_slice(&self.key.slot.to_be_bytes());
        id[20..].copy_from_slice(&self.version.0);
        id
    }

    pub(super) fn from_id(id: &[u8], len: u32) -> Option<Self> {
        let (object, rest) = id.split_first_chunk()?;
        let (slot, version) = rest.split_first_chunk()?;
        let key = BlockKey { object: ObjectId(*object), slot: u32::from_be_bytes(*slot) };
        Some(Self { key, version: Version(version.try_into().ok()?), len })
    }

    /// Says all that the index needs, so that a scan opens no file.
    pub fn file_name(&self) -> String {
        format!("{}-{}", hex::encode(self.id()), self.len)
    }

    pub fn from_file_name(name: &str) -> Option<Self> {
        let (digits, len) = name.split_once('-')?;
        let block = Self::from_id(&hex::decode(digits).ok()?, len.parse().ok()?)?;
        let reach = block.key.reach();
        // A file is deleted by the name that its block gives, so another spelling would stay for ever.
        (block.len() <= reach.end - reach.start && !block.key.is_record() && block.file_name() == name).then_some(block)
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, StatusCode};

    use super::*;
    use crate::s3::headers::HeadersExt;
    use crate::s3::target::Target;

    fn block(size: u64, grain: Grain, offset: u64) -> Block {
        let mut headers = HeaderMap::new();
        headers.set("etag", "\"abc\"");
        headers.set("content-length", size.to_string());
        let object = ObjectId::new(&"http://store:9000".parse().unwrap(), &Target::object("b", "k"));
        Block::at(object, &ObjectInfo::from_reply(StatusCode::OK, &headers).unwrap(), grain, offset)
    }

    #[test]
    fn the_last_block_ends_with_the_object() {
        assert_eq!(block(BLOCK_BYTES + 1, Grain::Block, BLOCK_BYTES - 1).range(), 0..BLOCK_BYTES);
        assert_eq!(block(BLOCK_BYTES + 1, Grain::Block, BLOCK_BYTES).range(), BLOCK_BYTES..BLOCK_BYTES + 1);
        assert_eq!(block(SLICE_BYTES + 9, Grain::Slice, SLICE_BYTES + 3).range(), SLICE_BYTES..SLICE_BYTES + 9);
        assert_eq!(block(100, Grain::Slice, 7), block(100, Grain::Block, 0));
    }

    /// A change here would orphan every cache on disk.
    #[test]
    fn a_file_name_keeps_its_form() {
        let name = "25e490483a0b524636f3e0be9ab33802000000017d756557c7cc48595976382aa3fd608d-5";
        let block = block(BLOCK_BYTES + 5, Grain::Block, BLOCK_BYTES);
        assert_eq!(block.file_name(), name);
        assert_eq!(Block::from_file_name(name), Some(block));
    }

    #[test]
    fn a_date_and_a_version_id_keep_their_place_in_the_name() {
        let stamp = serde_json::json!({ "last_modified": "Fri, 25 Dec 2026 09:15:00 GMT", "version_id": "v1" });
        let info = ObjectInfo::stamped("\"abc\"", BLOCK_BYTES + 5, &serde_json::from_value(stamp).unwrap()).unwrap();
        assert_eq!(hex::encode(info.version.0), "7d756557c7cc48598932bb35f3105309");
    }
}

//! The label in a block's file, which says whose bytes it holds.
//!
//! ```text
//! version 1: object (16) | slot (u32, big-endian) | object's version (16)
//! version 2: the same | 2 (u8) | the first 255 bytes of "BUCKET/KEY"
//! ```
//!
//! The name lets `evict` find the blocks of objects that no listing shows any more.

use crate::cache::block::{Block, ID_BYTES, MAX_LABEL_BYTES};
use crate::s3::{Prefix, Target};

const VERSION: u8 = 2;
const MAX_NAME_BYTES: usize = MAX_LABEL_BYTES - ID_BYTES - 1;

/// An object's name, as far as a label holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelName(pub(super) Box<[u8]>);

impl LabelName {
    pub fn of(object: &Target) -> Self {
        Self::new(&object.bucket, &object.key)
    }

    fn new(bucket: &str, key: &str) -> Self {
        Self(bucket.bytes().chain(*b"/").chain(key.bytes()).take(MAX_NAME_BYTES).collect())
    }

    /// `None` for version 1.
    pub(super) fn in_label(label: &[u8]) -> Option<Self> {
        Some(Self(label.get(ID_BYTES..)?.strip_prefix(&[VERSION])?.into()))
    }

    pub(super) fn label(&self, block: &Block) -> Vec<u8> {
        [&block.id()[..], &[VERSION], &self.0].concat()
    }

    /// Also true if what was cut off the name might put it there.
    pub(super) fn is_under(&self, prefix: &Prefix) -> bool {
        self.0.starts_with(&Self::of_prefix(prefix).0)
    }

    pub(super) fn of_prefix(prefix: &Prefix) -> Self {
        Self::new(&prefix.bucket, &prefix.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "25e490483a0b524636f3e0be9ab33802000000017d756557c7cc48595976382aa3fd608d";

    #[test]
    fn both_versions_keep_their_bytes() {
        let (block, name) =
            (Block::from_file_name(&format!("{ID}-5")).unwrap(), LabelName::of(&Target::object("b", "k")));
        assert_eq!(hex::encode(name.label(&block)), format!("{ID}02622f6b"));
        assert_eq!(LabelName::in_label(&name.label(&block)), Some(name));
        assert_eq!((hex::encode(block.id()).as_str(), LabelName::in_label(&block.id()[..])), (ID, None));
    }

    #[test]
    fn a_long_name_is_under_every_prefix_that_it_could_be_under() {
        let key = "k".repeat(1000);
        let is_under = |prefix: &str| LabelName::of(&Target::object("b", &key)).is_under(&prefix.parse().unwrap());
        assert!(is_under("s3://b") && is_under("s3://b/kk") && is_under(&format!("s3://b/{key}")));
        assert!(!is_under("s3://bb") && !is_under("s3://b/kx"));
    }
}

//! The two files of a segment. `NAME.data` holds entries, each in the form of a checked file whose label is the block's
//! id. `NAME.index` lists them, so that a start and `evict` read no data. Its numbers are big-endian.
//!
//! ```text
//! "NEARSEGM" | version (u32) | lines
//! line: CRC-32C of the rest (u32) | name length (u8) | offset (u32) | data length (u32) | id (36) | "BUCKET/KEY"
//! ```
//!
//! An entry of over 32 KiB has its pages to itself. When an entry dies, the id and the name in its line become zeroes.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::cache::block::{Block, ID_BYTES, MAX_PACKED_BYTES, SMALL_BYTES};
use crate::disk::{checksum, stored_size};

pub const HEAD: &[u8] = b"NEARSEGM\0\0\0\x01";
/// No entry begins beyond this.
pub const MAX_SEGMENT_BYTES: u64 = 32 << 20;
pub const PAGE_BYTES: u64 = 4096;
pub const ALIGNMENT: u64 = 8;
const FIXED_BYTES: usize = 13 + ID_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line<'a> {
    pub offset: u32,
    pub len: u32,
    /// `None` for a dead entry.
    pub block: Option<Block>,
    pub name: &'a [u8],
}

impl Line<'_> {
    /// Its entry's place in the data file.
    pub fn extent(&self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + stored_size(self.len.into(), ID_BYTES)
    }

    /// Whether its bytes never leave by `splice`, and so may be overwritten.
    pub fn is_small(&self) -> bool {
        u64::from(self.len) <= SMALL_BYTES
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(FIXED_BYTES + self.name.len());
        bytes.put_u32(0);
        bytes.put_u8(self.name.len() as u8);
        bytes.put_u32(self.offset);
        bytes.put_u32(self.len);
        match self.block {
            Some(block) => bytes.extend(block.id().iter().chain(self.name)),
            None => bytes.put_bytes(0, ID_BYTES + self.name.len()),
        }
        let sum = checksum(&bytes[4..]);
        bytes[..4].copy_from_slice(&sum.to_be_bytes());
        bytes
    }
}

fn decode(mut bytes: &[u8]) -> Option<Line<'_>> {
    (bytes.get_u32() == checksum(bytes)).then_some(())?;
    let (_, offset, len) = (bytes.get_u8(), bytes.get_u32(), bytes.get_u32());
    let (id, name) = bytes.split_at(ID_BYTES);
    let line = Line { offset, len, block: Block::from_id(id, len).filter(|_| id != [0; ID_BYTES]), name };
    let is_possible = (1..=MAX_PACKED_BYTES).contains(&len.into())
        && line.extent().start < MAX_SEGMENT_BYTES
        && line.extent().start.is_multiple_of(if line.is_small() { ALIGNMENT } else { PAGE_BYTES })
        && line.block.is_none_or(|block| block.is_packed());
    is_possible.then_some(line)
}

/// Each line of an index file, with where it begins. What is damaged or torn gives `None`.
pub fn lines(file: &[u8]) -> impl Iterator<Item = Option<(usize, Line<'_>)>> {
    let rest = file.strip_prefix(HEAD);
    rest.is_none().then_some(None).into_iter().chain(lines_from(HEAD.len(), rest.unwrap_or_default()))
}

/// The same for a part of the file that begins with a line, at `base`.
pub fn lines_from(base: usize, part: &[u8]) -> impl Iterator<Item = Option<(usize, Line<'_>)>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (start, rest) = (base + at, part.get(at..).filter(|rest| !rest.is_empty())?);
        let len = FIXED_BYTES + usize::from(rest.get(4).copied().unwrap_or(0));
        at += len;
        Some(rest.get(..len).and_then(decode).map(|line| (start, line)))
    })
}

/// Of the start and the end of an entry with this much data.
pub fn alignment_for(len: u64) -> u64 {
    if len <= SMALL_BYTES { ALIGNMENT } else { PAGE_BYTES.max(rustix::param::page_size() as u64) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::entry;

    const ID: &str = "25e490483a0b524636f3e0be9ab33802000000007d756557c7cc48595976382aa3fd608d";
    const INDEX: &str = "4e4541525345474d00000001 f921ece3 03 00000008 00000002 ID 622f6b";
    const DEAD: &str = "be26fbf9 03 00000008 00000002";
    const ENTRY: &str = "6869 c2d99df5 ID 0200000000000000 24000000 01000000 4e45415253494445 98ec3dbf";

    fn bytes(text: &str) -> Vec<u8> {
        hex::decode(text.replace("ID", ID).replace(' ', "")).unwrap()
    }

    fn line() -> Line<'static> {
        Line { offset: 8, len: 2, block: Block::from_file_name(&format!("{ID}-2")), name: b"b/k" }
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        assert_eq!([HEAD, &line().encode()].concat(), bytes(INDEX));
        assert_eq!(lines(&bytes(INDEX)).collect::<Vec<_>>(), [Some((HEAD.len(), line()))]);
        assert_eq!(Line { block: None, ..line() }.encode(), [bytes(DEAD), vec![0; ID_BYTES + 3]].concat());
        assert_eq!(entry::encode(&["hi"], &line().block.unwrap().id()), bytes(ENTRY));
    }

    #[test]
    fn a_torn_or_damaged_line_is_found_and_costs_no_line_before_it() {
        let whole = [bytes(INDEX), line().encode()].concat();
        for at in bytes(INDEX).len()..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            for file in [&damaged[..], &whole[..at + 1]].into_iter().filter(|file| *file != whole) {
                let found: Vec<_> = lines(file).collect();
                assert!(found[0].is_some() && found.len() > 1 && found[1..].iter().all(Option::is_none), "{at}");
            }
        }
    }
}

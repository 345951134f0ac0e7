//! The stored form of a checked file. All numbers are little-endian.
//!
//! ```text
//! data | CRC-32C of each 64 KiB (u32) | label | data length (u64) | label length (u32) | version (u32) | "NEARSIDE" | CRC-32C
//! ```
//!
//! The last CRC covers everything after the data. The data comes first so that its pages line up with the file's, and
//! so that `head -c` recovers it. The label says whose data it is; what it holds is up to the file's owner.

use bytes::{Buf, BufMut};

pub const CHUNK_BYTES: u64 = 64 << 10;
pub const FOOTER_BYTES: usize = 28;
const MAX_LABEL_BYTES: u32 = 64 << 10;
const MAGIC: &[u8; 8] = b"NEARSIDE";
const VERSION: u32 = 1;

/// Where the chunk begins that shares a page with the trailer, and so comes into the page cache with it.
pub fn last_chunk(data_len: u64) -> u64 {
    data_len / CHUNK_BYTES * CHUNK_BYTES
}

pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The size of a file with this much data and label.
pub fn stored_size(data_len: u64, label_len: usize) -> u64 {
    data_len + 4 * data_len.div_ceil(CHUNK_BYTES) + (label_len + FOOTER_BYTES) as u64
}

/// How many bytes follow the data in a file of `file_len`. `None` if no trailer has that length.
pub fn trailer_len(data_len: u64, file_len: u64) -> Option<usize> {
    let possible = stored_size(data_len, 0)..=stored_size(data_len, MAX_LABEL_BYTES as usize);
    possible.contains(&file_len).then(|| (file_len - data_len) as usize)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Trailer {
    pub data_len: u64,
    pub sums: Vec<u32>,
    pub label: Vec<u8>,
}

impl Trailer {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes: Vec<u8> = self.sums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
        bytes.put_slice(&self.label);
        bytes.put_u64_le(self.data_len);
        bytes.put_u32_le(self.label.len() as u32);
        bytes.put_u32_le(VERSION);
        bytes.put_slice(MAGIC);
        bytes.put_u32_le(checksum(&bytes));
        bytes
    }

    /// The length of the data, from the last bytes of a file of `file_len`.
    pub fn data_len(tail: &[u8], file_len: u64) -> Result<u64, &'static str> {
        let mut footer = &tail.last_chunk::<FOOTER_BYTES>().ok_or("it is too short")?[..];
        let (data_len, label_len, version) = (footer.get_u64_le(), footer.get_u32_le(), footer.get_u32_le());
        if !footer.starts_with(MAGIC) {
            Err("its trailer is missing")
        } else if version != VERSION {
            Err("its format version is unknown")
        } else if data_len > file_len
            || label_len > MAX_LABEL_BYTES
            || stored_size(data_len, label_len as usize) != file_len
        {
            Err("its length is wrong")
        } else {
            Ok(data_len)
        }
    }

    /// `bytes` is all that follows the data.
    pub fn decode(bytes: &[u8], file_len: u64) -> Result<Self, &'static str> {
        let data_len = Self::data_len(bytes, file_len)?;
        let (covered, sum) = bytes.split_last_chunk().ok_or("it is too short")?;
        if bytes.len() as u64 != file_len - data_len || checksum(covered) != u32::from_le_bytes(*sum) {
            return Err("its trailer fails its checksum");
        }
        let (sums, label) = bytes[..bytes.len() - FOOTER_BYTES].split_at(4 * data_len.div_ceil(CHUNK_BYTES) as usize);
        Ok(Self {
            data_len,
            sums: sums.as_chunks().0.iter().map(|&sum| u32::from_le_bytes(sum)).collect(),
            label: label.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "839206e3 6b6579 0900000000000000 03000000 01000000 4e45415253494445 116f8160";

    #[test]
    fn version_1_keeps_its_bytes() {
        let trailer = Trailer { data_len: 9, sums: vec![checksum(b"123456789")], label: b"key".to_vec() };
        let stored = hex::decode(VERSION_1.replace(' ', "")).unwrap();
        assert_eq!(hex::encode(trailer.encode()), hex::encode(&stored));
        assert_eq!(Trailer::decode(&stored, stored_size(9, 3)), Ok(trailer));
    }

    #[test]
    fn damage_to_any_byte_is_found() {
        let stored = hex::decode(VERSION_1.replace(' ', "")).unwrap();
        for at in 0..stored.len() {
            let mut damaged = stored.clone();
            damaged[at] ^= 0x80;
            assert!(Trailer::decode(&damaged, stored_size(9, 3)).is_err());
            assert!(Trailer::decode(&stored[..at], 9 + at as u64).is_err());
        }
    }
}

//! The bytes of a cached block.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::disk::{CheckedFile, FileError};
use crate::net::Segment;

#[derive(Clone)]
pub enum Data {
    Memory(Bytes),
    /// The start of a block that is on its way into a segment.
    Pieces(Arc<[Bytes]>),
    File(Arc<CheckedFile>),
}

impl Data {
    /// All or the first part of `range`, which counts from the start of the block.
    pub async fn segment(&self, range: Range<u64>) -> Result<Segment, FileError> {
        let (start, end) = (range.start as usize, range.end as usize);
        match self {
            Self::Memory(bytes) => Ok(Segment::Memory(bytes.slice(start..end))),
            Self::Pieces(pieces) => {
                let mut passed = 0;
                for piece in pieces.iter() {
                    if start < passed + piece.len() {
                        return Ok(Segment::Memory(piece.slice(start - passed..piece.len().min(end - passed))));
                    }
                    passed += piece.len();
                }
                Err(FileError::Missing)
            }
            Self::File(file) => file.span(range).await.map(Segment::File),
        }
    }

    pub async fn into_bytes(self) -> Result<Bytes, FileError> {
        match self {
            Self::Memory(bytes) => Ok(bytes),
            Self::Pieces(pieces) => Ok(pieces.concat().into()),
            Self::File(file) => file.read(0..file.len()).await,
        }
    }
}

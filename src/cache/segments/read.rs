//! Reading a packed block.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::cache::block::{Block, ID_BYTES, SMALL_BYTES};
use crate::cache::data::Data;
use crate::cache::eviction::Unit;
use crate::cache::segments::file::SegmentFile;
use crate::cache::segments::index::Packed;
use crate::cache::segments::store::{DATA, SegmentStore};
use crate::cache::segments::table::Location;
use crate::disk::{CheckedFile, Entry, FileError, Span, TrustedFile};
use crate::telemetry::metrics;

/// An entry may be moved while it is read.
const MAX_TRIES: usize = 3;

fn entry_in(source: Arc<TrustedFile>, location: Location) -> Entry {
    Entry { source, offset: location.offset(), len: location.len(), label_len: ID_BYTES }
}

impl SegmentStore {
    /// Notes a use. `None` also if its segment is not open.
    fn open_entry(&self, block: &Block) -> Option<Entry> {
        let entry = self.index.touch_packed(block, |segment, at| Some(entry_in(segment.open.read().clone()?, at)))?;
        entry.filter(|_| self.disk.is_healthy())
    }

    /// A small block, if the kernel has it in memory.
    pub fn read_resident(&self, block: &Block) -> Option<Bytes> {
        self.open_entry(block)?.read_resident(&block.id())
    }

    /// A range of a large block, if that is checked and in the page cache.
    pub fn trusted_span(&self, block: &Block, range: Range<u64>) -> Option<Span> {
        self.open_entry(block)?.trusted_span(&block.id(), range)
    }

    /// A large block that has just been appended here. It is no use.
    pub fn open_resident(&self, block: &Block, location: Location) -> Option<Arc<CheckedFile>> {
        let source = self.index.segments.get(location.segment())?.open.read().clone()?;
        entry_in(source, location).open_resident(&block.id())
    }

    pub async fn find(self: &Arc<Self>, block: &Block) -> Option<Data> {
        for _ in 0..MAX_TRIES {
            let packed = self.index.touch_packed(block, |it, location| Packed { segment: it.clone(), location })?;
            match self.read(&packed, block).await {
                Ok(data) => return Some(data),
                Err(error) if !error.is_lasting() => return None,
                Err(error) if self.index.remove_at(&packed, &block.key) => {
                    self.note_dropped(&packed.segment, &error);
                    return None;
                }
                Err(_) => {}
            }
        }
        None
    }

    async fn read(self: &Arc<Self>, packed: &Packed, block: &Block) -> Result<Data, FileError> {
        let (open, id) = (packed.segment.open.read().clone(), block.id());
        let source = match open {
            Some(source) => source,
            None => {
                let (store, segment) = (self.clone(), packed.segment.clone());
                self.disk.run(move || store.open_segment(&segment)).await?
            }
        };
        let entry = entry_in(source, packed.location);
        if block.len() <= SMALL_BYTES {
            return Ok(Data::Memory(if let Some(it) = entry.read_resident(&id) {
                it
            } else {
                entry.read(&id).await?
            }));
        }
        Ok(Data::File(if let Some(file) = entry.open_resident(&id) { file } else { entry.open(&id).await? }))
    }

    /// Blocks on the disk.
    fn open_segment(&self, segment: &SegmentFile) -> io::Result<Arc<TrustedFile>> {
        if let Some(source) = segment.open.read().clone() {
            return Ok(source);
        }
        let opened = self.open_data(segment.name, &mut File::options())?;
        let source = segment.open.write().get_or_insert(opened).clone();
        self.index.note_opened(Unit::Segment(segment.number));
        Ok(source)
    }

    /// The entry's checked data, and the block that its label names. It blocks on the disk.
    pub fn read_blocking(&self, packed: &Packed) -> Result<(Block, Vec<u8>), FileError> {
        let (data, label) = entry_in(self.open_segment(&packed.segment)?, packed.location).read_blocking()?;
        Ok((Block::from_id(&label, data.len() as u32).ok_or(FileError::Damaged("its label is wrong"))?, data))
    }

    pub(super) fn note_dropped(&self, segment: &SegmentFile, error: &FileError) {
        if !matches!(error, FileError::Missing) {
            metrics::DAMAGED_BLOCKS.inc();
            tracing::warn!(file = %self.path_of(segment.name, DATA).display(), %error, "dropping a block");
        }
    }

    /// Drops a block whose bytes could not be read after it was found.
    pub fn reject(&self, block: &Block, error: &FileError) {
        if let Some(packed) = self.index.locate(block.key.object, |entry| entry.location_of(block))
            && self.index.remove_at(&packed, &block.key)
        {
            self.note_dropped(&packed.segment, error);
        }
    }
}

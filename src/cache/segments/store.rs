//! A folder's segments, and how entries are appended to them.
//!
//! Entries that will die together are kept together: there is an open segment for each tier, for small and for large
//! entries, and for new and for moved ones. Nothing is synced. After a power cut a torn entry fails its checks.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::cache::block::{Block, ID_BYTES, MAX_PACKED_BYTES, SMALL_BYTES};
use crate::cache::eviction::{Tick, Tier, Unit};
use crate::cache::index::Index;
use crate::cache::segments::file::{SegmentFile, State};
use crate::cache::segments::format::{HEAD, Line, MAX_SEGMENT_BYTES, PAGE_BYTES, alignment_for};
use crate::cache::segments::table::Location;
use crate::clock;
use crate::disk::{Disk, Entry, FileError, TrustedFile, entry, stored_size};

pub const FOLDER: &str = "segments";
pub const DATA: &str = "data";
pub const INDEX: &str = "index";

pub enum Arrival<'a> {
    /// With the bytes that are reserved for it, which become 0 once it has taken their place.
    Fetched(&'a mut u64),
    /// A copy, which counts as last used at this time.
    Moved(Tick),
}

struct OpenSegment {
    segment: Arc<SegmentFile>,
    data: Arc<TrustedFile>,
    index: File,
    /// See `State::earlier`.
    samples: Vec<Tick>,
}

pub struct SegmentStore {
    pub(super) dir: PathBuf,
    pub(super) disk: Arc<Disk>,
    pub(super) index: Arc<Index>,
    open: [Mutex<Option<OpenSegment>>; 16],
    pub(super) last_name: AtomicU64,
    pub(super) moves: AtomicU64,
    /// Held by whoever works on the backlog.
    pub(super) cleaning: Mutex<()>,
    /// Told each time that a segment's files are gone.
    pub reclaimed: Notify,
}

impl SegmentStore {
    pub fn new(cache_dir: &Path, disk: &Arc<Disk>, index: &Arc<Index>) -> Self {
        let (open, last_name, moves, cleaning, reclaimed) = Default::default();
        let (dir, disk, index) = (cache_dir.join(FOLDER), disk.clone(), index.clone());
        Self { dir, disk, index, open, last_name, moves, cleaning, reclaimed }
    }

    pub(super) fn path_of(&self, name: u64, extension: &str) -> PathBuf {
        self.dir.join(format!("{name:016x}.{extension}"))
    }

    /// An update of the access time would make a reader wait for the file system's journal.
    pub(super) fn open_data(&self, name: u64, options: &mut std::fs::OpenOptions) -> io::Result<Arc<TrustedFile>> {
        let file = options.read(true).mode(0o600).custom_flags(libc::O_NOATIME).open(self.path_of(name, DATA))?;
        let file = TrustedFile::new(&self.disk, Arc::new(file), MAX_SEGMENT_BYTES + MAX_PACKED_BYTES, PAGE_BYTES);
        file.finalize();
        Ok(file)
    }

    /// Blocks on the disk. `list` must list the entry or discard it, and runs before the segment can be cleaned.
    pub fn append<T>(
        &self,
        (block, name): (&Block, &[u8]),
        pieces: &[impl AsRef<[u8]>],
        tier: Tier,
        arrival: Arrival<'_>,
        list: impl FnOnce(Location) -> T,
    ) -> io::Result<T> {
        let (mut bytes, is_small) = (entry::encode(pieces, &block.id()), block.len() <= SMALL_BYTES);
        // Or the next append could have the file system read the last page, unchecked, to fill it up.
        bytes.resize(bytes.len().next_multiple_of(alignment_for(block.len()) as usize), 0);
        let last_use = if let Arrival::Moved(last_use) = arrival { last_use } else { self.index.now() };
        let class = 4 * tier as usize + 2 * usize::from(matches!(arrival, Arrival::Moved(_))) + usize::from(is_small);
        let mut slot = self.open[class].lock();
        let open = match slot.take().filter(|open| self.has_room(open, block)) {
            Some(open) => slot.insert(open),
            None => slot.insert(self.create(tier, last_use)?),
        };
        let (data_len, index_len) = {
            let state = open.segment.state.lock();
            (state.data_len, state.index_len)
        };
        let offset = data_len;
        let entry = Entry { source: open.data.clone(), offset, len: block.len(), label_len: ID_BYTES };
        let line = Line { offset: offset as u32, len: block.len, block: Some(*block), name }.encode();
        if let Err(error) = entry.write(&bytes).and_then(|()| open.index.write_all_at(&line, index_len)) {
            if open.index.set_len(index_len).and(open.data.file.set_len(data_len)).is_err() || data_len == 0 {
                open.segment.state.lock().takes_entries = false;
                self.index.ask_for_rewrite(&open.segment);
            }
            return Err(error);
        }
        open.segment.last_use.fetch_max(last_use, Relaxed);
        self.index.change(|order| {
            let mut last_move = None;
            match arrival {
                Arrival::Fetched(reserved) => {
                    order.reserved -= std::mem::take(reserved);
                    if let Some(sample) = self.index.note_miss(order, block) {
                        open.samples.insert(open.samples.partition_point(|other| *other < sample), sample);
                    }
                }
                Arrival::Moved(_) => last_move = Some(self.moves.fetch_add(1, Relaxed) + 1),
            }
            self.index.grow(order, &open.segment, |state| {
                (state.data_len, state.index_len) = (offset + bytes.len() as u64, index_len + line.len() as u64);
                state.note_line(offset as u32, index_len as u32);
                state.written += block.cost();
                state.earlier = open.samples.get(open.samples.len() / 2).copied().unwrap_or(0);
                state.last_move = last_move.unwrap_or(state.last_move);
            });
        });
        Ok(list(Location::new(open.segment.number, offset as u32, block.len)))
    }

    fn has_room(&self, open: &OpenSegment, block: &Block) -> bool {
        let state = open.segment.state.lock();
        let end = state.data_len + stored_size(block.len(), ID_BYTES);
        let takes_it = state.takes_entries && end + state.index_len <= self.index.segment_bytes;
        drop(state);
        // Somebody may have deleted the folder.
        takes_it && open.data.file.metadata().is_ok_and(|file| file.nlink() > 0)
    }

    fn create(&self, tier: Tier, last_use: Tick) -> io::Result<OpenSegment> {
        self.last_name
            .fetch_max(clock::micros(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()), Relaxed);
        let name = self.last_name.fetch_add(1, Relaxed).wrapping_add(1);
        let create = || {
            let data = self.open_data(name, File::options().write(true).create_new(true))?;
            let index = File::options().write(true).create_new(true).mode(0o600).open(self.path_of(name, INDEX))?;
            index.write_all_at(HEAD, 0)?;
            let state = State { index_len: HEAD.len() as u64, takes_entries: true, ..State::default() };
            let segment = self.index.add_segment(name, state, tier, last_use);
            let segment = segment.ok_or_else(|| io::Error::other("the folder has too many segments"))?;
            *segment.open.write() = Some(data.clone());
            self.index.note_opened(Unit::Segment(segment.number));
            Ok(OpenSegment { segment, data, index, samples: Vec::new() })
        };
        create().inspect_err(|_| drop(self.remove_files(name)))
    }

    /// When it returns, the segment has all the entries that it will ever have.
    pub(super) fn close(&self, segment: &Arc<SegmentFile>) {
        for slot in &self.open {
            slot.lock().take_if(|open| Arc::ptr_eq(&open.segment, segment));
        }
    }

    /// Empty if it is gone or cannot be read for good.
    pub(super) fn read_index(&self, name: u64) -> io::Result<Vec<u8>> {
        match std::fs::read(self.path_of(name, INDEX)).map_err(FileError::from) {
            Err(error) if !error.is_lasting() => Err(io::Error::other(error)),
            read => Ok(read.unwrap_or_default()),
        }
    }

    pub(super) fn remove_files(&self, name: u64) -> io::Result<()> {
        let remove = |extension| match std::fs::remove_file(self.path_of(name, extension)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        remove(INDEX).and(remove(DATA))
    }
}

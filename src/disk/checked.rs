//! A file whose bytes are checked as they come off the disk, and may then leave by `splice`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::disk::engine::{Disk, SCRATCH_BYTES};
use crate::disk::pages;
use crate::disk::pipe::Pages;
use crate::disk::trailer::{CHUNK_BYTES, Trailer, checksum, trailer_len};
use crate::disk::trust::TrustedFile;

pub const MAX_SPAN_BYTES: u64 = 8 << 20;
/// The reads that one check has in flight.
const CHECK_DEPTH: usize = 8;
/// How long a span that waits for a slow client goes without a new look at the page cache.
const SPAN_TRUST: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("the file is missing")]
    Missing,
    #[error("the file is damaged: {0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Io(io::Error),
}

impl FileError {
    /// Whether another try would fare no better.
    pub fn is_lasting(&self) -> bool {
        !matches!(self, Self::Io(error) if error.raw_os_error() != Some(libc::EIO))
    }
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::UnexpectedEof => Self::Damaged("it is too short"),
            _ => Self::Io(error),
        }
    }
}

/// A whole file, or an entry of a larger one.
pub struct CheckedFile {
    pub(super) source: Arc<TrustedFile>,
    /// Where its data begins in `source`.
    base: u64,
    len: u64,
    pub(super) sums: Box<[AtomicU32]>,
}

impl CheckedFile {
    pub(super) fn new(disk: &Arc<Disk>, file: Arc<File>, len: u64, sums: impl Iterator<Item = u32>) -> Arc<Self> {
        Self::within(TrustedFile::new(disk, file, len, CHUNK_BYTES), 0, len, sums)
    }

    pub(super) fn within(source: Arc<TrustedFile>, base: u64, len: u64, sums: impl Iterator<Item = u32>) -> Arc<Self> {
        Arc::new(Self { source, base, len, sums: sums.map(AtomicU32::new).collect() })
    }

    /// Opens a file that must hold `len` bytes of data under a label that `is_own` accepts.
    pub async fn open(
        disk: &Arc<Disk>,
        path: PathBuf,
        len: u64,
        is_own: impl FnOnce(&[u8]) -> bool,
    ) -> Result<Arc<Self>, FileError> {
        let (file, file_len) = disk
            .run(move || {
                let file = File::open(path)?;
                let file_len = file.metadata()?.len();
                Ok((Arc::new(file), file_len))
            })
            .await?;
        let trailer_len = trailer_len(len, file_len).ok_or(FileError::Damaged("its length is wrong"))?;
        let bytes = disk.read(&file, len, vec![0; trailer_len], trailer_len).await?;
        let trailer = Trailer::decode(&bytes, file_len).map_err(FileError::Damaged)?;
        if trailer.data_len != len || !is_own(&trailer.label) {
            return Err(FileError::Damaged("it holds something else"));
        }
        let file = Self::new(disk, file, len, trailer.sums.into_iter());
        file.finalize();
        Ok(file)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn finalize(&self) {
        self.source.finalize();
    }

    pub async fn sync(&self) -> io::Result<()> {
        self.source.disk.sync(&self.source.file).await
    }

    /// Makes sure that `range`, of at most `MAX_SPAN_BYTES`, is checked and in the page cache.
    pub async fn span(self: &Arc<Self>, range: Range<u64>) -> Result<Span, FileError> {
        // Trust counts from before the look, as the look itself may be held up for any time.
        let trusted_at = Instant::now();
        if !self.is_trusted(&range) {
            let step = SCRATCH_BYTES as u64;
            let whole = self.whole_chunks(&range);
            let parts = (whole.start..whole.end).step_by(SCRATCH_BYTES).map(|start| start..whole.end.min(start + step));
            let checks = stream::iter(parts).map(|part| self.check(part)).buffer_unordered(CHECK_DEPTH);
            Box::pin(checks.try_collect::<()>()).await?;
        }
        Ok(Span { file: self.clone(), range, trusted_at })
    }

    /// The same if there is nothing to do.
    pub fn trusted_span(self: Arc<Self>, range: Range<u64>) -> Option<Span> {
        let trusted_at = Instant::now();
        self.is_trusted(&range).then(|| Span { file: self, range, trusted_at })
    }

    /// The same for a caller who found the range resident after `trusted_at`.
    pub(super) fn resident_span(self: Arc<Self>, range: Range<u64>, trusted_at: Instant) -> Option<Span> {
        (self.source.is_unchanged() && self.is_marked(&range)).then(|| Span { file: self, range, trusted_at })
    }

    /// Reads `range` into memory and checks it there.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes, FileError> {
        let whole = self.whole_chunks(&range);
        let buffer = match self.read_trusted(&whole) {
            Some(buffer) => buffer,
            None => self.read_and_check(&whole, vec![0; (whole.end - whole.start) as usize]).await?,
        };
        Ok(Bytes::from(buffer).slice((range.start - whole.start) as usize..(range.end - whole.start) as usize))
    }

    /// Saves the way to the disk's thread and back. The bytes are checked all the same.
    fn read_trusted(&self, whole: &Range<u64>) -> Option<Vec<u8>> {
        let stamp = self.source.stamp();
        (whole.end - whole.start <= SCRATCH_BYTES as u64 && self.is_trusted(whole)).then_some(())?;
        let buffer = self.source.read_resident(self.base + whole.start..self.base + whole.end)?;
        self.check_read(whole.start, &buffer, stamp).ok().map(|()| buffer)
    }

    /// Checks `range` again, if that takes no wait for the disk.
    fn check_resident(&self, range: &Range<u64>) -> bool {
        let (whole, stamp) = (self.whole_chunks(range), self.source.stamp());
        self.starts_of(&whole).for_each(|start| self.source.mark(start, false));
        let bytes = self.source.read_resident(self.base + whole.start..self.base + whole.end);
        bytes.is_some_and(|bytes| self.check_read(whole.start, &bytes, stamp).is_ok())
    }

    async fn check(&self, part: Range<u64>) -> Result<(), FileError> {
        if self.is_trusted(&part) {
            return Ok(());
        }
        let (buffer, _slot) = self.source.disk.borrow_scratch().await?;
        self.source.disk.return_scratch(self.read_and_check(&part, buffer).await?);
        Ok(())
    }

    async fn read_and_check(&self, whole: &Range<u64>, buffer: Vec<u8>) -> Result<Vec<u8>, FileError> {
        let (source, len) = (&self.source, (whole.end - whole.start) as usize);
        // The read makes the pages resident before they are checked, and nobody may trust them in between.
        self.starts_of(whole).for_each(|start| source.mark(start, false));
        let stamp = source.stamp();
        let buffer = source.disk.read(&source.file, self.base + whole.start, buffer, len).await?;
        self.check_read(whole.start, &buffer[..len], stamp)?;
        Ok(buffer)
    }

    /// `bytes` are whole chunks from `start`, read while the file had this stamp.
    pub(super) fn check_read(&self, start: u64, bytes: &[u8], stamp: u64) -> Result<(), FileError> {
        let whole = start..start + bytes.len() as u64;
        let chunks = self.sums_of(&whole).iter().zip(bytes.chunks(CHUNK_BYTES as usize));
        for (start, (sum, bytes)) in self.starts_of(&whole).zip(chunks) {
            if checksum(bytes) != sum.load(SeqCst) && !crate::faults::is_on("mutant_no_checksum") {
                return Err(FileError::Damaged("its data fails its checksum"));
            }
            self.source.mark(start, self.source.stamp() == stamp);
        }
        Ok(())
    }

    fn is_trusted(&self, range: &Range<u64>) -> bool {
        // In this order, as a check clears the marks before it brings pages in.
        self.source.is_unchanged()
            && pages::are_resident(&self.source.file, &(self.base + range.start..self.base + range.end))
            && self.is_marked(range)
    }

    fn is_marked(&self, range: &Range<u64>) -> bool {
        self.starts_of(range).all(|start| self.source.is_marked(start))
    }

    /// Where the chunks that `range` touches begin in the source.
    fn starts_of(&self, range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
        (self.base + self.whole_chunks(range).start..self.base + range.end).step_by(CHUNK_BYTES as usize)
    }

    fn whole_chunks(&self, range: &Range<u64>) -> Range<u64> {
        range.start / CHUNK_BYTES * CHUNK_BYTES..range.end.next_multiple_of(CHUNK_BYTES).min(self.len)
    }

    fn sums_of(&self, range: &Range<u64>) -> &[AtomicU32] {
        &self.sums[(range.start / CHUNK_BYTES) as usize..range.end.div_ceil(CHUNK_BYTES) as usize]
    }
}

/// A range of a file that was checked and resident a moment ago.
#[derive(Clone)]
pub struct Span {
    file: Arc<CheckedFile>,
    range: Range<u64>,
    trusted_at: Instant,
}

impl Span {
    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// Checked pages with up to `limit` bytes after the first `sent`. `None` if they have left the page cache or the file
    /// has changed; then use `read`.
    pub fn pages(&mut self, sent: usize, limit: usize) -> Option<Pages> {
        let (file, start, now) = (&self.file, self.range.start + sent as u64, Instant::now());
        if now - self.trusted_at > SPAN_TRUST {
            self.trusted_at = file.is_trusted(&(start..self.range.end)).then_some(now)?;
        }
        let pages = Pages::take(&file.source.file, file.base + start, limit)?;
        let taken = start..start + pages.len as u64;
        // The kernel may have dropped some since the last look, and they came back for this thread or for another.
        ((pages.were_resident && file.is_marked(&taken)) || file.check_resident(&taken)).then_some(pages)
    }

    /// The length and the stored checksums of the whole chunks that directly follow the first `sent` bytes, if any do.
    pub fn whole_chunks(&self, sent: usize) -> Option<(usize, Vec<u32>)> {
        let (start, end) = (self.range.start + sent as u64, self.range.end);
        let whole = start..if end == self.file.len { end } else { end / CHUNK_BYTES * CHUNK_BYTES };
        (start.is_multiple_of(CHUNK_BYTES) && !whole.is_empty()).then(|| {
            let sums = self.file.sums_of(&whole).iter().map(|sum| sum.load(SeqCst));
            ((whole.end - whole.start) as usize, sums.collect())
        })
    }

    /// Up to `limit` checked bytes after the first `sent`.
    pub async fn read(self, sent: usize, limit: usize) -> Result<Bytes, FileError> {
        let start = self.range.start + sent as u64;
        self.file.read(start..self.range.end.min(start / CHUNK_BYTES * CHUNK_BYTES + limit as u64)).await
    }
}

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
use crate::disk::marks::Reading;
use crate::disk::pages;
use crate::disk::pipe::{PIPE_BYTES, Pages};
use crate::disk::trailer::{CHUNK_BYTES, Trailer, checksum, last_chunk, trailer_len};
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
        let source = TrustedFile::new(disk, file, len, CHUNK_BYTES);
        let reading = Arc::new(source.marks.begin_read(last_chunk(len)..file_len));
        let bytes = disk.read_holding(&source.file, len, vec![0; trailer_len], trailer_len, reading).await?;
        let trailer = Trailer::decode(&bytes, file_len).map_err(FileError::Damaged)?;
        if trailer.data_len != len || !is_own(&trailer.label) {
            return Err(FileError::Damaged("it holds something else"));
        }
        let file = Self::within(source, 0, len, trailer.sums.into_iter());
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

    /// As `span` for all of it, but it also checks pages that a borrower or another reader may be bringing in.
    pub async fn check_all(self: &Arc<Self>) -> Result<(), FileError> {
        let (marks, chunks) = (&self.source.marks, self.in_source(&(0..self.len)));
        if !marks.vouch_for(&chunks) {
            marks.clear(&chunks);
        }
        self.span(0..self.len).await.map(drop)
    }

    /// While the result lives, another process may read `descriptor`, so each send checks its pages anew. `None` if
    /// that is of another file.
    pub fn lend(&self, descriptor: &File) -> Option<Reading> {
        let marks = &self.source.marks;
        marks.are_of(descriptor).then(|| marks.begin_read(self.in_source(&(0..self.len))))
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
        (whole.end - whole.start <= SCRATCH_BYTES as u64 && self.is_trusted(whole))
            .then(|| self.read_resident(whole))?
    }

    /// Reads and checks the chunks that `range` touches, if that takes no wait for the disk.
    fn read_resident(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let (chunks, stamp) = (self.in_source(range), self.source.stamp());
        let reading = self.source.marks.begin_read(chunks.clone());
        let bytes = self.source.read_resident(chunks)?;
        self.check_read(&reading, self.whole_chunks(range).start, &bytes, stamp).ok().map(|()| bytes)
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
        let stamp = self.source.stamp();
        let (buffer, reading) = self.source.read(self.in_source(whole), buffer).await?;
        self.check_read(&reading, whole.start, &buffer[..(whole.end - whole.start) as usize], stamp)?;
        Ok(buffer)
    }

    /// `bytes` are all the chunks of `reading`, from `start`, read while the file had this stamp.
    pub(super) fn check_read(&self, reading: &Reading, start: u64, bytes: &[u8], stamp: u64) -> Result<(), FileError> {
        let sums = self.sums_of(&(start..start + bytes.len() as u64)).iter().map(|sum| sum.load(SeqCst));
        if !bytes.chunks(CHUNK_BYTES as usize).map(checksum).eq(sums) && !crate::faults::is_on("mutant_no_checksum") {
            return Err(FileError::Damaged("its data fails its checksum"));
        }
        if self.source.stamp() == stamp {
            reading.note_checked();
        }
        Ok(())
    }

    /// Whether a check can be saved. `Span::pages` has the last word.
    fn is_trusted(&self, range: &Range<u64>) -> bool {
        // In this order, as a check clears the marks before it brings pages in.
        self.source.is_unchanged()
            && pages::are_resident(&self.source.file, &(self.base + range.start..self.base + range.end))
            && self.is_marked(range)
    }

    fn is_marked(&self, range: &Range<u64>) -> bool {
        self.source.marks.are_set(&self.in_source(range))
    }

    /// Where the chunks that `range` touches lie in the source.
    fn in_source(&self, range: &Range<u64>) -> Range<u64> {
        let whole = self.whole_chunks(range);
        self.base + whole.start..self.base + whole.end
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
        let (marks, limit) = (&file.source.marks, limit.min(PIPE_BYTES));
        let reading = marks.begin_read(file.in_source(&(start..start + limit as u64)));
        let pages = Pages::take(&file.source.file, file.base + start, limit)?;
        if pages.were_resident {
            reading.note_resident();
        }
        drop(reading);
        // The kernel may have dropped some since the last look, and they came back for this thread or for another.
        let taken = start..start + pages.len as u64;
        let is_trusted = pages.were_resident && marks.vouch_for(&file.in_source(&taken));
        (is_trusted || file.read_resident(&taken).is_some()).then_some(pages)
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::disk::{CheckedWriter, Engine};

    async fn writer_of(dir: &tempfile::TempDir, len: u64) -> CheckedWriter {
        let disk = Disk::start(dir.path(), &Engine::Threads(None), Duration::from_secs(60)).unwrap();
        CheckedWriter::create(&disk, dir.path().join("block"), len).await.unwrap()
    }

    /// As when the kernel has dropped the page between two writes, and reads it back to complete it.
    #[tokio::test]
    async fn a_write_trusts_nothing_that_its_first_page_held() {
        let (dir, data) = (tempfile::tempdir().unwrap(), Bytes::from_iter((0..100_000).map(|at: u32| at as u8)));
        let (mut writer, mut start) = (writer_of(&dir, 100_000).await, 0);
        for end in [5, 10, 70_000, 100_000] {
            writer.append(vec![data.slice(start..end - 2), data.slice(end - 2..end)]).await.unwrap();
            writer.file().source.file.write_all_at(b"bad", end as u64 - 3).unwrap();
            start = end;
        }
        assert_eq!(writer.seal(b"label").await.unwrap().read(0..100_000).await.unwrap(), data);
    }

    #[tokio::test]
    async fn a_damaged_page_that_one_borrower_has_brought_in_is_not_lent_to_the_next() {
        for has_ended in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let mut writer = writer_of(&dir, 100_000).await;
            writer.append(vec![vec![7; 100_000].into()]).await.unwrap();
            let file = writer.file();
            let loan = file.lend(&file.source.file).unwrap();
            file.check_all().await.unwrap();
            file.source.file.write_all_at(&[8], 5).unwrap();
            let _loan = (!has_ended).then_some(loan);
            assert!(matches!(file.check_all().await, Err(FileError::Damaged(_))));
        }
    }

    /// The file is not sealed, so its ctime does not give the damage away, as with a page from a bad disk.
    #[tokio::test]
    async fn a_damaged_page_that_another_reader_has_brought_in_is_never_sent() {
        let (dir, len) = (tempfile::tempdir().unwrap(), 100_000);
        let mut writer = writer_of(&dir, len).await;
        writer.append(vec![vec![7; len as usize].into()]).await.unwrap();
        let file = writer.file();
        let mut span = file.span(0..len).await.unwrap();

        let other = file.lend(&file.source.file).unwrap();
        assert!(span.pages(0, len as usize).is_some());
        file.source.file.write_all_at(&[8], 5).unwrap();
        assert!(span.pages(0, len as usize).is_none());
        drop(other);
        assert!(span.pages(0, len as usize).is_none());
        assert!(matches!(span.read(0, len as usize).await, Err(FileError::Damaged(_))));
    }
}

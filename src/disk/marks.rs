//! Which chunks of a file were checked when they last entered the page cache.
//!
//! Any read may bring a dropped page back from the disk, where others find it before its reader has checked it. So a
//! mark counts only while no read of its chunk is under way, and a read that ends without a check clears the mark.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;

use crate::disk::trailer::CHUNK_BYTES;

/// Reads are counted for each window of this size that they touch.
const WINDOW_BYTES: u64 = 256 << 10;
/// A window's low half counts the reads under way, and its high half those that have ended without a check.
const UNCHECKED: u64 = 1 << 32;

/// A device, an inode, and the length and unit of the marks, as a loan may outlive a file whose inode is used again.
type FileId = [u64; 4];

/// All descriptors of a file share its pages, and so its marks.
static IN_USE: LazyLock<Mutex<HashMap<FileId, Weak<Marks>>>> = LazyLock::new(Mutex::default);

/// Each range that its methods take begins where a chunk does.
pub struct Marks {
    id: Option<FileId>,
    /// A bit for each `unit` bytes, which stands for the chunk that begins there.
    bits: Box<[AtomicU64]>,
    unit: u64,
    windows: Box<[AtomicU64]>,
}

impl Marks {
    /// The file's chunks begin at multiples of `unit`, before `max_len`.
    pub fn of(file: &File, max_len: u64, unit: u64) -> Arc<Self> {
        let zeros = |count: u64| (0..count).map(|_| 0.into()).collect();
        let new = |id, len: u64| {
            Arc::new(Self { id, bits: zeros(len.div_ceil(64 * unit)), unit, windows: zeros(len / WINDOW_BYTES + 1) })
        };
        // A file that cannot be told from others gets no marks.
        let Ok(id) = file.metadata().map(|it| [it.dev(), it.ino(), max_len, unit]) else { return new(None, 0) };
        let mut in_use = IN_USE.lock();
        let entry = in_use.entry(id).or_default();
        let marks = entry.upgrade().unwrap_or_else(|| new(Some(id), max_len));
        *entry = Arc::downgrade(&marks);
        marks
    }

    pub fn are_of(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|it| self.id.is_some_and(|id| id[..2] == [it.dev(), it.ino()]))
    }

    /// To be called before anything that may bring these chunks into the page cache.
    pub fn begin_read(self: &Arc<Self>, chunks: Range<u64>) -> Reading {
        let unchecked = self.windows_of(&chunks).iter().map(|window| window.fetch_add(1, SeqCst) / UNCHECKED).sum();
        Reading { marks: self.clone(), chunks, unchecked, is_settled: false.into() }
    }

    /// Whether pages that the caller has already taken, and did not bring in itself, are checked ones.
    pub fn vouch_for(&self, chunks: &Range<u64>) -> bool {
        // In this order, as a read changes the marks before it stops counting.
        self.windows_of(chunks).iter().all(|window| window.load(SeqCst).is_multiple_of(UNCHECKED))
            && self.are_set(chunks)
    }

    pub fn are_set(&self, chunks: &Range<u64>) -> bool {
        self.bits_of(chunks).all(|bit| bit.is_some_and(|(word, bit)| word.load(SeqCst) & bit != 0))
    }

    /// For chunks that have just been written.
    pub fn set(&self, chunks: &Range<u64>) {
        self.bits_of(chunks).flatten().for_each(|(word, bit)| _ = word.fetch_or(bit, SeqCst));
    }

    pub fn clear(&self, chunks: &Range<u64>) {
        self.bits_of(chunks).flatten().for_each(|(word, bit)| _ = word.fetch_and(!bit, SeqCst));
    }

    pub fn clear_all(&self) {
        self.bits.iter().for_each(|word| word.store(0, SeqCst));
    }

    fn bits_of(&self, chunks: &Range<u64>) -> impl Iterator<Item = Option<(&AtomicU64, u64)>> {
        let numbers = chunks.clone().step_by(CHUNK_BYTES as usize).map(|start| start / self.unit);
        numbers.map(|number| Some((self.bits.get((number / 64) as usize)?, 1 << (number % 64))))
    }

    fn windows_of(&self, range: &Range<u64>) -> &[AtomicU64] {
        let index = |offset: u64| ((offset / WINDOW_BYTES) as usize).min(self.windows.len() - 1);
        &self.windows[index(range.start)..=index(range.end.saturating_sub(1).max(range.start))]
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        let mut in_use = IN_USE.lock();
        // Somebody may have opened the file again since the last reference went.
        if let Some(id) = self.id.filter(|id| in_use.get(id).is_some_and(|marks| marks.strong_count() == 0)) {
            in_use.remove(&id);
        }
    }
}

/// A read under way. Unless it is settled, its end clears the marks of its chunks.
pub struct Reading {
    marks: Arc<Marks>,
    chunks: Range<u64>,
    /// How many reads of its windows had ended without a check when it began.
    unchecked: u64,
    is_settled: AtomicBool,
}

impl Reading {
    /// It brought no page in, so the marks stay as they are.
    pub fn note_resident(&self) {
        self.is_settled.store(true, SeqCst);
    }

    /// All of its chunks have passed their check.
    pub fn note_checked(&self) {
        let Self { marks, chunks, .. } = self;
        marks.set(chunks);
        // The pages may have been dropped since, and have come back for a read that found them damaged.
        let unchecked: u64 = marks.windows_of(chunks).iter().map(|window| window.load(SeqCst) / UNCHECKED).sum();
        if unchecked != self.unchecked {
            marks.clear(chunks);
        }
        self.is_settled.store(true, SeqCst);
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let windows = self.marks.windows_of(&self.chunks);
        if !*self.is_settled.get_mut() {
            windows.iter().for_each(|window| _ = window.fetch_add(UNCHECKED, SeqCst));
            self.marks.clear(&self.chunks);
        }
        windows.iter().for_each(|window| _ = window.fetch_sub(1, SeqCst));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Range<u64> = 0..CHUNK_BYTES;
    const FAR: Range<u64> = WINDOW_BYTES..WINDOW_BYTES + 10;

    fn marks_of(file: &File) -> Arc<Marks> {
        Marks::of(file, FAR.end, CHUNK_BYTES)
    }

    fn all_set(file: &File) -> Arc<Marks> {
        let marks = marks_of(file);
        marks.set(&(0..FAR.end));
        marks
    }

    #[test]
    fn a_chunk_is_in_doubt_until_its_reader_has_judged_it() {
        let file = tempfile::tempfile().unwrap();
        let marks = all_set(&file);
        for settle in [Reading::note_resident, Reading::note_checked] {
            let reading = marks.begin_read(FIRST);
            assert!(!marks.vouch_for(&FIRST) && marks.vouch_for(&FAR));
            settle(&reading);
            drop(reading);
            assert!(marks.vouch_for(&FIRST));
        }
        drop(marks.begin_read(FIRST));
        assert!(!marks.vouch_for(&FIRST) && marks.vouch_for(&FAR));
        marks.begin_read(FIRST).note_resident();
        assert!(!marks.vouch_for(&FIRST));
        marks.begin_read(FIRST).note_checked();
        assert!(marks.vouch_for(&FIRST));
    }

    #[test]
    fn a_slow_check_does_not_undo_a_later_one_that_failed() {
        let file = tempfile::tempfile().unwrap();
        let marks = all_set(&file);
        let slow = marks.begin_read(FIRST);
        drop(marks.begin_read(FIRST));
        slow.note_checked();
        drop(slow);
        assert!(!marks.vouch_for(&FIRST));
    }

    #[test]
    fn a_chunk_that_was_lent_is_sent_only_after_a_check_that_followed_the_loan() {
        let file = tempfile::tempfile().unwrap();
        let marks = all_set(&file);
        let loan = marks.begin_read(FIRST);
        marks.begin_read(FIRST).note_checked();
        assert!(!marks.vouch_for(&FIRST));
        drop(loan);
        assert!(!marks.vouch_for(&FIRST) && !marks.are_set(&FIRST));
        marks.begin_read(FIRST).note_checked();
        assert!(marks.vouch_for(&FIRST));
    }

    #[test]
    fn a_read_through_one_descriptor_counts_for_all_and_for_no_other_file() {
        let (file, other) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempfile().unwrap());
        let (first, unrelated) = (all_set(file.as_file()), all_set(&other));
        let second = marks_of(&file.reopen().unwrap());
        assert!(second.vouch_for(&FIRST) && second.are_of(file.as_file()) && !second.are_of(&other));
        let reading = second.begin_read(FIRST);
        assert!(!first.vouch_for(&FIRST) && unrelated.vouch_for(&FIRST));
        let id = first.id.unwrap();
        drop((reading, first, second));
        assert!(!IN_USE.lock().contains_key(&id));
    }
}

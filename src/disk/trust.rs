//! An open file, whose checked pages are trusted for as long as nobody else changes it.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::{Errno, ReadWriteFlags, preadv2};

use crate::disk::engine::Disk;
use crate::disk::marks::{Marks, Reading};
use crate::disk::pages;

/// The stamp of a file that is being written, whose size and ctime mean nothing for now.
const GROWING: u64 = 0;

pub struct TrustedFile {
    pub(super) disk: Arc<Disk>,
    pub(super) marks: Arc<Marks>,
    pub file: Arc<File>,
    /// The size and ctime under which chunks were checked.
    stamp: AtomicU64,
}

impl TrustedFile {
    /// Its chunks begin at multiples of `unit`, before `max_len`. It counts as growing until `finalize`.
    pub fn new(disk: &Arc<Disk>, file: Arc<File>, max_len: u64, unit: u64) -> Arc<Self> {
        // The kernel's readahead would bring in pages that nobody checks.
        let _ = rustix::fs::fadvise(&*file, 0, None, rustix::fs::Advice::Random);
        let marks = Marks::of(&file, max_len, unit);
        // The file may have changed since another descriptor's check.
        marks.clear_all();
        Arc::new(Self { disk: disk.clone(), marks, file, stamp: GROWING.into() })
    }

    /// From now on, any change to the file ends the trust in its pages. A rename counts as a change.
    pub fn finalize(&self) {
        self.stamp.store(self.current_stamp(), SeqCst);
    }

    /// Makes a change that leaves all checked bytes as they are, and so keeps the trust in them. One at a time.
    pub(super) fn extend(&self, change: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        self.is_unchanged();
        self.stamp.store(GROWING, SeqCst);
        let changed = change(&self.file);
        self.finalize();
        changed
    }

    /// Reads whole chunks, and maybe a trailer after them, to the start of `buffer`. The caller is to check them.
    pub(super) async fn read(&self, range: Range<u64>, buffer: Vec<u8>) -> io::Result<(Vec<u8>, Arc<Reading>)> {
        let reading = Arc::new(self.marks.begin_read(range.clone()));
        // The pages count as resident while they are on their way, and a sender would block on them.
        self.marks.clear(&range);
        let len = (range.end - range.start) as usize;
        Ok((self.disk.read_holding(&self.file, range.start, buffer, len, reading.clone()).await?, reading))
    }

    /// Unchecked bytes, if they can be had without a wait for the disk. Even so it may bring pages in.
    pub(super) fn read_resident(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let (file, mut bytes) = (&*self.file, vec![0; (range.end - range.start) as usize]);
        let count = match preadv2(file, &mut [IoSliceMut::new(&mut bytes)], range.start, ReadWriteFlags::NOWAIT) {
            // The file system cannot promise not to wait.
            Err(Errno::OPNOTSUPP) if pages::are_resident(file, &range) => file.read_at(&mut bytes, range.start).ok(),
            count => count.ok(),
        };
        (count == Some(bytes.len())).then_some(bytes)
    }

    pub(super) fn stamp(&self) -> u64 {
        self.stamp.load(SeqCst)
    }

    /// Ends all trust if somebody else has changed the file.
    pub(super) fn is_unchanged(&self) -> bool {
        let stamp = self.stamp();
        let current = if stamp == GROWING { stamp } else { self.current_stamp() };
        if current != stamp && self.stamp() == stamp {
            self.marks.clear_all();
            let _ = self.stamp.compare_exchange(stamp, current, SeqCst, SeqCst);
        }
        current == stamp
    }

    fn current_stamp(&self) -> u64 {
        let Ok(stat) = rustix::fs::fstat(&*self.file) else { return fastrand::u64(1..) };
        let ctime = (stat.st_ctime as u64).wrapping_mul(1_000_000_000).wrapping_add(stat.st_ctime_nsec as _);
        (ctime ^ (stat.st_size as u64).rotate_left(32)).max(1)
    }
}

impl Drop for TrustedFile {
    fn drop(&mut self) {
        // The last close of a deleted file frees its blocks, which can be slow.
        let file = self.file.clone();
        self.disk.in_background(move || drop(file));
    }
}

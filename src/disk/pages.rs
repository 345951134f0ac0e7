//! Asks the kernel whether a part of a file is in the page cache, without touching the disk.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// `cachestat` has this number on every architecture. It came with Linux 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

static HAS_CACHESTAT: AtomicBool = AtomicBool::new(true);

/// False also where the kernel will not say.
pub fn are_resident(file: &File, range: &Range<u64>) -> bool {
    let page = rustix::param::page_size() as u64;
    let pages = range.start / page..range.end.div_ceil(page);
    let (start, count) = (pages.start * page, pages.end - pages.start);
    if HAS_CACHESTAT.load(Relaxed) {
        match by_cachestat(file, start, count * page) {
            Some(resident) => return resident == count,
            None => HAS_CACHESTAT.store(false, Relaxed),
        }
    }
    by_mincore(file, start, count as usize, page as usize)
}

/// Runs `read`, and says whether it certainly found all its pages in the page cache.
pub fn watch<T>(read: impl FnOnce() -> T) -> (T, bool) {
    let (before, result) = (waits(), read());
    (result, before.is_some() && waits() == before)
}

/// Grows whenever this thread reads from a block device or leaves its core, one of which any read of a disk entails.
fn waits() -> Option<libc::c_long> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the kernel fills in all of `usage` if the call succeeds, and only then is it read.
    let usage =
        unsafe { (libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_inblock + usage.ru_nvcsw + usage.ru_nivcsw)
}

fn by_cachestat(file: &File, start: u64, len: u64) -> Option<u64> {
    let (range, mut counts) = ([start, len], [0u64; 5]);
    // SAFETY: the kernel reads two u64 from `range` and writes five to `counts`, and both outlive the call.
    let result = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    (result == 0).then_some(counts[0])
}

fn by_mincore(file: &File, start: u64, pages: usize, page: usize) -> bool {
    let mut flags = vec![0u8; pages];
    // SAFETY: the mapping is new, at an address that the kernel picks, and is never read or written. `mincore` writes
    // one byte for each of its pages, which `flags` has room for. Nothing refers to the mapping when it is removed.
    let answered = unsafe {
        let Ok(map) = mmap(std::ptr::null_mut(), pages * page, ProtFlags::READ, MapFlags::SHARED, file, start) else {
            return false;
        };
        let result = libc::mincore(map, pages * page, flags.as_mut_ptr());
        let _ = munmap(map, pages * page);
        result == 0
    };
    answered && flags.iter().all(|flag| flag & 1 == 1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn both_ways_tell_written_pages_from_a_hole() {
        let page = rustix::param::page_size();
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![1; 2 * page], 0).unwrap();
        file.set_len(8 << 20).unwrap();
        assert!(are_resident(&file, &(1..2 * page as u64)) && by_mincore(&file, 0, 2, page));
        assert!(!are_resident(&file, &(0..8 << 20)) && !by_mincore(&file, 0, (8 << 20) / page, page));
    }
}

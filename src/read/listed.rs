//! The prefixes that callers have just listed under `prefetch`, and how much of each they have read since.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::clock;
use crate::listing::Listing;

/// A listing is forgotten this long after its last page or read.
const IDLE_SECONDS: u64 = 600;
const MAX_LISTED: usize = 1 << 15;
/// The most that is loaded for each byte read.
const BYTES_PER_BYTE_READ: u64 = 32;

/// One caller's listing.
pub struct Listed {
    pub caller: u128,
    pub listing: Listing,
    /// The bytes that may still be loaded.
    credit: AtomicU64,
    pub credited: Notify,
    /// The last name that was dealt with. Whoever loads holds the lock.
    pub after: Arc<tokio::sync::Mutex<String>>,
    /// In seconds since 1970.
    listed: AtomicU64,
    read: AtomicU64,
}

impl Listed {
    pub fn note_read(&self, bytes: u64) {
        self.credit.fetch_add(bytes * BYTES_PER_BYTE_READ, SeqCst);
        self.read.store(clock::unix_seconds(), Relaxed);
        self.credited.notify_one();
    }

    pub fn credit(&self) -> u64 {
        self.credit.load(SeqCst)
    }

    /// Only for the holder of `after`, and for no more than `credit` has given.
    pub fn spend(&self, bytes: u64) {
        self.credit.fetch_sub(bytes, SeqCst);
    }

    fn is_idle(&self, now: u64) -> bool {
        self.listed.load(Relaxed).max(self.read.load(Relaxed)) + IDLE_SECONDS <= now
    }
}

#[derive(Default)]
pub struct ListedPrefixes {
    /// By `BUCKET/PREFIX`.
    by_path: RwLock<HashMap<String, Vec<Arc<Listed>>, foldhash::fast::RandomState>>,
    count: AtomicUsize,
    /// When the idle ones last went.
    swept: AtomicU64,
}

fn path_of(bucket: &str, key: &str) -> String {
    format!("{bucket}/{key}")
}

impl ListedPrefixes {
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub fn note_listing(&self, caller: u128, listing: Listing) {
        let (now, path) = (self.sweep(), path_of(&listing.bucket, &listing.prefix));
        let mut by_path = self.by_path.write();
        let same = by_path.get(&path).into_iter().flatten().find(|it| it.caller == caller && it.listing == listing);
        if let Some(same) = same {
            same.listed.store(now, Relaxed);
        } else if self.count.load(Relaxed) < MAX_LISTED {
            let (credit, credited, after, read) = Default::default();
            let listed = Listed { caller, listing, credit, credited, after, listed: now.into(), read };
            by_path.entry(path).or_default().push(Arc::new(listed));
            self.count.fetch_add(1, Relaxed);
        }
    }

    /// The widest of the caller's listings that has shown this very key, and not just a folder above it.
    pub fn showing(&self, caller: u128, bucket: &str, key: &str) -> Option<Arc<Listed>> {
        let (now, path) = (self.sweep(), path_of(bucket, key));
        let by_path = self.by_path.read();
        let mut all = (bucket.len() + 1..path.len()).filter_map(|end| by_path.get(path.get(..end)?)).flatten();
        all.find(|it| it.caller == caller && it.listing.entry_of(key) == Some(key) && !it.is_idle(now)).cloned()
    }

    /// Whether some caller has read from that listing within these seconds.
    pub fn is_being_read(&self, listing: &Listing, seconds: u64) -> bool {
        let (now, by_path) = (clock::unix_seconds(), self.by_path.read());
        let mut all = by_path.get(&path_of(&listing.bucket, &listing.prefix)).into_iter().flatten();
        all.any(|it| it.listing == *listing && now < it.read.load(Relaxed) + seconds)
    }

    pub fn remove(&self, listed: &Arc<Listed>) {
        let (path, mut by_path) = (path_of(&listed.listing.bucket, &listed.listing.prefix), self.by_path.write());
        let removed = by_path.get_mut(&path).map_or(0, |all| all.extract_if(.., |it| Arc::ptr_eq(it, listed)).count());
        self.count.fetch_sub(removed, Relaxed);
    }

    /// Gives the time.
    fn sweep(&self) -> u64 {
        let now = clock::unix_seconds();
        if self.swept.load(Relaxed) != now / 60 && self.swept.swap(now / 60, Relaxed) != now / 60 {
            self.by_path.write().retain(|_, all| {
                self.count.fetch_sub(all.extract_if(.., |it| it.is_idle(now)).count(), Relaxed);
                !all.is_empty()
            });
        }
        now
    }
}

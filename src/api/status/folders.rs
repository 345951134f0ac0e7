//! Under which folders reads wait for the origin. Folders come from requests, so they cannot be labels of metrics.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;

use crate::s3::Target;

/// A read counts for every folder above it, so those that hold many reads are never the least recently used.
const MAX_FOLDERS: usize = 64;
const MAX_DEPTH: usize = 6;
const MAX_NAME_BYTES: usize = 256;

/// Reads from a cache that waited for their validation.
pub static WAITING_HITS: Folders = Folders::new();
pub static MISSES: Folders = Folders::new();

/// By the prefix of the rule, and then by that prefix and by each `BUCKET/FOLDER/` below it.
pub type FolderCounts = BTreeMap<String, BTreeMap<String, u64>>;

struct Counted {
    folder: String,
    /// The rule's prefix is the start of `folder`.
    rule_len: usize,
    reads: u64,
}

/// The most recently used first.
pub struct Folders(Mutex<VecDeque<Counted>>);

impl Folders {
    const fn new() -> Self {
        Self(Mutex::new(VecDeque::new()))
    }

    /// `rule` is the prefix of the object's rule.
    pub fn count(&self, rule: &str, object: &Target) {
        let (path, rule_len) = ([&*object.bucket, &*object.key].join("/"), rule.len());
        let ends =
            path.match_indices('/').map(|(at, _)| at + 1).filter(|end| (rule_len + 1..=MAX_NAME_BYTES).contains(end));
        let mut counts = self.0.lock();
        for folder in std::iter::once(rule).chain(ends.take(MAX_DEPTH).map(|end| &path[..end])) {
            let index = counts.iter().position(|counted| counted.rule_len == rule_len && counted.folder == folder);
            let counted = index.and_then(|index| counts.remove(index));
            let counted = counted.unwrap_or_else(|| Counted { folder: folder.to_owned(), rule_len, reads: 0 });
            counts.push_front(Counted { reads: counted.reads + 1, ..counted });
        }
        counts.truncate(MAX_FOLDERS);
    }

    pub(super) fn so_far(&self) -> FolderCounts {
        let mut all = FolderCounts::new();
        for Counted { folder, rule_len, reads } in self.0.lock().iter() {
            all.entry(folder[..*rule_len].to_owned()).or_default().insert(folder.clone(), *reads);
        }
        all
    }
}

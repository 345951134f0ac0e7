//! `state_dir/listings`: the index and the permits of rules with `stale_if_error`, so that they outlast a restart.
//! Under any `list_max_age` it is there, and so shows a node that it has run before.
//!
//! The file is a line with the hash of the rest, and then JSON. Times are milliseconds since 1970.

use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::disk::folder;
use crate::listing::index::{Index, Stretch};
use crate::listing::name::Listing;
use crate::listing::permits::{Permit, PermitKey, Permits};
use crate::listing::store::PageId;
use crate::s3::fingerprint;

pub const FILE: &str = "listings";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    /// The digest of the rules. Under others, writes may have gone unnoted.
    rules: u64,
    stretches: Vec<SavedStretch>,
    permits: Vec<SavedPermit>,
}

#[derive(Serialize, Deserialize)]
struct SavedStretch {
    listing: Listing,
    after: String,
    last: Option<String>,
    asked: u64,
    page: PageId,
}

#[derive(Serialize, Deserialize)]
struct SavedPermit {
    key: PermitKey,
    asked: u64,
    sees_owners: Option<bool>,
    max_keys: u64,
}

fn wall_ms() -> u64 {
    clock::wall().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn hash_line(json: &[u8]) -> String {
    format!("{:032x}\n", fingerprint(&[json]))
}

impl Saved {
    pub(super) fn of(rules: u64, index: &Index, permits: &Permits, lasts: impl Fn(&Listing) -> bool) -> Self {
        let (wall, now) = (wall_ms(), clock::now());
        let dated = |at: Instant| wall.saturating_sub(now.saturating_duration_since(at).as_millis() as u64);
        let stretches = index.iter().filter(|((listing, _), _)| lasts(listing)).map(|((listing, after), stretch)| {
            let (listing, after, last) = (listing.clone(), after.clone(), stretch.last.clone());
            SavedStretch { listing, after, last, asked: dated(stretch.asked), page: stretch.page }
        });
        let permits = permits.iter().filter(|(_, permit)| permit.lasts).map(|(key, permit)| SavedPermit {
            key: *key,
            asked: dated(permit.asked),
            sees_owners: permit.sees_owners,
            max_keys: permit.max_keys,
        });
        Self { version: VERSION, rules, stretches: stretches.collect(), permits: permits.collect() }
    }

    /// What has a date in the future has an unknown age, and is left out.
    pub(super) fn restore(self, rules: u64, index: &mut Index, permits: &mut Permits) {
        if self.rules != rules {
            return;
        }
        let (now, wall) = (clock::now(), wall_ms());
        let undated = |ms: u64| now.checked_sub(Duration::from_millis(wall.checked_sub(ms)?));
        for SavedStretch { listing, after, last, asked, page } in self.stretches {
            if let Some(asked) = undated(asked) {
                index.insert(&listing, &after, Stretch { last, asked, page, is_restored: true });
            }
        }
        for SavedPermit { key, asked, sees_owners, max_keys } in self.permits {
            if let Some(asked) = undated(asked) {
                permits.insert(key, Permit { asked, sees_owners, max_keys, lasts: true, is_restored: true });
            }
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (line, json) = bytes.split_at(memchr::memchr(b'\n', bytes)? + 1);
        let saved: Self = serde_json::from_slice(json).ok().filter(|_| line == hash_line(json).as_bytes())?;
        (saved.version == VERSION).then_some(saved)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).unwrap_or_default();
        [hash_line(&json).into_bytes(), json].concat()
    }

    /// It blocks. If it cannot write, it removes the old file, which may hold a permit that has ended.
    pub(super) fn write(&self, path: &Path, written: &mut u128) {
        if self.rules != 0 {
            let bytes = self.to_bytes();
            let hash = fingerprint(&[&bytes]);
            match if hash == *written { Ok(()) } else { folder::write_durably(path, &bytes) } {
                Ok(()) => return *written = hash,
                Err(error) => tracing::warn!(%error, "cannot save the listings, so they will not outlast a restart"),
            }
        }
        *written = 0;
        let sync_folder = |()| path.parent().map_or(Ok(()), |folder| std::fs::File::open(folder)?.sync_all());
        match std::fs::remove_file(path).and_then(sync_folder) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!(path = %path.display(), %error, "cannot remove outdated listings")
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = concat!(
        "db4b7d08544c954677f70d6f6edde1c8\n",
        r#"{"version":1,"rules":7,"stretches":[{"listing":{"bucket":"b","prefix":"p/","delimiter":"/","origin":"o"},"#,
        r#""after":"","last":"p/k","asked":1700000000000,"page":{"place":1,"serial":2,"len":3}}],"#,
        r#""permits":[{"key":{"caller":4,"listing":5},"asked":1700000000000,"sees_owners":true,"max_keys":1000}]}"#,
    );

    #[test]
    fn version_1_keeps_its_bytes_and_counts_only_under_its_rules() {
        assert_eq!(Saved::parse(STORED.as_bytes()).unwrap().to_bytes(), STORED.as_bytes());
        assert!(Saved::parse(STORED.replace("p/k", "p/l").as_bytes()).is_none());
        for (rules, count) in [(7, 1), (8, 0)] {
            let (mut index, mut permits) = (Index::default(), Permits::new());
            Saved::parse(STORED.as_bytes()).unwrap().restore(rules, &mut index, &mut permits);
            assert_eq!((index.iter().count(), permits.iter().count()), (count, count));
        }
    }
}

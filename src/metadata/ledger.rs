//! What a node must still know after a restart, beside its records: whom the origin allowed under a rule with
//! `stale_if_error`, when whole buckets changed, and of which buckets' writes its peers may not have heard.
//!
//! `STATE_DIR/ledger` holds JSON, and then its CRC-32C (u32, big-endian). Times are Unix microseconds.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::disk::{checksum, folder};

const VERSION: u32 = 1;
/// Beyond these, the one that is longest unused goes.
const MAX_PASSES: usize = 10_000;
/// Beyond these, a change counts for every bucket.
const MAX_BUCKETS: usize = 1024;
/// A later yes is worth saving once it is this much later.
const SAVED_STEP_MICROS: u64 = 30_000_000;
const SAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// Stands for every bucket.
pub const ALL: &str = "";

/// Names a caller together with a rule and a bucket.
pub struct PassId(pub String);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Pass {
    bucket: String,
    /// No yes from before this counts.
    since: u64,
    allowed: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    version: u32,
    passes: BTreeMap<String, Pass>,
    changed: BTreeMap<String, u64>,
    written: BTreeSet<String>,
}

impl Contents {
    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).unwrap_or_default();
        [&json[..], &checksum(&json).to_be_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (json, _) = bytes.split_last_chunk().filter(|(json, sum)| checksum(json) == u32::from_be_bytes(**sum))?;
        serde_json::from_slice(json).ok().filter(|contents: &Self| contents.version == VERSION)
    }
}

struct State {
    contents: Contents,
    edits: u64,
    saved_edits: u64,
    /// The edit that last added to `written`.
    written_edit: u64,
    has_file: bool,
    is_failing: bool,
}

pub struct Ledger {
    path: PathBuf,
    state: Arc<Mutex<State>>,
    saving: Arc<tokio::sync::Mutex<()>>,
}

impl Ledger {
    /// If the file cannot be read, nothing from before now counts during an outage.
    pub fn load(state_dir: &Path) -> Self {
        let (path, mut contents) = (state_dir.join("ledger"), Contents { version: VERSION, ..Contents::default() });
        let read = std::fs::read(&path);
        let has_file = !read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        match read.ok().and_then(|bytes| Contents::decode(&bytes)) {
            Some(stored) => contents = stored,
            None if has_file => {
                tracing::warn!(file = %path.display(), "ignoring a file that is damaged or of a later release");
                contents.changed.insert(ALL.to_owned(), clock::unix_micros(clock::now()));
            }
            None => {}
        }
        let state = State { contents, edits: 0, saved_edits: 0, written_edit: 0, has_file, is_failing: false };
        Self { path, state: Arc::new(state.into()), saving: Arc::default() }
    }

    /// The origin has allowed a request that began `at`.
    pub fn allow(&self, PassId(id): PassId, bucket: &str, at: Instant) {
        let (State { contents: Contents { passes, .. }, edits, .. }, at) =
            (&mut *self.state.lock(), clock::unix_micros(at));
        if passes.len() >= MAX_PASSES && !passes.contains_key(&id) {
            let oldest = passes.iter().min_by_key(|(_, pass)| pass.allowed).map(|(id, _)| id.clone());
            oldest.iter().for_each(|id| drop(passes.remove(id)));
        }
        // Two readings of the same moment can differ a little.
        let since = at.saturating_sub(1000);
        let pass = passes.entry(id).or_insert_with(|| Pass { bucket: bucket.to_owned(), since, allowed: 0 });
        if at > pass.since.max(pass.allowed) {
            let is_news = pass.allowed <= pass.since || at / SAVED_STEP_MICROS > pass.allowed / SAVED_STEP_MICROS;
            (pass.allowed, *edits) = (at, *edits + u64::from(is_news));
        }
    }

    /// Ends every yes of this pass, also beyond a crash.
    pub async fn refuse(&self, PassId(id): PassId) {
        let edit = {
            let State { contents, edits, .. } = &mut *self.state.lock();
            let Some(pass) = contents.passes.get_mut(&id) else { return };
            *edits += u64::from(pass.allowed > pass.since);
            pass.since = clock::unix_micros(clock::now()).max(pass.allowed);
            *edits
        };
        self.save_up_to(edit).await;
    }

    /// From when to when the origin has said only yes.
    pub fn allowed(&self, PassId(id): PassId) -> Option<(Instant, Instant)> {
        let state = self.state.lock();
        let pass = state.contents.passes.get(&id).filter(|pass| pass.allowed > pass.since)?;
        clock::instant_of(pass.since).zip(clock::instant_of(pass.allowed))
    }

    pub fn end_passes(&self, bucket: &str) {
        let (State { contents, edits, .. }, now) = (&mut *self.state.lock(), clock::unix_micros(clock::now()));
        for pass in contents.passes.values_mut().filter(|pass| bucket == ALL || pass.bucket == bucket) {
            (pass.since, *edits) = (now.max(pass.allowed), *edits + 1);
        }
    }

    /// Any object in the bucket may have changed.
    pub fn note_change(&self, bucket: &str) {
        self.end_passes(bucket);
        let State { contents: Contents { changed, .. }, edits, .. } = &mut *self.state.lock();
        let bucket = if changed.len() >= MAX_BUCKETS { ALL } else { bucket };
        if bucket == ALL {
            changed.clear();
        }
        changed.insert(bucket.to_owned(), clock::unix_micros(clock::now()));
        *edits += 1;
    }

    pub fn changes(&self) -> Vec<(String, Instant)> {
        let at = |micros| clock::instant_of(micros).unwrap_or_else(clock::now);
        self.state.lock().contents.changed.iter().map(|(bucket, micros)| (bucket.clone(), at(*micros))).collect()
    }

    /// To be called before a write that peers must hear of.
    pub async fn note_write(&self, bucket: &str) {
        let edit = {
            let State { contents: Contents { written, .. }, edits, written_edit, .. } = &mut *self.state.lock();
            // Anybody can name buckets without end, and the origin refuses a write to those that do not exist.
            if written.len() < MAX_BUCKETS && written.insert(bucket.to_owned()) {
                (*written_edit, *edits) = (*edits + 1, *edits + 1);
            }
            *written_edit
        };
        self.save_up_to(edit).await;
    }

    pub fn written(&self) -> Vec<String> {
        self.state.lock().contents.written.iter().cloned().collect()
    }

    /// `are_all_told` runs under the lock, so no write is noted between its answer and the clearing.
    pub fn clear_written(&self, are_all_told: impl FnOnce() -> bool) {
        let mut state = self.state.lock();
        if !state.contents.written.is_empty() && are_all_told() {
            state.contents.written.clear();
            state.edits += 1;
        }
    }

    /// A node that has neither records nor passes needs no file.
    pub async fn save(&self, has_records: bool) {
        let edit = {
            let state = self.state.lock();
            if has_records || state.has_file || !state.contents.passes.is_empty() { state.edits } else { 0 }
        };
        self.save_up_to(edit).await;
    }

    /// Gives up after `SAVE_TIMEOUT`, as requests must outlast a bad disk.
    async fn save_up_to(&self, edit: u64) {
        if self.state.lock().saved_edits >= edit {
            return;
        }
        let save = async {
            let (alone, path, state) = (self.saving.clone().lock_owned().await, self.path.clone(), self.state.clone());
            let write = move || {
                let _held = alone;
                let unsaved = Some(state.lock()).filter(|state| state.saved_edits < edit);
                let Some((bytes, edits)) = unsaved.map(|state| (state.contents.encode(), state.edits)) else { return };
                let (outcome, mut state) = (folder::write_durably(&path, &bytes), state.lock());
                match &outcome {
                    Ok(()) => (state.saved_edits, state.has_file) = (edits, true),
                    Err(error) if !state.is_failing => tracing::warn!(file = %path.display(), %error, "cannot save"),
                    Err(_) => {}
                }
                state.is_failing = outcome.is_err();
            };
            tokio::task::spawn_blocking(write).await
        };
        let _ = tokio::time::timeout(SAVE_TIMEOUT, save).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str =
        r#"{"version":1,"passes":{"ab":{"bucket":"b","since":1,"allowed":2}},"changed":{"b":3},"written":["c"]}"#;

    #[test]
    fn version_1_keeps_its_bytes_and_damage_to_any_is_found() {
        let stored = [VERSION_1.as_bytes(), &0x1dede2c7_u32.to_be_bytes()].concat();
        let contents = Contents::decode(&stored).unwrap();
        assert_eq!((contents.passes["ab"].allowed, contents.changed["b"]), (2, 3));
        assert_eq!(contents.encode(), stored);
        for at in 0..stored.len() {
            let mut damaged = stored.clone();
            damaged[at] ^= 1;
            assert!(Contents::decode(&damaged).is_none() && Contents::decode(&stored[..at]).is_none(), "{at}");
        }
    }
}

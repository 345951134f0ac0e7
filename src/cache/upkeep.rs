//! A folder's own thread. It scans the folder, and then frees evicted segments and erases dead entries.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::cache::Cache;
use crate::cache::block::Block;
use crate::cache::eviction::Priority;
use crate::cache::index::Index;
use crate::cache::segments::backlog::Job;
use crate::cache::volume::Volume;
use crate::faults;
use crate::telemetry::metrics::{self, Counted};

const PERIOD: Duration = Duration::from_millis(100);
/// For the search through all segments, and after a failure.
const SLOW_PERIOD: Duration = Duration::from_secs(1);
/// Bounds what deletes can cost the disk, as one can have a whole segment rewritten.
const REWRITTEN_BYTES_PER_SECOND: f64 = 32e6;
const STEPS_PER_PERIOD: usize = 32;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

impl Volume {
    pub(super) fn start_upkeep(self: Arc<Self>) -> anyhow::Result<Arc<Self>> {
        let (volume, counted) = (self.clone(), Counted::new(&metrics::CACHE_SCANNING));
        std::thread::Builder::new().name("cache".into()).spawn(move || {
            volume.scan();
            volume.scanned.cancel();
            drop(counted);
            let (weak, index) = (Arc::downgrade(&volume), volume.index.clone());
            drop(volume);
            keep_cleaning(&weak, &index);
        })?;
        Ok(self)
    }

    fn remove_now(&self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| drop(std::fs::remove_file(self.path_of(&block))));
    }

    /// The segments come first, as a file can be found by its name before it is listed.
    fn scan(&self) {
        self.segments.load(&self.pins, &self.dropped_during_scan);
        while faults::is_on("scan_hang") {
            std::thread::sleep(Duration::from_millis(10));
        }
        let list = |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten();
        // The folder may hold somebody else's files too.
        let is_draft = |name: &[u8]| name.len() == 32 && name.iter().all(u8::is_ascii_hexdigit);
        let drafts = list(self.dir.join("filling")).filter(|file| is_draft(file.file_name().as_bytes()));
        drafts.for_each(|file| drop(std::fs::remove_file(file.path())));
        let mut files = 0u64;
        for file in list(self.dir.join("blocks")).flat_map(|folder| list(folder.path())) {
            let Some(block) = file.file_name().to_str().and_then(Block::from_file_name) else { continue };
            if self.dropped_during_scan.lock().as_ref().is_some_and(|dropped| dropped.contains(&block.key.object)) {
                self.remove_now([block]);
            // A block that is listed already may have been renamed since the folder was read.
            } else if self.index.file_at(&block.key).is_none() || file.path().exists() {
                self.remove_now(self.insert(block, Priority::Wanted, 0));
                files += 1;
            }
        }
        let dropped = self.dropped_during_scan.lock().take().unwrap_or_default();
        self.remove_now(dropped.into_iter().flat_map(|object| self.index.remove_object(object)));
        // The cap may be lower than it was.
        self.remove_now(self.index.trim(Priority::Wanted));
        let segments = self.index.segments.all().len();
        tracing::info!(dir = %self.dir.display(), files, segments, "cache folder scanned");
    }

    /// One period's work. Rewrites wait until `next_rewrite`, which it moves on.
    fn clean(&self, next_rewrite: &mut Instant) -> io::Result<()> {
        self.segments.clean(Job::Erase, usize::MAX)?;
        for _ in 0..STEPS_PER_PERIOD {
            if self.index.backlog.count(Job::Rewrite) > 0 && *next_rewrite < Instant::now() + PERIOD {
                let copied = self.segments.clean(Job::Rewrite, 1)? as f64;
                *next_rewrite =
                    Instant::now().max(*next_rewrite) + Duration::from_secs_f64(copied / REWRITTEN_BYTES_PER_SECOND);
            }
        }
        // Survivors have taken space.
        self.remove_now(self.index.trim(Priority::IfReused));
        self.index.catch_up(STEPS_PER_PERIOD);
        Ok(())
    }
}

fn keep_cleaning(volume: &Weak<Volume>, index: &Index) {
    let (mut next_rewrite, mut next_search) = (Instant::now(), Instant::now());
    while let Some(volume) = volume.upgrade() {
        if next_search < Instant::now() && index.backlog.count(Job::Rewrite) == 0 {
            index.most_mixed().inspect(|segment| index.ask_for_rewrite(segment));
            next_search = Instant::now() + SLOW_PERIOD;
        }
        let is_well = volume.disk.is_healthy()
            && volume.clean(&mut next_rewrite).inspect_err(|error| volume.note_failed_write(error)).is_ok();
        drop(volume);
        if is_well { index.backlog.pause(PERIOD) } else { std::thread::sleep(SLOW_PERIOD) }
    }
}

impl Cache {
    /// Marks the last dead entries as such, so that the next start does not list them again.
    pub async fn close(&self) {
        let erase = |volume: Arc<Volume>| async move {
            volume.disk.clone().clean_up(move || _ = volume.segments.clean(Job::Erase, usize::MAX)).await;
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, join_all(self.healthy_volumes().cloned().map(erase))).await;
    }
}

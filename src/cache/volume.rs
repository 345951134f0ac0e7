//! One cache folder: `blocks/XX/NAME` for blocks, `filling/` for those on their way, and `segments/` for small objects.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cache::block::Block;
use crate::cache::data::Data;
use crate::cache::eviction::Priority;
use crate::cache::index::Index;
use crate::cache::object::ObjectId;
use crate::cache::pins::Pins;
use crate::cache::segments::store::{self, SegmentStore};
use crate::disk::{CheckedFile, Disk, Engine, FileError, folder};
use crate::s3::fingerprint;
use crate::telemetry::metrics;

const ROLE: &str = "cache folder";
/// Then the block is served without the cache.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(5);
/// How long nothing is written after a write has failed, as on a disk that something else has filled.
const WRITE_PAUSE: Duration = Duration::from_secs(2);
/// The 256 folders under `blocks` take a page each.
const FOLDER_BYTES: u64 = 261 * 4096;
/// Beyond these, the blocks of objects that are written or deleted during a scan stay until they are displaced.
const MAX_DROPS_DURING_SCAN: usize = 1 << 20;

pub struct Volume {
    pub dir: PathBuf,
    pub(super) read_only_view: Option<PathBuf>,
    /// Ranks this folder among the others for each block.
    pub seed: u64,
    pub index: Arc<Index>,
    pub segments: Arc<SegmentStore>,
    pub disk: Arc<Disk>,
    pub(super) pins: Arc<Pins>,
    /// Set once every file is in the index, and so the space is known.
    pub scanned: CancellationToken,
    /// `None` once the scan has dropped their blocks.
    pub(super) dropped_during_scan: Mutex<Option<HashSet<ObjectId>>>,
    /// Held while a block's file gets another label and name, or is packed.
    pub(super) renaming: Mutex<()>,
    failed_write: Mutex<Option<Instant>>,
    lock: Mutex<folder::Lock>,
}

impl Volume {
    pub fn open(
        dir: &Path,
        capacity: u64,
        pins: &Arc<Pins>,
        engine: &Engine,
        max_open_files: usize,
    ) -> anyhow::Result<Arc<Self>> {
        let lock = Mutex::new(folder::lock(dir, ROLE)?);
        let index = Arc::new(Index::new(capacity - FOLDER_BYTES.min(capacity / 16), max_open_files));
        let disk = Disk::start(dir, engine, DEADLINE).context("cannot start the disk's threads")?;
        Arc::new(Self {
            lock,
            dir: dir.to_owned(),
            read_only_view: folder::read_only_view(dir),
            seed: fingerprint(&[dir.as_os_str().as_encoded_bytes()]) as u64,
            segments: Arc::new(SegmentStore::new(dir, &disk, &index)),
            index,
            disk,
            pins: pins.clone(),
            scanned: CancellationToken::new(),
            dropped_during_scan: Mutex::new(Some(HashSet::new())),
            renaming: Mutex::default(),
            failed_write: Mutex::default(),
        })
        .start_upkeep()
    }

    pub(super) fn path_of(&self, block: &Block) -> PathBuf {
        Self::path_in(&self.dir, block)
    }

    pub(super) fn path_in(dir: &Path, block: &Block) -> PathBuf {
        let name = block.file_name();
        dir.join(format!("blocks/{}/{name}", &name[..2]))
    }

    pub(super) fn priority_of(&self, block: &Block, priority: Priority) -> Priority {
        if self.pins.covers(&block.key) { Priority::Pinned } else { priority }
    }

    pub(super) fn insert(&self, block: Block, priority: Priority, reserved: u64) -> Option<Block> {
        self.index.insert(block, self.priority_of(&block, priority), reserved)
    }

    /// The blocks are out of reach at once, and their files go in the background.
    pub fn drop_objects(&self, objects: &[ObjectId]) {
        if let Some(dropped) = &mut *self.dropped_during_scan.lock() {
            dropped.extend(objects.iter().take(MAX_DROPS_DURING_SCAN - dropped.len()));
        }
        let blocks = objects.iter().flat_map(|object| self.index.remove_object(*object));
        self.unlink_in_background(blocks);
    }

    pub(super) fn drop_block(&self, block: Block) {
        self.index.remove_packed(&block);
        self.unlink_in_background(self.index.remove_file(&block).then_some(block).into_iter());
    }

    pub(super) fn unlink_in_background(&self, blocks: impl Iterator<Item = Block>) {
        let paths: Vec<_> = blocks.map(|block| self.path_of(&block)).collect();
        if !paths.is_empty() {
            self.disk.in_background(move || paths.iter().for_each(|path| drop(std::fs::remove_file(path))));
        }
    }

    /// Whether the block may have a file that the scan has not come to.
    pub(super) fn may_be_unlisted(&self, block: &Block) -> bool {
        self.dropped_during_scan.lock().as_ref().is_some_and(|dropped| !dropped.contains(&block.key.object))
    }

    pub async fn find(self: &Arc<Self>, block: &Block) -> Option<Data> {
        if !self.disk.is_healthy() {
            return None;
        } else if !block.is_packed() {
            return self.find_file(block).await.map(Data::File);
        } else if let Some(data) = self.segments.find(block).await {
            return Some(data);
        }
        match self.find_file(block).await {
            Some(file) => {
                self.pack_file(*block);
                Some(Data::File(file))
            }
            // It may have been packed since the first look.
            None => self.segments.find(block).await,
        }
    }

    async fn find_file(&self, block: &Block) -> Option<Arc<CheckedFile>> {
        match self.index.touch(block) {
            Some(Some(file)) => return Some(file),
            // The scan may have listed it, and ended, since the first look.
            None if !self.may_be_unlisted(block) && self.index.touch(block).is_none() => return None,
            _ => {}
        }
        let is_own = |label: &[u8]| label.starts_with(&block.id());
        match Box::pin(CheckedFile::open(&self.disk, self.path_of(block), block.len(), is_own)).await {
            Ok(file) => {
                if !block.is_packed() {
                    self.index.keep_open(block, file.clone());
                }
                Some(file)
            }
            Err(error) => {
                Box::pin(self.reject_file(block, &error)).await;
                None
            }
        }
    }

    /// Drops a block that could not be read.
    pub async fn reject(&self, block: &Block, error: &FileError) {
        if error.is_lasting() {
            self.segments.reject(block, error);
        }
        self.reject_file(block, error).await;
    }

    async fn reject_file(&self, block: &Block, error: &FileError) {
        if !error.is_lasting() || !self.index.remove_file(block) {
            return;
        }
        if !matches!(error, FileError::Missing) {
            metrics::DAMAGED_BLOCKS.inc();
            tracing::warn!(file = %self.path_of(block).display(), %error, "dropping a block");
            self.unlink(vec![*block]).await;
        }
    }

    pub(super) async fn unlink(&self, blocks: Vec<Block>) {
        if blocks.is_empty() {
            return;
        }
        let paths: Vec<_> = blocks.iter().map(|block| self.path_of(block)).collect();
        self.disk.clean_up(move || paths.iter().for_each(|path| drop(std::fs::remove_file(path)))).await;
    }

    pub fn takes_writes(&self) -> bool {
        self.disk.is_healthy() && self.failed_write.lock().is_none_or(|at| at.elapsed() > WRITE_PAUSE)
    }

    pub fn note_failed_write(&self, error: &io::Error) {
        let previous = self.failed_write.lock().replace(Instant::now());
        if previous.is_none_or(|at| at.elapsed() > 30 * WRITE_PAUSE) {
            tracing::warn!(dir = %self.dir.display(), %error, "cannot write to the cache; reads come from the origin");
        }
    }

    /// Deletes the victims' files, and waits until evicted segments are gone too. False if that takes too long.
    pub(super) async fn await_room(&self, victims: Vec<Block>) -> bool {
        self.unlink(victims).await;
        let reclaimed = async {
            loop {
                let next = self.segments.reclaimed.notified();
                if self.index.is_reclaimed() {
                    return;
                }
                next.await;
            }
        };
        tokio::time::timeout(ROOM_TIMEOUT, reclaimed).await.is_ok()
    }

    /// The next start deletes what is left under such a name.
    pub(super) fn new_draft_path(&self) -> PathBuf {
        self.dir.join(format!("filling/{:032x}", fastrand::u128(..)))
    }

    /// Tries again if a folder was missing.
    pub(super) async fn with_folders<T, F>(self: &Arc<Self>, create: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        match create().await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let volume = self.clone();
                self.disk.run(move || volume.restore_folders()).await?;
                create().await
            }
            created => created,
        }
    }

    /// Somebody may have deleted the folder, and with it what the lock was on.
    pub(super) fn restore_folders(&self) -> io::Result<()> {
        let mut lock = self.lock.lock();
        if lock.is_void() {
            *lock = folder::lock(&self.dir, ROLE).map_err(io::Error::other)?;
        }
        ["filling", store::FOLDER].into_iter().try_for_each(|name| folder::create(&self.dir.join(name)))
    }
}

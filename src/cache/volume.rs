//! One cache folder: `blocks/XX/NAME` for whole blocks, `records/XX/NAME` for records, and `filling/` for those on
//! their way.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cache::block::{Block, MAX_LABEL_BYTES};
use crate::cache::data::SMALL_BYTES;
use crate::cache::eviction::Priority;
use crate::cache::index::Index;
use crate::cache::label::LabelName;
use crate::cache::object::ObjectId;
use crate::cache::pins::Pins;
use crate::disk::{CheckedFile, CheckedWriter, Disk, Engine, FileError, folder, small};
use crate::s3::fingerprint;
use crate::telemetry::metrics::{self, Counted};

const ROLE: &str = "cache folder";
const DEADLINE: Duration = Duration::from_secs(5);
/// How long nothing is written after a write has failed, as on a disk that something else has filled.
const WRITE_PAUSE: Duration = Duration::from_secs(2);
/// The 256 folders under each of `blocks` and `records` take a page each.
const FOLDER_BYTES: u64 = 517 * 4096;
/// Beyond these, the blocks of objects that are written or deleted during a scan stay until they are displaced.
const MAX_DROPS_DURING_SCAN: usize = 1 << 20;

pub struct Volume {
    pub dir: PathBuf,
    /// Ranks this folder among the others for each block.
    pub seed: u64,
    pub index: Index,
    pub disk: Arc<Disk>,
    resident: small::ResidentReader,
    pins: Arc<Pins>,
    /// Set once every file is in the index, and so the space is known.
    pub scanned: CancellationToken,
    /// `None` once the scan has dropped their blocks.
    dropped_during_scan: Mutex<Option<HashSet<ObjectId>>>,
    /// Held while a block's file gets another label and name.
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
        let volume = Arc::new(Self {
            lock: Mutex::new(folder::lock(dir, ROLE)?),
            dir: dir.to_owned(),
            seed: fingerprint(&[dir.as_os_str().as_encoded_bytes()]) as u64,
            index: Index::new(capacity - FOLDER_BYTES.min(capacity / 16), max_open_files),
            disk: Disk::start(dir, engine, DEADLINE).context("cannot start the disk's threads")?,
            resident: Default::default(),
            pins: pins.clone(),
            scanned: CancellationToken::new(),
            dropped_during_scan: Mutex::new(Some(HashSet::new())),
            renaming: Mutex::default(),
            failed_write: Mutex::default(),
        });
        let (scanning, counted) = (volume.clone(), Counted::new(&metrics::CACHE_SCANNING));
        std::thread::Builder::new().name("scan".into()).spawn(move || {
            scanning.scan();
            scanning.scanned.cancel();
            drop(counted);
        })?;
        Ok(volume)
    }

    pub(super) fn path_of(&self, block: &Block) -> PathBuf {
        let (name, folder) = (block.file_name(), if block.key.is_record() { "/records/" } else { "/blocks/" });
        let parts = [self.dir.as_os_str().as_bytes(), folder.as_bytes(), &name.as_bytes()[..2], b"/", name.as_bytes()];
        OsString::from_vec(parts.concat()).into()
    }

    pub(super) fn insert(&self, block: Block, priority: Priority, reserved: u64) -> Option<Block> {
        self.index.insert(block, if self.pins.covers(&block.key) { Priority::Pinned } else { priority }, reserved)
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
        self.unlink_in_background(self.index.remove(&block).then_some(block).into_iter());
    }

    fn unlink_in_background(&self, blocks: impl Iterator<Item = Block>) {
        let paths: Vec<_> = blocks.map(|block| self.path_of(&block)).collect();
        if !paths.is_empty() {
            self.disk.in_background(move || paths.iter().for_each(|path| drop(std::fs::remove_file(path))));
        }
    }

    /// Whether the block may have a file that the scan has not come to.
    pub(super) fn may_be_unlisted(&self, block: &Block) -> bool {
        self.dropped_during_scan.lock().as_ref().is_some_and(|dropped| !dropped.contains(&block.key.object))
    }

    fn scan(&self) {
        while crate::faults::is_on("scan_hang") {
            std::thread::sleep(Duration::from_millis(10));
        }
        let list = |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten();
        let remove = |block: Block| drop(std::fs::remove_file(self.path_of(&block)));
        // The folder may hold somebody else's files too.
        let is_draft = |name: &[u8]| name.len() == 32 && name.iter().all(u8::is_ascii_hexdigit);
        let drafts = list(self.dir.join("filling")).filter(|file| is_draft(file.file_name().as_bytes()));
        drafts.for_each(|file| drop(std::fs::remove_file(file.path())));
        let mut blocks = 0u64;
        for file in
            list(self.dir.join("records")).chain(list(self.dir.join("blocks"))).flat_map(|folder| list(folder.path()))
        {
            let Some(block) = file.file_name().to_str().and_then(Block::from_file_name) else { continue };
            if self.dropped_during_scan.lock().as_ref().is_some_and(|dropped| dropped.contains(&block.key.object)) {
                remove(block);
            // A block that is listed already may have been renamed since the folder was read.
            } else if self.index.held(&block.key).is_none() || file.path().exists() {
                self.insert(block, Priority::Wanted, 0).into_iter().for_each(remove);
                blocks += u64::from(!block.key.is_record());
            }
        }
        let dropped = self.dropped_during_scan.lock().take().unwrap_or_default();
        dropped.into_iter().flat_map(|object| self.index.remove_object(object)).for_each(remove);
        // The cap may be lower than it was.
        self.index.reserve(0, Priority::Wanted).into_iter().flatten().for_each(remove);
        tracing::info!(dir = %self.dir.display(), blocks, "cache folder scanned");
    }

    /// A small block, if the kernel has its file in memory.
    pub fn read_resident(&self, block: &Block) -> Option<Bytes> {
        self.disk
            .is_healthy()
            .then(|| self.resident.read(&self.path_of(block), block.len(), &block.id(), MAX_LABEL_BYTES))?
    }

    pub async fn find(&self, block: &Block) -> Option<Arc<CheckedFile>> {
        if !self.disk.is_healthy() {
            return None;
        }
        match self.index.touch(block) {
            Some(Some(file)) => return Some(file),
            // The scan may have listed it, and ended, since the first look.
            None if !self.may_be_unlisted(block) && self.index.touch(block).is_none() => return None,
            _ => {}
        }
        let is_own = |label: &[u8]| label.starts_with(&block.id());
        match Box::pin(CheckedFile::open(&self.disk, self.path_of(block), block.len(), is_own)).await {
            Ok(file) => {
                if block.len() > SMALL_BYTES {
                    self.index.keep_open(block, file.clone());
                }
                Some(file)
            }
            Err(error) => {
                Box::pin(self.reject(block, &error)).await;
                None
            }
        }
    }

    /// Drops a block that could not be read.
    pub async fn reject(&self, block: &Block, error: &FileError) {
        let is_bad_sector = matches!(error, FileError::Io(error) if error.raw_os_error() == Some(libc::EIO));
        if (matches!(error, FileError::Io(_)) && !is_bad_sector) || !self.index.remove(block) {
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

    /// Makes room for the block. `None` if fills in flight hold all the space.
    pub async fn begin(self: &Arc<Self>, block: Block, name: &LabelName, priority: Priority) -> Option<Draft> {
        let victims = self.index.reserve(block.cost(), priority)?;
        let path = self.new_draft_path();
        let draft =
            Draft { volume: self.clone(), block, label: name.label(&block), priority, path, is_published: false };
        self.unlink(victims).await;
        Some(draft)
    }

    /// The next start deletes what is left under such a name.
    pub(super) fn new_draft_path(&self) -> PathBuf {
        self.dir.join(format!("filling/{:032x}", fastrand::u128(..)))
    }

    /// Somebody may have deleted the folder, and with it what the lock was on.
    pub(super) fn restore_folders(&self) -> io::Result<()> {
        let mut lock = self.lock.lock();
        if lock.is_void() {
            *lock = folder::lock(&self.dir, ROLE).map_err(io::Error::other)?;
        }
        folder::create(&self.dir.join("filling"))
    }
}

/// A block's reserved space and unfinished file. Dropping it gives up both.
pub struct Draft {
    volume: Arc<Volume>,
    block: Block,
    label: Vec<u8>,
    priority: Priority,
    path: PathBuf,
    is_published: bool,
}

impl Draft {
    pub async fn create(&self) -> io::Result<CheckedWriter> {
        let create = || CheckedWriter::create(&self.volume.disk, self.path.clone(), self.block.len());
        match create().await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let volume = self.volume.clone();
                self.volume.disk.run(move || volume.restore_folders()).await?;
                create().await
            }
            created => created,
        }
    }

    /// Nothing is synced: after a power cut a torn file fails its checks, and is fetched again.
    pub async fn publish(self, writer: CheckedWriter, is_void: &Mutex<bool>) -> io::Result<()> {
        let file = writer.seal(&self.label).await?;
        let (from, to) = (self.path.clone(), self.volume.path_of(&self.block));
        self.volume.disk.run(move || rename(&from, &to)).await?;
        file.finalize();
        self.list(Some(file), is_void).await;
        Ok(())
    }

    /// Writes the whole file in one call, as handing each step to a thread would cost more than the step.
    pub async fn publish_small(self, data: Bytes, is_void: &Mutex<bool>) -> io::Result<()> {
        let (volume, block, label, path) = (self.volume.clone(), self.block, self.label.clone(), self.path.clone());
        let store = move || {
            let write = || small::write(&path, &data, &label);
            match write() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    volume.restore_folders().and_then(|()| write())
                }
                written => written,
            }?;
            rename(&path, &volume.path_of(&block))
        };
        self.volume.disk.run(store).await?;
        self.list(None, is_void).await;
        Ok(())
    }

    /// Under the lock on `is_void`, so that a drop of the object either voids the fill or finds its block.
    async fn list(mut self, file: Option<Arc<CheckedFile>>, is_void: &Mutex<bool>) {
        let spent = match &*is_void.lock() {
            true => {
                self.volume.index.remove(&self.block);
                Some(self.block)
            }
            false => {
                self.is_published = true;
                let replaced = self.volume.insert(self.block, self.priority, self.block.cost());
                file.into_iter().for_each(|file| self.volume.index.keep_open(&self.block, file));
                replaced
            }
        };
        self.volume.unlink(spent.into_iter().collect()).await;
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            let path = std::mem::take(&mut self.path);
            self.volume.index.release(self.block.cost());
            self.volume.disk.in_background(move || drop(std::fs::remove_file(path)));
        }
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to).or_else(|_| {
        folder::create(to.parent().unwrap_or(to))?;
        std::fs::rename(from, to)
    })
}

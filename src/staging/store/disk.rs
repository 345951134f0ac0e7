//! A stage in `state_dir/stage`, on this node's own disk.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::disk::{CheckedFile, CheckedWriter, DIRECT_ALIGNMENT, Disk, Engine, FileError, folder};
use crate::faults;
use crate::hashing::{Md5, Md5Pool};
use crate::net::memory_budget;
use crate::s3::ByteStream;
use crate::s3::stream::aligned;
use crate::staging::store::error::StageError;
use crate::staging::store::names::{self, DATA, FOLDERS};
use crate::staging::store::records::{Part, Record};
use crate::staging::store::{DISK_NAME_PREFIX, DataStream, Entry, Location, Store, Stored};
use crate::telemetry::metrics;

/// A sync behind gigabytes of dirty pages can take long, and here there is no other copy to turn to.
const DEADLINE: Duration = Duration::from_secs(60);
const TEMPORARY: &str = "tmp";
/// The folder may have been there before nearside, so only files with this name are cleared from it.
const TEMPORARY_PREFIX: &str = "nearside-unfinished-";
const MAX_DOCUMENT_BYTES: u64 = 64 << 20;
const READ_BYTES: u64 = 256 << 10;
/// Left free on the file system, so that the records of accepted data can always be written.
const HEADROOM_BYTES: u64 = 64 << 20;
/// A claim that no `put_data` has taken up by then was a peer's that has gone.
const CLAIM_LIFE: Duration = Duration::from_secs(60);

/// An upload fills one buffer while another is written. Long writes cost less CPU, but in a crowd both buffers must
/// fit in the upload's share of the clients' memory.
fn write_len() -> usize {
    let share = if memory_budget::is_crowded() { 0 } else { memory_budget::size() / 1024 };
    share.next_multiple_of(DIRECT_ALIGNMENT).clamp(256 << 10, 2 << 20)
}

#[derive(Default)]
struct Space {
    used: u64,
    files: HashMap<String, u64>,
    claims: HashMap<String, Instant>,
}

impl Space {
    fn set(&mut self, name: &str, size: Option<u64>) {
        self.claims.remove(name);
        let before = match size {
            Some(size) => self.files.insert(name.to_owned(), size),
            None => self.files.remove(name),
        };
        self.used = self.used - before.unwrap_or(0) + size.unwrap_or(0);
        metrics::STAGE_DISK_USED_BYTES.set(self.used as i64);
    }
}

pub struct DiskStore {
    name: String,
    dir: PathBuf,
    disk: Arc<Disk>,
    md5: Md5Pool,
    pub capacity: u64,
    space: Mutex<Space>,
    is_draining: AtomicBool,
    is_in_memory: bool,
}

impl DiskStore {
    pub fn open(dir: &Path, node: &str, capacity: u64, engine: &Engine) -> anyhow::Result<Arc<Self>> {
        let prepare = || -> io::Result<Space> {
            FOLDERS.iter().chain([&TEMPORARY]).try_for_each(|name| folder::create(&dir.join(name)))?;
            for file in std::fs::read_dir(dir.join(TEMPORARY))?.flatten() {
                if file.file_name().to_str().is_some_and(|name| name.starts_with(TEMPORARY_PREFIX)) {
                    let _ = std::fs::remove_file(file.path());
                }
            }
            // The folders themselves must outlast a power cut, up to state_dir's own entry.
            for folder in dir.canonicalize()?.ancestors().take(3) {
                File::open(folder).map_or(Ok(()), |folder| folder.sync_all())?;
            }
            let mut space = Space::default();
            for file in std::fs::read_dir(dir.join(DATA))? {
                let file = file?;
                space.set(&format!("{DATA}{}", file.file_name().display()), Some(file.metadata()?.len()));
            }
            Ok(space)
        };
        Ok(Arc::new(Self {
            space: Mutex::new(prepare().with_context(|| format!("cannot use the stage in {}", dir.display()))?),
            name: format!("{DISK_NAME_PREFIX}{node}"),
            dir: dir.to_owned(),
            disk: Disk::start(dir, engine, DEADLINE).context("cannot start the stage's threads")?,
            md5: Md5Pool::start().context("cannot start the stage's threads")?,
            capacity,
            is_draining: AtomicBool::new(false),
            is_in_memory: folder::is_in_memory(dir),
        }))
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, SeqCst);
    }

    pub fn used(&self) -> u64 {
        self.space.lock().used
    }

    fn path_of(&self, name: &str) -> Result<PathBuf, StageError> {
        let invalid = || StageError::Unavailable(format!("`{}` is not a name in a stage", name.escape_debug()));
        names::is_valid(name).then(|| self.dir.join(name)).ok_or_else(invalid)
    }

    fn failed(&self, error: io::Error) -> StageError {
        StageError::Unavailable(format!("{}: {error}", self.dir.display()))
    }

    fn temporary(&self) -> Unfinished<'_> {
        Unfinished {
            store: self,
            path: self.dir.join(format!("{TEMPORARY}/{TEMPORARY_PREFIX}{:032x}", fastrand::u128(..))),
            claim: None,
        }
    }

    async fn write_data(
        &self,
        name: &str,
        size: u64,
        body: ByteStream,
        mut md5: Option<&mut Md5<'_>>,
    ) -> Result<(), StageError> {
        let (to, mut temporary) = (self.path_of(name)?, self.temporary());
        self.space.lock().set(name, Some(size));
        temporary.claim = Some(name);
        let failed = |error| self.failed(error);
        let mut writer = CheckedWriter::create(&self.disk, temporary.path.clone(), size).await.map_err(failed)?;
        writer.bypass_page_cache();
        let mut body = aligned(body, DIRECT_ALIGNMENT, write_len);
        while let Some(piece) = body.try_next().await.map_err(StageError::Body)? {
            if let Some(md5) = &mut md5 {
                md5.update(piece.clone()).await;
            }
            writer.append(vec![piece]).await.map_err(failed)?;
        }
        md5.into_iter().for_each(Md5::end);
        let file = writer.seal(name.as_bytes()).await.map_err(failed)?;
        if !faults::is_on("mutant_no_data_sync") {
            file.sync().await.map_err(failed)?;
        }
        self.publish(temporary.path.clone(), to).await.map_err(failed)?;
        temporary.claim = None;
        Ok(())
    }

    /// Gives a synced file its name, for good.
    async fn publish(&self, from: PathBuf, to: PathBuf) -> io::Result<()> {
        let folder = to.parent().unwrap_or(&to).to_owned();
        self.disk.run(move || std::fs::rename(from, to)).await?;
        self.sync_folder(folder).await
    }

    async fn sync_folder(&self, path: PathBuf) -> io::Result<()> {
        let folder = Arc::new(self.disk.run(move || File::open(path)).await?);
        if faults::is_on("mutant_no_folder_sync") { Ok(()) } else { self.disk.sync(&folder).await }
    }
}

/// A temporary file, and the room claimed for it. Dropping it gives up both.
struct Unfinished<'a> {
    store: &'a DiskStore,
    path: PathBuf,
    claim: Option<&'a str>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.claim.iter().for_each(|name| self.store.space.lock().set(name, None));
        let path = std::mem::take(&mut self.path);
        self.store.disk.in_background(move || drop(std::fs::remove_file(path)));
    }
}

#[async_trait]
impl Store for DiskStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Location<'_> {
        Location::OwnDisk
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError> {
        let (to, temporary) = (self.path_of(name)?, self.temporary());
        let write = async {
            let file = Arc::new(self.disk.create(temporary.path.clone()).await?);
            self.disk.write(&file, 0, vec![bytes]).await?;
            self.disk.sync(&file).await?;
            self.publish(temporary.path.clone(), to).await
        };
        write.await.map_err(|error| self.failed(error))
    }

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError> {
        let path = self.path_of(name)?;
        let read = async {
            let open = move || {
                File::open(path).and_then(|file| Ok((file.metadata()?.len().min(MAX_DOCUMENT_BYTES) as usize, file)))
            };
            let (len, file) = self.disk.run(open).await?;
            self.disk.read(&Arc::new(file), 0, vec![0; len], len).await
        };
        match read.await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(bytes.map_err(|error| self.failed(error))?.into())),
        }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError> {
        let folder = FOLDERS.into_iter().find(|folder| prefix.starts_with(folder));
        let folder = folder.ok_or_else(|| self.failed(io::ErrorKind::InvalidInput.into()))?;
        let (dir, prefix) = (self.dir.join(folder), prefix.to_owned());
        let list = move || {
            let mut entries = Vec::new();
            for file in std::fs::read_dir(dir)? {
                let file = file?;
                let name = format!("{folder}{}", file.file_name().display());
                if name.starts_with(&prefix) && names::is_valid(&name) {
                    match file.metadata() {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                        Err(error) => return Err(error),
                        Ok(file) if file.is_file() => {
                            entries.push(Entry { name, modified: file.modified()?, size: file.len() })
                        }
                        Ok(_) => {}
                    }
                }
            }
            Ok(entries)
        };
        self.disk.run(list).await.map_err(|error| self.failed(error))
    }

    /// Not synced: whatever comes back after a power cut is freed again.
    async fn delete(&self, name: &str) -> Result<(), StageError> {
        let path = self.path_of(name)?;
        match self.disk.run(move || std::fs::remove_file(path)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(self.failed(error)),
            _ => self.space.lock().set(name, None),
        }
        Ok(())
    }

    async fn reserve(&self, name: &str, size: u64) -> bool {
        if self.is_draining.load(SeqCst) || self.is_in_memory || !self.disk.is_healthy() || faults::is_on("disk_full") {
            return false;
        }
        let dir = self.dir.clone();
        let Ok(system) = self.disk.run(move || Ok(rustix::fs::statvfs(dir)?)).await else { return false };
        let mut space = self.space.lock();
        let lapsed: Vec<_> = space.claims.extract_if(|_, at| at.elapsed() > CLAIM_LIFE).collect();
        lapsed.iter().for_each(|(name, _)| space.set(name, None));
        let fits = space.used.saturating_add(size) <= self.capacity
            && size.saturating_add(HEADROOM_BYTES) <= system.f_bavail.saturating_mul(system.f_frsize);
        if fits && size > 0 {
            space.set(name, Some(size));
            space.claims.insert(name.to_owned(), Instant::now());
        }
        fits
    }

    async fn objection(&self) -> Result<Option<&'static str>, StageError> {
        Ok(self.is_in_memory.then_some("state_dir/stage is in memory, so a reboot would lose staged writes"))
    }

    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError> {
        let mut md5 = self.md5.hasher();
        self.write_data(name, size, body, Some(&mut md5)).await?;
        Ok(Stored { etag: format!("\"{}\"", hex::encode(md5.finish().await)), sums: String::new() })
    }

    async fn put_copy(&self, name: &str, size: u64, body: ByteStream) -> Result<(), StageError> {
        self.write_data(name, size, body, None).await
    }

    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError> {
        let (from, to) = (self.path_of(&part.data)?, self.path_of(name)?);
        // Damaged data must not replace a good object.
        self.read_data(part, 0..part.size).try_for_each(|_| std::future::ready(Ok(()))).await?;
        // A sweep goes by the date, and would take old data without a record for a leftover.
        let link = move || {
            File::open(&from)?.set_modified(SystemTime::now())?;
            std::fs::hard_link(from, to)
        };
        self.disk.run(link).await.map_err(|error| self.failed(error))?;
        self.space.lock().set(name, Some(part.size));
        self.sync_folder(self.dir.join(DATA)).await.map_err(|error| self.failed(error))
    }

    async fn confirm(&self, record: &Record) -> Result<(), StageError> {
        // A disk that began to drain before it had the record may already count as empty.
        if !self.reserve(&record.id.record_name(), 0).await {
            return Err(StageError::Unavailable(format!("{} takes no new writes", self.name)));
        }
        let paths = record.parts.iter().map(|part| self.path_of(&part.data)).collect::<Result<Vec<_>, _>>()?;
        let look = move || paths.iter().try_for_each(|path| path.metadata().map(drop));
        // A process that was killed may have named a file and not synced its folder.
        let confirmed = async { self.disk.run(look).await.and(self.sync_folder(self.dir.join(DATA)).await) };
        confirmed.await.map_err(|error| self.failed(error))
    }

    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream {
        let (disk, path, name, size) = (self.disk.clone(), self.path_of(&part.data), part.data.clone(), part.size);
        let label = part.label.clone().unwrap_or_else(|| name.clone());
        let opened = async move {
            let path = path?;
            let failed = move |error| match error {
                FileError::Io(error) => StageError::Unavailable(format!("{name}: {error}")),
                error => StageError::Lost(format!("{name}: {error}")),
            };
            let file =
                CheckedFile::open(&disk, path, size, |found| found == label.as_bytes()).await.map_err(&failed)?;
            let end = range.end.min(size);
            let steps = (range.start / READ_BYTES..end.div_ceil(READ_BYTES)).filter(move |_| range.start < end);
            let reads = stream::iter(steps).map(move |step| {
                let file = file.clone();
                async move { file.read(range.start.max(step * READ_BYTES)..end.min((step + 1) * READ_BYTES)).await }
            });
            Ok::<_, StageError>(reads.buffered(1).map_err(failed))
        };
        stream::once(opened).try_flatten().boxed()
    }
}

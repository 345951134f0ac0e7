//! Keeps the body of a write on the cache's disks until the origin has said which version it is.
//!
//! The write never waits for it: a segment that finds no memory or no space is left out. Only the origin's reply tells
//! whether it puts the object under KMS, so the files are encrypted with a key that never leaves this process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use crate::cache::Cache;
use crate::cache::block::BLOCK_BYTES;
use crate::cache::volume::Volume;
use crate::s3::{ByteStream, S3Error};
use crate::telemetry::metrics;

/// One file. Each is freed as soon as its bytes are in blocks.
const SEGMENT_BYTES: u64 = BLOCK_BYTES;
/// What is encrypted and written at a time.
const CHUNK_BYTES: u64 = 256 << 10;
const TAG_BYTES: u64 = 16;

/// The chunks that wait for a disk: 64 MiB in all.
static CHUNKS: Semaphore = Semaphore::const_new(256);
/// Spools and their segments, each of which takes a few hundred bytes of memory.
static SLOTS: Semaphore = Semaphore::const_new(1 << 18);
/// With a chunk's number, a segment's serial makes a nonce that never repeats.
static SERIAL: AtomicU64 = AtomicU64::new(0);
static KEY: LazyLock<LessSafeKey> = LazyLock::new(|| {
    let mut key = [0; 32];
    getrandom::fill(&mut key).expect("the kernel gives random bytes");
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("the key has the algorithm's length"))
});

type Chunk = (Vec<u8>, SemaphorePermit<'static>);
/// `None` if it was left out.
type Written = Shared<BoxFuture<'static, Option<Arc<Segment>>>>;

/// Takes a body in as it passes by.
pub struct SpoolWriter {
    cache: Arc<Cache>,
    spool: Spool,
    seen: u64,
    chunk: Option<Chunk>,
    /// To the task that writes the open segment, unless that is being left out.
    chunks: Option<mpsc::UnboundedSender<Chunk>>,
}

impl SpoolWriter {
    pub fn new(cache: &Arc<Cache>, len: u64) -> Option<Self> {
        let spool = Spool { len, segments: Mutex::default(), _slot: SLOTS.try_acquire().ok()? };
        Some(Self { cache: cache.clone(), spool, seen: 0, chunk: None, chunks: None })
    }

    pub fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.seen < self.spool.len {
            if self.seen.is_multiple_of(SEGMENT_BYTES) {
                self.begin_segment();
            }
            let room = (CHUNK_BYTES - self.seen % CHUNK_BYTES).min(self.spool.len - self.seen) as usize;
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            if self.copy(now, room).is_none() {
                self.chunks = None;
            }
            (self.seen, bytes) = (self.seen + now.len() as u64, later);
        }
        self.seen += bytes.len() as u64;
    }

    /// `room` is what the open chunk still lacks.
    fn copy(&mut self, bytes: &[u8], room: usize) -> Option<()> {
        let chunks = self.chunks.as_ref()?;
        let new = || CHUNKS.try_acquire().ok().map(|held| (Vec::with_capacity(room + TAG_BYTES as usize), held));
        let mut chunk = self.chunk.take().or_else(new)?;
        chunk.0.extend_from_slice(bytes);
        if bytes.len() == room {
            return chunks.send(chunk).ok();
        }
        self.chunk = Some(chunk);
        Some(())
    }

    fn begin_segment(&mut self) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (cache, len) = (self.cache.clone(), SEGMENT_BYTES.min(self.spool.len - self.seen));
        let written = SLOTS.try_acquire().ok().map(|slot| {
            let task = tokio::spawn(Segment::write(cache, len, receiver, slot));
            task.map(|ended| ended.ok().flatten()).boxed().shared()
        });
        self.chunks = written.is_some().then_some(sender);
        self.spool.segments.get_mut().push(written);
    }

    /// `None` unless exactly the announced bytes have passed.
    pub fn finish(self) -> Option<Arc<Spool>> {
        (self.seen == self.spool.len).then(|| Arc::new(self.spool))
    }
}

/// A whole body, of which segments may be missing. Dropping it frees its files.
pub struct Spool {
    pub len: u64,
    segments: Mutex<Vec<Option<Written>>>,
    _slot: SemaphorePermit<'static>,
}

impl Spool {
    async fn segment(&self, offset: u64) -> Option<Arc<Segment>> {
        let written = self.segments.lock().get((offset / SEGMENT_BYTES) as usize)?.clone()?;
        written.await
    }

    pub async fn has(&self, range: &Range<u64>) -> bool {
        for (start, _) in cut(range.clone(), SEGMENT_BYTES) {
            if self.segment(start).await.is_none() {
                return false;
            }
        }
        true
    }

    /// Ends in an error at a missing or damaged byte.
    pub fn read(self: Arc<Self>, range: Range<u64>) -> ByteStream {
        let opened = stream::iter(cut(range, SEGMENT_BYTES)).then(move |(start, within)| {
            let spool = self.clone();
            async move {
                let segment = spool.segment(start).await.filter(|segment| within.end <= segment.len);
                let segment = segment.ok_or(io::ErrorKind::NotFound)?;
                let path = segment.path.clone();
                let file = Arc::new(segment.volume.disk.run(move || File::open(path)).await?);
                let chunks = stream::iter(cut(within, CHUNK_BYTES));
                io::Result::Ok(chunks.then(move |(start, within)| segment.clone().read(file.clone(), start, within)))
            }
        });
        opened
            .try_flatten()
            .map_err(|error| S3Error::unavailable(format!("The spool cannot be read: {error}.")))
            .boxed()
    }

    /// Frees the segments that end at or before `offset`.
    pub fn free_before(&self, offset: u64) {
        let count = if offset >= self.len { usize::MAX } else { (offset / SEGMENT_BYTES) as usize };
        self.segments.lock().iter_mut().take(count).for_each(|segment| *segment = None);
    }
}

/// The start of each unit that `range` touches, and the part of the range within it.
fn cut(range: Range<u64>, unit: u64) -> impl Iterator<Item = (u64, Range<u64>)> {
    let first = if range.is_empty() { range.end } else { range.start - range.start % unit };
    (first..range.end)
        .step_by(unit as usize)
        .map(move |start| (start, range.start.saturating_sub(start)..unit.min(range.end - start)))
}

struct Segment {
    volume: Arc<Volume>,
    path: PathBuf,
    len: u64,
    serial: u64,
    _slot: SemaphorePermit<'static>,
}

impl Segment {
    fn cost_of(len: u64) -> u64 {
        (len + len.div_ceil(CHUNK_BYTES) * TAG_BYTES).next_multiple_of(4096) + 256
    }

    /// The nonce and the place in the file of the chunk that begins at `start`.
    fn locate(&self, start: u64) -> (Nonce, u64) {
        let (index, mut nonce) = (start / CHUNK_BYTES, [0; 12]);
        nonce[..8].copy_from_slice(&self.serial.to_le_bytes());
        nonce[8..].copy_from_slice(&(index as u32).to_le_bytes());
        (Nonce::assume_unique_for_key(nonce), start + index * TAG_BYTES)
    }

    async fn write(
        cache: Arc<Cache>,
        len: u64,
        mut chunks: mpsc::UnboundedReceiver<Chunk>,
        slot: SemaphorePermit<'static>,
    ) -> Option<Arc<Self>> {
        // A body that stalls at once displaces nothing.
        let mut first = Some(chunks.recv().await?);
        let serial = SERIAL.fetch_add(1, SeqCst);
        // Until its scan has ended, a folder's space is unknown, and the scan would delete the file.
        let usable = || cache.volumes.iter().filter(|volume| volume.takes_writes() && volume.scanned.is_cancelled());
        let volume = usable().nth(serial as usize % usable().count().max(1))?.clone();
        let victims = volume.index.reserve_for_spool(Self::cost_of(len))?;
        metrics::CACHE_SPOOLED_BYTES.add(Self::cost_of(len) as i64);
        let segment = Self { path: volume.new_draft_path(), volume, len, serial, _slot: slot };
        let (volume, path) = (&segment.volume, segment.path.clone());
        volume.await_room(victims).await.then_some(())?;
        let failed = |error: io::Error| volume.note_failed_write(&error);
        let file = Arc::new(volume.with_folders(|| volume.disk.create(path.clone())).await.map_err(failed).ok()?);
        for start in (0..len).step_by(CHUNK_BYTES as usize) {
            let (mut bytes, _held) = if let Some(first) = first.take() { first } else { chunks.recv().await? };
            let (nonce, offset) = segment.locate(start);
            KEY.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes).ok()?;
            volume.disk.write(&file, offset, vec![bytes.into()]).await.map_err(failed).ok()?;
        }
        Some(Arc::new(segment))
    }

    async fn read(self: Arc<Self>, file: Arc<File>, start: u64, within: Range<u64>) -> io::Result<Bytes> {
        let ((nonce, offset), len) = (self.locate(start), (CHUNK_BYTES.min(self.len - start) + TAG_BYTES) as usize);
        let mut bytes = self.volume.disk.read(&file, offset, vec![0; len], len).await?;
        KEY.open_in_place(nonce, Aad::empty(), &mut bytes).map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Bytes::from(bytes).slice(within.start as usize..within.end as usize))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        self.volume.index.release_from_spool(Self::cost_of(self.len));
        metrics::CACHE_SPOOLED_BYTES.add(-(Self::cost_of(self.len) as i64));
        self.volume.disk.in_background(move || drop(std::fs::remove_file(path)));
    }
}

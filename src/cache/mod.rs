//! The blocks that this node holds, in its folders and, the smallest, in memory.
//!
//! Blocks know nothing of callers. Whoever reads one must hold a validation for its version.

pub mod adopt;
pub mod block;
pub mod clock_cache;
pub mod data;
pub mod draft;
pub mod eviction;
pub mod file_table;
pub mod fill;
pub mod ghosts;
pub mod headers;
pub mod index;
pub mod insert;
pub mod label;
pub mod loan;
pub mod object;
pub mod pins;
pub mod priority;
pub mod purge;
pub mod record;
pub mod repack;
pub mod segments;
pub mod singleflight;
pub mod spool;
pub mod upkeep;
pub mod volume;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use crate::cache::block::SMALL_BYTES;
use crate::cache::pins::Pins;
use crate::cache::singleflight::Fills;
use crate::cache::volume::Volume;
use crate::config;
use crate::disk::{Engine, FileError};
use crate::net::Segment;

pub use block::{BLOCK_BYTES, Block, BlockKey, Grain, MAX_PACKED_BYTES};
pub use clock_cache::ClockCache;
pub use data::Data;
pub use eviction::Priority;
pub use fill::{FillEntry, FillGuard, Urgency};
pub use label::LabelName;
pub use object::{ObjectId, ObjectInfo, Stamp, Version};
pub use purge::Search;
pub use singleflight::{Fill, Hops};

const ADMIT_ONE_IN: u8 = 8;

struct InMemory {
    version: Version,
    bytes: Bytes,
    /// When its segment was last told of a use, in tenths of a second. Each telling takes locks that threads share.
    told: AtomicU32,
}

pub struct Cache {
    volumes: Vec<Arc<Volume>>,
    pub pins: Arc<Pins>,
    /// Only first blocks, so that an object's name is enough to drop it.
    small: ClockCache<BlockKey, InMemory>,
    fills: Mutex<Fills>,
    pub capacity: u64,
    /// The operator's word that the folders' file systems are encrypted.
    pub is_encrypted: bool,
}

impl Cache {
    /// Takes the folders, and starts to scan them in the background.
    pub fn open(
        settings: &config::Cache,
        state_dir: &Path,
        engine: &Engine,
        memory_bytes: u64,
        max_open_files: usize,
    ) -> anyhow::Result<Arc<Self>> {
        let (count, pins) = (settings.dirs.len(), Arc::new(Pins::load(state_dir)));
        let open = |dir: &std::path::PathBuf| {
            Volume::open(dir, settings.size.0 / count as u64, &pins, engine, max_open_files / count)
        };
        Ok(Arc::new(Self {
            volumes: settings.dirs.iter().map(open).collect::<Result<_, _>>()?,
            small: ClockCache::new(memory_bytes),
            pins,
            fills: Mutex::default(),
            capacity: if count == 0 { 0 } else { settings.size.0 },
            is_encrypted: settings.encrypted_disk,
        }))
    }

    /// The origin keeps an SSE-KMS object under a key that its owner can revoke, so no plain copy may lie on a disk.
    pub fn may_store(&self, info: &ObjectInfo) -> bool {
        self.is_encrypted || !info.uses_kms()
    }

    /// A range of an object, if it lies in one block or slice and can be had without waiting.
    pub fn try_get_range(&self, object: ObjectId, info: &ObjectInfo, range: &Range<u64>) -> Option<Segment> {
        [Grain::Block, Grain::Slice].into_iter().find_map(|grain| {
            let block = Block::at(object, info, grain, range.start);
            let held = Some(block.range()).filter(|held| range.start < range.end && range.end <= held.end)?;
            self.try_get(&block, range.start - held.start..range.end - held.start)
        })
    }

    /// The same for a range that counts from the start of the block.
    pub fn try_get(&self, block: &Block, range: Range<u64>) -> Option<Segment> {
        if !block.is_packed() {
            let file = self.healthy_volumes().find_map(|volume| volume.index.touch(block))??;
            return file.trusted_span(range).map(Segment::File);
        } else if block.len() > SMALL_BYTES {
            let span = self.volumes.iter().find_map(|volume| volume.segments.trusted_span(block, range.clone()));
            return span.map(Segment::File);
        }
        let mut bytes = self.try_get_small(block)?;
        bytes.truncate(range.end as usize);
        bytes.advance(range.start as usize);
        Some(Segment::Memory(bytes))
    }

    fn try_get_small(&self, block: &Block) -> Option<Bytes> {
        let now = self.volumes.first().map_or(0, |volume| (volume.index.now() / 100_000) as u32);
        let in_memory = self.small.with(&block.key, |held| {
            let is_due = || held.told.load(Relaxed) != now && held.told.swap(now, Relaxed) != now;
            (held.version == block.version).then(|| (held.bytes.clone(), is_due()))
        });
        let in_memory = in_memory.flatten().map(|(bytes, is_due)| {
            is_due.then(|| self.volumes.iter().find_map(|volume| volume.index.touch_packed(block, |_, _| ())));
            bytes
        });
        in_memory.or_else(|| {
            let bytes = self.volumes.iter().find_map(|volume| volume.segments.read_resident(block))?;
            // Only now and then, so that what is read often gets in, and an epoch over millions churns little.
            if fastrand::u8(..ADMIT_ONE_IN) == 0 {
                self.keep_copy_of_file(*block, &bytes);
            }
            Some(bytes)
        })
    }

    fn is_in_memory(&self, block: &Block) -> bool {
        self.small.with(&block.key, |held| held.version == block.version) == Some(true)
    }

    fn keep_in_memory(&self, block: Block, bytes: &Bytes) {
        if block.key.is_first() {
            // The allocator rounds up by as much as a quarter.
            let held = InMemory { version: block.version, bytes: bytes.clone(), told: u32::MAX.into() };
            self.small.insert(block.key, held, bytes.len() * 5 / 4 + 128);
        }
    }

    fn keep_copy_of_file(&self, block: Block, bytes: &Bytes) {
        self.keep_in_memory(block, bytes);
        // The object may have been dropped while its file was read.
        if !self.is_on_disk(&block) {
            self.small.remove(&block.key);
        }
    }

    pub async fn find(&self, block: &Block) -> Option<Data> {
        if block.is_packed()
            && block.len() <= SMALL_BYTES
            && let Some(bytes) = self.try_get_small(block)
        {
            return Some(Data::Memory(bytes));
        }
        for volume in &self.volumes {
            let Some(data) = Box::pin(volume.find(block)).await else { continue };
            if let Data::Memory(bytes) = &data {
                self.keep_copy_of_file(*block, bytes);
            }
            return Some(data);
        }
        None
    }

    /// Whether the block is listed. It does no I/O, and is not a use.
    pub fn holds(&self, block: &Block) -> bool {
        self.is_on_disk(block) || self.is_in_memory(block)
    }

    fn is_on_disk(&self, block: &Block) -> bool {
        self.healthy_volumes().any(|volume| volume.index.holds(block))
    }

    /// Whether fetching `block` would add nothing. `whole` is the block that it is a slice of, or itself.
    pub fn has_or_awaits(&self, block: &Block, whole: &Block) -> bool {
        self.holds(block) || self.holds(whole) || self.filling(&whole.key).is_some()
    }

    pub fn filling(&self, key: &BlockKey) -> Option<Fill> {
        self.fills.lock().by_place.get(key).cloned()
    }

    /// Whether some version of this place may be here.
    pub fn may_hold(&self, key: &BlockKey) -> bool {
        self.healthy_volumes().any(|volume| !volume.scanned.is_cancelled() || volume.index.has_place(key))
    }

    /// To be called when a block's bytes could not be read.
    pub async fn reject(&self, block: &Block, error: &FileError) {
        for volume in &self.volumes {
            volume.reject(block, error).await;
        }
    }

    pub fn prefetch_budget(&self) -> u64 {
        self.healthy_volumes().map(|volume| volume.index.prefetch_budget()).sum()
    }

    pub fn has_free_space(&self, block: &Block) -> bool {
        self.has_free_space_after(block, 0)
    }

    /// The same once blocks that cost `promised` have come in, spread over the disks.
    pub fn has_free_space_after(&self, block: &Block, promised: u64) -> bool {
        let cost = block.cost().saturating_add(promised / self.volumes.len().max(1) as u64);
        self.volume_for(&block.key)
            .is_some_and(|volume| volume.scanned.is_cancelled() && volume.index.has_free_space(cost))
    }

    /// The size of the folders whose disks work.
    pub fn working_capacity(&self) -> u64 {
        self.capacity / self.volumes.len().max(1) as u64 * self.healthy_volumes().count() as u64
    }

    pub async fn scanned(&self) {
        for volume in &self.volumes {
            volume.scanned.cancelled().await;
        }
    }

    pub fn is_scanned(&self) -> bool {
        self.volumes.iter().all(|volume| volume.scanned.is_cancelled())
    }

    pub fn takes_writes(&self) -> bool {
        self.volumes.iter().any(|volume| volume.takes_writes())
    }

    fn healthy_volumes(&self) -> impl Iterator<Item = &Arc<Volume>> {
        self.volumes.iter().filter(|volume| volume.disk.is_healthy())
    }

    /// The folder for a new block, by rendezvous hashing, so that an object's blocks spread over all disks.
    fn volume_for(&self, key: &BlockKey) -> Option<&Arc<Volume>> {
        let rank = |volume: &&Arc<Volume>| {
            let product = u128::from(key.spread() ^ volume.seed) * 0x9e37_79b9_7f4a_7c15;
            (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
        };
        self.volumes.iter().filter(|volume| volume.takes_writes()).max_by_key(rank)
    }
}

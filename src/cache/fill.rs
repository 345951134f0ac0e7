//! Bringing a block into the cache.
//!
//! A fill runs as a task of its own, so it outlives the reader that began it. However it ends, nobody is left waiting:
//! other callers learn only that it failed, and fetch the bytes in their own name.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::watch;

use crate::cache::Cache;
use crate::cache::block::{Block, BlockKey, SMALL_BYTES};
use crate::cache::data::Data;
use crate::cache::draft::Draft;
use crate::cache::eviction::Priority;
use crate::cache::label::LabelName;
use crate::cache::singleflight::{Fill, Fills, Hops, Progress, Provenance};
use crate::cache::volume::Volume;
use crate::s3::{ByteStream, stream};
use crate::telemetry::metrics::{self, Counted};
use crate::telemetry::trace;

/// Each holds a connection and about a MiB of buffers. A reader beyond them is served without the cache.
const MAX_FILLS: usize = 192;
const MAX_PREFETCH_FILLS: usize = 96;
const MIN_WRITE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    Prefetch,
    /// It shares the request of a fill that has been admitted, as do at most the other slices of that block.
    Follower,
}

pub enum FillEntry {
    Ours(FillGuard),
    Theirs(Fill),
    /// No disk takes writes yet, or there are too many fills.
    Refused,
}

/// The right to fill one place.
pub struct FillGuard {
    cache: Arc<Cache>,
    volume: Arc<Volume>,
    key: BlockKey,
    is_follower: bool,
    progress: watch::Sender<Option<Progress>>,
    provenance: Arc<Provenance>,
    _counted: Counted,
}

impl Cache {
    pub fn claim(self: &Arc<Self>, key: BlockKey, urgency: Urgency) -> FillEntry {
        self.claim_from(key, urgency, Hops::None)
    }

    pub fn claim_from(self: &Arc<Self>, key: BlockKey, urgency: Urgency, hops: Hops) -> FillEntry {
        let mut fills = self.fills.lock();
        if let Some(fill) = fills.by_place.get(&key) {
            return FillEntry::Theirs(fill.clone());
        }
        let limit = match urgency {
            Urgency::Now => MAX_FILLS,
            Urgency::Prefetch => MAX_PREFETCH_FILLS,
            Urgency::Follower => usize::MAX,
        };
        let has_room = fills.by_place.len() + fills.overtaken.len() - fills.followers < limit;
        // Until its scan has ended, a folder's space is unknown.
        let Some(volume) = self.volume_for(&key).filter(|volume| has_room && volume.scanned.is_cancelled()).cloned()
        else {
            return FillEntry::Refused;
        };
        let is_follower = urgency == Urgency::Follower;
        fills.followers += usize::from(is_follower);
        let (progress, watched) = watch::channel(None);
        let (is_peer_hit, name, is_void, abandoned) = Default::default();
        let provenance =
            Arc::new(Provenance { hops, is_peer_hit, name, is_void, abandoned, advanced_at: Instant::now().into() });
        fills.by_place.insert(key, Fill(watched, provenance.clone()));
        FillEntry::Ours(FillGuard {
            cache: self.clone(),
            volume,
            key,
            is_follower,
            progress,
            provenance,
            _counted: Counted::new(&metrics::FILLS),
        })
    }

    /// Frees the block's place of another version's fill, which goes on for the readers that it has.
    pub fn detach_other_version(&self, block: &Block) {
        let mut fills = self.fills.lock();
        let is_other = |fill: &Fill| fill.0.borrow().as_ref().is_some_and(|progress| progress.block != *block);
        if fills.by_place.get(&block.key).is_some_and(is_other) {
            let overtaken = fills.by_place.remove_entry(&block.key);
            fills.overtaken.extend(overtaken);
        }
    }
}

impl FillGuard {
    fn is_in(&self, fills: &Fills) -> bool {
        fills.by_place.get(&self.key).is_some_and(|fill| Arc::ptr_eq(&fill.1, &self.provenance))
    }

    pub fn provenance(&self) -> Arc<Provenance> {
        self.provenance.clone()
    }

    /// `source` gives exactly the block's bytes. It is not polled until there is room for them.
    pub fn fill(
        self,
        block: Block,
        name: LabelName,
        priority: Priority,
        source: impl Future<Output = Option<ByteStream>> + Send + 'static,
    ) -> Fill {
        self.fill_after(async {}, block, name, priority, source)
    }

    /// The same, unless the block is in the cache once `first` has run.
    pub fn fill_after(
        self,
        first: impl Future<Output = ()> + Send + 'static,
        block: Block,
        name: LabelName,
        priority: Priority,
        source: impl Future<Output = Option<ByteStream>> + Send + 'static,
    ) -> Fill {
        let fill = Fill(self.progress.subscribe(), self.provenance());
        let _ = self.provenance.name.set(name);
        let abandoned = self.provenance.abandoned.clone();
        let source = async move {
            let body = abandoned.run_until_cancelled(source).await??;
            Some(body.take_until(abandoned.cancelled_owned()).boxed())
        };
        tokio::spawn(trace::carry(async move {
            first.await;
            if let Err(error) = self.run(block, priority, source).await {
                self.volume.note_failed_write(&error);
            }
        }));
        fill
    }

    /// An error is the disk's. The source's failures end the fill quietly, as its readers will meet them themselves.
    async fn run(
        &self,
        block: Block,
        priority: Priority,
        source: impl Future<Output = Option<ByteStream>>,
    ) -> std::io::Result<()> {
        let announce = |data, readable| {
            *self.provenance.advanced_at.lock() = Instant::now();
            self.progress.send_replace(Some(Progress { block, data, readable }));
        };
        // Another fill may have ended between the caller's look and its claim.
        if self.cache.holds(&block)
            && let Some(data) = self.cache.find(&block).await
        {
            announce(data, block.len());
            return Ok(());
        }
        if !block.is_packed() {
            return self.write(block, priority, source, announce).await;
        } else if block.len() > SMALL_BYTES {
            return self.gather(block, priority, source, announce).await;
        }
        let Some(body) = source.await else { return Ok(()) };
        let Ok(bytes) = stream::collect(body, block.len() as usize).await else { return Ok(()) };
        if bytes.len() as u64 != block.len() {
            return Ok(());
        }
        let bytes = Bytes::copy_from_slice(&bytes);
        let is_void = &self.provenance.is_void;
        // Under the lock, so that a drop of the object either voids the fill or finds the bytes.
        if let Some(_held) = Some(is_void.lock()).filter(|is_void| !**is_void) {
            self.cache.keep_in_memory(block, &bytes);
        }
        announce(Data::Memory(bytes.clone()), block.len());
        match self.make_room(block, priority).await {
            Some(draft) if !*is_void.lock() => draft.pack([bytes].into(), is_void.clone()).await.map(drop),
            _ => Ok(()),
        }
    }

    async fn make_room(&self, block: Block, priority: Priority) -> Option<Draft> {
        Draft::begin(&self.volume, block, self.provenance.name.get()?, priority).await
    }

    /// False if the object was dropped meanwhile, or another version has taken the place.
    fn is_wanted(&self, block: &Block) -> bool {
        let is_overtaken = !self.is_in(&self.cache.fills.lock()) && self.cache.may_hold(&block.key);
        !is_overtaken && !*self.provenance.is_void.lock()
    }

    /// Readers follow it in memory until it is in its segment.
    async fn gather(
        &self,
        block: Block,
        priority: Priority,
        source: impl Future<Output = Option<ByteStream>>,
        announce: impl Fn(Data, u64),
    ) -> std::io::Result<()> {
        let Some(draft) = self.make_room(block, priority).await else { return Ok(()) };
        let Some(mut body) = source.await.map(stream::coalesce) else { return Ok(()) };
        let (mut pieces, mut received, mut announced) = (Vec::new(), 0, 0);
        while received < block.len() {
            if received >= announced + MIN_WRITE_BYTES as u64 {
                announce(Data::Pieces(pieces[..].into()), received);
                announced = received;
            }
            let Some(Ok(piece)) = body.next().await else { return Ok(()) };
            received += piece.len() as u64;
            pieces.push(piece);
        }
        if received > block.len() {
            return Ok(());
        }
        let (pieces, is_void) = (Arc::<[Bytes]>::from(pieces), self.provenance.is_void.clone());
        let packed = if self.is_wanted(&block) { draft.pack(pieces.clone(), is_void).await } else { Ok(None) };
        // So that a slow reader holds no memory.
        let stored = packed.as_ref().ok().and_then(|it| self.volume.segments.open_resident(&block, (*it)?));
        announce(stored.map_or(Data::Pieces(pieces), Data::File), block.len());
        packed.map(drop)
    }

    async fn write(
        &self,
        block: Block,
        priority: Priority,
        source: impl Future<Output = Option<ByteStream>>,
        announce: impl Fn(Data, u64),
    ) -> std::io::Result<()> {
        let Some(mut draft) = self.make_room(block, priority).await else { return Ok(()) };
        let mut writer = draft.create().await?;
        let Some(mut body) = source.await else { return Ok(()) };
        let data = Data::File(writer.file().clone());
        let (mut batch, mut batch_len, mut received) = (Vec::new(), 0, 0);
        while received < block.len() {
            let Some(Ok(piece)) = body.next().await else { return Ok(()) };
            received += piece.len() as u64;
            batch_len += piece.len();
            batch.push(piece);
            if batch_len >= MIN_WRITE_BYTES || received >= block.len() {
                writer.append(std::mem::take(&mut batch)).await?;
                batch_len = 0;
                if received < block.len() {
                    announce(data.clone(), writer.readable());
                }
            }
        }
        // The last bytes wait for the file to be in place, so that a read that follows at once is a hit.
        let is_void = &self.provenance.is_void;
        let published = if self.is_wanted(&block) { draft.publish(writer, is_void).await } else { Ok(()) };
        announce(data, block.len());
        published
    }
}

impl Drop for FillGuard {
    fn drop(&mut self) {
        let mut fills = self.cache.fills.lock();
        fills.followers -= usize::from(self.is_follower);
        if self.is_in(&fills) {
            fills.by_place.remove(&self.key);
        } else {
            fills.overtaken.retain(|(_, fill)| !Arc::ptr_eq(&fill.1, &self.provenance));
        }
    }
}

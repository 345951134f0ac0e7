//! Streams a range of one validated version, block by block, from wherever each can be had.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::task::JoinHandle;

use crate::cache::{BLOCK_BYTES, Block, Fill, Grain, ObjectInfo, Priority, Urgency};
use crate::cluster::view::Route;
use crate::fetch::extent::{Extent, overlap};
use crate::fetch::fetcher::{FetchError, Fetcher};
use crate::fetch::options::ReadOptions;
use crate::fetch::prefetch::{self, Prefetcher};
use crate::fetch::source::{BlockSource, CacheStatus};
use crate::net::{Body, Segment};
use crate::s3::S3Error;
use crate::telemetry::metrics;

/// After this many failures at one place, the cache is left out.
const TRIES_THROUGH_CACHE: u32 = 2;
const MAX_TRIES: u32 = 5;
/// The origin may be failing only the caller whose fill it is.
const MAX_JOINED_STALL: Duration = Duration::from_secs(3);

pub struct Download {
    fetcher: Arc<Fetcher>,
    info: Arc<ObjectInfo>,
    extent: Extent,
    may_fill: bool,
    range: Range<u64>,
    rest: Range<u64>,
    source: Option<BlockSource>,
    failures: u32,
    /// Whether a source has answered. Until then a prefetch would only multiply what a throttled read costs.
    has_begun: bool,
    has_met_expiry: bool,
    /// Whether `source` is a fill that another read began.
    has_joined: bool,
    /// The end of the slices that it has had the origin send. They are no hits, even if on disk when they are read.
    fetched_until: u64,
    prefetcher: Prefetcher,
    /// Brings the next stored block off the disk while this one is sent.
    checking: Option<JoinHandle<()>>,
}

impl Download {
    pub fn new(fetcher: Arc<Fetcher>, info: Arc<ObjectInfo>, options: &ReadOptions, range: Range<u64>) -> Self {
        Self::of_range(fetcher, info, options.extent(), options.cache_mode.may_fill(), range)
    }

    /// Begins with the bytes that came with the validation.
    pub fn opened_by(self, opening: Option<Box<BlockSource>>) -> Self {
        let is_sliced = matches!(opening.as_deref(), Some(BlockSource::Filling(it, _)) if it.grain() == Grain::Slice);
        let fetched_until = if is_sliced { self.part_of_block().end } else { 0 };
        Self { source: opening.map(|source| *source), fetched_until, ..self }
    }

    pub fn of_range(
        fetcher: Arc<Fetcher>,
        info: Arc<ObjectInfo>,
        extent: Extent,
        may_fill: bool,
        range: Range<u64>,
    ) -> Self {
        let last = fetcher.block_at(&info, Grain::Block, range.end - 1).range();
        let is_sliced = extent.grain(&range, &last) == Grain::Slice;
        Self {
            may_fill: may_fill && fetcher.sources.cache.may_store(&info),
            fetcher,
            info,
            extent,
            prefetcher: Prefetcher::new(if is_sliced { last.start } else { range.end }),
            rest: range.clone(),
            range,
            fetched_until: 0,
            source: None,
            failures: 0,
            has_begun: false,
            has_met_expiry: false,
            has_joined: false,
            checking: None,
        }
    }

    /// Waits for the first bytes, so that a failure can still be answered with a status.
    pub async fn start(mut self) -> Result<(Body, CacheStatus), FetchError> {
        self.outlast_keys().await;
        self.has_begun = self.source.is_some();
        self.prefetch();
        self.fetcher.tries.withhold_status(true);
        let first = self.next().await;
        self.fetcher.tries.withhold_status(false);
        let (first, status) = first?;
        self.has_begun = true;
        // The client has taken nothing yet.
        self.prefetch_from(self.range.start);
        self.fetcher.tries.note_reply_begun();
        let rest = (!self.rest.is_empty()).then(|| {
            let segments = stream::try_unfold(self, |mut download| async move {
                if download.rest.is_empty() {
                    return Ok(None);
                }
                download.outlast_keys().await;
                download.prefetch();
                Ok::<_, S3Error>(Some((download.next().await?.0, download)))
            });
            segments.boxed()
        });
        Ok((Body::new(first, rest), status))
    }

    /// The origin checks keys only when a request begins. So before they expire, one request takes all that is left.
    async fn outlast_keys(&mut self) {
        if self.has_met_expiry || !self.fetcher.keys_expire_soon() {
            return;
        }
        self.has_met_expiry = true;
        let next = self.block_at(Grain::Block, self.rest.start).range().end;
        let is_held = |offset| self.fetcher.sources.cache.holds(&self.block_at(Grain::Block, offset));
        if !(next..self.rest.end).step_by(BLOCK_BYTES as usize).all(is_held)
            && let Ok(body) = Box::pin(self.fetcher.get_pinned(&self.info, &self.rest)).await
        {
            (self.source, self.may_fill) = (Some(BlockSource::Direct(body, self.rest.end, CacheStatus::Miss)), false);
        }
    }

    async fn next(&mut self) -> Result<(Segment, CacheStatus), FetchError> {
        loop {
            let mut source = match self.source.take() {
                Some(source) => source,
                None => self.find_source().await?,
            };
            match self.read_from(&mut source).await {
                Ok(segment) => {
                    let is_fetched =
                        self.prefetcher.has_fetched(self.rest.start) || self.rest.start < self.fetched_until;
                    let status = if is_fetched { CacheStatus::Miss } else { source.status() };
                    match self.fetcher.is_for_peer() {
                        true => metrics::PEER_SENT_BYTES.inc_by(segment.len() as u64),
                        false => status.count_bytes(segment.len()),
                    }
                    self.rest.start += segment.len() as u64;
                    if self.rest.is_empty() {
                        self.prefetcher.detach();
                    }
                    if self.rest.start >= source.end() {
                        self.failures = 0;
                        self.check_next_block();
                    } else {
                        // A direct stream that breaks after progress is resumed however often.
                        self.failures = self.failures.min(TRIES_THROUGH_CACHE);
                        self.source = Some(source);
                    }
                    return Ok((segment, status));
                }
                Err(error) => {
                    if let BlockSource::Filling(block, _) = &source
                        && let Some(cause) = self.fetcher.take_failure(block)
                    {
                        return Err(cause);
                    }
                    self.failures += 1;
                    if self.failures >= MAX_TRIES || self.fetcher.tries.has_broken_too_often() {
                        return Err(FetchError::Failed(error));
                    }
                }
            }
        }
    }

    /// A failure is left for the read itself to meet.
    fn check_next_block(&mut self) {
        if self.rest.is_empty() {
            return;
        }
        let (cache, block) = (&self.fetcher.sources.cache, self.block_at(Grain::Block, self.rest.start));
        let held = block.range();
        let range = self.rest.start - held.start..self.rest.end.min(held.end) - held.start;
        if cache.holds(&block) && cache.try_get(&block, range.clone()).is_none() {
            let cache = cache.clone();
            self.checking = Some(tokio::spawn(async move {
                if let Some(data) = cache.find(&block).await {
                    let _ = data.segment(range).await;
                }
            }));
        }
    }

    /// The next bytes from `source`.
    async fn read_from(&mut self, source: &mut BlockSource) -> Result<Segment, S3Error> {
        let broken = || S3Error::unavailable("The origin's reply broke off.");
        let (block, data, readable) = match source {
            BlockSource::Stored(block, data) => (*block, data.clone(), block.len()),
            BlockSource::Filling(block, fill) => {
                let mut stalled = std::pin::pin!(self.stall_of(fill.clone()));
                let (data, readable) = tokio::select! {
                    biased;
                    reached = fill.reach(block, self.rest.start - block.range().start) => reached.ok_or_else(broken)?,
                    () = &mut stalled, if self.has_joined => {
                        self.failures = self.failures.max(TRIES_THROUGH_CACHE - 1);
                        return Err(broken());
                    }
                };
                (*block, data, readable)
            }
            BlockSource::Direct(body, end, _) => {
                let piece = body.next().await.ok_or_else(broken)??;
                return if self.rest.start + piece.len() as u64 <= *end {
                    Ok(Segment::Memory(piece))
                } else {
                    Err(broken())
                };
            }
        };
        let start = block.range().start;
        match data.segment(self.rest.start - start..readable.min(self.rest.end - start)).await {
            Ok(segment) => Ok(segment),
            Err(error) => {
                Box::pin(self.fetcher.sources.cache.reject(&block, &error)).await;
                Err(S3Error::internal(format!("A cached block cannot be read: {error}.")))
            }
        }
    }

    /// Ends when another's fill has stood still for too long, and the origin's budget allows a request beside it.
    fn stall_of(&self, fill: Fill) -> impl Future<Output = ()> + use<> {
        let origin = self.fetcher.origin().clone();
        async move {
            loop {
                fill.stalled_for(MAX_JOINED_STALL).await;
                if origin.may_overtake() {
                    return;
                }
                tokio::time::sleep(MAX_JOINED_STALL).await;
            }
        }
    }

    async fn find_source(&mut self) -> Result<BlockSource, FetchError> {
        if let Some(checking) = self.checking.take() {
            let _ = checking.await;
        }
        if self.failures < TRIES_THROUGH_CACHE
            && let Some(source) = self.source_in_cache().await
        {
            return Ok(source);
        }
        let mut end = self.block_at(Grain::Block, self.rest.start).range().end;
        // With nothing to fill, one request can go on to the next block that is cached.
        while !(self.may_fill && self.fetcher.sources.cache.is_scanned())
            && end < self.rest.end
            && !self.fetcher.sources.cache.holds(&self.block_at(Grain::Block, end))
            && self.fetcher.route(&self.block_at(Grain::Block, end).key).is_none()
        {
            end += BLOCK_BYTES;
        }
        let range = self.rest.start..end.min(self.rest.end);
        Ok(BlockSource::Direct(
            Box::pin(self.fetcher.get_pinned(&self.info, &range)).await?,
            range.end,
            CacheStatus::Miss,
        ))
    }

    async fn source_in_cache(&mut self) -> Option<BlockSource> {
        let cache = &self.fetcher.sources.cache;
        let [whole, slice] = [Grain::Block, Grain::Slice].map(|grain| self.block_at(grain, self.rest.start));
        if let Some(data) = self.fetcher.find(&self.info, &whole).await {
            return Some(BlockSource::Stored(whole, data));
        }
        let mut wanted = whole;
        if self.extent.grain(&self.range, &whole.range()) == Grain::Slice && slice != whole {
            if let Some(data) = self.fetcher.find(&self.info, &slice).await {
                return Some(BlockSource::Stored(slice, data));
            }
            if cache.filling(&whole.key).is_none() && !self.is_worth_fetching(&whole) {
                wanted = slice;
            }
        }
        let is_own = self.prefetcher.has_fetched(self.rest.start) || self.rest.start < self.fetched_until;
        self.has_joined = !is_own && cache.filling(&wanted.key).is_some();
        if let Some(route) = self.fetcher.route(&wanted.key) {
            return Box::pin(self.source_at_peer(route, wanted)).await;
        }
        if !self.may_fill {
            return Some(BlockSource::Filling(wanted, self.fetcher.may_join(cache.filling(&wanted.key)?)?));
        }
        let run = (wanted, self.part_of_block().end);
        let (fill, end) = self.fetcher.fill_until(&self.info, run, Priority::IfReused, Urgency::Now)?;
        if end > wanted.range().end {
            self.fetched_until = end;
        }
        Some(BlockSource::Filling(wanted, fill))
    }

    async fn source_at_peer(&mut self, route: Route, wanted: Block) -> Option<BlockSource> {
        // One wait for a silent peer is enough for a block, so after any failure the origin is next.
        if self.failures > 0 {
            return None;
        }
        let part = self.part_of_block();
        if self.may_fill
            && let Some(fill) = self.fetcher.copy(&route, &self.info, wanted, &part)
        {
            return Some(BlockSource::Filling(wanted, fill));
        }
        let (end, part) = (part.end, (part, wanted.grain()));
        let (body, status) = self.fetcher.get_from_peer(&route, &self.info, part, self.may_fill).await?;
        Some(BlockSource::Direct(body, end, status))
    }

    /// What is left to read of the current block.
    fn part_of_block(&self) -> Range<u64> {
        self.rest.start..self.rest.end.min(self.block_at(Grain::Block, self.rest.start).range().end)
    }

    /// Whether small reads have touched half of this block.
    fn is_worth_fetching(&self, whole: &Block) -> bool {
        let holds = |offset: &u64| self.fetcher.sources.cache.holds(&self.block_at(Grain::Slice, *offset));
        let (block, slice_bytes) = (whole.range(), Grain::Slice.bytes());
        let others = block.clone().step_by(slice_bytes as usize).filter(|offset| !self.range.contains(offset));
        let earlier = others.filter(holds).count() as u64 * slice_bytes;
        earlier > slice_bytes && 2 * (earlier + overlap(&self.range, &block)) >= whole.len()
    }

    /// hyper asks for more only when all but a little of what it has is in the socket.
    fn prefetch(&mut self) {
        self.prefetch_from(self.rest.start);
    }

    fn prefetch_from(&mut self, position: u64) {
        if self.may_fill && self.has_begun {
            self.prefetcher.advance(&self.fetcher, &self.info, position + 1..prefetch::horizon(&self.range, position));
        }
    }

    fn block_at(&self, grain: Grain, offset: u64) -> Block {
        self.fetcher.block_at(&self.info, grain, offset)
    }
}

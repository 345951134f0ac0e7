//! Makes blocks of a spooled write, at their owners, under the version that the origin has given it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use tokio::sync::{Mutex, Semaphore};

use crate::cache::{BLOCK_BYTES, Block, Grain, ObjectId, ObjectInfo, Priority};
use crate::origin::{ClientError, OriginRequest, Payload, S3Client};
use crate::s3::{HeadersExt, date, headers, same_etag};
use crate::staging::cache_writes::parts::{Source, SpooledParts};
use crate::staging::migrate::precache::{MAX_FAILURES, Precacher};
use crate::staging::pointer::Pointer;
use crate::telemetry::metrics;

const LOCKS: u64 = 256;
const BLOCKS_AT_ONCE: usize = 4;
/// Of all writes together, so that most of the cache's fills are left to readers.
const MAX_BLOCKS_AT_ONCE: usize = 32;

pub struct WriteCache {
    pub(super) precacher: Precacher,
    pub parts: Arc<SpooledParts>,
    /// The cache holds one version of each place, so the fills of one key go in order.
    locks: Box<[Mutex<()>]>,
    blocks: Semaphore,
}

/// What the origin said when it took the write.
pub struct Receipt {
    pub etag: String,
    pub headers: HeaderMap,
    /// How long the reply's body took after its head. A Complete can run for that long.
    pub took: Duration,
}

impl Receipt {
    /// Some stores keep an ETag when the bytes change, so the object must also be no younger than the reply.
    fn describes(&self, head: &HeaderMap) -> bool {
        // A store may round its dates up.
        let latest = date::of_reply(&self.headers).map(|date| date + self.took.as_secs_f64().round() as u64 + 1);
        let versions = headers::version_in(&self.headers).zip(headers::version_in(head));
        head.text(header::ETAG).is_some_and(|etag| same_etag(etag, &self.etag))
            && versions.is_none_or(|(written, found)| written == found)
            && date::last_modified(head).is_none_or(|modified| latest.is_some_and(|latest| modified <= latest))
            && !Pointer::is_in(head)
    }
}

/// How to ask what the key holds.
#[derive(Clone)]
pub struct Lookout {
    pub caller: S3Client,
    pub head: OriginRequest,
    /// The node's own credentials may stand in for a writer who may not read.
    pub may_ask_as_node: bool,
}

impl Lookout {
    async fn head(&self) -> Result<HeaderMap, ClientError> {
        let reply = match self.caller.call(&self.head, Payload::EMPTY).await {
            Err(error) if self.may_ask_as_node && error.status() == Some(StatusCode::FORBIDDEN) => {
                S3Client::as_node(&self.caller.origin).call(&self.head, Payload::EMPTY).await
            }
            reply => reply,
        };
        Ok(reply?.into_parts().0.headers)
    }
}

impl WriteCache {
    pub fn new(precacher: Precacher) -> Arc<Self> {
        let locks = (0..LOCKS).map(|_| Mutex::new(())).collect();
        Arc::new(Self { precacher, parts: Arc::default(), locks, blocks: Semaphore::new(MAX_BLOCKS_AT_ONCE) })
    }

    /// `parts` are the object's, in order, with `None` for each that no node has seen.
    pub(super) async fn fill(&self, lookout: &Lookout, receipt: Receipt, parts: Vec<Option<Source>>) {
        let (origin, target) = (&lookout.caller.origin, &lookout.head.target);
        let object = ObjectId::new(&origin.endpoint, target);
        let _in_order = self.locks[(object.spread() % LOCKS) as usize].lock().await;
        let head = lookout.head().await.ok().filter(|head| receipt.describes(head));
        let info = head.and_then(|head| ObjectInfo::from_reply(StatusCode::OK, &head));
        let Some(info) = info.filter(|info| self.precacher.cache.may_store(info) && !info.is_archived()) else {
            return;
        };
        let Some(layout) = Layout::of(parts, info.size) else { return };

        let (info, layout) = (&info, &layout);
        let put = |offset| async move {
            let block = Block::at(object, info, Grain::Block, offset);
            let pieces = layout.pieces(block.range()).await?;
            let _held = self.blocks.acquire().await;
            let read = || stream::iter(pieces.clone()).flat_map(|(source, within)| source.read(within)).boxed();
            let is_cached = self.precacher.put(origin, target, info, block, Priority::Wanted, read).await;
            metrics::CACHED_WRITE_BYTES.inc_by(if is_cached { block.len() } else { 0 });
            Some((block.range().end, is_cached))
        };
        let mut puts = stream::iter((0..info.size).step_by(BLOCK_BYTES as usize)).map(put).buffered(BLOCKS_AT_ONCE);
        let mut failures = 0;
        while failures < MAX_FAILURES
            && let Some(outcome) = puts.next().await
        {
            if let Some((end, is_cached)) = outcome {
                layout.free_before(end);
                failures = if is_cached { 0 } else { failures + 1 };
            }
        }
        drop(puts);

        // A later write or delete has dropped only the blocks that were in by then.
        let is_replaced = match lookout.head().await {
            Ok(head) => ObjectInfo::from_reply(StatusCode::OK, &head).is_none_or(|now| now.version != info.version),
            Err(error) => error.status() == Some(StatusCode::NOT_FOUND),
        };
        if is_replaced {
            self.precacher.drop_object(object);
        }
    }
}

/// The known parts of an object, each with its offset, in order.
struct Layout(Vec<(u64, Source)>);

impl Layout {
    /// Parts before the first unknown one count from the start, and those after the last from the end. `None` if they
    /// do not add up to `size`.
    fn of(parts: Vec<Option<Source>>, size: u64) -> Option<Self> {
        let total =
            |parts: &[Option<Source>]| parts.iter().flatten().try_fold(0u64, |sum, it| sum.checked_add(it.len()));
        let (known, unknown) = (total(&parts)?, parts.iter().filter(|part| part.is_none()).count());
        if known > size || (unknown == 0 && known != size) {
            return None;
        }
        let first = parts.iter().position(Option::is_none).unwrap_or(parts.len());
        let last = parts.iter().rposition(Option::is_none).unwrap_or(parts.len());
        let mut placed = Vec::new();
        for (mut offset, run) in [(0, &parts[..first]), (size - total(&parts[last..])?, &parts[last..])] {
            for source in run.iter().flatten().filter(|source| source.len() > 0) {
                placed.push((offset, source.clone()));
                offset += source.len();
            }
        }
        Some(Self(placed))
    }

    /// What to read for `range`, unless some of it is known to be missing.
    async fn pieces(&self, mut range: Range<u64>) -> Option<Vec<(Source, Range<u64>)>> {
        let (mut parts, mut pieces) = (self.0[self.index_at(range.start)..].iter(), Vec::new());
        while !range.is_empty() {
            let (offset, source) = parts.next()?;
            let within = range.start.checked_sub(*offset)?..source.len().min(range.end - offset);
            if let Source::Here(spool) = source {
                spool.has(&within).await.then_some(())?;
            }
            range.start = offset + within.end;
            pieces.push((source.clone(), within));
        }
        Some(pieces)
    }

    /// That of the first part that ends after `offset`.
    fn index_at(&self, offset: u64) -> usize {
        self.0.partition_point(|(start, source)| start + source.len() <= offset)
    }

    /// For the block that ends at `end`.
    fn free_before(&self, end: u64) {
        let parts = self.0[self.index_at(end.saturating_sub(BLOCK_BYTES))..].iter();
        for (offset, source) in parts.take_while(|(offset, _)| *offset < end) {
            if let Source::Here(spool) = source {
                spool.free_before(end - offset);
            }
        }
    }
}

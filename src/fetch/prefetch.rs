//! Starts the fills for blocks that a reader will soon want, as far as it has shown that it reads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tokio::task::AbortHandle;

use crate::cache::{BLOCK_BYTES, Block, Fill, Grain, ObjectId, ObjectInfo, Priority, Urgency};
use crate::fetch::Sources;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::sequential::Step;

/// Each block comes on a connection of its own.
const MAX_AHEAD_BYTES: u64 = 32 * BLOCK_BYTES;
/// What the sockets between a node and a client hold, whether or not the client reads.
const BUFFERED_BYTES: u64 = 5 << 20;
/// The bytes that are prefetched for each one that the client has read.
const GROWTH: u64 = 8;
/// Prefetch begins once a sequential read is this long, and goes on each time that it passes a multiple.
const SEQUENTIAL_STRIDE: u64 = 4 << 20;

enum Started {
    Here(Fill),
    AtOwner(AbortHandle),
}

/// Dropping it ends the fills that nobody else waits for.
pub struct Prefetcher {
    /// The end of what the reader is expected to want.
    end: u64,
    /// Everything before this offset has been considered.
    until: u64,
    started: VecDeque<(Range<u64>, Started)>,
}

/// How far to prefetch for a read of `range` that has handed its client all before `position`.
pub fn horizon(range: &Range<u64>, position: u64) -> u64 {
    if range.end - range.start <= BLOCK_BYTES {
        return range.end;
    }
    position + MAX_AHEAD_BYTES.min(GROWTH * (position - range.start).saturating_sub(BUFFERED_BYTES))
}

impl Prefetcher {
    pub fn new(end: u64) -> Self {
        Self { end, until: 0, started: VecDeque::new() }
    }

    /// Starts the fills for the blocks that begin within `ahead`.
    pub fn advance(&mut self, fetcher: &Arc<Fetcher>, info: &Arc<ObjectInfo>, ahead: Range<u64>) {
        self.until = self.until.max(ahead.start.next_multiple_of(BLOCK_BYTES));
        let mut budget = None;
        while self.until < ahead.end.min(self.end) {
            let block = fetcher.block_at(info, Grain::Block, self.until);
            if !fetcher.sources.cache.has_or_awaits(&block, &block) {
                let distance = block.range().end - ahead.start.next_multiple_of(BLOCK_BYTES);
                if distance > *budget.get_or_insert_with(|| fetcher.sources.prefetch_budget()) {
                    return;
                }
                let started = match fetcher.route(&block.key) {
                    Some(route) => fetcher.prefetch_at_owner(&route, info, block).map(Started::AtOwner),
                    None => fetcher.fill(info, block, Priority::IfReused, Urgency::Prefetch).map(Started::Here),
                };
                let Some(started) = started else { return };
                self.started.push_back((block.range(), started));
            }
            self.until = block.range().end;
        }
    }

    /// Lets its fills run to their end, for requests that have yet to come.
    pub fn detach(&mut self) {
        self.started.clear();
    }

    /// Whether this node fetched the byte at `offset` for this reader. Offsets must not fall from call to call.
    pub fn has_fetched(&mut self, offset: u64) -> bool {
        while self.started.front().is_some_and(|(range, _)| range.end <= offset) {
            self.started.pop_front();
        }
        matches!(self.started.front(), Some((range, Started::Here(_))) if range.start <= offset)
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        for (_, started) in &self.started {
            match started {
                Started::Here(fill) => fill.abandon(),
                Started::AtOwner(call) => call.abort(),
            }
        }
    }
}

/// If `range` continues a sequential read, prefetches up to twice the bytes that it has read so far.
pub fn follow_sequential_read(
    sources: &Sources,
    object: ObjectId,
    info: &Arc<ObjectInfo>,
    range: &Range<u64>,
    fetcher: impl FnOnce() -> Arc<Fetcher>,
) {
    let step = sources.sequential_reads.step(object, range);
    if let Some((ahead, until)) = missing_ahead(sources, object, info, range, &step) {
        let mut prefetcher = Prefetcher { end: ahead.end, until, started: VecDeque::new() };
        prefetcher.advance(&fetcher(), info, ahead);
        prefetcher.detach();
        return sources.sequential_reads.note(step, prefetcher.until);
    }
    sources.sequential_reads.note(step, 0);
}

/// The same if there is nothing to prefetch. False if it has done nothing.
pub fn try_follow_sequential_read(sources: &Sources, object: ObjectId, info: &ObjectInfo, range: &Range<u64>) -> bool {
    let step = sources.sequential_reads.step(object, range);
    missing_ahead(sources, object, info, range, &step)
        .is_none()
        .then(|| sources.sequential_reads.note(step, 0))
        .is_some()
}

/// What should be prefetched and is not all here, and how far prefetch has come.
fn missing_ahead(
    sources: &Sources,
    object: ObjectId,
    info: &ObjectInfo,
    range: &Range<u64>,
    step: &Step,
) -> Option<(Range<u64>, u64)> {
    let (read, until) = step.progress()?;
    let is_due = read >= SEQUENTIAL_STRIDE && range.start / SEQUENTIAL_STRIDE < range.end / SEQUENTIAL_STRIDE;
    let ahead = range.end.next_multiple_of(BLOCK_BYTES)..info.size.min(range.end + (2 * read).min(MAX_AHEAD_BYTES));
    let is_held = |offset| sources.cache.holds(&Block::at(object, info, Grain::Block, offset));
    let is_missing =
        is_due && sources.cache.may_store(info) && !ahead.clone().step_by(BLOCK_BYTES as usize).all(is_held);
    is_missing.then_some((ahead, until))
}

//! `warm --everywhere`: once the owners have an object, every node copies its blocks from them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::cache::{BLOCK_BYTES, Grain, Hops, ObjectInfo, Priority};
use crate::cluster::rpc::route;
use crate::cluster::view::{Member, Route};
use crate::cluster::{MAX_CALLS_AT_ONCE, Release, View};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::messages::{BlockRequest, Purpose};
use crate::fetch::{Sources, load};
use crate::origin::Origins;
use crate::s3::S3Error;

/// So that a large model costs the node that runs the warm few calls for each peer.
const BLOCKS_PER_CALL: u64 = 64;
const BLOCKS_AT_ONCE: usize = 4;
pub const OBJECTS_AT_ONCE: usize = 16;
/// Within the life of the GET that goes with the call.
const PEER_TIMEOUT: Duration = Duration::from_secs(300);

/// Brings `blocks` blocks, from the one at the start of the range, into the cache of the node that is called.
#[derive(Serialize, Deserialize)]
pub struct Copies {
    pub wanted: BlockRequest,
    pub blocks: u64,
    pub purpose: Purpose,
}

/// The nodes of every zone that are up and have a cache on disk.
pub fn holders(view: &View) -> Vec<Member> {
    let peers = view.up.iter().filter_map(|peer| {
        let health = peer.health();
        Some(Member { info: health.info.filter(|_| health.release == Release::Current)?, peer: Some(peer.clone()) })
    });
    view.pool.iter().take(1).cloned().chain(peers).filter(|member| member.info.cache_bytes > 0).collect()
}

/// `copied` is told each length that all holders have. A holder's failure does not keep the rest from the others.
pub async fn spread(
    holders: &[Member],
    fetcher: &Arc<Fetcher>,
    info: &Arc<ObjectInfo>,
    purpose: &Purpose,
    copied: impl Fn(u64),
) -> Result<(), String> {
    let (mut holders, mut failure) = (holders.to_vec(), None);
    for start in (0..info.size).step_by((BLOCKS_PER_CALL * BLOCK_BYTES) as usize) {
        let range = start..info.size.min(start + BLOCKS_PER_CALL * BLOCK_BYTES);
        let copies: Vec<_> = holders.iter().map(|holder| copy_at(holder, fetcher, info, &range, purpose)).collect();
        let outcomes: Vec<_> = stream::iter(copies).buffered(MAX_CALLS_AT_ONCE).collect().await;
        for (holder, outcome) in std::mem::take(&mut holders).into_iter().zip(outcomes) {
            match outcome {
                Ok(()) => holders.push(holder),
                Err(cause) => _ = failure.get_or_insert_with(|| format!("at {}: {cause}", holder.info.name)),
            }
        }
        if failure.is_none() {
            copied(range.end - range.start);
        }
    }
    failure.map_or(Ok(()), Err)
}

async fn copy_at(
    holder: &Member,
    fetcher: &Arc<Fetcher>,
    info: &Arc<ObjectInfo>,
    range: &Range<u64>,
    purpose: &Purpose,
) -> Result<(), String> {
    let Some(peer) = &holder.peer else { return copy_here(fetcher, info, range.clone(), purpose).await };
    let first = fetcher.block_at(info, Grain::Block, range.start).range();
    let wanted = fetcher.wanted(&Route { owner: peer.clone(), relay: None }, info, first, Grain::Block).await;
    let wanted = wanted.ok_or("the GET cannot be signed, or the node does not answer")?;
    let copies = Copies { wanted, blocks: (range.end - range.start).div_ceil(BLOCK_BYTES), purpose: purpose.clone() };
    peer.call(route::COPY, &copies, PEER_TIMEOUT).await.map_err(|error| error.to_string())
}

pub async fn copy_for_peer(sources: &Arc<Sources>, origins: &Origins, copies: Copies) -> Result<(), S3Error> {
    let Copies { wanted, blocks, purpose } = copies;
    let start = wanted.range.start / BLOCK_BYTES * BLOCK_BYTES;
    let (fetcher, info) = sources.fetcher_for_peer(origins, wanted, Hops::Two)?;
    let end = info.size.min(start.saturating_add(blocks.min(BLOCKS_PER_CALL) * BLOCK_BYTES));
    copy_here(&fetcher, &info, start..end, &purpose).await.map_err(S3Error::unavailable)
}

async fn copy_here(
    fetcher: &Arc<Fetcher>,
    info: &Arc<ObjectInfo>,
    range: Range<u64>,
    purpose: &Purpose,
) -> Result<(), String> {
    let mut offsets: Vec<_> = range.step_by(BLOCK_BYTES as usize).collect();
    // Or all nodes would turn to one owner at a time.
    fastrand::shuffle(&mut offsets);
    let copy = |offset| async move {
        let block = fetcher.block_at(info, Grain::Block, offset);
        if fetcher.sources.cache.may_store(info)
            && fetcher.find(info, &block).await.is_none()
            && let Some(route) = fetcher.route(&block.key)
            && let Some(mut fill) = fetcher.copy_as(&route, info, block, Priority::Wanted)
        {
            fill.ended().await;
        }
        // It keeps or pins the copy, and turns to the origin if the owner gave none.
        load::here(fetcher, info, block, purpose).await
    };
    stream::iter(offsets).map(copy).buffer_unordered(BLOCKS_AT_ONCE).try_collect().await
}

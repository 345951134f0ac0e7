//! When blocks that have left the cache were last used, so that one which keeps coming back can be told.

use std::collections::HashMap;

/// Each grows and forgets by itself, so that no step takes long.
const SHARDS: usize = 64;
const MIN_GHOSTS: usize = 4096;

type Generation = HashMap<u64, [u64; 2], foldhash::fast::RandomState>;

/// Two generations, of which the older is dropped when the newer is full.
pub struct Ghosts(Box<[[Generation; 2]]>);

impl Default for Ghosts {
    fn default() -> Self {
        Self((0..SHARDS).map(|_| Default::default()).collect())
    }
}

impl Ghosts {
    fn shard(&mut self, hash: u64) -> &mut [Generation; 2] {
        &mut self.0[(hash >> 48) as usize % SHARDS]
    }

    pub fn take(&mut self, hash: u64) -> [u64; 2] {
        self.shard(hash).iter_mut().find_map(|generation| generation.remove(&hash)).unwrap_or_default()
    }

    /// At least the latest `room` are kept.
    pub fn add(&mut self, hash: u64, uses: [u64; 2], room: usize) {
        let shard = self.shard(hash);
        if shard[0].len() >= room.max(MIN_GHOSTS) / SHARDS {
            *shard = [Generation::default(), std::mem::take(&mut shard[0])];
        }
        shard[0].insert(hash, uses);
    }
}

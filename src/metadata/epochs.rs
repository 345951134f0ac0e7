//! Counts the writes of objects and buckets, so that a validation can tell that one came in between.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::cache::ObjectId;
use crate::clock;

const OBJECT_SHARDS: u64 = 4096;
const BUCKET_SHARDS: u64 = 256;
const CHANGES_PER_SHARD: usize = 16;

#[derive(Default)]
pub(super) struct ObjectShard {
    /// Rises whenever a validation that has begun may have become wrong.
    pub generation: u64,
    pub writing: HashMap<ObjectId, u32>,
    /// When objects were last heard to have changed, in the order of hearing.
    changes: VecDeque<(ObjectId, Instant)>,
    /// The latest of those that have made room.
    pub forgotten: Option<Instant>,
}

impl ObjectShard {
    pub fn changed(&self, object: ObjectId) -> Option<Instant> {
        self.changes.iter().find(|(changed, _)| *changed == object).map(|(_, at)| *at)
    }

    pub fn note_change(&mut self, object: ObjectId, at: Instant) {
        let at = self.changed(object).map_or(at, |earlier| earlier.max(at));
        self.changes.retain(|(changed, _)| *changed != object);
        if self.changes.len() == CHANGES_PER_SHARD {
            self.forgotten = self.forgotten.max(self.changes.pop_front().map(|(_, at)| at));
        }
        self.changes.push_back((object, at));
    }

    pub fn may_have_changed_since(&self, object: ObjectId, moment: Instant) -> bool {
        self.writing.contains_key(&object) || self.changed(object).max(self.forgotten) >= Some(moment)
    }
}

pub(super) struct Epochs {
    objects: Box<[Mutex<ObjectShard>]>,
    /// The writes in flight in the low half, and the count of those that ended in the high half.
    buckets: Box<[AtomicU64]>,
    /// When any object in one of these buckets was last heard to have possibly changed.
    doubted: Box<[Mutex<Option<Instant>>]>,
    pub born: Instant,
}

impl Epochs {
    pub fn new() -> Self {
        Self {
            objects: (0..OBJECT_SHARDS).map(|_| Mutex::default()).collect(),
            buckets: (0..BUCKET_SHARDS).map(|_| AtomicU64::new(0)).collect(),
            doubted: (0..BUCKET_SHARDS).map(|_| Mutex::default()).collect(),
            born: clock::now(),
        }
    }

    pub fn object(&self, object: ObjectId) -> MutexGuard<'_, ObjectShard> {
        self.objects[(object.spread() % OBJECT_SHARDS) as usize].lock()
    }

    pub fn shard_of_bucket(bucket: &str) -> usize {
        (foldhash::fast::FixedState::default().hash_one(bucket) % BUCKET_SHARDS) as usize
    }

    pub fn bucket(&self, bucket: &str) -> &AtomicU64 {
        &self.buckets[Self::shard_of_bucket(bucket)]
    }

    /// As if a call on the whole bucket had begun and ended.
    pub fn end_epochs(&self, shards: impl std::slice::SliceIndex<[AtomicU64], Output = [AtomicU64]>) {
        self.buckets[shards].iter().for_each(|epoch| _ = epoch.fetch_add(1 << 32, SeqCst));
    }

    /// `None` stands for every bucket.
    pub fn doubt(&self, bucket: Option<&str>, at: Instant) {
        let shards = bucket.map(Self::shard_of_bucket).map_or(0..self.doubted.len(), |shard| shard..shard + 1);
        for mut doubted in self.doubted[shards.clone()].iter().map(Mutex::lock) {
            *doubted = doubted.max(Some(at));
        }
        // Second, so that whoever sees the new epoch sees the new time.
        self.end_epochs(shards);
    }

    pub fn doubted(&self, shard: usize) -> Option<Instant> {
        *self.doubted[shard].lock()
    }

    pub fn has_fences(&self) -> bool {
        (0..self.buckets.len()).any(|shard| self.bucket_epoch(shard).is_none())
            || self.objects.iter().any(|shard| !shard.lock().writing.is_empty())
    }

    /// Changes with every call on the whole bucket, and is `None` during one.
    pub fn bucket_epoch(&self, shard: usize) -> Option<u64> {
        Some(self.buckets[shard].load(SeqCst)).filter(|epoch| *epoch as u32 == 0)
    }
}

//! What a stage can do, be it a bucket, this node's disk, a peer's, or several disks as one.

pub mod breaker;
pub mod bucket;
pub mod bucket_read;
pub mod disk;
pub mod error;
pub mod hand_over;
pub mod lifecycle;
pub mod mirror;
pub mod names;
pub mod peer_disk;
pub mod records;
pub mod sums;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::s3::ByteStream;

pub use breaker::Breaker;
pub use bucket::BucketStore;
pub use disk::DiskStore;
pub use error::StageError;
pub use hand_over::{HandOver, MoveReport, Purpose};
pub use mirror::Mirror;
pub use names::{DATA, Group, LEASES, MOVES, PARTS, UPLOADS, UploadId, WRITES, WriteId};
pub use peer_disk::{Call, DiskCall, PeerDisk, Receipt, summed};
pub use records::{Destination, Lease, MoveRecord, Part, Record, UploadRecord};

/// A disk stage is named by this and its node's name.
pub const DISK_NAME_PREFIX: &str = "disk:";
/// The calls that one task has in flight on a stage.
pub const CALLS_AT_ONCE: usize = 16;

const TRIAL: Bytes = Bytes::from_static(b"nearside is checking what this stage can do.\n");

pub type DataStream = BoxStream<'static, Result<Bytes, StageError>>;

#[derive(Deserialize, Serialize)]
pub struct Entry {
    pub name: String,
    pub modified: SystemTime,
    /// A peer of release 0.1.0 leaves it out.
    #[serde(default)]
    pub size: u64,
}

#[derive(Deserialize, Serialize)]
pub struct Stored {
    /// The quoted MD5.
    pub etag: String,
    pub sums: String,
}

/// Where a stage is, which decides who moves its writes.
pub enum Location<'a> {
    /// Any node may move its writes.
    Bucket,
    OwnDisk,
    /// That peer moves its writes.
    Peer(&'a PeerDisk),
    /// The first of these disks' nodes that is up moves its writes.
    Mirror(&'a [Arc<dyn Store>]),
}

/// Names are those of `names.rs`. What is put is durable, and seen by every later call, once the put returns.
#[async_trait]
pub trait Store: Send + Sync {
    /// As pointers and upload ids name it.
    fn name(&self) -> &str;

    fn location(&self) -> Location<'_>;

    /// Why the stage takes no writes, while a `Breaker` around it is open.
    fn outage(&self) -> Option<StageError> {
        None
    }

    /// Completes once there is no `outage`.
    async fn until_up(&self) {}

    /// Stores and removes a few bytes.
    async fn try_write(&self) -> Result<(), StageError> {
        let name = Group::random().new_data_name(1);
        self.put_document(&name, TRIAL).await?;
        self.delete(&name).await
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError>;

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError>;

    /// `prefix` is a folder, or a folder and the start of a name.
    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError>;

    /// What is not there is no error.
    async fn delete(&self, name: &str) -> Result<(), StageError>;

    /// Claims room for `put_data`. False if there is none, or the stage takes no new data.
    async fn reserve(&self, name: &str, size: u64) -> bool;

    /// Leaves nothing behind unless `body` gives exactly `size` bytes and no error.
    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError>;

    /// The same for a further copy on a disk, which needs no MD5.
    async fn put_copy(&self, name: &str, size: u64, body: ByteStream) -> Result<(), StageError> {
        self.put_data(name, size, body).await.map(drop)
    }

    /// Gives the part's bytes a second name, which outlives the first, without passing them through the node.
    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError>;

    /// Succeeds if the stage has all the data of a write whose record it has saved, and is not about to go.
    async fn confirm(&self, _record: &Record) -> Result<(), StageError> {
        Ok(())
    }

    /// Gives no byte that has not passed its checksum.
    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream;

    /// Why the stage would not keep what it is given, or would keep it for ever. Each probe asks.
    async fn objection(&self) -> Result<Option<&'static str>, StageError> {
        Ok(None)
    }
}

impl dyn Store {
    pub fn is_own_disk(&self) -> bool {
        matches!(self.location(), Location::OwnDisk)
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.location(), Location::Bucket)
    }

    /// The stores that each hold a whole copy.
    pub fn holders(self: &Arc<Self>) -> &[Arc<Self>] {
        if let Location::Mirror(holders) = self.location() { holders } else { std::slice::from_ref(self) }
    }

    /// For the `stage` of a record.
    pub fn mirror_name(&self) -> Option<String> {
        matches!(self.location(), Location::Mirror(_)).then(|| self.name().to_owned())
    }

    pub async fn save(&self, name: &str, document: &(impl Serialize + Sync)) -> Result<(), StageError> {
        self.put_document(name, records::encode(document)).await
    }

    pub async fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, StageError> {
        self.get_document(name).await?.map(|bytes| records::decode(name, &bytes)).transpose()
    }

    pub async fn load_record(&self, id: &WriteId) -> Result<Option<Record>, StageError> {
        match self.load::<Record>(&id.record_name()).await? {
            Some(record)
                if record.id != *id
                    || record.parts.iter().try_fold(0u64, |sum, part| sum.checked_add(part.size))
                        != Some(record.size) =>
            {
                Err(StageError::Lost(format!("{} does not describe that write", id.record_name())))
            }
            record => Ok(record),
        }
    }

    /// The parts that an open upload has, in order.
    pub async fn load_parts(&self, group: &Group) -> Result<Vec<Part>, StageError> {
        let loads = stream::iter(self.list(&group.under(PARTS)).await?)
            .map(|entry| async move { self.load::<Part>(&entry.name).await });
        let mut parts: Vec<Part> =
            loads.buffer_unordered(CALLS_AT_ONCE).try_filter_map(async |part| Ok(part)).try_collect().await?;
        parts.sort_by_key(|part| part.number);
        Ok(parts)
    }
}

/// A write, and the stage that holds it.
#[derive(Clone)]
pub struct StagedWrite {
    pub record: Arc<Record>,
    pub store: Arc<dyn Store>,
}

impl StagedWrite {
    pub fn read(&self, range: Range<u64>) -> DataStream {
        let mut end = 0;
        let pieces = self.record.parts.iter().enumerate().filter_map(|(index, part)| {
            let start = end;
            end = start + part.size;
            let within = range.start.max(start) - start..range.end.clamp(start, end) - start;
            (!within.is_empty()).then_some((index, within))
        });
        let (pieces, write): (Vec<_>, _) = (pieces.collect(), self.clone());
        stream::iter(pieces)
            .flat_map(move |(index, within)| write.store.read_data(&write.record.parts[index], within))
            .boxed()
    }
}

//! What the store holds.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use super::access::User;
use super::checksum::Algorithm;
use super::object::Object;
use super::reply::{Failure, Outcome};

pub const DEFAULT_REGION: &str = "us-east-1";

/// Ways to depart from Amazon S3, as other stores do.
#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    /// Writes and deletes go ahead whatever their conditions, as on Garage.
    pub ignores_write_conditions: bool,
    /// The same for the writes to keys that begin with this.
    pub ignores_conditions_under: Option<&'static str>,
    /// A write with `If-Match` creates a missing key, as on MinIO.
    pub if_match_creates: bool,
    /// `x-amz-checksum-*` values are stored unchecked, as on SeaweedFS.
    pub ignores_checksums: bool,
    /// `x-amz-*` parameters count only in a presigned URL, as on Garage.
    pub ignores_header_parameters: bool,
    /// A `+` in a copy's source stands for a space, as on Amazon S3.
    pub reads_plus_as_space: bool,
    /// A HEAD with `partNumber` describes the whole object, as on SeaweedFS.
    pub hides_part_sizes: bool,
    /// Every write is stored in the standard class, whatever it names.
    pub ignores_storage_class: bool,
    /// The least size of every part but the last, in place of 5 MiB.
    pub min_part_size: Option<usize>,
    /// Moves `Date` and `Last-Modified`. Signatures are still checked against the real time.
    pub date_offset_s: i64,
}

#[derive(Default)]
pub struct State {
    pub buckets: BTreeMap<String, Bucket>,
    /// By access key; `None` is the anonymous user.
    pub users: HashMap<Option<String>, User>,
    pub behaviour: Behaviour,
}

impl State {
    /// The store's time, in whole seconds as HTTP dates have it.
    pub fn now(&self) -> SystemTime {
        let real = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        UNIX_EPOCH + Duration::from_secs(real.saturating_add_signed(self.behaviour.date_offset_s))
    }

    pub(super) fn bucket(&mut self, name: &str) -> Outcome<&mut Bucket> {
        self.buckets.get_mut(name).ok_or_else(|| Failure::new(404, "NoSuchBucket", "There is no such bucket."))
    }
}

#[derive(Default)]
pub struct Bucket {
    pub region: String,
    pub versioned: bool,
    /// The document as it was put. The store does not act on it.
    pub lifecycle: Option<Bytes>,
    /// For each key, oldest first.
    pub versions: BTreeMap<String, Vec<Object>>,
    pub uploads: BTreeMap<String, Upload>,
    ids_issued: u64,
}

impl Bucket {
    pub fn new(region: &str) -> Self {
        Self { region: region.into(), ..Self::default() }
    }

    /// An id for a version or an upload. Later ids sort after earlier ones.
    pub fn new_id(&mut self) -> String {
        self.ids_issued += 1;
        format!("{:08x}.{:016x}", self.ids_issued, fastrand::u64(..))
    }

    pub fn current(&self, key: &str) -> Option<&Object> {
        self.versions.get(key)?.last().filter(|object| !object.is_delete_marker)
    }

    pub fn objects(&self) -> impl Iterator<Item = (&str, &Object)> {
        self.versions.keys().filter_map(|key| Some((key.as_str(), self.current(key)?)))
    }

    /// Makes `object` the current version, and returns it as stored.
    pub fn insert(&mut self, key: &str, mut object: Object, now: SystemTime) -> Object {
        object.modified = now;
        object.version_id = self.versioned.then(|| self.new_id());
        let versions = self.versions.entry(key.into()).or_default();
        if !self.versioned {
            versions.retain(|older| older.version_id.is_some());
        }
        versions.push(object.clone());
        object
    }
}

pub struct Upload {
    pub key: String,
    /// The object to be, without data; `modified` is when the upload began.
    pub template: Object,
    pub algorithm: Option<Algorithm>,
    pub full_object_checksum: bool,
    pub parts: BTreeMap<u32, Object>,
}

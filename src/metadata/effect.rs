//! Which objects a call may change, so that what the cache knew of them ends.

use std::collections::HashMap;
use std::sync::Arc;

use http::Method;

use crate::auth::S3Request;
use crate::cache::ObjectId;
use crate::listing::Event;
use crate::metadata::change::Change;
use crate::origin::Origin;
use crate::s3::{Operation, Prefix, Target, rename_readings, xml};

/// Calls with these leave an object's bytes as they are.
const ATTRIBUTES: [&str; 8] =
    ["acl", "annotation", "encryption", "legal-hold", "restore", "retention", "select", "tagging"];

const FORCE_DELETE: &str = "x-minio-force-delete";

pub enum Effect {
    /// They are written or deleted, and so are these versions.
    Objects { keys: Vec<Target>, versions: Vec<Target> },
    /// Its tags or permissions change, or an upload to it ends.
    Attributes(Target),
    /// The key is deleted with all under it. An empty key stands for the bucket.
    Folder(Target),
    /// Anything in the bucket, or who may read it.
    Bucket(String),
}

/// Stores differ on whether space around a key counts.
fn spellings(key: &str) -> impl Iterator<Item = &str> {
    std::iter::once(key).chain(Some(key.trim()).filter(|bare| *bare != key))
}

impl Effect {
    pub fn write(keys: Vec<Target>) -> Self {
        Self::Objects { keys, versions: Vec::new() }
    }

    /// `reply` is the origin's reply, if it has come: the keys that it names as errors are left out.
    pub fn of_delete_objects(bucket: &str, request: &[u8], reply: &[u8]) -> Self {
        // An error in place of the whole result does not say which keys are left.
        let reply = if xml::is_error(reply) { &[] } else { reply };
        let (errors, is_quiet) = (xml::elements(reply, "Error").count(), xml::text(request, "Quiet").is_some());
        if errors > 0 && !is_quiet && xml::elements(reply, "Deleted").next().is_none() {
            return Self::write(Vec::new());
        }
        // A store may find keys where none are found here, as in UTF-16, and may pass over one that is out of place.
        let has_one_key = |at: std::ops::Range<usize>| xml::elements(&request[at], "Key").count() == 1;
        let is_regular = |keys: &Vec<String>| {
            xml::elements(request, "Object").map(has_one_key).eq(std::iter::repeat_n(true, keys.len()))
        };
        let keys = xml::texts(request, "Key").filter(|keys| !keys.is_empty() && (errors == 0 || is_regular(keys)));
        let Some(mut keys) = keys else { return Self::Bucket(bucket.to_owned()) };
        let mut errors = HashMap::<_, usize>::new();
        for key in xml::elements(reply, "Error").filter_map(|at| xml::text(&reply[at], "Key")) {
            *errors.entry(key).or_default() += 1;
        }
        // A key may be named twice, with two versions of which only one is refused.
        keys.retain(|key| errors.get_mut(key).filter(|count| **count > 0).map(|count| *count -= 1).is_none());
        keys.sort_unstable();
        let version = |entry| Some((xml::text(entry, "Key")?, xml::text(entry, "VersionId")?));
        let versions = xml::elements(request, "Object").filter_map(|at| version(&request[at]));
        let versions = versions.filter(|(key, _)| keys.binary_search(key).is_ok());
        Self::Objects {
            versions: versions.map(|(key, id)| Target::object(bucket, &key).with("versionId", id)).collect(),
            keys: keys.iter().flat_map(|key| spellings(key)).map(|key| Target::object(bucket, key)).collect(),
        }
    }

    /// `body` is needed for DeleteObjects alone.
    pub fn of(call: &S3Request, body: Option<&[u8]>) -> Self {
        let (bucket, query) = (&call.target.bucket, &call.target.query);
        match call.operation {
            Operation::DeleteObjects => return Self::of_delete_objects(bucket, body.unwrap_or_default(), b""),
            // The steps of a multipart upload before its Complete show no change.
            Operation::Preflight
            | Operation::CreateBucket
            | Operation::CreateMultipartUpload
            | Operation::UploadPart => {
                return Self::write(Vec::new());
            }
            _ => {}
        }
        // MinIO can delete a whole prefix, and unpack an archive into many keys.
        let is_true = |value| matches!(value, "1" | "t" | "T" | "true" | "TRUE" | "True");
        if call.method == Method::DELETE && call.header_or_parameter(FORCE_DELETE).is_some_and(is_true) {
            let key = call.target.key.trim_end_matches('/');
            let is_plain = (key.is_empty() || Target::object(bucket, key).is_plain())
                && query.has_only(|name| name.eq_ignore_ascii_case(FORCE_DELETE));
            return if is_plain { Self::Folder(Target::object(bucket, key)) } else { Self::Bucket(bucket.clone()) };
        }
        let unpacks = call.header_or_parameter("x-amz-meta-snowball-auto-extract").is_some();
        if call.target.key.is_empty() || call.target.resolved().key.is_empty() || unpacks {
            return Self::Bucket(bucket.clone());
        }
        let object = Target::object(bucket, &call.target.key);
        if call.operation == Operation::AbortMultipartUpload || ATTRIBUTES.iter().any(|name| query.has(name)) {
            return Self::Attributes(object);
        }
        let versions = query.get("versionId").map(|id| object.clone().with("versionId", id)).into_iter().collect();
        let renamed = call.header_or_parameter("x-amz-rename-source").map(|source| rename_readings(bucket, source));
        Self::Objects { keys: std::iter::once(object).chain(renamed.into_iter().flatten()).collect(), versions }
    }

    /// The keys that are written or deleted.
    pub fn keys(&self) -> &[Target] {
        if let Self::Objects { keys, .. } = self { keys } else { &[] }
    }

    pub fn changes(&self, origin: &Origin) -> Vec<Change> {
        match self {
            Self::Objects { keys, versions } => {
                let objects = keys.iter().chain(versions).flat_map(|it| changes_of(origin, it));
                objects.chain(keys.iter().flat_map(listing_changes_of)).collect()
            }
            Self::Attributes(object) => changes_of(origin, object).map(Change::keeping_blocks).collect(),
            Self::Folder(folder) => {
                let key = if folder.key.is_empty() { String::new() } else { format!("{}/", folder.key) };
                let under = Change::Prefix(Arc::new(Prefix { bucket: folder.bucket.clone(), key }));
                changes_of(origin, folder).chain([under]).collect()
            }
            Self::Bucket(bucket) => vec![Change::Bucket(bucket.as_str().into())],
        }
    }
}

/// A store may list the key as it was given, or as it has resolved it.
fn listing_changes_of(object: &Target) -> impl Iterator<Item = Change> {
    let mut names = vec![object.clone(), object.resolved(), object.with_slashes().resolved()];
    names.dedup();
    names.into_iter().map(|Target { bucket, key, .. }| Change::Listing(Arc::new(Event::Written { bucket, key })))
}

/// Only plain keys are cached, and a store may take any other for one of them.
fn changes_of(origin: &Origin, object: &Target) -> impl Iterator<Item = Change> {
    let with_slashes = object.key.contains('\\').then(|| object.with_slashes().resolved());
    // On a store that takes `..` literally, what it leads to may be somebody else's.
    let climbs = object.key.split(['/', '\\']).any(|part| part == "..");
    std::iter::once(object.resolved()).chain(with_slashes).map(move |name| {
        let id = ObjectId::new(&origin.endpoint, &name.with_version(object.query.get("versionId")));
        if climbs { Change::Attributes(id) } else { Change::Object(id) }
    })
}

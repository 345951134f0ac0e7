//! Which objects were read on which day, as only the nodes know it. See `docs/tiers.md`.
//!
//! A read is served under a registration that the bucket has held for less than `LEASE`. So whatever goes missing, the
//! rest shows until when reads may have gone unnoted, and no object is idle before then.
//!
//! A node that cannot register serves all the same. `tier` learns of that from the node's `state_dir`, from a peer that
//! can write, or from the silence of all nodes.

pub mod copies;
pub mod format;
pub mod health;
pub mod history;
pub mod leftovers;
pub mod reads;
pub mod recorder;
pub mod schedule;
pub mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use http::{Method, StatusCode, header};
use tokio_util::task::AbortOnDropHandle;

use crate::access::health::{FailingRule, Unnoted};
use crate::access::leftovers::Leftovers;
use crate::access::recorder::Recorder;
use crate::access::store::AccessStore;
use crate::auth::S3Request;
use crate::config::Rules;
use crate::origin::{Origins, S3Client};
use crate::s3::{ByteRange, HeadersExt, Prefix, S3Error, Target};

pub use store::FOLDER;

/// GETs that are about an object, but not of it.
const SUBRESOURCES: [&str; 7] = ["acl", "annotation", "attributes", "legal-hold", "retention", "tagging", "uploadId"];

/// A node's side of the notes.
pub struct Access {
    recorders: Vec<Arc<Recorder>>,
    leftovers_file: PathBuf,
    savers: Vec<AbortOnDropHandle<()>>,
}

impl Access {
    /// A registration that fails here is tried again in the background.
    pub async fn start(rules: &Rules, state_dir: &Path, node: &str, origins: &Origins) -> anyhow::Result<Arc<Self>> {
        let leftovers_file = state_dir.join(leftovers::FILE);
        let mut leftovers = Leftovers::read(&leftovers_file);
        let mut recorders = Vec::new();
        for prefix in rules.iter().filter(|rule| rule.archive_after.is_some()).filter_map(|r| r.bucket_prefix()) {
            let left = leftovers.take(&prefix);
            let store = AccessStore::new(S3Client::as_node(origins.for_bucket(&prefix.bucket)?), &prefix);
            recorders.push(Arc::new(Recorder::new(store, prefix, node, left, &leftovers_file)));
        }
        join_all(recorders.iter().map(|recorder| recorder.register())).await;
        let savers = recorders.iter().cloned();
        let savers =
            savers.map(|recorder| AbortOnDropHandle::new(tokio::spawn(async move { recorder.keep_saving().await })));
        let access = Self { savers: savers.collect(), recorders, leftovers_file };
        access.keep().await;
        Ok(Arc::new(access))
    }

    /// Whether a listing of `listed` leaves out `FOLDER`. One that asks for it by name does not.
    pub fn hides_notes_from(&self, listed: &Prefix) -> bool {
        !listed.key.starts_with(FOLDER.trim_end_matches('/'))
            && FOLDER.starts_with(&listed.key)
            && self.recorders.iter().any(|recorder| recorder.prefix.bucket == listed.bucket)
    }

    pub fn failing_rules(&self) -> Vec<FailingRule> {
        self.recorders.iter().filter_map(|recorder| recorder.failing()).collect()
    }

    /// The unnoted reads that a peer should record.
    pub fn to_relay(&self) -> Vec<Unnoted> {
        self.recorders.iter().filter_map(|recorder| recorder.to_relay()).collect()
    }

    pub fn set_relayed(&self, unnoted: &Unnoted) {
        self.recorder_for(unnoted).into_iter().for_each(|recorder| recorder.set_relayed(unnoted));
    }

    /// Whether this node has the rule, and could write it down.
    pub async fn record_for_peer(&self, unnoted: &Unnoted) -> bool {
        let Some(recorder) = self.recorder_for(unnoted) else { return false };
        recorder.record_for_peer(unnoted).await.is_ok()
    }

    fn recorder_for(&self, unnoted: &Unnoted) -> Option<&Arc<Recorder>> {
        self.recorders.iter().find(|recorder| recorder.prefix.to_string() == unnoted.prefix)
    }

    /// Notes a read that is about to be answered with `status`, if it is a use.
    pub async fn note(&self, call: &S3Request, status: StatusCode) -> Result<(), S3Error> {
        if self.recorders.is_empty() || !is_use(call, status) {
            return Ok(());
        }
        self.note_object(&call.target).await?;
        if call.target.is_plain() { Ok(()) } else { self.note_object(&call.target.resolved()).await }
    }

    /// Notes a read of a plain key. False if it must go through `note`.
    pub fn try_note(&self, Target { bucket, key, .. }: &Target) -> bool {
        self.recorders.iter().filter(|it| it.prefix.covers(bucket, key)).all(|recorder| recorder.try_note(key))
    }

    /// For every rule that covers the object, not just the longest, as that one may be taken out of the file.
    pub async fn note_object(&self, target: &Target) -> Result<(), S3Error> {
        for recorder in self.recorders.iter().filter(|recorder| recorder.prefix.covers(&target.bucket, &target.key)) {
            recorder.note(&target.key).await?;
        }
        Ok(())
    }

    /// Saves the last notes in the bucket, or else in `state_dir` for the next start.
    pub async fn close(&self) {
        self.savers.iter().for_each(AbortOnDropHandle::abort);
        join_all(self.recorders.iter().map(|recorder| recorder.stop())).await;
        self.keep().await;
    }

    /// A rule that the file has and this process lacks is one whose reads now go unnoted.
    async fn keep(&self) {
        let mut own = Vec::new();
        for recorder in &self.recorders {
            own.push((recorder.prefix.clone(), recorder.left().await));
        }
        let keep = |leftovers: &mut Leftovers| {
            leftovers.mark_all_lapsed();
            own.into_iter().for_each(|(prefix, left)| leftovers.set(&prefix, left));
        };
        Leftovers::update(&self.leftovers_file, keep).await;
    }
}

/// Whether the node with this `state_dir` has served reads under the rule of which the bucket shows no sign.
pub fn has_unnoted_reads(state_dir: &Path, prefix: &Prefix) -> bool {
    Leftovers::read(&state_dir.join(leftovers::FILE)).take(prefix).lapsed
}

fn is_use(call: &S3Request, status: StatusCode) -> bool {
    let loads = || call.headers.text(header::RANGE).and_then(ByteRange::parse) == Some(ByteRange::Between(0, 0));
    (status.is_success() || status == StatusCode::NOT_MODIFIED)
        && (call.method == Method::GET || loads())
        && !call.target.query.iter().any(|(name, _)| SUBRESOURCES.contains(&name))
}

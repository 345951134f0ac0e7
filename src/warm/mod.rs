//! What `warm` and `evict` share: a job on all objects under a prefix, which reports its progress.

pub mod everywhere;
pub mod evict;
pub mod load;
pub mod names;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::access::store::FOLDER;
use crate::cache::ObjectId;
use crate::cluster::{Peer, PeerError, View};
use crate::fetch::Sources;
use crate::origin::{ClientError, S3Client, TrafficClass};
use crate::s3::{Listed, Prefix, Target};
use crate::warm::names::{Found, Names};

const REPORT_PERIOD: Duration = Duration::from_secs(1);
const MAX_FAILURES_NAMED: usize = 20;

/// One line of the reply.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Listed so far.
    pub objects: u64,
    pub bytes: u64,
    /// Loaded, or freed on all nodes together.
    pub done_bytes: u64,
    pub done: bool,
    /// How many things failed, of which `failures` names the first.
    pub failed: u64,
    pub failures: Vec<String>,
    /// Why an eviction could not count the objects. It has dropped them all the same.
    #[serde(default)]
    pub unlisted: Option<String>,
    /// Objects that a warm leaves out, as their keys have an empty, `.` or `..` part.
    #[serde(default)]
    pub skipped: u64,
    /// How many nodes get a copy each, in a warm for all of them.
    #[serde(default)]
    pub copies: u64,
}

struct Job {
    sources: Arc<Sources>,
    client: S3Client,
    prefix: Prefix,
    /// `None` for all under the prefix.
    names: Option<Names>,
    progress: Mutex<Progress>,
}

impl Job {
    fn new(sources: &Arc<Sources>, client: S3Client, prefix: Prefix, names: Option<Names>) -> Arc<Self> {
        Arc::new(Self { sources: sources.clone(), client, prefix, names, progress: Mutex::default() })
    }

    fn report(
        self: Arc<Self>,
        work: impl Future<Output = Result<(), String>> + Send + 'static,
    ) -> BoxStream<'static, Progress> {
        let lines = stream::unfold(
            (self, Some(AbortOnDropHandle::new(tokio::spawn(TrafficClass::Warm.scope(work))))),
            |(job, work)| async {
                let mut work = work?;
                let ended = tokio::time::timeout(REPORT_PERIOD, &mut work).await.ok();
                let done = ended.is_some();
                if let Some(Err(cause)) = ended.map(|ended| ended.unwrap_or_else(|error| Err(error.to_string()))) {
                    job.fail(cause);
                }
                let line = Progress { done, ..job.progress.lock().clone() };
                Some((line, (job, (!done).then_some(work))))
            },
        );
        lines.boxed()
    }

    fn fail(&self, cause: String) {
        let mut progress = self.progress.lock();
        progress.failed += 1;
        if progress.failures.len() < MAX_FAILURES_NAMED {
            progress.failures.push(cause);
        }
    }

    fn fail_at(&self, peer: &Peer, error: &PeerError) {
        self.fail(format!("node {}: {error}", peer.name()));
    }

    fn fail_for_down_peers(&self, view: &View) {
        view.down.iter().for_each(|peer| peer.check_up().unwrap_or_else(|error| self.fail_at(peer, &error)));
    }

    /// Without nearside's own notes.
    fn findings(&self) -> BoxStream<'_, Result<Found, ClientError>> {
        let found = match &self.names {
            Some(names) => names.find(&self.client, &self.prefix),
            None => self.client.list(&self.prefix.bucket, &self.prefix.key).map_ok(Found::Object).boxed(),
        };
        let hides_notes = self.sources.access.hides_notes_from(&self.prefix);
        let is_note = |found: &Found| matches!(found, Found::Object(listed) if listed.key.starts_with(FOLDER));
        found.try_filter(move |found| std::future::ready(!(hides_notes && is_note(found)))).boxed()
    }

    /// Without those that are never cached, such as the markers of folders.
    fn objects(&self) -> BoxStream<'_, Result<(Target, u64), String>> {
        let objects = self.findings().map_err(|error| format!("cannot list {}: {error}", self.prefix));
        let objects = objects.try_filter_map(|found| {
            std::future::ready(Ok(match found {
                Found::Object(Listed { key, size, .. }) => Some((Target::object(&self.prefix.bucket, &key), size)),
                Found::Nothing(_) => None,
            }))
        });
        objects.try_filter(|(target, size)| std::future::ready(target.is_plain() && *size > 0)).boxed()
    }

    fn count(&self, target: &Target, size: u64) -> ObjectId {
        let mut progress = self.progress.lock();
        (progress.objects, progress.bytes) = (progress.objects + 1, progress.bytes.saturating_add(size));
        ObjectId::new(&self.client.origin.endpoint, target)
    }
}

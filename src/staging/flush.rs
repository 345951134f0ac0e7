//! Waits until pending writes are at the origin.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::Method;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::origin::{OriginRequest, S3Client};
use crate::s3::{Prefix, Target};
use crate::staging::Staging;
use crate::staging::lookup::{KeyState, Lookup, WaitError};
use crate::staging::migrate::job::Job;
use crate::staging::pointer::{POINTER_BYTES, Pointer};
use crate::staging::store::{CALLS_AT_ONCE, Purpose, Record, WRITES, WriteId};

const REPORT_PERIOD: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// Other nodes' writes that are prioritized before the wait for the first of them begins.
const MAX_PRIORITIZED: usize = 65_536;
const MAX_MESSAGES: usize = 100;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct FlushProgress {
    pub pending_writes: u64,
    pub pending_bytes: u64,
    /// Of the pending bytes, those that this node has sent already.
    pub sent_bytes: u64,
    pub done: bool,
    /// Writes that will not reach the origin by waiting, and what kept the flush from being sure.
    pub failures: Vec<String>,
    /// Moves that are being tried again, with the cause.
    pub stuck: Vec<String>,
}

impl FlushProgress {
    pub(super) fn of(jobs: &[Arc<Job>]) -> Self {
        let cause = |job: &Arc<Job>| {
            let state = job.state();
            let cause = state.failure().map(|failure| failure.cause.as_str()).or(job.stall());
            cause.map(|cause| format!("{}: {cause}", job.target()))
        };
        Self {
            pending_writes: jobs.len() as u64,
            pending_bytes: jobs.iter().map(|job| job.write.record.size).sum(),
            sent_bytes: jobs.iter().map(|job| job.progress.sent()).sum(),
            stuck: jobs.iter().filter_map(cause).take(MAX_MESSAGES).collect(),
            ..Self::default()
        }
    }

    pub(super) fn fail(&mut self, message: String) {
        if self.failures.len() < MAX_MESSAGES && !self.failures.contains(&message) {
            self.failures.push(message);
        }
    }

    pub fn without_names(self) -> Self {
        let hide = |messages: Vec<String>, what: &str| {
            let count = Some(messages.len()).filter(|count| *count > 0);
            count
                .map(|count| format!("{what}: {count}; flush a prefix, or as root, to see which"))
                .into_iter()
                .collect()
        };
        Self { failures: hide(self.failures, "failures"), stuck: hide(self.stuck, "stuck moves"), ..self }
    }
}

type Shared = Arc<Mutex<FlushProgress>>;

fn fail(progress: &Shared, message: String) {
    progress.lock().fail(message);
}

impl Staging {
    /// Covers every node's writes under `prefix`, or under all rules. It stops when the stream is dropped.
    ///
    /// A node that stages nothing may have no credentials, so it searches for pointers as the `caller`, if any.
    pub fn flush(
        self: &Arc<Self>,
        prefix: Option<Prefix>,
        caller: Option<S3Client>,
    ) -> impl Stream<Item = FlushProgress> + Send + use<> {
        let progress = Shared::default();
        let work = AbortOnDropHandle::new(tokio::spawn(self.clone().flush_all(prefix, caller, progress.clone())));
        stream::unfold(Some(work), move |work| {
            let progress = progress.clone();
            async move {
                let mut work = work?;
                let ended = tokio::time::timeout(REPORT_PERIOD, &mut work).await;
                if let Ok(Err(error)) = &ended {
                    fail(&progress, error.to_string());
                }
                let report = FlushProgress { done: ended.is_ok(), ..progress.lock().clone() };
                Some((report, ended.is_err().then_some(work)))
            }
        })
    }

    /// Only what this node has taken on, as at its shutdown.
    pub async fn flush_own(&self) {
        // A peer may have recorded a write on this disk, and be committing it now.
        if let Some(disk) = self.disk() {
            let _ = self.adopt_from(&disk).await;
        }
        let is_awaited = |job: &Arc<Job>| {
            let (is_lost, is_being_freed) = (|| job.state().is_lost(), || job.state().is_replaced());
            !is_lost() && (job.may_be_acknowledged() || is_being_freed())
        };
        while let jobs @ [_, ..] = &self.mover.jobs().into_iter().filter(is_awaited).collect::<Vec<_>>()[..] {
            self.await_jobs(jobs.to_vec(), &Shared::default()).await;
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }

    async fn flush_all(self: Arc<Self>, prefix: Option<Prefix>, caller: Option<S3Client>, progress: Shared) {
        let caller = caller.filter(|_| self.own_stores().next().is_none());
        let covers = |target: &Target| prefix.as_ref().is_none_or(|prefix| prefix.covers(&target.bucket, &target.key));
        let mut scopes = self.scopes(prefix.as_ref());
        for store in self.own_stores() {
            let records =
                store.list(WRITES).await.map_err(|error| fail(&progress, error.to_string())).unwrap_or_default();
            for id in
                records.iter().filter_map(|record| WriteId::of_name(&record.name)).filter(|id| !self.mover.has(id))
            {
                // If an unreadable record's pointer is under the prefix, the search for pointers names it.
                let record = store.load_record(&id).await.ok().flatten();
                let Some(to) = record.map(|record| record.to).filter(|to| covers(&to.target())) else { continue };
                if store.is_own_disk() || id.is_by(&self.node) {
                    let _ = self.mover.adopt(&store, &id).await;
                } else if !scopes.iter().any(|scope| scope.covers(&to.bucket, &to.key)) {
                    // Another node's write, under a rule that this node lacks.
                    scopes.push(Prefix { bucket: to.bucket, key: to.key });
                }
            }
        }
        let jobs: Vec<_> = self.mover.jobs().into_iter().filter(|job| covers(&job.target())).collect();
        // The search comes beside the wait, so that other nodes' writes are prioritized at once.
        let known: Vec<_> = jobs.iter().map(|job| job.write.record.clone()).collect();
        let searches = async {
            for scope in scopes {
                if let Err(error) = self.await_pointers(&scope, caller.as_ref(), &known, &progress).await {
                    fail(&progress, format!("cannot search {scope} for pointers: {error}"));
                }
            }
        };
        tokio::join!(self.await_jobs(jobs, &progress), searches);
    }

    /// Where pointers can be: under the rules that stage, as far as `prefix` reaches into them.
    fn scopes(&self, prefix: Option<&Prefix>) -> Vec<Prefix> {
        let mut scopes: Vec<Prefix> = Vec::new();
        let probes = self.probes.load();
        let mut rules: Vec<_> = probes.iter().map(|probe| &probe.prefix).collect();
        rules.sort_by_key(|rule| rule.key.len());
        for rule in rules {
            let scope = match prefix {
                Some(prefix) if rule.covers(&prefix.bucket, &prefix.key) => prefix,
                Some(prefix) if !prefix.covers(&rule.bucket, &rule.key) => continue,
                _ => rule,
            };
            if !scopes.iter().any(|wider| wider.covers(&scope.bucket, &scope.key)) {
                scopes.push(scope.clone());
            }
        }
        // Other nodes may have rules that this one lacks.
        if scopes.is_empty() { prefix.cloned().into_iter().collect() } else { scopes }
    }

    async fn await_jobs(&self, mut jobs: Vec<Arc<Job>>, progress: &Shared) {
        let began = Instant::now();
        for job in &jobs {
            job.state().doubt_loss();
            self.mover.wake(job);
        }
        let mut counted = (0, 0);
        while !jobs.is_empty() || counted != (0, 0) {
            let stepped = self.mover.stepped.notified();
            jobs.retain(|job| {
                job.note_flush();
                let state = job.state();
                if let Some(failure) = state.failure().filter(|_| state.is_lost()) {
                    fail(progress, format!("{}: {}", job.target(), failure.cause));
                    return false;
                }
                !state.is_replaced() && !state.was_parked_since(began)
            });
            let now = FlushProgress::of(&jobs);
            {
                let mut progress = progress.lock();
                progress.pending_writes = progress.pending_writes + now.pending_writes - counted.0;
                progress.pending_bytes = progress.pending_bytes + now.pending_bytes - counted.1;
                (progress.sent_bytes, progress.stuck) = (now.sent_bytes, now.stuck);
                counted = (now.pending_writes, now.pending_bytes);
            }
            if !jobs.is_empty() {
                let _ = tokio::time::timeout(POLL_PERIOD, stepped).await;
            }
        }
    }

    /// Finds the writes that no stage within this node's reach lists: those on other nodes' disks, and the lost.
    async fn await_pointers(
        &self,
        scope: &Prefix,
        caller: Option<&S3Client>,
        known: &[Arc<Record>],
        progress: &Shared,
    ) -> anyhow::Result<()> {
        let node = S3Client::as_node(self.origins.for_bucket(&scope.bucket)?);
        let client = caller.unwrap_or(&node);
        let suspects = client
            .list(&scope.bucket, &scope.key)
            .try_filter(|object| std::future::ready(object.size == POINTER_BYTES));
        let count = |sign: i64, pointer: &Pointer| {
            let mut progress = progress.lock();
            progress.pending_writes = progress.pending_writes.saturating_add_signed(sign);
            progress.pending_bytes = progress.pending_bytes.saturating_add_signed(sign * pointer.size as i64);
        };
        let lookups = suspects.err_into::<anyhow::Error>().map_ok(|object| async move {
            let request = OriginRequest::new(Method::HEAD, &Target::object(&scope.bucket, &object.key));
            // At another key, a known write's pointer is a copy, which no move will replace.
            let is_known = |id: &WriteId| {
                known.iter().any(|record| record.id == *id && record.to.is(&client.origin, &request.target))
            };
            let pointer = match KeyState::of(client, &request).await? {
                KeyState::Pointer(pointer, _) if !is_known(&pointer.id) => pointer,
                KeyState::Hidden => anyhow::bail!("the origin refuses a HEAD of {}", request.target),
                _ => return Ok(None),
            };
            count(1, &pointer);
            if let Lookup::Found(write) = self.look_up(client, &request.target, &pointer).await {
                // The wait reports what goes wrong.
                let _ = self.hurry(&write, Purpose::Flush, false).await;
            }
            Ok(Some((request, pointer)))
        });
        let mut found = lookups.try_buffer_unordered(CALLS_AT_ONCE).boxed();
        let mut has_more = true;
        while has_more {
            let batch: Vec<_> = found.by_ref().take(MAX_PRIORITIZED).try_collect().await?;
            has_more = batch.len() == MAX_PRIORITIZED;
            let wait = |(request, pointer): (OriginRequest, Pointer)| async move {
                let outcome = loop {
                    match self.hurry_until_replaced(client, &request, &pointer, Purpose::Flush).await {
                        Ok(()) => break Ok(()),
                        Err(WaitError::OutOfReach(error) | WaitError::Never(error)) => break Err(error),
                        Err(WaitError::NotYet(_) | WaitError::Unknown(_)) => tokio::time::sleep(REPORT_PERIOD).await,
                    }
                };
                count(-1, &pointer);
                outcome.unwrap_or_else(|error| fail(progress, error.message.into()));
            };
            stream::iter(batch.into_iter().flatten().collect::<Vec<_>>())
                .for_each_concurrent(CALLS_AT_ONCE, wait)
                .await;
        }
        Ok(())
    }
}

//! What a node must move before it goes: the writes of which it holds the only copy.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};

use crate::faults;
use crate::staging::Staging;
use crate::staging::flush::FlushProgress;
use crate::staging::migrate::job::Job;
use crate::staging::migrate::standby;
use crate::staging::store::{CALLS_AT_ONCE, Purpose, WriteId};

const ROUND: Duration = Duration::from_millis(500);
/// It gives up when no move has come further in this time.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(30);

/// How far each write has ever come. A move that sends the same bytes again and again makes no progress.
struct HighWater {
    sent: HashMap<WriteId, u64>,
    risen_at: Instant,
}

impl HighWater {
    fn note(&mut self, jobs: &[Arc<Job>]) {
        let before = std::mem::take(&mut self.sent);
        let high = |job: &Job| job.progress.sent().max(before.get(&job.write.record.id).copied().unwrap_or(0));
        self.sent = jobs.iter().map(|job| (job.write.record.id.clone(), high(job))).collect();
        if self.sent != before {
            self.risen_at = Instant::now();
        }
    }
}

impl Staging {
    /// A copy on a node that is itself leaving does not count.
    async fn only_copies(&self) -> Vec<Arc<Job>> {
        let jobs = self.mover.jobs_where(|job| job.write.store.is_own_disk() && job.may_be_acknowledged());
        let alone = stream::iter(jobs).map(|job| async move {
            let reports = standby::ask_others(&job, Purpose::Check).await;
            (!reports.iter().flatten().any(|report| report.is_pending && !report.is_leaving)).then_some(job)
        });
        alone.buffer_unordered(CALLS_AT_ONCE).filter_map(std::future::ready).collect().await
    }

    /// Moves them for as long as that makes progress. The last report names those that are left, as failures.
    pub fn flush_only_copies(self: &Arc<Self>) -> impl Stream<Item = FlushProgress> + Send + use<> {
        let start = (self.clone(), HighWater { sent: HashMap::new(), risen_at: Instant::now() });
        stream::unfold(Some(start), |state| async move {
            let (staging, mut high_water) = state?;
            let jobs = staging.only_copies().await;
            high_water.note(&jobs);
            let has_stalled = high_water.risen_at.elapsed() > faults::duration_or("move_stall_ms", PROGRESS_TIMEOUT);
            let mut report = FlushProgress::of(&jobs);
            report.done = has_stalled || jobs.iter().all(|job| job.state().is_lost());
            if report.done {
                let left =
                    jobs.iter().map(|job| job.target().to_string()).chain(staging.mover.unreadable().into_keys());
                left.for_each(|name| report.fail(format!("{name}: its only copy is on this node's disk")));
                return Some((report, None));
            }
            // So that none waits for its turn behind a write that has another copy.
            jobs.iter().filter(|job| job.state().set_awaited()).for_each(|job| staging.mover.wake(job));
            tokio::time::sleep(ROUND).await;
            Some((report, Some((staging, high_water))))
        })
    }
}

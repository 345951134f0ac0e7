//! The state of staging, for `nearside status` and the metrics.

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::staging::Staging;
use crate::staging::guard::Guard;
use crate::telemetry::metrics;

const MAX_LISTED: usize = 100;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct StagingStatus {
    pub pending_writes: u64,
    pub pending_bytes: u64,
    pub oldest_age_seconds: u64,
    /// Pending writes that another node moves, and of which this one holds a copy.
    pub standby_writes: u64,
    /// Writes whose pointer is not at the origin, but whose data is kept in case it lands or was renamed.
    pub kept_writes: u64,
    pub stuck_moves: u64,
    /// Those whose data a move or a read on this node has found missing or damaged.
    pub lost_writes: u64,
    /// The first of the lost writes and the stuck moves.
    pub stuck: Vec<StuckMove>,
    pub holds_writes_on_disk: bool,
    pub disk_used_bytes: u64,
    pub disk_size_bytes: u64,
    pub rules: Vec<RuleStatus>,
}

#[derive(Deserialize, Serialize)]
pub struct StuckMove {
    pub object: String,
    pub cause: String,
    pub is_lost: bool,
}

#[derive(Deserialize, Serialize)]
pub struct RuleStatus {
    pub prefix: String,
    pub stage: String,
    /// How many disks hold a write. 1 for a bucket.
    #[serde(default)]
    pub copies: usize,
    pub is_staging: bool,
    pub guard: Option<Guard>,
    /// Why writes go through.
    pub reason: Option<String>,
}

impl Staging {
    /// Also brings the gauges up to date.
    pub fn status(&self) -> StagingStatus {
        let mut status =
            StagingStatus { holds_writes_on_disk: self.holds_writes_on_disk(), ..StagingStatus::default() };
        let unreadable = self.mover.unreadable().into_iter();
        status.stuck.extend(unreadable.map(|(object, cause)| StuckMove { object, cause, is_lost: false }));
        for job in self.mover.jobs() {
            let state = job.state();
            if state.is_pending() && state.is_standing_by {
                status.standby_writes += 1;
            } else if state.is_pending() {
                status.pending_writes += 1;
                status.pending_bytes += job.write.record.size;
                status.oldest_age_seconds =
                    status.oldest_age_seconds.max(clock::unix_seconds().saturating_sub(job.write.record.time));
            } else if state.is_kept() {
                status.kept_writes += 1;
            }
            if let Some(failure) = state.failure().filter(|_| state.is_stuck()) {
                status.stuck.push(StuckMove {
                    object: job.target().to_string(),
                    cause: failure.cause.clone(),
                    is_lost: state.is_lost(),
                });
            } else if let Some(cause) = job.stall().filter(|_| state.is_pending()).map(str::to_owned) {
                status.stuck.push(StuckMove { object: job.target().to_string(), cause, is_lost: false });
            }
        }
        status.stuck_moves = status.stuck.len() as u64;
        let mut losses = self.losses.all();
        losses.retain(|(object, _)| !status.stuck.iter().any(|stuck| stuck.is_lost && stuck.object == *object));
        status.stuck.extend(losses.into_iter().map(|(object, cause)| StuckMove { object, cause, is_lost: true }));
        status.lost_writes = status.stuck.iter().filter(|stuck| stuck.is_lost).count() as u64;
        status.stuck.sort_by_key(|stuck| !stuck.is_lost);
        status.stuck.truncate(MAX_LISTED);
        if let Some(disk) = &self.disk {
            (status.disk_used_bytes, status.disk_size_bytes) = (disk.used(), disk.capacity);
        }
        for probe in self.probes.load().iter() {
            let (guard, reason) = match &*probe.verdict.borrow() {
                Some(Ok(protocol)) => (Some(protocol.guard), self.lack_of_holders(&probe.rule)),
                Some(Err(unsupported)) => (None, Some(unsupported.to_string())),
                None => (None, Some("the first probe has not ended".to_owned())),
            };
            let reason = probe.store.outage().map(|outage| outage.to_string()).or(reason);
            let (prefix, stage) = (probe.rule.prefix.clone(), probe.store.name().to_owned());
            metrics::RULE_STAGING.with_label_values(&[&prefix]).set(reason.is_none().into());
            let copies = probe.rule.stage_copies();
            status.rules.push(RuleStatus { prefix, stage, copies, is_staging: reason.is_none(), guard, reason });
        }
        metrics::PENDING_WRITES.set(status.pending_writes as i64);
        metrics::PENDING_BYTES.set(status.pending_bytes as i64);
        metrics::OLDEST_PENDING_SECONDS.set(status.oldest_age_seconds as i64);
        metrics::STUCK_MOVES.set(status.stuck_moves as i64);
        status
    }
}

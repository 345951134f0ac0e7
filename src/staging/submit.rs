//! What the write flow tells staging: of a new write, of a later one that supersedes it, and of a full disk.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::ObjectId;
use crate::metadata::change::Change;
use crate::origin::Origin;
use crate::s3::Target;
use crate::staging::Staging;
use crate::staging::migrate::job::Job;
use crate::staging::migrate::mover::Mover;
use crate::staging::migrate::progress::Activity;
use crate::staging::migrate::state::Commit;
use crate::staging::store::{Group, HandOver, Location, MoveRecord, Purpose, StagedWrite, WriteId};

/// A holder whose disk hangs would keep the client waiting.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(5);

/// The writes that were pending at some keys when a later write or delete of them began.
pub struct EarlierWrites {
    mover: Arc<Mover>,
    jobs: Vec<Arc<Job>>,
}

impl EarlierWrites {
    pub fn except(mut self, id: &WriteId) -> Self {
        self.jobs.retain(|job| job.write.record.id != *id);
        self
    }

    pub fn only_at(mut self, targets: &[Target]) -> Self {
        self.jobs.retain(|job| is_at(job, targets));
        self
    }

    /// The later call has succeeded, so it is no surprise if their pointers are gone.
    pub fn supersede(self) {
        for job in self.jobs {
            job.state().supersede();
            job.interrupt.notify_waiters();
            self.mover.wake(&job);
        }
    }
}

fn is_at(job: &Job, targets: &[Target]) -> bool {
    let to = &job.write.record.to;
    targets.iter().any(|target| to.key == target.key && to.bucket == target.bucket)
}

impl Staging {
    pub fn new_write_id(&self, group: &Group) -> WriteId {
        WriteId::new(group, &self.node)
    }

    /// Has each holder take on a write whose record is saved and whose commit, begun at `began`, has been tried.
    pub async fn submit(&self, write: &StagedWrite, commit: Commit, began: Instant) {
        let id = &write.record.id;
        for holder in write.store.holders() {
            if let Location::Peer(disk) = holder.location() {
                let record = MoveRecord { is_settled: commit != Commit::Unknown, ..MoveRecord::default() };
                // Should this fail, the holder looks for the pointer by itself.
                if holder.save(&id.move_name(), &record).await.is_ok() {
                    let _ = tokio::time::timeout(HAND_OVER_TIMEOUT, disk.hand_over(HandOver::new(id, Purpose::Commit)))
                        .await;
                }
                continue;
            }
            let new = self.mover.new_job(holder, write.record.clone());
            new.state().commit.start = began;
            new.state().note_commit(commit);
            let job = self.mover.insert(new.clone());
            if !Arc::ptr_eq(&job, &new) {
                job.state().note_commit(commit);
                self.mover.wake(&job);
            }
        }
    }

    /// Other nodes have made these changes, so a move to one of the keys may have become pointless.
    pub fn note_changes(&self, changes: impl FnOnce() -> Vec<Change>) {
        let sending = self.mover.jobs_where(|job| job.progress.activity() > Activity::Idle);
        let changes: HashSet<_> = if sending.is_empty() { return } else { changes().into_iter().collect() };
        for job in sending {
            let change = |origin: &Arc<Origin>| Change::Object(ObjectId::new(&origin.endpoint, &job.target()));
            if self.mover.origin_of(&job.write).is_ok_and(|origin| changes.contains(&change(origin))) {
                job.interrupt.notify_waiters();
            }
        }
    }

    pub fn earlier_writes(&self, targets: &[Target]) -> EarlierWrites {
        EarlierWrites { mover: self.mover.clone(), jobs: self.mover.jobs_where(|job| is_at(job, targets)) }
    }

    /// The disk is full, so what is kept only as a precaution goes.
    pub fn make_room(&self) {
        for job in &self.mover.jobs_where(|job| job.write.store.is_own_disk()) {
            if job.state().give_up_keeping() {
                self.mover.wake(job);
            }
        }
    }
}

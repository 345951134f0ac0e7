//! Has the node that holds a write move it now. Another node adopts it only from one that has gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::staging::Staging;
use crate::staging::migrate::job::Job;
use crate::staging::migrate::lease::{self, Claim};
use crate::staging::migrate::state::Event;
use crate::staging::store::{HandOver, Location, MoveReport, Purpose, StageError, StagedWrite, Store};

/// The longest that one call waits for a move.
const WAIT: Duration = Duration::from_secs(5);
const LEASE_POLL_PERIOD: Duration = Duration::from_millis(500);

impl Staging {
    /// Says whether the write is known to be still pending. With `waits`, that takes a few seconds if it is.
    pub(super) async fn hurry(&self, write: &StagedWrite, purpose: Purpose, waits: bool) -> Result<bool, StageError> {
        let (holders, mut failures) = (write.store.holders(), Vec::new());
        for holder in holders {
            let message = HandOver { waits, ..HandOver::new(&write.record.id, purpose) };
            let report = match holder.location() {
                Location::Peer(disk) => disk.hand_over(message).await,
                Location::Bucket => self.hurry_in_bucket(holder, &message).await,
                _ => self.take_up(holder, &message).await,
            };
            match report {
                Ok(Some(report)) if report.is_pending => return Ok(true),
                Ok(_) => {}
                Err(error) => failures.push(error),
            }
        }
        if failures.len() == holders.len() { Err(StageError::of_all(&failures)) } else { Ok(false) }
    }

    async fn hurry_in_bucket(
        &self,
        store: &Arc<dyn Store>,
        message: &HandOver,
    ) -> Result<Option<MoveReport>, StageError> {
        let (id, began) = (&message.id, Instant::now());
        while !self.mover.has(id) && !id.is_by(&self.node) {
            match lease::claim(store, id, &self.node).await? {
                Claim::Adopt => break,
                Claim::Done => return Ok(None),
                Claim::Wait if message.waits && began.elapsed() < WAIT => tokio::time::sleep(LEASE_POLL_PERIOD).await,
                Claim::Wait => return Ok(Some(MoveReport { is_pending: true, ..MoveReport::default() })),
            }
        }
        self.take_up(store, message).await
    }

    /// Acts on a message about a write that this node moves itself. A `Commit` gets no report.
    pub(super) async fn take_up(
        &self,
        store: &Arc<dyn Store>,
        message: &HandOver,
    ) -> Result<Option<MoveReport>, StageError> {
        let job = match (self.mover.adopt(store, &message.id).await, message.purpose) {
            // The other holder has moved the write, so a damaged record of it is no cause for alarm.
            (Err(StageError::Lost(_)), Purpose::Release { .. }) => {
                store.delete(&message.id.record_name()).await?;
                self.mover.adopt(store, &message.id).await?
            }
            (adopted, _) => adopted?,
        };
        let Some(job) = job else { return Ok(None) };
        if message.purpose == Purpose::Commit {
            job.reload_record().await;
        }
        if self.note_purpose(&job, message) {
            self.mover.wake(&job);
        }
        let deadline = tokio::time::Instant::now() + if message.waits { WAIT } else { Duration::ZERO };
        loop {
            let stepped = self.mover.stepped.notified();
            job.state().check_not_lost()?;
            if !job.state().is_pending() || tokio::time::timeout_at(deadline, stepped).await.is_err() {
                return Ok((message.purpose != Purpose::Commit).then(|| self.mover.report(&job)));
            }
        }
    }

    /// Says whether that calls for a step now.
    fn note_purpose(&self, job: &Job, message: &HandOver) -> bool {
        let mut state = job.state();
        match message.purpose {
            Purpose::Check => false,
            Purpose::Flush => state.set_flushed(),
            Purpose::Commit if !message.is_awaited => {
                state.note_acknowledged();
                true
            }
            Purpose::Commit | Purpose::Await => state.set_awaited(),
            Purpose::Release { has_landed } => {
                state.advance(if has_landed { Event::PointerSeen } else { Event::Settled });
                state.supersede();
                job.interrupt.notify_waiters();
                true
            }
        }
    }
}

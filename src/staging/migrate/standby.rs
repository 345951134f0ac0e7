//! Which of a write's holders moves it: the first that is up and able. The others stand by, and ask the origin nothing.
//!
//! Two holders that cannot reach each other both move it. That costs bandwidth, and is as safe as one move.

use std::time::Duration;

use futures_util::future::join_all;

use crate::staging::migrate::job::Job;
use crate::staging::migrate::rate_limiter::MovePriority;
use crate::staging::store::{HandOver, MoveReport, Purpose, StageError};
use crate::{clock, faults};

/// How long a holder may be down, as for a restart, before the next takes over a write that nobody is waiting for.
const TAKE_OVER_AFTER: Duration = Duration::from_secs(20);

/// What each other holder says. Only those ahead of this node are told the purpose.
pub async fn ask_others(job: &Job, purpose: Purpose) -> Vec<Result<MoveReport, StageError>> {
    let asks = job.others.iter().enumerate().map(|(index, disk)| async move {
        let purpose = if index < job.rank { purpose } else { Purpose::Check };
        disk.hand_over(HandOver::new(&job.write.record.id, purpose)).await.map(Option::unwrap_or_default)
    });
    join_all(asks).await
}

/// Whether another holder moves the write. `priority` is what waiting callers and a shutdown make it.
pub async fn must_stand_by(job: &Job, priority: MovePriority) -> bool {
    let purpose = match priority {
        MovePriority::Awaited => Purpose::Await,
        MovePriority::Flushing => Purpose::Flush,
        MovePriority::Background => Purpose::Check,
    };
    let answers = ask_others(job, purpose).await;
    let (mut state, mut stands_by, mut has_other_copy) = (job.state(), false, false);
    for (index, answer) in answers.into_iter().enumerate() {
        let is_ahead = index < job.rank;
        match answer {
            Ok(report) => {
                if report.is_pending && (report.is_sending || (is_ahead && !report.is_stuck)) {
                    (stands_by, state.mover_heard_at) = (true, clock::now());
                }
                has_other_copy |= report.is_pending;
                state.merge(report.record);
            }
            Err(StageError::Unavailable(_)) if is_ahead && priority == MovePriority::Background => {
                stands_by |= clock::since(state.mover_heard_at) < faults::duration_or("take_over_ms", TAKE_OVER_AFTER);
            }
            Err(_) => {}
        }
    }
    state.is_standing_by = stands_by;
    state.is_at_risk = !stands_by && !job.others.is_empty() && (job.rank > 0 || !has_other_copy);
    stands_by
}

/// Tells the other holders that the pointer is gone for good. One that misses it finds out at its next look.
pub fn release_others(job: &Job) {
    let purpose = Purpose::Release { has_landed: job.state().has_landed() };
    for disk in job.others.clone() {
        let message = HandOver::new(&job.write.record.id, purpose);
        tokio::spawn(async move { disk.hand_over(message).await.is_ok() });
    }
}

//! What is known of one staged write, and when its next step is due. It does no I/O.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::backoff::{self, Backoff};
use crate::clock;
use crate::staging::migrate::rate_limiter::MovePriority;
use crate::staging::migrate::transfer::TransferError;
use crate::staging::store::{MoveRecord, StageError};

/// How long data is kept whose pointer may have been renamed by a direct client.
const KEEP_VANISHED_S: u64 = 24 * 3600;
const MAX_URGENT_PAUSE: Duration = Duration::from_secs(2);
/// How often a commit that may land yet is looked for. What is only kept can wait longer.
const UNSETTLED_PAUSE: Duration = Duration::from_secs(10);
const KEPT_PAUSE: Duration = Duration::from_secs(600);
/// How often a holder that stands by looks at the one that moves.
const STANDBY_PAUSE: Duration = Duration::from_secs(5);
const URGENT_STANDBY_PAUSE: Duration = Duration::from_secs(1);
/// A move counts as stuck once it has failed this often in a row.
const STUCK_AFTER_FAILURES: u32 = 3;

/// What the writer knows of its commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commit {
    Landed,
    /// The origin refused it, or it was never sent.
    Refused,
    /// It may land yet.
    Unknown,
}

/// How far a write is known to have come. It never goes back.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Its commit may land yet.
    #[default]
    Unsettled,
    /// Its commit has landed, or never will.
    Settled,
    Landed,
    Moved,
    Freed,
}

#[derive(Clone, Copy)]
pub enum Event {
    /// The commit's outcome is known, or its signature has expired.
    Settled,
    PointerSeen,
    Moved,
    Freed,
}

impl Phase {
    fn next(self, event: Event) -> Self {
        self.max(match event {
            Event::Settled => Self::Settled,
            Event::PointerSeen => Self::Landed,
            Event::Moved => Self::Moved,
            Event::Freed => Self::Freed,
        })
    }
}

/// What becomes of the data if the pointer is gone before the move.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Retention {
    /// A direct client may have renamed the pointer.
    #[default]
    KeepForADay,
    /// Its absence is no surprise, or the room is needed.
    Free,
}

#[derive(Clone, Copy, Default)]
enum Demand {
    #[default]
    None,
    FlushingUntil(Instant),
    /// By another node, which cannot say when it has stopped waiting.
    Flushed,
    Awaited,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Schedule {
    #[default]
    Due,
    DueAt(Instant),
    Running,
    /// The step may have looked too early, so another follows at once.
    WokenWhileRunning,
}

/// A run of failed steps.
pub struct Failure {
    pub cause: String,
    pub count: u32,
    /// What of the data is missing or damaged.
    lost: Option<String>,
    backoff: Backoff,
}

pub struct MoveState {
    phase: Phase,
    retention: Retention,
    demand: Demand,
    schedule: Schedule,
    failure: Option<Failure>,
    /// When the step began that last found the key without the pointer.
    parked_at: Option<Instant>,
    /// In Unix seconds.
    vanished_at: Option<u64>,
    /// The pointer is gone for good, and only the cache and the freeing are left.
    is_replaced: bool,
    pub origin_upload_id: Option<String>,
    /// When its commit began and ended, as far as this node knows. They give the order of the moves.
    pub commit: Range<Instant>,
    /// When a flush first asked for it.
    flushed_at: Option<Instant>,
    /// Another holder moves it.
    pub is_standing_by: bool,
    pub mover_heard_at: Instant,
    /// A holder has failed, so the move does not keep to the cap.
    pub is_at_risk: bool,
}

impl MoveState {
    pub fn new(is_standing_by: bool) -> Self {
        let now = clock::now();
        Self {
            phase: Phase::default(),
            retention: Retention::default(),
            demand: Demand::default(),
            schedule: Schedule::default(),
            failure: None,
            parked_at: None,
            vanished_at: None,
            is_replaced: false,
            origin_upload_id: None,
            commit: now..now,
            flushed_at: None,
            is_standing_by,
            mover_heard_at: now,
            is_at_risk: false,
        }
    }
}

/// The write's progress.
impl MoveState {
    pub fn advance(&mut self, event: Event) {
        self.phase = self.phase.next(event);
        if matches!(event, Event::PointerSeen) {
            (self.parked_at, self.vanished_at, self.is_replaced) = (None, None, false);
        }
    }

    pub fn note_commit(&mut self, commit: Commit) {
        if commit != Commit::Unknown {
            self.advance(Event::Settled);
        }
        if commit == Commit::Refused {
            self.retention = Retention::Free;
        }
        self.parked_at = None;
        self.note_acknowledged();
    }

    pub fn note_acknowledged(&mut self) {
        self.commit.end = clock::now().max(self.commit.start);
    }

    pub fn note_replaced(&mut self) {
        self.is_replaced = true;
    }

    pub fn is_replaced(&self) -> bool {
        self.is_replaced || self.is_freed()
    }

    /// Its pointer is not at the origin, but may land or may have been renamed.
    pub fn is_kept(&self) -> bool {
        self.parked_at.is_some() && !self.is_replaced()
    }

    /// Whether later moves wait for it.
    pub fn is_in_line(&self) -> bool {
        self.is_pending() && self.phase < Phase::Moved && !self.is_standing_by && !self.is_stuck()
    }

    pub fn is_settled(&self) -> bool {
        self.phase >= Phase::Settled
    }

    pub fn has_landed(&self) -> bool {
        matches!(self.phase, Phase::Landed | Phase::Moved)
    }

    pub fn is_freed(&self) -> bool {
        self.phase == Phase::Freed
    }

    /// Whether a pointer at the origin may depend on it.
    pub fn is_pending(&self) -> bool {
        self.parked_at.is_none() && !self.is_replaced()
    }

    pub fn was_parked_since(&self, moment: Instant) -> bool {
        self.parked_at.is_some_and(|at| at >= moment)
    }

    pub fn record(&self) -> MoveRecord {
        MoveRecord {
            is_settled: self.is_settled(),
            origin_upload_id: self.origin_upload_id.clone(),
            vanished_at: self.vanished_at,
        }
    }

    /// Learns what the writer or an earlier mover recorded.
    pub fn merge(&mut self, saved: MoveRecord) {
        if saved.is_settled {
            self.advance(Event::Settled);
        }
        self.origin_upload_id = self.origin_upload_id.take().or(saved.origin_upload_id);
        self.vanished_at = self.vanished_at.or(saved.vanished_at);
    }

    /// For a write whose pointer is gone, and could have been copied. `now` is in Unix seconds.
    pub fn must_keep(&mut self, now: u64) -> bool {
        self.retention == Retention::KeepForADay
            && self.phase < Phase::Moved
            && now < *self.vanished_at.get_or_insert(now) + KEEP_VANISHED_S
    }

    /// A later write or delete of the key has succeeded.
    pub fn supersede(&mut self) {
        self.retention = Retention::Free;
    }

    /// Says whether the data was being kept only as a precaution.
    pub fn give_up_keeping(&mut self) -> bool {
        self.vanished_at.is_some() && std::mem::replace(&mut self.retention, Retention::Free) != Retention::Free
    }
}

/// When the mover runs its next step.
impl MoveState {
    /// Says whether that calls for a step now.
    pub fn set_awaited(&mut self) -> bool {
        let is_news = !matches!(std::mem::replace(&mut self.demand, Demand::Awaited), Demand::Awaited);
        self.calls_for_step(is_news)
    }

    /// The same for another node's flush.
    pub fn set_flushed(&mut self) -> bool {
        let is_news = !matches!(self.demand, Demand::Awaited | Demand::Flushed);
        if is_news {
            self.demand = Demand::Flushed;
            self.flushed_at.get_or_insert_with(Instant::now);
        }
        self.calls_for_step(is_news)
    }

    fn calls_for_step(&self, is_news: bool) -> bool {
        matches!(self.schedule, Schedule::Due | Schedule::DueAt(_)) && (is_news || self.parked_at.is_some())
    }

    pub fn set_flushing_until(&mut self, until: Instant) {
        if !matches!(self.demand, Demand::Awaited | Demand::Flushed) {
            self.demand = Demand::FlushingUntil(until);
            self.flushed_at.get_or_insert_with(Instant::now);
        }
    }

    pub fn was_flushed_within(&self, period: Duration) -> bool {
        self.flushed_at.is_some_and(|at| at.elapsed() < period)
    }

    /// As those who wait for it make it.
    pub fn priority(&self, now: Instant) -> MovePriority {
        match self.demand {
            Demand::Awaited => MovePriority::Awaited,
            Demand::Flushed => MovePriority::Flushing,
            Demand::FlushingUntil(until) if now < until => MovePriority::Flushing,
            _ => MovePriority::Background,
        }
    }

    pub fn wake(&mut self) {
        self.schedule = match self.schedule {
            Schedule::Due | Schedule::DueAt(_) => Schedule::Due,
            Schedule::Running | Schedule::WokenWhileRunning => Schedule::WokenWhileRunning,
        };
    }

    pub fn is_due(&self, priority: MovePriority, now: Instant) -> bool {
        // What became urgent during a long pause does not sit it out.
        let is_urgent = priority != MovePriority::Background && self.parked_at.is_none();
        match self.schedule {
            Schedule::Due => true,
            Schedule::DueAt(at) => at <= now || (is_urgent && at > now + MAX_URGENT_PAUSE),
            Schedule::Running | Schedule::WokenWhileRunning => false,
        }
    }

    pub fn begin_step(&mut self) {
        self.schedule = Schedule::Running;
    }

    /// The step that began at `began` has found the key without the pointer.
    pub fn park(&mut self, began: Instant, now: Instant) {
        (self.failure, self.parked_at) = (None, (self.schedule == Schedule::Running).then_some(began));
        self.end_step(now + if self.is_settled() { KEPT_PAUSE } else { UNSETTLED_PAUSE });
    }

    /// Also for a write whose commit is still to come.
    pub fn stand_by(&mut self, priority: MovePriority, now: Instant) {
        // The other holder takes the pointer to be there.
        self.parked_at = None;
        self.end_step(now + if priority == MovePriority::Background { STANDBY_PAUSE } else { URGENT_STANDBY_PAUSE });
    }

    /// Gives how many steps in a row have failed.
    pub fn fail(&mut self, error: &TransferError, priority: MovePriority, now: Instant) -> u32 {
        let (count, mut backoff) =
            self.failure.take().map_or((1, Backoff::new(backoff::MOVE)), |last| (last.count + 1, last.backoff));
        let longest = if priority == MovePriority::Background { Duration::MAX } else { MAX_URGENT_PAUSE };
        self.end_step(now + backoff.next_pause().min(longest));
        let lost = if let TransferError::Stage(StageError::Lost(what)) = error { Some(what.clone()) } else { None };
        self.failure = Some(Failure { cause: error.to_string(), count, lost, backoff });
        count
    }

    fn end_step(&mut self, next: Instant) {
        self.schedule = if self.schedule == Schedule::Running { Schedule::DueAt(next) } else { Schedule::Due };
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn is_stuck(&self) -> bool {
        self.failure().is_some_and(|failure| failure.lost.is_some() || failure.count >= STUCK_AFTER_FAILURES)
    }

    pub fn check_not_lost(&self) -> Result<(), StageError> {
        self.failure().and_then(|failure| failure.lost.clone()).map(StageError::Lost).map_or(Ok(()), Err)
    }

    pub fn is_lost(&self) -> bool {
        self.check_not_lost().is_err()
    }

    /// An operator may have put the data back, which the next step will show.
    pub fn doubt_loss(&mut self) {
        self.failure.iter_mut().for_each(|failure| failure.lost = None);
    }
}

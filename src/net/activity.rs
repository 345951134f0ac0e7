//! What a connection is doing, how long it has waited for its client, and how much memory that client pins.
//!
//! The connection's own task writes it. Others read it to choose whom to dismiss, so a request sets no timer.

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::faults;
use crate::net::memory_budget;
use crate::telemetry::metrics;

/// Longer than clients keep idle connections.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// From a head's first byte to its last.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// After this long without a request, a connection gives up its buffers.
const RELEASE_BUFFERS_AFTER: Duration = Duration::from_secs(1);
/// A connection that has been idle for less is likely to have a request on its way.
const MIN_IDLE: Duration = Duration::from_millis(100);
/// A client is stalled if it has kept the node waiting this long for `STRIDE_BYTES`, in either direction.
const MIN_STALL: Duration = Duration::from_secs(2);
const STRIDE_BYTES: usize = 32 << 10;
/// A request up to this size is not counted, so a hit touches nothing that threads share.
const FREE_INPUT_BYTES: usize = 16 << 10;
/// The buffers of a body that is passed on as it comes.
const PASSING_INPUT_BYTES: usize = 768 << 10;
/// Twice the largest body that is read whole.
const WHOLE_INPUT_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// A part of a request's head has come.
    Head,
    /// No byte of the reply has been sent.
    Working,
    Replying,
    /// All of the reply is with hyper.
    Flushing,
    Closing,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Limit {
    Connections,
    Files,
    Memory,
    Head,
}

impl Limit {
    pub fn count(self) {
        let label: &str = self.into();
        metrics::LIMITED.with_label_values(&[label]).inc();
    }
}

#[derive(Clone, Copy)]
pub enum Command {
    /// Give up the buffers, and keep the socket.
    ReleaseBuffers,
    Expire,
    Close(Limit),
}

/// The greater is dismissed first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Inactivity {
    Stalled(Duration),
    Idle(Duration),
}

struct State {
    phase: Phase,
    /// When the phase began, for those that wait for the client throughout.
    since: Instant,
    awaits_body: bool,
    is_blocked: bool,
    /// When the node began to wait for the client's next stride, and how much of it has moved.
    stride: Option<(Instant, usize)>,
    received: usize,
    max_input_held: usize,
    input_held: usize,
    reply_held: usize,
    should_release_buffers: bool,
    dismissal: Option<Command>,
    waker: Option<Waker>,
}

impl State {
    fn begin(&mut self, phase: Phase) {
        (self.phase, self.since, self.stride) = (phase, Instant::now(), None);
        (self.awaits_body, self.should_release_buffers) = (false, false);
    }

    fn note_wait(&mut self) {
        self.stride.get_or_insert_with(|| (Instant::now(), 0));
    }

    fn note_progress(&mut self, bytes: usize) {
        self.stride =
            self.stride.map(|(since, moved)| (since, moved + bytes)).filter(|(_, moved)| *moved < STRIDE_BYTES);
    }

    fn release(&mut self) {
        memory_budget::give_back(std::mem::take(&mut self.input_held) + std::mem::take(&mut self.reply_held));
    }

    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    fn dismiss(&mut self, command: Command) {
        if self.dismissal.is_none() {
            if let Command::Close(limit) = command {
                limit.count();
            }
            self.dismissal = Some(command);
            self.release();
            self.wake();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.release();
    }
}

pub struct Activity {
    state: Mutex<State>,
    /// Takes bytes from the memory budget, and may close other connections to make room.
    take_memory: fn(usize) -> bool,
}

impl Default for Activity {
    fn default() -> Self {
        Self::new(memory_budget::try_take)
    }
}

/// For the connection's own task.
impl Activity {
    pub fn new(take_memory: fn(usize) -> bool) -> Self {
        let state = Mutex::new(State {
            phase: Phase::Idle,
            since: Instant::now(),
            awaits_body: false,
            is_blocked: false,
            stride: None,
            received: 0,
            max_input_held: PASSING_INPUT_BYTES,
            input_held: 0,
            reply_held: 0,
            should_release_buffers: false,
            dismissal: None,
            waker: None,
        });
        Self { state, take_memory }
    }

    pub fn phase(&self) -> Phase {
        self.state.lock().phase
    }

    pub fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        (state.phase, state.stride) = (phase, None);
    }

    /// hyper may drop a reply's body as late as when the next request has begun.
    pub fn note_reply_queued(&self) {
        let mut state = self.state.lock();
        if state.phase == Phase::Replying {
            state.phase = Phase::Flushing;
        }
    }

    /// The request's body will be kept in memory, and not passed on as it comes.
    pub fn expect_whole_body(&self) {
        self.state.lock().max_input_held = WHOLE_INPUT_BYTES;
    }

    /// Counts bytes as they come, so that merely stating a length takes nothing from others. False if the connection
    /// is dismissed, which it is if there is no room for them.
    pub fn note_received(&self, bytes: usize) -> bool {
        let mut state = self.state.lock();
        if state.phase == Phase::Idle {
            state.begin(Phase::Head);
        }
        state.note_progress(bytes);
        state.received = state.received.saturating_add(bytes);
        // A buffer that grows by doubling may be half empty.
        let more = state.received.saturating_mul(2).min(state.max_input_held).saturating_sub(state.input_held);
        if state.received > FREE_INPUT_BYTES && more > 0 && state.dismissal.is_none() {
            let is_granted = parking_lot::MutexGuard::unlocked(&mut state, || (self.take_memory)(more));
            if is_granted { state.input_held += more } else { state.dismiss(Command::Close(Limit::Memory)) }
        }
        state.dismissal.is_none()
    }

    pub fn note_body_wait(&self, is_waiting: bool) {
        let mut state = self.state.lock();
        state.awaits_body = is_waiting;
        if is_waiting {
            state.note_wait();
        }
    }

    pub fn note_sent(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.is_blocked = false;
        state.note_progress(bytes);
    }

    pub fn note_blocked(&self) {
        let mut state = self.state.lock();
        state.is_blocked = true;
        state.note_wait();
    }

    /// Whether the client's socket took no more at the last try.
    pub fn is_blocked(&self) -> bool {
        self.state.lock().is_blocked
    }

    pub fn note_flushed(&self) {
        let mut state = self.state.lock();
        state.is_blocked = false;
        if state.phase == Phase::Flushing {
            state.begin(Phase::Idle);
            state.max_input_held = PASSING_INPUT_BYTES;
            memory_budget::give_back(std::mem::take(&mut state.reply_held));
            // hyper never shrinks a buffer that a large request has grown.
            state.should_release_buffers = state.input_held > 0;
            if !state.should_release_buffers {
                state.received = 0;
            }
        }
    }

    /// False if there is no room for a reply that pins this much.
    pub fn reserve_for_reply(&self, bytes: usize) -> bool {
        let is_granted = (self.take_memory)(bytes);
        if is_granted {
            self.state.lock().reply_held += bytes
        } else {
            Limit::Memory.count()
        }
        is_granted
    }

    /// A reply that has begun is not refused. What it holds beyond its reservation keeps later ones out.
    pub fn note_reply_holds(&self, bytes: usize) {
        let mut state = self.state.lock();
        if bytes > state.reply_held {
            memory_budget::overdraw(bytes - std::mem::replace(&mut state.reply_held, bytes));
        }
    }

    pub fn note_buffers_freed(&self) {
        let mut state = self.state.lock();
        state.received = 0;
        state.release();
    }

    /// The connection may be dismissed once more, to cut its last reply short.
    pub fn begin_closing(&self) {
        let mut state = self.state.lock();
        state.begin(Phase::Closing);
        state.dismissal = None;
    }

    /// With `is_eager`, the buffers go as soon as the connection is idle.
    pub fn poll_command(&self, context: &Context<'_>, may_release_buffers: bool, is_eager: bool) -> Poll<Command> {
        let mut state = self.state.lock();
        if !state.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            state.waker = Some(context.waker().clone());
        }
        let release = (may_release_buffers && (is_eager || state.should_release_buffers) && state.phase == Phase::Idle)
            .then_some(Command::ReleaseBuffers);
        state.dismissal.or(release).map_or(Poll::Pending, Poll::Ready)
    }

    pub async fn dismissed(&self) {
        std::future::poll_fn(|context| self.poll_command(context, false, false)).await;
    }
}

/// For those who keep the limits.
impl Activity {
    /// `None` for a connection that is in use, or is leaving already.
    pub fn inactivity(&self, now: Instant) -> Option<Inactivity> {
        let state = self.state.lock();
        let past = |since: Instant, least| Some(now.saturating_duration_since(since)).filter(|waited| *waited >= least);
        match state.phase {
            _ if state.dismissal.is_some() => None,
            Phase::Idle | Phase::Closing => past(state.since, MIN_IDLE).map(Inactivity::Idle),
            Phase::Head => past(state.since, MIN_STALL).map(Inactivity::Stalled),
            _ if state.awaits_body || state.is_blocked => past(state.stride?.0, MIN_STALL).map(Inactivity::Stalled),
            _ => None,
        }
    }

    pub fn is_leaving(&self) -> bool {
        let state = self.state.lock();
        state.dismissal.is_some() || state.phase == Phase::Closing
    }

    pub fn holds_memory(&self) -> bool {
        let state = self.state.lock();
        state.input_held + state.reply_held > 0
    }

    /// Its memory counts as free at once.
    pub fn dismiss(&self, limit: Limit) {
        self.state.lock().dismiss(Command::Close(limit));
    }

    pub fn enforce_timeouts(&self, now: Instant) {
        let mut state = self.state.lock();
        let waited = now.saturating_duration_since(state.since);
        match state.phase {
            Phase::Head if waited > faults::duration_or("head_timeout_ms", HEAD_TIMEOUT) => {
                state.dismiss(Command::Close(Limit::Head));
            }
            Phase::Idle if waited > faults::duration_or("idle_timeout_ms", IDLE_TIMEOUT) => {
                state.dismiss(Command::Expire)
            }
            Phase::Idle if waited > RELEASE_BUFFERS_AFTER && !state.should_release_buffers => {
                state.should_release_buffers = true;
                state.wake();
            }
            _ => {}
        }
    }
}

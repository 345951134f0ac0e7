//! How many requests may await one origin's answer at once. The limit falls while the origin throttles, and recovers.
//!
//! A reply's body does not count, as stores throttle requests and not bytes, and a slow client would hold its slot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::origin::class::TrafficClass;
use crate::telemetry::metrics;
use crate::telemetry::metrics::recorder::Gauge;

const MAX: f64 = 1024.0;
const MIN: f64 = 4.0;
/// The limit first drops to twice what is in flight, or this if that is less.
const FIRST_DROP: f64 = 16.0;
/// These balance where one request in nine is throttled, so a stray 503 holds nothing back.
const PER_THROTTLE: f64 = 2.0;
const PER_ANSWER: f64 = 0.25;
/// The limit doubles after each of these without throttling.
const RECOVERY_PERIOD: Duration = Duration::from_secs(1);
/// A slot is given back after this at the latest, so that uploads and stalled requests hold up no others.
pub const LEASE: Duration = Duration::from_secs(1);

pub struct Limiter {
    state: Mutex<State>,
    gauge: Arc<Gauge>,
}

struct State {
    limit: f64,
    in_flight: usize,
    /// Clients, then all others. Each entry is a task that something else bounds, and leaves after `max_wait`.
    waiting: [VecDeque<oneshot::Sender<Slot>>; 2],
    /// `None` once the limit has recovered.
    throttled_at: Option<Instant>,
}

impl State {
    /// All but clients get half of the limit.
    fn has_room(&self, queue: usize) -> bool {
        (self.in_flight as f64) < self.limit.floor() / (queue + 1) as f64
    }
}

pub struct Slot(Arc<Limiter>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.update(|state| state.in_flight -= 1);
    }
}

fn queue_of(class: TrafficClass) -> usize {
    (class != TrafficClass::Client).into()
}

/// After this a prefetch is given up. Anything else goes ahead, so the node refuses nothing that the origin might take.
fn max_wait(class: TrafficClass) -> Duration {
    Duration::from_secs(match class {
        TrafficClass::Prefetch => 1,
        TrafficClass::Client => 2,
        TrafficClass::Warm | TrafficClass::Background => 10,
    })
}

impl Limiter {
    pub fn new(origin: &str) -> Arc<Self> {
        let gauge = metrics::ORIGIN_CONCURRENCY_LIMIT.with_label_values(&[origin]);
        gauge.set(MAX as i64);
        let state = State { limit: MAX, in_flight: 0, waiting: Default::default(), throttled_at: None };
        Arc::new(Self { state: Mutex::new(state), gauge })
    }

    pub fn try_admit(self: &Arc<Self>, class: TrafficClass) -> Option<Slot> {
        let mut state = self.state.lock();
        // Whoever waits has no room, so a newcomer that has some passes nobody of its own rank or above.
        state.has_room(queue_of(class)).then(|| self.slot(&mut state))
    }

    /// `None` only for a prefetch.
    pub async fn admit(self: &Arc<Self>, class: TrafficClass) -> Option<Slot> {
        if let Some(slot) = self.try_admit(class) {
            return Some(slot);
        }
        metrics::ORIGIN_DEFERRED.inc();
        let (sender, turn) = oneshot::channel();
        self.update(|state| state.waiting[queue_of(class)].push_back(sender));
        let slot = tokio::time::timeout(max_wait(class), turn).await.ok().and_then(Result::ok);
        slot.or_else(|| (class != TrafficClass::Prefetch).then(|| self.slot(&mut self.state.lock())))
    }

    fn slot(self: &Arc<Self>, state: &mut State) -> Slot {
        state.in_flight += 1;
        Slot(self.clone())
    }

    pub fn note_answer(self: &Arc<Self>) {
        self.update(|state| state.limit += PER_ANSWER);
    }

    pub fn note_throttle(self: &Arc<Self>) {
        let was_recovered = self.update(|state| {
            state.limit = state.limit.min(FIRST_DROP.max(2.0 * state.in_flight as f64)) - PER_THROTTLE;
            state.throttled_at.replace(Instant::now()).is_none()
        });
        if was_recovered {
            tokio::spawn(self.clone().recover());
        }
    }

    async fn recover(self: Arc<Self>) {
        let step = |state: &mut State| {
            if state.throttled_at.is_some_and(|at| at.elapsed() >= RECOVERY_PERIOD) {
                state.limit *= 2.0;
            }
            state.throttled_at.take_if(|_| state.limit >= MAX).is_some()
        };
        loop {
            tokio::time::sleep(RECOVERY_PERIOD).await;
            if self.update(step) {
                return;
            }
        }
    }

    /// Makes the change, and hands out the slots that are free after it.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (before, outcome, mut turns) = (state.limit, change(&mut state), Vec::new());
        state.limit = state.limit.clamp(MIN, MAX);
        if state.limit != before {
            self.gauge.set(state.limit as i64);
        }
        for queue in 0..state.waiting.len() {
            while state.waiting[queue].front().is_some_and(|first| first.is_closed() || state.has_room(queue)) {
                if let Some(waiter) = state.waiting[queue].pop_front().filter(|waiter| !waiter.is_closed()) {
                    turns.push((waiter, self.slot(&mut state)));
                }
            }
        }
        // A slot that nobody takes is dropped, which needs the lock.
        drop(state);
        turns.into_iter().for_each(|(waiter, slot)| drop(waiter.send(slot)));
        outcome
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_free_slot_goes_to_a_client_before_older_background_work() {
        let limiter = Limiter::new("test");
        (0..10).for_each(|_| limiter.note_throttle());
        let mut held: Vec<_> = std::iter::from_fn(|| limiter.try_admit(TrafficClass::Client)).collect();
        assert_eq!(held.len(), MIN as usize);
        let [mut warm, mut client] =
            [TrafficClass::Warm, TrafficClass::Client].map(|class| Box::pin(limiter.admit(class)));
        assert!(warm.as_mut().now_or_never().is_none() && client.as_mut().now_or_never().is_none());
        held.pop();
        held.push(client.now_or_never().flatten().unwrap());
        held.truncate(2);
        assert!(warm.as_mut().now_or_never().is_none(), "half of the limit is for clients alone");
        held.pop();
        assert!(warm.now_or_never().flatten().is_some());
    }
}

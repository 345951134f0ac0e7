//! Singleflight: requests with the same key take turns, so that the later ones can use what the first has found.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use crate::faults;

/// One request that hangs must not hold up the others for long.
const TIMEOUT: Duration = Duration::from_secs(1);

/// It has an entry only while some request holds a `Place` in it.
pub struct Turns<K, S = ()>(Mutex<HashMap<K, Arc<tokio::sync::Mutex<S>>, foldhash::fast::RandomState>>);

impl<K, S> Default for Turns<K, S> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq + Copy, S: Default> Turns<K, S> {
    pub fn join(&self, key: K) -> Place<'_, K, S> {
        Place { turns: self, key, state: Some(self.0.lock().entry(key).or_default().clone()) }
    }
}

pub struct Place<'a, K: Hash + Eq, S> {
    turns: &'a Turns<K, S>,
    key: K,
    /// `None` only while it is dropped.
    state: Option<Arc<tokio::sync::Mutex<S>>>,
}

impl<K: Hash + Eq, S> Place<'_, K, S> {
    /// Turns come in the order in which they were asked for. `None` if the wait is too long.
    pub async fn turn(&self) -> Option<MutexGuard<'_, S>> {
        tokio::time::timeout(faults::duration_or("turn_ms", TIMEOUT), self.state.as_ref()?.lock()).await.ok()
    }

    /// Whether another request is in the queue.
    pub fn has_company(&self) -> bool {
        self.state.as_ref().is_some_and(|state| Arc::strong_count(state) > 2)
    }

    /// The turn if it is free. If not, it waits for the request that has it, and gives `None`.
    pub async fn lead_or_wait(&self) -> Option<MutexGuard<'_, S>> {
        if let Ok(turn) = self.state.as_ref()?.try_lock() {
            return Some(turn);
        }
        self.turn().await;
        None
    }
}

impl<K: Hash + Eq, S> Drop for Place<'_, K, S> {
    fn drop(&mut self) {
        let mut entries = self.turns.0.lock();
        if self.state.take().is_some_and(|state| Arc::strong_count(&state) == 2) {
            entries.remove(&self.key);
        }
    }
}

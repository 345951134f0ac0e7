//! A circuit breaker for each caller and bucket, so that reads which can outlast an outage do not each wait to fail.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::cache::ClockCache;
use crate::clock;
use crate::metadata::validations::ValidationKey;

/// How long a failure counts when no probe is under way.
const FAILURE_LIFE: Duration = Duration::from_secs(2);
const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// Room for about 30,000.
const MEMORY_BYTES: u64 = 4 << 20;

#[derive(Clone)]
struct Outage {
    failed_at: Instant,
    is_probed: Arc<AtomicBool>,
}

pub struct Outages(ClockCache<(u128, usize), Outage>);

/// Held while the origin is asked whether it is back.
pub struct Probe(Arc<AtomicBool>);

impl Drop for Probe {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

impl Outages {
    pub fn new() -> Self {
        Self(ClockCache::new(MEMORY_BYTES))
    }

    pub fn note_failure(&self, key: &ValidationKey) {
        let is_probed = self.0.get(&key.caller_in_bucket()).map(|outage| outage.is_probed).unwrap_or_default();
        self.0.insert(key.caller_in_bucket(), Outage { failed_at: clock::now(), is_probed }, 32);
    }

    pub fn note_answer(&self, key: &ValidationKey) {
        if self.0.with(&key.caller_in_bucket(), |_| ()).is_some() {
            self.0.remove(&key.caller_in_bucket());
        }
    }

    pub fn is_on(&self, key: &ValidationKey) -> bool {
        let is_on = |outage: &Outage| clock::since(outage.failed_at) < FAILURE_LIFE || outage.is_probed.load(SeqCst);
        self.0.with(&key.caller_in_bucket(), is_on).unwrap_or(false)
    }

    /// One at a time, with a pause after each.
    pub fn take_probe(&self, key: &ValidationKey) -> Option<Probe> {
        let Outage { failed_at, is_probed } = self.0.get(&key.caller_in_bucket())?;
        (clock::since(failed_at) >= PROBE_PAUSE && !is_probed.swap(true, SeqCst)).then(|| Probe(is_probed))
    }
}

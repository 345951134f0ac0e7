//! An origin's recent waits, and from them the wait after which a read counts as slow.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

const SAMPLES: usize = 256;
/// Fewer say little. From here on the percentile is also worked out only once for so many.
const BATCH: usize = 16;
const UNTIL_KNOWN: Duration = Duration::from_secs(1);
/// Times the 90th percentile, which stalls do not move while they are under a tenth of all reads.
const SLOW_FACTOR: u32 = 3;

pub struct Latency {
    floor: Duration,
    recent: Mutex<Recent>,
}

#[derive(Default)]
struct Recent {
    waits: VecDeque<Duration>,
    count: usize,
    p90: Duration,
}

impl Latency {
    /// No wait under `floor` is slow.
    pub fn new(floor: Duration) -> Self {
        Self { floor, recent: Mutex::default() }
    }

    pub fn note(&self, wait: Duration) {
        let mut recent = self.recent.lock();
        recent.waits.truncate(SAMPLES - 1);
        recent.waits.push_front(wait);
        recent.count += 1;
        if recent.count < BATCH || recent.count.is_multiple_of(BATCH) {
            let mut waits = Vec::from(recent.waits.clone());
            let rank = (waits.len() - 1) * 9 / 10;
            recent.p90 = *waits.select_nth_unstable(rank).1;
        }
    }

    pub fn slow_after(&self) -> Duration {
        let recent = self.recent.lock();
        (recent.p90 * SLOW_FACTOR).max(if recent.count < BATCH { UNTIL_KNOWN } else { self.floor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_follows_the_origin_and_not_its_stalls() {
        let latency = Latency::new(Duration::from_millis(200));
        assert_eq!(latency.slow_after(), UNTIL_KNOWN);
        for (usual_ms, slow_ms) in [(1, 200), (2000, 6000), (100, 300)] {
            for number in 1..=SAMPLES {
                latency.note(Duration::from_millis(if number % 50 == 0 { 30_000 } else { usual_ms }));
            }
            assert_eq!(latency.slow_after(), Duration::from_millis(slow_ms));
        }
    }
}

//! The growing pauses between tries. Loops that try again at a fixed period keep that period themselves.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// A request to an origin. `origin/tries.rs` and `origin/deadlines.rs` say when it ends.
pub const ORIGIN: Policy = doubling(66, 2000).with_factor(3.0);
/// One part of a move: three tries.
pub const PART: Policy = doubling(266, 532).with_max_times(2);
/// A whole move, for as long as it takes.
pub const MOVE: Policy = doubling(250, 60_000);
/// The HEADs for a pointer whose mover cannot say when it will be gone.
pub const POINTER: Policy = doubling(100, 2000);
/// A rule's probe that could not be carried out: three tries before writes go through, and more after.
pub const PROBE_AT_ONCE: Policy = doubling(100, 200).with_max_times(2);
pub const PROBE: Policy = doubling(1200, 72_000);
/// The heartbeats to a peer that is down, and the checks of a stage that is.
pub const PEER: Policy = doubling(250, 8000);
/// A call from `exec` to its node, which is back from a restart within these four tries.
pub const HAND_IN: Policy = doubling(300, 1200).with_max_times(3);
pub const KUBERNETES: Policy = doubling(1000, 30_000);

pub type Policy = ExponentialBuilder;

/// Each pause is random in the upper half of its bound, as thousands of nodes can fail at the same moment.
const fn doubling(first_bound_ms: u64, last_bound_ms: u64) -> Policy {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(first_bound_ms / 2))
        .with_max_delay(Duration::from_millis(last_bound_ms / 2))
        .with_jitter()
        .without_max_times()
}

/// For a loop that goes on until it succeeds, and so has a policy with no limit on its tries.
pub struct Backoff {
    policy: Policy,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(policy: Policy) -> Self {
        Self { policy, pauses: policy.build() }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.pauses = self.policy.build();
    }
}

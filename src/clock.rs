//! The clock by which things age. Tests can move it forward; signatures use the system's clock instead.

use std::time::{Duration, Instant, SystemTime};

pub fn now() -> Instant {
    Instant::now() + offset()
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

pub fn wall() -> SystemTime {
    SystemTime::now() + offset()
}

pub fn unix_seconds() -> u64 {
    wall().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Rounded down, and `u64::MAX` for anything longer.
pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// A span of more than a century counts as one.
pub fn before(moment: Instant, micros: u64) -> Instant {
    const CENTURY_MICROS: u64 = 100 * 365 * 86_400 * 1_000_000;
    moment.checked_sub(Duration::from_micros(micros.min(CENTURY_MICROS))).unwrap_or(moment)
}

/// For storing a moment. It errs on the early side.
pub fn unix_micros(moment: Instant) -> u64 {
    micros(wall().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_sub(since(moment)))
}

/// `None` if it lies ahead, as after the system's clock was set back. It errs on the early side.
pub fn instant_of(unix_micros: u64) -> Option<Instant> {
    let now = now();
    let age = micros(wall().duration_since(SystemTime::UNIX_EPOCH).ok()?).checked_sub(unix_micros)?;
    Some(before(now, age))
}

fn offset() -> Duration {
    Duration::from_secs(crate::faults::value("clock_offset_s"))
}

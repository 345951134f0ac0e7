//! Switches with which tests break things on purpose. Without the `testing` feature they compile to nothing.

/// Those that variables beginning with `NEARSIDE_TEST_SWITCH` name are on from the start.
#[cfg(feature = "testing")]
static SWITCHES: std::sync::LazyLock<parking_lot::RwLock<std::collections::BTreeMap<String, u64>>> =
    std::sync::LazyLock::new(|| {
        let named =
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"NEARSIDE_TEST_SWITCH"));
        parking_lot::RwLock::new(named.map(|(_, switch)| (switch.to_string_lossy().into_owned(), 1)).collect())
    });

#[cfg(feature = "testing")]
pub fn set(name: &str, value: u64) {
    SWITCHES.write().insert(name.to_owned(), value);
}

/// The switch's value; 0 when it is off.
#[cfg(feature = "testing")]
pub fn value(name: &str) -> u64 {
    SWITCHES.read().get(name).copied().unwrap_or(0)
}

#[cfg(not(feature = "testing"))]
#[inline]
pub fn value(_name: &str) -> u64 {
    0
}

/// A wait that the switch, in milliseconds, can change.
pub fn duration_or(name: &str, usual: std::time::Duration) -> std::time::Duration {
    Some(value(name)).filter(|milliseconds| *milliseconds > 0).map_or(usual, std::time::Duration::from_millis)
}

pub fn is_on(name: &str) -> bool {
    value(name) != 0
}

/// With the switch `crash_at_NAME` on, the process dies here as if by `kill -9`. With `freeze_at_NAME` it stops.
pub fn crash_point(name: &str) {
    use rustix::process::{Signal, getpid, kill_process};
    for (switch, signal) in [("crash", Signal::KILL), ("freeze", Signal::STOP)] {
        if cfg!(feature = "testing") && is_on(&format!("{switch}_at_{name}")) {
            let _ = kill_process(getpid(), signal);
        }
    }
}

//! The bad moments of a real store, which the traffic policy is there for.

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::staging::Site;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BadMoment {
    /// One read in 50 of each kind is never answered, or stops in its body, even after the strike. This excuses no
    /// failure.
    LostReads,
    /// Every request gets 503, so the limit falls and the retry budget runs out.
    ThrottlingSpell,
    /// The connections that are open are reset, or silent, when they are next used.
    DroppedConnections,
    /// This excuses no failure either.
    SlowListings,
    /// The stage's bucket answers nothing, or closes every connection. Neither excuses a failed read or PUT.
    HungStage,
    DeadStage,
}

impl BadMoment {
    pub fn is_of_stage(self) -> bool {
        matches!(self, Self::HungStage | Self::DeadStage)
    }

    /// It lasts until the stores' faults are cleared and `gate` opens.
    pub fn set(self, site: &Site, gate: &Gate, rng: &mut Rng) {
        for store in [&site.far, &site.near].into_iter().skip(self.is_of_stage().into()) {
            match self {
                Self::LostReads => {
                    let never = Gate::default();
                    for fault in [Fault::HoldReply(never.clone()), Fault::HoldBody(rng.usize(..2 * MIB), never)] {
                        let rng = Mutex::new(rng.fork());
                        store.fail_always(fault, move |request| is_object_read(request) && rng.lock().u8(..50) == 0);
                    }
                }
                Self::ThrottlingSpell => store.fail_always(Fault::Error(503, "SlowDown"), |_| true),
                Self::DroppedConnections if rng.bool() => store.drop_connections(Fault::DropRequest),
                Self::DroppedConnections => store.drop_connections(Fault::HoldRequest(gate.clone())),
                Self::HungStage => store.fail_always(Fault::HoldRequest(gate.clone()), |_| true),
                Self::DeadStage => store.fail_always(Fault::DropRequest, |_| true),
                Self::SlowListings => {
                    store.fail_always(Fault::HoldReply(gate.clone()), |request| request.param("list-type").is_some());
                }
            }
        }
    }
}

fn is_object_read(request: &Logged) -> bool {
    matches!(request.method.as_str(), "GET" | "HEAD") && request.query.is_empty() && request.path.contains('/')
}

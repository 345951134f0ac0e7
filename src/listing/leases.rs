//! Which pages some node is fetching, so that the others who want them wait.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::clock;

/// After it, those who wait ask the origin themselves.
const LIFE: Duration = Duration::from_secs(5);
/// Beyond these, nobody waits for a lease.
const MAX_OPEN: usize = 4096;

/// The process that gave a lease, and when by its own clock.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub instance: u64,
    at_us: u64,
}

#[derive(Clone)]
pub struct Open {
    ticket: Ticket,
    lapses: Instant,
    ended: CancellationToken,
}

impl Open {
    pub async fn ended(self) {
        let _ = tokio::time::timeout_at(self.lapses.into(), self.ended.cancelled()).await;
    }
}

pub struct Leases {
    instance: u64,
    born: Instant,
    by_place: Mutex<HashMap<u128, Open>>,
}

pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Leases {
    pub fn new(instance: u64) -> Self {
        Self { instance, born: clock::now(), by_place: Mutex::default() }
    }

    /// One for which nobody waits.
    pub fn ticket(&self) -> Ticket {
        Ticket { instance: self.instance, at_us: micros(clock::since(self.born)) }
    }

    /// The error is another's lease on that place.
    pub fn claim(&self, place: u128) -> Result<Ticket, Open> {
        let (now, ticket, mut by_place) = (Instant::now(), self.ticket(), self.by_place.lock());
        if let Some(open) = by_place.get(&place).filter(|open| open.lapses > now) {
            return Err(open.clone());
        }
        if by_place.len() == MAX_OPEN {
            by_place.retain(|_, open| open.lapses > now);
        }
        if by_place.len() < MAX_OPEN {
            by_place.insert(place, Open { ticket, lapses: now + LIFE, ended: CancellationToken::new() });
        }
        Ok(ticket)
    }

    /// `None` unless this process gave the ticket.
    pub fn given_at(&self, ticket: Ticket) -> Option<Instant> {
        let at = self.born.checked_add(Duration::from_micros(ticket.at_us))?;
        (ticket.instance == self.instance && at <= clock::now()).then_some(at)
    }

    pub fn end(&self, place: u128, ticket: Ticket) {
        let mut by_place = self.by_place.lock();
        if let Some(open) = by_place.get(&place).filter(|open| open.ticket == ticket) {
            open.ended.cancel();
            by_place.remove(&place);
        }
    }
}

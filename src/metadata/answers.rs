//! The origin's answers about objects, as far as they hold for every caller: kept in memory and in records, lent to
//! peers, and taken from them. An answer is no permission.
//!
//! A write is announced after it has landed. So an answer that was asked for after a node heard of a write shows that
//! write, and a node takes only such answers, from wherever they come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::cache::record::{Record, Summary};
use crate::cache::{LabelName, ObjectId, ObjectInfo};
use crate::clock;
use crate::metadata::Metadata;
use crate::metadata::validations::{Answer, Ticket, ValidationKey};
use crate::telemetry::metrics::{self, Counted};

/// Beyond these, an answer is kept only in memory.
static RECORD_WRITES: Semaphore = Semaphore::const_new(4096);
/// For this long after the start, a read that the origin cannot answer waits for the scan that lists the records.
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);

/// Which answers will do.
#[derive(Clone, Copy)]
pub struct Terms {
    pub max_age: Duration,
    /// When the object was last heard to have changed.
    pub changed: Option<Instant>,
    /// When its whole bucket was.
    pub doubted: Option<Instant>,
    pub wants_checksums: bool,
    /// Also a record that the origin has not confirmed since the restart.
    pub takes_unconfirmed: bool,
}

impl Terms {
    pub fn new(key: &ValidationKey, ticket: &Ticket, wants_checksums: bool) -> Self {
        let (changed, doubted) = (ticket.changed, ticket.doubted);
        Self { max_age: key.max_age, changed, doubted, wants_checksums, takes_unconfirmed: false }
    }

    fn fit(&self, answer: &Answer) -> bool {
        clock::since(answer.at) < self.max_age
            && Some(answer.at) > self.changed
            && (!self.wants_checksums || answer.info.checksums.is_some())
    }
}

pub enum Recalled {
    Answer(Answer),
    /// A record would do if the origin confirmed it after this moment.
    Doubted(Instant),
    Nothing,
}

/// A node's own clock, which is all that it compares a listing's time with.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub instance: u64,
    pub micros: u64,
}

/// What a listing showed. The answer is how many records it took out of doubt.
#[derive(Serialize, Deserialize)]
pub struct Confirm {
    /// By the receiver's clock, no later than the listing began. So a message may be delayed by any time.
    pub listed: Reading,
    /// By the same clock. A record that was confirmed before this was in doubt.
    pub doubted_micros: u64,
    pub objects: Vec<(ObjectId, Summary)>,
}

impl Metadata {
    /// What this node knows of the object. `ticket` must be older than `terms`.
    pub async fn recall(&self, key: &ValidationKey, name: &LabelName, ticket: &Ticket, terms: &Terms) -> Recalled {
        if !ticket.is_quiet() {
            return Recalled::Nothing;
        }
        let is_undoubted = |answer: &Answer| Some(answer.confirmed) > terms.doubted;
        if let Some(answer) = self.validations.answer(key).filter(|answer| terms.fit(answer) && is_undoubted(answer)) {
            return Recalled::Answer(answer);
        }
        let scanned_at = match self.scanned_at.get() {
            None => match SCAN_TIMEOUT.checked_sub(clock::since(self.validations.epochs.born)) {
                Some(rest) if terms.takes_unconfirmed => tokio::time::timeout(rest, self.await_scan()).await.ok(),
                _ => self.await_scan().now_or_never(),
            },
            at => at.copied(),
        };
        let Some(entry) = self.cache.record_entry(key.object) else { return Recalled::Nothing };
        let Some(record) = self.cache.read_record(&entry).await else { return Recalled::Nothing };
        let Some((at, stored)) = clock::instant_of(record.answered).zip(clock::instant_of(record.confirmed)) else {
            return Recalled::Nothing;
        };
        let permits = record.permits.iter().filter_map(|(caller, at)| Some((*caller, clock::instant_of(*at)?)));
        let confirmed = entry.confirmed.unwrap_or(stored);
        let answer = Answer { info: record.info, at, confirmed, permits: permits.collect() };
        let is_confirmed = entry.confirmed.is_some();
        if !terms.fit(&answer) {
            Recalled::Nothing
        } else if is_undoubted(&answer) && (is_confirmed || terms.takes_unconfirmed) {
            if is_confirmed {
                self.validations.adopt(key, ticket, &answer, false);
                // Otherwise it would not count after a restart during an outage.
                if Some(stored) <= ticket.doubted {
                    self.store(key, name.clone(), *ticket, answer.clone());
                }
            }
            Recalled::Answer(answer)
        } else {
            scanned_at.map_or(Recalled::Nothing, |at| Recalled::Doubted(terms.doubted.map_or(at, |it| it.max(at))))
        }
    }

    /// Keeps the origin's yes to a request that began with `ticket`, unless a write or a refusal came in between.
    pub fn confirm(&self, key: &ValidationKey, name: impl Fn() -> LabelName, ticket: &Ticket, info: &Arc<ObjectInfo>) {
        if self.validations.confirm(key, ticket, info)
            && key.is_recorded()
            && let Some(answer) = self.validations.answer(key)
        {
            self.store(key, name(), *ticket, answer);
        }
    }

    fn store(&self, key: &ValidationKey, name: LabelName, ticket: Ticket, answer: Answer) {
        let (key, cache, validations) = (*key, self.cache.clone(), self.validations.clone());
        if cache.record_entry(key.object).is_some_and(|held| held.summary() != Summary::of(&answer.info)) {
            cache.drop_record(key.object);
        }
        let Ok(slot) = RECORD_WRITES.try_acquire() else { return };
        let permits = answer.permits.iter().filter(|_| !key.stale_if_error.is_zero());
        let record = Record {
            permits: permits.map(|(caller, at)| (*caller, clock::unix_micros(*at))).collect(),
            answered: clock::unix_micros(answer.at),
            confirmed: clock::unix_micros(answer.confirmed),
            info: answer.info,
        };
        let counted = Counted::new(&metrics::FILLS);
        tokio::spawn(async move {
            let _held = (slot, counted);
            let Some(entry) = cache.write_record(key.object, &name, &record).await else { return };
            // Under the lock, so that a write either is seen here or finds the record confirmed and drops it.
            let shard = validations.epochs.object(key.object);
            let is_replaced = validations.last_heard(key.object).is_some_and(|it| it.version != record.info.version);
            if is_replaced || shard.may_have_changed_since(key.object, ticket.at) {
                cache.drop_record(key.object);
            } else {
                cache.confirm_record(&entry, answer.confirmed);
            }
        });
    }

    /// When the scan was found to have ended.
    pub(super) async fn await_scan(&self) -> Instant {
        self.cache.scanned().await;
        *self.scanned_at.get_or_init(clock::now)
    }

    pub fn read_clock(&self, instance: u64) -> Reading {
        Reading { instance, micros: clock::micros(clock::since(self.validations.epochs.born)) }
    }

    /// `instance` is this process's.
    pub fn confirm_listed(&self, instance: u64, Confirm { listed, doubted_micros, objects }: &Confirm) -> u32 {
        let at = |micros| self.validations.epochs.born.checked_add(Duration::from_micros(micros));
        let is_valid = |at: &Instant| listed.instance == instance && *at <= clock::now();
        let Some(listed_at) = at(listed.micros).filter(is_valid) else { return 0 };
        let confirms = |(object, summary): &&(ObjectId, Summary)| {
            let shard = self.validations.epochs.object(*object);
            let Some(entry) = self.cache.record_entry(*object) else { return false };
            let was_doubted = entry.confirmed < at(*doubted_micros);
            if shard.may_have_changed_since(*object, listed_at) {
                return false;
            } else if entry.summary() == *summary {
                self.cache.confirm_record(&entry, listed_at);
            } else if was_doubted {
                self.cache.drop_record(*object);
            }
            was_doubted && entry.summary() == *summary
        };
        objects.iter().filter(confirms).count() as u32
    }
}

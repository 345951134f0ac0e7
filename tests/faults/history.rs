//! What the clients asked and were told in one round, and the checker that holds each reply against it.
//!
//! Every write has a number of its own, which its object carries. A reply is wrong if it shows a write that had
//! certainly been replaced before the request began. A write that was not acknowledged may land at any time, once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use crate::nemesis::Kind;
use crate::world::{EXCLUSIVE, ON_ONE_DISK};

pub type Span = Range<Instant>;
pub type Tally = BTreeMap<String, u64>;

/// A write's number, or `None` for no object.
pub type Value = Option<u64>;

struct Change {
    value: Value,
    began: Instant,
    acknowledged: Option<Instant>,
}

struct Sighting {
    value: Value,
    span: Span,
    by: String,
}

#[derive(Default)]
struct Key {
    changes: Vec<Change>,
    /// In the order in which they ended.
    sightings: Vec<Sighting>,
    /// Without conditions, a call may give way to an earlier write's move until it is acknowledged.
    is_fenced: bool,
}

impl Key {
    /// The moment by which the write had certainly landed.
    fn landed(&self, write: &Change) -> Option<Instant> {
        let seen = self.sightings.iter().filter(|seen| seen.value == write.value);
        seen.map(|seen| seen.span.end).chain(write.acknowledged).min()
    }

    /// Each value that the key held at some moment of a span.
    fn evidence(&self) -> impl Iterator<Item = (Value, Span)> {
        let acknowledged =
            self.changes.iter().filter_map(|change| Some((change.value, change.began..change.acknowledged?)));
        let is_final = |seen: &&Sighting| {
            let is_acknowledged = |change: &Change| change.acknowledged.is_some_and(|at| at < seen.span.start);
            !self.is_fenced || self.sources(seen).all(is_acknowledged)
        };
        acknowledged.chain(self.sightings.iter().filter(is_final).map(|seen| (seen.value, seen.span.clone())))
    }

    /// Another value that the key held after `landed`, and before the sighting began.
    fn successor(&self, landed: Instant, seen: &Sighting) -> Option<Value> {
        let is_between = |span: &Span| landed < span.start && span.end < seen.span.start;
        self.evidence().find(|(value, span)| *value != seen.value && is_between(span)).map(|(value, _)| value)
    }

    fn sources<'a>(&'a self, seen: &'a Sighting) -> impl Iterator<Item = &'a Change> {
        self.changes.iter().filter(|change| change.value == seen.value && change.began < seen.span.end)
    }

    /// The first sighting of an object that is ruled out, and why.
    fn wrong_object(&self) -> Option<(&Sighting, &'static str)> {
        self.sightings.iter().filter(|seen| seen.value.is_some()).find_map(|seen| {
            let Some(write) = self.sources(seen).next() else { return Some((seen, "a write that had not been made")) };
            let later = self.successor(self.landed(write)?, seen)?;
            Some((seen, if later.is_some() { "a lost write" } else { "a resurrected delete" }))
        })
    }

    /// The first absence that no delete accounts for. One that is in doubt accounts for a single spell of absence.
    fn wrong_absence(&self, start: Instant) -> Option<(&Sighting, &'static str)> {
        let (mut spells, mut last_spell) = (0, start);
        for seen in self.sightings.iter().filter(|seen| seen.value.is_none()) {
            let acknowledged = self.sources(seen).filter_map(|delete| delete.acknowledged);
            if acknowledged.chain([last_spell]).all(|landed| self.successor(landed, seen).is_some()) {
                (spells, last_spell) = (spells + 1, seen.span.end);
                if spells > self.sources(seen).filter(|delete| delete.acknowledged.is_none()).count() {
                    return Some((seen, "a lost write"));
                }
            }
        }
        None
    }
}

pub struct History {
    start: Instant,
    keys: BTreeMap<String, Key>,
    wrongs: Vec<String>,
    /// The node whose disk stage a fault has damaged or destroyed.
    pub wrecked: Option<usize>,
    /// The stage's bucket hangs or is dead, and the origin is well.
    pub is_stage_broken: bool,
    /// Keys whose moves a fault holds back, for the writers to change meanwhile.
    pub late_moves: Vec<String>,
    /// When each node had a reason to fail a request.
    excuses: Vec<(usize, Span)>,
    failures: Vec<(usize, Span, String)>,
    alice_is_refused_since: Option<Instant>,
    pub tally: Tally,
}

impl History {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            keys: BTreeMap::new(),
            wrongs: Vec::new(),
            wrecked: None,
            is_stage_broken: false,
            late_moves: Vec::new(),
            excuses: Vec::new(),
            failures: Vec::new(),
            alice_is_refused_since: None,
            tally: Tally::new(),
        }
    }

    pub fn age(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    pub fn wrong(&mut self, what: String) {
        self.wrongs.push(format!("{what} (at {:.2} s)", self.age()));
    }

    pub fn paths(&self) -> Vec<String> {
        self.keys.keys().cloned().collect()
    }

    fn key(&mut self, path: &str) -> &mut Key {
        self.keys.entry(path.into()).or_insert_with(|| Key { is_fenced: path.starts_with(EXCLUSIVE), ..Key::default() })
    }

    pub fn changed(&mut self, path: &str, value: Value, began: Instant, was_acknowledged: bool) {
        self.count(if was_acknowledged { "changes acknowledged" } else { "changes left in doubt" });
        let change = Change { value, began, acknowledged: was_acknowledged.then(Instant::now) };
        self.key(path).changes.push(change);
    }

    pub fn was_acknowledged(&self, path: &str, value: Value) -> bool {
        self.keys[path].changes.iter().any(|change| change.value == value && change.acknowledged.is_some())
    }

    pub fn saw(&mut self, path: &str, value: Value, began: Instant, by: String) {
        let sighting = Sighting { value, span: began..Instant::now(), by };
        self.key(path).sightings.push(sighting);
    }

    /// A node has said that the data of a pending write is gone.
    pub fn loss_reported(&mut self, path: &str, report: &str) {
        self.count("reports of lost data");
        if !(self.wrecked.is_some() && path.starts_with(ON_ONE_DISK)) {
            self.wrong(format!("a lost write: no fault destroyed {path}, yet: {report}"));
        } else if !report.contains(path) {
            self.wrong(format!("the loss of {path} was not reported by name: {report}"));
        }
    }

    pub fn note_faults(&mut self, kinds: impl Iterator<Item = Kind>, wrecked: Option<usize>) {
        kinds.for_each(|kind| self.count(format!("fault: {kind:?}")));
        self.wrecked = self.wrecked.or(wrecked);
    }

    /// A key of an earlier round is left alone.
    pub fn note_late_move(&mut self, path: &str) {
        if self.keys.contains_key(path) {
            self.late_moves.push(path.into());
        }
    }

    pub fn excuse(&mut self, node: usize, span: Span) {
        self.excuses.push((node, span));
    }

    /// For a read that needs nothing but its node and the origin.
    pub fn read_failed(&mut self, node: usize, began: Instant, why: String) {
        self.failures.push((node, began..Instant::now(), why));
    }

    /// For a PUT under the rule of the stage's bucket.
    pub fn put_ended(&mut self, node: usize, began: Instant, path: &str, was_acknowledged: bool) {
        match (self.is_stage_broken, was_acknowledged) {
            (true, true) => self.count("PUTs acknowledged while their stage was broken"),
            (true, false) => self.failures.push((node, began..Instant::now(), format!("a PUT of {path}"))),
            (false, _) => {}
        }
    }

    /// `apply` makes the change at the origin.
    pub fn set_alice(&mut self, may_read: bool, apply: impl FnOnce()) {
        apply();
        self.alice_is_refused_since = (!may_read).then(|| self.alice_is_refused_since.unwrap_or_else(Instant::now));
    }

    pub fn was_alice_refused_since(&self, moment: Instant) -> bool {
        self.alice_is_refused_since.is_some_and(|since| since < moment)
    }

    /// Every broken promise. No request may be under way.
    pub fn check(&self) -> Vec<String> {
        let mut wrongs = self.wrongs.clone();
        for (path, key) in &self.keys {
            if let Some((seen, objection)) = key.wrong_object().or_else(|| key.wrong_absence(self.start)) {
                let (span, changes) = (self.seconds(&seen.span), self.changes_of(key));
                wrongs
                    .push(format!("{objection}: {} saw {:?} in {path} at {span}, after{changes}", seen.by, seen.value));
            }
        }
        for (node, span, why) in &self.failures {
            if !self.excuses.iter().any(|(excused, at)| excused == node && at.start < span.end && span.start < at.end) {
                wrongs.push(format!("a needless failure: node {node} at {}: {why}", self.seconds(span)));
            }
        }
        wrongs
    }

    fn seconds(&self, span: &Span) -> String {
        format!("{:.3}..{:.3} s", (span.start - self.start).as_secs_f64(), (span.end - self.start).as_secs_f64())
    }

    fn changes_of(&self, key: &Key) -> String {
        let line = |Change { value, began, acknowledged }: &Change| {
            let doubt = if acknowledged.is_some() { "" } else { ", in doubt" };
            format!("\n    {value:?} at {}{doubt}", self.seconds(&(*began..acknowledged.unwrap_or(*began))))
        };
        key.changes.iter().map(line).collect()
    }
}

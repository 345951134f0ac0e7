//! Decides who lists which page of a prefix whose records are in doubt, so that the cluster lists it about once.
//!
//! It keeps the spans of keys that have been listed, and lets one page be under way in each gap between them. Pages go
//! on from a span's end, which wastes no entry. Every third starts at a reader's key, which makes one more gap to work
//! on. Nothing here makes a record count: only the listing's own entries do.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::clock;

/// How long a read waits for pages before it sends a HEAD.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// A page that is not reported by then is given to another node.
const LEASE: Duration = Duration::from_secs(30);
const MAX_SWEEPS: usize = 64;
const MAX_SPANS: usize = 4096;
const PAGES_BEFORE_SPLIT: u8 = 2;
/// Pages go on while they pay for themselves. Amazon S3 prices a listing at 12.5 HEADs.
const PAGE_COST: i64 = 100;
const HEAD_COST: i64 = 8;
const FIRST_CREDIT: i64 = 4 * PAGE_COST;
const MAX_CREDIT: i64 = 64 * PAGE_COST;

/// The answer is the `Page` that the requester is to list, or `None` if no more is to be listed for this key.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    /// As `s3://BUCKET/PREFIX`.
    pub prefix: String,
    pub key: String,
    /// A page that was listed longer ago than this has not confirmed the key's record.
    pub doubted_us: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Page {
    sweep: u64,
    pub after: String,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub prefix: String,
    pub page: Page,
    /// `None` if the listing failed.
    pub listed: Option<Listing>,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// `None` if no key follows the page.
    pub last: Option<String>,
    /// How many records it took out of doubt.
    pub confirmed: u32,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Key(String),
    OfPrefix,
}

impl End {
    fn covers(&self, key: &str) -> bool {
        !matches!(self, Self::Key(last) if last.as_str() < key)
    }
}

struct Span {
    end: End,
    pages_since_split: u8,
    /// When a page in the gap after it was given out.
    leased_at: Option<Instant>,
}

struct Sweep {
    id: u64,
    began: Instant,
    /// By their first keys.
    spans: BTreeMap<String, Span>,
    credit: i64,
}

enum Step {
    List(Page),
    Wait,
    Stop,
}

impl Sweep {
    fn new(credit: i64) -> Self {
        let start = Span { end: End::Key(String::new()), pages_since_split: 0, leased_at: None };
        Self { id: fastrand::u64(..), began: clock::now(), spans: [(String::new(), start)].into(), credit }
    }

    fn span_before(spans: &mut BTreeMap<String, Span>, key: &str) -> Option<(String, Span)> {
        let first = spans.range::<str, _>((Bound::Unbounded, Bound::Included(key))).next_back()?.0.clone();
        spans.remove_entry(&first)
    }

    fn step(&mut self, key: &str) -> Step {
        let may_split = self.spans.len() < MAX_SPANS;
        let is_any_leased = self.credit <= 0 && self.spans.values().any(Span::is_leased);
        let Some((_, span)) = self.spans.range_mut::<str, _>((Bound::Unbounded, Bound::Included(key))).next_back()
        else {
            return Step::Stop;
        };
        let last = match &span.end {
            End::Key(last) if last.as_str() < key => last,
            _ => return Step::Stop,
        };
        if span.is_leased() || is_any_leased {
            return Step::Wait;
        } else if self.credit <= 0 {
            // So that a part of the prefix with more records gets its try.
            self.credit += 1;
            return Step::Stop;
        }
        let after = if may_split && span.pages_since_split >= PAGES_BEFORE_SPLIT { key } else { last }.to_owned();
        (span.leased_at, self.credit) = (Some(clock::now()), self.credit - PAGE_COST);
        Step::List(Page { sweep: self.id, after })
    }

    fn note(&mut self, after: String, listed: Option<Listing>) {
        let gain = listed.as_ref().map_or(PAGE_COST, |listed| HEAD_COST * i64::from(listed.confirmed));
        self.credit = MAX_CREDIT.min(self.credit + gain);
        let Some((mut first, mut span)) = Self::span_before(&mut self.spans, &after) else { return };
        span.leased_at = None;
        if let Some(listed) = listed {
            let end = listed.last.map_or(End::OfPrefix, End::Key);
            if span.end.covers(&after) {
                (span.end, span.pages_since_split) = (end.max(span.end), span.pages_since_split.saturating_add(1));
            } else {
                self.spans.insert(first, Span { pages_since_split: 0, ..span });
                (first, span) = (after, Span { end, pages_since_split: 0, leased_at: None });
            }
            let later = self.spans.range(first.clone()..).map(|(next, _)| next.clone());
            for next in later.take_while(|next| span.end.covers(next)).collect::<Vec<_>>() {
                if let Some(next) = self.spans.remove(&next).filter(|next| next.end >= span.end) {
                    span = next;
                }
            }
        }
        self.spans.insert(first, span);
    }
}

impl Span {
    fn is_leased(&self) -> bool {
        self.leased_at.is_some_and(|at| clock::since(at) < LEASE)
    }
}

#[derive(Default)]
pub struct Sweeps {
    by_prefix: Mutex<HashMap<String, Sweep>>,
    reported: Notify,
}

impl Sweeps {
    /// Waits while another node lists a page that may hold the key.
    pub async fn claim(&self, claim: &Claim) -> Option<Page> {
        let doubted = clock::before(clock::now(), claim.doubted_us);
        let settled = async {
            loop {
                let reported = self.reported.notified();
                match self.step(claim, doubted) {
                    Step::List(page) => return Some(page),
                    Step::Wait => reported.await,
                    Step::Stop => return None,
                }
            }
        };
        tokio::time::timeout(PATIENCE, settled).await.ok()?
    }

    fn step(&self, claim: &Claim, doubted: Instant) -> Step {
        let mut sweeps = self.by_prefix.lock();
        if sweeps.len() >= MAX_SWEEPS && !sweeps.contains_key(&claim.prefix) {
            let oldest = sweeps.iter().min_by_key(|(_, sweep)| sweep.began).map(|(prefix, _)| prefix.clone());
            oldest.iter().for_each(|prefix| drop(sweeps.remove(prefix)));
        }
        let sweep = sweeps.entry(claim.prefix.clone()).or_insert_with(|| Sweep::new(FIRST_CREDIT));
        if sweep.began < doubted {
            *sweep = Sweep::new(sweep.credit.max(FIRST_CREDIT));
        }
        sweep.step(&claim.key)
    }

    pub fn report(&self, Report { prefix, page, listed }: Report) {
        if let Some(sweep) = self.by_prefix.lock().get_mut(&prefix).filter(|sweep| sweep.id == page.sweep) {
            sweep.note(page.after, listed);
        }
        self.reported.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads every key in a random order, of which one in `sparseness` has a record. Gives the pages and the HEADs.
    fn epoch(count: usize, sparseness: usize) -> (usize, usize) {
        let name = |number: usize| format!("{number:07}");
        let (mut sweep, mut is_confirmed, mut pages, mut heads) = (Sweep::new(FIRST_CREDIT), vec![false; count], 0, 0);
        let mut order: Vec<_> = (0..count).step_by(sparseness).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        for number in order {
            while !is_confirmed[number]
                && let Step::List(page) = sweep.step(&name(number))
            {
                let first = page.after.parse().map_or(0, |after: usize| after + 1);
                let listed = (first..count.min(first + 1000)).filter(|number| number % sparseness == 0);
                let confirmed = listed.filter(|number| !std::mem::replace(&mut is_confirmed[*number], true)).count();
                let last = (first + 1000 < count).then(|| name(first + 999));
                sweep.note(page.after, Some(Listing { last, confirmed: confirmed as u32 }));
                pages += 1;
            }
            heads += usize::from(!std::mem::replace(&mut is_confirmed[number], true));
        }
        (pages, heads)
    }

    #[test]
    fn a_shuffled_epoch_lists_its_prefix_about_once() {
        assert_eq!(epoch(2000, 1), (2, 0));
        let (pages, heads) = epoch(300_000, 1);
        assert!(pages <= 400 && heads <= 150, "{pages} {heads}");
    }

    #[test]
    fn pages_that_confirm_too_little_give_way_to_heads() {
        let (pages, heads) = epoch(1_000_000, 500);
        assert!(pages <= 30 && heads > 1900, "{pages} {heads}");
    }
}

//! A node's counters, in a shape that can be added up and subtracted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::api::status::folders::{FolderCounts, MISSES, WAITING_HITS};
use crate::telemetry::metrics;
use crate::telemetry::metrics::atomics::{StripedCounter, StripedHistogram};
use crate::telemetry::metrics::family::Family;

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Count {
    pub requests: u64,
    pub bytes: u64,
}

/// Waits for the first byte of a reply.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Waits {
    pub count: u64,
    pub microseconds: u64,
}

/// Every number in it is a count.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Traffic {
    /// Requests on the S3 port, by status.
    pub requests: BTreeMap<String, u64>,
    /// By rule, and then by the value of `x-nearside-cache`.
    pub reads: BTreeMap<String, BTreeMap<String, Count>>,
    /// By rule.
    pub writes: BTreeMap<String, Count>,
    /// Of reads, by source.
    pub waits: BTreeMap<String, Waits>,
    /// By reason.
    pub bypasses: BTreeMap<String, u64>,
    pub writes_through: BTreeMap<String, u64>,
    /// Requests sent to origins, and bytes received from them.
    pub origin: Count,
    /// Those that got a 429, a 5xx or no answer.
    pub origin_failures: u64,
    /// Of GETs and HEADs.
    pub origin_waits: Waits,
    /// Reads that waited for no origin, and `saved_bytes`.
    pub saved: Count,
    /// Reads from a cache that waited for the origin.
    pub waiting_hits: FolderCounts,
    pub misses: FolderCounts,
}

/// The counters that are above 0, with their label values.
fn counts<const N: usize>(family: &Family<StripedCounter, N>) -> impl Iterator<Item = ([String; N], u64)> {
    family.series().into_iter().map(|(labels, counter)| (labels, counter.get())).filter(|(_, count)| *count > 0)
}

fn by_reason(family: &Family<StripedCounter, 1>) -> BTreeMap<String, u64> {
    counts(family).map(|([reason], count)| (reason, count)).collect()
}

impl Waits {
    fn add(&mut self, histogram: &StripedHistogram) {
        self.count += histogram.count();
        self.microseconds += histogram.sum().as_micros() as u64;
    }
}

impl Traffic {
    pub(super) fn so_far() -> Self {
        let mut traffic = Self {
            bypasses: by_reason(&metrics::BYPASSES),
            writes_through: by_reason(&metrics::WRITES_THROUGH),
            origin: Count { requests: 0, bytes: metrics::ORIGIN_RECEIVED_BYTES.get() },
            waiting_hits: WAITING_HITS.so_far(),
            misses: MISSES.so_far(),
            ..Self::default()
        };
        for ([_, status], count) in counts(&metrics::REQUESTS) {
            *traffic.requests.entry(status).or_default() += count;
        }
        for ([_, status], count) in counts(&metrics::ORIGIN_REQUESTS) {
            traffic.origin.requests += count;
            if status.starts_with('5') || status == "429" || status == "none" {
                traffic.origin_failures += count;
            }
        }
        counts(&metrics::READS).for_each(|(labels, count)| traffic.reads_of(labels).requests = count);
        counts(&metrics::READ_BYTES).for_each(|(labels, count)| traffic.reads_of(labels).bytes = count);
        for ([rule], count) in counts(&metrics::WRITES) {
            traffic.writes.entry(rule).or_default().requests = count;
        }
        for ([rule], count) in counts(&metrics::WRITE_BYTES) {
            traffic.writes.entry(rule).or_default().bytes = count;
        }
        for ([_, source], histogram) in metrics::REQUEST_SECONDS.series() {
            if source != "none" {
                traffic.waits.entry(source).or_default().add(&histogram);
            }
        }
        for ([method], histogram) in metrics::ORIGIN_SECONDS.series() {
            if method == "GET" || method == "HEAD" {
                traffic.origin_waits.add(&histogram);
            }
        }
        traffic.saved = Count { requests: metrics::ORIGIN_REQUESTS_SAVED.get(), bytes: traffic.saved_bytes() };
        traffic
    }

    fn reads_of(&mut self, [rule, source]: [String; 2]) -> &mut Count {
        self.reads.entry(rule).or_default().entry(source).or_default()
    }

    /// Under all rules together.
    pub fn read_from(&self, source: &str) -> Count {
        let counts = || self.reads.values().filter_map(|sources| sources.get(source));
        Count { requests: counts().map(|count| count.requests).sum(), bytes: counts().map(|count| count.bytes).sum() }
    }

    pub fn bytes_read(&self) -> u64 {
        self.reads.values().flat_map(BTreeMap::values).map(|count| count.bytes).sum()
    }

    pub fn cached_bytes(&self) -> u64 {
        self.read_from("hit").bytes + self.read_from("peer").bytes
    }

    /// What came from a cache, but no more than was read beyond all that the origin sent, for a reader or not.
    pub fn saved_bytes(&self) -> u64 {
        self.cached_bytes().min(self.bytes_read().saturating_sub(self.origin.bytes))
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.combined(other, u64::saturating_add)
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.combined(earlier, u64::saturating_sub)
    }
}

/// Applies an operation to each count and its counterpart. One that is missing counts as 0.
trait Combine: Clone + Default {
    fn combined(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self;
}

impl Combine for u64 {
    fn combined(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        operation(*self, *other)
    }
}

impl<T: Combine> Combine for BTreeMap<String, T> {
    fn combined(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        let mut all = self.clone();
        for (name, theirs) in other {
            let own = all.entry(name.clone()).or_default();
            *own = own.combined(theirs, operation);
        }
        all
    }
}

macro_rules! combine_by_field {
    ($($type:ty: $($field:ident),*;)*) => {$(
        impl Combine for $type {
            fn combined(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
                Self { $($field: self.$field.combined(&other.$field, operation)),* }
            }
        }
    )*};
}

combine_by_field! {
    Count: requests, bytes;
    Waits: count, microseconds;
    Traffic: requests, reads, writes, waits, bypasses, writes_through, origin, origin_failures, origin_waits, saved,
        waiting_hits, misses;
}

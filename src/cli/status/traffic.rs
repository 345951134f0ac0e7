//! Traffic in words, and what it suggests.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::status::traffic::{Count, Traffic};
use crate::cli::status::table::table;
use crate::config::Size;
use crate::telemetry::metrics::rule::NO_RULE;

/// Each value of `x-nearside-cache`, and its heading.
const SOURCES: [(&str, &str); 5] =
    [("hit", "local"), ("peer", "peer"), ("miss", "origin"), ("bypass", "bypass"), ("staged", "staged")];
const REASONS_SHOWN: usize = 5;

pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".to_owned() } else { format!("{:.0}%", 100.0 * part as f64 / whole as f64) }
}

fn mean(microseconds: u64, count: u64) -> String {
    if count == 0 { "-".to_owned() } else { format!("{:.1} ms", microseconds as f64 / count as f64 / 1000.0) }
}

fn top(counts: &BTreeMap<String, u64>) -> Option<String> {
    let mut counts: Vec<_> = counts.iter().filter(|(_, count)| **count > 0).collect();
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let shown: Vec<_> = counts.iter().take(REASONS_SHOWN).map(|(name, count)| format!("{name} ({count})")).collect();
    (!shown.is_empty()).then(|| shown.join(", "))
}

/// `period` is what it covers, if not all since the start.
pub fn describe(traffic: &Traffic, period: Option<Duration>) -> Vec<String> {
    let (requests, bytes) = (traffic.requests.values().sum::<u64>(), traffic.bytes_read());
    let mut lines = vec![match period.map(|period| period.as_secs_f64()) {
        None => format!("since the start: {requests} requests, {} read", Size(bytes)),
        Some(seconds) => {
            let (requests, bytes) = (requests as f64 / seconds, Size((bytes as f64 / seconds) as u64));
            format!("in the last {seconds:.1} s: {requests:.0} requests/s, {bytes}/s read")
        }
    }];
    lines.extend(by_rule(traffic));
    let Traffic { origin, origin_failures, origin_waits, .. } = traffic;
    lines.push(format!(
        "origin: {} requests, {origin_failures} failed, {} received, {} to answer a read",
        origin.requests,
        Size(origin.bytes),
        mean(origin_waits.microseconds, origin_waits.count)
    ));
    lines.push(saving(traffic));
    let mut errors = traffic.requests.clone();
    errors.retain(|status, _| status.starts_with(['4', '5']));
    for (title, counts) in
        [("errors", &errors), ("bypassed", &traffic.bypasses), ("written through", &traffic.writes_through)]
    {
        lines.extend(top(counts).map(|top| format!("{title}: {top}")));
    }
    lines
}

fn saving(traffic: &Traffic) -> String {
    let (read, fetched) = (traffic.bytes_read(), traffic.origin.bytes);
    let bytes = match traffic.saved_bytes() {
        0 if fetched > read => format!("no bytes, as the origin sent {} to serve {}", Size(fetched), Size(read)),
        saved => format!("{} ({} of the bytes read)", Size(saved), share(saved, read)),
    };
    format!("saved: {bytes}; {} reads did not wait for the origin", traffic.saved.requests)
}

fn by_rule(traffic: &Traffic) -> Vec<String> {
    let cell = |count: Option<&Count>| match count.filter(|count| count.requests + count.bytes > 0) {
        Some(count) => format!("{} / {}", count.requests, Size(count.bytes)),
        None => "-".to_owned(),
    };
    let rules: std::collections::BTreeSet<_> = traffic.reads.keys().chain(traffic.writes.keys()).collect();
    let row = |rule: &String| {
        let name = if rule == NO_RULE { "(no rule)" } else { rule };
        let reads = SOURCES.map(|(source, _)| cell(traffic.reads.get(rule).and_then(|reads| reads.get(source))));
        [vec![name.to_owned()], reads.into(), vec![cell(traffic.writes.get(rule))]].concat()
    };
    let mut rows: Vec<_> = rules.into_iter().map(row).collect();
    if rows.is_empty() {
        return Vec::new();
    }
    let waits = SOURCES.map(|(source, _)| traffic.waits.get(source).copied().unwrap_or_default());
    let waits = waits.map(|waits| mean(waits.microseconds, waits.count));
    rows.push([vec!["mean wait".to_owned()], waits.into(), vec![String::new()]].concat());
    table(&[&["requests / bytes"][..], &SOURCES.map(|(_, heading)| heading), &["written"]].concat(), rows)
}

//! Likely reasons for a slow job, and what to do about each.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::status::folders::FolderCounts;
use crate::api::status::traffic::Traffic;
use crate::api::status::{ReadRule, Status};
use crate::cli::status::traffic::share;
use crate::config::{datasets, typed};

/// Fewer requests than this suggest nothing.
const MIN_FOR_A_HINT: u64 = 20;
const FOLDERS_NAMED: usize = 3;
const IF_DATASET: &str = "If its objects never change and all have the same readers";

fn is_much(part: u64, whole: u64, percent: u64) -> bool {
    part >= MIN_FOR_A_HINT && part * 100 >= whole * percent
}

/// `node` is the one whose rules count.
pub fn hints(traffic: &Traffic, node: &Status, used_bytes: u64, size_bytes: u64) -> Vec<String> {
    let [hit, peer, miss, bypass] = ["hit", "peer", "miss", "bypass"].map(|source| traffic.read_from(source).requests);
    let (cached, reads) = (hit + peer, hit + peer + miss + bypass);
    let mut hints = Vec::new();
    if is_much(traffic.origin_failures, traffic.origin.requests, 1) {
        let failed = share(traffic.origin_failures, traffic.origin.requests);
        hints.push(format!("the origin throttles or fails {failed} of its requests; run `nearside doctor`"));
    }
    if is_much(bypass, reads, 10) {
        let bypassing = share(bypass, reads);
        hints.push(format!("{bypassing} of reads bypass the cache; docs/semantics.md explains each reason"));
    }
    for Place { folder, reads: missed, .. } in busiest(&traffic.misses, reads, 30) {
        let url = if folder.is_empty() { "s3://BUCKET/PREFIX".to_owned() } else { url_of(folder) };
        let remedy = match used_bytes >= size_bytes / 10 * 9 {
            true => format!("the cache is full, so add space, or keep them with `nearside warm {url} --pin`"),
            false => format!("the cache has room, so `nearside warm {url}` before the job would help"),
        };
        hints.push(format!("{} of reads miss{}; {remedy}", share(missed, reads), under(folder)));
    }
    for place in busiest(&traffic.waiting_hits, cached, 10) {
        let covering = node.rules.iter().filter(|rule| place.folder.starts_with(&rule.prefix));
        let rule = covering.max_by_key(|rule| rule.prefix.len()).cloned().unwrap_or_default();
        // Otherwise a reload has given these reads another rule.
        if rule.prefix == place.rule {
            let (waiting, remedy) = (share(place.reads, cached), remedy(place.folder, &rule, node.hides_names));
            hints.push(format!("{waiting} of hits wait for the origin{}. {remedy}", under(place.folder)));
        }
    }
    hints.into_iter().map(|hint| format!("hint: {hint}")).collect()
}

fn under(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!(" under s3://{folder}") }
}

/// As a shell and then nearside will read it.
fn url_of(folder: &str) -> String {
    let url = format!("s3://{}", typed::escape(folder));
    shlex::try_quote(&url).map_or_else(|_| url.clone(), String::from)
}

fn remedy(folder: &str, rule: &ReadRule, hides_names: bool) -> String {
    let indented = |lines: &str| lines.lines().flat_map(|line| ["\n    ", line]).collect::<String>();
    let is_strict = rule.max_age_seconds == Some(0.0);
    if rule.stages {
        return format!("The rule {} stages writes, and so must validate every read.", rule.prefix);
    }
    if is_strict && folder.is_empty() {
        let hidden = if hides_names { "Run this as an operator to see their prefix. " } else { "" };
        return format!("{hidden}For objects that never change and all have the same readers, use `serve --dataset`.");
    }
    if is_strict && folder != rule.prefix {
        let prefix = toml::Value::from(typed::escape(folder));
        let rule = indented(&format!("[[rule]]\nprefix = {prefix}\n{}", datasets::KEYS));
        return format!("{IF_DATASET}, serve with `--dataset {}`, or add this rule:{rule}", url_of(folder));
    }
    let missing = [(is_strict, "max_age = \"forever\"\n"), (!rule.grants_prefix, "grant = \"prefix\"\n")];
    let missing: String = missing.into_iter().filter_map(|(is_missing, key)| is_missing.then_some(key)).collect();
    let name = toml::Value::from(rule.prefix.as_str());
    match rule.max_age_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        _ if !missing.is_empty() => format!(
            "If the objects of the rule {name} never change and all have the same readers, add to it:{}",
            indented(&missing)
        ),
        Some(age) => {
            format!("The rule {name} has each object validated anew after {}.", humantime::format_duration(age))
        }
        None => format!(
            "The rule {name} lacks nothing. A read still waits if it is a caller's or an object's first, is unsigned, \
             sends `no-cache`, or is under SSE-KMS."
        ),
    }
}

struct Place<'a> {
    rule: &'a str,
    folder: &'a str,
    reads: u64,
}

/// For each rule that has at least `percent` of `whole`, the narrowest folders that hold most of its reads.
fn busiest(counts: &FolderCounts, whole: u64, percent: u64) -> Vec<Place<'_>> {
    let mut places = Vec::new();
    for (rule, folders) in counts {
        if let Some(&reads) = folders.get(rule).filter(|reads| is_much(**reads, whole, percent)) {
            narrow(folders, Place { rule, folder: rule, reads }, &mut places);
        }
    }
    places.sort_by_key(|place| std::cmp::Reverse(place.reads));
    places.truncate(FOLDERS_NAMED);
    places
}

fn narrow<'a>(folders: &'a BTreeMap<String, u64>, place: Place<'a>, places: &mut Vec<Place<'a>>) {
    let is_child = |folder: &str| {
        folder.strip_prefix(place.folder).is_some_and(|rest| rest.find('/').is_some_and(|at| at + 1 == rest.len()))
    };
    let children: Vec<_> =
        folders.iter().filter(|(folder, reads)| is_child(folder) && is_much(**reads, place.reads, 15)).collect();
    // Every bucket together is no prefix to give a rule.
    let enough = if place.folder.is_empty() { 0 } else { 80 };
    if is_much(children.iter().map(|(_, reads)| **reads).sum(), place.reads, enough) {
        children.into_iter().for_each(|(folder, &reads)| narrow(folders, Place { folder, reads, ..place }, places));
    } else {
        places.push(place);
    }
}

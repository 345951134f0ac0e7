//! `nearside status`

pub mod hints;
pub mod table;
pub mod traffic;

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use http::Method;
use serde_json::Value;

use crate::api::status::traffic::Traffic;
use crate::api::status::{ClusterStatus, Status};
use crate::cli::remote::Remote;
use crate::cli::status::hints::hints;
use crate::cli::status::table::table;
use crate::config::{Period, Size};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const MIN_WATCH_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  nearside status --watch                          why is my job slow?
  nearside status --cluster                        every node, and the sums
  nearside status --json | jq -e .removal.is_safe  is it safe to remove this node?")]
pub struct Arguments {
    /// Print one JSON object; with --watch, one on each line
    #[arg(long, env = "NEARSIDE_JSON")]
    json: bool,
    /// Ask every node, through this one
    #[arg(long, env = "NEARSIDE_CLUSTER")]
    cluster: bool,
    /// Look again this often, and show the traffic between the last two looks [default: 2s]
    #[arg(long, env = "NEARSIDE_WATCH", value_name = "DURATION", num_args = 0..=1, default_missing_value = "2s")]
    watch: Option<Period>,
    #[command(flatten)]
    remote: Remote,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut earlier = None;
    let Some(Period(period)) = arguments.watch else {
        print(&look(&arguments, &mut earlier).await?);
        return Ok(());
    };
    let clears = std::io::stdout().is_terminal() && !arguments.json;
    loop {
        let page = match look(&arguments, &mut earlier).await {
            Ok(page) => page,
            // The node may be restarting.
            Err(error) if earlier.is_some() && arguments.json => {
                serde_json::json!({ "error": format!("{error:#}") }).to_string()
            }
            Err(error) if earlier.is_some() => format!("{error:#}"),
            Err(error) => return Err(error),
        };
        if !print(&format!("{}{page}", if clears { CLEAR_SCREEN } else { "" })) {
            return Ok(());
        }
        tokio::time::sleep(period.max(MIN_WATCH_PERIOD)).await;
    }
}

/// False once nobody reads the output.
fn print(page: &str) -> bool {
    writeln!(std::io::stdout(), "{page}").is_ok()
}

async fn look(arguments: &Arguments, earlier: &mut Option<(Instant, ClusterStatus)>) -> anyhow::Result<String> {
    let route = if arguments.cluster { "/status/cluster" } else { "/status" };
    let answer: Value = arguments.remote.call(Method::GET, route).await?.next().await?;
    if arguments.json {
        *earlier = Some((Instant::now(), ClusterStatus::default()));
        return Ok(if arguments.watch.is_some() { answer.to_string() } else { format!("{answer:#}") });
    }
    let all = match arguments.cluster {
        true => serde_json::from_value(answer)?,
        false => ClusterStatus { nodes: vec![serde_json::from_value(answer)?], missing: Vec::new() },
    };
    let period = earlier.as_ref().map(|(at, _)| at.elapsed());
    let traffic: Vec<_> =
        all.nodes.iter().map(|node| traffic_since(node, earlier.as_ref().map(|(_, it)| it))).collect();
    let sum = traffic.iter().fold(Traffic::default(), |sum, one| sum.plus(one));
    let sections = match &all.nodes[..] {
        [node] if !arguments.cluster => [overview(node), traffic::describe(&sum, period), verdicts(node, &sum)],
        _ => [nodes(&all, &traffic), traffic::describe(&sum, period), cluster_verdicts(&all, &sum)],
    };
    *earlier = Some((Instant::now(), all));
    let page = sections.map(|lines| lines.join("\n")).join("\n\n");
    // Keys are in it, and could hold a terminal's escape codes.
    Ok(page.replace(|letter: char| letter.is_control() && letter != '\n', "?"))
}

fn traffic_since(node: &Status, earlier: Option<&ClusterStatus>) -> Traffic {
    let Some(earlier) = earlier else { return node.traffic.clone() };
    match earlier.nodes.iter().find(|before| before.name == node.name) {
        Some(before) if before.uptime_seconds <= node.uptime_seconds => node.traffic.since(&before.traffic),
        Some(_restarted) => node.traffic.clone(),
        None => Traffic::default(),
    }
}

fn span(seconds: u64) -> String {
    let words = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    words.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn overview(node: &Status) -> Vec<String> {
    let Status { version, name, connections, cache, staging, .. } = node;
    let zone = if node.zone.is_empty() { String::new() } else { format!(" in {}", node.zone) };
    let mut lines = vec![
        format!("nearside {version} on {name}{zone}, up {}, {connections} connections", span(node.uptime_seconds)),
        format!(
            "cache: {} of {}, {} pinned, I/O by {}{}",
            Size(cache.used_bytes),
            Size(cache.size_bytes),
            Size(cache.pinned_bytes),
            cache.io_engine,
            if cache.is_scanning { ", still scanning" } else { "" }
        ),
    ];
    lines.push(match cache.encrypted_disk {
        true => "SSE-KMS objects: cached, as cache.encrypted_disk is true".to_owned(),
        false => "SSE-KMS objects: not cached, as cache.encrypted_disk is false".to_owned(),
    });
    lines.extend(pins([node]));
    if let Some(peers) = &node.peers {
        lines.push(format!(
            "peers: {} in a pool of {}, {} in other zones, {} down{}",
            peers.pooled,
            Size(peers.pool_bytes),
            peers.apart,
            peers.down,
            if peers.old > 0 { format!(", {} of an older release", peers.old) } else { String::new() }
        ));
    }
    lines.push(match staging.pending_writes {
        0 => "pending writes: none".to_owned(),
        count => {
            let (bytes, oldest) = (Size(staging.pending_bytes), span(staging.oldest_age_seconds));
            format!("pending writes: {count} ({bytes}), the oldest for {oldest}")
        }
    });
    if staging.standby_writes > 0 {
        lines.push(format!("copies of writes that other nodes move: {}", staging.standby_writes));
    }
    if staging.kept_writes > 0 {
        lines.push(format!("kept in case their pointer lands or was renamed: {}", staging.kept_writes));
    }
    if staging.disk_size_bytes > 0 {
        lines.push(format!("disk stage: {} of {}", Size(staging.disk_used_bytes), Size(staging.disk_size_bytes)));
    }
    let staged = staging.rules.iter().filter(|rule| rule.is_staging);
    lines.extend(staged.map(|rule| {
        let copies =
            if rule.copies > 1 { format!(", in {} copies with its peers", rule.copies) } else { String::new() };
        format!("rule {}: stages in {}{copies}", rule.prefix, rule.stage)
    }));
    lines
}

fn pins<'a>(nodes: impl IntoIterator<Item = &'a Status>) -> Vec<String> {
    let mut sums = BTreeMap::<_, u64>::new();
    let nodes: Vec<_> = nodes.into_iter().collect();
    if nodes.iter().any(|node| node.hides_names) {
        return vec!["pins and objects' names: shown only to root, the node's user, or with --secret-file".to_owned()];
    }
    for (prefix, bytes) in nodes.into_iter().flat_map(|node| &node.cache.pins) {
        *sums.entry(prefix).or_default() += bytes;
    }
    sums.into_iter().map(|(prefix, bytes)| format!("pinned: {prefix} ({})", Size(bytes))).collect()
}

fn verdicts(node: &Status, traffic: &Traffic) -> Vec<String> {
    let mut lines = node.problems.clone();
    if node.peers.as_ref().is_some_and(|peers| peers.pooled > 0) && traffic.bytes_read() > 0 {
        lines.push("nodes fetch for each other, so only --cluster shows what is saved in all".to_owned());
    }
    lines.extend(hints(traffic, node, node.cache.used_bytes, node.cache.size_bytes));
    lines.push(format!("safe to remove: {}, {}", yes_or_no(node.removal.is_safe), node.removal.reason));
    lines
}

fn yes_or_no(is_so: bool) -> &'static str {
    if is_so { "yes" } else { "NO" }
}

fn nodes(all: &ClusterStatus, traffic: &[Traffic]) -> Vec<String> {
    let row = |(node, traffic): (&Status, &Traffic)| {
        vec![
            node.name.clone(),
            if node.zone.is_empty() { "-".to_owned() } else { node.zone.clone() },
            node.version.clone(),
            span(node.uptime_seconds),
            format!("{} of {}", Size(node.cache.used_bytes), Size(node.cache.size_bytes)),
            Size(traffic.bytes_read()).to_string(),
            traffic::share(traffic.cached_bytes(), traffic.bytes_read()),
            format!("{} ({})", node.staging.pending_writes, Size(node.staging.pending_bytes)),
            yes_or_no(node.removal.is_safe).to_owned(),
        ]
    };
    let heads = ["node", "zone", "version", "up", "cache", "read", "hits", "pending", "safe to remove"];
    let mut lines = vec![format!("{} of {} nodes answer", all.nodes.len(), all.nodes.len() + all.missing.len())];
    lines.extend(table(&heads, all.nodes.iter().zip(traffic).map(row).collect()));
    lines.extend(pins(&all.nodes));
    lines
}

fn cluster_verdicts(all: &ClusterStatus, traffic: &Traffic) -> Vec<String> {
    let missing = all.missing.iter().map(|peer| format!("no answer from {}: {}", peer.name, peer.cause));
    let mut lines: Vec<_> = missing.collect();
    // Many nodes have the same complaint.
    let mut problems = BTreeMap::<_, Vec<_>>::new();
    for node in &all.nodes {
        node.problems.iter().for_each(|problem| problems.entry(problem).or_default().push(node.name.as_str()));
    }
    lines.extend(problems.into_iter().map(|(problem, names)| match names[..] {
        [name] => format!("on {name}: {problem}"),
        _ => format!("on {} nodes: {problem}", names.len()),
    }));
    let sum = |part: fn(&Status) -> u64| all.nodes.iter().map(part).sum::<u64>();
    let kept_bytes = sum(|node| node.cache.used_bytes.saturating_sub(node.cache.spare_bytes));
    let size_bytes = sum(|node| node.cache.size_bytes);
    lines.extend(all.nodes.iter().take(1).flat_map(|node| hints(traffic, node, kept_bytes, size_bytes)));
    let (writes, bytes) = (sum(|node| node.staging.pending_writes), Size(sum(|node| node.staging.pending_bytes)));
    lines.push(format!("pending writes on the nodes that answer: {writes} ({bytes})"));
    lines
}

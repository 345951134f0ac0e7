//! What `/status` says about a node. Fields are only ever added.

pub mod folders;
pub mod removal;
pub mod traffic;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::access::health::FailingRule;
use crate::api::status::removal::Removal;
use crate::api::status::traffic::Traffic;
use crate::api::{Proxy, ReloadStatus};
use crate::cluster::rpc::route;
use crate::cluster::{OLD_PEER, Peer, call_each};
use crate::config::{Grant, Rule};
use crate::staging::status::StagingStatus;
use crate::telemetry::metrics;

const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// So that the status of a thousand nodes does not hold a million peers.
const MAX_PEERS_LISTED: usize = 16;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub name: String,
    pub zone: String,
    pub uptime_seconds: u64,
    pub connections: u64,
    /// Since the start.
    pub traffic: Traffic,
    pub cache: BlockCacheStatus,
    /// `None` for a node that works alone.
    pub peers: Option<Peers>,
    /// What each rule in force says of reads.
    pub rules: Vec<ReadRule>,
    pub staging: StagingStatus,
    /// The rules with `archive_after` whose notes do not reach the bucket.
    pub failing_notes: Vec<FailingRule>,
    pub config: ReloadStatus,
    pub removal: Removal,
    /// What is wrong now. Each begins with a word in capitals that says what kind it is.
    pub problems: Vec<String>,
    /// The caller is no operator, so pins and the names of objects are left out.
    pub hides_names: bool,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(default)]
pub struct ReadRule {
    pub prefix: String,
    /// `None` for `forever`.
    pub max_age_seconds: Option<f64>,
    pub grants_prefix: bool,
    pub stages: bool,
}

impl Default for ReadRule {
    fn default() -> Self {
        Self { prefix: String::new(), max_age_seconds: Some(0.0), grants_prefix: false, stages: false }
    }
}

impl From<&Rule> for ReadRule {
    fn from(rule: &Rule) -> Self {
        Self {
            prefix: rule.prefix.clone(),
            max_age_seconds: (rule.max_age.0 != Duration::MAX).then_some(rule.max_age.0.as_secs_f64()),
            grants_prefix: rule.grant == Grant::Prefix,
            stages: rule.stage.is_some(),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct BlockCacheStatus {
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub pinned_bytes: u64,
    /// Copies of peers' blocks, which go first.
    pub spare_bytes: u64,
    /// The bytes of each pinned prefix that are on this node.
    pub pins: BTreeMap<String, u64>,
    pub io_engine: String,
    /// `cache.encrypted_disk`. Without it, SSE-KMS objects are not cached.
    pub encrypted_disk: bool,
    pub is_scanning: bool,
    pub disks_set_aside: Vec<String>,
    pub damaged_blocks: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Peers {
    pub pooled: usize,
    /// Their caches and this node's together.
    pub pool_bytes: u64,
    /// Up, but in another zone.
    pub apart: usize,
    /// Up, but of a release with which this node shares no data.
    pub old: usize,
    pub down: usize,
    /// The first of those that are down.
    pub missing: Vec<Missing>,
    /// The first of those that are old.
    pub to_upgrade: Vec<Missing>,
}

#[derive(Deserialize, Serialize)]
pub struct Missing {
    pub name: String,
    pub address: SocketAddr,
    pub cause: String,
}

impl Missing {
    fn new(peer: &Peer, cause: Option<String>) -> Self {
        Self { name: peer.name(), address: peer.address, cause: cause.or(peer.health().failure).unwrap_or_default() }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ClusterStatus {
    /// The node that was asked comes first.
    pub nodes: Vec<Status>,
    pub missing: Vec<Missing>,
}

/// Sets the gauges that are worked out on demand.
pub fn refresh_gauges(proxy: &Proxy) -> StagingStatus {
    proxy.sources.cluster.view();
    metrics::CACHE_SIZE_BYTES.set(proxy.sources.cache.capacity as i64);
    metrics::ACCESS_FAILING_RULES.set(proxy.sources.access.failing_rules().len() as i64);
    proxy.staging.status()
}

impl Status {
    pub fn of(proxy: &Proxy) -> Self {
        let (cluster, blocks) = (&proxy.sources.cluster, &proxy.sources.cache);
        let (info, view, staging) = (cluster.info(), cluster.view(), refresh_gauges(proxy));
        let listed = |peers: &[Arc<Peer>], cause: Option<&str>| {
            peers.iter().take(MAX_PEERS_LISTED).map(|peer| Missing::new(peer, cause.map(str::to_owned))).collect()
        };
        let mut status = Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            name: info.name.clone(),
            zone: info.zone.clone(),
            uptime_seconds: proxy.started.elapsed().as_secs(),
            connections: metrics::CONNECTIONS.get() as u64,
            traffic: Traffic::so_far(),
            cache: BlockCacheStatus {
                size_bytes: blocks.capacity,
                used_bytes: metrics::CACHE_USED_BYTES.get() as u64,
                pinned_bytes: metrics::CACHE_PINNED_BYTES.get() as u64,
                spare_bytes: metrics::CACHE_SPARE_BYTES.get() as u64,
                pins: blocks.pins.sizes(),
                io_engine: metrics::IO_ENGINE.raised().concat(),
                encrypted_disk: blocks.is_encrypted,
                is_scanning: metrics::CACHE_SCANNING.get() > 0,
                disks_set_aside: metrics::DISK_SET_ASIDE.raised(),
                damaged_blocks: metrics::DAMAGED_BLOCKS.get(),
            },
            peers: cluster.secret().map(|_| Peers {
                pooled: view.pool.len() - 1,
                pool_bytes: view.pool_bytes(),
                apart: view.apart(),
                old: view.old.len(),
                down: view.down.len(),
                missing: listed(&view.down, None),
                to_upgrade: listed(&view.old, Some(OLD_PEER)),
            }),
            rules: proxy.sources.rules.load().iter().map(ReadRule::from).collect(),
            removal: Removal::of(&staging),
            staging,
            failing_notes: proxy.sources.access.failing_rules(),
            config: proxy.reload_status.lock().clone(),
            problems: Vec::new(),
            hides_names: false,
        };
        status.problems = problems(&status);
        status
    }

    /// For a local user who is no operator. Causes go too, as they quote names and the config file.
    pub fn without_names(mut self) -> Self {
        const HIDDEN: &str = "(hidden)";
        self.cache.pins.clear();
        for (rule, folders) in self.traffic.waiting_hits.iter_mut().chain(&mut self.traffic.misses) {
            folders.retain(|folder, _| folder == rule);
        }
        for stuck in &mut self.staging.stuck {
            (stuck.object, stuck.cause) = (HIDDEN.to_owned(), HIDDEN.to_owned());
        }
        self.config.error = self.config.error.map(|_| HIDDEN.to_owned());
        Self { problems: problems(&self), hides_names: true, ..self }
    }
}

impl ClusterStatus {
    pub async fn of(proxy: &Proxy) -> Self {
        let view = proxy.sources.cluster.view();
        let missing = view.down.iter().map(|peer| Missing::new(peer, None)).collect();
        let mut all = Self { nodes: vec![Status::of(proxy)], missing };
        for (peer, answer) in view.up.iter().zip(call_each(&view.up, route::STATUS, &(), PEER_TIMEOUT).await) {
            match answer {
                Ok(status) => all.nodes.push(status),
                Err(error) => all.missing.push(Missing::new(peer, Some(error.to_string()))),
            }
        }
        all.nodes[1..].sort_by(|one, other| one.name.cmp(&other.name));
        all
    }
}

fn problems(status: &Status) -> Vec<String> {
    let mut problems = Vec::new();
    for stuck in &status.staging.stuck {
        problems.push(format!("{} {}: {}", if stuck.is_lost { "LOST" } else { "STUCK" }, stuck.object, stuck.cause));
    }
    for rule in &status.staging.rules {
        problems
            .extend(rule.reason.iter().map(|reason| format!("SLOW rule {}: writes go through: {reason}", rule.prefix)));
    }
    problems.extend(status.failing_notes.iter().map(|failing| format!("NOTES {failing}")));
    for dir in &status.cache.disks_set_aside {
        problems.push(format!("DISK {dir} hangs or fails, and is set aside"));
    }
    for peer in status.peers.iter().flat_map(|peers| &peers.missing) {
        problems.push(format!("DOWN {} at {}: {}", peer.name, peer.address, peer.cause));
    }
    for peer in status.peers.iter().flat_map(|peers| &peers.to_upgrade) {
        problems.push(format!("OLD {} at {}: {}", peer.name, peer.address, peer.cause));
    }
    problems.extend(status.config.error.iter().map(|error| format!("CONFIG the old settings stay: {error}")));
    if !status.config.needs_restart.is_empty() {
        let keys: Vec<_> = status.config.needs_restart.iter().map(String::as_str).collect();
        problems.push(format!("CONFIG a restart is needed for {}", keys.join(", ")));
    }
    problems
}

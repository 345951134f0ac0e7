//! A running node: its start, its reloads and its stop.

pub mod access_relay;
pub mod interim;
pub mod kubernetes;
pub mod membership;
pub mod ports;
pub mod reload;
pub mod signals;
pub mod successor;
pub mod systemd;
pub mod take_over;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::Signal;

use crate::access::Access;
use crate::api::admin_port::Admin;
use crate::api::borrowers::Borrowers;
use crate::api::{Proxy, access_log, hand_in};
use crate::auth::Keyring;
use crate::cache::Cache;
use crate::cluster::{Cluster, Settings};
use crate::config::Config;
use crate::disk::{Engine, folder};
use crate::fetch::Sources;
use crate::listing::Listings;
use crate::live::live;
use crate::metadata::invalidation::InvalidationLog;
use crate::metadata::{Audience, Metadata};
use crate::net::{Listener, memory_budget, tls};
use crate::node::interim::{Interim, InterimAdmin, InterimProxy};
use crate::node::kubernetes::OwnNode;
use crate::node::membership::{Membership, PeerSocket};
use crate::node::ports::Ports;
use crate::node::successor::has_successor;
use crate::origin::Origins;
use crate::read::Reader;
use crate::read::prefix_prefetch::PrefixPrefetcher;
use crate::staging::Staging;
use crate::staging::migrate::precache::Precacher;
use crate::telemetry::metrics;
use crate::write::Writer;

/// On the S3 port, and again on the peer port.
const MAX_CONNECTIONS: usize = 32_768;
const MAX_ADMIN_CONNECTIONS: usize = 256;
const MAX_OPEN_BLOCK_FILES: usize = 65_536;
/// Most scans end in this time. During a longer one the node serves, but caches nothing new.
const SCAN_WAIT: Duration = Duration::from_secs(1);
const UPKEEP_PERIOD: Duration = Duration::from_secs(60);
/// The most that a successor's clients wait for this process's last requests.
const HAND_OVER_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Unless a successor is already waiting.
    ForGood,
    /// Another process will start on the same folders, and carry on with the moves.
    ToRestart,
}

pub struct Node {
    s3: Listener,
    admin: Listener,

    proxy: Arc<Proxy>,
    node_watcher: Option<kubernetes::Watcher>,
    state_dir: std::path::PathBuf,
    membership: Membership,
    grace: Duration,
    reloader: reload::Reloader,
    _hand_ins: Option<tokio_util::task::AbortOnDropHandle<()>>,
    _upkeep: tokio_util::task::AbortOnDropHandle<()>,
    _state_lock: folder::Lock,
}

impl Node {
    /// Returns once the node answers on both ports.
    pub async fn start(config: Config, ports: Ports) -> anyhow::Result<Self> {
        Self::start_as(config, ports, None).await
    }

    async fn start_as(config: Config, ports: Ports, interim: Option<Interim>) -> anyhow::Result<Self> {
        let max_files = raise_open_file_limit();
        let client_memory = memory_budget::size();
        tracing::debug!(max_files, client_memory, "limits");
        let (s3_socket, admin_socket) = ports.open(&config)?;
        let origins = Arc::new(Origins::new(&config).await?);
        ports::refuse_own_address(&origins, [s3_socket.local_addr()?, admin_socket.local_addr()?]).await?;
        let tls = config.tls.as_ref().map(tls::acceptor).transpose()?;
        let own_node = if interim.is_none() { OwnNode::find(&config.kubernetes).await? } else { None };
        let cluster_table = config.cluster.as_ref().map(toml::Spanned::get_ref);
        let cluster_settings = Settings::read(cluster_table)?.or_zone(own_node.as_ref().and_then(OwnNode::zone));
        let peer_socket = cluster_table.map(PeerSocket::bind).transpose()?;
        let state_lock = folder::lock(&config.state_dir, "state_dir")?;
        let keyring = Arc::new(Keyring::new(&config, &origins)?);
        let engine = Engine::choose(config.cache.io)?;
        // Lost metadata costs a round trip to the origin; a small object lost from memory, three system calls.
        let for_metadata = config.cache.memory.0 / 4 * 3;
        let (for_blocks, block_files) =
            (config.cache.memory.0 - for_metadata, (max_files / 4).min(MAX_OPEN_BLOCK_FILES));
        let cache = Cache::open(&config.cache, &config.state_dir, &engine, for_blocks, block_files)?;
        let _ = tokio::time::timeout(SCAN_WAIT, cache.scanned()).await;
        let cluster = Cluster::new(cluster_settings, cache.working_capacity());
        let rules = live(config.rules.clone());
        let listings = Listings::open(&config.state_dir, config.cache.memory.0 / 4, &cache, &cluster, &rules);
        let audience = match &interim {
            Some(interim) => Audience::Successor(interim.changes.clone()),
            None if cluster_table.is_some() => Audience::Peers(cluster.clone(), InvalidationLog::new(&listings)),
            None => Audience::Nobody,
        };
        let metadata = Metadata::new(for_metadata, &cache, listings, &config.state_dir, audience);
        metadata.announce_unsent();
        let precacher = Precacher {
            cache: cache.clone(),
            metadata: metadata.clone(),
            cluster: cluster.clone(),
            rules: rules.clone(),
        };
        let staging = Staging::start(&config, &origins, &rules, precacher, &engine).await?;
        let node_watcher = own_node.map(|node| node.watch(staging.clone()));
        // An interim node follows no rules, but its reads are uses too.
        let noted = interim.as_ref().map_or(&config.rules, |interim| &interim.rules);
        let access = Access::start(noted, &config.state_dir, &cluster.info().name, &origins).await?;
        engine.announce();
        let (flights, sequential_reads, popularity) = Default::default();
        let sources =
            Arc::new(Sources { cache, metadata, cluster, rules, access, flights, sequential_reads, popularity });
        let proxy = Arc::new(Proxy {
            reader: Reader { sources: sources.clone(), staging: staging.clone(), lends: false },
            prefetcher: PrefixPrefetcher::new(&sources, &staging),
            writer: Writer { origins: origins.clone(), keyring: keyring.clone(), staging: staging.clone() },
            keyring: keyring.clone(),
            origins,
            sources,
            staging,
            domains: config.domains,
            started: std::time::Instant::now(),
            reload_status: Default::default(),
        });
        let peer_tls = peer_socket.as_ref().and_then(|socket| socket.tls.clone());
        let reloader = reload::Reloader { proxy: proxy.clone(), tls: tls.clone(), peer_tls, at_start: config.digests };
        access_log::switch(config.log.access);
        metrics::CONFIG_IS_CURRENT.set(1);
        let membership = Membership::start(peer_socket, &proxy, MAX_CONNECTIONS.min(max_files / 6)).await?;
        let s3_address = s3_socket.local_addr()?;
        let listen = |path: std::path::PathBuf| {
            hand_in::listen(&path, s3_address, proxy.clone(), Borrowers::new(max_files, &proxy.sources.cache))
        };
        let _hand_ins = config.socket.map(listen).transpose()?;
        // A connection may hold a second descriptor, for the origin or a block.
        let (max_connections, is_interim) = (MAX_CONNECTIONS.min(max_files / 3), interim.is_some());
        let s3 = match interim {
            None => Listener::start(s3_socket, tls, max_connections, proxy.clone()),
            Some(interim) => {
                Listener::start(s3_socket, tls, max_connections, Arc::new(InterimProxy(interim, proxy.clone())))
            }
        }?;
        let admin = Admin { s3_closing: s3.closing(), proxy: proxy.clone() };
        let max_connections = MAX_ADMIN_CONNECTIONS.min(max_files / 16);
        let admin = match is_interim {
            false => Listener::start(admin_socket, None, max_connections, Arc::new(admin)),
            true => Listener::start(admin_socket, None, max_connections, Arc::new(InterimAdmin(admin))),
        }?;
        let upkeep = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                keyring.forget_expired();
                tokio::time::sleep(UPKEEP_PERIOD).await;
            }
        }));
        let node = Self {
            s3,
            admin,
            proxy,
            node_watcher: node_watcher.map(kubernetes::Watcher::admitting_jobs),
            state_dir: config.state_dir,
            membership,
            grace: config.shutdown_grace.0,
            reloader,
            _hand_ins,
            _upkeep: upkeep,
            _state_lock: state_lock,
        };
        let cluster = node.membership.address().map(tracing::field::display);
        tracing::info!(listen = %node.listen_addr(), admin = %node.admin.address, cluster, "serving");
        Ok(node)
    }

    /// Never ends. It reloads on the signal, and with `watches` also when what `load` gives has changed.
    pub async fn keep_reloading(&self, load: reload::Load, watches: bool, signal: Signal) {
        self.reloader.clone().run(load, watches, signal).await;
    }

    pub fn listen_addr(&self) -> SocketAddr {
        self.s3.address
    }

    /// How many nodes share their caches now, this one included.
    pub fn pool_size(&self) -> usize {
        self.proxy.sources.cluster.view().pool.len()
    }

    /// Takes no new requests, and gives those in flight and the pending writes `shutdown_grace` to finish. Writes
    /// that are on this disk alone get for as long as they make progress, and it fails if any is left.
    pub async fn shutdown(self, stop: Stop) -> anyhow::Result<()> {
        let hands_over = stop == Stop::ToRestart || has_successor(&self.state_dir).await;
        let grace = if hands_over { self.grace.min(HAND_OVER_GRACE) } else { self.grace };
        let deadline = tokio::time::Instant::now() + grace;
        if !hands_over {
            self.proxy.staging.stop_staging();
        }
        if tokio::time::timeout_at(deadline, self.s3.close()).await.is_err() {
            tracing::warn!("requests were still running after {grace:?}, and are cut off");
        }
        self.proxy.sources.access.close().await;
        let mut left = Vec::new();
        if !hands_over {
            let _ = tokio::time::timeout_at(deadline, self.proxy.staging.flush_own()).await;
            let mut reports = std::pin::pin!(self.proxy.staging.flush_only_copies());
            while let Some(report) = reports.next().await {
                systemd::notify("EXTEND_TIMEOUT_USEC=60000000");
                left = report.failures;
            }
        }
        self.proxy.staging.close();
        if let writes @ 1.. = self.proxy.staging.status().pending_writes {
            tracing::warn!(writes, "staged writes have not moved; they stay in their stage, so keep state_dir");
        }
        self.membership.leave().await;
        if let Some(watcher) = self.node_watcher {
            watcher.finish().await;
        }
        self.proxy.sources.cache.close().await;
        access_log::drain().await;
        self.admin.closing().cancel();
        anyhow::ensure!(
            left.is_empty(),
            "keep {}, and start nearside on it again:\n{}",
            self.state_dir.display(),
            left.join("\n")
        );
        Ok(())
    }

    pub fn staging(&self) -> Arc<Staging> {
        self.proxy.staging.clone()
    }
}

fn raise_open_file_limit() -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as usize
}

//! A node's part in its cluster: the peer port, and the work in the background.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::api::Proxy;
use crate::api::peer_port::PeerPort;
use crate::config;
use crate::fetch::{Sources, rebalance};
use crate::live::live;
use crate::net::Listener;
use crate::net::tls::{self, ReloadableTls};
use crate::node::{access_relay, ports};

/// How long a start waits to discover its peers. A node that knows none takes every block for its own.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a node that stops waits for its last invalidations to be sent, and then for its peers' reads.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
const PIN_SAVING_PERIOD: Duration = Duration::from_secs(60);

pub struct PeerSocket {
    socket: TcpListener,
    /// For certificates.
    pub tls: Option<ReloadableTls>,
}

impl PeerSocket {
    pub fn bind(table: &config::Cluster) -> anyhow::Result<Self> {
        let address = table.listen.0;
        let socket = ports::bind(address).with_context(|| format!("cannot listen on {address} (cluster)"))?;
        Ok(Self { socket, tls: tls::acceptor_for_peers(table)? })
    }
}

/// The node's part in the cluster, while it runs.
pub struct Membership {
    listener: Option<Listener>,
    proxy: Arc<Proxy>,
    _upkeep: AbortOnDropHandle<()>,
}

impl Membership {
    /// Answers on the peer port, if there is one, and discovers the peers.
    pub async fn start(socket: Option<PeerSocket>, proxy: &Arc<Proxy>, max_connections: usize) -> anyhow::Result<Self> {
        let cluster = &proxy.sources.cluster;
        let listener =
            socket.zip(cluster.peer_settings().cloned()).map(|(PeerSocket { socket, tls }, peer_settings)| {
                let tls = tls.unwrap_or_else(|| live(peer_settings.keyed.acceptor.clone()));
                Listener::start(
                    socket,
                    Some(tls),
                    max_connections,
                    Arc::new(PeerPort { proxy: proxy.clone(), peer_settings }),
                )
            });
        let listener = listener.transpose()?;
        let upkeep = AbortOnDropHandle::new(tokio::spawn(run_in_background(proxy.sources.clone())));
        let _ = timeout(DISCOVERY_TIMEOUT, cluster.discovered()).await;
        Ok(Self { listener, proxy: proxy.clone(), _upkeep: upkeep })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.listener.as_ref().map(|listener| listener.address)
    }

    /// To be called last, so that peers can reach what this node holds for as long as it runs.
    pub async fn leave(&self) {
        let Sources { metadata, cache, .. } = &*self.proxy.sources;
        let _ = timeout(LEAVE_TIMEOUT, access_relay::relay(&self.proxy.sources)).await;
        let _ = timeout(LEAVE_TIMEOUT, async {
            tokio::join!(metadata.flush(), metadata.listings.save(), cache.save_pins())
        })
        .await;
        metadata.save_ledger().await;
        if let Some(listener) = &self.listener {
            let _ = timeout(LEAVE_TIMEOUT, listener.close()).await;
        }
    }
}

/// Never ends.
async fn run_in_background(sources: Arc<Sources>) {
    let Sources { cluster, cache, metadata, .. } = &*sources;
    // For the pins of a warm that was broken off.
    let saving = async {
        loop {
            tokio::time::sleep(PIN_SAVING_PERIOD).await;
            if let Err(error) = cache.save_pins().await {
                tracing::warn!(%error, "cannot save the pins");
            }
        }
    };
    let balancing = async {
        if cluster.peer_settings().is_some() {
            rebalance::keep_balanced(cluster, cache).await;
        }
    };
    tokio::join!(
        cluster.run(),
        metadata.keep_invalidating(),
        metadata.listings.run(),
        metadata.keep_ledger(),
        balancing,
        saving,
        access_relay::keep_relaying(&sources)
    );
}

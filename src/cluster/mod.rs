//! The other nodes: who they are, which owns a block, and calls to them. A node without `[cluster]` is a pool of one.

pub mod dial;
pub mod keyed_tls;
pub mod membership;
pub mod node_info;
pub mod peer;
pub mod placement;
pub mod rpc;
pub mod secret;
pub mod settings;
pub mod survey;
pub mod view;

use std::sync::Arc;

use crate::cluster::membership::Members;
use crate::cluster::node_info::NodeInfo;
use crate::cluster::view::Route;
use crate::config;

pub use peer::{MAX_CALLS_AT_ONCE, OLD_PEER, Peer, PeerError, call_each};
pub use secret::{ADMIN_PROOF, Binding, ClusterSecret, Mode, Release};
pub use settings::{PeerSettings, Settings, tls_connector};
pub use view::View;

pub struct Cluster {
    members: Members,
    peer_settings: Option<Arc<PeerSettings>>,
}

impl Cluster {
    /// `cache_bytes` is this node's weight in the placement.
    pub fn new(Settings { name, zone, peer_settings }: Settings, cache_bytes: u64) -> Arc<Self> {
        Arc::new(Self { members: Members::new(NodeInfo::new(name, zone, cache_bytes)), peer_settings })
    }

    /// Finds the peers and sends them heartbeats. It never ends for a node that has any.
    pub async fn run(&self) {
        let Some(peer_settings) = &self.peer_settings else { return self.members.discovered.cancel() };
        tokio::join!(self.members.keep_looking_up(peer_settings), self.members.keep_heartbeating());
    }

    /// Completes once every peer of the first look-up has had a heartbeat.
    pub async fn discovered(&self) {
        self.members.discovered.cancelled().await;
    }

    pub fn is_discovered(&self) -> bool {
        self.members.discovered.is_cancelled()
    }

    pub fn set_cache_bytes(&self, cache_bytes: u64) {
        self.members.set_cache_bytes(cache_bytes);
    }

    /// Connections that are open stay so.
    pub fn set_peers(&self, peers: &[config::PeerEntry], tls: Option<tokio_rustls::TlsConnector>) {
        let Some(peer_settings) = &self.peer_settings else { return };
        if **peer_settings.entries.load() != peers {
            peer_settings.entries.store(Arc::new(peers.to_vec()));
        }
        if let Some((current, new)) = peer_settings.tls.as_ref().zip(tls) {
            current.store(Arc::new(new));
        }
    }

    pub fn peer_settings(&self) -> Option<&Arc<PeerSettings>> {
        self.peer_settings.as_ref()
    }

    pub fn secret(&self) -> Option<&ClusterSecret> {
        self.peer_settings.as_ref().map(|peer_settings| &peer_settings.secret)
    }

    pub fn info(&self) -> Arc<NodeInfo> {
        self.members.local.info()
    }

    pub fn view(&self) -> Arc<View> {
        self.members.view()
    }

    /// `place` is a `BlockKey::place`. `None` if that block is this node's own.
    pub fn route(&self, place: u64) -> Option<Route> {
        self.peer_settings.as_ref().and_then(|_| self.view().route(place))
    }

    pub fn answer_heartbeat(&self, info: &NodeInfo, release: Release) -> NodeInfo {
        self.members.note_heartbeat(info);
        self.info().for_release(release)
    }
}

//! Finding the other nodes, and keeping what is known of them up to date.
//!
//! Nobody polls everybody. A node sends a heartbeat to each new address, and then only when it has a reason: a call is
//! kept waiting, a reply shows new `NodeInfo`, the peer is down, or the peer's own heartbeat shows a change. Besides,
//! it sends one heartbeat a second, round-robin.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::cluster::dial::Dialler;
use crate::cluster::node_info::{LocalNode, NodeInfo};
use crate::cluster::peer::Peer;
use crate::cluster::settings::PeerSettings;
use crate::cluster::view::View;
use crate::config::cluster::PeerEntry;
use crate::net::connect::resolve;

const TICK: Duration = Duration::from_millis(50);
const ROUND_STEP: Duration = Duration::from_secs(1);
const LOOKUP_PERIOD: Duration = Duration::from_secs(10);
/// The least time between two look-ups, however many unknown nodes call this one.
const LOOKUP_PAUSE: Duration = Duration::from_secs(1);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEARTBEATS_AT_ONCE: usize = 128;
const MAX_PEERS: usize = 16_384;

pub struct Members {
    pub local: Arc<LocalNode>,
    /// With the generation that it was made in. Its lock is taken before any on the peers or on their health.
    view: Mutex<Option<(u64, Arc<View>)>>,
    /// Cancelled once every address of the first look-up has had a heartbeat.
    pub discovered: CancellationToken,
    peers: RwLock<BTreeMap<SocketAddr, Arc<Peer>>>,
    has_looked_up: AtomicBool,
    saw_unknown_node: AtomicBool,
}

impl Members {
    pub fn new(info: NodeInfo) -> Self {
        Self {
            local: LocalNode::new(info),
            view: Mutex::default(),
            discovered: CancellationToken::new(),
            peers: RwLock::default(),
            has_looked_up: false.into(),
            saw_unknown_node: false.into(),
        }
    }

    fn all(&self) -> Vec<Arc<Peer>> {
        self.peers.read().values().cloned().collect()
    }

    pub fn view(&self) -> Arc<View> {
        let mut cached = self.view.lock();
        let generation = self.local.generation();
        cached.take_if(|(made_in, _)| *made_in != generation);
        cached.get_or_insert_with(|| (generation, Arc::new(View::new(self.local.info(), self.all())))).1.clone()
    }

    /// Tells the others when this node's weight changes.
    pub fn set_cache_bytes(&self, cache_bytes: u64) {
        let info = self.local.info();
        if info.cache_bytes != cache_bytes {
            self.local.set_info(NodeInfo { cache_bytes, ..NodeInfo::clone(&info) });
            self.all().iter().for_each(|peer| peer.heartbeat_soon());
        }
    }

    /// A node's info is believed only from an address that this node has dialled, so a heartbeat just prompts one in
    /// return.
    pub fn note_heartbeat(&self, info: &NodeInfo) {
        if info.instance == self.local.info().instance {
            return;
        }
        let mut is_known = false;
        for peer in self.peers.read().values() {
            let health = peer.health();
            if let Some(known) = health.info.filter(|known| known.name == info.name) {
                is_known |= known.instance == info.instance;
                if *known != *info || health.failure.is_some() {
                    peer.heartbeat_soon();
                }
            }
        }
        self.saw_unknown_node.fetch_or(!is_known, Relaxed);
    }

    pub async fn keep_heartbeating(&self) {
        let mut heartbeats = JoinSet::new();
        let (mut next, mut stepped_at) = (fastrand::usize(..MAX_PEERS), Instant::now());
        loop {
            let (has_looked_up, peers) = (self.has_looked_up.load(Relaxed), self.all());
            if stepped_at.elapsed() >= ROUND_STEP && !peers.is_empty() {
                (next, stepped_at) = ((next + 1) % peers.len(), Instant::now());
                peers[next].heartbeat_soon();
            }
            let now = Instant::now();
            for peer in peers.into_iter().filter(|peer| peer.take_due(now)) {
                if heartbeats.len() >= MAX_HEARTBEATS_AT_ONCE {
                    heartbeats.join_next().await;
                }
                heartbeats.spawn(async move { peer.heartbeat().await });
            }
            while heartbeats.try_join_next().is_some() {}
            if has_looked_up && heartbeats.is_empty() {
                self.discovered.cancel();
            }
            tokio::time::sleep(TICK).await;
        }
    }

    pub async fn keep_looking_up(&self, peer_settings: &Arc<PeerSettings>) {
        let (mut entries, mut listed) = (Arc::default(), Vec::new());
        loop {
            let is_new_list = !Arc::ptr_eq(&entries, &peer_settings.entries.load());
            if is_new_list {
                entries = peer_settings.entries.load_full();
                listed = vec![Ok(Vec::new()); entries.len()];
            }
            let saw_unknown_node = self.saw_unknown_node.swap(false, Relaxed);
            let found = join_all(entries.iter().map(look_up)).await;
            for ((entry, found), listed) in entries.iter().zip(found).zip(&mut listed) {
                if let (Err(cause), Ok(_)) = (&found, &listed) {
                    tracing::warn!(%entry, cause, "cannot look up peers; those that answer are kept");
                }
                *listed = found;
            }
            self.follow(peer_settings, &entries, &listed, is_new_list);
            self.has_looked_up.store(true, Relaxed);
            if saw_unknown_node {
                self.all().iter().filter(|peer| peer.check_up().is_err()).for_each(|peer| peer.heartbeat_soon());
            }
            let looked_up = Instant::now();
            while looked_up.elapsed() < if self.saw_unknown_node.load(Relaxed) { LOOKUP_PAUSE } else { LOOKUP_PERIOD }
                && Arc::ptr_eq(&entries, &peer_settings.entries.load())
            {
                tokio::time::sleep(TICK).await;
            }
        }
    }

    /// An address that is no longer listed stays for as long as it answers: a pod leaves DNS before it has stopped.
    /// One that the operator has taken off the list goes at once.
    fn follow(
        &self,
        peer_settings: &Arc<PeerSettings>,
        entries: &[PeerEntry],
        listed: &[Result<Vec<SocketAddr>, String>],
        is_new_list: bool,
    ) {
        let mut peers = self.peers.write();
        let mut unlisted = std::mem::take(&mut *peers);
        let (mut has_changed, count) = (false, listed.iter().flatten().map(Vec::len).sum());
        for (entry, addresses) in entries.iter().zip(listed) {
            for &address in addresses.iter().flatten() {
                if let Some(peer) = unlisted.remove(&address) {
                    peers.insert(address, peer);
                } else if !peers.contains_key(&address) && peers.len() < MAX_PEERS {
                    peers.insert(address, Peer::new(Dialler::new(peer_settings, entry, address), &self.local, count));
                    has_changed = true;
                }
            }
        }
        // If DNS is out, leaving a name unanswered says nothing about its nodes.
        let is_whole = listed.iter().all(Result::is_ok);
        for (address, peer) in unlisted {
            if is_whole && (is_new_list || peer.check_up().is_err()) {
                has_changed = true;
                continue;
            }
            if is_whole {
                peer.heartbeat_soon();
            }
            peers.insert(address, peer);
        }
        drop(peers);
        if has_changed {
            self.local.note_change();
        }
    }
}

pub async fn look_up(entry: &PeerEntry) -> Result<Vec<SocketAddr>, String> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, resolve(&entry.host)).await.map_err(|_| "no answer in time")?;
    let addresses = found.map_err(|error| error.to_string())?;
    Ok(addresses.into_iter().map(|address| SocketAddr::new(address.ip(), entry.port)).collect())
}

//! One check of every peer from outside a running node, for `nearside doctor`.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use crate::cluster::dial::{Dialler, is_other_release};
use crate::cluster::membership::{Members, look_up};
use crate::cluster::node_info::NodeInfo;
use crate::cluster::peer::{MAX_CALLS_AT_ONCE, Peer};
use crate::cluster::secret::Release;
use crate::cluster::settings::Settings;

const HEARTBEATS: usize = 3;

pub enum PeerStatus {
    Up {
        info: NodeInfo,
        release: Release,
        handshake: Duration,
    },
    /// Something answers there, but not as a member of this cluster.
    Stranger(String),
    Silent(String),
}

#[derive(Default)]
pub struct Survey {
    /// Entries of `peers` that gave no address, and why.
    pub unresolved: Vec<(String, String)>,
    pub peers: Vec<(SocketAddr, PeerStatus)>,
}

pub async fn survey(settings: Settings) -> Survey {
    let (mut survey, mut diallers) = (Survey::default(), Vec::<Dialler>::new());
    let Some(peer_settings) = settings.peer_settings else { return survey };
    for entry in peer_settings.entries.load_full().iter() {
        match look_up(entry).await {
            Ok(addresses) => {
                diallers.extend(addresses.into_iter().map(|address| Dialler::new(&peer_settings, entry, address)))
            }
            Err(cause) => survey.unresolved.push((entry.to_string(), cause)),
        }
    }
    diallers.sort_by_key(|dialler| dialler.address);
    diallers.dedup_by_key(|dialler| dialler.address);
    // A node believes no info that it is merely shown, so this one changes nobody's placement.
    let members = Members::new(NodeInfo::new(settings.name, settings.zone, 0));
    let probes: Vec<_> =
        diallers.into_iter().map(|dialler| async { (dialler.address, probe(dialler, &members).await) }).collect();
    survey.peers = stream::iter(probes).buffered(MAX_CALLS_AT_ONCE).collect().await;
    survey
}

async fn probe(mut dialler: Dialler, members: &Members) -> PeerStatus {
    let began = Instant::now();
    let handshake = match tower_service::Service::call(&mut dialler, http::Uri::default()).await {
        Ok(_) => began.elapsed(),
        Err(error) if is_other_release(&error) => began.elapsed(),
        // The system's own "permission denied" is a firewall's.
        Err(error)
            if error.raw_os_error().is_none()
                && matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData) =>
        {
            return PeerStatus::Stranger(error.to_string());
        }
        Err(error) => return PeerStatus::Silent(error.to_string()),
    };
    let peer = Peer::new(dialler, &members.local, 1);
    for _ in 0..HEARTBEATS {
        peer.heartbeat().await;
        if let Some(info) = peer.health().info {
            return PeerStatus::Up { info: NodeInfo::clone(&info), release: peer.health().release, handshake };
        }
    }
    PeerStatus::Silent(peer.health().failure.unwrap_or_default())
}

//! `serve --take-over`: serving beside the process that still holds the folders, and taking them when it has gone.
//!
//! The interim node is a whole node with no cache, rules or peers. It shares its sockets with the real node, which
//! starts once the folders are free.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::{mpsc, watch};

use crate::api::Proxy;
use crate::auth::sessions::SESSIONS_FOLDER;
use crate::config::Config;
use crate::disk::folder;
use crate::metadata::change::Change;
use crate::node::interim::Interim;
use crate::node::ports::Ports;
use crate::node::successor::{SUCCESSOR, are_folders_held};
use crate::node::{Node, Stop};

const POLL_PERIOD: Duration = Duration::from_millis(50);
/// Beyond these, the old blocks of what is written through the interim node stay until they are displaced.
const MAX_CHANGES_KEPT: usize = 1 << 18;

pub struct InterimNode {
    node: Node,
    config: Config,
    ports: Ports,
    real: watch::Sender<Option<Arc<Proxy>>>,
    /// The writes through the interim node, whose old blocks the real node and its peers hold.
    changes: mpsc::Receiver<Change>,
    successor_lock: folder::Lock,
    own_state: tempfile::TempDir,
}

impl InterimNode {
    /// `copy` is `config` once more, to be cut down.
    pub async fn start(mut config: Config, mut copy: Config, ports: Ports) -> anyhow::Result<Self> {
        let (ports, own_ports) = ports.share(&mut config)?;
        let successor = config.state_dir.join(SUCCESSOR);
        let successor_lock = folder::lock(&successor, "successor's folder")?;
        let own_state = with_shared_keys(&successor, &config.state_dir)
            .with_context(|| format!("cannot write to {}", successor.display()))?;
        (copy.listen, copy.admin, copy.state_dir) = (config.listen, config.admin, own_state.path().to_owned());
        (copy.cache.dirs, copy.socket, copy.cluster) = (Vec::new(), None, None);
        let (real, awaited) = watch::channel(None);
        let (sender, changes) = mpsc::channel(MAX_CHANGES_KEPT);
        let interim = Interim { rules: std::mem::take(&mut copy.rules), changes: sender, real: awaited };
        tracing::info!("another nearside holds the folders; serving from the origin until it has gone");
        let node = Node::start_as(copy, own_ports, Some(interim)).await?;
        Ok(Self { node, config, ports, real, changes, successor_lock, own_state })
    }

    pub async fn await_folders(&self) {
        while are_folders_held(&self.config).await {
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }

    /// Starts the real node. Requests that the interim node has begun run to their end, however long they take.
    pub async fn take_over(self) -> anyhow::Result<Node> {
        let Self { node: interim, config, ports, real, mut changes, successor_lock, own_state } = self;
        let node = Node::start(config, ports).await?;
        drop(successor_lock);
        let metadata = node.proxy.sources.metadata.clone();
        metadata.announce(&std::iter::from_fn(|| changes.try_recv().ok()).collect::<Vec<_>>());
        tokio::spawn(async move {
            while let Some(change) = changes.recv().await {
                metadata.announce(&[change]);
            }
        });
        real.send_replace(Some(node.proxy.clone()));
        interim.admin.closing().cancel();
        node.s3.await_at_close(async move {
            interim.s3.close().await;
            let _ = interim.shutdown(Stop::ForGood).await;
            drop(own_state);
        });
        tracing::info!("took over the folders");
        Ok(node)
    }

    pub async fn shutdown(self) -> anyhow::Result<()> {
        // First, so that an old process that stops now flushes its writes itself.
        drop((self.successor_lock, self.real, self.ports));
        self.node.shutdown(Stop::ForGood).await
    }
}

/// A state folder for the interim node, in which callers' temporary keys are those of `state_dir`.
fn with_shared_keys(parent: &Path, state_dir: &Path) -> std::io::Result<tempfile::TempDir> {
    let (own, keys) = (tempfile::tempdir_in(parent)?, state_dir.join(SESSIONS_FOLDER));
    folder::create(&keys)?;
    std::os::unix::fs::symlink(keys.canonicalize()?, own.path().join(SESSIONS_FOLDER))?;
    Ok(own)
}

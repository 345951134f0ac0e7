//! Starts the demo's buckets and nodes.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::config::Config;
use crate::demo::bucket::access::{Keys, User};
use crate::demo::bucket::{DEFAULT_REGION, Store};
use crate::demo::link::Link;
use crate::demo::server::Server;
use crate::node::Node;

pub const ROUND_TRIP: Duration = Duration::from_millis(60);
pub const LINK_BYTES_PER_S: u64 = 40_000_000;

/// An empty store behind a slow link.
pub struct FarStore {
    pub store: Store,
    pub link: Link,
    _server: Server,
}

impl FarStore {
    pub async fn start(admin: &Keys) -> Result<Self> {
        let store = Store::default();
        store.set_user(User::admin(admin));
        let served = store.clone();
        let server = Server::start(move |socket| served.clone().serve(socket)).await;
        let server = server.context("cannot start the embedded bucket")?;
        Ok(Self { store, link: Link::start(server.addr(), ROUND_TRIP, LINK_BYTES_PER_S).await?, _server: server })
    }
}

/// `settings` has the node's addresses, and may end with tables. Its folders lie in `folder`.
///
/// Listing an identity, and giving the node its own keys, keeps it away from the user's own AWS credentials.
pub async fn start_node(folder: &Path, origin: SocketAddr, keys: &Keys, settings: &str) -> Result<Node> {
    let Keys { access_key, secret_key, .. } = keys;
    let text = format!(
        r#"
        state_dir = "state"
        {settings}

        [cache]
        dirs = ["cache"]
        size = "1GiB"

        [[origin]]
        endpoint = "http://{origin}"
        region = "{DEFAULT_REGION}"

        [[identity]]
        access_key = "{access_key}"
        secret_key = "{secret_key}"
        "#
    );
    let mut config = Config::parse(&text, &folder.join("demo.toml"))?;
    config.origins[0].get_mut().own_keys = Some((access_key.clone(), secret_key.parse().map_err(anyhow::Error::msg)?));
    Node::start(config, Default::default()).await
}

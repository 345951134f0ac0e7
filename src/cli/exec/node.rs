//! Reaching the node: making sure that it is the node, handing it keys, and giving the job an address for it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::StatusCode;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, SetOnce};

use crate::api::hand_in::{self, DEFAULT_PORT, DEFAULT_SOCKET};
use crate::auth::document;
use crate::cli::exec::channel::{Answer, Channel};
use crate::cli::exec::trust::is_own_user;
use crate::config::{Address, Endpoint};
use crate::net::connect::{self, connector};
use crate::s3::{Credentials, xml};

pub const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The node may have to ask its origins.
const HAND_IN_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_CONNECTIONS: usize = 4096;
const RELAY_BUFFER_BYTES: usize = 128 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub enum NodeError {
    /// Something that the user must put right.
    Refused(anyhow::Error),
    /// The node cannot serve this job, but the origin may.
    Unavailable(anyhow::Error),
    /// The node could not ask the origin about the keys.
    OriginSilent(anyhow::Error),
}

impl From<anyhow::Error> for NodeError {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused(error)
    }
}

pub struct Node {
    pub(super) s3: Channel,
    /// Where keys go, if not to `s3`.
    pub(super) socket: Option<Channel>,
    /// Whom the node ran as at the start, if the kernel knows.
    pub(super) user: Option<u32>,
    /// The user whose program has taken the port since then.
    pub(super) stranger: SetOnce<u32>,
}

impl Node {
    pub async fn find(
        endpoint: &Endpoint,
        socket: Option<&Path>,
        ca_file: Option<&Path>,
    ) -> Result<Arc<Self>, NodeError> {
        let s3 = match endpoint.tls {
            true => Channel::Tls(endpoint.clone(), Box::new(connector(ca_file, true)?)),
            false => Channel::Plain(resolve(endpoint).await.map_err(NodeError::Unavailable)?),
        };
        let port = probe(&s3).await?;
        let default = Channel::Socket(DEFAULT_SOCKET.into());
        // Both ends must agree on loopback: a relay on either host makes a connection look like it to that end.
        let takes_keys = port.status == StatusCode::NO_CONTENT;
        let socket = match (socket, &s3) {
            (Some(named), _) => Some(Channel::Socket(named.to_owned())),
            (None, Channel::Tls(..)) if takes_keys => None,
            (None, Channel::Plain(address))
                if takes_keys && is_loopback(address) && port.user.is_some_and(is_own_user) =>
            {
                // The host's socket may be another node's.
                let is_usual = address.port() == DEFAULT_PORT && Path::new(DEFAULT_SOCKET).exists();
                (is_usual && check_same_node(&default, *address, &port).await.is_ok()).then_some(default)
            }
            (None, _) => Some(default),
        };
        let node = Self { s3, socket, user: port.user, stranger: SetOnce::new() };
        node.check_listener(&port).await?;
        Ok(Arc::new(node))
    }

    /// The job's data and session token go to the port even if its keys do not. TLS has shown who listens there; for
    /// another host or network namespace without it, there is only the network's word.
    async fn check_listener(&self, port: &Answer) -> Result<(), NodeError> {
        let Channel::Plain(address) = self.s3 else { return Ok(()) };
        if port.user.map_or(!is_loopback(&address), is_own_user) {
            return Ok(());
        }
        let checked = match &self.socket {
            Some(socket) => check_same_node(socket, address, port).await,
            None => Err(anyhow!("the node ran as root or as the job's user")),
        };
        let user = port.user.map_or("an unknown user".to_owned(), |uid| format!("user {uid}"));
        let doubt = format!("the program at {} belongs to {user}, and is not shown to be the node", self.s3);
        checked.context(doubt).map_err(NodeError::Unavailable)
    }

    pub async fn hand_in(&self, keys: &Credentials) -> Result<(), NodeError> {
        let channel = self.socket.as_ref().unwrap_or(&self.s3);
        let answer = channel.post(document::write(keys, keys.expires).into(), HAND_IN_TIMEOUT).await;
        let Answer { status, body: reply, .. } = answer.map_err(NodeError::Unavailable)?;
        let cause = || {
            let message = xml::text(&reply, "Message").unwrap_or_else(|| status.to_string());
            anyhow!(
                "the node did not take the job's keys: {}",
                message.trim_start_matches("nearside: ").trim_end_matches('.')
            )
        };
        match status {
            StatusCode::NO_CONTENT => Ok(()),
            StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN => Err(NodeError::Refused(cause())),
            StatusCode::SERVICE_UNAVAILABLE => Err(NodeError::OriginSilent(cause())),
            _ => Err(NodeError::Unavailable(cause())),
        }
    }

    /// An IP address that speaks plain HTTP, which suits every client: given a name, s3torchconnector asks for
    /// `BUCKET.NAME`, and each client has its own idea of whom to trust for TLS.
    pub async fn address_for_job(self: Arc<Self>, relay: Option<Address>) -> anyhow::Result<SocketAddr> {
        let address = match (relay, &self.s3) {
            (Some(Address(relay)), Channel::Plain(own)) if relay == *own => return Ok(relay),
            (Some(Address(relay)), _) => relay,
            (None, Channel::Plain(own)) => return Ok(*own),
            (None, _) => (Ipv4Addr::LOCALHOST, 0).into(),
        };
        let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let address = socket.local_addr()?;
        tokio::spawn(self.relay(socket));
        Ok(address)
    }

    pub async fn relay(self: Arc<Self>, socket: TcpListener) {
        let serve = |mut near| {
            let node = self.clone();
            async move {
                let mut far = node.connect().await?;
                tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, RELAY_BUFFER_BYTES, RELAY_BUFFER_BYTES)
                    .await?;
                anyhow::Ok(())
            }
        };
        accept_each(socket, serve).await;
    }
}

async fn resolve(endpoint: &Endpoint) -> anyhow::Result<SocketAddr> {
    let (host, port) = endpoint.host_and_port();
    let found = async { anyhow::Ok(tokio::time::timeout(PROBE_TIMEOUT, connect::resolve(host)).await??) };
    let found = found.await.with_context(|| format!("cannot resolve {host}"))?;
    // `localhost` is often ::1 too, where a node does not listen by default.
    let address =
        found.iter().min_by_key(|address| address.is_ipv6()).with_context(|| format!("{host} has no address"))?;
    Ok(SocketAddr::new(address.ip(), port))
}

fn is_loopback(address: &SocketAddr) -> bool {
    // Linux takes a connection to 0.0.0.0 for one to loopback.
    address.ip().to_canonical().is_loopback() || address.ip().is_unspecified()
}

async fn probe(s3: &Channel) -> Result<Answer, NodeError> {
    let answer = s3.post(Bytes::new(), PROBE_TIMEOUT).await.map_err(NodeError::Unavailable)?;
    let is_refusal = || xml::text(&answer.body, "Code").as_deref() == Some(hand_in::INSECURE);
    match answer.status == StatusCode::NO_CONTENT || is_refusal() {
        true => Ok(answer),
        false => Err(NodeError::Unavailable(anyhow!("{s3} is not a nearside: it answered {}", answer.status))),
    }
}

/// Fails unless the node behind `socket` is what gave the answer `port` at `address`.
async fn check_same_node(socket: &Channel, address: SocketAddr, port: &Answer) -> anyhow::Result<()> {
    check_vouches(socket, &socket.post(Bytes::new(), PROBE_TIMEOUT).await?, address, port.user)
}

/// Fails unless `node`, the answer of `socket`, comes from the program that `user` runs at `address`.
pub fn check_vouches(socket: &Channel, node: &Answer, address: SocketAddr, user: Option<u32>) -> anyhow::Result<()> {
    anyhow::ensure!(node.status == StatusCode::NO_CONTENT, "{socket} answered {}", node.status);
    anyhow::ensure!(node.user == user, "{socket} belongs to another user");
    // Users are not enough: one may run two nodes, and a user namespace shows all outsiders as one.
    if let Some(listen) = node.listen {
        let is_any = listen.ip().is_unspecified() && (listen.is_ipv6() || address.is_ipv4());
        let is_there = listen.port() == address.port() && (is_any || listen.ip() == address.ip());
        anyhow::ensure!(is_there, "the node at {socket} listens on {listen}");
    }
    Ok(())
}

/// Serves each connection in a task of its own. Beyond the limit, new ones wait in the kernel's backlog.
pub async fn accept_each<F: Future + Send + 'static>(socket: TcpListener, serve: impl Fn(TcpStream) -> F) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = socket.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let serving = serve(stream);
        tokio::spawn(async move {
            serving.await;
            drop(slot);
        });
    }
}

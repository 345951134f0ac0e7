//! Several nodes in front of one store, which know each other.

use std::net::SocketAddr;

use futures_util::future::try_join_all;
use hmac::{Hmac, KeyInit, Mac};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::*;

pub const SECRET: &str = "the-secret-of-this-cluster";

/// What one end of a plain connection to `port` on loopback sends to show that it has the secret.
pub fn proof(secret: &str, role: &str, nonces: [&[u8]; 2], port: u16) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap().chain_update(role);
    mac.chain_update(nonces.concat())
        .chain_update(format!("127.0.0.1 127.0.0.1 {port}"))
        .finalize()
        .into_bytes()
        .to_vec()
}

pub async fn speaks_tls(caller: &TcpStream) -> Result<bool> {
    let mut first = [0];
    caller.peek(&mut first).await?;
    Ok(first == [0x16])
}

/// Connects a relay to the callee. In the clear the nodes' proofs name the port that was dialled, so it makes its own.
pub async fn connect_on_behalf(caller: &mut TcpStream, to: SocketAddr) -> Result<TcpStream> {
    let mut callee = TcpStream::connect(to).await?;
    [&*caller, &callee].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    if !speaks_tls(caller).await? {
        let (mut opening, mut nonce, mut unused) = ([0; 40], [0; 32], [0; 32]);
        caller.read_exact(&mut opening).await?;
        callee.write_all(&opening).await?;
        callee.read_exact(&mut nonce).await?;
        caller.write_all(&nonce).await?;
        caller.read_exact(&mut unused).await?;
        callee.write_all(&proof(SECRET, "caller", [&opening[8..], &nonce], to.port())).await?;
        callee.read_exact(&mut unused).await?;
        caller.write_all(&proof(SECRET, "callee", [&opening[8..], &nonce], caller.local_addr()?.port())).await?;
    }
    Ok(callee)
}

/// Keeps a port from other tests. A node can still listen on it, as both set `SO_REUSEADDR`.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind("127.0.0.1:0".parse()?)?;
        Ok(Self(socket))
    }

    pub fn addr(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

/// A node named `name` whose `[cluster]` is the last table of its file. Its own credentials are `admin`'s.
pub fn member(store: &Store, name: &str, listen: SocketAddr, peers: &[SocketAddr]) -> Result<Setup> {
    let mut setup = Setup::new(&format!("http://{}", store.addr()))?;
    join(&mut setup, name, listen, peers);
    setup.env.extend(credentials("admin"));
    Ok(setup)
}

pub fn join(setup: &mut Setup, name: &str, listen: SocketAddr, peers: &[SocketAddr]) {
    setup.env.retain(|(variable, _)| *variable != "NEARSIDE_CLUSTER_NAME");
    let secret_file = setup.write("secret", &format!("{SECRET}\n"));
    let peers: Vec<_> = peers.iter().map(ToString::to_string).collect();
    setup.tables += &format!(
        "[cluster]\nname = {name:?}\nlisten = \"{listen}\"\npeers = {peers:?}\nsecret_file = {secret_file:?}\n"
    );
}

pub fn credentials(user: &str) -> [(&'static str, String); 2] {
    [("AWS_ACCESS_KEY_ID", keys(user).access_key), ("AWS_SECRET_ACCESS_KEY", keys(user).secret_key)]
}

pub async fn until_peers(node: &Node, state: &str, count: usize) -> Result<()> {
    let label = format!("state={state:?}");
    let has_them = async || Ok(node.metric("nearside_peers", &[&label]).await? == count as f64);
    until(&format!("{count} peers are {state}"), has_them).await
}

pub struct Pool {
    pub nodes: Vec<Node>,
    pub store: Store,
    pub ports: Vec<Port>,
}

impl Pool {
    pub async fn of(count: usize) -> Result<Self> {
        Self::set_up(count, |_, _| {}).await
    }

    /// Returns once every node pools with all the others.
    pub async fn set_up(count: usize, change: impl Fn(usize, &mut Setup)) -> Result<Self> {
        let pool = Self::begin(count, change).await?;
        pool.until_whole().await?;
        Ok(pool)
    }

    pub async fn begin(count: usize, change: impl Fn(usize, &mut Setup)) -> Result<Self> {
        let store = new_store().await?;
        let ports = (0..count).map(|_| Port::reserve()).collect::<Result<Vec<_>>>()?;
        let peers: Vec<_> = ports.iter().map(Port::addr).collect();
        let start = async |(index, listen): (usize, &SocketAddr)| {
            let mut setup = member(&store, &format!("node-{index}"), *listen, &peers)?;
            change(index, &mut setup);
            setup.start().await
        };
        let nodes = try_join_all(peers.iter().enumerate().map(start)).await?;
        Ok(Self { nodes, store, ports })
    }

    /// Also lengthens the deadline for peers, as on a busy machine a slow one is no dead one.
    pub async fn until_whole(&self) -> Result<()> {
        self.set("peer_deadline_ms", 30_000).await?;
        for node in &self.nodes {
            until_peers(node, "pooled", self.nodes.len() - 1).await?;
            node.until_zero("nearside_cache_scanning").await?;
        }
        Ok(())
    }

    /// Kills all nodes, and then starts them again.
    pub async fn restart_all(&mut self) -> Result<()> {
        self.nodes.iter_mut().try_for_each(|node| node.process.kill())?;
        try_join_all(self.nodes.iter_mut().map(Node::restart)).await?;
        self.until_whole().await
    }

    /// Waits until these nodes have heard of all writes through `writer`.
    pub async fn until_told(&self, writer: usize, nodes: &[usize]) -> Result<()> {
        for node in nodes.iter().filter(|node| **node != writer) {
            self.nodes[writer].until_told(&format!("node-{node}")).await?;
        }
        Ok(())
    }

    pub async fn set(&self, knob: &str, value: u64) -> Result<()> {
        try_join_all(self.nodes.iter().map(|node| node.set(knob, value))).await.map(drop)
    }

    pub fn via(&self, node: usize) -> Client {
        self.nodes[node].client("admin")
    }

    pub async fn settle(&self) -> Result<()> {
        try_join_all(self.nodes.iter().map(Node::settle)).await.map(drop)
    }

    pub async fn sum(&self, metric: &str, labels: &[&str]) -> Result<f64> {
        Ok(try_join_all(self.nodes.iter().map(|node| node.metric(metric, labels))).await?.iter().sum())
    }

    pub fn blocks(&self) -> usize {
        self.nodes.iter().map(|node| node.blocks().len()).sum()
    }

    /// Puts `count` objects under the prefix at the store.
    pub fn put_many(&self, prefix: &str, count: usize, len: usize) -> Vec<(String, Bytes)> {
        let objects = (0..count).map(|index| (format!("{prefix}{index}"), pattern(index as u64, len)));
        objects.inspect(|(path, data)| drop(self.store.put(path, data.clone()))).collect()
    }

    /// Puts an object that no node has cached, and whose first block is `owner`'s.
    pub async fn put_owned_by(&self, owner: usize, len: usize) -> Result<(String, Bytes)> {
        loop {
            let path = format!("data/owned/{:x}", fastrand::u64(..));
            let earlier = format!("an earlier version of {path}");
            self.store.put(&path, earlier.clone());
            self.via(owner).head(&path).range("0-0").await?.is(206);
            self.settle().await?;
            if self.nodes[owner].blocks().iter().any(|block| block.begins_with(earlier.as_bytes())) {
                let data = pattern(fastrand::u64(..), len);
                self.store.put(&path, data.clone());
                self.store.reset_counts();
                return Ok((path, data));
            }
        }
    }

    /// Runs a command such as `warm` against one node, and gives what it printed, or else its complaint.
    pub async fn run(&self, node: usize, user: &str, arguments: &[&str]) -> Result<Result<String, String>> {
        let node = &self.nodes[node];
        let mut command = std::process::Command::new(binary());
        command.args(arguments).arg("--admin").arg(node.admin.to_string());
        let mut process = Process::spawn(command, node.setup.home.path(), &credentials(user))?;
        Ok(if process.exit().await?.success() { Ok(process.output()) } else { Err(process.log()) })
    }
}

/// Reads every object, in an order of its own.
pub async fn read_all(client: &Client, objects: &[(String, Bytes)], seed: u64) -> Result<()> {
    let mut order: Vec<_> = objects.iter().collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    for (path, data) in order {
        client.get(path).await?.holds(data);
    }
    Ok(())
}

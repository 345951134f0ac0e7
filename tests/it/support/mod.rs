//! What the tests share: a store with a node in front of it, test data, and ways to wait and to assert.

pub mod client;
mod expect;
pub mod listing;
pub mod metrics;
mod node;
pub mod pool;
pub mod staging;
mod store;
pub mod stored;
pub mod sts;
pub mod tiers;
pub mod tls;
pub mod wire;

use std::time::{Duration, Instant};

pub use anyhow::{Context, Result};
use base64::prelude::*;
pub use bytes::Bytes;
use md5::{Digest, Md5};
pub use nearside::demo::bucket::access::{Action, Keys, User};
pub use nearside::demo::bucket::checksum::Algorithm;
pub use nearside::demo::bucket::object::Object;

pub use client::{Client, Reply, Request};
pub use expect::Expect;
pub use node::{Node, Process, Setup, binary};
pub use store::{Fault, Gate, Logged, Store};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const BLOCK: usize = 8 * MIB;

/// With this rule only the node's own writes end a validation.
pub const FOREVER: &str = "[[rule]]\nprefix = \"data/\"\nmax_age = \"forever\"\n";
/// And with this one, nodes share what they know of an object.
pub const DATA_SET: &str = "[[rule]]\nprefix = \"data/\"\nmax_age = \"forever\"\ngrant = \"prefix\"\n";

/// Long, because only a failing test waits it out.
const DEADLINE: Duration = Duration::from_secs(90);

/// The keys of a user. Every node knows `admin`, `alice` and `bob`; a new store knows only `admin`.
pub fn keys(name: &str) -> Keys {
    Keys::new(name, &format!("secret-of-{name}"))
}

/// Bytes that depend on the seed and repeat with a prime period, so that a misplaced block or page shows.
pub fn pattern(seed: u64, len: usize) -> Bytes {
    let mut period = vec![0; len.clamp(1, 65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    Bytes::from(period.repeat(len.div_ceil(period.len()))).slice(..len)
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} is not a number")))
}

pub fn content_md5(data: &[u8]) -> String {
    BASE64_STANDARD.encode(Md5::digest(data))
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        anyhow::ensure!(started.elapsed() < DEADLINE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

pub async fn until_held(gate: &Gate) -> Result<()> {
    until("a request is held at the store", async || Ok(gate.arrivals() > 0)).await
}

/// Sends a request in the background.
pub fn begin(request: Request) -> tokio::task::JoinHandle<Result<Reply>> {
    tokio::spawn(request.into_future())
}

/// Matches requests by method and `bucket/key`.
pub fn on(method: &'static str, path: &'static str) -> impl Fn(&Logged) -> bool + Send + Copy + 'static {
    move |request| request.is(method, path)
}

/// A store with the bucket `data`, on which `admin` may do anything.
pub async fn new_store() -> Result<Store> {
    Ok(furnished(Store::start(None).await?))
}

pub fn furnished(store: Store) -> Store {
    store.create_bucket("data");
    store.set_user(User::admin(&keys("admin")));
    store
}

/// A store, a node in front of it, and `admin`'s clients for both.
pub struct Rig {
    pub node: Node,
    pub store: Store,
    pub direct: Client,
    pub via: Client,
}

impl Rig {
    pub async fn start() -> Result<Self> {
        Self::with("").await
    }

    /// Adds tables to the node's config file.
    pub async fn with(tables: &str) -> Result<Self> {
        Self::set_up(|setup| setup.tables += tables).await
    }

    pub async fn set_up(change: impl FnOnce(&mut Setup)) -> Result<Self> {
        let store = new_store().await?;
        let mut setup = Setup::new(&format!("http://{}", store.addr()))?;
        change(&mut setup);
        Ok(Self::of(store, setup.start().await?))
    }

    pub fn of(store: Store, node: Node) -> Self {
        Self { direct: Client::new(store.addr(), Some(keys("admin"))), via: node.client("admin"), node, store }
    }

    /// Another node in front of the same store, with folders of its own.
    pub async fn second_node(&self, tables: &str) -> Result<Node> {
        let mut setup = Setup::new(&format!("http://{}", self.store.addr()))?;
        setup.tables += tables;
        setup.start().await
    }

    /// Kills the node with SIGKILL, and starts it again on the same folders.
    pub async fn crash_and_restart(&mut self) -> Result<()> {
        self.node.restart().await?;
        self.via = self.node.client("admin");
        Ok(())
    }

    /// Puts `len` new bytes at the store, behind the node's back.
    pub fn put(&self, path: &str, len: usize) -> Bytes {
        let previous = self.store.object(path).map(|object| object.etag).unwrap_or_default();
        let seed = path.bytes().chain(previous.bytes()).fold(0u64, |seed, byte| seed.wrapping_mul(31) ^ byte as u64);
        let data = pattern(seed, len);
        self.store.put(path, data.clone());
        data
    }

    /// Reads an object through the node until it is cached, then resets the store's counts.
    pub async fn warm(&self, path: &str) -> Result<()> {
        let data = self.store.data(path).with_context(|| format!("the store has no {path}"))?;
        self.via.get(path).await?.holds(&data);
        self.node.settle().await?;
        self.store.reset_counts();
        Ok(())
    }

    pub async fn put_warm(&self, path: &str, len: usize) -> Result<Bytes> {
        let data = self.put(path, len);
        self.warm(path).await?;
        Ok(data)
    }

    /// Sends a request while another is held at the store, and returns once the node has it too.
    pub async fn begin_second(&self, request: Request) -> Result<tokio::task::JoinHandle<Result<Reply>>> {
        let second = begin(request);
        let is_in = async || Ok(second.is_finished() || self.node.metric("nearside_connections", &[]).await? >= 2.0);
        until("the second request is in", is_in).await?;
        Ok(second)
    }

    /// How many requests of this kind the store has had since its counts were reset.
    pub fn count(&self, matches: impl Fn(&Logged) -> bool) -> usize {
        self.store.requests().iter().filter(|request| matches(request)).count()
    }
}

/// A multipart upload under way.
pub struct Upload {
    pub client: Client,
    path: String,
    id: String,
    listed_parts: String,
}

impl Upload {
    pub async fn create(client: &Client, path: &str) -> Result<Self> {
        let id = client.post(path, "").query("uploads", "").await?.ok()?.element("UploadId")?;
        Ok(Self { client: client.clone(), path: path.into(), id, listed_parts: String::new() })
    }

    /// An upload with one part, ready to be completed.
    pub async fn of(client: &Client, path: &str, data: impl Into<Bytes>) -> Result<Self> {
        let mut upload = Self::create(client, path).await?;
        upload.add(1, data).await?;
        Ok(upload)
    }

    pub fn request(&self, method: http::Method) -> Request {
        self.client.request(method, &self.path).query("uploadId", &self.id)
    }

    pub fn part(&self, number: u32) -> Request {
        self.request(http::Method::PUT).query("partNumber", number)
    }

    pub async fn add(&mut self, number: u32, data: impl Into<Bytes>) -> Result<()> {
        let reply = self.part(number).body(data).await?.ok()?;
        self.list(number, &reply.etag());
        Ok(())
    }

    /// Names a part in the coming Complete.
    pub fn list(&mut self, number: u32, etag: &str) {
        self.listed_parts += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>");
    }

    pub fn complete(&self) -> Request {
        let body = format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", self.listed_parts);
        self.request(http::Method::POST).body(body)
    }
}

pub fn copy(client: &Client, from: &str, to: &str) -> Request {
    client.put(to, "").header("x-amz-copy-source", crate::support::client::encode_path(from))
}

pub fn delete_objects(client: &Client, bucket: &str, keys: &[&str]) -> Request {
    let objects = keys.iter().map(|key| format!("<Object><Key>{}</Key></Object>", quick_xml::escape::escape(*key)));
    let body = format!("<Delete>{}</Delete>", objects.collect::<String>());
    client.post(bucket, body.clone()).query("delete", "").header("content-md5", content_md5(body.as_bytes()))
}

pub async fn enable_versioning(client: &Client, bucket: &str) -> Result<()> {
    let body = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    client.put(bucket, body).query("versioning", "").await?.ok().map(drop)
}

/// For `Setup::edit`.
pub fn with_encrypted_disk(config: String) -> String {
    config.replace("[cache]\n", "[cache]\nencrypted_disk = true\n")
}

/// Adds the three SSE-C headers.
pub fn with_customer_key(request: Request, key: &[u8; 32]) -> Request {
    request
        .header("x-amz-server-side-encryption-customer-algorithm", "AES256")
        .header("x-amz-server-side-encryption-customer-key", BASE64_STANDARD.encode(key))
        .header("x-amz-server-side-encryption-customer-key-md5", content_md5(key))
}

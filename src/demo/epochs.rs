//! The demo's first step: a job on three nodes reads small samples, sharded and shuffled anew for each epoch.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use tokio::net::TcpSocket;

use crate::demo::bucket::Store;
use crate::demo::bucket::access::Keys;
use crate::demo::client::Client;
use crate::demo::setup::{FarStore, start_node};
use crate::node::{Node, Stop};
use crate::s3::{Target, xml};

const BUCKET: &str = "training";
const PREFIX: &str = "samples/";
const NODES: usize = 3;
const WORKERS: usize = 4;
/// They fit on one page of a listing.
const SAMPLES: usize = 300;
const SAMPLE_BYTES: usize = 16 << 10;
const MEETING_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// By key.
type Samples = BTreeMap<String, Bytes>;

/// It has a store of its own, so that it counts nobody else's requests. `client` is turned to that store and the nodes.
pub async fn compare(client: &Client<'_>, keys: &Keys, folder: &Path) -> Result<()> {
    let FarStore { store, link, .. } = &FarStore::start(keys).await?;
    let samples: Samples = (0..SAMPLES).map(|index| stored_in(store, index)).collect();
    let nodes = start_cluster(link.addr(), keys, folder).await?;
    let proxied: Vec<_> = nodes.iter().map(|node| Client { address: node.listen_addr(), ..*client }).collect();

    println!(
        "{NODES} nodes with --dataset s3://{BUCKET}/{PREFIX}, and {WORKERS} workers on each, read {SAMPLES} samples of {} KiB.",
        SAMPLE_BYTES >> 10
    );
    println!("In each epoch, every node lists the samples and reads its shard of a new shuffle.\n");
    println!("{:<26}{:>9}{:>13}{:>19}", "epoch", "time", "samples/s", "bucket's requests");
    let direct = [Client { address: link.addr(), ..*client }; NODES];
    let epochs =
        [("direct", &direct[..]), ("first, through nearside", &proxied), ("second, through nearside", &proxied)];
    for (seed, (name, ranks)) in epochs.into_iter().enumerate() {
        let (started, before) = (Instant::now(), store.requests_served());
        try_join_all(ranks.iter().enumerate().map(|(rank, client)| read_shard(client, &samples, rank, seed))).await?;
        let (seconds, requests) = (started.elapsed().as_secs_f64(), store.requests_served() - before);
        println!("{name:<26}{seconds:>7.3} s{:>13.0}{requests:>19}", SAMPLES as f64 / seconds);
    }
    join_all(nodes.into_iter().map(|node| node.shutdown(Stop::ForGood))).await.into_iter().try_for_each(|it| it)?;
    Ok(())
}

fn stored_in(store: &Store, index: usize) -> (String, Bytes) {
    let mut data = vec![0; SAMPLE_BYTES];
    fastrand::Rng::with_seed(index as u64).fill(&mut data);
    let (key, data) = (format!("{PREFIX}{index:04}.bin"), Bytes::from(data));
    store.put(&format!("{BUCKET}/{key}"), data.clone());
    (key, data)
}

async fn start_cluster(origin: SocketAddr, keys: &Keys, folder: &Path) -> Result<Vec<Node>> {
    // Each node must know the others' ports first. It can listen on one that is held like this.
    let reserve = |_| {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).map(|()| socket)
    };
    let ports = (0..NODES).map(reserve).collect::<Result<Vec<_>, _>>()?;
    let peers = ports.iter().map(|port| Ok(port.local_addr()?.to_string())).collect::<Result<Vec<_>>>()?;
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
    std::fs::write(folder.join("secret"), hex::encode(secret))?;
    let mut nodes = Vec::new();
    for (index, listen) in peers.iter().enumerate() {
        let settings = format!(
            r#"
            listen = "127.0.0.1:0"
            admin = "127.0.0.1:0"
            datasets = ["s3://{BUCKET}/{PREFIX}"]
            cluster = {{ name = "node-{index}", listen = "{listen}", peers = {peers:?}, secret_file = "../secret" }}
            "#
        );
        let own = folder.join(format!("node-{index}"));
        std::fs::create_dir(&own)?;
        nodes.push(start_node(&own, origin, keys, &settings).await?);
    }
    let meeting = async {
        while nodes.iter().any(|node| node.pool_size() < NODES) {
            tokio::time::sleep(POLL_PERIOD).await;
        }
    };
    let met = tokio::time::timeout(MEETING_TIMEOUT, meeting).await;
    met.context("the demo's nodes have not met; unset NEARSIDE_CLUSTER_NAME if it is set")?;
    Ok(nodes)
}

/// As PyTorch's `DistributedSampler` deals them out.
async fn read_shard(client: &Client<'_>, samples: &Samples, rank: usize, seed: usize) -> Result<()> {
    let list = Target::object(BUCKET, "").with("list-type", "2").with("prefix", PREFIX);
    let listing = client.send(Method::GET, &list, Bytes::new()).await?;
    let mut keys = xml::texts(listing.body(), "Key").context("the listing cannot be read")?;
    ensure!(keys.iter().eq(samples.keys()), "the listing shows other keys than were stored");
    fastrand::Rng::with_seed(seed as u64).shuffle(&mut keys);
    let read = |key: String| async move {
        let reply = client.send(Method::GET, &Target::object(BUCKET, &key), Bytes::new()).await?;
        ensure!(*reply.body() == samples[&key], "{key} came back with other bytes than were stored");
        Ok(())
    };
    stream::iter(keys.into_iter().skip(rank).step_by(NODES)).map(read).buffer_unordered(WORKERS).try_collect().await
}

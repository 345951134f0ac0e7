//! `nearside demo`. The tests use its embedded S3 store and its slow link too.

pub mod bucket;
mod checkpoint;
mod client;
mod epochs;
pub mod link;
pub mod server;
mod setup;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::Method;

use crate::demo::bucket::access::Keys;
use crate::demo::bucket::{DEFAULT_REGION, Store};
use crate::demo::client::Client;
use crate::demo::link::Link;
use crate::demo::setup::{FarStore, LINK_BYTES_PER_S, ROUND_TRIP, start_node};
use crate::disk::folder;
use crate::node::Stop;
use crate::node::signals::stop_signal;
use crate::s3::{Credentials, Target};

const BUCKET: &str = "demo";
const SHARDS: usize = 4;
const SHARD_BYTES: usize = 16 << 20;

/// Reads a cluster's epochs and large shards from a far bucket, and writes a checkpoint: directly and through nearside.
/// With `keep`, serves on afterwards.
pub async fn run(keep: bool) -> Result<()> {
    // Catching the signal lets the temporary folder be removed.
    let stop = stop_signal();
    let keys = Keys::new("demo", "demo-secret");
    let FarStore { store, link, .. } = &FarStore::start(&keys).await?;
    let shards: Vec<_> = (0..SHARDS).map(|index| Shard::stored_in(store, index)).collect();
    let folder = tempfile::Builder::new().prefix("nearside-demo-").tempdir_in(folder::temporary_on_disk());
    let folder = folder.context("cannot make a folder")?;
    let node = start_node(folder.path(), link.addr(), &keys, &settings(keep)).await?;

    let credentials = &Credentials::new(&keys.access_key, &keys.secret_key, None, None);
    let [direct, proxied] =
        [link.addr(), node.listen_addr()].map(|address| Client { address, region: DEFAULT_REGION, credentials });
    let show = async {
        println!(
            "The bucket is embedded, behind a simulated link ({} ms round trip, {} MB/s). The nodes and times are real.\n",
            ROUND_TRIP.as_millis(),
            LINK_BYTES_PER_S / 1_000_000,
        );
        epochs::compare(&direct, &keys, folder.path()).await?;
        compare(link, &shards, &direct, &proxied).await?;
        checkpoint::compare(store, BUCKET, &direct, &proxied).await?;
        if keep {
            print_exports(node.listen_addr(), &keys);
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        () = stop => Ok(()),
        outcome = show => outcome,
    };
    node.shutdown(Stop::ForGood).await?;
    outcome
}

struct Shard {
    target: Target,
    data: Bytes,
}

impl Shard {
    fn stored_in(store: &Store, index: usize) -> Self {
        let mut data = vec![0; SHARD_BYTES];
        fastrand::Rng::with_seed(index as u64).fill(&mut data);
        let shard = Self { target: Target::object(BUCKET, &format!("dataset/shard-{index}.bin")), data: data.into() };
        store.put(&format!("{BUCKET}/{}", shard.target.key), shard.data.clone());
        shard
    }
}

fn settings(keep: bool) -> String {
    let (listen, admin) = if keep { (7373, 7374) } else { (0, 0) };
    format!(
        r#"
        listen = "127.0.0.1:{listen}"
        admin = "127.0.0.1:{admin}"

        [[rule]]
        prefix = "{BUCKET}/dataset/"
        max_age = "forever"

        [[rule]]
        prefix = "{BUCKET}/checkpoints/"
        stage = "disk"
        stage_copies = 1
        stage_overwrites = true
        "#
    )
}

async fn compare(link: &Link, shards: &[Shard], direct: &Client<'_>, proxied: &Client<'_>) -> Result<()> {
    println!("\nOne node reads {SHARDS} shards of {} MiB.\n", SHARD_BYTES >> 20);
    println!("{:<26}{:>9}{:>13}{:>19}", "read", "time", "rate", "from the bucket");
    let passes = [("direct", direct), ("cold, through nearside", proxied), ("warm, through nearside", proxied)];
    for (name, client) in passes {
        let before = link.bytes_returned();
        let seconds = timed_read(client, shards).await?.as_secs_f64();
        let megabytes_per_s = (SHARDS * SHARD_BYTES) as f64 / 1e6 / seconds;
        let fetched_mib = (link.bytes_returned() - before) >> 20;
        println!("{name:<26}{seconds:>7.3} s{megabytes_per_s:>8.0} MB/s{fetched_mib:>15} MiB");
    }
    println!("\nEvery read gave the bytes that the bucket holds.");
    Ok(())
}

/// Reads all shards at once, as the workers of a data loader do.
async fn timed_read(client: &Client<'_>, shards: &[Shard]) -> Result<Duration> {
    let started = Instant::now();
    try_join_all(shards.iter().map(|shard| async {
        let reply = client.send(Method::GET, &shard.target, Bytes::new()).await?;
        ensure!(*reply.body() == shard.data, "{} came back with other bytes than were stored", shard.target);
        Ok(())
    }))
    .await?;
    Ok(started.elapsed())
}

fn print_exports(listen: SocketAddr, keys: &Keys) {
    println!("\nStill serving, until Ctrl-C. The bucket is in memory. To try your own client:\n");
    println!("export AWS_ENDPOINT_URL=http://{listen}");
    println!("export AWS_ACCESS_KEY_ID={}", keys.access_key);
    println!("export AWS_SECRET_ACCESS_KEY={}", keys.secret_key);
    println!("export AWS_REGION={DEFAULT_REGION}");
    println!("unset AWS_SESSION_TOKEN");
    println!("aws s3 ls s3://{BUCKET}/dataset/");
    println!("aws s3 cp FILE s3://{BUCKET}/checkpoints/    # staged from 8 MiB up");
}

//! What a relay between two nodes sees, and what comes of a bit that it flips.

use std::net::SocketAddr;
use std::sync::Arc;

use memchr::memmem;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::support::client::encode;
use crate::support::pool::*;
use crate::support::staging::PART;
use crate::support::sts::{ROLE, Sts, temporary_keys};
use crate::support::*;

const CLEAR: &str = "encrypt = false\n";
const STAGE: &str = "[[rule]]\nprefix = \"data/staged/\"\nstage = \"disk\"\nstage_copies = 1\nstage_min_size = \"1KiB\"\n[staging]\nbandwidth = \"100B/s\"\n";

#[derive(Clone, Copy)]
enum Flip {
    /// In the first piece that is too large for a head or a message.
    InData,
    After(&'static str),
}

#[derive(Default)]
struct Relay {
    seen: Mutex<Vec<u8>>,
    flip: Mutex<Option<Flip>>,
    blocks_tls: bool,
}

impl Relay {
    async fn to(self: &Arc<Self>, callee: SocketAddr) -> Result<SocketAddr> {
        let (relay, listener) = (self.clone(), TcpListener::bind("127.0.0.1:0").await?);
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(relay.clone().pass(caller, callee));
            }
        });
        Ok(address)
    }

    async fn pass(self: Arc<Self>, mut caller: TcpStream, callee: SocketAddr) -> Result<()> {
        anyhow::ensure!(!self.blocks_tls || !speaks_tls(&caller).await?, "blocked");
        let mut callee = connect_on_behalf(&mut caller, callee).await?;
        let ((from_caller, to_caller), (from_callee, to_callee)) = (caller.split(), callee.split());
        tokio::try_join!(self.copy(from_caller, to_callee), self.copy(from_callee, to_caller)).map(drop)
    }

    async fn copy(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Result<()> {
        let mut buffer = vec![0; 256 * KIB];
        while let count @ 1.. = from.read(&mut buffer).await? {
            let piece = &mut buffer[..count];
            self.seen.lock().extend_from_slice(piece);
            self.flip.lock().take_if(|flip| {
                let at = match flip {
                    Flip::InData => (count > 8 * KIB).then_some(count / 2),
                    Flip::After(text) => memmem::find(piece, text.as_bytes()).map(|at| at + text.len()),
                };
                at.and_then(|at| piece.get_mut(at)).map(|byte| *byte ^= 1).is_some()
            });
            to.write_all(piece).await?;
        }
        Ok(to.shutdown().await?)
    }

    fn saw(&self, bytes: impl AsRef<[u8]>) -> bool {
        memmem::find(&self.seen.lock(), bytes.as_ref()).is_some()
    }

    /// Flips one bit during `work`.
    async fn flipping<T>(&self, flip: Flip, work: impl IntoFuture<Output = Result<T>>) -> Result<T> {
        *self.flip.lock() = Some(flip);
        let outcome = work.await?;
        until("the bit is flipped", async || Ok(self.flip.lock().is_none())).await?;
        Ok(outcome)
    }

    /// Two nodes that reach each other only through this relay. Each text follows the keys of a node's `[cluster]`.
    async fn between(self: &Arc<Self>, more: [&str; 2]) -> Result<Pool> {
        let (store, ports, mut nodes) = (new_store().await?, vec![Port::reserve()?, Port::reserve()?], Vec::new());
        for (index, more) in more.into_iter().enumerate() {
            let other = self.to(ports[1 - index].addr()).await?;
            let mut setup = member(&store, &format!("node-{index}"), ports[index].addr(), &[other])?;
            setup.tables += more;
            nodes.push(setup.start().await?);
        }
        Ok(Pool { nodes, store, ports })
    }
}

async fn relayed(more: [&str; 2]) -> Result<(Arc<Relay>, Pool)> {
    let relay = Arc::new(Relay::default());
    let pool = relay.between(more).await?;
    pool.until_whole().await?;
    Ok((relay, pool))
}

/// What the relay can read when a job with temporary keys gets a block from the other node, each way.
async fn overheard(more: [&str; 2]) -> Result<Vec<&'static str>> {
    let ((relay, mut pool), sts) = (relayed(more).await?, Sts::start().await?);
    for node in &mut pool.nodes {
        node.setup.origin = format!("sts_endpoint = \"http://{}\"", sts.addr);
        node.restart().await?;
    }
    pool.until_whole().await?;
    let (job, mut saw_object) = (temporary_keys(), false);
    pool.store.set_user(User::new(&job).allow(&[Action::Read], "data/"));
    for (owner, asker) in [(0, 1), (1, 0)] {
        let form = format!("Action=AssumeRole&Version=2011-06-15&RoleArn={}&RoleSessionName=job", encode(ROLE));
        let call = Client { service: "sts", ..pool.via(asker) }.post("", form);
        call.header("content-type", "application/x-www-form-urlencoded").await?.is(200);
        let (path, data) = pool.put_owned_by(owner, MIB).await?;
        Client::new(pool.nodes[asker].listen, Some(job.clone())).get(&path).await?.holds(&data);
        saw_object |= relay.saw(&data[1000..1032]);
    }
    assert!(relay.seen.lock().len() > 2 * MIB);
    let seen = [
        ("an object", saw_object),
        ("a token", relay.saw(job.token.context("no token")?)),
        ("a signed GET", relay.saw("AWS4-HMAC-SHA256")),
        ("a request", relay.saw("HTTP/1.1")),
        ("a secret key", relay.saw(job.secret_key)),
    ];
    Ok(seen.into_iter().filter_map(|(what, was_seen)| was_seen.then_some(what)).collect())
}

#[tokio::test]
async fn by_default_a_relay_sees_no_object_token_or_signed_request() -> Result<()> {
    assert_eq!(overheard(["", ""]).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn in_the_clear_a_relay_sees_all_but_secret_keys() -> Result<()> {
    assert_eq!(overheard([CLEAR; 2]).await?, ["an object", "a token", "a signed GET", "a request"]);
    Ok(())
}

#[tokio::test]
async fn a_link_is_encrypted_if_either_node_wants_it() -> Result<()> {
    assert_eq!(overheard([CLEAR, ""]).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_relay_that_blocks_tls_gets_no_request_in_the_clear() -> Result<()> {
    for more in [["", ""], [CLEAR, ""]] {
        let relay = Arc::new(Relay { blocks_tls: true, ..Relay::default() });
        let pool = relay.between(more).await?;
        for node in &pool.nodes {
            let has_tried = async || anyhow::Ok(node.metric("nearside_peer_strangers_total", &[]).await? > 0.0);
            until("its peer has tried without TLS", async || Ok(relay.saw("POST") || has_tried().await?)).await?;
        }
        read_all(&pool.via(0), &pool.put_many("data/k", 10, KIB), 0).await?;
        assert!(relay.seen.lock().is_empty());
        assert_eq!(pool.sum("nearside_peers", &["state=\"down\""]).await?, 2.0);
    }
    Ok(())
}

/// Cold at the owner, warm there, and a range within its chunks. Then the asker's disk must hold no wrong byte.
async fn flipped_blocks_reach_nobody(more: &str) -> Result<()> {
    let (relay, mut pool) = relayed([more; 2]).await?;
    let mut objects = Vec::new();
    for (is_warm, range) in [(false, 0..2 * MIB), (true, 0..2 * MIB), (true, 70_001..300_000)] {
        let (path, data) = pool.put_owned_by(0, 2 * MIB).await?;
        if is_warm {
            pool.via(0).get(&path).await?.holds(&data);
        }
        let read = pool.via(1).get(&path).range(format!("{}-{}", range.start, range.end - 1));
        relay.flipping(Flip::InData, read).await?.holds(&data[range]);
        objects.push((path, data));
    }
    pool.settle().await?;
    pool.nodes[1].restart().await?;
    read_all(&pool.via(1), &objects, 0).await
}

#[tokio::test]
async fn by_default_a_flipped_bit_in_a_block_reaches_no_client_and_no_disk() -> Result<()> {
    flipped_blocks_reach_nobody("").await
}

#[tokio::test]
async fn in_the_clear_a_flipped_bit_in_a_block_reaches_no_client_and_no_disk() -> Result<()> {
    flipped_blocks_reach_nobody(CLEAR).await
}

#[tokio::test]
async fn in_the_clear_any_range_comes_from_the_owner_and_a_flipped_head_or_message_changes_nothing() -> Result<()> {
    let (relay, pool) = relayed([CLEAR; 2]).await?;
    let (path, data) = pool.put_owned_by(0, MIB + 5).await?;
    pool.via(0).get(&path).await?.holds(&data);
    // The asker keeps no copy, so it asks for just this range.
    let read = |first: usize, last: usize| {
        pool.via(1).get(&path).header("cache-control", "no-cache").range(format!("{first}-{last}"))
    };
    for (first, last) in [(0, MIB + 4), (1, 2), (65_535, 65_536), (65_536, 200_000), (70_001, MIB + 4), (MIB, MIB)] {
        read(first, last).await?.holds(&data[first..=last]).source("peer");
    }
    assert!(relay.saw(&data[1000..1032]));
    assert_eq!(pool.store.bytes_sent(), data.len() as u64);
    for text in ["\"start\":", "\"end\":", "POST /rea", "x-nearside-cache: "] {
        relay.flipping(Flip::After(text), read(200_000, 400_000)).await?.holds(&data[200_000..=400_000]).source("miss");
    }
    Ok(())
}

async fn flipped_staged_data_reaches_nobody(more: &str) -> Result<()> {
    let (relay, pool) = relayed([&format!("{more}{STAGE}"); 2]).await?;
    pool.nodes[0].until_staging().await?;
    let (holder, other, data) = (pool.via(0), pool.via(1), pattern(1, PART));

    let mut upload = Upload::create(&holder, "data/staged/parts").await?;
    upload.client = other.clone();
    // As a client would, it sends a part again that has failed.
    let _ = relay.flipping(Flip::InData, async { Ok(upload.add(1, data.clone()).await) }).await?.unwrap_err();
    upload.add(1, data.clone()).await?;
    upload.complete().await?.ok()?;
    pool.nodes[0].flush().await?;
    assert!(pool.store.data("data/staged/parts") == Some(data.clone()));

    // A move gives the blocks to their owners, and each key's has an even chance of being the other node.
    *relay.flip.lock() = Some(Flip::InData);
    while relay.flip.lock().is_some() {
        let path = format!("data/staged/{:x}", fastrand::u64(..));
        holder.put(&path, data.slice(..MIB)).await?.is(200);
        pool.nodes[0].flush().await?;
        other.get(&path).await?.holds(&data[..MIB]);
    }

    pool.settle().await?;
    // The dead copies in segments leave in their own time.
    let files = || pool.nodes.iter().flat_map(Node::blocks).filter(|it| it.file.extension().is_none()).count();
    let before = files();
    holder.put("data/staged/pending", data.clone()).await?.is(200);
    until("the next data on the link is the read's", async || Ok(files() > before)).await?;
    other.get("data/staged/pending").await?.holds(&data).source("staged");
    relay.flipping(Flip::InData, other.get("data/staged/pending")).await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn by_default_a_flipped_bit_in_staged_data_reaches_no_client_and_no_disk() -> Result<()> {
    flipped_staged_data_reaches_nobody("").await
}

#[tokio::test]
async fn in_the_clear_a_flipped_bit_in_staged_data_reaches_no_client_and_no_disk() -> Result<()> {
    flipped_staged_data_reaches_nobody(CLEAR).await
}

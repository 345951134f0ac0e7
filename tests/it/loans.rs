//! Descriptors of blocks, over the node's Unix socket.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::Value;

use crate::support::pool::Pool;
use crate::support::staging::{Site, Stage};
use crate::support::*;

const LENT: &str = "nearside_cache_lent_bytes";
const USED: &str = "nearside_cache_used_bytes";

pub fn with_socket(setup: &mut Setup) {
    setup.top += &format!("socket = {:?}\n", setup.path("socket"));
}

/// The loans last until it is dropped.
struct Opened {
    status: u16,
    body: Vec<u8>,
    files: Vec<File>,
    _connection: UnixStream,
}

async fn open(node: &Node, get: Request) -> Result<Opened> {
    let (request, socket) = (get.query("x-nearside", "open").build()?, node.setup.path("socket"));
    let exchange = move || {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60)))?;
        let mut head = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri());
        for (name, value) in request.headers() {
            head += &format!("{name}: {}\r\n", value.to_str()?);
        }
        stream.write_all(format!("{head}connection: upgrade\r\nupgrade: nearside-blocks\r\n\r\n").as_bytes())?;
        let (mut reply, mut files, mut buffer) = (Vec::new(), Vec::new(), vec![0; 64 * KIB]);
        loop {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let count =
                recvmsg(&stream, &mut [IoSliceMut::new(&mut buffer)], &mut rights, RecvFlags::CMSG_CLOEXEC)?.bytes;
            for message in rights.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    files.extend(descriptors.map(File::from));
                }
            }
            reply.extend_from_slice(&buffer[..count]);
            if count == 0 {
                break;
            }
        }
        let body = reply.split_off(reply.windows(4).position(|four| four == b"\r\n\r\n").context("no head")? + 4);
        Ok(Opened { status: str::from_utf8(&reply[9..12])?.parse()?, body, files, _connection: stream })
    };
    tokio::task::spawn_blocking(exchange).await?
}

impl Opened {
    /// Checks the blocks that were lent, and says which those are.
    #[track_caller]
    fn lent(&self, data: &[u8]) -> Vec<bool> {
        assert_eq!(self.status, 101, "{}", String::from_utf8_lossy(&self.body[..self.body.len().min(400)]));
        let lines: Vec<Value> = serde_json::Deserializer::from_slice(&self.body).into_iter().flatten().collect();
        assert!(lines[0]["size"] == data.len() && lines.len() == 1 + data.len().div_ceil(BLOCK), "{lines:?}");
        assert!(lines[0]["last_modified"].is_u64(), "{lines:?}");
        let mut files = self.files.iter();
        for (line, block) in lines[1..].iter().zip(data.chunks(BLOCK)) {
            assert_eq!(line["length"], block.len());
            if line["lent"] == true {
                let mut read = vec![0; block.len()];
                files.next().unwrap().read_exact_at(&mut read, 0).unwrap();
                assert!(read == block);
            }
        }
        assert!(files.next().is_none());
        lines[1..].iter().map(|line| line["lent"] == true).collect()
    }

    #[track_caller]
    fn is_bytes(&self, status: u16) -> &[u8] {
        assert_eq!((self.status, self.files.len()), (status, 0));
        &self.body
    }
}

#[tokio::test]
async fn callers_share_read_only_files_of_one_object() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    let data = rig.put("data/k", BLOCK + 5);
    let first = open(&rig.node, rig.via.get("data/k")).await?;
    assert_eq!(first.lent(&data), [true; 2]);
    assert_eq!(rig.store.bytes_sent(), data.len() as u64);
    let lent = rig.node.metric(LENT, &[]).await?;

    rig.store.reset_counts();
    let second = open(&rig.node, rig.via.get("data/k").range("0-1048575")).await?;
    assert_eq!(second.lent(&data), [true; 2]);
    assert_eq!((rig.count(on("HEAD", "data/k")), rig.count(|_| true)), (1, 1));
    for (one, other) in first.files.iter().zip(&second.files) {
        assert_eq!(one.metadata()?.ino(), other.metadata()?.ino());
        assert!(one.write_at(b"x", 0).is_err() && one.set_len(0).is_err());
    }
    assert!(lent > data.len() as f64 && rig.node.metric(LENT, &[]).await? == lent);
    drop((first, second));
    rig.node.until_zero(LENT).await?;
    rig.node.until_zero("nearside_cache_pinned_bytes").await
}

#[tokio::test]
async fn a_refused_caller_gets_no_descriptor_and_no_byte() -> Result<()> {
    for rules in ["", FOREVER] {
        let rig = Rig::set_up(|setup| {
            with_socket(setup);
            setup.tables += rules;
        });
        let rig = rig.await?;
        rig.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/public"));
        let public = rig.put_warm("data/public", 2 * MIB).await?;
        rig.put_warm("data/private", 2 * MIB).await?;
        let (alice, forger) =
            (rig.node.client("alice"), Client::new(rig.node.listen, Some(Keys::new("admin", "guess"))));
        assert_eq!(open(&rig.node, alice.get("data/public")).await?.lent(&public), [true]);
        for client in [&alice, &rig.node.client("bob"), &rig.node.anonymous(), &forger] {
            let refusal = open(&rig.node, client.get("data/private")).await?;
            assert!(refusal.is_bytes(403).len() < KIB && String::from_utf8_lossy(&refusal.body).contains("<Error>"));
        }
        open(&rig.node, rig.via.get("data/missing")).await?.is_bytes(404);
        open(&rig.node, rig.via.get("data/public").header("if-match", "\"another\"")).await?.is_bytes(412);
        open(&rig.node, rig.via.get("data/public").header("x-nearside-node", 1)).await?.is_bytes(421);
        for other in [rig.via.get("data"), rig.via.delete("data/public"), rig.via.get("data/public").query("acl", "")] {
            open(&rig.node, other).await?.is_bytes(400);
        }
    }
    Ok(())
}

#[tokio::test]
async fn nothing_is_lent_after_the_origin_has_refused_a_block() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    let data = rig.put("data/k", 2 * BLOCK + 5);
    rig.store.fail(9, Fault::Error(403, "AccessDenied"), |request| {
        request.header("range").is_some_and(|range| range.starts_with("bytes=8388608-"))
    });
    assert_eq!(open(&rig.node, rig.via.get("data/k")).await?.lent(&data)[1..], [false; 2]);
    Ok(())
}

#[tokio::test]
async fn small_and_encrypted_objects_come_as_bytes() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        with_socket(setup);
        setup.edit = with_encrypted_disk;
    });
    let (rig, large) = (rig.await?, pattern(1, MIB + 1));
    for size in [0, 100, MIB] {
        let data = rig.put_warm("data/small", size).await?;
        assert!(open(&rig.node, rig.via.get("data/small")).await?.is_bytes(200) == data);
    }
    rig.direct.put("data/kms", large.clone()).header("x-amz-server-side-encryption", "aws:kms").await?.is(200);
    rig.warm("data/kms").await?;
    assert!(open(&rig.node, rig.via.get("data/kms")).await?.is_bytes(200) == large);
    with_customer_key(rig.direct.put("data/sse-c", large.clone()), &[7; 32]).await?.is(200);
    assert!(open(&rig.node, with_customer_key(rig.via.get("data/sse-c"), &[7; 32])).await?.is_bytes(200) == large);
    Ok(())
}

#[tokio::test]
async fn a_pending_write_comes_as_bytes() -> Result<()> {
    let (site, data) = (Site::start(Stage::Disk).await?, pattern(1, MIB + 1));
    let mut setup = site.setup("")?;
    with_socket(&mut setup);
    let node = setup.start().await?;
    node.until_staging().await?;
    let (_gate, via) = (site.hold_moves(), node.client("admin"));
    via.put("data/k", data.clone()).await?.is(200);
    assert!(open(&node, via.get("data/k")).await?.is_bytes(200) == data && site.is_pointer("data/k"));
    Ok(())
}

#[tokio::test]
async fn a_loan_stays_right_and_counted_whatever_becomes_of_its_object() -> Result<()> {
    let mut rig = Rig::set_up(with_socket).await?;
    let old = rig.put("data/k", 2 * MIB);
    let of_old = open(&rig.node, rig.via.get("data/k")).await?;
    let one = rig.node.metric(LENT, &[]).await?;
    let new = pattern(2, 2 * MIB);
    rig.via.put("data/k", new.clone()).await?.is(200);
    let of_new = open(&rig.node, rig.via.get("data/k")).await?;
    rig.via.post("data", "").query("x-nearside", "evict").query("prefix", "k").await?.is(200);
    assert_eq!((of_old.lent(&old), of_new.lent(&new)), (vec![true], vec![true]));
    assert_eq!((rig.node.metric(LENT, &[]).await?, rig.node.metric(USED, &[]).await?), (2.0 * one, 2.0 * one));
    drop(of_old);
    until("its space is free", async || Ok(rig.node.metric(USED, &[]).await? == one)).await?;
    rig.crash_and_restart().await?;
    rig.warm("data/k").await?;
    assert_eq!(of_new.lent(&new), [true]);
    Ok(())
}

#[tokio::test]
async fn a_user_holds_at_most_half_of_the_cache_and_no_read_displaces_that() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        with_socket(setup);
        setup.cache_size = "16MiB";
    });
    let rig = rig.await?;
    let [first, second, third] = ["data/1", "data/2", "data/3"].map(|path| rig.put(path, 3 * MIB));
    let held = [open(&rig.node, rig.via.get("data/1")).await?, open(&rig.node, rig.via.get("data/2")).await?];
    assert_eq!((held[0].lent(&first), held[1].lent(&second)), (vec![true], vec![true]));
    assert_eq!(open(&rig.node, rig.via.get("data/3")).await?.lent(&third), [false]);
    for path in (0..5).map(|index| format!("data/other/{index}")) {
        rig.put(&path, 3 * MIB);
        rig.via.head(&path).range("0-0").await?.is(206);
    }
    rig.via.get("data/2").await?.holds(&second).source("hit");
    assert_eq!(open(&rig.node, rig.via.get("data/1")).await?.lent(&first), [true]);
    drop(held);
    rig.node.until_zero(LENT).await?;
    assert_eq!(open(&rig.node, rig.via.get("data/3")).await?.lent(&third), [true]);
    Ok(())
}

#[tokio::test]
async fn a_user_with_too_many_connections_gets_bytes_until_one_closes() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        with_socket(setup);
        setup.prelude = "ulimit -n 128";
    });
    let rig = rig.await?;
    let (data, mut held) = (rig.put("data/k", 2 * MIB), Vec::new());
    for _ in 0..128 / 8 / 2 {
        let opened = open(&rig.node, rig.via.get("data/k")).await?;
        assert_eq!(opened.lent(&data), [true]);
        held.push(opened);
    }
    assert!(open(&rig.node, rig.via.get("data/k")).await?.is_bytes(200) == data);
    held.pop();
    until("a block is lent again", async || Ok(open(&rig.node, rig.via.get("data/k")).await?.files.len() == 1)).await
}

#[tokio::test]
async fn neither_a_damaged_block_nor_another_version_is_lent() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    let data = rig.put_warm("data/k", 2 * MIB).await?;
    let is_block = |file: &std::path::PathBuf| file.metadata().is_ok_and(|file| file.len() > 2 * MIB as u64);
    let file = rig.node.files().into_iter().find(is_block).context("no block")?;
    File::options().write(true).open(file)?.write_all_at(&[!data[MIB]], MIB as u64)?;
    assert_eq!(open(&rig.node, rig.via.get("data/k")).await?.lent(&data), [true]);
    assert_eq!(rig.node.metric("nearside_cache_damaged_blocks_total", &[]).await?, 1.0);

    let (old, gate) = (rig.put("data/changing", BLOCK + 5), Gate::default());
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), |request| request.header("if-match").is_some());
    let changing = async {
        until_held(&gate).await?;
        rig.put("data/changing", BLOCK + 5);
        gate.open();
        Ok(())
    };
    let (opened, ()) = tokio::try_join!(open(&rig.node, rig.via.get("data/changing")), changing)?;
    assert_eq!(opened.lent(&old), [true, false]);
    Ok(())
}

#[tokio::test]
async fn the_blocks_of_peers_are_fetched_to_this_node() -> Result<()> {
    let pool = Pool::set_up(3, |_, setup| with_socket(setup)).await?;
    let data = pattern(1, 2 * BLOCK + 5);
    pool.store.put("data/k", data.clone());
    for node in &pool.nodes {
        assert_eq!(open(node, node.client("admin").get("data/k")).await?.lent(&data), [true; 3]);
    }
    assert_eq!(pool.store.bytes_sent(), data.len() as u64);
    Ok(())
}

//! Who gets into a cluster, and how its nodes find each other. The stand-in peer here pins the protocol's first bytes.

use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use nearside::demo::link::Link;
use nearside::internals::net::checksummed::Checksummed;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::support::pool::*;
use crate::support::tls::Authority;
use crate::support::*;

const CARD: &str =
    r#"{"name":"other","zone":"","cache_bytes":1000000000000000,"protocol":VERSION,"instance":1,"new":[]}"#;

pub const CLEAR: &str = "encrypt = false\n";
const IN_THE_CLEAR: [u8; 32] = *b"NEARSD2-and-24-more-by-chance...";
/// The nonce of release 0.1.
const OLD: [u8; 32] = [7; 32];

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

fn after_handshake(stream: TcpStream, nonce: [u8; 32]) -> Box<dyn Stream> {
    if nonce == OLD { Box::new(stream) } else { Box::new(Checksummed::new(stream)) }
}

/// Sends an HTTP request after a handshake with this nonce and secret, and gives the reply, if any.
async fn call(port: &Port, caller: ([u8; 32], &str), path: &str, body: &str) -> Result<String> {
    call_with(port, caller, path, "", body).await
}

/// The same with more lines in the request's head.
pub async fn call_with(port: &Port, caller: ([u8; 32], &str), path: &str, headers: &str, body: &str) -> Result<String> {
    let request =
        format!("POST {path} HTTP/1.1\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    exchange(port, caller, &request).await
}

async fn exchange(port: &Port, (ours, secret): ([u8; 32], &str), request: &str) -> Result<String> {
    let mut stream = TcpStream::connect(port.addr()).await?;
    let (mut theirs, mut given) = ([0; 32], [0; 32]);
    stream.write_all(&[&b"NEARSIDE"[..], &ours].concat()).await?;
    stream.read_exact(&mut theirs).await?;
    stream.write_all(&proof(secret, "caller", [&ours, &theirs], port.addr().port())).await?;
    if stream.read_exact(&mut given).await.is_err() {
        return Ok(String::new());
    }
    assert_eq!(given[..], proof(SECRET, "callee", [&ours, &theirs], port.addr().port()));
    let (mut stream, mut answer) = (after_handshake(stream, ours), String::new());
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    stream.read_to_string(&mut answer).await?;
    Ok(answer)
}

pub const MEMBER: ([u8; 32], &str) = (IN_THE_CLEAR, SECRET);

/// Shows a card that wins every block, and a status, and knows no other route. It notes the requests that it gets.
pub struct StandIn {
    addr: std::net::SocketAddr,
    nonce: [u8; 32],
    heard: Arc<Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl StandIn {
    pub async fn start((nonce, secret): ([u8; 32], &'static str), protocol: u32) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (addr, heard) = (listener.local_addr()?, Arc::new(Mutex::new(Vec::new())));
        let log = heard.clone();
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(Self::serve(stream, (nonce, secret), protocol, log.clone()));
            }
        });
        Ok(Self { addr, nonce, heard, _task: AbortOnDropHandle::new(task) })
    }

    async fn serve(
        mut stream: TcpStream,
        (ours, secret): ([u8; 32], &str),
        protocol: u32,
        heard: Arc<Mutex<Vec<String>>>,
    ) -> Result<()> {
        anyhow::ensure!(!speaks_tls(&stream).await?, "it has no certificate");
        let mut opening = [0; 40];
        stream.read_exact(&mut opening).await?;
        stream.write_all(&ours).await?;
        stream.read_exact(&mut [0; 32]).await?;
        let port = stream.local_addr()?.port();
        stream.write_all(&proof(secret, "callee", [&opening[8..], &ours], port)).await?;
        let answer = async |request: http::Request<hyper::body::Incoming>| {
            let path = request.uri().path().to_owned();
            let body = request.collect().await?.to_bytes();
            heard.lock().push(format!("{path} {}", String::from_utf8_lossy(&body)));
            let (status, body) = match path.as_str() {
                "/hello" => (200, CARD.replace("VERSION", &protocol.to_string())),
                "/status" => (200, include_str!("released/status.json").into()),
                _ => (501, String::new()),
            };
            anyhow::Ok(http::Response::builder().status(status).body(Full::<Bytes>::from(body))?)
        };
        let service = hyper::service::service_fn(answer);
        let stream = TokioIo::new(after_handshake(stream, ours));
        Ok(hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await?)
    }

    /// A node whose only peer this is, after it has served a read.
    pub async fn beside(&self, store: &Store, port: &Port, state: &str) -> Result<Node> {
        let mut setup = member(store, "node", port.addr(), &[self.addr])?;
        setup.tables += if self.nonce == OLD { FOREVER } else { CLEAR };
        let node = setup.start().await?;
        node.set("peer_deadline_ms", 30_000).await?;
        until_peers(&node, state, 1).await?;
        store.put("data/k", "bytes");
        node.client("admin").get("data/k").await?.holds("bytes");
        Ok(node)
    }
}

#[tokio::test]
async fn a_refusal_that_leaves_a_body_unread_says_that_the_connection_ends() -> Result<()> {
    let pool = Pool::set_up(1, |_, setup| setup.tables += CLEAR).await?;
    let reply = exchange(&pool.ports[0], MEMBER, "POST /read HTTP/1.1\r\ncontent-length: 999999999\r\n\r\n{").await?;
    assert!(reply.contains("400 Bad Request") && reply.to_lowercase().contains("connection: close"), "{reply}");
    Ok(())
}

#[tokio::test]
async fn the_peer_port_gives_nothing_without_the_secret() -> Result<()> {
    let pool = Pool::set_up(1, |_, setup| setup.tables += CLEAR).await?;
    let (port, card) = (&pool.ports[0], CARD.replace("VERSION", "2"));
    assert!(pool.nodes[0].process.log().contains(&format!("cluster={}", port.addr())));
    assert!(Client::new(port.addr(), Some(keys("admin"))).post("hello", card.clone()).await.is_err());
    assert_eq!(call(port, (IN_THE_CLEAR, "not-the-secret-of-this-cluster"), "/hello", &card).await?, "");
    let strangers = async || pool.nodes[0].metric("nearside_peer_strangers_total", &[]).await;
    until("both strangers are counted", async || Ok(strangers().await? == 2.0)).await?;
    assert!(call(port, MEMBER, "/hello", &card).await?.contains(r#""name":"node-0""#));
    assert!(call(port, MEMBER, "/read", "{").await?.contains("400 Bad Request"));
    assert!(call(port, MEMBER, "/from-the-future", "").await?.contains("501 Not Implemented"));
    Ok(())
}

#[tokio::test]
async fn a_peer_that_cannot_prove_the_secret_is_sent_nothing() -> Result<()> {
    let (stand_in, store) = (StandIn::start((OLD, "not-the-secret-of-this-cluster"), 1).await?, new_store().await?);
    let node = stand_in.beside(&store, &Port::reserve()?, "down").await?;
    until("the log says why", async || Ok(node.process.log().contains("another secret"))).await?;
    assert!(stand_in.heard.lock().is_empty());
    Ok(())
}

#[tokio::test]
async fn an_old_peer_is_named_and_hears_of_writes_but_no_data_passes() -> Result<()> {
    let (old, store, port) = (StandIn::start((OLD, SECRET), 1).await?, new_store().await?, Port::reserve()?);
    let node = old.beside(&store, &port, "old").await?;
    node.client("admin").put("data/k", "newer").await?.is(200);
    until("it is told", async || Ok(old.heard.lock().iter().any(|line| line.starts_with("/changed")))).await?;
    assert!(old.heard.lock().iter().all(|line| line.starts_with("/hello") || line.starts_with("/changed")));
    let problems = node.status().await?["problems"].to_string();
    assert!(problems.contains("OLD other at") && problems.contains("older release"), "{problems}");
    let mut doctor = node.setup.spawn_as(&["doctor", "--quick"])?;
    doctor.exit().await?;
    assert!(doctor.output().contains("older release"), "{}", doctor.output());

    let card = CARD.replace("VERSION", "1");
    assert!(call(&port, (OLD, SECRET), "/hello", &card).await?.contains(r#""zone":"newer release""#));
    assert!(call(&port, (OLD, SECRET), "/changed", "{}").await?.contains("200 OK"));
    let delete = r#"{"stage":"disk:node","call":{"delete":{"name":"data/0"}}}"#;
    for route in ["/read", "/load", "/give", "/evict", "/status", "/disk"] {
        assert!(call(&port, (OLD, SECRET), route, delete).await?.contains("runs a newer release"), "{route}");
    }
    Ok(())
}

#[tokio::test]
async fn nodes_that_encrypt_meet_through_address_translation() -> Result<()> {
    let (pool, port) = (Pool::of(1).await?, Port::reserve()?);
    let relay = Link::start(pool.ports[0].addr(), Default::default(), u64::MAX).await?;
    let node = member(&pool.store, "relayed", port.addr(), &[relay.addr()])?.start().await?;
    node.set("peer_deadline_ms", 30_000).await?;
    until_peers(&node, "pooled", 1).await
}

#[tokio::test]
async fn in_the_clear_a_proof_that_is_passed_on_from_another_address_does_not_hold() -> Result<()> {
    let (pool, port) = (Pool::set_up(1, |_, setup| setup.tables += CLEAR).await?, Port::reserve()?);
    let relay = Link::start(pool.ports[0].addr(), Default::default(), u64::MAX).await?;
    let mut setup = member(&pool.store, "relayed", port.addr(), &[relay.addr()])?;
    setup.tables += CLEAR;
    let node = setup.start().await?;
    node.set("peer_deadline_ms", 30_000).await?;
    until("the log says why", async || Ok(node.process.log().contains("its address is translated"))).await?;
    until_peers(&node, "down", 1).await?;
    assert!(pool.nodes[0].metric("nearside_peer_strangers_total", &[]).await? > 0.0);
    Ok(())
}

#[tokio::test]
async fn nodes_one_version_apart_work_together_and_no_further() -> Result<()> {
    let (store, port) = (new_store().await?, Port::reserve()?);
    let too_new = StandIn::start(MEMBER, 3).await?;
    let node = too_new.beside(&store, &port, "down").await?;
    until("the log says why", async || Ok(node.process.log().contains("it speaks protocol 3"))).await?;
    drop(node);

    let newer = StandIn::start(MEMBER, 2).await?;
    let _node = newer.beside(&store, &port, "pooled").await?;
    let read =
        newer.heard.lock().iter().find_map(|line| line.strip_prefix("/read ").map(String::from)).context("no read")?;
    assert!(read.contains("AWS4-HMAC-SHA256") && !read.contains(&keys("admin").secret_key));
    // The same message, with a field from the future, as that node would send it.
    let from_newer = read.replacen('{', r#"{"priority":3,"#, 1);
    assert!(call(&port, MEMBER, "/read", &from_newer).await?.ends_with("bytes"));
    // The signature is for one key, and the owner asks for the one under which it would file the bytes.
    store.put("data/other", "bytes");
    assert!(call(&port, MEMBER, "/read", &read.replace(r#""key":"k""#, r#""key":"other""#)).await?.contains("403"));
    assert!(call(&port, MEMBER, "/read", &read.replace(r#""end":5"#, r#""end":6"#)).await?.contains("400"));
    Ok(())
}

#[tokio::test]
async fn nodes_find_each_other_by_name_and_can_speak_tls() -> Result<()> {
    let (authority, another) = (Authority::new()?, Authority::new()?);
    let pool = Pool::begin(4, |index, setup| {
        setup.tables =
            setup.tables.replace("\"127.0.0.1:", "\"dns:s3.localhost:").replacen("dns:s3.localhost", "127.0.0.1", 1);
        let Some(own) = [&authority, &authority, &another].get(index).copied() else { return };
        for (key, pem) in [("cert_file", &own.cert_pem), ("key_file", &own.key_pem), ("ca_file", &own.ca_pem)] {
            setup.tables += &format!("{key} = {:?}\n", setup.write(key, pem));
        }
    });
    let pool = pool.await?;
    pool.set("peer_deadline_ms", 30_000).await?;
    until_peers(&pool.nodes[0], "pooled", 1).await?;
    read_all(&pool.via(0), &pool.put_many("data/k", 40, 100 * KIB), 0).await?;
    assert!(pool.nodes[1].metric("nearside_peer_sent_bytes_total", &[]).await? > 0.0);
    // Neither another authority nor the secret alone will do.
    for (node, down) in [(0, 2), (2, 3), (3, 3)] {
        until_peers(&pool.nodes[node], "down", down).await?;
    }
    for (node, cause) in [(0, "this node has cluster.cert_file"), (0, "certificate: "), (3, "it has cluster.cert_file")]
    {
        until(cause, async || Ok(pool.nodes[node].status().await?["problems"].to_string().contains(cause))).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_admin_port_takes_the_secret_in_place_of_loopback() -> Result<()> {
    let pool = Pool::of(1).await?;
    let node = &pool.nodes[0];
    node.set("nothing_is_loopback", 1).await?;
    node.admin().get("healthz").await?.is(200);
    node.setup.write("wrong", "not-the-secret-of-this-cluster");
    pool.put_many("data/a b", 1, 1);
    for command in ["warm", "evict"] {
        for more in [&[][..], &["--secret-file", "wrong"]] {
            let refusal = pool.run(0, "admin", &[&[command, "s3://data/"], more].concat()).await?.unwrap_err();
            assert!(refusal.contains("403"), "{refusal}");
        }
        pool.run(0, "admin", &[command, "s3://data/a b", "--secret-file", "secret"]).await?.unwrap();
    }
    Ok(())
}

#[tokio::test]
async fn bad_settings_stop_the_start() -> Result<()> {
    let (store, port) = (new_store().await?, Port::reserve()?);
    let refusal = async |change: fn(&mut Setup)| {
        let mut setup = member(&store, "node", port.addr(), &[port.addr()])?;
        change(&mut setup);
        setup.refusal().await
    };
    assert!(refusal(|setup| drop(setup.write("secret", "short"))).await?.contains("shorter than 16"));
    assert!(refusal(|setup| setup.tables += "ca_file = \"ca\"").await?.contains("needs all of"));
    let both = refusal(|setup| setup.tables += "encrypt = false\nca_file = \"a\"\ncert_file = \"b\"\nkey_file = \"c\"");
    assert!(both.await?.contains("contradict"));
    assert!(refusal(|setup| setup.tables = setup.tables.replace("[\"", "[\"http://")).await?.contains("is not a peer"));
    assert!(refusal(|setup| setup.env.push(("NEARSIDE_CLUSTER_NAME", "a b".into()))).await?.contains("cluster.name"));
    Ok(())
}

//! What a node does at each of its limits, and that it serves as before afterwards.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;

use crate::support::staging::{Stage, staging};
use crate::support::tls::Authority;
use crate::support::wire::Socket;
use crate::support::*;

const FEW_FILES: &str = "ulimit -n 150";
/// A third of `FEW_FILES`.
const MAX_CONNECTIONS: usize = 50;
/// More than the kernel takes for a client that does not read.
const LARGE: usize = 3 * BLOCK;

async fn answer_to(addr: SocketAddr, bytes: impl AsRef<[u8]>) -> Result<Reply> {
    let mut socket = Socket::connect(addr).await?;
    socket.send(bytes).await?;
    socket.reply().await
}

/// A connection on which only the head of `request` has gone.
async fn begun(addr: SocketAddr, request: Request) -> Result<Socket> {
    let mut socket = Socket::connect(addr).await?;
    socket.send_head(&request.build()?).await?;
    Ok(socket)
}

async fn limited(node: &Node, limit: &str) -> Result<f64> {
    node.metric("nearside_limited_total", &[&format!("limit=\"{limit}\"")]).await
}

async fn until_served(request: Request) -> Result<()> {
    until("the request is served", async || Ok(request.clone().await?.status == 200)).await
}

#[tokio::test]
async fn a_bad_head_gets_an_error_document_on_both_ports() -> Result<()> {
    const TOO_LARGE: &str = "RequestHeaderSectionTooLarge";
    let rig = Rig::start().await?;
    let with = |headers: &str| format!("PUT /data/k HTTP/1.1\r\nhost: h\r\n{headers}\r\n");
    let cases = [
        (with(&format!("a: {}\r\n", "x".repeat(16 * MIB))), TOO_LARGE),
        (with(&"a: b\r\n".repeat(512)), TOO_LARGE),
        (format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(70_000)), TOO_LARGE),
        (with("no colon\r\n"), "BadRequest"),
        (with("content-length: -1\r\n"), "BadRequest"),
        (with("content-length: 1\r\ncontent-length: 2\r\n"), "BadRequest"),
        ("\0\u{1}\u{2} no HTTP\r\n\r\n".into(), "BadRequest"),
        ("GET / HTTP/7.0\r\n\r\n".into(), "BadRequest"),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), "BadRequest"),
    ];
    for (head, code) in &cases {
        for port in [rig.node.listen, rig.node.admin] {
            let mut socket = Socket::connect(port).await?;
            socket.send(head).await?;
            socket.reply().await?.is_error(400, code).has("connection", "close");
            assert_eq!(socket.drain().await?, 0);
        }
    }
    assert_eq!(limited(&rig.node, "head").await?, 2.0 * cases.len() as f64);
    assert_eq!(rig.count(|_| true), 0);
    rig.node.until_zero("nearside_client_memory_bytes").await
}

#[tokio::test]
async fn a_head_may_have_256_kib_and_not_a_byte_more() -> Result<()> {
    let rig = Rig::start().await?;
    let head_of = |size: usize| {
        let start = "GET /healthz HTTP/1.1\r\nhost: h\r\na: ";
        format!("{start}{}\r\n\r\n", "x".repeat(size - start.len() - 4))
    };
    answer_to(rig.node.admin, head_of(256 * KIB)).await?.is(200);
    for port in [rig.node.listen, rig.node.admin] {
        for size in [256 * KIB + 1, 260 * KIB, 300 * KIB] {
            answer_to(port, head_of(size)).await?.is_error(400, "RequestHeaderSectionTooLarge");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_head_behind_good_requests_spoils_none_of_their_replies() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put_warm("data/k", LARGE).await?;
    let mut socket = begun(rig.node.listen, rig.via.get("data/k")).await?;
    socket.send_head(&rig.via.get("data/missing").build()?).await?;
    socket.send("no HTTP at all\r\n\r\n").await?;
    socket.reply().await?.holds(&data);
    socket.reply().await?.is_error(404, "NoSuchKey");
    socket.reply().await?.is_error(400, "BadRequest");
    Ok(())
}

#[tokio::test]
async fn a_head_just_within_the_limits_is_served() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/k", 100).await?;
    let padded = |request: Request, number| request.header(&format!("x-pad-{number}"), "x".repeat(450));
    (0..500).fold(rig.via.get("data/k"), padded).await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn names_and_queries_have_limits() -> Result<()> {
    let rig = Rig::start().await?;
    let longest = format!("data/{}", "é".repeat(512));
    rig.via.put(&longest, "kept").await?.is(200);
    rig.via.get(&longest).await?.holds("kept");
    rig.store.reset_counts();
    for method in [Method::PUT, Method::GET, Method::DELETE] {
        rig.via.request(method, &format!("{longest}x")).await?.is_error(400, "KeyTooLongError");
    }
    rig.via.get(&format!("{}/k", "b".repeat(256))).await?.is_error(400, "InvalidBucketName");
    let query = format!("/data?{}", "a&".repeat(513));
    rig.node.anonymous().raw(Method::GET, &query).await?.is_error(400, "InvalidURI");
    assert_eq!(rig.count(|_| true), 0);
    Ok(())
}

#[tokio::test]
async fn a_body_that_says_it_is_too_large_is_refused_unread() -> Result<()> {
    let rig = Rig::start().await?;
    for (target, length) in [("/data?delete", 8 * MIB), ("/", 128 * KIB), ("/?x-nearside=hand-in", 16 * KIB)] {
        let head = |framing: String| format!("POST {target} HTTP/1.1\r\nhost: h\r\n{framing}\r\n\r\n");
        let stated = head(format!("expect: 100-continue\r\ncontent-length: {}", length + 1));
        let unstated =
            format!("{}{:x}\r\n{}", head("transfer-encoding: chunked".into()), 99 * MIB, " ".repeat(length + 1));
        for request in [stated, unstated] {
            answer_to(rig.node.listen, request).await?.is_error(400, "MaxMessageLengthExceeded");
        }
    }
    let endless = format!("PUT /data/k HTTP/1.1\r\nhost: h\r\ncontent-length: {}\r\n\r\n", (5u64 << 40) + 1);
    answer_to(rig.node.listen, endless).await?.is_error(400, "EntityTooLarge");
    rig.node.until_zero("nearside_client_memory_bytes").await
}

#[tokio::test]
async fn a_delete_has_limits_on_its_keys_depth_and_elements() -> Result<()> {
    let rig = Rig::start().await?;
    delete_objects(&rig.via, "data", &["k"; 10_001]).await?.is_error(400, "MalformedXML");
    for document in ["<a>".repeat(33), "<a/>".repeat(200_001), format!("<Key>{}</Key>", "k".repeat(17 * KIB))] {
        rig.via.post("data", document).query("delete", "").await?.is_error(400, "MalformedXML");
    }
    assert_eq!(rig.count(|_| true), 0);
    let keys: Vec<_> = (0..1000).map(|number| format!("{number:04}{}", "k".repeat(1020))).collect();
    rig.store.put(&format!("data/{}", keys[999]), "old");
    delete_objects(&rig.via, "data", &keys.iter().map(String::as_str).collect::<Vec<_>>()).await?.is(200);
    assert!(rig.store.keys("data").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_staged_upload_has_limits_on_its_parts() -> Result<()> {
    let (_site, _node, via) = staging(Stage::Disk).await?;
    let mut upload = Upload::create(&via, "data/k").await?;
    for number in [0, 10_001] {
        upload.part(number).body("part").await?.is_error(400, "InvalidArgument");
    }
    let data = pattern(1, 2 * KIB);
    upload.add(10_000, data.clone()).await?;
    let part = "<Part><PartNumber>1</PartNumber><ETag>e</ETag></Part>";
    for document in [part.repeat(10_001), "<Part>".repeat(33)] {
        upload.request(Method::POST).body(document).await?.is_error(400, "MalformedXML");
    }
    upload.request(Method::POST).body(" ".repeat(4 * MIB + 1)).await?.is_error(400, "MaxMessageLengthExceeded");
    upload.complete().await?.is(200);
    via.get("data/k").await?.holds(&data);
    Ok(())
}

/// Sends `piece` again and again, never pausing for long, until the node answers.
async fn drip(socket: &mut Socket, piece: &str) -> Result<Reply> {
    until("the node answers", async || {
        socket.send(piece).await?;
        Ok(socket.has_input().await)
    })
    .await?;
    socket.reply().await
}

#[tokio::test]
async fn a_head_that_trickles_is_timed_out() -> Result<()> {
    let rig = Rig::start().await?;
    rig.node.set("head_timeout_ms", 300).await?;
    let mut socket = Socket::connect(rig.node.listen).await?;
    socket.send("GET /data/k HTTP/1.1\r\nx: ").await?;
    drip(&mut socket, "x").await?.is_error(400, "RequestTimeout");
    Ok(())
}

#[tokio::test]
async fn a_body_that_drips_is_timed_out_and_stores_nothing() -> Result<()> {
    let rig = Rig::start().await?;
    rig.node.set("body_patience_ms", 500).await?;
    for length in [100 * KIB, MIB] {
        let put = rig.via.put("data/k", pattern(1, length)).payload_hash("UNSIGNED-PAYLOAD");
        drip(&mut begun(rig.node.listen, put).await?, "x").await?.is_error(400, "RequestTimeout");
    }
    assert!(rig.store.data("data/k").is_none());
    Ok(())
}

#[tokio::test]
async fn a_slow_upload_outlasts_every_timeout() -> Result<()> {
    let rig = Rig::start().await?;
    for knob in ["body_patience_ms", "head_timeout_ms", "idle_timeout_ms"] {
        rig.node.set(knob, 2000).await?;
    }
    let data = pattern(1, 300 * KIB);
    let mut socket = begun(rig.node.listen, rig.via.put("data/k", data.clone())).await?;
    let mut pace = tokio::time::interval(Duration::from_millis(10));
    for piece in data.chunks(KIB) {
        pace.tick().await;
        socket.send(piece).await?;
    }
    socket.reply().await?.is(200);
    assert_eq!(rig.store.data("data/k"), Some(data));
    Ok(())
}

#[tokio::test]
async fn only_connections_without_a_request_expire() -> Result<()> {
    let rig = Rig::start().await?;
    let (data, gate) = (rig.put_warm("data/k", LARGE).await?, Gate::default());
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/slow"));
    let waiting = begin(rig.via.put("data/slow", "body"));
    until_held(&gate).await?;
    let mut unread = begun(rig.node.listen, rig.via.get("data/k")).await?;
    let mut used = begun(rig.node.listen, rig.via.get("data/k")).await?;
    used.reply().await?.holds(&data);
    let mut silent = Socket::connect(rig.node.listen).await?;
    rig.node.set("idle_timeout_ms", 1500).await?;
    assert_eq!((used.drain().await?, silent.drain().await?), (0, 0));
    unread.reply().await?.holds(&data);
    gate.open();
    waiting.await??.is(200);
    Ok(())
}

#[tokio::test]
async fn a_connection_gives_back_its_buffers_and_serves_on() -> Result<()> {
    let authority = Authority::new()?;
    let rig = Rig::set_up(|setup| {
        let (cert, key) = (setup.write("cert.pem", &authority.cert_pem), setup.write("key.pem", &authority.key_pem));
        setup.tables = format!("[tls]\ncert_file = {cert:?}\nkey_file = {key:?}");
    })
    .await?;
    let data = pattern(1, MIB);
    for client in [rig.via.clone(), Client { tls: Some(authority.client.clone()), ..rig.via.clone() }] {
        let mut connection = client.connect().await?;
        for request in [client.put("data/k", data.clone()), client.get("data/k"), client.get("data/k")] {
            connection.send(request.build()?).await?.is(200);
            rig.node.until_zero("nearside_client_memory_bytes").await?;
        }
    }
    // The next request has begun in the buffer that is given back.
    let mut socket = begun(rig.node.listen, rig.via.put("data/k", data.clone())).await?;
    socket.send([&data[..], b"GET /data/k HT"].concat()).await?;
    socket.reply().await?.is(200);
    rig.node.until_zero("nearside_client_memory_bytes").await?;
    socket.send("TP/1.1\r\nhost: h\r\n\r\n").await?;
    socket.reply().await?.is_error(403, "AccessDenied");
    Ok(())
}

#[tokio::test]
async fn the_longest_idle_connection_makes_way() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.prelude = FEW_FILES).await?;
    let mut idle = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        let mut connection = rig.via.connect().await?;
        connection.send(rig.via.head("data").build()?).await?.is(200);
        idle.push(connection);
    }
    for index in (0..idle.len()).filter(|index| *index != 1) {
        idle[index].send(rig.via.head("data").build()?).await?.is(200);
    }
    until_served(rig.via.head("data")).await?;
    until("the longest idle one is closed", async || Ok(!idle[1].is_open().await)).await?;
    idle.remove(1);
    for connection in &mut idle {
        connection.send(rig.via.head("data").build()?).await?.is(200);
    }
    Ok(())
}

#[tokio::test]
async fn silent_connections_shut_nobody_out_of_either_port() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.prelude = FEW_FILES).await?;
    let mut silent = Vec::new();
    for (port, count) in [(rig.node.listen, 200), (rig.node.admin, 40)] {
        for _ in 0..count {
            silent.push(Socket::connect(port).await?);
        }
    }
    until_served(rig.via.head("data")).await?;
    until_served(rig.node.admin().get("healthz")).await?;
    assert_eq!(silent[0].drain().await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_newcomer_is_told_to_slow_down_while_every_connection_works() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.prelude = FEW_FILES).await?;
    let gate = Gate::default();
    rig.store.fail_always(Fault::HoldRequest(gate.clone()), on("PUT", "data/k"));
    let held: Vec<_> = (0..MAX_CONNECTIONS).map(|_| begin(rig.via.put("data/k", "body"))).collect();
    until("all are at the store", async || Ok(gate.arrivals() == MAX_CONNECTIONS)).await?;
    for request in [rig.via.get("data/k"), rig.via.put("data/large", pattern(1, MIB))] {
        let mut socket = begun(rig.node.listen, request.clone()).await?;
        socket.send(request.build()?.body()).await?;
        socket.reply().await?.is_error(503, "SlowDown");
    }
    assert_eq!(limited(&rig.node, "connections").await?, 2.0);
    gate.open();
    for put in held {
        put.await??.is(200);
    }
    until_served(rig.via.get("data/k")).await
}

#[tokio::test]
async fn a_stalled_sender_makes_way_if_nobody_is_idle() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.prelude = FEW_FILES).await?;
    let mut stalled = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        let mut socket = begun(rig.node.listen, rig.via.put("data/k", "body").header("expect", "100-continue")).await?;
        socket.reply().await?.is(100);
        stalled.push(socket);
    }
    until_served(rig.via.head("data")).await?;
    stalled[0].reply().await?.is_error(503, "SlowDown");
    stalled[1].send("body").await?;
    stalled[1].reply().await?.is(200);
    Ok(())
}

#[tokio::test]
async fn idle_connections_make_way_when_descriptors_run_out() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", MIB);
    let (before, mut idle) = (rig.node.process.open_descriptors()?, Vec::new());
    for _ in 0..40 {
        idle.push(Socket::connect(rig.node.listen).await?);
    }
    until("all are in", async || Ok(rig.node.metric("nearside_connections", &[]).await? == 40.0)).await?;
    rig.node.process.limit_descriptors(before as u64 + 38)?;
    // A refusal or a cut reply is tried again. A whole reply must be right the first time.
    let is_read = async || match rig.via.get("data/k").await {
        Ok(reply) if reply.status != 503 => {
            reply.holds(&data);
            true
        }
        _ => false,
    };
    // A read may get by on a reserve descriptor before any connection has been idle for long enough.
    until("a read has made room", async || Ok(is_read().await && idle[0].has_input().await)).await?;
    assert_eq!(idle[0].drain().await?, 0);
    assert!(limited(&rig.node, "files").await? > 0.0);
    Ok(())
}

#[tokio::test]
async fn a_lack_of_descriptors_closes_idle_connections_before_any_reply() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let (data, mut paused) = (rig.put_warm("data/k", LARGE).await?, Vec::new());
    for _ in 0..4 {
        paused.push(begun(rig.node.listen, rig.via.get("data/k")).await?);
    }
    // When a head that began after theirs has run out of time, the readers have been stalled for long enough.
    rig.node.set("head_timeout_ms", 3000).await?;
    // It stays open, as a gap below the idle ones' descriptors would put them beyond the limit, and of no use.
    let mut slow = Socket::connect(rig.node.listen).await?;
    drip(&mut slow, "G").await?.is(400);
    let mut idle = [Socket::connect(rig.node.admin).await?, Socket::connect(rig.node.admin).await?];
    for socket in &mut idle {
        socket.send("GET /healthz HTTP/1.1\r\n\r\n").await?;
        socket.reply().await?.is(200);
    }
    // A connection counts as idle after 100 ms.
    tokio::time::sleep(Duration::from_millis(300)).await;
    rig.node.process.limit_descriptors(rig.node.process.lowest_free_descriptor()?)?;
    let _newcomer = Socket::connect(rig.node.listen).await?;
    assert_eq!(idle[0].drain().await?, 0);
    // The node now has all that it needs, so even a limit that lasts must cost no reader.
    tokio::time::sleep(Duration::from_millis(300)).await;
    rig.node.process.limit_descriptors(1000)?;
    for reader in &mut paused {
        reader.reply().await?.holds(&data);
    }
    Ok(())
}

#[tokio::test]
async fn taking_the_last_descriptor_costs_no_reply() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/k", LARGE).await?;
    let mut paused = begun(rig.node.listen, rig.via.get("data/k")).await?;
    // A reader counts as stalled after 2 s.
    tokio::time::sleep(Duration::from_secs(3)).await;
    rig.node.process.limit_descriptors(rig.node.process.lowest_free_descriptor()? + 1)?;
    rig.node.admin().get("healthz").await?.is(200);
    rig.node.process.limit_descriptors(1000)?;
    paused.reply().await?.holds(&data);
    assert_eq!(limited(&rig.node, "files").await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn without_any_descriptor_it_refuses_and_then_recovers() -> Result<()> {
    let mut rig = Rig::with(FOREVER).await?;
    let (cached, cold) = (rig.put_warm("data/cached", MIB).await?, rig.put("data/cold", MIB));
    // So that the block's file is not open, and no connection to the store is at hand.
    rig.crash_and_restart().await?;
    rig.node.until_zero("nearside_cache_scanning").await?;
    let mut reads = Vec::new();
    for path in ["data/cached", "data/cold"] {
        let mut socket = Socket::connect(rig.node.listen).await?;
        let mut head = format!("GET /{path} HTTP/1.1\r\n");
        for (name, value) in rig.via.get(path).build()?.headers() {
            head += &format!("{name}: {}\r\n", value.to_str()?);
        }
        socket.send(head).await?;
        reads.push(socket);
    }
    until("both are in", async || Ok(rig.node.metric("nearside_connections", &[]).await? == 2.0)).await?;
    rig.node.process.limit_descriptors(0)?;
    for socket in &mut reads {
        socket.send("\r\n").await?;
    }
    for socket in &mut reads {
        socket.reply().await?.is(503);
    }
    rig.node.process.limit_descriptors(1000)?;
    rig.via.get("data/cached").await?.holds(&cached).source("hit");
    rig.via.get("data/cold").await?.holds(&cold);
    let is_hit = async || Ok(rig.via.get("data/cold").await?.header("x-nearside-cache") == Some("hit"));
    until("the cache takes blocks again", is_hit).await
}

#[tokio::test]
async fn both_ports_answer_while_requests_hold_every_descriptor() -> Result<()> {
    let rig = Rig::start().await?;
    let gate = Gate::default();
    rig.store.fail_always(Fault::HoldRequest(gate.clone()), on("PUT", "data/k"));
    let held: Vec<_> = (0..10).map(|_| begin(rig.via.put("data/k", "body"))).collect();
    until("all are at the store", async || Ok(gate.arrivals() == held.len())).await?;
    rig.node.process.limit_descriptors(rig.node.process.lowest_free_descriptor()?)?;
    for _ in 0..10 {
        rig.via.get("data/k").await?.is_error(503, "SlowDown");
        rig.node.admin().get("healthz").await?.is(200);
    }
    assert!(limited(&rig.node, "files").await? > 0.0);
    gate.open();
    for put in held {
        put.await??.is(200);
    }
    until_served(rig.via.get("data/k")).await
}

#[tokio::test]
async fn a_request_for_which_there_is_no_memory_is_told_to_slow_down() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/k", MIB).await?;
    rig.node.set("client_memory_bytes", 100 << 10).await?;
    let large_head = rig.via.get("data/k").header("x-pad", "x".repeat(100 * KIB));
    let bypass = rig.via.get("data/k").header("cache-control", "no-store");
    for request in [large_head, bypass.clone(), rig.via.put("data/new", data.clone())] {
        let mut socket = begun(rig.node.listen, request.clone()).await?;
        socket.send(request.build()?.body()).await?;
        socket.reply().await?.is_error(503, "SlowDown");
    }
    assert!(rig.store.data("data/new").is_none());
    rig.via.get("data/k").await?.holds(&data).source("hit");
    rig.via.put("data/small", "body").await?.is(200);
    assert_eq!(limited(&rig.node, "memory").await?, 3.0);
    rig.node.set("client_memory_bytes", 0).await?;
    bypass.await?.holds(&data);
    rig.node.until_zero("nearside_client_memory_bytes").await
}

#[tokio::test]
async fn stalled_clients_give_up_their_memory_to_one_that_needs_it() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", LARGE);
    let mut reader = begun(rig.node.listen, rig.via.get("data/k").header("cache-control", "no-store")).await?;
    assert_eq!(reader.status().await?, 200);
    let mut sender = begun(rig.node.listen, rig.via.post("data", " ".repeat(MIB)).query("delete", "")).await?;
    sender.send(" ".repeat(100 * KIB)).await?;
    let is_held = async || Ok(rig.node.metric("nearside_client_memory_bytes", &[]).await? >= (456 * KIB) as f64);
    until("both hold memory", is_held).await?;
    rig.node.set("client_memory_bytes", 800 << 10).await?;
    let is_stored =
        async || Ok(rig.via.put("data/new", data.slice(..MIB)).await.is_ok_and(|reply| reply.status == 200));
    until("an upload has room", is_stored).await?;
    sender.reply().await?.is_error(503, "SlowDown");
    assert!(reader.drain().await? < LARGE);
    Ok(())
}

#[tokio::test]
async fn the_memory_for_clients_is_a_third_of_the_process_limit() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.prelude = "ulimit -d 1572864").await?;
    assert_eq!(rig.node.metric("nearside_client_memory_limit_bytes", &[]).await?, (512 * MIB) as f64);
    Ok(())
}

#[tokio::test]
async fn readers_that_have_stopped_hold_nothing_that_others_need() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put("data/k", LARGE);
    let mut stalled = Vec::new();
    // More than there are turns for large buffers, or scratch buffers.
    for number in 0..200 {
        let control = if number % 4 == 0 { "no-transform" } else { "no-store" };
        let mut socket = Socket::connect_narrow(rig.node.listen).await?;
        socket.send_head(&rig.via.get("data/k").header("cache-control", control).build()?).await?;
        until("its reply begins", async || Ok(socket.has_input().await)).await?;
        stalled.push(socket);
    }
    rig.node.settle().await?;
    let other = rig.put_warm("data/other", LARGE).await?;
    rig.via.get("data/other").await?.holds(&other).source("hit");
    rig.via.get("data/other").header("cache-control", "no-store").await?.holds(&other);
    for number in [0, 1, 199] {
        stalled[number].reply().await?.holds(&data);
    }
    drop(stalled);
    rig.node.until_zero("nearside_client_memory_bytes").await
}

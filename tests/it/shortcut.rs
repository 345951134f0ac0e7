//! A plain hit is answered without hyper. It gets the reply, and needs the rights, that the full route would give it.

use std::time::{Duration, SystemTime};

use http::Method;

use crate::support::wire::Socket;
use crate::support::*;

/// A header that the shortcut does not know, and that changes nothing else.
fn in_full(request: Request) -> Request {
    request.header("x-trace", "1")
}

/// Only the shortcut begins a head with the id of the request.
fn took_shortcut(reply: &Reply) -> bool {
    reply.headers.keys().next().is_some_and(|name| name == "x-amz-request-id")
}

/// The reply, and by how much it raised each count.
async fn counted(rig: &Rig, request: Request) -> Result<(Reply, Vec<f64>)> {
    let (before, reply) = (counts(rig).await?, request.await?);
    Ok((reply, counts(rig).await?.iter().zip(before).map(|(now, before)| now - before).collect()))
}

/// The shortcut declines when the kernel has dropped a page, or preempted a look at one. The full route puts that right.
async fn by_shortcut(rig: &Rig, request: &Request) -> Result<(Reply, Vec<f64>)> {
    for _ in 0..5 {
        let outcome = counted(rig, request.clone()).await?;
        if took_shortcut(&outcome.0) {
            return Ok(outcome);
        }
    }
    anyhow::bail!("the shortcut declines {:?}", request.headers)
}

#[tokio::test]
async fn both_routes_give_the_same_reply_and_count_it_alike() -> Result<()> {
    let rig = Rig::with(DATA_SET).await?;
    for size in [100, 100 * KIB, 2 * MIB] {
        let (path, data) = (format!("data/a b/{size}"), pattern(1, size));
        let put = rig.direct.put(&path, data.clone()).header("x-amz-checksum-crc32", Algorithm::Crc32.of(&data));
        put.header("x-amz-meta-step", "7").header("cache-control", "max-age=1").await?.is(200);
        let get = rig.via.get(&path);
        let etag = get.clone().header("x-amz-checksum-mode", "ENABLED").await?.etag();
        rig.node.settle().await?;
        for request in [
            get.clone().range("5-50").header("if-match", &etag),
            get.clone().range("-7"),
            get.clone().range("9-"),
            get.clone().header("x-amz-checksum-mode", "ENABLED"),
            get.clone().query("x-id", "GetObject"),
            rig.via.head(&path),
        ] {
            let (short, full) = (by_shortcut(&rig, &request).await?, counted(&rig, in_full(request)).await?);
            assert!(!took_shortcut(&full.0));
            let outcomes = [short, full].map(|(mut reply, counts)| {
                assert!(["date", "x-amz-request-id"].iter().all(|name| reply.headers.remove(*name).is_some()));
                (reply.status, reply.headers, reply.body, counts)
            });
            assert!(outcomes[0] == outcomes[1], "{:?}", outcomes.iter().map(|it| (&it.1, &it.3)).collect::<Vec<_>>());
        }
    }
    Ok(())
}

async fn counts(rig: &Rig) -> Result<Vec<f64>> {
    let mut counts = Vec::new();
    for name in ["requests_total", "reads_total", "read_bytes_total", "origin_requests_saved_total"] {
        counts.push(rig.node.metric(&format!("nearside_{name}"), &[]).await?);
    }
    Ok(counts)
}

#[tokio::test]
async fn a_cached_slice_takes_it_too() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let (data, range) = (rig.put("data/k", 2 * BLOCK), rig.via.get("data/k").range("1000000-1000099"));
    range.clone().await?.source("miss");
    rig.node.settle().await?;
    by_shortcut(&rig, &range).await?.0.holds(&data[1_000_000..1_000_100]).source("hit");
    Ok(())
}

#[tokio::test]
async fn a_connection_that_has_had_hits_earns_no_other_request_anything() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    rig.store.set_user(User::new(&keys("bob")));
    let data = rig.put_warm("data/k", KIB).await?;
    let as_caller = |keys| Client::new(rig.node.listen, keys).get("data/k");
    let mut other_key = rig.via.get("data/other").build()?;
    *other_key.uri_mut() = "/data/k".parse()?;
    let mut other_range = rig.via.get("data/k").range("0-1").build()?;
    other_range.headers_mut().insert("range", "bytes=0-2".parse()?);
    let mut other_method = rig.via.head("data/k").build()?;
    *other_method.method_mut() = Method::GET;
    let mut connection = rig.via.connect().await?;
    for (request, code) in [
        (other_key, "SignatureDoesNotMatch"),
        (other_range, "SignatureDoesNotMatch"),
        (other_method, "SignatureDoesNotMatch"),
        (as_caller(Some(Keys::new("admin", "a guess"))).build()?, "SignatureDoesNotMatch"),
        (rig.via.get("data/k").header("x-amz-security-token", "t").build()?, "InvalidToken"),
        (
            rig.via.get("data/k").signed_at(SystemTime::now() - Duration::from_secs(1000)).build()?,
            "RequestTimeTooSkewed",
        ),
        (as_caller(Some(keys("bob"))).build()?, "AccessDenied"),
        (as_caller(None).build()?, "AccessDenied"),
    ] {
        for _ in 0..2 {
            connection.send(rig.via.get("data/k").build()?).await?.holds(&data).source("hit");
        }
        connection.send(request).await?.is_error(403, code);
    }
    Ok(())
}

#[tokio::test]
async fn hits_and_other_requests_that_come_in_one_piece_are_answered_in_order() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let (small, large) = (rig.put_warm("data/small", 10).await?, rig.put_warm("data/large", 60 * KIB).await?);
    let (cold, mut bytes) = (rig.put("data/cold", 20), Vec::new());
    let order = [("small", &small), ("large", &large), ("cold", &cold), ("small", &small), ("large", &large)].repeat(8);
    for (key, _) in &order {
        let request = rig.via.get(&format!("data/{key}")).build()?;
        let line = |(name, value): (_, &http::HeaderValue)| Ok(format!("{name}: {}\r\n", value.to_str()?));
        let lines = request.headers().iter().map(line).collect::<Result<String>>()?;
        bytes.extend(format!("GET {} HTTP/1.1\r\n{lines}\r\n", request.uri().path()).bytes());
    }
    let mut socket = Socket::connect(rig.node.listen).await?;
    socket.send(bytes).await?;
    for (_, data) in order {
        socket.reply().await?.holds(data);
    }
    Ok(())
}

//! An origin that fails, stalls or says one thing and means another.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;

use crate::support::*;

#[tokio::test]
async fn the_origins_errors_keep_status_code_and_request_id() -> Result<()> {
    let rig = Rig::start().await?;
    let requests = [
        (rig.via.get("data/missing"), 404, "NoSuchKey"),
        (rig.via.get("nowhere/k"), 404, "NoSuchBucket"),
        (rig.via.put("data/k", "").header("x-amz-storage-class", "TAPE"), 400, "InvalidStorageClass"),
    ];
    for (request, status, code) in requests {
        let reply = request.await?;
        reply.is_error(status, code).has("x-amz-request-id", &rig.store.requests().last().unwrap().request_id());
    }
    Ok(())
}

#[tokio::test]
async fn slow_down_is_retried_a_few_times_then_relayed_and_never_kept() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put("data/k", MIB);
    rig.store.fail_always(Fault::Error(503, "SlowDown"), |_| true);
    let (list, head, get) = (rig.via.get("data").query("list-type", 2), rig.via.head("data/k"), rig.via.get("data/k"));
    for request in [&list, &get] {
        rig.store.reset_counts();
        request.clone().await?.is_error(503, "SlowDown");
        assert_eq!(rig.count(|_| true), 4);
    }
    rig.store.reset_counts();
    head.clone().await?.is(503);
    assert_eq!(rig.count(|_| true), 4);

    rig.store.clear_faults();
    rig.store.fail(2, Fault::Error(503, "SlowDown"), |_| true);
    assert_eq!(list.await?.elements("Key"), ["k"]);
    rig.store.fail(2, Fault::Error(500, "InternalError"), |_| true);
    head.await?.is(200);
    rig.store.fail(2, Fault::DropRequest, |_| true);
    get.await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn a_failing_later_block_is_retried_within_the_reply() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 2 * BLOCK);
    let second_block = |request: &Logged| request.header("range").is_some_and(|range| !range.starts_with("bytes=0-"));
    rig.store.fail(2, Fault::Error(503, "SlowDown"), second_block);
    rig.via.get("data/k").await?.holds(&data);
    assert_eq!(rig.count(|request| request.status == Some(503)), 2);
    Ok(())
}

#[tokio::test]
async fn a_cached_object_is_not_served_on_a_failed_validation() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/k", 100).await?;
    rig.store.fail_always(Fault::Error(503, "SlowDown"), |_| true);
    rig.via.get("data/k").await?.is_error(503, "SlowDown");
    Ok(())
}

#[tokio::test]
async fn to_tier_a_500_for_tags_is_a_failure_only_if_the_key_is_still_there() -> Result<()> {
    let ((rig, _), gate) = (tiers::idle_rig().await?, Gate::default());
    rig.put("data/gone", tiers::SIZE);
    let is_for_tags = |request: &Logged| request.param("tagging").is_some() && !staging::is_probe(request);
    rig.store.fail(1, Fault::HoldReply(gate.clone()), on("HEAD", "data/gone"));
    rig.store.fail_always(Fault::Error(500, "InternalError"), is_for_tags);
    let is_for_acl = |request: &Logged| request.path == "data/gone" && request.param("acl").is_some();
    rig.store.fail_always(Fault::Error(501, "NotImplemented"), is_for_acl);
    let run = tiers::begin_tier(&rig, 61, &[])?;
    until_held(&gate).await?;
    rig.store.remove("data/gone");
    gate.open();
    let (is_success, report) = tiers::outcome(run).await?;
    assert!(!is_success && report["left"]["changed"]["objects"] == 1, "{report}");
    assert_eq!(report["failures"], serde_json::json!(["idle: the store answered 500 InternalError"]));
    Ok(())
}

#[tokio::test]
async fn a_write_is_sent_once() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.fail(1, Fault::Error(500, "InternalError"), |_| true);
    rig.via.put("data/k", "body").await?.is_error(500, "InternalError");
    rig.store.fail(1, Fault::DropReply, |_| true);
    assert!(rig.via.put("data/k", "").header("if-none-match", "*").await?.status >= 500);
    assert_eq!(rig.count(|_| true), 2);
    Ok(())
}

#[tokio::test]
async fn a_refusal_in_the_middle_of_an_upload_reaches_the_client() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.fail_always(Fault::EarlyError(403, "AccessDenied"), on("PUT", "data/k"));
    let put = rig.via.put("data/k", pattern(1, 32 * MIB)).payload_hash("UNSIGNED-PAYLOAD").build()?;
    for _ in 0..10 {
        // As most clients do, this one looks for a reply only once it has sent everything.
        let mut socket = wire::Socket::connect(rig.node.listen).await?;
        socket.send_head(&put).await?;
        socket.send(put.body()).await?;
        socket.reply().await?.is_error(403, "AccessDenied");
    }
    Ok(())
}

#[tokio::test]
async fn an_origin_that_is_gone_gives_an_error_document() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.fail_always(Fault::DropRequest, |_| true);
    for request in [rig.via.get("data/k"), rig.via.put("data/k", "x")] {
        let reply = request.await?;
        assert!(reply.status >= 500 && reply.element("Code").is_ok(), "{} {}", reply.status, reply.text());
    }
    rig.node.admin().get("healthz").await?.is(200);
    Ok(())
}

#[tokio::test]
async fn an_error_inside_a_200_is_relayed_and_changes_nothing() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let old = rig.put_warm("data/k", 100).await?;
    rig.put("data/source", 100);
    let upload = Upload::of(&rig.via, "data/k", "new").await?;
    let copy_part = upload.part(2).header("x-amz-copy-source", "data/source");
    for request in [upload.complete(), copy(&rig.via, "data/source", "data/k"), copy_part] {
        rig.store.fail(1, Fault::ErrorIn200, |request| request.method != "HEAD");
        request.await?.is_error(200, "InternalError");
        rig.via.get("data/k").await?.holds(&old);
    }
    upload.complete().await?.is(200);
    rig.via.get("data/k").await?.holds("new");
    Ok(())
}

#[tokio::test]
async fn a_slow_complete_keeps_its_client_alive_and_may_be_repeated() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let old = rig.put_warm("data/k", 100).await?;
    let upload = Upload::of(&rig.via, "data/k", "new").await?;
    let gate = Gate::default();
    rig.store.fail(1, Fault::SpacesUntil(gate.clone()), on("POST", "data/k"));
    let mut connection = rig.via.connect().await?;
    let mut complete = connection.begin(upload.complete().build()?).await?;
    until("a space arrives", async || {
        let frame = complete.body_mut().frame().await.context("the reply ended early")??;
        Ok(frame.data_ref().is_some_and(|data| data.ends_with(b" ")))
    })
    .await?;
    // The 200 is out, and the key has not changed yet.
    rig.via.get("data/k").await?.holds(&old);
    gate.open();
    let etag = Reply::collect(complete).await?.element("ETag")?;
    rig.via.get("data/k").await?.holds("new").has("etag", &etag);
    assert_eq!(upload.complete().await?.element("ETag")?, etag);
    Ok(())
}

#[tokio::test]
async fn a_body_cut_by_the_origin_is_never_published() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put("data/k", 2 * BLOCK);
    rig.store.fail_always(Fault::CutBody(MIB), |_| true);
    // The node may resume, fail or cut the reply; it must not pass off a part as the whole.
    if let Ok(reply) = rig.via.get("data/k").await.and_then(Reply::ok) {
        reply.holds(&data);
    }
    rig.node.settle().await?;
    rig.store.clear_faults();
    rig.via.get("data/k").await?.holds(&data);
    rig.node.settle().await?;
    rig.via.get("data/k").await?.holds(&data).source("hit");
    Ok(())
}

#[tokio::test]
async fn one_cut_costs_the_reader_nothing() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 2 * BLOCK);
    rig.store.fail(1, Fault::CutBody(MIB), on("GET", "data/k"));
    rig.via.get("data/k").await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn a_forwarded_body_that_is_cut_does_not_look_whole() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/k", MIB);
    rig.node.set("origin_deadline_divisor", 25).await?;
    rig.store.fail_always(Fault::CutBody(1000), |_| true);
    assert!(rig.via.get("data/k").header("cache-control", "no-store").await.is_err());
    Ok(())
}

#[tokio::test]
async fn bytes_under_a_weak_etag_never_pass_for_the_validated_version() -> Result<()> {
    // An origin that ignores `If-Match`, and has a new version by the time of the GET.
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let reply = http::Response::builder().header("content-length", 3);
        let reply = match *request.method() {
            http::Method::HEAD => reply.header("etag", "\"old\""),
            _ => reply.status(206).header("etag", "W/\"new\"").header("content-range", "bytes 0-2/3"),
        };
        reply.body("new".to_owned())
    };
    let origin = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let node = Setup::new(&format!("http://{}", origin.local_addr()?))?.start().await?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = origin.accept().await {
            let (socket, service) = (hyper_util::rt::TokioIo::new(socket), hyper::service::service_fn(answer));
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(socket, service));
        }
    });
    node.client("admin").get("data/k").range("-3").await?.holds("new").has("etag", "W/\"new\"").source("bypass");
    assert!(node.blocks().is_empty());
    Ok(())
}

/// Like MinIO at its worst: after a 412 it closes the connection, just as the next request arrives on it.
async fn hang_up_after_refusals(listener: tokio::net::TcpListener) -> Result<()> {
    loop {
        let (socket, has_refused) = (listener.accept().await?.0, AtomicBool::new(false));
        let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let refuses = request.headers().contains_key("if-none-match");
            let hangs_up = has_refused.swap(refuses, Relaxed);
            async move {
                anyhow::ensure!(!hangs_up, "hanging up");
                request.into_body().collect().await?;
                let reply = http::Response::builder().status(if refuses { 412 } else { 200 }).header("etag", "\"1\"");
                Ok(reply.body(String::new())?)
            }
        });
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

#[tokio::test]
async fn no_write_is_sent_on_the_connection_of_a_refused_put() -> Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let node = Setup::new(&format!("http://{}", listener.local_addr()?))?.start().await?;
    tokio::spawn(hang_up_after_refusals(listener));
    let via = node.client("admin");
    for _ in 0..5 {
        via.put("data/k", "").header("if-none-match", "*").await?.is(412);
        via.put("data/k", "").await?.is(200);
    }
    Ok(())
}

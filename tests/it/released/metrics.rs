//! Every scrape of any test is held to `testbed/metrics.txt`. These make sure that what it lists does come up.

use crate::support::metrics::{Released, Scrape};
use crate::support::pool::Pool;
use crate::support::staging::{SLOW, Stage, staging};
use crate::support::wire::Socket;
use crate::support::*;

#[track_caller]
fn assert_every_value(scrape: &Scrape, name: &str, label: &str) {
    let (_, values) = Released::of(name).unwrap().labels.iter().find(|(known, _)| *known == label).unwrap();
    let is_absent = |value: &&&str| scrape.values(name, &[&format!("{label}={value:?}")]).unwrap().is_empty();
    assert_eq!(values.iter().filter(is_absent).collect::<Vec<_>>(), [&""; 0], "{name} lacks these values of {label}");
}

#[tokio::test]
async fn every_metric_has_its_type() -> Result<()> {
    let rules = "[[rule]]\nprefix = \"data/staged/\"\nstage = \"disk\"\nstage_copies = 1\n\
                 [[rule]]\nprefix = \"data/tiered/\"\narchive_after = \"60d\"\nlist_max_age = \"1m\"\n";
    let pool = Pool::set_up(2, |_, setup| setup.tables += rules).await?;
    let (node, via) = (&pool.nodes[0], pool.via(0));
    via.get(&pool.put_owned_by(1, MIB).await?.0).await?.is(200);
    via.get("data/k").header("cache-control", "no-store").await?.is(404);
    via.put("data/staged/small", "").await?.is(200);
    via.post("data/k", "").query("uploads", "").await?.is(200);
    via.get("data").query("prefix", "tiered/").await?.is(200);
    via.head("data/k").await?.is(404);
    via.delete("data/k").await?.is(204);
    via.request(http::Method::OPTIONS, "data/k").await?;
    let mut socket = Socket::connect(node.listen).await?;
    socket.send("no HTTP\r\n\r\n").await?;
    socket.reply().await?.is(400);
    tiers::go_to_day(node, 1).await?;
    node.until_staging().await?;

    let scrape = node.scrape().await?;
    for Released { name, kind, .. } in Released::all() {
        assert!(scrape.0.contains(&format!("# TYPE {name} {kind}\n")), "no {kind} {name} in {}", scrape.0);
    }
    for (name, label) in [
        ("nearside_requests_total", "method"),
        ("nearside_origin_requests_total", "method"),
        ("nearside_reads_total", "source"),
        ("nearside_read_bytes_total", "source"),
        ("nearside_peers", "state"),
        ("nearside_peer_request_duration_seconds_count", "call"),
        ("nearside_peer_request_duration_seconds_bucket", "le"),
        ("nearside_origin_request_duration_seconds_bucket", "le"),
        ("nearside_request_duration_seconds_bucket", "le"),
    ] {
        assert_every_value(&scrape, name, label);
    }
    pool.store.fail_always(Fault::Error(403, "AccessDenied"), |_| true);
    tiers::go_to_day(node, 2).await?;
    let has_failed = async || Ok(node.metric("nearside_access_saves_total", &["outcome=\"failed\""]).await? > 0.0);
    until("a save has failed", has_failed).await
}

/// `increase()` misses the first event of a series that does not begin at 0.
#[tokio::test]
async fn the_first_scrape_has_every_series_that_needs_no_event() -> Result<()> {
    let rig = Rig::start().await?;
    let scrape = rig.node.scrape().await?;
    for Released { name, kind, labels } in Released::all() {
        if labels.is_empty() || labels[0].0 == "rule" && kind == "counter" {
            let (_, help) = scrape.0.split_once(&format!("# HELP {name} ")).with_context(|| format!("no {name}"))?;
            assert!(help.starts_with(char::is_alphanumeric), "{name} has no help text");
            assert!(!scrape.values(name, &[])?.is_empty(), "{name} has no series");
        }
    }
    Ok(())
}

#[tokio::test]
async fn every_reason_for_a_bypass() -> Result<()> {
    let rig = Rig::start().await?;
    let put = |path: &str, change: fn(&mut Object)| {
        rig.put(path, KIB);
        rig.store.amend(path, change);
        rig.via.get(path)
    };
    let (get, encrypted) = (put("data/k", |_| {}), "x-amz-server-side-encryption");
    rig.via.put("data/kms", "bytes").header(encrypted, "aws:kms").await?.is(200);
    let is_pinned = |request: &Logged| request.path == "data/changing" && request.header("if-match").is_some();
    rig.store.fail_always(Fault::Error(412, "PreconditionFailed"), is_pinned);
    rig.store.fail_always(Fault::Error(403, "AccessDenied"), on("GET", "data/refused"));
    for request in [
        put("data/archived", |object| object.storage_class = "GLACIER".into()).range("-1"),
        put("data/changing", |_| {}).range("-1"),
        put("data/weak", |object| object.etag = "W/\"weak\"".into()),
        put("data/refused", |_| {}).range("-1"),
        rig.via.head("data/refused").range("0-0"),
        get.clone().header("if-match", "\"another\""),
        get.clone().header("if-range", "\"another\""),
        get.clone().header("cache-control", "no-store"),
        get.clone().query("response-content-type", "a/b"),
        get.clone().range("0-1,3-4"),
        with_customer_key(get, &[7; 32]),
        rig.via.get("data/a//b"),
        rig.via.get("data/kms"),
    ] {
        request.await?;
    }
    assert_every_value(&rig.node.scrape().await?, "nearside_bypass_total", "reason");
    Ok(())
}

/// The tests of staging bring about the other reasons for a write to go through.
#[tokio::test]
async fn a_write_goes_through_a_node_that_is_stopping() -> Result<()> {
    let (_site, node, via) = staging(Stage::Disk).await?;
    let complete = Upload::of(&via, "data/k", pattern(1, SLOW)).await?.complete();
    let mut begun = Vec::new();
    // The second keeps the node running.
    for request in [complete, via.put("data/other", "body")] {
        let (mut socket, request) =
            (Socket::connect(node.listen).await?, request.header("expect", "100-continue").build()?);
        socket.send_head(&request).await?;
        socket.reply().await?.is(100);
        begun.push((socket, request.into_body()));
    }
    node.process.terminate()?;
    until("it is stopping", async || Ok(node.admin().get("readyz").await?.status == 503)).await?;
    let (socket, body) = &mut begun[0];
    socket.send(body).await?;
    socket.reply().await?.is(200);
    assert_eq!(node.written_through("stopping").await?, 1.0);
    Ok(())
}

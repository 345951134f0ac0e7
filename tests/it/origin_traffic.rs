//! The traffic policy: what succeeds directly succeeds through a node, at a bounded cost to the origin.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use crate::support::client::encode;
use crate::support::pool::Pool;
use crate::support::staging::*;
use crate::support::sts::{ROLE, Sts, temporary_keys};
use crate::support::*;

const SLOW_DOWN: Fault = Fault::Error(503, "SlowDown");
const DIVISOR: &str = "origin_deadline_divisor";

async fn hedging_rig() -> Result<Rig> {
    Rig::set_up(|setup| setup.hedges = true).await
}

async fn counter(node: &Node, name: &str) -> Result<usize> {
    Ok(node.metric(&format!("nearside_origin_{name}_total"), &[]).await? as usize)
}

fn is_get(request: &Logged) -> bool {
    request.method == "GET"
}

fn is_pinned(request: &Logged) -> bool {
    request.header("if-match").is_some()
}

/// Through the cache, and past it.
fn both_ways(rig: &Rig, path: &str) -> [Request; 2] {
    [rig.via.get(path).header("cache-control", "no-store"), rig.via.get(path)]
}

#[tokio::test]
async fn unanswered_reads_are_hedged_within_the_budget() -> Result<()> {
    let rig = hedging_rig().await?;
    for path in ["data/49", "data/99", "data/149", "data/199"] {
        rig.store.fail(1, Fault::HoldRequest(Gate::default()), on("GET", path));
    }
    for path in (0..200).map(|number| format!("data/{number}")) {
        let data = rig.put(&path, KIB);
        rig.via.get(&path).await?.holds(&data);
    }
    let (hedges, retries) = (counter(&rig.node, "hedges").await?, counter(&rig.node, "retries").await?);
    assert!(counter(&rig.node, "hedges_won").await? >= 4 && (1..=13).contains(&hedges), "{hedges}");
    assert!(rig.count(|_| true) <= 200 + hedges + retries);
    Ok(())
}

#[tokio::test]
async fn an_origin_that_is_slow_for_all_gets_few_hedges() -> Result<()> {
    let (rig, gate) = (hedging_rig().await?, Gate::default());
    let data = rig.put("data/k", KIB);
    rig.store.fail_always(Fault::HoldRequest(gate.clone()), |_| true);
    let reads: Vec<_> = (0..40).map(|_| begin(rig.via.get("data/k").header("cache-control", "no-store"))).collect();
    until("the hedges are out", async || Ok(gate.arrivals() >= 45)).await?;
    assert_eq!(counter(&rig.node, "hedges").await?, 5);
    gate.open();
    for read in reads {
        read.await??.holds(&data);
    }
    Ok(())
}

#[tokio::test]
async fn a_body_that_stalls_or_breaks_goes_on_from_where_it_stopped() -> Result<()> {
    let rig = hedging_rig().await?;
    for (path, fault) in [("data/stalls", Fault::HoldBody(MIB, Gate::default())), ("data/breaks", Fault::CutBody(MIB))]
    {
        let data = rig.put(path, 2 * MIB);
        for read in both_ways(&rig, path) {
            rig.store.reset_counts();
            rig.store.fail(1, fault.clone(), is_get);
            read.await?.holds(&data);
            let last = rig.store.requests().pop().context("no request")?;
            assert_eq!(last.header("if-match"), Some(etag_of(&data).as_str()));
            let range = last.header("range").context("no range")?;
            assert!(range.ends_with("-2097151") && !range.starts_with("bytes=0-"), "{range}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_hedge_that_finds_another_version_leaves_the_first_reply_to_finish() -> Result<()> {
    let rig = hedging_rig().await?;
    for way in 0..2 {
        let (old, body, hedge) = (rig.put("data/k", 2 * MIB), Gate::default(), Gate::default());
        rig.store.reset_counts();
        rig.store.fail(1, Fault::HoldBody(MIB, body.clone()), is_get);
        rig.store.fail(1, Fault::HoldRequest(hedge.clone()), is_pinned);
        let read = begin(both_ways(&rig, "data/k")[way].clone());
        until_held(&hedge).await?;
        rig.put("data/k", 2 * MIB);
        hedge.open();
        until("the hedge is refused", async || Ok(rig.count(|request| request.status == Some(412)) > 0)).await?;
        body.open();
        read.await??.holds(&old);
    }
    Ok(())
}

#[tokio::test]
async fn a_broken_reply_is_not_resumed_with_other_bytes_under_the_same_etag() -> Result<()> {
    let (rig, gate) = (Rig::start().await?, Gate::default());
    let etag = etag_of(&rig.put("data/k", 2 * MIB));
    rig.store.fail(1, Fault::CutBody(MIB), is_get);
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), is_pinned);
    let read = begin(rig.via.get("data/k").header("cache-control", "no-store"));
    until_held(&gate).await?;
    rig.store.behave(|store| store.date_offset_s = 60);
    rig.put("data/k", 2 * MIB);
    rig.store.amend("data/k", |object| object.etag = etag);
    gate.open();
    assert!(read.await?.is_err());
    assert_eq!(rig.count(|request| request.status == Some(206)), 1);
    Ok(())
}

#[tokio::test]
async fn a_download_outlasts_a_spell_of_throttling_and_the_limit_recovers() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 3 * BLOCK);
    rig.store.fail_always(SLOW_DOWN, is_pinned);
    let read = begin(rig.via.get("data/k"));
    let is_for_second_block = |request: &Logged| request.header("range") == Some("bytes=8388608-16777215");
    until("a block is refused again and again", async || Ok(rig.count(is_for_second_block) > 8)).await?;
    let limit = async || rig.node.metric("nearside_origin_concurrency_limit", &[]).await;
    assert!(limit().await? <= 16.0 && counter(&rig.node, "throttled").await? >= 8);
    rig.store.clear_faults();
    read.await??.holds(&data);
    until("the limit has risen", async || Ok(limit().await? > 16.0)).await
}

#[tokio::test]
async fn a_load_sits_out_a_spell_of_throttling() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 4 * BLOCK);
    rig.store.fail(20, SLOW_DOWN, is_get);
    rig.via.head("data/k").range("0-0").await?.source("miss");
    rig.store.reset_counts();
    rig.via.get("data/k").await?.holds(&data);
    assert_eq!(rig.count(is_get), 0);
    Ok(())
}

#[tokio::test]
async fn a_reply_is_cut_in_the_end_if_the_origin_never_recovers() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/k", 2 * BLOCK);
    rig.node.set(DIVISOR, 90).await?;
    rig.store.fail_always(SLOW_DOWN, is_pinned);
    assert!(rig.via.get("data/k").await.is_err());
    assert!(rig.count(|_| true) <= 12, "{}", rig.count(|_| true));
    Ok(())
}

#[tokio::test]
async fn a_throttled_get_costs_four_requests_by_any_path() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/warm", KIB).await?;
    rig.put("data/cold", 3 * BLOCK);
    let (cold, everything) = (rig.via.get("data/cold"), (|_| true) as fn(&Logged) -> bool);
    for (read, throttled) in [
        (rig.via.get("data/warm"), everything),
        (cold.clone(), everything),
        (cold.clone().header("x-amz-checksum-mode", "ENABLED"), everything),
        (cold.clone().header("cache-control", "no-store"), everything),
        (cold.clone().range("-20000000"), everything),
        (cold.clone().range("-20000000"), is_get),
        (cold.header("cache-control", "no-cache"), is_get),
    ] {
        rig.store.clear_faults();
        rig.store.fail_always(SLOW_DOWN, throttled);
        rig.store.reset_counts();
        let reply = read.await?;
        rig.node.settle().await?;
        reply.is_error(503, "SlowDown");
        assert!(!reply.text().contains("nearside:"), "the error is not the origin's own");
        assert_eq!(rig.count(|_| true), 4, "{:#?}", rig.store.requests());
    }
    rig.store.clear_faults();
    rig.store.fail_always(Fault::Error(429, "TooManyRequests"), everything);
    rig.store.reset_counts();
    rig.put("data/new", KIB);
    rig.via.get("data/new").await?.is_error(429, "TooManyRequests");
    assert_eq!(rig.count(|_| true), 4);
    Ok(())
}

#[tokio::test]
async fn a_throttled_get_costs_four_requests_through_a_peer_too() -> Result<()> {
    let pool = Pool::of(2).await?;
    let (path, _) = pool.put_owned_by(1, MIB).await?;
    pool.store.fail_always(SLOW_DOWN, is_get);
    pool.store.reset_counts();
    pool.via(0).get(&path).await?.is_error(503, "SlowDown");
    pool.settle().await?;
    assert_eq!(pool.store.requests().len(), 4);
    Ok(())
}

#[tokio::test]
async fn retries_stop_when_their_budget_is_spent() -> Result<()> {
    let (rig, began) = (Rig::start().await?, Instant::now());
    rig.store.fail_always(SLOW_DOWN, |_| true);
    let reads = (0..150).map(|number| rig.via.get(&format!("data/{number}")).into_future());
    try_join_all(reads).await?.iter().for_each(|reply| _ = reply.is_error(503, "SlowDown"));
    let budget = 100 + 2 * (began.elapsed().as_secs() as usize + 1);
    assert!((250..=150 + budget).contains(&rig.count(|_| true)), "{}", rig.count(|_| true));
    assert!(counter(&rig.node, "retries_denied").await? > 0);
    Ok(())
}

#[tokio::test]
async fn a_considered_answer_is_relayed_after_one_get() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/k", KIB);
    for (status, code) in [(403, "AccessDenied"), (404, "NoSuchKey"), (501, "NotImplemented"), (507, "Full")] {
        for read in both_ways(&rig, "data/k") {
            rig.store.reset_counts();
            rig.store.clear_faults();
            rig.store.fail_always(Fault::Error(status, code), |_| true);
            read.await?.is_error(status, code);
            assert_eq!(rig.count(is_get), 1);
        }
    }
    Ok(())
}

#[tokio::test]
async fn one_dead_idle_connection_takes_the_others_with_it() -> Result<()> {
    for death in [Fault::DropRequest, Fault::HoldRequest(Gate::default())] {
        let (rig, gate) = (hedging_rig().await?, Gate::default());
        let data = rig.put("data/k", KIB);
        rig.store.fail(8, Fault::HoldReply(gate.clone()), |_| true);
        let lists: Vec<_> = (0..8).map(|_| begin(rig.via.get("data").query("list-type", 2))).collect();
        until("eight connections are open", async || Ok(gate.arrivals() == 8)).await?;
        gate.open();
        try_join_all(lists).await?.into_iter().try_for_each(|reply| reply?.ok().map(drop))?;
        rig.store.drop_connections(death);
        rig.via.get("data/k").await?.holds(&data);
        // A write could not be sent again.
        for _ in 0..8 {
            rig.via.put("data/new", "bytes").await?.is(200);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_slow_listing_is_waited_for() -> Result<()> {
    let (rig, first, second) = (hedging_rig().await?, Gate::default(), Gate::default());
    rig.put("data/k", KIB);
    rig.node.set(DIVISOR, 30).await?;
    [&first, &second].into_iter().for_each(|gate| rig.store.fail(1, Fault::HoldReply(gate.clone()), |_| true));
    let list = begin(rig.via.get("data").query("list-type", 2));
    // This is a minute in, and the first request is still good.
    until_held(&second).await?;
    first.open();
    assert_eq!(list.await??.elements("Key"), ["k"]);
    assert_eq!((rig.count(|_| true), counter(&rig.node, "hedges").await?), (2, 0));
    Ok(())
}

#[tokio::test]
async fn a_read_outlasts_its_callers_keys() -> Result<()> {
    let sts = Sts::with_key_life(Duration::from_secs(100)).await?;
    let rig = Rig::set_up(|setup| setup.origin = format!("sts_endpoint = \"http://{}\"", sts.addr)).await?;
    rig.store.set_user(User::new(&temporary_keys()).allow(&[Action::Read], "data/"));
    let form = format!("Action=AssumeRole&RoleArn={}", encode(ROLE));
    Client { service: "sts", ..rig.via.clone() }.post("", form).await?.is(200);
    let (data, job) = (rig.put("data/k", 3 * BLOCK), Client::new(rig.node.listen, Some(temporary_keys())));
    let seen = AtomicUsize::new(0);
    rig.store.fail_always(Fault::Error(400, "ExpiredToken"), move |_| seen.fetch_add(1, Relaxed) >= 2);
    job.get("data/k").await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn an_unanswered_part_of_a_move_is_sent_again_and_given_longer() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    let data = pattern(1, SLOW);
    let upload = Upload::of(&via, "data/k", data.clone()).await?;
    site.far.fail(1, Fault::HoldRequest(Gate::default()), is_move);
    let slow = Gate::default();
    site.far.fail(1, Fault::HoldRequest(slow.clone()), is_move);
    node.set(DIVISOR, 15).await?;
    upload.complete().await?.is(200);
    until_held(&slow).await?;
    // Past the first try's deadline.
    tokio::time::sleep(Duration::from_millis(3200)).await;
    slow.open();
    node.flush().await?;
    assert_eq!((site.far.data("data/k"), site.count(is_move)), (Some(data), 2));
    Ok(())
}

#[tokio::test]
async fn a_move_whose_complete_hangs_shows_as_stuck_and_sends_it_once() -> Result<()> {
    let ((site, node, via), gate) = (staging(Stage::Disk).await?, Gate::default());
    let is_complete = |request: &Logged| request.is("POST", "data/k") && request.param("uploadId").is_some();
    let upload = Upload::of(&via, "data/k", pattern(1, SLOW)).await?;
    site.far.fail(1, Fault::HoldRequest(gate.clone()), is_complete);
    node.set(DIVISOR, 20).await?;
    upload.complete().await?.is(200);
    until_held(&gate).await?;
    node.until_status("stuck_moves", 1).await?;
    gate.open();
    node.flush().await?;
    assert_eq!((site.count(is_complete), &node.staging().await?["stuck_moves"]), (1, &0.into()));
    Ok(())
}

#[tokio::test]
async fn one_bad_moment_does_not_fail_the_probe() -> Result<()> {
    let is_guarded = |request: &Logged| request.header("x-amz-storage-class").is_some();
    let is_conditional = |request: &Logged| request.method == "POST" && is_pinned(request);
    for (fault, hit) in [
        (Fault::DropRequest, is_probe as fn(&Logged) -> bool),
        (Fault::Error(429, "TooManyRequests"), is_guarded),
        (SLOW_DOWN, is_conditional),
    ] {
        let site = Site::start(Stage::Disk).await?;
        site.far.fail(1, fault, hit);
        let node = site.setup("")?.start().await?;
        node.until_staging().await?;
        assert!(!node.process.log().contains("writes go straight through"));
    }
    Ok(())
}

#[tokio::test]
async fn one_bad_moment_sends_no_write_through() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let is_trial: fn(&Logged) -> bool = |request| request.method == "POST" && request.param("uploads").is_some();
    let is_data: fn(&Logged) -> bool = |request| request.method == "PUT" && request.path.contains("/data/");
    let is_record: fn(&Logged) -> bool = |request| request.method == "PUT" && request.path.contains("/writes/");
    for (store, fault, hit) in [
        (&site.far, SLOW_DOWN, is_trial),
        (&site.far, Fault::DropRequest, is_trial),
        (&site.near, Fault::EarlyError(503, "SlowDown"), is_data),
        (&site.near, SLOW_DOWN, is_data),
        (&site.near, Fault::DropRequest, is_data),
        (&site.near, SLOW_DOWN, is_record),
    ] {
        store.fail(1, fault, hit);
        put_new(&via, "data/k").await?;
    }
    // A commit is never sent twice, so the client tries again.
    site.far.fail(1, SLOW_DOWN, is_commit);
    via.put("data/k", pattern(1, SLOW)).await?.is_error(503, "SlowDown");
    put_new(&via, "data/k").await?;
    assert_eq!(node.metric("nearside_write_through_total", &[]).await?, 0.0);
    assert_eq!((node.metric("nearside_staged_writes_total", &[]).await?, site.count(is_commit)), (7.0, 8));

    site.near.fail_always(SLOW_DOWN, |_| true);
    let data = put_new(&via, "data/k").await?;
    assert_eq!(site.far.data("data/k"), Some(data), "a stage that keeps throttling is left out");
    Ok(())
}

//! A cold read fetches little more than its client reads, and does not wait for the cache.

use std::ops::Range;

use http_body_util::BodyExt;

use crate::support::pool::Pool;
use crate::support::*;

fn ranged(client: &Client, range: &Range<usize>) -> Request {
    client.get("data/k").range(format!("{}-{}", range.start, range.end - 1))
}

#[tokio::test]
async fn scattered_ranges_cost_at_most_three_times_their_bytes_on_any_node() -> Result<()> {
    for nodes in [1, 3] {
        let pool = Pool::of(nodes).await?;
        let (data, mut random) = (pattern(1, 16 * BLOCK), fastrand::Rng::with_seed(2));
        pool.store.put("data/k", data.clone());
        for (number, len) in [300 * KIB, MIB, MIB + 5, 2 * MIB, 3 * MIB, 5 * MIB, BLOCK].into_iter().enumerate() {
            let start = 2 * number * BLOCK + random.usize(..BLOCK);
            let (range, via) = (start..start + len, pool.via(number % nodes));
            pool.store.reset_counts();
            ranged(&via, &range).await?.holds(&data[range.clone()]).source("miss");
            pool.settle().await?;
            let (sent, requests) = (pool.store.bytes_sent(), pool.store.requests());
            assert!(sent as usize <= 3 * len, "{sent} bytes for {range:?} on {nodes} nodes");
            assert!(requests.iter().filter(|it| it.method == "GET").count() <= 2, "{range:?}: {requests:?}");
            ranged(&via, &range).await?.holds(&data[range]);
            assert_eq!(pool.store.bytes_sent(), sent);
        }
    }
    Ok(())
}

#[tokio::test]
async fn small_reads_bring_in_the_whole_block_once_they_have_asked_for_half() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", BLOCK);
    for (read, (at, fetched)) in [(6, 1), (2, 2), (4, 3), (0, 11), (7, 11), (3, 11)].into_iter().enumerate() {
        let range = at * MIB..(at + 1) * MIB;
        ranged(&rig.via, &range).await?.holds(&data[range]);
        rig.node.settle().await?;
        assert_eq!(rig.store.bytes_sent() as usize, fetched * MIB, "read {read}");
    }
    Ok(())
}

#[tokio::test]
async fn a_range_that_is_all_of_an_object_caches_it_for_any_reader() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", MIB + 5);
    ranged(&rig.via, &(0..data.len())).await?.holds(&data);
    rig.via.get("data/k").await?.holds(&data).source("hit");
    assert_eq!(rig.store.bytes_sent() as usize, data.len());
    Ok(())
}

#[tokio::test]
async fn a_client_that_seeks_and_hangs_up_costs_a_block_beyond_what_sockets_hold() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/k", 16 * BLOCK);
    for (number, (skipped, most)) in [(0, BLOCK), (MIB, BLOCK), (7 * MIB, BLOCK + MIB)].into_iter().enumerate() {
        rig.store.reset_counts();
        let mut connection = rig.via.connect().await?;
        let request = rig.via.get("data/k").range(format!("{}-", 5 * number * BLOCK + skipped));
        let mut reply = connection.begin(request.build()?).await?;
        reply.body_mut().frame().await.context("no body")??;
        // The node sends what it can before the client leaves.
        rig.node.settle().await?;
        drop((reply, connection));
        rig.node.until_zero("nearside_connections").await?;
        rig.node.settle().await?;
        assert!(rig.store.bytes_sent() as usize <= most, "{} bytes after {skipped}", rig.store.bytes_sent());
    }
    Ok(())
}

#[tokio::test]
async fn prefetch_ends_when_its_client_hangs_up_on_any_node() -> Result<()> {
    for nodes in [1, 3] {
        let (pool, gate) = (Pool::of(nodes).await?, Gate::default());
        pool.store.put("data/k", pattern(1, 12 * BLOCK));
        let is_far = |request: &Logged| {
            let start = request.header("range").and_then(|range| range.strip_prefix("bytes=")?.split('-').next());
            start.and_then(|start| start.parse().ok()).is_some_and(|start: usize| start >= 4 * BLOCK)
        };
        pool.store.fail_always(Fault::HoldBody(KIB, gate.clone()), is_far);
        let via = pool.via(0);
        let mut connection = via.connect().await?;
        let (mut reply, mut received) = (connection.begin(via.get("data/k").build()?).await?, 0);
        while received < 2 * BLOCK {
            received += reply.body_mut().frame().await.context("no body")??.data_ref().map_or(0, Bytes::len);
        }
        until_held(&gate).await?;
        drop((reply, connection));
        // The gate stays shut, so only giving up ends these fills.
        pool.settle().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_fill_is_not_tried_again() -> Result<()> {
    // A range from the end is validated by a HEAD, so the first GET is the fill's and the second the client's own. A 403
    // may have been for a pointer that has just moved, so the read starts once more.
    for (status, code, gets) in [(400, "InvalidRequest", 2), (403, "AccessDenied", 4)] {
        let (rig, is_get) = (Rig::start().await?, on("GET", "data/k"));
        rig.put("data/k", 3 * BLOCK);
        rig.store.fail_always(Fault::Error(status, code), is_get);
        rig.via.get("data/k").range(format!("-{BLOCK}")).await?.is_error(status, code);
        assert_eq!(rig.count(is_get), gets);
    }
    Ok(())
}

#[tokio::test]
async fn during_a_scan_a_cold_read_is_one_request_and_warm_waits() -> Result<()> {
    let hang = |_, setup: &mut Setup| setup.env.push(("NEARSIDE_TEST_SWITCH", "scan_hang".into()));
    let pool = Pool::begin(2, hang).await?;
    pool.nodes[0].set("scan_hang", 0).await?;
    crate::support::pool::until_peers(&pool.nodes[0], "pooled", 1).await?;
    let objects = pool.put_many("data/set/", 16, 100 * KIB);
    let scan = async {
        until("`warm` has begun", async || Ok(pool.nodes[0].metric("nearside_cache_used_bytes", &[]).await? > 0.0))
            .await?;
        pool.nodes[1].set("scan_hang", 0).await
    };
    let (said, ()) = tokio::try_join!(pool.run(0, "admin", &["warm", "s3://data/set/"]), scan)?;
    assert!(said.as_ref().is_ok_and(|said| said.starts_with("loaded 16 objects")), "{said:?}");
    pool.store.reset_counts();
    crate::support::pool::read_all(&pool.via(0), &objects, 0).await?;
    assert_eq!(pool.store.bytes_sent(), 0);

    let rig = Rig::set_up(|setup| hang(0, setup)).await?;
    let data = rig.put("data/k", 3 * BLOCK);
    rig.via.get("data/k").await?.holds(&data).source("miss");
    assert_eq!(rig.count(on("GET", "data/k")), 1);
    Ok(())
}

#[tokio::test]
async fn a_range_that_ends_within_a_prefetched_block_leaves_it_cached() -> Result<()> {
    let (rig, gate) = (Rig::start().await?, Gate::default());
    let (data, range) = (rig.put("data/k", 2 * BLOCK), 5 * MIB..12 * MIB);
    rig.store.fail(1, Fault::HoldBody(5 * MIB, gate.clone()), |request| request.header("if-match").is_some());
    ranged(&rig.via, &range).await?.holds(&data[range]);
    gate.open();
    rig.node.settle().await?;
    assert_eq!(rig.node.blocks().len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_body_that_keeps_breaking_before_the_status_costs_four_requests() -> Result<()> {
    for size in [KIB, 2 * MIB] {
        let (rig, is_get) = (Rig::start().await?, on("GET", "data/k"));
        rig.put("data/k", size);
        rig.store.fail_always(Fault::CutBody(1), is_get);
        rig.via.get("data/k").await?.is(503);
        // The first may break before the download that counts it has begun.
        assert!((4..=5).contains(&rig.count(is_get)), "{}", rig.count(is_get));
    }
    Ok(())
}

#[tokio::test]
async fn a_reader_overtakes_the_fill_of_a_caller_whom_the_origin_keeps_waiting() -> Result<()> {
    let (rig, gate) = (Rig::set_up(|setup| setup.hedges = true).await?, Gate::default());
    rig.store.set_user(User::admin(&keys("alice")));
    let data = rig.put("data/k", 2 * MIB);
    let is_alices = |request: &Logged| request.method == "GET" && request.access_key.as_deref() == Some("alice");
    rig.store.fail_always(Fault::HoldRequest(gate.clone()), is_alices);
    let _waiting = begin(rig.node.client("alice").get("data/k"));
    until_held(&gate).await?;
    rig.via.get("data/k").await?.holds(&data);
    Ok(())
}

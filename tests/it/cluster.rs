//! Reads across a cluster: what they cost at the origin, who may have them, and where copies are kept.

use futures_util::future::try_join_all;

use crate::support::pool::*;
use crate::support::*;

const SENT_TO_PEERS: &str = "nearside_peer_sent_bytes_total";

#[tokio::test]
async fn three_nodes_hold_a_data_set_of_twice_one_cache() -> Result<()> {
    let pool = Pool::set_up(3, |_, setup| setup.cache_size = "32MiB").await?;
    let objects = pool.put_many("data/set/", 256, 256 * KIB);
    let mut sent = Vec::new();
    for pass in 0..2 {
        try_join_all((0..3).map(async |node| read_all(&pool.via(node), &objects, 3 * pass + node as u64).await))
            .await?;
        sent.push(pool.store.bytes_sent() as f64 / (64 * MIB) as f64);
    }
    assert!(sent[1] <= 1.1 && sent[1] - sent[0] < 0.01, "{sent:?}");
    Ok(())
}

#[tokio::test]
async fn eight_nodes_that_read_a_cold_object_at_once_cost_one_fetch() -> Result<()> {
    let pool = Pool::of(8).await?;
    let objects = pool.put_many("data/model", 1, 5 * BLOCK + 12_345);
    try_join_all((0..8).map(async |node| read_all(&pool.via(node), &objects, 0).await)).await?;
    assert_eq!(pool.store.bytes_sent(), objects[0].1.len() as u64);
    Ok(())
}

#[tokio::test]
async fn in_the_clear_a_peers_block_leaves_by_sendfile_and_is_copied_while_there_is_room() -> Result<()> {
    let pool = Pool::set_up(3, |_, setup| setup.tables += "encrypt = false").await?;
    let (path, data) = pool.put_owned_by(0, MIB).await?;
    pool.via(0).get(&path).await?.holds(&data).source("miss");
    let before = pool.nodes[0].metric("nearside_sendfile_bytes_total", &[]).await?;
    pool.via(1).get(&path).await?.holds(&data).source("peer");
    let has_sent =
        async || Ok(pool.nodes[0].metric("nearside_sendfile_bytes_total", &[]).await? >= before + MIB as f64);
    until("the owner has counted its sendfile", has_sent).await?;
    pool.via(1).get(&path).await?.holds(&data).source("hit");
    pool.via(2).get(&path).range("70000-70099").await?.holds(&data[70_000..70_100]).source("peer");
    assert_eq!(pool.store.bytes_sent(), MIB as u64);
    assert!(pool.nodes[1].metric("nearside_cache_spare_bytes", &[]).await? > MIB as f64);
    Ok(())
}

#[tokio::test]
async fn a_full_node_copies_only_what_is_hot() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| setup.cache_size = "8MiB").await?;
    let (path, data) = pool.put_owned_by(0, 300 * KIB).await?;
    read_all(&pool.via(1), &pool.put_many("data/filler/", 48, 256 * KIB), 0).await?;
    pool.via(0).head(&path).range("0-0").await?.is(206);
    for source in ["peer", "peer", "peer", "hit"] {
        pool.via(1).get(&path).await?.holds(&data).source(source);
    }
    Ok(())
}

#[tokio::test]
async fn a_long_cold_read_has_the_owners_fetch_ahead() -> Result<()> {
    // With no cache of its own, the reader owns no block.
    let pool = Pool::set_up(2, |index, setup| setup.cache_dirs.truncate(index)).await?;
    let objects = pool.put_many("data/k", 1, 3 * BLOCK);
    let gate = Gate::default();
    // By then the client has shown that it reads.
    pool.store.fail_always(Fault::HoldBody(7 * MIB, gate.clone()), on("GET", "data/k0"));
    let reader = begin(pool.via(0).get("data/k0"));
    until("all blocks are under way at once", async || Ok(gate.arrivals() == 3)).await?;
    gate.open();
    reader.await??.holds(&objects[0].1);
    assert_eq!(pool.store.bytes_sent(), 3 * BLOCK as u64);
    assert_eq!(pool.nodes[0].metric("nearside_origin_received_bytes_total", &[]).await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn a_small_cold_range_and_no_cache_fetch_little_at_the_owner() -> Result<()> {
    let pool = Pool::of(2).await?;
    let (path, data) = pool.put_owned_by(0, BLOCK).await?;
    let files = pool.blocks();
    let uncached = pool.via(1).get(&path).range("10-19").header("cache-control", "no-cache");
    uncached.await?.holds(&data[10..20]);
    assert_eq!((pool.store.bytes_sent(), pool.blocks()), (10, files));
    pool.via(1).get(&path).range("-8").await?.holds(&data[BLOCK - 8..]);
    assert!(pool.store.bytes_sent() < MIB as u64);
    Ok(())
}

#[tokio::test]
async fn a_crowded_owner_sends_its_askers_to_relays() -> Result<()> {
    let pool = Pool::of(8).await?;
    pool.set("crowd", 1).await?;
    let (path, data) = pool.put_owned_by(0, MIB).await?;
    try_join_all((1..8).map(async |node| anyhow::Ok(pool.via(node).get(&path).await?.holds(&data).status))).await?;
    assert_eq!(pool.store.bytes_sent(), MIB as u64);
    // The first asker, and one relay for each of the two groups.
    let by_owner = pool.nodes[0].metric(SENT_TO_PEERS, &[]).await?;
    assert!(by_owner <= (3 * MIB) as f64, "{by_owner}");
    assert_eq!(pool.sum(SENT_TO_PEERS, &[]).await?, (7 * MIB) as f64);
    Ok(())
}

#[tokio::test]
async fn a_caller_whom_the_origin_denies_gets_nothing_by_way_of_a_peer() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| setup.tables += FOREVER).await?;
    pool.store.set_user(User::new(&keys("bob")));
    let (path, data) = pool.put_owned_by(0, MIB).await?;
    pool.via(0).get(&path).header("cache-control", "no-cache").await?.holds(&data);
    pool.via(0).get(&path).await?.holds(&data);
    for stranger in [pool.nodes[1].client("bob"), pool.nodes[1].anonymous()] {
        stranger.get(&path).await?.is_error(403, "AccessDenied");
        stranger.get(&path).range("0-9").await?.is_error(403, "AccessDenied");
        stranger.head(&path).range("0-0").await?.is(403);
    }
    assert_eq!(pool.sum(SENT_TO_PEERS, &[]).await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn the_owner_fetches_as_the_caller_and_a_403_goes_only_to_who_earned_it() -> Result<()> {
    let pool = Pool::of(3).await?;
    pool.store.set_user(User::admin(&keys("alice")));
    pool.store.set_user(User::admin(&keys("bob")));
    let (path, data) = pool.put_owned_by(0, MIB).await?;
    let gate = Gate::default();
    pool.store.fail(1, Fault::HoldRequest(gate.clone()), |request| request.method == "GET");
    let bobs = begin(pool.nodes[1].client("bob").get(&path));
    until_held(&gate).await?;
    let alices = begin(pool.nodes[2].client("alice").get(&path));
    until("both wait for the owner", async || Ok(pool.sum("nearside_fills_in_flight", &[]).await? == 3.0)).await?;
    pool.store.set_user(User::new(&keys("bob")));
    // Alice's own fetch must not land before Bob has had his answer.
    let alices_gate = Gate::default();
    let is_alices = |request: &Logged| request.access_key.as_deref() == Some("alice");
    pool.store.fail_always(Fault::HoldRequest(alices_gate.clone()), is_alices);
    gate.open();
    until_held(&alices_gate).await?;
    alices_gate.open();
    alices.await??.holds(&data);
    // He was allowed when he asked, so he may also have been served from Alice's fill.
    let bobs = bobs.await??;
    assert!(bobs.status == 403 || bobs.body == data);
    assert!(pool.store.requests().iter().all(|request| request.access_key.as_deref() != Some("admin")));
    pool.nodes[1].client("bob").get(&path).await?.is_error(403, "AccessDenied");
    Ok(())
}

#[tokio::test]
async fn an_object_that_changes_under_the_owner_is_never_mixed() -> Result<()> {
    let pool = Pool::of(2).await?;
    let (path, _) = pool.put_owned_by(0, MIB).await?;
    let gate = Gate::default();
    pool.store.fail(1, Fault::HoldRequest(gate.clone()), |request| request.method == "GET");
    let reader = begin(pool.via(1).get(&path));
    until_held(&gate).await?;
    let newer = pattern(99, MIB);
    let etag = pool.store.put(&path, newer.clone());
    gate.open();
    reader.await??.holds(&newer).has("etag", &etag);
    pool.via(0).get(&path).await?.holds(&newer);
    Ok(())
}

#[tokio::test]
async fn a_block_damaged_at_its_owner_is_fetched_again() -> Result<()> {
    let pool = Pool::of(2).await?;
    let (path, data) = pool.put_owned_by(0, MIB).await?;
    pool.via(0).get(&path).await?.holds(&data);
    pool.settle().await?;
    pool.nodes[0].blocks().iter().find(|block| block.begins_with(&data[..32])).context("no block")?.flip(3)?;
    pool.via(1).get(&path).await?.holds(&data);
    assert_eq!(pool.nodes[0].metric("nearside_cache_damaged_blocks_total", &[]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_write_through_one_node_ends_the_validations_of_the_others() -> Result<()> {
    let pool = Pool::begin(3, |index, setup| {
        setup.tables += FOREVER;
        setup.env.push(("NEARSIDE_CLUSTER_ZONE", format!("zone-{}", index / 2)));
    });
    let pool = pool.await?;
    until_peers(&pool.nodes[0], "pooled", 1).await?;
    until_peers(&pool.nodes[0], "apart", 1).await?;
    let all_see = async |status: u16, body: &str| {
        for node in 1..3 {
            let sees = async || {
                pool.via(node).get("data/k").await.map(|reply| reply.status == status && reply.text().contains(body))
            };
            until(&format!("node {node} sees {body}"), sees).await?;
        }
        anyhow::Ok(())
    };
    for version in ["one", "two"] {
        pool.via(0).put("data/k", version).await?.is(200);
        all_see(200, version).await?;
    }
    Upload::of(&pool.via(0), "data/k", "three").await?.complete().await?.is(200);
    all_see(200, "three").await?;
    pool.store.put("data/k", "behind the nodes' backs");
    enable_versioning(&pool.via(0), "data").await?;
    all_see(200, "behind").await?;
    delete_objects(&pool.via(0), "data", &["k"]).await?.is(200);
    all_see(404, "NoSuchKey").await
}

#[tokio::test]
async fn nodes_pool_only_within_their_zone() -> Result<()> {
    let pool = Pool::begin(2, |index, setup| setup.tables += &format!("zone = \"zone-{index}\"\n")).await?;
    until_peers(&pool.nodes[0], "apart", 1).await?;
    read_all(&pool.via(0), &pool.put_many("data/k", 30, KIB), 0).await?;
    assert_eq!(pool.nodes[1].blocks().len(), 0);
    Ok(())
}

#[tokio::test]
async fn shares_follow_cache_sizes_and_copies_stay_spare_across_a_restart() -> Result<()> {
    let mut pool = Pool::set_up(2, |index, setup| setup.cache_size = ["1GiB", "4GiB"][index]).await?;
    read_all(&pool.via(0), &pool.put_many("data/k", 200, KIB), 0).await?;
    pool.settle().await?;
    let owned_by_larger = pool.nodes[1].blocks().len();
    assert!((125..195).contains(&owned_by_larger), "{owned_by_larger}");
    let spare = pool.nodes[0].metric("nearside_cache_spare_bytes", &[]).await?;
    pool.nodes[0].restart().await?;
    let is_as_before = async || Ok(pool.nodes[0].metric("nearside_cache_spare_bytes", &[]).await? == spare);
    until("the copies are spare again", is_as_before).await
}

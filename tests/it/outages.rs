//! What may be read while the origin cannot be reached, and by whom.

use crate::support::pool::{Pool, read_all};
use crate::support::*;

const STALE: &str = "stale_if_error = \"24h\"\n";

fn go_down(store: &Store) {
    store.fail_always(Fault::DropRequest, |_| true);
}

/// `admin` has warmed it, and `alice` has read one object through each node.
async fn data_set(rule: &str) -> Result<(Pool, Vec<(String, Bytes)>)> {
    let pool = Pool::set_up(2, |_, setup| setup.tables = format!("{rule}{}", setup.tables)).await?;
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/"));
    let objects = pool.put_many("data/set/", 20, KIB);
    pool.run(0, "admin", &["warm", "s3://data/set/", "--pin"]).await?.map_err(anyhow::Error::msg)?;
    for node in &pool.nodes {
        read_all(&node.client("alice"), &objects[..1], 0).await?;
    }
    pool.settle().await?;
    Ok((pool, objects))
}

/// Waits until a restart would not lose the permissions.
async fn until_saved(node: &Node, passes: usize) -> Result<()> {
    let ledger =
        || String::from_utf8_lossy(&std::fs::read(node.setup.path("state/ledger")).unwrap_or_default()).into_owned();
    until("the ledger is saved", async || Ok(ledger().matches("allowed").count() >= passes)).await
}

#[tokio::test]
async fn a_grant_lasts_fifteen_minutes_and_reads_do_not_each_wait_to_fail() -> Result<()> {
    let (pool, objects) = data_set(DATA_SET).await?;
    let alice = pool.nodes[1].client("alice");
    go_down(&pool.store);
    pool.set("clock_offset_s", 13 * 60).await?;
    pool.store.reset_counts();
    read_all(&alice, &objects, 1).await?;
    assert!(pool.store.requests().len() < 2 * objects.len());
    assert!(pool.sum("nearside_stale_reads_total", &[]).await? >= 18.0);
    pool.nodes[1].client("bob").head(&objects[1].0).await?.is(503);
    pool.set("clock_offset_s", 15 * 60 + 1).await?;
    alice.head(&objects[1].0).await?.is(503);
    Ok(())
}

#[tokio::test]
async fn an_origin_that_is_silent_or_answers_5xx_is_out_too() -> Result<()> {
    for fault in [Fault::HoldRequest(Gate::default()), Fault::Error(503, "SlowDown")] {
        let (pool, objects) = data_set(DATA_SET).await?;
        pool.store.fail_always(fault, |_| true);
        pool.set("silence_ms", 100).await?;
        pool.set("clock_offset_s", 120).await?;
        read_all(&pool.nodes[1].client("alice"), &objects, 1).await?;
    }
    Ok(())
}

#[tokio::test]
async fn stale_if_error_outlasts_a_restart_and_only_with_it_does_a_record_count_unconfirmed() -> Result<()> {
    let (mut pool, objects) = data_set(&format!("{DATA_SET}{STALE}")).await?;
    until_saved(&pool.nodes[1], 1).await?;
    go_down(&pool.store);
    pool.restart_all().await?;
    pool.set("clock_offset_s", 23 * 3600).await?;
    read_all(&pool.nodes[1].client("alice"), &objects, 1).await?;
    pool.nodes[1].client("bob").head(&objects[1].0).await?.is(503);
    pool.nodes[1].anonymous().head(&objects[1].0).await?.is(503);
    pool.set("clock_offset_s", 24 * 3600 + 1).await?;
    pool.nodes[1].client("alice").head(&objects[1].0).await?.is(503);

    let (mut pool, objects) = data_set(DATA_SET).await?;
    pool.restart_all().await?;
    read_all(&pool.nodes[1].client("alice"), &objects[..1], 0).await?;
    go_down(&pool.store);
    pool.nodes[1].client("alice").head(&objects[1].0).await?.is(503);
    Ok(())
}

#[tokio::test]
async fn a_refusal_ends_it_also_beyond_a_crash() -> Result<()> {
    let (mut pool, objects) = data_set(&format!("{DATA_SET}{STALE}")).await?;
    until_saved(&pool.nodes[1], 1).await?;
    pool.store.set_user(User::new(&keys("alice")));
    pool.set("clock_offset_s", 61).await?;
    pool.nodes[1].client("alice").get(&objects[1].0).await?.is(403);
    go_down(&pool.store);
    pool.nodes[1].client("alice").head(&objects[2].0).await?.is(503);
    pool.restart_all().await?;
    pool.set("clock_offset_s", 120).await?;
    pool.nodes[1].client("alice").head(&objects[0].0).await?.is(503);
    Ok(())
}

#[tokio::test]
async fn a_caller_that_was_revoked_during_an_outage_is_refused_when_it_ends() -> Result<()> {
    let (pool, objects) = data_set(&format!("{DATA_SET}{STALE}")).await?;
    let alice = pool.nodes[1].client("alice");
    go_down(&pool.store);
    pool.set("clock_offset_s", 3600).await?;
    read_all(&alice, &objects, 1).await?;
    pool.store.set_user(User::new(&keys("alice")));
    pool.store.clear_faults();
    until("she is refused", async || Ok(alice.get(&objects[1].0).await?.status == 403)).await?;
    alice.get(&objects[2].0).await?.is(403);
    Ok(())
}

#[tokio::test]
async fn without_a_grant_it_covers_only_what_the_caller_has_read_and_no_write_has_ended() -> Result<()> {
    let mut rig = Rig::with(&format!("[[rule]]\nprefix = \"data/\"\n{STALE}")).await?;
    rig.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/hers"));
    let hers = rig.put("data/hers", 100);
    rig.node.client("alice").get("data/hers").await?.holds(&hers);
    let his = rig.put_warm("data/his", 100).await?;
    rig.put_warm("data/written", 100).await?;
    rig.via.put("data/written", "new").await?.is(200);
    until_saved(&rig.node, 2).await?;
    go_down(&rig.store);
    for _ in 0..2 {
        let alice = rig.node.client("alice");
        alice.get("data/hers").await?.holds(&hers);
        rig.via.get("data/his").await?.holds(&his);
        let no_cache = rig.via.head("data/his").header("cache-control", "no-cache");
        let reads = [alice.head("data/his"), rig.via.head("data/written"), no_cache].map(IntoFuture::into_future);
        futures_util::future::try_join_all(reads).await?.iter().for_each(|reply| _ = reply.is(503));
        rig.crash_and_restart().await?;
    }
    Ok(())
}

//! What must not be taken for an outage or a refusal, and what must not wait when a node goes.

use std::time::Duration;

use crate::support::listing::{etags, is_listing, list};
use crate::support::pool::Pool;
use crate::support::staging::*;
use crate::support::*;

const STALE: &str = "stale_if_error = \"24h\"\n";

async fn lone_node(rule: &str) -> Result<Pool> {
    Pool::set_up(1, |_, setup| {
        setup.tables = format!("{rule}{}", setup.tables);
        setup.edit = with_encrypted_disk;
    })
    .await
}

#[tokio::test]
async fn one_callers_failed_listing_lets_no_other_list_from_an_old_permit() -> Result<()> {
    let rig = Rig::with(&format!("[[rule]]\nprefix = \"data/\"\nlist_max_age = \"10m\"\n{STALE}")).await?;
    ["data/set/a", "data/set/b"].iter().for_each(|path| drop(rig.put(path, 1)));
    rig.store.set_user(User::new(&keys("alice")).allow(&[Action::List], "data/"));
    let (alice, rest) = (rig.node.client("alice"), [("list-type", "2"), ("prefix", "set/"), ("start-after", "set/a")]);
    for client in [&rig.via, &alice] {
        assert_eq!(etags(client, "set/").await?.len(), 2);
    }
    rig.store.set_user(User::new(&keys("alice")));
    rig.node.set("clock_offset_s", 3600).await?;
    let is_admins = |request: &Logged| is_listing(request) && request.access_key.as_deref() == Some("admin");
    rig.store.fail_always(Fault::Error(500, "InternalError"), is_admins);
    list(&rig.via, &rest).await?.source("stale");
    list(&alice, &rest).await?.is_error(403, "AccessDenied");
    Ok(())
}

#[tokio::test]
async fn after_evict_a_record_counts_only_once_the_origin_has_confirmed_it() -> Result<()> {
    let pool = lone_node(DATA_SET).await?;
    let (node, via, objects) = (&pool.nodes[0], pool.via(0), pool.put_many("data/kept/", 2, KIB));
    via.get(&objects[0].0).await?.holds(&objects[0].1);
    until("the record is stored", async || Ok(!node.records().is_empty())).await?;
    pool.settle().await?;
    pool.store.put(&objects[0].0, "changed");
    via.get(&objects[0].0).await?.holds(&objects[0].1);

    pool.run(0, "admin", &["evict", "s3://data/other/"]).await?.map_err(anyhow::Error::msg)?;
    // This brings the grant back, without which no record would be looked at.
    via.get(&objects[1].0).await?.holds(&objects[1].1);
    via.get(&objects[0].0).await?.holds("changed");
    Ok(())
}

#[tokio::test]
async fn a_429_ends_neither_a_grant_nor_the_permission_for_an_outage() -> Result<()> {
    let pool = lone_node(&format!("{DATA_SET}{STALE}")).await?;
    let (via, objects) = (pool.via(0), pool.put_many("data/set/", 2, KIB));
    let [(cached, data), (cold, _)] = &objects[..] else { anyhow::bail!("not two objects") };
    let direct = Client::new(pool.store.addr(), Some(keys("admin")));
    direct.put("data/set/kms", "sealed").header("x-amz-server-side-encryption", "aws:kms").await?.is(200);
    // Another caller fills the cache, so that this one's hits rest on its grant alone.
    pool.store.set_user(User::admin(&keys("bob")));
    for path in ["data/set/kms", cached] {
        pool.nodes[0].client("bob").get(path).await?.is(200);
    }
    via.head(cold).await?.is(200);
    pool.settle().await?;
    pool.store.fail_always(Fault::Error(429, "TooManyRequests"), |request| request.method == "GET");
    // The one meets it in its download, and the other in the GET that tests the right to its key.
    for path in [cold, "data/set/kms"] {
        via.get(path).await?.is(429);
        pool.store.reset_counts();
        via.get(cached).await?.holds(data).source("hit");
        assert_eq!(pool.store.requests().len(), 0, "after {path}");
    }
    pool.store.clear_faults();
    pool.store.fail_always(Fault::DropRequest, |_| true);
    pool.set("clock_offset_s", 3600).await?;
    via.get(cached).await?.holds(data);
    Ok(())
}

/// To a request, a wait for the node's own limit looks like one for the origin.
#[tokio::test]
async fn a_background_request_that_is_kept_waiting_is_no_outage() -> Result<()> {
    let pool = lone_node(&format!("[[rule]]\nprefix = \"data/\"\n{STALE}")).await?;
    let (via, gate) = (pool.via(0), Gate::default());
    ["data/k", "data/warmed/k"].iter().for_each(|path| drop(pool.store.put(path, "old")));
    via.get("data/k").await?.holds("old");
    pool.settle().await?;
    pool.store.put("data/k", "new");
    pool.store.fail_always(Fault::HoldRequest(gate.clone()), |request| request.path == "data/warmed/k");
    pool.set("silence_ms", 10).await?;
    let read = async {
        until_held(&gate).await?;
        // Many times the silence that would count. No sign shows that nothing has come of it.
        tokio::time::sleep(Duration::from_millis(200)).await;
        pool.set("silence_ms", 60_000).await?;
        via.get("data/k").await?.holds("new");
        gate.open();
        Ok(())
    };
    let (warmed, ()) = tokio::try_join!(pool.run(0, "admin", &["warm", "s3://data/warmed/"]), read)?;
    warmed.map(drop).map_err(anyhow::Error::msg)
}

#[tokio::test]
async fn an_only_copy_does_not_wait_behind_a_write_that_has_another() -> Result<()> {
    for is_stopping in [true, false] {
        let site = Site::start(Stage::Disk).await?;
        let (mut nodes, _ports) = site.cluster(3, "").await?;
        let (via, gate) = (nodes[0].client("admin"), Gate::default());
        nodes[0].set("move_stall_ms", 600_000).await?;
        site.far.fail_always(Fault::HoldRequest(gate.clone()), |it| is_move(it) && it.path == "data/earlier");
        put_new(&via, "data/earlier").await?;
        let (partner, third) = if site.staged(&nodes[1]).is_empty() { (2, 1) } else { (1, 2) };
        nodes[partner].set("disk_full", 1).await?;
        let data = put_new(&via, "data/later").await?;
        nodes[third].lose_disk()?;
        until_held(&gate).await?;
        assert!(site.is_pointer("data/later"));
        if is_stopping {
            nodes[0].process.terminate()?;
            assert!(nodes[0].process.exit().await?.success());
        } else {
            // It makes the earlier write as urgent as a shutdown does.
            let _flush = begin(nodes[0].admin().post("flush", ""));
            assert!(nodes[0].command(&["flush", "--only-copies"]).await?.0);
        }
        assert!(site.far.data("data/later") == Some(data) && site.is_pointer("data/earlier"));
    }
    Ok(())
}

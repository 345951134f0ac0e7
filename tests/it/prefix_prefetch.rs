//! `prefetch = true`.

use crate::support::listing::*;
use crate::support::pool::{Pool, read_all};
use crate::support::*;

const RULE: &str = "[[rule]]\nprefix = \"data/set/\"\nmax_age = \"forever\"\nprefetch = true\n";
const SIZE: usize = 40 * KIB;

async fn pool_of(count: usize, more: &str) -> Result<Pool> {
    Pool::set_up(count, |_, setup| setup.tables += &format!("{RULE}{more}")).await
}

async fn rest(pool: &Pool) -> Result<()> {
    for node in &pool.nodes {
        node.until_zero("nearside_prefetches_running").await?;
    }
    pool.settle().await
}

async fn until_loaded(pool: &Pool, bytes: usize) -> Result<()> {
    let loaded = async || pool.sum("nearside_prefetched_bytes_total", &[]).await;
    until("enough is prefetched", async || Ok(loaded().await? >= bytes as f64)).await?;
    rest(pool).await?;
    assert_eq!(loaded().await?, bytes as f64);
    Ok(())
}

fn object_gets(pool: &Pool) -> Vec<Logged> {
    pool.store.requests().into_iter().filter(|request| request.method == "GET" && !is_listing(request)).collect()
}

#[tokio::test]
async fn it_loads_the_rest_as_the_caller_and_at_most_32_times_what_was_read() -> Result<()> {
    for more in ["", "list_max_age = \"10m\"\n"] {
        let pool = pool_of(1, more).await?;
        let (objects, alice) = (pool.put_many("data/set/", 80, SIZE), pool.nodes[0].client("alice"));
        pool.put_many("data/other/", 3, SIZE);
        pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read, Action::List], "data/"));
        pool.nodes[0].set("listing_page", 7).await?;
        etags(&alice, "").await?;
        alice.get("data/set/9").await?.is(200);
        until_loaded(&pool, 32 * SIZE).await?;
        alice.get("data/set/9").range(format!("1-{}", SIZE / 4)).await?.is(206);
        until_loaded(&pool, 40 * SIZE).await?;
        assert_eq!(object_gets(&pool).len(), 41);
        for _ in 0..2 {
            alice.get("data/set/9").await?.is(200);
        }
        until_loaded(&pool, 79 * SIZE).await?;
        assert!(pool.store.requests().iter().all(|request| request.access_key.as_deref() == Some("alice")));
        assert_eq!(object_gets(&pool).len(), 80);
        pool.store.reset_counts();
        read_all(&alice, &objects, 1).await?;
        assert_eq!(pool.store.requests().len(), 0);
    }
    Ok(())
}

#[tokio::test]
async fn it_takes_the_rule_and_the_same_callers_recent_listing() -> Result<()> {
    let pool = pool_of(1, "").await?;
    let (via, alice) = (pool.via(0), pool.nodes[0].client("alice"));
    pool.store.set_user(User::admin(&keys("alice")));
    for prefix in ["data/other/", "data/set/a/", "data/set/b/"] {
        pool.put_many(prefix, 9, SIZE);
    }
    let loads_nothing = async |path: &str| {
        pool.store.reset_counts();
        via.get(path).await?.is(200);
        rest(&pool).await?;
        assert_eq!(object_gets(&pool).len(), 1, "{path}");
        anyhow::Ok(())
    };
    etags(&via, "other/").await?;
    loads_nothing("data/other/0").await?;
    etags(&alice, "set/").await?;
    list(&via, &[("prefix", "set/"), ("max-keys", "1")]).await?.is(200);
    list(&via, &[("prefix", "set/"), ("delimiter", "/")]).await?.is(200);
    loads_nothing("data/set/a/0").await?;
    etags(&via, "set/").await?;
    pool.set("clock_offset_s", 600).await?;
    loads_nothing("data/set/a/1").await?;
    // As fsspec walks, folder by folder.
    list(&via, &[("prefix", "set/b/"), ("delimiter", "/")]).await?.is(200);
    via.get("data/set/b/0").await?.is(200);
    until_loaded(&pool, 8 * SIZE).await
}

#[tokio::test]
async fn it_displaces_nothing() -> Result<()> {
    let pool = Pool::set_up(1, |_, setup| {
        setup.tables += RULE;
        setup.cache_size = "16MiB";
    });
    let pool = pool.await?;
    let (earlier, via) = (pool.put_many("data/other/", 10, MIB), pool.via(0));
    pool.put_many("data/set/", 30, MIB);
    read_all(&via, &earlier, 1).await?;
    etags(&via, "set/").await?;
    via.get("data/set/9").await?.is(200);
    rest(&pool).await?;
    // The folders take a MiB, and each block a little more.
    assert_eq!((pool.blocks(), object_gets(&pool).len()), (14, 14));
    for (path, data) in &earlier {
        via.get(path).await?.holds(data).source("hit");
    }
    Ok(())
}

#[tokio::test]
async fn it_stays_behind_a_waiting_read() -> Result<()> {
    let pool = pool_of(1, "").await?;
    let (via, gate) = (pool.via(0), Gate::default());
    pool.put_many("data/set/", 20, SIZE);
    pool.store.put("data/slow", "slow");
    etags(&via, "set/").await?;
    pool.store.fail(1, Fault::HoldRequest(gate.clone()), on("GET", "data/slow"));
    let slow = begin(via.get("data/slow"));
    until_held(&gate).await?;
    pool.store.reset_counts();
    via.get("data/set/9").await?.is(200);
    until("it has listed", async || Ok(pool.store.requests().iter().any(is_listing))).await?;
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    assert_eq!(pool.store.requests().len(), 2);
    gate.open();
    slow.await??.holds("slow");
    until_loaded(&pool, 19 * SIZE).await
}

#[tokio::test]
async fn it_stops_where_the_caller_may_not_read() -> Result<()> {
    let pool = pool_of(1, "").await?;
    pool.put_many("data/set/", 300, 100);
    pool.store.put("data/set/open", pattern(1, SIZE));
    let rights = User::new(&keys("alice")).allow(&[Action::List], "data/").allow(&[Action::Read], "data/set/open");
    pool.store.set_user(rights);
    let alice = pool.nodes[0].client("alice");
    etags(&alice, "set/").await?;
    alice.get("data/set/open").await?.is(200);
    rest(&pool).await?;
    let refused = pool.store.requests().iter().filter(|request| request.status == Some(403)).count();
    assert!((1..=128).contains(&refused) && pool.blocks() == 1, "{refused}");
    Ok(())
}

#[tokio::test]
async fn a_cluster_fetches_each_object_once() -> Result<()> {
    for readers in [1, 3] {
        let pool = pool_of(3, "list_max_age = \"10m\"\ngrant = \"prefix\"\n").await?;
        let objects = pool.put_many("data/set/", 60, SIZE);
        for via in (0..readers).map(|node| pool.via(node)) {
            etags(&via, "set/").await?;
            read_all(&via, &objects[..3], 1).await?;
        }
        until("all is cached", async || Ok(object_gets(&pool).len() >= objects.len())).await?;
        rest(&pool).await?;
        read_all(&pool.via(2), &objects, 2).await?;
        assert_eq!(object_gets(&pool).len(), objects.len());
        // One for each node's grant, and a few for reads that met a load.
        let heads = pool.store.requests().iter().filter(|request| request.method == "HEAD").count();
        assert!(heads <= 12, "{heads}");
    }
    Ok(())
}

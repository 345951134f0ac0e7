//! Under a grant, what one node has learnt of an object serves the cluster, also after a restart.

use futures_util::future::try_join_all;

use crate::support::pool::{Pool, read_all};
use crate::support::*;

async fn pool_with(nodes: usize, rule: &str) -> Result<Pool> {
    let pool = Pool::set_up(nodes, |_, setup| setup.tables = format!("{rule}{}", setup.tables)).await?;
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read, Action::List], "data/"));
    pool.store.set_user(User::new(&keys("bob")));
    Ok(pool)
}

/// Two workers at each node read their shards of a new order, with checksums as boto3 does. Gives the origin's
/// requests for each sample.
async fn epoch(pool: &Pool, objects: &[(String, Bytes)], seed: u64) -> Result<f64> {
    let (mut order, workers): (Vec<_>, _) = (objects.iter().collect(), 2 * pool.nodes.len());
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    pool.store.reset_counts();
    let work = async |worker: usize| {
        let client = pool.nodes[worker / 2].client("alice");
        let mut connection = client.connect().await?;
        for (path, data) in order.iter().skip(worker).step_by(workers) {
            connection.send(client.get(path).header("x-amz-checksum-mode", "ENABLED").build()?).await?.holds(data);
        }
        anyhow::Ok(())
    };
    try_join_all((0..workers).map(work)).await?;
    pool.settle().await?;
    Ok(pool.store.requests().len() as f64 / objects.len() as f64)
}

#[track_caller]
fn assert_at_most(requests: f64, target: f64) {
    assert!(requests <= target, "{requests} requests for each object, and the target is {target}");
}

/// For each node, a grant from an object of its own.
async fn grant_all(pool: &Pool, user: &str) -> Result<()> {
    pool.store.put("data/first", "first");
    for node in &pool.nodes {
        node.client(user).get("data/first").await?.holds("first");
    }
    Ok(())
}

#[tokio::test]
async fn three_nodes_ask_once_for_each_object_and_then_no_more() -> Result<()> {
    let pool = pool_with(3, DATA_SET).await?;
    let objects = pool.put_many("data/set/", 600, KIB);
    assert_at_most(epoch(&pool, &objects, 1).await?, 1.05);
    assert_at_most(epoch(&pool, &objects, 2).await?, 0.01);
    Ok(())
}

#[tokio::test]
async fn eight_nodes_hardly_ask_after_a_warm_or_after_a_restart() -> Result<()> {
    let mut pool = pool_with(8, DATA_SET).await?;
    let objects = pool.put_many("data/set/", 2400, 100);
    pool.run(0, "admin", &["warm", "s3://data/set/", "--pin"]).await?.map_err(anyhow::Error::msg)?;
    assert_at_most(pool.store.requests().len() as f64 / objects.len() as f64, 1.01);
    assert_at_most(epoch(&pool, &objects, 1).await?, 0.01);
    pool.restart_all().await?;
    assert_at_most(epoch(&pool, &objects, 2).await?, 0.01);
    assert!(pool.store.requests().iter().all(|request| request.access_key.as_deref() == Some("alice")));
    Ok(())
}

#[tokio::test]
async fn a_warm_under_the_default_rule_asks_once_too_and_moves_no_cached_byte_again() -> Result<()> {
    let pool = pool_with(2, "").await?;
    pool.put_many("data/set/", 40, 10 * KIB);
    for method in ["GET", "HEAD"] {
        pool.store.reset_counts();
        pool.run(0, "admin", &["warm", "s3://data/set/"]).await?.map_err(anyhow::Error::msg)?;
        let requests = pool.store.requests().into_iter().filter(|request| request.path.starts_with("data/set/"));
        assert_eq!(requests.map(|request| request.method.to_string()).collect::<Vec<_>>(), [method; 40]);
    }
    Ok(())
}

#[tokio::test]
async fn the_answer_and_the_bytes_take_one_call_and_have_the_origins_headers() -> Result<()> {
    let pool = pool_with(2, DATA_SET).await?;
    let (path, _) = pool.put_owned_by(0, 100).await?;
    let put = pool.via(0).put(&path, "123456789").header("x-amz-meta-a", "b: c").header("content-type", "a/b");
    put.header("x-amz-checksum-crc32", "y/Q5Jg==").await?.is(200);
    pool.until_told(0, &[1]).await?;
    grant_all(&pool, "alice").await?;
    let read = |node: usize| pool.nodes[node].client("alice").get(&path).header("x-amz-checksum-mode", "ENABLED");
    let first = read(0).await?;
    pool.settle().await?;
    pool.store.reset_counts();
    let calls = async || pool.nodes[1].metric("nearside_peer_requests_total", &[]).await;
    let (before, second) = (calls().await?, read(1).await?);
    second.holds("123456789").source("peer").has("x-amz-checksum-crc32", "y/Q5Jg==").has("x-amz-meta-a", "b: c");
    for name in ["etag", "last-modified", "content-type"] {
        assert_eq!(second.header(name), first.header(name));
    }
    pool.settle().await?;
    read(1).await?.holds("123456789").source("hit");
    assert_eq!((calls().await? - before, pool.store.requests().len()), (1.0, 0));
    Ok(())
}

#[tokio::test]
async fn objects_of_any_size_and_any_range_of_them_are_read_right() -> Result<()> {
    let pool = pool_with(2, DATA_SET).await?;
    for (size, range) in [(0, None), (BLOCK + 9, None), (BLOCK + 9, Some(0..9)), (MIB, Some(0..9)), (MIB, Some(7..99))]
    {
        for reader in [0, 1] {
            let (path, data) = pool.put_owned_by(0, size).await?;
            pool.via(0).put(&path, data.clone()).await?.is(200);
            pool.until_told(0, &[1]).await?;
            // A small object makes the reader expect another.
            pool.store.put("data/small", "small");
            pool.via(reader).head("data/small").header("cache-control", "no-cache").await?.is(200);
            let read = pool.via(reader).get(&path);
            match &range {
                Some(range) => {
                    read.range(format!("{}-{}", range.start, range.end - 1)).await?.holds(&data[range.clone()])
                }
                None => read.await?.holds(&data),
            };
        }
    }
    pool.via(1).get("data/missing").await?.is_error(404, "NoSuchKey");
    Ok(())
}

#[tokio::test]
async fn an_answer_gives_no_permission() -> Result<()> {
    for rule in [DATA_SET, FOREVER] {
        let pool = pool_with(2, rule).await?;
        let objects = pool.put_many("data/set/", 8, 100);
        for node in [0, 1] {
            read_all(&pool.via(node), &objects, 0).await?;
        }
        for (node, (path, _)) in pool.nodes.iter().flat_map(|node| objects.iter().map(move |it| (node, it))) {
            node.client("bob").get(path).await?.is_error(403, "AccessDenied");
            node.anonymous().head(path).await?.is(403);
        }
    }
    Ok(())
}

#[tokio::test]
async fn an_age_counts_from_the_origins_answer() -> Result<()> {
    let pool = pool_with(2, &DATA_SET.replace("forever", "10m")).await?;
    let (path, old) = pool.put_owned_by(0, 100).await?;
    pool.via(0).get(&path).header("cache-control", "no-cache").await?.holds(&old);
    pool.via(0).get(&path).await?.holds(&old);
    pool.store.put(&path, "new");
    pool.set("clock_offset_s", 400).await?;
    grant_all(&pool, "alice").await?;
    pool.nodes[1].client("alice").get(&path).await?.holds(&old);
    pool.set("clock_offset_s", 601).await?;
    pool.nodes[1].client("alice").head("data/first").header("cache-control", "no-cache").await?.is(200);
    pool.nodes[1].client("alice").get(&path).await?.holds("new");
    Ok(())
}

#[tokio::test]
async fn an_owner_that_missed_a_write_misleads_nobody_who_heard_of_it() -> Result<()> {
    let mut pool = pool_with(3, DATA_SET).await?;
    let (path, _) = pool.put_owned_by(0, 100).await?;
    for (writer_crashes, old, new) in [(false, "one", "two"), (true, "three", "four")] {
        pool.via(0).put(&path, old).await?.is(200);
        pool.until_told(0, &[1, 2]).await?;
        grant_all(&pool, "admin").await?;
        pool.via(0).get(&path).await?.holds(old);
        pool.nodes[1].set("lose_invalidations_to_node-0", 1).await?;
        pool.via(1).put(&path, new).await?.is(200);
        pool.until_told(1, &[2]).await?;
        pool.via(0).get(&path).await?.holds(old);
        if writer_crashes {
            pool.nodes[1].restart().await?;
            pool.until_whole().await?;
            pool.until_told(1, &[0]).await?;
            pool.via(0).get(&path).await?.holds(new);
        }
        for node in [2, 1] {
            pool.via(node).get(&path).await?.holds(new);
        }
    }
    Ok(())
}

#[tokio::test]
async fn what_changed_while_the_nodes_were_down_is_never_served() -> Result<()> {
    for may_list in [true, false] {
        let mut pool = pool_with(2, DATA_SET).await?;
        let mut objects = pool.put_many("data/set/", 60, 100);
        epoch(&pool, &objects, 1).await?;
        if !may_list {
            pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/"));
        }
        pool.restart_all().await?;
        let gone = objects.split_off(54);
        gone.iter().for_each(|(path, _)| pool.store.remove(path));
        for (index, (path, data)) in objects.iter_mut().enumerate().take(10) {
            *data = pattern(1000 + index as u64, 100);
            pool.store.put(path, data.clone());
        }
        epoch(&pool, &objects, 2).await?;
        let count = |matches: fn(&Logged) -> bool| pool.store.requests().into_iter().filter(matches).count();
        assert_eq!(count(|request| request.method == "GET" && request.path.starts_with("data/set/")), 10);
        assert!((1..=2).contains(&count(|request| request.param("list-type").is_some())));
        assert_eq!(count(|request| request.method == "HEAD") <= 14, may_list);
        for ((path, _), node) in gone.iter().zip([0, 1].into_iter().cycle()) {
            pool.via(node).get(path).await?.is_error(404, "NoSuchKey");
        }
    }
    Ok(())
}

#[tokio::test]
async fn answers_need_not_fit_in_memory_and_go_with_their_objects() -> Result<()> {
    let mut rig = Rig::set_up(|setup| {
        setup.tables += DATA_SET;
        setup.edit = |config| config.replace("memory = \"16MiB\"", "memory = \"8KiB\"");
    })
    .await?;
    let objects: Vec<_> =
        (0..100).map(|it| format!("data/{it}")).map(|path| (path.clone(), rig.put(&path, 100))).collect();
    read_all(&rig.via, &objects, 1).await?;
    rig.node.settle().await?;
    rig.store.reset_counts();
    read_all(&rig.via, &objects, 2).await?;
    assert!(rig.count(|_| true) <= 1, "{:?}", rig.store.requests());

    rig.node.records().iter().take(50).try_for_each(|record| record.flip(25))?;
    rig.crash_and_restart().await?;
    read_all(&rig.via, &objects, 3).await?;
    rig.node.settle().await?;
    rig.via.delete("data/0").await?.is(204);
    until("its record is gone", async || Ok(rig.node.records().len() == 99)).await?;
    rig.node.admin().post("evict", "").query("prefix", "s3://data/").await?.is(200);
    assert_eq!(rig.node.records().len(), 0);
    Ok(())
}

#[tokio::test]
async fn readers_who_arrive_together_share_a_head_but_only_with_their_own_kind() -> Result<()> {
    let (rig, gate) = (Rig::start().await?, Gate::default());
    rig.store.set_user(User::new(&keys("bob")));
    rig.put_warm("data/k", 100).await?;
    rig.node.set("turn_ms", 90_000).await?;
    rig.store.fail(1, Fault::HoldReply(gate.clone()), |_| true);
    let early = begin(rig.via.head("data/k"));
    until_held(&gate).await?;
    let new = rig.put("data/k", 100);
    let readers: Vec<_> = (0..64).map(|_| begin(rig.via.get("data/k"))).collect();
    until("all are in", async || Ok(rig.node.metric("nearside_connections", &[]).await? >= 65.0)).await?;
    rig.node.client("bob").get("data/k").await?.is(403);
    gate.open();
    early.await??.is(200);
    for reader in readers {
        reader.await??.holds(&new);
    }
    // A reader whose connection is in may not have sent its request yet.
    let heads = rig.count(|request| request.method == "HEAD" && request.access_key.as_deref() == Some("admin"));
    assert!(heads <= 6, "{heads}");
    Ok(())
}

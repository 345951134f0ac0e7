//! `warm`, `evict` and pins.

use serde_json::Value;

use crate::support::pool::*;
use crate::support::*;

const PINNED: &str = "nearside_cache_pinned_bytes";

fn warm(client: &Client, prefix: &str) -> Request {
    client.post("data", "").query("x-nearside", "warm").query("prefix", prefix)
}

fn last_line(reply: &Reply) -> Result<Value> {
    let last: Value = serde_json::from_str(reply.is(200).text().lines().last().context("no line")?)?;
    assert_eq!(last["done"], true);
    Ok(last)
}

async fn read_without_the_origin(pool: &Pool, node: usize, objects: &[(String, Bytes)]) -> Result<()> {
    pool.store.reset_counts();
    read_all(&pool.via(node), objects, 0).await?;
    assert_eq!(pool.store.requests().iter().filter(|request| request.method == "GET").count(), 0);
    Ok(())
}

#[tokio::test]
async fn warm_loads_each_block_once_as_the_caller_and_evict_drops_it_everywhere() -> Result<()> {
    let pool = Pool::of(3).await?;
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read, Action::List], "data/"));
    let objects =
        [pool.put_many("data/set/small", 40, KIB), pool.put_many("data/set/large", 1, 2 * BLOCK + 1)].concat();
    pool.store.put("data/set/folder/", "");
    let outside = pool.put_many("data/other", 1, KIB);
    assert_eq!(pool.run(0, "alice", &["warm", "s3://data/set/"]).await?.unwrap(), "loaded 41 objects, 16.04 MiB\n");
    assert!(pool.store.requests().iter().all(|request| request.access_key.as_deref() == Some("alice")));
    pool.settle().await?;
    assert_eq!(pool.blocks(), 43);
    assert!(pool.nodes.iter().all(|node| !node.blocks().is_empty()));
    read_without_the_origin(&pool, 1, &objects).await?;

    warm(&pool.via(0), "other").await?.is(200);
    pool.settle().await?;
    assert!(pool.run(2, "bob", &["evict", "s3://data/set/"]).await?.unwrap().starts_with("evicted 41 objects"));
    assert_eq!(pool.blocks(), 1);
    pool.via(1).get("data/set/small0").await?.source("miss");
    read_without_the_origin(&pool, 1, &outside).await
}

#[tokio::test]
async fn a_job_warms_on_the_s3_port_only_what_it_may_list_and_read() -> Result<()> {
    let pool = Pool::of(2).await?;
    let alice = User::new(&keys("alice")).allow(&[Action::List], "data/").allow(&[Action::Read], "data/set/open");
    pool.store.set_user(alice);
    pool.store.set_user(User::new(&keys("bob")));
    pool.put_many("data/set/open", 3, KIB);
    pool.put_many("data/set/closed", 1, KIB);
    warm(&pool.nodes[0].client("bob"), "set/").await?.is_error(403, "AccessDenied");
    warm(&pool.nodes[0].anonymous(), "set/").await?.is_error(403, "AccessDenied");
    assert!(pool.run(0, "bob", &["warm", "s3://data/set/"]).await?.unwrap_err().contains("403"));
    assert!(pool.run(0, "carol", &["warm", "s3://data/set/"]).await?.unwrap_err().contains("403"));
    let last = last_line(&warm(&pool.nodes[0].client("alice"), "set/").await?)?;
    assert_eq!((&last["done_bytes"], &last["failed"]), (&(3 * KIB).into(), &1.into()));
    assert!(last["failures"][0].as_str().is_some_and(|failure| failure.contains("data/set/closed0")), "{last}");
    pool.settle().await?;
    assert_eq!(pool.blocks(), 3);
    Ok(())
}

#[tokio::test]
async fn a_prefix_that_cannot_fit_is_refused_before_anything_is_fetched() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| setup.cache_size = "8MiB").await?;
    pool.put_many("data/first/", 72, 128 * KIB);
    pool.put_many("data/second/", 72, 128 * KIB);
    assert!(pool.run(0, "admin", &["warm", "s3://data/"]).await?.unwrap_err().contains("does not fit"));
    assert_eq!(pool.blocks(), 0);
    pool.put_many("data/first/", 72, 100 * KIB);
    for _ in 0..2 {
        pool.run(0, "admin", &["warm", "s3://data/first/", "--pin"]).await?.unwrap();
    }
    warm(&pool.via(1), "second/").await?.is_error(400, "InsufficientCache");
    Ok(())
}

#[tokio::test]
async fn a_pin_outlasts_other_reads_and_a_restart_until_it_is_evicted() -> Result<()> {
    let mut pool = Pool::set_up(2, |_, setup| setup.cache_size = "8MiB").await?;
    let pinned =
        [pool.put_many("data/pinned/large", 12, 128 * KIB), pool.put_many("data/pinned/small", 12, 9)].concat();
    read_all(&pool.via(0), &pinned[..6], 0).await?;
    assert_eq!(last_line(&warm(&pool.via(0), "pinned/").query("pin", "true").await?)?["failed"], 0);
    let pinned_bytes = pool.sum(PINNED, &[]).await?;
    for node in &mut pool.nodes {
        node.restart().await?;
    }
    pool.until_whole().await?;
    assert_eq!(pool.sum(PINNED, &[]).await?, pinned_bytes);
    for round in 0..4 {
        pool.put_many(&format!("data/{round}/"), 24, 256 * KIB);
        assert_eq!(last_line(&warm(&pool.via(0), &format!("{round}/")).await?)?["failed"], 0);
    }
    read_without_the_origin(&pool, 1, &pinned).await?;

    pool.run(0, "admin", &["evict", "s3://data/pinned/large"]).await?.unwrap();
    assert!((1.0..100_000.0).contains(&pool.sum(PINNED, &[]).await?));
    // A listing no longer shows it, but the pin knows it.
    pool.store.remove("data/pinned/small0");
    pool.run(0, "admin", &["evict", "s3://data/pinned/"]).await?.unwrap();
    assert_eq!(pool.sum(PINNED, &[]).await?, 0.0);
    assert!(pool.nodes.iter().flat_map(Node::files).all(|file| !file.to_string_lossy().contains("state/pins")));
    Ok(())
}

#[tokio::test]
async fn evict_names_a_node_that_it_cannot_reach() -> Result<()> {
    let mut pool = Pool::of(2).await?;
    pool.nodes[1].process.kill()?;
    assert!(pool.run(0, "admin", &["evict", "s3://data/"]).await?.unwrap_err().contains("node node-1"));
    Ok(())
}

#[tokio::test]
async fn warm_loads_a_requester_pays_bucket_for_a_caller_who_accepts_the_charges() -> Result<()> {
    let pool = Pool::of(2).await?;
    pool.store
        .fail_always(Fault::Error(403, "AccessDenied"), |request| request.header("x-amz-request-payer").is_none());
    pool.put_many("data/a/", 8, KIB);
    pool.put_many("data/b/", 8, KIB);
    let last = last_line(&warm(&pool.via(0), "a/").header("x-amz-request-payer", "requester").await?)?;
    assert_eq!((&last["done_bytes"], &last["failed"]), (&(8 * KIB).into(), &0.into()));
    assert!(pool.run(0, "admin", &["warm", "s3://data/b/"]).await?.unwrap_err().contains("403"));
    pool.run(0, "admin", &["warm", "s3://data/b/", "--request-payer"]).await?.unwrap();
    pool.settle().await?;
    assert_eq!(pool.blocks(), 16);
    Ok(())
}

#[tokio::test]
async fn a_node_on_its_own_warms_too() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", MIB);
    assert_eq!(last_line(&warm(&rig.via, "").await?)?["done_bytes"], MIB);
    rig.via.get("data/k").await?.holds(&data).source("hit");
    Ok(())
}

#[tokio::test]
async fn a_head_that_pre_stages_loads_into_the_owners() -> Result<()> {
    let pool = Pool::set_up(3, |index, setup| setup.cache_dirs.truncate(index)).await?;
    let objects = pool.put_many("data/k", 1, 2 * BLOCK + 1);
    pool.via(0).head("data/k0").range("0-0").await?.is(206);
    assert_eq!(pool.blocks(), 3);
    read_without_the_origin(&pool, 0, &objects).await
}

#[tokio::test]
async fn a_warm_that_would_load_nothing_fails_and_names_the_cause() -> Result<()> {
    let pool = Pool::of(1).await?;
    pool.put_many("data/set/", 2, KIB);
    pool.store.put("data/hollow/", "");
    for (url, cause) in [
        ("s3://data/sat/", "no object's name begins with s3://data/sat/"),
        ("s3://data/set/*", "wildcard"),
        ("s3://data/set/?", "wildcards"),
        ("s3://data/set/{0..1}", "braces"),
        ("s3://data/hollow/", "only empty objects"),
        ("s3://absent/set/", "404 Not Found: there is no bucket `absent`"),
    ] {
        let complaint = pool.run(0, "admin", &["warm", url]).await?.unwrap_err();
        assert!(complaint.contains(cause) && !complaint.contains("503"), "{complaint}");
    }
    warm(&pool.via(0), "sat/").await?.is_error(404, "NoSuchKey");
    pool.store.put("data/set/odd//key", "x");
    let last = last_line(&warm(&pool.via(0), "set/").await?)?;
    assert_eq!((&last["objects"], &last["skipped"]), (&2.into(), &1.into()));
    Ok(())
}

#[tokio::test]
async fn everywhere_puts_a_copy_on_each_node_for_one_fetch_in_each_zone() -> Result<()> {
    let apart = |index, setup: &mut Setup| setup.tables += if index == 3 { "zone = \"far\"\n" } else { "" };
    let mut pool = Pool::begin(4, apart).await?;
    pool.set("peer_deadline_ms", 30_000).await?;
    for (node, pooled) in pool.nodes.iter().zip([2, 2, 2, 0]) {
        until_peers(node, "pooled", pooled).await?;
        until_peers(node, "apart", 3 - pooled).await?;
    }
    let objects = [pool.put_many("data/model/large", 1, 2 * BLOCK + 1), pool.put_many("data/model/", 5, KIB)].concat();
    let said = pool.run(0, "admin", &["warm", "s3://data/model/", "--everywhere", "--pin"]).await?.unwrap();
    assert_eq!(said, "loaded and pinned 6 objects, 16.00 MiB, on each of 4 nodes\n");
    assert!(pool.store.bytes_sent() < (4 * BLOCK + MIB) as u64);
    pool.nodes[1].restart().await?;
    pool.nodes[1].until_zero("nearside_cache_scanning").await?;
    for node in &pool.nodes {
        assert_eq!(node.blocks().len(), 8);
        assert!(node.metric(PINNED, &[]).await? > (2 * BLOCK) as f64);
        for (path, data) in &objects {
            node.client("admin").get(path).await?.holds(data).source("hit");
        }
    }

    let evict = |client: Client| client.post("data", "").query("x-nearside", "evict").query("prefix", "model/");
    pool.store.set_user(User::new(&keys("bob")).allow(&[Action::Read], "data/"));
    evict(pool.nodes[2].client("bob")).await?.is_error(403, "AccessDenied");
    until_peers(&pool.nodes[2], "pooled", 2).await?;
    assert_eq!(last_line(&evict(pool.via(2)).await?)?["failed"], 0);
    assert_eq!((pool.blocks(), pool.sum(PINNED, &[]).await?), (0, 0.0));

    pool.nodes[2].process.kill()?;
    let complaint = pool.run(0, "admin", &["warm", "s3://data/model/0", "--everywhere"]).await?.unwrap_err();
    assert!(complaint.contains("node-2"), "{complaint}");
    Ok(())
}

#[tokio::test]
async fn everywhere_needs_room_for_all_of_it_on_the_smallest_node() -> Result<()> {
    let pool = Pool::set_up(2, |index, setup| setup.cache_size = ["1GiB", "8MiB"][index]).await?;
    pool.put_many("data/model/", 9, MIB);
    let complaint = pool.run(0, "admin", &["warm", "s3://data/model/", "--everywhere"]).await?.unwrap_err();
    assert!(complaint.contains("does not fit") && complaint.contains("node-1"), "{complaint}");
    assert_eq!(pool.blocks(), 0);
    Ok(())
}

async fn warm_list(pool: &Pool, list: &str, more: &[&str]) -> Result<Result<String, String>> {
    pool.nodes[0].setup.write("list", list);
    pool.run(0, "admin", &[&["warm", "--from-file", "list"], more].concat()).await
}

#[tokio::test]
async fn a_file_names_exactly_what_is_loaded() -> Result<()> {
    let pool = Pool::of(2).await?;
    let objects = pool.put_many("data/set/", 200, 10);
    pool.put_many("data/set/sub/", 2, 10);
    pool.put_many("data/set/[*] a+é", 1, 10);
    let typed = "\u{feff}# shards\r\n\r\n s3://data/set/1 \r\n\"s3a://data/set/[*] a+é0\"\r\ns3://data/set/sub\rs3://data/set/1";
    let said = warm_list(&pool, typed, &["--pin"]).await?.unwrap();
    assert_eq!((&*said, pool.blocks()), ("loaded and pinned 4 objects under s3://data/set/, 40 B\n", 4));
    pool.run(0, "admin", &["evict", "s3://data/set/"]).await?.unwrap();
    assert_eq!((pool.blocks(), pool.sum(PINNED, &[]).await?), (0, 0.0));

    pool.store.reset_counts();
    let keys: String = (100..200).map(|index| format!("./{index}\n")).collect();
    let said = warm_list(&pool, &format!("{keys}sub/\nsub/0"), &["s3://data/set"]).await?.unwrap();
    assert!(said.starts_with("loaded 102 objects") && pool.store.requests().len() < 220, "{said}");
    read_without_the_origin(&pool, 1, &objects[100..]).await?;

    for (list, more, cause) in [
        ("s3://data/set/0\ns3://data/set/su", &[][..], "s3://data/set/su: there is no such object or folder"),
        ("s3://data/set/*.tar", &[], "wildcards"),
        ("s3://absent/k", &[], "there is no bucket `absent`"),
        ("s3://data/set/0\npath", &[], "list:2: `path` does not have the form"),
        ("s3://data/other", &["s3://data/set/"], "list:1: s3://data/other is not under s3://data/set/"),
        ("# nothing\n", &[], "list names no object"),
    ] {
        let complaint = warm_list(&pool, list, more).await?.unwrap_err();
        assert!(complaint.contains(cause), "{complaint}");
    }
    read_without_the_origin(&pool, 1, &objects[..1]).await
}

#[tokio::test]
async fn a_list_needs_the_right_to_read_and_a_pin_the_right_to_list() -> Result<()> {
    let pool = Pool::of(1).await?;
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/open/"));
    pool.put_many("data/open/", 40, 10);
    pool.put_many("data/closed/", 1, 10);
    let names: String = (0..40).map(|index| format!("open/{index}\n")).collect();
    pool.nodes[0].setup.write("list", &format!("{names}closed/0"));
    let words = ["warm", "s3://data/", "--from-file", "list", "--pin"];
    assert!(pool.run(0, "alice", &words).await?.unwrap_err().contains("403 Forbidden: cannot list"));
    assert_eq!(pool.blocks(), 0);
    assert!(pool.run(0, "alice", &words[..4]).await?.unwrap_err().contains("closed/0: the store answered 403"));
    assert_eq!(pool.blocks(), 40);
    Ok(())
}

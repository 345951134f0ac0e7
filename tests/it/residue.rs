//! What is left on a node's disk: of deleted objects, of an evicted prefix, and of objects under SSE-KMS.

use http::Method;

use crate::support::pool::{Pool, read_all, until_peers};
use crate::support::*;
use crate::versions::cache_with_version_1_labels;

async fn until_blocks(pool: &Pool, count: usize) -> Result<()> {
    until(&format!("{count} blocks are left"), async || Ok(pool.blocks() == count)).await
}

async fn read_everywhere(pool: &Pool, objects: &[(String, Bytes)]) -> Result<()> {
    for node in 0..pool.nodes.len() {
        read_all(&pool.via(node), objects, 0).await?;
    }
    pool.settle().await
}

#[tokio::test]
async fn a_delete_through_a_node_drops_the_blocks_everywhere() -> Result<()> {
    let pool = Pool::of(3).await?;
    read_everywhere(&pool, &pool.put_many("data/stays", 1, KIB)).await?;
    let (before, via) = (pool.blocks(), pool.via(0));
    let deletes = [
        via.delete("data/k0"),
        delete_objects(&via, "data", &["other", "k0"]),
        via.put("data/k0", "shorter"),
        via.put("data/k1", "").query("renameObject", "").header("x-amz-rename-source", "/data/k0"),
    ];
    for delete in deletes {
        let object = pool.put_many("data/k", 1, BLOCK + 600 * KIB);
        pool.via(1).get("data/k0").range(format!("{}-{}", BLOCK + 300 * KIB, BLOCK + 301 * KIB)).await?.is(206);
        read_everywhere(&pool, &object).await?;
        assert!(pool.blocks() > before + 1);
        delete.await?.ok()?;
        until_blocks(&pool, before).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_delete_of_a_version_or_of_a_whole_prefix_drops_the_blocks_too() -> Result<()> {
    let pool = Pool::of(2).await?;
    let via = pool.via(0);
    enable_versioning(&via, "data").await?;
    let id = pool.store.put_object("data/k", Object::new(pattern(1, MIB))).version_id.context("no version")?;
    via.get("data/k").query("versionId", &id).await?.is(200);
    pool.settle().await?;
    via.delete("data/k").query("versionId", &id).await?.ok()?;
    until_blocks(&pool, 0).await?;

    read_everywhere(&pool, &pool.put_many("data/folder/", 4, KIB)).await?;
    via.delete("data/folder/").header("x-minio-force-delete", "true").await?.ok()?;
    until_blocks(&pool, 0).await
}

#[tokio::test]
async fn a_node_that_was_down_drops_what_was_deleted_meanwhile() -> Result<()> {
    let mut pool = Pool::of(2).await?;
    let objects = pool.put_many("data/", 8, KIB);
    read_everywhere(&pool, &objects).await?;
    pool.nodes[1].process.kill()?;
    for (path, _) in &objects {
        pool.via(0).delete(path).await?.ok()?;
    }
    until_peers(&pool.nodes[0], "down", 1).await?;
    assert!(!pool.nodes[1].blocks().is_empty());
    pool.nodes[1].restart().await?;
    until_blocks(&pool, 0).await
}

#[tokio::test]
async fn evict_drops_all_of_a_prefix_listed_or_not() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| setup.tables = format!("{FOREVER}{}", setup.tables)).await?;
    let outside = pool.put_many("data/settle", 2, KIB);
    read_everywhere(&pool, &outside).await?;
    let before = pool.blocks();
    let long = format!("data/set/{}", "k".repeat(900));
    for may_list in [true, false] {
        let gone = [pool.put_many("data/set/", 3, KIB), pool.put_many(&long, 1, BLOCK + 1)].concat();
        read_everywhere(&pool, &gone).await?;
        gone.iter().for_each(|(path, _)| pool.store.remove(path));
        if !may_list {
            pool.store.fail_always(Fault::Error(403, "AccessDenied"), |request| request.param("list-type").is_some());
        }
        let said = pool.run(0, "admin", &["evict", "s3://data/set/"]).await?.unwrap();
        assert_eq!(said.contains("cannot list"), !may_list, "{said}");
        assert_eq!(pool.blocks(), before);
        pool.via(1).head("data/set/0").await?.is(404);
    }
    pool.via(0).get("data/settle0").await?.source("hit");
    Ok(())
}

#[tokio::test]
async fn an_operators_evict_also_drops_blocks_whose_label_has_no_name() -> Result<()> {
    let mut pool = Pool::of(1).await?;
    pool.nodes[0].process.kill()?;
    for (path, _) in [pool.put_many("data/set/", 1, MIB), pool.put_many("data/other", 1, MIB)].concat() {
        cache_with_version_1_labels(&pool.store, &pool.nodes[0].setup.cache_dirs[0], &path)?;
    }
    pool.store.remove("data/set/0");
    pool.nodes[0].restart().await?;
    // The read gives it a name.
    pool.via(0).get("data/other0").await?.source("hit");
    pool.run(0, "admin", &["evict", "s3://data/set/"]).await?.unwrap();
    assert_eq!(pool.blocks(), 1);
    pool.via(0).get("data/other0").await?.source("hit");
    Ok(())
}

#[tokio::test]
async fn evict_fails_while_a_disk_is_set_aside() -> Result<()> {
    let pool = Pool::of(1).await?;
    let (node, objects) = (&pool.nodes[0], pool.put_many("data/", 2, MIB));
    read_everywhere(&pool, &objects[..1]).await?;
    node.set("disk_deadline_ms", 50).await?;
    node.set("disk_hang", 1).await?;
    read_all(&pool.via(0), &objects, 0).await?;
    assert!(pool.run(0, "admin", &["evict", "s3://data/"]).await?.unwrap_err().contains("set aside"));
    Ok(())
}

#[tokio::test]
async fn a_start_leaves_strangers_files_in_the_cache_folder() -> Result<()> {
    let store = new_store().await?;
    let setup = Setup::new(&format!("http://{}", store.addr()))?;
    let [foreign, draft] =
        ["cache/filling/notes.txt", &format!("cache/filling/{:032x}", 7)].map(|it| setup.write(it, "x"));
    let node = setup.start().await?;
    node.until_zero("nearside_cache_scanning").await?;
    assert!(foreign.exists() && !draft.exists());
    Ok(())
}

fn put_sealed(store: &Store, path: &str, size: usize) -> Bytes {
    let mut object = Object::new(pattern(size as u64, size));
    object.headers.insert("x-amz-server-side-encryption", http::HeaderValue::from_static("aws:kms"));
    store.put_object(path, object).data
}

#[tokio::test]
async fn a_kms_object_stays_off_the_disk() -> Result<()> {
    let pool = Pool::of(2).await?;
    for size in [100, BLOCK + MIB] {
        let path = format!("data/{size}");
        let data = put_sealed(&pool.store, &path, size);
        for via in [pool.via(0), pool.via(1)] {
            via.get(&path).await?.holds(&data).source("bypass");
            via.get(&path).range("5-50").await?.holds(&data[5..51]);
            via.request(Method::HEAD, &path).range("0-0").await?.source("bypass");
            pool.store.reset_counts();
            via.get(&path).await?.holds(&data);
            assert_eq!(pool.store.requests().len(), 1);
        }
    }
    assert!(pool.run(0, "admin", &["warm", "s3://data/"]).await?.unwrap_err().contains("cache.encrypted_disk"));
    pool.settle().await?;
    assert_eq!(pool.blocks(), 0);
    assert!(pool.run(0, "admin", &["status"]).await?.unwrap().contains("SSE-KMS objects: not cached"));

    let plain = pool.put_many("data/10", 1, 100);
    for _ in 0..2 {
        read_everywhere(&pool, &plain).await?;
    }
    pool.via(0).get("data/100").await?.source("hit");
    Ok(())
}

#[tokio::test]
async fn an_object_that_is_put_under_kms_in_place_leaves_the_disk() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put_warm("data/k", MIB).await?;
    rig.store.amend("data/k", |object| {
        object.headers.insert("x-amz-server-side-encryption", http::HeaderValue::from_static("aws:kms:dsse"));
    });
    rig.via.get("data/k").await?.holds(&data).source("bypass");
    until("its block is gone", async || Ok(rig.node.blocks().is_empty())).await
}

#[tokio::test]
async fn only_nodes_with_an_encrypted_disk_cache_kms_objects() -> Result<()> {
    let pool = Pool::set_up(2, |index, setup| {
        if index == 0 {
            setup.edit = with_encrypted_disk;
        }
    })
    .await?;
    for number in 0..12 {
        let path = format!("data/{number}");
        let data = put_sealed(&pool.store, &path, MIB);
        pool.via(0).get(&path).await?.holds(&data);
        pool.settle().await?;
        pool.via(0).get(&path).await?.holds(&data).source("hit");
    }
    assert_eq!((pool.nodes[0].blocks().len(), pool.nodes[1].blocks().len()), (12, 0));
    assert!(pool.run(0, "admin", &["status"]).await?.unwrap().contains("SSE-KMS objects: cached"));
    Ok(())
}

#[tokio::test]
async fn a_delete_of_a_folder_spares_its_neighbours_and_all_pins() -> Result<()> {
    let pool = Pool::of(1).await?;
    for prefix in ["data/run1/", "data/run10/"] {
        pool.put_many(prefix, 2, MIB);
        pool.run(0, "admin", &["warm", &format!("s3://{prefix}"), "--pin"]).await?.unwrap();
    }
    pool.via(0).delete("data/run10/").header("x-minio-force-delete", "false").await?.ok()?;
    pool.via(0).delete("data/run1/").header("x-minio-force-delete", "true").await?.ok()?;
    until_blocks(&pool, 2).await?;
    pool.via(0).get("data/run10/0").await?.source("hit");
    assert_eq!(pool.nodes[0].status().await?["cache"]["pins"].as_object().context("no pins")?.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_delete_drops_the_blocks_of_the_keys_other_names() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/a/b", MIB).await?;
    rig.via.get("data/a/b").query("versionId", "null").await?.source("bypass");
    rig.via.delete("data/a\\b").await?.ok()?;
    until("its block is gone", async || Ok(rig.node.blocks().is_empty())).await
}

#[tokio::test]
async fn a_write_that_is_deleted_while_its_move_caches_it_leaves_no_block() -> Result<()> {
    let (site, node, via) = staging::staging(staging::Stage::Disk).await?;
    let (moves, look) = (site.hold_moves(), Gate::default());
    staging::put_new(&via, "data/run/k").await?;
    until_held(&moves).await?;
    site.far.fail(1, Fault::HoldReply(look.clone()), on("HEAD", "data/run/k"));
    moves.open();
    until_held(&look).await?;
    via.delete("data/run/k").await?.ok()?;
    look.open();
    site.until_clean(&node).await?;
    until("its block is gone", async || Ok(node.blocks().is_empty())).await
}

#[tokio::test]
async fn the_blocks_of_a_retried_write_outlast_the_doubt_about_its_first_try() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    rig.node.set("doubt_ms", 2000).await?;
    rig.store.fail(1, Fault::Error(503, "SlowDown"), on("PUT", "data/k"));
    rig.via.put("data/k", pattern(1, MIB)).await?.is(503);
    rig.via.put("data/k", pattern(1, MIB)).await?.is(200);
    rig.warm("data/k").await?;
    until("reads need the origin no more", async || {
        rig.store.reset_counts();
        rig.via.get("data/k").await?.source("hit");
        Ok(rig.store.requests().is_empty())
    })
    .await
}

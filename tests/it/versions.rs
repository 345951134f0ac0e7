//! What counts as a new version of an object whose ETag stays, and which blocks outlast one.

use std::path::Path;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use crate::support::pool::Pool;
use crate::support::*;

const SIZES: [usize; 3] = [100, MIB, BLOCK + 100];
const PLACEHOLDER: &str = "\"00000000000000000000000000000000-1\"";

fn count_gets(store: &Store) -> usize {
    store.requests().iter().filter(|request| request.method == "GET").count()
}

/// As a write through SeaweedFS's filer does.
fn change_in_place(store: &Store, path: &str, size: usize) -> Bytes {
    let data = pattern(fastrand::u64(..), size);
    store.amend(path, |object| {
        (object.data, object.modified) = (data.clone(), object.modified + Duration::from_secs(1))
    });
    data
}

#[tokio::test]
async fn a_later_date_under_the_same_etag_is_a_new_version() -> Result<()> {
    let pool = Pool::of(2).await?;
    for size in SIZES {
        let path = format!("data/{size}");
        let old = pattern(1, size);
        pool.store.put(&path, old.clone());
        for node in 0..2 {
            pool.via(node).get(&path).await?.holds(&old);
        }
        pool.settle().await?;
        let new = change_in_place(&pool.store, &path, size);
        for node in 0..2 {
            pool.via(node).get(&path).await?.holds(&new);
        }
    }
    Ok(())
}

#[tokio::test]
async fn another_version_id_under_the_same_etag_and_date_is_a_new_version() -> Result<()> {
    let rig = Rig::start().await?;
    enable_versioning(&rig.direct, "data").await?;
    rig.put_warm("data/k", MIB).await?;
    let new = pattern(7, MIB);
    rig.store.amend("data/k", |object| (object.data, object.version_id) = (new.clone(), Some("other".into())));
    rig.via.get("data/k").await?.holds(&new);
    Ok(())
}

#[tokio::test]
async fn a_change_in_place_during_a_read_is_never_mixed_in() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let old = rig.put("data/k", 2 * BLOCK);
    rig.via.get("data/k").range(format!("0-{}", BLOCK - 1)).await?.holds(&old[..BLOCK]);
    rig.node.settle().await?;
    let new = change_in_place(&rig.store, "data/k", 2 * BLOCK);
    // The first block may already be on its way, and then only a cut is left.
    if let Ok(reply) = rig.via.get("data/k").await {
        reply.holds(&new);
    }
    rig.via.get("data/k").await?.holds(&new);
    Ok(())
}

/// Neither ETag nor date tells the versions apart, as with two writes in one second on a store with a fixed ETag.
fn make_alike(store: &Store, path: &str) {
    store.amend(path, |object| (object.etag, object.modified) = (PLACEHOLDER.into(), SystemTime::UNIX_EPOCH));
}

#[tokio::test]
async fn a_write_through_a_node_drops_old_blocks_that_nothing_else_tells_apart() -> Result<()> {
    let pool = Pool::of(3).await?;
    for (round, size) in SIZES.repeat(2).into_iter().enumerate() {
        let (path, writer) = (format!("data/{size}"), pool.via(round % 2));
        let data = pattern(round as u64, size);
        writer.put(&path, data.clone()).await?.is(200);
        make_alike(&pool.store, &path);
        writer.get(&path).await?.holds(&data);
        for node in 0..3 {
            until("the other nodes have heard", async || Ok(pool.via(node).get(&path).await?.body == data)).await?;
        }
        pool.settle().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_fill_from_before_a_write_leaves_nothing_after_it() -> Result<()> {
    let rig = Rig::start().await?;
    for size in [100, MIB] {
        let (path, gate) = (format!("data/{size}"), Gate::default());
        let old = rig.put(&path, size);
        make_alike(&rig.store, &path);
        rig.store.fail(1, Fault::HoldBody(10, gate.clone()), |request| request.method == "GET");
        let early = begin(rig.via.get(&path));
        until_held(&gate).await?;
        let new = pattern(9, size);
        rig.via.put(&path, new.clone()).await?.is(200);
        make_alike(&rig.store, &path);
        gate.open();
        early.await??.holds(&old);
        rig.node.settle().await?;
        rig.via.get(&path).await?.holds(&new);
    }
    Ok(())
}

#[tokio::test]
async fn a_copy_by_tier_keeps_the_blocks_and_a_later_change_in_place_does_not() -> Result<()> {
    let mut rig = tiers::rig().await?;
    rig.store.behave(|store| store.date_offset_s = -60);
    let data = rig.put_warm("data/k", BLOCK + 100).await?;
    rig.store.behave(|store| store.date_offset_s = 0);
    tiers::stop(&mut rig.node).await?;
    tiers::tier(&rig, 70, &[]).await?;
    assert_eq!(tiers::class(&rig, "data/k"), "GLACIER_IR");
    rig.crash_and_restart().await?;
    rig.node.until_zero("nearside_cache_scanning").await?;
    rig.store.reset_counts();
    rig.via.get("data/k").await?.holds(&data).source("hit");
    assert_eq!(rig.count(on("GET", "data/k")), 0);
    let new = change_in_place(&rig.store, "data/k", BLOCK + 100);
    rig.via.get("data/k").await?.holds(&new);
    Ok(())
}

fn fingerprint(values: &[&[u8]]) -> Vec<u8> {
    let hash = values
        .iter()
        .fold(Sha256::new(), |hash, it| hash.chain_update((it.len() as u32).to_le_bytes()).chain_update(it));
    hash.finalize()[..16].to_vec()
}

/// Writes the object's blocks with labels of version 1, which hold neither a date nor a name.
pub fn cache_with_version_1_labels(store: &Store, cache: &Path, path: &str) -> Result<()> {
    let (object, (bucket, key)) = (store.object(path).context("no object")?, path.split_once('/').context("no key")?);
    let id = fingerprint(&[&store.addr().to_string(), bucket, key, ""].map(str::as_bytes));
    let version = fingerprint(&[object.etag.trim_matches('"').as_bytes(), &(object.data.len() as u64).to_le_bytes()]);
    for (slot, data) in (0u32..).zip(object.data.chunks(BLOCK)) {
        let label = [&id[..], &slot.to_be_bytes(), &version].concat();
        let mut trailer: Vec<_> =
            data.chunks(64 * KIB).flat_map(|it| crc_fast::crc32_iscsi(it).to_le_bytes()).collect();
        let footer = [&(data.len() as u64).to_le_bytes()[..], &36u32.to_le_bytes(), &1u32.to_le_bytes(), b"NEARSIDE"];
        trailer.extend([label.clone(), footer.concat()].concat());
        trailer.extend(crc_fast::crc32_iscsi(&trailer).to_le_bytes());
        let (name, folder) =
            (format!("{}-{}", hex::encode(label), data.len()), cache.join("blocks").join(hex::encode(&id[..1])));
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join(name), [data, &trailer].concat())?;
    }
    Ok(())
}

#[tokio::test]
async fn blocks_without_a_date_stay_warm_unless_the_object_is_younger() -> Result<()> {
    let store = new_store().await?;
    let setup = Setup::new(&format!("http://{}", store.addr()))?;
    let paths = SIZES.map(|size| (format!("data/{size}"), pattern(1, size)));
    for (path, data) in paths.iter().chain([&("data/changed".to_owned(), pattern(2, MIB))]) {
        store.behave(|store| store.date_offset_s = -60);
        store.put(path, data.clone());
        cache_with_version_1_labels(&store, &setup.cache_dirs[0], path)?;
    }
    let new = change_in_place(&store, "data/changed", MIB);
    store.amend("data/changed", |object| object.modified += Duration::from_secs(120));
    let mut rig = Rig::of(store, setup.start().await?);
    for _ in 0..2 {
        for (path, data) in &paths {
            rig.via.get(path).await?.holds(data).source("hit");
        }
        assert_eq!(count_gets(&rig.store), 0);
        rig.crash_and_restart().await?;
    }
    rig.via.get("data/changed").await?.holds(&new);
    let packable = SIZES.iter().filter(|size| **size <= MIB).count() + 1;
    until("the small ones have left their files", async || {
        for (path, data) in &paths {
            rig.via.get(path).await?.holds(data).source("hit");
        }
        let (packed, files): (Vec<_>, Vec<_>) =
            rig.node.blocks().into_iter().partition(|it| it.file.extension().is_some());
        Ok(packed.len() == packable
            && files.len() == SIZES.iter().filter(|it| **it > MIB).map(|it| it.div_ceil(BLOCK)).sum::<usize>())
    })
    .await?;
    assert_eq!(rig.node.metric("nearside_cache_damaged_blocks_total", &[]).await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn a_restored_object_is_cached() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", MIB);
    let restore = |state: &'static str| {
        rig.store.amend("data/k", |object| {
            object.storage_class = "GLACIER".into();
            object.headers.insert("x-amz-restore", http::HeaderValue::from_static(state));
        });
    };
    restore("ongoing-request=\"false\", expiry-date=\"Fri, 25 Dec 2099 00:00:00 GMT\"");
    rig.via.head("data/k").range("0-0").await?.is(206);
    rig.via.get("data/k").await?.holds(&data).source("hit");
    restore("ongoing-request=\"true\"");
    rig.via.get("data/k").await?.is_error(403, "InvalidObjectState");
    Ok(())
}

#[tokio::test]
async fn intelligent_tiering_sees_a_get_of_a_cached_object_once_a_week() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", MIB);
    rig.store.amend("data/k", |object| object.storage_class = "INTELLIGENT_TIERING".into());
    rig.warm("data/k").await?;
    for (day, gets) in [(0, 0), (6, 0), (8, 1), (9, 1), (16, 2)] {
        rig.node.set("clock_offset_s", day * 86_400).await?;
        rig.via.get("data/k").await?.holds(&data).source("hit");
        until("the origin has seen the access", async || Ok(count_gets(&rig.store) >= gets)).await?;
    }
    assert!(count_gets(&rig.store) == 2 && rig.store.bytes_sent() <= 2);
    Ok(())
}

#[tokio::test]
async fn intelligent_tiering_sees_a_get_of_an_object_that_a_prefix_grant_covers() -> Result<()> {
    let rig = Rig::with(&format!("{FOREVER}grant = 'prefix'")).await?;
    let data = rig.put("data/k", MIB);
    rig.store.amend("data/k", |object| object.storage_class = "INTELLIGENT_TIERING".into());
    rig.put_warm("data/first", KIB).await?;
    rig.warm("data/k").await?;
    let (gets, heads) = (|| rig.count(on("GET", "data/k")), || rig.count(on("HEAD", "data/k")));
    let before = (gets(), heads());
    for (day, accesses) in [(6, 0), (8, 1), (9, 1), (16, 2)] {
        rig.node.set("clock_offset_s", day * 86_400).await?;
        rig.via.get("data/first").await?.source("hit");
        rig.via.get("data/k").await?.holds(&data).source("hit");
        until("the origin has seen the access", async || Ok(gets() >= before.0 + accesses)).await?;
    }
    assert_eq!((gets(), heads()), (before.0 + 2, before.1));
    Ok(())
}

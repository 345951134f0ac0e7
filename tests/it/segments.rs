//! Small objects share files, and keep the promises that blocks with files of their own have.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::pool::{Pool, read_all};
use crate::support::*;

type Objects = Vec<(String, Bytes)>;

async fn node_with(size: &'static str, objects: &[(&str, usize, usize)]) -> Result<(Pool, Vec<Objects>)> {
    let pool =
        Pool::set_up(1, |_, setup| (setup.cache_size, setup.tables) = (size, setup.tables.clone() + DATA_SET)).await?;
    let sets = objects.iter().map(|(prefix, count, len)| pool.put_many(prefix, *count, *len)).collect();
    Ok((pool, sets))
}

/// The percentage of hits in a pass in a new order.
async fn epoch(pool: &Pool, objects: &Objects, seed: u64) -> Result<usize> {
    let (via, mut order, mut hits) = (pool.via(0), objects.iter().collect::<Vec<_>>(), 0);
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    let mut connection = via.connect().await?;
    // Behind a slow disk, fills would otherwise pile up and take a third of so small a cache.
    for batch in order.chunks(25) {
        for (path, data) in batch {
            let reply = connection.send(via.get(path).build()?).await?;
            hits += usize::from(reply.holds(data).header("x-nearside-cache") == Some("hit"));
        }
        pool.settle().await?;
    }
    Ok(100 * hits / objects.len())
}

fn cache_files(pool: &Pool) -> Vec<fs::Metadata> {
    stored::files_under(&pool.nodes[0].setup.cache_dirs[0]).iter().filter_map(|file| file.metadata().ok()).collect()
}

fn bytes_on_disk(pool: &Pool) -> usize {
    cache_files(pool).iter().map(|file| file.blocks() as usize * 512).sum()
}

#[tokio::test]
async fn small_objects_and_their_records_take_little_more_than_their_size() -> Result<()> {
    let (mut pool, sets) = node_with("1GiB", &[("data/", 300, 5000)]).await?;
    epoch(&pool, &sets[0], 0).await?;
    assert_eq!((pool.blocks(), pool.nodes[0].records().len(), cache_files(&pool).len()), (300, 300, 2));
    assert!(bytes_on_disk(&pool) <= 300 * 5000 * 6 / 5, "{} bytes", bytes_on_disk(&pool));
    pool.restart_all().await?;
    assert_eq!(epoch(&pool, &sets[0], 1).await?, 100);
    Ok(())
}

#[tokio::test]
async fn a_torn_tail_loses_only_itself() -> Result<()> {
    for (len, extension) in [(KIB, "data"), (KIB, "index"), (50 * KIB, "data"), (50 * KIB, "index")] {
        let mut rig = Rig::start().await?;
        let mut objects = Vec::new();
        for path in (0..5).map(|number| format!("data/{number}")) {
            objects.push((rig.put_warm(&path, len).await?, path));
        }
        rig.node.process.kill()?;
        let file = fs::File::options().write(true).open(rig.node.blocks()[0].file.with_extension(extension))?;
        let end = if extension == "data" { rig.node.blocks()[4].extent.end } else { file.metadata()?.len() };
        file.set_len(end - 7)?;
        rig.crash_and_restart().await?;
        // Nothing lists the torn bytes, so no delete could find them later.
        until("the torn bytes are gone", async || Ok(!rig.node.keeps(&objects[4].0[..100]))).await?;
        for (number, (data, path)) in objects.iter().enumerate() {
            rig.via.get(path).await?.holds(data).source(if number == 4 { "miss" } else { "hit" });
        }
    }
    Ok(())
}

#[tokio::test]
async fn damage_anywhere_in_a_segment_gives_no_wrong_byte_and_hides_nothing_from_evict() -> Result<()> {
    let (mut pool, sets) = node_with("1GiB", &[("data/small/", 8, 300), ("data/large/", 4, 40 * KIB)]).await?;
    let (objects, mut random) = (sets.concat(), fastrand::Rng::with_seed(setting("NEARSIDE_TEST_SEED", 1)?));
    for round in 0..6 {
        read_all(&pool.via(0), &objects, round).await?;
        pool.settle().await?;
        for file in stored::files_under(&pool.nodes[0].setup.cache_dirs[0]) {
            let whole = stored::Stored { extent: 0..file.metadata().map_or(0, |it| it.len()), file, is_record: false };
            // The node may be deleting it.
            let _ = whole.flip(random.usize(..=whole.extent.end as usize));
        }
        if round % 2 == 0 {
            pool.restart_all().await?;
        }
    }
    pool.run(0, "admin", &["evict", "s3://data/"]).await?.unwrap();
    assert!(!objects.iter().any(|(_, data)| pool.nodes[0].keeps(&data[..50])));
    assert_eq!(pool.sum("nearside_cache_used_bytes", &[]).await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn a_deleted_object_leaves_the_disk_with_its_name_and_its_neighbours_stay() -> Result<()> {
    for len in [2 * KIB, 200 * KIB] {
        let (mut pool, sets) = node_with("1GiB", &[("data/object-", 10, len)]).await?;
        let ([(path, data), neighbours @ ..], node) = (&sets[0][..], &pool.nodes[0]) else { unreachable!() };
        epoch(&pool, &sets[0], 0).await?;
        assert!(node.keeps(&data[..100]) && node.keeps(path.as_bytes()));
        pool.via(0).delete(path).await?.is(204);
        until("its bytes are gone", async || Ok(!node.keeps(&data[..100]) && !node.keeps(path.as_bytes()))).await?;
        pool.restart_all().await?;
        assert_eq!(epoch(&pool, &neighbours.to_vec(), 1).await?, 100);
        assert_eq!(pool.sum("nearside_cache_damaged_blocks_total", &[]).await?, 0.0);
    }
    Ok(())
}

#[tokio::test]
async fn a_reply_that_waits_in_a_socket_stays_right_when_its_object_is_deleted() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/k", MIB).await?;
    let mut connection = rig.via.connect().await?;
    let unread = connection.begin(rig.via.get("data/k").build()?).await?;
    until("it has left by sendfile", async || Ok(rig.node.metric("nearside_sendfile_bytes_total", &[]).await? > 0.0))
        .await?;
    rig.via.delete("data/k").await?.is(204);
    until("its bytes are gone", async || Ok(rig.node.blocks().is_empty())).await?;
    Reply::collect(unread).await?.holds(&data).source("hit");
    Ok(())
}

#[tokio::test]
async fn epochs_over_twice_the_cache_keep_most_of_it_and_a_new_data_set_takes_over() -> Result<()> {
    let (pool, sets) = node_with("16MiB", &[("data/old/", 1000, 30 * KIB), ("data/new/", 300, 30 * KIB)]).await?;
    let mut rates = Vec::new();
    for (seed, set) in (0..).zip([0, 0, 0, 1, 1, 1, 1, 1]) {
        rates.push(epoch(&pool, &sets[set], seed).await?);
        assert!(bytes_on_disk(&pool) <= 16 * MIB, "{} bytes", bytes_on_disk(&pool));
    }
    // The cache has room for 47 % of the old set. LRU would give about 15.
    assert!(rates[1] >= 38 && rates[2] >= 38 && rates[7] >= 90, "{rates:?}");
    Ok(())
}

#[tokio::test]
async fn pinned_and_busy_objects_outlast_the_segments_that_they_share() -> Result<()> {
    let sizes = [("data/pinned/", 40, 20 * KIB), ("data/other/", 40, 20 * KIB), ("data/flood/", 600, 30 * KIB)];
    let (mut pool, sets) = node_with("8MiB", &sizes).await?;
    read_all(&pool.via(0), &sets[..2].concat(), 0).await?;
    pool.run(0, "admin", &["warm", "s3://data/pinned/", "--pin"]).await?.unwrap();
    let (busy, pinned_bytes) = (&sets[1][0], pool.sum("nearside_cache_pinned_bytes", &[]).await?);
    // After a day, any new object displaces an idle one.
    for (day, flood) in (1..).zip(sets[2].chunks(20)) {
        pool.set("clock_offset_s", day * 90_000).await?;
        pool.via(0).get(&busy.0).await?.holds(&busy.1).source("hit");
        epoch(&pool, &flood.to_vec(), day).await?;
    }
    assert!(epoch(&pool, &sets[1], 0).await? < 10);
    pool.restart_all().await?;
    assert_eq!(epoch(&pool, &sets[0], 0).await?, 100);
    assert_eq!(pool.sum("nearside_cache_pinned_bytes", &[]).await?, pinned_bytes);
    Ok(())
}

#[tokio::test]
async fn more_segments_than_may_be_open_are_all_read() -> Result<()> {
    let pool = Pool::set_up(1, |_, setup| (setup.cache_size, setup.prelude) = ("32MiB", "ulimit -n 128")).await?;
    let objects = pool.put_many("data/", 100, 200 * KIB);
    epoch(&pool, &objects, 0).await?;
    assert!(cache_files(&pool).len() > 128);
    assert_eq!(epoch(&pool, &objects, 1).await?, 100);
    Ok(())
}

#[tokio::test]
async fn a_full_disk_delays_a_rewrite_and_loses_no_pinned_object() -> Result<()> {
    let (pool, sets) = node_with("1GiB", &[("data/", 5, 100 * KIB)]).await?;
    let (node, (path, data)) = (&pool.nodes[0], &sets[0][0]);
    pool.run(0, "admin", &["warm", "s3://data/", "--pin"]).await?.unwrap();
    pool.settle().await?;
    node.set("disk_full", 1).await?;
    pool.via(0).delete(path).await?.is(204);
    until("the rewrite has failed", async || Ok(node.process.log().contains("cannot write to the cache"))).await?;
    node.set("disk_full", 0).await?;
    until("its bytes are gone", async || Ok(!node.keeps(&data[..100]))).await?;
    assert_eq!(epoch(&pool, &sets[0][1..].to_vec(), 0).await?, 100);
    Ok(())
}

#[tokio::test]
async fn pins_do_not_keep_a_cache_above_a_lowered_cap() -> Result<()> {
    let (mut pool, _) = node_with("32MiB", &[("data/", 100, 100 * KIB)]).await?;
    pool.run(0, "admin", &["warm", "s3://data/", "--pin"]).await?.unwrap();
    pool.settle().await?;
    pool.nodes[0].setup.cache_size = "6MiB";
    pool.restart_all().await?;
    until("the cache shrinks", async || Ok((3 * MIB..=6 * MIB).contains(&bytes_on_disk(&pool)))).await
}

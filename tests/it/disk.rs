//! The disk may be full, damaged, slow or gone, and reads still give the right bytes. All on both engines.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use futures_util::future::try_join_all;

use crate::support::*;

macro_rules! on_both_engines {
    ($($test:ident),* $(,)?) => {
        mod threads {
            $(#[tokio::test]
            async fn $test() -> anyhow::Result<()> {
                super::$test("threads").await
            })*
        }
        mod uring {
            $(#[tokio::test]
            async fn $test() -> anyhow::Result<()> {
                if super::io_uring_works(stringify!($test)) { super::$test("uring").await } else { Ok(()) }
            })*
        }
    };
}

on_both_engines!(
    the_cache_survives_a_crash,
    many_entries_do_not_hold_up_the_start,
    a_crash_during_a_fill_leaves_no_short_block,
    checked_bytes_leave_by_sendfile,
    a_flipped_byte_is_never_sent,
    a_damaged_or_misplaced_file_is_never_sent,
    a_deleted_cache_folder_costs_only_a_fetch,
    blocks_spread_over_all_folders,
    the_size_cap_holds_under_many_readers,
    a_full_disk_leaves_reads_to_the_origin,
    writes_that_the_kernel_refuses_leave_nothing_behind,
    a_failing_disk_leaves_reads_to_the_origin,
    a_hung_disk_is_set_aside,
);

/// A container may forbid io_uring. That should not fail a newcomer's `cargo test`, but must fail CI.
fn io_uring_works(test: &str) -> bool {
    let Err(error) = io_uring::IoUring::new(2) else { return true };
    assert!(std::env::var_os("CI").is_none(), "CI needs io_uring, which this host forbids: {error}");
    // Written past the harness's capture, so that the gap shows in a passing run.
    let _ = writeln!(std::io::stderr(), "NOT RUN on io_uring, which this host forbids ({error}): {test}");
    false
}

async fn rig_on(io: &'static str, change: impl FnOnce(&mut Setup)) -> Result<Rig> {
    let rig = Rig::set_up(|setup| {
        setup.io = io;
        change(setup);
    })
    .await?;
    assert_eq!(rig.node.metric("nearside_io_engine", &[&format!("engine={io:?}")]).await?, 1.0);
    Ok(rig)
}

async fn restart_and_scan(rig: &mut Rig) -> Result<()> {
    rig.crash_and_restart().await?;
    rig.node.until_zero("nearside_cache_scanning").await
}

fn bytes_on_disk(node: &Node) -> u64 {
    node.files().iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum()
}

async fn the_cache_survives_a_crash(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    let large = rig.put_warm("data/large", BLOCK + 100).await?;
    let small = rig.put_warm("data/small", 100).await?;
    rig.put_warm("data/changed", MIB).await?;
    let changed = rig.put("data/changed", MIB);
    restart_and_scan(&mut rig).await?;
    rig.via.get("data/large").await?.holds(&large).source("hit");
    rig.via.get("data/small").await?.holds(&small).source("hit");
    assert_eq!(rig.store.bytes_sent(), 0);
    rig.via.get("data/changed").await?.holds(&changed);
    Ok(())
}

async fn many_entries_do_not_hold_up_the_start(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    let objects: Vec<_> = (0..300)
        .map(|index| (format!("data/{index}"), if index == 0 { 2 * MIB } else { 500 }))
        .map(|(path, size)| (rig.put(&path, size), path))
        .collect();
    let read_all = async |client: &Client| {
        let mut connection = client.connect().await?;
        for (data, path) in &objects {
            connection.send(client.get(path).build()?).await?.holds(data);
        }
        anyhow::Ok(())
    };
    read_all(&rig.via).await?;
    rig.node.settle().await?;
    let used = rig.node.metric("nearside_cache_used_bytes", &[]).await?;
    // As if there were millions.
    rig.node.setup.env.push(("NEARSIDE_TEST_SWITCH", "scan_hang".into()));
    rig.crash_and_restart().await?;
    rig.node.admin().get("readyz").await?.is(200);
    rig.store.reset_counts();
    read_all(&rig.via).await?;
    assert_eq!(rig.store.bytes_sent(), 0);
    assert_eq!(rig.node.metric("nearside_cache_scanning", &[]).await?, 1.0);
    rig.node.set("scan_hang", 0).await?;
    rig.node.until_zero("nearside_cache_scanning").await?;
    assert_eq!(rig.node.metric("nearside_cache_used_bytes", &[]).await?, used);
    Ok(())
}

async fn a_crash_during_a_fill_leaves_no_short_block(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    let data = rig.put("data/k", BLOCK);
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldBody(BLOCK / 2, gate.clone()), on("GET", "data/k"));
    let reader = begin(rig.via.get("data/k"));
    until_held(&gate).await?;
    restart_and_scan(&mut rig).await?;
    assert!(reader.await?.is_err());
    assert!(bytes_on_disk(&rig.node) < MIB as u64);
    rig.via.get("data/k").await?.holds(&data).source("miss");
    Ok(())
}

async fn checked_bytes_leave_by_sendfile(io: &'static str) -> Result<()> {
    let rig = rig_on(io, |_| {}).await?;
    let data = rig.put_warm("data/k", 2 * BLOCK).await?;
    rig.warm("data/k").await?;
    rig.node.until_zero("nearside_connections").await?;
    let (mut connection, sent) =
        (rig.via.connect().await?, async || rig.node.metric("nearside_sendfile_bytes_total", &[]).await);
    for range in [0..2 * BLOCK, 0..2 * BLOCK, 7..BLOCK + 7, 1..2, BLOCK - MIB..BLOCK] {
        let request = rig.via.get("data/k").range(format!("{}-{}", range.start, range.end - 1));
        let read_from_memory = async || {
            let (before, from_disk) = (sent().await?, rig.node.process.bytes_from_disk()?);
            connection.send(request.clone().build()?).await?.holds(&data[range.clone()]).source("hit");
            // The node counts after it has sent, and before it takes the connection's next request.
            connection.send(rig.via.head("data/k").build()?).await?.is(200);
            let were_resident = rig.node.process.bytes_from_disk()? == from_disk;
            if were_resident {
                assert_eq!(sent().await? - before, range.len() as f64, "{range:?}");
            }
            Ok(were_resident)
        };
        until("the kernel drops no page of a read", read_from_memory).await?;
    }
    Ok(())
}

async fn a_flipped_byte_is_never_sent(io: &'static str) -> Result<()> {
    // A file of its own, an entry that one read checks, and one that takes two.
    for size in [2 * MIB, 100 * KIB, MIB] {
        for (at, range) in [(size / 2 + 3, size / 2..size / 2 + 8), (0, 0..size), (size - 1, 0..size)] {
            let rig = rig_on(io, |setup| setup.tables += FOREVER).await?;
            let data = rig.put_warm("data/k", size).await?;
            // After this read the bytes count as checked and are in the page cache.
            rig.via.get("data/k").await?.holds(&data).source("hit");
            rig.node.blocks()[0].flip(at)?;
            rig.via.get("data/k").range(format!("{}-{}", range.start, range.end - 1)).await?.holds(&data[range]);
            assert_eq!(rig.node.metric("nearside_cache_damaged_blocks_total", &[]).await?, 1.0);
        }
    }
    Ok(())
}

async fn a_damaged_or_misplaced_file_is_never_sent(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    const SIZE: usize = MIB + 1;
    rig.put_warm("data/other", SIZE).await?;
    let other_file = rig.node.blocks().remove(0).file;
    let other_block = fs::read(&other_file)?;
    let data = rig.put_warm("data/k", SIZE).await?;
    let file = rig.node.blocks().into_iter().map(|it| it.file).find(|it| *it != other_file).context("no block file")?;
    let block = fs::read(&file)?;
    let flipped = |at: usize| [&block[..at], &[!block[at]], &block[at + 1..]].concat();
    let whole_files = [other_block, Vec::new(), vec![0; block.len()], block[..SIZE / 2].to_vec(), block[1..].to_vec()];
    for damaged in whole_files.into_iter().chain((SIZE..block.len()).step_by(11).map(flipped)) {
        fs::write(&file, damaged)?;
        rig.via.get("data/k").await?.holds(&data);
        rig.node.settle().await?;
    }
    fs::write(&file, flipped(10))?;
    fs::write(file.with_file_name("not a block"), "litter")?;
    restart_and_scan(&mut rig).await?;
    rig.warm("data/k").await?;
    rig.via.get("data/k").await?.holds(&data).source("hit");
    Ok(())
}

async fn a_deleted_cache_folder_costs_only_a_fetch(io: &'static str) -> Result<()> {
    let rig = rig_on(io, |_| {}).await?;
    let old = rig.put_warm("data/old", BLOCK + 100).await?;
    fs::remove_dir_all(&rig.node.setup.cache_dirs[0])?;
    rig.via.get("data/old").await?.holds(&old);
    let new = rig.put_warm("data/new", MIB).await?;
    rig.via.get("data/new").await?.holds(&new).source("hit");
    Ok(())
}

async fn blocks_spread_over_all_folders(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |setup| setup.cache_dirs = vec![setup.path("nvme0"), setup.path("nvme1")]).await?;
    let paths: Vec<_> = (0..32).map(|index| format!("data/{index}")).collect();
    for path in &paths {
        rig.put_warm(path, 40 * KIB).await?;
    }
    let files = rig.node.blocks();
    assert!(rig.node.setup.cache_dirs.iter().all(|dir| files.iter().any(|it| it.file.starts_with(dir))));
    restart_and_scan(&mut rig).await?;
    for path in &paths {
        rig.via.get(path).await?.holds(rig.store.data(path).unwrap()).source("hit");
    }
    Ok(())
}

async fn the_size_cap_holds_under_many_readers(io: &'static str) -> Result<()> {
    const CAP: u64 = 32 << 20;
    let mut rig = rig_on(io, |setup| setup.cache_size = "32MiB").await?;
    let objects: Vec<_> =
        (0..32).map(|index| format!("data/{index}")).map(|path| (rig.put(&path, 3 * MIB), path)).collect();
    let readers = try_join_all(objects.iter().map(async |(data, path)| {
        for _ in 0..2 {
            rig.via.get(path).await?.holds(data);
            // Between two listings a file can be counted after its successor, so this looks at the node's own count.
            assert!(rig.node.metric("nearside_cache_used_bytes", &[]).await? <= CAP as f64);
        }
        anyhow::Ok(())
    }));
    readers.await?;
    rig.node.settle().await?;
    assert!((CAP / 4..=CAP).contains(&bytes_on_disk(&rig.node)), "{} bytes", bytes_on_disk(&rig.node));

    rig.node.setup.cache_size = "16MiB";
    restart_and_scan(&mut rig).await?;
    until("the cache shrinks to its new cap", async || Ok(bytes_on_disk(&rig.node) <= CAP / 2)).await
}

async fn a_full_disk_leaves_reads_to_the_origin(io: &'static str) -> Result<()> {
    let rig = rig_on(io, |_| {}).await?;
    rig.node.set("disk_full", 1).await?;
    let data = rig.put("data/k", BLOCK + MIB);
    for _ in 0..2 {
        rig.via.get("data/k").await?.holds(&data).source("miss");
        rig.node.settle().await?;
    }
    assert_eq!(rig.node.blocks().len(), 0);
    rig.node.set("disk_full", 0).await?;
    rig.node.set("clock_offset_s", 600).await?;
    until_cached_again(&rig, "data/k", &data).await
}

async fn writes_that_the_kernel_refuses_leave_nothing_behind(io: &'static str) -> Result<()> {
    // No file may grow past 1 MiB, or 2 where the shell counts in KiB, so writing a block fails halfway.
    let rig = rig_on(io, |setup| setup.prelude = "trap '' XFSZ; ulimit -f 2048").await?;
    let data = rig.put("data/k", 2 * BLOCK);
    for _ in 0..2 {
        rig.via.get("data/k").await?.holds(&data).source("miss");
        rig.node.settle().await?;
    }
    until("the broken files are gone", async || Ok(bytes_on_disk(&rig.node) < MIB as u64)).await?;
    rig.node.until_zero("nearside_cache_used_bytes").await
}

async fn a_failing_disk_leaves_reads_to_the_origin(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    let warm = rig.put_warm("data/warm", BLOCK + MIB).await?;
    for percent in [10, 100] {
        // After a restart no byte counts as checked, so reads really go to the disk.
        restart_and_scan(&mut rig).await?;
        rig.node.set("disk_eio_percent", percent).await?;
        for index in 0..8 {
            let path = format!("data/{percent}-{index}");
            let data = rig.put(&path, 300 * KIB);
            rig.via.get(&path).await?.holds(&data);
            rig.via.get(&path).await?.holds(&data);
            rig.via.get("data/warm").range(format!("{}-", index * MIB)).await?.holds(&warm[index * MIB..]);
        }
    }
    Ok(())
}

async fn a_hung_disk_is_set_aside(io: &'static str) -> Result<()> {
    let mut rig = rig_on(io, |_| {}).await?;
    let warm = rig.put_warm("data/warm", MIB).await?;
    let cold = rig.put("data/cold", BLOCK + MIB);
    restart_and_scan(&mut rig).await?;
    rig.node.set("disk_deadline_ms", 200).await?;
    rig.node.set("disk_hang", 1).await?;
    until("the disk is set aside", async || {
        rig.via.get("data/warm").await?.holds(&warm);
        rig.via.get("data/cold").await?.holds(&cold);
        Ok(rig.node.metric("nearside_disk_set_aside", &[]).await? == 1.0)
    })
    .await?;
    rig.node.set("disk_hang", 0).await?;
    rig.node.set("disk_deadline_ms", 5000).await?;
    rig.node.set("clock_offset_s", 600).await?;
    until_cached_again(&rig, "data/warm", &warm).await
}

async fn until_cached_again(rig: &Rig, path: &str, data: &[u8]) -> Result<()> {
    until("the disk is in use again", async || {
        rig.node.settle().await?;
        Ok(rig.via.get(path).await?.holds(data).header("x-nearside-cache") == Some("hit"))
    })
    .await
}

async fn assert_caches(rig: &Rig) -> Result<()> {
    let data = rig.put_warm("data/k", BLOCK + MIB).await?;
    rig.via.get("data/k").await?.holds(&data).source("hit");
    Ok(())
}

#[tokio::test]
async fn where_io_uring_is_forbidden_threads_take_over() -> Result<()> {
    for errno in [libc::EPERM, libc::ENOSYS] {
        let rig = Rig::set_up(|setup| setup.io_uring_errno = Some(errno)).await?;
        assert_eq!(rig.node.metric("nearside_io_engine", &["engine=\"threads\""]).await?, 1.0);
        assert!(rig.node.process.log().contains("io_uring"));
        assert_caches(&rig).await?;
    }
    Ok(())
}

#[tokio::test]
async fn insisting_on_a_forbidden_io_uring_stops_the_start() -> Result<()> {
    let store = new_store().await?;
    let setup =
        Setup { io: "uring", io_uring_errno: Some(libc::EPERM), ..Setup::new(&format!("http://{}", store.addr()))? };
    assert!(setup.refusal().await?.contains("io_uring"));
    Ok(())
}

#[tokio::test]
async fn little_locked_memory_and_no_privileges_are_enough() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        setup.prelude = "ulimit -l 64";
        setup.unprivileged = true;
    })
    .await?;
    assert_caches(&rig).await
}

//! What reads cost at the origin, and what is left behind by readers that go away.

use futures_util::future::try_join_all;
use http_body_util::BodyExt;

use crate::support::*;

/// Asks for something, and hangs up after the first bytes.
async fn abandon(client: &Client, request: Request) -> Result<()> {
    let mut connection = client.connect().await?;
    let mut reply = connection.begin(request.build()?).await?;
    assert!(reply.status().is_success());
    reply.body_mut().frame().await.context("no body")??;
    Ok(())
}

#[tokio::test]
async fn sixteen_readers_of_a_cold_object_cost_one_fetch() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.set_user(User::admin(&keys("alice")));
    let data = rig.put("data/k", 2 * BLOCK + 100);
    let clients = [rig.via.clone(), rig.node.client("alice")];
    let readers = clients.iter().cycle().take(16).map(async |client| {
        client.get("data/k").await?.holds(&data);
        anyhow::Ok(())
    });
    try_join_all(readers).await?;
    assert!(rig.store.bytes_sent() as usize <= data.len() * 11 / 10, "{} bytes", rig.store.bytes_sent());
    Ok(())
}

#[tokio::test]
async fn a_cold_read_streams_and_its_fill_outlives_the_reader() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", BLOCK);
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldBody(MIB, gate.clone()), on("GET", "data/k"));
    abandon(&rig.via, rig.via.get("data/k")).await?;
    rig.node.until_zero("nearside_connections").await?;
    assert_eq!(rig.node.blocks().len(), 0);
    gate.open();
    rig.node.settle().await?;
    rig.via.get("data/k").await?.holds(&data).source("hit");
    assert_eq!(rig.store.bytes_sent(), BLOCK as u64);
    Ok(())
}

#[tokio::test]
async fn a_walk_in_ranges_is_read_ahead_of_and_scattered_ranges_are_not() -> Result<()> {
    let rig = Rig::start().await?;
    for (path, blocks, last_source) in [("data/walked", [0, 1, 2], "hit"), ("data/scattered", [1, 0, 2], "miss")] {
        let data = rig.put(path, 4 * BLOCK);
        let read = async |block: usize| {
            let (start, end) = (block * BLOCK, (block + 1) * BLOCK);
            let reply = rig.via.get(path).header("range", format!("bytes={start}-{}", end - 1)).await?;
            assert!(reply.body == data[start..end]);
            anyhow::Ok(reply)
        };
        for block in blocks {
            read(block).await?;
        }
        rig.node.settle().await?;
        read(3).await?.source(last_source);
    }
    assert_eq!(rig.store.bytes_sent(), 8 * BLOCK as u64);
    Ok(())
}

#[tokio::test]
async fn a_long_cold_read_fetches_ahead() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 4 * BLOCK);
    let gate = Gate::default();
    rig.store.fail_always(Fault::HoldBody(MIB, gate.clone()), |request| request.header("if-match").is_some());
    let reader = begin(rig.via.get("data/k"));
    until("several blocks are under way at once", async || Ok(gate.arrivals() >= 2)).await?;
    gate.open();
    reader.await??.holds(&data);
    Ok(())
}

#[tokio::test]
async fn a_small_cold_range_fetches_little_more_than_itself() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 8 * BLOCK + 1234);
    let middle = 3 * BLOCK + 5;
    for (range, expected) in
        [("-8".into(), data.len() - 8..data.len()), (format!("{middle}-{}", middle + 99), middle..middle + 100)]
    {
        rig.store.reset_counts();
        rig.via.get("data/k").range(range).await?.is(206).holds(&data[expected]);
        rig.node.settle().await?;
        assert!(rig.store.bytes_sent() <= MIB as u64, "{} bytes", rig.store.bytes_sent());
    }
    Ok(())
}

#[tokio::test]
async fn readers_that_hang_up_leave_nothing_open() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/warm", 2 * BLOCK).await?;
    rig.store.put("data/cold", data.clone());
    let (descriptors, connections) = (rig.node.process.open_descriptors()?, rig.store.open_connections());
    for _ in 0..100 {
        abandon(&rig.via, rig.via.get("data/warm")).await?;
        abandon(&rig.via, rig.via.get("data/cold").header("cache-control", "no-store")).await?;
    }
    for _ in 0..10 {
        abandon(&rig.via, rig.via.get("data/cold").header("cache-control", "no-cache")).await?;
        abandon(&rig.via, rig.via.get("data/cold")).await?;
    }
    rig.node.until_zero("nearside_connections").await?;
    rig.node.settle().await?;
    // A few block files and idle connections are kept open on purpose.
    until("descriptors are closed", async || Ok(rig.node.process.open_descriptors()? <= descriptors + 24)).await?;
    until("origin connections are closed", async || Ok(rig.store.open_connections() <= connections + 16)).await?;
    rig.via.get("data/cold").await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn a_stalled_reader_holds_up_nobody_and_fetches_only_so_far() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 24 * BLOCK);
    let memory_before = rig.node.process.peak_memory()?;
    let mut connection = rig.via.connect().await?;
    let stalled = connection.begin(rig.via.get("data/k").build()?).await?;
    rig.via.get("data/k").range(format!("0-{}", 2 * BLOCK - 1)).await?.holds(&data[..2 * BLOCK]);
    rig.node.settle().await?;
    assert!((rig.store.bytes_sent() as usize) < data.len());
    Reply::collect(stalled).await?.holds(&data);
    let growth = rig.node.process.peak_memory()? - memory_before;
    assert!(growth < data.len() / 2, "the node grew by {} MiB", growth / MIB);
    Ok(())
}

#[tokio::test]
async fn a_new_version_is_cached_while_the_old_one_is_still_coming() -> Result<()> {
    let rig = Rig::start().await?;
    let old = rig.put("data/k", MIB);
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldBody(MIB / 2, gate.clone()), on("GET", "data/k"));
    let early = begin(rig.via.get("data/k"));
    until_held(&gate).await?;
    let new = rig.put("data/k", MIB);
    rig.via.get("data/k").await?.holds(&new).source("miss");
    rig.via.get("data/k").await?.holds(&new).source("hit");
    gate.open();
    early.await??.holds(&old);
    rig.node.settle().await?;
    rig.via.get("data/k").await?.holds(&new).source("hit");
    Ok(())
}

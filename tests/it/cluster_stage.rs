//! Writes that wait on one node's disk, as the other nodes see them.

use http::Method;

use crate::support::pool::{Port, until_peers};
use crate::support::staging::*;
use crate::support::wire::{Framing, chunked_claiming};
use crate::support::*;

/// Three nodes with a disk stage each.
async fn cluster() -> Result<(Site, Vec<Node>, Vec<Port>)> {
    let site = Site::start(Stage::Disk).await?;
    let (nodes, ports) = site.cluster(3, "stage_copies = 1").await?;
    Ok((site, nodes, ports))
}

#[tokio::test]
async fn a_pending_write_is_read_and_flushed_through_any_node_and_then_found_in_the_cache() -> Result<()> {
    let (site, nodes, _ports) = cluster().await?;
    site.far.set_user(User::new(&keys("bob")));
    let (gate, data) = (site.hold_moves(), pattern(1, 2 * BLOCK + 77));
    let etag = nodes[0].client("admin").put("data/k", data.clone()).await?.is(200).etag();
    let other = nodes[1].client("admin");
    other.get("data/k").await?.holds(&data).source("staged").has("etag", &etag);
    other.get("data/k").range("5-300004").await?.holds(&data[5..300_005]);
    assert_eq!(other.get("data").query("list-type", 2).await?.element("Size")?, data.len().to_string());
    nodes[1].client("bob").get("data/k").await?.is_error(403, "AccessDenied");
    // The owners have the blocks before the move ends, so there is no moment at which they must come from the origin.
    let cached = || nodes.iter().map(|node| node.blocks().len()).sum::<usize>();
    until("the owners have the blocks", async || Ok(cached() == 3)).await?;
    assert!(site.is_pointer("data/k"));
    for node in &nodes {
        node.until_zero("nearside_client_memory_bytes").await?;
    }

    tokio::try_join!(nodes[2].flush(), async {
        gate.open();
        Ok(())
    })?;
    assert_eq!(site.far.data("data/k"), Some(data.clone()));
    site.until_clean(&nodes[0]).await?;
    site.far.reset_counts();
    for node in &nodes {
        node.client("admin").get("data/k").await?.holds(&data);
    }
    assert!(!site.far.requests().iter().any(|request| request.is("GET", "data/k")));
    site.until_clean(&nodes[0]).await
}

#[tokio::test]
async fn a_reader_who_finds_the_pointer_keeps_no_block_from_its_owner() -> Result<()> {
    let (site, nodes, _ports) = cluster().await?;
    let moves = site.hold_moves();
    // Each move waits for the held one before it to stall.
    nodes[0].set("move_stall_ms", 100).await?;
    // Enough keys for the writer to own some blocks, and its peers others.
    for count in 1..=8 {
        let (path, reads) = (format!("data/{count}"), Gate::default());
        let is_first_read = {
            let (path, reads) = (path.clone(), reads.clone());
            move |request: &Logged| {
                request.is("GET", &path) && request.header("range").is_some() && reads.arrivals() == 0
            }
        };
        // The owner's GET for the first block holds that block's place for as long as it is under way.
        site.far.fail_always(Fault::HoldRequest(reads.clone()), is_first_read);
        let readers: Vec<_> = nodes.iter().map(|node| begin(node.client("admin").get(&path))).collect();
        until_held(&reads).await?;
        put_new(&nodes[0].client("admin"), &path).await?;
        until("the move has begun", async || Ok(moves.arrivals() == count)).await?;
        reads.open();
        futures_util::future::try_join_all(readers).await?;
        let cached = || nodes.iter().map(|node| node.blocks().len()).sum::<usize>();
        until("the owner has the block", async || Ok(cached() == count)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_upload_takes_calls_through_every_node() -> Result<()> {
    let (site, nodes, _ports) = cluster().await?;
    let (gate, data) = (site.hold_moves(), pattern(2, PART + 99));
    let [holder, second, third] = [0, 1, 2].map(|node| nodes[node].client("admin"));
    let mut upload = Upload::create(&holder, "data/k").await?;
    upload.client = second;
    upload.add(1, data.slice(..PART)).await?;
    upload.client = third;
    upload.add(2, data.slice(PART..)).await?;
    // Its checksum fails only after the last byte has gone on to the holder.
    let files = site.staged(&nodes[0]).len();
    let wrong = chunked_claiming(
        upload.part(3).header("content-encoding", "aws-chunked"),
        Framing::UnsignedWithTrailer(Algorithm::Crc32),
        &data[..MIB],
        b"other",
    )?;
    upload.client.send(wrong).await?.is_error(400, "BadDigest");
    until("the holder has dropped it", async || Ok(site.staged(&nodes[0]).len() == files)).await?;
    assert_eq!(upload.request(Method::GET).await?.elements("PartNumber"), ["1", "2"]);
    let etag = upload.complete().await?.ok()?.element("ETag")?;
    assert!(site.is_pointer("data/k") && site.staged(&nodes[1]).is_empty() && site.staged(&nodes[2]).is_empty());
    holder.get("data/k").await?.holds(&data).source("staged");
    gate.open();
    site.until_moved("data/k", &data).await?;
    site.direct.head("data/k").await?.has("etag", &etag);

    let mut aborted = Upload::of(&holder, "data/aborted", data).await?;
    aborted.client = upload.client;
    aborted.request(Method::DELETE).await?.is(204);
    site.until_clean(&nodes[0]).await
}

#[tokio::test]
async fn a_write_whose_holder_is_down_is_named_and_never_given_up() -> Result<()> {
    let (site, mut nodes, _ports) = cluster().await?;
    site.fail_moves();
    let data = pattern(3, MIB);
    nodes[0].client("admin").put("data/k", data.clone()).await?.is(200);
    nodes[0].process.kill()?;
    let (read, failures) =
        tokio::try_join!(nodes[1].client("admin").get("data/k").into_future(), nodes[2].try_flush())?;
    assert!(read.is(503).text().contains("node-0"));
    assert!(failures.len() == 1 && failures[0].contains("data/k"), "{failures:?}");
    let status = last_line(nodes[1].admin().get("status").await?)?;
    assert_eq!(status["peers"]["missing"][0]["name"], "node-0");
    assert!(status["peers"]["missing"][0]["cause"].is_string(), "{status}");

    nodes[0].restart().await?;
    until_peers(&nodes[1], "pooled", 2).await?;
    until_peers(&nodes[2], "pooled", 2).await?;
    nodes[1].client("admin").get("data/k").await?.holds(&data).source("staged");
    site.far.clear_faults();
    nodes[2].flush().await?;
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

#[tokio::test]
async fn a_complete_through_another_node_commits_nothing_to_a_disk_that_takes_no_data() -> Result<()> {
    let (site, nodes, _ports) = cluster().await?;
    let (holder, data) = (nodes[0].client("admin"), pattern(3, PART));
    let mut upload = Upload::of(&holder, "data/k", data.clone()).await?;
    nodes[0].set("disk_full", 1).await?;
    upload.client = nodes[1].client("admin");
    upload.complete().await?.is(200);
    assert_eq!(site.far.data("data/k"), Some(data));
    assert_eq!(nodes[1].metric("nearside_staged_writes_total", &[]).await?, 0.0);
    Ok(())
}

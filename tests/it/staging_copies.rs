//! Writes on two nodes' disks, and what becomes of them when one of the nodes goes.

use futures_util::future::try_join_all;

use crate::support::pool::{Port, until_peers};
use crate::support::staging::*;
use crate::support::*;

const CAPPED: &str = "[staging]\nbandwidth = \"100B/s\"";

async fn cluster(more: &str) -> Result<(Site, Vec<Node>, Vec<Port>)> {
    let site = Site::start(Stage::Disk).await?;
    let (nodes, ports) = site.cluster(3, more).await?;
    Ok((site, nodes, ports))
}

/// The node that holds copies for node 0, and the one that does not.
fn partner_and_third(site: &Site, nodes: &[Node]) -> (usize, usize) {
    let holds = [1, 2].map(|node| !site.staged(&nodes[node]).is_empty());
    assert!(holds[0] != holds[1], "{holds:?}");
    if holds[0] { (1, 2) } else { (2, 1) }
}

async fn until_all_clean(site: &Site, nodes: &[Node]) -> Result<()> {
    try_join_all(nodes.iter().map(|node| site.until_clean(node))).await.map(drop)
}

#[tokio::test]
async fn two_nodes_hold_a_write_before_its_reply_and_one_moves_it() -> Result<()> {
    let (site, nodes, _ports) = cluster("").await?;
    site.far.put("data/k", "an earlier version");
    let (gate, data) = (site.hold_moves(), pattern(1, MIB));
    nodes[0].client("admin").put("data/k", data.clone()).await?.is(200).has("etag", &etag_of(&data));
    let (partner, third) = partner_and_third(&site, &nodes);
    assert!(site.is_pointer("data/k"));
    for folder in ["data/", "writes/"] {
        assert_eq!(site.only(&nodes[0], folder), site.only(&nodes[partner], folder));
    }
    let status = nodes[partner].staging().await?;
    assert!(status["standby_writes"] == 1 && status["pending_writes"] == 0, "{status}");
    assert_eq!(status["holds_writes_on_disk"], true);
    nodes[third].client("admin").get("data/k").await?.holds(&data).source("staged");
    gate.open();
    until_all_clean(&site, &nodes).await?;
    assert_eq!((site.far.data("data/k"), site.moved_bytes()), (Some(data), MIB));
    Ok(())
}

#[tokio::test]
async fn the_newest_checkpoint_outlives_its_node_and_moves_without_a_flush() -> Result<()> {
    let (site, mut nodes, _ports) = cluster(CAPPED).await?;
    let (via, data) = (nodes[0].client("admin"), pattern(2, PART + 77));
    site.far.put("data/step-1", "the earlier checkpoint");
    upload_in_parts(&via, "data/step-2", &data).await?.complete().await?.is(200);
    via.delete("data/step-1").await?.is(204);
    let (partner, third) = partner_and_third(&site, &nodes);
    until("the move has begun", async || Ok(site.far.open_uploads("data") == ["step-2"])).await?;
    nodes[0].lose_disk()?;
    for node in [partner, third] {
        nodes[node].client("admin").get("data/step-2").await?.holds(&data).source("staged");
    }
    nodes[partner].set("take_over_ms", 100).await?;
    site.until_moved("data/step-2", &data).await?;
    until("the copy is freed", async || Ok(site.staged(&nodes[partner]).is_empty())).await
}

#[tokio::test]
async fn a_holder_that_comes_back_with_an_empty_disk_leaves_the_move_to_the_other() -> Result<()> {
    let (site, mut nodes, _ports) = cluster(CAPPED).await?;
    let data = put_new(&nodes[0].client("admin"), "data/k").await?;
    nodes[0].lose_disk()?;
    nodes[0].restart().await?;
    until_peers(&nodes[0], "pooled", 2).await?;
    nodes[0].client("admin").get("data/k").await?.holds(&data);
    site.until_moved("data/k", &data).await?;
    until_all_clean(&site, &nodes).await
}

#[tokio::test]
async fn a_writer_that_dies_right_after_its_commit_is_relieved() -> Result<()> {
    let (site, nodes, _ports) = cluster("").await?;
    nodes[0].set("crash_at_committed", 1).await?;
    try_join_all(nodes[1..].iter().map(|node| node.set("take_over_ms", 100))).await?;
    let data = pattern(3, SLOW);
    assert!(nodes[0].client("admin").put("data/k", data.clone()).await.is_err());
    site.until_moved("data/k", &data).await
}

#[tokio::test]
async fn with_too_few_nodes_a_write_goes_through_and_status_says_why() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let mut setup = site.setup("")?;
    setup.tables = setup.tables.replace("stage_copies = 1", "");
    let node = setup.start().await?;
    let data = put_new(&node.client("admin"), "data/k").await?;
    assert_eq!((site.far.data("data/k"), node.written_through("copies").await?), (Some(data), 1.0));
    for command in ["status", "doctor"] {
        let (_, report) = node.command(&[command]).await?;
        assert!(report.contains("stage_copies = 2 needs"), "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn a_full_or_dead_partner_is_passed_over() -> Result<()> {
    let (site, mut nodes, _ports) = cluster(CAPPED).await?;
    let via = nodes[0].client("admin");
    put_new(&via, "data/first").await?;
    let (partner, third) = partner_and_third(&site, &nodes);
    nodes[partner].set("disk_full", 1).await?;
    put_new(&via, "data/second").await?;
    nodes[partner].process.kill()?;
    put_new(&via, "data/third").await?;
    assert_eq!(nodes[third].staging().await?["standby_writes"], 2);
    nodes[third].set("disk_full", 1).await?;
    let data = put_new(&via, "data/fourth").await?;
    assert_eq!((site.far.data("data/fourth"), nodes[0].written_through("copies").await?), (Some(data), 1.0));
    Ok(())
}

#[tokio::test]
async fn an_upload_that_has_lost_a_copy_is_not_acknowledged_from_one_disk() -> Result<()> {
    let (site, mut nodes, _ports) = cluster(CAPPED).await?;
    let (via, data) = (nodes[0].client("admin"), pattern(4, PART + 5));
    let whole = upload_in_parts(&via, "data/whole", &data).await?;
    let mut half = Upload::of(&via, "data/half", data.slice(..PART)).await?;
    let aborted = Upload::of(&via, "data/aborted", data.slice(..KIB)).await?;
    let (partner, _) = partner_and_third(&site, &nodes);
    nodes[partner].lose_disk()?;
    half.add(2, data.slice(PART..)).await?;
    half.complete().await?.is(200);
    aborted.request(http::Method::DELETE).await?.is(204);
    nodes[partner].restart().await?;
    until_peers(&nodes[0], "pooled", 2).await?;
    whole.complete().await?.is(200);
    assert!(["data/whole", "data/half"].iter().all(|path| site.far.data(path).as_ref() == Some(&data)));
    assert_eq!(site.count(is_commit), 0);
    until_all_clean(&site, &nodes).await
}

#[tokio::test]
async fn a_put_whose_partner_dies_or_freezes_in_the_middle_goes_through() -> Result<()> {
    // More than the sockets to a frozen peer take.
    for (fault, len) in [("crash_at_copy_begun", 4 * MIB), ("freeze_at_copy_begun", 24 * MIB)] {
        let (site, nodes, _ports) = cluster("").await?;
        try_join_all(nodes[1..].iter().map(|node| node.set(fault, 1))).await?;
        nodes[0].set("peer_deadline_ms", 3000).await?;
        let data = pattern(5, len);
        nodes[0].client("admin").put("data/k", data.clone()).await?.is(200).has("etag", &etag_of(&data));
        assert!(site.far.data("data/k") == Some(data) && site.count(is_commit) == 0, "{fault}");
        site.until_clean(&nodes[0]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn damage_to_a_different_part_of_each_copy_loses_nothing() -> Result<()> {
    let (site, nodes, _ports) = cluster("").await?;
    site.fail_moves();
    let data = pattern(6, PART + MIB);
    upload_in_parts(&nodes[0].client("admin"), "data/k", &data).await?.complete().await?.is(200);
    let (partner, third) = partner_and_third(&site, &nodes);
    let flip = |mut bytes: Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        Some(bytes)
    };
    for (node, part) in [(0, ".00001."), (partner, ".00002.")] {
        let names = site.staged(&nodes[node]);
        site.spoil(&nodes[node], names.iter().find(|name| name.contains(part)).context("no part")?, flip)?;
    }
    site.spoil(&nodes[0], &site.only(&nodes[0], "writes/"), flip)?;
    nodes[third].client("admin").get("data/k").await?.holds(&data).source("staged");
    site.far.clear_faults();
    nodes[third].flush().await?;
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

on_both_stages!(flushes_on_three_nodes_send_a_write_once);

async fn flushes_on_three_nodes_send_a_write_once(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    // Nodes that share a bucket need not know each other.
    let (nodes, _ports) = match stage {
        Stage::Disk => site.cluster(3, CAPPED).await?,
        Stage::Bucket => (try_join_all((0..3).map(|_| site.slow_node())).await?, Vec::new()),
    };
    let (gate, data) = (site.hold_moves(), put_new(&nodes[0].client("admin"), "data/k").await?);
    let open = async {
        until_held(&gate).await?;
        // Longer than a waiting node gives a silent one.
        tokio::time::sleep(std::time::Duration::from_secs(8)).await;
        gate.open();
        Ok(())
    };
    tokio::try_join!(try_join_all(nodes[1..].iter().map(Node::flush)), open)?;
    nodes[0].flush().await?;
    assert_eq!((site.far.data("data/k"), site.moved_bytes()), (Some(data), SLOW));
    until_all_clean(&site, &nodes).await
}

#[tokio::test]
async fn the_last_holder_to_stop_goes_on_moving_after_its_grace() -> Result<()> {
    let (site, mut nodes, _ports) = cluster("").await?;
    site.fail_moves();
    let data = put_new(&nodes[0].client("admin"), "data/k").await?;
    let (partner, _) = partner_and_third(&site, &nodes);
    assert!(nodes[0].command(&["flush", "--only-copies"]).await?.0);
    nodes[0].process.terminate()?;
    assert!(nodes[0].process.exit().await?.success());

    nodes[partner].process.terminate()?;
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert!(!nodes[partner].process.has_ended()?);
    site.far.clear_faults();
    assert!(nodes[partner].process.exit().await?.success());
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

#[tokio::test]
async fn holders_that_stop_together_do_not_count_on_each_other() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let (mut nodes, _ports) = site.cluster(2, "").await?;
    site.fail_moves();
    put_new(&nodes[0].client("admin"), "data/k").await?;
    try_join_all(nodes.iter().map(|node| node.set("move_stall_ms", 500))).await?;
    nodes.iter().try_for_each(|node| node.process.terminate())?;
    let exits = try_join_all(nodes.iter_mut().map(|node| node.process.exit())).await?;
    assert!(exits.iter().any(|exit| !exit.success()));
    Ok(())
}

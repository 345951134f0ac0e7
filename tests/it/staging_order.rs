//! The order in which a node's moves land, and what a flush waits for.

use crate::support::staging::*;
use crate::support::*;

#[tokio::test]
async fn small_later_writes_land_after_a_large_earlier_one() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    node.set("move_stall_ms", 600_000).await?;
    let (gate, large) = (Gate::default(), pattern(1, PART + 1));
    site.far
        .fail_always(Fault::HoldRequest(gate.clone()), |request| is_move(request) && request.path == "data/1-large");
    upload_in_parts(&via, "data/1-large", &large).await?.complete().await?.is(200);
    put_new(&via, "data/2-put").await?;
    Upload::of(&via, "data/3-upload", pattern(2, SLOW)).await?.complete().await?.is(200);
    // Their data crosses the link meanwhile.
    until("all have begun", async || Ok(site.count(is_move) == 4)).await?;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    let paths = ["data/1-large", "data/2-put", "data/3-upload"];
    assert!(paths.iter().all(|path| site.is_pointer(path)));
    gate.open();
    node.flush().await?;
    let dates = paths.map(|path| site.far.object(path).map(|object| object.modified));
    assert!(dates.is_sorted(), "{dates:?}");
    Ok(())
}

#[tokio::test]
async fn a_large_move_lets_small_writes_go_first_but_not_for_ever_and_not_under_a_flush() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    node.set("move_delay_ms", 600_000).await?;
    let (gate, large) = (Gate::default(), pattern(1, 16 * MIB));
    site.far.fail_always(Fault::HoldRequest(gate.clone()), on("PUT", "data/metadata"));
    let small = begin(via.put("data/metadata", "small"));
    until_held(&gate).await?;
    let put_large = async |path: &str| {
        via.put(path, large.clone()).await?.is(200);
        tokio::time::sleep(std::time::Duration::from_millis(700)).await;
        assert_eq!(site.count(|request| is_move(request) && request.path == path), 0);
        anyhow::Ok(())
    };

    put_large("data/flushed").await?;
    node.flush().await?;
    assert_eq!(site.far.data("data/flushed"), Some(large.clone()));

    put_large("data/overdue").await?;
    node.set("move_delay_ms", 1).await?;
    site.until_moved("data/overdue", &large).await?;

    node.set("move_delay_ms", 600_000).await?;
    put_large("data/shard").await?;
    gate.open();
    small.await??.is(200);
    site.until_moved("data/shard", &large).await
}

#[tokio::test]
async fn a_move_that_hangs_or_fails_holds_up_no_other() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    node.set("move_stall_ms", 500).await?;
    site.far
        .fail_always(Fault::HoldRequest(Gate::default()), |request| is_move(request) && request.path == "data/hangs");
    site.far
        .fail_always(Fault::Error(500, "InternalError"), |request| is_move(request) && request.path == "data/fails");
    put_new(&via, "data/hangs").await?;
    put_new(&via, "data/fails").await?;
    site.until_moved("data/later", &put_new(&via, "data/later").await?).await
}

#[tokio::test]
async fn a_flush_ends_with_the_move_and_not_with_the_caching() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (landing, caching) = (site.hold_moves(), Gate::default());
    let data = put_new(&via, "data/k").await?;
    until_held(&landing).await?;
    site.near.fail_always(Fault::HoldRequest(caching.clone()), |request| request.path.contains("/data/"));
    landing.open();
    until_held(&caching).await?;
    node.flush().await?;
    assert_eq!((site.far.data("data/k"), node.blocks().len()), (Some(data), 0));
    caching.open();
    site.until_clean(&node).await
}

//! Staged writes when a node, a request, the origin or the stage fails.

use crate::support::staging::*;
use crate::support::*;

const HOUR: u64 = 3600;

on_both_stages!(
    a_crash_at_any_step_loses_nothing,
    a_commit_that_lands_late_finds_its_data,
    a_commit_whose_reply_is_lost_is_confirmed_by_a_head,
    a_commit_that_never_lands_is_freed_after_an_hour_of_the_origins_clock,
    an_origin_that_is_down_for_an_hour_loses_nothing,
    damaged_or_missing_data_is_reported_and_never_served_or_moved,
    a_damaged_or_missing_record_is_reported,
);

async fn a_crash_at_any_step_loses_nothing(stage: Stage) -> Result<()> {
    let (site, mut node, _) = staging(stage).await?;
    // From the last, or the freeing of the write before could set off the crash that is meant for the next.
    for (step, seed) in CRASH_STEPS.into_iter().rev().zip(0..) {
        for in_parts in
            [false, true].into_iter().filter(|in_parts| *in_parts || !matches!(step, "move_begun" | "part_moved"))
        {
            let (via, path, data) = (node.client("admin"), format!("data/{step}-{in_parts}"), pattern(seed, SLOW));
            node.set(&format!("crash_at_{step}"), 1).await?;
            let write = async {
                let last = if in_parts {
                    Upload::of(&via, &path, data.clone()).await?.complete()
                } else {
                    via.put(&path, data.clone())
                };
                last.await?.ok()
            };
            let was_acknowledged = write.await.is_ok();
            node.process.exit().await.context(step)?;
            node.restart().await?;
            node.until_staging().await?;
            let read = node.client("admin").get(&path).await?;
            if matches!(step, "data_stored" | "recorded") {
                assert!(!was_acknowledged && read.status == 404, "{path}");
            } else {
                read.holds(&data);
                site.until_moved(&path, &data).await?;
                node.flush().await?;
            }
        }
    }
    site.until_swept(&node).await
}

#[tokio::test]
async fn a_move_resumes_with_the_parts_that_are_missing() -> Result<()> {
    let (site, mut node, via) = staging(Stage::Disk).await?;
    let (data, gate) = (pattern(1, PART + 1), Gate::default());
    let is_part = |number| move |request: &Logged| is_move(request) && request.param("partNumber") == Some(number);
    site.far.fail(1, Fault::HoldRequest(gate), is_part("1"));
    let upload = upload_in_parts(&via, "data/k", &data).await?;
    upload.complete().await?.is(200);
    let has_part_2 = || site.count(|request| is_part("2")(request) && request.status == Some(200)) == 1;
    until("one part is at the origin", async || Ok(has_part_2() && site.count(is_part("1")) == 1)).await?;
    node.restart().await?;
    site.until_moved("data/k", &data).await?;
    assert_eq!((site.count(is_part("1")), site.count(is_part("2"))), (2, 1));
    Ok(())
}

#[tokio::test]
async fn a_move_begins_again_after_a_conflict_or_an_error_inside_a_200() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    for fault in [Fault::Error(409, "ConditionalRequestConflict"), Fault::ErrorIn200, Fault::DropReply] {
        site.far.fail(1, fault, |request| request.method == "POST" && request.param("uploadId").is_some());
    }
    let data = pattern(1, SLOW);
    Upload::of(&via, "data/k", data.clone()).await?.complete().await?.is(200);
    site.until_moved("data/k", &data).await?;
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_node_whose_rule_was_removed_still_moves_what_is_on_its_disk() -> Result<()> {
    let (site, mut node, via) = slow_staging(Stage::Disk).await?;
    let data = put_new(&via, "data/k").await?;
    node.setup.tables.clear();
    node.setup.env.push(("NEARSIDE_CLUSTER_NAME", "renamed".into()));
    node.restart().await?;
    node.client("admin").get("data/k").await?.holds(&data);
    site.until_moved("data/k", &data).await
}

#[tokio::test]
async fn a_node_that_serves_the_bucket_from_another_store_frees_nothing() -> Result<()> {
    let (site, mut node, via) = slow_staging(Stage::Disk).await?;
    let (data, other) = (put_new(&via, "data/k").await?, Site::start(Stage::Disk).await?);
    let right = std::mem::replace(&mut node.setup.endpoint, format!("http://{}", other.far.addr()));
    node.restart().await?;
    node.until_status("stuck_moves", 1).await?;
    node.setup.endpoint = right;
    node.restart().await?;
    node.flush().await?;
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

#[tokio::test]
async fn another_node_adopts_a_write_after_five_quiet_minutes() -> Result<()> {
    let (site, first, via) = slow_staging(Stage::Bucket).await?;
    let data = put_new(&via, "data/k").await?;
    drop(first);
    let second = site.node().await?;
    let rounds =
        || site.near.requests().iter().filter(|request| request.param("prefix") == Some("stage/writes/")).count();
    for seconds in [100, 200] {
        let before = rounds();
        second.set("clock_offset_s", seconds).await?;
        until("the node has looked at the stage", async || Ok(rounds() > before)).await?;
    }
    assert!(site.is_pointer("data/k") && second.staging().await?["pending_writes"] == 0);
    second.set("clock_offset_s", 320).await?;
    site.until_moved("data/k", &data).await?;
    site.until_clean(&second).await
}

async fn a_commit_that_lands_late_finds_its_data(stage: Stage) -> Result<()> {
    let (site, mut node, via) = staging(stage).await?;
    let (data, gate) = (pattern(1, SLOW), Gate::default());
    let upload = Upload::of(&via, "data/parts", data.clone()).await?;
    site.far.fail_always(Fault::HoldRequest(gate.clone()), is_commit);
    node.set("commit_timeout_ms", 2000).await?;
    let (put, complete) = tokio::join!(via.put("data/whole", data.clone()), upload.complete());
    put?.is_error(500, "InternalError");
    complete?.is_error(500, "InternalError");
    // None of this settles a commit.
    upload.request(http::Method::DELETE).await?.is(204);
    via.delete("data/whole").await?.is(204);
    node.flush().await?;
    node.restart().await?;
    site.set_clocks(&node, HOUR - 200).await?;
    node.flush().await?;

    assert_eq!(gate.arrivals(), 2);
    gate.open();
    until("the commits have landed", async || {
        Ok(["data/whole", "data/parts"].iter().all(|path| site.far.object(path).is_some()))
    })
    .await?;
    node.set("clock_offset_s", HOUR).await?;
    for path in ["data/whole", "data/parts"] {
        node.client("admin").get(path).await?.holds(&data);
        site.until_moved(path, &data).await?;
    }
    Ok(())
}

async fn a_commit_whose_reply_is_lost_is_confirmed_by_a_head(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let data = pattern(1, SLOW);
    site.far.fail_always(Fault::DropReply, is_commit);
    via.put("data/confirmed", data.clone()).await?.is(200).has("etag", &etag_of(&data));
    site.far.fail_always(Fault::Error(500, "InternalError"), |request| {
        request.is("HEAD", "data/unconfirmed") && request.access_key.as_deref() == Some("node")
    });
    via.put("data/unconfirmed", data.clone()).await?.is_error(500, "InternalError");
    via.get("data/unconfirmed").await?.holds(&data);
    assert_eq!(site.count(is_commit), 2);
    site.far.clear_faults();
    node.flush().await?;
    assert!(["data/confirmed", "data/unconfirmed"].iter().all(|path| site.far.data(path) == Some(data.clone())));
    site.until_clean(&node).await
}

async fn a_commit_that_never_lands_is_freed_after_an_hour_of_the_origins_clock(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    site.far.fail(1, Fault::DropRequest, is_commit);
    via.put("data/k", pattern(1, SLOW)).await?.is(500);
    node.set("clock_offset_s", 48 * HOUR).await?;
    node.flush().await?;
    assert_eq!((site.count(is_commit), &node.staging().await?["kept_writes"]), (1, &1.into()));
    site.only(&node, "data/");
    site.set_clocks(&node, 49 * HOUR).await?;
    site.until_clean(&node).await
}

async fn an_origin_that_is_down_for_an_hour_loses_nothing(stage: Stage) -> Result<()> {
    let (site, mut node, via) = staging(stage).await?;
    site.fail_moves();
    let data = put_new(&via, "data/whole").await?;
    Upload::of(&via, "data/parts", data.clone()).await?.complete().await?.is(200);
    // A gateway whose store is down may answer anything.
    let outages = [
        Fault::Error(404, "NotFound"),
        Fault::Error(403, "AccessDenied"),
        Fault::Error(503, "SlowDown"),
        Fault::DropRequest,
    ];
    let mut seconds = 0;
    for outage in outages {
        site.far.clear_faults();
        site.far.fail_always(outage, |_| true);
        let failures = async || node.metric("nearside_move_failures_total", &[]).await;
        let before = failures().await?;
        until("the moves have been tried again", async || {
            seconds += 61;
            site.set_clocks(&node, seconds).await?;
            Ok(failures().await? >= before + 2.0 && seconds > HOUR)
        })
        .await?;
    }
    node.until_status("stuck_moves", 2).await?;
    assert_eq!(node.metric("nearside_stuck_moves", &[]).await?, 2.0);
    assert!(node.metric("nearside_oldest_pending_write_age_seconds", &[]).await? > 3500.0);
    node.restart().await?;
    site.far.clear_faults();
    node.flush().await?;
    assert!(["data/whole", "data/parts"].iter().all(|path| site.far.data(path) == Some(data.clone())));
    Ok(())
}

#[tokio::test]
async fn a_stage_bucket_that_is_down_loses_nothing_and_new_writes_go_through() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    site.fail_moves();
    let pending = put_new(&via, "data/pending").await?;
    site.near.fail_always(Fault::Error(500, "InternalError"), |_| true);
    let new = put_new(&via, "data/k").await?;
    assert_eq!((site.far.data("data/k"), node.written_through("unreachable").await?), (Some(new), 1.0));
    site.near.clear_faults();
    site.far.clear_faults();
    site.until_moved("data/pending", &pending).await?;
    node.until_staging().await
}

type Spoiling = fn(Vec<u8>) -> Option<Vec<u8>>;

const FLIP: Spoiling = |mut bytes| {
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    Some(bytes)
};
const CUT: Spoiling = |bytes| Some(bytes[..bytes.len() / 2].to_vec());
const REMOVE: Spoiling = |_| None;

/// Every way to ask for the key must fail with its name, and the pointer must stay.
async fn assert_reported(site: &Site, node: &Node) -> Result<()> {
    let via = node.client("admin");
    for call in [via.get("data/k"), copy(&via, "data/k", "data/copy")] {
        let refusal = call.await?;
        // The model and the fault suite know a loss by this.
        assert!(is_loss(&refusal), "{}", refusal.text());
        assert!(refusal.is(500).text().contains("data/k is a pointer whose data cannot be had"), "{}", refusal.text());
    }
    let failures = node.try_flush().await?;
    assert!(failures.len() == 1 && failures[0].contains("data/k"), "{failures:?}");
    assert!(site.is_pointer("data/k") && node.metric("nearside_lost_pointers_total", &[]).await? > 0.0);
    Ok(())
}

async fn damaged_or_missing_data_is_reported_and_never_served_or_moved(stage: Stage) -> Result<()> {
    let (site, mut node, _) = slow_staging(stage).await?;
    for (spoiling, in_parts) in [(FLIP, false), (FLIP, true), (CUT, false), (REMOVE, true)] {
        let (via, data) = (node.client("admin"), pattern(1, SLOW));
        let write = if in_parts { Upload::of(&via, "data/k", data).await?.complete() } else { via.put("data/k", data) };
        write.await?.is(200);
        node.process.kill()?;
        site.spoil(&node, &site.only(&node, "data/"), spoiling)?;
        node.restart().await?;
        node.until_staging().await?;
        assert_reported(&site, &node).await?;
        let (_, status) = node.command(&["status"]).await?;
        assert!(status.lines().any(|line| line.starts_with("LOST") && line.contains("data/k")), "{status}");
        let via = node.client("admin");
        (if in_parts { via.delete("data/k") } else { via.put("data/k", "new") }).await?.ok()?;
        until("the stage is empty", async || Ok(site.staged(&node).is_empty())).await?;
    }
    Ok(())
}

#[tokio::test]
async fn damage_far_into_an_object_cuts_the_reply_short() -> Result<()> {
    for stage in [Stage::Bucket, Stage::Disk] {
        let (site, mut node, via) = slow_staging(stage).await?;
        let data = pattern(1, 3 * MIB);
        via.put("data/k", data.clone()).await?.is(200);
        node.process.kill()?;
        site.spoil(&node, &site.only(&node, "data/"), FLIP)?;
        node.restart().await?;
        let via = node.client("admin");
        via.get("data/k").range("0-99").await?.holds(&data[..100]);
        assert!(via.get("data/k").await.is_err() && site.is_pointer("data/k"));
    }
    Ok(())
}

async fn a_damaged_or_missing_record_is_reported(stage: Stage) -> Result<()> {
    let (site, mut node, via) = slow_staging(stage).await?;
    put_new(&via, "data/k").await?;
    let record = site.only(&node, "writes/");
    for (spoiling, stuck) in [(FLIP, 1), (REMOVE, 0)] {
        node.process.kill()?;
        site.spoil(&node, &record, spoiling)?;
        node.restart().await?;
        node.until_staging().await?;
        assert_reported(&site, &node).await?;
        node.until_status("stuck_moves", stuck).await?;
        if stuck == 1 {
            site.only(&node, "data/");
        }
    }
    let data = put_new(&node.client("admin"), "data/k").await?;
    node.flush().await?;
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

#[tokio::test]
async fn a_200_without_an_etag_acknowledges_nothing() -> Result<()> {
    let (site, _node, via) = staging(Stage::Disk).await?;
    site.far.fail(1, Fault::ErrorIn200, is_commit);
    via.put("data/k", pattern(1, SLOW)).await?.is_error(500, "InternalError");
    Ok(())
}

#[tokio::test]
async fn a_pointer_that_has_lost_its_header_is_still_replaced() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("guard = \"none\"").await?;
    site.fail_moves();
    let data = put_new(&node.client("admin"), "data/k").await?;
    node.until_status("stuck_moves", 1).await?;
    copy(&site.direct, "data/k", "data/k").header("x-amz-metadata-directive", "REPLACE").await?.is(200);
    site.far.clear_faults();
    node.flush().await?;
    assert!(site.far.data("data/k") == Some(data));
    Ok(())
}

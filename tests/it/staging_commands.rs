//! The probe, `flush`, `status`, `doctor`, the metrics and shutdown.

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(status_and_metrics_follow_a_write, shutdown_lifts_the_cap_and_flushes);

/// Starts a node that must not stage, and checks that writes go through and that `status` and `doctor` say why.
async fn assert_unfit(site: &Site, reason: &str) -> Result<String> {
    let node = site.setup("")?.start().await?;
    let data = put_new(&node.client("admin"), "data/k").await?;
    assert_eq!((site.far.data("data/k"), node.written_through("unfit").await?), (Some(data), 1.0), "{reason}");
    assert_eq!(node.metric("nearside_rule_staging", &["rule=\"data/\""]).await?, 0.0);
    let (_, status) = node.command(&["status"]).await?;
    assert!(status.contains("rule data/: writes go through") && status.contains(reason), "{status}");
    let (has_passed, findings) = node.command(&["doctor"]).await?;
    assert!(!has_passed && findings.contains("FAIL") && findings.contains(reason), "{findings}");
    drop(node);
    Ok(findings)
}

#[tokio::test]
async fn the_probe_finds_a_store_that_cannot_keep_the_promise() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    site.far.behave(|store| store.ignores_write_conditions = true);
    assert_unfit(&site, "ignores an If-Match").await?;
    site.far.behave(|store| (store.ignores_write_conditions, store.if_match_creates) = (false, true));
    assert_unfit(&site, "If-Match").await?;
    site.far.behave(|store| store.if_match_creates = false);
    assert_eq!((site.far.keys("data"), site.far.open_uploads("data")), (vec!["k".to_owned()], vec![]));

    site.far.fail_always(Fault::Error(400, "InvalidStorageClass"), |request| {
        request.header("x-amz-storage-class").is_some()
    });
    let findings = assert_unfit(&site, "direct readers could read a pointer").await?;
    assert!(findings.contains("s3:ExistingObjectTag/nearside-pending") && findings.contains("arn:aws:s3:::data/*"));
    site.far.clear_faults();

    site.far.set_user(User::new(&keys("node")));
    assert_unfit(&site, "403").await?;
    site.far.set_user(User::admin(&keys("node")));
    enable_versioning(&site.direct, "data").await?;
    assert_unfit(&site, "versioned").await.map(drop)
}

#[tokio::test]
async fn doctor_passes_a_sound_site_and_leaves_nothing() -> Result<()> {
    let (site, node, _) = staging(Stage::Bucket).await?;
    let (has_passed, findings) = node.command(&["doctor"]).await?;
    assert!(has_passed && findings.contains("GLACIER") && findings.contains("s3://near/stage"), "{findings}");
    assert_eq!(site.far.keys("data"), [""; 0]);
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_bucket_that_becomes_versioned_ends_staging_and_loses_nothing() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    enable_versioning(&site.direct, "data").await?;
    let (first, second) = (put_new(&via, "data/first").await?, put_new(&via, "data/second").await?);
    assert_eq!((site.far.data("data/second"), node.written_through("unfit").await?), (Some(second), 1.0));
    site.until_moved("data/first", &first).await
}

async fn status_and_metrics_follow_a_write(stage: Stage) -> Result<()> {
    let (_site, node, via) = slow_staging(stage).await?;
    put_new(&via, "data/k").await?;
    for (metric, value) in [("pending_writes", 1), ("pending_bytes", SLOW), ("staged_bytes_total", SLOW)] {
        assert_eq!(node.metric(&format!("nearside_{metric}"), &[]).await?, value as f64, "{metric}");
    }
    let (_, status) = node.command(&["status"]).await?;
    assert!(status.contains("pending writes: 1 (64.00 KiB)") && status.contains("rule data/: stages in"), "{status}");
    let status: serde_json::Value = serde_json::from_str(&node.command(&["status", "--json"]).await?.1)?;
    assert_eq!(status["staging"]["holds_writes_on_disk"], stage == Stage::Disk);
    assert!(node.command(&["flush"]).await?.0);
    assert!(node.command(&["status"]).await?.1.contains("pending writes: none"));
    // A flush does not wait for the data to be freed.
    node.until_zero("nearside_stage_disk_used_bytes").await?;
    for (metric, value) in [("pending_bytes", 0), ("moved_bytes_total", SLOW)] {
        assert_eq!(node.metric(&format!("nearside_{metric}"), &[]).await?, value as f64, "{metric}");
    }
    Ok(())
}

#[tokio::test]
async fn flush_covers_every_nodes_writes_under_its_prefix() -> Result<()> {
    let (site, _first, via) = slow_staging(Stage::Bucket).await?;
    let second = site.slow_node().await?;
    let (a, b) = (put_new(&via, "data/a/k").await?, put_new(&via, "data/b/k").await?);
    put_new(&via, "data/c/k").await?;
    assert!(second.command(&["flush", "s3://data/a/"]).await?.0);
    assert!(site.far.data("data/a/k") == Some(a) && site.is_pointer("data/b/k"));

    site.far.set_user(User::new(&keys("bob")).allow(&[Action::List], "data/b/"));
    let flush = |client: Client, prefix| client.post("data", "").query("x-nearside", "flush").query("prefix", prefix);
    flush(second.client("bob"), "c/").await?.is_error(403, "AccessDenied");
    flush(second.anonymous(), "c/").await?.is_error(403, "AccessDenied");
    let last = last_line(flush(second.client("bob"), "b/").await?)?;
    assert!(last["done"] == true && last["pending_writes"] == 0 && last["failures"] == serde_json::json!([]), "{last}");
    assert!(site.far.data("data/b/k") == Some(b) && site.is_pointer("data/c/k"));
    Ok(())
}

#[tokio::test]
async fn flush_fails_with_the_cause_when_its_time_is_up() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    site.fail_moves();
    put_new(&via, "data/k").await?;
    node.until_status("stuck_moves", 1).await?;
    let (has_passed, output) = node.command(&["flush", "--timeout", "3s"]).await?;
    assert!(
        !has_passed && output.contains("data/k: the store answered 500") && output.contains("timed out"),
        "{output}"
    );
    Ok(())
}

async fn shutdown_lifts_the_cap_and_flushes(stage: Stage) -> Result<()> {
    let (site, mut node, via) = slow_staging(stage).await?;
    let data = put_new(&via, "data/k").await?;
    node.process.terminate()?;
    assert!(node.process.exit().await?.success());
    assert_eq!((site.far.data("data/k"), site.staged(&node)), (Some(data), vec![]));
    Ok(())
}

#[tokio::test]
async fn a_shutdown_that_cannot_flush_says_so_and_the_next_start_goes_on() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let mut setup = site.setup("")?;
    setup.top += "shutdown_grace = \"300ms\"";
    let mut node = setup.start().await?;
    site.fail_moves();
    let data = put_new(&node.client("admin"), "data/k").await?;
    node.set("move_stall_ms", 500).await?;
    let (succeeded, report) = node.command(&["flush", "--only-copies"]).await?;
    assert!(!succeeded && report.contains("data/k: its only copy"), "{report}");
    node.process.terminate()?;
    assert!(!node.process.exit().await?.success());
    assert!(node.process.log().contains("data/k: its only copy"), "{}", node.process.log());
    site.far.clear_faults();
    node.restart().await?;
    site.until_moved("data/k", &data).await
}

#[tokio::test]
async fn flush_names_a_pointer_that_a_direct_client_has_renamed() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let node = site.node_with("guard = \"none\"").await?;
    site.fail_moves();
    put_new(&node.client("admin"), "data/first").await?;
    copy(&site.direct, "data/first", "data/second").await?.is(200);
    site.direct.delete("data/first").await?.is(204);
    let (has_passed, output) = node.command(&["flush"]).await?;
    assert!(!has_passed && output.contains("data/second") && output.contains("data/first"), "{output}");
    Ok(())
}

#[tokio::test]
async fn a_node_lets_go_of_a_write_that_its_writer_has_freed() -> Result<()> {
    let (site, first, via) = staging(Stage::Bucket).await?;
    let (second, gate) = (site.node().await?, Gate::default());
    site.far.fail(1, Fault::HoldRequest(gate.clone()), is_commit);
    let put = begin(via.put("data/k", pattern(1, SLOW)));
    until_held(&gate).await?;
    second.set("clock_offset_s", 400).await?;
    second.until_status("kept_writes", 1).await?;
    gate.open();
    put.await??.is(200);
    until("the writer has freed it", async || Ok(!site.staged(&first).iter().any(|it| it.starts_with("writes/"))))
        .await?;
    second.flush().await?;
    second.until_status("kept_writes", 0).await
}

#[tokio::test]
async fn a_signed_flush_works_on_a_node_without_a_stage_or_credentials() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/lookalike", POINTER_BYTES);
    let last = last_line(rig.via.post("data", "").query("x-nearside", "flush").await?)?;
    assert!(last["done"] == true && last["failures"] == serde_json::json!([]), "{last}");
    Ok(())
}

//! Which stages are used, and what counts as a loss in one.

use crate::support::staging::*;
use crate::support::*;

const EXPIRES: &str = "<Expiration><Days>30</Days></Expiration>";
const HTML: (&str, &str) = ("content-type", "text/html");

async fn set_lifecycle(site: &Site, filter: &str, action: &str) -> Result<()> {
    let rule = format!("<Rule><Status>Enabled</Status><Filter>{filter}</Filter>{action}</Rule>");
    let near = Client::new(site.near.addr(), Some(keys("node")));
    let document = format!("<LifecycleConfiguration>{rule}</LifecycleConfiguration>");
    near.put("near", document).query("lifecycle", "").await?.ok().map(drop)
}

/// Writes go through, and both `status` and `doctor` have these words.
async fn assert_unused(site: &Site, setup: Setup, words: &str) -> Result<()> {
    let mut doctor = setup.spawn_as(&["doctor", "--quick"])?;
    assert!(!doctor.exit().await?.success() && doctor.output().contains(words), "{}", doctor.output());
    let node = setup.start().await?;
    let data = put_new(&node.client("admin"), "data/k").await?;
    assert_eq!((site.far.data("data/k"), site.count(is_commit)), (Some(data), 0));
    let (_, status) = node.command(&["status"]).await?;
    assert!(status.lines().any(|line| line.starts_with("SLOW") && line.contains(words)), "{status}");
    Ok(())
}

#[tokio::test]
async fn a_stage_in_memory_is_not_used() -> Result<()> {
    let (site, memory) = (Site::start(Stage::Disk).await?, tempfile::tempdir_in("/dev/shm")?);
    let setup = site.setup("")?;
    std::fs::create_dir(setup.path("state"))?;
    std::os::unix::fs::symlink(memory.path(), setup.path("state/stage"))?;
    assert_unused(&site, setup, "in memory").await
}

#[tokio::test]
async fn a_bucket_that_expires_the_stages_objects_is_not_used() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let moves_to = |class| format!("<Transition><Days>30</Days><StorageClass>{class}</StorageClass></Transition>");
    for (filter, action) in [("", EXPIRES), ("<Prefix>stage/data/0</Prefix>", &moves_to("GLACIER"))] {
        set_lifecycle(&site, filter, action).await?;
        assert_unused(&site, site.setup("")?, "expires or archives").await?;
    }
    let tagged = "<Tag><Key>a</Key><Value>b</Value></Tag>";
    for (filter, action) in
        [("<Prefix>stage/logs/</Prefix>", EXPIRES), (tagged, EXPIRES), ("", &moves_to("STANDARD_IA"))]
    {
        set_lifecycle(&site, filter, action).await?;
        site.node().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_bucket_whose_rules_cannot_be_read_is_not_used() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let asks = |request: &Logged| request.param("lifecycle").is_some();
    for (fault, words) in [
        (Fault::Error(403, "AccessDenied"), "s3:GetLifecycleConfiguration"),
        (Fault::Page(404, &[]), "lifecycle rules"),
    ] {
        site.near.fail_always(fault, asks);
        assert_unused(&site, site.setup("")?, words).await?;
        site.near.clear_faults();
    }
    site.near.fail_always(Fault::Error(501, "NotImplemented"), asks);
    site.node().await.map(drop)
}

#[tokio::test]
async fn a_versioned_bucket_is_used_only_if_old_versions_expire() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    enable_versioning(&Client::new(site.near.addr(), Some(keys("node"))), "near").await?;
    assert_unused(&site, site.setup("")?, "keeps versions").await?;
    assert!(site.near.state.lock().buckets["near"].versions.values().all(Vec::is_empty));
    let end = "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>";
    set_lifecycle(&site, "<Prefix>stage/writes/</Prefix>", end).await?;
    assert_unused(&site, site.setup("")?, "keeps versions").await?;
    set_lifecycle(&site, "<Prefix>stage/</Prefix>", end).await?;
    site.node().await.map(drop)
}

#[tokio::test]
async fn a_bucket_that_refuses_or_ignores_trailers_is_checked_by_its_etags() -> Result<()> {
    let has_trailer = |request: &Logged| request.header("x-amz-trailer").is_some();
    let puts_data = |request: &Logged| request.method == "PUT" && request.path.contains("stage/data/");
    for kind in ["checks", "refuses", "ignores"] {
        let site = Site::start(Stage::Bucket).await?;
        site.near.behave(|store| store.ignores_checksums = kind == "ignores");
        site.near.fail(
            if kind == "refuses" { usize::MAX } else { 0 },
            Fault::Error(400, "InvalidRequest"),
            has_trailer,
        );
        let node = site.node().await?;
        let via = node.client("admin");
        site.near.reset_counts();
        let data = put_new(&via, "data/k").await?;
        Upload::of(&via, "data/empty", "").await?.part(2).header("content-md5", content_md5(b"other")).await?.is(400);
        node.flush().await?;
        assert_eq!((site.far.data("data/k"), site.count(is_commit)), (Some(data), 1));
        assert_eq!(site.near.requests().iter().any(has_trailer), kind == "checks");
        if kind != "checks" {
            site.near.fail(1, Fault::Page(200, &[("etag", "\"0123456789abcdef0123456789abcdef\"")]), puts_data);
            let data = put_new(&via, "data/damaged").await?;
            site.until_moved("data/damaged", &data).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_folded_checksums_of_a_huge_object_still_find_damage() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (gate, data) = (site.hold_moves(), pattern(1, BLOCK + MIB + 5));
    node.set("fold_sums", 1).await?;
    Upload::of(&via, "data/k", data.clone()).await?.complete().await?.is(200);
    via.get("data/k").range(format!("{}-", BLOCK - 3)).await?.holds(&data[BLOCK - 3..]).source("staged");
    until_held(&gate).await?;
    site.spoil(&node, &site.only(&node, "data/"), |bytes| Some([&bytes[..bytes.len() - 1], b"?"].concat()))?;
    via.get("data/k").range("1-9").await?.holds(&data[1..10]).source("staged");
    let last = begin(via.get("data/k").range(format!("{BLOCK}-")));
    site.near.reset_counts();
    let rereads = || site.near.requests().iter().filter(|request| request.header("range").is_some()).count();
    until("the damaged span is read again", async || Ok(rereads() >= 2)).await?;
    gate.open();
    last.await??.holds(&data[BLOCK..]);
    Ok(())
}

#[tokio::test]
async fn no_answer_of_a_gateway_is_a_loss() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let pages: [(u16, &[_]); 6] = [
        (404, &[HTML]),
        (416, &[]),
        (200, &[]),
        (200, &[HTML, ("etag", "\"0123456789abcdef0123456789abcdef\"")]),
        (206, &[("etag", "\"5f3-1a\""), ("content-range", "bytes 0-25/26")]),
        (206, &[]),
    ];
    for (status, headers) in pages {
        let before = node.metric("nearside_move_failures_total", &[]).await?;
        site.near.fail_always(Fault::Page(status, headers), |request| request.header("range").is_some());
        let data = put_new(&via, "data/k").await?;
        let read = begin(via.get("data/k"));
        until("the move has failed", async || Ok(node.metric("nearside_move_failures_total", &[]).await? > before))
            .await?;
        assert!(!node.status().await?.to_string().contains("LOST"), "{status} {headers:?}");
        site.near.clear_faults();
        read.await??.holds(&data);
        node.flush().await?;
    }

    let (gate, other) = (site.hold_moves(), site.node().await?);
    let data = put_new(&via, "data/k").await?;
    let is_record = |method| move |request: &Logged| request.method == method && request.path.contains("writes/");
    site.near.fail(2, Fault::Page(200, &[HTML]), is_record("GET"));
    let read = begin(other.client("admin").get("data/k"));
    let asked = || site.near.requests().iter().filter(|request| is_record("GET")(request)).count();
    site.near.reset_counts();
    until("the record is asked for again", async || Ok(asked() > 2 || read.is_finished())).await?;
    gate.open();
    read.await??.holds(&data);

    site.near.fail(1, Fault::Page(200, &[HTML]), is_record("PUT"));
    let data = put_new(&via, "data/unrecorded").await?;
    assert_eq!(site.far.data("data/unrecorded"), Some(data));
    assert_eq!(other.metric("nearside_lost_pointers_total", &[]).await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn a_loss_that_a_read_meets_is_in_the_status_until_the_key_changes() -> Result<()> {
    let (site, mut writer, via) = slow_staging(Stage::Bucket).await?;
    let node = site.node().await?;
    node.set("loss_check_ms", 50).await?;
    let paths = ["data/deleted", "data/direct", "data/overwritten"];
    for path in paths {
        put_new(&via, path).await?;
    }
    writer.process.kill()?;
    site.near.keys("near").iter().for_each(|key| site.near.remove(&format!("near/{key}")));
    let via = node.client("admin");
    for path in paths.repeat(2) {
        assert!(is_loss(&via.get(path).await?));
    }
    let (staging, (_, text)) = (node.staging().await?, node.command(&["status"]).await?);
    assert_eq!((&staging["lost_writes"], &staging["stuck"][1]["is_lost"]), (&3.into(), &true.into()));
    assert_eq!(staging["stuck"][1]["object"], "s3://data/direct");
    assert_eq!(text.lines().filter(|line| line.starts_with("LOST s3://data/")).count(), 3, "{text}");

    via.delete("data/deleted").await?.ok()?;
    put_new(&via, "data/overwritten").await?;
    assert_eq!(node.staging().await?["lost_writes"], 1);
    site.far.put("data/direct", "new");
    node.until_status("lost_writes", 0).await
}

//! Writes while a stage's bucket, or the disk of a peer that is to hold a copy, hangs or has died.

use futures_util::future::try_join_all;
use http::Method;

use crate::support::pool::until_peers;
use crate::support::staging::*;
use crate::support::wire::{Framing, Socket, chunked};
use crate::support::*;

const BROKEN: Fault = Fault::Error(500, "InternalError");
const FULL: Fault = Fault::Error(507, "XMinioStorageFull");
const CAUSE: &str = "the stage is out of reach: s3://near/stage/";

fn hung() -> Fault {
    Fault::HoldRequest(Gate::default())
}

/// From now on the nodes give up on silence soon.
async fn lose_patience(nodes: &[Node]) -> Result<()> {
    try_join_all(nodes.iter().map(|node| node.set("stage_deadline_ms", 300))).await.map(drop)
}

async fn mend(site: &Site, nodes: &[Node]) -> Result<()> {
    try_join_all(nodes.iter().map(Node::be_patient_with_stages)).await?;
    site.near.clear_faults();
    try_join_all(nodes.iter().map(Node::until_staging)).await.map(drop)
}

/// A Complete that takes long has its error inside a 200.
async fn complete(upload: &Upload) -> Result<()> {
    upload.complete().await?.element("ETag").map(drop)
}

/// Sends a part with a header that no stage takes, which hands the upload over.
fn unstageable_part(upload: &Upload, number: u32, data: Bytes) -> Request {
    upload.part(number).body(data).header("x-amz-unheard-of", 1)
}

fn saves_upload(request: &Logged) -> bool {
    request.method == "PUT" && request.path.contains("stage/uploads/")
}

async fn until_journal_is_empty(node: &Node) -> Result<()> {
    let is_empty = || node.files().iter().all(|file| !file.starts_with(node.setup.path("state/uploads")));
    until("the journal is empty", async || Ok(is_empty())).await
}

/// An outage may cut off a check of the bucket between its PUT and its DELETE. That leaves a line of text to the sweep.
async fn until_only_checks_are_left(site: &Site, node: &Node) -> Result<()> {
    let is_check = |name: &str| {
        site.near
            .data(&format!("near/stage/{name}"))
            .is_some_and(|it| it.starts_with(b"nearside is checking what this stage"))
    };
    site.until_clean_but_for(node, is_check).await
}

/// The test's client never tries again.
async fn writes_succeed_at_once(fault: Fault) -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (data, whole) = (pattern(1, PART + MIB), pattern(2, 2 * MIB + 1));
    let mut upload = Upload::of(&via, "data/parts", data.slice(..PART)).await?;
    node.set("stage_deadline_ms", 0).await?;
    site.near.fail_always(fault, |_| true);

    let put = via.put("data/whole", "").header("x-amz-meta-step", 7);
    let put = via.send(chunked(put, Framing::SignedWithTrailer(Algorithm::Crc32), &whole)?);
    let (put, ()) = tokio::try_join!(put, upload.add(2, data.slice(PART..)))?;
    put.is(200).has("x-amz-checksum-crc32", &Algorithm::Crc32.of(&whole));
    site.direct.get("data/whole").await?.holds(&whole).has("x-amz-meta-step", "7");
    let (_, status) = node.command(&["status"]).await?;
    assert!(status.lines().any(|line| line.starts_with("SLOW") && line.contains(CAUSE)), "{status}");

    let later = put_new(&via, "data/later").await?;
    complete(&Upload::of(&via, "data/later-parts", later.clone()).await?).await?;
    assert!(["data/later", "data/later-parts"].iter().all(|path| site.far.data(path).as_ref() == Some(&later)));
    assert_eq!((node.written_through("unreachable").await?, site.count(is_commit)), (4.0, 0));

    mend(&site, std::slice::from_ref(&node)).await?;
    complete(&upload).await?;
    assert!(site.far.data("data/parts") == Some(data));
    put_new(&via, "data/staged").await?;
    assert_eq!(site.count(is_commit), 1);
    until_only_checks_are_left(&site, &node).await
}

#[tokio::test]
async fn writes_succeed_at_once_while_the_bucket_hangs() -> Result<()> {
    writes_succeed_at_once(hung()).await
}

#[tokio::test]
async fn writes_succeed_at_once_while_the_bucket_is_dead() -> Result<()> {
    writes_succeed_at_once(Fault::DropRequest).await
}

#[tokio::test]
async fn a_body_goes_through_whichever_of_its_steps_the_bucket_dies_at() -> Result<()> {
    let data = pattern(1, MIB);
    for (is_part, folder) in [(false, "stage/writes/"), (true, "stage/data/"), (true, "stage/parts/")] {
        let (site, node, via) = staging(Stage::Bucket).await?;
        let mut upload = Upload::create(&via, "data/k").await?;
        let is_dead = std::sync::Mutex::new(false);
        site.near.fail_always(BROKEN, move |request| {
            let mut is_dead = is_dead.lock().unwrap();
            *is_dead |= request.method == "PUT" && request.path.contains(folder);
            *is_dead
        });
        if is_part {
            upload.add(1, data.clone()).await?;
            complete(&upload).await?;
        } else {
            via.put("data/k", data.clone()).await?.is(200);
        }
        assert!(site.far.data("data/k") == Some(data.clone()), "{folder}");
        assert_eq!(node.written_through("unreachable").await?, 1.0);
    }
    Ok(())
}

#[tokio::test]
async fn a_bucket_that_is_slow_over_one_write_is_waited_for() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (gate, is_put) = (Gate::default(), |request: &Logged| request.method == "PUT");
    site.near.fail(1, Fault::HoldRequest(gate.clone()), is_put);
    site.near.reset_counts();
    node.set("stage_deadline_ms", 0).await?;
    let put = begin(via.put("data/k", pattern(1, SLOW)));
    let checks = || site.near.requests().iter().filter(|request| request.method == "DELETE").count();
    until("the bucket has passed a check", async || Ok(checks() > 0)).await?;
    gate.open();
    put.await??.is(200);
    assert_eq!((site.count(is_commit), node.metric("nearside_write_through_total", &[]).await?), (1, 0.0));
    Ok(())
}

#[tokio::test]
async fn a_body_that_goes_through_after_all_is_still_held_to_its_md5() -> Result<()> {
    let data = pattern(1, MIB);
    for (stated, status) in [(&b"other"[..], 400), (&data, 200)] {
        let (site, _node, via) = staging(Stage::Bucket).await?;
        site.near.fail_always(BROKEN, |_| true);
        let reply = via.put("data/k", data.clone()).header("content-md5", content_md5(stated)).await?;
        assert_eq!(reply.is(status).text().contains("nearside: The body does not match"), status == 400);
        assert_eq!(site.far.data("data/k").is_some(), status == 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_body_that_could_not_be_kept_gets_503_and_its_retry_goes_through() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let data = pattern(1, 3 * MIB);
    node.set("client_memory_bytes", 8 << 20).await?;
    site.near.fail_always(BROKEN, |_| true);
    let refusal = via.put("data/k", data.clone()).await?;
    assert!(refusal.is_error(503, "ServiceUnavailable").text().contains("s3://near/stage/"));
    assert!(site.far.object("data/k").is_none());
    via.put("data/k", data.clone()).await?.is(200);
    assert!(site.far.data("data/k") == Some(data));
    Ok(())
}

#[tokio::test]
async fn a_complete_waits_for_its_staged_parts_and_a_crash_loses_none() -> Result<()> {
    let (site, mut node, via) = staging(Stage::Bucket).await?;
    let data = pattern(1, PART + 1);
    site.far.put("data/k", "the earlier version");
    let mut upload = Upload::of(&via, "data/k", data.slice(..PART)).await?;
    let staged = Upload::of(&via, "data/staged", pattern(2, SLOW)).await?;
    lose_patience(std::slice::from_ref(&node)).await?;
    site.near.fail_always(hung(), |_| true);
    upload.add(2, data.slice(PART..)).await?;
    node.set("stage_wait_ms", 100).await?;
    for upload in [&upload, &staged] {
        let refusal = upload.complete().await?;
        assert!(refusal.element("Code")? == "ServiceUnavailable" && refusal.text().contains(CAUSE));
    }
    assert!(site.far.data("data/k") == Some("the earlier version".into()) && site.far.object("data/staged").is_none());

    site.near.clear_faults();
    site.near.fail_always(BROKEN, |_| true);
    node.restart().await?;
    let via = node.client("admin");
    let (upload, staged) = (upload.by(&via, "data/k"), staged.by(&via, "data/staged"));
    let completes = [begin(upload.complete()), begin(staged.complete())];
    let asked = |name: &str| site.near.requests().iter().any(|request| request.target.contains(name));
    site.near.reset_counts();
    until("both have met the outage", async || Ok(asked("stage%2Fparts%2F") && asked("stage/uploads/"))).await?;
    let is_out = async || Ok(node.staging().await?["rules"][0]["reason"].to_string().contains(CAUSE));
    until("the breaker is open", is_out).await?;
    site.near.clear_faults();
    for complete in completes {
        complete.await??.element("ETag")?;
    }
    node.until_staging().await?;
    node.flush().await?;
    assert!(site.far.data("data/k") == Some(data) && site.far.data("data/staged") == Some(pattern(2, SLOW)));
    until_journal_is_empty(&node).await?;
    until_only_checks_are_left(&site, &node).await
}

#[tokio::test]
async fn an_upload_is_completed_or_aborted_without_the_bucket_which_is_told_later() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (data, mut upload) = (pattern(1, SLOW), Upload::create(&via, "data/k").await?);
    let aborted = Upload::of(&via, "data/aborted", data.clone()).await?;
    site.near.fail_always(Fault::DropRequest, |_| true);
    upload.add(1, data.clone()).await?;
    complete(&upload).await?;
    assert_eq!(site.far.data("data/k"), Some(data.clone()));
    site.far.set_user(User::new(&keys("bob")));
    let trespass = aborted.by(&node.client("bob"), "data/aborted");
    for call in [trespass.part(2).body(data.clone()), trespass.request(Method::DELETE), trespass.complete()] {
        call.await?.is_error(403, "AccessDenied");
    }
    aborted.request(Method::DELETE).await?.is(204);
    aborted.part(2).body(data).await?.is_error(404, "NoSuchUpload");
    mend(&site, std::slice::from_ref(&node)).await?;
    until_journal_is_empty(&node).await?;
    until_only_checks_are_left(&site, &node).await
}

#[tokio::test]
async fn a_bucket_that_only_refuses_writes_still_gives_what_it_holds() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Bucket).await?;
    let (pending, data) = (put_new(&via, "data/pending").await?, pattern(1, PART + 1));
    let mut upload = Upload::of(&via, "data/k", data.slice(..PART)).await?;
    site.near.fail_always(FULL, |request| request.method == "PUT");
    upload.add(2, data.slice(PART..)).await?;
    complete(&upload).await?;
    via.get("data/pending").await?.holds(&pending).source("staged");
    node.flush().await?;
    assert!(site.far.data("data/k") == Some(data) && site.far.data("data/pending") == Some(pending));
    Ok(())
}

#[tokio::test]
async fn parts_through_any_nodes_go_to_one_upload_at_the_origin() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let ((nodes, _ports), data) = (site.cluster(4, "").await?, pattern(1, 2 * PART + 1));
    let mut upload = Upload::of(&nodes[0].client("admin"), "data/k", data.slice(..PART)).await?;
    lose_patience(&nodes).await?;
    site.near.fail_always(hung(), |_| true);
    // Neither node has seen the upload before.
    let part = |node: usize, number, data| {
        upload.by(&nodes[node].client("admin"), "data/k").part(number).body(data).into_future()
    };
    let parts = tokio::try_join!(part(1, 2, data.slice(PART..2 * PART)), part(2, 3, data.slice(2 * PART..)))?;
    upload.list(2, &parts.0.is(200).etag());
    upload.list(3, &parts.1.is(200).etag());
    until("one upload is open", async || Ok(site.far.open_uploads("data") == ["k"])).await?;

    // The Complete comes before the bucket has heard of the hand-over, through a node that has not either.
    try_join_all(nodes.iter().map(Node::be_patient_with_stages)).await?;
    site.near.clear_faults();
    site.near.fail_always(BROKEN, saves_upload);
    complete(&upload.by(&nodes[3].client("admin"), "data/k")).await?;
    assert!(site.far.data("data/k") == Some(data));
    until_journal_is_empty(&nodes[0]).await?;
    until_only_checks_are_left(&site, &nodes[0]).await
}

#[tokio::test]
async fn without_the_node_that_began_an_upload_its_calls_get_503_and_lose_nothing() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let ((mut nodes, _ports), data) = (site.cluster(2, "").await?, pattern(1, PART + 1));
    let (via, other) = (nodes[0].client("admin"), nodes[1].client("admin"));
    let mut upload = Upload::of(&via, "data/k", data.slice(..PART)).await?;
    let orphan = Upload::create(&via, "data/orphan").await?.by(&other, "data/orphan");
    orphan.part(1).body(pattern(2, SLOW)).await?.is(200);
    site.near.fail_always(BROKEN, |_| true);
    upload.add(2, data.slice(PART..)).await?;
    nodes[0].process.kill()?;
    let refusal = orphan.part(2).body(pattern(2, SLOW)).await?;
    assert!(refusal.is(503).text().contains("node-0, which began the upload"), "{}", refusal.text());

    mend(&site, &nodes[1..]).await?;
    let upload = upload.by(&other, "data/k");
    assert_eq!(upload.complete().await?.element("Code")?, "ServiceUnavailable");
    nodes[0].restart().await?;
    until_peers(&nodes[1], "pooled", 1).await?;
    complete(&upload).await?;
    assert!(site.far.data("data/k") == Some(data));
    Ok(())
}

#[tokio::test]
async fn a_peer_whose_disk_hangs_holds_up_no_write() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let (nodes, _ports) = site.cluster(2, "").await?;
    let (via, data) = (nodes[0].client("admin"), pattern(1, PART + MIB));
    let mut upload = Upload::of(&via, "data/parts", data.slice(..PART)).await?;
    let (put, mut socket) = (via.put("data/k", data.clone()).build()?, Socket::connect(nodes[0].listen).await?);
    socket.send_head(&put).await?;
    let has_claim = async || Ok(nodes[1].staging().await?["disk_used_bytes"].as_u64() > Some(2 * PART as u64));
    until("the peer has made room for the PUT", has_claim).await?;
    lose_patience(&nodes[1..]).await?;
    nodes[1].set("disk_hang", 1).await?;

    socket.send(&data).await?;
    socket.reply().await?.is(200);
    upload.add(2, data.slice(PART..)).await?;
    complete(&upload).await?;
    via.put("data/later", data.clone()).await?.is(200);
    assert!(["data/k", "data/parts", "data/later"].iter().all(|path| site.far.data(path).as_ref() == Some(&data)));
    assert_eq!(site.count(is_commit), 0);
    assert!(nodes[1].process.log().contains("leaving a stage out"));

    nodes[1].be_patient_with_stages().await?;
    nodes[1].set("disk_hang", 0).await?;
    until("the peer takes copies again", async || put_new(&via, "data/k").await.map(|_| site.count(is_commit) > 0))
        .await
}

#[tokio::test]
async fn what_a_check_leaves_in_the_bucket_is_swept() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    site.near.fail(1, BROKEN, |request| request.method == "PUT");
    site.near.fail_always(BROKEN, |request| request.method == "DELETE");
    put_new(&via, "data/k").await?;
    mend(&site, std::slice::from_ref(&node)).await?;
    node.flush().await?;
    until_only_checks_are_left(&site, &node).await?;
    assert!(!site.staged(&node).is_empty());
    site.until_swept(&node).await
}

#[tokio::test]
async fn one_failed_check_opens_no_breaker() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let (gate, is_put) = (Gate::default(), |request: &Logged| request.method == "PUT");
    site.near.fail(1, Fault::HoldRequest(gate.clone()), is_put);
    site.near.fail(1, FULL, is_put);
    site.near.reset_counts();
    node.set("stage_deadline_ms", 0).await?;
    let put = begin(via.put("data/k", pattern(1, SLOW)));
    let has_passed = || site.near.requests().iter().any(|request| request.method == "DELETE");
    until("the bucket has passed a check", async || Ok(has_passed())).await?;
    gate.open();
    put.await??.is(200);
    assert_eq!(site.count(is_commit), 1);
    assert!(!node.process.log().contains("leaving a stage out"));
    Ok(())
}

#[tokio::test]
async fn a_body_that_the_bucket_is_taking_outlasts_an_open_breaker() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let data = pattern(1, 2 * MIB);
    let (put, mut socket) = (via.put("data/k", data.clone()).build()?, Socket::connect(node.listen).await?);
    socket.send_head(&put).await?;
    socket.send(&data[..MIB]).await?;
    // A check has a body of a few bytes.
    site.near.fail_always(FULL, |request| {
        request.method == "PUT" && request.header("content-length").is_some_and(|length| length.len() <= 3)
    });
    node.set("stage_deadline_ms", 0).await?;
    let is_out = async || Ok(node.staging().await?["rules"][0]["reason"].to_string().contains(CAUSE));
    until("the breaker is open", is_out).await?;
    mend(&site, std::slice::from_ref(&node)).await?;
    socket.send(&data[MIB..]).await?;
    socket.reply().await?.is(200);
    assert_eq!(site.count(is_commit), 1);
    site.until_moved("data/k", &data).await
}

#[tokio::test]
async fn another_node_lists_all_parts_or_none_and_finishes_what_a_lost_home_left() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let ((mut nodes, _ports), small) = (site.cluster(2, "").await?, pattern(1, MIN_STAGED - 1));
    let (via, other) = (nodes[0].client("admin"), nodes[1].client("admin"));
    let upload = Upload::of(&via, "data/k", small.clone()).await?;
    let orphan = Upload::of(&via, "data/orphan", small.clone()).await?.by(&other, "data/orphan");
    let listed = Upload::of(&via, "data/listed", small.clone()).await?;
    site.near.fail_always(FULL, saves_upload);
    for upload in [&upload, &listed] {
        unstageable_part(upload, 2, small.clone()).await?.is(200);
    }
    // From this answer on, the other node knows of that hand-over.
    let (upload, listed) = (upload.by(&other, "data/k"), listed.by(&other, "data/listed"));
    assert_eq!(listed.request(Method::GET).await?.elements("PartNumber"), ["1", "2"]);

    nodes[0].process.kill()?;
    site.near.clear_faults();
    // Only the home knows which of them it has handed over.
    for call in [unstageable_part(&upload, 3, small.clone()), unstageable_part(&orphan, 2, small.clone())] {
        assert!(call.await?.is(503).text().contains("node-0, which began the upload"));
    }
    assert_eq!(orphan.request(Method::GET).await?.elements("PartNumber"), ["1"]);
    complete(&orphan).await?;
    assert_eq!(site.far.data("data/orphan"), Some(small));
    assert!(upload.request(Method::GET).await?.is(503).text().contains("may have further parts"));
    Ok(())
}

#[tokio::test]
async fn a_staged_part_is_listed_if_it_is_newer_than_the_origins() -> Result<()> {
    let (site, _node, via) = staging(Stage::Bucket).await?;
    let (staged, at_origin) = (pattern(1, SLOW), pattern(2, SLOW));
    let upload = Upload::of(&via, "data/k", staged.clone()).await?;
    // The origin's part is an hour old once the origin's clock is put right.
    site.far.behave(|store| store.date_offset_s = -3600);
    unstageable_part(&upload, 1, at_origin.clone()).await?.is(200);
    assert_eq!(upload.request(Method::GET).await?.elements("ETag"), [etag_of(&at_origin)]);
    site.far.behave(|store| store.date_offset_s = 0);
    assert_eq!(upload.request(Method::GET).await?.elements("ETag"), [etag_of(&staged)]);
    Ok(())
}

#[tokio::test]
async fn no_upload_is_opened_at_the_origin_while_an_earlier_write_may_still_land() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    site.fail_moves();
    put_new(&via, "data/k").await?;
    let upload = Upload::create(&via, "data/k").await?;
    node.set("out_of_reach_ms", 100).await?;
    site.near.fail_always(BROKEN, |_| true);
    for call in [upload.part(1).body(pattern(1, SLOW)), via.post("data/k", "").query("uploads", "")] {
        assert!(call.await?.is(503).text().contains("has not moved yet"));
    }
    let later = put_new(&via, "data/k").await?;
    assert_eq!(site.far.data("data/k"), Some(later));
    Ok(())
}

#[tokio::test]
async fn a_restarted_home_does_not_go_by_a_peers_older_record() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let ((mut nodes, _ports), data) = (site.cluster(2, "").await?, pattern(1, SLOW));
    let upload = Upload::create(&nodes[0].client("admin"), "data/k").await?;
    upload.by(&nodes[1].client("admin"), "data/k").add(1, data.clone()).await?;
    unstageable_part(&upload, 2, data.clone()).await?.is(200);
    site.near.fail_always(BROKEN, |_| true);
    nodes[0].restart().await?;
    until_peers(&nodes[0], "pooled", 1).await?;
    let upload = upload.by(&nodes[0].client("admin"), "data/k");
    upload.part(3).body(data).await?.is_error(503, "ServiceUnavailable");
    until("one upload is open", async || Ok(site.far.open_uploads("data") == ["k"])).await
}

#[tokio::test]
async fn a_home_aborts_its_hand_over_if_the_bucket_names_another() -> Result<()> {
    let (site, mut home, via) = staging(Stage::Bucket).await?;
    let (stranger, data) = (site.node().await?, pattern(1, SLOW));
    let upload = Upload::create(&via, "data/k").await?;
    site.near.fail_always(FULL, saves_upload);
    unstageable_part(&upload, 1, data.clone()).await?.is(200);
    home.process.kill()?;
    let upload = upload.by(&stranger.client("admin"), "data/k");
    upload.request(Method::GET).await?.is_error(503, "ServiceUnavailable");
    site.near.clear_faults();
    unstageable_part(&upload, 2, data).await?.is(200);
    home.restart().await?;
    until("the home says so", async || Ok(home.process.log().contains("handed over twice"))).await?;
    until("one upload is open", async || Ok(site.far.open_uploads("data") == ["k"])).await?;
    assert_eq!(upload.request(Method::GET).await?.elements("PartNumber"), ["2"]);
    Ok(())
}

#[tokio::test]
async fn a_complete_that_the_origin_may_have_got_does_not_wait_for_the_stage() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    let mut upload = Upload::create(&via, "data/k").await?;
    site.near.fail_always(BROKEN, |_| true);
    upload.add(1, pattern(1, SLOW)).await?;
    let is_complete = |request: &Logged| request.method == "POST" && request.param("uploadId").is_some();
    site.far.reset_counts();
    site.far.fail(1, Fault::DropReply, is_complete);
    node.set("stage_wait_ms", 100).await?;
    let failure = upload.complete().await?;
    assert!(failure.element("Code").is_ok() && !failure.text().contains(CAUSE), "{}", failure.text());
    assert_eq!(site.count(is_complete), 1);
    Ok(())
}

#[tokio::test]
async fn an_abort_through_another_node_holds_at_the_home_in_an_outage() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let ((nodes, _ports), data) = (site.cluster(2, "").await?, pattern(1, SLOW));
    let (via, other) = (nodes[0].client("admin"), nodes[1].client("admin"));
    let before = Upload::of(&via, "data/before", data.clone()).await?;
    let during = Upload::of(&via, "data/during", data.clone()).await?;
    before.by(&other, "data/before").request(Method::DELETE).await?.is(204);
    site.near.fail_always(BROKEN, |_| true);
    during.by(&other, "data/during").request(Method::DELETE).await?.is(204);
    for upload in [before, during] {
        upload.part(2).body(data.clone()).await?.is_error(404, "NoSuchUpload");
        assert_eq!(upload.complete().await?.element("Code")?, "NoSuchUpload");
    }
    mend(&site, &nodes).await?;
    try_join_all(nodes.iter().map(until_journal_is_empty)).await?;
    until_only_checks_are_left(&site, &nodes[0]).await
}

#[tokio::test]
async fn a_holder_that_missed_a_hand_over_learns_it_from_the_other() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let ((nodes, _ports), data) = (site.cluster(2, "").await?, pattern(1, PART + 1));
    let mut upload = Upload::of(&nodes[0].client("admin"), "data/k", data.slice(..PART)).await?;
    let record = nodes[0].setup.path(&format!("state/stage/{}", site.only(&nodes[0], "uploads/")));
    let before = std::fs::read(&record)?;
    let etag = unstageable_part(&upload, 2, data.slice(PART..)).await?.is(200).etag();
    upload.list(2, &etag);
    std::fs::write(&record, before)?;
    complete(&upload).await?;
    assert!(site.far.data("data/k") == Some(data));
    Ok(())
}

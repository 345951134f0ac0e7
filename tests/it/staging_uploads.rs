//! The multipart API on a stage.

use http::Method;

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(
    parts_are_listed_replaced_and_aborted,
    a_wrong_complete_gets_the_origins_error,
    a_complete_can_be_sent_again,
    checksums_of_parts_make_that_of_the_object,
    a_part_copied_from_the_origin_hands_the_upload_to_it,
    a_small_upload_goes_through_at_its_complete,
    an_upload_outlives_its_node_and_is_dropped_after_a_week,
    a_delete_while_the_move_opens_its_upload_leaves_nothing,
);

async fn parts_are_listed_replaced_and_aborted(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let (first, second) = (pattern(1, SLOW), pattern(2, SLOW + 1));
    let mut upload = Upload::create(&via, "data/k").await?;
    for (number, data) in [(7, &first), (2, &first), (7, &second), (10_000, &Bytes::new())] {
        upload.part(number).body(data.clone()).await?.is(200).has("etag", &etag_of(data));
    }
    upload.part(0).await?.is_error(400, "InvalidArgument");
    upload.part(10_001).await?.is_error(400, "InvalidArgument");
    upload.part(2).body(second.clone()).header("content-md5", content_md5(&first)).await?.is_error(400, "BadDigest");
    let page = upload.request(Method::GET).query("max-parts", 2).await?;
    assert_eq!(page.elements("ETag"), [etag_of(&first), etag_of(&second)]);
    assert_eq!(page.elements("Size"), [SLOW.to_string(), (SLOW + 1).to_string()]);
    assert_eq!([page.element("IsTruncated")?, page.element("NextPartNumberMarker")?], ["true", "7"]);
    let page = upload.request(Method::GET).query("part-number-marker", 7).await?;
    assert_eq!([page.element("IsTruncated")?, page.element("PartNumber")?], ["false", "10000"]);
    let greatest = upload.request(Method::GET).query("part-number-marker", u32::MAX).await?;
    assert_eq!(greatest.is(200).elements("PartNumber"), [""; 0]);
    upload.by(&via, "data/other").request(Method::GET).await?.is_error(404, "NoSuchUpload");
    via.get("data/k").await?.is(404);

    let mut outdated = upload.by(&via, "data/k");
    outdated.list(7, &etag_of(&first));
    outdated.complete().await?.is_error(400, "InvalidPart");
    upload.list(7, &etag_of(&second));
    upload.complete().await?.is(200);
    site.until_moved("data/k", &second).await?;

    let aborted = Upload::of(&via, "data/aborted", first).await?;
    aborted.request(Method::DELETE).await?.is(204);
    for call in [aborted.complete(), aborted.part(1), aborted.request(Method::GET), aborted.request(Method::DELETE)] {
        call.await?.is_error(404, "NoSuchUpload");
    }
    site.until_clean(&node).await
}

async fn a_wrong_complete_gets_the_origins_error(stage: Stage) -> Result<()> {
    let (site, _node, via) = staging(stage).await?;
    let data = pattern(1, SLOW);
    let cases: [(&[u32], _); 5] = [
        (&[], "MalformedXML"),
        (&[2, 1], "InvalidPartOrder"),
        (&[1, 1], "InvalidPartOrder"),
        (&[3], "InvalidPart"),
        (&[1, 2], "EntityTooSmall"),
    ];
    for client in [&site.direct, &via] {
        let upload = Upload::create(client, "data/k").await?;
        for number in [1, 2] {
            upload.part(number).body(data.clone()).await?.is(200);
        }
        for (numbers, code) in cases {
            let mut wrong = upload.by(client, "data/k");
            numbers.iter().for_each(|number| wrong.list(*number, &etag_of(&data)));
            wrong.complete().await?.is_error(400, code);
        }
        upload.request(Method::POST).body("<Part>").await?.is_error(400, "MalformedXML");
    }
    assert_eq!(site.count(is_commit), 0);
    Ok(())
}

async fn a_complete_can_be_sent_again(stage: Stage) -> Result<()> {
    let (site, mut node, via) = slow_staging(stage).await?;
    let data = pattern(1, SLOW);
    let upload = Upload::of(&via, "data/k", data.clone()).await?;
    let (first, second) = tokio::join!(upload.complete(), upload.complete());
    let etag = first?.element("ETag")?;
    assert_eq!(second?.element("ETag")?, etag);
    node.restart().await?;
    let again = upload.by(&node.client("admin"), "data/k");
    assert_eq!(again.complete().await?.element("ETag")?, etag);
    node.flush().await?;
    assert_eq!(again.complete().await?.element("ETag")?, etag);
    assert_eq!((site.far.data("data/k"), site.count(is_commit)), (Some(data), 1));
    site.far.remove("data/k");
    again.complete().await?.is_error(404, "NoSuchUpload");
    Ok(())
}

async fn checksums_of_parts_make_that_of_the_object(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    let data = pattern(1, PART + 9);
    for (algorithm, kind) in [(Algorithm::Sha256, "COMPOSITE"), (Algorithm::Crc32c, "FULL_OBJECT")] {
        let headers = [("x-amz-checksum-algorithm", algorithm.name()), ("x-amz-checksum-type", kind)];
        let (header, mut stated) = (algorithm.header(), Vec::new());
        for (client, path) in [(&site.direct, "data/twin"), (&via, "data/k")] {
            let mut upload = Upload::with_headers(client, path, &headers).await?;
            upload.add_with_checksum(1, data.slice(..PART), algorithm).await?;
            upload.add_with_checksum(2, data.slice(PART..), algorithm).await?;
            upload.complete().header(&header, algorithm.of(b"other")).await?.is_error(400, "BadDigest");
            stated.push(upload.complete().await?.element(&format!("Checksum{}", algorithm.name()))?);
        }
        assert_eq!(stated[0], stated[1]);
        via.head("data/k").header("x-amz-checksum-mode", "ENABLED").await?.source("staged").has(&header, &stated[0]);
        node.flush().await?;
        let [moved, twin] = ["data/k", "data/twin"].map(|path| site.far.object(path).unwrap());
        assert_eq!((moved.etag, moved.checksum), (twin.etag, twin.checksum));
    }
    Ok(())
}

#[tokio::test]
async fn a_complete_keeps_its_conditions_and_the_creates_headers() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Bucket).await?;
    let (pending, data) = (put_new(&via, "data/k").await?, pattern(1, SLOW));
    let headers = [("content-type", "a/b"), ("x-amz-meta-step", "7"), ("x-amz-tagging", "run=a")];
    let mut upload = Upload::with_headers(&via, "data/k", &headers).await?;
    upload.add(1, data.clone()).await?;
    upload.complete().header("if-none-match", "*").await?.is_error(412, "PreconditionFailed");
    upload.complete().header("if-match", etag_of(&data)).await?.is_error(412, "PreconditionFailed");
    upload.complete().header("x-amz-mp-object-size", SLOW + 1).await?.is(400);
    upload.complete().header("if-match", etag_of(&pending)).await?.is(200);
    assert!(site.is_pointer("data/k"));
    node.flush().await?;
    let moved = site.direct.get("data/k").await?;
    moved.holds(&data).has("content-type", "a/b").has("x-amz-meta-step", "7").has("x-amz-tagging-count", "1");
    site.until_clean(&node).await
}

async fn a_part_copied_from_the_origin_hands_the_upload_to_it(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    let (source, first) = (put_new(&via, "data/source").await?, pattern(1, PART));
    node.flush().await?;
    let mut upload = Upload::of(&via, "data/k", first.clone()).await?;
    let copied = upload.part(2).header("x-amz-copy-source", "data/source").await?;
    upload.list(2, &copied.element("ETag")?);
    assert_eq!(upload.request(Method::GET).await?.elements("ETag"), [etag_of(&first), etag_of(&source)]);
    upload.complete().await?.is(200);
    assert!(site.far.data("data/k") == Some([first, source].concat().into()));
    assert_eq!(node.written_through("part_copy").await?, 1.0);

    // The source is read as the caller, and an Abort reaches the origin's upload.
    site.far.set_user(User::new(&keys("bob")).allow(Action::ALL, "data/bob/"));
    let upload = Upload::create(&node.client("bob"), "data/bob/k").await?;
    upload.part(1).header("x-amz-copy-source", "data/source").await?.is_error(403, "AccessDenied");
    upload.request(Method::DELETE).await?.is(204);
    site.until_clean(&node).await
}

async fn a_small_upload_goes_through_at_its_complete(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    for data in [pattern(1, MIN_STAGED - 1), Bytes::new()] {
        let etag = Upload::of(&via, "data/k", data.clone()).await?.complete().await?.element("ETag")?;
        site.direct.get("data/k").await?.holds(&data).has("etag", &etag);
    }
    assert_eq!((site.count(is_commit), node.written_through("size").await?), (0, 2.0));
    site.until_clean(&node).await
}

#[tokio::test]
async fn an_upload_that_fills_the_stage_goes_on_at_the_origin() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("[staging]\nsize = \"6MiB\"\nbandwidth = \"100B/s\"").await?;
    let (via, data) = (node.client("admin"), pattern(1, 2 * PART + 1));
    let pending = put_new(&via, "data/pending").await?;
    upload_in_parts(&via, "data/k", &data).await?.complete().await?.is(200);
    assert!(site.far.data("data/k") == Some(data));
    assert_eq!(node.written_through("full").await?, 1.0);
    via.get("data/pending").await?.holds(&pending).source("staged");
    node.flush().await?;
    site.until_clean(&node).await?;
    node.until_status("disk_used_bytes", 0).await
}

#[tokio::test]
async fn any_node_on_a_bucket_stage_takes_an_uploads_calls() -> Result<()> {
    let (site, first, via) = staging(Stage::Bucket).await?;
    let (second, data) = (site.node().await?, pattern(1, PART + 1));
    let mut upload = Upload::of(&via, "data/k", data.slice(..PART)).await?.by(&second.client("admin"), "data/k");
    drop(first);
    upload.add(2, data.slice(PART..)).await?;
    upload.complete().await?.is(200);
    site.until_moved("data/k", &data).await
}

async fn an_upload_outlives_its_node_and_is_dropped_after_a_week(stage: Stage) -> Result<()> {
    const DAY: u64 = 86_400;
    let (site, mut node, via) = staging(stage).await?;
    let data = pattern(1, SLOW);
    let resumed = Upload::of(&via, "data/resumed", data.clone()).await?;
    let abandoned = Upload::of(&via, "data/abandoned", data.clone()).await?;
    let handed_over = Upload::create(&via, "data/handed-over").await?;
    handed_over.part(1).body(data.clone()).header("x-amz-unheard-of", 1).await?.is(200);
    node.restart().await?;
    node.until_staging().await?;
    let via = node.client("admin");

    // A node's data that nothing names goes after a day, which shows that a sweep has run.
    let stray = "data/0123456789abcdef01235241c644866b.00001.00".to_owned();
    match stage {
        Stage::Bucket => drop(site.near.put(&format!("near/stage/{stray}"), "x")),
        Stage::Disk => std::fs::write(node.setup.path(&format!("state/stage/{stray}")), "x")?,
    }
    site.set_clocks(&node, 6 * DAY).await?;
    until("the stray data is gone", async || Ok(!site.staged(&node).contains(&stray))).await?;
    resumed.by(&via, "data/resumed").complete().await?.is(200);
    site.until_moved("data/resumed", &data).await?;
    site.set_clocks(&node, 8 * DAY).await?;
    site.until_clean(&node).await?;
    abandoned.by(&via, "data/abandoned").complete().await?.is_error(404, "NoSuchUpload");
    Ok(())
}

#[tokio::test]
async fn an_unstaged_create_waits_for_the_keys_move() -> Result<()> {
    let (site, _node, via) = slow_staging(Stage::Bucket).await?;
    let pending = put_new(&via, "data/k").await?;
    Upload::with_headers(&via, "data/k", &[("x-amz-unheard-of", "1")]).await?;
    assert_eq!(site.far.data("data/k"), Some(pending));
    Ok(())
}

#[tokio::test]
async fn a_complete_that_landed_unconfirmed_succeeds_when_it_is_sent_again() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let mut node = site.node_with("[staging]\nbandwidth = \"100B/s\"").await?;
    // The second try is staged like the first, or else goes through.
    for (path, header) in [("data/staged", "x-amz-user-agent"), ("data/through", "x-amz-unheard-of")] {
        let data = pattern(1, SLOW);
        let upload = Upload::of(&node.client("admin"), path, data.clone()).await?;
        node.set("crash_at_committed", 1).await?;
        assert!(upload.complete().await.is_err());
        node.restart().await?;
        upload.by(&node.client("admin"), path).complete().header(header, 1).await?.is(200).element("ETag")?;
        node.flush().await?;
        assert_eq!(site.far.data(path), Some(data));
        site.until_clean(&node).await?;
    }
    Ok(())
}

fn is_create(request: &Logged) -> bool {
    request.is("POST", "data/k") && request.param("uploads").is_some()
}

fn saves_upload(request: &Logged) -> bool {
    request.method == "PUT" && request.path.contains("stage/uploads/")
}

fn is_by_node(request: &Logged) -> bool {
    request.access_key.as_deref() == Some("node")
}

/// Completes a staged upload, and holds the reply to its move's Create.
async fn hold_moves_create(site: &Site, via: &Client) -> Result<Gate> {
    let gate = Gate::default();
    site.far.fail(1, Fault::HoldReply(gate.clone()), |request| is_create(request) && is_by_node(request));
    Upload::of(via, "data/k", pattern(1, SLOW)).await?.complete().await?.is(200);
    until_held(&gate).await.map(|()| gate)
}

async fn a_delete_while_the_move_opens_its_upload_leaves_nothing(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let gate = hold_moves_create(&site, &via).await?;
    via.delete("data/k").await?.is(204);
    until("the write is freed", async || Ok(site.staged(&node).is_empty())).await?;
    gate.open();
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_delete_while_the_move_notes_its_upload_leaves_nothing() -> Result<()> {
    let ((site, node, via), noting) = (staging(Stage::Bucket).await?, Gate::default());
    let is_note = |request: &Logged| request.method == "PUT" && request.path.contains("stage/moves/");
    let opening = hold_moves_create(&site, &via).await?;
    site.near.fail(1, Fault::HoldRequest(noting.clone()), is_note);
    opening.open();
    until_held(&noting).await?;
    via.delete("data/k").await?.is(204);
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    noting.open();
    let has_landed = || site.near.requests().iter().all(|request| !is_note(request) || request.status.is_some());
    until("the note has landed", async || Ok(has_landed())).await?;
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_client_that_hangs_up_leaves_no_upload_at_the_origin_that_it_cannot_abort() -> Result<()> {
    let (site, node, via) = staging(Stage::Bucket).await?;
    site.far.put("data/source", "source");
    let hang_up_at = async |gate: Gate, request: Request| {
        let call = begin(request);
        until_held(&gate).await?;
        call.abort();
        node.until_zero("nearside_connections").await.map(|()| gate.open())
    };
    let hold = |store: &Store, matches: fn(&Logged) -> bool| {
        let gate = Gate::default();
        store.fail(1, Fault::HoldReply(gate.clone()), matches);
        gate
    };
    hang_up_at(hold(&site.far, is_create), via.post("data/k", "").query("uploads", "")).await?;
    site.until_clean(&node).await?;

    // A copied part hands the upload to the origin, which takes a Create and then a note in the stage.
    for (store, matches) in [(&site.far, is_create as fn(&Logged) -> bool), (&site.near, saves_upload)] {
        let upload = Upload::create(&via, "data/k").await?;
        let copy = upload.part(1).header("x-amz-copy-source", "data/source");
        hang_up_at(hold(store, matches), copy.clone()).await?;
        copy.await?.is(200);
        upload.request(Method::DELETE).await?.is(204);
        site.until_clean(&node).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_abort_does_not_overtake_the_hand_over_of_a_client_that_hung_up() -> Result<()> {
    let ((site, node, via), noting) = (staging(Stage::Bucket).await?, Gate::default());
    site.far.put("data/source", "source");
    let upload = Upload::create(&via, "data/k").await?;
    site.near.fail(1, Fault::HoldRequest(noting.clone()), saves_upload);
    let copy = begin(upload.part(1).header("x-amz-copy-source", "data/source"));
    until_held(&noting).await?;
    copy.abort();
    node.until_zero("nearside_connections").await?;
    let abort = begin(upload.request(Method::DELETE));
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert!(!abort.is_finished());
    noting.open();
    abort.await??.is(204);
    site.until_clean(&node).await
}

#[tokio::test]
async fn uploads_finish_on_a_disk_that_has_no_room_even_for_a_note() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let (pending, data) = (put_new(&via, "data/pending").await?, pattern(1, PART + 1));
    let whole = Upload::of(&via, "data/whole", pending.clone()).await?;
    let mut half = Upload::of(&via, "data/half", data.slice(..PART)).await?;
    node.set("disk_full", 1).await?;
    whole.complete().await?.is(200);
    half.add(2, data.slice(PART..)).await?;
    half.complete().await?.is(200);
    Upload::of(&via, "data/new", pending.clone()).await?.complete().await?.is(200);
    node.flush().await?;
    assert!(site.far.data("data/half") == Some(data));
    assert!(["data/pending", "data/whole", "data/new"].iter().all(|path| site.far.data(path) == Some(pending.clone())));
    site.until_clean(&node).await
}

//! Staged writes from the reply to the move.

use crate::support::staging::*;
use crate::support::wire::{Framing, chunked, chunked_claiming};
use crate::support::*;

on_both_stages!(a_put_is_acknowledged_before_it_moves, an_upload_is_acknowledged_before_it_moves);

async fn a_put_is_acknowledged_before_it_moves(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let (moves, data) = (site.hold_moves(), pattern(1, 3 * MIB + 5));
    let etag = site.far.put("data/twin", data.clone());
    let put = via.put("data/k", data.clone()).header("content-type", "a/b").header("x-amz-meta-step", 7);
    let put = put.header("x-amz-tagging", "run=a").header("x-amz-storage-class", "STANDARD_IA");
    put.await?.is(200).has("etag", &etag).lacks(POINTER_HEADER);
    assert_eq!(site.far.data("data/k").map(|pointer| pointer.len()), Some(POINTER_BYTES));
    site.direct.get("data/k").await?.is_error(403, "InvalidObjectState");
    via.get("data/k").await?.holds(&data).has("etag", &etag).source("staged");

    moves.open();
    node.flush().await?;
    let moved = site.direct.get("data/k").await?;
    moved.holds(&data).has("etag", &etag).has("content-type", "a/b").has("x-amz-meta-step", "7");
    moved.has("x-amz-storage-class", "STANDARD_IA").lacks(POINTER_HEADER);
    assert_eq!(site.far.object("data/k").unwrap().tags, [("run".into(), "a".into())].into());
    site.until_clean(&node).await
}

async fn an_upload_is_acknowledged_before_it_moves(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let (moves, data) = (site.hold_moves(), pattern(2, 2 * PART + 77));
    let etag = upload_in_parts(&site.direct, "data/twin", &data).await?.complete().await?.element("ETag")?;
    assert_eq!(upload_in_parts(&via, "data/k", &data).await?.complete().await?.element("ETag")?, etag);
    assert!(site.is_pointer("data/k"));
    via.get("data/k").await?.holds(&data).has("etag", &etag).source("staged");
    via.get("data/k").range(format!("{}-{}", PART - 3, 2 * PART + 3)).await?.holds(&data[PART - 3..=2 * PART + 3]);

    moves.open();
    node.flush().await?;
    site.direct.get("data/k").await?.holds(&data).has("etag", &etag).lacks(POINTER_HEADER);
    assert_eq!(site.far.object("data/k").unwrap().part_sizes, [PART, PART, 77]);
    site.until_clean(&node).await
}

on_both_stages!(
    checksums_are_verified_and_reach_the_origin,
    conditions_are_held_against_the_real_object,
    a_caller_who_may_not_write_leaves_nothing_behind,
    of_two_nodes_that_create_a_key_one_wins,
    a_move_never_undoes_a_later_call,
);

async fn checksums_are_verified_and_reach_the_origin(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    let (data, other) = (pattern(1, SLOW), pattern(2, SLOW));
    let bad = || via.put("data/bad", data.clone());
    bad().header("content-md5", content_md5(&other)).await?.is_error(400, "BadDigest");
    bad().payload_hash(&wire::sha256(&other)).await?.is(400);
    for algorithm in Algorithm::ALL {
        let (header, path) = (algorithm.header(), format!("data/{}", algorithm.name()));
        let framing = Framing::UnsignedWithTrailer(algorithm);
        bad().header(&header, algorithm.of(&other)).await?.is_error(400, "BadDigest");
        via.send(chunked_claiming(bad(), framing, &data, &other)?).await?.is_error(400, "BadDigest");

        let checksum = algorithm.of(&data);
        via.put(&path, data.clone()).header(&header, &checksum).await?.is(200).has(&header, &checksum);
        via.send(chunked(via.put(&format!("{path}-trailer"), ""), framing, &data)?).await?.has(&header, &checksum);
        via.get(&path).header("x-amz-checksum-mode", "ENABLED").await?.source("staged").has(&header, &checksum);
    }
    assert_eq!(node.metric("nearside_staged_writes_total", &[]).await?, 10.0);
    node.flush().await?;
    for (algorithm, end) in Algorithm::ALL.into_iter().flat_map(|algorithm| [(algorithm, ""), (algorithm, "-trailer")])
    {
        let moved =
            site.direct.get(&format!("data/{}{end}", algorithm.name())).header("x-amz-checksum-mode", "ENABLED");
        moved.await?.holds(&data).has(&algorithm.header(), &algorithm.of(&data)).lacks("content-encoding");
    }
    assert!(site.far.object("data/bad").is_none());
    site.until_clean(&node).await
}

#[tokio::test]
async fn uploads_in_flight_together_get_their_own_md5s_with_and_without_direct_io() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    let _moves = site.hold_moves();
    for is_refused in [0, 1] {
        node.set("direct_io_refused", is_refused).await?;
        let sizes = [MIB, MIB + 1, MIB + 4096, 2 * MIB - 1, 2 * MIB, 2 * MIB + 55, 2 * MIB + 56, 5 * MIB + 64];
        let uploads = sizes.into_iter().zip(1..).map(async |(size, seed)| {
            let (path, data) = (format!("data/{is_refused}-{size}"), pattern(seed, size));
            let put = |md5| via.put(&path, data.clone()).header("content-md5", md5);
            put(content_md5(&data[1..])).await?.is_error(400, "BadDigest");
            put(content_md5(&data)).await?.is(200).has("etag", &etag_of(&data));
            via.get(&path).await?.holds(&data).source("staged");
            anyhow::Ok(())
        });
        futures_util::future::try_join_all(uploads).await?;
    }
    assert_eq!(site.staged(&node).iter().filter(|name| name.starts_with("data/")).count(), 16);
    Ok(())
}

async fn conditions_are_held_against_the_real_object(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    let [first, second, third] = [1, 2, 3].map(|seed| pattern(seed, SLOW));
    let put = |data: &Bytes, condition: &str, value: &str| via.put("data/k", data.clone()).header(condition, value);
    put(&first, "if-match", &etag_of(&first)).await?.is_error(404, "NoSuchKey");
    put(&first, "if-none-match", "*").await?.is(200);
    put(&second, "if-none-match", "*").await?.is_error(412, "PreconditionFailed");
    put(&second, "if-match", &etag_of(&third)).await?.is_error(412, "PreconditionFailed");
    put(&second, "if-match", &etag_of(&first)).await?.is(200);
    via.get("data/k").await?.holds(&second).source("staged");
    via.delete("data/k").header("if-match", etag_of(&first)).await?.is(412);
    put(&"small".into(), "if-match", &etag_of(&second)).await?.is(200);
    assert_eq!(site.far.data("data/k"), Some("small".into()));

    let pending = put_new(&via, "data/k").await?;
    via.delete("data/k").header("if-match", etag_of(&pending)).await?.is(204);
    // A streamed body cannot be sent twice, so this one waits for the move.
    let (pending, large) = (put_new(&via, "data/k").await?, pattern(4, MIB));
    put(&large, "if-match", &etag_of(&pending)).header("x-amz-unheard-of", 1).await?.is(200);
    assert_eq!(site.far.data("data/k"), Some(large));
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_condition_is_sent_again_if_the_move_wins_the_race() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let (pending, gate) = (put_new(&via, "data/k").await?, Gate::default());
    let of_pointer = site.far.object("data/k").unwrap().etag;
    site.far.fail(1, Fault::HoldRequest(gate.clone()), move |request| {
        request.method == "DELETE" && request.header("if-match") == Some(&of_pointer)
    });
    let delete = begin(via.delete("data/k").header("if-match", etag_of(&pending)));
    until_held(&gate).await?;
    node.flush().await?;
    gate.open();
    delete.await??.is(204);
    assert!(site.far.object("data/k").is_none());
    Ok(())
}

async fn a_caller_who_may_not_write_leaves_nothing_behind(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let bob = node.client("bob");
    site.far.set_user(User::new(&keys("bob")).allow(&[Action::Read, Action::List], ""));
    site.near.reset_counts();
    bob.put("data/k", pattern(1, SLOW)).await?.is_error(403, "AccessDenied");
    bob.post("data/k", "").query("uploads", "").await?.is_error(403, "AccessDenied");
    node.anonymous().put("data/k", pattern(1, SLOW)).await?.is_error(403, "AccessDenied");
    assert!(site.near.requests().iter().all(|request| request.method != "PUT"));
    assert_eq!(site.staged(&node), [""; 0]);

    let upload = Upload::of(&via, "data/k", pattern(1, SLOW)).await?;
    for stranger in [upload.by(&bob, "data/k"), upload.by(&node.anonymous(), "data/k")] {
        stranger.part(2).body("x").await?.is_error(403, "AccessDenied");
        stranger.complete().await?.is_error(403, "AccessDenied");
        stranger.request(http::Method::GET).await?.is_error(403, "AccessDenied");
        stranger.request(http::Method::DELETE).await?.is_error(403, "AccessDenied");
    }
    upload.request(http::Method::DELETE).await?.is(204);

    // The right is taken away between the Create and the Complete.
    site.far.set_user(User::admin(&keys("bob")));
    let upload = Upload::of(&bob, "data/k", pattern(1, SLOW)).await?;
    site.far.set_user(User::new(&keys("bob")));
    upload.complete().await?.is_error(403, "AccessDenied");
    upload.by(&via, "data/k").request(http::Method::DELETE).await?.is(204);
    assert_eq!(site.far.keys("data"), [""; 0]);
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_caller_who_may_only_write_is_staged_and_cannot_read() -> Result<()> {
    let (site, node, _) = slow_staging(Stage::Bucket).await?;
    site.far.set_user(User::new(&keys("bob")).allow(&[Action::Write], ""));
    let bob = node.client("bob");
    let data = put_new(&bob, "data/k").await?;
    assert!(site.is_pointer("data/k"));
    node.client("admin").get("data/k").await?.holds(&data);
    for caller in [bob, node.anonymous()] {
        caller.head("data/k").await?.is(403);
        caller.get("data/k").await?.is_error(403, "AccessDenied");
        caller.get("data/k").range("1000-").await?.is_error(403, "AccessDenied");
        caller.get("data/k").query("response-content-type", "a/b").await?.is_error(403, "AccessDenied");
        copy(&caller, "data/k", "data/copy").await?.is_error(403, "AccessDenied");
    }
    site.far.remove_user("bob");
    node.flush().await?;
    assert_eq!(site.far.data("data/k"), Some(data));
    Ok(())
}

async fn of_two_nodes_that_create_a_key_one_wins(stage: Stage) -> Result<()> {
    let (site, one, _) = staging(stage).await?;
    let nodes = [one, site.node().await?];
    for round in 0..4 {
        let (path, gate) = (format!("data/{round}"), Gate::default());
        let data = [0, 1].map(|seed| pattern(2 * round + seed, SLOW));
        let mut writes = Vec::new();
        site.far.fail(2, Fault::HoldRequest(gate.clone()), is_commit);
        for (via, data) in nodes.iter().map(|node| node.client("admin")).zip(data.clone()) {
            let write = if round < 2 { via.put(&path, data) } else { Upload::of(&via, &path, data).await?.complete() };
            writes.push(begin(write.header("if-none-match", "*")));
        }
        until("both commits are at the origin", async || Ok(gate.arrivals() == 2)).await?;
        gate.open();
        let statuses = [writes.remove(0).await??.status, writes.remove(0).await??.status];
        assert!(matches!(statuses, [200, 412] | [412, 200]), "{statuses:?}");
        site.until_moved(&path, &data[usize::from(statuses[1] == 200)]).await?;
    }
    Ok(())
}

async fn a_move_never_undoes_a_later_call(stage: Stage) -> Result<()> {
    let (site, mut node, via) = staging(stage).await?;
    let moves = site.hold_moves();
    for path in ["data/deleted", "data/deleted-directly", "data/replaced", "data/replaced-directly"] {
        put_new(&via, path).await?;
    }
    Upload::of(&via, "data/parts", pattern(1, SLOW)).await?.complete().await?.is(200);
    until("every move is held", async || Ok(moves.arrivals() == 5)).await?;
    via.delete("data/deleted").await?.is(204);
    site.direct.delete("data/deleted-directly").await?.is(204);
    site.direct.delete("data/parts").await?.is(204);
    let later = [put_new(&via, "data/replaced").await?, put_new(&site.direct, "data/replaced-directly").await?];
    via.get("data/deleted").await?.is_error(404, "NoSuchKey");

    moves.open();
    node.restart().await?;
    node.until_staging().await?;
    node.flush().await?;
    assert_eq!(site.far.keys("data"), ["data/replaced", "data/replaced-directly"].map(|path| &path[5..]));
    assert_eq!(["data/replaced", "data/replaced-directly"].map(|path| site.far.data(path)), later.map(Some));
    Ok(())
}

#[tokio::test]
async fn reads_of_twice_the_cache_size_evict_no_pending_write() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let mut setup = site.setup("")?;
    setup.cache_size = "32MiB";
    let node = setup.start().await?;
    let (via, moves) = (node.client("admin"), site.hold_moves());
    let (data, other) = (put_new(&via, "data/k").await?, Object::new(pattern(1, BLOCK)));
    for path in (0..8).map(|index| format!("data/other-{index}")) {
        site.far.put_object(&path, other.clone());
        via.get(&path).await?.holds(&other.data);
    }
    via.get("data/k").await?.holds(&data).source("staged");
    moves.open();
    site.until_moved("data/k", &data).await
}

#[tokio::test]
async fn what_cannot_be_staged_goes_through_with_its_reason() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("[staging]\nsize = \"1MiB\"").await?;
    site.far.set_user(User::default().allow(&[Action::Write], ""));
    let (via, data, large) = (node.client("admin"), pattern(1, SLOW), pattern(2, 2 * MIB));
    let put = |path: &str| via.put(path, data.clone());
    let (small, padding) = (data.slice(..MIN_STAGED - 1), "x".repeat(1900));
    site.far.put("data/old", "old");
    let cases = [
        ("size", "data/a", via.put("data/a", small.clone()), &small),
        ("unsigned", "data/b", node.anonymous().put("data/b", data.clone()), &data),
        ("encryption", "data/c", with_customer_key(put("data/c"), &[7; 32]), &data),
        ("encryption", "data/d", put("data/d").header("x-amz-server-side-encryption", "aws:kms"), &data),
        ("header", "data/e", put("data/e").header("x-amz-object-lock-legal-hold", "ON"), &data),
        ("header", "data/f", put("data/f").header("x-amz-unheard-of", 1), &data),
        ("header", "data/g", put("data/g").header("x-amz-storage-class", "GLACIER"), &data),
        ("no_room_for_pointer", "data/h", put("data/h").header("x-amz-meta-padding", padding), &data),
        ("key", "data/i//j", put("data/i//j"), &data),
        ("overwrite", "data/old", put("data/old"), &data),
        ("full", "data/k", via.put("data/k", large.clone()), &large),
    ];
    for (reason, path, request, data) in cases {
        let before = node.written_through(reason).await?;
        request.await?.is(200);
        assert!(site.far.data(path).as_ref() == Some(data), "{path}");
        assert_eq!(node.written_through(reason).await?, before + 1.0, "{path}");
    }
    assert_eq!(site.count(is_commit), 0);

    // A policy may forbid what only the pointer has, such as its storage class.
    site.far.fail(1, Fault::Error(403, "AccessDenied"), is_commit);
    put("data/l").await?.is(200).has("etag", &etag_of(&data));
    assert_eq!((site.far.data("data/l"), node.written_through("refused").await?), (Some(data.clone()), 1.0));

    // The key comes to be while the body is being staged.
    let gate = Gate::default();
    site.far.fail(1, Fault::HoldRequest(gate.clone()), is_commit);
    let racing = begin(put("data/m"));
    until_held(&gate).await?;
    site.far.put("data/m", "first");
    gate.open();
    racing.await??.is(200);
    assert_eq!((site.far.data("data/m"), node.written_through("overwrite").await?), (Some(data.clone()), 2.0));
    assert_eq!(node.metric("nearside_staged_writes_total", &[]).await?, 0.0);
    site.until_clean(&node).await
}

#[tokio::test]
async fn the_name_of_the_pointers_header_is_reserved() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/source", 10);
    let requests = [
        rig.via.put("data/k", "x").header(POINTER_HEADER, "v=1"),
        rig.via.put("data/k", "x").query("X-Amz-Meta-Nearside-Pending", "v=1"),
        rig.via.post("data/k", "").query("uploads", "").header(POINTER_HEADER, "v=1"),
        copy(&rig.via, "data/source", "data/k").header(POINTER_HEADER, "v=1"),
    ];
    for request in requests {
        rig.via.send(request.build()?).await?.is_error(400, "InvalidArgument");
    }
    let field = |name, rest| format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"{rest}\r\n");
    let form = [field("key", "\r\n\r\nk"), field(POINTER_HEADER, "\r\n\r\nv=1"), field("file", "\r\n\r\nx")].concat();
    let form = rig.node.anonymous().post("data", form + "--b--\r\n");
    form.header("content-type", "multipart/form-data; boundary=b").await?.is_error(400, "InvalidArgument");
    assert_eq!(rig.store.keys("data"), ["source"]);
    Ok(())
}

#[tokio::test]
async fn moves_keep_to_the_cap_until_someone_waits() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("[staging]\nbandwidth = \"512KiB/s\"").await?;
    let (via, data, began) = (node.client("admin"), pattern(1, 512 * KIB), std::time::Instant::now());
    via.put("data/k", data.clone()).await?.is(200);
    site.until_moved("data/k", &data).await?;
    assert!(began.elapsed().as_secs_f64() > 0.9);

    let node = site.slow_node().await?;
    let via = node.client("admin");
    // More than there are places for moves, so the last one is still in the queue.
    for index in 0..20 {
        put_new(&via, &format!("data/queued-{index}")).await?;
    }
    let data = put_new(&via, "data/last").await?;
    via.delete("data/last").query("tagging", "").await?.ok()?;
    assert_eq!(site.far.data("data/last"), Some(data));
    node.until_status("pending_writes", 20).await
}

#[tokio::test]
async fn a_delete_breaks_off_a_move_that_is_just_beginning() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Bucket).await?;
    let gate = Gate::default();
    site.far.fail(1, Fault::HoldReply(gate.clone()), on("HEAD", "data/k"));
    put_new(&via, "data/k").await?;
    until_held(&gate).await?;
    via.delete("data/k").await?.is(204);
    gate.open();
    site.until_clean(&node).await
}

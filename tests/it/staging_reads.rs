//! What readers and other calls see of a write that has not moved yet.

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(a_pending_write_reads_as_the_object_will, other_calls_wait_for_the_move);

/// A node with each kind of pointer: one that the origin refuses to read out, and one that it does not.
async fn guarded_and_not(site: &Site) -> Result<[Node; 2]> {
    let unguarded = "guard = \"none\"\nstage_overwrites = true\n[staging]\nbandwidth = \"100B/s\"";
    Ok([site.slow_node().await?, site.node_with(unguarded).await?])
}

/// With a bucket stage the reader is a second node.
async fn a_pending_write_reads_as_the_object_will(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let (second, data) = (site.node().await?, pattern(1, MIB + 100));
    let put = |client: &Client, path| {
        let put = client.put(path, data.clone()).header("content-type", "a/b").header("x-amz-meta-step", 7);
        put.header("x-amz-tagging", "run=a").header("x-amz-storage-class", "STANDARD_IA")
    };
    let etag = put(&site.direct, "data/twin").await?.etag();
    let (past, future) = ("Sat, 01 Jan 2000 00:00:00 GMT", "Fri, 01 Jan 2100 00:00:00 GMT");
    let headers = [
        ("range", "bytes=0-9"),
        ("range", "bytes=600-700"),
        ("range", "bytes=1048570-"),
        ("range", "bytes=-5"),
        ("range", "bytes=9000000-"),
        ("if-match", &etag),
        ("if-match", "\"other\""),
        ("if-none-match", &etag),
        ("if-none-match", "\"other\""),
        ("if-modified-since", past),
        ("if-modified-since", future),
        ("if-unmodified-since", past),
        ("cache-control", "no-cache"),
    ];
    for writer in guarded_and_not(&site).await? {
        let via = if stage == Stage::Bucket { second.client("admin") } else { writer.client("admin") };
        put(&writer.client("admin"), "data/k").await?.is(200);
        for method in [http::Method::GET, http::Method::HEAD] {
            for ((name, value), is_bypass) in headers.iter().flat_map(|header| [(header, false), (header, true)]) {
                let ask = |client: &Client, path| {
                    let request = client.request(method.clone(), path).header(name, value);
                    if is_bypass { request.query("response-content-type", "c/d") } else { request }
                };
                let (got, wanted) = (ask(&via, "data/k").await?, ask(&site.direct, "data/twin").await?);
                let case = format!("{method} {name}: {value}, bypass: {is_bypass}");
                assert_eq!((got.status, got.header(POINTER_HEADER)), (wanted.status, None), "{case}");
                if wanted.status < 400 {
                    assert!(got.body == wanted.body && got.etag() == etag, "{case}");
                }
                let compared = ["content-length", "content-range", "content-type", "x-amz-meta-step"];
                for name in compared.iter().chain(&["x-amz-storage-class"]).filter(|_| wanted.status < 300) {
                    assert_eq!(got.header(name), wanted.header(name), "{name} of {case}");
                }
            }
        }
        assert!(site.is_pointer("data/k"));
        site.far.remove("data/k");
    }
    Ok(())
}

#[tokio::test]
async fn an_error_about_a_pointer_that_is_deleted_meanwhile_is_not_passed_on() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    for node in guarded_and_not(&site).await? {
        let via = node.client("admin");
        // The origin gives 403 for a guarded pointer, and else 416 and 412.
        for (name, value) in [("range", "bytes=5000-5001"), ("if-match", &etag_of(&pattern(1, SLOW)))] {
            via.put("data/k", pattern(1, SLOW)).await?.is(200);
            let gate = Gate::default();
            site.far.fail(1, Fault::HoldReply(gate.clone()), on("GET", "data/k"));
            let read = begin(via.get("data/k").header(name, value).header("cache-control", "no-store"));
            until_held(&gate).await?;
            site.far.remove("data/k");
            gate.open();
            read.await??.is_error(404, "NoSuchKey");
        }
    }
    Ok(())
}

#[tokio::test]
async fn listings_show_the_real_size_etag_and_class_on_any_node() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let other = site.setup_without_rule()?.start().await?;
    let (lookalike, data) = (pattern(1, POINTER_BYTES), pattern(2, SLOW));
    site.far.put("data/a", lookalike.clone());
    via.put("data/b +&<é", data.clone()).await?.is(200);
    via.put("data/c", data.clone()).header("x-amz-storage-class", "STANDARD_IA").await?.is(200);
    assert!(site.is_pointer("data/b +&<é"));
    site.far.set_user(User::new(&keys("bob")).allow(&[Action::List], ""));
    let clients = [via, other.client("admin"), node.client("bob")];
    for (client, query) in clients.iter().flat_map(|client| {
        ["", "?list-type=2", "?list-type=2&encoding-type=url", "?prefix=&delimiter=%2F", "?versions="]
            .map(|query| (client, query))
    }) {
        let listing = client.raw(http::Method::GET, &format!("/data{query}")).await?.ok()?;
        assert_eq!(listing.elements("Size"), [POINTER_BYTES, SLOW, SLOW].map(|size| size.to_string()), "{query}");
        assert_eq!(listing.elements("ETag"), [&lookalike, &data, &data].map(etag_of), "{query}");
        assert_eq!(listing.elements("StorageClass"), ["STANDARD", "STANDARD", "STANDARD_IA"], "{query}");
    }
    other.client("admin").get("data/a").await?.holds(&lookalike);
    Ok(())
}

async fn other_calls_wait_for_the_move(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    for node in guarded_and_not(&site).await? {
        let via = node.client("admin");
        let data = put_new(&via, "data/k").await?;
        // Only the origin can give a copy another kind of checksum.
        let copying = copy(&via, "data/k", "data/copy").header("x-amz-checksum-algorithm", "SHA256");
        copying.header("x-amz-copy-source-if-match", etag_of(&data)).await?.is(200);
        assert_eq!(site.far.data("data/copy"), Some(data));

        let data = put_new(&via, "data/k").await?;
        let tags = "<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>";
        via.put("data/k", tags).query("tagging", "").await?.is(200);
        site.direct.get("data/k").await?.holds(&data).has("x-amz-tagging-count", "1");

        put_new(&via, "data/k").await?;
        let attributes = via.get("data/k").query("attributes", "").header("x-amz-object-attributes", "ObjectSize");
        assert_eq!(attributes.await?.element("ObjectSize")?, SLOW.to_string());

        let data = put_new(&via, "data/k").await?;
        via.put("data/renamed", "").query("renameObject", "").header("x-amz-rename-source", "data/k").await?.is(200);
        assert_eq!(site.far.data("data/renamed"), Some(data));

        let data = put_new(&via, "data/k").await?;
        via.get("data/k").query("partNumber", 1).await?.holds(&data);
        let data = put_new(&via, "data/k").await?;
        via.get("data/k").range("700-").header("if-range", etag_of(&data)).await?.holds(&data[700..]);

        put_new(&via, "data/k").await?;
        delete_objects(&via, "data", &["k"]).await?.is(200);
        site.until_clean(&node).await?;
        assert!(site.far.object("data/k").is_none());
    }
    Ok(())
}

#[tokio::test]
async fn a_pending_write_hides_the_version_in_the_cache() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Bucket).await?;
    let second = site.node().await?;
    let (old, reader) = (put_new(&site.direct, "data/k").await?, second.client("admin"));
    reader.get("data/k").await?.holds(&old);
    second.settle().await?;
    let new = put_new(&via, "data/k").await?;
    reader.get("data/k").await?.holds(&new).source("staged");
    node.flush().await?;
    reader.get("data/k").await?.holds(&new);
    node.settle().await?;
    site.until_clean(&node).await?;
    via.get("data/k").await?.holds(&new).source("hit");
    Ok(())
}

#[tokio::test]
async fn a_reader_goes_on_from_the_origin_when_the_stage_frees_the_write() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Bucket).await?;
    let (data, gate) = (pattern(1, PART + 100), Gate::default());
    upload_in_parts(&via, "data/k", &data).await?.complete().await?.is(200);
    let reads_first_part = |request: &Logged| request.header("range").is_some() && request.path.contains(".00001.");
    let part = site.staged(&node).into_iter().find(|name| name.starts_with("data/") && name.contains(".00001."));
    let part = part.context("no part")?;
    let is_moving =
        || site.near.requests().iter().any(|request| reads_first_part(request) && request.path.ends_with(&part));
    until("the move has begun to read", async || Ok(is_moving())).await?;
    let second = site.node().await?;
    site.near.fail(1, Fault::HoldBody(2 * MIB, gate.clone()), reads_first_part);
    let read = begin(second.client("admin").get("data/k"));
    until_held(&gate).await?;
    node.flush().await?;
    site.until_clean(&node).await?;
    gate.open();
    read.await??.holds(&data).source("staged");
    Ok(())
}

#[tokio::test]
async fn a_node_that_cannot_reach_the_stage_waits_for_the_move_and_then_says_why() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let other = site.setup_without_rule()?.start().await?;
    let data = put_new(&via, "data/moves/k").await?;
    put_new(&via, "data/stays").await?;
    site.far.reset_counts();
    let [moves, stays] = ["data/moves/k", "data/stays"].map(|path| begin(other.client("admin").get(path)));
    until("the reader waits", async || Ok(site.count(on("HEAD", "data/moves/k")) > 2)).await?;
    node.admin().post("flush", "").query("prefix", "s3://data/moves/").await?.is(200);
    moves.await??.holds(&data);
    let refusal = stays.await??;
    assert!(refusal.is(503).text().contains("does not know the stage disk:"), "{}", refusal.text());
    Ok(())
}

#[tokio::test]
async fn a_pointer_that_a_direct_client_renames_names_its_key_and_its_data_is_kept_for_a_day() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("guard = \"none\"").await?;
    let (via, moves) = (node.client("admin"), site.hold_moves());
    put_new(&via, "data/first").await?;
    copy(&site.direct, "data/first", "data/second").await?.is(200);
    site.direct.delete("data/first").await?.is(204);
    moves.open();
    node.until_status("kept_writes", 1).await?;
    let names_the_first = async || {
        for call in [via.get("data/second"), via.get("data/second").range("0-9"), copy(&via, "data/second", "data/c")] {
            let refusal = call.await?;
            assert!(refusal.is(500).text().contains("data/first"), "{}", refusal.text());
        }
        anyhow::Ok(())
    };
    names_the_first().await?;
    site.set_clocks(&node, 23 * 3600).await?;
    node.try_flush().await?;
    site.only(&node, "data/");
    site.set_clocks(&node, 25 * 3600).await?;
    site.until_clean(&node).await?;
    names_the_first().await?;
    via.delete("data/second").await?.is(204);
    Ok(())
}

#[tokio::test]
async fn a_copy_whose_source_is_staged_anew_under_it_copies_the_new_object() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    for node in guarded_and_not(&site).await? {
        let (via, gate) = (node.client("admin"), Gate::default());
        site.far.put("data/k", "old");
        site.far.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/copy"));
        let copying = begin(copy(&via, "data/k", "data/copy"));
        until_held(&gate).await?;
        let data = put_new(&via, "data/k").await?;
        gate.open();
        copying.await??.is(200);
        assert_eq!(site.far.data("data/copy"), Some(data));
    }
    Ok(())
}

#[tokio::test]
async fn a_listing_never_shows_a_pointer_that_was_replaced_while_it_was_made() -> Result<()> {
    let (site, _node, via) = slow_staging(Stage::Disk).await?;
    let (gate, same_size) = (Gate::default(), pattern(1, POINTER_BYTES));
    for path in ["data/a", "data/b", "data/c"] {
        put_new(&via, path).await?;
    }
    site.far.fail(1, Fault::HoldReply(gate.clone()), on("GET", "data"));
    let listing = begin(via.get("data").query("list-type", 2));
    until_held(&gate).await?;
    let etags = [site.far.put("data/a", "short"), site.far.put("data/b", same_size)];
    site.far.remove("data/c");
    gate.open();
    let listing = listing.await??;
    assert_eq!(listing.elements("ETag"), etags);
    assert_eq!(listing.elements("StorageClass"), ["STANDARD"; 2]);
    Ok(())
}

#[tokio::test]
async fn a_copy_works_on_a_store_that_refuses_a_multipart_etag_as_its_condition() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    site.far.fail_always(Fault::Error(412, "PreconditionFailed"), |request| {
        request.header("x-amz-copy-source-if-match").is_some_and(|etag| etag.contains('-'))
    });
    let data = pattern(1, SLOW);
    Upload::of(&via, "data/k", data.clone()).await?.complete().await?.is(200);
    node.flush().await?;
    copy(&via, "data/k", "data/copy").await?.is(200);
    assert_eq!(site.far.data("data/copy"), Some(data));
    copy(&via, "data/k", "data/copy").header("if-none-match", "*").await?.is(412);
    Ok(())
}

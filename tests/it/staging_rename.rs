//! Copies from a pending write, which are made in the stage, and calls that must wait for a move.

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(a_rename_crosses_the_link_once, a_copy_by_parts_needs_no_move);

fn is_copy(request: &Logged) -> bool {
    request.header("x-amz-copy-source").is_some() && !is_probe(request)
}

async fn a_rename_crosses_the_link_once(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let (nodes, _ports) = site.cluster(3, "[staging]\nbandwidth = \"100B/s\"").await?;
    let (via, data) = (nodes[0].client("admin"), pattern(1, PART + 9));
    let headers = [("content-type", "a/b"), ("x-amz-meta-step", "2"), ("x-amz-tagging", "t=1")];
    let mut upload = Upload::with_headers(&via, "data/x.tmp", &headers).await?;
    upload.add(1, data.slice(..PART)).await?;
    upload.add(2, data.slice(PART..)).await?;
    upload.complete().await?.is(200);
    site.far.put("data/x", "the checkpoint before");

    // Through other nodes than the one that moves the temporary key.
    let etag = copy(&nodes[1].client("admin"), "data/x.tmp", "data/x").await?.is(200).element("ETag")?;
    nodes[2].client("admin").delete("data/x.tmp").await?.is(204);
    assert!(site.is_pointer("data/x"));
    let records = || site.staged(&nodes[0]).iter().filter(|name| name.starts_with("writes/")).count();
    until("the temporary key is freed", async || Ok(records() == 1)).await?;
    via.get("data/x").await?.holds(&data).has("etag", &etag).has("x-amz-meta-step", "2").source("staged");
    nodes[2].flush().await?;
    let object = site.direct.get("data/x").await?;
    object.holds(&data).has("etag", &etag).has("content-type", "a/b").has("x-amz-tagging-count", "1");
    let is_sent = |request: &Logged| is_move(request) && request.status == Some(200);
    assert_eq!((site.count(is_sent), site.count(is_copy), site.far.data("data/x.tmp")), (2, 0, None));
    for node in &nodes {
        site.until_clean(node).await?;
    }
    Ok(())
}

async fn a_copy_by_parts_needs_no_move(stage: Stage) -> Result<()> {
    let (site, node, via) = slow_staging(stage).await?;
    let data = pattern(2, 2 * PART + 100);
    upload_in_parts(&via, "data/from", &data).await?.complete().await?.is(200);
    let mut upload = Upload::with_headers(&via, "data/to", &[]).await?;
    // The first is a part of the source, and the second lies across two.
    for (number, range) in [(1, 0..PART), (2, PART..data.len())] {
        let part = upload.part(number).header("x-amz-copy-source", "data/from");
        let part = part.header("x-amz-copy-source-range", format!("bytes={}-{}", range.start, range.end - 1));
        let etag = part.await?.is(200).element("ETag")?;
        assert_eq!(etag, etag_of(&data.slice(range)));
        upload.list(number, &etag);
    }
    let etag = upload.complete().await?.is(200).element("ETag")?;
    assert!(site.is_pointer("data/from") && site.is_pointer("data/to"));
    via.delete("data/from").await?.is(204);
    node.flush().await?;
    site.direct.get("data/to").await?.holds(&data).has("etag", &etag);
    assert_eq!(site.count(is_copy), 0);
    site.until_clean(&node).await
}

#[tokio::test]
async fn a_copy_needs_the_right_to_both_keys_and_follows_its_headers() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let data = pattern(3, SLOW);
    via.put("data/from/k", data.clone()).header("x-amz-meta-a", "1").header("x-amz-tagging", "t=1").await?.is(200);
    assert_eq!(via.get("data/from/k").query("tagging", "").await?.elements("Key"), ["t"]);
    let replace = copy(&via, "data/from/k", "data/replaced").header("x-amz-metadata-directive", "REPLACE");
    let replace = replace.header("x-amz-tagging-directive", "REPLACE").header("x-amz-meta-b", "2");
    replace.header("x-amz-copy-source-if-match", etag_of(&data)).await?.is(200);
    let replaced = via.get("data/replaced").await?;
    replaced.holds(&data).source("staged").has("x-amz-meta-b", "2").lacks("x-amz-meta-a").lacks("x-amz-tagging-count");
    copy(&via, "data/from/k", "data/no").header("x-amz-copy-source-if-match", "\"0\"").await?.is(412);
    copy(&via, "data/from/k", "data/replaced").header("if-none-match", "*").await?.is(412);
    assert!(site.is_pointer("data/from/k"));

    site.far.set_user(User::new(&keys("alice")).allow(Action::ALL, "data/to/"));
    site.far.set_user(User::new(&keys("bob")).allow(Action::ALL, "data/from/"));
    let upload = Upload::create(&node.client("alice"), "data/to/k").await?;
    upload.part(1).header("x-amz-copy-source", "data/from/k").await?.is_error(403, "AccessDenied");
    for user in ["alice", "bob"] {
        put_new(&via, "data/from/k").await?;
        copy(&node.client(user), "data/from/k", "data/to/k").await?.is_error(403, "AccessDenied");
    }
    assert_eq!(site.far.keys("data"), ["from/k", "replaced"]);
    Ok(())
}

#[tokio::test]
async fn a_copy_that_must_wait_keeps_its_client_and_leaves_the_origin_alone() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("[[rule]]\nprefix = \"data/plain/\"").await?;
    node.set("move_wait_ms", 1000).await?;
    let (gate, via) = (site.hold_moves(), node.client("admin"));
    let data = put_new(&via, "data/k").await?;
    until_held(&gate).await?;
    site.far.reset_counts();
    let mut connection = via.connect().await?;
    let reply = connection.begin(copy(&via, "data/k", "data/plain/k").build()?).await?;
    assert_eq!(reply.status(), 200);
    // A call whose status must come first cannot be kept waiting for so long.
    via.get("data/k").query("acl", "").await?.is(503);
    assert!(site.far.requests().len() <= 6, "{:?}", site.far.requests());
    gate.open();
    assert_eq!(Reply::collect(reply).await?.element("ETag")?, etag_of(&data));
    assert_eq!(site.far.data("data/plain/k"), Some(data));
    Ok(())
}

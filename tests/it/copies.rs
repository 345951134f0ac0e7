//! Looking for pointers changes no answer, also where the origin reads a name in its own way.

use crate::support::staging::*;
use crate::support::*;

const SOURCE_IF_MATCH: &str = "x-amz-copy-source-if-match";

fn copy_as_written(client: &Client, source: &str) -> Request {
    client.put("data/copy", "").header("x-amz-copy-source", source)
}

#[tokio::test]
async fn the_origin_decides_what_a_source_names() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.behave(|store| store.reads_plus_as_space = true);
    rig.store.put("data/p q", "with a space");
    let upload = Upload::create(&rig.via, "data/parts").await?;
    for has_twin in [false, true] {
        if has_twin {
            rig.store.put("data/p+q", "with a plus");
        }
        copy_as_written(&rig.via, "data/p+q").await?.is(200);
        rig.direct.get("data/copy").await?.holds("with a space");
        let part = upload.part(1).header("x-amz-copy-source", "data/p+q").await?;
        assert_eq!(part.is(200).element("ETag")?, etag_of(&"with a space".into()));
        copy_as_written(&rig.via, "data/p+q").header("if-none-match", "*").await?.is(412);
    }
    copy_as_written(&rig.via, "data/not+there").await?.is_error(404, "NoSuchKey");
    Ok(())
}

#[tokio::test]
async fn a_pointer_is_not_copied_under_another_spelling() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    site.far.behave(|store| store.reads_plus_as_space = true);
    let node = site.node_with("guard = \"none\"\nstage_overwrites = true\n[staging]\nbandwidth = \"100B/s\"").await?;
    let via = node.client("admin");
    site.far.put("data/p+q", "another object");
    let data = put_new(&via, "data/p q").await?;
    copy_as_written(&via, "data/p+q").header(SOURCE_IF_MATCH, "*").await?.is(200);
    assert!(site.far.data("data/copy") == Some(data));

    // A pointer that arrives after the look, while the copy with the right ETag is on its way.
    let (gate, etag) = (Gate::default(), site.direct.head("data/p q").await?.etag());
    site.far.fail(1, Fault::HoldRequest(gate.clone()), move |request| request.header(SOURCE_IF_MATCH) == Some(&etag));
    let copying = begin(copy_as_written(&via, "data/p+q"));
    until_held(&gate).await?;
    let data = put_new(&via, "data/p q").await?;
    gate.open();
    copying.await??.is(200);
    assert!(site.far.data("data/copy") == Some(data));
    Ok(())
}

#[tokio::test]
async fn a_copy_works_on_a_store_without_conditions_on_the_source() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.fail_always(Fault::Error(501, "NotImplemented"), |request| request.header(SOURCE_IF_MATCH).is_some());
    let data = rig.put("data/k", 100);
    let part = Upload::create(&rig.via, "data/parts").await?.part(1).header("x-amz-copy-source", "data/k");
    assert_eq!(part.clone().await?.is(200).element("ETag")?, etag_of(&data));
    part.header(SOURCE_IF_MATCH, etag_of(&data)).await?.is_error(501, "NotImplemented");
    Ok(())
}

#[tokio::test]
async fn a_copy_that_fails_its_own_condition_is_sent_once() -> Result<()> {
    let rig = Rig::start().await?;
    let etag = rig.store.put("data/k", "body");
    copy(&rig.via, "data/k", "data/copy").header("x-amz-copy-source-if-none-match", etag).await?.is(412);
    assert_eq!(rig.count(on("PUT", "data/copy")), 1);
    Ok(())
}

#[tokio::test]
async fn a_rename_takes_no_folder_for_a_bucket() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/run/k", 100);
    rig.store.fail_always(Fault::Error(500, "InternalError"), on("HEAD", "run/k"));
    rig.via.put("data/renamed", "").query("renameObject", "").header("x-amz-rename-source", "run/k").await?.is(200);
    assert_eq!(rig.store.data("data/renamed"), Some(data));
    Ok(())
}

#[tokio::test]
async fn a_listing_keeps_an_object_that_its_listed_name_does_not_find() -> Result<()> {
    let rig = Rig::start().await?;
    let etag = rig.store.put("data/k", pattern(1, POINTER_BYTES));
    rig.store.fail_always(Fault::Error(404, "NoSuchKey"), on("HEAD", "data/k"));
    assert_eq!(rig.via.get("data").query("list-type", 2).await?.elements("ETag"), [etag]);
    Ok(())
}

#[tokio::test]
async fn a_listing_drops_what_may_have_been_a_pointer_and_is_gone() -> Result<()> {
    let rig = Rig::start().await?;
    rig.store.put("data/k", pattern(1, POINTER_BYTES));
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("HEAD", "data/k"));
    let listing = begin(rig.via.get("data").query("list-type", 2));
    until_held(&gate).await?;
    rig.store.remove("data/k");
    gate.open();
    assert_eq!(listing.await??.is(200).elements("Key"), Vec::<String>::new());
    Ok(())
}

#[tokio::test]
async fn a_key_that_a_store_may_list_under_another_name_is_not_staged() -> Result<()> {
    let (site, node, via) = slow_staging(Stage::Disk).await?;
    let data = put_new(&via, "data/run\\k").await?;
    assert!(site.far.data("data/run\\k") == Some(data));
    assert_eq!(node.written_through("key").await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_throttled_look_at_the_source_does_not_pass_for_no_pointer() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let (node, _moves) = (site.node_with("guard = \"none\"").await?, site.hold_moves());
    let via = node.client("admin");
    put_new(&via, "data/k").await?;
    site.far.fail_always(Fault::Error(429, "TooManyRequests"), on("HEAD", "data/k"));
    copy_as_written(&via, "data/k").await?.is(503);
    assert!(site.far.data("data/copy").is_none());
    Ok(())
}

//! `cache_writes`: what goes through is read back from the cache, and nothing else ever is.

use http::Method;

use crate::support::pool::Pool;
use crate::support::staging::{PART, Site, Stage, upload_in_parts};
use crate::support::*;

const RULE: &str = "[[rule]]\nprefix = \"data/\"\ncache_writes = true\n";
const SPOOLED: &str = "nearside_cache_spooled_bytes";

async fn rig_with(change: impl FnOnce(&mut Setup)) -> Result<Rig> {
    let rig = Rig::set_up(|setup| {
        setup.tables += RULE;
        change(setup);
    });
    let rig = rig.await?;
    rig.node.until_zero("nearside_cache_scanning").await?;
    Ok(rig)
}

/// Reads the object through the node, and gives how many of its bytes came from the store.
async fn fetched(store: &Store, node: &Node, path: &str, data: &[u8]) -> Result<usize> {
    node.settle().await?;
    store.reset_counts();
    node.client("admin").get(path).await?.holds(data);
    Ok(store.bytes_sent() as usize)
}

async fn until_no_spool(node: &Node) -> Result<()> {
    node.until_zero(SPOOLED).await?;
    until("the spool's files are gone", async || Ok(spool_files(node).is_empty())).await
}

fn spool_files(node: &Node) -> Vec<std::path::PathBuf> {
    node.files().into_iter().filter(|path| path.parent().is_some_and(|dir| dir.ends_with("filling"))).collect()
}

#[tokio::test]
async fn a_put_of_any_size_is_cached_under_its_rule_alone() -> Result<()> {
    let other = "[[rule]]\nprefix = \"data/plain/\"\n";
    let Rig { node, store, via, .. } = rig_with(|setup| setup.tables += other).await?;
    for len in [1, 256 * KIB + 1, BLOCK, BLOCK + 70_001] {
        let data = pattern(len as u64, len);
        via.put("data/k", data.clone()).await?.is(200);
        assert_eq!(fetched(&store, &node, "data/k", &data).await?, 0, "{len}");
    }
    via.put("data/plain/k", "plain").await?.is(200);
    assert_eq!(fetched(&store, &node, "data/plain/k", b"plain").await?, 5);
    node.client("bob").get("data/k").await?.is(403);
    until_no_spool(&node).await
}

#[tokio::test]
async fn parts_of_any_size_and_order_are_cached_as_the_complete_names_them() -> Result<()> {
    let Rig { node, store, via, .. } = rig_with(|_| {}).await?;
    store.behave(|store| store.min_part_size = Some(0));
    let parts =
        [(2, 70_001), (3, BLOCK + 5), (5, 0), (9, 300_000)].map(|(number, len)| (number, pattern(number.into(), len)));
    let mut upload = Upload::create(&via, "data/k").await?;
    // One that is sent again, and one that is never named.
    for number in [2, 4] {
        upload.part(number).body(pattern(99, 70_001)).await?.is(200);
    }
    let mut etags = Vec::new();
    for (number, data) in parts.iter().rev() {
        etags.push(upload.part(*number).body(data.clone()).await?.is(200).etag());
    }
    store.fail(1, Fault::Error(403, "AccessDenied"), on("PUT", "data/k"));
    upload.part(9).body(pattern(98, 300_000)).await?.is(403);
    parts.iter().zip(etags.iter().rev()).for_each(|((number, _), etag)| upload.list(*number, etag));

    store.fail(1, Fault::ErrorIn200, on("POST", "data/k"));
    upload.complete().await?.is_error(200, "InternalError");
    node.settle().await?;
    assert!(node.blocks().is_empty());
    let gate = Gate::default();
    store.fail(1, Fault::SpacesUntil(gate.clone()), on("POST", "data/k"));
    let complete = begin(upload.complete());
    until_held(&gate).await?;
    gate.open();
    complete.await??.element("ETag")?;
    assert_eq!(fetched(&store, &node, "data/k", &parts.map(|(_, data)| data).concat()).await?, 0);
    until_no_spool(&node).await
}

#[tokio::test]
async fn parts_that_no_node_saw_leave_out_only_their_blocks() -> Result<()> {
    let Rig { node, store, via, direct } = rig_with(|_| {}).await?;
    store.behave(|store| store.min_part_size = Some(0));
    let parts = [BLOCK + 1, 100, 200, 300, BLOCK].map(|len| pattern(len as u64, len));
    let mut upload = Upload::create(&via, "data/k").await?;
    for (data, number) in parts.iter().zip(1..) {
        if number % 2 == 0 {
            upload.part(number).body(pattern(0, data.len())).await?.is(200);
        }
        let sender = upload.by(if number % 2 == 0 { &direct } else { &via }, "data/k");
        upload.list(number, &sender.part(number).body(data.clone()).await?.is(200).etag());
    }
    upload.complete().await?.is(200);
    assert_eq!(fetched(&store, &node, "data/k", &parts.concat()).await?, BLOCK);
    Ok(())
}

#[tokio::test]
async fn parts_through_several_nodes_end_up_at_their_blocks_owners() -> Result<()> {
    let pool = Pool::set_up(3, |_, setup| setup.tables += RULE).await?;
    let data = pattern(1, 3 * PART + 2 * MIB);
    let (mut upload, aborted) =
        (Upload::create(&pool.via(0), "data/k").await?, Upload::of(&pool.via(1), "data/a", "a").await?);
    for (part, number) in data.chunks(PART).zip(1..) {
        let sender = upload.by(&pool.via(number as usize % 3), "data/k");
        upload.list(number, &sender.part(number).body(data.slice_ref(part)).await?.is(200).etag());
    }
    upload.complete().await?.is(200);
    aborted.by(&pool.via(2), "data/a").request(Method::DELETE).await?.is(204);
    pool.settle().await?;
    assert_eq!(pool.blocks(), 3);
    for node in &pool.nodes {
        until_no_spool(node).await?;
        assert_eq!(fetched(&pool.store, node, "data/k", &data).await?, 0);
    }
    Ok(())
}

#[tokio::test]
async fn a_write_that_fails_or_is_replaced_leaves_nothing() -> Result<()> {
    let Rig { node, store, via, .. } = rig_with(|_| {}).await?;
    let (data, other) = (pattern(1, MIB), pattern(2, MIB));
    let assert_empty = async || {
        node.settle().await?;
        until_no_spool(&node).await?;
        until("no block is left", async || Ok(node.blocks().is_empty())).await
    };
    store.put("data/k", other.clone());
    via.put("data/k", data.clone()).header("if-none-match", "*").await?.is(412);
    via.put("data/k", data.clone()).header("content-md5", content_md5(&other)).await?.is(400);
    node.client("bob").put("data/k", data.clone()).await?.is(403);
    assert_empty().await?;

    node.set("spool_idle_ms", 1).await?;
    Upload::of(&via, "data/abandoned", data.clone()).await?;
    assert_empty().await?;

    // Before the node asks for the version: by other bytes, and by other bytes under the same ETag.
    for keeps_etag in [false, true] {
        let gate = Gate::default();
        store.fail(1, Fault::HoldRequest(gate.clone()), on("HEAD", "data/k"));
        let etag = via.put("data/k", data.clone()).await?.is(200).etag();
        store.behave(|store| store.date_offset_s += 5);
        let mut new = Object::new(other.clone());
        new.etag = if keeps_etag { etag } else { new.etag };
        store.put_object("data/k", new);
        gate.open();
        assert_empty().await?;
        assert_eq!(fetched(&store, &node, "data/k", &other).await?, MIB);
    }

    // After it has asked.
    let gate = Gate::default();
    store.fail(1, Fault::HoldReply(gate.clone()), on("HEAD", "data/k"));
    via.put("data/k", data.clone()).await?.is(200);
    until_held(&gate).await?;
    via.delete("data/k").await?.is(204);
    gate.open();
    assert_empty().await
}

#[tokio::test]
async fn encrypted_objects_never_lie_on_disk_in_the_clear() -> Result<()> {
    let Rig { node, store, via, .. } = rig_with(|_| {}).await?;
    let (data, kms) = (pattern(1, MIB), ("x-amz-server-side-encryption", "aws:kms"));
    with_customer_key(via.put("data/c", data.clone()), &[7; 32]).await?.is(200);
    via.put("data/kms", data.clone()).header(kms.0, kms.1).await?.is(200);

    // As with a bucket's default, nothing in a part's request shows it.
    let (mut upload, gate) = (Upload::with_headers(&via, "data/k", &[kms]).await?, Gate::default());
    store.fail(1, Fault::HoldReply(gate.clone()), on("PUT", "data/k"));
    let part = begin(upload.part(1).body(data.clone()));
    let spooled =
        || spool_files(&node).iter().flat_map(|path| std::fs::read(path).unwrap_or_default()).collect::<Vec<_>>();
    until("the part is spooled", async || Ok(spooled().len() > MIB)).await?;
    assert!(memchr::memmem::find(&spooled(), &data[..16]).is_none());
    gate.open();
    upload.list(1, &part.await??.etag());
    upload.complete().await?.is(200);
    node.settle().await?;
    until_no_spool(&node).await?;
    assert!(node.blocks().is_empty());

    let Rig { node, store, via, .. } = rig_with(|setup| setup.edit = with_encrypted_disk).await?;
    via.put("data/kms", data.clone()).header(kms.0, kms.1).await?.is(200);
    assert!(fetched(&store, &node, "data/kms", &data).await? <= 1);
    Ok(())
}

#[tokio::test]
async fn a_damaged_spool_gives_no_block() -> Result<()> {
    let Rig { node, store, via, .. } = rig_with(|_| {}).await?;
    let data = pattern(1, MIB);
    let upload = Upload::of(&via, "data/k", data.clone()).await?;
    let is_written = |path: &std::path::PathBuf| path.metadata().is_ok_and(|file| file.len() > MIB as u64);
    until("the part is spooled", async || Ok(spool_files(&node).iter().any(is_written))).await?;
    let file = std::fs::File::options().write(true).open(&spool_files(&node)[0])?;
    std::os::unix::fs::FileExt::write_all_at(&file, b"damage", 700_000)?;
    upload.complete().await?.is(200);
    assert_eq!(fetched(&store, &node, "data/k", &data).await?, MIB);
    Ok(())
}

#[tokio::test]
async fn a_cache_that_is_small_full_or_hung_holds_up_no_write() -> Result<()> {
    let rig = rig_with(|setup| setup.cache_size = "40MiB").await?;
    for index in 0..5 {
        rig.put_warm(&format!("data/old{index}"), BLOCK).await?;
    }
    let Rig { node, store, via, .. } = rig;
    let data = pattern(1, 3 * BLOCK);
    via.put("data/k", data.clone()).await?.is(200);
    assert_eq!(fetched(&store, &node, "data/k", &data).await?, BLOCK, "the spool takes half of the cache at most");
    for fault in ["disk_hang", "disk_full"] {
        node.set(fault, 1).await?;
        via.put("data/k", data.slice(1..MIB)).await?.is(200);
        node.set(fault, 0).await?;
        via.get("data/k").await?.holds(&data[1..MIB]);
    }
    node.until_zero(SPOOLED).await
}

#[tokio::test]
async fn it_is_on_under_a_stage_for_all_that_goes_through() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let mut setup = site.setup("")?;
    setup.tables = setup.tables.replace("1KiB", "6MiB");
    let node = setup.start().await?;
    node.until_zero("nearside_cache_scanning").await?;
    let (via, small, large) = (node.client("admin"), pattern(1, PART + 1), pattern(2, 6 * MIB));
    via.put("data/put", small.clone()).await?.is(200);
    // These two are in the stage before they turn out to go through.
    upload_in_parts(&via, "data/parts", &small).await?.complete().await?.is(200);
    site.far.fail(1, Fault::Error(400, "InvalidRequest"), crate::support::staging::is_commit);
    via.put("data/late", large.clone()).await?.is(200);
    for (path, data) in [("data/put", &small), ("data/parts", &small), ("data/late", &large)] {
        assert_eq!(fetched(&site.far, &node, path, data).await?, 0, "{path}");
    }

    let node = site.node_with("cache_writes = false").await?;
    node.client("admin").put("data/through", "small").await?.is(200);
    node.client("admin").put("data/staged", small).await?.is(200);
    node.flush().await?;
    node.settle().await?;
    assert!(node.blocks().is_empty());
    Ok(())
}

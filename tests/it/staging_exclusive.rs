//! Staging under `exclusive`, at a store that ignores conditions.

use crate::support::staging::*;
use crate::support::*;

const RULE: &str = "exclusive = true\nstage_overwrites = true";

async fn careless_site() -> Result<(Site, Node, Node)> {
    let site = Site::start(Stage::Disk).await?;
    site.far.behave(|store| store.ignores_write_conditions = true);
    let (writer, other) = tokio::try_join!(site.node_with(RULE), site.node_with(RULE))?;
    Ok((site, writer, other))
}

/// Takes in the move's Complete, and acts on it only once the gate opens.
fn hold_landing(site: &Site) -> Gate {
    let gate = Gate::default();
    site.far.fail(1, Fault::HoldRequest(gate.clone()), is_landing);
    gate
}

#[tokio::test]
async fn a_write_is_staged_without_a_guard_and_keeps_the_etag_that_it_was_given() -> Result<()> {
    let (site, node, _) = careless_site().await?;
    let (gate, via, data) = (hold_landing(&site), node.client("admin"), pattern(1, SLOW));
    let checksum = Algorithm::Crc32.of(&data);
    let put = via.put("data/k", data.clone()).header("x-amz-checksum-crc32", &checksum).header("x-amz-meta-a", "b");
    let etag = put.await?.is(200).has("x-amz-checksum-crc32", &checksum).etag();
    assert!(site.is_pointer("data/k"));
    site.direct.head("data/k").await?.is(200).lacks("x-amz-storage-class");
    via.get("data/k").await?.holds(&data).has("etag", &etag).source("staged");
    gate.open();
    site.until_clean(&node).await?;
    site.direct.get("data/k").await?.holds(&data).has("etag", &etag).has("x-amz-meta-a", "b");
    Ok(())
}

#[tokio::test]
async fn a_complete_that_arrives_late_undoes_no_kind_of_later_call() -> Result<()> {
    let (site, writer, other) = careless_site().await?;
    site.far.put("data/source", "copied");
    let (via, large) = (other.client("admin"), pattern(2, SLOW));
    for kind in ["delete", "delete_objects", "small", "staged", "upload", "copy"] {
        let (gate, path) = (hold_landing(&site), format!("data/{kind}"));
        put_new(&writer.client("admin"), &path).await?;
        until_held(&gate).await?;
        let (call, expected) = match kind {
            "delete" => (via.delete(&path), None),
            "delete_objects" => (delete_objects(&via, "data", &[kind]), None),
            "small" => (via.put(&path, "small"), Some("small".into())),
            "staged" => (via.put(&path, large.clone()), Some(large.clone())),
            "upload" => (Upload::of(&via, &path, large.clone()).await?.complete(), Some(large.clone())),
            _ => (copy(&via, "data/source", &path), Some("copied".into())),
        };
        call.await?.ok()?;
        other.until_status("pending_writes", 0).await?;
        gate.open();
        site.until_clean(&writer).await?;
        assert_eq!(site.far.data(&path), expected, "{kind}");
    }
    Ok(())
}

/// The mover marks its upload and sees its pointer only after the later call has looked for uploads.
#[tokio::test]
async fn a_move_that_starts_while_a_delete_is_on_its_way_is_fenced_or_the_delete_is_not_acknowledged() -> Result<()> {
    let (site, writer, other) = careless_site().await?;
    for (path, lands_first) in [("data/fenced", false), ("data/overtaken", true)] {
        let (parts, landing, delete, reply) =
            (site.hold_moves(), hold_landing(&site), Gate::default(), Gate::default());
        let data = put_new(&writer.client("admin"), path).await?;
        let is_delete = move |request: &Logged| request.is("DELETE", path) && request.query.is_empty();
        site.far.fail(1, Fault::HoldRequest(delete.clone()), is_delete);
        let deleting = begin(other.client("admin").delete(path));
        until_held(&delete).await?;
        parts.open();
        until_held(&landing).await?;
        site.far.fail(1, Fault::HoldRequest(reply.clone()), |request| {
            request.method == "GET" && request.param("uploads").is_some()
        });
        delete.open();
        until_held(&reply).await?;
        if lands_first {
            landing.open();
            site.until_moved(path, &data).await?;
        }
        reply.open();
        deleting.await??.is(if lands_first { 503 } else { 204 });
        landing.open();
        site.until_clean(&writer).await?;
        assert_eq!(site.far.data(path), lands_first.then_some(data));
        site.far.clear_faults();
    }
    Ok(())
}

#[tokio::test]
async fn a_complete_that_is_answered_from_an_earlier_try_is_fenced_too() -> Result<()> {
    let (site, writer, mut other) = careless_site().await?;
    let (via, later) = (other.client("admin"), pattern(3, SLOW));
    let upload = Upload::of(&via, "data/k", later.clone()).await?;
    let (parts, landing, commit) = (site.hold_moves(), hold_landing(&site), Gate::default());
    put_new(&writer.client("admin"), "data/k").await?;
    site.far.fail(1, Fault::HoldRequest(commit.clone()), is_commit);
    other.set("crash_at_committed", 1).await?;
    let first_try = begin(upload.complete());
    until_held(&commit).await?;
    parts.open();
    until_held(&landing).await?;
    commit.open();
    assert!(first_try.await?.is_err());
    other.restart().await?;
    until("the write has moved", async || Ok(site.staged(&other).is_empty())).await?;
    upload.by(&other.client("admin"), "data/k").complete().await?.is(200).element("ETag")?;
    landing.open();
    site.until_clean(&writer).await?;
    assert_eq!(site.far.data("data/k"), Some(later));
    Ok(())
}

#[tokio::test]
async fn a_refused_call_and_a_clients_own_upload_are_left_alone() -> Result<()> {
    let (site, writer, other) = careless_site().await?;
    site.far.set_user(User::new(&keys("bob")));
    let (gate, own) = (hold_landing(&site), Upload::of(&site.direct, "data/k", "a client's").await?);
    let data = put_new(&writer.client("admin"), "data/k").await?;
    until_held(&gate).await?;
    other.client("bob").delete("data/k").await?.is(403);
    gate.open();
    site.until_moved("data/k", &data).await?;
    assert_eq!(site.count(is_landing), 1);
    other.client("admin").delete("data/k").await?.is(204);
    own.complete().await?.is(200);
    Ok(())
}

#[tokio::test]
async fn a_call_that_cannot_be_fenced_is_not_sent() -> Result<()> {
    let (site, node, _) = careless_site().await?;
    site.far.put("data/a/k", "stays");
    let via = node.client("admin");
    via.delete("data/a").header("x-minio-force-delete", "true").await?.is_error(501, "NotImplemented");
    site.far.fail_always(Fault::Error(403, "AccessDenied"), |request| request.param("uploads").is_some());
    assert!(via.delete("data/a/k").await?.is(503).text().contains("cannot be listed"));
    assert!(site.far.data("data/a/k").is_some());
    Ok(())
}

#[tokio::test]
async fn an_upload_with_an_empty_part_goes_through() -> Result<()> {
    let (site, node, _) = careless_site().await?;
    let mut upload = Upload::of(&node.client("admin"), "data/k", pattern(4, PART)).await?;
    upload.add(2, "").await?;
    upload.complete().await?.is(200);
    assert_eq!((site.far.data("data/k"), site.count(is_commit)), (Some(pattern(4, PART)), 0));
    Ok(())
}

#[tokio::test]
async fn a_store_that_keeps_conditions_needs_no_fence() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with(RULE).await?;
    site.far.reset_counts();
    let data = put_new(&node.client("admin"), "data/k").await?;
    site.until_clean(&node).await?;
    site.direct.get("data/k").await?.holds(&data).has("etag", &etag_of(&data));
    assert_eq!(site.count(|request| request.method == "GET" && request.param("uploads").is_some()), 0);
    Ok(())
}

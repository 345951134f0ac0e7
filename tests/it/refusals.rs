//! What the origin refuses changes nothing.

use crate::support::pool::{Pool, read_all};
use crate::support::*;

/// Two nodes that know `data/k0` for ever, and `data/marker0` too.
async fn warm_pool() -> Result<(Pool, Vec<(String, Bytes)>)> {
    let pool = Pool::set_up(2, |_, setup| setup.tables = format!("{FOREVER}{}", setup.tables)).await?;
    let objects = pool.put_many("data/k", 1, MIB);
    for node in 0..2 {
        read_all(&pool.via(node), &objects, 0).await?;
    }
    pool.settle().await?;
    Ok((pool, objects))
}

async fn assert_still_known(pool: &Pool, objects: &[(String, Bytes)]) -> Result<()> {
    // Notices keep their order, so once this write has been heard of, so has all before it.
    let marker = fastrand::u64(..).to_string();
    pool.store.put("data/marker", "before");
    pool.via(1).get("data/marker").await?.is(200);
    pool.via(0).put("data/marker", marker.clone()).await?.is(200);
    until("the peer has heard", async || Ok(pool.via(1).get("data/marker").await?.body == marker)).await?;
    pool.store.reset_counts();
    for node in 0..2 {
        read_all(&pool.via(node), objects, 0).await?;
    }
    assert!(!pool.store.requests().iter().any(|request| request.path == "data/k0"));
    Ok(())
}

#[tokio::test]
async fn a_refused_call_ends_no_validation_and_drops_no_block() -> Result<()> {
    let (pool, objects) = warm_pool().await?;
    pool.store.set_user(User::new(&keys("bob")).allow(&[Action::Delete], "data/own"));
    for stranger in [pool.nodes[0].anonymous(), pool.nodes[0].client("bob")] {
        let calls = [
            stranger.delete("data"),
            stranger.put("data", "<VersioningConfiguration/>").query("versioning", ""),
            stranger.delete("data/k0"),
            stranger.put("data/k0", "other"),
            stranger.delete("data/k0").query("tagging", ""),
            stranger.delete("data/k").header("x-minio-force-delete", "true"),
        ];
        for call in calls {
            call.await?.is(403);
        }
        assert_still_known(&pool, &objects).await?;
    }
    let reply = delete_objects(&pool.nodes[0].client("bob"), "data", &["own", "k0"]).await?;
    assert_eq!(reply.is(200).elements("Code"), ["AccessDenied"]);
    assert_still_known(&pool, &objects).await
}

#[tokio::test]
async fn a_caller_who_hangs_up_before_the_refusal_changes_nothing_either() -> Result<()> {
    let (pool, objects) = warm_pool().await?;
    let (node, gate) = (&pool.nodes[0], Gate::default());
    pool.store.fail(1, Fault::HoldReply(gate.clone()), |request| request.method == "DELETE");
    let call = begin(node.anonymous().delete("data/k0"));
    until_held(&gate).await?;
    call.abort();
    node.until_zero("nearside_connections").await?;
    gate.open();
    let is_refused = async || Ok(node.metric("nearside_origin_requests_total", &["status=\"403\""]).await? == 1.0);
    until("the node has the refusal", is_refused).await?;
    assert_still_known(&pool, &objects).await
}

/// The client may have written the key again since.
#[tokio::test]
async fn a_call_for_the_wrong_region_is_not_sent_again_once_its_caller_has_hung_up() -> Result<()> {
    for hangs_up in [true, false] {
        let (rig, gate) = (Rig::with("").await?, Gate::default());
        rig.store.create_bucket_in("data", "eu-west-1");
        rig.put("data/k", 10);
        rig.store.fail(1, Fault::HoldReply(gate.clone()), on("DELETE", "data/k"));
        let call = begin(rig.via.delete("data/k"));
        until_held(&gate).await?;
        if hangs_up {
            call.abort();
            rig.node.until_zero("nearside_connections").await?;
            gate.open();
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        } else {
            gate.open();
            call.await??.is(204);
        }
        let seen = (rig.count(on("DELETE", "data/k")), rig.store.data("data/k").is_some());
        assert_eq!(seen, if hangs_up { (1, true) } else { (2, false) });
    }
    Ok(())
}

#[tokio::test]
async fn a_failed_condition_makes_the_writers_node_look_again() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    rig.put_warm("data/k", 100).await?;
    let stale = rig.via.head("data/k").await?.etag();
    let new = rig.put("data/k", 100);
    rig.via.put("data/k", "mine").header("if-match", stale).await?.is(412);
    rig.via.get("data/k").await?.holds(&new);
    Ok(())
}

#[tokio::test]
async fn a_delete_drops_no_block_of_a_key_that_the_origin_has_passed_over() -> Result<()> {
    let (pool, _) = warm_pool().await?;
    pool.store.set_user(User::new(&keys("bob")).allow(&[Action::Delete], "data/own"));
    let bob = pool.nodes[0].client("bob");
    bob.delete("data/own/../k0").await?.ok()?;
    for quiet in ["", "<Quiet>true</Quiet>"] {
        let document = format!("<Delete>{quiet}<Object><Key>other</Key></Object><Note><Key>k0</Key></Note></Delete>");
        let call = bob.request(http::Method::POST, "data").query("delete", "");
        let reply = call.header("content-md5", content_md5(document.as_bytes())).body(document).await?;
        assert!(!reply.elements("Code").is_empty());
    }
    pool.store.reset_counts();
    pool.via(0).get("data/k0").await?.is(200);
    assert!(!pool.store.requests().iter().any(|request| request.is("GET", "data/k0")));
    Ok(())
}

#[tokio::test]
async fn a_reader_never_goes_back_a_version_after_a_refused_call_on_the_bucket() -> Result<()> {
    let (rig, gate) = (Rig::with(FOREVER).await?, Gate::default());
    rig.put_warm("data/k", 100).await?;
    let new = rig.put("data/k", 200);
    rig.store.fail(1, Fault::HoldReply(gate.clone()), |request| request.method == "DELETE");
    let call = begin(rig.node.anonymous().delete("data"));
    until_held(&gate).await?;
    rig.via.get("data/k").await?.holds(&new);
    gate.open();
    call.await??.is(403);
    rig.via.get("data/k").await?.holds(&new);
    Ok(())
}

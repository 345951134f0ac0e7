//! The batch read: each object gets the answer that its own GET would.

use serde_json::{Value, json};

use crate::support::pool::Pool;
use crate::support::staging::{Stage, put_new, slow_staging};
use crate::support::*;

fn request(client: &Client, objects: impl IntoIterator<Item = Value>) -> Request {
    let body = json!({ "objects": objects.into_iter().collect::<Vec<_>>() });
    client.post("data", body.to_string()).query("x-nearside", "read")
}

fn named(path: &str) -> Value {
    json!({ "key": path.strip_prefix("data/") })
}

fn frames(reply: Reply) -> Result<Vec<(Value, Bytes)>> {
    reply.is(200).has("content-type", "application/x-nearside-batch");
    let (mut rest, mut frames) = (reply.body, Vec::new());
    while !rest.is_empty() {
        let line = rest.split_to(rest.iter().position(|byte| *byte == b'\n').context("a line has no end")? + 1);
        let head: Value = serde_json::from_slice(&line)?;
        let length = head["length"].as_u64().context("no length")?;
        frames.push((head, rest.split_to(length as usize)));
    }
    Ok(frames)
}

/// Gives each object's source.
async fn read_all(client: &Client, objects: &[(String, Bytes)]) -> Result<Vec<Value>> {
    let frames = frames(request(client, objects.iter().map(|(path, _)| named(path))).await?)?;
    assert_eq!(frames.len(), objects.len());
    for ((head, body), (path, data)) in frames.iter().zip(objects) {
        assert!(head["status"] == 200 && body == data, "{path}: {head}");
    }
    Ok(frames.into_iter().map(|(head, _)| head["source"].clone()).collect())
}

fn put_many(rig: &Rig, count: usize) -> Vec<(String, Bytes)> {
    (0..count).map(|index| format!("data/{index}")).map(|path| (path.clone(), rig.put(&path, 100))).collect()
}

#[tokio::test]
async fn each_object_gets_the_answer_of_its_own_get() -> Result<()> {
    let rig = Rig::start().await?;
    let sizes = [("empty", 0), ("small", 100), ("a b+%2F\u{e9}", 40 * KIB), ("a//b", 9), ("large", BLOCK + 5)];
    let mut wanted = vec![json!({ "key": "missing" }), json!({ "key": "kms" }), json!({ "key": "k".repeat(1025) })];
    for (key, size) in sizes {
        rig.put(&format!("data/{key}"), size);
        wanted.push(json!({ "key": key }));
    }
    rig.direct.put("data/kms", "sealed").header("x-amz-server-side-encryption", "aws:kms").await?.is(200);
    for range in ["bytes=5-15", "bytes=-7", "bytes=8388600-", "bytes=9000000-"] {
        wanted.push(json!({ "key": "large", "range": range }));
    }
    for etag in [rig.direct.head("data/small").await?.etag(), "\"another\"".into()] {
        wanted.push(json!({ "key": "small", "if_match": etag }));
    }
    for _cold_then_warm in 0..2 {
        let frames = frames(request(&rig.via, wanted.clone()).await?)?;
        assert_eq!(frames.len(), wanted.len());
        for ((head, body), wanted) in frames.into_iter().zip(&wanted) {
            let mut get = rig.via.get(&format!("data/{}", wanted["key"].as_str().context("no key")?));
            for (field, header) in [("range", "range"), ("if_match", "if-match")] {
                get = wanted[field].as_str().into_iter().fold(get, |get, value| get.header(header, value));
            }
            let alone = get.await?;
            assert_eq!(head["status"], alone.status, "{wanted}");
            if alone.status < 300 {
                assert!(body == alone.body && head["etag"] == alone.etag(), "{wanted}: {head}");
                assert_eq!(head["last_modified"].is_u64(), alone.header("last-modified").is_some(), "{head}");
                assert!(wanted["key"] != "large" || head["size"] == BLOCK + 5, "{head}");
            } else {
                assert_eq!(Reply { body, ..alone.clone() }.element("Code")?, alone.element("Code")?);
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_caller_gets_no_byte_and_each_object_is_logged() -> Result<()> {
    for rules in ["", FOREVER] {
        let rig = Rig::with(&format!("{rules}[log]\naccess = true\n")).await?;
        rig.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/public"));
        let public = rig.put_warm("data/public", 100).await?;
        rig.put_warm("data/private", 100).await?;
        let both = || [named("data/private"), named("data/public")];
        let read = frames(request(&rig.node.client("alice"), both()).await?)?;
        assert!(read[0].0["status"] == 403 && read[0].0["etag"].is_null() && read[0].0["size"].is_null());
        assert!(String::from_utf8_lossy(&read[0].1).contains("<Code>AccessDenied</Code>"));
        assert!(read[1].1 == public && read[1].0["source"] == "hit");
        let is_it = |line: &str| ["\"alice\"", "\"private\"", "\"status\":403"].iter().all(|part| line.contains(part));
        until("the refusal is logged", async || Ok(rig.node.process.output().lines().any(is_it))).await?;

        request(&rig.node.anonymous(), both()).await?.is_error(403, "AccessDenied");
        request(&rig.via, both()).payload_hash("UNSIGNED-PAYLOAD").await?.is_error(403, "AccessDenied");
        let mut changed = request(&rig.via, [named("data/another")]).build()?;
        *changed.body_mut() = json!({ "objects": [named("data/private")] }).to_string().into();
        rig.via.send(changed).await?.is_error(400, "XAmzContentSHA256Mismatch");
    }
    Ok(())
}

#[tokio::test]
async fn a_batch_that_is_not_understood_is_refused_whole() -> Result<()> {
    let rig = Rig::start().await?;
    let odd = [json!({ "key": "" }), json!({ "key": "k", "if_none_match": "*" }), json!({ "key": "k", "range": "\n" })];
    for object in odd.into_iter().chain([json!({ "key": "k", "if_match": "“etag”" })]) {
        request(&rig.via, [object]).await?.is_error(400, "InvalidRequest");
    }
    request(&rig.via, vec![named("data/k"); 1001]).await?.is_error(400, "InvalidRequest");
    request(&rig.via, []).body(vec![b' '; 2 * MIB + 1]).await?.is_error(400, "MaxMessageLengthExceeded");
    assert!(frames(request(&rig.via, []).await?)?.is_empty());
    assert_eq!(rig.count(|_| true), 0);
    Ok(())
}

#[tokio::test]
async fn a_cold_batch_is_cached_and_a_warm_one_validated_side_by_side() -> Result<()> {
    let rig = Rig::start().await?;
    let objects = put_many(&rig, 300);
    rig.node.until_zero("nearside_cache_scanning").await?;
    read_all(&rig.via, &objects).await?;
    rig.node.settle().await?;
    let gate = Gate::default();
    rig.store.fail_always(Fault::HoldReply(gate.clone()), |request| request.method == "HEAD");
    let opening = async {
        until("256 HEADs are at the store at once", async || Ok(gate.arrivals() == 256)).await?;
        gate.open();
        Ok(())
    };
    let (sources, ()) = tokio::try_join!(read_all(&rig.via, &objects), opening)?;
    assert!(sources.iter().all(|source| source == "hit"), "{sources:?}");
    rig.node.until_zero("nearside_client_memory_bytes").await
}

#[tokio::test]
async fn without_memory_to_spare_the_objects_go_one_by_one() -> Result<()> {
    let rig = Rig::start().await?;
    rig.node.set("client_memory_bytes", 256 << 10).await?;
    read_all(&rig.via, &put_many(&rig, 5)).await.map(drop)
}

#[tokio::test]
async fn an_object_that_changes_within_its_frame_cuts_the_reply() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put("data/large", BLOCK + 5);
    rig.store.fail_always(Fault::Error(412, "PreconditionFailed"), |request| request.header("if-match").is_some());
    assert!(request(&rig.via, [named("data/large")]).await.is_err());
    Ok(())
}

#[tokio::test]
async fn the_objects_of_one_peer_travel_together() -> Result<()> {
    for (rules, cluster) in [("", ""), (DATA_SET, "encrypt = false\n")] {
        let pool = Pool::set_up(3, |_, setup| setup.tables += &format!("{cluster}{rules}")).await?;
        let mut objects = pool.put_many("data/small/", 50, 2 * KIB);
        objects.extend(pool.put_many("data/medium/", 10, 100 * KIB));
        read_all(&pool.via(1), &objects).await?;
        pool.settle().await?;
        assert_eq!(pool.store.requests().iter().filter(|request| request.method == "GET").count(), objects.len());

        // This read brings the grant. From then on, calls wait until every read has made its own.
        pool.via(0).head(&objects[0].0).await?.is(200);
        pool.set("bundle_wait_ms", 30_000).await?;
        let calls =
            async || pool.nodes[0].metric("nearside_peer_request_duration_seconds_count", &["call=\"read\""]).await;
        let before = calls().await?;
        pool.store.reset_counts();
        let sources = read_all(&pool.via(0), &objects).await?;
        assert!(sources.iter().filter(|source| *source == "peer").count() > 10, "{sources:?}");
        assert!(calls().await? - before <= 3.0, "{rules}: {} calls", calls().await? - before);
        assert!(pool.store.requests().iter().all(|request| request.method == "HEAD" && rules.is_empty()));

        pool.set("bundle_wait_ms", 0).await?;
        read_all(&pool.via(0), &pool.put_many("data/too-large-for-a-bundle/", 8, 300 * KIB)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_batch_outlives_a_peer() -> Result<()> {
    let mut pool = Pool::set_up(2, |_, setup| setup.tables += DATA_SET).await?;
    let objects = pool.put_many("data/", 30, KIB);
    read_all(&pool.via(1), &objects).await?;
    pool.nodes[1].process.kill()?;
    read_all(&pool.via(0), &objects).await.map(drop)
}

#[tokio::test]
async fn a_pending_write_reads_as_the_object() -> Result<()> {
    let (site, _node, via) = slow_staging(Stage::Disk).await?;
    let data = put_new(&via, "data/k").await?;
    assert_eq!(read_all(&via, &[("data/k".into(), data)]).await?, ["staged"]);
    assert!(site.is_pointer("data/k"));
    Ok(())
}

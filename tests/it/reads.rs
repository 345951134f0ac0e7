//! Everything that a GET or HEAD can ask gets the origin's answer, cold and warm.

use base64::prelude::*;
use http::Method;

use crate::support::*;

/// Sends a request twice, the second time with whatever the first one fetched in the cache.
async fn cold_and_warm(rig: &Rig, request: Request) -> Result<[Reply; 2]> {
    let cold = request.clone().await?;
    rig.node.settle().await?;
    Ok([cold, request.await?])
}

#[tokio::test]
async fn a_second_read_is_a_hit_at_every_size() -> Result<()> {
    let rig = Rig::start().await?;
    for size in [1, 32 * KIB, 32 * KIB + 1, 256 * KIB + 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 17] {
        let path = format!("data/{size}");
        let data = rig.put(&path, size);
        rig.store.reset_counts();
        let [cold, warm] = cold_and_warm(&rig, rig.via.get(&path)).await?;
        cold.is(200).holds(&data).source("miss");
        warm.is(200).holds(&data).source("hit");
        assert_eq!(rig.store.bytes_sent(), size as u64);
    }
    assert_eq!(rig.node.metric("nearside_reads_total", &["source=\"hit\""]).await?, 8.0);
    Ok(())
}

#[tokio::test]
async fn keys_are_opaque_bytes() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let long = "é".repeat(512);
    let keys = [
        "t%2F.txt",
        "t/.txt",
        "é(1).txt",
        "foo",
        "/foo",
        "foo/",
        "a/b",
        "a//b",
        "a/../c",
        "a/./c",
        "a/c",
        "c",
        "..",
        "../../escape",
        "a b",
        "a+b",
        "100%",
        "q?x=1#y",
        "<&\"'>",
        "back\\slash",
        "tab\there",
        "~*!$,;=:@",
        &long,
    ];
    for key in keys {
        rig.via.put(&format!("data/{key}"), format!("value of {key}")).await?.is(200);
    }
    let mut sorted = keys;
    sorted.sort_unstable();
    assert_eq!(rig.store.keys("data"), sorted);
    for key in keys {
        let [cold, warm] = cold_and_warm(&rig, rig.via.get(&format!("data/{key}"))).await?;
        // Some stores resolve such segments, so these keys may be other keys' aliases.
        let ambiguous = key.split('/').any(|segment| matches!(segment, "" | "." | ".."));
        cold.holds(format!("value of {key}"));
        warm.holds(format!("value of {key}")).source(if ambiguous { "bypass" } else { "hit" });
    }
    Ok(())
}

#[tokio::test]
async fn spellings_of_one_key_are_one_entry() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/é(1)+.txt", 100).await?;
    for target in ["/data/%C3%A9%281%29%2B.txt", "/data/%C3%A9(1)+.txt", "/data/%c3%a9%28%31%29%2b.txt"] {
        rig.via.raw(Method::GET, target).await?.holds(&data).source("hit");
    }
    rig.via.raw(Method::PUT, "/data/%C3%A9(1)+.txt").body("new").await?.is(200);
    rig.via.get("data/é(1)+.txt").await?.holds("new");
    Ok(())
}

#[tokio::test]
async fn a_listing_passes_untouched() -> Result<()> {
    let rig = Rig::start().await?;
    for key in ["a b", "a+b", "100%"] {
        rig.store.put(&format!("data/{key}"), key);
    }
    let list = |client: &Client| client.get("data").query("list-type", 2).query("encoding-type", "url");
    let listing = list(&rig.via).await?;
    listing.holds(list(&rig.direct).await?.body);
    assert_eq!(listing.elements("Key"), ["100%25", "a+b", "a%2Bb"]);
    assert_eq!(list(&rig.via).query("prefix", "a+").await?.elements("Key"), ["a%2Bb"]);
    assert_eq!(list(&rig.via).query("prefix", "a ").await?.elements("Key"), ["a+b"]);
    Ok(())
}

#[tokio::test]
async fn ranges_are_clipped_or_refused() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    for (index, (range, expected)) in
        [("5-15", 5..10), ("-99", 0..10), ("0-", 0..10), ("9-9", 9..10)].into_iter().enumerate()
    {
        let path = format!("data/{index}");
        let data = rig.put(&path, 10);
        for reply in cold_and_warm(&rig, rig.via.get(&path).range(range)).await? {
            let content_range = format!("bytes {}-{}/10", expected.start, expected.end - 1);
            reply.is(206).has("content-range", &content_range).holds(&data[expected.clone()]);
        }
    }
    rig.put("data/cold", 10);
    for path in ["data/cold", "data/0"] {
        rig.via.get(path).range("10-").await?.is_error(416, "InvalidRange");
    }
    Ok(())
}

#[tokio::test]
async fn ranges_cross_blocks_and_slices() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 2 * BLOCK + 1000);
    let ranges = [
        256 * KIB - 1..256 * KIB + 1,
        BLOCK - 1..BLOCK + 1,
        2 * BLOCK..data.len(),
        100..2 * BLOCK + 100,
        BLOCK..2 * BLOCK,
    ];
    for range in ranges {
        let request = rig.via.get("data/k").range(format!("{}-{}", range.start, range.end - 1));
        let [cold, warm] = cold_and_warm(&rig, request).await?;
        cold.is(206).holds(&data[range.clone()]);
        warm.is(206).holds(&data[range]).source("hit");
    }
    Ok(())
}

#[tokio::test]
async fn an_empty_object_reads_as_at_the_origin() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    rig.put("data/empty", 0);
    for _cold_then_warm in 0..2 {
        rig.via.get("data/empty").range("0-").await?.is_error(416, "InvalidRange");
        rig.via.get("data/empty").range("-1").await?.is(200).holds("");
        rig.via.get("data/empty").await?.is(200).holds("").has("content-length", "0").lacks("content-range");
        rig.via.get("data/empty").query("partNumber", 1).await?.holds("");
        rig.node.settle().await?;
    }
    Ok(())
}

#[tokio::test]
async fn stored_headers_and_encodings_come_back_unchanged() -> Result<()> {
    let rig = Rig::start().await?;
    let gzip = hex::decode("1f8b0800000000000003cb48cdc9c9070086a6103605000000")?;
    let stored = [
        ("content-encoding", "gzip"),
        ("content-type", "text/plain; charset=\"utf-8\""),
        ("content-disposition", "attachment; filename=\"a b.txt\""),
        ("content-language", "de"),
        ("cache-control", "max-age=1"),
        ("expires", "Thu, 01 Jan 2099 00:00:00 GMT"),
        ("x-amz-meta-note", "two  spaces, one comma"),
        ("x-amz-storage-class", "STANDARD_IA"),
    ];
    stored
        .iter()
        .fold(rig.via.put("data/k", gzip.clone()), |put, (name, value)| put.header(name, value))
        .await?
        .is(200);
    let get = rig.via.get("data/k");
    let requests = [
        (get.clone().header("accept-encoding", "gzip"), &gzip[..]),
        (get.clone(), &gzip),
        (get.clone().header("accept-encoding", "identity"), &gzip),
        (get.range("0-9"), &gzip[..10]),
    ];
    for (request, body) in requests {
        for reply in cold_and_warm(&rig, request).await? {
            reply.holds(body).has("content-length", &body.len().to_string());
            stored.iter().fold(&reply, |reply, (name, value)| reply.has(name, value));
        }
    }
    Ok(())
}

#[tokio::test]
async fn only_a_whole_object_has_its_checksum() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    for (algorithm, size) in Algorithm::ALL.into_iter().zip([10, 10, BLOCK + 10, 100 * KIB, 10]) {
        let (path, data, header) = (format!("data/{algorithm:?}"), pattern(1, size), algorithm.header());
        let checksum = algorithm.of(&data);
        rig.direct.put(&path, data.clone()).header(&header, &checksum).await?.is(200);
        let asking = rig.via.get(&path).header("x-amz-checksum-mode", "ENABLED");
        let [cold, warm] = cold_and_warm(&rig, asking.clone()).await?;
        cold.holds(&data).has(&header, &checksum);
        warm.holds(&data).has(&header, &checksum).source("hit");
        asking.range("4-7").await?.is(206).holds(&data[4..8]).lacks(&header);
        rig.via.get(&path).await?.holds(&data).lacks(&header);
    }
    Ok(())
}

#[tokio::test]
async fn a_checksum_is_there_even_if_the_first_reader_did_not_ask() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    rig.direct.put("data/k", "hello").header("x-amz-checksum-crc32", "NhCmhg==").await?.is(200);
    rig.via.get("data/k").range("1-2").await?.holds("el");
    rig.node.settle().await?;
    rig.via.get("data/k").header("x-amz-checksum-mode", "ENABLED").await?.has("x-amz-checksum-crc32", "NhCmhg==");
    Ok(())
}

#[tokio::test]
async fn sse_c_leaves_no_trace_on_the_node() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        setup.tables += FOREVER;
        setup.env.push(("NEARSIDE_LOG", "nearside=trace".into()));
    })
    .await?;
    let key = b"an SSE-C key of thirty-two bytes";
    let plaintext = "a secret sentence. ".repeat(5000);
    with_customer_key(rig.via.put("data/k", plaintext.clone()), key).await?.is(200);
    for reply in cold_and_warm(&rig, with_customer_key(rig.via.get("data/k"), key)).await? {
        reply.holds(&plaintext).source("bypass");
    }
    rig.via.get("data/k").await?.is_error(400, "InvalidRequest");
    with_customer_key(rig.via.get("data/k"), &[7; 32]).await?.is(403);
    for file in rig.node.files() {
        assert!(memchr::memmem::find(&std::fs::read(&file)?, b"a secret sentence").is_none(), "{file:?}");
    }
    let log = rig.node.process.log();
    assert!(!log.contains(&BASE64_STANDARD.encode(key)) && !log.contains("secret-of-"));
    Ok(())
}

#[tokio::test]
async fn versions_are_kept_apart() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    enable_versioning(&rig.via, "data").await?;
    let first = rig.via.put("data/k", "v1").await?;
    let second = rig.via.put("data/k", "v2").await?;
    let [first, second] = [&first, &second].map(|reply| reply.header("x-amz-version-id").unwrap());
    for _cold_then_warm in 0..2 {
        rig.via.get("data/k").await?.holds("v2").has("x-amz-version-id", second);
        rig.via.get("data/k").query("versionId", first).await?.holds("v1").has("x-amz-version-id", first);
        rig.node.settle().await?;
    }
    rig.via.delete("data/k").query("versionId", second).await?.is(204);
    rig.via.get("data/k").await?.holds("v1");
    rig.via.get("data/k").query("versionId", second).await?.is_error(404, "NoSuchVersion");
    rig.via.delete("data/k").await?.is(204);
    rig.via.get("data/k").await?.is(404).has("x-amz-delete-marker", "true");
    rig.via.get("data/k").query("versionId", first).await?.holds("v1");
    rig.via.delete("data/k").query("versionId", first).await?.is(204);
    rig.via.get("data/k").query("versionId", first).await?.is(404);
    Ok(())
}

#[tokio::test]
async fn a_matching_condition_is_a_hit_and_a_failing_one_is_the_origins_call() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let old = rig.put_warm("data/k", MIB).await?;
    let old_etag = rig.via.head("data/k").await?.etag();
    let ranged = |etag: &str| rig.via.get("data/k").range("10-19").header("if-match", etag);
    ranged(&old_etag).await?.is(206).holds(&old[10..20]).source("hit");
    rig.via.get("data/k").header("if-none-match", &old_etag).await?.is(304).has("etag", &old_etag);
    ranged("\"wrong\"").await?.is_error(412, "PreconditionFailed");

    // The node's validation is out of date, and only the origin knows that this ETag is right.
    let new = rig.put("data/k", MIB);
    ranged(&rig.direct.head("data/k").await?.etag()).await?.is(206).holds(&new[10..20]);
    Ok(())
}

#[tokio::test]
async fn what_the_cache_does_not_understand_goes_to_the_origin() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put_warm("data/k", 100).await?;
    for name in ["attributes", "tagging", "acl", "from-the-future"] {
        let expected = rig.direct.get("data/k").query(name, "").await?.body;
        rig.store.reset_counts();
        for reply in cold_and_warm(&rig, rig.via.get("data/k").query(name, "")).await? {
            reply.holds(&expected);
        }
        assert_eq!(rig.count(|request| request.param(name).is_some()), 2);
    }
    let typed = rig.via.get("data/k").query("response-content-type", "a/b").await?;
    typed.holds(&data).has("content-type", "a/b").source("bypass");
    rig.via.get("data/k").header("x-amz-from-the-future", "1").await?.holds(&data).source("bypass");
    assert_eq!(rig.count(|request| request.header("x-amz-from-the-future") == Some("1")), 1);
    assert!(rig.node.metric("nearside_bypass_total", &[]).await? >= 4.0);

    rig.via.get("data/k").await?.holds(&data).has("content-type", "binary/octet-stream").source("hit");
    rig.via.get("data/k").query("x-id", "GetObject").await?.holds(&data).source("hit");
    Ok(())
}

#[tokio::test]
async fn no_store_bypasses_and_no_cache_validates_without_filling() -> Result<()> {
    let rig = Rig::with(FOREVER).await?;
    let data = rig.put("data/k", MIB);
    let get = |directive| rig.via.get("data/k").header("cache-control", directive);
    for (directive, source) in [("no-store", "bypass"), ("no-cache", "miss")] {
        for reply in cold_and_warm(&rig, get(directive)).await? {
            reply.holds(&data).source(source);
        }
    }
    rig.node.settle().await?;
    assert_eq!(rig.node.blocks().len(), 0);

    rig.warm("data/k").await?;
    get("no-cache").await?.holds(&data).source("hit");
    get("no-store").await?.holds(&data).source("bypass");
    let new = rig.put("data/k", MIB);
    get("no-cache").await?.holds(&new);
    Ok(())
}

#[tokio::test]
async fn a_head_of_the_first_byte_loads_the_whole_object() -> Result<()> {
    let rig = Rig::start().await?;
    let data = rig.put("data/k", 2 * BLOCK + 5);
    rig.via.head("data/k").await?.is(200).has("content-length", &data.len().to_string());
    assert_eq!(rig.store.bytes_sent(), 0);
    rig.via.head("data/k").range("0-0").await?.is(206).has("content-range", &format!("bytes 0-0/{}", data.len()));
    rig.store.reset_counts();
    rig.via.get("data/k").await?.holds(&data).source("hit");
    assert_eq!(rig.store.bytes_sent(), 0);
    rig.via.head("data/missing").range("0-0").await?.is(404);
    Ok(())
}

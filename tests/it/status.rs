//! `nearside status`, and the metrics behind it.

use serde_json::{Value, json};

use crate::support::pool::Pool;
use crate::support::staging::{Stage, staging};
use crate::support::*;

async fn printed(node: &Node, words: &[&str]) -> Result<String> {
    let mut command = node.spawn_command(words)?;
    anyhow::ensure!(command.exit().await?.success(), "{}", command.log());
    println!("{}", command.output());
    Ok(command.output())
}

#[tokio::test]
async fn reads_and_writes_are_counted_by_rule_and_source() -> Result<()> {
    let rig = Rig::with("[[rule]]\nprefix = \"data/set/\"\nmax_age = \"forever\"").await?;
    rig.put_warm("data/set/large", BLOCK + 5).await?;
    rig.put_warm("data/loose", 100).await?;
    for path in ["data/set/large", "data/set/large", "data/loose"] {
        rig.via.get(path).await?.source("hit");
    }
    rig.via.get("data/loose").header("cache-control", "no-store").await?.source("bypass");
    rig.via.put("data/set/new", "seven b").await?.is(200);

    let status: Value = serde_json::from_str(&printed(&rig.node, &["status", "--json"]).await?)?;
    let (traffic, large) = (&status["traffic"], BLOCK + 5);
    assert_eq!(traffic["reads"]["data/set/"]["hit"], json!({ "requests": 2, "bytes": 2 * large }));
    assert_eq!(traffic["reads"]["data/set/"]["miss"], json!({ "requests": 1, "bytes": large }));
    assert_eq!(traffic["reads"]["*"]["bypass"], json!({ "requests": 1, "bytes": 100 }));
    assert_eq!(traffic["writes"], json!({ "data/set/": { "requests": 1, "bytes": 7 } }));
    assert_eq!(traffic["bypasses"], json!({ "no_store": 1 }));
    assert_eq!(traffic["saved"], json!({ "requests": 2, "bytes": 2 * large + 100 }));
    assert_eq!(traffic["waits"]["hit"]["count"], 3);
    assert_eq!(status["cache"]["size_bytes"], 1 << 30);
    let hits = ["method=\"GET\"", "source=\"hit\"", "le=\"+Inf\""];
    assert_eq!(rig.node.metric("nearside_request_duration_seconds_bucket", &hits).await?, 3.0);

    let text = printed(&rig.node, &["status"]).await?;
    for words in ["data/set/", "2 / 16.00 MiB", "(no rule)", "bypassed: no_store (1)", "safe to remove: yes"] {
        assert!(text.contains(words), "{words}");
    }
    Ok(())
}

#[tokio::test]
async fn it_says_why_hits_are_slow_and_watches_the_latest_traffic() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/one", 10).await?;
    for _ in 0..20 {
        rig.via.get("data/one").await?.source("hit");
    }
    let watch = rig.node.spawn_command(&["status", "--watch", "100ms"])?;
    until("two pages are out", async || Ok(watch.output().matches("safe to remove").count() >= 2)).await?;
    let output = watch.output();
    let (first, second) = output.split_once("safe to remove").context("no page")?;
    assert!(first.contains("since the start: 21 requests") && first.contains("100% of hits wait"), "{first}");
    assert!(second.contains(": 0 requests/s") && !second.contains("hint"), "{second}");
    Ok(())
}

#[tokio::test]
async fn a_node_is_not_safe_to_remove_while_its_disk_alone_has_a_write() -> Result<()> {
    let (site, node, via) = staging(Stage::Disk).await?;
    let gate = site.hold_moves();
    via.put("data/model", pattern(1, 4 * KIB)).await?.is(200);
    let text = printed(&node, &["status"]).await?;
    assert!(text.contains("pending writes: 1 (4.00 KiB)") && text.contains("safe to remove: NO"));
    gate.open();
    node.flush().await?;
    until("it is safe", async || Ok(node.status().await?["removal"]["is_safe"] == true)).await
}

#[tokio::test]
async fn the_cluster_is_summed_and_a_dead_node_is_named() -> Result<()> {
    let mut pool = Pool::of(3).await?;
    pool.put_many("data/set/", 4, KIB);
    pool.run(0, "admin", &["warm", "s3://data/set/", "--pin"]).await?.map_err(anyhow::Error::msg)?;
    for node in 0..3 {
        pool.via(node).get("data/set/0").await?.is(200);
    }
    let text = printed(&pool.nodes[1], &["status", "--cluster"]).await?;
    for words in ["3 of 3 nodes answer", "node-0", "node-2", "pinned: s3://data/set/", "1 / 1.00 KiB  2 / 2.00 KiB"] {
        assert!(text.contains(words), "{words}");
    }

    pool.nodes[2].process.kill()?;
    let all: Value = serde_json::from_str(&printed(&pool.nodes[1], &["status", "--cluster", "--json"]).await?)?;
    let names = |list: &Value| list.as_array().into_iter().flatten().map(|one| one["name"].clone()).collect::<Vec<_>>();
    assert_eq!(names(&all["nodes"]), ["node-1", "node-0"]);
    assert_eq!(names(&all["missing"]), ["node-2"]);
    Ok(())
}

/// Caches 30 objects in ten folders under `folder`, and reads them again with this `Cache-Control`.
async fn read_again(rig: &Rig, folder: &str, cache_control: &str) -> Result<()> {
    for index in 0..30 {
        let path = format!("{folder}class-{}/{index}", index % 10);
        rig.put_warm(&path, 10).await?;
        rig.via.get(&path).header("cache-control", cache_control).await?.source("hit");
    }
    Ok(())
}

#[tokio::test]
async fn it_names_the_prefix_whose_reads_wait_and_prints_a_rule_that_ends_that() -> Result<()> {
    let mut rig = Rig::start().await?;
    read_again(&rig, "data/sets/a $b/", "max-age=60").await?;
    rig.put_warm("data/sets/other/one", 10).await?;
    let text = printed(&rig.node, &["status"]).await?;
    for words in
        ["100% of hits wait for the origin under s3://data/sets/a $b/.", "of reads miss under s3://data/sets/a"]
    {
        assert!(text.contains(words), "{words}");
    }
    assert!(text.contains("`--dataset 's3://data/sets/a [$]b/'`"));
    let rule = text.split_once("add this rule:").and_then(|(_, rest)| rest.split_once("safe to remove"));
    rig.node.setup.tables = rule.context("no rule")?.0.to_owned();
    rig.node.setup.save()?;
    until("the rule is in force", async || Ok(rig.node.status().await?["rules"] != json!([]))).await?;
    assert_eq!(rig.node.status().await?["rules"][0]["prefix"], "data/sets/a $b/");
    assert!(!printed(&rig.node, &["status"]).await?.contains("of hits wait"));
    Ok(())
}

#[tokio::test]
async fn it_never_advises_a_key_that_the_rule_has() -> Result<()> {
    let rig = Rig::with(
        "[[rule]]\nprefix = 'data/all/'\nmax_age = 'forever'\ngrant = 'prefix'\n\
         [[rule]]\nprefix = 'data/half/'\nmax_age = '1h'",
    )
    .await?;
    read_again(&rig, "data/all/", "no-cache").await?;
    let text = printed(&rig.node, &["status"]).await?;
    assert!(text.contains("wait for the origin under s3://data/all/. The rule \"data/all/\" lacks nothing"));
    assert!(!text.contains("max_age") && !text.contains("grant"));
    read_again(&rig, "data/half/", "no-cache").await?;
    let text = printed(&rig.node, &["status"]).await?;
    assert!(text.contains("add to it:\n    grant = \"prefix\"\n") && !text.contains("max_age"));
    Ok(())
}

#[tokio::test]
async fn nothing_is_saved_while_the_origin_has_sent_more_than_was_read() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/large", MIB).await?;
    rig.put("data/larger", 3 * MIB);
    rig.via.head("data/larger").range("0-0").await?.is(206);
    rig.via.get("data/large").await?.source("hit");
    let text = printed(&rig.node, &["status"]).await?;
    assert!(text.contains("saved: no bytes, as the origin sent 4.00 MiB to serve 2.00 MiB"));
    assert_eq!(rig.node.status().await?["traffic"]["saved"]["bytes"], 0);
    Ok(())
}

#[tokio::test]
async fn readers_who_share_a_head_all_count_as_waiting() -> Result<()> {
    let rig = Rig::start().await?;
    rig.put_warm("data/set/one", 10).await?;
    for reading in (0..30).map(|_| begin(rig.via.get("data/set/one"))).collect::<Vec<_>>() {
        reading.await??.source("hit");
    }
    let traffic = &rig.node.status().await?["traffic"];
    assert_eq!((&traffic["waiting_hits"][""]["data/set/"], &traffic["saved"]["requests"]), (&30.into(), &0.into()));
    Ok(())
}

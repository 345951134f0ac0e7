//! `serve --dataset`, and `datasets` in the file.

use serde_json::{Value, json};

use crate::support::*;

fn flags(words: &[&str]) -> Vec<String> {
    words.iter().map(ToString::to_string).collect()
}

/// Each rule's prefix, `max_age` and whether it has `grant = "prefix"`.
async fn rules(node: &Node) -> Result<Value> {
    let brief = |rule: &Value| json!([rule["prefix"], rule["max_age_seconds"], rule["grants_prefix"]]);
    Ok(node.status().await?["rules"].as_array().into_iter().flatten().map(brief).collect())
}

#[tokio::test]
async fn the_flag_lets_a_reader_of_one_object_read_the_cached_others_without_the_origin() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.args = flags(&["--dataset", "s3://data/a/", "--dataset=s3://data/b/"])).await?;
    rig.store.set_user(User::new(&keys("alice")).allow(&[Action::Read], "data/"));
    rig.store.set_user(User::new(&keys("bob")));
    for (folder, requests) in [("a", 0), ("b", 0), ("c", 1)] {
        let [first, second] = [1, 2].map(|index| format!("data/{folder}/{index}"));
        rig.put_warm(&first, KIB).await?;
        let data = rig.put_warm(&second, KIB).await?;
        rig.node.client("alice").get(&first).await?.is(200);
        rig.store.reset_counts();
        rig.node.client("alice").get(&second).await?.holds(&data).source("hit");
        assert_eq!(rig.store.requests().len(), requests, "{folder}");
        rig.node.client("bob").get(&second).await?.is(403);
    }
    Ok(())
}

#[tokio::test]
async fn flags_the_files_list_and_its_rules_add_up_also_after_a_reload() -> Result<()> {
    let mut rig = Rig::set_up(|setup| {
        setup.env.push(("NEARSIDE_DATASET", "s3://data/a/, s3://data/b/,s3://data/a/".into()));
        setup.tables = "[[rule]]\nprefix = 's3://data/b/'\nmax_age = '1h'\n[[rule]]\nprefix = 'data/a/live/'".into();
    })
    .await?;
    let expected = json!([["data/b/", 3600.0, true], ["data/a/live/", 0.0, false], ["data/a/", null, true]]);
    assert_eq!(rules(&rig.node).await?, expected);

    let flagged = [json!(["data/a/", null, true]), json!(["data/b/", null, true])];
    rig.node.setup.tables.clear();
    for (top, listed) in [("", &[][..]), ("datasets = ['s3://data/c']", &[json!(["data/c", null, true])]), ("", &[])] {
        rig.node.setup.top = top.into();
        rig.node.setup.save()?;
        let expected = json!([listed, &flagged].concat());
        until("the rules follow the file", async || Ok(rules(&rig.node).await? == expected)).await?;
        assert_eq!(rig.node.status().await?["problems"], json!([]));
    }
    Ok(())
}

#[tokio::test]
async fn a_slip_stops_the_start_with_its_cause() -> Result<()> {
    for (dataset, tables, cause) in [
        ("data/a/", "", "does not have the form s3://BUCKET/PREFIX"),
        ("s3://data/a/*.jpg", "", "wildcard"),
        ("s3://data/a/ s3://data/b/", "", "several data sets"),
        ("s3://data/a/", "[[rule]]\nprefix = 'data/a/'\nstage = 'disk'", "s3://data/a/ cannot be a data set"),
    ] {
        let mut setup = Setup::new("http://127.0.0.1:1")?;
        (setup.args, setup.tables) = (flags(&["--dataset", dataset]), tables.into());
        let refusal = setup.refusal().await?;
        assert!(refusal.contains(cause), "{refusal}");
    }
    Ok(())
}

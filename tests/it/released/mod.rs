//! The names that were released, which programs and other nodes rely on. The files beside this one list them.
//!
//! A name may be added to a list. One that is changed or removed needs an upgrade step in the changelog.

mod metrics;
mod peers;

use std::collections::BTreeSet;
use std::process::Command;
use std::time::SystemTime;

use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;

use crate::support::pool::{Pool, SECRET, credentials};
use crate::support::staging::last_line;
use crate::support::*;

/// The first word of each line under the heading, and the rest of it.
fn entries(list: &str) -> impl Iterator<Item = (&str, &str)> {
    list.lines().skip(1).map(|line| line.split_once(' ').unwrap_or((line, "")))
}

#[track_caller]
fn assert_fields(object: &Value, names: &str) {
    let found: BTreeSet<_> = object.as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    assert_eq!(found, names.split_whitespace().collect(), "{object}");
}

/// Runs the binary beside a file `config` with this text.
async fn run(words: &[&str], config: &str) -> Result<Process> {
    let (home, mut command) = (tempfile::tempdir()?, Command::new(binary()));
    std::fs::write(home.path().join("config"), config)?;
    command.args(words);
    let mut process = Process::spawn(command, home.path(), &[])?;
    process.exit().await?;
    Ok(process)
}

#[tokio::test]
async fn commands_flags_and_variables() -> Result<()> {
    for (command, flags) in entries(include_str!("commands.txt")) {
        let help = run(&[command, "--help"], "").await?.output();
        let (_, options) = help.split_once("\nOptions:").with_context(|| format!("no command {command}"))?;
        let mut found = BTreeSet::new();
        for option in options.split("\n      --").skip(1) {
            let flag = option.split_whitespace().next().unwrap_or_default();
            let variable = format!("[env: NEARSIDE_{}", flag.to_uppercase().replace('-', "_"));
            let has_variable = ["=", "]"].iter().any(|end| option.contains(&format!("{variable}{end}")));
            assert!(has_variable || command == "simulate", "{command} --{option}");
            found.insert(format!("--{flag}"));
        }
        assert_eq!(found, flags.split_whitespace().map(String::from).collect(), "{command}");
    }
    Ok(())
}

#[tokio::test]
async fn variables_that_are_no_flags() -> Result<()> {
    let pool = Pool::set_up(1, |_, setup| {
        setup.env.extend([("NEARSIDE_CLUSTER_NAME", "n".into()), ("NEARSIDE_CLUSTER_ZONE", "z".into())]);
        setup.env.push(("NEARSIDE_LOG", "debug".into()));
    });
    let mut node = pool.await?.nodes.remove(0);
    let status = node.status().await?;
    assert!(status["name"] == "n" && status["zone"] == "z", "{status}");
    node.client("nobody").get("data/k").await?.is(403);
    until("the log has detail", async || Ok(node.process.log().contains("DEBUG"))).await?;
    node.process.kill()?;
    node.setup.env = vec![("NEARSIDE_NODE_NAME", "no name".into())];
    assert!(node.setup.refusal().await?.contains("Kubernetes Node"));
    Ok(())
}

#[tokio::test]
async fn config_keys_and_choices() -> Result<()> {
    // With no rule to archive by, `tier` stops once it has read the file.
    let is_unknown = async |table: &str, line: String| {
        let text = format!("{}\n{line}\n", table.trim_matches('-'));
        anyhow::Ok(run(&["tier", "--config", "config"], &text).await?.log().contains("unknown"))
    };
    for (table, keys) in entries(include_str!("config.txt")) {
        assert!(is_unknown(table, "never_released = 0.5".into()).await?, "{table}");
        for (key, choices) in keys.split(' ').map(|key| key.split_once('=').unwrap_or((key, ""))) {
            assert!(!is_unknown(table, format!("{key} = 0.5")).await?, "{table} {key}");
            for choice in choices.split_terminator('|') {
                assert!(!is_unknown(table, format!("{key} = {choice:?}")).await?, "{table} {key} {choice}");
                assert!(is_unknown(table, format!("{key} = \"{choice}x\"")).await?, "{table} {key} {choice}");
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn routes_and_their_replies() -> Result<()> {
    const LOADING: &str = "objects bytes done_bytes done failed failures unlisted skipped copies";
    const FLUSHING: &str = "pending_writes pending_bytes sent_bytes done failures stuck";
    let pool = Pool::set_up(1, |_, setup| setup.top = format!("socket = {:?}", setup.path("socket"))).await?;
    let (node, admin) = (&pool.nodes[0], Client::new(pool.nodes[0].admin, Some(keys("admin"))));
    for route in ["healthz", "readyz", "metrics", "status", "status/cluster"] {
        admin.get(route).await?.is(200);
    }
    pool.put_many("data/a/", 1, 1);
    assert_fields(&last_line(admin.post("warm-list", "0\n").query("prefix", "s3://data/a/").await?)?, LOADING);
    for (call, fields) in [("warm", LOADING), ("evict", LOADING), ("flush", FLUSHING)] {
        assert_fields(&last_line(admin.post(call, "").query("prefix", "s3://data/a/").await?)?, fields);
    }
    let on_s3_port = |call| pool.via(0).post("data", "").query("x-nearside", call).query("prefix", "a/");
    assert_fields(&last_line(on_s3_port("flush").await?)?, FLUSHING);
    assert_fields(&last_line(on_s3_port("warm").query("pin", "true").await?)?, LOADING);
    assert_fields(&last_line(on_s3_port("warm").query("everywhere", "true").await?)?, LOADING);
    assert_fields(&last_line(on_s3_port("evict").await?)?, LOADING);
    on_s3_port("warm").query("pin", "perhaps").await?.is_error(400, "InvalidArgument");

    let mut socket = tokio::net::UnixStream::connect(node.setup.path("socket")).await?;
    let (hand_in, mut reply) = ("POST /?x-nearside=hand-in HTTP/1.1\r\nconnection: close\r\n\r\n", String::new());
    tokio::io::AsyncWriteExt::write_all(&mut socket, hand_in.as_bytes()).await?;
    tokio::io::AsyncReadExt::read_to_string(&mut socket, &mut reply).await?;
    assert!(reply.to_lowercase().contains(&format!("\r\nx-nearside-listen: {}\r\n", node.listen)), "{reply}");

    node.set("nothing_is_loopback", 1).await?;
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes())?.chain_update(format!("admin {now} GET /status"));
    let proof = format!("{now}.{}", hex::encode(mac.finalize().into_bytes()));
    node.admin().get("status").await?.is(403);
    node.admin().get("status").header("x-nearside-proof", proof).await?.is(200);
    Ok(())
}

#[tokio::test]
async fn fields_of_the_access_log_and_of_commands() -> Result<()> {
    let mut rig = tiers::rig_with(|setup| setup.tables += "archive_by = \"copy\"\n[log]\naccess = true\n").await?;
    rig.via.get("data/k").await?.is(404);
    until("the request is logged", async || Ok(rig.node.process.output().ends_with('\n'))).await?;
    assert_fields(
        &serde_json::from_str(&rig.node.process.output())?,
        "time request_id client access_key method bucket key parameters range rule status error source \
         origin_request_id received_bytes sent_bytes is_complete first_byte_seconds seconds",
    );
    tiers::stop(&mut rig.node).await?;

    let printed = async |mut command: Process| {
        command.exit().await?;
        anyhow::Ok(serde_json::from_str::<Value>(&command.output())?)
    };
    let tier = printed(tiers::begin_tier(&rig, 61, &[])?).await?;
    assert_fields(&tier, "as_of dry_run unarchive rules");
    assert_fields(
        &tier["rules"][0],
        "prefix archive_after_days archive_class known_after known_after_cause hot warm cold archive archived \
         archived_but_read way refusal due moved left failed failures saving_per_month due_saving_per_month error",
    );
    assert_fields(&tier["rules"][0]["due"], "objects bytes");
    assert_eq!(tier["rules"][0]["way"], "copy");

    rig.node.setup.env = credentials("admin").into();
    let doctor = printed(rig.node.setup.spawn_as(&["doctor", "--json", "--quick"])?).await?;
    assert_fields(&doctor, "ok checks");
    assert_fields(&doctor["checks"][0], "check subject outcome found fix");
    Ok(())
}

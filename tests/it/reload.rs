//! New identities, rules, peers and certificates are taken up while the node runs.

use rustix::process::Signal;
use serde_json::json;

use crate::support::pool::{Pool, until_peers};
use crate::support::staging::{Site, Stage, last_line};
use crate::support::tiers::ARCHIVING;
use crate::support::tls::Authority;
use crate::support::*;

const RELOADED: &str = "reloaded the settings";
const REFUSED: &str = "the old settings stay";

async fn until_logged_again(node: &Node, words: &str, change: impl FnOnce() -> Result<()>) -> Result<()> {
    let count = || node.process.log().matches(words).count();
    let before = count();
    change()?;
    until(&format!("the log says {words:?}"), async || Ok(count() > before)).await
}

/// Saves the node's set-up, and signals.
async fn hang_up(node: &Node, outcome: &str) -> Result<()> {
    until_logged_again(node, outcome, || node.setup.save().and_then(|_| node.process.signal(Signal::HUP))).await
}

async fn map_admin_to_bob(node: &mut Node) -> Result<()> {
    let profile = "[bob]\naws_access_key_id = bob\naws_secret_access_key = secret-of-bob\n";
    node.setup.write(".aws/credentials", profile);
    node.setup.identities =
        "[[identity]]\naccess_key = \"admin\"\nsecret_key = \"secret-of-admin\"\nprofile = \"bob\"".into();
    hang_up(node, RELOADED).await
}

#[tokio::test]
async fn identities_change_under_an_open_connection_and_a_running_read() -> Result<()> {
    let mut rig = Rig::start().await?;
    ["alice", "carol"].iter().for_each(|name| rig.store.set_user(User::admin(&keys(name))));
    let (data, gate) = (rig.put("data/one", MIB), Gate::default());
    let (alice, carol) = (rig.node.client("alice"), rig.node.client("carol"));
    let mut connection = alice.connect().await?;
    connection.send(carol.get("data/one").build()?).await?.is_error(403, "InvalidAccessKeyId");
    rig.store.fail(1, Fault::HoldBody(KIB, gate.clone()), on("GET", "data/one"));
    let running = begin(alice.get("data/one"));
    until_held(&gate).await?;

    let secret_file = rig.node.setup.write("carol", &keys("carol").secret_key);
    rig.node.setup.identities = format!("[[identity]]\naccess_key = \"carol\"\nsecret_key_file = {secret_file:?}");
    hang_up(&rig.node, RELOADED).await?;
    gate.open();
    running.await??.holds(&data);
    connection.send(carol.get("data/one").build()?).await?.holds(&data);
    connection.send(alice.get("data/one").build()?).await?.is_error(403, "InvalidAccessKeyId");

    // A file that the config file names is watched too.
    until_logged_again(&rig.node, RELOADED, || Ok(std::fs::write(&secret_file, "rotated")?)).await?;
    connection.send(carol.get("data/one").build()?).await?.is_error(403, "SignatureDoesNotMatch");
    Ok(())
}

#[tokio::test]
async fn a_key_that_stands_for_someone_else_inherits_no_permission() -> Result<()> {
    let mut rig = Rig::with(FOREVER).await?;
    rig.store.set_user(User::new(&keys("bob")));
    rig.put_warm("data/one", 10).await?;
    map_admin_to_bob(&mut rig.node).await?;
    rig.via.get("data/one").await?.is_error(403, "AccessDenied");
    Ok(())
}

#[tokio::test]
async fn a_warm_that_began_as_the_old_identity_earns_the_new_one_nothing() -> Result<()> {
    let mut rig = Rig::with(FOREVER).await?;
    rig.store.set_user(User::new(&keys("bob")));
    rig.put("data/one", 10);
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldReply(gate.clone()), |request| request.param("list-type").is_some());
    let warm = begin(rig.via.post("data", "").query("x-nearside", "warm"));
    until_held(&gate).await?;
    map_admin_to_bob(&mut rig.node).await?;
    gate.open();
    assert_eq!(last_line(warm.await??)?["done_bytes"], 10);
    rig.via.get("data/one").await?.is_error(403, "AccessDenied");
    Ok(())
}

#[tokio::test]
async fn every_key_of_rules_that_were_not_taken_up_awaits_the_restart() -> Result<()> {
    let mut rig = Rig::with("[[rule]]\nprefix = \"data/\"\n").await?;
    rig.node.setup.tables = FOREVER.into();
    hang_up(&rig.node, RELOADED).await?;
    // `max_age` is back at what it was at the start, but `forever` stays in force. A node has no use for prices.
    rig.node.setup.tables = format!("{ARCHIVING}[prices]\nSTANDARD = 0.023\n");
    hang_up(&rig.node, "need a restart").await?;
    assert_eq!(rig.node.status().await?["config"]["needs_restart"], json!(["rule.archive_after", "rule.max_age"]));
    assert_eq!(rig.node.metric("nearside_config_keys_awaiting_restart", &[]).await?, 2.0);

    rig.node.setup.tables = FOREVER.into();
    hang_up(&rig.node, RELOADED).await?;
    rig.node.until_zero("nearside_config_keys_awaiting_restart").await
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_a_key_that_needs_a_restart_is_named() -> Result<()> {
    let mut rig = Rig::start().await?;
    rig.put_warm("data/one", 10).await?;
    let asks_origin = async |via: &Client, store: &Store| {
        via.get("data/one").await?.source("hit");
        store.reset_counts();
        via.get("data/one").await?.source("hit");
        anyhow::Ok(!store.requests().is_empty())
    };
    rig.node.setup.tables = format!("{FOREVER}grnat = \"prefix\"");
    hang_up(&rig.node, "did you mean `grant`").await?;
    let empty = || Ok(std::fs::write(rig.node.setup.path("nearside.toml"), "")?);
    until_logged_again(&rig.node, "is empty", empty).await?;
    assert!(asks_origin(&rig.via, &rig.store).await?);
    assert_eq!(rig.node.metric("nearside_config_last_reload_successful", &[]).await?, 0.0);

    (rig.node.setup.tables, rig.node.setup.cache_size) = (FOREVER.into(), "2GiB");
    hang_up(&rig.node, "need a restart keys=\"cache.size\"").await?;
    assert!(!asks_origin(&rig.via, &rig.store).await?);
    assert_eq!(rig.node.status().await?["config"], json!({ "error": null, "needs_restart": ["cache.size"] }));
    assert_eq!(rig.node.metric("nearside_config_last_reload_successful", &[]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_new_certificate_serves_new_connections_once_its_key_is_there() -> Result<()> {
    let (old, new) = (Authority::new()?, Authority::new()?);
    let rig = Rig::set_up(|setup| {
        let (cert, key) = (setup.write("cert.pem", &old.cert_pem), setup.write("key.pem", &old.key_pem));
        setup.tables = format!("[tls]\ncert_file = {cert:?}\nkey_file = {key:?}");
    })
    .await?;
    let data = rig.put("data/one", 10);
    let trusting = |authority: &Authority| Client { tls: Some(authority.client.clone()), ..rig.via.clone() };
    let mut connection = trusting(&old).connect().await?;

    rig.node.setup.write("cert.pem", &new.cert_pem);
    hang_up(&rig.node, REFUSED).await?;
    trusting(&old).get("data/one").await?.holds(&data);
    until_logged_again(&rig.node, RELOADED, || Ok(std::fs::write(rig.node.setup.path("key.pem"), &new.key_pem)?))
        .await?;
    trusting(&new).get("data/one").await?.holds(&data);
    assert!(trusting(&old).get("data/one").await.is_err());
    connection.send(rig.via.get("data/one").build()?).await?.holds(&data);
    Ok(())
}

#[tokio::test]
async fn staging_follows_the_rules_and_pending_writes_still_move() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let mut node = site.node().await?;
    let (via, data, gate) = (node.client("admin"), pattern(1, 4 * KIB), site.hold_moves());
    via.put("data/first", data.clone()).await?.is(200);

    node.setup.tables = node.setup.tables.replace("data/", "data/later/");
    hang_up(&node, RELOADED).await?;
    node.until_staging().await?;
    for path in ["data/second", "data/later/third"] {
        via.put(path, data.clone()).await?.is(200);
    }
    assert_eq!(
        ["data/first", "data/second", "data/later/third"].map(|path| site.is_pointer(path)),
        [true, false, true]
    );
    via.get("data/first").await?.holds(&data).source("staged");

    node.setup.tables = node.setup.tables.replace("\"disk\"", "\"s3://near\"").replace("stage_copies = 1", "");
    hang_up(&node, "rule.stage").await?;
    until("the restart is due", async || Ok(node.status().await?["config"]["needs_restart"][0].is_string())).await?;
    assert_eq!(node.staging().await?["rules"][0]["is_staging"], true);
    gate.open();
    site.until_moved("data/first", &data).await
}

#[tokio::test]
async fn peers_come_and_go() -> Result<()> {
    let mut pool = Pool::of(2).await?;
    let (node, other) = (&mut pool.nodes[0], format!(", \"{}\"", pool.ports[1].addr()));
    let with_both = node.setup.tables.clone();
    for (tables, peers) in [(with_both.replace(&other, ""), 0), (with_both, 1)] {
        node.setup.tables = tables;
        hang_up(node, RELOADED).await?;
        until_peers(node, "pooled", peers).await?;
    }
    node.setup.write("secret", "a-secret-that-the-others-lack");
    hang_up(node, "need a restart keys=\"cluster.secret_file\"").await
}

#[tokio::test]
async fn peers_take_up_new_certificates() -> Result<()> {
    let write = |setup: &Setup, authority: &Authority| {
        let files = [("cert", &authority.cert_pem), ("key", &authority.key_pem), ("ca", &authority.ca_pem)];
        files.map(|(name, pem)| format!("{name}_file = {:?}\n", setup.write(name, pem))).concat()
    };
    let (old, new) = (Authority::new()?, Authority::new()?);
    let mut pool = Pool::set_up(2, |_, setup| {
        let keys = write(setup, &old);
        setup.tables += &keys;
    })
    .await?;
    pool.nodes.iter().for_each(|node| drop(write(&node.setup, &new)));
    hang_up(&pool.nodes[0], RELOADED).await?;
    pool.nodes[1].restart().await?;
    pool.until_whole().await?;
    let (path, data) = pool.put_owned_by(1, KIB).await?;
    pool.via(1).get(&path).await?.holds(&data);
    pool.settle().await?;
    until("a peer serves it", async || {
        let reply = pool.via(0).get(&path).header("cache-control", "no-cache").await?;
        Ok(reply.header("x-nearside-cache") == Some("peer"))
    })
    .await
}

#[tokio::test]
async fn a_removed_rule_leaves_no_series_to_alert_on() -> Result<()> {
    let rule = |prefix| format!("[[rule]]\nprefix = \"data/{prefix}/\"\nstage = \"disk\"\nstage_copies = 1\n");
    let mut rig = Rig::with(&(rule("gone") + &rule("kept"))).await?;
    let series = async |node: &Node, labels: &[&str]| node.scrape().await?.values("nearside_rule_staging", labels);
    until("both rules are probed", async || Ok(series(&rig.node, &[]).await?.len() == 2)).await?;
    rig.node.setup.tables = rule("kept");
    hang_up(&rig.node, RELOADED).await?;
    assert_eq!(series(&rig.node, &["rule=\"data/gone/\""]).await?.len(), 0);
    assert_eq!(series(&rig.node, &["rule=\"data/kept/\""]).await?.len(), 1);
    Ok(())
}

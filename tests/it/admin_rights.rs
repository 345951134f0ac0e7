//! What a local user who is neither root nor the node's may do on the admin port.

use std::os::unix::process::CommandExt;

use crate::support::pool::{Pool, credentials};
use crate::support::*;

const PINNED: &str = "nearside_cache_pinned_bytes";
const STRANGER: u32 = 65_533;

/// Only root can become another user.
fn can_switch_user() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        assert!(std::env::var_os("CI").is_none(), "this test needs root");
        eprintln!("NOT RUN: this test needs root");
    }
    is_root
}

/// Gives what the command printed, or else its complaint.
async fn run_as(uid: u32, node: &Node, user: Option<&str>, words: &[&str]) -> Result<Result<String, String>> {
    // The build folder may be closed to other users.
    let home = tempfile::tempdir()?;
    let program = home.path().join("nearside");
    anyhow::ensure!(std::process::Command::new("cp").arg(binary()).arg(&program).status()?.success(), "no copy");
    std::os::unix::fs::chown(home.path(), Some(uid), Some(uid))?;
    let mut command = std::process::Command::new(program);
    command.uid(uid).gid(uid).args(words).arg("--admin").arg(node.admin.to_string());
    let mut process = Process::spawn(command, home.path(), &user.map_or(Vec::new(), |it| credentials(it).into()))?;
    Ok(if process.exit().await?.success() { Ok(process.output()) } else { Err(process.log()) })
}

#[tokio::test]
async fn another_user_changes_and_learns_only_what_its_keys_may_list() -> Result<()> {
    if !can_switch_user() {
        return Ok(());
    }
    let pool = Pool::of(1).await?;
    let node = &pool.nodes[0];
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::List], "data/private/"));
    pool.store.set_user(User::new(&keys("bob")).allow(&[Action::List], "data/public/"));
    pool.put_many("data/private/", 7, KIB);
    pool.run(0, "admin", &["warm", "s3://data/private/", "--pin"]).await?.unwrap();
    // It waits for the origin, so `status` counts it under its folder.
    pool.via(0).get("data/private/0").await?.source("hit");
    let pinned = node.metric(PINNED, &[]).await?;
    for user in [None, Some("bob"), Some("carol")] {
        for command in ["evict", "flush"] {
            let refusal = run_as(STRANGER, node, user, &[command, "s3://data/private/"]).await?.unwrap_err();
            assert!(refusal.contains("403") && !refusal.contains("objects"), "{refusal}");
        }
    }
    assert_eq!((node.metric(PINNED, &[]).await?, pool.blocks()), (pinned, 7));
    for words in [&["status"][..], &["status", "--json"], &["status", "--cluster", "--json"], &["flush"]] {
        let shown = run_as(STRANGER, node, None, words).await?.unwrap();
        assert!(!shown.contains("private"), "{shown}");
    }
    assert!(pool.run(0, "carol", &["status"]).await?.unwrap().contains("s3://data/private/"));

    run_as(STRANGER, node, Some("alice"), &["flush", "s3://data/private/"]).await?.unwrap();
    let said = run_as(STRANGER, node, Some("alice"), &["evict", "s3://data/private/"]).await?.unwrap();
    assert!(said.starts_with("evicted 7 objects"), "{said}");
    assert_eq!((node.metric(PINNED, &[]).await?, pool.blocks()), (0.0, 0));
    Ok(())
}

#[tokio::test]
async fn the_nodes_own_user_needs_no_keys() -> Result<()> {
    if !can_switch_user() {
        return Ok(());
    }
    let rig = Rig::set_up(|setup| setup.unprivileged = true).await?;
    rig.put_warm("data/k", KIB).await?;
    run_as(STRANGER, &rig.node, None, &["evict", "s3://data/"]).await?.unwrap_err();
    run_as(65_534, &rig.node, None, &["evict", "s3://data/"]).await?.unwrap();
    assert!(rig.node.blocks().is_empty());
    Ok(())
}

//! A rig whose rule archives `data/` after 60 days, and ways to run `nearside tier` on it.

use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::{Bytes, KIB, Node, Process, Result, Rig, Setup, binary, keys, until};

pub const DAY: u64 = 86_400;
pub const SIZE: usize = 200 * KIB;
pub const ARCHIVING: &str = "[[rule]]\nprefix = \"data/\"\narchive_after = \"60d\"\n";

pub const BY_COPY: &str = "archive_by = \"copy\"\n";

pub fn archiving(setup: &mut Setup) {
    let admin = keys("admin");
    setup.env.extend([("AWS_ACCESS_KEY_ID", admin.access_key), ("AWS_SECRET_ACCESS_KEY", admin.secret_key)]);
    setup.tables += ARCHIVING;
}

/// It moves by copy, as the embedded store acts on no lifecycle rule.
pub async fn rig() -> Result<Rig> {
    rig_with(|setup| setup.tables += BY_COPY).await
}

pub async fn rig_with(change: impl FnOnce(&mut Setup)) -> Result<Rig> {
    avoid_midnight().await?;
    Rig::set_up(|setup| {
        archiving(setup);
        change(setup);
    })
    .await
}

pub async fn avoid_midnight() -> Result<()> {
    // The tests count in days from now, so none may run across midnight.
    let left = DAY - SystemTime::now().duration_since(SystemTime::UNIX_EPOCH)?.as_secs() % DAY;
    if left < 120 {
        tokio::time::sleep(Duration::from_secs(left + 1)).await;
    }
    Ok(())
}

/// With `data/idle`, which nobody reads, and the node shut down.
pub async fn idle_rig() -> Result<(Rig, Bytes)> {
    left_idle(rig().await?).await
}

/// The same with the default way to move.
pub async fn idle_rig_by_tag() -> Result<(Rig, Bytes)> {
    left_idle(rig_with(|_| {}).await?).await
}

async fn left_idle(mut rig: Rig) -> Result<(Rig, Bytes)> {
    let data = rig.put("data/idle", SIZE);
    stop(&mut rig.node).await?;
    Ok((rig, data))
}

pub async fn stop(node: &mut Node) -> Result<()> {
    node.process.terminate()?;
    anyhow::ensure!(node.process.exit().await?.success(), "the node did not stop well");
    Ok(())
}

/// Moves the node's clock to that many days from now, and waits until it has saved what it had.
pub async fn go_to_day(node: &Node, day: u64) -> Result<()> {
    until_saved_after(node, async || node.set("clock_offset_s", day * DAY).await).await
}

pub async fn until_saved_after(node: &Node, cause: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let saves = async || node.metric("nearside_access_saves_total", &[]).await;
    let before = saves().await?;
    cause().await?;
    until("the node has saved", async || Ok(saves().await? > before)).await
}

pub fn date(day: u64) -> String {
    humantime::format_rfc3339(SystemTime::now() + Duration::from_secs(day * DAY)).to_string()[..10].to_owned()
}

pub fn command(rig: &Rig, arguments: &[&str]) -> Result<Process> {
    let setup = &rig.node.setup;
    let mut command = Command::new(binary());
    command.args(arguments).arg("--config").arg(setup.path("nearside.toml"));
    Process::spawn(command, setup.home.path(), &setup.env)
}

pub fn begin_tier(rig: &Rig, day: u64, flags: &[&str]) -> Result<Process> {
    command(rig, &[&["tier", "--json", "--as-of", &date(day)], flags].concat())
}

/// Whether the run succeeded, and its report on the first rule.
pub async fn outcome(mut run: Process) -> Result<(bool, Value)> {
    let is_success = run.exit().await?.success();
    Ok((is_success, serde_json::from_str::<Value>(&run.output())?["rules"][0].clone()))
}

pub async fn tier(rig: &Rig, day: u64, flags: &[&str]) -> Result<Value> {
    let (is_success, report) = outcome(begin_tier(rig, day, flags)?).await?;
    anyhow::ensure!(is_success, "the run failed: {report}");
    Ok(report)
}

/// The objects that are Hot, Warm, Cold and Archive.
pub fn counts(report: &Value) -> [u64; 4] {
    ["hot", "warm", "cold", "archive"].map(|tier| report[tier]["objects"].as_u64().unwrap())
}

pub fn class(rig: &Rig, path: &str) -> String {
    rig.store.object(path).unwrap().storage_class
}

/// The paths of the access pages whose keys contain `part`.
pub fn pages(rig: &Rig, part: &str) -> Vec<String> {
    let keys = rig.store.keys("data").into_iter().filter(|key| key.starts_with(".nearside/") && key.contains(part));
    keys.map(|key| format!("data/{key}")).collect()
}

//! A node that cannot write its notes serves reads all the same, and nothing that it served is archived.

use rustix::fs::{CWD, Mode, mkfifoat};
use sha2::{Digest, Sha256};

use crate::support::pool::{Pool, credentials};
use crate::support::tiers::*;
use crate::support::*;

fn is_note(request: &Logged) -> bool {
    request.method == "PUT" && request.path.contains(".nearside/")
}

fn alice_may_only_read(store: &Store) {
    store.set_user(User::new(&keys("alice")).allow(&[Action::Read, Action::List], ""));
}

/// A node that has registered before, and now runs with keys that only read. `tier` keeps `admin`'s.
async fn with_read_only_keys() -> Result<(Rig, Bytes)> {
    let (mut rig, data) = idle_rig_by_tag().await?;
    alice_may_only_read(&rig.store);
    rig.node.setup.env.extend(credentials("alice"));
    rig.crash_and_restart().await?;
    rig.node.setup.env.extend(credentials("admin"));
    Ok((rig, data))
}

async fn problems(node: &Node) -> Result<String> {
    Ok(node.status().await?["problems"].to_string())
}

async fn due_on_day_61(rig: &Rig, flags: &[&str]) -> Result<u64> {
    Ok(counts(&tier(rig, 61, &[&["--dry-run"], flags].concat()).await?)[3])
}

#[tokio::test]
async fn read_only_keys_serve_reads_and_hold_archiving_back() -> Result<()> {
    let (mut rig, data) = with_read_only_keys().await?;
    go_to_day(&rig.node, 51).await?;
    assert_eq!(due_on_day_61(&rig, &[]).await?, 1);
    rig.via.get("data/idle").await?.holds(&data);
    rig.via.post("data", "").query("x-nearside", "warm").await?.ok()?;
    assert!(rig.node.process.log().contains("archiving there is held back"));
    // The mark outlasts the node.
    rig.node.process.kill()?;
    let report = tier(&rig, 61, &["--ignore-lost-nodes"]).await?;
    assert_eq!(counts(&report), [1, 0, 0, 0], "{report}");
    assert!(report["known_after_cause"].as_str().unwrap().contains("did not note"), "{report}");

    rig.node.restart().await?;
    stop(&mut rig.node).await?;
    let report = tier(&rig, 1, &[]).await?;
    assert!(report["known_after_cause"].as_str().unwrap().contains("served reads that it did not note"), "{report}");
    assert_eq!(report["known_after"], date(0));
    Ok(())
}

#[tokio::test]
async fn no_read_goes_ahead_of_its_mark_on_a_slow_disk() -> Result<()> {
    let (mut rig, data) = with_read_only_keys().await?;
    go_to_day(&rig.node, 51).await?;
    // The node reads the file before it writes it, and a pipe keeps it waiting.
    let file = rig.node.setup.path("state/access.json");
    let stored = std::fs::read(&file)?;
    std::fs::remove_file(&file)?;
    mkfifoat(CWD, &file, Mode::RWXU)?;
    let first = begin(rig.via.get("data/idle"));
    until("a read is unnoted", async || Ok(rig.node.process.log().contains("served but not noted"))).await?;
    let second = begin(rig.via.get("data/idle"));
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert!(!first.is_finished() && !second.is_finished());
    first.abort();
    until("the first has hung up", async || Ok(rig.node.metric("nearside_connections", &[]).await? == 1.0)).await?;
    std::fs::write(&file, stored)?;
    second.await??.holds(&data);
    rig.node.process.kill()?;
    assert_eq!(due_on_day_61(&rig, &["--ignore-lost-nodes"]).await?, 0);
    Ok(())
}

#[tokio::test]
async fn status_the_metrics_and_doctor_say_that_notes_cannot_be_written() -> Result<()> {
    let (mut rig, _) = with_read_only_keys().await?;
    let said = problems(&rig.node).await?;
    assert!(["NOTES", "s3://data/", "403 AccessDenied"].iter().all(|words| said.contains(words)), "{said}");
    assert_eq!(rig.node.metric("nearside_access_failing_rules", &[]).await?, 1.0);
    let ready = rig.node.admin().get("readyz").await?.is(200).text();
    assert!(ready.contains("holds archiving back") && !ready.contains("data"), "{ready}");
    rig.node.setup.env.extend(credentials("alice"));
    let mut doctor = command(&rig, &["doctor", "--quick"])?;
    assert!(!doctor.exit().await?.success() && doctor.output().contains("archiving is held back"));
    Ok(())
}

#[tokio::test]
async fn reads_are_noted_late_once_the_node_may_write() -> Result<()> {
    let (mut rig, _) = with_read_only_keys().await?;
    let data = rig.put("data/read", SIZE);
    go_to_day(&rig.node, 51).await?;
    rig.via.get("data/read").await?.holds(&data);
    rig.store.set_user(User::admin(&keys("alice")));
    rig.node.set("clock_offset_s", 51 * DAY + 60).await?;
    until("the node has caught up", async || Ok(problems(&rig.node).await? == "[]")).await?;
    stop(&mut rig.node).await?;
    assert_eq!(counts(&tier(&rig, 61, &["--dry-run"]).await?), [0, 1, 0, 1]);
    Ok(())
}

#[tokio::test]
async fn a_registration_that_hangs_holds_up_no_read() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    let data = rig.put_warm("data/a", SIZE).await?;
    go_to_day(&rig.node, 51).await?;
    let gate = Gate::default();
    rig.store.fail_always(Fault::HoldRequest(gate.clone()), is_note);
    for _ in 0..20 {
        rig.via.get("data/a").await?.holds(&data);
    }
    assert_eq!(gate.arrivals(), 1);
    assert_eq!(due_on_day_61(&rig, &[]).await?, 0);
    gate.open();
    Ok(())
}

#[tokio::test]
async fn a_slow_heartbeat_does_not_pass_for_the_registration_of_a_read() -> Result<()> {
    let (mut rig, data) = idle_rig_by_tag().await?;
    rig.crash_and_restart().await?;
    go_to_day(&rig.node, 50).await?;
    let (heartbeat, registration) = (Gate::default(), Gate::default());
    rig.store.fail(1, Fault::HoldRequest(heartbeat.clone()), is_note);
    rig.node.set("clock_offset_s", 51 * DAY).await?;
    until_held(&heartbeat).await?;
    rig.via.get("data/idle").await?.holds(&data);
    rig.store.fail(1, Fault::HoldRequest(registration.clone()), is_note);
    heartbeat.open();
    until_held(&registration).await?;
    rig.node.process.kill()?;
    assert_eq!(due_on_day_61(&rig, &["--ignore-lost-nodes"]).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_peer_that_may_write_records_the_reads_of_one_that_may_not() -> Result<()> {
    avoid_midnight().await?;
    let mut pool = Pool::set_up(2, |node, setup| {
        setup.tables += ARCHIVING;
        setup.env.extend(credentials(["alice", "admin"][node]));
    })
    .await?;
    alice_may_only_read(&pool.store);
    let rig = Rig::of(pool.store, pool.nodes.remove(1));
    let (reader, data) = (&mut pool.nodes[0], rig.put("data/read", SIZE));
    go_to_day(reader, 51).await?;
    reader.client("admin").get("data/read").await?.holds(&data);
    // `tier` has the other node's settings, and so does not see this one's `state_dir`.
    let is_recorded = async || Ok(tier(&rig, 61, &["--dry-run"]).await?["known_after"] == date(51));
    until("the peer has recorded the read", is_recorded).await?;
    reader.process.kill()?;
    assert_eq!(due_on_day_61(&rig, &["--ignore-lost-nodes"]).await?, 0);
    Ok(())
}

#[tokio::test]
async fn nothing_is_due_while_all_nodes_are_silent() -> Result<()> {
    let (mut rig, _) = idle_rig_by_tag().await?;
    let registration = pages(&rig, "/nodes/").remove(0);
    pages(&rig, "/").iter().for_each(|page| rig.store.remove(page));
    let then = std::time::UNIX_EPOCH.elapsed()?.as_secs() - DAY;
    let shift = format!(r#""began":{then},"saved":{then},"closed":true,"notes":0,"missed":0,"folded":0,"listed":0"#);
    let head = format!(r#"{{"shifts":{{"{}":{{"node":"n",{shift}}}}}}}"#, registration.rsplit('/').next().unwrap());
    let page = [b"NSACCESS\0\0\0\x01", &(head.len() as u32).to_be_bytes()[..], head.as_bytes()].concat();
    rig.store.put(&registration, [&page[..], &Sha256::digest(&page)].concat());

    assert_eq!(due_on_day_61(&rig, &[]).await?, 0);
    assert_eq!(due_on_day_61(&rig, &["--ignore-lost-nodes"]).await?, 1);
    rig.node.restart().await?;
    assert_eq!(due_on_day_61(&rig, &[]).await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_node_without_reads_is_not_silent() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    go_to_day(&rig.node, 1).await?;
    let before = pages(&rig, "/").len();
    for day in [2, 3] {
        go_to_day(&rig.node, day).await?;
        assert_eq!(pages(&rig, "/").len(), before + 1);
    }
    assert_eq!(tier(&rig, 61, &["--dry-run"]).await?["known_after"], date(0));
    Ok(())
}

#[tokio::test]
async fn notes_reach_a_bucket_that_wants_a_digest_with_every_put() -> Result<()> {
    let (mut rig, data) = idle_rig_by_tag().await?;
    // As Amazon S3 answers where the bucket has a default retention.
    let lacks_digest = |request: &Logged| request.method == "PUT" && request.header("content-md5").is_none();
    rig.store.fail_always(Fault::Error(400, "InvalidRequest"), lacks_digest);
    rig.crash_and_restart().await?;
    rig.via.get("data/idle").await?.holds(&data);
    assert_eq!(problems(&rig.node).await?, "[]");
    tier(&rig, 1, &[]).await?;
    assert_eq!(pages(&rig, "/summaries/").len(), 2);
    Ok(())
}

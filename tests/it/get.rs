//! `nearside get`

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::loans::with_socket;
use crate::support::pool::credentials;
use crate::support::*;

fn folder(rig: &Rig) -> PathBuf {
    rig.node.setup.path("job/model")
}

fn spawn(rig: &Rig, user: &str, endpoint: SocketAddr, socket: &str, url: &str) -> Result<Process> {
    let mut command = Command::new(binary());
    command.args(["get", url]).arg(folder(rig)).arg("--socket").arg(rig.node.setup.path(socket));
    let env = [&credentials(user)[..], &[("AWS_ENDPOINT_URL", format!("http://{endpoint}"))]].concat();
    Process::spawn(command, rig.node.setup.home.path(), &env)
}

/// What it printed, or else its complaint.
async fn ended(mut process: Process) -> Result<Result<String, String>> {
    Ok(if process.exit().await?.success() { Ok(process.output()) } else { Err(process.log()) })
}

async fn get(rig: &Rig, user: &str, url: &str) -> Result<Result<String, String>> {
    ended(spawn(rig, user, rig.node.listen, "socket", url)?).await
}

fn files(folder: &Path) -> BTreeMap<String, Bytes> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().display().to_string();
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => {
                found.extend(files(&entry.path()).into_iter().map(|(below, data)| (format!("{name}/{below}"), data)));
            }
            kind if kind.is_file() => drop(found.insert(name, fs::read(entry.path()).unwrap().into())),
            _ => {}
        }
    }
    found
}

fn put_model(rig: &Rig) -> BTreeMap<String, Bytes> {
    rig.put("data/m/folder/", 0);
    rig.put("data/m2/other", 9);
    let sizes = [("config", 100), ("empty", 0), ("a b+%/\u{e9}", 2 * MIB), ("weights", BLOCK + MIB)];
    sizes.map(|(name, size)| (name.to_owned(), rig.put(&format!("data/m/{name}"), size))).into()
}

#[tokio::test]
async fn it_copies_from_descriptors_and_skips_what_is_right() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    let mut model = put_model(&rig);
    assert!(get(&rig, "admin", "s3://data/m").await?.unwrap().starts_with("copied 4 files"));
    assert!(files(&folder(&rig)) == model);
    assert_eq!(rig.node.metric("nearside_sendfile_bytes_total", &[]).await?, 0.0);
    assert!(get(&rig, "admin", "s3://data/m/").await?.unwrap().contains("4 were up to date"));

    fs::write(folder(&rig).join("config"), [0; 100])?;
    model.insert("weights".into(), rig.put("data/m/weights", BLOCK + MIB));
    assert!(get(&rig, "admin", "s3://data/m/").await?.unwrap().starts_with("copied 2 files"));
    model.insert("other".into(), rig.store.data("data/m2/other").context("no object")?);
    get(&rig, "admin", "s3://data/m2/other").await?.unwrap();
    assert!(files(&folder(&rig)) == model);
    assert!(get(&rig, "admin", "s3://data/none").await?.unwrap_err().contains("no object at or under s3://data/none"));
    Ok(())
}

#[tokio::test]
async fn it_gets_the_same_without_a_socket_at_a_store_and_beyond_what_is_lent() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        with_socket(setup);
        setup.cache_size = "12MiB";
    });
    let rig = rig.await?;
    let model = put_model(&rig);
    for (endpoint, socket) in [(rig.store.addr(), "socket"), (rig.node.listen, "socket"), (rig.node.listen, "none")] {
        ended(spawn(&rig, "admin", endpoint, socket, "s3://data/m/")?).await?.unwrap();
        assert!(files(&folder(&rig)) == model, "{endpoint} {socket}");
        fs::remove_dir_all(folder(&rig))?;
        let has_served = rig.node.metric("nearside_reads_total", &[]).await? > 0.0;
        assert_eq!(has_served, endpoint == rig.node.listen);
    }
    Ok(())
}

#[tokio::test]
async fn no_key_or_link_leads_out_of_the_folder() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    let (outside, long) = (rig.node.setup.path("job/outside"), "n".repeat(256));
    fs::create_dir_all(&outside)?;
    fs::create_dir_all(folder(&rig))?;
    std::os::unix::fs::symlink(&outside, folder(&rig).join("link"))?;
    std::os::unix::fs::symlink(outside.join("target"), folder(&rig).join("replaced"))?;
    let absolute = format!("{}/absolute", outside.display());
    let hostile = ["../up", "a/../../up", &absolute, "a//b", "./c", "..", "link/through", &long, "both", "slash/"];
    hostile.iter().for_each(|name| drop(rig.put(&format!("data/m/{name}"), 9)));
    let kept = ["both/file", "replaced", "..dots", "back\\..\\slash"];
    let kept = kept.map(|name| (format!("model/{name}"), rig.put(&format!("data/m/{name}"), 9)));
    let complaint = get(&rig, "admin", "s3://data/m/").await?.unwrap_err();
    assert!(complaint.contains("10 failures") && complaint.contains("m/link/through"), "{complaint}");
    assert_eq!(files(&rig.node.setup.path("job")), kept.into());
    Ok(())
}

#[tokio::test]
async fn a_refusal_or_a_kill_leaves_no_file_and_a_change_no_mixed_one() -> Result<()> {
    let rig = Rig::set_up(with_socket).await?;
    rig.put_warm("data/private/k", 2 * MIB).await?;
    rig.store.set_user(User::new(&keys("alice")).allow(&[Action::List], "data"));
    let complaint = get(&rig, "alice", "s3://data/private/").await?.unwrap_err();
    assert!(complaint.contains("private/k") && complaint.contains("403 AccessDenied"), "{complaint}");
    let complaint = get(&rig, "alice", "s3://data/private/k").await?.unwrap_err();
    assert!(complaint.contains("answered 403"), "{complaint}");

    for is_killed in [true, false] {
        let gate = Gate::default();
        rig.put("data/m/k", BLOCK + 5);
        rig.store.fail(1, Fault::HoldRequest(gate.clone()), |request| {
            request.header("range").is_some_and(|range| range.starts_with("bytes=8388608-"))
        });
        let mut process = spawn(&rig, "admin", rig.node.listen, "socket", "s3://data/m/")?;
        until_held(&gate).await?;
        if is_killed {
            process.kill()?;
            assert!(files(&folder(&rig)).is_empty());
            rig.node.until_zero("nearside_cache_lent_bytes").await?;
        }
        let new = rig.put("data/m/k", BLOCK + 4);
        gate.open();
        if !is_killed {
            ended(process).await?.unwrap();
            assert!(files(&folder(&rig)) == [("k".into(), new)].into());
        }
        rig.node.settle().await?;
    }
    Ok(())
}

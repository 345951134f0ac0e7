//! A node deletes from a stage only what it can show to be nearside's.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(what_others_keep_in_a_stage_stays);

const DAY: u64 = 86_400;
/// As a crash leaves it, with the mark in its name.
const STRAY: &str = "data/0123456789abcdef01235241c644866b.00001.0011223344556677";

/// Puts something into the stage that is a month old.
fn plant(site: &Site, setup: &Setup, name: &str, bytes: impl Into<Bytes>) -> Result<()> {
    if site.stage == Stage::Bucket {
        site.near.behave(|store| store.date_offset_s = -30 * DAY as i64);
        site.near.put(&format!("near/stage/{name}"), bytes);
        site.near.behave(|store| store.date_offset_s = 0);
        return Ok(());
    }
    let path = setup.path(&format!("state/stage/{name}"));
    std::fs::create_dir_all(path.parent().context("no folder")?)?;
    std::fs::write(&path, bytes.into())?;
    Ok(std::fs::File::open(path)?.set_modified(SystemTime::now() - Duration::from_secs(30 * DAY))?)
}

async fn what_others_keep_in_a_stage_stays(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let setup = site.setup("")?;
    let md5 = |seed| etag_of(&pattern(seed, 9)).replace('"', "");
    let mut foreign = [
        format!("data/{}", md5(1)),
        format!("data/{}.00001.0011223344556677", md5(2)),
        format!("data/{}", md5(3)),
        format!("uploads/{}", md5(3)),
        format!("uploads/{}", md5(4)),
        format!("parts/{}.00001", md5(5)),
        format!("moves/{}.{}", md5(6), &md5(6)[..24]),
        format!("tmp/{}", md5(7)),
        "tmp/folder/notes.txt".to_owned(),
    ];
    for name in foreign.iter().map(String::as_str).chain([STRAY]) {
        plant(&site, &setup, name, "{}\n")?;
    }
    let node = setup.start().await?;
    node.until_staging().await?;
    let is_swept = async || Ok(!site.staged(&node).iter().any(|name| name == STRAY));
    until("the first sweep has begun", is_swept).await?;
    plant(&site, &node.setup, STRAY, "x")?;
    let mut hours = 0;
    until("a second sweep shows that the first has ended", async || {
        hours += 1;
        node.set("clock_offset_s", hours * 3600).await?;
        is_swept().await
    })
    .await?;
    let mut left = site.staged(&node);
    // A probe's data comes and goes.
    left.retain(|name| foreign.contains(name));
    left.sort();
    foreign.sort();
    assert_eq!(left, foreign);
    Ok(())
}

fn sealed(note: &Value) -> String {
    let line = note.to_string();
    format!("{line}\n{{\"version\":1,\"crc32c\":{}}}\n", crc_fast::crc32_iscsi(line.as_bytes()))
}

/// Release 0.1.0 drew all of a group at random.
#[tokio::test]
async fn writes_and_uploads_without_a_mark_move_and_are_freed() -> Result<()> {
    let site = Site::start(Stage::Bucket).await?;
    let (setup, data) = (site.setup("")?, pattern(1, SLOW));
    let [pending, abandoned, half_closed, half_freed] = ["a", "b", "c", "d"].map(|digit| digit.repeat(32));
    let (etag, origin) = (etag_of(&data), format!("http://{}", site.far.addr()));
    let data_name = |group| format!("data/{group}.00001.0011223344556677");
    let part = |group| {
        let sums = format!("{:08x}", crc_fast::crc32_iscsi(&data));
        json!({"number": 1, "size": SLOW, "etag": etag, "checksum": null, "data": data_name(group), "sums": sums})
    };
    let (id, commit) = (format!("{pending}.{}", "0".repeat(24)), "1".repeat(24));
    let notes = [
        (
            format!("writes/{id}"),
            json!({
                "id": id, "origin": origin, "bucket": "data", "key": "k", "headers": [], "size": SLOW, "etag": etag,
                "checksum": null, "is_multipart": false, "guard": "none", "time": 1, "parts": [part(&pending)],
            }),
        ),
        (
            format!("uploads/{abandoned}"),
            json!({"origin": origin, "bucket": "data", "key": "open", "headers": [], "origin_upload_id": null}),
        ),
        (format!("parts/{abandoned}.00001"), part(&abandoned)),
        (format!("parts/{half_closed}.00001"), part(&half_closed)),
        (
            format!("moves/{half_freed}.{commit}"),
            json!({"is_settled": true, "origin_upload_id": null, "vanished_at": null}),
        ),
    ];
    notes.iter().try_for_each(|(name, note)| plant(&site, &setup, name, sealed(note)))?;
    for group in [&pending, &abandoned, &half_closed, &half_freed] {
        plant(&site, &setup, &data_name(group), data.clone())?;
    }
    let pointer = format!("etag={}&id={id}&key=k&size={SLOW}&stage=s3://near/stage/&v=1", etag.trim_matches('"'));
    site.direct.put("data/k", pattern(2, POINTER_BYTES)).header(POINTER_HEADER, pointer).await?.is(200);

    let node = setup.start().await?;
    site.until_moved("data/k", &data).await?;
    site.until_swept(&node).await
}

#[tokio::test]
async fn only_old_objects_of_probes_leave_the_rules_prefix() -> Result<()> {
    const TEXT: &str = "nearside is checking what this store can do. This object can be deleted.\n";
    let (site, node, _) = staging(Stage::Disk).await?;
    let path = |rest: &str| format!("data/.nearside-probe-{rest}");
    let (recent, other_size, other_name, left) = ("0".repeat(16), "1".repeat(16), "2 notes", "f".repeat(16));
    site.far.put(&path(&recent), TEXT);
    site.far.behave(|store| store.date_offset_s = -2 * DAY as i64);
    let copy = format!("{left}-copy");
    for (rest, text) in [(&*other_size, "mine"), (other_name, TEXT), (&left, TEXT), (&copy, TEXT)] {
        site.far.put(&path(rest), text);
    }
    let mut hours = 0;
    let is_swept = async || {
        hours += 1;
        node.set("clock_offset_s", hours * 3600).await?;
        Ok([&left, &copy].iter().all(|rest| site.far.data(&path(rest)).is_none()))
    };
    until("the leftover is gone", is_swept).await?;
    assert!([&recent, &other_size, other_name].iter().all(|rest| site.far.data(&path(rest)).is_some()));
    Ok(())
}

//! The move to the archive class and back, by copy and by tag.

use serde_json::Value;

use crate::support::tiers::*;
use crate::support::*;

const LIFECYCLE: &str = "<LifecycleConfiguration><Rule><Status>Enabled</Status><Filter><Tag><Key>nearside-archive</Key>\
    <Value>GLACIER_IR</Value></Tag></Filter><Transition><Days>60</Days><StorageClass>GLACIER_IR</StorageClass></Transition>\
    </Rule></LifecycleConfiguration>";

async fn put_parts(rig: &Rig, path: &str, sizes: &[usize]) -> Result<()> {
    rig.store.behave(|store| store.min_part_size = Some(1));
    let mut upload = Upload::create(&rig.direct, path).await?;
    for (number, size) in (1..).zip(sizes) {
        upload.add(number, pattern(number.into(), *size)).await?;
    }
    upload.complete().await?.ok().map(drop)
}

fn decorate(rig: &Rig, path: &str) -> Result<Object> {
    let mut object = rig.store.object(path).unwrap();
    for (name, value) in [("content-type", "a/b"), ("x-amz-meta-step", "7"), ("x-amz-server-side-encryption", "AES256")]
    {
        object.headers.insert(name, value.parse()?);
    }
    object.tags.insert("team & co".into(), "a=b +c".into());
    object.readers = vec!["ann".into(), "ben".into()];
    Ok(rig.store.put_object(path, object))
}

#[track_caller]
fn assert_kept(rig: &Rig, path: &str, before: &Object, class: &str) {
    let after = rig.store.object(path).unwrap();
    assert!(after.data == before.data, "{path}");
    assert_eq!((&after.etag, &after.headers, &after.tags), (&before.etag, &before.headers, &before.tags), "{path}");
    assert_eq!((&after.owner, &after.readers), (&before.owner, &before.readers), "{path}");
    assert_eq!(after.storage_class, class, "{path}");
}

async fn unarchive(rig: &Rig, prefix: &str) -> Result<Value> {
    let (is_success, report) = outcome(command(rig, &["tier", "--json", "--unarchive", prefix])?).await?;
    anyhow::ensure!(is_success, "{report}");
    Ok(report)
}

async fn add_lifecycle_rule(rig: &Rig) -> Result<()> {
    rig.direct.put("data", LIFECYCLE).query("lifecycle", "").await?.ok().map(drop)
}

#[tokio::test]
async fn a_copy_changes_only_the_class_there_and_back() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    rig.put("data/odd key+é%", SIZE);
    put_parts(&rig, "data/uneven", &[SIZE, 3 * SIZE, 7]).await?;
    put_parts(&rig, "data/one-part", &[SIZE]).await?;
    let paths = ["data/idle", "data/odd key+é%", "data/uneven", "data/one-part"];
    let objects = paths.iter().map(|path| decorate(&rig, path)).collect::<Result<Vec<_>>>()?;

    let report = tier(&rig, 61, &[]).await?;
    assert_eq!((&report["way"], &report["moved"]["objects"]), (&"copy".into(), &4.into()), "{report}");
    paths.iter().zip(&objects).for_each(|(path, object)| assert_kept(&rig, path, object, "GLACIER_IR"));
    let again = tier(&rig, 61, &[]).await?;
    assert_eq!((counts(&again), &again["due"]["objects"]), ([0, 0, 0, 4], &0.into()));

    assert_eq!(unarchive(&rig, "s3://data/o").await?["moved"]["objects"], 2);
    assert_eq!(unarchive(&rig, "s3://data").await?["moved"]["objects"], 2);
    paths.iter().zip(&objects).for_each(|(path, object)| assert_kept(&rig, path, object, "STANDARD"));
    let receipts = pages(&rig, "/copies/").len();
    assert_eq!(receipts, 2 * paths.len());
    assert_eq!(rig.store.keys("data").len(), paths.len() + receipts + 2, "a probe left something");
    for receipt in pages(&rig, "/copies/") {
        rig.store.amend(&receipt, |it| it.modified -= std::time::Duration::from_secs(91 * DAY));
    }
    tier(&rig, 0, &[]).await?;
    assert_eq!(pages(&rig, "/copies/").len(), 0);
    Ok(())
}

#[tokio::test]
async fn hidden_parts_are_guessed_and_a_wrong_guess_is_never_completed() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    rig.store.behave(|store| store.hides_part_sizes = true);
    put_parts(&rig, "data/even", &[5 * MIB, 4 * MIB]).await?;
    put_parts(&rig, "data/uneven", &[SIZE, 3 * SIZE]).await?;
    let (even, uneven) = (decorate(&rig, "data/even")?, decorate(&rig, "data/uneven")?);
    let report = tier(&rig, 61, &[]).await?;
    assert_kept(&rig, "data/even", &even, "GLACIER_IR");
    assert_kept(&rig, "data/uneven", &uneven, "STANDARD");
    assert_eq!(report["left"]["parts"]["objects"], 1, "{report}");
    assert!(rig.store.open_uploads("data").is_empty());
    Ok(())
}

#[tokio::test]
async fn an_overwrite_or_a_delete_wins_at_every_step_of_a_copy() -> Result<()> {
    type Step = fn(&Logged) -> bool;
    let steps: [(bool, Step); 6] = [
        (false, |request| request.method == "HEAD"),
        (false, |request| request.param("tagging").is_some()),
        (false, |request| request.method == "PUT"),
        (true, |request| request.param("uploads").is_some()),
        (true, |request| request.method == "PUT"),
        (true, |request| request.method == "POST" && request.param("uploadId").is_some()),
    ];
    let (rig, _) = idle_rig().await?;
    rig.store.remove("data/idle");
    let mut races = Vec::new();
    for (number, (is_multipart, step)) in steps.into_iter().enumerate() {
        for rival in ["overwrite", "delete", "same-bytes"] {
            // The one race that no condition of S3's can tell; docs/tiers.md names it.
            if rival == "same-bytes" && number == 5 {
                continue;
            }
            let (path, gate) = (format!("data/{number}-{rival}"), Gate::default());
            match is_multipart {
                true => put_parts(&rig, &path, &[SIZE, SIZE]).await?,
                false => drop(rig.put(&path, SIZE)),
            }
            let held = path.clone();
            rig.store.fail(1, Fault::HoldRequest(gate.clone()), move |request| request.path == held && step(request));
            races.push((path, rival, gate));
        }
    }
    races.sort_by_key(|(path, ..)| path.clone());
    let run = begin_tier(&rig, 61, &[])?;
    rig.store.behave(|store| store.date_offset_s = 5);
    let mut winners = Vec::new();
    for (path, rival, gate) in &races {
        until_held(gate).await?;
        match *rival {
            "overwrite" => drop(rig.put(path, SIZE)),
            "delete" => rig.store.remove(path),
            _ => drop(decorate(&rig, path)?),
        }
        winners.push(rig.store.object(path));
        gate.open();
    }
    let (is_success, report) = outcome(run).await?;
    assert!(is_success && report["left"]["changed"]["objects"] == races.len(), "{report}");
    for ((path, ..), winner) in races.iter().zip(winners) {
        match winner {
            Some(winner) => assert_kept(&rig, path, &winner, "STANDARD"),
            None => assert!(rig.store.object(path).is_none(), "{path} is back"),
        }
    }
    assert!(rig.store.open_uploads("data").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_grant_that_is_withdrawn_during_a_copy_by_parts_does_not_come_back() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    put_parts(&rig, "data/parts", &[SIZE, SIZE]).await?;
    let (mut object, gate) = (decorate(&rig, "data/parts")?, Gate::default());
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/parts"));
    let run = begin_tier(&rig, 61, &[])?;
    until_held(&gate).await?;
    object.readers.pop();
    rig.store.amend("data/parts", |stored| stored.readers = object.readers.clone());
    gate.open();
    assert_eq!(outcome(run).await?.1["left"]["changed"]["objects"], 1);
    assert_kept(&rig, "data/parts", &object, "STANDARD");
    Ok(())
}

#[tokio::test]
async fn a_copy_that_is_not_what_was_asked_for_fails_the_run() -> Result<()> {
    for fault in ["class", "tags", "grants"] {
        let (rig, _) = idle_rig().await?;
        decorate(&rig, "data/idle")?;
        let gate = Gate::default();
        let hold = if fault == "class" { Fault::HoldRequest } else { Fault::HoldReply };
        rig.store.fail(1, hold(gate.clone()), on("PUT", "data/idle"));
        let run = begin_tier(&rig, 61, &[])?;
        until_held(&gate).await?;
        rig.store.behave(|store| store.date_offset_s = 5);
        match fault {
            "class" => rig.store.behave(|store| store.ignores_storage_class = true),
            "tags" => rig.store.amend("data/idle", |copy| copy.tags.clear()),
            _ => rig.store.amend("data/idle", |copy| copy.readers.clear()),
        }
        gate.open();
        let (is_success, report) = outcome(run).await?;
        assert!(!is_success && report["failures"].to_string().contains(fault), "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn what_must_not_move_stays() -> Result<()> {
    let mut rig = rig().await?;
    rig.node.setup.tables +=
        "stage = 'disk'\nstage_copies = 1\nstage_min_size = '1KiB'\n[staging]\nbandwidth = '1B/s'\n";
    rig.node.setup.tables += "[[rule]]\nprefix = 'data/kept/'\n[[rule]]\nprefix = 'far/'\nstage = 's3://data/stage'\n";
    rig.crash_and_restart().await?;
    let is_staged = async || {
        rig.store.remove("data/pending");
        rig.via.put("data/pending", pattern(1, 2 * MIB)).await?.ok()?;
        Ok(rig.store.data("data/pending").is_some_and(|data| data.len() == 613))
    };
    until("a write is staged", is_staged).await?;
    rig.node.process.kill()?;
    rig.put("data/small", 128 * KIB - 1);
    for path in ["data/kept/a", "data/stage/data/a", "data/being-uploaded", "data/a/../b"] {
        rig.put(path, SIZE);
    }
    Upload::create(&rig.direct, "data/being-uploaded").await?;
    rig.direct.put("data/kms", pattern(2, SIZE)).header("x-amz-server-side-encryption", "aws:kms").await?.ok()?;
    rig.direct.put("data/other-class", pattern(3, SIZE)).header("x-amz-storage-class", "DEEP_ARCHIVE").await?.ok()?;
    with_customer_key(rig.direct.put("data/sse-c", pattern(4, SIZE)), &[7; 32]).await?.ok()?;

    let mut foreign = Object::new(pattern(5, SIZE));
    foreign.owner = "another-account".into();
    rig.store.put_object("data/foreign", foreign);

    rig.store.reset_counts();
    let report = tier(&rig, 70, &[]).await?;
    assert_eq!(counts(&report), [0, 0, 3, 5], "{report}");
    assert_eq!(
        Vec::from_iter(report["left"].as_object().unwrap().keys()),
        ["key", "kms", "open_upload", "owner", "sse_c"]
    );
    assert_eq!(rig.count(|request| request.method == "PUT" && !request.path.contains(".nearside")), 0);
    Ok(())
}

#[tokio::test]
async fn an_origin_that_cannot_copy_safely_gets_only_a_report() -> Result<()> {
    for cause in ["ignores If-Match", "create a missing key", "versioned"] {
        let (rig, _) = idle_rig().await?;
        match cause {
            "ignores If-Match" => rig.store.behave(|store| store.ignores_write_conditions = true),
            "create a missing key" => rig.store.behave(|store| store.if_match_creates = true),
            _ => enable_versioning(&rig.direct, "data").await?,
        }
        let (is_success, report) = outcome(begin_tier(&rig, 61, &[])?).await?;
        assert!(!is_success && report["refusal"].as_str().unwrap().contains(cause), "{report}");
        assert_eq!((counts(&report), rig.count(|request| request.path == "data/idle")), ([0, 0, 0, 1], 0));
        assert!(!rig.direct.get("data").query("versions", "").await?.text().contains("probe"), "{cause}");
    }
    Ok(())
}

#[tokio::test]
async fn by_default_nothing_is_copied_and_the_run_says_what_to_do() -> Result<()> {
    let (rig, _) = idle_rig_by_tag().await?;
    let before = rig.store.object("data/idle").unwrap();
    rig.store.behave(|store| store.date_offset_s = 5);
    let (is_success, report) = outcome(begin_tier(&rig, 61, &[])?).await?;
    assert_kept(&rig, "data/idle", &before, "STANDARD");
    assert_eq!(rig.store.object("data/idle").unwrap().modified, before.modified);
    let refusal = report["refusal"].as_str().unwrap();
    assert!(!is_success && refusal.contains("nearside doctor") && refusal.contains("archive_by"), "{report}");
    assert_eq!(rig.count(|request| request.header("x-amz-copy-source").is_some()), 0);
    Ok(())
}

#[tokio::test]
async fn archive_by_copy_copies_beside_a_lifecycle_rule() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    add_lifecycle_rule(&rig).await?;
    assert_eq!(tier(&rig, 61, &[]).await?["way"], "copy");
    assert_eq!(class(&rig, "data/idle"), "GLACIER_IR");
    Ok(())
}

#[tokio::test]
async fn what_a_copy_by_parts_would_lose_keeps_an_object_where_it_is() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    let paths = ["data/annotated", "data/annotated-late", "data/xxhash"];
    for path in paths {
        put_parts(&rig, path, &[SIZE, SIZE]).await?;
        rig.store.amend(path, |object| object.storage_class = "GLACIER_IR".into());
    }
    rig.store.amend("data/annotated", |object| object.annotations.push("labels".into()));
    let checksum = "AAAAAAAAAAA=-2".parse()?;
    rig.store.amend("data/xxhash", |object| drop(object.headers.insert("x-amz-checksum-xxhash999", checksum)));
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/annotated-late"));
    let run = command(&rig, &["tier", "--json", "--unarchive", "s3://data"])?;
    until_held(&gate).await?;
    rig.store.amend("data/annotated-late", |object| object.annotations.push("labels".into()));
    gate.open();
    let (is_success, report) = outcome(run).await?;
    paths.iter().for_each(|path| assert_eq!(class(&rig, path), "GLACIER_IR", "{path}"));
    let left = &report["left"];
    assert!(is_success && left["annotations"]["objects"] == 2 && left["checksum"]["objects"] == 1, "{report}");
    assert!(rig.store.open_uploads("data").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_copy_needs_the_right_to_list_annotations_where_the_store_has_them() -> Result<()> {
    for (status, code, expected) in [(403, "AccessDenied", "STANDARD"), (501, "NotImplemented", "GLACIER_IR")] {
        let (rig, _) = idle_rig().await?;
        rig.store.fail_always(Fault::Error(status, code), |request| request.param("annotation").is_some());
        let (_, report) = outcome(begin_tier(&rig, 61, &[])?).await?;
        assert_eq!(class(&rig, "data/idle"), expected, "{report}");
        assert_eq!(report["refusal"].to_string().contains("annotations"), status == 403, "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn a_tag_that_is_set_during_the_run_is_kept() -> Result<()> {
    let (rig, _) = idle_rig_by_tag().await?;
    add_lifecycle_rule(&rig).await?;
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldReply(gate.clone()), on("GET", "data/idle"));
    let run = begin_tier(&rig, 61, &[])?;
    until_held(&gate).await?;
    rig.store.amend("data/idle", |object| drop(object.tags.insert("keep".into(), "yes".into())));
    gate.open();
    assert_eq!(outcome(run).await?.1["left"]["changed"]["objects"], 1);
    assert_eq!(Vec::from_iter(rig.store.object("data/idle").unwrap().tags.into_keys()), ["keep"]);
    Ok(())
}

#[tokio::test]
async fn with_a_lifecycle_rule_a_versioned_object_is_only_tagged() -> Result<()> {
    let (mut rig, _) = idle_rig_by_tag().await?;
    add_lifecycle_rule(&rig).await?;
    enable_versioning(&rig.direct, "data").await?;
    let before = decorate(&rig, "data/idle")?;
    assert_eq!(tier(&rig, 61, &[]).await?["way"], "tag");
    let mut tagged = rig.store.object("data/idle").unwrap();
    assert_eq!((&tagged.version_id, tagged.tags.len()), (&before.version_id, 2));
    assert_eq!(tagged.tags["nearside-archive"], "GLACIER_IR");
    assert_eq!(tier(&rig, 61, &[]).await?["left"]["tagged"]["objects"], 1);

    // As the lifecycle rule would.
    tagged.storage_class = "GLACIER_IR".into();
    rig.store.put_object("data/idle", tagged);
    rig.node.setup.tables += BY_COPY;
    rig.node.setup.save()?;
    unarchive(&rig, "s3://data/idle").await?;
    assert_kept(&rig, "data/idle", &before, "STANDARD");
    Ok(())
}

#[tokio::test]
async fn without_leave_to_copy_nothing_is_unarchived() -> Result<()> {
    let (rig, _) = idle_rig_by_tag().await?;
    rig.store.amend("data/idle", |object| object.storage_class = "GLACIER_IR".into());
    let writes = || rig.count(|request| !["GET", "HEAD"].contains(&request.method.as_str()));
    let before = writes();
    for flags in [&[][..], &["--dry-run"]] {
        let run = command(&rig, &[&["tier", "--json", "--unarchive", "s3://data"], flags].concat())?;
        let (is_success, report) = outcome(run).await?;
        let refusal = report["refusal"].as_str().unwrap_or_default();
        assert!(
            !is_success && refusal.contains("Last-Modified") && refusal.contains("archive_by = \"copy\""),
            "{report}"
        );
        assert_eq!((&report["due"]["objects"], &report["moved"]["objects"]), (&1.into(), &0.into()));
    }
    assert_eq!(writes(), before);
    Ok(())
}

#[tokio::test]
async fn a_tag_on_an_object_that_is_not_idle_comes_off_before_the_rule_acts() -> Result<()> {
    let (rig, _) = idle_rig_by_tag().await?;
    add_lifecycle_rule(&rig).await?;
    let before = decorate(&rig, "data/idle")?;
    let mut tagged = before.clone();
    tagged.tags.insert("nearside-archive".into(), "GLACIER_IR".into());
    rig.store.put_object("data/idle", tagged);
    tier(&rig, 58, &[]).await?;
    assert_kept(&rig, "data/idle", &before, "STANDARD");
    Ok(())
}

#[tokio::test]
async fn an_overwrite_that_races_with_the_tag_is_not_archived() -> Result<()> {
    for is_versioned in [true, false] {
        let (rig, _) = idle_rig_by_tag().await?;
        add_lifecycle_rule(&rig).await?;
        if is_versioned {
            enable_versioning(&rig.direct, "data").await?;
        }
        decorate(&rig, "data/idle")?;
        let gate = Gate::default();
        rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/idle"));
        let run = begin_tier(&rig, 61, &[])?;
        until_held(&gate).await?;
        rig.put("data/idle", SIZE);
        let winner = rig.store.object("data/idle").unwrap();
        gate.open();
        let (is_success, report) = outcome(run).await?;
        assert_kept(&rig, "data/idle", &winner, "STANDARD");
        assert_eq!((is_success, report["failures"].to_string().contains("overwritten")), (is_versioned, !is_versioned));
    }
    Ok(())
}

#[tokio::test]
async fn an_overwrite_that_races_with_taking_the_tag_off_is_reported() -> Result<()> {
    let (rig, _) = idle_rig_by_tag().await?;
    add_lifecycle_rule(&rig).await?;
    decorate(&rig, "data/idle")?;
    rig.store.amend("data/idle", |object| drop(object.tags.insert("nearside-archive".into(), "GLACIER_IR".into())));
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/idle"));
    let run = begin_tier(&rig, 58, &[])?;
    until_held(&gate).await?;
    rig.put("data/idle", SIZE);
    gate.open();
    let (is_success, report) = outcome(run).await?;
    assert!(!is_success && report["failures"].to_string().contains("overwritten"), "{report}");
    assert_eq!(report["due"]["objects"], 0);
    assert!(rig.store.object("data/idle").unwrap().tags.is_empty(), "the new object has the old one's tags");
    Ok(())
}

#[tokio::test]
async fn the_origins_variable_beats_the_file_as_it_does_for_a_node() -> Result<()> {
    let ((mut rig, _), decoy) = (idle_rig().await?, new_store().await?);
    let setup = &mut rig.node.setup;
    let real = std::mem::replace(&mut setup.endpoint, format!("http://{}", decoy.addr()));
    setup.env.push(("NEARSIDE_ORIGIN", real));
    setup.save()?;
    assert_eq!(counts(&tier(&rig, 61, &["--dry-run"]).await?), [0, 0, 0, 1]);
    assert!(decoy.requests().is_empty());
    Ok(())
}

#[tokio::test]
async fn an_interrupted_run_cleans_up_and_the_next_one_finishes() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    put_parts(&rig, "data/parts", &[SIZE, SIZE]).await?;
    let (before, gate) = (decorate(&rig, "data/parts")?, Gate::default());
    rig.store.fail(1, Fault::HoldRequest(gate.clone()), on("PUT", "data/parts"));
    let first = begin_tier(&rig, 61, &[])?;
    until_held(&gate).await?;
    // A second run meanwhile leaves the object to the first.
    assert_eq!(tier(&rig, 61, &[]).await?["left"]["open_upload"]["objects"], 1);
    first.terminate()?;
    let (is_success, report) = outcome(first).await?;
    assert!(!is_success && report["error"].as_str().unwrap().contains("interrupted"), "{report}");
    assert!(rig.store.open_uploads("data").is_empty());
    assert_kept(&rig, "data/parts", &before, "STANDARD");
    tier(&rig, 61, &[]).await?;
    assert_kept(&rig, "data/parts", &before, "GLACIER_IR");
    Ok(())
}

#[tokio::test]
async fn the_table_shows_the_saving_and_doctor_the_lifecycle_rule() -> Result<()> {
    let mut rig = rig_with(|_| {}).await?;
    stop(&mut rig.node).await?;
    rig.node.setup.tables += "[prices]\nSTANDARD = 3072\nGLACIER_IR = 1024.0\n";
    rig.node.restart().await?;
    stop(&mut rig.node).await?;
    rig.put("data/idle", MIB);
    let output = async |arguments: &[&str]| {
        let mut run = command(&rig, arguments)?;
        anyhow::ensure!(run.exit().await?.success(), "{}", run.log());
        Ok(run.output().split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let table = output(&["tier", "--dry-run", "--as-of", &date(61)]).await?;
    assert!(table.contains("Archive 1 1.00 MiB") && table.contains("2.00 more on what is due"), "{table}");
    let advice = output(&["doctor"]).await?;
    assert!(advice.contains(r#""Key": "nearside-archive""#) && advice.contains(r#""Days": 60"#), "{advice}");
    add_lifecycle_rule(&rig).await?;
    assert!(output(&["doctor"]).await?.contains("a lifecycle rule moves"));
    let error = output(&["tier", "--as-of", "soon"]).await.unwrap_err().to_string();
    assert!(error.contains("`soon` is not a day"), "{error}");
    Ok(())
}

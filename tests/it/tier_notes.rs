//! What counts as a use, and that nothing looks idle unless the notes show it.

use crate::support::tiers::*;
use crate::support::*;

/// `data/idle` and `data/read` were written on day 0, and the node has just read the second, on day 51.
async fn read_on_day_51() -> Result<Rig> {
    let rig = rig().await?;
    rig.put("data/idle", SIZE);
    rig.put_warm("data/read", SIZE).await?;
    go_to_day(&rig.node, 51).await?;
    let read = async || {
        rig.via.get("data/read").await?.is(200).source("hit");
        Ok(())
    };
    until_saved_after(&rig.node, read).await?;
    Ok(rig)
}

#[tokio::test]
async fn a_hit_and_a_load_are_uses_and_a_head_is_not() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    for key in ["loaded", "warmed", "headed", "tags-read", "bypassed", "refused"] {
        rig.put(&format!("data/{key}"), SIZE);
    }
    rig.via.head("data/loaded").range("0-0").await?.ok()?;
    rig.via.post("data", "").query("x-nearside", "warm").query("prefix", "warmed").await?.ok()?;
    rig.via.head("data/headed").await?.ok()?;
    rig.via.get("data/tags-read").query("tagging", "").await?.ok()?;
    rig.via.get("data/bypassed").header("cache-control", "no-store").await?.is(200).source("bypass");
    rig.node.anonymous().get("data/refused").await?.is(403);
    stop(&mut rig.node).await?;

    rig.store.reset_counts();
    for (day, expected) in [(57, [4, 0, 4, 0]), (58, [0, 4, 4, 0]), (60, [0, 4, 0, 4]), (81, [0, 0, 4, 4])] {
        assert_eq!(counts(&tier(&rig, day, &["--dry-run"]).await?), expected, "day {day}");
    }
    assert_eq!(rig.count(|request| request.method != "GET"), 0, "a dry run wrote");
    tier(&rig, 61, &[]).await?;
    for (keys, expected) in [
        (&["read", "loaded", "warmed", "bypassed"][..], "STANDARD"),
        (&["idle", "headed", "tags-read", "refused"], "GLACIER_IR"),
    ] {
        keys.iter().for_each(|key| assert_eq!(class(&rig, &format!("data/{key}")), expected, "{key}"));
    }
    Ok(())
}

#[tokio::test]
async fn hits_send_nothing_to_the_notes() -> Result<()> {
    let rig = rig().await?;
    rig.put_warm("data/a", SIZE).await?;
    for _ in 0..20 {
        rig.via.get("data/a").await?.source("hit");
    }
    assert_eq!(rig.count(|request| request.path != "data/a"), 0);
    Ok(())
}

#[tokio::test]
async fn a_killed_node_may_have_read_anything_until_its_lease_ran_out() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    // The read that began the shift is in its registration. This one is in no save.
    rig.via.get("data/idle").await?.is(200);
    rig.node.process.kill()?;
    // The second run sees only the first one's summary.
    for _ in 0..2 {
        let report = tier(&rig, 61, &[]).await?;
        assert_eq!((counts(&report), &report["known_after"]), ([0, 2, 0, 0], &date(52).into()), "{report}");
        assert!(report["known_after_cause"].as_str().unwrap().contains("did not sign off"));
    }
    assert_eq!(counts(&tier(&rig, 61, &["--dry-run", "--ignore-lost-nodes"]).await?), [0, 1, 0, 1]);
    assert_eq!(counts(&tier(&rig, 111, &["--dry-run"]).await?), [0, 0, 2, 0]);
    assert_eq!(counts(&tier(&rig, 112, &["--dry-run"]).await?), [0, 0, 0, 2]);
    Ok(())
}

#[tokio::test]
async fn a_node_that_is_killed_after_its_reads_have_stopped_costs_nothing() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    go_to_day(&rig.node, 55).await?;
    rig.node.process.kill()?;
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 1, 0, 1]);
    Ok(())
}

#[tokio::test]
async fn no_lost_or_damaged_page_makes_data_look_idle() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    stop(&mut rig.node).await?;
    for is_compacted in [false, true] {
        if is_compacted {
            tier(&rig, 0, &[]).await?;
        }
        let pages = pages(&rig, if is_compacted { "/summaries/" } else { "/" });
        assert_eq!(pages.len(), if is_compacted { 2 } else { 4 });
        for page in pages.iter().filter(|page| !page.ends_with(".receipt")) {
            let whole = rig.store.data(page).unwrap();
            let mut flipped = whole.to_vec();
            flipped[whole.len() - 33] ^= 1;
            for harmed in [None, Some(flipped.into()), Some(whole.slice(..whole.len() / 2))] {
                rig.store.remove(page);
                harmed.into_iter().for_each(|bytes| drop(rig.store.put(page, bytes)));
                let report = tier(&rig, 61, &["--dry-run"]).await?;
                assert!(counts(&report)[3] == 0 && counts(&report)[2] == 0, "{page}: {report}");
            }
            rig.store.put(page, whole);
        }
        assert_eq!(counts(&tier(&rig, 61, &["--dry-run"]).await?), [0, 1, 0, 1]);
    }
    pages(&rig, "/").iter().for_each(|page| rig.store.remove(page));
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [2, 0, 0, 0]);
    Ok(())
}

#[tokio::test]
async fn a_loss_is_remembered_after_compaction() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    stop(&mut rig.node).await?;
    pages(&rig, "/notes/").iter().for_each(|page| rig.store.remove(page));
    for _ in 0..2 {
        assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 2, 0, 0]);
    }
    Ok(())
}

#[tokio::test]
async fn notes_that_cannot_be_fetched_stop_the_run() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    rig.store.fail_always(Fault::Error(403, "AccessDenied"), |request| request.path.contains("/notes/"));
    let (is_success, report) = outcome(begin_tier(&rig, 61, &[])?).await?;
    assert!(!is_success && report["error"].as_str().unwrap().contains("cannot read the notes"), "{report}");
    assert_eq!(class(&rig, "data/idle"), "STANDARD");
    Ok(())
}

#[tokio::test]
async fn a_run_that_is_cut_short_has_folded_the_notes() -> Result<()> {
    let (rig, _) = idle_rig().await?;
    rig.store.fail_always(Fault::Error(403, "AccessDenied"), |request| request.param("prefix") == Some(""));
    let (is_success, report) = outcome(begin_tier(&rig, 61, &[])?).await?;
    assert!(!is_success && report["error"].as_str().unwrap().contains("cannot list"), "{report}");
    assert_eq!((pages(&rig, "/summaries/").len(), pages(&rig, "/").len()), (2, 2));
    Ok(())
}

#[tokio::test]
async fn notes_that_a_shutdown_could_not_send_go_out_after_the_restart() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    rig.store.fail_always(Fault::Error(500, "InternalError"), |request| request.method == "PUT");
    stop(&mut rig.node).await?;
    rig.store.clear_faults();
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 2, 0, 0]);
    rig.node.restart().await?;
    stop(&mut rig.node).await?;
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 1, 0, 1]);
    Ok(())
}

#[tokio::test]
async fn a_node_that_ran_without_the_rule_says_so() -> Result<()> {
    let (mut rig, _) = idle_rig().await?;
    for tables in ["", ARCHIVING] {
        rig.node.setup.tables = tables.into();
        rig.node.restart().await?;
        stop(&mut rig.node).await?;
    }
    let report = tier(&rig, 1, &["--dry-run"]).await?;
    assert!(report["known_after_cause"].as_str().unwrap().contains("did not note"), "{report}");
    Ok(())
}

#[tokio::test]
async fn days_before_the_first_registration_are_not_idle() -> Result<()> {
    let rig = rig().await?;
    rig.store.behave(|store| store.date_offset_s = -400 * DAY as i64);
    rig.put("data/old", SIZE);
    assert_eq!(counts(&tier(&rig, 0, &[]).await?), [1, 0, 0, 0]);
    Ok(())
}

#[tokio::test]
async fn runs_at_once_fold_the_notes_of_all_nodes_and_lose_none() -> Result<()> {
    let mut rig = read_on_day_51().await?;
    stop(&mut rig.node).await?;
    for number in 0..3 {
        let mut setup = Setup::new(&format!("http://{}", rig.store.addr()))?;
        archiving(&mut setup);
        let (mut node, path) = (setup.start().await?, format!("data/of-{number}"));
        rig.put(&path, SIZE);
        node.set("clock_offset_s", 51 * DAY).await?;
        node.client("admin").get(&path).await?.is(200);
        stop(&mut node).await?;
    }
    // One run has listed the notes, which another then folds and deletes.
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldReply(gate.clone()), |request| {
        request.param("prefix").is_some_and(|p| p.ends_with("/notes/"))
    });
    let slow = begin_tier(&rig, 61, &[])?;
    until_held(&gate).await?;
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 4, 0, 1]);
    gate.open();
    assert_eq!(counts(&outcome(slow).await?.1), [0, 4, 0, 1]);

    for run in (0..3).map(|_| begin_tier(&rig, 61, &[])).collect::<Result<Vec<_>>>()? {
        assert_eq!(counts(&outcome(run).await?.1), [0, 4, 0, 1]);
    }
    assert_eq!(counts(&tier(&rig, 61, &[]).await?), [0, 4, 0, 1]);
    assert_eq!(pages(&rig, "/").len() - pages(&rig, "/copies/").len(), 2, "one summary and its receipt");
    Ok(())
}

#[tokio::test]
async fn bad_settings_are_refused_at_start() -> Result<()> {
    for (rule, cause) in [
        ("prefix = 'data/'\narchive_after = '60d'\narchive_class = 'GLACIER'", "need a restore"),
        ("prefix = 'data/'\narchive_after = '60d'\narchive_class = 'DEEP_ARCHIVE'", "need a restore"),
        ("prefix = 'data/'\narchive_after = '60d'\narchive_class = 'STANDARD'", "another class"),
        ("prefix = 'data/'\narchive_after = '60m'", "at least a day"),
        ("prefix = 'data/'\narchive_class = 'GLACIER_IR'", "without `archive_after`"),
        ("prefix = 'data/'\narchive_by = 'copy'", "without `archive_after`"),
        ("prefix = 'data/'\narchive_after = '60d'\narchive_by = 'move'", "unknown value `move`"),
        ("prefix = ''\narchive_after = '60d'", "one bucket"),
        ("prefix = 'data/'\n[prices]\nSTANDARD = -1", "price of STANDARD"),
    ] {
        let store = new_store().await?;
        let mut setup = Setup::new(&format!("http://{}", store.addr()))?;
        setup.tables = format!("[[rule]]\n{rule}");
        let refusal = setup.refusal().await?;
        assert!(refusal.contains(cause) && refusal.contains("nearside.toml:"), "{refusal}");
    }
    Ok(())
}

//! What people type into the file, flags and variables is read as they meant it, or refused with its cause.

use std::process::Command;

use crate::support::*;

async fn with_own_keys(tables: &str) -> Result<Rig> {
    let Keys { access_key, secret_key, .. } = keys("admin");
    let env = vec![("AWS_ACCESS_KEY_ID", access_key), ("AWS_SECRET_ACCESS_KEY", secret_key)];
    Rig::set_up(|setup| (setup.tables, setup.env) = (tables.into(), env)).await
}

/// Reads an object through the node, and then replaces it behind the node's back.
async fn replace_latest(rig: &Rig, path: &str) -> Result<()> {
    rig.store.put(path, "old");
    rig.warm(path).await?;
    rig.store.put(path, "new");
    Ok(())
}

fn assert_names(line: &str, words: &[&str]) {
    assert!(words.iter().all(|word| line.contains(word)), "{words:?} in {line}");
}

/// Runs a command that must fail before it does anything, and gives its message.
async fn refusal(setup: &Setup, words: &[&str]) -> Result<String> {
    let mut command = Command::new(binary());
    command.args(words);
    let mut process = Process::spawn(command, setup.home.path(), &setup.env)?;
    until("it ends or serves", async || Ok(process.has_ended()? || process.log().contains("listen="))).await?;
    assert!(process.has_ended()? && !process.exit().await?.success(), "{words:?} was accepted");
    Ok(process.log())
}

async fn refusal_to_serve(setup: &Setup) -> Result<String> {
    refusal(setup, &["serve", "--config", &setup.save()?.display().to_string()]).await
}

#[tokio::test]
async fn a_bare_name_means_that_bucket_alone() -> Result<()> {
    let rig = Rig::with("[[rule]]\nprefix = 'lab'\nmax_age = 'forever'").await?;
    for (bucket, expected) in [("lab", "old"), ("lab-runs", "new")] {
        rig.store.create_bucket(bucket);
        replace_latest(&rig, &format!("{bucket}/latest")).await?;
        rig.via.get(&format!("{bucket}/latest")).await?.holds(expected);
    }
    assert_eq!(rig.node.metric("nearside_reads_total", &["rule=\"lab/\""]).await?, 2.0);
    Ok(())
}

#[tokio::test]
async fn a_bare_name_can_stage_and_archive() -> Result<()> {
    let rule = "[[rule]]\nprefix = 'data'\nstage = 'disk'\nstage_copies = 1\narchive_after = '60d'";
    let rig = with_own_keys(rule).await?;
    let is_staging = async || Ok(rig.node.metric("nearside_rule_staging", &["rule=\"data/\""]).await? == 1.0);
    until("the rule stages", is_staging).await
}

#[tokio::test]
async fn the_longest_prefix_wins_however_each_is_spelt() -> Result<()> {
    let rules = [("", "forever"), ("s3a://data", "0s"), ("data/r", "forever")];
    let rules = rules.map(|(prefix, age)| format!("[[rule]]\nprefix = {prefix:?}\nmax_age = {age:?}\n"));
    let rig = Rig::with(&rules.concat()).await?;
    rig.store.create_bucket("other");
    for (path, expected) in [("other/latest", "old"), ("data/latest", "new"), ("data/run/latest", "old")] {
        replace_latest(&rig, path).await?;
        rig.via.get(path).await?.holds(expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_pasted_prefix_is_read_as_meant() -> Result<()> {
    for prefix in [" data/run/", "\u{a0}data/run/", "s3a://data/run/", "s3n://data/run/", "S3://data/run/"] {
        let rig = Rig::with(&format!("[[rule]]\nprefix = '{prefix}'\nmax_age = 'forever'")).await?;
        for (path, expected) in [("data/run/latest", "old"), ("data/latest", "new")] {
            replace_latest(&rig, path).await?;
            rig.via.get(path).await?.holds(expected);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_key_that_looks_like_a_slip_is_named_with_the_escape_that_the_error_gives() -> Result<()> {
    for (key, character) in [("logs_$folder$", '$'), ("a*b", '*'), ("5\"", '"'), ("users'", '\''), ("run ", ' ')] {
        let rule = |key: &str| format!("[[rule]]\nprefix = {:?}\nmax_age = 'forever'", format!("data/{key}"));
        let escape = format!("[{character}]");
        let rig = Rig::with(&rule(&key.replace(character, &escape))).await?;
        for (path, expected) in [(format!("data/{key}/latest"), "old"), ("data/latest".into(), "new")] {
            replace_latest(&rig, &path).await?;
            rig.via.get(&path).await?.holds(expected);
        }
        let setup = Setup { tables: rule(key), ..Setup::new(&format!("http://{}", rig.store.addr()))? };
        assert_names(&refusal_to_serve(&setup).await?, &[&format!("write `{escape}`")]);
    }
    Ok(())
}

#[tokio::test]
async fn a_table_that_would_be_misread_is_refused() -> Result<()> {
    let store = new_store().await?;
    let second_origin = format!("[[origin]]\nendpoint = 'http://{}'\nbuckets = ['private']", store.addr());
    for (table, cause) in [
        ("[[rule]]\nprefix = 'lab'\n[[rule]]\nprefix = 'lab/'", "two rules have the prefix `lab/`"),
        ("[[rule]]\nprefix = 'lab-'", "start of a bucket's name"),
        ("[[rule]]\nprefix = 'lab/run/ '", "space"),
        ("[[rule]]\nprefix = ' '", "blank"),
        ("[[rule]]\nprefix = 'lab/\u{200b}'", "invisible"),
        ("[[rule]]\nprefix = 'lab/*/train/'", "wildcard"),
        ("[[rule]]\nprefix = 'lab/$USER/'", "variable"),
        ("[[rule]]\nprefix = '{{ bucket }}/'", "variable"),
        ("[[rule]]\nprefix = 'lab\\run'", "bucket's name"),
        ("[[rule]]\nprefix = 's3:/lab/run/'", "bucket's name"),
        ("[[rule]]\nprefix = 'arn:aws:s3:::lab/run/'", "bucket's name"),
        ("[[rule]]\nprefix = 'https://s3.example.com/lab/'", "`https://` does not name a bucket"),
        ("[[rule]]\nprefix = 'data/'\nstage = 's3://near/${USER}'", "variable"),
        ("[[identity]]\naccess_key = '$JOB_KEY'\nsecret_key = 'x'", "variable"),
        ("[[identity]]\naccess_key = 'job'\nsecret_key = '${JOB_SECRET}'", "variable"),
        ("[[identity]]\naccess_key = 'job'\nsecret_key = 'x'\nprofile = ''", "blank"),
        (&second_origin, "never be used"),
    ] {
        let setup = Setup { tables: table.into(), ..Setup::new(&format!("http://{}", store.addr()))? };
        assert_names(&refusal_to_serve(&setup).await?, &["nearside.toml:", cause]);
    }
    for pattern in ["", "a,b", "lab-?", "$BUCKET", "lab\u{a0}"] {
        let origin = format!("buckets = ['{pattern}']");
        let setup = Setup { origin, ..Setup::new(&format!("http://{}", store.addr()))? };
        assert_names(&refusal_to_serve(&setup).await?, &["nearside.toml:", "`buckets`"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_path_that_would_make_a_stray_folder_is_refused() -> Result<()> {
    let store = new_store().await?;
    for (path, cause) in [
        ("$SCRATCH/cache", "variable"),
        ("scratch/${USER}", "variable"),
        ("$(CACHE)", "variable"),
        (" /cache", "space"),
        ("\"cache\"", "quotes"),
        ("cache\r", "invisible"),
        ("~alice/cache", "only `~/`"),
        ("s3://data/cache", "not a URL"),
    ] {
        let mut setup = Setup::new(&format!("http://{}", store.addr()))?;
        setup.env.push(("NEARSIDE_CACHE_DIR", path.into()));
        assert_names(&refusal_to_serve(&setup).await?, &["NEARSIDE_CACHE_DIR", cause]);
        (setup.env, setup.cache_dirs) = (Vec::new(), vec![path.into()]);
        assert_names(&refusal_to_serve(&setup).await?, &["nearside.toml:6", cause]);
        assert_eq!(std::fs::read_dir(setup.home.path())?.count(), 1, "only the config file");
    }
    Ok(())
}

#[tokio::test]
async fn a_tilde_in_a_variable_is_the_home_folder() -> Result<()> {
    let rig = Rig::set_up(|setup| setup.env.push(("NEARSIDE_CACHE_DIR", "~/cache".into()))).await?;
    rig.put_warm("data/k", MIB).await?;
    assert_eq!(rig.node.blocks().len(), 1);
    Ok(())
}

/// By `tier`, which would stop for want of a rule before it called Amazon S3.
#[tokio::test]
async fn a_file_that_sets_nothing_does_not_mean_amazon() -> Result<()> {
    let setup = Setup::new("")?;
    let lost_endpoint = "[cache]\nsize = '1GiB'\n[[origin]]\n# endpoint = 'x'";
    for text in ["", "\u{feff}\r\n", "# endpoint = 'http://store'\n", lost_endpoint, "origin = []"] {
        setup.write("blank.toml", text);
        assert_names(
            &refusal(&setup, &["tier", "--config", "blank.toml"]).await?,
            &["blank.toml", "empty", "endpoint"],
        );
    }
    Ok(())
}

/// By `tier` too.
#[tokio::test]
async fn the_settings_of_a_private_store_without_its_endpoint_do_not_mean_amazon() -> Result<()> {
    let setup = Setup::new("")?;
    let tier = async |flags: &[&str]| refusal(&setup, &[&["tier", "--config", "lost.toml"], flags].concat()).await;
    for (key, value) in [("ca_file", "ca.pem"), ("addressing", "path"), ("sts_endpoint", "http://127.0.0.1:1")] {
        let table = format!("\n[[origin]]\n{key} = '{value}'\n");
        setup.write("lost.toml", &table);
        assert_names(&tier(&[]).await?, &["lost.toml:2", key, "`endpoint`", "`region`"]);
        assert_names(&tier(&["--origin=http://127.0.0.1:1"]).await?, &["has `archive_after`"]);
        setup.write("lost.toml", &(table + "region = 'eu-west-1'"));
        assert_names(&tier(&[]).await?, &["has `archive_after`"]);
    }
    setup.write("lost.toml", "[cache]\nsize = '1GiB'");
    assert_names(&tier(&["--addressing=path"]).await?, &["--addressing", "--origin"]);
    Ok(())
}

/// By `tier` too.
#[tokio::test]
async fn a_shell_that_is_set_up_for_another_store_does_not_get_amazon_by_omission() -> Result<()> {
    for (name, value, cause) in [
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9000", "AWS_ENDPOINT_URL names another store"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9000/s3", "AWS_ENDPOINT_URL_S3 names another store"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:7373", "has `archive_after`"),
        ("AWS_ENDPOINT_URL", "", "has `archive_after`"),
    ] {
        let setup = Setup { env: vec![(name, value.into())], ..Setup::new("")? };
        setup.write("cache.toml", "[cache]\nsize = '1GiB'");
        assert_names(&refusal(&setup, &["tier", "--config", "cache.toml"]).await?, &[cause]);
    }
    Ok(())
}

#[tokio::test]
async fn a_slip_in_a_variable_is_named() -> Result<()> {
    let store = new_store().await?;
    for (name, value, cause) in [
        ("NEARSIDE_ORIGIN", "", "NEARSIDE_ORIGIN is set, but blank"),
        ("NEARSIDE_CACHE_DIR", " ", "NEARSIDE_CACHE_DIR is set, but blank"),
        ("NEARSIDE_ACCESS_LOG", "", "NEARSIDE_ACCESS_LOG is set, but blank"),
        ("NEARSIDE_ACCESS_LOG", "on", "NEARSIDE_ACCESS_LOG: \"on\" is not one of true, false"),
        ("NEARSIDE_ORGIN", "http://127.0.0.1:1", "did you mean `NEARSIDE_ORIGIN`?"),
        ("NEARSIDE_CACHE_DIRS", "cache", "did you mean `NEARSIDE_CACHE_DIR`?"),
        ("NEARSIDE_ORIGIN", "http://$STORE:9000", "variable"),
        ("NEARSIDE_CLUSTER_NAME", "$(NODE_NAME)", "variable"),
    ] {
        let setup = Setup { env: vec![(name, value.into())], ..Setup::new(&format!("http://{}", store.addr()))? };
        assert_names(&refusal_to_serve(&setup).await?, &[cause]);
    }
    Ok(())
}

#[tokio::test]
async fn a_command_does_not_succeed_on_a_prefix_that_matches_nothing_by_mistake() -> Result<()> {
    let rig = with_own_keys("").await?;
    let admin = rig.node.admin.to_string();
    for command in ["flush", "evict", "warm"] {
        for (prefix, cause) in
            [("s3://data/*", "wildcard"), ("s3://data/$RUN/", "variable"), ("s3://data/\r", "invisible")]
        {
            assert_names(&refusal(&rig.node.setup, &[command, prefix, "--admin", &admin]).await?, &[cause]);
        }
    }
    assert!(rig.node.spawn_command(&["flush", " s3a://data/"])?.exit().await?.success());
    Ok(())
}

#[tokio::test]
async fn a_secret_file_holds_one_line_in_utf8_or_marked_utf16() -> Result<()> {
    let store = new_store().await?;
    let secret = keys("admin").secret_key;
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let with_file = |bytes: &[u8]| {
        let identities = "[[identity]]\naccess_key = 'admin'\nsecret_key_file = 'secret'".into();
        let setup = Setup { identities, ..Setup::new(&format!("http://{}", store.addr()))? };
        std::fs::write(setup.path("secret"), bytes)?;
        anyhow::Ok(setup)
    };
    let node = with_file(&utf16(&format!("\u{feff}{secret}\r\n")))?.start().await?;
    node.client("admin").head("data").await?.is(200);
    for bytes in [utf16(&secret), format!("# the admin's\n{secret}\n").into_bytes()] {
        let line = refusal_to_serve(&with_file(&bytes)?).await?;
        assert!(line.contains("on one line, in UTF-8") && !line.contains(&secret), "{line}");
    }
    Ok(())
}

//! `nearside demo`.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Gives the demo an AWS profile that leaves a file behind if anything asks it for credentials.
fn start(home: &Path, args: &[&str]) -> Result<Process> {
    std::fs::create_dir(home.join(".aws"))?;
    std::fs::write(home.join(".aws/config"), "[default]\ncredential_process = touch asked-for-credentials\n")?;
    let mut command = Command::new(binary());
    command.arg("demo").args(args);
    Process::spawn(command, home, &[])
}

fn assert_nothing_left(home: &Path) -> Result<()> {
    assert_eq!(std::fs::read_dir(home)?.flatten().map(|entry| entry.file_name()).collect::<Vec<_>>(), [".aws"]);
    Ok(())
}

#[tokio::test]
async fn it_times_epochs_reads_and_writes_and_cleans_up() -> Result<()> {
    let home = tempfile::tempdir()?;
    let mut demo = start(home.path(), &[])?;
    assert!(demo.exit().await?.success());
    let output = demo.output();
    assert!(output.contains("simulated"), "{output}");
    for (read, fetched) in [("direct", " 64 MiB"), ("cold", " 64 MiB"), ("warm", " 0 MiB")] {
        assert!(output.lines().any(|line| line.starts_with(read) && line.ends_with(fetched)), "{output}");
    }
    let requests = |epoch| output.lines().find(|line| line.starts_with(epoch))?.rsplit(' ').next()?.parse::<u32>().ok();
    assert_eq!(requests("direct"), Some(303), "{output}");
    for (epoch, expected) in [("first", 300..345), ("second", 0..10)] {
        assert!(requests(epoch).is_some_and(|count| expected.contains(&count)), "{output}");
    }
    for start in ["staged", "then flush", "After the flush"] {
        assert!(output.lines().any(|line| line.starts_with(start)), "{output}");
    }
    assert_nothing_left(home.path())
}

#[tokio::test]
async fn with_keep_it_serves_whoever_follows_its_exports() -> Result<()> {
    let take = |port| std::net::TcpListener::bind(("127.0.0.1", port));
    let mut taken = None;
    until("nothing else on this machine has the ports 7373 and 7374", async || {
        taken = take(7374).and_then(|_| take(7373)).ok();
        Ok(taken.is_some())
    })
    .await?;
    let home = tempfile::tempdir()?;
    let mut refused = start(home.path(), &["--keep"])?;
    assert!(!refused.exit().await?.success());
    assert!(refused.log().contains("127.0.0.1:7373") && refused.log().contains("in use"));
    assert_nothing_left(home.path())?;
    drop(taken);

    let home = tempfile::tempdir()?;
    let mut demo = start(home.path(), &["--keep"])?;
    until("the exports are printed", async || Ok(demo.output().contains("AWS_REGION") || demo.has_ended()?)).await?;
    assert!(!demo.has_ended()?);
    let output = demo.output();
    let exported = |name| output.lines().find_map(|line| line.strip_prefix(&format!("export {name}="))).unwrap();
    assert_eq!(exported("AWS_ENDPOINT_URL"), "http://127.0.0.1:7373");
    let keys = Keys::new(exported("AWS_ACCESS_KEY_ID"), exported("AWS_SECRET_ACCESS_KEY"));
    let client = Client::new("127.0.0.1:7373".parse()?, Some(keys));
    client.put("demo/checkpoints/own", pattern(1, 2 * BLOCK)).await?.is(200);
    let metrics = Client::new("127.0.0.1:7374".parse()?, None).get("metrics").await?.text();
    assert!(metrics.contains("nearside_staged_writes_total 2\n"), "{metrics}");
    let key = client.get("demo").query("list-type", 2).query("prefix", "dataset/").await?.element("Key")?;
    client.get(&format!("demo/{key}")).await?.is(200).source("hit");
    demo.terminate()?;
    assert!(demo.exit().await?.success());
    assert_nothing_left(home.path())
}

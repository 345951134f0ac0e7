//! `nearside flush`

use std::time::Duration;

use http::Method;
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::remote::Remote;
use crate::config::{Period, Size, typed};
use crate::origin::OriginRequest;
use crate::s3::{Prefix, Target};
use crate::staging::flush::FlushProgress;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the writes under s3://BUCKET/PREFIX [default: all]
    #[arg(value_parser = typed::url_prefix)]
    prefix: Option<Prefix>,
    /// Only the writes whose only copy is on this node's disk, for as long as they make progress
    #[arg(long, env = "NEARSIDE_ONLY_COPIES", conflicts_with = "prefix")]
    only_copies: bool,
    /// Give up after this long, such as 10m [default: never]
    #[arg(long, env = "NEARSIDE_TIMEOUT", value_name = "DURATION")]
    timeout: Option<Period>,
    #[command(flatten)]
    remote: Remote,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut route = Target::object("flush", "");
    arguments.prefix.iter().for_each(|prefix| route.query.push("prefix", prefix.to_string()));
    if arguments.only_copies {
        route.query.push("only-copies", "");
    }
    let bar = ProgressBar::new(0)
        .with_style(ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}, {eta} left. {wide_msg}")?);
    let mut last = FlushProgress::default();
    let follow = async {
        let mut lines = arguments.remote.call_signed_if_refused(&OriginRequest::new(Method::POST, &route)).await?;
        while !last.done {
            last = lines.next().await?;
            let total = bar.length().unwrap_or(0).max(last.pending_bytes);
            bar.set_length(total);
            bar.set_position(total - last.pending_bytes + last.sent_bytes.min(last.pending_bytes));
            bar.set_message(last.stuck.first().cloned().unwrap_or_else(|| format!("{} pending", last.pending_writes)));
        }
        anyhow::Ok(())
    };
    let ended = tokio::time::timeout(arguments.timeout.map_or(Duration::MAX, |period| period.0), follow).await;
    bar.finish_and_clear();
    last.failures.iter().chain(&last.stuck).for_each(|message| eprintln!("{message}"));
    match ended {
        Ok(followed) => followed?,
        Err(_) => {
            anyhow::bail!("timed out with {} writes ({}) still pending", last.pending_writes, Size(last.pending_bytes))
        }
    }
    anyhow::ensure!(last.failures.is_empty(), "not every write is at the origin; see above");
    match arguments.only_copies {
        true => println!("No write is on this node's disk alone."),
        false => println!("Every write is at the origin."),
    }
    Ok(())
}

//! `nearside warm` and `nearside evict`

use std::path::PathBuf;

use anyhow::Context;
use http::Method;
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::name_file;
use crate::cli::remote::{JsonLines, Remote};
use crate::config::{Size, typed};
use crate::origin::OriginRequest;
use crate::s3::{Prefix, Target};
use crate::warm::Progress;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  nearside warm s3://datasets/imagenet/ --pin
  nearside warm s3://models/base/ --everywhere
  nearside warm --from-file shards.txt")]
pub struct WarmArguments {
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = typed::url_prefix, required_unless_present = "from_file")]
    prefix: Option<Prefix>,
    /// Keep it there until `nearside evict`
    #[arg(long, env = "NEARSIDE_PIN")]
    pin: bool,
    /// Put a copy on each node, as for a model
    #[arg(long, env = "NEARSIDE_EVERYWHERE")]
    everywhere: bool,
    /// Load only what this file names, one on each line: s3://BUCKET/KEY, or a key under the prefix; - is standard input
    #[arg(long, env = "NEARSIDE_FROM_FILE", value_name = "FILE", value_parser = typed::path_flag())]
    from_file: Option<PathBuf>,
    #[command(flatten)]
    call: Call,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  nearside evict s3://datasets/imagenet/")]
pub struct EvictArguments {
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = typed::url_prefix)]
    prefix: Prefix,
    #[command(flatten)]
    call: Call,
}

#[derive(clap::Args)]
struct Call {
    /// Accept the charges of a Requester Pays bucket
    #[arg(long, env = "NEARSIDE_REQUEST_PAYER")]
    request_payer: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Call {
    fn request(&self, route: &str, prefix: &Prefix) -> OriginRequest {
        let request = OriginRequest::new(Method::POST, &Target::object(route, "").with("prefix", prefix.to_string()));
        if self.request_payer { request.with_header("x-amz-request-payer", "requester") } else { request }
    }
}

pub async fn warm(WarmArguments { prefix, pin, everywhere, from_file, call }: WarmArguments) -> anyhow::Result<()> {
    let (route, lists) = match &from_file {
        Some(file) => ("warm-list", name_file::read(file, prefix.as_ref())?),
        None => ("warm", prefix.into_iter().map(|prefix| (prefix, String::new())).collect()),
    };
    for (prefix, list) in lists {
        let mut request = call.request(route, &prefix);
        request.target.query.push("pin", pin.to_string());
        request.target.query.push("everywhere", everywhere.to_string());
        let lines = call.remote.call_signed(&request, list.into()).await?;
        let template = "{wide_bar} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left";
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(template)?);
        let Progress { objects, done_bytes, skipped, copies, .. } = follow(lines, &bar).await?;
        anyhow::ensure!(!everywhere || copies > 0, "the node's release has no --everywhere, so it loaded one copy");
        let verb = if pin { "loaded and pinned" } else { "loaded" };
        let origin = if from_file.is_some() { format!(" under {prefix}") } else { String::new() };
        let places = if copies > 1 { format!(", on each of {copies} nodes") } else { String::new() };
        println!("{verb} {objects} objects{origin}, {}{places}", Size(done_bytes));
        if skipped > 0 {
            eprintln!("left out {skipped} objects: a key with an empty, `.` or `..` part is never cached");
        }
    }
    Ok(())
}

pub async fn evict(EvictArguments { prefix, call }: EvictArguments) -> anyhow::Result<()> {
    let lines = call.remote.call_signed_if_refused(&call.request("evict", &prefix)).await?;
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{spinner} {binary_bytes} freed")?);
    let last = follow(lines, &bar).await?;
    match last.unlisted {
        None => println!("evicted {} objects, and freed {}", last.objects, Size(last.done_bytes)),
        Some(cause) => {
            println!("evicted the prefix, and freed {}; no count, as the node {cause}", Size(last.done_bytes))
        }
    }
    Ok(())
}

/// The bar shows only on a terminal.
async fn follow(mut lines: JsonLines, bar: &ProgressBar) -> anyhow::Result<Progress> {
    let last = loop {
        let progress: Progress = lines.next().await?;
        bar.set_length(progress.bytes);
        bar.set_position(progress.done_bytes);
        if progress.done {
            break progress;
        }
    };
    bar.finish_and_clear();
    let Some((first, others)) = last.failures.split_first() else { return Ok(last) };
    others.iter().for_each(|failure| eprintln!("{failure}"));
    let failure = Err(anyhow::Error::msg(first.clone()));
    if others.is_empty() { failure } else { failure.with_context(|| format!("{} failures; the first", last.failed)) }
}

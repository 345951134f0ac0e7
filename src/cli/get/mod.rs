//! `nearside get`: copies the objects under a prefix into a folder.

pub mod folder;
pub mod object;
pub mod socket;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header;
use indicatif::{ProgressBar, ProgressStyle};

use crate::access;
use crate::api::hand_in::{DEFAULT_PORT, DEFAULT_SOCKET};
use crate::cli::exec::node::{Node, NodeError};
use crate::cli::get::folder::Folder;
use crate::cli::get::object::Getter;
use crate::cli::get::socket::Socket;
use crate::config::{self, Endpoint, Size, typed};
use crate::origin::{Origin, S3Client};
use crate::s3::loan::MAX_UNLENT_BYTES;
use crate::s3::{HeadersExt, Listed, Prefix, STANDARD, Target, date, local_name};

const FILES_AT_ONCE: usize = 16;
const FAILURES_SHOWN: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  nearside get s3://models/gpt2/ /scratch/gpt2")]
pub struct Arguments {
    /// A folder in a bucket, or one object
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = typed::url_prefix)]
    prefix: Prefix,
    /// Where the files go
    #[arg(value_parser = typed::path_flag())]
    folder: PathBuf,
    /// The node's proxy, or any store [default: AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, or http://127.0.0.1:7373]
    #[arg(long, env = "NEARSIDE_ENDPOINT", value_name = "URL", hide_env_values = true)]
    endpoint: Option<Endpoint>,
    /// The node's Unix socket, through which files are copied inside the kernel
    #[arg(long, env = "NEARSIDE_SOCKET", value_name = "FILE", value_parser = typed::path_flag())]
    #[arg(default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// An authority to trust for an https endpoint
    #[arg(long, env = "NEARSIDE_CA_FILE", value_name = "FILE", value_parser = typed::path_flag())]
    ca_file: Option<PathBuf>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    if let Some(named) = arguments.endpoint.clone().map(Ok).or_else(endpoint_in_variables) {
        return copy(named?, arguments).await;
    }
    // Nobody has named this port, and any user may listen there. It would get a session token, and fill the folder.
    let endpoint = Endpoint { tls: false, authority: format!("127.0.0.1:{DEFAULT_PORT}") };
    let node = match Node::find(&endpoint, Some(&arguments.socket), None).await {
        Ok(node) => node,
        Err(NodeError::Refused(cause) | NodeError::Unavailable(cause) | NodeError::OriginSilent(cause)) => {
            anyhow::bail!("{cause:#}; to use another node or a store, name it in --endpoint")
        }
    };
    tokio::select! {
        copied = copy(endpoint, arguments) => copied,
        cause = node.until_port_is_taken() => Err(anyhow!(cause)),
    }
}

async fn copy(endpoint: Endpoint, Arguments { prefix, folder, socket, ca_file, .. }: Arguments) -> anyhow::Result<()> {
    let endpoint = Some(endpoint);
    let origin = Arc::new(Origin::new(&config::Origin { endpoint, ca_file, ..Default::default() }).await?);
    origin.node.current().await.map_err(|_| anyhow!("cannot load your AWS credentials"))?;
    let client = S3Client::as_node(&origin);
    let (base, objects) = find(&client, &prefix).await.with_context(|| format!("cannot look up {prefix}"))?;
    anyhow::ensure!(!objects.is_empty(), "there is no object at or under {prefix}");

    let (mut failures, mut wanted) = (Vec::new(), Vec::new());
    let faults = local_name::faults(objects.iter().map(|object| &object.key[base..]));
    for (object, fault) in objects.into_iter().zip(faults) {
        match fault {
            Some(fault) => failures.push(format!("{:?} cannot be a file: {fault}", object.key)),
            None => wanted.push(object),
        }
    }
    let template = "{wide_bar} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left";
    let bar = ProgressBar::new(wanted.iter().fold(0, |sum, object| object.size.saturating_add(sum)));
    let getter = Arc::new(Getter {
        socket: match wanted.iter().any(|object| object.size > MAX_UNLENT_BYTES) {
            true => Socket::find(socket, &client, &prefix.bucket).await,
            false => None,
        },
        folder: Folder::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?,
        client,
        bucket: prefix.bucket,
        bar: bar.with_style(ProgressStyle::with_template(template)?),
    });
    let save = |object: Listed| {
        let getter = getter.clone();
        tokio::spawn(async move {
            getter.save(&object, &object.key[base..]).await.with_context(|| format!("cannot get {:?}", object.key))
        })
    };
    let mut saves = stream::iter(wanted).map(save).buffer_unordered(FILES_AT_ONCE);
    let (mut copied, mut bytes, mut skipped) = (0, 0, 0);
    while let Some(saved) = saves.next().await {
        match saved? {
            Ok(Some(size)) => (copied, bytes) = (copied + 1, bytes + size),
            Ok(None) => skipped += 1,
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    getter.bar.finish_and_clear();
    println!("copied {copied} files, {}; {skipped} were up to date", Size(bytes));
    let Some((first, others)) = failures.split_first() else { return Ok(()) };
    others.iter().take(FAILURES_SHOWN).for_each(|failure| eprintln!("{failure}"));
    let failure = Err(anyhow!("{first}"));
    if others.is_empty() { failure } else { failure.with_context(|| format!("{} failures; the first", failures.len())) }
}

fn endpoint_in_variables() -> Option<anyhow::Result<Endpoint>> {
    let set = |name| Some((name, std::env::var(name).ok().filter(|url| !url.is_empty())?));
    let (name, url) = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().find_map(set)?;
    Some(url.parse().map_err(|cause| anyhow!("{name}: {cause}")))
}

/// The objects, and how much of each key is left out of its file's name.
async fn find(client: &S3Client, Prefix { bucket, key }: &Prefix) -> anyhow::Result<(usize, Vec<Listed>)> {
    let is_folder = key.is_empty() || key.ends_with('/');
    let under = if is_folder { key.clone() } else { format!("{key}/") };
    let listed = client.list(bucket, &under).try_collect::<Vec<_>>().await;
    // A caller may be allowed to read an object and not to list.
    if !is_folder
        && !listed.as_ref().is_ok_and(|objects| !objects.is_empty())
        // If both fail, the listing's error says more, as a HEAD's has no body.
        && let Some(head) =
            client.head(&Target::object(bucket, key)).await.or_else(|error| if listed.is_ok() { Err(error) } else { Ok(None) })?
    {
        let object = Listed {
            key: key.clone(),
            size: head.number(header::CONTENT_LENGTH).unwrap_or(0),
            etag: head.text(header::ETAG).unwrap_or_default().to_owned(),
            modified: head.text(header::LAST_MODIFIED).and_then(date::parse_any).unwrap_or(std::time::UNIX_EPOCH),
            storage_class: STANDARD.to_owned(),
        };
        return Ok((key.rfind('/').map_or(0, |slash| slash + 1), vec![object]));
    }
    let mut objects = listed?;
    anyhow::ensure!(objects.iter().all(|object| object.key.starts_with(&under)), "the store lists other keys");
    let is_marker = |object: &Listed| object.size == 0 && object.key.ends_with('/');
    let is_note = |object: &Listed| under.is_empty() && object.key.starts_with(access::FOLDER);
    objects.retain(|object| !is_marker(object) && !is_note(object));
    Ok((under.len(), objects))
}

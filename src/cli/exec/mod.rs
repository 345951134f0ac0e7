//! `nearside exec`: runs a job through the node's proxy, with the job's own credentials.

pub mod arguments;
pub mod channel;
pub mod environment;
pub mod job;
pub mod keys;
pub mod node;
pub mod source;
pub mod trust;
pub mod watch;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use anyhow::Context;

use crate::cli::exec::arguments::Arguments;
use crate::cli::exec::node::{Node, NodeError};
use crate::cli::exec::source::Source;
use crate::cli::logging::warn;
use crate::config::Address;
use crate::origin::{LoadError, standard_region};

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    if let Some(Address(relay)) = arguments.relay {
        anyhow::ensure!(relay.ip().is_loopback(), "--relay must be a loopback address, which {relay} is not");
    }
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = match runtime.block_on(prepare(&arguments, &mut command)) {
        Ok((node, _files)) => job::run(&mut command, &runtime, node.until_port_is_taken()),
        Err(NodeError::Refused(error)) => Err(error),
        Err(NodeError::Unavailable(cause) | NodeError::OriginSilent(cause)) => {
            run_without_node(&arguments, command, &cause)
        }
    };
    runtime.shutdown_background();
    outcome
}

/// With no endpoint, the job would take its token and its data to Amazon, whichever store they belong to.
fn run_without_node(arguments: &Arguments, mut command: Command, cause: &anyhow::Error) -> anyhow::Result<ExitCode> {
    let proxy = arguments.proxy();
    let Some(origin) = arguments.origin.clone().or_else(|| proxy.origin_of_job()) else {
        anyhow::bail!(
            "{cause:#}; the job was not started. To run it without nearside then, name its store in --origin"
        );
    };
    warn(format_args!("{cause:#}; running the job against {origin}, without nearside"));
    environment::aim_at_origin(&mut command, &proxy, &origin);
    let error = command.exec();
    Ok(job::not_started(&command, &error))
}

/// Starts what the job needs beside it, and only then changes `command`. Gives the folder that must outlive the job.
async fn prepare(
    arguments: &Arguments,
    command: &mut Command,
) -> Result<(Arc<Node>, Option<tempfile::TempDir>), NodeError> {
    let node = Node::find(&arguments.endpoint, arguments.socket.as_deref(), arguments.ca_file.as_deref()).await?;
    let region = standard_region(None).await.unwrap_or_else(|| "us-east-1".to_owned());
    let source = Source { node: node.clone(), proxy: arguments.proxy(), region: region.clone() };
    let served = match source.load().await {
        Ok(first) => Some(keys::serve(first, source).await?),
        Err(LoadError::NotFound) => {
            warn(
                "found no AWS credentials, so the job can make only unsigned requests and use keys that the node lists",
            );
            None
        }
        Err(cause) => return Err(anyhow::anyhow!("cannot load the job's AWS credentials: {cause}").into()),
    };
    let address = node.clone().address_for_job(arguments.relay).await?;
    environment::aim_at_node(command, address, &arguments.endpoint, &region);
    for (variable, path) in [("NEARSIDE_SOCKET", &arguments.socket), ("NEARSIDE_CA_FILE", &arguments.ca_file)] {
        // The job may change its working directory.
        command.envs(path.iter().map(|path| (variable, std::path::absolute(path).unwrap_or_else(|_| path.clone()))));
    }
    let folder = served.map(|served| environment::use_served_keys(command, &served)).transpose();
    Ok((node, folder.context("cannot write the job's settings to a temporary folder; set TMPDIR")?))
}

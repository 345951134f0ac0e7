//! The commands and their output.

pub mod doctor;
pub mod exec;
pub mod flush;
pub mod get;
pub mod logging;
pub mod name_file;
pub mod remote;
pub mod runtime;
pub mod serve;
pub mod settings;
pub mod simulate;
pub mod status;
pub mod tier;
pub mod variables;
pub mod warm;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::cli::runtime::block_on;
use crate::config::LogFormat;

/// A node-local S3 proxy for training clusters. Point AWS_ENDPOINT_URL at it.
#[derive(Parser)]
#[command(name = "nearside", version)]
#[command(after_help = "Examples:
  nearside demo                                    see it work, with no network and no credentials
  nearside serve --origin http://127.0.0.1:9000    stand in front of a store
  nearside doctor --origin http://127.0.0.1:9000   check that set-up
  nearside status --watch                          see where a job's reads come from")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(serve::Arguments),
    /// Run a job through the node's proxy, with the job's own AWS credentials
    Exec(exec::arguments::Arguments),
    /// What a job under `exec` runs as its `credential_process`
    #[command(hide = true)]
    ExecKeys,
    /// Time a cluster's epochs and a checkpoint against an embedded far bucket; needs no network and no credentials
    Demo {
        /// Go on serving on 127.0.0.1:7373, for a client of your own
        #[arg(long, env = "NEARSIDE_KEEP")]
        keep: bool,
    },
    /// Load a prefix into the cluster's cache, reading as the AWS credentials that this command finds
    Warm(warm::WarmArguments),
    /// Copy a prefix into a folder, inside the kernel where the node's socket is at hand
    Get(get::Arguments),
    /// Drop a prefix from every node's cache, and unpin it
    Evict(warm::EvictArguments),
    /// Simulate the placement of blocks in a large cluster
    #[command(hide = true)]
    Simulate(simulate::Arguments),
    /// Print the script that completes nearside's commands in a shell
    #[command(after_help = "Example:\n  nearside completions bash > /etc/bash_completion.d/nearside")]
    Completions { shell: clap_complete::Shell },
    /// Show what a running node is doing
    Status(status::Arguments),
    /// Wait until staged writes are at the origin
    #[command(after_help = "Examples:\n  nearside flush\n  nearside flush s3://checkpoints/run-7/ --timeout 30m")]
    Flush(flush::Arguments),
    /// Check this host, the origins, the credentials, the rules and the peers, and say how to mend each fault
    Doctor(doctor::Arguments),
    /// Report how much is Hot, Warm, Cold and Archive, and move idle objects to a cheaper class
    Tier(tier::Arguments),
}

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return variables::explain(&error).map_or_else(|| error.exit(), |cause| fail(&cause)),
    };
    let called = std::env::args_os().nth(1).unwrap_or_default();
    if let Some(Err(cause)) = Arguments::command().find_subcommand(called).map(variables::check_spelling) {
        return fail(&cause);
    }
    let outcome = match arguments.command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Warm(arguments) => block_on(warm::warm(arguments)),
        Command::Get(arguments) => block_on(get::run(arguments)),
        Command::Evict(arguments) => block_on(warm::evict(arguments)),
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Completions { shell } => print_completions(shell),
        Command::Exec(arguments) => return exec::run(arguments).unwrap_or_else(|error| fail(&format!("{error:#}"))),
        Command::ExecKeys => block_on(exec::keys::print_keys()),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Flush(arguments) => block_on(flush::run(arguments)),
        Command::Tier(arguments) => tier::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Demo { keep } => {
            // Its nodes start and stop one by one, and would warn of each other's absence.
            logging::start(LogFormat::Text, "warn,nearside::cluster=error")
                .and_then(|()| block_on(crate::demo::run(keep)))
        }
    };
    outcome.map_or_else(|error| fail(&format!("{error:#}")), |()| ExitCode::SUCCESS)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // By way of a buffer, as the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "nearside", &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}

fn fail(cause: &str) -> ExitCode {
    eprintln!("nearside: {}", cause.replace('\n', " "));
    ExitCode::FAILURE
}

//! `nearside serve`

use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::hand_in;
use crate::cli::runtime::block_on_threads;
use crate::cli::settings::{Settings, shed_endpoint_variables};
use crate::net::workers;
use crate::node::ports::Ports;
use crate::node::signals::{restart_signal, stop_signal};
use crate::node::successor::are_folders_held;
use crate::node::take_over::InterimNode;
use crate::node::{Node, Stop, systemd};

#[derive(clap::Args)]
#[command(after_help = "Identities, rules, peers and certificates are reloaded when their files change, and on SIGHUP.

Examples:
  nearside serve --origin http://127.0.0.1:9000 --cache-dir /mnt/nvme/nearside --cache-size 1TiB
  nearside serve --origin http://127.0.0.1:9000 --dataset s3://datasets/imagenet/
  nearside serve --config /etc/nearside/nearside.toml --log-format json --access-log")]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
    /// If another nearside holds the folders, serve from the origin until it stops, and then take them
    #[arg(long, env = "NEARSIDE_TAKE_OVER")]
    take_over: bool,
}

pub fn run(Arguments { settings, take_over }: Arguments) -> anyhow::Result<()> {
    // A pipe cannot be read again.
    let watches = settings.config.as_ref().is_some_and(|file| file.is_file());
    let load = Arc::new(move || settings.load());
    let mut config = load()?;
    shed_endpoint_variables(&config)?;
    let ports = Ports(systemd::inherited_sockets([config.listen.0, config.admin.0])?);
    super::logging::start(config.log.format, "info")?;
    config.cpus.iter().try_for_each(|cpus| cpus.confine())?;
    block_on_threads(config.threads, async {
        workers::start().context("cannot start the threads that serve connections")?;
        let mut stop = std::pin::pin!(await_stop());
        let hang_up = signal(SignalKind::hangup())?;
        let is_successor = take_over && are_folders_held(&config).await;
        if config.socket.is_none() {
            config.socket = hand_in::default_socket(config.listen.0, is_successor).await;
        }
        let node = if is_successor {
            let interim = InterimNode::start(config, load()?, ports).await?;
            systemd::notify("READY=1");
            tokio::select! {
                () = interim.await_folders() => interim.take_over().await?,
                _ = &mut stop => return finish(interim.shutdown()).await.unwrap_or(Ok(())),
            }
        } else {
            Node::start(config, ports).await?
        };
        systemd::notify("READY=1");
        let stop = tokio::select! {
            stop = stop => stop,
            () = node.keep_reloading(load, watches, hang_up) => Stop::ForGood,
        };
        let staging = node.staging();
        finish(node.shutdown(stop)).await.unwrap_or_else(|| {
            let is_safe = stop == Stop::ToRestart || !staging.holds_writes_on_disk();
            anyhow::ensure!(is_safe, "a second signal has left staged writes on this node's disk; keep state_dir");
            Ok(())
        })
    })
}

/// The signals are caught from this call on.
fn await_stop() -> impl Future<Output = Stop> {
    let (stop, restart) = (stop_signal(), restart_signal());
    async move {
        tokio::select! {
            () = stop => Stop::ForGood,
            () = restart => Stop::ToRestart,
        }
    }
}

/// `None` if a second signal cuts it short.
async fn finish<T>(shutdown: impl Future<Output = T>) -> Option<T> {
    let second_signal = stop_signal();
    systemd::notify("STOPPING=1");
    tracing::info!("stopping; a second signal cuts off the requests in flight");
    tokio::select! {
        ended = shutdown => Some(ended),
        () = second_signal => None,
    }
}

//! Takes up new identities, rules, peers and certificates while the node runs.
//!
//! All that can fail is done before anything is replaced, so a bad file changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;

use crate::api::{Proxy, ReloadStatus, access_log};
use crate::cluster::tls_connector;
use crate::config::{Config, Digests};
use crate::net::tls::{self, ReloadableTls};
use crate::telemetry::metrics;

/// The files are read this often. A change counts once two looks in a row agree, as a writer may be halfway.
const POLL_PERIOD: Duration = Duration::from_secs(1);
const CLUSTER_TLS: [&str; 3] = ["cluster.cert_file", "cluster.key_file", "cluster.ca_file"];

pub type Load = Arc<dyn Fn() -> anyhow::Result<Config> + Send + Sync>;

type Seen = Result<Digests, String>;

#[derive(Clone)]
pub struct Reloader {
    pub proxy: Arc<Proxy>,
    pub tls: Option<ReloadableTls>,
    pub peer_tls: Option<ReloadableTls>,
    pub at_start: Digests,
}

impl Reloader {
    /// Never ends. Without `watches`, only the signal makes it look.
    pub async fn run(self, load: Load, watches: bool, mut hang_up: Signal) {
        let reloader = Arc::new(self);
        let mut applied = reloader.at_start.clone();
        let mut seen = Ok(applied.clone());
        loop {
            let is_asked = tokio::select! {
                Some(()) = hang_up.recv() => true,
                () = tokio::time::sleep(if watches { POLL_PERIOD } else { Duration::MAX }) => false,
            };
            let (reloader, load, earlier) = (reloader.clone(), load.clone(), (applied.clone(), seen.clone()));
            let look = move || reloader.look(&load, earlier.0, &earlier.1, is_asked);
            if let Ok(outcome) = tokio::task::spawn_blocking(look).await {
                (applied, seen) = outcome;
            }
        }
    }

    /// Gives what is now applied, and what it saw.
    fn look(&self, load: &Load, applied: Digests, earlier: &Seen, is_asked: bool) -> (Digests, Seen) {
        let loaded = load().map_err(|error| format!("{error:#}"));
        let seen = loaded.as_ref().map(|config| config.digests.clone()).map_err(String::clone);
        let status = &self.proxy.reload_status;
        let known = status.lock().clone();
        if !is_asked && (seen != *earlier || (seen.as_ref() == Ok(&applied) && known.error.is_none())) {
            return (applied, seen);
        }
        let outcome = loaded.and_then(|config| match self.apply(&config, &applied) {
            Ok(needs_restart) => Ok((config.digests, needs_restart)),
            Err(error) => Err(format!("{error:#}")),
        });
        metrics::CONFIG_IS_CURRENT.set(outcome.is_ok().into());
        match outcome {
            Ok((digests, needs_restart)) => {
                metrics::CONFIG_RESTART_KEYS.set(needs_restart.len() as i64);
                *status.lock() = ReloadStatus { error: None, needs_restart: needs_restart.clone() };
                let changed = &digests.changed_from(&applied) - &needs_restart;
                tracing::info!(changed = joined(&changed), "reloaded the settings");
                if !needs_restart.is_empty() {
                    tracing::warn!(keys = joined(&needs_restart), "these changes need a restart");
                }
                (digests, seen)
            }
            Err(error) => {
                if is_asked || known.error.as_ref() != Some(&error) {
                    tracing::error!(error, "cannot reload; the old settings stay");
                }
                status.lock().error = Some(error);
                (applied, seen)
            }
        }
    }

    /// Gives the keys that need a restart.
    fn apply(&self, config: &Config, applied: &Digests) -> anyhow::Result<BTreeSet<String>> {
        anyhow::ensure!(!config.digests.is_empty() || applied.is_empty(), "the config file is empty");
        let Proxy { keyring, origins, sources, staging, .. } = &*self.proxy;
        let table = config.cluster.as_ref().map(toml::Spanned::get_ref).filter(|_| sources.cluster.secret().is_some());
        let tls = config.tls.as_ref().filter(|_| self.tls.is_some()).map(tls::acceptor).transpose()?;
        let table_with_tls = table.filter(|table| table.ca_file.is_some() && self.peer_tls.is_some());
        let peer_tls = table_with_tls.map(tls::acceptor_for_peers).transpose()?.flatten();
        let trust = table_with_tls.and_then(|table| table.ca_file.as_deref()).map(tls_connector).transpose()?;
        let probes = staging.probes_for(&config.rules)?;

        let mut needs_restart = config.digests.changed_from(&self.at_start);
        // Without its stage, or its notes of access, a rule would not do what it says; so then all the old ones stay.
        let takes_rules = probes.is_some() && !needs_restart.contains("rule.archive_after");
        needs_restart.retain(|key| match key.split('.').next() {
            // Only `nearside tier` reads the prices.
            Some("identity" | "prices") => false,
            Some("rule" | "datasets") => !takes_rules,
            Some("tls") => tls.is_none(),
            _ if CLUSTER_TLS.contains(&key.as_str()) => peer_tls.is_none(),
            _ if key == "cluster.peers" => table.is_none(),
            _ => key != "log.access",
        });

        let changed = config.digests.changed_from(applied);
        if !takes_rules {
            // A value that is back at what it was at the start may still not be the one in force.
            let earlier = self.proxy.reload_status.lock().needs_restart.clone();
            let is_of_rules = |key: &String| key.starts_with("rule.") || key == "datasets";
            needs_restart.extend(changed.iter().cloned().chain(earlier).filter(is_of_rules));
        }
        let has_changed = |table| changed.iter().any(|key| key.split('.').next() == Some(table));
        let has_new_rules = has_changed("rule") || has_changed("datasets");
        if has_changed("identity") {
            keyring.list(config, origins);
        }
        if let Some(probes) = probes.filter(|_| takes_rules && has_new_rules) {
            staging.set_probes(probes);
            sources.rules.store(Arc::new(config.rules.clone()));
        }
        // A key may stand for someone else now, and a grant for other objects.
        if has_changed("identity") || has_new_rules {
            sources.metadata.validations.forget_all();
        }
        for (current, new) in [(&self.tls, tls), (&self.peer_tls, peer_tls)] {
            if let Some((current, new)) = current.as_ref().zip(new) {
                current.store(new.load_full());
            }
        }
        if let Some(table) = table {
            sources.cluster.set_peers(&table.peers, trust);
        }
        access_log::switch(config.log.access);
        Ok(needs_restart)
    }
}

fn joined(keys: &BTreeSet<String>) -> String {
    keys.iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}

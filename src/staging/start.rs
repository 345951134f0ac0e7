//! Opens the stages that the rules name, and starts the work in the background.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio_util::task::AbortOnDropHandle;

use crate::config::{Config, Rules, Stage};
use crate::disk::Engine;
use crate::live::{Live, live};
use crate::origin::{Origins, TrafficClass};
use crate::staging::cache_writes::WriteCache;
use crate::staging::migrate::lease;
use crate::staging::migrate::mover::Mover;
use crate::staging::migrate::precache::Precacher;
use crate::staging::multipart::journal::Journal;
use crate::staging::recent::RecentCalls;
use crate::staging::rule_probe::RuleProbe;
use crate::staging::store::{Breaker, BucketStore, DiskStore, Store};
use crate::staging::{Staging, lookup};

impl Staging {
    /// Recovers what this node's disk holds, and starts the probes, the mover and the sweeps.
    pub async fn start(
        config: &Config,
        origins: &Arc<Origins>,
        rules: &Live<Rules>,
        precacher: Precacher,
        engine: &Engine,
    ) -> anyhow::Result<Arc<Self>> {
        let node = &precacher.cluster.info().name;
        let wants_disk = config.rules.iter().any(|rule| rule.stage == Some(Stage::Disk));
        let dir = config.state_dir.join("stage");
        let disk = (wants_disk || dir.exists())
            .then(|| DiskStore::open(&dir, node, config.staging.size.0, engine))
            .transpose()?;
        let (mut probes, mut buckets) = (Vec::new(), Vec::<Arc<dyn Store>>::new());
        for rule in config.rules.iter() {
            let store: Arc<dyn Store> = match (&rule.stage, &disk) {
                (Some(Stage::Bucket(prefix)), _) => {
                    let new = Breaker::around(BucketStore::new(origins, prefix)?);
                    let known = buckets.iter().find(|known| known.name() == new.name()).cloned();
                    buckets.extend(known.is_none().then(|| new.clone()));
                    known.unwrap_or(new)
                }
                (Some(Stage::Disk), Some(disk)) => disk.clone(),
                _ => continue,
            };
            probes.push(RuleProbe::new(rule, origins, store)?);
        }
        let staging = Arc::new(Self {
            node: node.to_owned(),
            origins: origins.clone(),
            rules: rules.clone(),
            metadata: precacher.metadata.clone(),
            cluster: precacher.cluster.clone(),
            recent: RecentCalls::default(),
            write_cache: WriteCache::new(precacher.clone()),
            losses: Arc::default(),
            mover: Mover::new(origins, rules, precacher, config.staging.bandwidth),
            records: lookup::record_cache(),
            is_stopping: AtomicBool::new(false),
            tasks: parking_lot::Mutex::default(),
            probes: live(probes),
            probe_tasks: parking_lot::Mutex::default(),
            journal: Journal::open(&config.state_dir)?,
            disk_for_peers: disk.clone().map(|disk| Breaker::around(disk)),
            disk,
            buckets,
        });
        staging.recover_disk().await?;
        let mut tasks = vec![tokio::spawn(staging.mover.clone().run())];
        tasks.push(tokio::spawn(staging.losses.clone().keep_checking()));
        staging.set_probes(staging.probes.load().to_vec());
        tasks.extend(
            staging
                .own_stores()
                .map(|store| tokio::spawn(TrafficClass::Background.scope(staging.clone().maintain(store)))),
        );
        let renew = |store| tokio::spawn(lease::keep_renewing(staging.mover.clone(), store, staging.node.clone()));
        tasks.extend(staging.buckets.iter().cloned().map(renew));
        tasks
            .extend(staging.buckets.iter().map(|store| tokio::spawn(staging.clone().keep_writing_back(store.clone()))));
        *staging.tasks.lock() = tasks.into_iter().map(AbortOnDropHandle::new).collect();
        Ok(staging)
    }
}

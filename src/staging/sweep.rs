//! Looks after a stage: takes up the writes of nodes that have gone, and clears away what nobody will come back for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::de::IgnoredAny;

use crate::clock;
use crate::origin::{S3Client, TrafficClass};
use crate::staging::migrate::job::Job;
use crate::staging::store::{
    DATA, Entry, Group, LEASES, MOVES, PARTS, StageError, Store, UPLOADS, UploadRecord, WRITES, WriteId,
};
use crate::staging::{Staging, release};

const ROUND: Duration = Duration::from_secs(60);
const ROUNDS_PER_SWEEP: u32 = 60;
/// A node that has shown no sign of life on a write for this long has gone.
const ADOPT_AFTER: Duration = Duration::from_secs(300);
const HEARTBEAT: Duration = Duration::from_secs(100);
/// So that a dead node's writes spread over the living.
const MAX_ADOPTIONS_PER_ROUND: usize = 64;
const UPLOAD_IDLE_LIMIT: Duration = Duration::from_secs(7 * 86_400);
/// Data gets its record within 15 minutes, or never.
const ORPHAN_AGE: Duration = Duration::from_secs(86_400);
/// So that a bucket full of others' objects does not cost a GET for each, every hour.
const MAX_PROOFS_PER_SWEEP: usize = 256;
/// The record of an upload, a part or a move is smaller.
const MAX_PROOF_BYTES: u64 = 1 << 20;

/// Shows a group to be nearside's, before anything of it is deleted.
struct Prover<'a> {
    store: &'a Arc<dyn Store>,
    reads: usize,
}

impl Prover<'_> {
    /// By its mark, or else by one of its records, which carries a checksum.
    async fn is_own(&mut self, group: &Group, entry: Option<&Entry>) -> bool {
        if group.is_marked() {
            return true;
        }
        let Some(entry) = entry.filter(|entry| entry.size <= MAX_PROOF_BYTES) else { return false };
        self.reads += 1;
        self.reads <= MAX_PROOFS_PER_SWEEP && matches!(self.store.load::<IgnoredAny>(&entry.name).await, Ok(Some(_)))
    }
}

fn age(moment: SystemTime) -> Duration {
    clock::wall().duration_since(moment).unwrap_or_default()
}

impl Staging {
    /// Runs before the node serves, so its data without a record is nobody's, however new.
    pub(super) async fn recover_disk(&self) -> anyhow::Result<()> {
        let Some(disk) = self.disk() else { return Ok(()) };
        self.adopt_from(&disk).await.context("cannot recover the staged writes")?;
        if let Err(error) = self.sweep(&disk, Duration::ZERO).await {
            tracing::warn!(%error, "cannot clean up the stage");
        }
        Ok(())
    }

    pub(super) async fn maintain(self: Arc<Self>, store: Arc<dyn Store>) {
        let started = clock::now();
        let mut sweep_due = started;
        loop {
            let began = clock::now();
            // A move that keeps failing gives no sign of life, as another node may do better.
            let is_alive = |job: &&Arc<Job>| job.write.store.name() == store.name() && job.state().failure().is_none();
            let mut outcome = self.adopt_from(&store).await;
            if !store.is_own_disk() {
                for job in self.mover.jobs().iter().filter(is_alive) {
                    job.save_record(HEARTBEAT).await;
                }
            }
            if outcome.is_ok() && began >= sweep_due {
                // Not at the start, when all of a cluster's nodes may be probing the origin.
                if sweep_due > started {
                    for probe in self.probes.load().iter().filter(|probe| probe.store.name() == store.name()) {
                        tokio::spawn(TrafficClass::Background.scope(probe.clone().remove_leftovers()));
                    }
                }
                sweep_due = began + ROUND * ROUNDS_PER_SWEEP;
                outcome = self.sweep(&store, ORPHAN_AGE).await;
            }
            if let Err(error) = outcome {
                tracing::warn!(%error, "cannot look after a stage");
            }
            // In short sleeps, as a test may move the clock.
            let pause = ROUND.mul_f64(0.8 + 0.2 * fastrand::f64());
            while clock::since(began) < pause {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }

    pub(super) async fn adopt_from(&self, store: &Arc<dyn Store>) -> Result<(), StageError> {
        let mut records = store.list(WRITES).await?;
        let names: HashSet<_> = records.iter().map(|record| record.name.as_str()).collect();
        self.mover.forget_unreadable(&**store, |name| names.contains(name));
        let moves = if records.is_empty() { Vec::new() } else { store.list(MOVES).await? };
        let signs_of_life: HashMap<_, _> =
            moves.iter().filter_map(|entry| Some((WriteId::of_name(&entry.name)?, entry.modified))).collect();
        records.sort_by_key(|record| record.modified);
        let mut adoptions = 0;
        for record in records {
            let Some(id) = WriteId::of_name(&record.name).filter(|id| !self.mover.has(id)) else { continue };
            let is_own = store.is_own_disk() || id.is_by(&self.node);
            let is_orphan =
                age(signs_of_life.get(&id).map_or(record.modified, |at| record.modified.max(*at))) > ADOPT_AFTER;
            if is_own || (is_orphan && adoptions < MAX_ADOPTIONS_PER_ROUND && !self.mover.is_full()) {
                adoptions += usize::from(!is_own);
                // The mover reports a record that it cannot read.
                if let (Ok(Some(job)), false) = (self.mover.adopt(store, &id).await, is_own) {
                    tracing::info!(object = %job.target(), "adopting a write whose node has gone quiet");
                }
            }
        }
        Ok(())
    }

    async fn sweep(&self, store: &Arc<dyn Store>, orphan_age: Duration) -> Result<(), StageError> {
        let mut last_change: HashMap<Group, SystemTime> = HashMap::new();
        let (mut open, mut proofs) = (HashSet::new(), HashMap::new());
        for folder in [UPLOADS, PARTS, DATA] {
            for entry in store.list(folder).await? {
                let Some(group) = Group::of_name(&entry.name) else { continue };
                open.extend((folder == UPLOADS).then(|| group.clone()));
                let last = last_change.entry(group.clone()).or_insert(entry.modified);
                *last = entry.modified.max(*last);
                if folder != DATA {
                    proofs.entry(group).or_insert(entry);
                }
            }
        }
        let mut moves = store.list(MOVES).await?;
        moves.extend(store.list(LEASES).await?);
        let recorded: HashSet<_> =
            store.list(WRITES).await?.iter().filter_map(|record| WriteId::of_name(&record.name)).collect();
        let in_use: HashSet<_> = recorded.iter().map(WriteId::group).collect();
        moves.retain(|entry| WriteId::of_name(&entry.name).is_some_and(|id| !recorded.contains(&id)));
        // The order is new each time, as is a hash map's, so every group gets its turn under the prover's limit.
        fastrand::shuffle(&mut moves);
        let mut prover = Prover { store, reads: 0 };
        for entry in moves {
            let Some(group) = Group::of_name(&entry.name) else { continue };
            // After a crash it may be all that shows whose the data is, and then it goes last.
            if !group.is_marked() && last_change.contains_key(&group) {
                proofs.entry(group).or_insert(entry);
            } else if prover.is_own(&group, Some(&entry)).await {
                store.delete(&entry.name).await?;
            }
        }
        for (group, changed) in last_change.into_iter().filter(|(group, _)| !in_use.contains(group)) {
            let is_open = open.contains(&group);
            let is_due = if is_open { age(changed) > UPLOAD_IDLE_LIMIT } else { age(changed) >= orphan_age };
            if is_due && prover.is_own(&group, proofs.get(&group)).await {
                if is_open { self.drop_upload(store, &group).await? } else { release::group(store, &group).await? }
            }
        }
        Ok(())
    }

    async fn drop_upload(&self, store: &Arc<dyn Store>, group: &Group) -> Result<(), StageError> {
        if let Ok(Some(UploadRecord { to, origin_upload_id, .. })) = store.load(&group.upload_name()).await {
            tracing::info!(object = %to.target(), "dropping a multipart upload that has been idle for 7 days");
            if let (Some(id), Ok(origin)) = (origin_upload_id, self.origins.for_bucket(&to.bucket)) {
                let (client, upload) = (S3Client::as_node(origin), to.target().with("uploadId", id));
                tokio::spawn(async move { client.delete(&upload).await });
            }
        }
        store.delete(&group.upload_name()).await?;
        release::group(store, group).await
    }
}

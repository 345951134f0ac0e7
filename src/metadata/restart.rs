//! Keeps a writer's crash from leaving other nodes with what they knew before its writes.
//!
//! Invalidations wait in memory. So before a write under a rule whose answers outlast this process, the node notes the
//! bucket in its ledger. It clears the note when every peer has heard of every write, and a start that finds the note
//! announces that the whole bucket may have changed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::config::Rules;
use crate::faults;
use crate::metadata::change::Change;
use crate::metadata::{Audience, Metadata};
use crate::s3::Target;

/// A note stays for at least this long after a write, so that a run of writes costs one sync.
const PERIOD: Duration = Duration::from_millis(500);

/// Held for as long as a write's request is handled.
pub struct Writing<'a>(&'a AtomicU64);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Metadata {
    pub async fn begin_write(&self, rules: &Rules, target: &Target) -> Option<Writing<'_>> {
        let is_noted = matches!(self.audience, Audience::Peers(..)) && !target.bucket.is_empty();
        let is_recorded = match target.key.is_empty() {
            true => rules.iter().any(|rule| {
                rule.is_recorded() && rule.bucket_prefix().is_none_or(|prefix| prefix.bucket == target.bucket)
            }),
            false => rules.for_object(&target.bucket, &target.key).is_recorded(),
        };
        if !(is_noted && is_recorded) {
            return None;
        }
        self.writes_begun.fetch_add(1, SeqCst);
        let writing = Writing(&self.writes_ended);
        self.validations.ledger.note_write(&target.bucket).await;
        Some(writing)
    }

    /// To be called once, before the node serves.
    pub fn announce_unsent(&self) {
        let buckets = self.validations.ledger.written().into_iter();
        if !faults::is_on("mutant_no_unsent_writes") {
            self.announce(&buckets.map(|bucket| Change::Bucket(bucket.into())).collect::<Vec<_>>());
        }
    }

    /// Never ends.
    pub async fn keep_ledger(&self) {
        let saving = async {
            loop {
                let ended = self.writes_ended.load(SeqCst);
                tokio::time::sleep(PERIOD).await;
                self.save_ledger_after(ended).await;
            }
        };
        tokio::join!(self.await_scan(), saving);
    }

    pub async fn save_ledger(&self) {
        self.save_ledger_after(self.writes_ended.load(SeqCst)).await;
    }

    async fn save_ledger_after(&self, writes_ended: u64) {
        // A reply that is still being relayed, or is in doubt, holds only its fence.
        let is_told = self.writes_begun.load(SeqCst) == writes_ended
            && !self.validations.ledger.written().is_empty()
            && !self.validations.epochs.has_fences()
            && match &self.audience {
                Audience::Peers(cluster, log) => {
                    let view = cluster.view();
                    cluster.is_discovered() && view.up.iter().chain(&view.down).all(|peer| log.has_told(peer))
                }
                Audience::Nobody | Audience::Successor(_) => true,
            };
        self.validations.ledger.clear_written(|| is_told && self.writes_begun.load(SeqCst) == writes_ended);
        self.validations.ledger.save(self.cache.record_count() > 0).await;
    }
}

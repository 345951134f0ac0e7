//! Keeps validations from outliving a write, also one that is still in flight.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use http::StatusCode;

use crate::faults;
use crate::metadata::Metadata;
use crate::metadata::change::Change;

/// How long a write whose outcome is unknown is taken to be still in flight.
const DOUBT: Duration = Duration::from_secs(60);

/// While it stands, no validation counts for what its write may change. If it is dropped, the write's outcome is taken
/// to be unknown, and it stands for a minute more.
pub struct Fence {
    metadata: Arc<Metadata>,
    changes: Vec<Change>,
}

impl Fence {
    pub fn new(metadata: &Arc<Metadata>, changes: Vec<Change>) -> Self {
        changes.iter().for_each(|change| match change {
            Change::Attributes(object) | Change::Object(object) => metadata.validations.suspend(*object),
            Change::Prefix(prefix) => _ = metadata.validations.epochs.bucket(&prefix.bucket).fetch_add(1, SeqCst),
            Change::Bucket(bucket) => _ = metadata.validations.epochs.bucket(bucket).fetch_add(1, SeqCst),
            Change::Listing(_) => {}
        });
        Self { metadata: metadata.clone(), changes }
    }

    /// Takes down the fence of a call that the origin has answered with `status`. After a 5xx the outcome is unknown.
    pub fn finalize(self, status: StatusCode) {
        match status.as_u16() {
            // A browser's form is redirected once it has succeeded.
            ..=299 | 303 => self.lift(),
            404 | 409 | 412 => self.cancel_and_forget(),
            300..=499 | 501 => self.cancel(),
            _ => drop(self),
        }
    }

    /// The write has happened.
    pub fn lift(self) {
        self.lift_for(|_| true);
    }

    /// The origin has refused the write or never had it, so all is as before.
    pub fn cancel(self) {
        self.lift_for(|_| false);
    }

    /// The origin has refused the write for what the key holds, so what this node knows of it may be out of date.
    fn cancel_and_forget(self) {
        for change in &self.changes {
            if let Change::Attributes(object) | Change::Object(object) = change {
                self.metadata.validations.forget(*object);
            }
        }
        self.cancel();
    }

    /// Only the changes that `has_happened` picks have happened.
    pub fn lift_for(mut self, has_happened: impl Fn(&Change) -> bool) {
        let (changes, validations) = (std::mem::take(&mut self.changes), &self.metadata.validations);
        self.metadata.announce(&changes.iter().filter(|change| has_happened(change)).cloned().collect::<Vec<_>>());
        changes.iter().for_each(|change| match change {
            Change::Attributes(object) | Change::Object(object) => validations.resume(*object),
            Change::Prefix(prefix) => _ = validations.epochs.bucket(&prefix.bucket).fetch_sub(1, SeqCst),
            Change::Bucket(bucket) => _ = validations.epochs.bucket(bucket).fetch_sub(1, SeqCst),
            Change::Listing(_) => {}
        });
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let (metadata, changes) = (self.metadata.clone(), std::mem::take(&mut self.changes));
        if changes.is_empty() {
            return;
        }
        metadata.announce(&changes);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::sleep(faults::duration_or("doubt_ms", DOUBT)).await;
                // The blocks that have come in since are most likely those of the client's retry.
                let changes = changes.into_iter().map(Change::keeping_blocks).collect();
                Fence { metadata, changes }.lift();
            });
        }
    }
}

//! What ends cached listings, as one node tells the others.

use serde::{Deserialize, Serialize};

/// JSON may take six bytes for one, and a message has 16 MiB.
const MAX_NAME_BYTES: usize = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The key was written or deleted.
    Written { bucket: String, key: String },
    /// The origin has refused a listing to a caller who had a permit. It is a `PermitKey::caller`.
    Refused { caller: u128 },
}

/// A part of each invalidation. The last release sends none, and ignores it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct News {
    /// The digest of the sender's rules, which say whose keys it names.
    pub rules: u64,
    pub events: Vec<Event>,
    #[serde(skip)]
    name_bytes: usize,
}

impl News {
    pub(super) fn new(rules: u64) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn add(&mut self, event: &Event) {
        if let Event::Written { bucket, key } = event {
            self.name_bytes += bucket.len() + key.len();
        }
        self.events.push(event.clone());
    }

    pub fn is_full(&self) -> bool {
        self.name_bytes >= MAX_NAME_BYTES
    }
}

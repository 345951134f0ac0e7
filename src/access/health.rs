//! Whether the notes of one rule reach the bucket.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Failure {
    pub cause: String,
    /// The node lacks the right, which no retry mends.
    pub is_denied: bool,
}

#[derive(Clone, Default)]
pub struct Health {
    /// Of the last save.
    pub failure: Option<Failure>,
    /// Since this time, in Unix seconds, the node has served reads of which the bucket shows no sign.
    pub unnoted_since: Option<u64>,
    /// That is not yet on disk, so reads wait.
    pub is_marking: bool,
}

/// A rule whose notes do not reach the bucket, as `/status` has it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct FailingRule {
    pub prefix: String,
    pub cause: String,
    pub has_unnoted_reads: bool,
}

impl fmt::Display for FailingRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = if self.has_unnoted_reads { "archiving is held back" } else { "their notes wait" };
        write!(formatter, "rule {}: reads are served, but {effect}: {}", self.prefix, self.cause)
    }
}

/// Asks a peer to record in the bucket that a node served reads which it could not note.
#[derive(Deserialize, Serialize)]
pub struct Unnoted {
    pub prefix: String,
    pub node: String,
    /// The time of the latest, in Unix seconds.
    pub until: u64,
}

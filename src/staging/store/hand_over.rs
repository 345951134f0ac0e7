//! What one node asks of another that holds a write on its disk, and the answer.

use serde::{Deserialize, Serialize};

use crate::staging::store::names::WriteId;
use crate::staging::store::records::MoveRecord;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// Its commit has been tried.
    #[default]
    Commit,
    /// Only the report is wanted.
    Check,
    Flush,
    /// A request waits for its move.
    Await,
    /// The caller has seen that its pointer is gone for good.
    Release {
        has_landed: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct HandOver {
    pub id: WriteId,
    /// All that a node of release 0.1.0 reads of the purpose. It answers with no report.
    pub is_awaited: bool,
    #[serde(default)]
    pub purpose: Purpose,
    /// The answer is to come once the write is no longer pending, or else after a few seconds.
    #[serde(default)]
    pub waits: bool,
}

impl HandOver {
    pub fn new(id: &WriteId, purpose: Purpose) -> Self {
        Self { id: id.clone(), is_awaited: matches!(purpose, Purpose::Flush | Purpose::Await), purpose, waits: false }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveReport {
    /// The node holds the write, and takes its pointer to be at the origin.
    pub is_pending: bool,
    pub is_sending: bool,
    pub is_stuck: bool,
    /// The node is stopping or being drained, so its copy may go at any time.
    pub is_leaving: bool,
    pub record: MoveRecord,
}

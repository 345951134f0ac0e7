//! Whether a node can be removed.

use serde::{Deserialize, Serialize};

use crate::config::Size;
use crate::staging::status::StagingStatus;

/// Whether the node and its disks can go now without losing a write. Jobs that run on it are another matter.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Removal {
    pub is_safe: bool,
    pub reason: String,
}

impl Removal {
    pub(super) fn of(staging: &StagingStatus) -> Self {
        let pending = staging.pending_writes;
        let (is_safe, reason) = if staging.holds_writes_on_disk {
            (false, "this node's disk holds acknowledged writes that have not moved; run `nearside flush`".to_owned())
        } else if pending > 0 {
            (true, format!("its {pending} pending writes are in a stage's bucket, where another node can adopt them"))
        } else if staging.disk_used_bytes > 0 {
            let held = Size(staging.disk_used_bytes);
            (true, format!("no write is pending, but {held} of open uploads and kept data would go with it"))
        } else {
            (true, "no write is pending".to_owned())
        };
        Self { is_safe, reason }
    }
}

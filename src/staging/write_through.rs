//! Why a write under a rule with `stage` goes straight to the origin.

use crate::s3::{Target, without_query};
use crate::telemetry::metrics;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum WriteThroughReason {
    Copies,
    Encryption,
    Full,
    Header,
    Key,
    NoRoomForPointer,
    Overwrite,
    PartCopy,
    Refused,
    Size,
    Stopping,
    Unreachable,
    #[strum(serialize = "unfit")]
    Unsupported,
    Unsigned,
}

impl WriteThroughReason {
    pub fn count(self, target: &Target) {
        let reason: &str = self.into();
        tracing::debug!(object = &*without_query(&target.to_string()), reason, "writing through");
        metrics::WRITES_THROUGH.with_label_values(&[reason]).inc();
    }
}

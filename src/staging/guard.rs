//! What keeps a direct reader from taking a pointer for the data.

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::s3::{HeadersExt, headers};

pub const TAG: &str = "nearside-pending";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Guard {
    /// The class `GLACIER`, which can be neither read nor copied.
    Archive,
    /// A tag, on which the bucket's policy denies a GET to all but nearside.
    Policy,
    None,
    /// The operator's word that there is no direct reader.
    Exclusive,
}

impl Guard {
    /// Whether a direct client may rename a pointer. Release 0.1.0 took a policy for a guard without trying a copy.
    pub fn may_allow_copies(self) -> bool {
        matches!(self, Self::Policy | Self::None)
    }

    pub fn apply(self, headers: &mut HeaderMap) {
        match self {
            Self::Archive => headers.set(headers::STORAGE_CLASS, "GLACIER"),
            Self::Policy => {
                let own = headers.text(headers::TAGGING).filter(|tags| !tags.is_empty()).map(|tags| format!("{tags}&"));
                headers.set(headers::TAGGING, format!("{}{TAG}=true", own.unwrap_or_default()));
            }
            Self::None | Self::Exclusive => {}
        }
    }
}

//! How a call on a stage fails.

use crate::s3::S3Error;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StageError {
    /// Missing or damaged.
    #[error("staged data is lost: {0}")]
    Lost(String),
    #[error("the stage is out of reach: {0}")]
    Unavailable(String),
    #[error("the stage throttles: {0}")]
    Throttled(String),
    /// The client's body failed.
    #[error(transparent)]
    Body(S3Error),
}

impl From<StageError> for S3Error {
    fn from(error: StageError) -> Self {
        match error {
            StageError::Body(error) => error,
            StageError::Lost(what) => Self::internal(format!("Staged data is lost: {what}.")),
            StageError::Throttled(why) => Self::slow_down(format!("The stage throttles: {why}.")),
            StageError::Unavailable(why) => Self::internal(format!("The stage is out of reach: {why}.")),
        }
    }
}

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

impl StageError {
    /// Whether it is about the stage's state, and not about the data.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Throttled(_))
    }

    pub fn cause(&self) -> String {
        match self {
            Self::Lost(cause) | Self::Unavailable(cause) | Self::Throttled(cause) => cause.clone(),
            Self::Body(error) => error.to_string(),
        }
    }

    /// For a call that has failed at every holder. Data is lost only if it is lost at each.
    pub fn of_all(failures: &[Self]) -> Self {
        let causes = failures.iter().map(Self::cause).collect::<Vec<_>>().join("; ");
        let is_lost = !failures.is_empty() && failures.iter().all(|failure| matches!(failure, Self::Lost(_)));
        if is_lost { Self::Lost(causes) } else { Self::Unavailable(causes) }
    }
}

impl From<StageError> for S3Error {
    fn from(error: StageError) -> Self {
        match error {
            StageError::Body(error) => error,
            StageError::Lost(what) => Self::internal(format!("Staged data is lost: {what}.")),
            StageError::Throttled(why) => Self::slow_down(format!("The stage throttles: {why}.")),
            StageError::Unavailable(why) => Self::unavailable(format!("The stage is out of reach: {why}.")),
        }
    }
}

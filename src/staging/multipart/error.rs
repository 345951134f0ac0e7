//! How a call on a staged upload fails.

use crate::origin::ClientError;
use crate::s3::S3Error;
use crate::staging::migrate::transfer::TransferError;
use crate::staging::store::StageError;

pub enum UploadError {
    /// The stage has failed the call before anything was sent that could make the object. So it may be repeated.
    Stage(StageError),
    Other(ClientError),
}

impl From<StageError> for UploadError {
    fn from(error: StageError) -> Self {
        Self::Stage(error)
    }
}

impl From<ClientError> for UploadError {
    fn from(error: ClientError) -> Self {
        Self::Other(error)
    }
}

impl From<S3Error> for UploadError {
    fn from(error: S3Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<TransferError> for UploadError {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Stage(error) => Self::Stage(error),
            TransferError::Origin(error) => Self::Other(error),
        }
    }
}

impl From<UploadError> for ClientError {
    fn from(error: UploadError) -> Self {
        match error {
            UploadError::Stage(error) => S3Error::from(error).into(),
            UploadError::Other(error) => error,
        }
    }
}

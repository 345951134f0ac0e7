//! An open upload: finding it, handing it to the origin, and closing it.

use std::sync::Arc;

use http::StatusCode;

use crate::origin::ClientError;
use crate::s3::{S3Error, Target};
use crate::staging::lookup::IfLost;
use crate::staging::request::WriteRequest;
use crate::staging::store::{Group, StageError, Store, UploadId, UploadRecord};
use crate::staging::write_through::WriteThroughReason;
use crate::staging::{admit, own_uploads};

/// An upload that is neither completed nor aborted.
pub struct OpenUpload {
    pub store: Arc<dyn Store>,
    pub group: Group,
    pub record: UploadRecord,
}

pub fn no_such_upload() -> S3Error {
    S3Error::new(
        StatusCode::NOT_FOUND,
        "NoSuchUpload",
        "The upload does not exist. It may have been aborted or completed.",
    )
}

/// The stage and the group that the call's upload id names.
pub fn locate(incoming: &WriteRequest) -> Result<(Arc<dyn Store>, Group), S3Error> {
    let id = incoming.call.target.query.get("uploadId").and_then(UploadId::parse).ok_or_else(no_such_upload)?;
    let unknown =
        || S3Error::unavailable(format!("The upload is in the stage {}, which is out of this node's reach.", id.stage));
    Ok((incoming.staging.store_named(&id.stage).ok_or_else(unknown)?, id.group))
}

impl OpenUpload {
    /// `None` also for another key's upload. It has not asked what the caller may do.
    pub async fn load(incoming: &WriteRequest) -> Result<Option<Self>, ClientError> {
        let (store, group) = locate(incoming)?;
        let record = match incoming.staging.upload_record(&store, &group).await {
            Err(error) if error.may_pass() && store.is_bucket() && incoming.call.identity.is_some() => {
                incoming.staging.record_at_peers(&store, &group).await.map(Some).ok_or(error)
            }
            record => record,
        };
        let is_meant = |record: &UploadRecord| {
            record.to.is(&incoming.origin, &incoming.call.target) && record.stage == store.mirror_name()
        };
        let Some(record) = record.map_err(S3Error::from)?.filter(is_meant) else { return Ok(None) };
        let mut open = Self { store, group, record };
        if open.store.outage().is_some() {
            // A call that needs the home's word fails later, and says why.
            let _ = open.ask_home(incoming).await;
        }
        Ok(Some(open))
    }

    /// Learns of a hand-over that the stage has not heard of yet.
    pub async fn ask_home(&mut self, incoming: &WriteRequest) -> Result<(), StageError> {
        if self.at_origin().is_none()
            && let Some(record) = incoming.staging.record_at_home(&self.store, &self.group, &self.record).await?
        {
            self.record = record;
        }
        Ok(())
    }

    /// For a caller who may write to it.
    pub async fn find(incoming: &WriteRequest) -> Result<Option<Self>, ClientError> {
        let Some(open) = Self::load(incoming).await? else { return Ok(None) };
        admit::recent_permit(incoming, open.record.to.header_map()).await?;
        Ok(Some(open))
    }

    pub async fn require(incoming: &WriteRequest) -> Result<Self, ClientError> {
        Ok(Self::find(incoming).await?.ok_or_else(no_such_upload)?)
    }

    pub fn at_origin(&self) -> Option<Target> {
        self.record.at_origin()
    }

    /// To be called under the upload's lock.
    pub async fn hand_to_origin(
        &mut self,
        incoming: &WriteRequest,
        reason: WriteThroughReason,
    ) -> Result<Target, ClientError> {
        if let Some(upload) = self.at_origin() {
            return Ok(upload);
        }
        let target = self.record.to.target();
        incoming.wait_for_move(&target, IfLost::GoOn).await?;
        // If that was the move of an earlier try of this upload's Complete, it has closed the upload.
        *self = Self::require(incoming).await?;
        if let Some(upload) = self.at_origin() {
            return Ok(upload);
        }
        let (staging, Self { store, group, record }) = (&incoming.staging, &*self);
        staging.check_can_hand_over(store, group, record).await.map_err(S3Error::from)?;
        reason.count(&target);
        let (id, _) = own_uploads::create(&incoming.as_caller(), &target, record.to.header_map()).await?;
        // After a failure the upload stays open, as it may have been noted all the same.
        let noted = staging.hand_over(store, group, record, &id).await.map_err(S3Error::from)?;
        // Another node may have done the same meanwhile.
        if noted.as_ref().is_none_or(|noted| noted.origin_upload_id.as_ref() != Some(&id)) {
            let _ = incoming.as_caller().delete(&target.with("uploadId", id)).await;
        }
        self.record = noted.ok_or_else(no_such_upload)?;
        Ok(self.at_origin().ok_or_else(no_such_upload)?)
    }

    /// To be called under the upload's lock.
    pub async fn close(&self, incoming: &WriteRequest) -> Result<(), StageError> {
        incoming.staging.close_upload(&self.store, &self.group, &self.record).await
    }
}

/// The same call, on the origin's own upload.
pub fn redirected(incoming: &WriteRequest, upload: &Target) -> WriteRequest {
    let mut incoming = incoming.clone();
    incoming.call.target.query.retain(|name| name != "uploadId");
    incoming.call.target.query.push("uploadId", upload.query.get("uploadId").unwrap_or_default());
    incoming
}

//! An open upload: finding it, handing it to the origin, and closing it.

use std::sync::Arc;

use http::StatusCode;

use crate::origin::ClientError;
use crate::s3::{S3Error, Target};
use crate::staging::lookup::IfLost;
use crate::staging::request::WriteRequest;
use crate::staging::store::{Group, StageError, Store, UploadId, UploadRecord};
use crate::staging::write_through::WriteThroughReason;
use crate::staging::{admit, own_uploads, release};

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
        let record = store.load::<UploadRecord>(&group.upload_name()).await.map_err(S3Error::from)?;
        let is_meant = |record: &UploadRecord| {
            record.to.is(&incoming.origin, &incoming.call.target) && record.stage == store.mirror_name()
        };
        let Some(mut record) = record.filter(is_meant) else {
            return Ok(None);
        };
        record.origin_upload_id = record.origin_upload_id.or_else(|| incoming.staging.recent.handed_over.get(&group));
        Ok(Some(Self { store, group, record }))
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
        Some(self.record.to.target().with("uploadId", self.record.origin_upload_id.clone()?))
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
        Self::require(incoming).await?;
        reason.count(&target);
        let (id, _) = own_uploads::create(&incoming.as_caller(), &target, self.record.to.header_map()).await?;
        // Another node may have done the same meanwhile, and all parts must go to one upload.
        let saved = self.store.load::<UploadRecord>(&self.group.upload_name()).await.ok().flatten();
        self.record.origin_upload_id = saved.and_then(|saved| saved.origin_upload_id);
        if let Some(theirs) = self.at_origin() {
            let _ = incoming.as_caller().delete(&target.with("uploadId", id)).await;
            return Ok(theirs);
        }
        self.record.origin_upload_id = Some(id.clone());
        if let Err(error) = self.store.save(&self.group.upload_name(), &self.record).await {
            tracing::warn!(object = %target, %error, "only this process knows that an upload goes on at the origin");
            incoming.staging.recent.handed_over.insert(self.group.clone(), id.clone());
        }
        Ok(target.with("uploadId", id))
    }

    /// The data stays for as long as a write's record names it.
    pub async fn close(&self) -> Result<(), StageError> {
        self.store.delete(&self.group.upload_name()).await?;
        release::group(&self.store, &self.group).await
    }
}

/// The same call, on the origin's own upload.
pub fn redirected(incoming: &WriteRequest, upload: &Target) -> WriteRequest {
    let mut incoming = incoming.clone();
    incoming.call.target.query.retain(|name| name != "uploadId");
    incoming.call.target.query.push("uploadId", upload.query.get("uploadId").unwrap_or_default());
    incoming
}

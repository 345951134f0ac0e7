//! An open upload: finding it, handing it to the origin, and closing it.

use std::sync::Arc;

use futures_util::FutureExt;
use http::StatusCode;
use tokio::sync::OwnedMutexGuard;

use crate::origin::{ClientError, S3Client};
use crate::s3::{Operation, S3Error, Target};
use crate::staging::lookup::IfLost;
use crate::staging::multipart::error::UploadError;
use crate::staging::multipart::home::{Answer, Closing};
use crate::staging::request::WriteRequest;
use crate::staging::store::{Group, StageError, Store, UploadId, UploadRecord};
use crate::staging::write_through::WriteThroughReason;
use crate::staging::{admit, own_uploads};
use crate::telemetry::trace;

/// Of one key's uploads at the origin, when one of them may have been a hand-over.
const MAX_UPLOADS_SEARCHED: usize = 16;

/// An upload that is neither completed nor aborted.
#[derive(Clone)]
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
    pub async fn load(incoming: &WriteRequest) -> Result<Option<Self>, UploadError> {
        let (store, group) = locate(incoming)?;
        let record = match incoming.staging.upload_record(&store, &group).await {
            Err(error) if error.may_pass() && store.is_bucket() && incoming.call.identity.is_some() => {
                match incoming.staging.record_at_peers(&store, &group).await {
                    Answer::Open(record) => Some(record),
                    Answer::Closed => None,
                    _ => return Err(error.into()),
                }
            }
            record => record?,
        };
        let is_meant = |record: &UploadRecord| {
            record.to.is(&incoming.origin, &incoming.call.target) && record.stage == store.mirror_name()
        };
        let Some(mut record) = record.filter(is_meant) else { return Ok(None) };
        if record.origin_upload_id.is_none() {
            match incoming.staging.record_at_home(&store, &group, &record).await {
                Ok(Answer::Open(latest)) => record = latest,
                Ok(Answer::Closed) => return Ok(None),
                // A call that needs the home's word fails later, and says why.
                _ => {}
            }
        }
        Ok(Some(Self { store, group, record }))
    }

    /// Learns of a hand-over that the record misses. Fails if there may be one with parts that it cannot learn of.
    pub async fn find_hand_over(&mut self, incoming: &WriteRequest) -> Result<(), UploadError> {
        if self.at_origin().is_some() {
            return Ok(());
        }
        let mut doubt = None;
        match incoming.staging.record_at_home(&self.store, &self.group, &self.record).await {
            Ok(Answer::Open(record)) => self.record = record,
            Ok(Answer::Closed) => return Err(no_such_upload().into()),
            Ok(Answer::Unknown | Answer::NoOtherHome) => {}
            Ok(Answer::NoPeer(error)) | Err(error) => doubt = Some(error),
        }
        // In this order, as a hand-over goes from the home's journal to the bucket.
        if self.at_origin().is_none() {
            match incoming.staging.record_at_holders(&self.store, &self.group).await {
                Ok(record) => self.record = record.ok_or_else(no_such_upload)?,
                Err(error) => doubt = Some(error),
            }
        }
        let Some(doubt) = doubt.filter(|_| self.at_origin().is_none()) else { return Ok(()) };
        // The node that would know may be gone for good.
        let target = self.record.to.target();
        let found = match may_have_parts(&S3Client::as_node(&incoming.origin), &target).await {
            Err(_) => may_have_parts(&incoming.as_caller(), &target).await,
            found => found,
        };
        let risk = match found {
            Ok(false) => return Ok(()),
            Ok(true) => "an open upload of this key at the origin may have further parts".to_owned(),
            Err(error) => format!("the origin's uploads cannot be searched for further parts, as {error}"),
        };
        Err(StageError::Unavailable(format!("{}; {risk}", doubt.cause())).into())
    }

    /// For a caller who may write to it.
    pub async fn find(incoming: &WriteRequest) -> Result<Option<Self>, UploadError> {
        let Some(open) = Self::load(incoming).await? else { return Ok(None) };
        admit::recent_permit(incoming, open.record.to.header_map()).await?;
        Ok(Some(open))
    }

    pub async fn require(incoming: &WriteRequest) -> Result<Self, UploadError> {
        Ok(Self::find(incoming).await?.ok_or_else(no_such_upload)?)
    }

    pub fn at_origin(&self) -> Option<Target> {
        self.record.at_origin()
    }

    /// To be called under the upload's lock. A caller that a hang-up can drop passes it in, so that no close overtakes
    /// the hand-over.
    pub async fn hand_to_origin(
        &mut self,
        incoming: &WriteRequest,
        reason: WriteThroughReason,
        lock: Option<OwnedMutexGuard<()>>,
    ) -> Result<Target, UploadError> {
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
        // A Complete gets here only if every part that it names is staged, so it can do without a home that is lost.
        let needs_home = incoming.call.operation != Operation::CompleteMultipartUpload || store.outage().is_some();
        if needs_home {
            staging.check_can_hand_over(store, group, record).await?;
        }
        reason.count(&target);
        let (id, _) = own_uploads::create(&incoming.as_caller(), &target, record.to.header_map()).await?;
        let offering = self.clone().offer(incoming.clone(), id, needs_home).inspect(|_| drop(lock));
        let noting = tokio::spawn(trace::carry(offering));
        let noted = noting.await.map_err(|_| S3Error::internal("The call was broken off."))?;
        self.record = noted?.ok_or_else(no_such_upload)?;
        Ok(self.at_origin().ok_or_else(no_such_upload)?)
    }

    /// Gives the record, which names the upload that counts. It needs a task of its own, or a hang-up would leave the
    /// offered upload in no record.
    async fn offer(
        self,
        incoming: WriteRequest,
        id: String,
        needs_home: bool,
    ) -> Result<Option<UploadRecord>, StageError> {
        let (staging, Self { store, group, record }) = (&incoming.staging, &self);
        // After a failure the upload stays open, as it may have been noted all the same.
        let noted = match staging.hand_over(store, group, record, &id).await {
            Err(_) if !needs_home => staging.hand_over_here(store, group, &id).await?,
            noted => noted?,
        };
        // Another node may have done the same meanwhile.
        if noted.as_ref().is_none_or(|noted| noted.origin_upload_id.as_ref() != Some(&id)) {
            own_uploads::abort(incoming.as_caller(), record.to.target().with("uploadId", id)).await;
        }
        Ok(noted)
    }

    /// To be called under the upload's lock.
    pub async fn close(&self, incoming: &WriteRequest, closing: Closing) -> Result<(), StageError> {
        incoming.staging.close_upload(&self.store, &self.group, &self.record, closing).await
    }
}

/// False if no open upload of the key at the origin has a part.
async fn may_have_parts(client: &S3Client, target: &Target) -> Result<bool, ClientError> {
    let uploads = client.list_uploads(target).await?;
    let of_key = uploads.iter().filter(|upload| upload.key() == Some(target.key.as_str()));
    let ids: Vec<_> = of_key.filter_map(|upload| upload.upload_id()).collect();
    if ids.len() > MAX_UPLOADS_SEARCHED {
        return Ok(true);
    }
    for id in ids {
        match client.page_of_parts(&target.clone().with("uploadId", id), 0, Some(1)).await {
            Ok(page) if page.parts.is_empty() => {}
            Err(error) if error.code().as_deref() == Some("NoSuchUpload") => {}
            page => return page.map(|_| true),
        }
    }
    Ok(false)
}

/// The same call, on the origin's own upload.
pub fn redirected(incoming: &WriteRequest, upload: &Target) -> WriteRequest {
    let mut incoming = incoming.clone();
    incoming.call.target.query.retain(|name| name != "uploadId");
    incoming.call.target.query.push("uploadId", upload.query.get("uploadId").unwrap_or_default());
    incoming
}

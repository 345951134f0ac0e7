//! One try of a move: it replaces the write's pointer, and only that.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, StatusCode, header};

use crate::faults;
use crate::origin::{ClientError, OriginRequest, S3Client, is_trouble};
use crate::s3::{HeadersExt, MAX_PARTS, PartName, Target, same_etag};
use crate::staging::migrate::job::Job;
use crate::staging::migrate::rate_limiter::RateLimiter;
use crate::staging::migrate::state::Event;
use crate::staging::migrate::transfer::{Transfer, TransferError};
use crate::staging::migrate::turn::Turn;
use crate::staging::origin_fence;
use crate::staging::own_uploads;

impl Job {
    /// Whatever the outcome, only a HEAD will tell what the key holds.
    pub(super) async fn send(
        &self,
        client: &S3Client,
        limiter: &RateLimiter,
        turn: &Turn,
        pointer_etag: &str,
    ) -> Result<(), TransferError> {
        let record = &self.write.record;
        let transfer = Transfer::new(client.clone(), &self.copies()).limited(limiter.clone());
        let mut condition = HeaderMap::new();
        if !faults::is_on("mutant_no_move_condition") {
            condition.set(header::IF_MATCH, pointer_etag);
        }
        if let ([part], false) = (&record.parts[..], record.is_multipart) {
            let put = S3Client::put_request(&self.target()).await.map_err(ClientError::from)?;
            condition.extend(record.to.header_map());
            turn.to_put().await;
            transfer.in_turn(turn.clone()).put(OriginRequest { headers: condition, ..put }, part, true).await?;
        } else {
            let with_checksums = record.to.algorithm().is_some();
            turn.to_open_upload().await;
            let (upload, mut names) = self.resume_upload(client, with_checksums).await?;
            self.progress.add(names.iter().filter_map(|name| name.size).sum());
            turn.note_started();
            let missing = record
                .parts
                .iter()
                .filter(|part| names.binary_search_by_key(&part.number, |name| name.number).is_err());
            names.extend(transfer.parts(&upload, missing.cloned().collect(), with_checksums).await?);
            names.sort_by_key(|name| name.number);
            turn.to_land().await;
            if record.is_fenced && !self.may_complete(client, &upload).await? {
                return Ok(());
            }
            self.complete(client, &upload, &names, condition).await?;
        }
        self.state().advance(Event::Moved);
        turn.changed.notify_waiters();
        faults::crash_point("moved");
        Ok(())
    }

    /// The mover's half of `origin_fence.rs`: it marks its upload, and only then looks for its pointer.
    async fn may_complete(&self, client: &S3Client, upload: &Target) -> Result<bool, ClientError> {
        let record = &self.write.record;
        if record.parts.last().is_none_or(|last| last.number < MAX_PARTS) {
            origin_fence::mark(client, upload, record.to.algorithm()).await?;
        }
        Ok(client.head(&self.target()).await?.is_some_and(|head| self.is_own_pointer(&head)))
    }

    async fn complete(
        &self,
        client: &S3Client,
        upload: &Target,
        names: &[PartName],
        mut headers: HeaderMap,
    ) -> Result<(), ClientError> {
        let record = &self.write.record;
        if record.checksum.as_ref().is_some_and(|checksum| !checksum.is_composite()) {
            headers.extend(record.checksum_headers());
        }
        let mut completed = client.complete_upload(upload, names, headers.clone()).await;
        let status = completed.as_ref().err().and_then(ClientError::status);
        // A fenced move needs no condition, and sends it only for the stores that keep it in part.
        if record.is_fenced && status == Some(StatusCode::NOT_IMPLEMENTED) {
            headers.remove(header::IF_MATCH);
            completed = client.complete_upload(upload, names, headers).await;
        }
        // After a 409, Amazon S3 wants the upload begun again. No other refusal will pass by itself either.
        if completed.as_ref().is_err_and(|error| error.status().is_some_and(|status| status.is_client_error())) {
            self.abandon_upload(client).await?;
        }
        completed?;
        self.state().origin_upload_id = None;
        Ok(())
    }

    /// The origin's upload for this move, and those of its parts that are already there, in order.
    async fn resume_upload(
        &self,
        client: &S3Client,
        with_checksums: bool,
    ) -> Result<(Target, Vec<PartName>), ClientError> {
        let record = &self.write.record;
        if let Some(upload) = self.upload() {
            match client.list_parts(&upload).await {
                Ok(there) => {
                    let there: HashMap<_, _> = there.into_iter().map(|part| (part.number, part.etag)).collect();
                    let done = record
                        .parts
                        .iter()
                        .filter(|part| there.get(&part.number).is_some_and(|etag| same_etag(etag, &part.etag)));
                    // With no part to show, the upload may be one that the store has forgotten.
                    if !there.is_empty() {
                        return Ok((upload, done.map(|part| part.name(with_checksums)).collect()));
                    }
                }
                Err(error) if error.status().is_some_and(|status| status.is_client_error()) => {}
                Err(error) => return Err(error),
            }
            self.abandon_upload(client).await?;
        }
        let (id, _) = own_uploads::create(client, &self.target(), record.to.header_map()).await?;
        self.state().origin_upload_id = Some(id.clone());
        let _noting = self.noting.lock().await;
        self.save_record(Duration::MAX).await;
        faults::crash_point("move_begun");
        Ok((self.target().with("uploadId", id), Vec::new()))
    }

    fn upload(&self) -> Option<Target> {
        Some(self.target().with("uploadId", self.state().origin_upload_id.clone()?))
    }

    pub(super) async fn abandon_upload(&self, client: &S3Client) -> Result<(), ClientError> {
        let Some(upload) = self.upload() else { return Ok(()) };
        match client.delete(&upload).await {
            Err(error) if error.status().is_none_or(is_trouble) => return Err(error),
            Err(error) => tracing::warn!(object = %self.target(), %error, "cannot abort a move's upload"),
            Ok(()) => {}
        }
        self.state().origin_upload_id = None;
        Ok(())
    }
}

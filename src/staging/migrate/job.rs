//! The steps of one staged write, from its commit until its data is freed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode, header};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OnceCell};

use crate::cache::ObjectInfo;
use crate::origin::{ClientError, OriginRequest, Payload, S3Client, StallWatch};
use crate::s3::{HeadersExt, PartName, S3Error, Target, date, etag_of_bytes, same_etag, xml};
use crate::staging::guard::Guard;
use crate::staging::migrate::precache::Precacher;
use crate::staging::migrate::rate_limiter::RateLimiter;
use crate::staging::migrate::state::{Event, MoveState};
use crate::staging::migrate::transfer::{Transfer, TransferError};
use crate::staging::pointer::Pointer;
use crate::staging::release;
use crate::staging::store::{MoveRecord, StagedWrite};
use crate::{clock, faults};

/// A commit is signed within 15 minutes of its record's time, and the origin takes a signature for 15 more.
const SETTLES_AFTER_S: u64 = 3600;

pub enum Step {
    Freed,
    /// The key does not hold the pointer, but the data must stay for now.
    Parked,
}

pub struct Job {
    pub write: StagedWrite,
    state: Mutex<MoveState>,
    /// The move's record as the stage has it, and when it was saved.
    saved: Mutex<Option<(MoveRecord, Instant)>>,
    precached: OnceCell<()>,
    /// Breaks off a move that has probably become pointless.
    pub interrupt: Notify,
    /// The bytes that the current try has sent.
    pub sent: Arc<AtomicU64>,
    pub stalls: StallWatch,
}

impl Job {
    pub fn new(write: StagedWrite) -> Arc<Self> {
        Arc::new(Self {
            write,
            state: Mutex::default(),
            saved: Mutex::default(),
            precached: OnceCell::new(),
            interrupt: Notify::new(),
            sent: Arc::default(),
            stalls: StallWatch::default(),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, MoveState> {
        self.state.lock()
    }

    pub fn target(&self) -> Target {
        self.write.record.to.target()
    }

    pub async fn reload_record(&self) {
        if let Ok(Some(saved)) = self.write.store.load::<MoveRecord>(&self.write.record.id.move_name()).await {
            self.state().merge(saved);
        }
    }

    /// Saves the move's record if it has changed or is older than `max_age`. A failure costs only time, so it is not
    /// one.
    pub async fn save_record(&self, max_age: Duration) {
        let record = self.state().record();
        let is_saved =
            self.saved.lock().as_ref().is_some_and(|(saved, at)| *saved == record && clock::since(*at) < max_age);
        if is_saved || self.state().is_freed() {
            return;
        }
        match self.write.store.save(&self.write.record.id.move_name(), &record).await {
            Ok(()) => *self.saved.lock() = Some((record, clock::now())),
            Err(error) => tracing::debug!(%error, "cannot note a move's progress"),
        }
    }

    pub async fn step(
        &self,
        client: &S3Client,
        limiter: RateLimiter,
        precacher: &Precacher,
    ) -> Result<Step, TransferError> {
        if self.state().is_freed() {
            return self.free(client).await;
        }
        let (record, target) = (&self.write.record, self.target());
        let (mut attempt, mut is_precaching) = (None, false);
        loop {
            // Taken first, as the key may change while the HEAD's reply is on its way.
            let interrupted = self.interrupt.notified();
            // Read first: only a HEAD begun after the settling can show that the pointer will never be there.
            let was_settled = self.state().is_settled();
            let (head, origin_time) = head_key(client, &target).await?;
            if let Some(pointer) = head.as_ref().filter(|head| self.is_own_pointer(head)) {
                if let Some(attempt) = attempt {
                    let stayed = || {
                        ClientError::from(S3Error::internal("The origin took the move, but still shows the pointer"))
                            .into()
                    };
                    return Err(Result::err(attempt).unwrap_or_else(stayed));
                }
                self.note_landed().await;
                is_precaching = precacher.is_pooled();
                let etag = pointer.text(header::ETAG).unwrap_or_default();
                let moving =
                    async { tokio::join!(self.move_data(client, &limiter, etag), self.precache(client, precacher)).0 };
                tokio::select! {
                    () = interrupted => {}
                    outcome = moving => attempt = Some(outcome),
                }
                continue;
            }
            if !was_settled {
                if origin_time.is_some_and(|now| now >= record.time + SETTLES_AFTER_S) {
                    self.state().advance(Event::Settled);
                }
                if self.state().is_settled() {
                    continue;
                }
                return self.park(client).await;
            }
            let object = head.filter(|head| head.text(header::ETAG).is_some_and(|etag| same_etag(etag, &record.etag)));
            // Long after the move, the same ETag would not show that the key still holds these bytes.
            let just_moved = object.as_ref().filter(|_| attempt.is_some());
            let is_stale = match just_moved.and_then(|head| ObjectInfo::from_reply(StatusCode::OK, head)) {
                Some(info) => {
                    precacher.fill(&self.write, &client.origin, &info).await && self.is_replaced(client).await
                }
                None => is_precaching && object.is_none(),
            };
            if is_stale {
                precacher.undo(&self.write, &client.origin);
            }
            if object.is_none() && record.guard != Guard::Archive && self.state().must_keep(clock::unix_seconds()) {
                self.abandon_upload(client).await?;
                self.save_record(Duration::MAX).await;
                return self.park(client).await;
            }
            return self.free(client).await;
        }
    }

    async fn is_replaced(&self, client: &S3Client) -> bool {
        let is_own = |head: HeaderMap| head.text(header::ETAG).is_some_and(|it| same_etag(it, &self.write.record.etag));
        client.head(&self.target()).await.is_ok_and(|head| !head.is_some_and(is_own))
    }

    /// Once another mover has freed the write, there is nothing left to keep.
    async fn park(&self, client: &S3Client) -> Result<Step, TransferError> {
        match self.write.store.get_document(&self.write.record.id.record_name()).await {
            Ok(None) => self.free(client).await,
            _ => Ok(Step::Parked),
        }
    }

    /// By its header or else by its body, as a client that edits an object's metadata drops the header.
    fn is_own_pointer(&self, head: &HeaderMap) -> bool {
        let own = Pointer::new(&self.write.record, self.write.store.name());
        Pointer::in_head(head).is_some_and(|pointer| pointer.id == own.id)
            || head.text(header::ETAG).is_some_and(|etag| same_etag(etag, &etag_of_bytes(&own.body())))
    }

    /// A commit is sent once, so one that has been seen is settled.
    async fn note_landed(&self) {
        self.state().advance(Event::PointerSeen);
        self.save_record(Duration::MAX).await;
        faults::crash_point("settled");
    }

    /// Replaces the pointer, and only the pointer. Whatever the outcome, only a HEAD will tell what the key holds.
    async fn move_data(
        &self,
        client: &S3Client,
        limiter: &RateLimiter,
        pointer_etag: &str,
    ) -> Result<(), TransferError> {
        let (record, target) = (&self.write.record, self.target());
        let transfer = Transfer::new(client.clone(), &self.write.store).limited(limiter.clone());
        let if_match = if faults::is_on("mutant_no_move_condition") { header::FROM } else { header::IF_MATCH };
        if let ([part], false) = (&record.parts[..], record.is_multipart) {
            let put = S3Client::put_request(&target).await.map_err(ClientError::from)?;
            let request = OriginRequest { headers: record.to.header_map(), ..put };
            transfer.put(request.with_header(if_match, pointer_etag), part, true).await?;
        } else {
            let with_checksums = record.to.algorithm().is_some();
            let (upload, mut names) = self.resume_upload(client, with_checksums).await?;
            let missing = record
                .parts
                .iter()
                .filter(|part| names.binary_search_by_key(&part.number, |name| name.number).is_err());
            names.extend(transfer.parts(&upload, missing.cloned().collect(), with_checksums).await?);
            names.sort_by_key(|name| name.number);
            let mut headers = HeaderMap::new();
            headers.set(if_match, pointer_etag);
            if record.checksum.as_ref().is_some_and(|checksum| !checksum.is_composite()) {
                headers.extend(record.checksum_headers());
            }
            let completed = client.complete_upload(&upload, &names, headers).await;
            // After a 409, Amazon S3 wants the upload begun again. No other refusal will pass by itself either.
            if completed.as_ref().is_err_and(|error| error.status().is_some_and(|status| status.is_client_error())) {
                self.abandon_upload(client).await?;
            }
            completed?;
            self.state().origin_upload_id = None;
        }
        self.state().advance(Event::Moved);
        faults::crash_point("moved");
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
        let (id, _) = client.create_upload(&self.target(), record.to.header_map()).await?;
        self.state().origin_upload_id = Some(id.clone());
        self.save_record(Duration::MAX).await;
        faults::crash_point("move_begun");
        Ok((self.target().with("uploadId", id), Vec::new()))
    }

    fn upload(&self) -> Option<Target> {
        Some(self.target().with("uploadId", self.state().origin_upload_id.clone()?))
    }

    async fn abandon_upload(&self, client: &S3Client) -> Result<(), ClientError> {
        let Some(upload) = self.upload() else { return Ok(()) };
        match client.delete(&upload).await {
            Err(error) if error.status().is_none_or(|status| status.is_server_error()) => return Err(error),
            Err(error) => tracing::warn!(object = %self.target(), %error, "cannot abort a move's upload"),
            Ok(()) => {}
        }
        self.state().origin_upload_id = None;
        Ok(())
    }

    /// Other nodes turn from the stage to the cache the moment that the move lands, so in a pool the blocks go first.
    async fn precache(&self, client: &S3Client, precacher: &Precacher) {
        if precacher.is_pooled()
            && let Some(info) = ObjectInfo::undated(&self.write.record.etag, self.write.record.size)
        {
            self.precached.get_or_init(async || _ = precacher.fill(&self.write, &client.origin, &info).await).await;
        }
    }

    async fn free(&self, client: &S3Client) -> Result<Step, TransferError> {
        if !self.state().is_freed() {
            self.abandon_upload(client).await?;
            let has_landed = self.state().has_landed();
            release::write(&self.write, has_landed).await?;
            self.state().advance(Event::Freed);
        }
        self.write.store.delete(&self.write.record.id.move_name()).await?;
        Ok(Step::Freed)
    }
}

/// What the key holds, if anything, and the origin's time in Unix seconds.
async fn head_key(client: &S3Client, target: &Target) -> Result<(Option<HeaderMap>, Option<u64>), ClientError> {
    let head = match client.call(&S3Client::head_request(target).await?, Payload::EMPTY).await {
        Ok(reply) => reply.into_parts().0.headers,
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => {
            // A bare 404 may come from a gateway whose store is down, so the store must say it in words.
            return match client.get_first_byte(target).await {
                Err(ClientError::Refused(reply))
                    if matches!(xml::text(reply.body(), "Code").as_deref(), Some("NoSuchKey" | "NoSuchBucket")) =>
                {
                    Ok((None, date::of_reply(reply.headers())))
                }
                other => Err(other.err().unwrap_or(error)),
            };
        }
        Err(error) => return Err(error),
    };
    if !head.contains_key(header::ETAG) {
        return Err(S3Error::unavailable("The origin's reply to a HEAD has no ETag").into());
    }
    let time = date::of_reply(&head);
    Ok((Some(head), time))
}

//! One step of a staged write: look at its key, move it if its pointer is there, and free it once that is gone.

use std::pin::pin;
use std::time::Duration;

use http::{HeaderMap, StatusCode, header};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::cache::ObjectInfo;
use crate::origin::{ClientError, Payload, S3Client};
use crate::s3::{HeadersExt, S3Error, Target, date, same_etag, xml};
use crate::staging::migrate::job::Job;
use crate::staging::migrate::precache::Precacher;
use crate::staging::migrate::progress::Activity;
use crate::staging::migrate::rate_limiter::RateLimiter;
use crate::staging::migrate::standby;
use crate::staging::migrate::start_delay::StartDelay;
use crate::staging::migrate::state::Event;
use crate::staging::migrate::transfer::TransferError;
use crate::staging::migrate::turn::Turn;
use crate::staging::release;
use crate::{clock, faults};

/// A commit is signed within 15 minutes of its record's time, and the origin takes a signature for 15 more.
const SETTLES_AFTER_S: u64 = 3600;
/// How long a move that is to be broken off may take over its note. The sweep frees one that lands later.
const NOTING_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Outcome {
    Freed,
    /// The key does not hold the pointer, but the data must stay for now.
    Parked,
    /// Another holder moves the write.
    StandingBy,
}

pub struct Step<'a> {
    pub job: &'a Job,
    pub client: S3Client,
    pub limiter: RateLimiter,
    pub turn: Turn,
    pub start_delay: &'a StartDelay,
    pub precacher: &'a Precacher,
    /// Told as soon as the write is no longer pending.
    pub stepped: &'a Notify,
}

impl<'a> Step<'a> {
    pub async fn run(&self) -> Result<Outcome, TransferError> {
        let (job, record) = (self.job, &self.job.write.record);
        if job.state().is_freed() {
            return self.free().await;
        }
        let (mut attempt, mut has_tried) = (None, false);
        loop {
            // Taken first, as the key may change while the HEAD's reply is on its way.
            let interrupted = job.interrupt.notified();
            // Read first: only a HEAD begun after the settling can show that the pointer will never be there.
            let was_settled = job.state().is_settled();
            let (head, origin_time) = head_key(&self.client, &job.target()).await?;
            if let Some(pointer) = head.as_ref().filter(|head| job.is_own_pointer(head)) {
                if let Some(attempt) = attempt {
                    let stayed = || S3Error::internal("The origin took the move, but still shows the pointer");
                    return Err(Result::err(attempt).unwrap_or_else(|| ClientError::from(stayed()).into()));
                }
                has_tried = true;
                attempt = self.try_move(pointer.text(header::ETAG).unwrap_or_default(), interrupted).await;
                continue;
            }
            if !was_settled {
                if origin_time.is_some_and(|now| now >= record.time + SETTLES_AFTER_S) {
                    job.state().advance(Event::Settled);
                }
                if job.state().is_settled() {
                    continue;
                }
                return self.park().await;
            }
            let object = head.filter(|head| self.is_own_object(head));
            let is_kept =
                object.is_none() && record.guard.may_allow_copies() && job.state().must_keep(clock::unix_seconds());
            if !is_kept {
                if job.state().has_landed() {
                    release::upload(&job.write).await?;
                }
                job.state().note_replaced();
                self.stepped.notify_waiters();
                standby::release_others(job);
            }
            // Long after the move, the same ETag would not show that the key still holds these bytes.
            let just_moved = object.as_ref().filter(|_| attempt.is_some());
            let is_stale = match just_moved.and_then(|head| ObjectInfo::from_reply(StatusCode::OK, head)) {
                Some(info) => self.precache(&info).await && self.is_overwritten().await,
                None => has_tried && self.precacher.is_pooled() && object.is_none(),
            };
            if is_stale {
                self.precacher.undo(&job.write, &self.client.origin);
            }
            if is_kept {
                job.abandon_upload(&self.client).await?;
                job.save_record(Duration::MAX).await;
                return self.park().await;
            }
            return self.free().await;
        }
    }

    /// `None` if the pointer went while the data was on its way.
    async fn try_move(&self, pointer_etag: &str, interrupted: Notified<'a>) -> Option<Result<(), TransferError>> {
        let (job, record) = (self.job, &self.job.write.record);
        // A commit is sent once, so one that has been seen is settled.
        job.state().advance(Event::PointerSeen);
        job.progress.set(Activity::Starting);
        job.save_record(Duration::MAX).await;
        faults::crash_point("settled");
        let is_first_try = job.state().failure().is_none();
        // Other nodes turn from the stage to the cache the moment that the move lands, so in a pool the blocks go first.
        let precaching = async {
            let info = ObjectInfo::undated(&record.etag, record.size);
            if let Some(info) = info.filter(|_| is_first_try && self.precacher.is_pooled()) {
                self.precache(&info).await;
            }
            std::future::pending().await
        };
        let sending = async {
            let acknowledged = job.state().commit.end;
            self.start_delay.wait(record.size, acknowledged, &self.limiter).await;
            job.send(&self.client, &self.limiter, &self.turn, pointer_etag).await
        };
        tokio::select! {
            outcome = sending => Some(outcome),
            () = self.until_pointer_is_gone(interrupted) => None,
            never = precaching => never,
        }
    }

    async fn until_pointer_is_gone(&self, interrupted: Notified<'a>) {
        let mut interrupted = pin!(interrupted);
        loop {
            interrupted.as_mut().await;
            interrupted.set(self.job.interrupt.notified());
            // The move's own object is no reason to break it off.
            let is_own = |head: HeaderMap| self.job.is_own_pointer(&head) || self.is_own_object(&head);
            if self.client.head(&self.job.target()).await.is_ok_and(|head| !head.is_some_and(is_own)) {
                let _ = tokio::time::timeout(NOTING_TIMEOUT, self.job.noting.lock()).await;
                return;
            }
        }
    }

    async fn precache(&self, info: &ObjectInfo) -> bool {
        self.precacher.fill(&self.job.write, &self.client.origin, info).await
    }

    fn is_own_object(&self, head: &HeaderMap) -> bool {
        head.text(header::ETAG).is_some_and(|etag| same_etag(etag, &self.job.write.record.etag))
    }

    async fn is_overwritten(&self) -> bool {
        self.client.head(&self.job.target()).await.is_ok_and(|head| !head.is_some_and(|it| self.is_own_object(&it)))
    }

    /// Once another mover has freed the write, there is nothing left to keep.
    async fn park(&self) -> Result<Outcome, TransferError> {
        let write = &self.job.write;
        match write.store.get_document(&write.record.id.record_name()).await {
            Ok(None) => self.free().await,
            _ => Ok(Outcome::Parked),
        }
    }

    async fn free(&self) -> Result<Outcome, TransferError> {
        let (job, write) = (self.job, &self.job.write);
        if !job.state().is_freed() {
            job.abandon_upload(&self.client).await?;
            release::write(write).await?;
            job.state().advance(Event::Freed);
        }
        if write.store.is_bucket() {
            write.store.delete(&write.record.id.lease_name()).await?;
        }
        write.store.delete(&write.record.id.move_name()).await?;
        Ok(Outcome::Freed)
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

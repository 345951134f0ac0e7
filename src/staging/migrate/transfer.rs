//! Sends staged data to the origin: for a move, and for a write that goes through after all.

use std::sync::Arc;

use backon::Retryable;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, header};
use parking_lot::Mutex;

use crate::origin::{ClientError, OriginRequest, Payload, S3Client, is_trouble};
use crate::s3::{HeadersExt, PartName, S3Error, Target, headers, same_etag, sigv4, to_base64};
use crate::staging::cache_writes::CacheWriter;
use crate::staging::migrate::rate_limiter::RateLimiter;
use crate::staging::migrate::turn::Turn;
use crate::staging::store::{Part, StageError, Store};
use crate::{backoff, faults};

const PARTS_AT_ONCE: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Stage(#[from] StageError),
    #[error(transparent)]
    Origin(#[from] ClientError),
}

impl From<TransferError> for ClientError {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Stage(error) => S3Error::from(error).into(),
            TransferError::Origin(error) => error,
        }
    }
}

#[derive(Clone)]
pub struct Transfer {
    client: S3Client,
    store: Arc<dyn Store>,
    limiter: Option<RateLimiter>,
    turn: Option<Turn>,
    cache_writer: Option<CacheWriter>,
}

impl Transfer {
    /// At full speed, for a client that waits.
    pub fn new(client: S3Client, store: &Arc<dyn Store>) -> Self {
        Self { client, store: store.clone(), limiter: None, turn: None, cache_writer: None }
    }

    /// For a write that goes through after all.
    pub fn caching(self, cache_writer: Option<CacheWriter>) -> Self {
        Self { cache_writer, ..self }
    }

    pub(super) fn limited(self, limiter: RateLimiter) -> Self {
        Self { limiter: Some(limiter), ..self }
    }

    /// For a PUT of a whole object.
    pub(super) fn in_turn(self, turn: Turn) -> Self {
        Self { turn: Some(turn), ..self }
    }

    /// Sends the part, once, as the body of `request`.
    pub async fn put(
        &self,
        request: OriginRequest,
        part: &Part,
        with_checksum: bool,
    ) -> Result<Response<Bytes>, TransferError> {
        let md5 = hex::decode(part.etag.trim_matches('"')).unwrap_or_default();
        let mut request = request.with_header(headers::CONTENT_MD5, to_base64(&md5));
        if let Some(checksum) = part.checksum.as_ref().filter(|_| with_checksum) {
            request.headers.set(checksum.algorithm.header(), &checksum.value);
        }
        let mut data = self.store.read_data(part, 0..part.size);
        let mut permit = None;
        if let Some(limiter) = &self.limiter {
            permit = limiter.permit().await;
            data = limiter.throttle(data);
        }
        if let Some(turn) = &self.turn {
            turn.note_started();
            data = turn.hold_tail(data, part.size, permit.take());
        }
        let failure = Arc::new(Mutex::new(None));
        let failing = failure.clone();
        let mut body =
            data.inspect_err(move |error| *failing.lock() = Some(error.clone())).map_err(S3Error::from).boxed();
        let tee = self.cache_writer.as_ref().map(|writer| (writer, writer.tee(&mut body, part.size)));
        let payload = match part.size {
            0 => Payload::EMPTY,
            size => Payload::Stream { body, length: Some(size), sha256: sigv4::UNSIGNED_PAYLOAD.to_owned() },
        };
        let outcome = self.client.call(&request, payload).await;
        if let (Some((writer, tee)), Ok(reply)) = (tee, &outcome) {
            writer.note_put(&request.target, tee, reply.status(), reply.headers());
        }
        let failure = failure.lock().take();
        failure.map_or(Ok(outcome), Err)?.map_err(TransferError::from)
    }

    /// Sends parts to the origin's `upload`, in parallel, and gives their names for its Complete, in order.
    pub async fn parts(
        &self,
        upload: &Target,
        parts: Vec<Part>,
        with_checksums: bool,
    ) -> Result<Vec<PartName>, TransferError> {
        let sends = stream::iter(parts).map(|part| self.clone().part(upload.clone(), part, with_checksums));
        let mut names: Vec<_> = sends.buffer_unordered(PARTS_AT_ONCE).try_collect().await?;
        names.sort_by_key(|name| name.number);
        Ok(names)
    }

    async fn part(self, upload: Target, part: Part, with_checksum: bool) -> Result<PartName, TransferError> {
        let request = S3Client::put_request(&upload.with("partNumber", part.number.to_string()))
            .await
            .map_err(ClientError::from)?;
        let may_pass = |error: &TransferError| matches!(error, TransferError::Origin(error) if error.status().is_none_or(is_trouble));
        let reply = (|| self.put(request.clone(), &part, with_checksum)).retry(backoff::PART).when(may_pass).await?;
        let etag = reply.headers().text(header::ETAG).unwrap_or_default();
        if !same_etag(etag, &part.etag) && !headers::uses_kms(reply.headers()) {
            return Err(ClientError::from(S3Error::internal(format!(
                "The origin gave part {} another ETag",
                part.number
            )))
            .into());
        }
        faults::crash_point("part_moved");
        Ok(PartName { etag: etag.to_owned(), ..part.name(with_checksum) })
    }
}

impl Part {
    pub fn name(&self, with_checksum: bool) -> PartName {
        let checksum = self.checksum.clone().filter(|_| with_checksum);
        PartName { number: self.number, etag: self.etag.clone(), checksum, size: Some(self.size) }
    }
}

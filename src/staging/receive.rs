//! A client's body on its way into a stage, and back out to the origin if the stage fails.

use std::sync::{Arc, OnceLock};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::auth::Upload;
use crate::auth::payload::Trailer;
use crate::faults;
use crate::s3::{Algorithm, ByteStream, Checksum, Hasher, S3Error, coalesce, headers, to_base64};
use crate::staging::admit;
use crate::staging::replay::Replay;
use crate::staging::request::WriteRequest;
use crate::staging::store::{Group, Part, StageError, Store};

/// Of one body for a bucket. That covers the usual sizes of parts, and what the sockets to a frozen store take.
const MAX_KEPT_BYTES: usize = 64 << 20;

type Md5Check = Box<dyn FnOnce(&str) -> Result<(), S3Error> + Send + Sync>;

/// A place in a stage, with room claimed.
pub struct Slot<'a> {
    pub store: &'a Arc<dyn Store>,
    pub group: &'a Group,
    pub number: u32,
    pub data_name: String,
}

pub struct Received {
    replay: Replay,
    size: u64,
    trailer: Arc<OnceLock<Trailer>>,
    /// The stage's ETag is the data's MD5, so `Content-MD5` needs no pass of its own. `None` once it has been checked.
    md5_check: Option<Md5Check>,
}

impl Received {
    /// A body for a disk is not kept, which would cost as much as all the rest of its way there.
    pub fn new(upload: Upload, size: u64, store: &Arc<dyn Store>) -> Self {
        let limit = if store.is_bucket() { MAX_KEPT_BYTES } else { 0 };
        let md5_check: Md5Check = Box::new(upload.content_md5.take_over());
        let replay = Replay::new(coalesce(upload.body), limit);
        Self { replay, size, trailer: upload.trailer, md5_check: Some(md5_check) }
    }

    /// `lacking` is a checksum to compute. A bucket that is up gets a second try.
    pub async fn store(
        &mut self,
        incoming: &WriteRequest,
        slot: Slot<'_>,
        lacking: Option<Algorithm>,
    ) -> Result<Part, StageError> {
        let Slot { store, group, number, data_name: mut data } = slot;
        let mut may_repeat = store.is_bucket();
        let (stored, computed) = loop {
            let (body, computed) = with_checksum(self.replay.lend(), lacking);
            match store.put_data(&data, self.size, body).await {
                Err(error) if error.may_pass() && may_repeat && store.outage().is_none() && self.replay.rewind() => {
                    // The first try, or its deletion, may land yet.
                    (data, may_repeat) = (group.new_data_name(number), false);
                }
                stored => break (stored?, computed),
            }
        };
        // Data counts only once a record names it, so it is not too late to refuse it.
        if let Some(Err(mismatch)) = self.md5_check.take().map(|check| check(&stored.etag)) {
            // A sweep frees what this leaves.
            let _ = store.delete(&data).await;
            return Err(StageError::Body(mismatch));
        }
        faults::crash_point("data_stored");
        let checksum =
            computed().or_else(|| admit::checksum_in_headers(incoming)).or_else(|| self.trailer.get()?.checked());
        Ok(Part { number, size: self.size, etag: stored.etag, checksum, data, sums: stored.sums, label: None })
    }

    /// The body as if no byte of it had been read, unless the stage has taken more than was kept.
    pub fn into_unread(self, incoming: &WriteRequest) -> Option<Upload> {
        let mut body = self.replay.into_body()?;
        if let Some(check) = self.md5_check.filter(|_| incoming.call.headers.contains_key(headers::CONTENT_MD5)) {
            body = with_md5_check(body, self.size, check);
        }
        Some(Upload { body, trailer: self.trailer, ..Upload::new(&incoming.call, stream::empty().boxed()).ok()? })
    }

    /// The same after `error`, which is the client's if the body cannot go elsewhere.
    pub fn after_failure(self, incoming: &WriteRequest, error: StageError) -> Result<Upload, S3Error> {
        match self.into_unread(incoming).filter(|_| error.may_pass()) {
            Some(upload) => {
                tracing::debug!(object = %incoming.call.target, %error, "the stage has failed a body");
                Ok(upload)
            }
            None => Err(error.into()),
        }
    }
}

/// Holds the last piece back unless the check passes.
fn with_md5_check(body: ByteStream, size: u64, check: Md5Check) -> ByteStream {
    let start = (body, Hasher::md5(), size, Some(check));
    let pieces = stream::try_unfold(start, |(mut body, mut md5, mut left, mut check)| async move {
        let piece = body.try_next().await?;
        if let Some(piece) = &piece {
            md5.update(piece);
            left = left.saturating_sub(piece.len() as u64);
        }
        if let Some(check) = check.take_if(|_| left == 0) {
            check(&hex::encode(md5.digest()))?;
        }
        Ok(piece.map(|piece| (piece, (body, md5, left, check))))
    });
    pieces.boxed()
}

/// The same bytes, and a way to learn their checksum afterwards.
pub fn with_checksum(
    body: ByteStream,
    algorithm: Option<Algorithm>,
) -> (ByteStream, impl FnOnce() -> Option<Checksum>) {
    let hasher = Arc::new(Mutex::new(algorithm.map(Algorithm::hasher)));
    let hashing = hasher.clone();
    let body = body.inspect_ok(move |piece| hashing.lock().iter_mut().for_each(|hasher| hasher.update(piece)));
    let checksum = move || Some(Checksum { algorithm: algorithm?, value: to_base64(&hasher.lock().take()?.digest()) });
    (body.boxed(), checksum)
}

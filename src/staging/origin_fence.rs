//! Keeps a move from undoing a later write or delete, at an origin that ignores conditions.
//!
//! Such a move is always a multipart upload. Its mover sends the parts, then part 10,000 as a mark, then sees its
//! pointer with a HEAD, and only then completes the upload. A later call on the key goes like this:
//!
//! 1. It gives the key's marked uploads a moment to land, so that they do not overtake it. It aborts none yet: it may
//!    still fail, and on Garage an Abort that meets its upload's Complete leaves the key empty.
//! 2. It lands.
//! 3. It aborts the marked uploads. One that is marked after this has its HEAD after 2, and finds no pointer.
//! 4. It sees with a HEAD that no upload was completed between 2 and 3, and is acknowledged.
//!
//! All of this happens at the origin, so it holds however long a mover is frozen or cut off.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, header};

use crate::origin::{ClientError, S3Client};
use crate::s3::{Algorithm, HeadersExt, MAX_PARTS, S3Error, Target, same_etag, to_base64};

const MARK: Bytes = Bytes::from_static(b"nearside is about to complete this upload without this part.\n");
const KEYS_AT_ONCE: usize = 32;
/// In one page of ListMultipartUploads.
const MAX_UPLOADS: usize = 1000;

/// Whether a listing of uploads gives the key back as it is, in XML.
pub fn can_fence(key: &str) -> bool {
    key.trim() == key && !key.contains(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'))
}

/// `algorithm` is the checksum that the upload was opened with.
pub async fn mark(client: &S3Client, upload: &Target, algorithm: Option<Algorithm>) -> Result<(), ClientError> {
    let mut headers = HeaderMap::new();
    if let Some(algorithm) = algorithm {
        let mut hasher = algorithm.hasher();
        hasher.update(&MARK);
        headers.set(algorithm.header(), to_base64(&hasher.digest()));
    }
    client.put(&upload.clone().with("partNumber", MAX_PARTS.to_string()), headers, MARK).await.map(drop)
}

/// The keys of one call at which fenced moves may be running.
pub struct OriginFence {
    /// With the node's own credentials.
    pub client: S3Client,
    pub keys: Vec<Target>,
    /// The upload that the call completes, which may have a part 10,000 of its own.
    pub own_upload: Option<String>,
}

impl OriginFence {
    pub async fn marked_uploads(&self) -> Result<Vec<Target>, ClientError> {
        let lists = stream::iter(self.keys.clone()).map(|key| self.marked_at(key));
        lists.buffer_unordered(KEYS_AT_ONCE).try_concat().await
    }

    async fn marked_at(&self, key: Target) -> Result<Vec<Target>, ClientError> {
        let mut uploads = self.client.list_uploads(&key).await?;
        uploads.retain(|upload| upload.key.as_ref() == Some(&key.key));
        if uploads.len() >= MAX_UPLOADS {
            return Err(S3Error::unavailable(format!("{key} has too many open uploads; abort some")).into());
        }
        let ids = uploads.into_iter().filter_map(|it| it.upload_id).filter(|id| Some(id) != self.own_upload.as_ref());
        let uploads: Vec<_> = ids.map(|id| key.clone().with("uploadId", id)).collect();
        let checks = stream::iter(uploads).map(|upload| async move {
            match self.client.list_parts(&upload).await {
                Err(error) if error.code().as_deref() == Some("NoSuchUpload") => Ok(None),
                parts => Ok(parts?.iter().any(|part| part.number == MAX_PARTS).then_some(upload)),
            }
        });
        checks
            .buffer_unordered(KEYS_AT_ONCE)
            .try_filter_map(|upload| std::future::ready(Ok(upload)))
            .try_collect()
            .await
    }

    pub async fn abort(&self, uploads: Vec<Target>) -> Result<(), ClientError> {
        let abort = |upload: Target| async move { self.client.abort_upload(&upload).await };
        stream::iter(uploads).map(Ok).try_for_each_concurrent(KEYS_AT_ONCE, abort).await
    }

    /// Steps 3 and 4, for a call that has landed. `etag` is that of the object that it has made, if any.
    pub async fn confirm(&self, etag: Option<&str>) -> Result<(), S3Error> {
        let unconfirmed = |error: ClientError| {
            S3Error::unavailable(format!("A move of an earlier write could not be ruled out: {error}; try again."))
        };
        let marked = self.marked_uploads().await.map_err(unconfirmed)?;
        let may_be_emptied = etag.is_some() && !marked.is_empty();
        self.abort(marked).await.map_err(unconfirmed)?;
        let check = |key: Target| async move {
            let head = self.client.head(&key).await.map_err(unconfirmed)?.unwrap_or_default();
            // No move has made anything but a multipart object, so all else is a call that came after this one.
            let is_move = |held: &str| held.contains('-') && etag.is_none_or(|own| !same_etag(own, held));
            if head.text(header::ETAG).map_or(may_be_emptied, is_move) {
                let message = format!("The move of an earlier write to {key} may have overtaken this call; try again.");
                return Err(S3Error::unavailable(message));
            }
            Ok(())
        };
        stream::iter(self.keys.clone()).map(Ok).try_for_each_concurrent(KEYS_AT_ONCE, check).await
    }
}

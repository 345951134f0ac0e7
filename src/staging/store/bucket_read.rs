//! Reads staged data from a bucket. Only the store's own word makes it lost, never that of a gateway in front of it.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, header};

use crate::origin::S3Client;
use crate::s3::{ByteStream, HeadersExt, S3Error, Target, collect, parse_content_range, range_header, xml};
use crate::staging::store::error::StageError;
use crate::staging::store::records::Part;
use crate::staging::store::{DataStream, sums};

const MAX_ERROR_BYTES: usize = 64 << 10;

/// The ETag without its quotes, if it has the form of an MD5.
pub fn md5_in(reply: &HeaderMap) -> Option<&str> {
    let etag = reply.text(header::ETAG)?.trim_matches('"');
    hex::decode(etag).is_ok_and(|md5| md5.len() == 16).then_some(etag)
}

/// Whether the successful reply to a GET holds an object of the stage, and not a gateway's own page.
pub fn is_from_store(reply: &HeaderMap) -> bool {
    md5_in(reply).is_some() && !reply.text(header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"))
}

pub fn read(client: S3Client, target: Target, part: Part, wanted: Range<u64>) -> DataStream {
    let at = wanted.start - wanted.start % sums::span_bytes(&part);
    let reader = Reader { client, target, part, at, wanted, reply: None };
    stream::try_unfold(reader, |mut reader| async move { Ok(reader.next().await?.map(|bytes| (bytes, reader))) })
        .boxed()
}

struct Reader {
    client: S3Client,
    target: Target,
    part: Part,
    /// The start of the next span.
    at: u64,
    wanted: Range<u64>,
    reply: Option<Opened>,
}

struct Opened {
    body: ByteStream,
    unread: Bytes,
    is_from_store: bool,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, StageError> {
        if self.at >= self.wanted.end.min(self.part.size) {
            return Ok(None);
        }
        let (start, len) = (self.at, sums::span_bytes(&self.part).min(self.part.size - self.at));
        let mut has_failed = false;
        loop {
            let mut reply = match self.reply.take() {
                Some(reply) => reply,
                None => self.open().await?,
            };
            let span = reply.take(len as usize).await.ok_or_else(|| self.unavailable("broke off"))?;
            if sums::matches(&self.part, start, &span) {
                (self.at, self.reply) = (start + len, Some(reply));
                let within = self.wanted.start.max(start) - start..self.wanted.end.min(self.at) - start;
                return Ok(Some(span.slice(within.start as usize..within.end as usize)));
            }
            // The first time, it may have been damaged on the way.
            if std::mem::replace(&mut has_failed, true) {
                return Err(self.damaged(reply.is_from_store, "fails its checksum"));
            }
        }
    }

    async fn open(&mut self) -> Result<Opened, StageError> {
        let range = self.at..self.wanted.end.next_multiple_of(sums::span_bytes(&self.part)).min(self.part.size);
        let failed = |error: S3Error| StageError::Unavailable(error.message.into());
        let request = S3Client::get_request(&self.target).await.map_err(failed)?;
        let request = request.with_header(header::RANGE, range_header(&range));
        let (head, body) = self.client.origin.read(&self.client.signer, &request).await.map_err(failed)?.into_parts();
        let (is_from_store, length) = (is_from_store(&head.headers), head.headers.number(header::CONTENT_LENGTH));
        let (sent, size) = match head.status {
            StatusCode::OK => (0..length.unwrap_or(self.part.size), length.unwrap_or(self.part.size)),
            StatusCode::PARTIAL_CONTENT => {
                let stated = head.headers.text(header::CONTENT_RANGE).and_then(parse_content_range);
                stated.ok_or_else(|| self.unavailable("gave no range"))?
            }
            status => {
                let document = collect(body, MAX_ERROR_BYTES).await.unwrap_or_default();
                return Err(match (status.as_u16(), xml::text(&document, "Code").as_deref()) {
                    (404, Some("NoSuchKey")) => self.damaged(true, "is missing"),
                    (416, Some("InvalidRange")) => self.damaged(true, "has the wrong length"),
                    _ => self.unavailable(&format!("gave {status}")),
                });
            }
        };
        if size != self.part.size {
            // A gateway that cuts a range out of the object may keep its ETag and drop its size.
            let is_cut =
                head.status == StatusCode::OK && md5_in(&head.headers) == Some(self.part.etag.trim_matches('"'));
            return Err(self.damaged(is_from_store && !is_cut, "has the wrong length"));
        }
        if sent.start != range.start || sent.end < range.end {
            return Err(self.unavailable("gave another range than was asked for"));
        }
        Ok(Opened { body, unread: Bytes::new(), is_from_store })
    }

    fn damaged(&self, is_from_store: bool, how: &str) -> StageError {
        match is_from_store {
            true => StageError::Lost(format!("{} {how}", self.target)),
            false => self.unavailable("was answered by something other than the store"),
        }
    }

    fn unavailable(&self, how: &str) -> StageError {
        StageError::Unavailable(format!("the read of {} {how}", self.target))
    }
}

impl Opened {
    async fn take(&mut self, len: usize) -> Option<Bytes> {
        let mut span = BytesMut::with_capacity(len);
        while span.len() < len {
            if self.unread.is_empty() {
                self.unread = self.body.next().await?.ok()?;
            }
            span.extend_from_slice(&self.unread.split_to(self.unread.len().min(len - span.len())));
        }
        Some(span.freeze())
    }
}

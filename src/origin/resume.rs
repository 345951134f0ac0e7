//! Keeps the body of a GET going. When it is slow or breaks off, the rest of the same version is asked for again.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Method, header};
use tokio_util::task::AbortOnDropHandle;

use crate::backoff::{self, Backoff};
use crate::origin::connections::Connection;
use crate::origin::read::{HEDGE_BACKOFF, Head, Read};
use crate::origin::tries::Tries;
use crate::s3::{ByteStream, HeadersExt, Reply, S3Error, headers, parse_content_range, range_header, range_in};
use crate::telemetry::{metrics, trace};

/// Progress is measured in these, so that a trickle counts as slow and buys no more tries.
const STRIDE_BYTES: u64 = 256 << 10;

/// All that tells one version from another. A store may ignore `If-Match`, or keep an ETag over other bytes.
#[derive(Clone, PartialEq, Eq)]
struct Version {
    etag: String,
    size: u64,
    modified: Option<HeaderValue>,
    id: Option<String>,
}

/// `None` unless the reply is one range of a version that can be named.
fn content_of(reply: &Reply) -> Option<(Version, Range<u64>)> {
    let (head, range) = (reply.headers(), range_in(reply.status(), reply.headers())?);
    let etag = head.text(header::ETAG).filter(|etag| !etag.trim_matches('"').is_empty() && !etag.starts_with("W/"))?;
    let size = head.text(header::CONTENT_RANGE).and_then(parse_content_range).map_or(range.end, |(_, size)| size);
    let (modified, id) = (head.get(header::LAST_MODIFIED).cloned(), headers::version_in(head).map(str::to_owned));
    Some((Version { etag: etag.to_owned(), size, modified, id }, range))
}

/// Any reply that cannot be resumed stays as it is.
pub fn resumable(read: Read, tries: Tries, reply: Reply) -> Reply {
    let content = read.is_of_object_bytes().then(|| content_of(&reply)).flatten();
    let Some((version, rest)) = content.filter(|(_, range)| !range.is_empty()) else { return reply };
    reply.map(|body| {
        let (stride, object) = (Stride::at(rest.start, &read), Arc::new(Object { read, version }));
        let resumed = Resumed { object, tries, body, body_at: rest.start, rest, stride, hedge: None };
        stream::try_unfold(Box::new(resumed), |mut resumed| async move {
            Ok(resumed.next().await?.map(|piece| (piece, resumed)))
        })
        .boxed()
    })
}

struct Object {
    read: Read,
    version: Version,
}

impl Object {
    fn read_of(&self, range: &Range<u64>) -> Read {
        let mut read = self.read.clone();
        match &mut read.head {
            Head::Delegated(request) => request.headers_mut().set(header::RANGE, range_header(range)),
            Head::Unsigned(_, request, _) => {
                // The first reply has settled these.
                for name in
                    [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::IF_UNMODIFIED_SINCE, header::IF_RANGE]
                {
                    request.headers.remove(&name);
                    request.unsigned.remove(&name);
                }
                let ranged = request.clone().with_header(header::RANGE, range_header(range));
                *request = ranged.with_header(header::IF_MATCH, &self.version.etag);
            }
        }
        read
    }

    fn body_of(&self, reply: Reply, range: Range<u64>) -> Result<ByteStream, S3Error> {
        if content_of(&reply) == Some((self.version.clone(), range)) {
            return Ok(reply.into_body());
        }
        Err(S3Error::unavailable(match reply.status() {
            status if status.is_success() || status == 412 => "The object changed while it was being read.".to_owned(),
            status => format!("The origin answered {status} in the middle of a read."),
        }))
    }

    /// One request, which leaves the slow one running whatever becomes of it.
    async fn hedge(self: Arc<Self>, range: Range<u64>) -> Option<(u64, ByteStream)> {
        let read = self.read_of(&range);
        let slot = read.traffic.admit(read.class).await.ok()?;
        let reply = read.attempt(slot, read.sign().await.ok()?, Connection::New, true).await.0.ok()?;
        Some((range.start, self.body_of(reply, range).ok()?))
    }
}

/// What the latest stretch of the body has cost. Time in which the reader asked for nothing does not count.
struct Stride {
    end: u64,
    waited: Duration,
    hedge_at: Duration,
    /// Until the next hedge, once one is out.
    delay: Duration,
    /// Since its first break.
    retrying: Option<(Instant, Tries, Backoff)>,
}

impl Stride {
    fn at(offset: u64, read: &Read) -> Self {
        let delay = read.traffic.strides.slow_after();
        Self { end: offset + STRIDE_BYTES, waited: Duration::ZERO, hedge_at: delay, delay, retrying: None }
    }
}

struct Resumed {
    object: Arc<Object>,
    tries: Tries,
    rest: Range<u64>,
    body: ByteStream,
    /// The offset of `body`'s next byte. A hedge's may lie before `rest`.
    body_at: u64,
    stride: Stride,
    /// A task, so that it does not hold its slot while the reader pauses.
    hedge: Option<AbortOnDropHandle<Option<(u64, ByteStream)>>>,
}

impl Resumed {
    async fn next(&mut self) -> Result<Option<Bytes>, S3Error> {
        while !self.rest.is_empty() {
            let piece = match self.receive().await {
                Ok(piece) => piece,
                Err(error) => {
                    Box::pin(self.reopen(error)).await?;
                    continue;
                }
            };
            let known = (self.rest.start - self.body_at).min(piece.len() as u64);
            self.body_at += piece.len() as u64;
            if self.body_at > self.rest.end {
                return Err(S3Error::unavailable("The origin sent more bytes than it announced."));
            }
            if self.body_at > self.rest.start {
                self.advance();
                return Ok(Some(piece.slice(known as usize..)));
            }
        }
        Ok(None)
    }

    fn advance(&mut self) {
        self.rest.start = self.body_at;
        if self.rest.start >= self.stride.end {
            self.object.read.traffic.strides.note(self.stride.waited);
            (self.stride, self.hedge) = (Stride::at(self.rest.start, &self.object.read), None);
        }
    }

    /// The next piece of `body`, which a hedge may take the place of meanwhile.
    async fn receive(&mut self) -> Result<Bytes, S3Error> {
        loop {
            let (began, until_hedge) = (Instant::now(), self.stride.hedge_at.saturating_sub(self.stride.waited));
            let piece = tokio::select! {
                biased;
                Some(hedged) = OptionFuture::from(self.hedge.as_mut()) => {
                    self.hedge = None;
                    if let Ok(Some(hedged)) = hedged {
                        metrics::ORIGIN_HEDGES_WON.inc();
                        (self.body_at, self.body) = hedged;
                    }
                    None
                }
                piece = tokio::time::timeout(until_hedge, self.body.next()) => piece.ok(),
            };
            self.stride.waited += began.elapsed();
            match piece {
                Some(Some(piece)) => return piece,
                Some(None) => return Err(S3Error::unavailable("The origin's reply broke off.")),
                None if self.stride.waited >= self.stride.hedge_at => self.start_hedge(),
                None => {}
            }
        }
    }

    fn start_hedge(&mut self) {
        if self.object.read.may_hedge(self.stride.waited) {
            let hedge = self.object.clone().hedge(self.rest.clone());
            self.hedge = Some(AbortOnDropHandle::new(tokio::spawn(trace::carry(hedge))));
            self.stride.delay *= HEDGE_BACKOFF;
        }
        self.stride.hedge_at = self.stride.waited + self.stride.delay;
    }

    async fn reopen(&mut self, error: S3Error) -> Result<(), S3Error> {
        let read = self.object.read_of(&self.rest);
        let is_counted = self.tries.count_break();
        let Some(patience) = read.patience(true).filter(|_| !self.tries.has_broken_too_often()) else {
            return Err(error);
        };
        let (since, tries, backoff) = self.stride.retrying.get_or_insert_with(|| {
            let tries = Tries::new(&Method::GET);
            tries.note_reply_begun();
            (Instant::now(), tries, Backoff::new(backoff::ORIGIN))
        });
        let Some(left) = patience.checked_sub(since.elapsed()) else { return Err(error) };
        tracing::debug!(%error, "asking the origin for the rest of a reply");
        metrics::ORIGIN_RETRIES.inc();
        self.hedge = None;
        tokio::time::sleep(read.patient_pause(backoff)).await;
        let tries = if is_counted { &self.tries } else { &*tries };
        let reply = tokio::time::timeout(left, read.send(tries)).await.map_err(|_| error)??;
        (self.body_at, self.body) = (self.rest.start, self.object.body_of(reply, self.rest.clone())?);
        Ok(())
    }
}

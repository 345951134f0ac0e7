//! The body of a reply: bytes in memory, and spans of files that the socket sends without copying.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::disk::Span;
use crate::s3::{ByteStream, S3Error, once};

/// How much of a span `into_bytes` reads at a time.
const COPY_BYTES: usize = 256 << 10;

pub enum Segment {
    Memory(Bytes),
    File(Span),
}

impl Segment {
    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(span) => span.len(),
        }
    }
}

/// An error in it cuts the connection, which is the only way to take back a status that has been sent.
#[derive(Default)]
pub struct Body {
    /// Ready at once, so that it leaves in one write with the head.
    first: Option<Segment>,
    rest: Option<BoxStream<'static, Result<Segment, S3Error>>>,
}

impl Body {
    pub fn new(first: Segment, rest: Option<BoxStream<'static, Result<Segment, S3Error>>>) -> Self {
        Self { first: Some(first), rest }
    }

    pub fn of_segments(segments: BoxStream<'static, Result<Segment, S3Error>>) -> Self {
        Self { first: None, rest: Some(segments) }
    }

    /// For where a file cannot be sent as it is. Its spans are read and checked.
    pub fn into_bytes(mut self) -> ByteStream {
        let read = |(span, sent): (Span, usize)| async move {
            if sent == span.len() {
                return Ok(None);
            }
            let unreadable = |error| S3Error::internal(format!("A cached block cannot be read: {error}."));
            let bytes = span.clone().read(sent, COPY_BYTES).await.map_err(unreadable)?;
            let sent = sent + bytes.len();
            Ok(Some((bytes, (span, sent))))
        };
        let pieces = stream::poll_fn(move |context| self.poll_segment(context)).map_ok(move |segment| match segment {
            Segment::Memory(bytes) => once(bytes),
            Segment::File(span) => stream::try_unfold((span, 0), read).boxed(),
        });
        pieces.try_flatten().boxed()
    }

    /// Of what is ready.
    pub fn bytes_in_memory(&self) -> usize {
        if let Some(Segment::Memory(bytes)) = &self.first { bytes.len() } else { 0 }
    }

    /// The length, if it is known without waiting.
    pub fn exact_len(&self) -> Option<u64> {
        self.rest.is_none().then(|| self.first.as_ref().map_or(0, |first| first.len() as u64))
    }

    pub fn begins_in_memory(&self) -> bool {
        matches!(self.first, Some(Segment::Memory(_)))
    }

    /// `watch` is told the length of each segment, and `None` at the end. It is dropped with the body, or before it
    /// if all is there already.
    pub fn watched(self, mut watch: impl FnMut(Option<usize>) + Send + 'static) -> Self {
        self.first.iter().for_each(|first| watch(Some(first.len())));
        let rest = self.rest.map(|mut rest| {
            let watched = stream::poll_fn(move |context| {
                let next = std::task::ready!(rest.poll_next_unpin(context));
                match &next {
                    Some(Ok(segment)) => watch(Some(segment.len())),
                    Some(Err(_)) => {}
                    None => watch(None),
                }
                Poll::Ready(next)
            });
            watched.boxed()
        });
        Self { first: self.first, rest }
    }

    pub fn poll_segment(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Segment, S3Error>>> {
        match (self.first.take(), &mut self.rest) {
            (None, Some(rest)) => rest.poll_next_unpin(context),
            (first, _) => Poll::Ready(first.map(Ok)),
        }
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self { first: (!bytes.is_empty()).then_some(Segment::Memory(bytes)), rest: None }
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<ByteStream> for Body {
    fn from(bytes: ByteStream) -> Self {
        Self { first: None, rest: Some(bytes.map_ok(Segment::Memory).boxed()) }
    }
}

//! Carries spans of files through hyper, which knows only bytes.
//!
//! A span travels as a slice of `PLACEHOLDER`, which is never read. The socket knows such a slice by its address and
//! sends the span instead; the slice's offset says how much of it has gone.

use std::io::IoSlice;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{Response, header};
use http_body::{Frame, SizeHint};

use crate::disk::MAX_SPAN_BYTES;
use crate::net::activity::Phase;
use crate::net::body::{Body, Segment};
use crate::net::connection::Connection;
use crate::net::header_case;
use crate::s3::{HeadersExt, S3Error};

/// A stream of pieces up to this size fits what its reply has reserved.
const SMALL_PIECE_BYTES: usize = 64 << 10;

/// Zeroed and untouched, so it takes address space alone.
static PLACEHOLDER: LazyLock<Box<[u8]>> = LazyLock::new(|| vec![0; MAX_SPAN_BYTES as usize].into());

/// If `slice` stands for a span: how many of the span's bytes have been sent.
pub fn placeholder_offset(slice: &[u8]) -> Option<usize> {
    slice.as_ptr().addr().checked_sub(PLACEHOLDER.as_ptr().addr()).filter(|offset| *offset < PLACEHOLDER.len())
}

pub enum ResponseData {
    Memory(Bytes),
    Placeholder(Placeholder),
}

pub struct Placeholder {
    connection: Arc<Connection>,
    serial: u64,
    unsent: std::ops::Range<usize>,
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        self.connection.spans.lock().retain(|(serial, _)| *serial != self.serial);
    }
}

impl ResponseData {
    pub(super) fn of(segment: Segment, connection: &Arc<Connection>) -> Self {
        match segment {
            Segment::Memory(bytes) => Self::Memory(bytes),
            Segment::File(span) => {
                let (connection, unsent) = (connection.clone(), 0..span.len());
                let serial = connection.serial.fetch_add(1, Relaxed);
                connection.spans.lock().push_back((serial, span));
                Self::Placeholder(Placeholder { connection, serial, unsent })
            }
        }
    }
}

impl Buf for ResponseData {
    fn remaining(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::Placeholder(placeholder) => placeholder.unsent.len(),
        }
    }

    /// Empty for a placeholder: should hyper ever copy one, the reply ends short instead of holding wrong bytes.
    fn chunk(&self) -> &[u8] {
        match self {
            Self::Memory(bytes) => bytes,
            Self::Placeholder(_) => &[],
        }
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let (Some(slice), true) = (slices.first_mut(), self.has_remaining()) else { return 0 };
        *slice = IoSlice::new(match self {
            Self::Memory(bytes) => bytes,
            Self::Placeholder(placeholder) => &PLACEHOLDER[placeholder.unsent.clone()],
        });
        1
    }

    fn advance(&mut self, count: usize) {
        match self {
            Self::Memory(bytes) => bytes.advance(count),
            Self::Placeholder(placeholder) => placeholder.unsent.start += count,
        }
    }
}

pub struct ResponseBody {
    body: Body,
    connection: Arc<Connection>,
    is_mid_segment: bool,
    /// Of a stream with a stated length, which hyper does not poll to its end.
    unsent: Option<u64>,
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.connection.activity.note_reply_queued();
    }
}

impl ResponseBody {
    pub fn wrap(mut response: Response<Body>, connection: &Arc<Connection>) -> Response<Self> {
        connection.activity.enter(Phase::Replying);
        let is_stream = response.body().exact_len().is_none();
        let unsent = is_stream.then(|| response.headers().number(header::CONTENT_LENGTH)).flatten();
        header_case::apply(&mut response, is_stream && unsent.is_none());
        response.map(|body| Self { body, connection: connection.clone(), is_mid_segment: false, unsent })
    }
}

impl http_body::Body for ResponseBody {
    type Data = ResponseData;
    type Error = S3Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<ResponseData>, S3Error>>> {
        // Nothing more is fetched for a client that does not read; hyper asks again once the socket takes bytes. But a
        // segment that was begun is finished, as it may hold a disk's buffers, which all readers share.
        let is_whole = self.body.exact_len().is_some();
        if !is_whole && !self.is_mid_segment && self.connection.activity.is_blocked() {
            return Poll::Pending;
        }
        let polled = self.body.poll_segment(context);
        self.is_mid_segment = polled.is_pending();
        let data = match ready!(polled) {
            None => return Poll::Ready(None),
            Some(Err(error)) => {
                tracing::warn!(%error, "cutting a reply short");
                return Poll::Ready(Some(Err(error)));
            }
            Some(Ok(segment)) => {
                if matches!(segment, Segment::Memory(_)) && segment.len() > SMALL_PIECE_BYTES {
                    self.connection.activity.note_reply_holds(segment.len() * if is_whole { 1 } else { 2 });
                }
                ResponseData::of(segment, &self.connection)
            }
        };
        self.unsent = self.unsent.map(|unsent| unsent.saturating_sub(data.remaining() as u64));
        if self.unsent == Some(0) {
            self.connection.activity.note_reply_queued();
        }
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.exact_len() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.exact_len().map(SizeHint::with_exact).unwrap_or_default()
    }
}

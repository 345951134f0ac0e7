//! One reply that is made of many: each a line of JSON and a body, prepared side by side and sent one after another.

use std::task::{Context, Poll, ready};

use futures_util::future::{Either, ready};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use crate::net::body::{Body, Segment};
use crate::net::memory_budget::{self, STREAM_BYTES};
use crate::s3::S3Error;
use crate::telemetry::trace;

/// What a frame counts for until it is ready, and its size is known.
const PREPARING_BYTES: usize = 64 << 10;
/// Lines and small bodies are copied together, as a write and a chunk for each would cost both ends more.
const MAX_COPIED_BYTES: usize = 32 << 10;
const GATHERED_BYTES: usize = 96 << 10;

/// A frame's share of the clients' memory.
#[derive(Default)]
pub struct Charge(usize);

impl Charge {
    pub fn try_take() -> Option<Self> {
        memory_budget::try_take(PREPARING_BYTES).then(|| Self(PREPARING_BYTES))
    }

    fn set(&mut self, bytes: usize) {
        memory_budget::overdraw(bytes);
        memory_budget::give_back(std::mem::replace(&mut self.0, bytes));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        memory_budget::give_back(self.0);
    }
}

pub struct Frame {
    line: Vec<u8>,
    body: Body,
    unsent: u64,
    _charge: Charge,
}

impl Frame {
    /// `head` must announce `length`.
    pub fn new(head: &impl Serialize, length: u64, body: Body, mut charge: Charge) -> Result<Self, S3Error> {
        let mut line = serde_json::to_vec(head).map_err(|error| S3Error::internal(error.to_string()))?;
        line.push(b'\n');
        let streaming = if body.exact_len().is_none() { STREAM_BYTES } else { 0 };
        charge.set(line.len() + body.bytes_in_memory() + streaming);
        Ok(Self { line, body, unsent: length, _charge: charge })
    }
}

/// Runs `work` at once, and on in a task of its own if it must wait. Other requests may share its HEAD or need its
/// buffers, so it must not stand still while this client reads slowly. Dropping the result ends it.
pub fn start<T: Send + 'static>(
    work: impl Future<Output = Result<T, S3Error>> + Send + 'static,
) -> impl Future<Output = Result<T, S3Error>> + Send + Unpin + 'static {
    let mut work = Box::pin(trace::carry(work));
    match (&mut work).now_or_never() {
        Some(done) => Either::Left(ready(done)),
        None => Either::Right(
            AbortOnDropHandle::new(tokio::spawn(work))
                .map(|ended| ended.unwrap_or_else(|error| Err(S3Error::internal(error.to_string())))),
        ),
    }
}

pub fn join(frames: impl Stream<Item = Result<Frame, S3Error>> + Send + 'static) -> Body {
    let mut joiner = Joiner { frames: frames.fuse().boxed(), open: None, gathered: Vec::new(), next: None };
    Body::of_segments(stream::poll_fn(move |context| joiner.poll(context)).boxed())
}

struct Joiner {
    frames: BoxStream<'static, Result<Frame, S3Error>>,
    open: Option<Frame>,
    gathered: Vec<u8>,
    /// It follows what was gathered.
    next: Option<Segment>,
}

impl Joiner {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Segment, S3Error>>> {
        while self.next.is_none() && self.gathered.len() < GATHERED_BYTES {
            let Some(frame) = self.open.as_mut().filter(|frame| frame.unsent > 0) else {
                self.open = None;
                match self.frames.poll_next_unpin(context)? {
                    Poll::Ready(Some(frame)) => {
                        self.gather(&frame.line);
                        self.open = Some(frame);
                        continue;
                    }
                    _ if !self.gathered.is_empty() => break,
                    idle => return idle.map(|_| None),
                }
            };
            // What is gathered waits too. Once it was given, a full socket could leave this segment half read.
            let segment = ready!(frame.body.poll_segment(context)?);
            let Some(segment) = segment.filter(|segment| segment.len() as u64 <= frame.unsent) else {
                return Poll::Ready(Some(Err(S3Error::unavailable("A body does not have the length that it stated."))));
            };
            frame.unsent -= segment.len() as u64;
            match segment {
                Segment::Memory(bytes) if bytes.len() <= MAX_COPIED_BYTES => self.gather(&bytes),
                large => self.next = Some(large),
            }
        }
        Poll::Ready(match self.gathered.is_empty() {
            true => self.next.take().map(Ok),
            false => Some(Ok(Segment::Memory(std::mem::take(&mut self.gathered).into()))),
        })
    }

    fn gather(&mut self, bytes: &[u8]) {
        if self.gathered.len() + bytes.len() > 1 << 10 {
            self.gathered.reserve_exact((GATHERED_BYTES + MAX_COPIED_BYTES).saturating_sub(self.gathered.len()));
        }
        self.gathered.extend_from_slice(bytes);
    }
}

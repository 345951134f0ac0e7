//! A client's socket, which sends the spans behind placeholders with `splice`, and notes how the client keeps up.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::disk::{CHUNK_BYTES, FileError, Span};
use crate::net::activity::Phase;
use crate::net::connection::Connection;
use crate::net::memory_budget;
use crate::net::response_body::placeholder_offset;
use crate::net::transport::Transport;
use crate::telemetry::metrics;

/// How much of a span is read at a time where `splice` cannot be used.
const COPY_BYTES: usize = 256 << 10;
/// The same among many streams, as each one that stalls keeps what was read for it.
const CROWDED_COPY_BYTES: usize = 64 << 10;
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub struct Socket {
    transport: Transport,
    connection: Arc<Connection>,
    unsent_continue: &'static [u8],
    /// The next bytes of the first span, while they are read and once they have been.
    copying: Option<BoxFuture<'static, Result<Bytes, FileError>>>,
    copied: Bytes,
    /// Input that has left the transport, and that hyper has yet to get.
    unread: Bytes,
    /// hyper has answered a head that it cannot parse. Its answer has no error document, so it is not sent.
    has_withheld_answer: bool,
    is_dismissed: bool,
}

impl Socket {
    pub fn new(transport: Transport, connection: Arc<Connection>) -> Self {
        connection.is_checksummed.store(matches!(transport, Transport::Checksummed(_)), Relaxed);
        Self {
            transport,
            connection,
            unsent_continue: &[],
            copying: None,
            copied: Bytes::new(),
            unread: Bytes::new(),
            has_withheld_answer: false,
            is_dismissed: false,
        }
    }

    /// Copies them, so that the buffer which they are in can go.
    pub fn put_back(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.unread = [bytes, &self.unread].concat().into();
        }
    }

    pub fn unread_len(&self) -> usize {
        self.unread.len()
    }

    /// Reads without counting the bytes against the connection, which happens if hyper gets them.
    pub fn poll_uncounted(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return self.transport.stream().poll_read(context, buffer);
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..count]);
        self.unread = self.unread.slice(count..);
        Poll::Ready(Ok(()))
    }

    pub async fn discard_input(&mut self) -> io::Result<()> {
        std::future::poll_fn(|context| {
            let mut discarded = [0; 64 << 10];
            loop {
                let mut buffer = ReadBuf::new(&mut discarded);
                ready!(self.transport.stream().poll_read(context, &mut buffer))?;
                if buffer.filled().is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
        })
        .await
    }

    /// Closes it so that the kernel drops what it has not sent, too.
    pub fn reset(self) {
        let _ = rustix::net::sockopt::set_socket_linger(self.transport.tcp(), Some(Duration::ZERO));
    }

    fn is_hypers_own_answer(&self, slices: &[IoSlice<'_>]) -> bool {
        matches!(slices, [only] if only.starts_with(b"HTTP/1.") && only.get(9) == Some(&b'4'))
            && matches!(self.connection.activity.phase(), Phase::Idle | Phase::Head)
    }

    fn poll_continue(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.connection.owes_continue.swap(false, Relaxed) {
            self.unsent_continue = CONTINUE;
        }
        while !self.unsent_continue.is_empty() {
            match ready!(self.transport.stream().poll_write(context, self.unsent_continue))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.unsent_continue.advance(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_slices(&mut self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        ready!(self.poll_continue(context))?;
        let span = slices.iter().enumerate().find_map(|(at, slice)| Some((at, placeholder_offset(slice)?)));
        match (span, &mut self.transport) {
            // Unlike `writev`, it does not go through the kernel's checks for files.
            (None, Transport::Plain(stream)) => poll_send(stream, context, slices, SendFlags::empty()),
            (None, transport) => transport.stream().poll_write_vectored(context, slices),
            (Some((0, sent)), _) => self.poll_span(context, sent, slices[0].len()),
            // The head waits in the kernel for the file's first bytes, and leaves in one packet with them.
            (Some((at, _)), Transport::Plain(stream)) => poll_send(stream, context, &slices[..at], SendFlags::MORE),
            (Some((at, _)), transport) => transport.stream().poll_write_vectored(context, &slices[..at]),
        }
    }

    /// Sends up to `len` bytes of the first span, of which `sent` have gone.
    fn poll_span(&mut self, context: &mut Context<'_>, sent: usize, len: usize) -> Poll<io::Result<usize>> {
        if self.copied.is_empty() && self.copying.is_none() {
            let mut spans = self.connection.spans.lock();
            let (_, span) = spans.front_mut().ok_or_else(|| io::Error::other("a placeholder has no span"))?;
            let mut limit = if memory_budget::is_crowded() { CROWDED_COPY_BYTES } else { COPY_BYTES };
            let direct = match &mut self.transport {
                Transport::Plain(_) => len,
                Transport::Tls(_) => 0,
                Transport::Checksummed(stream) => {
                    // Part of a chunk has no stored checksum, so it is read, checked and given a new one.
                    limit = CHUNK_BYTES as usize;
                    ready!(stream.poll_announce(context, || span.whole_chunks(sent)))?
                }
            };
            if direct > 0 {
                let stream = self.transport.tcp();
                let count = ready!(poll_raw_write(stream, context, || splice(span, sent, direct, stream)))?;
                if count > 0 {
                    metrics::SENDFILE_BYTES.inc_by(count as u64);
                    if let Transport::Checksummed(stream) = &mut self.transport {
                        stream.note_sent(count);
                    }
                    return Poll::Ready(Ok(count));
                }
            }
            self.copying = Some(span.clone().read(sent, limit).boxed());
        }
        if let Some(copying) = &mut self.copying {
            let copied = ready!(copying.poll_unpin(context));
            self.copying = None;
            self.copied = copied.map_err(io::Error::other)?;
            self.copied.truncate(len);
        }
        let written = self.transport.stream().poll_write(context, &self.copied);
        // Without TLS a reply from a file may have reserved no memory, so it keeps none while it waits.
        if written.is_pending() && !matches!(self.transport, Transport::Tls(_)) {
            self.copied = Bytes::new();
        }
        let count = ready!(written)?;
        self.copied = if count == self.copied.len() { Bytes::new() } else { self.copied.slice(count..) };
        Poll::Ready(Ok(count))
    }
}

/// Sends up to `len` bytes after the first `sent`, until the socket is full. 0 if the next ones have to be copied.
fn splice(span: &mut Span, sent: usize, len: usize, stream: &TcpStream) -> rustix::io::Result<usize> {
    let mut count = 0;
    while count < len
        && let Some(pages) = span.pages(sent + count, len - count)
    {
        let end = count + pages.len;
        match pages.send(stream.as_fd(), end == len) {
            Ok(more) => count += more,
            Err(error) if count == 0 => return Err(error),
            Err(_) => {}
        }
        if count < end {
            break;
        }
    }
    Ok(count)
}

fn poll_send(
    stream: &TcpStream,
    context: &mut Context<'_>,
    slices: &[IoSlice<'_>],
    flags: SendFlags,
) -> Poll<io::Result<usize>> {
    let send =
        || rustix::net::sendmsg(stream, slices, &mut SendAncillaryBuffer::default(), flags | SendFlags::NOSIGNAL);
    poll_raw_write(stream, context, send)
}

fn poll_raw_write(
    stream: &TcpStream,
    context: &mut Context<'_>,
    mut write: impl FnMut() -> rustix::io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(stream.poll_write_ready(context))?;
        match stream.try_io(Interest::WRITABLE, || write().map_err(io::Error::from)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            result => return Poll::Ready(result),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // The dismissal has woken the task, which drops hyper.
        if self.is_dismissed {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(self.poll_uncounted(context, buffer))?;
        let count = buffer.filled().len() - before;
        self.is_dismissed = count > 0 && !self.connection.activity.note_received(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_hypers_own_answer(slices) {
            self.has_withheld_answer = true;
            return Poll::Ready(Ok(slices[0].len()));
        }
        let written = self.poll_slices(context, slices);
        match written {
            Poll::Ready(Ok(count)) => self.connection.activity.note_sent(count),
            Poll::Pending if self.copying.is_none() => self.connection.activity.note_blocked(),
            _ => {}
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.transport.stream().poll_flush(context);
        match flushed {
            Poll::Ready(_) => self.connection.activity.note_flushed(),
            Poll::Pending => self.connection.activity.note_blocked(),
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.has_withheld_answer) {
            return Poll::Ready(Ok(()));
        }
        self.transport.stream().poll_shutdown(context)
    }
}

//! Replies that a port gives straight from a request's bytes, without hyper.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Buf;
use tokio::io::{AsyncWriteExt, ReadBuf};

use crate::net::activity::Phase;
use crate::net::body::Segment;
use crate::net::connection::Connection;
use crate::net::response_body::ResponseData;
use crate::net::socket::Socket;

/// Room for a head with a long key and a session token.
const INPUT_BYTES: usize = 8 << 10;

pub struct Shortcut {
    /// How many bytes of the input the request took.
    pub request_len: usize,
    pub head: Vec<u8>,
    pub body: Option<Segment>,
}

pub enum Input {
    Answered(Shortcut),
    /// It waits in the socket, for hyper.
    Other,
    End,
}

pub fn write_header(head: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    [name, b": ", value, b"\r\n"].into_iter().for_each(|part| head.extend_from_slice(part));
}

/// Adds `Date` and the empty line.
pub fn end_head(head: &mut Vec<u8>) {
    thread_local!(static DATE: RefCell<(u64, String)> = const { RefCell::new((0, String::new())) });
    let now = SystemTime::now();
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    DATE.with_borrow_mut(|date| {
        if date.0 != second {
            *date = (second, httpdate::fmt_http_date(now));
        }
        write_header(head, b"Date", date.1.as_bytes());
    });
    head.extend_from_slice(b"\r\n");
}

/// The input lies on the stack, so a connection that waits has no buffer.
pub fn poll_input(
    socket: &mut Socket,
    context: &mut Context<'_>,
    answer: impl FnOnce(&[u8]) -> Option<Shortcut>,
) -> Poll<Input> {
    // Only hyper counts so much against the connection.
    if socket.unread_len() > INPUT_BYTES {
        return Poll::Ready(Input::Other);
    }
    let mut space = [const { MaybeUninit::uninit() }; INPUT_BYTES];
    let mut input = ReadBuf::uninit(&mut space);
    if ready!(socket.poll_uncounted(context, &mut input)).is_err() || input.filled().is_empty() {
        return Poll::Ready(Input::End);
    }
    let shortcut = answer(input.filled());
    socket.put_back(&input.filled()[shortcut.as_ref().map_or(0, |shortcut| shortcut.request_len)..]);
    Poll::Ready(shortcut.map_or(Input::Other, Input::Answered))
}

/// Lets the thread's other connections read their requests first. Replies that leave in a row wake a client less often.
///
/// tokio's own `yield_now` would also poll for I/O each time.
pub async fn await_turn() {
    let mut has_waited = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Shortcut {
    pub async fn send(self, socket: &mut Socket, connection: &Arc<Connection>) -> io::Result<()> {
        connection.activity.enter(Phase::Flushing);
        let body =
            self.body.map_or(ResponseData::Memory(Default::default()), |body| ResponseData::of(body, connection));
        socket.write_all_buf(&mut Buf::chain(&self.head[..], body)).await?;
        socket.flush().await
    }
}

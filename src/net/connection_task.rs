//! One connection from its first byte to its end: hyper while it has requests that need it, and no buffers in between.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use http::Request;
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::net::activity::{Command, Limit, Phase};
use crate::net::connection::Connection;
use crate::net::connection_limiter::ConnectionSlot;
use crate::net::error_reply;
use crate::net::handler::Handler;
use crate::net::response_body::ResponseBody;
use crate::net::shortcut::{self, Input};
use crate::net::socket::Socket;
use crate::net::tls::{self, ReloadableTls};
use crate::net::transport::Transport;

/// How long a client may leave a reply unread.
const STALL_TIMEOUT_MS: u32 = 600_000;
/// Bounds a request's head, and each piece of a body.
const MAX_BUFFER_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 512;
/// A client whose hits the shortcut never takes is offered it again after this many.
const MAX_PATIENCE: u64 = 256;
/// Closing on unread bytes resets the connection, which can destroy the reply before the client has read it.
const LINGER: Duration = Duration::from_secs(5);

pub struct ConnectionTask<H> {
    pub handler: Arc<H>,
    pub slot: ConnectionSlot,
    /// With this, the connection is only told to come again.
    pub refused_for: Option<Limit>,
    pub closing: CancellationToken,
}

enum End {
    Http(hyper::Result<()>),
    Commanded(Command),
}

/// Why a connection has left the shortcut.
enum Pause {
    ForHyper { has_answered: bool },
    Idle,
    MidReply,
}

impl<H: Handler> ConnectionTask<H> {
    pub async fn run(self, stream: TcpStream, tls: Option<ReloadableTls>) {
        let activity = &self.slot.activity;
        let ends = stream.peer_addr().ok().zip(stream.local_addr().ok());
        let _ = stream.set_nodelay(true);
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, STALL_TIMEOUT_MS);
        let admission = async { self.handler.admit(tls::negotiate(stream, tls).await?).await };
        let negotiated = tokio::select! {
            biased;
            negotiated = Box::pin(timeout(H::ADMISSION_TIMEOUT, admission)) => negotiated.ok().flatten(),
            () = self.closing.cancelled() => None,
            () = activity.dismissed() => None,
        };
        let Some(transport) = negotiated else { return };
        let connection = Connection::new(ends, matches!(transport, Transport::Tls(_)), activity.clone());
        let mut socket = Socket::new(transport, connection.clone());
        let mut patience = 1;
        loop {
            match self.take_shortcuts(&mut socket, &connection).await {
                Pause::ForHyper { has_answered: true } => patience = 1,
                Pause::ForHyper { has_answered: false } => patience = MAX_PATIENCE.min(2 * patience),
                Pause::Idle => return drop(socket.shutdown().now_or_never()),
                Pause::MidReply => return socket.reset(),
            }
            let end;
            (socket, end) = Box::pin(self.serve_http(socket, &connection, patience)).await;
            activity.note_buffers_freed();
            if !matches!(end, End::Commanded(Command::ReleaseBuffers)) {
                return Box::pin(self.finish(socket, &connection, end)).await;
            }
        }
    }

    /// Waits for requests without a buffer, and answers them for as long as the handler can do so at once.
    async fn take_shortcuts(&self, socket: &mut Socket, connection: &Arc<Connection>) -> Pause {
        let (mut closing, mut dismissed) = (pin!(self.closing.cancelled()), pin!(connection.activity.dismissed()));
        let answer = |input: &[u8]| {
            let is_served = self.refused_for.is_none() && !self.closing.is_cancelled();
            is_served.then(|| self.handler.shortcut(input, connection))?
        };
        let mut has_answered = false;
        loop {
            let input = std::future::poll_fn(|context| match shortcut::poll_input(socket, context, answer) {
                Poll::Pending if closing.poll_unpin(context).is_ready() || dismissed.poll_unpin(context).is_ready() => {
                    Poll::Ready(Input::End)
                }
                input => input,
            });
            let shortcut = match input.await {
                Input::Answered(shortcut) => shortcut,
                Input::Other => return Pause::ForHyper { has_answered },
                Input::End => return Pause::Idle,
            };
            shortcut::await_turn().await;
            tokio::select! {
                biased;
                sent = shortcut.send(socket, connection) => if sent.is_err() { return Pause::MidReply },
                () = &mut dismissed => return Pause::MidReply,
            }
            has_answered = true;
        }
    }

    /// After `patience` hits in a row, it leaves the connection to the shortcut.
    async fn serve_http(&self, socket: Socket, connection: &Arc<Connection>, patience: u64) -> (Socket, End) {
        let (activity, may_release_buffers) = (&connection.activity, &AtomicBool::new(true));
        connection.hits.store(0, Relaxed);
        let service = service_fn(|request: Request<Incoming>| {
            activity.enter(Phase::Working);
            connection.has_unread_body.store(!request.body().is_end_stream(), Relaxed);
            async move {
                let response = match self.refused_for {
                    None => self.handler.handle(request, connection).await,
                    Some(limit) => {
                        limit.count();
                        error_reply::closing(&error_reply::of_limit(limit))
                    }
                };
                // Only hyper knows where that body ends, and the rest of it must never be taken for a request.
                may_release_buffers.store(!connection.has_unread_body.load(Relaxed), Relaxed);
                Ok::<_, Infallible>(ResponseBody::wrap(response, connection))
            }
        });
        let mut http = http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(MAX_BUFFER_BYTES)
            // The buffer can grow past its limit in one read.
            .max_header_size(MAX_BUFFER_BYTES)
            .max_headers(MAX_HEADERS)
            // The socket can tell a file's span from bytes only in a vectored write.
            .writev(true)
            .serve_connection(TokioIo::new(socket), service);
        let (mut closing, mut is_closing) = (pin!(self.closing.cancelled().fuse()), false);
        let end = std::future::poll_fn(|context| {
            let mut has_looked_again = false;
            loop {
                if let Poll::Ready(outcome) = http.poll_unpin(context) {
                    return Poll::Ready(End::Http(outcome));
                }
                if closing.poll_unpin(context).is_ready() {
                    is_closing = true;
                    Pin::new(&mut http).graceful_shutdown();
                    continue;
                }
                let may_release_buffers = !is_closing && may_release_buffers.load(Relaxed);
                match activity.poll_command(context, may_release_buffers, connection.hits.load(Relaxed) >= patience) {
                    // hyper may only have yielded, just before it would close the connection.
                    Poll::Ready(Command::ReleaseBuffers) if !has_looked_again => has_looked_again = true,
                    command => return command.map(End::Commanded),
                }
            }
        })
        .await;
        let parts = http.into_parts();
        let mut socket = parts.io.into_inner();
        if matches!(end, End::Commanded(Command::ReleaseBuffers)) {
            socket.put_back(&parts.read_buf);
        }
        (socket, end)
    }

    async fn finish(&self, mut socket: Socket, connection: &Connection, end: End) {
        let activity = &connection.activity;
        let (error, may_linger) = match (end, activity.phase()) {
            (End::Http(Ok(())), _) if connection.has_unread_body.load(Relaxed) => (None, true),
            (End::Http(Ok(())), _) => return,
            (End::Http(Err(error)), Phase::Idle | Phase::Head) if error.is_parse() => {
                Limit::Head.count();
                (Some(error_reply::of_head(&error, MAX_BUFFER_BYTES, MAX_HEADERS)), true)
            }
            (End::Http(Err(error)), _) => return tracing::debug!(?error, "a connection ended badly"),
            (End::Commanded(Command::Close(limit)), Phase::Head | Phase::Working) => {
                (Some(error_reply::of_limit(limit)), matches!(limit, Limit::Memory | Limit::Head))
            }
            (End::Commanded(_), Phase::Replying | Phase::Flushing) => return socket.reset(),
            (End::Commanded(_), _) => (None, false),
        };
        activity.begin_closing();
        let closing = async {
            if let Some(error) = error {
                tracing::debug!(%error, "refusing a request");
                socket.write_all(&error_reply::on_the_wire(&error)).await?;
            }
            // hyper may have done so already.
            let _ = socket.shutdown().await;
            socket.discard_input().await
        };
        if !may_linger {
            return drop(closing.now_or_never());
        }
        tokio::select! {
            biased;
            _ = timeout(LINGER, closing) => {}
            () = activity.dismissed() => {}
        }
    }
}

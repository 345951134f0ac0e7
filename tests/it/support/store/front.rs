//! The store's HTTP side: connections, the log, the counters, and faults put into effect.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::{Method, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nearside::demo::bucket::service::MAX_BODY_BYTES;
use s3s::Body;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::{Fault, Gate, Logged, Shared};

/// Bodies leave in pieces, so that the count of bytes sent stops when the reader does.
const PIECE_BYTES: usize = 64 * 1024;
const PAUSE: Duration = Duration::from_millis(20);
const XML_DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";

type Pieces = BoxStream<'static, io::Result<Bytes>>;
type Wire = Response<StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>>;

#[derive(Clone)]
pub(super) struct Front {
    pub shared: Arc<Shared>,
}

impl Front {
    pub async fn connection(self, socket: TcpStream, tls: Option<Arc<rustls::ServerConfig>>) -> io::Result<()> {
        match tls {
            Some(tls) => self.serve(TlsAcceptor::from(tls).accept(socket).await?).await,
            None => self.serve(socket).await,
        }
    }

    async fn serve(&self, socket: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        self.shared.connections.fetch_add(1, Ordering::Relaxed);
        let opened = Instant::now();
        let service = service_fn(|request| self.clone().respond(request, opened));
        let ended = http1::Builder::new().serve_connection(TokioIo::new(socket), service).await;
        self.shared.connections.fetch_sub(1, Ordering::Relaxed);
        ended.map_err(io::Error::other)
    }

    /// An error closes the connection.
    async fn respond(self, request: Request<Incoming>, opened: Instant) -> io::Result<Wire> {
        let logged = self.shared.log.lock().record(&request);
        let dropped = self.shared.dropped.lock().clone().filter(|(at, _)| opened < *at);
        let fault = dropped.map(|(_, fault)| fault).or_else(|| self.shared.faults.lock().take_for(&logged));
        let mut request = request.map(Body::from);
        // A refusal with the body unread would reset the connection and could get lost, unless the sender waits.
        let reads_body_first = match &fault {
            Some(fault) => !matches!(fault, Fault::EarlyError(..)),
            None => !request.headers().contains_key("expect"),
        };
        if reads_body_first {
            request.body_mut().store_all_limited(MAX_BODY_BYTES).await.map_err(io::Error::other)?;
        }
        let act = self.clone().act(request, logged.id);
        let injected = |status, code, padding| {
            self.shared.log.lock().set_status(logged.id, status);
            let error =
                format!("<Error><Code>{code}</Code><Message>A fault rule asked for this error.</Message></Error>");
            document(status, format!("{XML_DECLARATION}{padding}{error}"))
        };
        let mut reply = match &fault {
            Some(Fault::Error(status, code) | Fault::EarlyError(status, code)) => injected(*status, *code, ""),
            Some(Fault::Page(status, headers)) => {
                let page = headers.iter().fold(Response::builder(), |page, (name, value)| page.header(*name, *value));
                page.status(*status).body("<html>Back soon.</html>\n\n\n".into()).unwrap()
            }
            Some(Fault::ErrorIn200) => injected(200, "InternalError", "   "),
            Some(Fault::DropRequest) => return Err(io::ErrorKind::ConnectionAborted.into()),
            Some(Fault::DropReply) => return act.await.and(Err(io::ErrorKind::ConnectionAborted.into())),
            Some(Fault::HoldRequest(gate)) => tokio::spawn(gate.clone().pass().then(|()| act)).await??,
            Some(Fault::HoldReply(gate)) => {
                let reply = act.await?;
                gate.clone().pass().await;
                reply
            }
            Some(Fault::SpacesUntil(gate)) => {
                return Ok(self.wire(&logged, document(200, "").map(|_| spaces_until(gate.clone(), act))));
            }
            Some(Fault::CutBody(_) | Fault::HoldBody(..)) | None => act.await?,
        };
        if logged.method != Method::HEAD && !matches!(reply.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        {
            let length = reply.body().len();
            reply.headers_mut().insert("content-length", length.into());
        }
        Ok(self.wire(&logged, reply.map(|body| faulty_pieces(body, fault))))
    }

    async fn act(self, request: Request<Body>, id: u64) -> io::Result<Response<Bytes>> {
        let (head, mut body) = self.shared.store.respond(request).await?.into_parts();
        self.shared.log.lock().set_status(id, head.status.as_u16());
        Ok(Response::from_parts(head, body.store_all_limited(usize::MAX).await.map_err(io::Error::other)?))
    }

    fn wire(&self, request: &Logged, mut reply: Response<Pieces>) -> Wire {
        let date = httpdate::fmt_http_date(self.shared.store.state.lock().now());
        for (name, value) in [("date", date), ("x-amz-request-id", request.request_id())] {
            reply.headers_mut().insert(name, value.parse().unwrap());
        }
        let shared = self.shared.clone();
        let counted = move |piece: Bytes| {
            shared.bytes_sent.fetch_add(piece.len() as u64, Ordering::Relaxed);
            Frame::data(piece)
        };
        reply.map(|body| StreamBody::new(body.map_ok(counted).boxed()))
    }
}

fn document(status: u16, xml: impl Into<Bytes>) -> Response<Bytes> {
    Response::builder().status(status).header("content-type", "application/xml").body(xml.into()).unwrap()
}

fn pieces(body: Bytes) -> Pieces {
    let starts = (0..body.len()).step_by(PIECE_BYTES);
    stream::iter(starts.map(move |start| Ok(body.slice(start..body.len().min(start + PIECE_BYTES))))).boxed()
}

fn faulty_pieces(mut body: Bytes, fault: Option<Fault>) -> Pieces {
    match fault {
        Some(Fault::CutBody(after)) if after < body.len() => {
            // The pause lets hyper send what it has buffered.
            let cut = tokio::time::sleep(PAUSE).map(|()| Err(io::ErrorKind::ConnectionAborted.into()));
            pieces(body.split_to(after)).chain(stream::once(cut)).boxed()
        }
        Some(Fault::HoldBody(after, gate)) if after < body.len() => {
            pieces(body.split_to(after)).chain(gate.pass().map(|()| pieces(body)).flatten_stream()).boxed()
        }
        _ => pieces(body),
    }
}

fn spaces_until(gate: Gate, act: impl Future<Output = io::Result<Response<Bytes>>> + Send + 'static) -> Pieces {
    let spaces = stream::repeat(()).then(|()| tokio::time::sleep(PAUSE)).map(|()| Ok(Bytes::from_static(b" ")));
    let document = act.map(|reply| {
        let body = reply?.into_body();
        Ok(body.slice_ref(body.strip_prefix(XML_DECLARATION.as_bytes()).unwrap_or(&body)))
    });
    pieces(XML_DECLARATION.into()).chain(spaces.take_until(gate.pass())).chain(stream::once(document)).boxed()
}

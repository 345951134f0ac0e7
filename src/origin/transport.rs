//! One HTTP exchange with an origin, with a bound on every wait.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::capture_connection;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::descriptors;
use crate::net::client_pool::BufferPermit;
use crate::net::connect::connector;
use crate::origin::connections::{Connection, Connections, RequestBody};
use crate::origin::deadlines;
use crate::origin::request::{Payload, USER_AGENT};
use crate::origin::stall::StallWatch;
use crate::s3::{ByteStream, HeadersExt, Reply, S3Error, headers, with_timeout};
use crate::telemetry::{metrics, trace};

/// For stores that do not send `100 Continue`.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct SendError {
    pub error: S3Error,
    pub kind: SendErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendErrorKind {
    /// The origin's certificate was refused, so nothing was sent.
    Untrusted,
    /// The origin cannot have received the whole request.
    NotSent,
    MayLand,
}

impl SendError {
    pub fn may_land(&self) -> bool {
        self.kind == SendErrorKind::MayLand
    }
}

impl From<S3Error> for SendError {
    fn from(error: S3Error) -> Self {
        Self { error, kind: SendErrorKind::NotSent }
    }
}

impl From<SendError> for S3Error {
    fn from(failure: SendError) -> Self {
        failure.error
    }
}

#[derive(Clone)]
pub struct Transport(Arc<Connections>);

impl Transport {
    pub fn new(ca_file: Option<&Path>, uses_tls: bool) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Connections::new(connector(ca_file, uses_tls)?.into()))))
    }

    /// Sends the request once. `payload` is left in place if it can be sent again. `timeout` bounds each wait for the
    /// origin: to take the next piece, to answer, and to send the next piece.
    pub async fn exchange(
        &self,
        mut head: Request<()>,
        payload: &mut Option<Payload>,
        timeout: Duration,
        connection: Connection,
    ) -> Result<Reply, SendError> {
        name_request(&mut head);
        let (method, began) = (head.method().clone(), Instant::now());
        let host = head.uri().authority().map(|host| host.to_string()).unwrap_or_default();
        let gate = Arc::new(ContinueGate::default());
        // An origin that answered early never gets the body; this ends the request once its reply has been read.
        let abandon = gate.abandoned.clone().drop_guard();
        let mut request = attach(head, payload, &gate);
        let upload_connection = matches!(method, Method::PUT | Method::POST).then(|| capture_connection(&mut request));
        let checkout = self.0.checkout(connection);
        let (client, permit) = checkout.pool.pick();
        let replying = client.request(request);
        let outcome = tokio::select! {
            reply = replying => reply.map_err(|error| {
                descriptors::note_if_short(&error);
                (kind_of(&error), causes(&error), !error.is_connect())
            }),
            () = gate.silence(timeout) => Err((SendErrorKind::MayLand, format!("no progress within {timeout:?}"), false)),
        };
        match &outcome {
            Ok(_) => checkout.answered(),
            Err((.., true)) if gate.failure.lock().is_none() => checkout.broke(),
            Err(_) => drop(checkout),
        }
        // MinIO closes the connection of an upload that it refuses, unannounced. A write sent on it could not be tried
        // again.
        if let Some(connection) =
            upload_connection.filter(|_| outcome.as_ref().is_ok_and(|reply| !reply.status().is_success()))
        {
            connection.connection_metadata().iter().for_each(|connected| connected.poison());
        }
        let unsent = gate.waiting.lock().take();
        let was_sent = unsent.is_none();
        *payload = payload.take().or(unsent);

        let status = outcome.as_ref().map(|reply| reply.status());
        let status = status.as_ref().map_or("none", StatusCode::as_str);
        metrics::ORIGIN_REQUESTS.with_label_values(&[metrics::method_label(&method), status]).inc();
        metrics::ORIGIN_SECONDS.with_label_values(&[metrics::method_label(&method)]).observe(began.elapsed());
        let origin_request_id = || outcome.as_ref().ok()?.headers().text(headers::REQUEST_ID);
        tracing::debug!(%method, host, status, origin_request_id = origin_request_id(), "asked the origin");
        match outcome {
            Ok(reply) => Ok(reply.map(|body| receive(body, timeout, (abandon, permit)))),
            Err((kind, cause, _)) => {
                Err(gate.failure.lock().take().map(SendError::from).unwrap_or_else(|| SendError {
                    error: S3Error::unavailable(format!("The request to the origin {host} failed: {cause}.")),
                    kind: if kind == SendErrorKind::MayLand && !was_sent { SendErrorKind::NotSent } else { kind },
                }))
            }
        }
    }
}

/// A store's own log has no place for an unknown header, but keeps the user agent. Neither is signed.
fn name_request(head: &mut Request<()>) {
    trace::note_origin_request();
    trace::pass_on(head.headers_mut());
    if let Some(id) = trace::id().filter(|_| head.headers().text(header::USER_AGENT) == Some(USER_AGENT)) {
        head.headers_mut().set(header::USER_AGENT, format!("{USER_AGENT} request/{id}"));
    }
}

/// Holds a streamed body back until the origin asks for it, so that a refusal or a redirect leaves it unspent.
#[derive(Default)]
struct ContinueGate {
    waiting: Mutex<Option<Payload>>,
    invited: Notify,
    /// Since when it has been the origin's turn. `None` while the body's source is awaited.
    awaited_since: Mutex<Option<Instant>>,
    abandoned: CancellationToken,
    /// The body's own error, which says more than the aborted request's.
    failure: Mutex<Option<S3Error>>,
}

impl ContinueGate {
    async fn open(self: Arc<Self>) -> ByteStream {
        let _ = tokio::time::timeout(CONTINUE_TIMEOUT, self.invited.notified()).await;
        let waiting = self.waiting.lock().take();
        let Some(Payload::Stream { mut body, .. }) = waiting else {
            self.abandoned.cancelled().await;
            return stream::iter([Err(S3Error::internal("The origin answered before it took the body."))]).boxed();
        };
        let sending = Sending(self);
        stream::poll_fn(move |context| sending.note(body.poll_next_unpin(context))).boxed()
    }

    fn await_origin(&self) {
        *self.awaited_since.lock() = Some(Instant::now());
    }

    /// Ends once the origin has had its turn for `timeout`.
    async fn silence(&self, timeout: Duration) {
        let stall = deadlines::STALL.get();
        loop {
            let silent = self.awaited_since.lock().map_or(Duration::ZERO, |since| since.elapsed());
            if silent >= stall {
                StallWatch::note();
            }
            if silent >= timeout {
                return;
            }
            tokio::time::sleep((timeout - silent).min(stall / 4)).await;
        }
    }
}

/// hyper drops a body as soon as it has the last byte, without polling it to its end.
struct Sending(Arc<ContinueGate>);

type Polled = Poll<Option<Result<Bytes, S3Error>>>;

impl Sending {
    fn note(&self, polled: Polled) -> Polled {
        *self.0.awaited_since.lock() = polled.is_ready().then(Instant::now);
        if let Poll::Ready(Some(Err(error))) = &polled {
            *self.0.failure.lock() = Some(error.clone());
        }
        polled
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.await_origin();
    }
}

fn attach(mut head: Request<()>, payload: &mut Option<Payload>, gate: &Arc<ContinueGate>) -> Request<RequestBody> {
    let Some(Payload::Stream { length, .. }) = payload else {
        let bytes = if let Some(Payload::Bytes(bytes)) = payload { bytes.clone() } else { Bytes::new() };
        if matches!(*head.method(), Method::PUT | Method::POST) {
            head.headers_mut().insert(header::CONTENT_LENGTH, bytes.len().into());
        }
        gate.await_origin();
        return head.map(|()| Full::new(bytes).map_err(|never| match never {}).boxed_unsync());
    };
    head.headers_mut().extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
    head.headers_mut().insert(header::EXPECT, HeaderValue::from_static("100-continue"));
    *gate.waiting.lock() = payload.take();
    let inviting = gate.clone();
    hyper::ext::on_informational(&mut head, move |_| inviting.invited.notify_one());
    let frames = stream::once(gate.clone().open()).flatten().map_ok(Frame::data);
    head.map(|()| StreamBody::new(frames).boxed_unsync())
}

fn receive(body: Incoming, timeout: Duration, held: (DropGuard, BufferPermit)) -> ByteStream {
    let pieces = body
        .into_data_stream()
        .inspect_ok(move |piece| {
            let _held_until_the_end = &held;
            metrics::ORIGIN_RECEIVED_BYTES.inc_by(piece.len() as u64);
        })
        .map_err(|error| S3Error::unavailable(format!("The origin's reply broke off: {}.", causes(&error))));
    with_timeout(pieces, timeout, || S3Error::unavailable("The origin fell silent in the middle of a reply."))
}

fn kind_of(error: &legacy::Error) -> SendErrorKind {
    // An `io::Error` leaves the error that it wraps out of its sources.
    let mut chain = std::iter::successors(error.source(), |error| match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => Some(wrapper.get_ref()? as _),
        None => (*error).source(),
    });
    match chain.find_map(|error| error.downcast_ref()) {
        _ if !error.is_connect() => SendErrorKind::MayLand,
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => SendErrorKind::Untrusted,
        _ => SendErrorKind::NotSent,
    }
}

fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

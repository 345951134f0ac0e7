//! One other node: calls to it, and whether it is alive.
//!
//! A peer may have good reason to keep a call waiting, such as a far origin. So a call that has heard nothing for a
//! moment sends a heartbeat on another connection, and goes on waiting for as long as the heartbeats are answered.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backoff::{self, Backoff};
use crate::cluster::dial::{Dialler, is_other_release};
use crate::cluster::node_info::{INFO_STAMP, LocalNode, NodeInfo};
use crate::cluster::rpc::{MAX_MESSAGE_BYTES, MESSAGE, route};
use crate::cluster::secret::Release;
use crate::net::client_pool::{BufferPermit, ClientPool};
use crate::s3::{ByteStream, HeadersExt, Reply, S3Error, collect, encode_component, xml};
use crate::telemetry::{metrics, trace};
use crate::{descriptors, faults};

/// A silent peer is given up after at most twice this and one `HEARTBEAT_TIMEOUT`.
const QUIET: Duration = Duration::from_millis(250);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a live peer may take over the next piece of a reply.
pub const TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// For all peers together, but each has from 16 to 128. Readers beyond them pay for a handshake again and again.
const IDLE_CONNECTIONS: usize = 512;
const MAX_BUFFER_BYTES: usize = 256 << 10;
pub const MAX_CALLS_AT_ONCE: usize = 128;
pub const OLD_PEER: &str = "it runs an older release, which cannot protect data between nodes; upgrade it";

type CallBody = UnsyncBoxBody<Bytes, S3Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum PeerError {
    #[error("{0}")]
    Down(String),
    /// The peer may be well, but this call has failed.
    #[error("{0}")]
    Broken(String),
    #[error("it answered {0}: {1}")]
    Refused(StatusCode, String),
}

impl From<PeerError> for S3Error {
    fn from(error: PeerError) -> Self {
        Self::unavailable(format!("A call to a peer failed: {error}."))
    }
}

#[derive(Clone)]
pub struct Health {
    /// From its last heartbeat.
    pub info: Option<Arc<NodeInfo>>,
    /// Why it is down.
    pub failure: Option<String>,
    /// At its last heartbeat.
    pub release: Release,
    heard: Option<Instant>,
    pub(super) next_heartbeat: Option<Instant>,
}

pub struct Peer {
    pub address: SocketAddr,
    /// How many of this node's changes it has been sent, and the lock on sending more.
    pub invalidations_sent: AtomicU64,
    pub invalidating: tokio::sync::Mutex<()>,
    clients: ClientPool<Dialler, CallBody>,
    /// Only for heartbeats and `call_any_release`.
    old_clients: ClientPool<Dialler, CallBody>,
    local: Arc<LocalNode>,
    health: Mutex<Health>,
    /// Between the heartbeats to a peer that is down.
    backoff: Mutex<Backoff>,
    heartbeat: tokio::sync::Mutex<()>,
}

impl Peer {
    pub(super) fn new(dialler: Dialler, local: &Arc<LocalNode>, peers: usize) -> Arc<Self> {
        let failure = Some("no heartbeat yet".to_owned());
        let clients = |release| {
            ClientPool::new(
                Client::builder(TokioExecutor::new())
                    .pool_timer(TokioTimer::new())
                    .pool_idle_timeout(IDLE_TIMEOUT)
                    .pool_max_idle_per_host((IDLE_CONNECTIONS / peers.max(1)).clamp(16, 128))
                    .http1_max_buf_size(MAX_BUFFER_BYTES),
                Dialler { release, ..dialler.clone() },
            )
        };
        Arc::new(Self {
            address: dialler.address,
            invalidations_sent: 0.into(),
            invalidating: tokio::sync::Mutex::default(),
            clients: clients(Release::Current),
            old_clients: clients(Release::Old),
            local: local.clone(),
            health: Mutex::new(Health {
                info: None,
                failure,
                release: Release::Current,
                heard: None,
                next_heartbeat: Some(Instant::now()),
            }),
            backoff: Mutex::new(Backoff::new(backoff::PEER)),
            heartbeat: tokio::sync::Mutex::default(),
        })
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    /// Its name, or its address until that is known.
    pub fn name(&self) -> String {
        self.health.lock().info.as_ref().map_or_else(|| self.address.to_string(), |info| info.name.clone())
    }

    pub fn check_up(&self) -> Result<(), PeerError> {
        self.health.lock().failure.clone().map_or(Ok(()), |cause| Err(PeerError::Down(cause)))
    }

    pub(super) fn heartbeat_soon(&self) {
        self.health.lock().next_heartbeat = Some(Instant::now());
    }

    /// True once for each heartbeat that has come due.
    pub(super) fn take_due(&self, now: Instant) -> bool {
        self.health.lock().next_heartbeat.take_if(|due| *due <= now).is_some()
    }

    /// Exchanges `NodeInfo`, and notes whether the peer is up.
    pub async fn heartbeat(&self) {
        let _lock = self.heartbeat.lock().await;
        self.exchange_info().await;
    }

    fn clients(&self, release: Release) -> &ClientPool<Dialler, CallBody> {
        if release == Release::Old { &self.old_clients } else { &self.clients }
    }

    async fn exchange_info(&self) {
        let mut release = self.health.lock().release;
        let send = |release| {
            let request = self.addressed(json_request(route::HEARTBEAT, &self.local.info().for_release(release))?)?;
            Ok::<_, PeerError>(self.clients(release).pick().0.request(request))
        };
        let exchange = async {
            let mut reply = send(release)?.await;
            if reply.as_ref().is_err_and(|error| is_other_release(error)) {
                release = if release == Release::Old { Release::Current } else { Release::Old };
                reply = send(release)?.await;
            }
            let reply = match reply {
                Err(error) if descriptors::note_if_short(&error) => return Ok(None),
                reply => reply.map_err(|error| PeerError::Down(cause_of(&error)))?,
            };
            let body = |body: Incoming| body.into_data_stream().map_err(|error| S3Error::internal(error.to_string()));
            parse::<NodeInfo>(succeeded(reply.map(|incoming| body(incoming).boxed())).await?).await.map(Some)
        };
        let deadline = faults::duration_or("peer_deadline_ms", HEARTBEAT_TIMEOUT);
        let outcome = tokio::time::timeout(deadline, exchange).await;
        self.note(match outcome {
            // A lack of descriptors here says nothing about the peer.
            Ok(Ok(None)) => return self.health.lock().next_heartbeat = Some(Instant::now() + QUIET),
            Ok(Ok(Some(info))) => self.local.info().check_works_with(&info).map(|()| (info, release)),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("no answer within {deadline:?}")),
        });
    }

    fn note(&self, outcome: Result<(NodeInfo, Release), String>) {
        let mut health = self.health.lock();
        let (was_up, was_known) = (health.failure.is_none(), health.info.is_some());
        let has_changed = match outcome {
            Ok((info, release)) => {
                if was_known && !was_up {
                    tracing::info!(peer = info.name, address = %self.address, "a peer is back");
                }
                if release == Release::Old && health.release != release {
                    tracing::warn!(peer = info.name, address = %self.address, cause = OLD_PEER, "sharing no blocks");
                }
                let has_changed = !was_up || health.info.as_deref() != Some(&info);
                (health.info, health.failure, health.release) = (Some(Arc::new(info)), None, release);
                health.heard = Some(Instant::now());
                self.backoff.lock().reset();
                has_changed
            }
            Err(cause) => {
                if was_up || (!was_known && health.failure.as_ref() != Some(&cause)) {
                    tracing::warn!(address = %self.address, cause, "skipping a peer until it answers");
                }
                let due = Instant::now() + self.backoff.lock().next_pause();
                health.next_heartbeat = Some(health.next_heartbeat.map_or(due, |sooner| sooner.min(due)));
                health.failure = Some(cause);
                was_up
            }
        };
        drop(health);
        if has_changed {
            self.local.note_change();
        }
    }

    /// Completes only when the peer is found to be down.
    async fn until_down(self: &Arc<Self>) -> PeerError {
        loop {
            tokio::time::sleep(QUIET).await;
            // All who wait for this peer share one heartbeat, which goes on if the one who began it hangs up.
            let peer = self.clone();
            let heartbeat = tokio::spawn(async move {
                if peer.check_up().is_ok() {
                    let _lock = peer.heartbeat.lock().await;
                    let is_quiet = peer.health.lock().heard.is_none_or(|heard| heard.elapsed() >= QUIET);
                    if is_quiet && peer.check_up().is_ok() {
                        peer.exchange_info().await;
                    }
                }
            });
            let _ = heartbeat.await;
            if let Err(error) = self.check_up() {
                return error;
            }
        }
    }

    async fn while_alive<T>(
        self: &Arc<Self>,
        timeout: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, PeerError> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            until_down = async { tokio::time::timeout(timeout, self.until_down()).await } => {
                Err(until_down.unwrap_or_else(|_| PeerError::Broken(format!("no progress within {timeout:?}"))))
            }
        }
    }

    fn addressed(&self, mut request: Request<CallBody>) -> Result<Request<CallBody>, PeerError> {
        *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse().map_err(broken)?;
        Ok(request)
    }

    /// Gives the peer's reply whatever its status. `timeout` bounds the wait for its head, and for each piece after.
    async fn send(
        self: &Arc<Self>,
        mut request: Request<CallBody>,
        release: Release,
        timeout: Duration,
    ) -> Result<Reply, PeerError> {
        self.check_up()?;
        if release == Release::Current && self.health.lock().release == Release::Old {
            return Err(PeerError::Broken(OLD_PEER.to_owned()));
        }
        trace::pass_on(request.headers_mut());
        let is_read = matches!(request.uri().path(), route::READ | route::DESCRIBE | route::BUNDLE);
        let call = if is_read { "read" } else { "other" };
        let began = Instant::now();
        let (client, permit) = self.clients(release).pick();
        let sent = self.while_alive(timeout, client.request(self.addressed(request)?)).await;
        let reply = sent.and_then(|sent| sent.map_err(|error| self.note_failed_call(&error)));
        let status = reply.as_ref().map(Response::status);
        metrics::PEER_REQUESTS.with_label_values(&[status.as_ref().map_or("none", StatusCode::as_str)]).inc();
        metrics::PEER_SECONDS.with_label_values(&[call]).observe(began.elapsed());
        let reply = reply?;
        let mut health = self.health.lock();
        health.heard = Some(Instant::now());
        if reply.headers().number(INFO_STAMP) != health.info.as_ref().map(|info| info.stamp()) {
            health.next_heartbeat = health.heard;
        }
        Ok(reply.map(|body| self.clone().watched(body, timeout, permit)))
    }

    fn note_failed_call(&self, error: &hyper_util::client::legacy::Error) -> PeerError {
        let cause = cause_of(error);
        // A lack of descriptors here says nothing about the peer.
        if descriptors::note_if_short(error) {
            return PeerError::Broken(cause);
        }
        if error.is_connect() {
            self.note(Err(cause.clone()));
            return PeerError::Down(cause);
        }
        self.heartbeat_soon();
        PeerError::Broken(cause)
    }

    fn watched(self: Arc<Self>, body: Incoming, timeout: Duration, permit: BufferPermit) -> ByteStream {
        let pieces =
            stream::try_unfold((self, body.into_data_stream(), permit), move |(peer, mut body, permit)| async move {
                let Some(piece) = peer.while_alive(timeout, body.next()).await? else { return Ok::<_, S3Error>(None) };
                let piece = piece.map_err(|error| PeerError::Broken(cause_of(&error)))?;
                metrics::PEER_RECEIVED_BYTES.inc_by(piece.len() as u64);
                Ok(Some((piece, (peer, body, permit))))
            });
        pieces.boxed()
    }

    /// Sends a message, and succeeds on a 2xx.
    pub async fn post(
        self: &Arc<Self>,
        route: &str,
        message: &impl Serialize,
        timeout: Duration,
    ) -> Result<Reply, PeerError> {
        succeeded(self.send(json_request(route, message)?, Release::Current, timeout).await?).await
    }

    /// The same where the answer is a message too.
    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        route: &str,
        message: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, PeerError> {
        parse(self.post(route, message, timeout).await?).await
    }

    /// The same, and in the clear if the peer is old. Neither message may hold an object's bytes or a credential.
    pub async fn call_any_release<T: DeserializeOwned>(
        self: &Arc<Self>,
        route: &str,
        message: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, PeerError> {
        let release = self.health.lock().release;
        parse(succeeded(self.send(json_request(route, message)?, release, timeout).await?).await?).await
    }

    /// The message goes in a header, and `timeout` covers the sending of the whole body.
    pub async fn call_with_body<T: DeserializeOwned>(
        self: &Arc<Self>,
        route: &str,
        message: &impl Serialize,
        body: ByteStream,
        timeout: Duration,
    ) -> Result<T, PeerError> {
        let message = serde_json::to_string(message).map_err(broken)?;
        let request = Request::builder().method(Method::POST).uri(route).header(MESSAGE, &*encode_component(&message));
        let request = request.body(StreamBody::new(body.map_ok(Frame::data)).boxed_unsync()).map_err(broken)?;
        parse(succeeded(self.send(request, Release::Current, timeout).await?).await?).await
    }
}

/// Sends one message to many peers, and gives their answers in the same order.
pub async fn call_each<T: DeserializeOwned>(
    peers: &[Arc<Peer>],
    route: &str,
    message: &(impl Serialize + Sync),
    timeout: Duration,
) -> Vec<Result<T, PeerError>> {
    let calls: Vec<_> = peers.iter().map(|peer| peer.call(route, message, timeout)).collect();
    stream::iter(calls).buffered(MAX_CALLS_AT_ONCE).collect().await
}

fn json_request(route: &str, message: &impl Serialize) -> Result<Request<CallBody>, PeerError> {
    let body = Full::from(serde_json::to_vec(message).map_err(broken)?).map_err(|never| match never {});
    Request::builder().method(Method::POST).uri(route).body(body.boxed_unsync()).map_err(broken)
}

async fn succeeded(reply: Reply) -> Result<Reply, PeerError> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let document = collect(reply.into_body(), MAX_MESSAGE_BYTES).await.unwrap_or_default();
    Err(PeerError::Refused(status, xml::error_message(&document)))
}

async fn parse<T: DeserializeOwned>(reply: Reply) -> Result<T, PeerError> {
    serde_json::from_slice(&collect(reply.into_body(), MAX_MESSAGE_BYTES).await.map_err(broken)?).map_err(broken)
}

fn broken(error: impl ToString) -> PeerError {
    PeerError::Broken(error.to_string())
}

fn cause_of(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}

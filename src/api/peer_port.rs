//! The peer port. Only a connection that has proved the cluster's secret gets as far as HTTP.
//!
//! One that has neither TLS nor checksums is an old peer's. It is answered only where no data and no credential passes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;

use crate::api::Proxy;
use crate::api::status::Status;
use crate::cluster::node_info::INFO_STAMP;
use crate::cluster::rpc::{Received, json, route};
use crate::cluster::{Binding, Mode, PeerSettings, Release};
use crate::fetch::Sources;
use crate::metadata::invalidation::Invalidation;
use crate::net::checksummed::Checksummed;
use crate::net::transport::Transport;
use crate::net::{Body, Connection, Handler, error_response, receive};
use crate::s3::{ByteStream, HeadersExt, S3Error};
use crate::staging::migrate::block_push::BlockPush;
use crate::staging::store::DiskCall;
use crate::telemetry::{metrics, trace};
use crate::warm::everywhere::copy_for_peer;
use crate::warm::evict::evict_here;
use crate::warm::load::FreeSpace;

pub struct PeerPort {
    pub proxy: Arc<Proxy>,
    pub peer_settings: Arc<PeerSettings>,
}

impl Handler for PeerPort {
    const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

    async fn admit(&self, transport: Transport) -> Option<Transport> {
        let PeerSettings { secret, mode, .. } = &*self.peer_settings;
        let proved = async {
            match transport {
                Transport::Plain(mut stream) => {
                    let binding = Binding::plain(*mode, stream.peer_addr()?.ip(), stream.local_addr()?);
                    Ok(match secret.answer(&mut stream, &binding).await? {
                        Release::Current => Transport::Checksummed(Box::new(Checksummed::new(stream))),
                        Release::Old => Transport::Plain(stream),
                    })
                }
                Transport::Tls(mut stream) if *mode == Mode::Certificates => {
                    let binding = Binding::tls(stream.get_ref().1)?;
                    secret.answer(&mut stream, &binding).await.map(|_| Transport::Tls(stream))
                }
                // The TLS handshake has shown that the caller holds the cluster's key.
                keyed => Ok(keyed),
            }
        };
        let refused = |error: &std::io::Error| {
            metrics::PEER_STRANGERS.inc();
            tracing::debug!(%error, "closing a connection to the peer port");
        };
        proved.await.inspect_err(refused).ok()
    }

    async fn handle(&self, request: Request<Incoming>, connection: &Arc<Connection>) -> Response<Body> {
        let (head, body) = request.into_parts();
        trace::begin(&head.headers);
        if head.headers.contains_key(trace::REQUEST_ID) {
            tracing::debug!(route = head.uri.path(), "working for a peer");
        }
        if Received::is_all_message(&head.headers) {
            connection.activity.expect_whole_body();
        }
        let is_read = matches!(head.uri.path(), route::READ | route::DESCRIBE | route::BUNDLE);
        let is_protected = connection.is_tls || connection.is_checksummed.load(Relaxed);
        let release = if is_protected { Release::Current } else { Release::Old };
        let answered = match self.answer(head, receive(body, connection), release).await {
            Ok(response) if is_read => connection.admit(response),
            other => other,
        };
        let mut response = answered.unwrap_or_else(|error| error_response(&error, |element| element));
        // Or the caller's next call could take this connection just as it is closed.
        if connection.has_unread_body.load(Relaxed) {
            response.headers_mut().set(header::CONNECTION, "close");
        }
        response.headers_mut().insert(INFO_STAMP, self.proxy.sources.cluster.info().stamp().into());
        response
    }
}

fn is_for_any_release(route: &str, call: &Received) -> bool {
    match route {
        route::DISK => call.message().is_ok_and(|call: DiskCall| call.is_for_any_release()),
        route => matches!(route, route::HEARTBEAT | route::INVALIDATE),
    }
}

impl PeerPort {
    async fn answer(
        &self,
        head: http::request::Parts,
        body: ByteStream,
        release: Release,
    ) -> Result<Response<Body>, S3Error> {
        let Proxy { sources, origins, staging, .. } = &*self.proxy;
        let Sources { cluster, cache, metadata, .. } = &**sources;
        let call = Received::read(&head.headers, body).await?;
        if release == Release::Old && !is_for_any_release(head.uri.path(), &call) {
            return Err(S3Error::unavailable("This node runs a newer release; upgrade the one that calls it."));
        }
        match head.uri.path() {
            route::HEARTBEAT => json(&cluster.answer_heartbeat(&call.message()?, release)),
            route::READ => sources.read_for_peer(origins, call.message()?).await,
            route::DESCRIBE => sources.describe_for_peer(origins, call.message()?).await,
            route::BUNDLE => sources.answer_bundle(origins, call.message()?),
            route::CLAIM_PAGE => json(&metadata.sweeps.claim(&call.message()?).await),
            route::REPORT_PAGE => json(&metadata.sweeps.report(call.message()?)),
            route::CLOCK => json(&metadata.read_clock(cluster.info().instance)),
            route::CONFIRM => json(&metadata.confirm_listed(cluster.info().instance, &call.message()?)),
            route::LOAD => json(&sources.load_for_peer(origins, call.message()?).await?),
            route::COPY => json(&copy_for_peer(sources, origins, call.message()?).await?),
            route::FIND_PAGE => json(&metadata.listings.answer_peer(call.message()?).await),
            route::HAND_IN_PAGE => json(&metadata.listings.take_from_peer(call.message()?)),
            route::VACANCIES => json(&self.proxy.prefetcher.answer_peer(call.message()?).await),
            route::INVALIDATE => {
                let invalidation: Invalidation = call.message()?;
                staging.note_changes(|| invalidation.changes());
                json(&metadata.invalidate(&invalidation))
            }
            route::FREE_SPACE => json(&cache.space_for(&call.message::<FreeSpace>()?.prefix)),
            route::EVICT => json(&evict_here(sources, &call.message()?).await?),
            route::STATUS => json(&Status::of(&self.proxy)),
            route::SAVE_PINS => {
                let saved = cache.save_pins().await;
                json(&saved.map_err(|error| S3Error::internal(format!("The pins cannot be saved: {error}.")))?)
            }
            route::DISK => staging.answer_peer(call.message()?, call.data).await,
            route::UPLOADS => json(&staging.find_uploads_for_peer(&call.message()?).await?),
            route::UNNOTED => json(&sources.access.record_for_peer(&call.message()?).await),
            route::SPOOL => staging.write_cache.parts.answer_peer(call.message()?),
            route::OFFER_BLOCK => json(&call.message::<BlockPush>()?.is_wanted(cache, origins).await?),
            route::PUSH_BLOCK => json(&call.message::<BlockPush>()?.accept(cache, origins, call.data).await?),
            _ => Err(S3Error::new(StatusCode::NOT_IMPLEMENTED, "NotImplemented", "This node has no such route.")),
        }
    }
}

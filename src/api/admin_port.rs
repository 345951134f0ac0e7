//! The admin port.

use std::sync::Arc;

use futures_util::stream;
use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;

use crate::api::authority::Authority;
use crate::api::reply::{json_lines, text};
use crate::api::status::{self, ClusterStatus, Status};
use crate::api::{Proxy, prefix};
use crate::net::{Body, Connection, Handler, memory_budget, receive};
use crate::s3::{HeadersExt, S3Error};
use crate::telemetry::metrics;

pub struct Admin {
    pub s3_closing: CancellationToken,
    pub proxy: Arc<Proxy>,
}

impl Admin {
    /// Anyone may ask, so it names no bucket. A probe that failed for this would take the node from its jobs.
    fn readiness(&self) -> &'static str {
        match self.proxy.sources.access.failing_rules().is_empty() {
            true => "ready\n",
            false => "ready, but access notes cannot be written, which holds archiving back; see `nearside status`\n",
        }
    }

    async fn guarded(
        &self,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> Result<Response<Body>, S3Error> {
        let (head, body) = request.into_parts();
        let (proxy, authority) = (&self.proxy, Authority::of(&head, connection, &self.proxy.sources.cluster).await);
        let shown = |status: Status| if authority == Authority::Operator { status } else { status.without_names() };
        Ok(match (&head.method, head.uri.path()) {
            _ if authority == Authority::Stranger => {
                text(StatusCode::FORBIDDEN, "this route needs loopback, or the cluster's secret (--secret-file)\n")
            }
            (&Method::POST, "/warm") => prefix::warm_by_admin(proxy, head, None).await?,
            (&Method::POST, "/warm-list") => {
                prefix::warm_by_admin(proxy, head, Some(receive(body, connection))).await?
            }
            (&Method::POST, "/evict") => prefix::evict(proxy, head, authority).await?,
            (&Method::POST, "/flush") => prefix::flush(proxy, head, authority).await?,
            (&Method::GET, "/status") => json_lines(stream::iter([shown(Status::of(proxy))])),
            (&Method::GET, "/status/cluster") => {
                let ClusterStatus { nodes, missing } = ClusterStatus::of(proxy).await;
                json_lines(stream::iter([ClusterStatus { nodes: nodes.into_iter().map(shown).collect(), missing }]))
            }
            _ => text(StatusCode::NOT_FOUND, "no such route; this is nearside's admin port\n"),
        })
    }
}

impl Handler for Admin {
    const NEEDS_NO_FILES: bool = true;

    async fn handle(&self, request: Request<Incoming>, connection: &Arc<Connection>) -> Response<Body> {
        match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/healthz") => text(StatusCode::OK, "ok\n"),
            (&Method::GET | &Method::HEAD, "/readyz") => match self.s3_closing.is_cancelled() {
                false => text(StatusCode::OK, self.readiness()),
                true => text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
            },
            (&Method::GET | &Method::HEAD, "/metrics") => {
                status::refresh_gauges(&self.proxy);
                metrics::CLIENT_MEMORY_BYTES.set(memory_budget::taken() as i64);
                metrics::CLIENT_MEMORY_LIMIT_BYTES.set(memory_budget::size() as i64);
                let mut response = text(StatusCode::OK, metrics::render());
                response.headers_mut().set(header::CONTENT_TYPE, metrics::CONTENT_TYPE);
                response
            }
            #[cfg(feature = "testing")]
            (&Method::POST, path) if path.starts_with("/testing/") && connection.is_loopback => {
                match request.uri().query().and_then(|query| query.strip_prefix("value=")?.parse().ok()) {
                    Some(value) => crate::faults::set(&path["/testing/".len()..], value),
                    None => return text(StatusCode::BAD_REQUEST, "?value=N is needed\n"),
                }
                text(StatusCode::OK, "ok\n")
            }
            #[cfg(feature = "testing")]
            (&Method::GET, path) if path.starts_with("/testing/told/") && connection.is_loopback => {
                let is_told = self.proxy.sources.metadata.has_told(&path["/testing/told/".len()..]);
                text(StatusCode::OK, if is_told { "yes" } else { "no" })
            }
            _ => self.guarded(request, connection).await.unwrap_or_else(refusal),
        }
    }
}

fn refusal(error: S3Error) -> Response<Body> {
    text(error.status, format!("{}\n", error.message))
}

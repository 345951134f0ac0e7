//! The ports of an interim node. Requests that only the real node can answer rightly wait for it.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::api::admin_port::Admin;
use crate::api::reply::text;
use crate::api::{Proxy, control};
use crate::config::{Rule, Rules};
use crate::metadata::change::Change;
use crate::net::shortcut::Shortcut;
use crate::net::{Body, Connection, Handler, error_reply};
use crate::s3::{HeadersExt, S3Error, Target, bucket_in_host};
use crate::staging::store::UploadId;
use crate::telemetry::metrics::{self, Counted};
use crate::telemetry::trace;

/// Longer than the old process may take over its last requests, and below the minute after which clients give up.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);

/// What the interim node's S3 port knows of the real node.
pub struct Interim {
    pub(super) rules: Rules,
    /// Takes the writes through the interim node.
    pub(super) changes: mpsc::Sender<Change>,
    pub(super) real: watch::Receiver<Option<Arc<Proxy>>>,
}

impl Interim {
    fn must_wait(&self, method: &Method, target: &Target) -> bool {
        // Other processes' validations must be ended by a write under `max_age`, and the interim node has no peers.
        let is_write = !matches!(*method, Method::GET | Method::HEAD);
        let matters = |rule: &Rule| {
            rule.stage.is_some() || (is_write && !(rule.max_age.0.is_zero() && rule.list_max_age.0.is_zero()))
        };
        let is_in_bucket = |rule: &&Rule| rule.bucket_prefix().is_some_and(|prefix| prefix.bucket == target.bucket);
        !target.bucket.is_empty()
            && (target.query.has(control::PARAMETER)
                || target.query.get("uploadId").is_some_and(UploadId::is_ours)
                || matters(self.rules.for_object(&target.bucket, &target.key))
                || (target.key.is_empty() && self.rules.iter().filter(is_in_bucket).any(matters)))
    }

    async fn await_real(&self) -> Option<Arc<Proxy>> {
        let (mut real, _counted) = (self.real.clone(), Counted::new(&metrics::AWAITING_TAKE_OVER));
        timeout(WAIT_TIMEOUT, real.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }
}

pub struct InterimProxy(pub Interim, pub Arc<Proxy>);

impl Handler for InterimProxy {
    const IS_COUNTED: bool = true;

    /// Its connections outlast the take-over.
    fn shortcut(&self, input: &[u8], connection: &Connection) -> Option<Shortcut> {
        self.0.real.borrow().as_ref()?.shortcut(input, connection)
    }

    async fn handle(&self, request: Request<Incoming>, connection: &Arc<Connection>) -> Response<Body> {
        let Self(interim, own) = self;
        let (uri, host) = (request.uri(), request.headers().text(header::HOST));
        let host_bucket = host.and_then(|host| bucket_in_host(host, &own.domains));
        let target = Target::parse(host_bucket, uri.path(), uri.query().unwrap_or_default());
        let proxy = match target.is_ok_and(|target| interim.must_wait(request.method(), &target)) {
            true => interim.await_real().await,
            false => Some(interim.real.borrow().as_ref().unwrap_or(own).clone()),
        };
        let Some(proxy) = proxy else {
            trace::begin(request.headers());
            let error = S3Error::unavailable("This node's old process has not handed over yet; try again.");
            return error_reply::closing(&error);
        };
        proxy.handle(request, connection).await
    }
}

/// An interim node holds no pending writes, so its word on a flush or on the node's status would be wrong.
pub struct InterimAdmin(pub Admin);

impl Handler for InterimAdmin {
    const NEEDS_NO_FILES: bool = true;

    async fn handle(&self, request: Request<Incoming>, connection: &Arc<Connection>) -> Response<Body> {
        match request.uri().path() {
            "/healthz" | "/readyz" | "/metrics" => self.0.handle(request, connection).await,
            _ => text(StatusCode::SERVICE_UNAVAILABLE, "the old process has not handed over yet; try again\n"),
        }
    }
}

//! The S3 port: finds out what a request addresses and who sent it, and hands it to its flow.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;

use crate::api::observe::{RequestObserver, note_wait};
use crate::api::{Proxy, access_log, batch, control, hand_in, hit, sts};
use crate::auth::S3Request;
use crate::net::shortcut::Shortcut;
use crate::net::{Body, Connection, Handler, error_response, receive};
use crate::origin::is_own_via;
use crate::s3::{HeadersExt, Operation, S3Error, Target, bucket_in_host, headers, xml};
use crate::staging::multipart::list_uploads;
use crate::staging::route::is_about_staged_upload;
use crate::telemetry::trace;

impl Handler for Proxy {
    const IS_COUNTED: bool = true;

    fn shortcut(&self, input: &[u8], connection: &Connection) -> Option<Shortcut> {
        hit::answer(self, input, connection)
    }

    async fn handle(&self, request: Request<Incoming>, connection: &Arc<Connection>) -> Response<Body> {
        let mut observer = RequestObserver::begin(&request, connection);
        let method = request.method().clone();
        let has_body = connection.has_unread_body.load(Relaxed);
        if !has_body && headers::lists(request.headers(), header::EXPECT, "100-continue") {
            connection.owes_continue.store(true, Relaxed);
        }
        let mut response = self.route(request, connection, &mut observer).await.unwrap_or_else(|error| {
            observer.note_error(error.code);
            tracing::debug!(%error, "refusing a request");
            let mut response = error_response(&error, |element| format!("{}{element}", xml::DECLARATION));
            if matches!(method, Method::GET | Method::HEAD) {
                response.headers_mut().insert(headers::CACHE_SOURCE, HeaderValue::from_static("bypass"));
            }
            response
        });
        if connection.has_unread_body.load(Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        observer.end(response)
    }
}

impl Proxy {
    async fn route(
        &self,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
        observer: &mut RequestObserver,
    ) -> Result<Response<Body>, S3Error> {
        let (head, body) = request.into_parts();
        if is_own_via(&head.headers) {
            return Err(S3Error::new(
                StatusCode::LOOP_DETECTED,
                "LoopDetected",
                "The configured origin leads back to this nearside itself.",
            ));
        }
        let host_bucket = head.headers.text(header::HOST).and_then(|host| bucket_in_host(host, &self.domains));
        let target = Target::parse(host_bucket, head.uri.path(), head.uri.query().unwrap_or_default())?;
        target.check_lengths()?;
        observer.note_target(&target, &self.sources.rules.load());
        if target.bucket.is_empty() && target.query.get(control::PARAMETER) == Some(hand_in::CALL) {
            return Box::pin(hand_in::over_tcp(self, connection, body)).await;
        }
        if target.bucket.is_empty() && (head.method == Method::POST || target.query.has("Action")) {
            return Ok(Box::pin(sts::relay(self, head, target, body, connection)).await);
        }
        let call = S3Request::authenticate(&self.keyring, head, target).await?;
        observer.note_call(&call);
        let origin = self.origins.for_bucket(&call.target.bucket)?;
        if call.target.query.has(control::PARAMETER) {
            if call.target.query.get(control::PARAMETER) == Some(crate::s3::batch::CALL) {
                return Box::pin(batch::serve(self, origin, call, receive(body, connection), connection)).await;
            }
            return Box::pin(control::serve(self, origin, &call)).await;
        }
        if matches!(call.operation, Operation::DeleteObjects | Operation::CompleteMultipartUpload) {
            connection.activity.expect_whole_body();
        }
        match call.method {
            Method::GET if is_about_staged_upload(&call) => {
                connection.admit(Box::pin(self.writer.serve(origin, call, receive(body, connection))).await?)
            }
            Method::GET if list_uploads::is_served(&self.staging, &call) => {
                connection.admit(Box::pin(list_uploads::serve(&self.staging, origin, &call)).await?.map(Body::from))
            }
            Method::GET | Method::HEAD => {
                let response = self.prefetcher.follow(origin, &call, pin!(self.reader.serve(origin, &call))).await?;
                note_wait(&call.target, &self.sources.rules, &response);
                let is_hit = response.headers().get(headers::CACHE_SOURCE).is_some_and(|source| source == "hit");
                let is_quick = is_hit && !trace::has_asked_origin() && !access_log::is_on();
                connection.hits.store(if is_quick { connection.hits.load(Relaxed) + 1 } else { 0 }, Relaxed);
                if call.method == Method::GET { connection.admit(response) } else { Ok(response) }
            }
            Method::PUT | Method::POST | Method::DELETE | Method::OPTIONS | Method::PATCH => {
                let rules = self.sources.rules.load_full();
                let _writing = Box::pin(self.sources.metadata.begin_write(&rules, &call.target)).await;
                Box::pin(self.writer.serve(origin, call, receive(body, connection))).await
            }
            _ => Err(S3Error::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", "S3 has no such method.")),
        }
    }
}

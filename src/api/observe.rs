//! What is done for every request on the S3 port: its id, its metrics and its line in the access log.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::{HeaderValue, Request, Response, StatusCode, header};

use crate::api::access_log::{self, Entry};
use crate::api::status::folders::{MISSES, WAITING_HITS};
use crate::auth::S3Request;
use crate::config::Rules;
use crate::live::Live;
use crate::net::{Body, Connection};
use crate::s3::{HeadersExt, Operation, Target, headers};
use crate::telemetry::metrics::atomics::{StripedCounter, StripedHistogram};
use crate::telemetry::metrics::rule::SOURCES;
use crate::telemetry::metrics::{self, METHODS};
use crate::telemetry::trace::{self, RequestId};

/// Series by method and status, each looked up on first use.
static ANSWERED: [[OnceLock<Arc<StripedCounter>>; 1000]; METHODS.len()] =
    [const { [const { OnceLock::new() }; 1000] }; METHODS.len()];
/// Likewise by method and source. The last source is for what is no read of an object.
static WAITS: [[OnceLock<Arc<StripedHistogram>>; SOURCES.len() + 1]; METHODS.len()] =
    [const { [const { OnceLock::new() }; SOURCES.len() + 1] }; METHODS.len()];

pub struct RequestObserver {
    id: RequestId,
    began: Instant,
    method: usize,
    /// The length of a PUT of an object or a part.
    written_bytes: Option<u64>,
    /// Dropping it writes the line, so a request whose client hangs up is logged too.
    entry: Option<Box<Entry>>,
}

/// Counts a read that has waited for the origin under its folders, for `status`.
pub fn note_wait(object: &Target, rules: &Live<Rules>, response: &Response<Body>) {
    let folders = match response.headers().get(headers::CACHE_SOURCE).map(HeaderValue::as_bytes) {
        _ if object.key.is_empty() => return,
        Some(b"hit" | b"peer") if trace::has_asked_origin() => &WAITING_HITS,
        Some(b"miss") if response.status().is_success() => &MISSES,
        _ => return,
    };
    folders.count(&rules.load().for_object(&object.bucket, &object.key).prefix, object);
}

/// `method` and `source` are places in `METHODS` and `SOURCES`.
pub fn count_reply(method: usize, status: StatusCode, source: Option<usize>, waited: Duration) {
    ANSWERED[method][usize::from(status.as_u16())]
        .get_or_init(|| metrics::REQUESTS.with_label_values(&[METHODS[method], status.as_str()]))
        .inc();
    let labels = || [METHODS[method], source.map_or("none", |source| SOURCES[source])];
    WAITS[method][source.unwrap_or(SOURCES.len())]
        .get_or_init(|| metrics::REQUEST_SECONDS.with_label_values(&labels()))
        .observe(waited);
}

impl RequestObserver {
    pub fn begin<B>(request: &Request<B>, connection: &Connection) -> Self {
        let (id, began) = (trace::begin(request.headers()), Instant::now());
        let entry = access_log::is_on().then(|| Entry::new(id, began, request, connection));
        Self { id, began, method: metrics::method_index(request.method()), written_bytes: None, entry }
    }

    /// For one object of a batch, which counts and is logged as a GET with the batch's id.
    pub fn within_batch(call: &S3Request, connection: &Connection) -> Self {
        let (id, began) = (trace::id().unwrap_or_else(|| trace::begin(&call.headers)), Instant::now());
        let entry = access_log::is_on().then(|| {
            let mut request = Request::new(());
            *request.headers_mut() = call.headers.clone();
            Entry::new(id, began, &request, connection)
        });
        Self { id, began, method: metrics::method_index(&call.method), written_bytes: None, entry }
    }

    pub fn note_target(&mut self, target: &Target, rules: &Rules) {
        let meters = rules.for_object(&target.bucket, &target.key).meters();
        trace::set_rule(meters);
        if let Some(entry) = &mut self.entry {
            entry.note_target(target, &meters.label);
        }
    }

    pub fn note_call(&mut self, call: &S3Request) {
        if matches!(call.operation, Operation::PutObject | Operation::CopyObject | Operation::UploadPart) {
            let length = call.headers.number(headers::DECODED_LENGTH).or(call.headers.number(header::CONTENT_LENGTH));
            self.written_bytes = Some(length.unwrap_or(0));
        }
        if let Some(entry) = &mut self.entry {
            entry.access_key = call.identity.as_ref().map(|identity| identity.credentials.access_key.clone());
            entry.received_bytes = self.written_bytes;
        }
    }

    pub fn note_error(&mut self, code: &'static str) {
        if let Some(entry) = &mut self.entry {
            entry.error = Some(code);
        }
    }

    /// To be called when the reply's head and first bytes are ready.
    pub fn end(self, mut response: Response<Body>) -> Response<Body> {
        let (status, waited) = (response.status(), self.began.elapsed());
        let marked = response.headers().get(headers::CACHE_SOURCE);
        let index = marked.and_then(|marked| SOURCES.iter().position(|source| marked == source));
        let source = index.map(|index| SOURCES[index]);
        count_reply(self.method, status, index, waited);
        if matches!(source, Some("hit" | "peer")) && !trace::has_asked_origin() {
            metrics::ORIGIN_REQUESTS_SAVED.inc();
        }
        if let Some(bytes) = self.written_bytes.filter(|_| status.is_success()) {
            trace::rule().writes.inc();
            trace::rule().write_bytes.inc_by(bytes);
        }
        // A reply of the node's own, such as a hit, names the request once.
        let is_named = response.headers().contains_key(headers::REQUEST_ID);
        let name = if is_named { trace::REQUEST_ID } else { headers::REQUEST_ID };
        response.headers_mut().insert(name, self.id.header_value());
        match self.entry {
            Some(entry) => entry.follow(response, source, waited),
            None => response,
        }
    }
}

//! `POST /BUCKET?x-nearside=read`: many GETs in one request. Each goes the way of a GET that came alone.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, stream};
use http::{HeaderName, Method, Response, header};

use crate::api::Proxy;
use crate::api::observe::{RequestObserver, note_wait};
use crate::auth::{S3Request, Upload};
use crate::cache::ObjectId;
use crate::fetch::bundle::{Bundler, Running};
use crate::fetch::fill_slot::FillSlot;
use crate::net::frames::{self, Charge, Frame};
use crate::net::{Body, Connection, error_response};
use crate::origin::Origin;
use crate::read::Reader;
use crate::read::prefix_prefetch::PrefixPrefetcher;
use crate::s3::batch::{self, Batch, ObjectHead, Wanted};
use crate::s3::loan::date_and_version_id;
use crate::s3::{ByteStream, HeadersExt, S3Error, check_length, collect, headers, parse_content_range, xml};
use crate::telemetry::metrics::rule::RuleMeters;
use crate::telemetry::trace;

/// So many objects are under way, or ready and waiting for their turn.
const MAX_STARTED: usize = 256;
/// A frame states its length first, so a reply that has none is read whole.
const MAX_UNSIZED_BYTES: usize = 64 << 10;

struct Reads {
    reader: Reader,
    prefetcher: Arc<PrefixPrefetcher>,
    origin: Arc<Origin>,
    /// With only the headers that go for every object.
    call: S3Request,
    connection: Arc<Connection>,
}

pub async fn serve(
    proxy: &Proxy,
    origin: &Arc<Origin>,
    mut call: S3Request,
    body: ByteStream,
    connection: &Arc<Connection>,
) -> Result<Response<Body>, S3Error> {
    if call.method != Method::POST || call.target.bucket.is_empty() || !call.target.key.is_empty() {
        return Err(S3Error::bad_request("InvalidRequest", "An x-nearside call is a POST on a bucket."));
    }
    let upload = Upload::new(&call, body)?;
    // Else whoever saw the request could send it again with other keys.
    if call.identity.is_none() || upload.sha256.is_none() || !call.has_signed(&headers::CONTENT_SHA256) {
        return Err(S3Error::forbidden("AccessDenied", "A batch must be signed, with the SHA-256 of its body."));
    }
    check_length(upload.length, batch::MAX_BODY_BYTES)?;
    connection.activity.expect_whole_body();
    let Batch { objects } = Batch::parse(&collect(upload.body, batch::MAX_BODY_BYTES).await?)?;
    call.headers = headers::filtered(&call.headers, goes_for_every_object);
    let reads = Arc::new(Reads {
        reader: Reader { sources: proxy.sources.clone(), staging: proxy.staging.clone(), lends: false },
        prefetcher: proxy.prefetcher.clone(),
        origin: origin.clone(),
        call,
        connection: connection.clone(),
    });
    let mut response = Response::new(frames::join(reads.in_order(objects)));
    response.headers_mut().set(header::CONTENT_TYPE, batch::CONTENT_TYPE);
    response.headers_mut().insert(batch::NODE, proxy.sources.cluster.info().instance.into());
    connection.admit(response)
}

fn goes_for_every_object(name: &HeaderName) -> bool {
    matches!(*name, header::CACHE_CONTROL | header::VIA)
        || headers::bears_on_permission(name)
        || name.as_str().starts_with("x-amz-server-side-encryption-customer-")
}

impl Reads {
    fn in_order(self: Arc<Self>, objects: Vec<Wanted>) -> impl Stream<Item = Result<Frame, S3Error>> + Send {
        let bundler = Arc::<Bundler>::default();
        stream::unfold((objects.into_iter(), VecDeque::new()), move |(mut waiting, mut started)| {
            // Many at a time, so that their calls to peers go together.
            if started.len() <= MAX_STARTED / 2 && waiting.len() > 0 {
                let _starting = bundler.enter();
                // Without memory to spare the objects go one by one, within what the reply has reserved.
                while started.len() < MAX_STARTED
                    && let Some(charge) = Charge::try_take().or_else(|| started.is_empty().then(Charge::default))
                    && let Some(wanted) = waiting.next()
                {
                    let read = self.clone().frame(wanted, charge, bundler.enter());
                    started.push_back(frames::start(bundler.scope(read)));
                }
            }
            async move {
                let ready = started.pop_front()?.await;
                // The rest of its body is counted by this task.
                let frame = ready.inspect(|(_, rule)| trace::set_rule(rule)).map(|(frame, _)| frame);
                Some((frame, (waiting, started)))
            }
        })
    }

    async fn frame(
        self: Arc<Self>,
        wanted: Wanted,
        charge: Charge,
        _running: Running,
    ) -> Result<(Frame, &'static RuleMeters), S3Error> {
        let mut call = self.call.clone().into_get(&wanted.target(&self.call.target.bucket));
        wanted.range.iter().for_each(|range| call.headers.set(header::RANGE, range));
        wanted.if_match.iter().for_each(|etag| call.headers.set(header::IF_MATCH, etag));
        let mut observer = RequestObserver::within_batch(&call, &self.connection);
        observer.note_target(&call.target, &self.reader.sources.rules.load());
        observer.note_call(&call);
        let response = self.read(&call).await.unwrap_or_else(|error| {
            observer.note_error(error.code);
            error_response(&error, |element| format!("{}{element}", xml::DECLARATION))
        });
        let (reply, body) = observer.end(response).into_parts();
        let length = body.exact_len().or(reply.headers.number(header::CONTENT_LENGTH)).unwrap_or(0);
        let range = reply.headers.text(header::CONTENT_RANGE).and_then(parse_content_range);
        let (last_modified, version_id) = date_and_version_id(&reply.headers);
        let head = ObjectHead {
            status: reply.status.as_u16(),
            length,
            size: reply.status.is_success().then(|| range.map_or(length, |(_, size)| size)),
            etag: reply.headers.text(header::ETAG),
            last_modified,
            version_id,
            source: reply.headers.text(headers::CACHE_SOURCE),
        };
        Ok((Frame::new(&head, length, body, charge)?, trace::rule()))
    }

    /// The reply has a length.
    async fn read(&self, call: &S3Request) -> Result<Response<Body>, S3Error> {
        let (Self { reader, origin, .. }, sources) = (self, &self.reader.sources);
        call.target.check_lengths()?;
        let _slot = match call.headers.contains_key(header::RANGE) {
            true => None,
            false => FillSlot::take(sources, ObjectId::new(&origin.endpoint, &call.target)).await,
        };
        let response = self.prefetcher.follow(origin, call, pin!(reader.serve(origin, call))).await?;
        note_wait(&call.target, &sources.rules, &response);
        if response.body().exact_len().or(response.headers().number(header::CONTENT_LENGTH)).is_some() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let whole = collect(body.into_bytes(), MAX_UNSIZED_BYTES).await;
        let unsized_reply = |_| S3Error::not_implemented("The origin states no length for this object; GET it alone.");
        Ok(Response::from_parts(head, whole.map_err(unsized_reply)?.into()))
    }
}

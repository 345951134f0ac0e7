//! Follows one call that goes through to the origin, and never holds it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::auth::S3Request;
use crate::cache::ObjectId;
use crate::cache::spool::SpoolWriter;
use crate::origin::{Origin, S3Client, TrafficClass};
use crate::s3::{ByteStream, HeadersExt, MAX_PARTS, PartName, Reply, Target, etag_of_parts, headers, same_etag, xml};
use crate::staging::cache_writes::fill::{Lookout, Receipt, WriteCache};
use crate::staging::cache_writes::parts::{self, PartTry, Source, UploadName};
use crate::telemetry::metrics::{self, Counted};
use crate::telemetry::trace;

/// Of the reply to a Complete, without the spaces that keep it alive.
const MAX_RESULT_BYTES: usize = 64 << 10;
/// The writes that wait to become blocks. Further ones are not cached.
static FILLS: Semaphore = Semaphore::const_new(4096);

#[derive(Clone)]
pub struct CacheWriter {
    cache: Arc<WriteCache>,
    lookout: Lookout,
}

/// A copy of a body that is being sent.
pub struct Tee(Arc<Mutex<Option<SpoolWriter>>>);

impl CacheWriter {
    /// `None` unless the rule wants the call's object cached, and it may be.
    pub fn new(cache: &Arc<WriteCache>, origin: &Arc<Origin>, call: &S3Request) -> Option<Self> {
        let (rules, target) = (cache.precacher.rules.load(), &call.target);
        let rule = rules.for_object(&target.bucket, &target.key);
        let has = |name: &str| call.header_or_parameter(name).is_some();
        let is_wanted = rule.caches_writes()
            && call.identity.is_some()
            && !target.key.is_empty()
            && target.is_plain()
            && !has(headers::COPY_SOURCE.as_str())
            && !has("x-amz-server-side-encryption-customer-algorithm")
            && (cache.precacher.cache.is_encrypted || !headers::uses_kms(&call.headers));
        is_wanted.then(|| {
            let (caller, head) = (S3Client::new(origin, call.signer()), call.head_of(target));
            Self { cache: cache.clone(), lookout: Lookout { caller, head, may_ask_as_node: rule.stage.is_some() } }
        })
    }

    pub fn tee(&self, body: &mut ByteStream, length: u64) -> Tee {
        let spool = Arc::new(Mutex::new(SpoolWriter::new(&self.cache.precacher.cache, length)));
        let (adding, plain) = (spool.clone(), std::mem::replace(body, stream::empty().boxed()));
        *body = plain.inspect_ok(move |piece| adding.lock().iter_mut().for_each(|spool| spool.add(piece))).boxed();
        Tee(spool)
    }

    /// The origin has answered the PUT of the object, or of the part, that `target` names.
    pub fn note_put(&self, target: &Target, tee: Tee, status: StatusCode, reply: &HeaderMap) {
        let spool = tee.0.lock().take().and_then(SpoolWriter::finish);
        let may_store = self.cache.precacher.cache.is_encrypted || !headers::uses_kms(reply);
        let etag = reply.text(header::ETAG).filter(|_| status == StatusCode::OK && may_store);
        let Some((spool, etag)) = spool.zip(etag) else { return };
        if let Some(upload) = self.upload_in(target) {
            if let Some(number) = target.query.get("partNumber").and_then(|number| number.parse().ok()) {
                self.cache.parts.add(upload, PartTry::new(number, etag), spool);
            }
        } else if spool.len > 0 {
            let receipt = Receipt { etag: etag.to_owned(), headers: reply.clone(), took: Duration::ZERO };
            let Self { cache, lookout } = self.clone();
            in_background(async move { cache.fill(&lookout, receipt, vec![Some(Source::Here(spool))]).await });
        }
    }

    /// The same reply to the Complete that was sent to `target` with `document`.
    pub fn note_complete(self, target: &Target, document: Bytes, reply: Reply) -> Reply {
        let Some(upload) = self.upload_in(target).filter(|_| reply.status() == StatusCode::OK) else { return reply };
        let (began, headers) = (Instant::now(), reply.headers().clone());
        // A reply of known length is not read to its end.
        let mut left = headers.number(header::CONTENT_LENGTH).unwrap_or(u64::MAX);
        let mut conclude = Some(move |result: &[u8]| {
            if let Some(etag) = xml::text(result, "ETag").filter(|_| !xml::is_error(result)) {
                in_background(self.fill_parts(upload, document, Receipt { etag, headers, took: began.elapsed() }));
            }
        });
        let mut result = BytesMut::new();
        reply.map(|body| {
            let pieces = body.map(Some).chain(stream::iter([None])).inspect(move |piece| {
                match piece {
                    Some(Ok(piece)) => {
                        left = left.saturating_sub(piece.len() as u64);
                        if !piece.trim_ascii().is_empty() && result.len() < MAX_RESULT_BYTES {
                            result.extend_from_slice(piece);
                        }
                    }
                    Some(Err(_)) => conclude = None,
                    None => left = 0,
                }
                if let Some(conclude) = conclude.take_if(|_| left == 0) {
                    conclude(&result);
                }
            });
            pieces.filter_map(std::future::ready).boxed()
        })
    }

    pub fn note_abort(&self, target: &Target) {
        let Some(upload) = self.upload_in(target) else { return };
        self.cache.parts.take(&upload);
        let peers = self.cache.precacher.cluster.view().pooled_peers();
        in_background(async move { parts::forget_at(&peers, upload).await });
    }

    fn upload_in(&self, target: &Target) -> Option<UploadName> {
        let object = ObjectId::new(&self.lookout.caller.origin.endpoint, &self.lookout.head.target);
        Some(UploadName { object, id: target.query.get("uploadId")?.to_owned() })
    }

    async fn fill_parts(self, upload: UploadName, document: Bytes, receipt: Receipt) {
        let mut sources = self.cache.parts.take(&upload);
        let named = xml::check_bounds(&document, "Part", MAX_PARTS as usize).and_then(|()| PartName::all_in(&document));
        let named = named.unwrap_or_default();
        drop(document);
        // This shows that the origin has joined those very tries, in that order.
        let joined = etag_of_parts(named.iter().map(|part| part.etag.as_str()));
        let is_as_named = joined.is_some_and(|etag| same_etag(&etag, &receipt.etag));
        let named: Vec<_> = named.into_iter().map(|part| PartTry::new(part.number, &part.etag)).collect();
        let mut holders = Vec::new();
        if !named.iter().all(|part| sources.contains_key(part)) {
            holders = parts::find_at(&self.cache.precacher.cluster.view().pooled_peers(), &upload, &mut sources).await;
        }
        let in_order: Vec<_> = named.iter().map(|part| sources.remove(part)).collect();
        drop(sources);
        if is_as_named && in_order.iter().any(Option::is_some) {
            self.cache.fill(&self.lookout, receipt, in_order).await;
        }
        parts::forget_at(&holders, upload).await;
    }
}

fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(slot) = FILLS.try_acquire() {
        let held = (slot, Counted::new(&metrics::FILLS));
        tokio::spawn(trace::carry(async move {
            TrafficClass::Background.scope(work).await;
            drop(held);
        }));
    }
}

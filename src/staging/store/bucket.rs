//! A stage in a bucket near by, which outlives any one node.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderName, Response, header};
use parking_lot::Mutex;
use serde::de::IgnoredAny;

use crate::origin::{ClientError, Origins, Payload, S3Client};
use crate::s3::{
    Algorithm, ByteStream, Hasher, HeadersExt, Prefix, S3Error, Target, collect, encode_path, etag_of_bytes, headers,
    once, same_etag, sigv4, to_base64,
};
use crate::staging::store::bucket_read::{self, is_from_store, md5_in};
use crate::staging::store::error::StageError;
use crate::staging::store::records::{self, Part};
use crate::staging::store::sums::Sums;
use crate::staging::store::{DataStream, Entry, Group, Location, Store, Stored, TRIAL, lifecycle, names};

const EXPIRES: &str = "a lifecycle rule expires or archives the stage's objects, which would lose pending writes";
const VERSIONED: &str = "the stage's bucket keeps versions, and no lifecycle rule expires the noncurrent ones, so it would \
                         keep every byte for ever";
const RULES_HIDDEN: &str = "the stage's lifecycle rules may expire pending writes, and the node may not read them; grant \
                            it s3:GetLifecycleConfiguration";
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct BucketStore {
    name: String,
    client: S3Client,
    root: Prefix,
    /// The bucket has been seen to refuse a wrong trailing checksum, and to take a right one.
    checks_trailers: AtomicBool,
}

impl BucketStore {
    pub fn new(origins: &Origins, prefix: &Prefix) -> anyhow::Result<Arc<Self>> {
        let origin = origins
            .for_bucket(&prefix.bucket)
            .ok()
            .with_context(|| format!("no origin has the stage's bucket {prefix}"))?;
        let slash = if prefix.key.is_empty() || prefix.key.ends_with('/') { "" } else { "/" };
        let root = Prefix { bucket: prefix.bucket.clone(), key: format!("{}{slash}", prefix.key) };
        let client = S3Client { owns_keys: true, ..S3Client::as_node(origin) };
        Ok(Arc::new(Self { name: root.to_string(), client, root, checks_trailers: false.into() }))
    }

    fn target(&self, name: &str) -> Target {
        Target::object(&self.root.bucket, &format!("{}{name}", self.root.key))
    }

    fn failed(&self, error: impl std::fmt::Display) -> StageError {
        StageError::Unavailable(format!("{}: {error}", self.name))
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, ClientError>>) -> Result<T, StageError> {
        tokio::time::timeout(DOCUMENT_TIMEOUT, call)
            .await
            .map_err(|late| self.failed(late))?
            .map_err(|error| self.failed(error))
    }

    async fn put_with_trailer(
        &self,
        name: &str,
        size: u64,
        body: ByteStream,
        crc: impl FnOnce() -> String + Send + 'static,
    ) -> Result<Response<Bytes>, ClientError> {
        let request = S3Client::put_request(&self.target(name)).await?;
        let mut request = request.with_header(header::CONTENT_ENCODING, "aws-chunked");
        let trailer = HeaderName::from_static(Algorithm::Crc32c.header());
        let payload = Payload::with_trailer(&mut request, body, size, trailer, move || Some(crc()));
        self.client.call(&request, payload).await
    }

    async fn put_plain(&self, name: &str, size: u64, body: ByteStream) -> Result<Response<Bytes>, ClientError> {
        let payload = match size {
            // Nothing else would read the body, and so check it.
            0 => Payload::Bytes(collect(body, 0).await?),
            _ => Payload::Stream { body, length: Some(size), sha256: sigv4::UNSIGNED_PAYLOAD.to_owned() },
        };
        self.client.call(&S3Client::put_request(&self.target(name)).await?, payload).await
    }

    /// Some stores refuse trailers, some ignore them, and some store their framing as data.
    async fn try_trailers(&self) -> Result<bool, StageError> {
        let name = Group::random().new_data_name(1);
        let put = |crc: u32| {
            self.put_with_trailer(&name, TRIAL.len() as u64, once(TRIAL), move || to_base64(&crc.to_be_bytes()))
        };
        let right = crc_fast::crc32_iscsi(&TRIAL);
        let is_whole =
            |reply: Response<Bytes>| md5_in(reply.headers()).is_some_and(|it| same_etag(it, &etag_of_bytes(&TRIAL)));
        let checks = put(right).await.is_ok_and(is_whole)
            && put(!right).await.is_err_and(|error| error.status().is_some_and(|status| status == 400));
        self.delete(&name).await.map(|()| checks)
    }

    /// Stores and removes a few bytes, and gives the reply's headers.
    async fn try_put(&self) -> Result<HeaderMap, ClientError> {
        let target = self.target(&Group::random().new_data_name(1));
        let reply = self.client.put(&target, HeaderMap::new(), TRIAL).await?.into_parts().0.headers;
        // By its version, or each probe of a versioned bucket would leave one. That takes a right of its own.
        let version = headers::version_in(&reply).map(|id| target.clone().with("versionId", id));
        if let Some(version) = version
            && self.client.delete(&version).await.is_ok()
            && self.client.head(&target).await?.is_none()
        {
            return Ok(reply);
        }
        self.client.delete(&target).await.map(|()| reply)
    }
}

#[async_trait]
impl Store for BucketStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Location<'_> {
        Location::Bucket
    }

    async fn try_write(&self) -> Result<(), StageError> {
        self.in_time(self.try_put()).await.map(drop)
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError> {
        let reply = self.in_time(self.client.put(&self.target(name), HeaderMap::new(), bytes)).await?;
        let unconfirmed = || self.failed(format!("the reply to the PUT of {name} has no ETag"));
        reply.headers().contains_key(header::ETAG).then_some(()).ok_or_else(unconfirmed)
    }

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError> {
        let get = async {
            match self.client.call(&S3Client::get_request(&self.target(name)).await?, Payload::EMPTY).await {
                // Any other 404 is about the bucket, or comes from something in front of it.
                Err(error) if error.code().as_deref() == Some("NoSuchKey") => Ok(None),
                document => document.map(Some),
            }
        };
        match self.in_time(get).await? {
            Some(page)
                if !is_from_store(page.headers()) && records::decode::<IgnoredAny>(name, page.body()).is_err() =>
            {
                Err(self.failed(format!("the read of {name} was answered by something other than the store")))
            }
            reply => Ok(reply.map(Response::into_body)),
        }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError> {
        let entries = self.client.list(&self.root.bucket, &self.target(prefix).key).try_filter_map(async |object| {
            let name = object.key.strip_prefix(&self.root.key).filter(|name| names::is_valid(name));
            Ok(name.map(|name| Entry { name: name.to_owned(), modified: object.modified, size: object.size }))
        });
        entries.try_collect().await.map_err(|error| self.failed(error))
    }

    async fn delete(&self, name: &str) -> Result<(), StageError> {
        self.in_time(self.client.delete(&self.target(name))).await
    }

    async fn reserve(&self, _name: &str, _size: u64) -> bool {
        true
    }

    /// Where a trailer has the bucket check what it got, its ETag serves as the MD5, which saves the node most of its
    /// work. Elsewhere the node computes the MD5, and the ETag must match it.
    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError> {
        let has_trailer = self.checks_trailers.load(SeqCst);
        let sent = Arc::new(Mutex::new(Sent { md5: (!has_trailer).then(Hasher::md5), ..Sent::default() }));
        let (adding, ending) = (sent.clone(), sent.clone());
        let body = body.inspect(move |piece| adding.lock().add(piece)).boxed();
        let outcome = match has_trailer {
            true => self.put_with_trailer(name, size, body, move || ending.lock().sums.whole()).await,
            false => self.put_plain(name, size, body).await,
        };
        let Sent { sums, md5, failure } = std::mem::take(&mut *sent.lock());
        if let Some(failure) = failure {
            return Err(StageError::Body(failure));
        }
        let reply = outcome.map_err(|error| match error.is_throttle() {
            true => StageError::Throttled(format!("{}: {error}", self.name)),
            false => self.failed(error),
        })?;
        let is_as_sent = |etag: &str| md5.is_none_or(|md5| hex::encode(md5.digest()).eq_ignore_ascii_case(etag));
        let fault = match md5_in(reply.headers()).filter(|_| !headers::uses_kms(reply.headers())) {
            Some(etag) if sums.len == size && is_as_sent(etag) => {
                return Ok(Stored { etag: format!("\"{etag}\""), sums: sums.plain() });
            }
            Some(_) => "its ETag is not the MD5 of what was sent",
            None => "its ETags are not MD5s, as under SSE-KMS",
        };
        self.delete(name).await?;
        Err(self.failed(fault))
    }

    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError> {
        let (from, mut source) = (self.target(&part.data), HeaderMap::new());
        source.set(headers::COPY_SOURCE, format!("{}/{}", from.bucket, encode_path(&from.key)));
        let copied = self.client.copy(&self.target(name), source).await.map_err(|error| self.failed(error))?;
        let is_same = copied.body().as_ref().is_some_and(|etag| same_etag(etag, &part.etag));
        is_same.then_some(()).ok_or_else(|| self.failed("a copy within it has another ETag"))
    }

    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream {
        if range.is_empty() {
            return stream::empty().boxed();
        }
        bucket_read::read(self.client.clone(), self.target(&part.data), part.clone(), range)
    }

    /// Also finds out how `put_data` can be checked.
    async fn objection(&self) -> Result<Option<&'static str>, StageError> {
        let Prefix { bucket, key: root } = &self.root;
        let reply = self.in_time(self.try_put()).await?;
        let rules = match self.client.lifecycle_rules(bucket).await {
            Err(error) if error.status().is_some_and(|status| status == 403) => return Ok(Some(RULES_HIDDEN)),
            rules => rules.map_err(|error| self.failed(format!("cannot read its lifecycle rules: {error}")))?,
        };
        if lifecycle::expire_objects(&rules, root) {
            return Ok(Some(EXPIRES));
        }
        // Garage gives version ids though it keeps no versions.
        if headers::version_in(&reply).is_some()
            && !lifecycle::expire_old_versions(&rules, root)
            && self.client.may_have_versioning(bucket).await.map_err(|error| self.failed(error))?
        {
            return Ok(Some(VERSIONED));
        }
        self.checks_trailers.store(self.try_trailers().await?, SeqCst);
        Ok(None)
    }
}

/// What is known of a body that has passed by.
#[derive(Default)]
struct Sent {
    sums: Sums,
    md5: Option<Hasher>,
    failure: Option<S3Error>,
}

impl Sent {
    fn add(&mut self, piece: &Result<Bytes, S3Error>) {
        match piece {
            Ok(piece) => {
                self.sums.add(piece);
                self.md5.iter_mut().for_each(|md5| md5.update(piece));
            }
            Err(error) => self.failure = Some(error.clone()),
        }
    }
}

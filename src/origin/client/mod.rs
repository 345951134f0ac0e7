//! nearside's own calls to an origin, as opposed to those that it passes on.

pub mod listing;
pub mod multipart;
pub mod subresources;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, header};
use md5::{Digest, Md5};

use crate::origin::Origin;
use crate::origin::credentials::Signer;
use crate::origin::request::{OriginRequest, Payload};
use crate::origin::resend::WriteTerms;
use crate::origin::sdk::Call;
use crate::origin::traffic::{is_passing_trouble, is_throttle};
use crate::origin::transport::{SendError, SendErrorKind};
use crate::s3::{CONTENT_MD5, COPY_SOURCE, Reply, S3Error, Target, collect, once, to_base64, xml};

const MAX_REPLY_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub enum ClientError {
    /// The origin's own error, which may have come inside a 200.
    Refused(Box<Response<Bytes>>),
    Failed(SendError),
}

impl ClientError {
    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Refused(reply) = self { Some(reply.status()) } else { None }
    }

    pub fn code(&self) -> Option<String> {
        if let Self::Refused(reply) = self { xml::text(reply.body(), "Code") } else { None }
    }

    pub fn is_throttle(&self) -> bool {
        self.status().is_some_and(is_throttle)
    }

    /// Whether the same call may well get another outcome a moment later.
    pub fn may_pass(&self) -> bool {
        self.status().is_none_or(is_passing_trouble)
    }

    /// Whether a conditional write was turned down for its condition.
    pub fn is_failed_condition(&self) -> bool {
        matches!(self.code().as_deref(), Some("PreconditionFailed" | "NoSuchKey" | "ConditionalRequestConflict"))
    }

    /// What to tell a client in whose name the call was made.
    pub fn into_reply(self) -> Result<Reply, S3Error> {
        match self {
            Self::Refused(reply) => Ok(reply.map(once)),
            Self::Failed(failure) => Err(failure.error),
        }
    }

    fn unreadable(root: &str) -> Self {
        S3Error::unavailable(format!("The origin's reply cannot be read as {root}.")).into()
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reply) => {
                let code =
                    self.code().unwrap_or_else(|| reply.status().canonical_reason().unwrap_or_default().to_owned());
                write!(formatter, "the store answered {} {code}", reply.status().as_u16())
            }
            Self::Failed(failure) => formatter.write_str(failure.error.message.trim_end_matches('.')),
        }
    }
}

impl std::error::Error for ClientError {}

impl From<S3Error> for ClientError {
    fn from(error: S3Error) -> Self {
        Self::Failed(error.into())
    }
}

#[derive(Clone)]
pub struct S3Client {
    pub origin: Arc<Origin>,
    pub signer: Signer,
    /// They go with every call, as the caller's permission may rest on them.
    pub headers: HeaderMap,
    /// Whether only nearside writes its keys, as in a stage. A write that is throttled is then sent again.
    pub owns_keys: bool,
}

impl S3Client {
    pub fn new(origin: &Arc<Origin>, signer: &Signer) -> Self {
        Self { origin: origin.clone(), signer: signer.clone(), headers: HeaderMap::new(), owns_keys: false }
    }

    /// With the node's own credentials.
    pub fn as_node(origin: &Arc<Origin>) -> Self {
        Self::new(origin, &Signer::Renewed(origin.node.clone()))
    }

    /// Sends a client's request, or one of the `*_request`s below. Succeeds on a 2xx that is not an error in disguise.
    pub async fn call(&self, request: &OriginRequest, payload: Payload) -> Result<Response<Bytes>, ClientError> {
        let mut request = request.clone();
        request.headers.extend(self.headers.clone());
        let terms = WriteTerms::of_own(&request, &payload, self.owns_keys);
        let sending = Box::pin(self.origin.send_on(terms, &self.signer, &request, payload));
        let (head, body) = sending.await.map_err(ClientError::Failed)?.into_parts();
        let body = collect(body, MAX_REPLY_BYTES)
            .await
            .map_err(|error| ClientError::Failed(SendError { error, kind: SendErrorKind::MayLand }))?;
        let is_error = !head.status.is_success() || (request.method != Method::GET && xml::is_error(&body));
        let reply = Response::from_parts(head, body);
        if is_error { Err(ClientError::Refused(Box::new(reply))) } else { Ok(reply) }
    }

    /// The body is `None` if it is not understood. `root` is the name of its root element.
    async fn ask<T: 'static>(
        &self,
        mut call: Call<T>,
        headers: HeaderMap,
        root: &str,
    ) -> Result<Response<Option<T>>, ClientError> {
        call.request.headers.extend(headers);
        let (head, document) = self.call(&call.request, Payload::Bytes(call.body.clone())).await?.into_parts();
        Ok(Response::from_parts(head, call.parse(root, &document).await))
    }

    async fn read<T: 'static>(&self, call: Call<T>, root: &str) -> Result<T, ClientError> {
        self.ask(call, HeaderMap::new(), root).await?.into_body().ok_or_else(|| ClientError::unreadable(root))
    }

    pub async fn list_buckets_request() -> Result<OriginRequest, S3Error> {
        Ok(Call::new(&Target::default(), |s3, _, _| s3.list_buckets().send()).await?.request)
    }

    /// Of a part, given a target with its `partNumber`.
    pub async fn head_request(target: &Target) -> Result<OriginRequest, S3Error> {
        let call = Call::new(target, |s3, bucket, key| {
            s3.head_object().bucket(bucket).key(key).set_part_number(part_number(target)).send()
        });
        Ok(call.await?.request)
    }

    pub async fn get_request(target: &Target) -> Result<OriginRequest, S3Error> {
        Ok(Call::new(target, |s3, bucket, key| s3.get_object().bucket(bucket).key(key).send()).await?.request)
    }

    /// Of a part, given a target with its `uploadId` and `partNumber`.
    pub async fn put_request(target: &Target) -> Result<OriginRequest, S3Error> {
        let Some(id) = target.query.get("uploadId") else {
            let call = Call::new(target, |s3, bucket, key| s3.put_object().bucket(bucket).key(key).send());
            return Ok(call.await?.request);
        };
        let call = Call::new(target, |s3, bucket, key| {
            s3.upload_part().bucket(bucket).key(key).upload_id(id).set_part_number(part_number(target)).send()
        });
        Ok(call.await?.request)
    }

    /// `None` for a 404.
    pub async fn head(&self, target: &Target) -> Result<Option<HeaderMap>, ClientError> {
        let reply = unless_missing(self.call(&Self::head_request(target).await?, Payload::EMPTY).await)?;
        Ok(reply.map(|reply| reply.into_parts().0.headers))
    }

    pub async fn get(&self, target: &Target) -> Result<Bytes, ClientError> {
        Ok(self.call(&Self::get_request(target).await?, Payload::EMPTY).await?.into_body())
    }

    pub async fn get_first_byte(&self, target: &Target) -> Result<(), ClientError> {
        let request = Self::get_request(target).await?.with_header(header::RANGE, "bytes=0-0");
        self.call(&request, Payload::EMPTY).await.map(drop)
    }

    pub async fn put(&self, target: &Target, headers: HeaderMap, body: Bytes) -> Result<Response<Bytes>, ClientError> {
        self.call_with_md5(OriginRequest { headers, ..Self::put_request(target).await? }, body).await
    }

    /// Without `Content-MD5`, S3 takes no tags, and a bucket under Object Lock no upload.
    async fn call_with_md5(&self, request: OriginRequest, body: Bytes) -> Result<Response<Bytes>, ClientError> {
        self.call(&request.with_header(CONTENT_MD5, to_base64(&Md5::digest(&body))), Payload::Bytes(body)).await
    }

    /// `headers` name the source. Gives the copy's ETag, if the reply can be read.
    pub async fn copy(&self, to: &Target, headers: HeaderMap) -> Result<Response<Option<String>>, ClientError> {
        let call = Call::new(to, |s3, bucket, key| {
            s3.copy_object().bucket(bucket).key(key).set_copy_source(copy_source(&headers)).send()
        })
        .await?;
        Ok(self.ask(call, headers, "CopyObjectResult").await?.map(|output| output?.copy_object_result?.e_tag))
    }

    /// Also aborts an upload, given a target with its `uploadId`. What is already gone is no error.
    pub async fn delete(&self, target: &Target) -> Result<(), ClientError> {
        let request = if target.query.has("uploadId") {
            Self::abort_request(target).await?
        } else {
            let delete = Call::new(target, |s3, bucket, key| {
                s3.delete_object().bucket(bucket).key(key).set_version_id(parameter(target, "versionId")).send()
            });
            delete.await?.request
        };
        unless_missing(self.call(&request, Payload::EMPTY).await).map(drop)
    }
}

fn unless_missing<T>(outcome: Result<T, ClientError>) -> Result<Option<T>, ClientError> {
    match outcome {
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn parameter(target: &Target, name: &str) -> Option<String> {
    target.query.get(name).map(str::to_owned)
}

fn part_number(target: &Target) -> Option<i32> {
    target.query.get("partNumber")?.parse().ok()
}

fn copy_source(headers: &HeaderMap) -> Option<String> {
    Some(String::from_utf8_lossy(headers.get(COPY_SOURCE)?.as_bytes()).into_owned())
}

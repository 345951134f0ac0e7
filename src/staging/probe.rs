//! Finds out by trying whether an origin can keep the promises. No store says which conditions it ignores.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Response, header};

use crate::config::GuardChoice;
use crate::origin::{ClientError, Payload, S3Client};
use crate::s3::{
    HeadersExt, PartName, Prefix, Target, WRONG_ETAG, etag_of_bytes, etag_of_parts, headers, same_etag, sigv4,
};
use crate::staging::guard::{Guard, TAG};
use crate::staging::store::StageError;

pub const TIMEOUT: Duration = Duration::from_secs(120);
/// In the key of every object that a probe writes.
pub const KEY_MARK: &str = ".nearside-probe-";
pub const DATA: Bytes =
    Bytes::from_static(b"nearside is checking what this store can do. This object can be deleted.\n");
/// Time for the origin to begin on a request, and for a delete that it does not hold up.
const RACE_PAUSE: Duration = Duration::from_millis(100);
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("{0}")]
    Shown(String),
    /// A bucket policy would mend it.
    #[error(
        "direct readers could read a pointer; add the bucket policy that `nearside doctor` prints, or set guard = \"none\""
    )]
    Unguarded,
    /// The probe could not be carried out.
    #[error("the probe failed: {0}")]
    Unknown(String),
}

impl From<ClientError> for Unsupported {
    fn from(error: ClientError) -> Self {
        Self::Unknown(error.to_string())
    }
}

impl From<StageError> for Unsupported {
    fn from(error: StageError) -> Self {
        Self::Unknown(error.to_string())
    }
}

pub fn require(holds: bool, otherwise: &str) -> Result<(), Unsupported> {
    holds.then_some(()).ok_or_else(|| Unsupported::Shown(otherwise.to_owned()))
}

/// Whether a conditional write was turned down for its condition.
pub fn was_refused<T>(outcome: Result<T, ClientError>) -> Result<bool, Unsupported> {
    match outcome {
        Ok(_) => Ok(false),
        Err(error) if error.is_failed_condition() => Ok(true),
        Err(error) if error.status().is_some_and(|status| status == 501) => {
            Err(Unsupported::Shown("the origin has no conditional writes".to_owned()))
        }
        Err(error) => Err(error.into()),
    }
}

/// Why a write's reply rules staging out, if it does.
pub fn objection(reply: &HeaderMap) -> Option<&'static str> {
    if headers::version_in(reply).is_some() {
        Some("the bucket is versioned, so every pointer would stay as a version")
    } else if headers::uses_kms(reply) {
        Some("the bucket encrypts with KMS, so ETags cannot be foretold")
    } else {
        None
    }
}

pub fn new_target(prefix: &Prefix) -> Target {
    Target::object(&prefix.bucket, &format!("{}{KEY_MARK}{:016x}", prefix.key, fastrand::u64(..)))
}

/// Writes and deletes one small object under `prefix`, and gives the guard that holds there.
pub async fn origin(client: &S3Client, prefix: &Prefix, choice: GuardChoice) -> Result<Guard, Unsupported> {
    let probe = Probe { client, target: new_target(prefix) };
    let outcome = tokio::time::timeout(TIMEOUT, probe.run(choice)).await;
    if !matches!(outcome, Ok(Ok(_))) && probe.client.head(&probe.target).await.is_ok_and(|head| head.is_some()) {
        let _ = tokio::time::timeout(TIMEOUT, client.delete(&probe.target)).await;
    }
    outcome.unwrap_or_else(|_| Err(Unsupported::Unknown("the origin did not answer in time".to_owned())))
}

struct Probe<'a> {
    client: &'a S3Client,
    target: Target,
}

impl Probe<'_> {
    async fn run(&self, choice: GuardChoice) -> Result<Guard, Unsupported> {
        let first = self.put(Guard::None, None).await?;
        let objection = objection(first.headers());
        // Garage gives version ids though it keeps no versions; what it does with conditions says more.
        if let Some(objection) = objection
            && (headers::uses_kms(first.headers()) || self.client.may_have_versioning(&self.target.bucket).await?)
        {
            if let Some(version) = first.headers().text(headers::VERSION_ID) {
                self.client.delete(&self.target.clone().with("versionId", version)).await?;
            }
            return Err(Unsupported::Shown(objection.to_owned()));
        }
        let etag = etag_of_bytes(&DATA);
        require(
            first.headers().text(header::ETAG).is_some_and(|given| same_etag(given, &etag)),
            "the origin's ETags are not MD5s",
        )?;
        self.refuses(WRONG_ETAG, "ignores an If-Match that names a wrong ETag").await?;
        self.loses_to_a_delete(&etag).await?;
        self.refuses(&etag, "lets If-Match create a missing key, which would bring a deleted object back").await?;

        require(objection.is_none(), "the origin gives version ids, so it may keep every pointer")?;

        let guard = if choice == GuardChoice::None { Guard::None } else { self.find_guard().await? };
        self.put(guard, None).await?;
        require(
            !was_refused(self.put(Guard::None, Some(&etag)).await)?,
            "the origin's PUT refuses the right If-Match",
        )?;
        require(self.is_readable().await?, "a pointer's guard outlasts a PUT over it")?;
        self.put(guard, None).await?;
        let completed = upload(self.client, &self.target, &etag).await?.into_body();
        let foretold = etag_of_parts([etag.as_str()].into_iter()).unwrap_or_default();
        require(same_etag(&completed, &foretold), "the origin's multipart ETags cannot be foretold")?;
        require(self.is_readable().await?, "a pointer's guard outlasts a multipart upload over it")?;
        self.client.delete(&self.target).await?;
        Ok(guard)
    }

    async fn refuses(&self, etag: &str, otherwise: &str) -> Result<(), Unsupported> {
        require(was_refused(self.put(Guard::None, Some(etag)).await)?, &format!("the origin's PUT {otherwise}"))?;
        require(
            was_refused(upload(self.client, &self.target, etag).await)?,
            &format!("the origin's CompleteMultipartUpload {otherwise}"),
        )
    }

    /// A store that checks the condition only when a long PUT begins would let a move undo a delete.
    async fn loses_to_a_delete(&self, etag: &str) -> Result<(), Unsupported> {
        let (client, target) = (self.client.clone(), self.target.clone());
        let (begun, has_begun) = tokio::sync::oneshot::channel();
        let delete = tokio::spawn(async move {
            let _ = has_begun.await;
            tokio::time::sleep(RACE_PAUSE).await;
            client.delete(&target).await
        });
        let (deleted, was_deleted) = tokio::sync::oneshot::channel::<()>();
        let rest = async move {
            let _ = begun.send(());
            // A store may also keep order by making the delete wait.
            let _ = tokio::time::timeout(DELETE_TIMEOUT, was_deleted).await;
            Ok(DATA.slice(1..))
        };
        let body = stream::iter([Ok(DATA.slice(..1))]).chain(stream::once(rest)).boxed();
        let payload =
            Payload::Stream { body, length: Some(DATA.len() as u64), sha256: sigv4::UNSIGNED_PAYLOAD.to_owned() };
        let request =
            S3Client::put_request(&self.target).await.map_err(ClientError::from)?.with_header(header::IF_MATCH, etag);
        let (put, delete) = tokio::join!(self.client.call(&request, payload), async {
            let outcome = delete.await;
            drop(deleted);
            outcome
        });
        delete.map_err(|error| Unsupported::Unknown(error.to_string()))??;
        was_refused(put)?;
        require(
            self.client.head(&self.target).await?.is_none(),
            "the origin lets a PUT with If-Match undo a delete made while it ran",
        )
    }

    async fn find_guard(&self) -> Result<Guard, Unsupported> {
        for guard in [Guard::Archive, Guard::Policy] {
            match self.put(guard, None).await {
                Err(error) if error.may_pass() => return Err(error.into()),
                Err(error) if error.status().is_some_and(|status| status.is_client_error() || status == 501) => {
                    continue;
                }
                outcome => outcome?,
            };
            if !self.is_readable().await? {
                match self.client.head(&self.target).await {
                    Ok(_) => return Ok(guard),
                    Err(error) if error.may_pass() => return Err(error.into()),
                    Err(_) => {}
                }
            }
        }
        Err(Unsupported::Unguarded)
    }

    async fn is_readable(&self) -> Result<bool, Unsupported> {
        let mut direct = S3Client::get_request(&self.target).await.map_err(ClientError::from)?;
        direct.unsigned.set(header::USER_AGENT, "a-direct-reader");
        match self.client.call(&direct, Payload::EMPTY).await {
            Err(error) if error.status().is_some_and(|status| status == 403) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }

    async fn put(&self, guard: Guard, if_match: Option<&str>) -> Result<Response<Bytes>, ClientError> {
        let mut headers = HeaderMap::new();
        guard.apply(&mut headers);
        if_match.iter().for_each(|etag| headers.set(header::IF_MATCH, etag));
        self.client.put(&self.target, headers, DATA).await
    }
}

/// Writes `DATA` as a multipart upload, on a condition.
pub async fn upload(client: &S3Client, target: &Target, if_match: &str) -> Result<Response<String>, ClientError> {
    let (id, _) = client.create_upload(target, HeaderMap::new()).await?;
    let upload = target.clone().with("uploadId", id);
    let complete = async {
        let part = client.put(&upload.clone().with("partNumber", "1"), HeaderMap::new(), DATA).await?;
        let etag = part.headers().text(header::ETAG).unwrap_or_default().to_owned();
        let mut headers = HeaderMap::new();
        headers.set(header::IF_MATCH, if_match);
        client.complete_upload(&upload, &[PartName { number: 1, etag, checksum: None, size: None }], headers).await
    };
    let outcome = complete.await;
    if outcome.is_err() {
        client.delete(&upload).await?;
    }
    outcome
}

/// The statement that keeps direct readers from the pointers under `prefix`.
pub fn guard_policy(prefix: &Prefix) -> serde_json::Value {
    serde_json::json!({
        "Version": "2012-10-17",
        "Statement": [{
            "Sid": "NearsidePointers",
            "Effect": "Deny",
            "Principal": "*",
            "Action": "s3:GetObject",
            "Resource": format!("arn:aws:s3:::{}/{}*", prefix.bucket, prefix.key),
            "Condition": {
                "StringEquals": { format!("s3:ExistingObjectTag/{TAG}"): "true" },
                "StringNotLike": { "aws:UserAgent": "nearside/*" },
            },
        }],
    })
}

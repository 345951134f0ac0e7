//! Finds out by trying whether an origin can keep the promises. No store says which conditions it ignores.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Response, header};

use crate::config::GuardChoice;
use crate::origin::{ClientError, OriginRequest, Payload, S3Client};
use crate::s3::{
    HeadersExt, PartName, Prefix, Target, WRONG_ETAG, encode_path, etag_of_bytes, etag_of_parts, headers, same_etag,
    sigv4,
};
use crate::staging::guard::{Guard, TAG};
use crate::staging::origin_fence::{self, OriginFence};
use crate::staging::store::StageError;

pub const TIMEOUT: Duration = Duration::from_secs(120);
/// In the key of every object that a probe writes.
pub const KEY_MARK: &str = ".nearside-probe-";
const COPY_SUFFIX: &str = "-copy";
pub const DATA: Bytes =
    Bytes::from_static(b"nearside is checking what this store can do. This object can be deleted.\n");
/// Time for the origin to begin on a request, and for a delete that it does not hold up.
const RACE_PAUSE: Duration = Duration::from_millis(100);
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);
/// Far longer than any node's probe takes.
const LEFTOVER_AGE: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("{0}")]
    Shown(String),
    /// A bucket policy would mend it.
    #[error(
        "direct readers could read a pointer; add the bucket policy that `nearside doctor` prints, or set exclusive = true \
         if every client goes through nearside"
    )]
    Unguarded,
    /// Only `exclusive` would mend it.
    #[error("{0}; set exclusive = true if every client of the prefix goes through this cluster")]
    NotExclusive(String),
    /// The probe could not be carried out.
    #[error("the probe failed: {0}")]
    Unknown(String),
}

/// How writes are staged at an origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub guard: Guard,
    /// The origin does not keep conditions, so moves follow `origin_fence.rs`.
    pub is_fenced: bool,
    /// Garage gives version ids though it keeps no versions.
    gives_version_ids: bool,
}

impl Protocol {
    /// Why a write's reply now rules staging out, if it does.
    pub fn objection(&self, reply: &HeaderMap) -> Option<&'static str> {
        objection(&headers::filtered(reply, |name| !self.gives_version_ids || name != headers::VERSION_ID))
    }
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

fn objection(reply: &HeaderMap) -> Option<&'static str> {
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

/// Writes and deletes small objects under `prefix`.
pub async fn origin(
    client: &S3Client,
    prefix: &Prefix,
    choice: GuardChoice,
    is_exclusive: bool,
) -> Result<Protocol, Unsupported> {
    let probe = Probe { client, target: new_target(prefix) };
    let outcome = tokio::time::timeout(TIMEOUT, probe.run(choice, is_exclusive)).await;
    if !matches!(outcome, Ok(Ok(_))) && probe.client.head(&probe.target).await.is_ok_and(|head| head.is_some()) {
        let _ = tokio::time::timeout(TIMEOUT, client.delete(&probe.target)).await;
    }
    outcome.unwrap_or_else(|_| Err(Unsupported::Unknown("the origin did not answer in time".to_owned())))
}

/// Deletes the objects of probes that a stop or a reload has cut off.
pub async fn remove_leftovers(client: &S3Client, prefix: &Prefix) -> Result<(), ClientError> {
    let start = format!("{}{KEY_MARK}", prefix.key);
    let is_own = |rest: &str| {
        let number = rest.strip_suffix(COPY_SUFFIX).unwrap_or(rest);
        number.len() == 16 && number.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let mut objects = client.list(&prefix.bucket, &start);
    while let Some(object) = objects.try_next().await? {
        let is_old = SystemTime::now().duration_since(object.modified).is_ok_and(|age| age > LEFTOVER_AGE);
        if is_old && object.size == DATA.len() as u64 && object.key.strip_prefix(&start).is_some_and(is_own) {
            client.delete(&Target::object(&prefix.bucket, &object.key)).await?;
        }
    }
    Ok(())
}

struct Probe<'a> {
    client: &'a S3Client,
    target: Target,
}

impl Probe<'_> {
    async fn run(&self, choice: GuardChoice, is_exclusive: bool) -> Result<Protocol, Unsupported> {
        let first = self.put(Guard::None, None).await?;
        let objection = objection(first.headers());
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
        let is_fenced = match self.keeps_conditions(&etag).await {
            Err(Unsupported::Shown(_)) if is_exclusive => self.can_be_fenced().await.map(|()| true)?,
            Err(Unsupported::Shown(fault)) => return Err(Unsupported::NotExclusive(fault)),
            kept => kept.map(|()| false)?,
        };
        let guard = match choice {
            _ if is_exclusive => Guard::Exclusive,
            GuardChoice::None => Guard::None,
            GuardChoice::Auto => self.find_guard().await?,
        };
        if !is_fenced {
            require(objection.is_none(), "the origin gives version ids, so it may keep every pointer")?;
            self.put(guard, None).await?;
            require(
                !was_refused(self.put(Guard::None, Some(&etag)).await)?,
                "the origin's PUT refuses the right If-Match",
            )?;
            require(self.is_readable().await?, "a pointer's guard outlasts a PUT over it")?;
            self.put(guard, None).await?;
            foretells(upload(self.client, &self.target, &etag).await?)?;
            require(self.is_readable().await?, "a pointer's guard outlasts a multipart upload over it")?;
        }
        self.client.delete(&self.target).await?;
        Ok(Protocol { guard, is_fenced, gives_version_ids: objection.is_some() })
    }

    async fn keeps_conditions(&self, etag: &str) -> Result<(), Unsupported> {
        self.refuses(WRONG_ETAG, "ignores an If-Match that names a wrong ETag").await?;
        self.loses_to_a_delete(etag).await?;
        self.refuses(etag, "lets If-Match create a missing key, which would bring a deleted object back").await
    }

    /// One marked upload must be found and aborted, and another must complete without its mark.
    async fn can_be_fenced(&self) -> Result<(), Unsupported> {
        let fence = &OriginFence { client: self.client.clone(), keys: vec![self.target.clone()], own_upload: None };
        let aborted = with_upload(self.client, &self.target, |upload, parts| async move {
            origin_fence::mark(self.client, &upload, None).await?;
            fence.abort(fence.marked_uploads().await?).await?;
            self.client.complete_upload(&upload, &parts, HeaderMap::new()).await
        });
        let is_fenced = match aborted.await {
            Err(error) if matches!(error.code().as_deref(), Some("NoSuchUpload" | "InvalidPart")) => true,
            completed => completed.map(|_| false)?,
        };
        require(is_fenced, "the origin keeps no conditions, and does not list and abort an open upload at once")?;
        let completed = with_upload(self.client, &self.target, |upload, parts| async move {
            origin_fence::mark(self.client, &upload, None).await?;
            self.client.complete_upload(&upload, &parts, HeaderMap::new()).await
        });
        foretells(completed.await?)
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
                    Ok(_) if self.is_copyable().await? => {
                        return Err(Unsupported::NotExclusive("a direct client could copy or rename a pointer".into()));
                    }
                    Ok(_) => return Ok(guard),
                    Err(error) if error.may_pass() => return Err(error.into()),
                    Err(_) => {}
                }
            }
        }
        Err(Unsupported::Unguarded)
    }

    async fn is_copyable(&self) -> Result<bool, Unsupported> {
        let Target { bucket, key, .. } = &self.target;
        let copy = Target::object(bucket, &format!("{key}{COPY_SUFFIX}"));
        let direct = S3Client::put_request(&copy).await.map_err(ClientError::from)?;
        let direct = direct.with_header(headers::COPY_SOURCE, format!("{bucket}/{}", encode_path(key)));
        let is_copied = self.is_allowed_directly(direct).await;
        if !matches!(is_copied, Ok(false)) {
            self.client.delete(&copy).await?;
        }
        is_copied
    }

    async fn is_readable(&self) -> Result<bool, Unsupported> {
        self.is_allowed_directly(S3Client::get_request(&self.target).await.map_err(ClientError::from)?).await
    }

    async fn is_allowed_directly(&self, mut direct: OriginRequest) -> Result<bool, Unsupported> {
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
    let mut headers = HeaderMap::new();
    headers.set(header::IF_MATCH, if_match);
    with_upload(client, target, |upload, parts| async move { client.complete_upload(&upload, &parts, headers).await })
        .await
}

fn foretells(completed: Response<String>) -> Result<(), Unsupported> {
    let foretold = etag_of_parts([etag_of_bytes(&DATA).as_str()].into_iter()).unwrap_or_default();
    require(same_etag(completed.body(), &foretold), "the origin's multipart ETags cannot be foretold")
}

/// Opens an upload with `DATA` as its one part, and aborts it unless `finish` succeeds.
async fn with_upload<Finishing: Future<Output = Result<Response<String>, ClientError>>>(
    client: &S3Client,
    target: &Target,
    finish: impl FnOnce(Target, Vec<PartName>) -> Finishing,
) -> Result<Response<String>, ClientError> {
    let (id, _) = client.create_upload(target, HeaderMap::new()).await?;
    let upload = target.clone().with("uploadId", id);
    let complete = async {
        let part = client.put(&upload.clone().with("partNumber", "1"), HeaderMap::new(), DATA).await?;
        let etag = part.headers().text(header::ETAG).unwrap_or_default().to_owned();
        finish(upload.clone(), vec![PartName { number: 1, etag, checksum: None, size: None }]).await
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

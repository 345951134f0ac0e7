//! Finds out by trying whether a copy onto an object's own key is safe at an origin.

use bytes::Bytes;
use http::{HeaderMap, Response, header};
use parking_lot::Mutex;

use crate::config::GuardChoice;
use crate::origin::{ClientError, S3Client};
use crate::s3::{HeadersExt, Prefix, STANDARD, Target, WRONG_ETAG, headers, same_etag, version_in};
use crate::staging::probe as staging;
use crate::staging::probe::{DATA, Unsupported, new_target, require, was_refused};
use crate::tier::copy::{Copier, conditions};
use crate::tier::object::{class_in, owner_in};

const LONG_AGO: &str = "Mon, 01 Jan 2001 00:00:00 GMT";

pub async fn copying(
    client: &S3Client,
    prefix: &Prefix,
    class: &str,
    accepts_versions: bool,
) -> Result<Copier, Unsupported> {
    let probe = Probe::new(client, prefix);
    let outcome = probe.copying(prefix, class, accepts_versions).await;
    probe.clean_up().await;
    outcome
}

/// Whether a plain GET reads an object of this class.
pub async fn reading(client: &S3Client, prefix: &Prefix, class: &str) -> Result<(), Unsupported> {
    let probe = Probe::new(client, prefix);
    let outcome = async {
        probe.put(&probe.target, of_class(class), DATA).await?;
        probe.is_readable_in(class).await
    };
    let outcome = outcome.await;
    probe.clean_up().await;
    outcome
}

fn of_class(class: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.set(headers::STORAGE_CLASS, class);
    headers
}

struct Probe<'a> {
    client: &'a S3Client,
    target: Target,
    /// A key that holds nothing.
    missing: Target,
    written: Mutex<Vec<Target>>,
}

impl<'a> Probe<'a> {
    fn new(client: &'a S3Client, prefix: &Prefix) -> Self {
        Self { client, target: new_target(prefix), missing: new_target(prefix), written: Mutex::default() }
    }

    async fn copying(&self, prefix: &Prefix, class: &str, accepts_versions: bool) -> Result<Copier, Unsupported> {
        let first = self.put(&self.target, HeaderMap::new(), DATA).await?;
        let is_versioned = version_in(first.headers()).is_some();
        require(!headers::uses_kms(first.headers()), "the bucket encrypts with KMS, so a copy would change the ETag")?;

        let head = self.head().await?;
        for (name, value, fault) in [
            (header::ETAG, WRONG_ETAG, "ignores If-Match on a copy, which could undo an overwrite"),
            (header::LAST_MODIFIED, LONG_AGO, "ignores the condition on a copy's source"),
        ] {
            let mut wrong = head.clone();
            wrong.set(name, value);
            // Into the standard class, so that a store without classes is still judged by its conditions.
            require(was_refused(self.copy(&self.target, &wrong, STANDARD).await)?, &format!("the origin {fault}"))?;
        }
        let revives = "the origin lets If-Match create a missing key, which would bring a deleted object back";
        require(was_refused(self.copy(&self.missing, &head, STANDARD).await)?, revives)?;
        let etag = head.text(header::ETAG).unwrap_or_default();
        require(was_refused(self.upload(&self.missing, etag).await)?, revives)?;
        let ignores = "the origin ignores If-Match on CompleteMultipartUpload, which could undo an overwrite";
        require(was_refused(self.upload(&self.target, WRONG_ETAG).await)?, ignores)?;
        // Only now, as Garage gives version ids without keeping versions.
        require(accepts_versions || !is_versioned, "the bucket is versioned, so a copy would leave the old bytes too")?;
        if !is_versioned {
            // It also tries a delete in the middle of a write, which a copy is too short for.
            staging::origin(self.client, prefix, GuardChoice::None, false).await.map_err(|error| match error {
                Unsupported::NotExclusive(fault) => Unsupported::Shown(fault),
                other => other,
            })?;
        }

        require(self.keeps_etag(class).await?, "a copy changes an object's ETag")?;
        self.is_readable_in(class).await?;
        self.upload(&self.target, etag).await?;
        let owner = self.client.acl(&self.target).await.ok().and_then(|acl| owner_in(&acl));
        let knows_annotations = self.knows_annotations().await?;
        Ok(Copier { keeps_multipart_etags: self.keeps_etag(class).await?, accepts_versions, owner, knows_annotations })
    }

    async fn knows_annotations(&self) -> Result<bool, Unsupported> {
        match self.client.has_annotations(&self.target).await {
            Ok(listed) => Ok(listed.is_some()),
            Err(error) if error.status().is_some_and(|status| matches!(status.as_u16(), 400 | 405 | 501)) => Ok(false),
            Err(error) => Err(Unsupported::Unknown(format!("cannot list an object's annotations: {error}"))),
        }
    }

    async fn keeps_etag(&self, class: &str) -> Result<bool, Unsupported> {
        let before = self.head().await?;
        match self.copy(&self.target, &before, class).await {
            Err(error) if error.code().as_deref() == Some("InvalidStorageClass") => {
                Err(Unsupported::Shown(format!("the origin has no storage class {class}")))
            }
            reply => {
                let etag = reply?.into_body().unwrap_or_default();
                Ok(before.text(header::ETAG).is_some_and(|old| same_etag(old, &etag)))
            }
        }
    }

    async fn is_readable_in(&self, class: &str) -> Result<(), Unsupported> {
        require(
            class_in(&self.head().await?) == class,
            &format!("the origin does not keep the storage class {class}"),
        )?;
        match self.client.get(&self.target).await {
            Err(error) if error.code().as_deref() == Some("InvalidObjectState") => Err(Unsupported::Shown(format!(
                "objects in the class {class} need a restore before a GET can read them"
            ))),
            read => require(read? == DATA, "the origin gives other bytes than were stored"),
        }
    }

    async fn head(&self) -> Result<HeaderMap, Unsupported> {
        self.client.head(&self.target).await?.ok_or_else(|| Unsupported::Unknown("its object is gone".to_owned()))
    }

    async fn copy(&self, to: &Target, head: &HeaderMap, class: &str) -> Result<Response<Option<String>>, ClientError> {
        let mut headers = conditions(&self.target, head);
        headers.extend(of_class(class));
        self.client.copy(to, headers).await.inspect(|reply| self.remember(to, reply))
    }

    async fn put(&self, to: &Target, headers: HeaderMap, body: Bytes) -> Result<Response<Bytes>, ClientError> {
        self.client.put(to, headers, body).await.inspect(|reply| self.remember(to, reply))
    }

    async fn upload(&self, to: &Target, if_match: &str) -> Result<Response<String>, ClientError> {
        staging::upload(self.client, to, if_match).await.inspect(|reply| self.remember(to, reply))
    }

    fn remember<T>(&self, target: &Target, reply: &Response<T>) {
        self.written.lock().push(target.clone().with_version(version_in(reply.headers())));
    }

    async fn clean_up(self) {
        for target in self.written.into_inner() {
            // What stays is a few bytes that say what they are.
            let _ = self.client.delete(&target).await;
        }
    }
}

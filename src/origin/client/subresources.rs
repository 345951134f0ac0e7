//! An object's tags, ACL and annotations, and a bucket's versioning and lifecycle rules.

use std::collections::BTreeMap;

use aws_sdk_s3::operation::get_object_acl::GetObjectAclOutput;
use aws_sdk_s3::types::{ExpirationStatus, LifecycleRule, Tag, Tagging};
use http::HeaderMap;

use crate::origin::client::{ClientError, S3Client, parameter};
use crate::origin::sdk::Call;
use crate::s3::{S3Error, Target};

impl S3Client {
    pub async fn tags(&self, target: &Target) -> Result<Vec<Tag>, ClientError> {
        let call = Call::new(target, |s3, bucket, key| s3.get_object_tagging().bucket(bucket).key(key).send());
        Ok(self.read(call.await?, "Tagging").await?.tag_set)
    }

    pub async fn put_tags(&self, target: &Target, tags: &BTreeMap<String, String>) -> Result<(), ClientError> {
        let tags: Result<_, _> = tags.iter().map(|(key, value)| Tag::builder().key(key).value(value).build()).collect();
        let tagging = tags.and_then(|tags| Tagging::builder().set_tag_set(Some(tags)).build());
        let tagging = tagging.map_err(|error| S3Error::internal(error.to_string()))?;
        let call = Call::new(target, |s3, bucket, key| {
            let put = s3.put_object_tagging().bucket(bucket).key(key).tagging(tagging);
            put.set_version_id(parameter(target, "versionId")).send()
        });
        let Call { request, body, .. } = call.await?;
        self.call_with_md5(request, body).await.map(drop)
    }

    pub async fn acl(&self, target: &Target) -> Result<GetObjectAclOutput, ClientError> {
        let call = Call::new(target, |s3, bucket, key| s3.get_object_acl().bucket(bucket).key(key).send());
        self.read(call.await?, "AccessControlPolicy").await
    }

    /// `None` if the reply is no list of them: a store that does not know the call may take it for a GET of the object.
    pub async fn has_annotations(&self, target: &Target) -> Result<Option<bool>, ClientError> {
        let call = Call::new(target, |s3, bucket, key| {
            s3.list_object_annotations().bucket(bucket).key(key).max_annotation_results(1).send()
        });
        let reply = self.ask(call.await?, HeaderMap::new(), "ListObjectAnnotationsOutput").await?;
        Ok(reply.into_body().map(|list| !list.annotations().is_empty()))
    }

    /// Whether the bucket keeps versions, or once did.
    pub async fn has_versioning(&self, bucket: &str) -> Result<bool, ClientError> {
        let bucket = Target::object(bucket, "");
        let call = Call::new(&bucket, |s3, bucket, _| s3.get_bucket_versioning().bucket(bucket).send());
        Ok(self.read(call.await?, "VersioningConfiguration").await?.status.is_some())
    }

    /// The same, and true if the store refuses to say.
    pub async fn may_have_versioning(&self, bucket: &str) -> Result<bool, ClientError> {
        self.has_versioning(bucket).await.or_else(|error| if error.may_pass() { Err(error) } else { Ok(true) })
    }

    /// The enabled rules, each with the prefix that it covers. None where the store does not have the feature.
    pub async fn lifecycle_rules(&self, bucket: &str) -> Result<Vec<(String, LifecycleRule)>, ClientError> {
        let bucket = Target::object(bucket, "");
        let call = Call::new(&bucket, |s3, bucket, _| s3.get_bucket_lifecycle_configuration().bucket(bucket).send());
        match self.read(call.await?, "LifecycleConfiguration").await {
            // Without a code, it may come from a gateway whose store is down.
            Err(error) if error.status().is_some_and(|it| it == 404 || it == 501) && error.code().is_some() => {
                Ok(Vec::new())
            }
            output => Ok(enabled(output?.rules.unwrap_or_default())),
        }
    }
}

pub fn enabled(rules: Vec<LifecycleRule>) -> Vec<(String, LifecycleRule)> {
    let with_prefix = |rule: LifecycleRule| {
        let filtered =
            rule.filter().into_iter().flat_map(|filter| [filter.prefix(), filter.and().and_then(|all| all.prefix())]);
        #[expect(deprecated, reason = "older rules have their prefix outside the filter")]
        let prefix = filtered.chain([rule.prefix()]).flatten().find(|prefix| !prefix.is_empty());
        (prefix.unwrap_or_default().to_owned(), rule)
    };
    rules.into_iter().filter(|rule| rule.status == ExpirationStatus::Enabled).map(with_prefix).collect()
}

//! The calls on a multipart upload.

use std::time::SystemTime;

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, MultipartUpload, Part};
use bytes::Bytes;
use http::{HeaderMap, Response};

use crate::origin::client::{ClientError, S3Client, copy_source, parameter, part_number};
use crate::origin::request::{OriginRequest, Payload};
use crate::origin::sdk::Call;
use crate::s3::{Algorithm, Checksum, HeadersExt, PartName, S3Error, Target, multipart};

/// The SDK's types for parts have these fields in common, but no trait.
macro_rules! checksum_in {
    ($part:expr, $algorithm:expr) => {
        match $algorithm {
            Algorithm::Crc32 => $part.checksum_crc32(),
            Algorithm::Crc32c => $part.checksum_crc32_c(),
            Algorithm::Crc64Nvme => $part.checksum_crc64_nvme(),
            Algorithm::Sha1 => $part.checksum_sha1(),
            Algorithm::Sha256 => $part.checksum_sha256(),
        }
        .filter(|value| !value.is_empty())
    };
}

pub struct PartsPage {
    /// Each with its date.
    pub parts: Vec<(PartName, Option<SystemTime>)>,
    pub is_truncated: bool,
}

impl S3Client {
    /// Gives the upload's id, and the reply's headers.
    pub async fn create_upload(&self, target: &Target, headers: HeaderMap) -> Result<(String, HeaderMap), ClientError> {
        const ROOT: &str = "InitiateMultipartUploadResult";
        let call = Call::new(target, |s3, bucket, key| s3.create_multipart_upload().bucket(bucket).key(key).send());
        let (head, output) = self.ask(call.await?, headers, ROOT).await?.into_parts();
        Ok((output.and_then(|output| output.upload_id).ok_or_else(|| ClientError::unreadable(ROOT))?, head.headers))
    }

    /// `source` holds the headers that name the bytes. Without any, the part is empty.
    pub async fn copy_part(
        &self,
        upload: &Target,
        number: u32,
        source: HeaderMap,
        algorithm: Option<Algorithm>,
    ) -> Result<PartName, ClientError> {
        let part = upload.clone().with("partNumber", number.to_string());
        let reply = if source.is_empty() {
            self.put(&part, source, Bytes::new()).await?.map(|_| None)
        } else {
            let call = Call::new(&part, |s3, bucket, key| {
                let copy = s3.upload_part_copy().bucket(bucket).key(key).set_part_number(part_number(&part));
                copy.set_copy_source(copy_source(&source)).set_upload_id(parameter(upload, "uploadId")).send()
            });
            self.ask(call.await?, source, "CopyPartResult").await?.map(|output| output?.copy_part_result)
        };
        let field = |in_body: Option<&str>, name| in_body.or_else(|| reply.headers().text(name)).map(str::to_owned);
        let copied = reply.body().as_ref();
        let checksum = algorithm.and_then(|algorithm| {
            let value = field(copied.and_then(|copied| checksum_in!(copied, algorithm)), algorithm.header())?;
            Some(Checksum { algorithm, value })
        });
        let etag = field(copied.and_then(|copied| copied.e_tag()), "etag").unwrap_or_default();
        Ok(PartName { number, etag, checksum, size: None })
    }

    /// `upload` is the object with its `uploadId`. Gives the object's ETag.
    pub async fn complete_upload(
        &self,
        upload: &Target,
        parts: &[PartName],
        headers: HeaderMap,
    ) -> Result<Response<String>, ClientError> {
        const ROOT: &str = "CompleteMultipartUploadResult";
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts.iter().map(completed).collect())).build();
        let call = Call::new(upload, |s3, bucket, key| {
            let complete = s3.complete_multipart_upload().bucket(bucket).key(key).multipart_upload(parts);
            complete.set_upload_id(parameter(upload, "uploadId")).send()
        });
        let (head, output) = self.ask(call.await?, headers, ROOT).await?.into_parts();
        Ok(Response::from_parts(
            head,
            output.and_then(|output| output.e_tag).ok_or_else(|| ClientError::unreadable(ROOT))?,
        ))
    }

    /// Succeeds only on the store's own word that the upload is gone. A bare 404 may be a gateway's.
    pub async fn abort_upload(&self, upload: &Target) -> Result<(), ClientError> {
        match self.call(&Self::abort_request(upload).await?, Payload::EMPTY).await {
            Err(error) if error.code().as_deref() == Some("NoSuchUpload") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub(super) async fn abort_request(upload: &Target) -> Result<OriginRequest, S3Error> {
        let abort = Call::new(upload, |s3, bucket, key| {
            s3.abort_multipart_upload().bucket(bucket).key(key).set_upload_id(parameter(upload, "uploadId")).send()
        });
        Ok(abort.await?.request)
    }

    pub async fn list_parts(&self, upload: &Target) -> Result<Vec<PartName>, ClientError> {
        let mut parts: Vec<PartName> = Vec::new();
        loop {
            let after = parts.last().map_or(0, |part| part.number);
            let page = self.page_of_parts(upload, after, None).await?;
            parts.extend(page.parts.into_iter().map(|(part, _)| part));
            let has_advanced =
                parts.last().is_some_and(|last| last.number > after && last.number < multipart::MAX_PARTS);
            if !has_advanced || !page.is_truncated {
                return Ok(parts);
            }
        }
    }

    pub async fn page_of_parts(
        &self,
        upload: &Target,
        after: u32,
        limit: Option<i32>,
    ) -> Result<PartsPage, ClientError> {
        const ROOT: &str = "ListPartsResult";
        let call = Call::new(upload, |s3, bucket, key| {
            let list = s3.list_parts().bucket(bucket).key(key).part_number_marker(after.to_string());
            list.set_max_parts(limit).set_upload_id(parameter(upload, "uploadId")).send()
        });
        let page = self.read(call.await?, ROOT).await?;
        let dated = |part: &Part| Some((name_of(part)?, part.last_modified.and_then(|date| date.try_into().ok())));
        let parts =
            page.parts().iter().map(dated).collect::<Option<_>>().ok_or_else(|| ClientError::unreadable(ROOT))?;
        Ok(PartsPage { parts, is_truncated: page.is_truncated == Some(true) })
    }

    /// The first page of the open uploads whose keys begin with the target's.
    pub async fn list_uploads(&self, target: &Target) -> Result<Vec<MultipartUpload>, ClientError> {
        let call = Call::new(target, |s3, bucket, key| s3.list_multipart_uploads().bucket(bucket).prefix(key).send());
        Ok(self.read(call.await?, "ListMultipartUploadsResult").await?.uploads.unwrap_or_default())
    }
}

fn name_of(part: &Part) -> Option<PartName> {
    let checksum = |algorithm| Some(Checksum { algorithm, value: checksum_in!(part, algorithm)?.to_owned() });
    Some(PartName {
        number: part.part_number?.try_into().ok()?,
        etag: part.e_tag()?.trim().to_owned(),
        checksum: Algorithm::ALL.into_iter().find_map(checksum),
        size: part.size.and_then(|size| size.try_into().ok()),
    })
}

fn completed(name: &PartName) -> CompletedPart {
    let part = CompletedPart::builder().set_part_number(name.number.try_into().ok()).e_tag(&name.etag);
    let Some(Checksum { algorithm, value }) = &name.checksum else { return part.build() };
    let part = match algorithm {
        Algorithm::Crc32 => part.checksum_crc32(value),
        Algorithm::Crc32c => part.checksum_crc32_c(value),
        Algorithm::Crc64Nvme => part.checksum_crc64_nvme(value),
        Algorithm::Sha1 => part.checksum_sha1(value),
        Algorithm::Sha256 => part.checksum_sha256(value),
    };
    part.build()
}

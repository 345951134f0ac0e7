//! ListParts.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::origin::ClientError;
use crate::s3::{Reply, S3Error, STANDARD, headers, number, xml, xml_reply};
use crate::staging::multipart::authorize;
use crate::staging::request::WriteRequest;

const MAX_LISTED_PARTS: u64 = 1000;

pub async fn serve(incoming: &WriteRequest) -> Result<Reply, ClientError> {
    let (open, target) = (authorize::open_upload(incoming).await?, &incoming.call.target);
    let invalid = |name| S3Error::bad_request("InvalidArgument", format!("{name} must be a whole number."));
    let parameter = |name, default| {
        target
            .query
            .get(name)
            .filter(|text| !text.is_empty())
            .map_or(Ok(default), |text| number(text).ok_or_else(|| invalid(name)))
    };
    let (marker, limit) =
        (parameter("part-number-marker", 0)?, parameter("max-parts", MAX_LISTED_PARTS)?.min(MAX_LISTED_PARTS));

    let staged = open.store.load_parts(&open.group).await.map_err(S3Error::from)?;
    let mut parts: BTreeMap<_, _> = staged.iter().map(|part| (u64::from(part.number), part.name(true))).collect();
    if let Some(upload) = open.at_origin() {
        parts
            .extend(incoming.as_caller().list_parts(&upload).await?.into_iter().map(|part| (part.number.into(), part)));
    }
    let mut rest = parts.range(marker + 1..);
    let page: Vec<_> = rest.by_ref().take(limit as usize).collect();
    let now = humantime::format_rfc3339_millis(SystemTime::now());
    let fields = [
        ("Bucket", target.bucket.clone()),
        ("Key", target.key.clone()),
        ("UploadId", target.query.get("uploadId").unwrap_or_default().to_owned()),
        ("StorageClass", open.record.to.header(headers::STORAGE_CLASS.as_str()).unwrap_or(STANDARD).to_owned()),
        ("PartNumberMarker", marker.to_string()),
        ("NextPartNumberMarker", page.last().map_or(0, |(number, _)| **number).to_string()),
        ("MaxParts", limit.to_string()),
        ("IsTruncated", rest.next().is_some().to_string()),
    ];
    let fields =
        fields.into_iter().chain(open.record.to.algorithm().map(|algorithm| ("ChecksumAlgorithm", algorithm.name())));
    let entries = page.iter().map(|(_, part)| {
        format!(
            "<Part>{}<LastModified>{now}</LastModified><Size>{}</Size></Part>",
            part.fields(),
            part.size.unwrap_or(0)
        )
    });
    let content: String = fields.map(|(name, text)| xml::element(name, &text)).chain(entries).collect();
    Ok(xml_reply(xml::document("ListPartsResult", &content)))
}

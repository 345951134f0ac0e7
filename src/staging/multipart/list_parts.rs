//! ListParts. Of the staged parts' records, it reads only those of the page.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, header};

use crate::clock;
use crate::origin::ClientError;
use crate::s3::{HeadersExt, MAX_PARTS, PartName, Reply, S3Error, STANDARD, headers, number, xml, xml_reply};
use crate::staging::multipart::authorize;
use crate::staging::multipart::upload::OpenUpload;
use crate::staging::request::WriteRequest;
use crate::staging::store::{CALLS_AT_ONCE, PARTS, Part};

const MAX_LISTED_PARTS: u64 = 1000;
/// Stores give dates in whole seconds.
const DATE_TOLERANCE: Duration = Duration::from_secs(2);

/// One moment by this node's clock and by the origin's, which may be far apart.
struct Clocks {
    here: SystemTime,
    origin: SystemTime,
}

impl Clocks {
    fn at_reply(headers: &HeaderMap) -> Self {
        let origin = headers.text(header::DATE).and_then(|date| httpdate::parse_http_date(date).ok());
        Self { here: clock::wall(), origin: origin.unwrap_or_else(clock::wall) }
    }

    /// That takes a node which had not heard of the hand-over, so a close call goes to the origin's part.
    fn is_staged_newer(&self, staged: SystemTime, at_origin: SystemTime) -> bool {
        let age_at_origin = self.origin.duration_since(at_origin).unwrap_or_default();
        self.here.duration_since(staged).unwrap_or_default() < age_at_origin.saturating_sub(DATE_TOLERANCE)
    }
}

pub async fn serve(incoming: &WriteRequest) -> Result<Reply, ClientError> {
    let (mut open, origin_headers) = authorize::open_upload(incoming).await?;
    let (clocks, target) = (Clocks::at_reply(&origin_headers), &incoming.call.target);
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

    // A client may complete just what is listed.
    open.find_hand_over(incoming).await?;
    let (page, is_truncated) =
        page(incoming, &open, &clocks, marker.min(MAX_PARTS.into()) as u32, limit as usize).await?;
    let fields = [
        ("Bucket", target.bucket.clone()),
        ("Key", target.key.clone()),
        ("UploadId", target.query.get("uploadId").unwrap_or_default().to_owned()),
        ("StorageClass", open.record.to.header(headers::STORAGE_CLASS.as_str()).unwrap_or(STANDARD).to_owned()),
        ("PartNumberMarker", marker.to_string()),
        ("NextPartNumberMarker", page.last().map_or(0, |(part, _)| part.number).to_string()),
        ("MaxParts", limit.to_string()),
        ("IsTruncated", is_truncated.to_string()),
    ];
    let fields =
        fields.into_iter().chain(open.record.to.algorithm().map(|algorithm| ("ChecksumAlgorithm", algorithm.name())));
    let entries = page.iter().map(|(part, date)| {
        let (date, size) = (humantime::format_rfc3339_millis(UNIX_EPOCH.max(*date)), part.size.unwrap_or(0));
        format!("<Part>{}<LastModified>{date}</LastModified><Size>{size}</Size></Part>", part.fields())
    });
    let content: String = fields.map(|(name, text)| xml::element(name, &text)).chain(entries).collect();
    Ok(xml_reply(xml::document("ListPartsResult", &content)))
}

/// The parts after `marker` with their dates, and whether more follow.
async fn page(
    incoming: &WriteRequest,
    open: &OpenUpload,
    clocks: &Clocks,
    marker: u32,
    limit: usize,
) -> Result<(Vec<(PartName, SystemTime)>, bool), ClientError> {
    let entries = open.store.list(&open.group.under(PARTS)).await.map_err(S3Error::from)?;
    let numbered =
        entries.iter().filter_map(|it| Some((it.name.rsplit_once('.')?.1.parse().ok()?, (None, it.modified))));
    // A staged part has no name until its record is read.
    let mut parts: BTreeMap<u32, (Option<PartName>, SystemTime)> = numbered.collect();
    let mut is_truncated = false;
    if let Some(upload) = open.at_origin() {
        let there = incoming.as_caller().page_of_parts(&upload, marker, Some(limit.max(1) as i32)).await?;
        is_truncated = there.is_truncated;
        // Beyond the origin's page, a staged part may have been replaced.
        if let Some((last, _)) = there.parts.last().filter(|_| is_truncated) {
            parts.retain(|number, _| *number <= last.number);
        }
        for (part, date) in there.parts {
            let dates = parts.get(&part.number).map(|(_, staged)| *staged).zip(date);
            if !dates.is_some_and(|(staged, at_origin)| clocks.is_staged_newer(staged, at_origin)) {
                parts.insert(part.number, (Some(part), date.unwrap_or(UNIX_EPOCH)));
            }
        }
    }
    let rest = parts.split_off(&(marker + 1));
    is_truncated |= rest.len() > limit;
    let loads = stream::iter(rest).take(limit).map(|(number, (name, date))| async move {
        let name = match name {
            None => open.store.load::<Part>(&open.group.part_name(number)).await?.map(|part| part.name(true)),
            name => name,
        };
        Ok::<_, S3Error>(name.map(|name| (name, date)))
    });
    let page: Vec<_> = loads.buffered(CALLS_AT_ONCE).try_collect().await?;
    Ok((page.into_iter().flatten().collect(), is_truncated))
}

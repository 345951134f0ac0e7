//! UploadPart.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use http::header;
use parking_lot::Mutex;

use crate::auth::Upload;
use crate::faults;
use crate::origin::ClientError;
use crate::s3::{
    Algorithm, ByteStream, Checksum, HeadersExt, MAX_PART_BYTES, MAX_PARTS, Reply, S3Error, Target, empty_reply,
    headers, number, to_base64,
};
use crate::staging::admit;
use crate::staging::multipart::upload::OpenUpload;
use crate::staging::receive::receive;
use crate::staging::request::WriteRequest;
use crate::staging::store::Part;
use crate::staging::write_through::WriteThroughReason;

pub struct Admitted {
    pub open: OpenUpload,
    pub number: u32,
    pub size: u64,
    pub data_name: String,
}

/// Where a part goes.
pub enum Placed {
    Stage(Box<Admitted>),
    /// The origin's own upload.
    Origin(Target),
}

/// Decides before a byte of the body is read.
pub async fn admit(
    incoming: &WriteRequest,
    length: Option<u64>,
    checksums: Vec<Algorithm>,
) -> Result<Placed, ClientError> {
    let given = incoming
        .call
        .target
        .query
        .get("partNumber")
        .and_then(number)
        .filter(|given| (1..=MAX_PARTS.into()).contains(given));
    let number = given
        .ok_or_else(|| S3Error::bad_request("InvalidArgument", "The part number must be from 1 to 10000."))?
        as u32;
    let open = OpenUpload::require(incoming).await?;
    // A part that replaces another destroys it, so a remembered permit will not do.
    if open.at_origin().is_none()
        && open.store.get_document(&open.group.part_name(number)).await.map_err(S3Error::from)?.is_some()
    {
        admit::new_permit(incoming, open.record.to.header_map()).await?;
    }
    let data_name = open.group.new_data_name(number);
    if let Some(at_origin) = open.at_origin() {
        return Ok(Placed::Origin(at_origin));
    }
    match reserve(incoming, &open, length, checksums, &data_name).await {
        Ok(size) => Ok(Placed::Stage(Box::new(Admitted { open, number, size, data_name }))),
        Err(reason) => {
            let _lock = incoming.staging.recent.lock(&open.group).await;
            Ok(Placed::Origin(OpenUpload::require(incoming).await?.hand_to_origin(incoming, reason).await?))
        }
    }
}

async fn reserve(
    incoming: &WriteRequest,
    open: &OpenUpload,
    length: Option<u64>,
    checksums: Vec<Algorithm>,
    data_name: &str,
) -> Result<u64, WriteThroughReason> {
    // Its source is no pending write. The origin copies within itself, where a stage would fetch and send the data.
    if incoming.call.headers.contains_key(headers::COPY_SOURCE) {
        return Err(WriteThroughReason::PartCopy);
    }
    admit::check_headers(incoming)?;
    if checksums.len() > 1
        || open.record.to.algorithm().is_some_and(|algorithm| checksums.iter().any(|stated| *stated != algorithm))
    {
        return Err(WriteThroughReason::Header);
    }
    let size = length.filter(|size| *size <= MAX_PART_BYTES).ok_or(WriteThroughReason::Size)?;
    if !open.store.reserve(data_name, size).await {
        incoming.staging.make_room();
        return Err(WriteThroughReason::Full);
    }
    Ok(size)
}

pub async fn stage(incoming: &WriteRequest, admitted: Admitted, upload: Upload) -> Result<Reply, S3Error> {
    let Admitted { open, number, size, data_name: data } = admitted;
    // The move needs the upload's kind of checksum for each part, also where the client gives none.
    let lacking = open.record.to.algorithm().filter(|_| admit::stated_algorithms(incoming, &upload).is_empty());
    let (body, computed) = with_checksum(upload.body, lacking);
    let stored = receive(&*open.store, &data, size, body, upload.content_md5).await?;
    faults::crash_point("data_stored");
    let checksum =
        computed().or_else(|| admit::checksum_in_headers(incoming)).or_else(|| upload.trailer.get()?.checked());
    let part = Part { number, size, etag: stored.etag, checksum, data, sums: stored.sums, label: None };
    open.store.save(&open.group.part_name(number), &part).await?;
    let mut reply = empty_reply();
    reply.headers_mut().set(header::ETAG, &part.etag);
    part.checksum.iter().for_each(|checksum| reply.headers_mut().set(checksum.algorithm.header(), &checksum.value));
    Ok(reply)
}

/// The same bytes, and a way to learn their checksum afterwards.
pub fn with_checksum(
    body: ByteStream,
    algorithm: Option<Algorithm>,
) -> (ByteStream, impl FnOnce() -> Option<Checksum>) {
    let hasher = Arc::new(Mutex::new(algorithm.map(Algorithm::hasher)));
    let hashing = hasher.clone();
    let body = body.inspect_ok(move |piece| hashing.lock().iter_mut().for_each(|hasher| hasher.update(piece)));
    let checksum = move || Some(Checksum { algorithm: algorithm?, value: to_base64(&hasher.lock().take()?.digest()) });
    (body.boxed(), checksum)
}

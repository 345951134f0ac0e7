//! UploadPart.

use http::header;

use crate::auth::Upload;
use crate::origin::ClientError;
use crate::s3::{Algorithm, HeadersExt, MAX_PART_BYTES, MAX_PARTS, S3Error, Target, empty_reply, headers, number};
use crate::staging::admit;
use crate::staging::multipart::upload::{OpenUpload, redirected};
use crate::staging::receive::{Received, Slot};
use crate::staging::request::{Routed, WriteRequest};
use crate::staging::store::{Part, StageError};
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
    if let Some(at_origin) = open.at_origin() {
        return Ok(Placed::Origin(at_origin));
    }
    let earlier = match open.store.outage() {
        Some(outage) => Err(outage),
        None => open.store.get_document(&open.group.part_name(number)).await,
    };
    // A part that replaces another destroys it, so a remembered permit will not do.
    if matches!(earlier, Ok(Some(_))) {
        admit::new_permit(incoming, open.record.to.header_map()).await?;
    }
    let data_name = open.group.new_data_name(number);
    let reserved = match earlier {
        Ok(_) => reserve(incoming, &open, length, checksums, &data_name).await,
        Err(_) => Err(WriteThroughReason::Unreachable),
    };
    match reserved {
        Ok(size) => Ok(Placed::Stage(Box::new(Admitted { open, number, size, data_name }))),
        Err(reason) => hand_to_origin(incoming, &open, reason).await.map(Placed::Origin),
    }
}

async fn hand_to_origin(
    incoming: &WriteRequest,
    open: &OpenUpload,
    reason: WriteThroughReason,
) -> Result<Target, ClientError> {
    let lock = incoming.staging.recent.lock(&open.group).await;
    Ok(OpenUpload::require(incoming).await?.hand_to_origin(incoming, reason, Some(lock)).await?)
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

pub async fn stage(incoming: &WriteRequest, admitted: Admitted, upload: Upload) -> Result<Routed, S3Error> {
    let Admitted { open, number, size, data_name } = admitted;
    // The move needs the upload's kind of checksum for each part, also where the client gives none.
    let lacking = open.record.to.algorithm().filter(|_| admit::stated_algorithms(incoming, &upload).is_empty());
    let mut received = Received::new(upload, size, &open.store);
    let slot = Slot { store: &open.store, group: &open.group, number, data_name };
    let staged = async { save(&open, received.store(incoming, slot, lacking).await?).await };
    let part = match staged.await {
        Ok(part) => part,
        Err(error) => {
            let upload = received.after_failure(incoming, error)?;
            return match hand_to_origin(incoming, &open, WriteThroughReason::Unreachable).await {
                Ok(at_origin) => Ok(Routed::Declined(redirected(incoming, &at_origin).into(), upload)),
                Err(error) => error.into_reply().map(Routed::Answered),
            };
        }
    };
    let mut reply = empty_reply();
    reply.headers_mut().set(header::ETAG, &part.etag);
    part.checksum.iter().for_each(|checksum| reply.headers_mut().set(checksum.algorithm.header(), &checksum.value));
    Ok(Routed::Answered(reply))
}

/// It has two tries, as a failure sends all the rest of the upload to the origin.
async fn save(open: &OpenUpload, part: Part) -> Result<Part, StageError> {
    let name = open.group.part_name(part.number);
    if open.store.save(&name, &part).await.is_err() {
        open.store.save(&name, &part).await?;
    }
    Ok(part)
}

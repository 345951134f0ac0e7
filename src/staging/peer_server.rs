//! Answers a peer's calls on this node's disk stage, and on the uploads that it knows of in a bucket.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode, header};

use crate::cluster::rpc::json;
use crate::faults;
use crate::net::Body;
use crate::s3::{ByteStream, MAX_PART_BYTES, S3Error, from_base64, to_base64};
use crate::staging::Staging;
use crate::staging::multipart::upload::no_such_upload;
use crate::staging::store::{Call, DiskCall, Group, Receipt, StageError, summed};

fn refusal(error: StageError) -> S3Error {
    match error {
        StageError::Lost(what) => S3Error::new(StatusCode::GONE, "Lost", what),
        StageError::Unavailable(why) | StageError::Throttled(why) => S3Error::unavailable(why),
        StageError::Body(error) => error,
    }
}

impl Staging {
    /// The asking node has had the origin's word on its caller.
    pub async fn answer_peer(
        &self,
        DiskCall { stage, call }: DiskCall,
        body: ByteStream,
    ) -> Result<Response<Body>, S3Error> {
        let is_about_bucket =
            matches!(call, Call::FindUpload { .. } | Call::HandToOrigin { .. } | Call::CloseUpload { .. });
        let own = self.own_stores().find(|store| store.name() == stage && store.is_bucket() == is_about_bucket);
        let own = own.ok_or_else(|| S3Error::unavailable(format!("This node has no stage {stage}.")))?;
        // A peer's write can do without this disk, and so does not wait for one that hangs. A read may have no other.
        let disk = self.disk_for_peers.as_ref().unwrap_or(&own);
        let group_of = |name: &str| {
            Group::of_name(name).ok_or_else(|| S3Error::bad_request("InvalidRequest", "Not the name of an upload."))
        };
        match call {
            Call::PutDocument { name, base64 } => {
                let bytes =
                    from_base64(&base64).ok_or_else(|| S3Error::bad_request("InvalidRequest", "Not base64."))?;
                json(&disk.put_document(&name, bytes.into()).await.map_err(refusal)?)
            }
            Call::GetDocument { name } => {
                json(&disk.get_document(&name).await.map_err(refusal)?.map(|document| to_base64(&document)))
            }
            Call::List { prefix } => json(&disk.list(&prefix).await.map_err(refusal)?),
            Call::Delete { name } => json(&disk.delete(&name).await.map_err(refusal)?),
            Call::Reserve { name, size } => {
                let fits = disk.reserve(&name, size).await;
                if !fits {
                    self.make_room();
                }
                json(&fits)
            }
            Call::PutData { size, .. } | Call::PutCopy { size, .. } if size > MAX_PART_BYTES => {
                Err(S3Error::bad_request("EntityTooLarge", "No part is larger than 5 GiB."))
            }
            Call::PutData { name, size } => {
                let (body, crc) = summed(body);
                json(&Receipt { stored: disk.put_data(&name, size, body).await.map_err(refusal)?, crc: crc() })
            }
            Call::PutCopy { name, size } => {
                faults::crash_point("copy_begun");
                let (body, crc) = summed(body);
                disk.put_copy(&name, size, body).await.map_err(refusal)?;
                json(&Receipt { stored: (), crc: crc() })
            }
            Call::LinkData { part, name } => json(&disk.link_data(&part, &name).await.map_err(refusal)?),
            Call::ReadData { part, range } => {
                let len = range.end.min(part.size).saturating_sub(range.start);
                let mut data = own.read_data(&part, range).map_err(refusal);
                // So that a missing file is answered with a status.
                let first = data.try_next().await?;
                let mut response = Response::new(stream::iter(first.map(Ok)).chain(data).boxed().into());
                response.headers_mut().insert(header::CONTENT_LENGTH, len.into());
                Ok(response)
            }
            Call::Confirm { id } => {
                let missing = || S3Error::unavailable("This node has no record of the write.");
                let record = disk.load_record(&id).await.map_err(refusal)?.ok_or_else(missing)?;
                self.mover.expect(&own, record.clone());
                json(&disk.confirm(&record).await.map_err(refusal)?)
            }
            Call::HandOver(message) => json(&self.take_up(&own, &message).await.map_err(refusal)?),
            Call::FindUpload { name } if self.is_closed(&own, &group_of(&name)?) => Err(no_such_upload()),
            Call::FindUpload { name } => json(&self.remembered(&own, &group_of(&name)?)),
            Call::HandToOrigin { name, origin_upload_id } => {
                json(&self.hand_over_here(&own, &group_of(&name)?, &origin_upload_id).await.map_err(refusal)?)
            }
            Call::CloseUpload { name, origin_upload_id, is_freed } => {
                json(&self.close_for_peer(&own, &group_of(&name)?, origin_upload_id, is_freed).await.map_err(refusal)?)
            }
        }
    }
}

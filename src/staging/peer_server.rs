//! Answers a peer's calls on this node's disk stage.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode, header};

use crate::cluster::rpc::json;
use crate::net::Body;
use crate::s3::{ByteStream, MAX_PART_BYTES, S3Error, from_base64, to_base64};
use crate::staging::Staging;
use crate::staging::store::{Call, DiskCall, Receipt, StageError, WriteId, summed};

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
        let disk = self.disk().filter(|disk| disk.name() == stage);
        let disk = disk.ok_or_else(|| S3Error::unavailable(format!("This node has no stage {stage}.")))?;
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
            Call::Reserve { name, size } => json(&disk.reserve(&name, size).await),
            Call::PutData { size, .. } if size > MAX_PART_BYTES => {
                Err(S3Error::bad_request("EntityTooLarge", "No part is larger than 5 GiB."))
            }
            Call::PutData { name, size } => {
                let (body, crc) = summed(body);
                json(&Receipt { stored: disk.put_data(&name, size, body).await.map_err(refusal)?, crc: crc() })
            }
            Call::ReadData { part, range } => {
                let len = range.end.min(part.size).saturating_sub(range.start);
                let mut data = disk.read_data(&part, range).map_err(refusal);
                // So that a missing file is answered with a status.
                let first = data.try_next().await?;
                let mut response = Response::new(stream::iter(first.map(Ok)).chain(data).boxed().into());
                response.headers_mut().insert(header::CONTENT_LENGTH, len.into());
                Ok(response)
            }
            Call::HandOver { id, is_awaited } => json(&self.take_up(&id, is_awaited).await.map_err(refusal)?),
        }
    }

    /// Takes up the move of a write on this node's disk that a peer has committed or is waiting for.
    async fn take_up(&self, id: &WriteId, is_awaited: bool) -> Result<(), StageError> {
        let disk = self.disk().ok_or_else(|| StageError::Unavailable("this node has no disk stage".to_owned()))?;
        if let Some(job) = self.mover.adopt(&disk, id).await? {
            job.reload_record().await;
            if is_awaited {
                job.state().set_awaited();
            }
            self.mover.wake(&job);
            job.state().check_not_lost()?;
        }
        Ok(())
    }
}

//! AbortMultipartUpload.

use http::{StatusCode, header};

use crate::origin::ClientError;
use crate::s3::{Reply, S3Error, empty_reply};
use crate::staging::multipart::authorize;
use crate::staging::multipart::home::Closing;
use crate::staging::multipart::upload::locate;
use crate::staging::request::WriteRequest;

pub async fn serve(incoming: &WriteRequest) -> Result<Reply, ClientError> {
    let _lock = incoming.staging.recent.lock(&locate(incoming)?.1).await;
    let (open, _) = authorize::open_upload(incoming).await?;
    incoming.cache_writer().zip(open.at_origin()).inspect(|(writer, upload)| writer.note_abort(upload));
    open.close(incoming, Closing::Aborted).await.map_err(S3Error::from)?;
    let mut reply = empty_reply();
    *reply.status_mut() = StatusCode::NO_CONTENT;
    reply.headers_mut().remove(header::CONTENT_LENGTH);
    Ok(reply)
}

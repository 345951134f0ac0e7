//! The entry to staging. Each write is answered from a stage, or declined and left to the origin.

use http::Method;

use crate::auth::{S3Request, Upload};
use crate::origin::ClientError;
use crate::s3::{Operation, S3Error};
use crate::staging::multipart::part::{self, Placed};
use crate::staging::multipart::upload::redirected;
use crate::staging::multipart::{abort, complete, create, list_parts};
use crate::staging::request::WriteRequest;
use crate::staging::store::UploadId;
use crate::staging::{admit, copy, put};

pub use crate::staging::request::Routed;

/// The origin knows nothing of such an upload, so its ListParts comes here too.
pub fn is_about_staged_upload(call: &S3Request) -> bool {
    !call.target.key.is_empty() && call.target.query.get("uploadId").is_some_and(UploadId::is_ours)
}

pub async fn serve(incoming: WriteRequest, upload: Upload) -> Result<Routed, S3Error> {
    let (call, target) = (&incoming.call, &incoming.call.target);
    if is_about_staged_upload(call) {
        return Box::pin(serve_upload(incoming, upload)).await;
    }
    let rules = incoming.staging.rules.load_full();
    let rule = rules.for_object(&target.bucket, &target.key);
    let reason = match call.operation {
        Operation::PutObject if rule.stage.is_some() => {
            match put::admit(&incoming, rule, upload.length, admit::stated_algorithms(&incoming, &upload)).await {
                Ok(admitted) => return Box::pin(put::stage(&incoming, admitted, upload)).await,
                Err(reason) => reason,
            }
        }
        Operation::CopyObject if rule.stage.is_some() && is_empty(&upload) => {
            let reply = Box::pin(copy::object(&incoming, rule)).await?;
            return Ok(reply.map_or_else(|| Routed::Declined(incoming.into(), upload), Routed::Answered));
        }
        Operation::CreateMultipartUpload if rule.stage.is_some() && target.query.has_only(|name| name == "uploads") => {
            match create::serve(&incoming, rule).await {
                Ok(reply) => return Ok(Routed::Answered(reply)),
                Err(reason) => reason,
            }
        }
        _ => return Ok(Routed::Declined(incoming.into(), upload)),
    };
    reason.count(target);
    Ok(Routed::Declined(incoming.into(), upload))
}

fn is_empty(upload: &Upload) -> bool {
    upload.length.unwrap_or(0) == 0
}

/// By the method, as the origin could not even refuse a malformed call on an upload that it does not know.
async fn serve_upload(incoming: WriteRequest, upload: Upload) -> Result<Routed, S3Error> {
    if incoming.call.operation == Operation::UploadPart
        && is_empty(&upload)
        && let Some(outcome) = Box::pin(copy::part(&incoming)).await.transpose()
    {
        return outcome.or_else(ClientError::into_reply).map(Routed::Answered);
    }
    let outcome = match incoming.call.method {
        Method::PUT => {
            match part::admit(&incoming, upload.length, admit::stated_algorithms(&incoming, &upload)).await {
                Ok(Placed::Stage(admitted)) => return part::stage(&incoming, *admitted, upload).await,
                Ok(Placed::Origin(at_origin)) => {
                    return Ok(Routed::Declined(redirected(&incoming, &at_origin).into(), upload));
                }
                Err(error) => Err(error),
            }
        }
        Method::GET => list_parts::serve(&incoming).await,
        Method::DELETE => abort::serve(&incoming).await,
        Method::POST => Ok(complete::serve(&incoming, upload).await?),
        _ => return Ok(Routed::Declined(incoming.into(), upload)),
    };
    outcome.or_else(ClientError::into_reply).map(Routed::Answered)
}

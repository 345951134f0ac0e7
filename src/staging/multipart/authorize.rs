//! An Abort and a ListParts each need a right of their own, and only the origin knows who has it. So the client's own
//! request goes to the origin first: on the real upload if there is one, and else on an empty one made for it.

use http::HeaderMap;

use crate::origin::{ClientError, Payload, S3Client};
use crate::s3::{S3Error, Target};
use crate::staging::multipart::upload::{OpenUpload, no_such_upload, redirected};
use crate::staging::own_uploads;
use crate::staging::request::WriteRequest;
use crate::telemetry::trace;

/// The call's upload and the headers of the origin's reply, or the origin's refusal of the call.
pub async fn open_upload(incoming: &WriteRequest) -> Result<(OpenUpload, HeaderMap), ClientError> {
    let open = OpenUpload::load(incoming).await?.ok_or_else(no_such_upload)?;
    at_origin(incoming, &open).await.map(|headers| (open, headers))
}

async fn at_origin(incoming: &WriteRequest, open: &OpenUpload) -> Result<HeaderMap, ClientError> {
    if let Some(upload) = open.at_origin() {
        match send(incoming, &upload).await {
            // That says nothing of the caller's rights, and the staged parts are still there.
            Err(error) if error.code().as_deref() == Some("NoSuchUpload") => {}
            outcome => return outcome,
        }
    }
    let (incoming, to, node) = (incoming.clone(), open.record.to.clone(), S3Client::as_node(&incoming.origin));
    // Amazon S3 grants more to whoever began an upload, so no other caller may begin the empty one.
    let is_initiator = incoming.staging.recent.initiators.get(&open.group) == Some(incoming.call.identity_id());
    let initiator = if is_initiator { incoming.as_caller() } else { node.clone() };
    // A task of its own, so that the empty upload is aborted even if the client hangs up.
    let task = tokio::spawn(trace::carry(async move {
        let created = match own_uploads::create(&initiator, &to.target(), to.header_map()).await {
            // The right to write may have ended, and the right to abort not.
            Err(ClientError::Refused(_)) if is_initiator => {
                own_uploads::create(&node, &to.target(), to.header_map()).await
            }
            created => created,
        };
        let unasked = |error| S3Error::unavailable(format!("The origin cannot be asked about this call: {error}."));
        let upload = to.target().with("uploadId", created.map_err(unasked)?.0);
        let outcome = send(&incoming, &upload).await;
        if outcome.is_err() || incoming.call.method != http::Method::DELETE {
            own_uploads::abort(node, upload).await;
        }
        outcome
    }));
    task.await.unwrap_or_else(|_| Err(S3Error::internal("The call was broken off.").into()))
}

async fn send(incoming: &WriteRequest, upload: &Target) -> Result<HeaderMap, ClientError> {
    let reply = incoming.as_caller().call(&redirected(incoming, upload).call.outgoing(), Payload::EMPTY).await?;
    Ok(reply.into_parts().0.headers)
}

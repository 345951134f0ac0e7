//! The flow of every call that is not a GET or HEAD: into a stage, or through to the origin.

pub mod form;
pub mod forward;

use std::sync::Arc;

use http::{Response, header};

use crate::auth::{Keyring, S3Request, Upload};
use crate::net::Body;
use crate::origin::{Origin, Origins};
use crate::s3::{ByteStream, HeadersExt, Operation, Reply, S3Error, Target};
use crate::staging::keep_alive::KeepAlive;
use crate::staging::ordering::copy;
use crate::staging::route::{self, Routed};
use crate::staging::{Staging, WriteRequest, refuse_reserved};

/// Amazon S3 takes 5 GiB in one request, and MinIO this much.
const MAX_BODY_BYTES: u64 = 5 << 40;

pub struct Writer {
    pub origins: Arc<Origins>,
    pub keyring: Arc<Keyring>,
    pub staging: Arc<Staging>,
}

impl Writer {
    pub async fn serve(
        &self,
        origin: &Arc<Origin>,
        call: S3Request,
        raw: ByteStream,
    ) -> Result<Response<Body>, S3Error> {
        let is_elsewhere = |source: &Target| {
            self.origins.for_bucket(&source.bucket).is_ok_and(|other| other.endpoint != origin.endpoint)
        };
        if copy::source(&call).is_some_and(|source| source.readings.first().is_some_and(is_elsewhere)) {
            return Err(S3Error::not_implemented(
                "The two buckets are at different origins, and one cannot copy from the other.",
            ));
        }
        call.headers
            .keys()
            .map(|name| name.as_str())
            .chain(call.target.query.iter().map(|(name, _)| name))
            .try_for_each(refuse_reserved)?;
        let upload = Upload::new(&call, raw)?;
        if upload.length.is_some_and(|length| length > MAX_BODY_BYTES) {
            return Err(S3Error::bad_request("EntityTooLarge", "A request's body may have at most 5 TiB."));
        }
        let _writing = self.staging.note_client_write();
        let keep_alive = KeepAlive::of(&call);
        let incoming = WriteRequest {
            staging: self.staging.clone(),
            origin: origin.clone(),
            call,
            keep_alive: keep_alive.clone(),
        };
        let call = &incoming.call;
        let changed = (call.operation != Operation::UploadPart).then(|| call.target.clone());
        let boundary = call.headers.text(header::CONTENT_TYPE).and_then(crate::s3::form::boundary);
        let reply = match boundary.filter(|_| call.operation == Operation::PostObject) {
            Some(boundary) => form::forward(&incoming, &self.keyring, boundary, upload).await?,
            None => keep_alive.around(stage_or_forward(incoming, upload)).await?,
        };
        if let Some(changed) = changed.filter(|_| reply.status().is_success()) {
            self.staging.losses.check(&changed).await;
        }
        Ok(reply.map(Body::from))
    }
}

async fn stage_or_forward(incoming: WriteRequest, upload: Upload) -> Result<Reply, S3Error> {
    match route::serve(incoming, upload).await? {
        Routed::Answered(reply) => Ok(reply),
        Routed::Declined(incoming, upload) => forward::forward(&incoming, upload).await,
    }
}

//! Sends a call to the origin in order with the pending writes that it touches, and with the cache.

pub mod copy;
pub mod exclusive;
pub mod fenced;
pub mod pending;

use crate::metadata::effect::Effect;
use crate::origin::{OriginRequest, Payload};
use crate::s3::{Reply, S3Error};
use crate::staging::request::WriteRequest;

/// Sends `request` in place of the client's own call.
pub async fn send(incoming: &WriteRequest, request: OriginRequest, payload: Payload) -> Result<Reply, S3Error> {
    let call = &incoming.call;
    let body = if let Payload::Bytes(bytes) = &payload { Some(bytes.clone()) } else { None };
    let effect = Effect::of(call, body.as_deref());
    pending::prepare(incoming, &effect, body).await?;
    Ok(match payload {
        Payload::Bytes(body) => {
            pending::send(incoming, request, |request| {
                incoming.send_fenced(&effect, request, Payload::Bytes(body.clone()))
            })
            .await?
        }
        stream => incoming.send_fenced(&effect, request, stream).await?,
    })
}

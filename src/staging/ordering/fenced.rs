//! Sends a call behind a fence, and invalidates what it has changed. What the origin refuses changes nothing.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::{Method, header};
use tokio::sync::Semaphore;

use crate::metadata::effect::Effect;
use crate::metadata::fence::Fence;
use crate::origin::{OriginRequest, Payload, SendError, SendErrorKind, hang_up};
use crate::s3::{Operation, Reply, collect, headers, once, xml};
use crate::staging::linger::linger;
use crate::staging::request::WriteRequest;

/// How long a call goes on after its client has hung up. Otherwise anybody could leave a refusal in doubt.
const LINGER: Duration = Duration::from_secs(5);
static LINGERING: Semaphore = Semaphore::const_new(256);
/// The reply to a DeleteObjects repeats each key, with an error at worst.
const MAX_DELETE_REPLY_BYTES: usize = 32 << 20;

impl WriteRequest {
    /// Sends `request`, as the caller, in place of the client's own call.
    pub async fn send_fenced(
        &self,
        effect: &Effect,
        request: OriginRequest,
        payload: Payload,
    ) -> Result<Reply, SendError> {
        let mut origin_fence = self.fence_origin(effect).await?;
        let (incoming, fence, earlier) = (self.clone(), self.fence(effect), self.staging.earlier_writes(effect.keys()));
        let sending = async move {
            let document = if let Payload::Bytes(bytes) = &payload { bytes.clone() } else { Default::default() };
            let reply = match incoming.origin.send(incoming.call.signer(), &request, payload).await {
                Err(failure) if !failure.may_land() => {
                    fence.cancel();
                    return Err(failure);
                }
                sent => sent?,
            };
            let (call, in_doubt) = (&incoming.call, |error| SendError { error, kind: SendErrorKind::MayLand });
            if reply.status() == 200 && call.operation == Operation::DeleteObjects {
                let (head, body) = reply.into_parts();
                let body = collect(body, MAX_DELETE_REPLY_BYTES).await.map_err(in_doubt)?;
                let done = Effect::of_delete_objects(&call.target.bucket, &document, &body);
                let changes: HashSet<_> = done.changes(&incoming.origin).into_iter().collect();
                earlier.only_at(done.keys()).supersede();
                fence.lift_for(|change| changes.contains(change));
                if let Some(origin_fence) = origin_fence.as_mut().filter(|_| !xml::is_error(&body)) {
                    let deleted: HashSet<_> = done.keys().iter().map(|it| it.with_slashes().resolved().key).collect();
                    origin_fence.keys.retain(|key| matches!(done, Effect::Bucket(_)) || deleted.contains(&key.key));
                    origin_fence.confirm(None).await.map_err(in_doubt)?;
                }
                return Ok(Reply::from_parts(head, once(body)));
            }
            if reply.status().is_success() {
                earlier.supersede();
            }
            let reply = incoming.confirm(origin_fence.as_ref(), reply).await.map_err(in_doubt)?;
            // A Complete or a copy answers 200 at once, and is done only when its body ends.
            let may_be_running = call.method == Method::POST || call.headers.contains_key(headers::COPY_SOURCE);
            if may_be_running && reply.status() == 200 && !reply.headers().contains_key(header::CONTENT_LENGTH) {
                return Ok(lift_at_end(fence, reply));
            }
            fence.finalize(reply.status());
            Ok(reply)
        };
        let finish = |sending| tokio::time::timeout(LINGER, hang_up::after_hang_up(sending)).map(drop);
        linger(sending.boxed(), &LINGERING, finish).await
    }
}

fn lift_at_end(fence: Fence, reply: Reply) -> Reply {
    reply.map(|body| {
        let pieces = stream::try_unfold((body, fence), |(mut body, fence)| async move {
            let Some(piece) = body.try_next().await? else {
                fence.lift();
                return Ok(None);
            };
            Ok(Some((piece, (body, fence))))
        });
        pieces.boxed()
    })
}

//! A staged PutObject.

use std::sync::Arc;

use http::header;

use crate::auth::Upload;
use crate::config::Rule;
use crate::metadata::effect::Effect;
use crate::origin::ClientError;
use crate::s3::{Algorithm, HeadersExt, MAX_PART_BYTES, Reply, S3Error, empty_reply, headers, stream};
use crate::staging::admit;
use crate::staging::commit::{Draft, Outcome, commit, conditional_put, to_its_end};
use crate::staging::lookup::IfLost;
use crate::staging::migrate::transfer::Transfer;
use crate::staging::receive::{Received, Slot};
use crate::staging::recent::Permit;
use crate::staging::request::{Routed, WriteRequest};
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Destination, Group, StagedWrite, Store};
use crate::staging::write_through::WriteThroughReason;

pub struct Admitted {
    plan: Plan,
    store: Arc<dyn Store>,
    to: Destination,
    permit: Permit,
    group: Group,
    data_name: String,
    size: u64,
}

/// Decides before a byte of the body is read.
pub async fn admit(
    incoming: &WriteRequest,
    rule: &Rule,
    length: Option<u64>,
    checksums: Vec<Algorithm>,
) -> Result<Admitted, WriteThroughReason> {
    let size = length
        .filter(|size| (rule.stage_min_size.0..=MAX_PART_BYTES).contains(size))
        .ok_or(WriteThroughReason::Size)?;
    let plan = incoming.staging.plan(rule).await?;
    // It would move as a part, and Garage takes no empty one.
    if plan.protocol.is_fenced && size == 0 {
        return Err(WriteThroughReason::Size);
    }
    let mut to = admit::destination(incoming, &plan)?;
    let names_algorithm = ["x-amz-sdk-checksum-algorithm", "x-amz-checksum-algorithm"]
        .iter()
        .any(|name| incoming.call.headers.contains_key(*name));
    match checksums.len() {
        1 => to.headers.retain(|(name, _)| !name.starts_with("x-amz-checksum-")),
        0 if !names_algorithm => {}
        _ => return Err(WriteThroughReason::Header),
    }
    let (permit, _) = admit::ask_origin(incoming, &plan, &to).await?;
    let group = Group::random();
    let data_name = group.new_data_name(1);
    let store = incoming.staging.place(&plan, &data_name, size).await?;
    admit::check_room_for_pointer(&to, &plan, &store)?;
    Ok(Admitted { plan, store, to, permit, group, data_name, size })
}

pub async fn stage(incoming: &WriteRequest, admitted: Admitted, upload: Upload) -> Result<Routed, S3Error> {
    let Admitted { plan, store, to, permit, group, data_name, size } = admitted;
    let mut received = Received::new(upload, size, &store);
    let part = match received.store(incoming, Slot { store: &store, group: &group, number: 1, data_name }, None).await {
        Ok(part) => part,
        Err(error) => {
            plan.note_failure(&error);
            let upload = received.after_failure(incoming, error)?;
            WriteThroughReason::Unreachable.count(&incoming.call.target);
            return Ok(Routed::Declined(incoming.clone().into(), upload));
        }
    };
    let checksum = part.checksum.clone();
    let draft = Draft { store, group, to, parts: vec![part], checksum, is_multipart: false, has_upload: false, permit };
    let incoming = incoming.clone();
    let committing = to_its_end(async move {
        let (tried, outcome) = commit(&incoming, &plan, draft).await;
        let write = &tried.write;
        let reply = match outcome {
            Ok(Outcome::Done(landed)) => {
                let mut reply = empty_reply();
                reply.headers_mut().extend(headers::filtered(&landed, |name| name != header::CONTENT_LENGTH));
                reply.headers_mut().extend(write.record.checksum_headers());
                let stated = write.record.parts[0].checksum.iter();
                stated.for_each(|checksum| reply.headers_mut().set(checksum.algorithm.header(), &checksum.value));
                Ok(reply)
            }
            Ok(Outcome::Refused(reply)) => Ok(reply),
            Ok(Outcome::Through(reason)) => {
                reason.count(&incoming.call.target);
                // A stage that has failed the record may not give the data back.
                if reason == WriteThroughReason::Unreachable
                    && let Some(upload) = received.into_unread(&incoming)
                {
                    tried.submit(&incoming).await;
                    return Ok(Routed::Declined(incoming.into(), upload));
                }
                send_through(&incoming, write).await
            }
            Err(error) => Err(error),
        };
        tried.submit(&incoming).await;
        reply.map(Routed::Answered)
    });
    committing.await
}

/// The client's PUT after all, with its body from the stage.
async fn send_through(incoming: &WriteRequest, write: &StagedWrite) -> Result<Reply, S3Error> {
    let target = write.record.to.target();
    if incoming.call.headers.contains_key(header::IF_MATCH) {
        incoming.wait_for_move(&target, IfLost::GoOn).await?;
    }
    let request = conditional_put(incoming, write, write.record.to.header_map());
    let earlier = incoming.staging.earlier_writes(std::slice::from_ref(&target)).except(&write.record.id);
    let effect = Effect::write(vec![target]);
    let origin_fence = incoming.fence_origin(&effect).await?;
    let fence = incoming.fence(&effect);
    let outcome = Transfer::new(incoming.as_caller(), &write.store)
        .caching(incoming.cache_writer())
        .put(request, &write.record.parts[0], true)
        .await
        .map_err(ClientError::from);
    if let Some(status) = outcome.as_ref().map_or_else(ClientError::status, |reply| Some(reply.status())) {
        fence.finalize(status);
    }
    let reply = match outcome {
        Ok(reply) => reply.map(stream::once),
        Err(error) => return error.into_reply(),
    };
    earlier.supersede();
    incoming.confirm(origin_fence.as_ref(), reply).await
}

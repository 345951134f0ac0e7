//! A staged PutObject.

use std::sync::Arc;

use http::header;

use crate::auth::Upload;
use crate::config::Rule;
use crate::metadata::effect::Effect;
use crate::origin::ClientError;
use crate::s3::{Algorithm, MAX_PART_BYTES, Reply, S3Error, empty_reply, headers, stream};
use crate::staging::admit;
use crate::staging::commit::{Outcome, commit, conditional_put};
use crate::staging::lookup::IfLost;
use crate::staging::migrate::transfer::Transfer;
use crate::staging::receive::receive;
use crate::staging::recent::Permit;
use crate::staging::request::WriteRequest;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Destination, Group, Part, Record, StagedWrite};
use crate::staging::write_through::WriteThroughReason;
use crate::telemetry::trace;
use crate::{clock, faults};

pub struct Admitted {
    plan: Plan,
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
    if !plan.store().reserve(&data_name, size).await {
        incoming.staging.make_room();
        return Err(WriteThroughReason::Full);
    }
    Ok(Admitted { plan, to, permit, group, data_name, size })
}

pub async fn stage(incoming: &WriteRequest, admitted: Admitted, upload: Upload) -> Result<Reply, S3Error> {
    let Admitted { plan, to, permit, group, data_name, size } = admitted;
    let stored = receive(&**plan.store(), &data_name, size, upload.body, upload.content_md5)
        .await
        .inspect_err(|error| plan.note_failure(error))?;
    faults::crash_point("data_stored");
    let checksum = admit::checksum_in_headers(incoming).or_else(|| upload.trailer.get()?.checked());
    let part = Part {
        number: 1,
        size,
        etag: stored.etag.clone(),
        checksum: checksum.clone(),
        data: data_name,
        sums: stored.sums,
    };
    let (id, recorded_at) = (incoming.staging.new_write_id(&group), clock::now());
    let record = Record {
        id,
        to,
        size,
        etag: stored.etag,
        checksum,
        is_multipart: false,
        guard: plan.guard,
        time: permit.origin_time(),
        parts: vec![part],
    };
    let write = StagedWrite { record: Arc::new(record), store: plan.store().clone() };

    // A task of its own, so that the mover hears of the commit even if the client hangs up.
    let incoming = incoming.clone();
    let committing = tokio::spawn(trace::carry(async move {
        let (commit, outcome) = commit(&incoming, &plan, &write, recorded_at).await;
        let reply = match outcome {
            Ok(Outcome::Done(landed)) => {
                let mut reply = empty_reply();
                reply.headers_mut().extend(headers::filtered(&landed, |name| name != header::CONTENT_LENGTH));
                reply.headers_mut().extend(write.record.checksum_headers());
                Ok(reply)
            }
            Ok(Outcome::Refused(reply)) => Ok(reply),
            Ok(Outcome::Through(reason)) => {
                reason.count(&incoming.call.target);
                send_through(&incoming, &write).await
            }
            Err(error) => Err(error),
        };
        incoming.staging.submit(write, commit).await;
        reply
    }));
    committing.await.unwrap_or_else(|_| Err(S3Error::internal("The commit was broken off.")))
}

/// The client's PUT after all, with its body from the stage.
async fn send_through(incoming: &WriteRequest, write: &StagedWrite) -> Result<Reply, S3Error> {
    let target = write.record.to.target();
    if incoming.call.headers.contains_key(header::IF_MATCH) {
        incoming.wait_for_move(&target, IfLost::GoOn).await?;
    }
    let request = conditional_put(incoming, write, write.record.to.header_map());
    let earlier = incoming.staging.earlier_writes(std::slice::from_ref(&target)).except(&write.record.id);
    let fence = incoming.fence(&Effect::write(vec![target]));
    let outcome = Transfer::new(incoming.as_caller(), &write.store)
        .put(request, &write.record.parts[0], true)
        .await
        .map_err(ClientError::from);
    if let Some(status) = outcome.as_ref().map_or_else(ClientError::status, |reply| Some(reply.status())) {
        fence.finalize(status);
    }
    outcome.map_or_else(ClientError::into_reply, |reply| {
        earlier.supersede();
        Ok(reply.map(stream::once))
    })
}

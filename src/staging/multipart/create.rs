//! CreateMultipartUpload.

use crate::config::Rule;
use crate::s3::{Reply, headers, xml, xml_reply};
use crate::staging::admit;
use crate::staging::request::WriteRequest;
use crate::staging::store::{Group, UploadId, UploadRecord};
use crate::staging::write_through::WriteThroughReason;

pub async fn serve(incoming: &WriteRequest, rule: &Rule) -> Result<Reply, WriteThroughReason> {
    let plan = incoming.staging.plan(rule).await?;
    let to = admit::destination(incoming, &plan)?;
    if to.header("x-amz-checksum-algorithm").is_some() && to.algorithm().is_none() {
        return Err(WriteThroughReason::Header);
    }
    let (_, trial) = admit::ask_origin(incoming, &plan, &to).await?;
    let group = Group::random();
    let store = incoming.staging.place(&plan, &group.new_data_name(0), 0).await?;
    admit::check_room_for_pointer(&to, &plan, &store)?;
    let id = UploadId { stage: store.name().to_owned(), group };
    let fields = [("Bucket", to.bucket.as_str()), ("Key", &to.key), ("UploadId", &id.to_string())]
        .map(|(name, text)| xml::element(name, text));
    let home = incoming.staging.home_for(&store);
    let record = UploadRecord { to, origin_upload_id: None, stage: store.mirror_name(), home };
    if let Err(error) = store.save(&id.group.upload_name(), &record).await {
        plan.note_failure(&error);
        return Err(WriteThroughReason::Unreachable);
    }
    incoming.staging.remember(&store, &id.group, record);
    incoming.staging.recent.initiators.insert(id.group, incoming.call.identity_id());
    let mut reply = xml_reply(xml::document("InitiateMultipartUploadResult", &fields.concat()));
    reply.headers_mut().extend(headers::filtered(&trial, |name| {
        name.as_str().starts_with("x-amz-") && !name.as_str().starts_with("x-amz-abort-")
    }));
    Ok(reply)
}

//! Streams a call through to the origin, signed again and framed anew.

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::auth::{S3Request, Upload};
use crate::origin::{OriginRequest, Payload};
use crate::s3::{HeadersExt, Operation, Reply, S3Error, check_length, collect, headers, sigv4, xml};
use crate::staging::{WriteRequest, ordering};

/// A body up to this size is checked whole before the origin hears of it.
const MAX_BUFFERED_BYTES: u64 = 256 << 10;
/// A thousand keys of 1,024 bytes, every byte escaped.
const MAX_DELETE_BYTES: usize = 8 << 20;
/// Amazon S3 takes a thousand, and some stores take more.
const MAX_DELETE_KEYS: usize = 10_000;
/// Ten thousand parts, each with a checksum.
const MAX_COMPLETE_BYTES: u64 = 4 << 20;

pub async fn forward(incoming: &WriteRequest, mut upload: Upload) -> Result<Reply, S3Error> {
    let call = &incoming.call;
    match (call.operation, upload.length, incoming.cache_writer()) {
        (Operation::PutObject | Operation::UploadPart, Some(length), Some(writer)) => {
            let tee = writer.tee(&mut upload.body, length);
            let reply = send(incoming, upload).await?;
            writer.note_put(&call.target, tee, reply.status(), reply.headers());
            Ok(reply)
        }
        (Operation::CompleteMultipartUpload, Some(..=MAX_COMPLETE_BYTES), Some(writer)) => {
            let mut outgoing = call.outgoing();
            let document = buffered(&mut outgoing, upload, MAX_COMPLETE_BYTES as usize).await?;
            let reply = ordering::send(incoming, outgoing, Payload::Bytes(document.clone())).await?;
            Ok(writer.note_complete(&call.target, document, reply))
        }
        (Operation::AbortMultipartUpload, _, Some(writer)) => {
            let reply = send(incoming, upload).await?;
            if reply.status().is_success() {
                writer.note_abort(&call.target);
            }
            Ok(reply)
        }
        _ => send(incoming, upload).await,
    }
}

async fn send(incoming: &WriteRequest, upload: Upload) -> Result<Reply, S3Error> {
    let call = &incoming.call;
    let mut outgoing = call.outgoing();
    let payload = if call.operation == Operation::DeleteObjects {
        let document = buffered(&mut outgoing, upload, MAX_DELETE_BYTES).await?;
        xml::check_bounds(&document, "Key", MAX_DELETE_KEYS)?;
        Payload::Bytes(document)
    } else if upload.length.is_some_and(|length| length <= MAX_BUFFERED_BYTES) || !has_body(call) {
        Payload::Bytes(buffered(&mut outgoing, upload, MAX_BUFFERED_BYTES as usize).await?)
    } else {
        streamed(&mut outgoing, upload)
    };
    ordering::send(incoming, outgoing, payload).await
}

fn has_body(call: &S3Request) -> bool {
    call.headers.contains_key(header::CONTENT_LENGTH) || call.headers.contains_key(header::TRANSFER_ENCODING)
}

async fn buffered(outgoing: &mut OriginRequest, upload: Upload, limit: usize) -> Result<Bytes, S3Error> {
    check_length(upload.length, limit)?;
    let bytes = collect(upload.body, limit).await?;
    if upload.was_chunked {
        set_chunked(outgoing, false);
    }
    if let (Some(name), Some(trailer)) = (upload.announced, upload.trailer.get()) {
        outgoing.unsigned.remove(&name);
        outgoing.headers.set(name, &trailer.value);
    }
    Ok(bytes)
}

fn streamed(outgoing: &mut OriginRequest, upload: Upload) -> Payload {
    let Upload { body, length, sha256, was_chunked, announced, trailer, .. } = upload;
    if was_chunked {
        set_chunked(outgoing, announced.is_some());
    }
    let (Some(name), Some(length)) = (announced, length) else {
        return Payload::Stream { body, length, sha256: sha256.unwrap_or_else(|| sigv4::UNSIGNED_PAYLOAD.to_owned()) };
    };
    // The checksum is known only at the end, so it must reach the origin as a trailer too.
    Payload::with_trailer(outgoing, body, length, name, move || Some(trailer.get()?.value.clone()))
}

/// Makes `Content-Encoding` say whether the body that is sent is `aws-chunked`, and keeps the rest of it.
fn set_chunked(outgoing: &mut OriginRequest, is_chunked: bool) {
    let is_unsigned = outgoing.unsigned.contains_key(header::CONTENT_ENCODING);
    let headers: &mut HeaderMap = if is_unsigned { &mut outgoing.unsigned } else { &mut outgoing.headers };
    let codings = headers::content_encoding(headers, is_chunked);
    headers.remove(header::CONTENT_ENCODING);
    if !codings.is_empty() {
        headers.set(header::CONTENT_ENCODING, codings);
    }
}

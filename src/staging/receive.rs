//! A client's body on its way into a stage.

use crate::auth::payload::ContentMd5;
use crate::s3::{ByteStream, coalesce};
use crate::staging::store::{StageError, Store, Stored};

/// The stage's ETag is the data's MD5, so `Content-MD5` needs no pass of its own. Data counts only once a record names
/// it, so it is not too late to refuse it when it is stored.
pub async fn receive(
    store: &dyn Store,
    name: &str,
    size: u64,
    body: ByteStream,
    content_md5: ContentMd5,
) -> Result<Stored, StageError> {
    let check = content_md5.take_over();
    let stored = store.put_data(name, size, coalesce(body)).await?;
    if let Err(mismatch) = check(&stored.etag) {
        // A sweep frees what this leaves.
        let _ = store.delete(name).await;
        return Err(StageError::Body(mismatch));
    }
    Ok(stored)
}

//! Finds out by trying whether a stage keeps what it is given.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;

use crate::origin::Origins;
use crate::s3::{Prefix, etag_of_bytes};
use crate::staging::probe::{DATA, TIMEOUT, Unsupported, require};
use crate::staging::store::{BucketStore, Group, Part, Store};

/// Asks for the stage's own objection, and then stores, lists, reads and deletes a few bytes.
pub async fn stage(store: &Arc<dyn Store>) -> Result<(), Unsupported> {
    let late = |_| Unsupported::Unknown("the stage did not answer in time".to_owned());
    if let Some(objection) = tokio::time::timeout(TIMEOUT, store.objection()).await.map_err(late)?? {
        return Err(Unsupported::Shown(objection.to_owned()));
    }
    let (name, size) = (Group::random().new_data_name(1), DATA.len() as u64);
    let trial = async {
        let stored = store.put_data(&name, size, crate::s3::stream::once(DATA)).await?;
        let part = Part {
            number: 1,
            size,
            etag: stored.etag,
            checksum: None,
            data: name.clone(),
            sums: stored.sums,
            label: None,
        };
        let read: Vec<Bytes> = store.read_data(&part, 0..size).try_collect().await?;
        require(read.concat() == DATA && part.etag == etag_of_bytes(&DATA), "the stage's ETags are not MD5s")?;
        require(store.list(&name).await?.len() == 1, "the stage does not list at once what was stored")
    };
    let outcome = tokio::time::timeout(TIMEOUT, trial).await;
    store.delete(&name).await?;
    outcome.map_err(late)?
}

/// The same for a stage in a bucket that no running node has opened.
pub async fn stage_bucket(origins: &Origins, prefix: &Prefix) -> Result<(), Unsupported> {
    let bucket = BucketStore::new(origins, prefix).map_err(|error| Unsupported::Unknown(error.to_string()))?;
    stage(&(bucket as Arc<dyn Store>)).await
}

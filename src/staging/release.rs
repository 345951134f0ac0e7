//! The last step of a staged write: freeing what it holds in its stage.

use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::faults;
use crate::staging::store::{CALLS_AT_ONCE, DATA, Group, PARTS, StageError, StagedWrite, Store, WRITES};

/// For a write that has landed. Its writer closes its upload too, unless it has died.
pub async fn upload(StagedWrite { record, store }: &StagedWrite) -> Result<(), StageError> {
    if record.is_multipart { store.delete(&record.id.group().upload_name()).await } else { Ok(()) }
}

/// The record goes first: data without a record is swept up, but a record without data would raise an alarm.
pub async fn write(StagedWrite { record, store }: &StagedWrite) -> Result<(), StageError> {
    store.delete(&record.id.record_name()).await?;
    faults::crash_point("record_freed");
    group(store, &record.id.group()).await
}

/// Frees the data of a group that is known to be nearside's, unless an open upload or a record still needs it.
///
/// A Complete saves its record and then checks that the upload is still open. This looks in the other order, so
/// of the two at least one sees the other.
pub async fn group(store: &Arc<dyn Store>, group: &Group) -> Result<(), StageError> {
    // Each holder goes by its own records, and one that is out of reach sweeps up later.
    let outcomes = join_all(store.holders().iter().map(|holder| group_at(holder, group))).await;
    outcomes.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

async fn group_at(store: &Arc<dyn Store>, group: &Group) -> Result<(), StageError> {
    if store.get_document(&group.upload_name()).await?.is_some() || !store.list(&group.under(WRITES)).await?.is_empty()
    {
        return Ok(());
    }
    for folder in [PARTS, DATA] {
        let mut entries = store.list(&group.under(folder)).await?;
        entries.retain(|entry| Group::of_name(&entry.name).as_ref() == Some(group));
        let entries = stream::iter(entries).map(Ok);
        entries.try_for_each_concurrent(CALLS_AT_ONCE, |entry| async move { store.delete(&entry.name).await }).await?;
    }
    Ok(())
}

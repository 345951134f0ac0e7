//! The changes to uploads' records that a stage's bucket has missed. They wait in `state_dir/uploads`, a file each.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::disk::folder;
use crate::staging::store::{StageError, UploadId, UploadRecord, records};

const FOLDER: &str = "uploads";
const MAX_CHANGES: usize = 10_000;
const DISK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Change {
    /// The id that the client has.
    pub upload_id: String,
    pub record: UploadRecord,
    /// It has been completed or aborted. Otherwise it has been handed to the origin.
    pub is_closed: bool,
}

pub struct Journal {
    dir: PathBuf,
    changes: Mutex<HashMap<UploadId, Change>>,
    /// Held until a call on the disk really ends, so that files change in order and a hung disk holds one thread.
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl Journal {
    pub fn open(state_dir: &Path) -> anyhow::Result<Arc<Self>> {
        let (dir, mut changes) = (state_dir.join(FOLDER), HashMap::new());
        let unreadable = || format!("cannot read {}", dir.display());
        let files = dir.exists().then(|| std::fs::read_dir(&dir)).transpose().with_context(unreadable)?;
        for file in files.into_iter().flatten() {
            let path = file.with_context(unreadable)?.path();
            let bytes = std::fs::read(&path).map_err(|error| StageError::Unavailable(error.to_string()));
            match bytes.and_then(|bytes| records::decode::<Change>("it", &bytes)) {
                Ok(change) => {
                    let id = UploadId::parse(&change.upload_id).filter(|id| path == dir.join(id.group.under("")));
                    changes.extend(id.map(|id| (id, change)));
                }
                Err(error) => {
                    tracing::warn!(file = %path.display(), cause = error.cause(), "skipping a change to an upload")
                }
            }
        }
        Ok(Arc::new(Self { dir, changes: Mutex::new(changes), writing: Arc::default() }))
    }

    pub fn get(&self, id: &UploadId) -> Option<Change> {
        self.changes.lock().get(id).cloned()
    }

    pub fn uploads_in(&self, stage: &str) -> Vec<UploadId> {
        self.changes.lock().keys().filter(|id| id.stage == stage).cloned().collect()
    }

    /// Durable once it returns. An upload that is closed stays so.
    pub async fn put(self: &Arc<Self>, id: &UploadId, record: UploadRecord, is_closed: bool) -> Result<(), StageError> {
        let change = Change { upload_id: id.to_string(), record, is_closed };
        self.on_disk(id, move |journal, id, path| {
            match journal.get(&id) {
                Some(earlier) if earlier.is_closed => return Ok(()),
                None if journal.changes.lock().len() >= MAX_CHANGES => return Err(io::Error::other("it is full")),
                _ => {}
            }
            folder::write_durably(path, &records::encode(&change))?;
            // The folder may be new.
            std::fs::File::open(journal.dir.join(".."))?.sync_all()?;
            journal.changes.lock().insert(id, change);
            Ok(())
        })
        .await
    }

    /// Unless a later change has replaced it. One that comes back after a power cut is made again, to no effect.
    pub async fn remove(self: &Arc<Self>, id: &UploadId, made: Change) -> Result<(), StageError> {
        self.on_disk(id, move |journal, id, path| {
            if journal.get(&id) != Some(made) {
                return Ok(());
            }
            journal.changes.lock().remove(&id);
            std::fs::remove_file(path)
        })
        .await
    }

    async fn on_disk(
        self: &Arc<Self>,
        id: &UploadId,
        call: impl FnOnce(&Self, UploadId, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<(), StageError> {
        let (journal, path, id) = (self.clone(), self.dir.join(id.group.under("")), id.clone());
        let call = async {
            let turn = self.writing.clone().lock_owned().await;
            let blocking = tokio::task::spawn_blocking(move || {
                let _held = turn;
                call(&journal, id, &path)
            });
            blocking.await?
        };
        let outcome = tokio::time::timeout(DISK_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| StageError::Unavailable(format!("{}: {error}", self.dir.display())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHANGE: &str = r#"{"upload_id":"nearside.1.0123456789abcdef0123456789abcdef.czM6Ly9uZWFyLw","record":{"origin":"https://store","bucket":"b","key":"k","headers":[],"origin_upload_id":"u","home":"a"},"is_closed":false}
{"version":1,"crc32c":1840203930}
"#;

    #[tokio::test]
    async fn version_1_keeps_its_name_and_its_bytes() {
        let state_dir = tempfile::tempdir().unwrap();
        let path = state_dir.path().join("uploads/0123456789abcdef0123456789abcdef");
        let change: Change = records::decode("change", CHANGE.as_bytes()).unwrap();
        let id = UploadId::parse(&change.upload_id).unwrap();
        Journal::open(state_dir.path()).unwrap().put(&id, change.record.clone(), false).await.unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), CHANGE);

        let journal = Journal::open(state_dir.path()).unwrap();
        assert_eq!((journal.uploads_in("s3://near/"), journal.get(&id)), (vec![id.clone()], Some(change.clone())));
        journal.put(&id, change.record.clone(), true).await.unwrap();
        journal.put(&id, change.record.clone(), false).await.unwrap();
        journal.remove(&id, change).await.unwrap();
        assert!(Journal::open(state_dir.path()).unwrap().get(&id).unwrap().is_closed);
    }
}

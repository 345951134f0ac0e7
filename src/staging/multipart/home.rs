//! The record of an upload, which must be had and changed also while its stage's bucket is out of reach.
//!
//! Each node remembers the records that it has seen. All further parts must go to one upload at the origin, so the node
//! that began the upload, its *home*, decides which. It keeps that in its journal until the bucket has it.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use crate::cluster::rpc::route;
use crate::cluster::{PeerError, call_each};
use crate::origin::S3Client;
use crate::staging::multipart::journal::Change;
use crate::staging::store::{Call, DiskCall, Group, StageError, Store, UploadId, UploadRecord};
use crate::staging::{Staging, release};

/// The home may first have to find the bucket out of reach, and then write its journal.
const PEER_TIMEOUT: Duration = Duration::from_secs(20);
const WRITE_BACK_PERIOD: Duration = Duration::from_millis(500);

type Found = Result<Option<UploadRecord>, StageError>;

fn id_of(store: &Arc<dyn Store>, group: &Group) -> UploadId {
    UploadId { stage: store.name().to_owned(), group: group.clone() }
}

impl Staging {
    /// For the record of a new upload.
    pub(super) fn home_for(&self, store: &Arc<dyn Store>) -> Option<String> {
        store.is_bucket().then(|| self.node.clone())
    }

    fn is_home(&self, record: &UploadRecord) -> bool {
        record.home.as_ref() == Some(&self.node)
    }

    /// Gives the record with all that this node knows of it.
    pub(super) fn remember(&self, store: &Arc<dyn Store>, group: &Group, mut record: UploadRecord) -> UploadRecord {
        if !store.is_bucket() {
            record.origin_upload_id = record.origin_upload_id.or_else(|| self.recent.handed_over.get(group));
            return record;
        }
        // A read of the record may have been overtaken by the hand-over.
        let merged = self.recent.uploads.entry(id_of(store, group)).and_upsert_with(|known| {
            record.origin_upload_id = record.origin_upload_id.or_else(|| known?.into_value().origin_upload_id);
            record
        });
        merged.into_value()
    }

    /// Without asking anybody.
    pub(in crate::staging) fn remembered(&self, store: &Arc<dyn Store>, group: &Group) -> Option<UploadRecord> {
        let id = id_of(store, group);
        match self.journal.get(&id) {
            Some(change) => (!change.is_closed).then_some(change.record),
            None => self.recent.uploads.get(&id),
        }
    }

    /// Without asking a peer.
    pub(super) async fn upload_record(&self, store: &Arc<dyn Store>, group: &Group) -> Found {
        let (id, remembered) = (id_of(store, group), self.remembered(store, group));
        if self.journal.get(&id).is_some() || (remembered.is_some() && store.outage().is_some()) {
            return Ok(self.remembered(store, group));
        }
        match store.load::<UploadRecord>(&group.upload_name()).await {
            Ok(Some(record)) => Ok(Some(self.remember(store, group, record))),
            Ok(None) => {
                self.recent.uploads.invalidate(&id);
                Ok(None)
            }
            Err(error) => self.remembered(store, group).filter(|_| error.may_pass()).map(Some).ok_or(error),
        }
    }

    /// For a node that has never seen the record, and so does not know its home.
    pub(super) async fn record_at_peers(&self, store: &Arc<dyn Store>, group: &Group) -> Option<UploadRecord> {
        let message = DiskCall { stage: store.name().to_owned(), call: Call::FindUpload { name: group.upload_name() } };
        let answers =
            call_each::<Option<UploadRecord>>(&self.cluster.view().up, route::DISK, &message, PEER_TIMEOUT).await;
        let record = answers.into_iter().flatten().flatten().max_by_key(|record| record.origin_upload_id.is_some())?;
        Some(self.remember(store, group, record))
    }

    /// What the upload's home knows. `None` also if that is this node, or no peer of it.
    pub(super) async fn record_at_home(&self, store: &Arc<dyn Store>, group: &Group, record: &UploadRecord) -> Found {
        self.ask_home(store, group, record, Call::FindUpload { name: group.upload_name() }).await
    }

    async fn ask_home(&self, store: &Arc<dyn Store>, group: &Group, record: &UploadRecord, call: Call) -> Found {
        let home = record.home.as_ref().filter(|_| !self.is_home(record));
        let Some(peer) = home.and_then(|home| self.cluster.view().named(home)) else { return Ok(None) };
        let message = DiskCall { stage: store.name().to_owned(), call };
        match peer.call::<Option<UploadRecord>>(route::DISK, &message, PEER_TIMEOUT).await {
            Ok(record) => Ok(record.map(|record| self.remember(store, group, record))),
            // It has gone back to a release that has no journal.
            Err(PeerError::Refused(StatusCode::BAD_REQUEST, _)) => Ok(None),
            Err(error) => Err(StageError::Unavailable(format!("{}, which began the upload: {error}", peer.name()))),
        }
    }

    /// Fails if nobody could note a hand-over now.
    pub(super) async fn check_can_hand_over(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
    ) -> Result<(), StageError> {
        let Some(outage) = store.outage().filter(|_| !self.is_home(record)) else { return Ok(()) };
        match self.record_at_home(store, group, record).await {
            Ok(known) => known.map(drop).ok_or(outage),
            Err(error) => Err(StageError::of_all(&[outage, error])),
        }
    }

    /// Offers an upload at the origin for all further parts. Gives the record, which names the one that counts.
    pub(super) async fn hand_over(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
        offered: &str,
    ) -> Found {
        let call = Call::HandToOrigin { name: group.upload_name(), origin_upload_id: offered.to_owned() };
        match self.ask_home(store, group, record, call).await {
            Ok(Some(record)) => Ok(Some(record)),
            _ => self.hand_over_here(store, group, offered).await,
        }
    }

    pub(in crate::staging) async fn hand_over_here(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        offered: &str,
    ) -> Found {
        let mut record = match self.upload_record(store, group).await? {
            Some(record) if record.origin_upload_id.is_none() => record,
            settled => return Ok(settled),
        };
        let first = self.recent.offers.get_with_by_ref(group, || offered.to_owned());
        record.origin_upload_id = Some(first.clone());
        match store.save(&group.upload_name(), &record).await {
            Err(_) if self.is_home(&record) => self.journal.put(&id_of(store, group), record.clone(), false).await?,
            Err(error) if !store.is_bucket() => {
                let object = record.to.target();
                tracing::warn!(%object, %error, "only this process knows that an upload goes on at the origin");
                self.recent.handed_over.insert(group.clone(), first);
            }
            saved => saved?,
        }
        Ok(Some(self.remember(store, group, record)))
    }

    /// The data stays for as long as a write's record names it.
    pub(super) async fn close_upload(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
    ) -> Result<(), StageError> {
        let id = id_of(store, group);
        let is_freed = match store.outage().is_none() && self.journal.get(&id).is_none() {
            true if store.is_bucket() => free(store, group).await.is_ok(),
            true => return free(store, group).await,
            false => false,
        };
        if !is_freed {
            self.journal.put(&id, record.clone(), true).await?;
        }
        self.recent.uploads.invalidate(&id);
        Ok(())
    }

    /// Makes the journal's changes in the bucket. Never ends.
    pub(in crate::staging) async fn keep_writing_back(self: Arc<Self>, store: Arc<dyn Store>) {
        loop {
            tokio::time::sleep(WRITE_BACK_PERIOD).await;
            store.until_up().await;
            for id in self.journal.uploads_in(store.name()) {
                // A Complete holds the lock while it sends its parts, and the others must not wait for that.
                let Some(_lock) = self.recent.try_lock(&id.group) else { continue };
                let Some(change) = self.journal.get(&id).filter(|_| store.outage().is_none()) else { continue };
                if let Err(error) = self.write_back(&store, &id, change).await {
                    tracing::debug!(%error, "cannot bring an upload's record up to date");
                }
            }
        }
    }

    async fn write_back(&self, store: &Arc<dyn Store>, id: &UploadId, change: Change) -> Result<(), StageError> {
        let (group, record) = (&id.group, &change.record);
        if change.is_closed {
            free(store, group).await?;
        } else if let Some(saved) = store.load::<UploadRecord>(&group.upload_name()).await? {
            if saved.origin_upload_id.is_none() {
                store.save(&group.upload_name(), record).await?;
            }
            self.remember(store, group, record.clone());
        } else {
            // Another node has closed it, and may not have known of the origin's upload.
            self.recent.uploads.invalidate(id);
            if let (Some(upload), Ok(origin)) = (record.at_origin(), self.origins.for_bucket(&record.to.bucket)) {
                let client = S3Client::as_node(origin);
                tokio::spawn(async move { client.delete(&upload).await });
            }
        }
        self.journal.remove(id, change).await
    }
}

async fn free(store: &Arc<dyn Store>, group: &Group) -> Result<(), StageError> {
    store.delete(&group.upload_name()).await?;
    release::group(store, group).await
}

//! The record of an upload, which must be had and changed also while its stage's bucket is out of reach.
//!
//! Each node remembers the records that it has seen. All further parts must go to one upload at the origin, so the node
//! that began the upload, its *home*, decides which. It keeps that in its journal until the bucket has it. It is also
//! told of each close.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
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

/// What other nodes say of an upload.
pub(super) enum Answer {
    Open(UploadRecord),
    Closed,
    /// They know no more than the bucket.
    Unknown,
    /// No other node keeps a journal for it.
    NoOtherHome,
    /// Its home is no peer of this node.
    NoPeer(StageError),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closing {
    Completed,
    Aborted,
}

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

    pub(in crate::staging) fn is_closed(&self, store: &Arc<dyn Store>, group: &Group) -> bool {
        let id = id_of(store, group);
        self.recent.closed.contains_key(&id) || self.journal.get(&id).is_some_and(|change| change.is_closed)
    }

    fn note_closed(&self, id: &UploadId) {
        self.recent.closed.insert(id.clone(), ());
        self.recent.uploads.invalidate(id);
    }

    /// Without asking anybody.
    pub(in crate::staging) fn remembered(&self, store: &Arc<dyn Store>, group: &Group) -> Option<UploadRecord> {
        let id = id_of(store, group);
        let record = self.journal.get(&id).map(|change| change.record).or_else(|| self.recent.uploads.get(&id));
        record.filter(|_| !self.is_closed(store, group))
    }

    /// Without asking a peer.
    pub(super) async fn upload_record(&self, store: &Arc<dyn Store>, group: &Group) -> Found {
        let (id, remembered) = (id_of(store, group), self.remembered(store, group));
        let is_ahead_of_bucket = self.journal.get(&id).is_some() || self.is_closed(store, group);
        if is_ahead_of_bucket || (remembered.is_some() && store.outage().is_some()) {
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

    /// Reads every copy in the stage, as a holder may have missed the hand-over. Fails if one that cannot be read might
    /// name it.
    pub(super) async fn record_at_holders(&self, store: &Arc<dyn Store>, group: &Group) -> Found {
        let name = group.upload_name();
        let copies = join_all(store.holders().iter().map(|holder| holder.load::<UploadRecord>(&name))).await;
        let latest = copies.iter().flatten().flatten().max_by_key(|copy| copy.origin_upload_id.is_some()).cloned();
        let failure = copies.into_iter().filter_map(Result::err).find(|error| latest.is_none() || error.may_pass());
        match (latest.as_ref().and_then(|record| record.origin_upload_id.clone()), failure) {
            (Some(id), _) if !store.is_bucket() => self.recent.handed_over.insert(group.clone(), id),
            (None, Some(failure)) => return Err(failure),
            _ => {}
        }
        Ok(latest.map(|record| self.remember(store, group, record)))
    }

    /// For a node that does not have the record, and so does not know its home.
    pub(super) async fn record_at_peers(&self, store: &Arc<dyn Store>, group: &Group) -> Answer {
        let message = DiskCall { stage: store.name().to_owned(), call: Call::FindUpload { name: group.upload_name() } };
        let answers =
            call_each::<Option<UploadRecord>>(&self.cluster.view().up, route::DISK, &message, PEER_TIMEOUT).await;
        if answers.iter().any(|answer| matches!(answer, Err(PeerError::Refused(StatusCode::NOT_FOUND, _)))) {
            return Answer::Closed;
        }
        let record = answers.into_iter().flatten().flatten().max_by_key(|record| record.origin_upload_id.is_some());
        // A home that has restarted may have noted a hand-over in the bucket, which its peers' copies are older than.
        let record = record.filter(|record| record.origin_upload_id.is_some() || !self.is_home(record));
        record.map_or(Answer::Unknown, |record| Answer::Open(self.remember(store, group, record)))
    }

    pub(super) async fn record_at_home(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
    ) -> Result<Answer, StageError> {
        self.ask_home(store, group, record, Call::FindUpload { name: group.upload_name() }).await
    }

    async fn ask_home(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
        call: Call,
    ) -> Result<Answer, StageError> {
        let Some(home) = record.home.as_ref().filter(|_| !self.is_home(record)) else { return Ok(Answer::NoOtherHome) };
        let failed = |cause: &str| StageError::Unavailable(format!("{home}, which began the upload: {cause}"));
        let Some(peer) = self.cluster.view().named(home) else {
            return Ok(Answer::NoPeer(failed("it is no peer of this node")));
        };
        let message = DiskCall { stage: store.name().to_owned(), call };
        match peer.call::<Option<UploadRecord>>(route::DISK, &message, PEER_TIMEOUT).await {
            Ok(record) => Ok(record.map_or(Answer::Unknown, |it| Answer::Open(self.remember(store, group, it)))),
            Err(PeerError::Refused(StatusCode::NOT_FOUND, _)) => {
                self.note_closed(&id_of(store, group));
                Ok(Answer::Closed)
            }
            // It has gone back to a release that has no journal.
            Err(PeerError::Refused(StatusCode::BAD_REQUEST, _)) => Ok(Answer::NoOtherHome),
            Err(error) => Err(failed(&error.to_string())),
        }
    }

    /// Fails if nobody could note a hand-over now.
    pub(super) async fn check_can_hand_over(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
    ) -> Result<(), StageError> {
        match (self.record_at_home(store, group, record).await, store.outage()) {
            (Ok(Answer::Open(_) | Answer::Closed), _) | (Ok(_), None) => Ok(()),
            (Err(error), None) => Err(error),
            (Err(error) | Ok(Answer::NoPeer(error)), Some(outage)) => Err(StageError::of_all(&[outage, error])),
            (Ok(_), Some(_)) if self.is_home(record) => Ok(()),
            (Ok(_), Some(outage)) => Err(outage),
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
        match self.ask_home(store, group, record, call).await? {
            Answer::Open(record) => Ok(Some(record)),
            Answer::Closed | Answer::Unknown => Ok(None),
            Answer::NoOtherHome | Answer::NoPeer(_) => self.hand_over_here(store, group, offered).await,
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
        // Only a home can tell from its own copy that there has been no hand-over.
        if !self.is_home(&record) {
            match self.record_at_holders(store, group).await {
                Ok(Some(latest)) if latest.origin_upload_id.is_none() => {}
                // An upload outlives a holder.
                Err(_) if !store.is_bucket() => {}
                settled => return settled,
            }
        }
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
        // The save has put back the record of an upload that was closed meanwhile.
        if self.is_closed(store, group) {
            return self.journal.put(&id_of(store, group), record, true).await.map(|()| None);
        }
        Ok(Some(self.remember(store, group, record)))
    }

    /// The data stays for as long as a write's record names it.
    pub(super) async fn close_upload(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        record: &UploadRecord,
        closing: Closing,
    ) -> Result<(), StageError> {
        if !store.is_bucket() {
            return free(store, group).await;
        }
        let id = id_of(store, group);
        let is_freed = store.outage().is_none() && self.journal.get(&id).is_none() && free(store, group).await.is_ok();
        let origin_upload_id = record.origin_upload_id.clone();
        let call = Call::CloseUpload { name: group.upload_name(), origin_upload_id, is_freed };
        let told = self.ask_home(store, group, record, call).await;
        if !is_freed {
            // Neither the bucket nor the home would keep other nodes from going on with the upload.
            if let (Err(error) | Ok(Answer::NoPeer(error)), Closing::Aborted) = (told, closing) {
                return Err(error);
            }
            self.journal.put(&id, record.clone(), true).await?;
        }
        self.note_closed(&id);
        Ok(())
    }

    /// On the upload's home. The arguments are those of `Call::CloseUpload`.
    pub(in crate::staging) async fn close_for_peer(
        &self,
        store: &Arc<dyn Store>,
        group: &Group,
        origin_upload_id: Option<String>,
        is_freed: bool,
    ) -> Result<(), StageError> {
        let id = id_of(store, group);
        if let Some(record) = self.remembered(store, group) {
            if !is_freed || self.journal.get(&id).is_some() {
                self.journal.put(&id, record.clone(), true).await?;
            }
            if record.origin_upload_id != origin_upload_id {
                self.abort_at_origin(&record);
            }
        }
        self.note_closed(&id);
        Ok(())
    }

    /// In the background.
    fn abort_at_origin(&self, record: &UploadRecord) {
        if let (Some(upload), Ok(origin)) = (record.at_origin(), self.origins.for_bucket(&record.to.bucket)) {
            let client = S3Client::as_node(origin);
            tokio::spawn(async move { client.delete(&upload).await });
        }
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
            } else if saved.origin_upload_id != record.origin_upload_id {
                // The other nodes go by the bucket.
                let object = record.to.target();
                tracing::warn!(%object, "an upload was handed over twice; dropping the parts of this node's hand-over");
                self.abort_at_origin(record);
            }
            self.remember(store, group, if saved.origin_upload_id.is_some() { saved } else { record.clone() });
        } else {
            // A node that could not tell this one has closed it, or the bucket has lost it. Saving it again could undo
            // an Abort.
            self.note_closed(id);
            self.abort_at_origin(record);
        }
        self.journal.remove(id, change).await
    }
}

async fn free(store: &Arc<dyn Store>, group: &Group) -> Result<(), StageError> {
    store.delete(&group.upload_name()).await?;
    release::group(store, group).await
}

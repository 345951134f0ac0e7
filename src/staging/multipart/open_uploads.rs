//! Finds the staged uploads that belong on a page of ListMultipartUploads, and the origin's that do not.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::rpc::route;
use crate::cluster::{PeerError, call_each};
use crate::s3::{Algorithm, S3Error, STANDARD, headers};
use crate::staging::store::{
    CALLS_AT_ONCE, Entry, Group, MOVES, MoveRecord, StageError, Store, UPLOADS, UploadId, UploadRecord,
};
use crate::staging::{Staging, own_uploads};

pub const MAX_LISTED: usize = 1000;
const PEER_TIMEOUT: Duration = Duration::from_secs(20);

/// Which page is wanted. Texts that the client left out are empty.
#[derive(Serialize, Deserialize)]
pub struct PageRequest {
    pub origin: String,
    pub bucket: String,
    pub prefix: String,
    pub delimiter: String,
    pub key_marker: String,
    pub id_marker: String,
    /// The key and the id of each upload on the origin's page that may be nearside's.
    pub at_origin: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct StagedUpload {
    pub id: String,
    pub initiated: SystemTime,
    pub storage_class: String,
    pub algorithm: Option<Algorithm>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Found {
    /// The first keys with their uploads, and the first common prefixes, which have none.
    pub staged: Vec<(String, Option<StagedUpload>)>,
    /// The ids on the origin's page that are of moves or trials, or that a staged upload stands for.
    pub hidden: HashSet<String>,
}

/// By name and group, so that an upload which several disks hold counts once.
#[derive(Default)]
struct Page(BTreeMap<(String, String), Option<StagedUpload>>);

/// Where a staged upload stands among those of its key.
fn rank_of(id: &str) -> Option<String> {
    Some(UploadId::parse(id)?.group.upload_name())
}

impl Page {
    fn add(&mut self, name: String, upload: Option<StagedUpload>) {
        self.0.insert((name, upload.as_ref().and_then(|upload| rank_of(&upload.id)).unwrap_or_default()), upload);
        // One more than a page holds shows that there are more.
        if self.0.len() > MAX_LISTED + 1 {
            self.0.pop_last();
        }
    }

    fn add_if_wanted(&mut self, request: &PageRequest, key: &str, upload: StagedUpload) {
        let PageRequest { prefix, delimiter, key_marker, id_marker, .. } = request;
        let Some(rest) = key.strip_prefix(prefix) else { return };
        if let Some(at) = rest.find(delimiter).filter(|_| !delimiter.is_empty()) {
            let folder = &key[..prefix.len() + at + delimiter.len()];
            if folder > key_marker.as_str() {
                self.add(folder.to_owned(), None);
            }
        // A marker of the origin's has no rank, and so comes before all.
        } else if key > key_marker.as_str()
            || (key == key_marker && !id_marker.is_empty() && rank_of(&upload.id) > rank_of(id_marker))
        {
            self.add(key.to_owned(), Some(upload));
        }
    }

    fn with(self, hidden: HashSet<String>) -> Found {
        Found { staged: self.0.into_iter().map(|((name, _), upload)| (name, upload)).collect(), hidden }
    }
}

impl Staging {
    /// On every node that is up, and in the stages' buckets.
    pub async fn find_uploads(&self, request: &PageRequest) -> Result<Found, S3Error> {
        let (view, own) = (self.cluster.view(), self.find_among(request, self.own_stores().collect()));
        let is_current = |peer: &&Arc<_>| !view.old.iter().any(|old| Arc::ptr_eq(old, peer));
        let peers: Vec<_> = view.up.iter().filter(is_current).cloned().collect();
        let (own, answers) = tokio::join!(own, call_each::<Found>(&peers, route::UPLOADS, request, PEER_TIMEOUT));
        let (mut page, mut hidden) = (Page::default(), HashSet::new());
        for answer in answers.into_iter().chain([Ok(own?)]) {
            let found = match answer {
                // No other call could reach its uploads either.
                Err(PeerError::Down(_) | PeerError::Refused(StatusCode::NOT_IMPLEMENTED, _)) => continue,
                answer => answer?,
            };
            found.staged.into_iter().for_each(|(name, upload)| page.add(name, upload));
            hidden.extend(found.hidden);
        }
        Ok(page.with(hidden))
    }

    /// The asking node has had the origin's word on its caller, and reads the buckets itself.
    pub async fn find_uploads_for_peer(&self, request: &PageRequest) -> Result<Found, S3Error> {
        self.find_among(request, self.disk().into_iter().collect()).await
    }

    async fn find_among(&self, request: &PageRequest, stores: Vec<Arc<dyn Store>>) -> Result<Found, S3Error> {
        let unavailable = |error| S3Error::unavailable(format!("The staged uploads cannot be listed: {error}."));
        let mut shown: HashSet<_> = request.at_origin.iter().map(|(_, id)| id.clone()).collect();
        let mut hide = |id: Option<String>| {
            id.iter().for_each(|id| _ = shown.remove(id));
            !shown.is_empty()
        };
        own_uploads::among(&request.at_origin).await.into_iter().for_each(|id| _ = hide(Some(id)));
        self.mover.jobs().iter().for_each(|job| _ = hide(job.state().origin_upload_id.clone()));
        let mut page = Page::default();
        for store in &stores {
            let mut records = records_in::<UploadRecord>(store, UPLOADS).boxed();
            while let Some((entry, record)) = records.try_next().await.map_err(unavailable)? {
                let (to, group) = (&record.to, Group::of_name(&entry.name));
                let Some(group) = group.filter(|_| to.bucket == request.bucket && to.origin == request.origin) else {
                    continue;
                };
                hide(record.origin_upload_id.clone().or_else(|| self.recent.handed_over.get(&group)));
                let upload = StagedUpload {
                    id: UploadId { stage: record.stage.clone().unwrap_or_else(|| store.name().to_owned()), group }
                        .to_string(),
                    initiated: entry.modified,
                    storage_class: to.header(headers::STORAGE_CLASS.as_str()).unwrap_or(STANDARD).to_owned(),
                    algorithm: to.algorithm(),
                };
                page.add_if_wanted(request, &to.key, upload);
            }
            // Nodes can share a bucket without being peers.
            let (mut moves, mut is_any_left) = (records_in::<MoveRecord>(store, MOVES).boxed(), hide(None));
            while is_any_left
                && !store.is_own_disk()
                && let Some((_, record)) = moves.try_next().await.map_err(unavailable)?
            {
                is_any_left = hide(record.origin_upload_id);
            }
        }
        Ok(page.with(request.at_origin.iter().map(|(_, id)| id).filter(|id| !shown.contains(*id)).cloned().collect()))
    }
}

/// Without those that are damaged, or are somebody else's objects.
fn records_in<T: DeserializeOwned + Send>(
    store: &Arc<dyn Store>,
    folder: &'static str,
) -> impl Stream<Item = Result<(Entry, T), StageError>> + Send {
    let entries = stream::once(store.list(folder)).map_ok(|entries| stream::iter(entries).map(Ok)).try_flatten();
    let loads = entries.map_ok(move |entry: Entry| async move {
        match store.load::<T>(&entry.name).await {
            Err(StageError::Lost(_)) => Ok(None),
            record => Ok(record?.map(|record| (entry, record))),
        }
    });
    loads.try_buffer_unordered(CALLS_AT_ONCE).try_filter_map(|found| std::future::ready(Ok(found)))
}

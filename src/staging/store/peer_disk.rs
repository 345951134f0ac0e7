//! A peer's disk stage, as one more store.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::rpc::route;
use crate::cluster::{Cluster, Peer, PeerError};
use crate::s3::{ByteStream, S3Error, from_base64, to_base64};
use crate::staging::store::error::StageError;
use crate::staging::store::hand_over::{HandOver, MoveReport};
use crate::staging::store::names::WriteId;
use crate::staging::store::records::{Part, Record};
use crate::staging::store::{DISK_NAME_PREFIX, DataStream, Entry, Location, Store, Stored};

/// Longer than the stage's own deadline for its disk.
const TIMEOUT: Duration = Duration::from_secs(90);
/// A part comes as fast as its client sends it. Both nodes end it after a minute's pause.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub struct DiskCall {
    /// Another node may have taken the address, and its "no such record" would be a lie.
    pub stage: String,
    pub call: Call,
}

impl DiskCall {
    /// What it takes to show a pending write and to prioritize its move, after which its bytes come from the origin.
    pub fn is_for_any_release(&self) -> bool {
        matches!(self.call, Call::GetDocument { .. } | Call::HandOver(_))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    #[serde(rename = "put_note")]
    PutDocument {
        name: String,
        base64: String,
    },
    #[serde(rename = "get_note")]
    GetDocument {
        name: String,
    },
    List {
        prefix: String,
    },
    Delete {
        name: String,
    },
    Reserve {
        name: String,
        size: u64,
    },
    PutData {
        name: String,
        size: u64,
    },
    PutCopy {
        name: String,
        size: u64,
    },
    LinkData {
        part: Part,
        name: String,
    },
    ReadData {
        part: Part,
        range: Range<u64>,
    },
    Confirm {
        id: WriteId,
    },
    HandOver(HandOver),
    /// These three are about an upload in a bucket, by the name of its record. See `multipart/home.rs`.
    FindUpload {
        name: String,
    },
    HandToOrigin {
        name: String,
        origin_upload_id: String,
    },
    CloseUpload {
        name: String,
        /// As far as the sender knows.
        origin_upload_id: Option<String>,
        /// The bucket no longer has the record.
        is_freed: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Receipt<T> {
    pub stored: T,
    pub crc: u64,
}

#[derive(Clone)]
pub struct PeerDisk {
    name: String,
    cluster: Arc<Cluster>,
}

impl PeerDisk {
    pub fn of_node(node: &str, cluster: &Arc<Cluster>) -> Self {
        Self { name: format!("{DISK_NAME_PREFIX}{node}"), cluster: cluster.clone() }
    }

    /// `None` if `stage` is no disk's name.
    pub fn named(stage: &str, cluster: &Arc<Cluster>) -> Option<Self> {
        stage.strip_prefix(DISK_NAME_PREFIX).map(|node| Self::of_node(node, cluster))
    }

    /// Looked up for each call, as a node may come back at another address.
    pub fn peer(&self) -> Result<Arc<Peer>, StageError> {
        let peer = self.cluster.view().named(&self.name[DISK_NAME_PREFIX.len()..]);
        peer.ok_or_else(|| StageError::Unavailable(format!("{}: no peer has that name", self.name)))
    }

    pub async fn hand_over(&self, message: HandOver) -> Result<Option<MoveReport>, StageError> {
        self.ask(Call::HandOver(message)).await
    }

    fn message(&self, call: Call) -> DiskCall {
        DiskCall { stage: self.name.clone(), call }
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T, StageError> {
        let (peer, message) = (self.peer()?, self.message(call));
        let answer = match message.is_for_any_release() {
            true => peer.call_any_release(route::DISK, &message, TIMEOUT).await,
            false => peer.call(route::DISK, &message, TIMEOUT).await,
        };
        answer.map_err(|error| failure(&self.name, error))
    }

    /// The body goes in chunks, so a checksum that fails after its last byte still breaks off the holder's write.
    async fn send<T: DeserializeOwned>(&self, call: Call, name: &str, body: ByteStream) -> Result<T, StageError> {
        let body_error = Arc::new(Mutex::new(None));
        let failing = body_error.clone();
        let (body, crc) = summed(body.inspect_err(move |error| *failing.lock() = Some(error.clone())).boxed());
        let (peer, message) = (self.peer()?, self.message(call));
        // The connection to a frozen peer keeps its body after the call has failed, which would hold up the other holders.
        let body = Arc::new(Mutex::new(body));
        let lent = Arc::downgrade(&body);
        let lent = stream::poll_fn(move |context| match lent.upgrade() {
            Some(body) => body.lock().poll_next_unpin(context),
            None => Poll::Ready(Some(Err(S3Error::unavailable("The call has ended.")))),
        });
        let received = peer.call_with_body::<Receipt<T>>(route::DISK, &message, lent.boxed(), UPLOAD_TIMEOUT).await;
        drop(body);
        let body_error = body_error.lock().take();
        let received = body_error.map_or(Ok(received), |error| Err(StageError::Body(error)))?;
        let received = received.map_err(|error| failure(&self.name, error))?;
        // The client's checksums were verified on this node, so they do not cover the way to the holder.
        if received.crc != crc() {
            self.delete(name).await?;
            return Err(StageError::Unavailable(format!("{}: the data was damaged on the way", self.name)));
        }
        Ok(received.stored)
    }
}

/// Only the holder's own word makes data lost.
fn failure(stage: &str, error: PeerError) -> StageError {
    match error {
        PeerError::Refused(StatusCode::GONE, what) => StageError::Lost(what),
        error => StageError::Unavailable(format!("{stage}: {error}")),
    }
}

/// The same bytes, and a way to learn their checksum afterwards.
pub fn summed(body: ByteStream) -> (ByteStream, impl FnOnce() -> u64) {
    let digest = Arc::new(Mutex::new(Digest::new(CrcAlgorithm::Crc32Iscsi)));
    let summing = digest.clone();
    (body.inspect_ok(move |piece| summing.lock().update(piece)).boxed(), move || digest.lock().finalize())
}

#[async_trait]
impl Store for PeerDisk {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Location<'_> {
        Location::Peer(self)
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError> {
        self.ask(Call::PutDocument { name: name.to_owned(), base64: to_base64(&bytes) }).await
    }

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError> {
        let garbled = || StageError::Unavailable(format!("{}: its answer cannot be read", self.name));
        let document: Option<String> = self.ask(Call::GetDocument { name: name.to_owned() }).await?;
        document.map(|text| from_base64(&text).map(Bytes::from).ok_or_else(garbled)).transpose()
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError> {
        self.ask(Call::List { prefix: prefix.to_owned() }).await
    }

    async fn delete(&self, name: &str) -> Result<(), StageError> {
        self.ask(Call::Delete { name: name.to_owned() }).await
    }

    async fn reserve(&self, name: &str, size: u64) -> bool {
        self.ask(Call::Reserve { name: name.to_owned(), size }).await.unwrap_or(false)
    }

    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError> {
        self.send(Call::PutData { name: name.to_owned(), size }, name, body).await
    }

    async fn put_copy(&self, name: &str, size: u64, body: ByteStream) -> Result<(), StageError> {
        self.send(Call::PutCopy { name: name.to_owned(), size }, name, body).await
    }

    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError> {
        self.ask(Call::LinkData { part: part.clone(), name: name.to_owned() }).await
    }

    async fn confirm(&self, record: &Record) -> Result<(), StageError> {
        self.ask(Call::Confirm { id: record.id.clone() }).await
    }

    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream {
        let (peer, message) = (self.peer(), self.message(Call::ReadData { part: part.clone(), range }));
        let opened = async move {
            let reply = peer?.post(route::DISK, &message, TIMEOUT).await;
            let body = reply.map_err(|error| failure(&message.stage, error))?.into_body();
            Ok::<_, StageError>(body.map_err(|error| StageError::Unavailable(error.message.into_owned())))
        };
        stream::once(opened).try_flatten().boxed()
    }
}

//! The spooled parts of open uploads, on this node and on its peers.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::cache::ObjectId;
use crate::cache::spool::Spool;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::{json, route};
use crate::cluster::{Peer, call_each};
use crate::faults;
use crate::net::Body;
use crate::s3::{ByteStream, MAX_PARTS, S3Error};

/// An upload that gets no part through this node for so long is taken to be abandoned.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// Of one upload, with those that were sent again.
const MAX_TRIES: usize = 2 * MAX_PARTS as usize;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UploadName {
    pub object: ObjectId,
    /// The origin's.
    pub id: String,
}

/// One try of a part. Only the Complete tells which of several counts.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PartTry {
    number: u32,
    etag: String,
}

impl PartTry {
    pub fn new(number: u32, etag: &str) -> Self {
        Self { number, etag: etag.trim_matches('"').to_owned() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpoolCall {
    List { upload: UploadName },
    Read { upload: UploadName, part: PartTry, range: Range<u64> },
    Forget { upload: UploadName },
}

/// Where the bytes of a part or of a PUT are.
#[derive(Clone)]
pub enum Source {
    Here(Arc<Spool>),
    Peer { peer: Arc<Peer>, upload: UploadName, part: PartTry, len: u64 },
}

impl Source {
    pub fn len(&self) -> u64 {
        match self {
            Self::Here(spool) => spool.len,
            Self::Peer { len, .. } => *len,
        }
    }

    pub fn read(self, range: Range<u64>) -> ByteStream {
        match self {
            Self::Here(spool) => spool.read(range),
            Self::Peer { peer, upload, part, .. } => {
                let call = SpoolCall::Read { upload, part, range };
                let reply = async move { Ok::<_, S3Error>(peer.post(route::SPOOL, &call, TIMEOUT).await?.into_body()) };
                stream::once(reply).try_flatten().boxed()
            }
        }
    }
}

#[derive(Default)]
struct Held {
    tries: HashMap<PartTry, Arc<Spool>>,
    expiry: Option<AbortOnDropHandle<()>>,
}

#[derive(Default)]
pub struct SpooledParts(Mutex<HashMap<UploadName, Held>>);

impl SpooledParts {
    /// The origin has taken these bytes as the part, and has given it that ETag.
    pub fn add(self: &Arc<Self>, upload: UploadName, part: PartTry, spool: Arc<Spool>) {
        let (parts, name) = (self.clone(), upload.clone());
        let mut uploads = self.0.lock();
        let held = uploads.entry(upload).or_default();
        if held.tries.len() < MAX_TRIES {
            held.tries.insert(part, spool);
        }
        held.expiry = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(faults::duration_or("spool_idle_ms", IDLE_LIMIT)).await;
            parts.take(&name);
        })));
    }

    pub fn take(&self, upload: &UploadName) -> HashMap<PartTry, Source> {
        let tries = self.0.lock().remove(upload).into_iter().flat_map(|held| held.tries);
        tries.map(|(part, spool)| (part, Source::Here(spool))).collect()
    }

    pub fn answer_peer(&self, call: SpoolCall) -> Result<Response<Body>, S3Error> {
        match call {
            SpoolCall::List { upload } => {
                let uploads = self.0.lock();
                let tries = uploads.get(&upload).into_iter().flat_map(|held| &held.tries);
                json(&tries.map(|(part, spool)| (part, spool.len)).collect::<Vec<_>>())
            }
            SpoolCall::Read { upload, part, range } => {
                let spool = self.0.lock().get(&upload).and_then(|held| held.tries.get(&part).cloned());
                let spool = spool.filter(|spool| range.start < range.end && range.end <= spool.len);
                let spool = spool.ok_or_else(|| S3Error::unavailable("This node has not spooled those bytes."))?;
                let len = range.end - range.start;
                let mut response = Response::new(spool.read(range).into());
                response.headers_mut().insert(header::CONTENT_LENGTH, len.into());
                Ok(response)
            }
            SpoolCall::Forget { upload } => json(&self.take(&upload).len()),
        }
    }
}

/// Adds to `sources` the tries that only the peers have, and gives the peers that have any.
pub async fn find_at(
    peers: &[Arc<Peer>],
    upload: &UploadName,
    sources: &mut HashMap<PartTry, Source>,
) -> Vec<Arc<Peer>> {
    let call = SpoolCall::List { upload: upload.clone() };
    let (answers, mut holders) =
        (call_each::<Vec<(PartTry, u64)>>(peers, route::SPOOL, &call, TIMEOUT).await, Vec::new());
    for (peer, tries) in peers.iter().zip(answers) {
        let tries = tries.unwrap_or_default();
        holders.extend((!tries.is_empty()).then(|| peer.clone()));
        for (part, len) in tries {
            let source = Source::Peer { peer: peer.clone(), upload: upload.clone(), part: part.clone(), len };
            sources.entry(part).or_insert(source);
        }
    }
    holders
}

pub async fn forget_at(peers: &[Arc<Peer>], upload: UploadName) {
    call_each::<serde::de::IgnoredAny>(peers, route::SPOOL, &SpoolCall::Forget { upload }, TIMEOUT).await;
}

//! Several nodes' disks as one stage.
//!
//! A call succeeds if one holder takes it, so that an upload outlives a holder. What makes a write safe to acknowledge
//! is its commit, which has each holder confirm its own copy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::sync::mpsc;

use crate::cluster::Cluster;
use crate::config::rules::MAX_STAGE_COPIES;
use crate::s3::ByteStream;
use crate::staging::store::error::StageError;
use crate::staging::store::names::WRITES;
use crate::staging::store::peer_disk::PeerDisk;
use crate::staging::store::records::{self, Part};
use crate::staging::store::{DataStream, Entry, Location, Store, Stored};

/// Between the holders' names. No node's name has one.
const SEPARATOR: &str = " ";
/// The pieces of a body by which the fastest holder may be ahead of the slowest.
const MAX_PIECES_AHEAD: usize = 2;

pub struct Mirror {
    name: String,
    holders: Vec<Arc<dyn Store>>,
}

impl Mirror {
    /// A lone holder is given back as it is.
    pub fn of(holders: Vec<Arc<dyn Store>>) -> Arc<dyn Store> {
        match &holders[..] {
            [only] => only.clone(),
            _ => {
                let name = holders.iter().map(|holder| holder.name()).collect::<Vec<_>>().join(SEPARATOR);
                Arc::new(Self { name, holders })
            }
        }
    }

    /// The disks in a stage's name, in its order. `None` if it names anything else.
    pub fn holders_in(name: &str, own: Option<&Arc<dyn Store>>, cluster: &Arc<Cluster>) -> Option<Vec<Arc<dyn Store>>> {
        let holder = |name| match own.filter(|own| own.name() == name) {
            Some(own) => Some(own.clone()),
            None => Some(Arc::new(PeerDisk::named(name, cluster)?) as Arc<dyn Store>),
        };
        let holders: Option<Vec<_>> = name.split(SEPARATOR).take(MAX_STAGE_COPIES + 1).map(holder).collect();
        holders.filter(|holders| holders.len() <= MAX_STAGE_COPIES)
    }

    fn nearest_first(&self) -> Vec<Arc<dyn Store>> {
        let mut holders = self.holders.clone();
        holders.sort_by_key(|holder| !holder.is_own_disk());
        holders
    }
}

/// The answers, unless every holder has failed.
fn any<T>(outcomes: Vec<Result<T, StageError>>) -> Result<Vec<T>, StageError> {
    let mut failures = Vec::new();
    let answers: Vec<_> = outcomes.into_iter().filter_map(|it| it.map_err(|error| failures.push(error)).ok()).collect();
    if answers.is_empty() { Err(StageError::of_all(&failures)) } else { Ok(answers) }
}

/// The same bytes `count` times, and the work that feeds them. A stream that is dropped holds up no other.
fn tee(mut body: ByteStream, count: usize) -> (Vec<ByteStream>, impl Future<Output = ()>) {
    let (mut senders, streams): (Vec<_>, Vec<_>) = (0..count)
        .map(|_| {
            let (sender, mut receiver) = mpsc::channel(MAX_PIECES_AHEAD);
            (sender, stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
        })
        .unzip();
    let feed = async move {
        while !senders.is_empty()
            && let Some(piece) = body.next().await
        {
            for sender in &senders {
                let _ = sender.send(piece.clone()).await;
            }
            senders.retain(|sender| piece.is_ok() && !sender.is_closed());
        }
    };
    (streams, feed)
}

#[async_trait]
impl Store for Mirror {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Location<'_> {
        Location::Mirror(&self.holders)
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError> {
        any(join_all(self.holders.iter().map(|holder| holder.put_document(name, bytes.clone()))).await).map(drop)
    }

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError> {
        let mut failures = Vec::new();
        for holder in self.nearest_first() {
            match holder.get_document(name).await {
                Ok(None) => {}
                Err(error) => failures.push(error),
                Ok(Some(bytes)) => match records::decode::<IgnoredAny>(name, &bytes) {
                    Ok(_) => return Ok(Some(bytes)),
                    Err(damage) => failures.push(damage),
                },
            }
        }
        // A write with no record counts as lost, which takes the word of every holder.
        let is_missing = failures.is_empty() || (failures.len() < self.holders.len() && !name.starts_with(WRITES));
        if is_missing { Ok(None) } else { Err(StageError::of_all(&failures)) }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError> {
        let lists = any(join_all(self.holders.iter().map(|holder| holder.list(prefix))).await)?;
        let by_name: BTreeMap<_, _> = lists.into_iter().flatten().map(|entry| (entry.name.clone(), entry)).collect();
        Ok(by_name.into_values().collect())
    }

    /// A holder that misses it sweeps the leftovers up by itself.
    async fn delete(&self, name: &str) -> Result<(), StageError> {
        any(join_all(self.holders.iter().map(|holder| holder.delete(name))).await).map(drop)
    }

    async fn reserve(&self, name: &str, size: u64) -> bool {
        join_all(self.holders.iter().map(|holder| holder.reserve(name, size))).await.into_iter().all(|fits| fits)
    }

    /// The nearest holder computes the MD5, so it is the one that must not fail.
    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError> {
        let holders = self.nearest_first();
        let (mut bodies, feed) = tee(body, holders.len());
        let own = holders[0].put_data(name, size, bodies.remove(0));
        let copies = holders[1..].iter().zip(bodies).map(|(holder, body)| async move {
            if let Err(error @ StageError::Unavailable(_)) = holder.put_copy(name, size, body).await {
                tracing::warn!(%error, "a holder has dropped out of a write, which will go through");
            }
        });
        let rest = async { Ok(tokio::join!(feed, join_all(copies))) };
        Ok(tokio::try_join!(own, rest)?.0)
    }

    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError> {
        try_join_all(self.holders.iter().map(|holder| holder.link_data(part, name))).await.map(drop)
    }

    /// Goes on from the next holder where one fails.
    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream {
        let reading = Reading {
            holders: self.nearest_first().into_iter(),
            part: part.clone(),
            rest: range.start..range.end.min(part.size),
            data: stream::empty().boxed(),
            failures: Vec::new(),
        };
        stream::try_unfold(reading, |mut reading| async move { Ok(reading.next().await?.map(|it| (it, reading))) })
            .boxed()
    }
}

struct Reading {
    /// Those not yet tried.
    holders: std::vec::IntoIter<Arc<dyn Store>>,
    part: Part,
    rest: Range<u64>,
    data: DataStream,
    failures: Vec<StageError>,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<Bytes>, StageError> {
        while !self.rest.is_empty() {
            match self.data.next().await {
                Some(Ok(piece)) => {
                    self.rest.start += piece.len() as u64;
                    return Ok(Some(piece));
                }
                ended => self.failures.extend(ended.and_then(Result::err)),
            }
            let holder = self.holders.next().ok_or_else(|| StageError::of_all(&self.failures))?;
            self.data = holder.read_data(&self.part, self.rest.clone());
        }
        Ok(None)
    }
}

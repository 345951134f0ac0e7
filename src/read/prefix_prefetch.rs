//! `prefetch = true`: once a caller reads from a prefix that it has listed, the rest is loaded in its name.
//!
//! It loads in batches, in the order of the listing. Each batch stays within the caller's credit, and begins once the
//! reads that were waiting have their answers.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Method, Response};
use tokio::sync::{OwnedMutexGuard, Semaphore};

use crate::access::FOLDER;
use crate::auth::S3Request;
use crate::cache::ObjectId;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::load::Loader;
use crate::fetch::messages::Purpose;
use crate::fetch::{Sources, validate};
use crate::listing::{Listing, PAGE_ENTRIES, Terms};
use crate::net::Body;
use crate::origin::{Origin, TrafficClass};
use crate::read::listed::{Listed, ListedPrefixes};
use crate::read::pages::Pages;
use crate::read::vacancies::{Offer, Offered, Owners, READING_SECONDS, Vacancy, vacancies_here};
use crate::read::waiting::WaitingReads;
use crate::s3::{Operation, S3Error, Target, number};
use crate::staging::Staging;
use crate::telemetry::metrics::{self, Counted};

/// Each holds the keys of one page.
const MAX_JOBS: usize = 64;
/// For all jobs together. An object takes a slot, and another for each `SLOT_BYTES`.
const SLOTS: u64 = 64;
const SLOT_BYTES: u64 = 2 << 20;
/// How long a job waits for credit. After that, the next read starts it again where it was.
const LINGER: Duration = Duration::from_secs(10);
/// Objects in a row that fail or have no room, after which the rest would fare no better.
const MAX_FAILURES: usize = 32;
/// A listing of at most this many keys only tests whether a folder exists.
const PROBE_KEYS: u64 = 2;

pub struct PrefixPrefetcher {
    sources: Arc<Sources>,
    staging: Arc<Staging>,
    listed: ListedPrefixes,
    waiting: WaitingReads,
    jobs: Arc<Semaphore>,
    slots: Semaphore,
}

impl PrefixPrefetcher {
    pub fn new(sources: &Arc<Sources>, staging: &Arc<Staging>) -> Arc<Self> {
        Arc::new(Self {
            sources: sources.clone(),
            staging: staging.clone(),
            listed: ListedPrefixes::default(),
            waiting: WaitingReads::default(),
            jobs: Arc::new(Semaphore::new(MAX_JOBS)),
            slots: Semaphore::new(SLOTS as usize),
        })
    }

    /// Runs a client's GET or HEAD, and notes what it lists or reads.
    pub async fn follow(
        self: &Arc<Self>,
        origin: &Arc<Origin>,
        call: &S3Request,
        read: Pin<&mut impl Future<Output = Result<Response<Body>, S3Error>>>,
    ) -> Result<Response<Body>, S3Error> {
        let is_watched = !self.listed.is_empty() && call.operation == Operation::ReadObject;
        let response = if is_watched { self.waiting.run(read).await } else { read.await }?;
        if call.method != Method::GET || !response.status().is_success() {
            return Ok(response);
        }
        if call.operation == Operation::ListObjects {
            self.note_listing(origin, call);
        }
        let Target { bucket, key, .. } = &call.target;
        let is_prefetched = is_watched && self.sources.rules.load().for_object(bucket, key).prefetch;
        let Some(listed) = is_prefetched.then(|| self.listed.showing(call.permission_id(), bucket, key)).flatten()
        else {
            return Ok(response);
        };
        // Only what is sent counts, as a client may open a large object and read little of it.
        let credited = listed.clone();
        let response = response.map(|body| body.watched(move |len| credited.note_read(len.unwrap_or(0) as u64)));
        self.start(listed, origin, call);
        Ok(response)
    }

    /// Notes a hit. False if it would start a job, and so must go through `follow`.
    pub fn try_note_read(&self, caller: u128, object: &Target, bytes: usize) -> bool {
        let listed = (!self.listed.is_empty()).then(|| self.listed.showing(caller, &object.bucket, &object.key));
        listed.flatten().is_none_or(|listed| {
            let is_running = listed.after.try_lock().is_err();
            is_running.then(|| listed.note_read(bytes as u64)).is_some()
        })
    }

    /// `None` if this node loads its own share.
    pub async fn answer_peer(&self, Offer { listing, objects }: Offer) -> Option<Vec<Vacancy>> {
        match self.listed.is_being_read(&listing, READING_SECONDS) {
            true => None,
            false => Some(vacancies_here(&self.sources.cache, &objects).await),
        }
    }

    fn note_listing(&self, origin: &Origin, call: &S3Request) {
        let (rules, query) = (self.sources.rules.load(), &call.target.query);
        let is_probe = query.get("max-keys").and_then(number).is_some_and(|keys| keys <= PROBE_KEYS)
            && !["continuation-token", "marker"].iter().any(|name| query.has(name));
        if is_probe || query.has("versions") || !rules.iter().any(|rule| rule.prefetch) {
            return;
        }
        let listing = Listing::of(&call.target, origin.endpoint.to_string());
        if rules.for_object(&listing.bucket, &listing.prefix).prefetch {
            return self.listed.note_listing(call.permission_id(), listing);
        }
        // A wider listing has shown the objects of the rules within it.
        for within in rules.iter().filter(|rule| rule.prefetch).filter_map(|rule| rule.bucket_prefix()) {
            if within.bucket == listing.bucket && listing.entry_of(&within.key) == Some(&within.key) {
                self.listed.note_listing(call.permission_id(), Listing { prefix: within.key, ..listing.clone() });
            }
        }
    }

    fn start(self: &Arc<Self>, listed: Arc<Listed>, origin: &Arc<Origin>, call: &S3Request) {
        let Ok(after) = listed.after.clone().try_lock_owned() else { return };
        let Ok(slot) = self.jobs.clone().try_acquire_owned() else { return };
        let (node, origin, call) = (self.clone(), origin.clone(), call.clone());
        let busy = Some(Counted::new(&metrics::PREFETCHES));
        let mut job = Job { node, listed, origin, call, after, busy, owners: Owners::default(), failures: 0 };
        tokio::spawn(async move {
            let _held = slot;
            if TrafficClass::Prefetch.scope(job.run()).await == End::ForGood {
                job.node.listed.remove(&job.listed);
            }
        });
    }
}

#[derive(PartialEq, Eq)]
enum End {
    ForGood,
    UntilNextRead,
}

struct Job {
    node: Arc<PrefixPrefetcher>,
    listed: Arc<Listed>,
    origin: Arc<Origin>,
    /// A read by the caller, for its credentials.
    call: S3Request,
    after: OwnedMutexGuard<String>,
    busy: Option<Counted>,
    owners: Owners,
    failures: usize,
}

fn slots_for(size: u64) -> u64 {
    SLOTS.min(1 + size / SLOT_BYTES)
}

impl Job {
    async fn run(&mut self) -> End {
        loop {
            let Some((mut objects, last)) = self.next_page().await else { return End::ForGood };
            while !objects.is_empty() {
                let (mut credit, mut slots) = (self.listed.credit(), SLOTS);
                let fits = |(_, size): &&(Target, u64)| {
                    let left = credit.checked_sub(*size).zip(slots.checked_sub(slots_for(*size)));
                    left.map(|left| (credit, slots) = left).is_some()
                };
                let count = objects.iter().take_while(fits).count();
                let batch: Vec<_> = objects.drain(..count).collect();
                match batch.last() {
                    Some((target, _)) => target.key.clone_into(&mut self.after),
                    None if self.await_credit().await => continue,
                    None => return End::UntilNextRead,
                }
                self.load(batch).await;
                if self.failures >= MAX_FAILURES {
                    return End::ForGood;
                }
            }
            let Some(last) = last else { return End::ForGood };
            *self.after = last;
        }
    }

    /// Where jobs are many, as for a data set with a thousand folders, one without credit makes way at once.
    async fn await_credit(&mut self) -> bool {
        self.busy = None;
        let is_credited = self.node.jobs.available_permits() > MAX_JOBS / 2
            && tokio::time::timeout(LINGER, self.listed.credited.notified()).await.is_ok();
        self.busy = Some(Counted::new(&metrics::PREFETCHES));
        is_credited
    }

    /// The objects to load with their sizes, and the name after which the listing goes on.
    async fn next_page(&self) -> Option<(VecDeque<(Target, u64)>, Option<String>)> {
        let (sources, staging, listing) = (&*self.node.sources, &*self.node.staging, &self.listed.listing);
        let cached = sources.metadata.listings.terms(listing);
        let terms = cached.unwrap_or(Terms { max_age: Duration::ZERO, stale_if_error: Duration::ZERO });
        let (origin, call) = (&self.origin, &self.call);
        let pages =
            Pages { sources, staging, origin, call, listing, terms, wants_owners: false, max_keys: PAGE_ENTRIES };
        let span = match cached {
            Some(_) => pages.after(&self.after).await.ok()?.span,
            None => pages.fetch_anew(&self.after).await.ok()?,
        };
        let (rules, pool_bytes) = (sources.rules.load(), sources.cluster.view().pool_bytes());
        let objects = span.page.entries[span.following(&self.after)].iter().filter_map(|entry| {
            let size = entry.size.filter(|size| (1..=pool_bytes).contains(size))?;
            let target = Target::object(&listing.bucket, &entry.name);
            let is_wanted = rules.for_object(&target.bucket, &target.key).prefetch && !target.key.starts_with(FOLDER);
            (is_wanted && target.is_plain()).then_some((target, size))
        });
        Some((objects.collect(), span.last))
    }

    async fn load(&mut self, batch: Vec<(Target, u64)>) {
        let PrefixPrefetcher { sources, waiting, slots, .. } = &*self.node;
        let _slots = slots.acquire_many(batch.iter().map(|(_, size)| slots_for(*size) as u32).sum()).await;
        let offered = |(target, size): &(Target, u64)| Offered {
            object: ObjectId::new(&self.origin.endpoint, target),
            size: *size,
        };
        let offered: Vec<_> = batch.iter().map(offered).collect();
        let vacancies = self.owners.ask(sources, &self.listed.listing, &offered).await;
        if vacancies.contains(&Vacancy::Wanted) {
            waiting.answered().await;
        }
        let loader = Loader::new(&sources.cluster.view(), Purpose::FreeSpace);
        let loads =
            batch.iter().zip(vacancies).map(|((target, size), vacancy)| self.load_one(&loader, target, *size, vacancy));
        for is_in in join_all(loads.collect::<Vec<_>>()).await {
            self.failures = if is_in { 0 } else { self.failures + 1 };
        }
    }

    /// Says whether the object is in the cache afterwards.
    async fn load_one(&self, loader: &Loader, target: &Target, size: u64, vacancy: Vacancy) -> bool {
        if vacancy != Vacancy::Wanted {
            return vacancy == Vacancy::Held;
        }
        self.listed.spend(size);
        let fetcher = Fetcher::new(&self.node.sources, &self.origin, &self.call.clone().into_get(target));
        let loaded = match validate::for_warming(&fetcher, loader, size).await {
            // One that has grown since the listing could be more than the credit.
            Ok(Some(info)) if info.size <= size => {
                loader.object(&fetcher, &info, |len| metrics::PREFETCHED_BYTES.inc_by(len)).await
            }
            other => other.map(drop),
        };
        loaded.inspect_err(|cause| tracing::debug!(%target, cause, "not prefetched")).is_ok()
    }
}

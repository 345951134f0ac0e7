//! Saves the uses under one rule, and keeps the registration that covers its reads.
//!
//! A lease's registration is rewritten at each save and carries its newest uses. When those grow many, they are sealed
//! in a numbered note, which never changes. A lease closes when reads stop, so that killing the node later costs
//! nothing.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::access::format::{self, Day, Head, Lease, Use};
use crate::access::health::{FailingRule, Failure, Health, Unnoted};
use crate::access::leftovers::{Left, Leftovers};
use crate::access::reads::Reads;
use crate::access::schedule::{HEARTBEAT_SECONDS, LEASE, LIVE_SECONDS};
use crate::access::store::AccessStore;
use crate::clock;
use crate::origin::ClientError;
use crate::s3::{Prefix, S3Error, from_base64, to_base64};
use crate::telemetry::metrics;

const TICK: Duration = Duration::from_secs(1);
const SAVE_SECONDS: u64 = 300;
const RETRY_SECONDS: u64 = 10;
/// Longer than any permission lasts, so the read that begins the next lease needs the origin anyway.
const CLOSE_SECONDS: u64 = 1800;
/// Taken off `LEASE`, for clocks that differ and for an older registration that lands late.
const MARGIN_SECONDS: u64 = 3600;
const SAVE_TIMEOUT: Duration = Duration::from_secs(60);
/// For a save that holds up the start or the shutdown.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a read waits for a registration. pyarrow gives up after 3 s.
const REGISTRATION_TIMEOUT: Duration = Duration::from_millis(1500);
/// A busy disk takes seconds to sync the mark of unnoted reads. One that takes this long has failed.
const MARK_TIMEOUT: Duration = Duration::from_secs(30);
const NO_ANSWER: &str = "the store did not answer in time";

const MAX_USES_IN_REGISTRATION: usize = 16 << 10;
const USES_THAT_FORCE_A_SAVE: usize = 256 << 10;

pub struct Recorder {
    pub prefix: Prefix,
    pub store: AccessStore,
    node: String,
    reads: Reads,
    saver: tokio::sync::Mutex<Saver>,
    health: watch::Sender<Health>,
    leftovers_file: PathBuf,
    /// Each heartbeat of this process overwrites the last.
    heartbeat_id: String,
    /// A read waits for a registration.
    is_awaited: AtomicBool,
    wake: Notify,
    is_stopped: AtomicBool,
    /// Until when a peer has recorded this node's unnoted reads.
    relayed: AtomicU64,
}

#[derive(Default)]
struct Saver {
    lease: Option<(String, Lease)>,
    /// The uses that are in no note yet.
    newest: Vec<Use>,
    /// Pages that never change, sent in this order before anything else. A lease adds at most two.
    outbox: VecDeque<(String, Bytes)>,
    is_lapsed: bool,
    tried: u64,
}

impl Recorder {
    pub fn new(store: AccessStore, prefix: Prefix, node: &str, left: Left, leftovers_file: &Path) -> Self {
        let outbox = left.unsent.into_iter().filter_map(|(name, page)| Some((name, from_base64(&page)?.into())));
        let saver = Saver { outbox: outbox.collect(), is_lapsed: left.lapsed, ..Saver::default() };
        Self {
            prefix,
            store,
            node: node.to_owned(),
            reads: Reads::new(),
            saver: saver.into(),
            health: watch::Sender::new(Health {
                unnoted_since: left.lapsed.then(clock::unix_seconds),
                ..Health::default()
            }),
            leftovers_file: leftovers_file.to_owned(),
            heartbeat_id: new_id(),
            is_awaited: false.into(),
            wake: Notify::new(),
            is_stopped: false.into(),
            relayed: 0.into(),
        }
    }

    /// Fails only after `stop`, when the node is cutting off its last requests.
    pub async fn note(&self, key: &str) -> Result<(), S3Error> {
        if self.try_note(key) {
            return Ok(());
        }
        if self.is_stopped.load(SeqCst) {
            return Err(S3Error::unavailable("The node is shutting down."));
        }
        if !self.has_unnoted_reads() {
            Box::pin(self.await_registration()).await;
        }
        if self.health.borrow().is_marking {
            let is_safe = |health: &Health| !health.is_marking || health.unnoted_since.is_none();
            drop(self.health.subscribe().wait_for(is_safe).await);
        }
        Ok(())
    }

    /// Says whether a registration covers the read.
    pub fn try_note(&self, key: &str) -> bool {
        self.reads.note(key, clock::unix_seconds())
    }

    fn has_unnoted_reads(&self) -> bool {
        self.health.borrow().unnoted_since.is_some()
    }

    /// Once one read has gone ahead without a registration, no other waits until a save has succeeded.
    async fn await_registration(&self) {
        let is_covered = || self.reads.is_covered(clock::unix_seconds());
        self.is_awaited.store(true, SeqCst);
        self.wake.notify_one();
        let is_settled = |health: &Health| health.failure.is_some() || health.unnoted_since.is_some() || is_covered();
        drop(timeout(REGISTRATION_TIMEOUT, self.health.subscribe().wait_for(is_settled)).await);
        let is_first = self.health.send_if_modified(|health| {
            let is_first = health.unnoted_since.is_none() && !is_covered();
            if is_first {
                (health.unnoted_since, health.is_marking) = (Some(clock::unix_seconds()), true);
            }
            is_first
        });
        if is_first {
            tracing::warn!("reads under {} are served but not noted, so archiving there is held back", self.prefix);
            // A task of its own, as other reads wait for it even if this one's client hangs up.
            let (marking, health) = (self.mark_on_disk(), self.health.clone());
            tokio::spawn(async move {
                let _ = timeout(MARK_TIMEOUT, marking).await;
                health.send_modify(|health| health.is_marking = false);
            });
        }
    }

    /// So that neither a crash nor a restart hides unnoted reads.
    fn mark_on_disk(&self) -> impl Future<Output = ()> + use<> {
        let (prefix, health, file) = (self.prefix.clone(), self.health.subscribe(), self.leftovers_file.clone());
        let mark = move |leftovers: &mut Leftovers| {
            let left = Left { lapsed: health.borrow().unnoted_since.is_some(), ..leftovers.take(&prefix) };
            leftovers.set(&prefix, left);
        };
        async move { Leftovers::update(&file, mark).await }
    }

    pub fn failing(&self) -> Option<FailingRule> {
        let Health { failure, unnoted_since, .. } = self.health.borrow().clone();
        let cause = failure.map(|failure| failure.cause).or(unnoted_since.map(|_| NO_ANSWER.to_owned()))?;
        let cause = format!("cannot write to {}: {cause}", self.store);
        Some(FailingRule { prefix: self.prefix.to_string(), cause, has_unnoted_reads: unnoted_since.is_some() })
    }

    /// What a peer should record. That puts off all archiving, so an outage first gets time to pass.
    pub fn to_relay(&self) -> Option<Unnoted> {
        let Health { failure, unnoted_since, .. } = self.health.borrow().clone();
        let since = unnoted_since?;
        let is_lasting = failure.is_some_and(|failure| failure.is_denied)
            || clock::unix_seconds().saturating_sub(since) > LIVE_SECONDS
            || self.is_stopped.load(SeqCst);
        let until = self.reads.latest().max(since);
        let is_news = Day::at(until) > Day::at(self.relayed.load(SeqCst));
        (is_lasting && is_news).then(|| Unnoted { prefix: self.prefix.to_string(), node: self.node.clone(), until })
    }

    pub fn set_relayed(&self, unnoted: &Unnoted) {
        self.relayed.fetch_max(unnoted.until, SeqCst);
    }

    pub async fn record_for_peer(&self, unnoted: &Unnoted) -> Result<(), ClientError> {
        let lease = Lease { missed: unnoted.until, ..empty_lease(&unnoted.node, unnoted.until) };
        let id = new_id();
        self.store.put(&format::registration_name(&id), page_of(&id, &lease, &[])).await
    }

    pub async fn register(&self) {
        let mut saver = self.saver.lock().await;
        self.open_lease(&mut saver);
        self.save(&mut saver, SHORT_TIMEOUT).await;
    }

    pub async fn keep_saving(&self) {
        loop {
            let _ = timeout(TICK, self.wake.notified()).await;
            self.tick().await;
        }
    }

    async fn tick(&self) {
        let mut saver = self.saver.lock().await;
        let now = clock::unix_seconds();
        let waited = now.abs_diff(saver.tried);
        let must_register =
            (self.is_awaited.swap(false, SeqCst) || self.has_unnoted_reads()) && !self.reads.is_covered(now);
        if must_register {
            self.open_lease(&mut saver);
        } else if saver.lease.is_none() && saver.outbox.is_empty() && waited >= HEARTBEAT_SECONDS {
            let id = &self.heartbeat_id;
            saver.outbox.push_back((format::registration_name(id), page_of(id, &empty_lease(&self.node, now), &[])));
        }
        let is_urgent = must_register || self.reads.unsaved_count() >= USES_THAT_FORCE_A_SAVE;
        let pause = match self.health.borrow().failure {
            Some(_) => RETRY_SECONDS,
            None if is_urgent => 0,
            None => SAVE_SECONDS,
        };
        if waited >= pause && (saver.lease.is_some() || !saver.outbox.is_empty()) {
            if !must_register {
                self.close_lease(&mut saver, CLOSE_SECONDS);
            }
            self.save(&mut saver, SAVE_TIMEOUT).await;
        }
    }

    pub async fn stop(&self) {
        let mut saver = self.saver.lock().await;
        self.is_stopped.store(true, SeqCst);
        self.close_lease(&mut saver, 0);
        // Uses that no lease has taken end with the process.
        saver.is_lapsed |= self.reads.unsaved_count() > 0;
        self.save(&mut saver, SHORT_TIMEOUT).await;
    }

    pub async fn left(&self) -> Left {
        let saver = self.saver.lock().await;
        let unsent = saver.outbox.iter().map(|(name, page)| (name.clone(), to_base64(page)));
        Left { lapsed: saver.is_lapsed || self.has_unnoted_reads(), unsent: unsent.collect() }
    }

    fn open_lease(&self, saver: &mut Saver) {
        let lease = || Lease { node: self.node.clone(), began: clock::unix_seconds(), ..Lease::default() };
        saver.lease.get_or_insert_with(|| (new_id(), lease()));
    }

    /// Closes it if there has been no read for `quiet_seconds`.
    fn close_lease(&self, saver: &mut Saver, quiet_seconds: u64) {
        let Some((_, lease)) = &mut saver.lease else { return };
        if !self.reads.uncover_if_quiet(clock::unix_seconds(), quiet_seconds) {
            return;
        }
        if lease.saved == 0 {
            // It never got its turn behind the outbox, so the bucket has not heard of it.
            saver.lease = None;
            return;
        }
        lease.closed = true;
        self.collect(saver);
        saver.outbox.extend(saver.registration());
        (saver.lease, saver.newest, saver.is_lapsed) = (None, Vec::new(), false);
    }

    fn collect(&self, saver: &mut Saver) {
        let Some((_, lease)) = &mut saver.lease else { return };
        // The time is read first, so that every use before it is taken.
        lease.saved = lease.saved.max(clock::unix_seconds());
        let missed = self.reads.drain_into(&mut saver.newest);
        lease.missed = missed.max(lease.missed).max(if saver.is_lapsed { lease.began } else { 0 });
        format::condense(&mut saver.newest);
    }

    async fn save(&self, saver: &mut Saver, limit: Duration) {
        let failure = match timeout(limit, self.send(saver)).await {
            Ok(Ok(())) => None,
            Ok(Err(error)) => {
                Some(Failure { cause: error.to_string(), is_denied: error.status() == Some(StatusCode::FORBIDDEN) })
            }
            Err(_) => Some(Failure { cause: NO_ANSWER.to_owned(), is_denied: false }),
        };
        saver.tried = clock::unix_seconds();
        let (outcome, mut has_caught_up) = (if failure.is_some() { "failed" } else { "ok" }, false);
        if let Some(Failure { cause, .. }) = failure.as_ref().filter(|_| self.health.borrow().failure.is_none()) {
            tracing::warn!(cause, "cannot save access notes in {}; they are kept and tried again", self.store);
        }
        self.health.send_modify(|health| {
            // A heartbeat or a lease's last page says nothing of the reads that came while it was sent.
            let is_all_noted = !saver.is_lapsed && (saver.lease.is_some() || self.reads.unsaved_count() == 0);
            has_caught_up = failure.is_none() && is_all_noted && health.unnoted_since.take().is_some();
            health.failure = failure;
        });
        if has_caught_up {
            tracing::info!("reads under {} are noted again", self.prefix);
            self.mark_on_disk().await;
        }
        metrics::ACCESS_SAVES.with_label_values(&[outcome]).inc();
    }

    /// May be cut off at any wait, and loses nothing by it.
    async fn send(&self, saver: &mut Saver) -> Result<(), ClientError> {
        self.empty_outbox(saver).await?;
        self.collect(saver);
        if saver.newest.len() > MAX_USES_IN_REGISTRATION {
            saver.seal();
            self.empty_outbox(saver).await?;
        }
        let Some((name, page)) = saver.registration() else { return Ok(()) };
        self.store.put(&name, page).await?;
        saver.is_lapsed = false;
        // The first note, empty as a rule, is what shows it if the registration is ever lost.
        if saver.lease.as_ref().is_some_and(|(_, lease)| lease.notes == 0) {
            saver.seal();
            self.empty_outbox(saver).await?;
        }
        if let Some((_, lease)) = &saver.lease {
            self.reads.cover_until(lease.saved + LEASE - MARGIN_SECONDS);
        }
        Ok(())
    }

    async fn empty_outbox(&self, saver: &mut Saver) -> Result<(), ClientError> {
        while let Some((name, page)) = saver.outbox.front() {
            self.store.put(name, page.clone()).await?;
            saver.outbox.pop_front();
        }
        Ok(())
    }
}

fn new_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// One that closes as it begins.
fn empty_lease(node: &str, time: u64) -> Lease {
    Lease { node: node.to_owned(), began: time, saved: time, closed: true, ..Lease::default() }
}

fn page_of(id: &str, lease: &Lease, uses: &[Use]) -> Bytes {
    format::encode(&Head { leases: [(id.to_owned(), lease.clone())].into(), ..Head::default() }, uses)
}

impl Saver {
    fn page(&self, name: impl Fn(&str, &Lease) -> String) -> Option<(String, Bytes)> {
        let (id, lease) = self.lease.as_ref()?;
        Some((name(id, lease), page_of(id, lease, &self.newest)))
    }

    fn registration(&self) -> Option<(String, Bytes)> {
        self.page(|id, _| format::registration_name(id))
    }

    fn seal(&mut self) {
        let Some((_, lease)) = &mut self.lease else { return };
        lease.notes += 1;
        self.outbox.extend(self.page(|id, lease| format::note_name(id, lease.notes)));
        self.newest = Vec::new();
    }
}

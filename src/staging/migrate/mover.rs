//! Decides which staged writes move when: the awaited first, then the oldest, and each until it is done.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::config::{Bandwidth, Rules};
use crate::live::Live;
use crate::origin::{ClientError, Origin, Origins, S3Client, TrafficClass};
use crate::s3::S3Error;
use crate::staging::migrate::job::Job;
use crate::staging::migrate::precache::Precacher;
use crate::staging::migrate::progress::Activity;
use crate::staging::migrate::rate_limiter::{Link, MovePriority, RateLimiter};
use crate::staging::migrate::standby;
use crate::staging::migrate::start_delay::StartDelay;
use crate::staging::migrate::state::MoveState;
use crate::staging::migrate::step::{Outcome, Step};
use crate::staging::migrate::transfer::TransferError;
use crate::staging::migrate::turn::Turn;
use crate::staging::store::{MoveReport, Record, StageError, StagedWrite, Store, WriteId};
use crate::telemetry::metrics;
use crate::{clock, faults};

/// Beyond this, writes go through.
const MAX_JOBS: usize = 10_000;
const MAX_RUNNING: usize = 16;
/// Awaited moves do not queue behind the others.
const MAX_RUNNING_WITH_AWAITED: usize = 64;
/// A flush from another node asks for its writes one by one, and in this time for all.
const FLUSH_SPREAD: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);

pub struct Mover {
    jobs: Mutex<HashMap<WriteId, Arc<Job>>>,
    /// Records that cannot be read, with the cause. Their data is never freed.
    unreadable: Mutex<BTreeMap<String, String>>,
    origins: Arc<Origins>,
    rules: Live<Rules>,
    precacher: Precacher,
    link: Arc<Link>,
    turns: Arc<Notify>,
    is_uncapped: AtomicBool,
    work: Notify,
    /// Whenever a step has ended, or has found that its write is no longer pending.
    pub stepped: Notify,
    pub start_delay: StartDelay,
}

impl Mover {
    pub fn new(origins: &Arc<Origins>, rules: &Live<Rules>, precacher: Precacher, bandwidth: Bandwidth) -> Arc<Self> {
        Arc::new(Self {
            jobs: Mutex::default(),
            unreadable: Mutex::default(),
            origins: origins.clone(),
            rules: rules.clone(),
            precacher,
            link: Link::new(bandwidth),
            turns: Arc::default(),
            is_uncapped: AtomicBool::new(false),
            work: Notify::new(),
            stepped: Notify::new(),
            start_delay: StartDelay::default(),
        })
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.jobs_where(|_| true)
    }

    pub fn jobs_where(&self, is_chosen: impl Fn(&Job) -> bool) -> Vec<Arc<Job>> {
        self.jobs.lock().values().filter(|job| is_chosen(job)).cloned().collect()
    }

    pub fn has(&self, id: &WriteId) -> bool {
        self.jobs.lock().contains_key(id)
    }

    pub fn job(&self, id: &WriteId) -> Option<Arc<Job>> {
        self.jobs.lock().get(id).cloned()
    }

    pub fn report(&self, job: &Job) -> MoveReport {
        let state = job.state();
        MoveReport {
            is_pending: state.is_pending(),
            is_sending: job.progress.activity() > Activity::Idle && !job.progress.has_stalled(),
            is_stuck: state.is_stuck() || job.stalls.is_stalled(),
            is_leaving: self.is_uncapped.load(SeqCst),
            record: state.record(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.jobs.lock().len() >= MAX_JOBS
    }

    pub fn unreadable(&self) -> BTreeMap<String, String> {
        self.unreadable.lock().clone()
    }

    /// Ends the alarm for records that an operator has removed.
    pub fn forget_unreadable(&self, store: &dyn Store, is_there: impl Fn(&str) -> bool) {
        let prefix = format!("{} ", store.name());
        self.unreadable.lock().retain(|name, _| name.strip_prefix(&prefix).is_none_or(&is_there));
    }

    pub fn set_uncapped(&self, is_uncapped: bool) {
        self.is_uncapped.store(is_uncapped, SeqCst);
    }

    pub fn new_job(&self, store: &Arc<dyn Store>, record: Arc<Record>) -> Arc<Job> {
        Job::new(StagedWrite { record, store: store.clone() }, &self.precacher.cluster)
    }

    /// Takes on a write that another node is about to commit. That node may not live to say that it has.
    pub fn expect(&self, store: &Arc<dyn Store>, record: Record) {
        let job = self.new_job(store, Arc::new(record));
        job.state().begin_step();
        job.state().stand_by(MovePriority::Background, clock::now());
        self.insert(job);
    }

    /// Gives the job that the write has, which may be an earlier one.
    pub fn insert(&self, job: Arc<Job>) -> Arc<Job> {
        let job = self.jobs.lock().entry(job.write.record.id.clone()).or_insert(job).clone();
        self.work.notify_one();
        job
    }

    /// The job for a write in `store`, if its record is still there.
    pub async fn adopt(&self, store: &Arc<dyn Store>, id: &WriteId) -> Result<Option<Arc<Job>>, StageError> {
        if let Some(job) = self.job(id) {
            return Ok(Some(job));
        }
        let name = format!("{} {}", store.name(), id.record_name());
        let record = store.load_record(id).await.inspect_err(|error| {
            if self.unreadable.lock().insert(name.clone(), error.to_string()).is_none() {
                tracing::error!(record = name, %error, "a staged write's record cannot be read");
            }
        })?;
        self.unreadable.lock().remove(&name);
        let Some(record) = record else { return Ok(None) };
        let job = self.new_job(store, Arc::new(record));
        job.reload_record().await;
        Ok(Some(self.insert(job)))
    }

    /// Has the job look at the origin as soon as it may.
    pub fn wake(&self, job: &Job) {
        job.state().wake();
        self.work.notify_one();
    }

    /// As waiting callers and a shutdown make it.
    fn demand(&self, state: &MoveState) -> MovePriority {
        let lowest = if self.is_uncapped.load(SeqCst) { MovePriority::Flushing } else { MovePriority::Background };
        state.priority(Instant::now()).min(lowest)
    }

    fn priority(&self, state: &MoveState) -> MovePriority {
        let passes_cap = state.is_at_risk || faults::is_on("no_bandwidth_cap");
        self.demand(state).min(if passes_cap { MovePriority::Flushing } else { MovePriority::Background })
    }

    /// A write follows those of its rule that were acknowledged before its commit began. It does not follow any that
    /// are less urgent, nor any at all while a request waits for it.
    fn turn(self: &Arc<Self>, job: &Arc<Job>) -> Turn {
        let (rules, began) = (self.rules.load(), job.state().commit.start);
        let rule_of = |job: &Job| &rules.for_object(&job.write.record.to.bucket, &job.write.record.to.key).prefix;
        let mut earlier = self.jobs();
        earlier.retain(|other| other.state().commit.end < began && rule_of(other) == rule_of(job));
        let (mover, own) = (self.clone(), job.clone());
        let in_line = move || {
            let least_urgent = match &*own.state() {
                state if mover.priority(state) == MovePriority::Awaited => return Vec::new(),
                state if state.was_flushed_within(FLUSH_SPREAD) => MovePriority::Background,
                state => mover.priority(state),
            };
            let is_ahead = |state: &MoveState| state.is_in_line() && mover.priority(state) <= least_urgent;
            earlier.iter().filter(|other| is_ahead(&other.state())).map(|other| other.progress.clone()).collect()
        };
        Turn { own: job.progress.clone(), earlier: Arc::new(in_line), changed: self.turns.clone() }
    }

    pub async fn run(self: Arc<Self>) {
        let mut running = JoinSet::new();
        loop {
            let now = clock::now();
            let mut due = Vec::new();
            for job in self.jobs() {
                let state = job.state();
                let priority = self.priority(&state);
                if state.is_due(priority, now) {
                    let limit = match priority {
                        MovePriority::Awaited => MAX_RUNNING_WITH_AWAITED,
                        MovePriority::Background if !state.is_standing_by && state.failure().is_none() => MAX_RUNNING,
                        // The ordinary places may be held for hours by capped moves, or by those that follow this one.
                        _ => 2 * MAX_RUNNING,
                    };
                    due.push((priority, state.commit.end, limit, job.clone()));
                }
            }
            due.sort_by_key(|(priority, acknowledged, ..)| (*priority, *acknowledged));
            for (.., limit, job) in due {
                if running.len() < limit {
                    job.state().begin_step();
                    job.progress.begin_try();
                    running.spawn(self.clone().step(job.clone()));
                }
            }
            tokio::select! {
                () = self.work.notified() => {}
                Some(_) = running.join_next() => {}
                () = tokio::time::sleep(TICK), if !self.jobs.lock().is_empty() => {}
            }
        }
    }

    async fn step(self: Arc<Self>, job: Arc<Job>) {
        let began = Instant::now();
        let outcome = self.try_step(&job).await;
        job.progress.set(Activity::Idle);
        if matches!(outcome, Ok(Outcome::Freed)) {
            tracing::debug!(object = %job.target(), "a staged write is done");
            self.jobs.lock().remove(&job.write.record.id);
        }
        let mut state = job.state();
        match outcome {
            Ok(Outcome::StandingBy) => {
                let demand = self.demand(&state);
                state.stand_by(demand, clock::now());
            }
            Ok(_) => state.park(began, clock::now()),
            Err(error) => {
                metrics::MOVE_FAILURES.inc();
                let priority = self.priority(&state);
                let tries = state.fail(&error, priority, clock::now());
                if tries.is_power_of_two() {
                    tracing::warn!(object = %job.target(), %error, tries, "a staged write has not moved; trying on");
                }
            }
        }
        self.stepped.notify_waiters();
    }

    async fn try_step(self: &Arc<Self>, job: &Arc<Job>) -> Result<Outcome, TransferError> {
        let demand = self.demand(&job.state());
        if standby::must_stand_by(job, demand).await {
            return Ok(Outcome::StandingBy);
        }
        let client = S3Client::as_node(self.origin_of(&job.write).map_err(ClientError::from)?);
        let (mover, this_job) = (self.clone(), job.clone());
        let priority = Arc::new(move || mover.priority(&this_job.state()));
        let limiter = RateLimiter { link: self.link.clone(), priority, progress: job.progress.clone() };
        let Self { precacher, stepped, start_delay, .. } = &**self;
        let step = Step { job, client, limiter, turn: self.turn(job), start_delay, precacher, stepped };
        let class = if demand == MovePriority::Awaited { TrafficClass::Client } else { TrafficClass::Background };
        class.scope(job.stalls.over(step.run())).await
    }

    /// Another store's bucket of the same name would show no pointer, and the data would be freed.
    pub fn origin_of(&self, write: &StagedWrite) -> Result<&Arc<Origin>, S3Error> {
        let to = &write.record.to;
        let origin = self.origins.for_bucket(&to.bucket).ok().filter(|origin| to.is(origin, &to.target()));
        origin.ok_or_else(|| {
            S3Error::internal(format!("The write is for {}, which is not this node's origin for the bucket", to.origin))
        })
    }
}

//! Decides which staged writes move when: the awaited first, then the oldest, and each until it is done.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::clock;
use crate::config::Bandwidth;
use crate::origin::{Origin, Origins, S3Client, TrafficClass};
use crate::s3::S3Error;
use crate::staging::migrate::job::{Job, Step};
use crate::staging::migrate::precache::Precacher;
use crate::staging::migrate::rate_limiter::{Link, MovePriority, RateLimiter};
use crate::staging::migrate::state::MoveState;
use crate::staging::migrate::transfer::TransferError;
use crate::staging::store::{StageError, StagedWrite, Store, WriteId};
use crate::telemetry::metrics;

/// Beyond this, writes go through.
const MAX_JOBS: usize = 10_000;
const MAX_RUNNING: usize = 16;
/// Awaited moves do not queue behind the others.
const MAX_RUNNING_WITH_AWAITED: usize = 64;
const TICK: Duration = Duration::from_millis(250);

pub struct Mover {
    jobs: Mutex<HashMap<WriteId, Arc<Job>>>,
    /// Records that cannot be read, with the cause. Their data is never freed.
    unreadable: Mutex<BTreeMap<String, String>>,
    origins: Arc<Origins>,
    precacher: Precacher,
    link: Arc<Link>,
    is_uncapped: AtomicBool,
    work: Notify,
    /// Whenever a step has ended.
    pub stepped: Notify,
}

impl Mover {
    pub fn new(origins: &Arc<Origins>, precacher: Precacher, bandwidth: Bandwidth) -> Arc<Self> {
        Arc::new(Self {
            jobs: Mutex::default(),
            unreadable: Mutex::default(),
            origins: origins.clone(),
            precacher,
            link: Link::new(bandwidth),
            is_uncapped: AtomicBool::new(false),
            work: Notify::new(),
            stepped: Notify::new(),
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

    pub fn insert(&self, job: Arc<Job>) -> Arc<Job> {
        let job = self.jobs.lock().entry(job.write.record.id.clone()).or_insert(job).clone();
        self.work.notify_one();
        job
    }

    /// The job for a write in `store`, if its record is still there.
    pub async fn adopt(&self, store: &Arc<dyn Store>, id: &WriteId) -> Result<Option<Arc<Job>>, StageError> {
        if let Some(job) = self.jobs.lock().get(id) {
            return Ok(Some(job.clone()));
        }
        let name = format!("{} {}", store.name(), id.record_name());
        let record = store.load_record(id).await.inspect_err(|error| {
            if self.unreadable.lock().insert(name.clone(), error.to_string()).is_none() {
                tracing::error!(record = name, %error, "a staged write's record cannot be read");
            }
        })?;
        self.unreadable.lock().remove(&name);
        let Some(record) = record else { return Ok(None) };
        let job = Job::new(StagedWrite { record: Arc::new(record), store: store.clone() });
        job.reload_record().await;
        Ok(Some(self.insert(job)))
    }

    /// Has the job look at the origin as soon as it may.
    pub fn wake(&self, job: &Job) {
        job.state().wake();
        self.work.notify_one();
    }

    fn priority(&self, state: &MoveState) -> MovePriority {
        let lowest = if self.is_uncapped.load(SeqCst) { MovePriority::Flushing } else { MovePriority::Background };
        state.priority(Instant::now()).min(lowest)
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
                    due.push((priority, job.write.record.time, job.clone()));
                }
            }
            due.sort_by_key(|(priority, time, _)| (*priority, *time));
            for (priority, _, job) in due {
                let limit = match priority {
                    MovePriority::Awaited => MAX_RUNNING_WITH_AWAITED,
                    // Capped moves may hold all the ordinary places for hours.
                    MovePriority::Flushing => 2 * MAX_RUNNING,
                    MovePriority::Background => MAX_RUNNING,
                };
                if running.len() < limit {
                    job.state().begin_step();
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
        let (mover, this_job) = (self.clone(), job.clone());
        let priority = Arc::new(move || mover.priority(&this_job.state()));
        job.sent.store(0, SeqCst);
        let limiter = RateLimiter { link: self.link.clone(), priority, sent: job.sent.clone() };
        let outcome = match self.origin_of(&job.write) {
            Ok(origin) => {
                let is_awaited = (limiter.priority)() == MovePriority::Awaited;
                let class = if is_awaited { TrafficClass::Client } else { TrafficClass::Background };
                class.scope(job.stalls.over(job.step(&S3Client::as_node(origin), limiter, &self.precacher))).await
            }
            Err(error) => Err(TransferError::Origin(error.into())),
        };
        if matches!(outcome, Ok(Step::Freed)) {
            tracing::debug!(object = %job.target(), "a staged write is done");
            self.jobs.lock().remove(&job.write.record.id);
        }
        let mut state = job.state();
        match outcome {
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

    /// Another store's bucket of the same name would show no pointer, and the data would be freed.
    fn origin_of(&self, write: &StagedWrite) -> Result<&Arc<Origin>, S3Error> {
        let to = &write.record.to;
        let origin = self.origins.for_bucket(&to.bucket).ok().filter(|origin| to.is(origin, &to.target()));
        origin.ok_or_else(|| {
            S3Error::internal(format!("The write is for {}, which is not this node's origin for the bucket", to.origin))
        })
    }
}

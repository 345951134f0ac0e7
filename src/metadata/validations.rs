//! The origin's recent word on who may read which version, and the rules for how long it counts.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::cache::{Cache, ClockCache, ObjectId, ObjectInfo};
use crate::config::Rule;
use crate::metadata::epochs::Epochs;
use crate::metadata::ledger::{self, Ledger};
use crate::{clock, faults};

/// However long `max_age` is.
const PERMIT_LIFE: Duration = Duration::from_secs(15 * 60);
/// For the further ranges of one download.
const DOWNLOAD_LIFE: Duration = Duration::from_secs(5);
const GRANT_LIFE: Duration = Duration::from_secs(60);
/// For a peer's answer that is older than this node's memory of writes, as the peer may not have heard of one yet.
const LOAN_LIFE: Duration = Duration::from_secs(60);
const MAX_PERMITS_PER_OBJECT: usize = 16;
/// Room for about 100,000.
const GRANTS_BYTES: u64 = 12 << 20;
/// Well within the 30 days after which Intelligent-Tiering takes an object to be idle.
const ACCESS_PERIOD: Duration = Duration::from_secs(7 * 86_400);
/// Room for about 400,000. Only objects of that class take any.
const ACCESSED_BYTES: u64 = 32 << 20;
/// No bucket has this epoch, as its low half counts writes in flight.
const SUSPENDED: u64 = 1;

/// Who asks for which object, under which rule.
#[derive(Clone, Copy)]
pub struct ValidationKey {
    pub object: ObjectId,
    identity: u128,
    /// False for a peer's request, whose outcome lets nobody read here.
    is_caller: bool,
    pub max_age: Duration,
    pub stale_if_error: Duration,
    pub shares_answers: bool,
    pub is_staged: bool,
    bucket_shard: usize,
    /// Names the rule and the bucket, where a grant can apply.
    grant: Option<u64>,
}

impl ValidationKey {
    pub fn for_peer(self) -> Self {
        Self { is_caller: false, grant: None, ..self }
    }

    pub fn caller(&self) -> Option<u128> {
        self.is_caller.then_some(self.identity)
    }

    pub(super) fn caller_in_bucket(&self) -> (u128, usize) {
        (self.identity, self.bucket_shard)
    }

    pub fn grant(&self) -> Option<(u128, u64)> {
        Some((self.identity, self.grant?))
    }

    pub fn is_recorded(&self) -> bool {
        self.shares_answers || !self.stale_if_error.is_zero()
    }

    /// Whether the origin's yes is of use to later reads.
    pub fn keeps_permissions(&self) -> bool {
        !self.max_age.is_zero() || !self.stale_if_error.is_zero()
    }

    pub fn outlasts_outages(&self) -> bool {
        self.is_caller && (self.grant.is_some() || !self.stale_if_error.is_zero())
    }
}

/// The state of things when a validation began.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub at: Instant,
    generation: u64,
    bucket_epoch: Option<u64>,
    is_written: bool,
    /// When the object was last heard to have changed, and when its whole bucket was.
    pub changed: Option<Instant>,
    pub doubted: Option<Instant>,
}

impl Ticket {
    /// Whether no write through this node could be changing the object.
    pub fn is_quiet(&self) -> bool {
        self.bucket_epoch.is_some() && !self.is_written
    }
}

/// What the origin said of an object.
#[derive(Clone)]
pub struct Answer {
    pub info: Arc<ObjectInfo>,
    /// No later than it was asked.
    pub at: Instant,
    /// The same, or when a listing showed the same version.
    pub confirmed: Instant,
    /// Whom it allowed through this node, and when; the latest first.
    pub permits: Box<[(u128, Instant)]>,
}

/// The latest object that was read under a grant, by which to guess at the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sample {
    Size(u64),
    Kms,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    /// It rests on a grant that will soon lapse, and that nobody is renewing. See `take_renewal`.
    RenewGrant,
}

#[derive(Clone)]
struct Validation {
    info: Arc<ObjectInfo>,
    at: Instant,
    /// With `SUSPENDED` set while a write of the object is in flight.
    bucket_epoch: u64,
    /// Who was allowed, and when; the latest first.
    permits: Box<[(u128, Instant)]>,
    /// Boxed, as most have none.
    secondhand: Option<Box<Secondhand>>,
}

/// For an answer from a record or a peer.
#[derive(Clone, Copy)]
struct Secondhand {
    confirmed: Instant,
    lent_until: Option<Instant>,
}

impl Validation {
    fn lent_until(&self) -> Option<Instant> {
        self.secondhand.as_ref()?.lent_until
    }

    /// A reply to a ranged GET shows no checksums.
    fn with_checksums_of(mut self, other: &ObjectInfo) -> Self {
        if self.info.checksums.is_none() && other.checksums.is_some() {
            Arc::make_mut(&mut self.info).checksums.clone_from(&other.checksums);
        }
        self
    }
}

struct Granted {
    at: Instant,
    /// `SUSPENDED` after a refusal, which no earlier yes can undo.
    bucket_epoch: u64,
    renewing: AtomicBool,
    /// A size, or `u64::MAX` for SSE-KMS.
    sample: AtomicU64,
}

fn sample_of(info: &ObjectInfo) -> u64 {
    if info.uses_kms() { u64::MAX } else { info.size }
}

pub struct Validations {
    known: ClockCache<ObjectId, Validation>,
    grants: ClockCache<(u128, u64), Granted>,
    names: foldhash::quality::RandomState,
    pub(super) epochs: Epochs,
    pub ledger: Ledger,
    cache: Arc<Cache>,
    /// When the origin last saw a GET of an object that it tiers by access.
    accessed: ClockCache<ObjectId, Instant>,
}

impl Validations {
    pub fn new(memory_bytes: u64, cache: &Arc<Cache>, state_dir: &Path) -> Self {
        let (epochs, ledger) = (Epochs::new(), Ledger::load(state_dir));
        for (bucket, at) in ledger.changes() {
            epochs.doubt(Some(&*bucket).filter(|bucket| *bucket != ledger::ALL), at);
        }
        Self {
            known: ClockCache::new(memory_bytes),
            grants: ClockCache::new(GRANTS_BYTES),
            names: foldhash::quality::RandomState::default(),
            epochs,
            ledger,
            cache: cache.clone(),
            accessed: ClockCache::new(ACCESSED_BYTES),
        }
    }

    /// `identity` stands for all that the origin's decision may rest on; `is_signed` is false for an anonymous caller.
    pub fn key(&self, object: ObjectId, bucket: &str, rule: &Rule, identity: u128, is_signed: bool) -> ValidationKey {
        let grant = (rule.shares_answers() && is_signed).then(|| self.names.hash_one((&rule.prefix, bucket)));
        ValidationKey {
            object,
            identity,
            is_caller: true,
            max_age: rule.max_age.0,
            stale_if_error: rule.stale_if_error.0,
            shares_answers: rule.shares_answers(),
            is_staged: rule.stage.is_some(),
            bucket_shard: Epochs::shard_of_bucket(bucket),
            grant,
        }
    }

    /// A validation that still counts. `continues_download` is asked whether this is a range pinned to that version.
    pub fn reuse(
        &self,
        key: &ValidationKey,
        continues_download: impl Fn(&ObjectInfo) -> bool,
    ) -> Option<(Arc<ObjectInfo>, Freshness)> {
        self.known
            .with(&key.object, |known| Some((known.info.clone(), self.freshness(known, key, continues_download)?)))?
    }

    fn freshness(
        &self,
        known: &Validation,
        key: &ValidationKey,
        continues_download: impl Fn(&ObjectInfo) -> bool,
    ) -> Option<Freshness> {
        let epoch = self.epochs.bucket_epoch(key.bucket_shard).filter(|epoch| *epoch == known.bucket_epoch)?;
        let now = clock::now();
        let permit = known.permits.iter().find(|(identity, _)| *identity == key.identity);
        let permit = permit.or_else(|| known.permits.first().filter(|_| faults::is_on("mutant_no_permit_check")));
        let permitted_within = |life| permit.is_some_and(|(_, at)| now.saturating_duration_since(*at) < life);
        if permitted_within(key.max_age.min(PERMIT_LIFE))
            || (permitted_within(DOWNLOAD_LIFE) && continues_download(&known.info))
        {
            return Some(Freshness::Fresh);
        }
        if now.saturating_duration_since(known.at) >= key.max_age
            || known.info.uses_kms()
            || known.lent_until().is_some_and(|until| now >= until)
        {
            return None;
        }
        self.grants.with(&key.grant()?, |granted| {
            let age = now.saturating_duration_since(granted.at);
            (granted.bucket_epoch == epoch && age < GRANT_LIFE).then(|| {
                let should_renew = age > GRANT_LIFE / 2 && !granted.renewing.load(Relaxed);
                if should_renew { Freshness::RenewGrant } else { Freshness::Fresh }
            })
        })?
    }

    /// True for one caller, who is then to validate in the background.
    pub fn take_renewal(&self, key: &ValidationKey) -> bool {
        self.with_grant(key, GRANT_LIFE, |granted| !granted.renewing.swap(true, Relaxed)) == Some(true)
    }

    /// What was last heard of the object. It is a hint, and no permission.
    pub fn last_heard(&self, object: ObjectId) -> Option<Arc<ObjectInfo>> {
        self.known.with(&object, |known| known.info.clone())
    }

    fn with_grant<T>(&self, key: &ValidationKey, life: Duration, read: impl FnOnce(&Granted) -> T) -> Option<T> {
        let epoch = self.epochs.bucket_epoch(key.bucket_shard)?;
        let counts = |granted: &Granted| granted.bucket_epoch == epoch && clock::since(granted.at) < life;
        self.grants.with(&key.grant()?, |granted| counts(granted).then(|| read(granted)))?
    }

    /// `None` unless the caller has a grant.
    pub fn sample(&self, key: &ValidationKey) -> Option<Sample> {
        self.with_grant(key, GRANT_LIFE, |granted| match granted.sample.load(Relaxed) {
            u64::MAX => Sample::Kms,
            size => Sample::Size(size),
        })
    }

    pub fn note_sample(&self, key: &ValidationKey, info: &ObjectInfo) {
        self.with_grant(key, GRANT_LIFE, |granted| granted.sample.store(sample_of(info), Relaxed));
    }

    /// For an outage, in which a grant lasts as long as any other permission.
    pub fn has_lasting_grant(&self, key: &ValidationKey) -> bool {
        self.with_grant(key, key.max_age.min(PERMIT_LIFE), |_| ()).is_some()
    }

    /// What is known of the object, however old, unless it is only on loan.
    pub fn answer(&self, key: &ValidationKey) -> Option<Answer> {
        let known = self.known.get(&key.object).filter(|known| known.lent_until().is_none())?;
        let Validation { info, at, permits, bucket_epoch, secondhand } = known;
        let confirmed = secondhand.map_or(at, |secondhand| secondhand.confirmed);
        (self.epochs.bucket_epoch(key.bucket_shard) == Some(bucket_epoch)).then_some(Answer {
            info,
            at,
            confirmed,
            permits,
        })
    }

    /// To be taken before the origin, a peer or a record is asked.
    pub fn begin(&self, key: &ValidationKey) -> Ticket {
        let (shard, bucket_epoch) = (self.epochs.object(key.object), self.epochs.bucket_epoch(key.bucket_shard));
        Ticket {
            at: clock::now(),
            generation: shard.generation,
            bucket_epoch,
            is_written: shard.writing.contains_key(&key.object),
            changed: shard.changed(key.object),
            doubted: self.epochs.doubted(key.bucket_shard),
        }
    }

    /// Keeps the origin's yes, and says so, unless a write or a refusal came in between.
    pub(super) fn confirm(&self, key: &ValidationKey, ticket: &Ticket, info: &Arc<ObjectInfo>) -> bool {
        let mut shard = self.epochs.object(key.object);
        let is_undisturbed = shard.generation == ticket.generation && !shard.writing.contains_key(&key.object);
        let other = self.known.get(&key.object);
        let is_replaced = other.as_ref().is_some_and(|other| other.info.version != info.version);
        if is_replaced {
            // What the caller has seen must not be followed by something older from a record or a peer.
            shard.note_change(key.object, clock::before(ticket.at, 100));
        }
        let Some(bucket_epoch) = ticket.bucket_epoch.filter(|_| is_undisturbed) else {
            // Nor from memory, should the write be refused.
            if is_replaced {
                self.known.remove(&key.object);
            }
            return false;
        };
        let is_overruled = |granted: &Granted| granted.at > ticket.at;
        if let Some(grant) = key.grant().filter(|grant| self.grants.with(grant, is_overruled) != Some(true)) {
            let sample = sample_of(info).into();
            self.grants.insert(grant, Granted { at: ticket.at, bucket_epoch, renewing: false.into(), sample }, 0);
        }
        let permits = key.caller().map(|caller| (caller, ticket.at)).into_iter().collect();
        self.merge(
            key,
            Validation { info: info.clone(), at: ticket.at, bucket_epoch, permits, secondhand: None },
            other,
        )
    }

    /// Keeps an answer from a record or, if it `is_lent`, from a peer. Its permits are left out.
    pub fn adopt(&self, key: &ValidationKey, ticket: &Ticket, answer: &Answer, is_lent: bool) {
        self.note_sample(key, &answer.info);
        let shard = self.epochs.object(key.object);
        let is_undisturbed = shard.generation == ticket.generation
            && shard.changed(key.object) == ticket.changed
            && !shard.writing.contains_key(&key.object);
        let Some(bucket_epoch) = ticket.bucket_epoch.filter(|_| is_undisturbed) else { return };
        let Answer { ref info, at, confirmed, .. } = *answer;
        let may_miss_writes = is_lent && confirmed <= shard.forgotten.unwrap_or(self.epochs.born);
        let lent_until = may_miss_writes.then(|| ticket.at + LOAN_LIFE);
        let secondhand = (may_miss_writes || confirmed != at).then(|| Box::new(Secondhand { confirmed, lent_until }));
        let known = Validation { info: info.clone(), at, bucket_epoch, permits: [].into(), secondhand };
        let is_worth_keeping = |other: &Validation| other.lent_until().is_none() && other.bucket_epoch == bucket_epoch;
        self.merge(key, known, self.known.get(&key.object).filter(is_worth_keeping));
    }

    /// Keeps the later of the two, with the permits of both if they are of one version. Says whether it is `known`'s.
    fn merge(&self, key: &ValidationKey, mut known: Validation, other: Option<Validation>) -> bool {
        match other {
            Some(other) if other.info.version == known.info.version && other.bucket_epoch == known.bucket_epoch => {
                let is_renewed = |caller: &u128| known.permits.iter().any(|(renewed, _)| renewed == caller);
                let others = other.permits.iter().filter(|(caller, _)| !is_renewed(caller));
                let permits = known.permits.iter().chain(others).take(MAX_PERMITS_PER_OBJECT).copied().collect();
                let (later, earlier) = if other.at > known.at { (other, known) } else { (known, other) };
                known = Validation { permits, ..later.with_checksums_of(&earlier.info) };
            }
            Some(other) if other.at > known.at => return false,
            _ => {}
        }
        self.keep(key.object, known);
        true
    }

    fn keep(&self, object: ObjectId, known: Validation) {
        let secondhand = known.secondhand.as_deref().map_or(0, size_of_val);
        let heap_bytes = known.info.heap_bytes() + size_of_val(&*known.permits) + secondhand;
        self.known.insert(object, known, heap_bytes);
    }

    /// The origin refused this caller. Others keep what they have.
    pub fn deny(&self, key: &ValidationKey) {
        let Some(caller) = key.caller() else { return };
        let mut shard = self.epochs.object(key.object);
        shard.generation += 1;
        if let Some(grant) = key.grant() {
            let refusal =
                Granted { at: clock::now(), bucket_epoch: SUSPENDED, renewing: true.into(), sample: 0.into() };
            self.grants.insert(grant, refusal, 0);
        }
        if let Some(known) = self.known.get(&key.object) {
            let permits = known.permits.iter().filter(|(identity, _)| *identity != caller).copied().collect();
            self.keep(key.object, Validation { permits, ..known });
        }
    }

    /// Keeps what the origin said as a hint, which lets nobody read.
    pub fn note_hint(&self, object: ObjectId, info: &Arc<ObjectInfo>) {
        let _shard = self.epochs.object(object);
        let (info, permits) = (info.clone(), [].into());
        self.keep(object, Validation { info, at: clock::now(), bucket_epoch: u64::MAX, permits, secondhand: None });
    }

    pub fn is_access_due(&self, object: ObjectId) -> bool {
        self.accessed.get(&object).is_none_or(|at| clock::since(at) > ACCESS_PERIOD)
    }

    /// True once in each `ACCESS_PERIOD`: the caller is then to send the origin a GET of the object.
    pub fn take_access_due(&self, object: ObjectId) -> bool {
        let is_due = self.is_access_due(object);
        if is_due {
            self.accessed.insert(object, clock::now(), 0);
        }
        is_due
    }

    /// A write of the object has begun.
    pub(super) fn suspend(&self, object: ObjectId) {
        let mut shard = self.epochs.object(object);
        *shard.writing.entry(object).or_default() += 1;
        if let Some(known) = self.known.get(&object) {
            self.keep(object, Validation { bucket_epoch: known.bucket_epoch | SUSPENDED, ..known });
        }
    }

    /// That write has ended. Whatever it has not made the node forget counts again.
    pub(super) fn resume(&self, object: ObjectId) {
        let mut shard = self.epochs.object(object);
        if let Some(writes @ 2..) = shard.writing.get_mut(&object) {
            return *writes -= 1;
        }
        shard.writing.remove(&object);
        if let Some(known) = self.known.get(&object) {
            self.keep(object, Validation { bucket_epoch: known.bucket_epoch & !SUSPENDED, ..known });
        }
    }

    /// Ends what is in memory. Records, here and at peers, count again once the origin has confirmed them.
    pub fn forget_bucket(&self, bucket: &str) {
        self.epochs.doubt(Some(bucket), clock::now());
    }

    /// Ends what is in memory for every bucket, and no permission outlasts an outage.
    pub fn forget_all(&self) {
        self.epochs.end_epochs(..);
        self.ledger.end_passes(ledger::ALL);
    }

    /// Any object in the bucket, or in every bucket, may have changed. Records count again once they are confirmed.
    pub(super) fn doubt(&self, bucket: Option<&str>) {
        self.epochs.doubt(bucket, clock::now());
        self.ledger.note_change(bucket.unwrap_or(ledger::ALL));
    }

    /// The object has changed or is gone.
    pub fn forget(&self, object: ObjectId) {
        let mut shard = self.epochs.object(object);
        shard.generation += 1;
        shard.note_change(object, clock::now());
        self.known.remove(&object);
        self.cache.drop_record(object);
    }
}

//! A circuit breaker around a stage, so that no client's write waits for one that hangs or has died.
//!
//! A call may have good reason to be slow. So one that fails or is kept waiting only prompts a check, a write of a few
//! bytes. The breaker opens if two in a row fail while no other write gets on, and closes when a later check passes.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::backoff::{self, Backoff};
use crate::faults;
use crate::s3::ByteStream;
use crate::staging::store::error::StageError;
use crate::staging::store::records::{Part, Record};
use crate::staging::store::{DataStream, Entry, Location, Store, Stored};

/// For a check. A call prompts one after a third of it.
const BUCKET_TIMEOUT: Duration = Duration::from_secs(3);
/// A sync may have to wait for the cache's dirty pages.
const DISK_TIMEOUT: Duration = Duration::from_secs(9);
/// A stage that is well also fails or stalls a request now and then.
const FAILED_CHECKS_TO_OPEN: usize = 2;
/// What a read or a delete gets while the breaker is open, as a stage that is full still serves those. Also how long a
/// bucket may then leave a body waiting.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// A disk that takes more of a body than this has written some of it.
const DISK_BUFFER_BYTES: usize = 4 << 20;

pub struct Breaker(Arc<State>);

struct State {
    store: Arc<dyn Store>,
    /// Why the breaker is open.
    outage: watch::Sender<Option<String>>,
    /// When a write last got on.
    written_at: Mutex<Option<Instant>>,
    checking: tokio::sync::Mutex<()>,
}

impl Breaker {
    pub fn around(store: Arc<dyn Store>) -> Arc<dyn Store> {
        let (outage, written_at, checking) = Default::default();
        Arc::new(Self(Arc::new(State { store, outage, written_at, checking })))
    }

    /// A bucket shows no progress before its answer, as a gateway may take whole bodies and then hang.
    fn watched(&self, body: ByteStream) -> ByteStream {
        if self.0.store.is_bucket() {
            return body;
        }
        let (state, mut taken) = (self.0.clone(), 0usize);
        let note = move |piece: &Bytes| {
            if taken > DISK_BUFFER_BYTES {
                state.note_written();
            }
            taken = taken.saturating_add(piece.len());
        };
        body.inspect_ok(note).boxed()
    }
}

impl State {
    fn timeout(&self) -> Duration {
        faults::duration_or("stage_deadline_ms", if self.store.is_bucket() { BUCKET_TIMEOUT } else { DISK_TIMEOUT })
    }

    fn grace_period(&self) -> Duration {
        GRACE_PERIOD.min(self.timeout())
    }

    fn note_written(&self) {
        *self.written_at.lock() = Some(Instant::now());
    }

    fn has_written_since(&self, moment: Instant) -> bool {
        *self.written_at.lock() >= Some(moment)
    }

    async fn try_write(&self) -> Result<(), String> {
        let timeout = self.timeout();
        match tokio::time::timeout(timeout, self.store.try_write()).await {
            Ok(outcome) => outcome.map(|()| self.note_written()).map_err(|error| error.cause()),
            Err(_) => Err(format!("{}: no answer within {timeout:?}", self.store.name())),
        }
    }

    /// Opens the breaker unless a write has got on since `moment`, or does now.
    async fn check(self: &Arc<Self>, moment: Instant) {
        let state = self.clone();
        // All who wait share one check, which goes on if the one who began it hangs up.
        let check = tokio::spawn(async move {
            let _turn = state.checking.lock().await;
            let mut cause = String::new();
            for _ in 0..FAILED_CHECKS_TO_OPEN {
                if state.outage.borrow().is_some() || state.has_written_since(moment) {
                    return;
                }
                let Err(failure) = state.try_write().await else { return };
                cause = failure;
            }
            if !state.has_written_since(moment) {
                tracing::warn!(cause, "leaving a stage out until it takes writes again");
                state.outage.send_replace(Some(cause));
                tokio::spawn(recover(Arc::downgrade(&state)));
            }
        });
        let _ = check.await;
    }

    /// Completes only when the breaker is open.
    async fn until_open(self: &Arc<Self>) -> StageError {
        let mut outage = self.outage.subscribe();
        let opened = async { outage.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()) };
        let checks = async {
            loop {
                let began = Instant::now();
                tokio::time::sleep(self.timeout() / 3).await;
                self.check(began).await;
            }
        };
        tokio::select! {
            cause = opened => StageError::Unavailable(cause.unwrap_or_default()),
            never = checks => never,
        }
    }

    /// So that whoever gets a failure can ask at once whether it is an outage.
    async fn checked<T>(self: &Arc<Self>, outcome: Result<T, StageError>) -> Result<T, StageError> {
        if outcome.as_ref().is_err_and(StageError::may_pass) {
            self.check(Instant::now()).await;
        }
        outcome
    }

    async fn unless_open<T>(
        self: &Arc<Self>,
        call: impl Future<Output = Result<T, StageError>>,
    ) -> Result<T, StageError> {
        let outcome = tokio::select! {
            biased;
            error = self.until_open() => Err(error),
            outcome = call => outcome,
        };
        self.checked(outcome).await
    }

    async fn write<T>(self: &Arc<Self>, call: impl Future<Output = Result<T, StageError>>) -> Result<T, StageError> {
        self.unless_open(call).await.inspect(|_| self.note_written())
    }

    /// Goes on while the bucket takes the body, even if the breaker opens: a long body cannot be sent again.
    async fn put_in_bucket(
        self: &Arc<Self>,
        name: &str,
        size: u64,
        mut body: ByteStream,
    ) -> Result<Stored, StageError> {
        // `None` while it is the bucket that waits for the client.
        let idle_since = Arc::new(Mutex::new(Some(Instant::now())));
        let noting = idle_since.clone();
        let body = stream::poll_fn(move |context| {
            let piece = body.poll_next_unpin(context);
            *noting.lock() = piece.is_ready().then(Instant::now);
            piece
        });
        let given_up = async {
            loop {
                let error = self.until_open().await;
                let idle = idle_since.lock().map_or(Duration::ZERO, |since| since.elapsed());
                if idle >= self.grace_period() {
                    return error;
                }
                tokio::time::sleep(self.grace_period().saturating_sub(idle)).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.store.put_data(name, size, body.boxed()) => outcome,
            error = given_up => Err(error),
        };
        self.checked(outcome).await.inspect(|_| self.note_written())
    }

    async fn read<T>(self: &Arc<Self>, call: impl Future<Output = Result<T, StageError>>) -> Result<T, StageError> {
        let given_up = async { tokio::join!(self.until_open(), tokio::time::sleep(self.grace_period())).0 };
        let outcome = tokio::select! {
            biased;
            outcome = call => outcome,
            error = given_up => Err(error),
        };
        self.checked(outcome).await
    }
}

async fn recover(state: Weak<State>) {
    let mut backoff = Backoff::new(backoff::PEER);
    loop {
        tokio::time::sleep(backoff.next_pause()).await;
        let Some(state) = state.upgrade() else { return };
        let cause = state.try_write().await.err();
        let is_back = cause.is_none();
        state.outage.send_replace(cause);
        if is_back {
            return tracing::info!(stage = state.store.name(), "a stage takes writes again");
        }
    }
}

#[async_trait]
impl Store for Breaker {
    fn name(&self) -> &str {
        self.0.store.name()
    }

    fn location(&self) -> Location<'_> {
        self.0.store.location()
    }

    fn outage(&self) -> Option<StageError> {
        self.0.outage.borrow().clone().map(StageError::Unavailable)
    }

    async fn until_up(&self) {
        let _ = self.0.outage.subscribe().wait_for(Option::is_none).await.map(drop);
    }

    async fn put_document(&self, name: &str, bytes: Bytes) -> Result<(), StageError> {
        self.0.write(self.0.store.put_document(name, bytes)).await
    }

    async fn get_document(&self, name: &str) -> Result<Option<Bytes>, StageError> {
        self.0.read(self.0.store.get_document(name)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>, StageError> {
        self.0.read(self.0.store.list(prefix)).await
    }

    async fn delete(&self, name: &str) -> Result<(), StageError> {
        self.0.read(self.0.store.delete(name)).await
    }

    async fn reserve(&self, name: &str, size: u64) -> bool {
        self.0.unless_open(async { Ok(self.0.store.reserve(name, size).await) }).await.unwrap_or(false)
    }

    async fn put_data(&self, name: &str, size: u64, body: ByteStream) -> Result<Stored, StageError> {
        if self.0.store.is_bucket() && self.outage().is_none() {
            return self.0.put_in_bucket(name, size, body).await;
        }
        self.0.write(self.0.store.put_data(name, size, self.watched(body))).await
    }

    async fn put_copy(&self, name: &str, size: u64, body: ByteStream) -> Result<(), StageError> {
        self.0.write(self.0.store.put_copy(name, size, self.watched(body))).await
    }

    async fn link_data(&self, part: &Part, name: &str) -> Result<(), StageError> {
        self.0.write(self.0.store.link_data(part, name)).await
    }

    async fn confirm(&self, record: &Record) -> Result<(), StageError> {
        self.0.unless_open(self.0.store.confirm(record)).await
    }

    fn read_data(&self, part: &Part, range: Range<u64>) -> DataStream {
        let reading = (self.0.clone(), self.0.store.read_data(part, range));
        let pieces = stream::try_unfold(reading, |(state, mut data)| async move {
            let piece = state.read(data.try_next()).await?;
            Ok(piece.map(|piece| (piece, (state, data))))
        });
        pieces.boxed()
    }

    async fn objection(&self) -> Result<Option<&'static str>, StageError> {
        self.0.unless_open(self.0.store.objection()).await
    }
}

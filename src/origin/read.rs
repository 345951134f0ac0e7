//! A GET or HEAD, up to the head of its reply: hedged while it is slow, and tried again when it fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderMap, Method, Request, Response};

use crate::backoff::{self, Backoff};
use crate::faults;
use crate::origin::address::Address;
use crate::origin::budget::Budget;
use crate::origin::class::TrafficClass;
use crate::origin::connections::Connection;
use crate::origin::credentials::Signer;
use crate::origin::deadlines::{self, Deadline};
use crate::origin::limiter::Slot;
use crate::origin::request::{OriginRequest, Payload};
use crate::origin::traffic::{Traffic, is_passing_trouble};
use crate::origin::transport::SendError;
use crate::origin::tries::{Failure, Tries};
use crate::s3::{Operation, Reply, S3Error, stream};
use crate::telemetry::metrics;

pub const MAX_ERROR_BYTES: usize = 256 << 10;
const ERROR_TIMEOUT: Duration = Duration::from_secs(5);
/// Each further hedge of a read waits this many times as long.
pub const HEDGE_BACKOFF: u32 = 4;
/// The least pause of a read that goes on though the retry budget is spent.
const UNFUNDED_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Head {
    /// Signed anew for each try.
    Unsigned(Signer, OriginRequest, Address),
    /// A peer has signed it, without its range.
    Delegated(Request<()>),
}

#[derive(Clone)]
pub struct Read {
    pub traffic: Arc<Traffic>,
    pub head: Head,
    pub class: TrafficClass,
}

impl Read {
    /// Gives the origin's answer, or its last failure.
    pub async fn send(&self, tries: &Tries) -> Result<Reply, SendError> {
        let (is_get, began) = (self.is_get(), Instant::now());
        if let Some(failure) = tries.given_up() {
            return relayed(failure);
        }
        let (mut backoff, mut connection) = (Backoff::new(backoff::ORIGIN), Connection::Any);
        tries.spend();
        loop {
            let slot = self.traffic.admit(self.class).await?;
            let failure = match self.race(slot, self.sign().await?, tries, connection).await {
                Ok(reply) if !is_passing_trouble(reply.status()) => {
                    if is_get {
                        tries.note_get_answered();
                    }
                    return Ok(reply);
                }
                Ok(reply) => kept(reply).await,
                Err(failure) => Err(failure),
            };
            let pause = match self.patience(tries.has_begun()) {
                Some(patience) => (began.elapsed() < patience).then(|| self.patient_pause(&mut backoff)),
                None => {
                    let is_funded = || began.elapsed() < self.timeout() && self.traffic.may_retry(self.class);
                    tries.take_retry(is_get, is_funded).then(|| backoff.next_pause())
                }
            };
            let Some(pause) = pause else {
                if is_get {
                    tries.give_up(&failure);
                }
                return relayed(failure);
            };
            connection = if failure.is_ok() { Connection::Any } else { Connection::New };
            metrics::ORIGIN_RETRIES.inc();
            tokio::time::sleep(pause).await;
        }
    }

    /// For how long it is tried. `None` if its tries are counted instead.
    pub fn patience(&self, has_begun: bool) -> Option<Duration> {
        match self.class {
            TrafficClass::Prefetch => None,
            TrafficClass::Warm => Some(deadlines::WARM.get()),
            TrafficClass::Client | TrafficClass::Background => has_begun.then(|| deadlines::BEGUN_REPLY.get()),
        }
    }

    pub fn patient_pause(&self, backoff: &mut Backoff) -> Duration {
        let unfunded = || UNFUNDED_PAUSE.mul_f64(1.0 + fastrand::f64());
        if self.traffic.may_retry(self.class) { backoff.next_pause() } else { unfunded() }
    }

    /// Sends it once, and again on a new connection for as long as it is slow. The first answer wins.
    pub async fn race(
        &self,
        slot: Slot,
        head: Request<()>,
        tries: &Tries,
        connection: Connection,
    ) -> Result<Reply, SendError> {
        let (began, mut racing) = (Instant::now(), FuturesUnordered::new());
        racing.push(self.attempt(slot, head.clone(), connection, false));
        let mut delay = if self.is_listing() { self.overdue().get() } else { self.traffic.heads.slow_after() };
        loop {
            match tokio::time::timeout(delay, racing.select_next_some()).await {
                Ok((Ok(reply), is_hedge)) if !is_passing_trouble(reply.status()) => {
                    metrics::ORIGIN_HEDGES_WON.inc_by(is_hedge.into());
                    return Ok(reply);
                }
                Ok((outcome, _)) if racing.is_empty() || began.elapsed() >= self.timeout() => return outcome,
                Ok(_) => {}
                Err(_) => {
                    let slot = self.traffic.limiter.try_admit(self.class);
                    if let Some(slot) = slot.filter(|_| tries.take_hedge(|| self.may_hedge(began.elapsed()))) {
                        racing.push(self.attempt(slot, head.clone(), Connection::New, true));
                        delay *= HEDGE_BACKOFF;
                    }
                }
            }
        }
    }

    /// Takes one hedge from the budget. A read that is overdue may well be lost, and so counts as a retry.
    pub fn may_hedge(&self, waited: Duration) -> bool {
        if faults::is_on("no_hedges") {
            return false;
        }
        let take = if self.class == TrafficClass::Client { Budget::take } else { Budget::take_spare };
        let is_hedge = !self.is_listing() && take(&self.traffic.hedges);
        let is_retry = !is_hedge && waited >= self.overdue().get() && self.traffic.may_retry(self.class);
        metrics::ORIGIN_HEDGES.inc_by(is_hedge.into());
        metrics::ORIGIN_RETRIES.inc_by(is_retry.into());
        is_hedge || is_retry
    }

    /// `is_hedge` comes back with the outcome.
    pub async fn attempt(
        &self,
        slot: Slot,
        head: Request<()>,
        connection: Connection,
        is_hedge: bool,
    ) -> (Result<Reply, SendError>, bool) {
        let (began, mut payload) = (Instant::now(), Some(Payload::EMPTY));
        let outcome = self.traffic.exchange(slot, head, &mut payload, self.timeout(), connection).await;
        if outcome.as_ref().is_ok_and(|reply| !is_passing_trouble(reply.status())) && !self.is_listing() {
            self.traffic.heads.note(began.elapsed());
            self.traffic.hedges.earn();
        }
        (outcome, is_hedge)
    }

    pub async fn sign(&self) -> Result<Request<()>, S3Error> {
        match &self.head {
            Head::Unsigned(signer, request, address) => address.sign(signer, request, &Payload::EMPTY.sha256()).await,
            Head::Delegated(request) => Ok(request.clone()),
        }
    }

    fn is_get(&self) -> bool {
        match &self.head {
            Head::Unsigned(_, request, _) => request.method == Method::GET,
            Head::Delegated(request) => request.method() == Method::GET,
        }
    }

    fn operation(&self) -> Operation {
        let Head::Unsigned(_, request, _) = &self.head else { return Operation::ReadObject };
        Operation::of(&request.method, &request.target, &HeaderMap::new())
    }

    /// How long a listing takes says nothing about the origin's health, and a second one doubles heavy work.
    fn is_listing(&self) -> bool {
        matches!(&self.head, Head::Unsigned(_, request, _) if request.method == Method::GET && request.target.key.is_empty())
            || self.operation() == Operation::ListParts
    }

    /// Whether a range of its reply can be asked for. S3 takes no range together with a part number.
    pub fn is_of_object_bytes(&self) -> bool {
        let names_part = matches!(&self.head, Head::Unsigned(_, request, _) if request.target.query.has("partNumber"));
        self.is_get() && self.operation() == Operation::ReadObject && !names_part
    }

    fn timeout(&self) -> Duration {
        if self.is_listing() { deadlines::LISTING } else { deadlines::READ }.get()
    }

    fn overdue(&self) -> Deadline {
        if self.is_listing() { deadlines::LISTING_OVERDUE } else { deadlines::READ_OVERDUE }
    }
}

/// Reading the document also frees the connection for the next try.
async fn kept(reply: Reply) -> Failure {
    let (head, body) = reply.into_parts();
    let document = tokio::time::timeout(ERROR_TIMEOUT, stream::collect(body, MAX_ERROR_BYTES)).await;
    let unread = || S3Error::unavailable(format!("The origin answered {}, and its reply broke off.", head.status));
    let document = document.ok().and_then(Result::ok).ok_or_else(unread)?;
    Ok(Response::from_parts(head, document))
}

fn relayed(failure: Failure) -> Result<Reply, SendError> {
    failure.map(|reply| reply.map(stream::once))
}

//! What all requests to one origin share: its connections, concurrency limit, budgets and recent latency.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, StatusCode};

use crate::origin::budget::{self, Budget};
use crate::origin::class::TrafficClass;
use crate::origin::connections::Connection;
use crate::origin::deadlines::Silences;
use crate::origin::latency::Latency;
use crate::origin::limiter::{LEASE, Limiter, Slot};
use crate::origin::request::Payload;
use crate::origin::transport::{SendError, Transport};
use crate::s3::{Reply, S3Error};
use crate::telemetry::metrics;

/// The least time in which TCP sends a lost packet again.
const MIN_SLOW_HEAD: Duration = Duration::from_millis(200);
const MIN_SLOW_STRIDE: Duration = Duration::from_millis(500);

pub struct Traffic {
    transport: Transport,
    pub limiter: Arc<Limiter>,
    retries: Budget,
    pub hedges: Budget,
    /// The waits for a read's head, and for each stride of its body.
    pub heads: Latency,
    pub strides: Latency,
    pub silences: Silences,
}

impl Traffic {
    pub fn new(transport: Transport, origin: &str) -> Arc<Self> {
        Arc::new(Self {
            transport,
            limiter: Limiter::new(origin),
            retries: Budget::new(budget::RETRIES),
            hedges: Budget::new(budget::HEDGES),
            heads: Latency::new(MIN_SLOW_HEAD),
            strides: Latency::new(MIN_SLOW_STRIDE),
            silences: Silences::default(),
        })
    }

    pub async fn admit(&self, class: TrafficClass) -> Result<Slot, S3Error> {
        let shed = || S3Error::slow_down("The origin throttles, so nothing is prefetched.");
        self.limiter.admit(class).await.ok_or_else(shed)
    }

    /// Takes one retry from the budget.
    pub fn may_retry(&self, class: TrafficClass) -> bool {
        let may = if class == TrafficClass::Client { self.retries.take() } else { self.retries.take_spare() };
        if !may {
            metrics::ORIGIN_RETRIES_DENIED.inc();
        }
        may
    }

    /// `Transport::exchange`, with its outcome counted towards the limit and the budget.
    pub async fn exchange(
        &self,
        slot: Slot,
        head: Request<()>,
        payload: &mut Option<Payload>,
        timeout: Duration,
        connection: Connection,
    ) -> Result<Reply, SendError> {
        let mut slot = Some(slot);
        let mut exchange = pin!(self.transport.exchange(head, payload, timeout, connection));
        let reply = match tokio::time::timeout(LEASE, &mut exchange).await {
            Ok(outcome) => outcome?,
            Err(_) => {
                slot.take();
                exchange.await?
            }
        };
        if is_throttle(reply.status()) {
            metrics::ORIGIN_THROTTLED.inc();
            self.limiter.note_throttle();
        } else if !is_passing_trouble(reply.status()) {
            self.limiter.note_answer();
            self.retries.earn();
        }
        Ok(reply)
    }
}

/// Whether the status says nothing of the object or the caller.
pub fn is_trouble(status: StatusCode) -> bool {
    status.is_server_error() || is_throttle(status)
}

pub fn is_throttle(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 503)
}

/// Any other status is the origin's considered answer.
pub fn is_passing_trouble(status: StatusCode) -> bool {
    is_throttle(status) || matches!(status.as_u16(), 500 | 502 | 504)
}

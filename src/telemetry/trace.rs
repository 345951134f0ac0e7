//! Which request a task is working for, so that logs, peers and the origin can name it and its bytes can be counted.
//!
//! A connection's task handles one request at a time, reply body included, so the request is a value of the task.

use std::cell::Cell;
use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::telemetry::metrics::rule::RuleMeters;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-nearside-request-id");

#[derive(Clone, Copy)]
pub struct RequestId(u64);

impl RequestId {
    /// The sender's own, if it is 16 hexadecimal digits. Nothing else that a caller sends reaches a log this way.
    fn of(headers: &HeaderMap) -> Self {
        let given = headers.get(REQUEST_ID).and_then(|id| {
            let mut bytes = [0; 8];
            hex::decode_to_slice(id.as_bytes(), &mut bytes).ok().map(|()| u64::from_be_bytes(bytes))
        });
        given.map_or_else(Self::random, Self)
    }

    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }

    pub fn digits(self) -> [u8; 16] {
        std::array::from_fn(|place| b"0123456789ABCDEF"[(self.0 >> (60 - 4 * place)) as usize & 15])
    }

    pub fn header_value(self) -> HeaderValue {
        HeaderValue::from_bytes(&self.digits()).expect("digits are valid in a header")
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016X}", self.0)
    }
}

#[derive(Clone, Default)]
struct Current {
    id: Cell<Option<RequestId>>,
    rule: Cell<Option<&'static RuleMeters>>,
    has_asked_origin: Cell<bool>,
}

tokio::task_local! {
    static CURRENT: Current;
}

/// Runs `work` for the request that the calling task is on, if any. A connection's task needs it in order to `begin`.
pub fn carry<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(CURRENT.try_with(Current::clone).unwrap_or_default(), work)
}

/// The task turns to the request with these headers.
pub fn begin(headers: &HeaderMap) -> RequestId {
    let id = RequestId::of(headers);
    let _ = CURRENT.try_with(|current| {
        current.id.set(Some(id));
        current.rule.set(None);
        current.has_asked_origin.set(false);
    });
    id
}

pub fn id() -> Option<RequestId> {
    CURRENT.try_with(|current| current.id.get()).ok()?
}

pub fn set_rule(meters: &'static RuleMeters) {
    let _ = CURRENT.try_with(|current| current.rule.set(Some(meters)));
}

pub fn rule() -> &'static RuleMeters {
    CURRENT.try_with(|current| current.rule.get()).ok().flatten().unwrap_or_else(RuleMeters::of_no_rule)
}

pub fn note_origin_request() {
    let _ = CURRENT.try_with(|current| current.has_asked_origin.set(true));
}

pub fn has_asked_origin() -> bool {
    CURRENT.try_with(|current| current.has_asked_origin.get()).unwrap_or(false)
}

/// Names the request in a call that is made for it. A header that the client sent may be signed, so it stays.
pub fn pass_on(headers: &mut HeaderMap) {
    if let Some(id) = id() {
        headers.entry(REQUEST_ID).or_insert_with(|| id.header_value());
    }
}

//! The request log, and the faults that can be set on requests.

use std::collections::VecDeque;

use http::{HeaderMap, Method};
use nearside::demo::bucket::call::{find_param, parse_query};
use nearside::demo::bucket::service::{header, path_of, signature_field};
use tokio::sync::watch;

/// Keeps a long run of the fault suite from growing for ever.
const MAX_LOG_ENTRIES: usize = 20_000;

/// A request as it arrived.
#[derive(Clone, Debug)]
pub struct Logged {
    /// The number in the reply's `x-amz-request-id`.
    pub id: u64,
    pub method: Method,
    /// The path and query as they were sent.
    pub target: String,
    /// `bucket/key`, decoded, in either addressing style.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub headers: HeaderMap,
    /// The key that the request claims, whether or not its signature holds.
    pub access_key: Option<String>,
    /// `None` until the store has decided on its answer.
    pub status: Option<u16>,
}

impl Logged {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }

    pub fn param(&self, name: &str) -> Option<&str> {
        find_param(&self.query, name)
    }

    pub fn is(&self, method: &str, path: &str) -> bool {
        self.method == method && self.path == path
    }

    pub fn request_id(&self) -> String {
        format!("{:016X}", self.id)
    }
}

#[derive(Default)]
pub(super) struct Log {
    entries: VecDeque<Logged>,
    arrivals: u64,
}

impl Log {
    pub fn record<B>(&mut self, request: &http::Request<B>) -> Logged {
        self.arrivals += 1;
        let query = parse_query(request.uri().query().unwrap_or_default());
        let credential = signature_field(request.headers(), &query, "Credential");
        let access_key = credential.and_then(|c| c.split('/').next()).or(find_param(&query, "AWSAccessKeyId"));
        let entry = Logged {
            id: self.arrivals,
            method: request.method().clone(),
            target: request.uri().to_string(),
            path: path_of(request.uri(), request.headers()),
            access_key: access_key.map(String::from),
            query,
            headers: request.headers().clone(),
            status: None,
        };
        if self.entries.len() == MAX_LOG_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back(entry.clone());
        entry
    }

    pub fn set_status(&mut self, id: u64, status: u16) {
        if let Some(entry) = self.entries.iter_mut().rfind(|entry| entry.id == id) {
            entry.status = Some(status);
        }
    }

    pub fn entries(&self) -> Vec<Logged> {
        self.entries.iter().cloned().collect()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}

#[derive(Clone)]
pub enum Fault {
    /// Answers with this status and error code, and does not act.
    Error(u16, &'static str),
    /// Like `Error`, but without reading the request's body, so the connection closes under the sender.
    EarlyError(u16, &'static str),
    /// Answers with a gateway's own page, under this status and these headers, and does not act.
    Page(u16, &'static [(&'static str, &'static str)]),
    /// Answers 200, some spaces and an `InternalError` document, and does not act.
    ErrorIn200,
    /// Closes the connection without acting.
    DropRequest,
    /// Acts, then closes the connection without a reply.
    DropReply,
    /// Closes the connection after this many bytes of the reply's body.
    CutBody(usize),
    /// Takes in the whole request and acts once the gate opens, even if the sender has gone by then.
    HoldRequest(Gate),
    /// Acts at once and replies once the gate opens, so the reply may be out of date.
    HoldReply(Gate),
    /// Sends this many bytes of the reply's body, and the rest once the gate opens.
    HoldBody(usize, Gate),
    /// Answers 200 and sends spaces until the gate opens, then acts: a slow Complete on Amazon S3.
    SpacesUntil(Gate),
}

/// Where held requests wait. It starts closed.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<GateState>);

#[derive(Default)]
struct GateState {
    open: bool,
    arrivals: usize,
}

impl Gate {
    pub fn open(&self) {
        self.0.send_modify(|state| state.open = true);
    }

    /// How many requests have got as far as the gate.
    pub fn arrivals(&self) -> usize {
        self.0.borrow().arrivals
    }

    pub(super) async fn pass(self) {
        self.0.send_modify(|state| state.arrivals += 1);
        // This cannot fail while `self` holds a sender.
        let _ = self.0.subscribe().wait_for(|state| state.open).await;
    }
}

type Matcher = Box<dyn Fn(&Logged) -> bool + Send>;

struct Rule {
    times_left: usize,
    fault: Fault,
    matches: Matcher,
}

#[derive(Default)]
pub(super) struct Faults(Vec<Rule>);

impl Faults {
    pub fn add(&mut self, times_left: usize, fault: Fault, matches: Matcher) {
        self.0.push(Rule { times_left, fault, matches });
    }

    pub fn take_for(&mut self, request: &Logged) -> Option<Fault> {
        let rule = self.0.iter_mut().find(|rule| rule.times_left > 0 && (rule.matches)(request))?;
        rule.times_left -= 1;
        Some(rule.fault.clone())
    }
}

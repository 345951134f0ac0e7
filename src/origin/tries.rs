//! The tries that one client's read may spend at the origin, shared by its validation, its fills and its bypass.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Response};
use parking_lot::Mutex;

use crate::origin::transport::SendError;

const MAX_TRIES: u32 = 4;

/// The origin's 5xx or 429 with its document, or why there was no answer.
pub type Failure = Result<Response<Bytes>, SendError>;

/// Its copies share their count.
#[derive(Clone)]
pub struct Tries {
    for_gets: u32,
    for_heads: u32,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Since a GET was last answered.
    spent: u32,
    has_begun: bool,
    withholds_status: bool,
    /// The bodies that have broken off meanwhile.
    breaks: u32,
    /// What the GET met that gave up. Further reads get it too, without a request.
    given_up: Option<Failure>,
}

impl Tries {
    /// A HEAD leaves a GET's client the last try, as only the reply to a GET has the error's document.
    pub fn new(client_method: &Method) -> Self {
        let for_heads = MAX_TRIES - u32::from(client_method == Method::GET);
        Self { for_gets: MAX_TRIES, for_heads, state: Arc::default() }
    }

    /// For a peer, which has the other tries itself.
    pub fn single() -> Self {
        Self { for_gets: 1, for_heads: 1, state: Arc::default() }
    }

    /// The client has its status, so a failure would cut its reply. From now on, time bounds the tries.
    pub fn note_reply_begun(&self) {
        *self.state.lock() = State { has_begun: true, ..State::default() };
    }

    /// While the client's status waits for the first bytes, a body that breaks off is a counted try too.
    pub fn withhold_status(&self, is_withheld: bool) {
        self.state.lock().withholds_status = is_withheld;
    }

    /// Counts a body that has broken off, if the status is withheld, and says whether it is.
    pub(super) fn count_break(&self) -> bool {
        let mut state = self.state.lock();
        state.breaks += u32::from(state.withholds_status);
        state.withholds_status
    }

    pub fn has_broken_too_often(&self) -> bool {
        self.state.lock().breaks >= MAX_TRIES
    }

    /// Counts a try that needs no leave: a first one, or a peer's.
    pub fn spend(&self) {
        self.state.lock().spent += 1;
    }

    pub(super) fn has_begun(&self) -> bool {
        self.state.lock().has_begun
    }

    /// Counts a further try, if one is left and `is_funded` agrees.
    pub(super) fn take_retry(&self, is_get: bool, is_funded: impl FnOnce() -> bool) -> bool {
        self.take(if is_get { self.for_gets } else { self.for_heads }, is_funded)
    }

    pub(super) fn take_hedge(&self, is_funded: impl FnOnce() -> bool) -> bool {
        self.take(if self.has_begun() { u32::MAX } else { MAX_TRIES }, is_funded)
    }

    fn take(&self, limit: u32, is_funded: impl FnOnce() -> bool) -> bool {
        let mut state = self.state.lock();
        let is_taken = state.spent < limit && is_funded();
        state.spent += u32::from(is_taken);
        is_taken
    }

    pub(super) fn note_get_answered(&self) {
        self.state.lock().spent = 0;
    }

    pub(super) fn give_up(&self, failure: &Failure) {
        self.state.lock().given_up = Some(failure.clone());
    }

    pub(super) fn given_up(&self) -> Option<Failure> {
        self.state.lock().given_up.clone()
    }
}

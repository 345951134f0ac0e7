//! Tells long work that one of its requests hangs, well before that request's deadline.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::origin::deadlines;

/// When a stalled request was last seen.
#[derive(Clone, Default)]
pub struct StallWatch(Arc<Mutex<Option<Instant>>>);

tokio::task_local! {
    static WATCH: StallWatch;
}

impl StallWatch {
    pub fn over<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        WATCH.scope(self.clone(), work)
    }

    /// It stays true from one try to the next.
    pub fn is_stalled(&self) -> bool {
        self.0.lock().is_some_and(|seen| seen.elapsed() < deadlines::STALL_MEMORY.get())
    }

    pub(super) fn note() {
        let _ = WATCH.try_with(|watch| *watch.0.lock() = Some(Instant::now()));
    }
}

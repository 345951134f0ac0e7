//! Whom a request to an origin serves, which decides what gives way when the origin throttles.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficClass {
    /// A client waits for it.
    Client,
    /// The first to be given up, as its reader can still fetch the bytes itself.
    Prefetch,
    /// It waits behind clients, and sits out a spell of throttling.
    Warm,
    /// It waits behind clients, and its owner has a backoff of its own.
    Background,
}

tokio::task_local! {
    static CLASS: TrafficClass;
}

impl TrafficClass {
    /// Holds for the requests that `work` makes, but not for those of the tasks that it spawns.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CLASS.scope(self, work)
    }

    pub fn current() -> Self {
        CLASS.try_with(|class| *class).unwrap_or(Self::Client)
    }
}

//! The reads that wait for their first bytes, so that prefetch can stay behind them.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// So that one read which hangs does not stop all prefetch.
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct WaitingReads {
    /// The number of the next, and those that wait.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
    answered: Notify,
}

struct Waiting<'a>(&'a WaitingReads, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.numbers.lock().1.remove(&self.1);
        self.0.answered.notify_waiters();
    }
}

impl WaitingReads {
    /// A hit is ready at once, and takes no lock.
    pub async fn run<F: Future>(&self, mut read: Pin<&mut F>) -> F::Output {
        if let Poll::Ready(output) = std::future::poll_fn(|context| Poll::Ready(read.as_mut().poll(context))).await {
            return output;
        }
        let _waiting = {
            let (next, waiting) = &mut *self.numbers.lock();
            waiting.insert(*next);
            *next += 1;
            Waiting(self, *next - 1)
        };
        read.await
    }

    /// Waits for the reads that are waiting now. Later ones do not count, as a job always has some.
    pub async fn answered(&self) {
        let next = self.numbers.lock().0;
        let all = async {
            loop {
                let one = self.answered.notified();
                if self.numbers.lock().1.first().is_none_or(|first| *first >= next) {
                    return;
                }
                one.await;
            }
        };
        let _ = tokio::time::timeout(MAX_WAIT, all).await;
    }
}

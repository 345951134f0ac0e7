//! Accepts connections, and decides which are served and which are told to come again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::net::acceptor::{Accepted, Acceptor};
use crate::net::activity::Limit;
use crate::net::connection_limiter::{ConnectionLimiter, ConnectionSlot};
use crate::net::connection_task::ConnectionTask;
use crate::net::handler::Handler;
use crate::net::tls::ReloadableTls;
use crate::net::{loopback, workers};
use crate::telemetry::metrics::{self, Counted};
use crate::telemetry::trace;

/// For this many connections that are served, one more may be open to hear its refusal.
const SERVED_PER_REFUSED: usize = 8;
const REFUSAL_PAUSE: Duration = Duration::from_millis(2);

pub struct Listener {
    pub address: SocketAddr,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Listener {
    pub fn start<H: Handler>(
        socket: TcpListener,
        tls: Option<ReloadableTls>,
        max_connections: usize,
        handler: Arc<H>,
    ) -> std::io::Result<Self> {
        let listener =
            Self { address: socket.local_addr()?, closing: CancellationToken::new(), tasks: TaskTracker::new() };
        let (closing, tasks) = (listener.closing(), listener.tasks.clone());
        // Before the handshake, as a connection that began with pacing may keep it.
        if listener.address.ip().is_loopback() {
            loopback::unpace(&socket);
        }
        let mut acceptor = Acceptor::new(socket, H::NEEDS_NO_FILES);
        let (served, refused) =
            (ConnectionLimiter::open(max_connections), ConnectionLimiter::open(max_connections / SERVED_PER_REFUSED));
        let accepting = async move {
            loop {
                let Accepted { stream, is_on_reserve } = acceptor.next().await;
                let slot = if is_on_reserve && !H::NEEDS_NO_FILES { Err(Limit::Files) } else { Ok(served.admit()) };
                let (slot, refused_for) = match slot.and_then(|slot| slot.ok_or(Limit::Connections)) {
                    Ok(slot) => (slot, None),
                    Err(limit) => (await_slot(&refused).await, Some(limit)),
                };
                let task =
                    ConnectionTask { handler: handler.clone(), slot, refused_for, closing: closing.child_token() };
                let assigned = workers::assign(stream, |stream| {
                    let serving = Box::pin(trace::carry(task.run(stream, tls.clone())));
                    tasks.track_future(async move {
                        let _counted = H::IS_COUNTED.then(|| Counted::new(&metrics::CONNECTIONS));
                        serving.await;
                    })
                });
                if let Err(error) = assigned {
                    tracing::warn!(%error, "cannot serve a connection");
                }
            }
        };
        listener.tasks.spawn(listener.closing().run_until_cancelled_owned(accepting));
        Ok(listener)
    }

    /// Cancelled once the listener takes no more requests.
    pub fn closing(&self) -> CancellationToken {
        self.closing.clone()
    }

    /// Runs `work` in the background, as if it were one of this listener's requests.
    pub fn await_at_close(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(work);
    }

    /// Completes when the last request has been answered.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// The wait is short, as those who are refused leave at once or soon count as idle or stalled.
async fn await_slot(limiter: &Arc<ConnectionLimiter>) -> ConnectionSlot {
    loop {
        if let Some(slot) = limiter.admit() {
            return slot;
        }
        tokio::time::sleep(REFUSAL_PAUSE).await;
    }
}

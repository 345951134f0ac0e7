//! The connections to one origin. A firewall drops idle ones silently and all together, so one that is found dead
//! takes the other idle ones with it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use crate::net::client_pool::ClientPool;
use crate::net::connect::TimeoutConnector;
use crate::s3::S3Error;

/// Below the 20 s after which Amazon S3 closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_IDLE_PER_HOST: usize = 256;
/// A request that is given up sooner than this says nothing about its connection.
const SUSPECT_AFTER: Duration = Duration::from_millis(200);

pub type RequestBody = UnsyncBoxBody<Bytes, S3Error>;
type Pool = ClientPool<TimeoutConnector, RequestBody>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Connection {
    Any,
    New,
}

pub struct Connections {
    connector: TimeoutConnector,
    kept: ArcSwap<Pool>,
    single_use: Arc<Pool>,
    /// When the latest request began that a kept connection has answered.
    proven_at: Mutex<Instant>,
}

fn new_pool(connector: &TimeoutConnector, max_idle: usize) -> Arc<Pool> {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(max_idle);
    Arc::new(ClientPool::new(&mut builder, connector.clone()))
}

impl Connections {
    pub fn new(connector: TimeoutConnector) -> Self {
        Self {
            kept: new_pool(&connector, MAX_IDLE_PER_HOST).into(),
            single_use: new_pool(&connector, 0),
            proven_at: Mutex::new(Instant::now()),
            connector,
        }
    }

    pub fn checkout(&self, connection: Connection) -> Checkout<'_> {
        let pool = if connection == Connection::New { self.single_use.clone() } else { self.kept.load_full() };
        Checkout { connections: self, pool, began: Instant::now(), is_open: true }
    }
}

/// One request's use of a pool.
pub struct Checkout<'a> {
    connections: &'a Connections,
    pub pool: Arc<Pool>,
    began: Instant,
    is_open: bool,
}

impl Checkout<'_> {
    pub fn answered(mut self) {
        self.is_open = false;
        if self.is_of_kept_pool() {
            let mut proven_at = self.connections.proven_at.lock();
            *proven_at = self.began.max(*proven_at);
        }
    }

    pub fn broke(mut self) {
        self.is_open = false;
        self.discard_idle();
    }

    fn is_of_kept_pool(&self) -> bool {
        Arc::ptr_eq(&self.pool, &self.connections.kept.load())
    }

    fn discard_idle(&self) {
        if self.is_of_kept_pool() {
            self.connections.kept.store(new_pool(&self.connections.connector, MAX_IDLE_PER_HOST));
        }
    }
}

impl Drop for Checkout<'_> {
    /// Silence counts against the others only if none of them has answered since.
    fn drop(&mut self) {
        if self.is_open && self.began.elapsed() >= SUSPECT_AFTER && *self.connections.proven_at.lock() < self.began {
            self.discard_idle();
        }
    }
}

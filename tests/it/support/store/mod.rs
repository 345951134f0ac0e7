//! The demo's store, in a layer that logs its requests, makes chosen ones fail, and reaches into what it holds.

mod faults;
mod front;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;
use nearside::demo::bucket::object::Object;
use nearside::demo::bucket::state::{Behaviour, Bucket};
use nearside::demo::bucket::{self, DEFAULT_REGION, split};
use nearside::demo::server::Server;
use parking_lot::Mutex;

use faults::Faults;
pub use faults::{Fault, Gate, Logged};
use front::Front;

#[derive(Default)]
struct Shared {
    store: bucket::Store,
    faults: Mutex<Faults>,
    log: Mutex<faults::Log>,
    bytes_sent: AtomicU64,
    connections: AtomicUsize,
    /// What a request meets on a connection that was open at that moment.
    dropped: Mutex<Option<(Instant, Fault)>>,
}

/// Dropping it closes the port and every connection.
pub struct Store {
    server: Server,
    shared: Arc<Shared>,
}

impl std::ops::Deref for Store {
    type Target = bucket::Store;

    fn deref(&self) -> &bucket::Store {
        &self.shared.store
    }
}

impl Store {
    /// Listens on a free loopback port, for TLS only if `tls` is given.
    pub async fn start(tls: Option<Arc<rustls::ServerConfig>>) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let front = Front { shared: shared.clone() };
        Ok(Self { server: Server::start(move |socket| front.clone().connection(socket, tls.clone())).await?, shared })
    }

    pub fn addr(&self) -> SocketAddr {
        self.server.addr()
    }

    pub fn create_bucket(&self, name: &str) {
        self.create_bucket_in(name, DEFAULT_REGION);
    }

    /// A request for this bucket that is signed for any other region gets a 301.
    pub fn create_bucket_in(&self, name: &str, region: &str) {
        self.state.lock().buckets.insert(name.into(), Bucket::new(region));
    }

    pub fn remove_user(&self, access_key: &str) {
        self.state.lock().users.remove(&Some(access_key.into()));
    }

    pub fn behave(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.state.lock().behaviour);
    }

    /// Changes the current version in place and keeps its date, as a call on its tags or ACL does.
    pub fn amend(&self, path: &str, change: impl FnOnce(&mut Object)) {
        let (bucket, key) = split(path);
        let mut state = self.state.lock();
        if let Some(object) = state.buckets.get_mut(bucket).and_then(|bucket| bucket.versions.get_mut(key)?.last_mut())
        {
            change(object);
        }
    }

    pub fn data(&self, path: &str) -> Option<Bytes> {
        self.object(path).map(|object| object.data)
    }

    /// Removes every version of an object, without a request.
    pub fn remove(&self, path: &str) {
        let (bucket, key) = split(path);
        if let Some(bucket) = self.state.lock().buckets.get_mut(bucket) {
            bucket.versions.remove(key);
        }
    }

    pub fn keys(&self, bucket: &str) -> Vec<String> {
        let state = self.state.lock();
        state.buckets.get(bucket).into_iter().flat_map(Bucket::objects).map(|(key, _)| key.into()).collect()
    }

    /// The keys of the multipart uploads that are neither completed nor aborted.
    pub fn open_uploads(&self, bucket: &str) -> Vec<String> {
        let state = self.state.lock();
        state.buckets.get(bucket).into_iter().flat_map(|b| b.uploads.values()).map(|u| u.key.clone()).collect()
    }

    /// Applies `fault` to the next `times` requests that match. Of several rules, the oldest that matches applies.
    pub fn fail(&self, times: usize, fault: Fault, matches: impl Fn(&Logged) -> bool + Send + 'static) {
        self.shared.faults.lock().add(times, fault, Box::new(matches));
    }

    /// Applies `fault` to every request that matches, until [`Self::clear_faults`].
    pub fn fail_always(&self, fault: Fault, matches: impl Fn(&Logged) -> bool + Send + 'static) {
        self.fail(usize::MAX, fault, matches);
    }

    /// As a firewall that forgets them: each connection that is open now meets `fault` when it is next used.
    pub fn drop_connections(&self, fault: Fault) {
        *self.shared.dropped.lock() = Some((Instant::now(), fault));
    }

    pub fn clear_faults(&self) {
        *self.shared.dropped.lock() = None;
        *self.shared.faults.lock() = Faults::default();
    }

    /// The latest requests since [`Self::reset_counts`], in order of arrival.
    pub fn requests(&self) -> Vec<Logged> {
        self.shared.log.lock().entries()
    }

    /// Bytes of reply bodies since [`Self::reset_counts`].
    pub fn bytes_sent(&self) -> u64 {
        self.shared.bytes_sent.load(Ordering::Relaxed)
    }

    pub fn reset_counts(&self) {
        self.shared.log.lock().clear();
        self.shared.bytes_sent.store(0, Ordering::Relaxed);
    }

    pub fn open_connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }
}

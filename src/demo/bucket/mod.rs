//! An S3 store in memory that answers as Amazon S3 documents it.
//!
//! The `s3s` crate checks signatures, decodes chunked uploads and forms, and parses XML. The calls themselves are
//! answered on raw headers, so that a stored header comes back byte for byte.

pub mod access;
pub mod call;
pub mod checksum;
mod encryption;
mod list;
mod multipart;
pub mod object;
mod read;
mod reply;
mod route;
pub mod service;
pub mod state;
mod write;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use s3s::Body;
use s3s::service::S3Service;
use tokio::net::TcpStream;

use access::User;
pub use call::split;
use object::Object;
use service::MAX_BODY_BYTES;
pub use state::DEFAULT_REGION;
use state::{Bucket, State};

/// It has no buckets and no users at first. A clone is the same store.
///
/// Paths are `bucket/key`. Besides path style it takes the hosts `BUCKET.localhost` and `BUCKET.s3.localhost`.
#[derive(Clone)]
pub struct Store {
    pub state: Arc<Mutex<State>>,
    service: S3Service,
    served: Arc<AtomicUsize>,
}

impl Default for Store {
    fn default() -> Self {
        let state = Arc::<Mutex<State>>::default();
        Self { service: service::build(state.clone()), state, served: Arc::default() }
    }
}

impl Store {
    pub async fn serve(self, socket: TcpStream) -> io::Result<()> {
        let respond = |request: Request<Incoming>| {
            self.served.fetch_add(1, Relaxed);
            let (store, mut request) = (self.clone(), request.map(Body::from));
            async move {
                // A refusal with the body unread would reset the connection and could get lost, unless the sender waits.
                if !request.headers().contains_key("expect") {
                    request.body_mut().store_all_limited(MAX_BODY_BYTES).await.map_err(io::Error::other)?;
                }
                store.respond(request).await
            }
        };
        http1::Builder::new()
            .serve_connection(TokioIo::new(socket), service_fn(respond))
            .await
            .map_err(io::Error::other)
    }

    /// How many requests `serve` has taken.
    pub fn requests_served(&self) -> usize {
        self.served.load(Relaxed)
    }

    pub async fn respond(&self, request: Request<Body>) -> io::Result<Response<Body>> {
        self.service.call(request).await.map_err(io::Error::other)
    }

    /// Adds a user, or replaces the one with the same access key.
    pub fn set_user(&self, user: User) {
        self.state.lock().users.insert(user.access_key().map(String::from), user);
    }

    /// Stores an object without a request, creating its bucket if need be, and returns its ETag.
    pub fn put(&self, path: &str, data: impl Into<Bytes>) -> String {
        self.put_object(path, Object::new(data.into())).etag
    }

    /// Like [`Self::put`], for an object with headers, tags or a storage class.
    pub fn put_object(&self, path: &str, object: Object) -> Object {
        let (bucket, key) = split(path);
        let mut state = self.state.lock();
        let now = state.now();
        state.buckets.entry(bucket.into()).or_insert_with(|| Bucket::new(DEFAULT_REGION)).insert(key, object, now)
    }

    /// The current version of an object, without a request.
    pub fn object(&self, path: &str) -> Option<Object> {
        let (bucket, key) = split(path);
        self.state.lock().buckets.get(bucket)?.current(key).cloned()
    }
}

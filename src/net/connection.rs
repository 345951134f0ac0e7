//! The state of one client's connection.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use http::{Response, header};
use parking_lot::Mutex;

use crate::disk::Span;
use crate::net::activity::Activity;
use crate::net::body::{Body, Segment};
use crate::net::memory_budget::{self, STREAM_BYTES};
use crate::s3::{HeadersExt, S3Error};

/// A reply up to this size takes nothing from the memory budget.
const FREE_REPLY_BYTES: u64 = 32 << 10;

/// What a connection's requests and its socket share.
#[derive(Default)]
pub struct Connection {
    pub is_loopback: bool,
    pub is_tls: bool,
    /// Set by its socket.
    pub is_checksummed: AtomicBool,
    /// The client's address, and the node's.
    pub ends: Option<(SocketAddr, SocketAddr)>,
    pub activity: Arc<Activity>,
    /// One for each placeholder that hyper holds, in order.
    pub(super) spans: Mutex<VecDeque<(u64, Span)>>,
    pub(super) serial: AtomicU64,
    /// hyper sends no `100 Continue` for an empty body, and botocore then hangs on its next request.
    pub owes_continue: AtomicBool,
    /// How many hits in a row have gone through hyper, where the shortcut might have served.
    pub hits: AtomicU64,
    /// The client may still be sending a body that nobody will read.
    pub has_unread_body: AtomicBool,
}

impl Connection {
    pub fn new(ends: Option<(SocketAddr, SocketAddr)>, is_tls: bool, activity: Arc<Activity>) -> Arc<Self> {
        let is_loopback = ends.is_some_and(|(peer, _)| peer.ip().to_canonical().is_loopback());
        Arc::new(Self { is_loopback, is_tls, ends, activity, ..Self::default() })
    }

    /// Whether there is room for what this reply pins while its client does not read.
    pub fn admits(&self, body: &Segment) -> bool {
        !self.is_tls || body.len() as u64 <= FREE_REPLY_BYTES || self.activity.reserve_for_reply(STREAM_BYTES)
    }

    /// Lets the reply to a read go out if there is room for what it pins while its client does not read.
    pub fn admit(&self, response: Response<Body>) -> Result<Response<Body>, S3Error> {
        let body = response.body();
        let bytes = match body.exact_len() {
            Some(..=FREE_REPLY_BYTES) => 0,
            Some(len) if body.begins_in_memory() => len as usize,
            Some(_) if !self.is_tls => 0,
            None if response.headers().number(header::CONTENT_LENGTH).is_some_and(|len| len <= FREE_REPLY_BYTES) => 0,
            _ => STREAM_BYTES,
        };
        if bytes == 0 || self.activity.reserve_for_reply(bytes) {
            Ok(response)
        } else {
            Err(memory_budget::exhausted())
        }
    }
}

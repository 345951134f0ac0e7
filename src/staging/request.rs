//! A call that may change something, with what each step of it needs.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header;

use crate::auth::{S3Request, Upload};
use crate::metadata::effect::Effect;
use crate::metadata::fence::Fence;
use crate::origin::{Origin, S3Client};
use crate::s3::{HeadersExt, Reply, S3Error, Target};
use crate::staging::Staging;
use crate::staging::cache_writes::CacheWriter;
use crate::staging::keep_alive::KeepAlive;
use crate::staging::lookup::{IfLost, KeyState, WaitError};

/// How long a call waits for a move while its client is kept alive.
const KEPT_ALIVE_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// A wait that takes longer is one for a move.
const HEAD_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct WriteRequest {
    pub staging: Arc<Staging>,
    pub origin: Arc<Origin>,
    pub call: S3Request,
    pub keep_alive: KeepAlive,
}

pub enum Routed {
    Answered(Reply),
    /// With the body from its start. The request may have become one on the origin's own upload.
    Declined(Box<WriteRequest>, Upload),
}

impl WriteRequest {
    pub fn as_caller(&self) -> S3Client {
        S3Client::new(&self.origin, self.call.signer())
    }

    /// `None` unless what this call writes is to be cached if it goes through.
    pub fn cache_writer(&self) -> Option<CacheWriter> {
        CacheWriter::new(&self.staging.write_cache, &self.origin, &self.call)
    }

    pub fn fence(&self, effect: &Effect) -> Fence {
        Fence::new(&self.staging.metadata, effect.changes(&self.origin))
    }

    pub async fn key_state(&self, target: &Target) -> Result<KeyState, S3Error> {
        Ok(self.staging.key_state(&self.as_caller(), &self.call.head_of(target)).await?.0)
    }

    /// Waits for the move of any write that is pending at `target`.
    pub async fn wait_for_move(&self, target: &Target, if_lost: IfLost) -> Result<KeyState, S3Error> {
        let (caller, head, began) = (self.as_caller(), self.call.head_of(target), Instant::now());
        let wait = async {
            loop {
                match self.staging.wait_for_move(&caller, &head, if_lost).await {
                    Err(WaitError::NotYet(_))
                        if self.keep_alive.is_allowed() && began.elapsed() < KEPT_ALIVE_TIMEOUT => {}
                    outcome => return Ok(outcome?),
                }
            }
        };
        let mut wait = pin!(wait);
        if let Ok(outcome) = tokio::time::timeout(HEAD_TIME, &mut wait).await {
            return outcome;
        }
        self.keep_alive.start();
        wait.await
    }

    /// The ETag that the client's write is conditional on.
    pub fn wanted_etag(&self) -> Option<&str> {
        self.call.headers.text(header::IF_MATCH).filter(|etag| !etag.trim_matches('"').is_empty() && *etag != "*")
    }
}

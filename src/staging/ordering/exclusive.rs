//! A call's part in `origin_fence.rs`, under a rule with `exclusive`.

use std::time::{Duration, Instant};

use http::{StatusCode, header};

use crate::config::Rule;
use crate::faults;
use crate::metadata::effect::Effect;
use crate::origin::S3Client;
use crate::s3::{HeadersExt, Operation, Reply, S3Error, Target, collect, once, xml};
use crate::staging::origin_fence::{OriginFence, can_fence};
use crate::staging::request::WriteRequest;

const MAX_REPLY_BYTES: usize = 4 << 20;
/// How long a call waits for a move that is about to land.
const COMPLETE_TIMEOUT: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_millis(100);

impl WriteRequest {
    /// Whether the rule's moves are fenced. `None` while this node's probe cannot say, though another's may.
    fn is_fenced(&self, rule: &Rule) -> Option<bool> {
        if !rule.exclusive {
            return Some(false);
        }
        let probes = self.staging.probes.load();
        let verdict = probes.iter().find(|probe| probe.rule.prefix == rule.prefix)?.verdict.borrow().clone();
        Some(verdict?.ok()?.is_fenced)
    }

    /// The first step, before the call is sent. `None` if no fenced move can be running at its keys.
    pub async fn fence_origin(&self, effect: &Effect) -> Result<Option<OriginFence>, S3Error> {
        let rules = self.staging.rules.load_full();
        if !rules.iter().any(|rule| rule.exclusive) || faults::is_on("mutant_no_origin_fence") {
            return Ok(None);
        }
        let mut fenced = rules.iter().filter(|rule| self.is_fenced(rule) != Some(false));
        if let Some(rule) = fenced.find(|rule| self.changes_unnamed_keys(effect, rule)) {
            return Err(S3Error::not_implemented(format!(
                "Under the exclusive rule {}, a call must name each key that it writes or deletes.",
                rule.prefix
            )));
        }
        let is_fenced = |key: &Target| self.is_fenced(rules.for_object(&key.bucket, &key.key));
        let mut keys: Vec<_> = effect.keys().iter().map(|key| key.with_slashes().resolved()).collect();
        keys.retain(|key| is_fenced(key) != Some(false) && can_fence(&key.key) && !key.key.is_empty());
        let is_certain = keys.iter().any(|key| is_fenced(key).is_some());
        let own_upload = self.call.target.query.get("uploadId").map(str::to_owned);
        let fence = OriginFence { client: S3Client::as_node(&self.origin), keys, own_upload };
        let began = Instant::now();
        loop {
            match fence.marked_uploads().await {
                Ok(marked) if marked.is_empty() || began.elapsed() > COMPLETE_TIMEOUT => break,
                Ok(_) => tokio::time::sleep(POLL_PERIOD).await,
                Err(error) if error.code().as_deref() == Some("NoSuchBucket") => return Ok(None),
                // No node passes its probe where uploads cannot be listed.
                Err(error) if !is_certain && error.status().is_some_and(|it| matches!(it.as_u16(), 403 | 501)) => {
                    return Ok(None);
                }
                Err(error) => {
                    return Err(S3Error::unavailable(format!("The moves to the key cannot be listed: {error}.")));
                }
            }
        }
        Ok((!fence.keys.is_empty()).then_some(fence))
    }

    fn changes_unnamed_keys(&self, effect: &Effect, rule: &Rule) -> bool {
        let Some(prefix) = rule.bucket_prefix() else { return false };
        let call = &self.call;
        match effect {
            Effect::Folder(folder) => {
                prefix.bucket == folder.bucket
                    && (prefix.key.starts_with(&folder.key) || folder.key.starts_with(&prefix.key))
            }
            // The others are calls on the bucket's settings.
            Effect::Bucket(bucket) => {
                *bucket == prefix.bucket
                    && (!call.target.key.is_empty()
                        || matches!(call.operation, Operation::DeleteObjects | Operation::PostObject))
            }
            Effect::Objects { .. } | Effect::Attributes(_) => false,
        }
    }

    /// Holds back the reply to a call on one object until no move can undo it.
    pub async fn confirm(&self, fence: Option<&OriginFence>, reply: Reply) -> Result<Reply, S3Error> {
        let has_landed = reply.status().is_success() || reply.status() == StatusCode::SEE_OTHER;
        let Some(fence) = fence.filter(|_| has_landed) else { return Ok(reply) };
        self.keep_alive.start();
        let (head, body) = reply.into_parts();
        let document = collect(body, MAX_REPLY_BYTES).await?;
        if !xml::is_error(&document) {
            let etag = xml::text(&document, "ETag").or_else(|| head.headers.text(header::ETAG).map(str::to_owned));
            fence.confirm(etag.as_deref()).await?;
        }
        Ok(Reply::from_parts(head, once(document)))
    }
}

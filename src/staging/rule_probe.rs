//! Whether a rule stages right now, by what its probes have shown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use backon::Retryable;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::backoff::{self, Backoff};
use crate::config::Rule;
use crate::origin::{Origins, S3Client};
use crate::s3::Prefix;
use crate::staging::probe::{self, Protocol, Unsupported};
use crate::staging::stage_probe;
use crate::staging::store::{StageError, Store};
use crate::telemetry::metrics;

const PASSED_PERIOD: Duration = Duration::from_secs(3600);
const FAILED_PERIOD: Duration = Duration::from_secs(300);
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// A stage that throttles two writes within this time is given a rest.
const THROTTLE_WINDOW: Duration = Duration::from_secs(30);

pub struct RuleProbe {
    pub rule: Rule,
    pub prefix: Prefix,
    pub store: Arc<dyn Store>,
    client: S3Client,
    /// `None` until the first probe has ended.
    pub verdict: watch::Sender<Option<Result<Protocol, Unsupported>>>,
    doubted: Notify,
    throttled_at: Mutex<Option<Instant>>,
}

impl RuleProbe {
    pub fn new(rule: &Rule, origins: &Origins, store: Arc<dyn Store>) -> anyhow::Result<Arc<Self>> {
        let prefix = rule.bucket_prefix().context("a rule with `stage` must name one bucket")?;
        let origin = origins
            .for_bucket(&prefix.bucket)
            .ok()
            .with_context(|| format!("no origin has the bucket of the rule {}", rule.prefix))?;
        let (client, verdict) = (S3Client::as_node(origin), watch::Sender::new(None));
        Ok(Arc::new(Self {
            rule: rule.clone(),
            prefix,
            store,
            client,
            verdict,
            doubted: Notify::new(),
            throttled_at: Mutex::default(),
        }))
    }

    pub async fn keep_probing(self: Arc<Self>) {
        let mut backoff = Backoff::new(backoff::PROBE);
        loop {
            let trying = (|| self.probe()).retry(backoff::PROBE_AT_ONCE);
            let verdict = trying.when(|fault| matches!(fault, Unsupported::Unknown(_))).await;
            let is_unknown = matches!(verdict, Err(Unsupported::Unknown(_)));
            let pause = if is_unknown {
                backoff.next_pause()
            } else {
                backoff.reset();
                (if verdict.is_ok() { PASSED_PERIOD } else { FAILED_PERIOD }).mul_f64(0.8 + 0.4 * fastrand::f64())
            };
            // An origin that is down has not become one that ignores conditions.
            if !is_unknown || !matches!(*self.verdict.borrow(), Some(Ok(_))) {
                self.announce(verdict);
            }
            if is_unknown && self.store.outage().is_some() {
                self.store.until_up().await;
            } else if tokio::time::timeout(pause, self.doubted.notified()).await.is_ok() {
                tokio::time::sleep(MIN_PAUSE).await;
            }
        }
    }

    /// Only where the probe passes, as in a versioned bucket a delete would add to what is there.
    pub async fn remove_leftovers(self: Arc<Self>) {
        let has_passed = matches!(*self.verdict.borrow(), Some(Ok(_)));
        let removing = tokio::time::timeout(probe::TIMEOUT, probe::remove_leftovers(&self.client, &self.prefix));
        if has_passed && let Ok(Err(error)) = removing.await {
            tracing::debug!(rule = self.rule.prefix, %error, "cannot remove what earlier probes left");
        }
    }

    async fn probe(&self) -> Result<Protocol, Unsupported> {
        let (origin, stage) = tokio::join!(
            probe::origin(&self.client, &self.prefix, self.rule.guard, self.rule.exclusive),
            stage_probe::stage(&self.store)
        );
        // What is shown of the stage counts also while the origin is down.
        match stage {
            Err(Unsupported::Shown(fault)) => Err(Unsupported::Shown(fault)),
            stage => origin.and_then(|protocol| stage.map(|()| protocol)),
        }
    }

    fn announce(&self, verdict: Result<Protocol, Unsupported>) {
        let comparable =
            |verdict: &Result<Protocol, Unsupported>| verdict.as_ref().copied().map_err(Unsupported::to_string);
        if self.verdict.borrow().as_ref().map(comparable) != Some(comparable(&verdict)) {
            match &verdict {
                Ok(Protocol { guard, is_fenced, .. }) => {
                    tracing::info!(
                        rule = self.rule.prefix,
                        stage = self.store.name(),
                        ?guard,
                        is_fenced,
                        "staging writes"
                    )
                }
                Err(reason) => tracing::warn!(rule = self.rule.prefix, %reason, "writes go straight through"),
            }
        }
        metrics::RULE_STAGING.with_label_values(&[&self.rule.prefix]).set(verdict.is_ok().into());
        self.verdict.send_replace(Some(verdict));
    }
}

/// How to stage one write.
#[derive(Clone)]
pub struct Plan {
    pub(super) probe: Arc<RuleProbe>,
    pub protocol: Protocol,
}

impl Plan {
    /// The rule's bucket, or this node's own disk.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.probe.store
    }

    pub fn rule(&self) -> &Rule {
        &self.probe.rule
    }

    /// Has further writes go through, unless the stage is likely to take them.
    pub fn note_failure(&self, error: &StageError) {
        let is_stray = || {
            let last = self.probe.throttled_at.lock().replace(Instant::now());
            last.is_none_or(|last| last.elapsed() > THROTTLE_WINDOW)
        };
        match error {
            StageError::Body(_) => {}
            // The breaker sees to that, and knows sooner than a probe when it is over.
            _ if self.store().outage().is_some() => {}
            StageError::Throttled(_) if is_stray() => {}
            _ => self.stop(error.to_string()),
        }
    }

    /// Writes go through until a new probe has passed.
    pub fn stop(&self, reason: String) {
        self.probe.announce(Err(Unsupported::Shown(reason)));
        self.probe.doubted.notify_one();
    }
}

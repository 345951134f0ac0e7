//! The pointers that this node has found without their data. They stay in `status` until their keys hold something else.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use http::Method;
use parking_lot::Mutex;

use crate::faults;
use crate::origin::{OriginRequest, Payload, S3Client, TrafficClass};
use crate::s3::{S3Error, Target};
use crate::staging::pointer::Pointer;
use crate::staging::store::WriteId;

/// Further ones are only logged.
const MAX_LOSSES: usize = 1000;
const CHECK_PERIOD: Duration = Duration::from_secs(10);
const CHECKS_PER_PERIOD: usize = 32;

#[derive(Clone)]
struct Loss {
    id: WriteId,
    cause: String,
    /// Who saw the pointer, and with which HEAD. A node that stages nothing may have no credentials of its own.
    finder: S3Client,
    head: OriginRequest,
    checked: Instant,
}

#[derive(Default)]
pub struct Losses(Mutex<BTreeMap<String, Loss>>);

fn name_of(target: &Target) -> String {
    Target::object(&target.bucket, &target.key).to_string()
}

impl Losses {
    /// `finder` has seen the pointer with `request` after its data was missed. Gives `error` back.
    pub fn note(&self, finder: &S3Client, request: &OriginRequest, pointer: &Pointer, error: S3Error) -> S3Error {
        let (name, mut losses) = (name_of(&request.target), self.0.lock());
        if losses.len() < MAX_LOSSES || losses.contains_key(&name) {
            let cause = error.message.trim_start_matches(&format!("{name} is ")).to_owned();
            let (finder, head) = (finder.clone(), request.clone().with_method(Method::HEAD));
            losses.insert(name, Loss { id: pointer.id.clone(), cause, finder, head, checked: Instant::now() });
        }
        error
    }

    /// Each object with its cause.
    pub fn all(&self) -> Vec<(String, String)> {
        self.0.lock().iter().map(|(name, loss)| (name.clone(), loss.cause.clone())).collect()
    }

    /// For a key that has just been written or deleted through this node.
    pub async fn check(&self, target: &Target) {
        if !self.0.lock().is_empty() {
            self.check_named(name_of(target)).await;
        }
    }

    /// Finds the writes and deletes that went another way. Never ends.
    pub async fn keep_checking(self: Arc<Self>) {
        loop {
            tokio::time::sleep(faults::duration_or("loss_check_ms", CHECK_PERIOD)).await;
            let mut due: Vec<_> = self.0.lock().iter().map(|(name, loss)| (loss.checked, name.clone())).collect();
            due.sort_unstable();
            due.truncate(CHECKS_PER_PERIOD);
            let checks = stream::iter(due).for_each_concurrent(None, |(_, name)| self.check_named(name));
            TrafficClass::Background.scope(checks).await;
        }
    }

    async fn check_named(&self, name: String) {
        let loss = self.0.lock().get_mut(&name).map(|loss| {
            loss.checked = Instant::now();
            loss.clone()
        });
        let Some(loss) = loss else { return };
        if tokio::time::timeout(CHECK_PERIOD, loss.has_ended()).await == Ok(true) {
            self.0.lock().retain(|other, now| *other != name || now.id != loss.id);
        }
    }
}

impl Loss {
    async fn has_ended(&self) -> bool {
        for client in [self.finder.clone(), S3Client::as_node(&self.finder.origin)] {
            match client.call(&self.head, Payload::EMPTY).await {
                Ok(reply) => return Pointer::in_head(reply.headers()).is_none_or(|now| now.id != self.id),
                Err(error) if error.status().is_some_and(|status| status == 404) => return true,
                Err(_) => {}
            }
        }
        false
    }
}

//! Whether each rule's prefix can be read, and whether its origin and stage can keep the promises.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::cli::doctor::callers::Accepted;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::tiers;
use crate::config::{Config, Grant, Rule, Stage};
use crate::origin::{ClientError, Origin, Origins, S3Client};
use crate::s3::{Prefix, STANDARD, Target};
use crate::staging::guard::Guard;
use crate::staging::probe::{self, Unsupported};
use crate::staging::stage_probe;
use crate::tier::policy::Policy;

const TIMEOUT: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
const MAX_CALLERS_TRIED: usize = 32;
/// Ends the name of one. It has hosts and a way of signing of its own.
const DIRECTORY_BUCKET: &str = "--x-s3";
const RIGHTS: &str =
    "Check that the store is up, and that the node's own credentials may put, get, tag, delete, list and abort there.";
const STAGE_BUCKET: &str = "Writes go straight through. Stage in a bucket without KMS, versioning or a lifecycle rule that \
                            expires objects, and let the node read its lifecycle rules.";

pub async fn check(config: &Config, all: &Origins, reached: &[Arc<Origin>], accepted: &[Accepted]) -> Vec<Finding> {
    let checks = config.rules.iter().map(|rule| check_rule(rule, all, reached, accepted));
    let mut findings = stream::iter(checks).buffered(AT_ONCE).concat().await;
    findings.extend(config.rules.iter().filter(|rule| config.cluster.is_none() && rule.stage_copies() > 1).map(
        |rule| {
            Check::of("rule", &rule.prefix).fail(
                format!("stage_copies = {} needs a cluster, so writes go straight through", rule.stage_copies()),
                "Add [cluster], or set stage_copies = 1 if one disk is enough.",
            )
        },
    ));
    findings
}

async fn check_rule(rule: &Rule, all: &Origins, reached: &[Arc<Origin>], accepted: &[Accepted]) -> Vec<Finding> {
    let check = Check::of("rule", &rule.prefix);
    let mut findings = Vec::new();
    if rule.grant == Grant::Prefix && rule.max_age.0.is_zero() {
        findings.push(check.warn("`grant` does nothing without `max_age`", "Set max_age, or remove `grant`."));
    }
    let Some(prefix) = rule.bucket_prefix() else {
        findings.push(check.ok("covers every bucket; none was tried"));
        return findings;
    };
    let Ok(origin) = all.for_bucket(&prefix.bucket) else {
        findings.push(check.fail("no origin has its bucket", "Add the bucket to the `buckets` of an [[origin]]."));
        return findings;
    };
    let is_reached = |origin| reached.iter().any(|other| Arc::ptr_eq(other, origin));
    if !is_reached(origin) {
        return findings;
    }
    if rule.stage.is_none() {
        let callers = accepted.iter().filter(|caller| Arc::ptr_eq(&caller.client.origin, origin));
        let read = tokio::time::timeout(TIMEOUT, check_reading(&check, &prefix, callers.take(MAX_CALLERS_TRIED))).await;
        findings.extend(read.unwrap_or_else(|_| Some(check.fail("its listing gets no answer", "Check the store."))));
    } else {
        findings.push(check_origin(&check, origin, &prefix, rule).await);
    }
    if let Some(Stage::Bucket(stage)) = &rule.stage
        && all.for_bucket(&stage.bucket).ok().is_none_or(is_reached)
    {
        findings.push(match stage_probe::stage_bucket(all, stage).await {
            Ok(()) => check.ok(format!("the stage {stage} keeps what it is given")),
            Err(_) if stage.bucket.ends_with(DIRECTORY_BUCKET) => check.fail(
                format!("the stage {stage} is in a directory bucket (S3 Express), which nearside cannot use"),
                "Stage in a general purpose bucket, or on `disk`.",
            ),
            Err(Unsupported::Shown(fault)) => check.fail(fault, STAGE_BUCKET),
            Err(unknown) => check.fail(unknown, RIGHTS),
        });
    }
    if let Some(policy) = Policy::of(rule) {
        findings.extend(tiers::check(&check, &S3Client::as_node(origin), &policy).await);
    }
    findings
}

/// `None` if there is nobody to try it as.
async fn check_reading(check: &Check, prefix: &Prefix, callers: impl Iterator<Item = &Accepted>) -> Option<Finding> {
    let mut refusal = None;
    for Accepted { name, client } in callers {
        match read_first_object(client, prefix).await {
            Ok(true) => return Some(check.ok(format!("{name} may list and read it"))),
            Ok(false) => return Some(check.warn("no object has this prefix", "Check its spelling, unless it is new.")),
            Err(error) if error.code().as_deref() == Some("NoSuchBucket") => {
                return Some(check.fail("its bucket does not exist", "Correct the prefix, or make the bucket."));
            }
            Err(error) => refusal = Some(error),
        }
    }
    refusal.map(|error| match error.status() {
        Some(status) if status == 403 => check.warn(
            format!("none of the credentials here may list and read it: {error}"),
            "Grant s3:ListBucket and s3:GetObject, unless jobs bring keys of their own.",
        ),
        _ => check.fail(error, "Check the store, and the origin's `addressing` and `region`."),
    })
}

/// False if there is none.
async fn read_first_object(client: &S3Client, prefix: &Prefix) -> Result<bool, ClientError> {
    let Some(first) = client.first_under(prefix).await? else { return Ok(false) };
    let object = Target::object(&prefix.bucket, &first.key);
    // A HEAD does not consult a KMS key's policy. Other classes may need a restore.
    let read = match first.size > 0 && matches!(first.storage_class.as_str(), "" | STANDARD) {
        true => client.get_first_byte(&object).await,
        false => client.head(&object).await.map(drop),
    };
    match read {
        Err(error) if error.status().is_none_or(|status| status != 404) => Err(error),
        _ => Ok(true),
    }
}

async fn check_origin(check: &Check, origin: &Arc<Origin>, prefix: &Prefix, rule: &Rule) -> Finding {
    match probe::origin(&S3Client::as_node(origin), prefix, rule.guard, rule.exclusive).await {
 Ok(protocol) => check.ok(match protocol.guard {
            Guard::Archive => "the origin keeps conditions, and the class GLACIER guards pointers",
            Guard::Policy => "the origin keeps conditions, and the bucket's policy guards pointers",
            Guard::None => "the origin keeps conditions; direct readers can see pointers, as guard = \"none\"",
            Guard::Exclusive if protocol.is_fenced => "the origin can fence a move; no client may go to it directly",
            Guard::Exclusive => "the origin keeps conditions; no client may go to it directly",
        }),
        Err(Unsupported::NotExclusive(fault)) => check.fail(
            fault,
            "Writes go straight through here. Set exclusive = true if every client of the prefix goes through this cluster.",
        ),
        Err(Unsupported::Unguarded) => check.fail(
            "direct readers could read a pointer",
            format!("Set exclusive = true if every client goes through this cluster, or add this to the bucket's policy:\n{:#}", probe::guard_policy(prefix)),
        ),
        Err(Unsupported::Shown(fault)) => {
            check.fail(fault, "Writes go straight through here. Remove `stage`, or use another bucket or store.")
        }
        Err(unknown) => check.fail(unknown, RIGHTS),
    }
}

//! What a read may go by while the origin cannot be reached.

use std::sync::Arc;
use std::time::Duration;

use crate::clock;
use crate::cluster::peer::TIMEOUT;
use crate::fetch::ask_origin::{self, Validated, Verdict};
use crate::fetch::ask_owner::Question;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::messages::Need;
use crate::fetch::options::Bypass;
use crate::metadata::answers::{Recalled, Terms};
use crate::origin::is_trouble;
use crate::s3::S3Error;
use crate::telemetry::metrics;

/// How often a read that waits for the origin looks whether it has been found unreachable.
const POLL_PERIOD: Duration = Duration::from_millis(250);

/// The verdict of `validation`, or in an outage the latest answer that still counts for this caller.
pub async fn unless_outage(
    fetcher: &Arc<Fetcher>,
    validation: impl Future<Output = Result<Verdict, S3Error>>,
) -> Result<Verdict, S3Error> {
    let (outages, mut validation) = (&fetcher.sources.metadata.outages, Box::pin(validation));
    let outcome = loop {
        if outages.is_on(&fetcher.key) {
            match last_answer(fetcher).await {
                Some(verdict) => return Ok(verdict),
                None => break validation.await,
            }
        }
        if let Ok(outcome) = tokio::time::timeout(POLL_PERIOD, &mut validation).await {
            break outcome;
        }
    };
    let may_be_outage = match &outcome {
        Ok(Verdict::Refused(reply)) => is_trouble(reply.status()),
        Ok(verdict) => matches!(verdict, Verdict::Unclear(Bypass::Refused)),
        Err(error) => is_trouble(error.status),
    };
    if may_be_outage
        && outages.is_on(&fetcher.key)
        && let Some(verdict) = last_answer(fetcher).await
    {
        return Ok(verdict);
    }
    outcome
}

async fn last_answer(fetcher: &Arc<Fetcher>) -> Option<Verdict> {
    let (metadata, key) = (&fetcher.sources.metadata, &fetcher.key);
    let is_recent = |at| clock::since(at) < key.stale_if_error;
    let allowed = || metadata.validations.ledger.allowed(fetcher.pass()?).filter(|(_, last)| is_recent(*last));
    let has_grant = || metadata.validations.has_lasting_grant(key) || (key.grant().is_some() && allowed().is_some());
    if !has_grant() && allowed().is_none() {
        return None;
    }
    let ticket = metadata.validations.begin(key);
    let terms = Terms {
        max_age: key.max_age.max(key.stale_if_error),
        takes_unconfirmed: !key.stale_if_error.is_zero(),
        ..Terms::new(key, &ticket, false)
    };
    let answer = match (metadata.recall(key, &fetcher.name(), &ticket, &terms).await, fetcher.home()) {
        (Recalled::Answer(answer), _) => answer,
        (_, Some(route)) if ticket.is_quiet() && has_grant() => {
            let need = if terms.takes_unconfirmed { Need::Unconfirmed } else { Need::Known };
            let question = Question { terms, need, opens: false, max_bytes: 0, is_access: false, timeout: TIMEOUT };
            fetcher.ask_owner(&route, question).await.ok()?.answer
        }
        _ => return None,
    };
    // Looked at last, as a refusal may have come meanwhile.
    let permit = answer.permits.iter().find(|(caller, _)| Some(*caller) == key.caller());
    let has_permit = permit.zip(allowed()).is_some_and(|((_, at), (since, _))| *at > since && is_recent(*at));
    if !(has_permit || (has_grant() && !answer.info.uses_kms())) {
        return None;
    }
    if let Some(probe) = metadata.outages.take_probe(key) {
        ask_origin::revalidate(fetcher.clone(), probe);
    }
    metrics::STALE_READS.inc();
    Some(Verdict::Allowed(Validated::known(answer.info)))
}

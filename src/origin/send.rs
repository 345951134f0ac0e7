//! Sending a request to an origin: finding the bucket's region, and trying again where that is safe.

use std::time::Instant;

use backon::BackoffBuilder;
use http::Method;

use crate::backoff;
use crate::config::Region;
use crate::origin::Origin;
use crate::origin::address::Address;
use crate::origin::class::TrafficClass;
use crate::origin::connections::Connection;
use crate::origin::credentials::Signer;
use crate::origin::hang_up;
use crate::origin::read::{Head, MAX_ERROR_BYTES, Read};
use crate::origin::request::{OriginRequest, Payload};
use crate::origin::resend::WriteTerms;
use crate::origin::resume::resumable;
use crate::origin::transport::SendError;
use crate::origin::tries::Tries;
use crate::s3::{
    HeadersExt, Reply, S3Error, Target, encode_component, encode_path, headers, is_hop_by_hop, stream, xml,
};
use crate::telemetry::metrics;

/// Of a write, and of the redirects that a read follows.
const MAX_REPEATS: usize = 3;

impl Origin {
    /// A read is hedged, tried again after any failure, and resumed. A write is sent again only if the origin cannot
    /// have received it.
    pub async fn send(&self, signer: &Signer, outgoing: &OriginRequest, payload: Payload) -> Result<Reply, SendError> {
        Box::pin(self.send_on(WriteTerms::ONCE, signer, outgoing, payload)).await
    }

    /// Its future is large, so callers box it.
    pub(super) async fn send_on(
        &self,
        terms: WriteTerms,
        signer: &Signer,
        outgoing: &OriginRequest,
        payload: Payload,
    ) -> Result<Reply, SendError> {
        if matches!(outgoing.method, Method::GET | Method::HEAD) && payload.is_empty() {
            return self.read_in_region(signer, outgoing, &Tries::new(&Method::HEAD)).await;
        }
        if matches!(payload, Payload::Stream { .. }) {
            self.find_region(signer, &outgoing.target.bucket).await;
        }
        let (payload_hash, class) = (payload.sha256(), TrafficClass::current());
        let (mut payload, mut connection) = (Some(payload), Connection::Any);
        let mut pauses = backoff::ORIGIN.with_max_times(MAX_REPEATS).build();
        loop {
            let slot = self.traffic.admit(class).await?;
            let region = self.region_of(&outgoing.target.bucket);
            let head = self.locate(&outgoing.target, &region).sign(signer, outgoing, &payload_hash).await?;
            // What is sent to settle the write afterwards is the node's own.
            if terms.is_sent_once() {
                hang_up::check()?;
            }
            let (deadline, began) = (self.traffic.silences.deadline(&outgoing.target, terms.deadline), Instant::now());
            let outcome = self.traffic.exchange(slot, head, &mut payload, deadline.get(), connection).await;
            match &outcome {
                Err(_) if began.elapsed() >= deadline.get() => self.traffic.silences.note(&outgoing.target, deadline),
                Ok(_) if outgoing.method == Method::PUT => self.traffic.silences.forget(&outgoing.target),
                _ => {}
            }
            let pause = pauses.next().filter(|_| payload.is_some());
            if let Some(pause) = pause.filter(|_| terms.allow_another(&outcome) && self.traffic.may_retry(class)) {
                connection = if outcome.is_ok() { Connection::Any } else { Connection::New };
                drop(outcome);
                metrics::ORIGIN_RETRIES.inc();
                tokio::time::sleep(pause).await;
                continue;
            }
            let (reply, has_moved) = self.learn_region(outgoing, &region, outcome?).await?;
            if !has_moved || pause.is_none() {
                return Ok(end_to_end(reply));
            }
        }
    }

    /// Sends a request that has no body.
    pub async fn read(&self, signer: &Signer, outgoing: &OriginRequest) -> Result<Reply, S3Error> {
        Ok(self.send(signer, outgoing, Payload::EMPTY).await?)
    }

    /// A GET or HEAD that is one of several for the same client's read.
    pub async fn read_within(
        &self,
        tries: &Tries,
        signer: &Signer,
        outgoing: &OriginRequest,
    ) -> Result<Reply, S3Error> {
        Ok(self.read_in_region(signer, outgoing, tries).await?)
    }

    /// Takes a retry from the budget, for a read beside another's that has stalled.
    pub fn may_overtake(&self) -> bool {
        let may = !crate::faults::is_on("no_hedges") && self.traffic.may_retry(TrafficClass::Client);
        metrics::ORIGIN_RETRIES.inc_by(may.into());
        may
    }

    /// A streamed body cannot be sent again after a redirect, so the first one for a bucket waits for this.
    pub async fn find_region(&self, signer: &Signer, bucket: &str) {
        if self.bucket_regions.contains_key(bucket) {
            return;
        }
        let head = OriginRequest::new(Method::HEAD, &Target::object(bucket, ""));
        // Any answer will do, a 403 too: one that names another region has been noted by now.
        if self.read_in_region(signer, &head, &Tries::new(&Method::HEAD)).await.is_ok() {
            self.bucket_regions.get_with_by_ref(bucket, || self.region.clone());
        }
    }

    async fn read_in_region(
        &self,
        signer: &Signer,
        outgoing: &OriginRequest,
        tries: &Tries,
    ) -> Result<Reply, SendError> {
        let mut redirects = 0..MAX_REPEATS;
        loop {
            let region = self.region_of(&outgoing.target.bucket);
            let head = Head::Unsigned(signer.clone(), outgoing.clone(), self.locate(&outgoing.target, &region));
            let reply = Box::pin(self.send_read(head, tries)).await?;
            let (reply, has_moved) = self.learn_region(outgoing, &region, reply).await?;
            if !has_moved || redirects.next().is_none() {
                return Ok(end_to_end(reply));
            }
        }
    }

    /// Only what a client waits for counts among its `tries`.
    pub(super) async fn send_read(&self, head: Head, tries: &Tries) -> Result<Reply, SendError> {
        let read = Read { traffic: self.traffic.clone(), head, class: TrafficClass::current() };
        let own = Tries::new(&Method::HEAD);
        let tries = if read.class == TrafficClass::Client { tries } else { &own };
        let reply = read.send(tries).await?;
        Ok(resumable(read, tries.clone(), reply))
    }

    pub(super) fn locate(&self, target: &Target, region: &str) -> Address {
        let Target { bucket, key, .. } = target;
        let (host, names_bucket) = self.host_for(bucket, region);
        let path = match (names_bucket, key.is_empty() && !target.slash_after_bucket) {
            (true, _) => format!("/{}", encode_path(key)),
            (false, true) => format!("/{}", encode_component(bucket)),
            (false, false) => format!("/{}/{}", encode_component(bucket), encode_path(key)),
        };
        Address { scheme: self.endpoint.scheme(), host, path, region: region.to_owned() }
    }

    /// Notes the region that a refusal names, and says whether it is another than the one used.
    async fn learn_region(
        &self,
        outgoing: &OriginRequest,
        used: &str,
        mut reply: Reply,
    ) -> Result<(Reply, bool), S3Error> {
        if !matches!(reply.status().as_u16(), 301 | 307 | 400) {
            return Ok((reply, false));
        }
        let mut named = reply.headers().text("x-amz-bucket-region").map(str::to_owned);
        if named.is_none() {
            let (head, body) = reply.into_parts();
            let document = stream::collect(body, MAX_ERROR_BYTES).await?;
            let is_about_region =
                xml::text(&document, "Code").is_some_and(|code| code == "AuthorizationHeaderMalformed");
            named = xml::text(&document, "Region").filter(|_| is_about_region);
            reply = Reply::from_parts(head, stream::once(document));
        }
        let Some(Region(region)) = named.and_then(|name| name.parse().ok()).filter(|Region(region)| region != used)
        else {
            return Ok((reply, false));
        };
        tracing::info!(bucket = outgoing.target.bucket, region, "the bucket is in another region");
        self.bucket_regions.insert(outgoing.target.bucket.clone(), region);
        Ok((reply, true))
    }
}

fn end_to_end(mut reply: Reply) -> Reply {
    if reply.headers().keys().any(is_hop_by_hop) {
        *reply.headers_mut() = headers::filtered(reply.headers(), |name| !is_hop_by_hop(name));
    }
    reply
}

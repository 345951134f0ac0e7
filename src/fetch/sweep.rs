//! Confirms records that are in doubt by a listing in the caller's name, which is handed to the objects' owners.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use crate::cache::record::Summary;
use crate::cache::{BlockKey, Grain, ObjectId};
use crate::clock;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::cluster::{MAX_CALLS_AT_ONCE, Peer};
use crate::fetch::Sources;
use crate::fetch::fetcher::Fetcher;
use crate::metadata::answers::{Confirm, Reading};
use crate::metadata::sweeps::{Claim, Listing, PATIENCE, Page, Report};
use crate::origin::S3Client;
use crate::s3::{Prefix, Target, fingerprint};
use crate::telemetry::{metrics, trace};

/// A caller whose listing has failed sends HEADs for this long.
const FAILURE_LIFE: Duration = Duration::from_secs(60);

struct Lister {
    fetcher: Arc<Fetcher>,
    client: S3Client,
    prefix: Prefix,
    /// `None` if it is this node.
    coordinator: Option<Arc<Peer>>,
    doubted: Instant,
}

pub fn may_list(fetcher: &Fetcher) -> bool {
    let failed_at = fetcher.key.grant().and_then(|grant| fetcher.sources.flights.failed_listings.get(&grant));
    failed_at.is_none_or(|at| clock::since(at) > FAILURE_LIFE)
}

/// Returns when the object has been listed by some node since `doubted`, or when a HEAD is the better way.
pub async fn list_for(fetcher: &Arc<Fetcher>, client: S3Client, doubted: Instant) {
    let (sources, Target { bucket, key, .. }) = (&fetcher.sources, fetcher.target());
    let of_rule = sources.rules.load().for_object(bucket, key).bucket_prefix();
    let prefix = of_rule.unwrap_or_else(|| Prefix { bucket: bucket.clone(), key: String::new() });
    let coordinator = sources.cluster.route(fingerprint(&[prefix.to_string().as_bytes()]) as u64).map(|it| it.owner);
    let lister = Lister { fetcher: fetcher.clone(), client, prefix, coordinator, doubted };
    trace::note_origin_request();
    // Other readers wait for its pages, so it goes on if this one hangs up.
    let listing = tokio::spawn(trace::carry(async move {
        let began = Instant::now();
        while began.elapsed() < PATIENCE
            && let Some(page) = lister.claim().await
        {
            let listed = lister.list(&page).await;
            let has_failed = listed.is_none();
            if has_failed && let Some(grant) = lister.fetcher.key.grant() {
                lister.fetcher.sources.flights.failed_listings.insert(grant, clock::now(), 0);
            }
            if !lister.report(Report { prefix: lister.prefix.to_string(), page, listed }).await || has_failed {
                break;
            }
        }
    }));
    let _ = tokio::time::timeout(PATIENCE, listing).await;
}

impl Lister {
    async fn claim(&self) -> Option<Page> {
        let (key, doubted_us) = (self.fetcher.target().key.clone(), clock::micros(clock::since(self.doubted)));
        let claim = Claim { prefix: self.prefix.to_string(), key, doubted_us };
        match &self.coordinator {
            Some(peer) => peer.call(route::CLAIM_PAGE, &claim, TIMEOUT).await.ok()?,
            None => self.fetcher.sources.metadata.sweeps.claim(&claim).await,
        }
    }

    async fn report(&self, report: Report) -> bool {
        let Some(peer) = &self.coordinator else {
            self.fetcher.sources.metadata.sweeps.report(report);
            return true;
        };
        peer.call::<()>(route::REPORT_PAGE, &report, TIMEOUT).await.is_ok()
    }

    async fn list(&self, Page { after, .. }: &Page) -> Option<Listing> {
        // Another read may have been refused while this one waited.
        may_list(&self.fetcher).then_some(())?;
        let began = clock::now();
        let page = self.client.page_after(&self.prefix, after).await;
        let page = page.inspect_err(|error| tracing::debug!(prefix = %self.prefix, %error, "cannot list")).ok()?;
        let last = match page.next_token {
            // A store that keeps no order, or ignores the start, would be listed for ever.
            Some(_) => Some(page.objects.last().filter(|last| last.key > *after)?.key.clone()),
            None => None,
        };
        let (view, mut shares) = (self.fetcher.sources.cluster.view(), HashMap::<_, Vec<_>>::new());
        for listed in &page.objects {
            let object = ObjectId::new(&self.client.origin.endpoint, &Target::object(&self.prefix.bucket, &listed.key));
            let owner = view.owner(BlockKey::at(object, Grain::Block, 0).place());
            shares.entry(owner).or_default().push((object, Summary::of_listed(listed)));
        }
        let shares = shares.into_iter().map(|(owner, objects)| self.hand_over(&view.pool[owner].peer, objects, began));
        let counts = stream::iter(shares.collect::<Vec<_>>()).buffer_unordered(MAX_CALLS_AT_ONCE);
        let confirmed = counts.fold(0u32, async |sum, count| sum.saturating_add(count.unwrap_or(0))).await;
        metrics::CONFIRMED_RECORDS.inc_by(confirmed.into());
        Some(Listing { last, confirmed })
    }

    async fn hand_over(
        &self,
        owner: &Option<Arc<Peer>>,
        objects: Vec<(ObjectId, Summary)>,
        began: Instant,
    ) -> Option<u32> {
        let Sources { metadata, cluster, .. } = &*self.fetcher.sources;
        let Reading { instance, micros } = match owner {
            Some(peer) => peer.call(route::CLOCK, &(), TIMEOUT).await.ok()?,
            None => metadata.read_clock(cluster.info().instance),
        };
        let by_its_clock = |moment| micros.checked_sub(clock::micros(clock::since(moment)));
        // A process that is younger than the listing takes nothing from it.
        let listed = Reading { instance, micros: by_its_clock(began)? };
        let confirm = Confirm { listed, doubted_micros: by_its_clock(self.doubted).unwrap_or(0), objects };
        match owner {
            Some(peer) => peer.call(route::CONFIRM, &confirm, TIMEOUT).await.ok(),
            None => Some(metadata.confirm_listed(instance, &confirm)),
        }
    }
}

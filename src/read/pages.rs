//! Gets the pages of a cached listing for one caller: the origin's yes for that caller, and each page from its best
//! source.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};

use crate::auth::S3Request;
use crate::fetch::Sources;
use crate::listing::exchange::{Lease, Lookup};
use crate::listing::{
    Event, Listing, Listings, PAGE_ENTRIES, Page, PageText, Permit, PermitKey, Span, Terms, Unusable,
};
use crate::metadata::change::Change;
use crate::origin::{Origin, OriginRequest, S3Client, is_trouble};
use crate::read::show_pointers::{list_again, show_pointers};
use crate::s3::{Reply, S3Error, Target, bears_on_permission, collect, xml};
use crate::staging::Staging;
use crate::staging::probe::KEY_MARK;
use crate::{clock, faults};

/// A thousand entries with keys of 1,024 bytes, all escaped, take a fifth of it.
pub const MAX_LISTING_BYTES: usize = 32 << 20;
/// However long `list_max_age` is.
const PERMIT_LIFE: Duration = Duration::from_secs(15 * 60);
/// Amazon S3 gives empty pages where it passes many delete markers.
const MAX_EMPTY_PAGES: usize = 16;
/// How long a silent origin is waited for where a stale page will do.
const PATIENCE: Duration = Duration::from_secs(10);
/// For this long after a failure, only a listing's first request tries the origin before it takes a stale page.
const OUTAGE_MEMORY: Duration = Duration::from_secs(60);
/// A refusal is saved before it is passed on, unless the disk hangs.
const SAVING_TIMEOUT: Duration = Duration::from_secs(2);

/// The worst source of a reply's pages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Hit,
    Peer,
    Miss,
    Stale,
    Bypass,
}

pub enum Failure {
    /// Only the client's own request will get the right answer.
    Unclear,
    /// The same, and the origin has turned the caller away.
    Refused,
    /// The origin's 5xx or 429, or why it gave no answer.
    Unreachable(Result<Box<Reply>, S3Error>),
}

impl From<S3Error> for Failure {
    fn from(error: S3Error) -> Self {
        Self::Unreachable(Err(error))
    }
}

pub struct Pages<'a> {
    pub sources: &'a Sources,
    pub staging: &'a Staging,
    pub origin: &'a Arc<Origin>,
    pub call: &'a S3Request,
    pub listing: &'a Listing,
    pub terms: Terms,
    pub wants_owners: bool,
    pub max_keys: u64,
}

pub struct Served {
    pub span: Span,
    pub source: Source,
    /// `max-keys` as the origin would repeat it.
    pub max_keys: u64,
}

/// The origin has refused the caller this listing, so what it allowed before under that rule ends on every node.
pub async fn note_refusal(sources: &Sources, call: &S3Request, listing: &Listing) {
    let PermitKey { caller, .. } = PermitKey::new(&sources.rules.load(), call.permission_id(), listing, 0);
    // Only then, or any stranger could keep the nodes busy telling each other.
    if sources.metadata.listings.revoke(caller) {
        sources.metadata.announce(&[Change::Listing(Arc::new(Event::Refused { caller }))]);
        let _ = tokio::time::timeout(SAVING_TIMEOUT, sources.metadata.listings.save()).await;
    }
}

impl Pages<'_> {
    /// The span that shows what follows `after`.
    pub async fn after(&self, after: &str) -> Result<Served, Failure> {
        if self.terms.stale_if_error.is_zero() {
            return self.fresh(after).await;
        }
        if !after.is_empty()
            && self.listings().has_failed_within(self.key(0).caller, OUTAGE_MEMORY)
            && let Some(served) = self.stale(after).await
        {
            return Ok(served);
        }
        let mut fresh = Box::pin(self.fresh(after));
        let outcome = match tokio::time::timeout(faults::duration_or("patience_ms", PATIENCE), &mut fresh).await {
            Ok(outcome) => outcome,
            Err(_) => match self.stale(after).await {
                Some(served) => {
                    self.listings().note_origin(self.key(0).caller, false);
                    return Ok(served);
                }
                None => fresh.await,
            },
        };
        match outcome {
            Err(failure @ Failure::Unreachable(_)) => self.stale(after).await.ok_or(failure),
            other => other,
        }
    }

    /// From the origin, whatever the cache holds.
    pub async fn fetch_anew(&self, after: &str) -> Result<Span, Failure> {
        self.fetch(after, self.listings().lease(self.listing, after)).await
    }

    fn listings(&self) -> &Arc<Listings> {
        &self.sources.metadata.listings
    }

    fn key(&self, max_keys: u64) -> PermitKey {
        PermitKey::new(&self.sources.rules.load(), self.call.permission_id(), self.listing, max_keys)
    }

    fn fresh_permit(&self, max_keys: u64) -> Option<Permit> {
        let life = self.terms.max_age.min(PERMIT_LIFE);
        self.listings().permit(&self.key(max_keys)).filter(|it| !it.is_restored && clock::since(it.asked) < life)
    }

    /// Whether the page has owners just if the origin would show them to this caller.
    fn suits(&self, page: &Page, permit: &Permit) -> bool {
        !self.wants_owners || page.has_owners.is_none() || page.has_owners == permit.sees_owners
    }

    async fn fresh(&self, after: &str) -> Result<Served, Failure> {
        let max_keys = match self.fresh_permit(self.max_keys) {
            _ if self.max_keys <= PAGE_ENTRIES => self.max_keys,
            Some(permit) => permit.max_keys,
            None => self.ask_permission(self.max_keys).await?,
        };
        let (span, source) = match self.listings().find(self.listing, after, self.terms.max_age).await {
            Lookup::Held(span) => self.admit(span, Source::Hit, after).await?,
            Lookup::FromPeer(span) => self.admit(span, Source::Peer, after).await?,
            Lookup::Missing(lease) => (self.fetch(after, lease).await?, Source::Miss),
        };
        Ok(Served { span, source, max_keys })
    }

    /// Lets the caller have a span that is at hand, or else fetches the caller's own.
    async fn admit(&self, span: Span, source: Source, after: &str) -> Result<(Span, Source), Failure> {
        let is_allowed = match self.fresh_permit(PAGE_ENTRIES) {
            Some(permit) => self.suits(&span.page, &permit),
            None if faults::is_on("mutant_no_listing_permit") => true,
            None if self.wants_owners => false,
            None => match self.ask_permission(PAGE_ENTRIES).await {
                // A store may not take that `start-after`.
                Err(Failure::Unclear) => false,
                answer => answer.map(|_| true)?,
            },
        };
        if is_allowed {
            return Ok((span, source));
        }
        Ok((self.fetch_anew(after).await?, Source::Miss))
    }

    async fn stale(&self, after: &str) -> Option<Served> {
        let life = self.terms.stale_if_error;
        let span = self.listings().find_stale(self.listing, after, life).await?;
        // A role that can no longer be assumed may have been revoked.
        self.call.signer().credentials().await.ok()?;
        let permit = |max_keys| self.listings().permit(&self.key(max_keys)).filter(|it| clock::since(it.asked) < life);
        permit(PAGE_ENTRIES).filter(|permit| self.suits(&span.page, permit))?;
        let max_keys = if self.max_keys <= PAGE_ENTRIES { self.max_keys } else { permit(self.max_keys)?.max_keys };
        Some(Served { span, source: Source::Stale, max_keys })
    }

    /// Lists from past the last key, which takes the same permission and gives no entries. Gives `MaxKeys`.
    async fn ask_permission(&self, max_keys: u64) -> Result<u64, Failure> {
        let (asked, end) = (clock::now(), format!("{}{}", self.listing.prefix, char::MAX));
        let (_, document) = self.send(&self.request(self.listing.target(max_keys).with("start-after", end))).await?;
        let repeated = xml::text(&document, "MaxKeys").and_then(|text| text.parse().ok()).ok_or(Failure::Unclear)?;
        self.grant(max_keys, asked, repeated, None);
        Ok(repeated)
    }

    fn grant(&self, asked_for: u64, asked: std::time::Instant, max_keys: u64, sees_owners: Option<bool>) {
        let (key, lasts) = (self.key(asked_for), !self.terms.stale_if_error.is_zero());
        let sees_owners = sees_owners.or_else(|| self.fresh_permit(asked_for)?.sees_owners);
        self.listings().grant(key, Permit { asked, sees_owners, max_keys, lasts, is_restored: false });
    }

    async fn fetch(&self, after: &str, lease: Lease) -> Result<Span, Failure> {
        let asked = clock::now();
        let mut cursor = (!after.is_empty()).then(|| ("start-after", after.to_owned()));
        let (mut may_keep, entries) = (true, Some(faults::value("listing_page")).filter(|entries| *entries > 0));
        for _ in 0..MAX_EMPTY_PAGES {
            let mut request = self.request(self.listing.target(entries.unwrap_or(PAGE_ENTRIES)));
            cursor.into_iter().for_each(|(name, value)| request.target.query.push(name, value));
            let (headers, document) = self.send(&request).await?;
            let client = S3Client::new(self.origin, self.call.signer());
            let again = list_again(&client, &request);
            let (document, has_no_pointer) =
                show_pointers(self.staging, self.origin, self.call, document, again).await?;
            let page = self.parse(&headers, &document, after)?;
            // A move and a probe change these keys without a write through a node.
            may_keep &= has_no_pointer && !page.entries.iter().any(|entry| entry.name.contains(KEY_MARK));
            if let Some(token) = page.next_token.as_ref().filter(|_| page.entries.iter().all(|it| &*it.name == after)) {
                cursor = Some(("continuation-token", token.clone()));
                continue;
            }
            self.grant(PAGE_ENTRIES, asked, PAGE_ENTRIES, page.has_owners);
            let page = Arc::new(page);
            if may_keep {
                lease.fulfil(&page);
            }
            return Ok(Span::of(after, asked, page));
        }
        Err(Failure::Unclear)
    }

    fn parse(&self, headers: &HeaderMap, document: &[u8], after: &str) -> Result<Page, Failure> {
        match Page::parse(self.listing, PageText::new(headers, document).ok_or(Failure::Unclear)?) {
            Ok(page) if page.entries.first().is_none_or(|first| *first.name >= *after) => return Ok(page),
            Ok(_) | Err(Unusable::Unsorted) => self.listings().note_unsorted(&self.listing.bucket),
            Err(Unusable::Unreadable) => {}
        }
        Err(Failure::Unclear)
    }

    fn request(&self, target: Target) -> OriginRequest {
        OriginRequest { method: Method::GET, target, ..self.call.outgoing_with(bears_on_permission) }
    }

    async fn send(&self, request: &OriginRequest) -> Result<(HeaderMap, Bytes), Failure> {
        let exchange = async {
            let reply = self.origin.read(self.call.signer(), request).await?;
            match reply.status() {
                StatusCode::OK => {
                    let (head, body) = reply.into_parts();
                    let document = collect(body, MAX_LISTING_BYTES).await;
                    Ok((head.headers, document.map_err(|error| S3Error::unavailable(error.message))?))
                }
                StatusCode::NOT_IMPLEMENTED => Err(Failure::Unclear),
                status if is_trouble(status) => Err(Failure::Unreachable(Ok(Box::new(reply)))),
                // An expired token is a 400 too.
                status => {
                    note_refusal(self.sources, self.call, self.listing).await;
                    Err(if status == StatusCode::BAD_REQUEST { Failure::Unclear } else { Failure::Refused })
                }
            }
        };
        let outcome = exchange.await;
        self.listings().note_origin(self.key(0).caller, !matches!(outcome, Err(Failure::Unreachable(_))));
        outcome
    }
}

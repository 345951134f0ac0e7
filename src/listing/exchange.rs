//! How the cluster lists once. Each listing has an owner, which keeps its pages and hands them to the other nodes.
//!
//! The owner never asks the origin, as it has no caller. For a page that it lacks it gives one node a lease, and has the
//! others wait until that node hands the page in. In a large pool both go through a relay, which does the same.
//!
//! Nodes share no clock. An age counts from when the request arrived, and a page that is handed in is as old as its
//! lease, so a message that is delayed never makes a page look newer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::clock;
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::listing::leases::{Ticket, micros};
use crate::listing::name::Listing;
use crate::listing::page::{Page, PageText};
use crate::listing::{Listings, Span};

/// Beyond these, a page is not handed in.
static HAND_INS: Semaphore = Semaphore::const_new(64);

/// Asks for the span that shows what follows `after`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Find {
    pub listing: Listing,
    pub after: String,
    pub max_age_us: u64,
    /// The origin is down, so a doubted page will do and no lease is wanted.
    pub takes_stale: bool,
    /// How many more nodes may be asked.
    pub hops: u8,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Found {
        after: String,
        last: Option<String>,
        age_us: u64,
        page: PageText,
    },
    /// With the leases of the nodes that were asked, the nearest last.
    Missing(Vec<Ticket>),
}

/// Ends leases, with the origin's page if it may be kept.
#[derive(Serialize, Deserialize)]
pub struct HandIn {
    pub listing: Listing,
    pub after: String,
    pub tickets: Vec<Ticket>,
    pub page: Option<PageText>,
}

pub enum Lookup {
    Held(Span),
    FromPeer(Span),
    Missing(Lease),
}

/// The task of fetching one page. If it is dropped, those who wait go on without the page.
pub struct Lease {
    listings: Arc<Listings>,
    hand_in: HandIn,
    page: Option<Arc<Page>>,
}

impl Lease {
    /// `page` must have been asked for since the lease was given.
    pub fn fulfil(mut self, page: &Arc<Page>) {
        self.page = Some(page.clone());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (HandIn { listing, after, tickets, .. }, page) = (&mut self.hand_in, self.page.take());
        self.listings.end_lease(listing, after, std::mem::take(tickets), page);
    }
}

impl Listings {
    /// A span that counts while the origin is up, or else the task of fetching it.
    pub async fn find(self: &Arc<Self>, listing: &Listing, after: &str, max_age: Duration) -> Lookup {
        self.look_up(&Find::new(listing, after, max_age, false), clock::now()).await
    }

    /// A span for while the origin is down. It is none that a known write has outdated.
    pub async fn find_stale(self: &Arc<Self>, listing: &Listing, after: &str, max_age: Duration) -> Option<Span> {
        match self.look_up(&Find::new(listing, after, max_age, true), clock::now()).await {
            Lookup::Held(span) | Lookup::FromPeer(span) => Some(span),
            Lookup::Missing(_) => None,
        }
    }

    /// For a caller who must ask the origin although the page is at hand.
    pub fn lease(self: &Arc<Self>, listing: &Listing, after: &str) -> Lease {
        self.lease_with(listing, after, vec![self.leases.ticket()])
    }

    pub async fn answer_peer(self: &Arc<Self>, mut find: Find) -> Answer {
        let arrived = clock::now();
        find.hops = find.hops.min(1);
        match self.look_up(&find, arrived).await {
            Lookup::Held(span) | Lookup::FromPeer(span) => Answer::Found {
                age_us: micros(arrived.saturating_duration_since(span.asked)),
                page: span.page.text.clone(),
                after: span.after,
                last: span.last,
            },
            Lookup::Missing(mut lease) => Answer::Missing(std::mem::take(&mut lease.hand_in.tickets)),
        }
    }

    pub fn take_from_peer(&self, HandIn { listing, after, tickets, page }: HandIn) {
        let page = page.and_then(|text| Page::parse(&listing, text).ok()).map(Arc::new);
        self.end_lease(&listing, &after, tickets, page);
    }

    async fn look_up(self: &Arc<Self>, find: &Find, arrived: Instant) -> Lookup {
        let Find { listing, after, takes_stale, .. } = find;
        let doubted = self.state.lock().doubted.filter(|_| !takes_stale);
        let oldest = arrived.checked_sub(Duration::from_micros(find.max_age_us)).max(doubted);
        if let Some(span) = self.held(listing, after, oldest, *takes_stale).await {
            return Lookup::Held(span);
        }
        let mut lease = self.lease_with(listing, after, Vec::new());
        if !takes_stale {
            let place = listing.id_with(after.as_bytes());
            let ticket = match self.leases.claim(place) {
                Ok(ticket) => ticket,
                // Only once, or all who wait for an origin that is down would try it one after the other.
                Err(other) => {
                    other.ended().await;
                    self.leases.claim(place).unwrap_or_else(|_| self.leases.ticket())
                }
            };
            lease.hand_in.tickets.push(ticket);
            if let Some(span) = self.held(listing, after, oldest, false).await {
                return Lookup::Held(span);
            }
        }
        let mut oldest = oldest.max(self.state.lock().index.unnamed_writes());
        // The second time is for a peer that has yet to hear of a write.
        for _ in 0..2 {
            let Some(span) = self.ask_peer(find, oldest, &mut lease).await else { break };
            let written = self.state.lock().index.last_write(listing, &span.after, span.last.as_deref());
            if written < Some(span.asked) {
                // What a peer has restored must not pass for confirmed here.
                if !takes_stale {
                    self.keep(listing, &span);
                }
                return Lookup::FromPeer(span);
            }
            oldest = oldest.max(written);
        }
        Lookup::Missing(lease)
    }

    /// Any leases that it is given go into `lease`.
    async fn ask_peer(&self, find: &Find, oldest: Option<Instant>, lease: &mut Lease) -> Option<Span> {
        let hops = find.hops.checked_sub(1)?;
        let route = self.cluster.route(find.listing.id_with(b"") as u64)?;
        let (peer, hops) = route.relay.filter(|_| hops > 0).map_or((route.owner, 0), |relay| (relay, hops));
        let sent = clock::now();
        let max_age_us = oldest.map_or(u64::MAX, |oldest| micros(sent.saturating_duration_since(oldest)));
        let answer = peer.call(route::FIND_PAGE, &Find { max_age_us, hops, ..find.clone() }, TIMEOUT).await;
        match answer.inspect_err(|error| tracing::debug!(peer = peer.name(), %error, "no page")).ok()? {
            Answer::Found { after, last, age_us, page } => {
                let is_wanted = after <= find.after && last.as_ref().is_none_or(|last| find.after < *last);
                let page = Page::parse(&find.listing, page).ok().filter(|_| is_wanted)?.into();
                Some(Span { after, last, asked: sent.checked_sub(Duration::from_micros(age_us))?, page })
            }
            Answer::Missing(tickets) => {
                lease.hand_in.tickets.splice(..0, tickets);
                None
            }
        }
    }

    /// Ends this node's lease, whose ticket is the last, and passes the others on.
    fn end_lease(&self, listing: &Listing, after: &str, mut tickets: Vec<Ticket>, page: Option<Arc<Page>>) {
        let Some(own) = tickets.pop() else { return };
        if let Some((page, given)) = page.clone().zip(self.leases.given_at(own)) {
            self.keep(listing, &Span::of(after, given, page));
        }
        self.leases.end(listing.id_with(after.as_bytes()), own);
        let (Some(next), view) = (tickets.last(), self.cluster.view()) else { return };
        let peer = view.pool.iter().find(|member| member.info.instance == next.instance).and_then(|it| it.peer.clone());
        if let (Some(peer), Ok(slot), Ok(runtime)) =
            (peer, HAND_INS.try_acquire(), tokio::runtime::Handle::try_current())
        {
            let page = page.map(|page| page.text.clone());
            let hand_in = HandIn { listing: listing.clone(), after: after.to_owned(), tickets, page };
            runtime.spawn(async move {
                let _held = slot;
                peer.call::<()>(route::HAND_IN_PAGE, &hand_in, TIMEOUT).await
            });
        }
    }

    fn lease_with(self: &Arc<Self>, listing: &Listing, after: &str, tickets: Vec<Ticket>) -> Lease {
        let hand_in = HandIn { listing: listing.clone(), after: after.to_owned(), tickets, page: None };
        Lease { listings: self.clone(), hand_in, page: None }
    }
}

impl Find {
    fn new(listing: &Listing, after: &str, max_age: Duration, takes_stale: bool) -> Self {
        Self { listing: listing.clone(), after: after.to_owned(), max_age_us: micros(max_age), takes_stale, hops: 2 }
    }
}

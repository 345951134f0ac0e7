//! Listings under `list_max_age`: the origin's pages, who may see them, and what ends them.

pub mod exchange;
pub mod index;
pub mod leases;
pub mod name;
pub mod news;
pub mod page;
pub mod permits;
pub mod request;
pub mod saved;
pub mod store;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::cache::Cache;
use crate::cluster::{Cluster, View};
use crate::config::Rules;
use crate::listing::index::{Index, Stretch};
use crate::listing::leases::Leases;
use crate::listing::permits::Permits;
use crate::listing::saved::Saved;
use crate::listing::store::{Packed, PageStore};
use crate::live::Live;
use crate::{clock, faults};

pub use name::{Listing, Terms};
pub use news::{Event, News};
pub use page::{Page, PageText, Unusable};
pub use permits::{Permit, PermitKey};
pub use request::{ListRequest, PAGE_ENTRIES, Shown};

const WATCH_PERIOD: Duration = Duration::from_millis(50);
/// Saving takes at most a tenth of the time.
const PAUSE_PER_SAVING: u32 = 9;
const MAX_UNSORTED_BUCKETS: usize = 1024;

/// A page, and the part of its listing for which it counts.
#[derive(Clone)]
pub struct Span {
    pub after: String,
    /// `None` if it runs to the end of the listing.
    pub last: Option<String>,
    /// No later than when the origin was asked.
    pub asked: Instant,
    pub page: Arc<Page>,
}

impl Span {
    /// For a page that the origin gave from `after` on.
    pub fn of(after: &str, asked: Instant, page: Arc<Page>) -> Self {
        let last = page.next_token.as_ref().map(|_| page.entries.last().map_or(after, |last| &last.name).to_owned());
        Self { after: after.to_owned(), last, asked, page }
    }

    /// The indexes of the entries that follow `after`.
    pub fn following(&self, after: &str) -> std::ops::Range<usize> {
        let past = |name: &str| self.page.entries.partition_point(|entry| &*entry.name <= name);
        past(after)..self.last.as_deref().map_or(self.page.entries.len(), past)
    }
}

struct State {
    index: Index,
    permits: Permits,
    /// A node may have stopped then with writes untold, so earlier pages count only while the origin is down.
    doubted: Option<Instant>,
    /// When the origin last failed each caller's listing, unless it has answered one since.
    failed: HashMap<u128, Instant>,
    unsorted_buckets: HashSet<String>,
}

pub struct Listings {
    state: Mutex<State>,
    pages: PageStore,
    leases: Leases,
    cluster: Arc<Cluster>,
    rules: Live<Rules>,
    file: PathBuf,
    unsaved: Notify,
    /// The hash of what was last written.
    saving: Arc<tokio::sync::Mutex<u128>>,
}

impl Listings {
    pub fn open(
        state_dir: &Path,
        memory_bytes: u64,
        cache: &Arc<Cache>,
        cluster: &Arc<Cluster>,
        rules: &Live<Rules>,
    ) -> Arc<Self> {
        let (mut index, mut permits, unsaved) = (Index::default(), Permits::new(), Notify::new());
        let file = state_dir.join(saved::FILE);
        let stored = std::fs::read(&file).ok();
        match stored.as_deref().map(Saved::parse) {
            Some(Some(saved)) => saved.restore(name::digest_of(&rules.load()), &mut index, &mut permits),
            Some(None) => tracing::warn!(path = %file.display(), "the saved listings cannot be read, and are dropped"),
            None => {}
        }
        unsaved.notify_one();
        // This node's last process may have left writes untold too.
        let doubted = stored.is_some().then(clock::now);
        let state = State { index, permits, doubted, failed: HashMap::new(), unsorted_buckets: HashSet::new() };
        Arc::new(Self {
            state: state.into(),
            pages: PageStore::new(cache, memory_bytes),
            leases: Leases::new(cluster.info().instance),
            cluster: cluster.clone(),
            rules: rules.clone(),
            file,
            unsaved,
            saving: Arc::default(),
        })
    }

    /// `None` if the listing is not to be cached.
    pub fn terms(&self, listing: &Listing) -> Option<Terms> {
        listing.terms(&self.rules.load()).filter(|_| !self.state.lock().unsorted_buckets.contains(&listing.bucket))
    }

    pub fn permit(&self, key: &PermitKey) -> Option<Permit> {
        self.state.lock().permits.get(key)
    }

    pub fn grant(&self, key: PermitKey, permit: Permit) {
        self.change(permit.lasts, |state| state.permits.insert(key, permit));
    }

    /// Says whether the caller had a permit.
    pub fn revoke(&self, caller: u128) -> bool {
        let had_permit = self.state.lock().permits.revoke(caller);
        if had_permit {
            self.unsaved.notify_one();
        }
        had_permit
    }

    pub fn note_origin(&self, caller: u128, has_answered: bool) {
        const MAX_FAILED_CALLERS: usize = 32_768;
        let failed = &mut self.state.lock().failed;
        if failed.len() == MAX_FAILED_CALLERS {
            failed.clear();
        }
        match has_answered {
            true => failed.remove(&caller),
            false => failed.insert(caller, clock::now()),
        };
    }

    pub fn has_failed_within(&self, caller: u128, period: Duration) -> bool {
        self.state.lock().failed.get(&caller).is_some_and(|at| clock::since(*at) < period)
    }

    pub fn note_unsorted(&self, bucket: &str) {
        let is_new = self.change(false, |state| {
            state.index.note_unnamed_writes(Some(bucket));
            state.unsorted_buckets.len() < MAX_UNSORTED_BUCKETS && state.unsorted_buckets.insert(bucket.to_owned())
        });
        if is_new {
            tracing::warn!(bucket, "the origin does not list in the order of the keys, so list_max_age has no effect");
        }
    }

    /// Whether any node with these rules would act on the event.
    pub fn heeds(&self, event: &Event) -> bool {
        let Event::Written { bucket, key } = event else { return true };
        name::listing_rules(&self.rules.load()).any(|rule| rule.covers(bucket, key))
    }

    pub fn apply(&self, event: &Event) {
        match event {
            _ if !self.heeds(event) || faults::is_on("mutant_no_listing_invalidation") => {}
            Event::Written { bucket, key } => self.change(false, |state| state.index.note_write(bucket, key)),
            Event::Refused { caller } => _ = self.revoke(*caller),
        }
    }

    /// For an invalidation that is about to be sent.
    pub fn news(&self) -> News {
        News::new(name::digest_of(&self.rules.load()))
    }

    /// For a peer's invalidation of objects. One of another release, or with other rules, has not named their keys.
    pub fn check_names_given(&self, news: Option<&News>) {
        if news.map_or(0, |news| news.rules) != name::digest_of(&self.rules.load()) {
            self.change(false, |state| state.index.note_unnamed_writes(None));
        }
    }

    /// Any key in the bucket may have changed, and who may list it. Without one, in any bucket.
    pub fn forget(&self, bucket: Option<&str>) {
        let rules = self.rules.load();
        let mut buckets = name::listing_rules(&rules).map(|rule| rule.bucket_prefix().map(|prefix| prefix.bucket));
        if bucket.is_none() || buckets.any(|own| own.is_none() || own.as_deref() == bucket) {
            self.change(true, |state| {
                state.index.note_unnamed_writes(bucket);
                state.permits.revoke_all();
            });
        }
    }

    /// Never ends.
    pub async fn run(&self) {
        let saving = async {
            loop {
                self.unsaved.notified().await;
                let began = Instant::now();
                self.save().await;
                tokio::time::sleep(began.elapsed() * PAUSE_PER_SAVING).await;
            }
        };
        tokio::join!(saving, self.keep_watching());
    }

    pub async fn save(&self) {
        let (mut written, rules, file) =
            (self.saving.clone().lock_owned().await, self.rules.load_full(), self.file.clone());
        let lasts = |listing: &Listing| listing.terms(&rules).is_some_and(|terms| !terms.stale_if_error.is_zero());
        let saved = {
            let state = self.state.lock();
            Saved::of(name::digest_of(&rules), &state.index, &state.permits, lasts)
        };
        let _ = tokio::task::spawn_blocking(move || saved.write(&file, &mut written)).await;
    }

    /// Notices a peer that has stopped or restarted, and rules under which other writes are noted.
    async fn keep_watching(&self) {
        let (mut seen, mut instances) = (Weak::<View>::new(), HashSet::new());
        let mut digest = name::digest_of(&self.rules.load());
        loop {
            let (view, current) = (self.cluster.view(), name::digest_of(&self.rules.load()));
            if std::mem::replace(&mut digest, current) != current {
                self.forget(None);
            }
            if !std::mem::replace(&mut seen, Arc::downgrade(&view)).ptr_eq(&seen) {
                let up: HashSet<_> = view.up.iter().filter_map(|peer| Some(peer.health().info?.instance)).collect();
                if !std::mem::replace(&mut instances, up).is_subset(&instances) {
                    self.state.lock().doubted = Some(clock::now());
                }
            }
            drop(view);
            tokio::time::sleep(WATCH_PERIOD).await;
        }
    }

    /// This node's own span for what follows `after`, if the origin was asked for it later than `oldest`.
    async fn held(&self, listing: &Listing, after: &str, oldest: Option<Instant>, takes_stale: bool) -> Option<Span> {
        let (after, stretch) = self.state.lock().index.get(listing, after)?;
        let Stretch { last, asked, page, is_restored } = stretch;
        if Some(asked) <= oldest || (is_restored && !takes_stale) {
            return None;
        }
        Some(Span { after, last, asked, page: self.pages.get(listing, page).await? })
    }

    /// Keeps the span, unless a write has outdated it or this node's rules do not allow it.
    fn keep(&self, listing: &Listing, span: &Span) {
        let Some(terms) = self.terms(listing) else { return };
        let packed = Packed::new(listing, &span.after, &span.page);
        let stretch = Stretch { last: span.last.clone(), asked: span.asked, page: packed.id, is_restored: false };
        if self.change(!terms.stale_if_error.is_zero(), |state| state.index.insert(listing, &span.after, stretch)) {
            self.pages.keep(listing, packed);
        }
    }

    /// Frees the pages that `change` drops. That, or `is_to_be_saved`, has the file written anew.
    fn change<T>(&self, is_to_be_saved: bool, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (result, dropped) = (change(&mut state), state.index.take_dropped());
        drop(state);
        self.pages.remove(&dropped);
        if is_to_be_saved || !dropped.is_empty() {
            self.unsaved.notify_one();
        }
        result
    }
}

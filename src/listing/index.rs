//! Which stretches of which listings this node holds, and the writes that end them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Instant;

use crate::clock;
use crate::listing::name::Listing;
use crate::listing::store::PageId;

/// Room for about 100 million keys in full pages. Beyond it the older half goes.
const MAX_BYTES: usize = 64 << 20;
/// Room for about 30,000. Beyond it, only pages that are newer than all of them are taken in.
const MAX_WRITTEN_BYTES: usize = 4 << 20;
/// The nodes of a B-tree are about two thirds full, and the allocator rounds up.
const OVERHEAD_BYTES: usize = 160;

/// A listing, and the name after which a stretch of it begins.
type Start = (Listing, String);

#[derive(Clone)]
pub struct Stretch {
    /// `None` if it runs to the end of the listing.
    pub last: Option<String>,
    /// No later than when the origin was asked.
    pub asked: Instant,
    pub page: PageId,
    /// It is from before this process started, so it counts only while the origin is down.
    pub is_restored: bool,
}

impl Stretch {
    fn goes_past(&self, name: &str) -> bool {
        self.last.as_deref().is_none_or(|last| name < last)
    }
}

#[derive(Default)]
pub struct Index {
    /// Those of one listing do not overlap.
    stretches: BTreeMap<Start, Stretch>,
    bytes: usize,
    /// When each bucket and key was last heard to be written, for pages that are on their way or at a peer.
    written: BTreeMap<(String, String), Instant>,
    written_bytes: usize,
    /// Any key may have been written until then.
    unnamed_writes: Option<Instant>,
    /// Pages that have left the index since `take_dropped`.
    dropped: Vec<PageId>,
}

fn weight((listing, after): &Start, stretch: &Stretch) -> usize {
    let names = after.len() + stretch.last.as_ref().map_or(0, String::len);
    size_of::<(Start, Stretch)>() + OVERHEAD_BYTES + listing.heap_bytes() + names
}

impl Index {
    /// The stretch that shows what follows `after`, with the name after which it begins.
    pub fn get(&self, listing: &Listing, after: &str) -> Option<(String, Stretch)> {
        let ((found, start), stretch) = self.stretches.range(..=(listing.clone(), after.to_owned())).next_back()?;
        (found == listing && stretch.goes_past(after)).then(|| (start.clone(), stretch.clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Start, &Stretch)> {
        self.stretches.iter()
    }

    pub fn unnamed_writes(&self) -> Option<Instant> {
        self.unnamed_writes
    }

    /// The latest write that this node has heard of and that may bear on the stretch.
    pub fn last_write(&self, listing: &Listing, after: &str, last: Option<&str>) -> Option<Instant> {
        let from = (listing.bucket.clone(), after.max(&listing.prefix).to_owned());
        let within = self.written.range(from..).map_while(|((bucket, key), at)| {
            let entry = listing.entry_of(key).filter(|_| *bucket == listing.bucket)?;
            last.is_none_or(|last| entry <= last).then_some((entry > after).then_some(*at))
        });
        within.flatten().max().max(self.unnamed_writes)
    }

    /// False if a write has outdated the stretch. It replaces what it overlaps.
    pub fn insert(&mut self, listing: &Listing, after: &str, stretch: Stretch) -> bool {
        if self.last_write(listing, after, stretch.last.as_deref()) >= Some(stretch.asked) || !stretch.goes_past(after)
        {
            return false;
        }
        let start = (listing.clone(), after.to_owned());
        if let Some((begins, earlier)) = self.get(listing, after).filter(|(begins, _)| begins.as_str() < after) {
            self.add((listing.clone(), begins), Stretch { last: Some(after.to_owned()), ..earlier });
        }
        let overlapped = self.stretches.range(&start..).map(|(start, _)| start);
        let overlapped = overlapped.take_while(|(other, begins)| other == listing && stretch.goes_past(begins));
        for start in overlapped.cloned().collect::<Vec<_>>() {
            match (self.take(&start), &stretch.last) {
                (Some(old), Some(last)) if old.goes_past(last) && old.page.place != stretch.page.place => {
                    self.add((start.0, last.clone()), old)
                }
                (old, _) => self.dropped.extend(old.map(|old| old.page)),
            }
        }
        self.add(start, stretch);
        if self.bytes > MAX_BYTES {
            let mut times: Vec<_> = self.stretches.values().map(|stretch| stretch.asked).collect();
            let middle = times.len() / 2;
            let median = *times.select_nth_unstable(middle).1;
            self.remove_where(|_, stretch| stretch.asked <= median);
        }
        true
    }

    pub fn note_write(&mut self, bucket: &str, key: &str) {
        for listing in self.listings_with(bucket, key) {
            let Some(entry) = listing.entry_of(key) else { continue };
            let end = (listing.clone(), entry.to_owned());
            let before = self.stretches.range((Bound::Unbounded, Bound::Excluded(end))).next_back();
            let holds = |(start, stretch): &(&Start, &Stretch)| {
                start.0 == listing && stretch.last.as_deref().is_none_or(|last| entry <= last)
            };
            if let Some(start) = before.filter(holds).map(|(start, _)| start.clone()) {
                let old = self.take(&start);
                self.dropped.extend(old.map(|old| old.page));
            }
        }
        if self.written.insert((bucket.to_owned(), key.to_owned()), clock::now()).is_none() {
            self.written_bytes += bucket.len() + key.len() + OVERHEAD_BYTES / 2;
        }
        if self.written_bytes > MAX_WRITTEN_BYTES {
            self.forget_names();
        }
    }

    /// Any key of the bucket may have been written; without one, of any bucket.
    pub fn note_unnamed_writes(&mut self, bucket: Option<&str>) {
        self.remove_where(|listing, _| bucket.is_none_or(|bucket| listing.bucket == bucket));
        self.forget_names();
    }

    pub fn take_dropped(&mut self) -> Vec<PageId> {
        std::mem::take(&mut self.dropped)
    }

    fn forget_names(&mut self) {
        (self.written, self.written_bytes, self.unnamed_writes) = (BTreeMap::new(), 0, Some(clock::now()));
    }

    /// The listings whose prefix begins the key. It walks back from the key, and jumps over those that part from it.
    fn listings_with(&self, bucket: &str, key: &str) -> Vec<Listing> {
        let past =
            |prefix: &str| Listing { bucket: bucket.into(), prefix: format!("{prefix}\0"), ..Listing::default() };
        let (mut found, mut bound) = (Vec::new(), past(key));
        while let Some(((listing, _), _)) = self.stretches.range(..(bound, String::new())).next_back()
            && listing.bucket == bucket
        {
            bound = if key.starts_with(&listing.prefix) {
                found.push(listing.clone());
                listing.clone()
            } else {
                let shared = key.chars().zip(listing.prefix.chars()).take_while(|(own, other)| own == other);
                past(&shared.map(|(own, _)| own).collect::<String>())
            };
        }
        found
    }

    fn add(&mut self, start: Start, stretch: Stretch) {
        self.take(&start);
        self.bytes += weight(&start, &stretch);
        self.stretches.insert(start, stretch);
    }

    fn take(&mut self, start: &Start) -> Option<Stretch> {
        self.stretches.remove(start).inspect(|stretch| self.bytes -= weight(start, stretch))
    }

    fn remove_where(&mut self, is_chosen: impl Fn(&Listing, &Stretch) -> bool) {
        for (start, stretch) in self.stretches.extract_if(.., |(listing, _), stretch| is_chosen(listing, stretch)) {
            self.bytes -= weight(&start, &stretch);
            self.dropped.push(stretch.page);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretch(last: String) -> Stretch {
        let page = PageId { place: fastrand::u128(..), serial: 0, len: 0 };
        Stretch { last: Some(last), asked: clock::now(), page, is_restored: false }
    }

    #[test]
    fn a_hundred_million_keys_fit_and_more_take_no_more() {
        let listing = Listing { bucket: "datasets".into(), prefix: "imagenet/".into(), ..Listing::default() };
        let key = |page: u64| format!("imagenet/train/n01440764/{:020}.JPEG", page * 1000);
        let mut index = Index::default();
        for page in 0..160_000 {
            assert!(index.insert(&listing, &key(page), stretch(key(page + 1))) && index.bytes <= MAX_BYTES);
            assert!(page != 100_000 || index.get(&listing, &key(0)).is_some());
        }
        assert!(index.get(&listing, &key(0)).is_none() && index.get(&listing, &key(159_999)).is_some());
    }

    #[test]
    fn a_write_outdates_an_earlier_page_even_once_its_name_is_forgotten() {
        let (listing, mut index) = (Listing { bucket: "b".into(), ..Listing::default() }, Index::default());
        let (before, other) = (stretch("m".into()), stretch("z".into()));
        index.note_write("b", "k");
        assert!(!index.insert(&listing, "", before.clone()) && index.insert(&listing, "m", other));
        (0..100_000).for_each(|number| index.note_write("another", &number.to_string()));
        assert!(index.written_bytes <= MAX_WRITTEN_BYTES && index.get(&listing, "m").is_some());
        assert!(!index.insert(&listing, "", before) && index.insert(&listing, "", stretch("m".into())));
    }
}

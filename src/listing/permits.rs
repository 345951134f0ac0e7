//! Whom the origin has let list what, through this node.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::config::Rules;
use crate::listing::name::Listing;
use crate::listing::request::PAGE_ENTRIES;
use crate::s3::fingerprint;

/// They take about 25 MiB. Beyond them the older half goes.
const MAX_PERMITS: usize = 1 << 18;
const SHARDS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PermitKey {
    /// Names the caller, the bucket and the rule. One refusal ends all permits that share it.
    pub caller: u128,
    listing: u128,
}

impl PermitKey {
    /// `identity` stands for all that the origin's decision may rest on. A policy may also cap `max-keys`, so a yes for
    /// a full page covers the smaller sizes, and each larger one needs its own.
    pub fn new(rules: &Rules, identity: u128, listing: &Listing, max_keys: u64) -> Self {
        let rule = rules.for_object(&listing.bucket, &listing.prefix);
        Self {
            caller: fingerprint(&[&identity.to_le_bytes(), listing.bucket.as_bytes(), rule.prefix.as_bytes()]),
            listing: listing.id_with(&max_keys.max(PAGE_ENTRIES).to_le_bytes()),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Permit {
    pub asked: Instant,
    /// Whether the origin shows this caller the objects' owners, if that is known.
    pub sees_owners: Option<bool>,
    /// `max-keys` as the origin has repeated it.
    pub max_keys: u64,
    /// It is saved, for `stale_if_error`.
    pub lasts: bool,
    /// It is from before this process started, so it counts only while the origin is down.
    pub is_restored: bool,
}

pub struct Permits {
    by_key: BTreeMap<PermitKey, Permit>,
    /// By caller. A yes that was asked for before then may have been overtaken.
    refused: [Option<Instant>; SHARDS],
}

impl Permits {
    pub fn new() -> Self {
        Self { by_key: BTreeMap::new(), refused: [None; SHARDS] }
    }

    pub fn get(&self, key: &PermitKey) -> Option<Permit> {
        self.by_key.get(key).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PermitKey, &Permit)> {
        self.by_key.iter()
    }

    pub fn insert(&mut self, key: PermitKey, permit: Permit) {
        if self.refused[key.caller as usize % SHARDS] >= Some(permit.asked) {
            return;
        }
        self.by_key.insert(key, permit);
        if self.by_key.len() > MAX_PERMITS {
            let mut times: Vec<_> = self.by_key.values().map(|permit| permit.asked).collect();
            let median = *times.select_nth_unstable(MAX_PERMITS / 2).1;
            self.by_key.retain(|_, permit| permit.asked > median);
        }
    }

    /// Says whether the caller had any.
    pub fn revoke(&mut self, caller: u128) -> bool {
        self.refused[caller as usize % SHARDS] = Some(clock::now());
        let own = PermitKey { caller, listing: 0 }..=PermitKey { caller, listing: u128::MAX };
        self.by_key.extract_if(own, |_, _| true).count() > 0
    }

    pub fn revoke_all(&mut self) {
        (self.by_key, self.refused) = (BTreeMap::new(), [Some(clock::now()); SHARDS]);
    }
}

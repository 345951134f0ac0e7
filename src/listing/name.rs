//! What one listing is, and for how long the rules let it be reused.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Rule, Rules};
use crate::s3::fingerprint;

/// All that decides which entries a listing has. Stores differ on which folders they show, so a listing with a
/// delimiter is never worked out from one without.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listing {
    pub bucket: String,
    pub prefix: String,
    /// Empty for none.
    pub delimiter: String,
    /// So that nodes whose settings differ do not take one origin's listing for another's.
    pub origin: String,
}

/// What the rules say of a listing.
#[derive(Clone, Copy)]
pub struct Terms {
    pub max_age: Duration,
    pub stale_if_error: Duration,
}

impl Listing {
    /// The entry that shows the key: the key itself, or its common prefix.
    pub fn entry_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        let rest = key.strip_prefix(&self.prefix)?;
        let at = Some(&self.delimiter).filter(|it| !it.is_empty()).and_then(|delimiter| rest.find(delimiter.as_str()));
        Some(at.map_or(key, |at| &key[..self.prefix.len() + at + self.delimiter.len()]))
    }

    /// Names this listing together with something else, such as a place in it.
    pub(super) fn id_with(&self, other: &[u8]) -> u128 {
        let [bucket, prefix, delimiter, origin] =
            [&self.bucket, &self.prefix, &self.delimiter, &self.origin].map(String::as_bytes);
        fingerprint(&[bucket, prefix, delimiter, origin, other])
    }

    /// The strictest of the rules that cover its keys. `None` unless all of them have a `list_max_age`.
    pub fn terms(&self, rules: &Rules) -> Option<Terms> {
        let own = rules.for_object(&self.bucket, &self.prefix);
        if own.list_max_age.0.is_zero() {
            return None;
        }
        let is_within = |rule: &&Rule| {
            rule.bucket_prefix().is_some_and(|it| it.bucket == self.bucket && it.key.starts_with(&self.prefix))
        };
        let least = |of: fn(&Rule) -> Duration| rules.iter().filter(is_within).map(of).fold(of(own), Duration::min);
        let terms =
            Terms { max_age: least(|rule| rule.list_max_age.0), stale_if_error: least(|rule| rule.stale_if_error.0) };
        (!terms.max_age.is_zero()).then_some(terms)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.bucket.len() + self.prefix.len() + self.delimiter.len() + self.origin.len()
    }
}

pub(super) fn listing_rules(rules: &Rules) -> impl Iterator<Item = &Rule> {
    rules.iter().filter(|rule| !rule.list_max_age.0.is_zero())
}

/// Two nodes with the same digest name the same written keys to each other.
pub(super) fn digest_of(rules: &Rules) -> u64 {
    listing_rules(rules).fold(0, |digest, rule| digest ^ fingerprint(&[rule.prefix.as_bytes()]) as u64)
}

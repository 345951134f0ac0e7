//! Rules: what the operator says about the objects under a prefix.

use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;
use toml::Spanned;

use crate::config::archive::{ArchiveBy, ArchiveClass, IdleDays};
use crate::config::typed;
use crate::config::values::{MaxAge, Size, Stage};
use crate::s3::Prefix;
use crate::telemetry::metrics::rule::RuleMeters;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// `BUCKET/` and the start of a key, however it was typed. Empty for every bucket.
    #[serde(deserialize_with = "typed::rule_prefix_key")]
    pub prefix: String,
    #[serde(default)]
    pub max_age: MaxAge,
    #[serde(default)]
    pub grant: Grant,
    /// While the origin cannot be reached, its last answer counts until it is this old.
    #[serde(default)]
    pub stale_if_error: MaxAge,
    #[serde(default)]
    pub list_max_age: MaxAge,
    #[serde(default)]
    pub prefetch: bool,
    pub stage: Option<Stage>,
    #[serde(default = "default_stage_min_size")]
    pub stage_min_size: Size,
    #[serde(default)]
    pub stage_overwrites: bool,
    stage_copies: Option<usize>,
    /// Every client of the prefix goes through this cluster.
    #[serde(default)]
    pub exclusive: bool,
    #[serde(default)]
    pub guard: GuardChoice,
    pub cache_writes: Option<bool>,
    pub archive_after: Option<IdleDays>,
    pub archive_class: Option<ArchiveClass>,
    archive_by: Option<ArchiveBy>,
    #[serde(skip)]
    meters: OnceLock<&'static RuleMeters>,
}

pub const MAX_STAGE_COPIES: usize = 5;

fn default_stage_min_size() -> Size {
    Size(8 << 20)
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum GuardChoice {
    #[default]
    Auto,
    None,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Grant {
    #[default]
    Object,
    Prefix,
}

static NO_RULE: LazyLock<Rule> =
    LazyLock::new(|| toml::from_str("prefix = ''").expect("every other key has a default"));

impl Rule {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.archive_after.is_some() && self.bucket_prefix().is_none() {
            return Err("a rule with `archive_after` must name one bucket in its prefix".to_owned());
        }
        if self.archive_class.is_some() && self.archive_after.is_none() {
            return Err("`archive_class` does nothing without `archive_after`".to_owned());
        }
        if self.archive_by.is_some() && self.archive_after.is_none() {
            return Err("`archive_by` does nothing without `archive_after`".to_owned());
        }
        if self.stage_copies.is_some_and(|copies| !(1..=MAX_STAGE_COPIES).contains(&copies)) {
            return Err(format!("`stage_copies` must be from 1 to {MAX_STAGE_COPIES}"));
        }
        if self.stage_copies.is_some() && self.stage != Some(Stage::Disk) {
            return Err("`stage_copies` does nothing without stage = \"disk\"".to_owned());
        }
        if self.exclusive && self.bucket_prefix().is_none() {
            return Err("a rule with `exclusive` must name one bucket in its prefix".to_owned());
        }
        match (&self.stage, self.bucket_prefix()) {
            (None, _) => Ok(()),
            (Some(_), None) => Err("a rule with `stage` must name one bucket in its prefix".to_owned()),
            (Some(_), _) if !self.max_age.0.is_zero() => {
                Err("a rule with `stage` must keep max_age = \"0s\"".to_owned())
            }
            (Some(_), _) if !self.stale_if_error.0.is_zero() => {
                Err("a rule with `stage` must keep stale_if_error = \"0s\"".to_owned())
            }
            (Some(Stage::Bucket(stage)), Some(own))
                if own.covers(&stage.bucket, &stage.key) || stage.covers(&own.bucket, &own.key) =>
            {
                Err(format!("the stage {stage} overlaps the rule's own prefix"))
            }
            _ => Ok(()),
        }
    }

    /// How many stages hold a write before its reply. A bucket keeps copies of its own.
    pub fn stage_copies(&self) -> usize {
        if self.stage == Some(Stage::Disk) { self.stage_copies.unwrap_or(2) } else { 1 }
    }

    pub fn caches_writes(&self) -> bool {
        self.cache_writes.unwrap_or(self.stage.is_some())
    }

    pub fn archives_by_copy(&self) -> bool {
        self.archive_by == Some(ArchiveBy::Copy)
    }

    /// Whether one caller's validation can spare another's, and so is worth sharing between nodes.
    pub fn shares_answers(&self) -> bool {
        self.grant == Grant::Prefix && !self.max_age.0.is_zero()
    }

    /// Whether the origin's answers can be of use after a restart.
    pub fn is_recorded(&self) -> bool {
        self.shares_answers() || !self.stale_if_error.0.is_zero()
    }

    pub fn meters(&self) -> &'static RuleMeters {
        self.meters.get_or_init(|| RuleMeters::of(&self.prefix))
    }

    pub fn stages_like(&self, other: &Self) -> bool {
        (&self.prefix, &self.stage, self.stage_min_size, self.stage_overwrites, self.guard)
            == (&other.prefix, &other.stage, other.stage_min_size, other.stage_overwrites, other.guard)
            && (self.stage_copies(), self.exclusive) == (other.stage_copies(), other.exclusive)
    }

    /// `None` if the rule covers every bucket.
    pub fn bucket_prefix(&self) -> Option<Prefix> {
        self.prefix.split_once('/').map(|(bucket, key)| Prefix { bucket: bucket.to_owned(), key: key.to_owned() })
    }

    pub fn covers(&self, bucket: &str, key: &str) -> bool {
        match self.prefix.split_once('/') {
            Some((own_bucket, key_prefix)) => own_bucket == bucket && key.starts_with(key_prefix),
            None => true,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Rules(pub(super) Vec<Spanned<Rule>>);

impl Rules {
    pub fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.0.iter().map(Spanned::get_ref)
    }

    /// The rule with the longest matching prefix, or the defaults.
    pub fn for_object(&self, bucket: &str, key: &str) -> &Rule {
        self.iter().filter(|rule| rule.covers(bucket, key)).max_by_key(|rule| rule.prefix.len()).unwrap_or(&NO_RULE)
    }
}

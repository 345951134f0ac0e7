//! What a bucket's lifecycle rules mean for a stage in it.

use aws_sdk_s3::types::LifecycleRule;

use crate::s3::needs_restore;
use crate::staging::store::names::FOLDERS;

/// The enabled rules, each with the prefix that it covers.
pub type Rules = [(String, LifecycleRule)];

/// Whether one of them could take a pending write's data. `root` is the stage's prefix.
pub fn expire_objects(rules: &Rules, root: &str) -> bool {
    let reaches = |covered: &str| {
        FOLDERS
            .iter()
            .map(|folder| format!("{root}{folder}"))
            .any(|it| it.starts_with(covered) || covered.starts_with(&it))
    };
    rules.iter().filter(|(covered, rule)| reaches(covered) && !needs_tag(rule)).any(|(_, rule)| {
        let mut classes = rule.transitions().iter().filter_map(|step| step.storage_class());
        rule.expiration().is_some_and(|end| end.days.is_some() || end.date.is_some())
            || classes.any(|class| needs_restore(class.as_str()))
    })
}

/// Whether one of them frees, in time, all that the stage deletes in a versioned bucket.
pub fn expire_old_versions(rules: &Rules, root: &str) -> bool {
    rules.iter().filter(|(covered, rule)| root.starts_with(covered) && !needs_tag(rule)).any(|(_, rule)| {
        let is_by_size = rule.filter().is_some_and(|filter| {
            let all = filter.and().and_then(|all| all.object_size_greater_than.or(all.object_size_less_than));
            filter.object_size_greater_than.or(filter.object_size_less_than).or(all).is_some()
        });
        let end = rule.noncurrent_version_expiration();
        !is_by_size && end.is_some_and(|end| end.newer_noncurrent_versions.is_none_or(|kept| kept == 0))
    })
}

/// A stage's objects have no tags.
fn needs_tag(rule: &LifecycleRule) -> bool {
    rule.filter().is_some_and(|filter| filter.tag().is_some() || filter.and().is_some_and(|all| !all.tags().is_empty()))
}

//! Which keys can be files under a folder.

use std::collections::HashSet;

const MAX_PART_BYTES: usize = 255;

/// For each name, which is a key without its prefix, why it cannot be a file beside the others.
pub fn faults<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<Option<&'static str>> {
    let above = |name: &'a str| name.match_indices('/').map(move |(at, _)| &name[..at]);
    let folders: HashSet<_> = names.clone().filter(|name| fault(name).is_none()).flat_map(above).collect();
    names.map(|name| fault(name).or(folders.contains(name).then_some("other keys need a folder of its name"))).collect()
}

fn fault(name: &str) -> Option<&'static str> {
    name.split('/').find_map(|part| match part {
        "" | "." | ".." => Some("its name has an empty, `.` or `..` part"),
        _ if part.contains('\0') => Some("its name has a NUL"),
        _ if part.len() > MAX_PART_BYTES => Some("a part of its name is over 255 bytes"),
        _ => None,
    })
}

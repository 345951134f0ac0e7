//! The file of `warm --from-file`: an object or a folder on each line.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};

use crate::config::file::read_text_within;
use crate::config::{Size, typed};
use crate::s3::Prefix;
use crate::warm::names::{MAX_LIST_BYTES, common_start, folder_of};

/// The lists that go to the node leave out the bucket and the common folder, so they are shorter than their file.
const MAX_FILE_BYTES: u64 = 8 * MAX_LIST_BYTES as u64;

/// For each bucket: the folder that holds all its names, and the rest of each on a line.
/// With `under`, a line may also be a key that goes on from that folder.
pub fn read(file: &Path, under: Option<&Prefix>) -> anyhow::Result<Vec<(Prefix, String)>> {
    let path = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    let text = read_text_within(path, Size(MAX_FILE_BYTES)).context("cannot read the list")?;
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        // `cat` leaves the byte-order marks of all files but the first.
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() && !line.starts_with('#') {
            let name = name_in(line, under).with_context(|| format!("{}:{}", file.display(), index + 1))?;
            buckets.entry(name.bucket).or_default().push(name.key);
        }
    }
    ensure!(!buckets.is_empty(), "{} names no object", file.display());
    buckets.into_iter().map(|(bucket, keys)| list_of(bucket, keys)).collect()
}

/// Programs write such files, so no character is an escape. Quotes keep the spaces at a key's ends.
fn name_in(line: &str, under: Option<&Prefix>) -> anyhow::Result<Prefix> {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| line.strip_prefix(quote)?.strip_suffix(quote));
    let line = unquoted.unwrap_or(line);
    typed::check_visible(line).map_err(anyhow::Error::msg)?;
    let name = match (typed::without_scheme(line).map_err(anyhow::Error::msg)?, under) {
        (Some(rest), _) => {
            let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
            ensure!(typed::is_bucket_name(bucket), "`{line}` does not begin with a bucket's name");
            ensure!(!key.is_empty(), "`{line}` is a whole bucket; warm it without --from-file");
            Prefix { bucket: bucket.to_owned(), key: key.to_owned() }
        }
        (None, Some(Prefix { bucket, key })) => {
            let slash = if folder_of(key) == key { "" } else { "/" };
            Prefix { bucket: bucket.clone(), key: format!("{key}{slash}{}", line.strip_prefix("./").unwrap_or(line)) }
        }
        (None, None) => anyhow::bail!(
            "`{line}` does not have the form s3://BUCKET/KEY; for a list of keys, also give their s3://BUCKET/PREFIX"
        ),
    };
    match under.filter(|under| !under.covers(&name.bucket, &name.key)) {
        Some(under) => anyhow::bail!("{name} is not under {under}"),
        None => Ok(name),
    }
}

fn list_of(bucket: String, mut keys: Vec<String>) -> anyhow::Result<(Prefix, String)> {
    keys.sort_unstable();
    keys.dedup_by(|key, earlier| key == earlier || (earlier.ends_with('/') && key.starts_with(&**earlier)));
    let (first, last) = (&keys[0], &keys[keys.len() - 1]);
    // A folder that is the only name must keep something of its own.
    let folder = folder_of(common_start(first.strip_suffix('/').unwrap_or(first), last));
    let list: String = keys.iter().flat_map(|key| [&key[folder.len()..], "\n"]).collect();
    let most = Size(MAX_LIST_BYTES as u64);
    ensure!(
        list.len() <= MAX_LIST_BYTES,
        "the names in {bucket} take more than {most}; name folders, or split the list"
    );
    Ok((Prefix { bucket, key: folder.to_owned() }, list))
}

//! A list of objects to warm, and finding their sizes in few requests.

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::{StatusCode, header};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::origin::{ClientError, S3Client};
use crate::s3::{ByteStream, HeadersExt, Listed, Prefix, S3Error, Target, check_length, class, collect, date};

pub const MAX_LIST_BYTES: usize = 128 << 20;
/// Of all the lists that this node holds.
static LIST_BYTES: Semaphore = Semaphore::const_new(2 * MAX_LIST_BYTES);
/// A page of a listing takes as long as this many HEADs at once, so a folder gets a page for each such number of names.
const HEADS_AT_ONCE: usize = 32;
const KEYS_PER_PAGE: usize = 1000;

/// One on each line, without the job's prefix. A name is an object's, or else a folder's.
pub struct Names {
    text: String,
    _held: SemaphorePermit<'static>,
}

pub enum Found {
    Object(Listed),
    /// Why a name stands for nothing.
    Nothing(String),
}

enum Lookup<'a> {
    Listed(Listed),
    Unlisted(&'a str),
}

type Findings = BoxStream<'static, Result<Found, ClientError>>;

impl Names {
    pub async fn receive(body: ByteStream, length: Option<u64>) -> Result<Self, S3Error> {
        check_length(length, MAX_LIST_BYTES)?;
        let limit = length.map_or(MAX_LIST_BYTES, |length| length as usize);
        let held = LIST_BYTES.try_acquire_many(limit as u32);
        let _held = held.map_err(|_| S3Error::unavailable("This node warms too many long lists already."))?;
        let text = String::from_utf8(collect(body, limit).await?.into());
        Ok(Self { text: text.map_err(|_| S3Error::bad_request("InvalidArgument", "The list is not UTF-8."))?, _held })
    }

    /// Neighbours in one folder are looked for in one listing, so a sorted list costs least.
    pub fn find<'a>(&'a self, client: &'a S3Client, prefix: &'a Prefix) -> BoxStream<'a, Result<Found, ClientError>> {
        let mut names = self.text.lines().filter(|name| !name.is_empty()).peekable();
        let folders = std::iter::from_fn(move || {
            let folder = folder_of(names.peek()?);
            Some(std::iter::from_fn(|| names.next_if(|name| folder_of(name) == folder)).collect::<BTreeSet<_>>())
        });
        let lookups = stream::iter(folders).flat_map(move |names| look_in_listing(client, prefix, names)).boxed();
        let findings = lookups.map(move |lookup| async move {
            match lookup {
                Lookup::Listed(listed) => Ok(only(Found::Object(listed))),
                Lookup::Unlisted(name) => {
                    ask(client, Target::object(&prefix.bucket, &[&*prefix.key, name].concat())).await
                }
            }
        });
        findings.buffer_unordered(HEADS_AT_ONCE).try_flatten().boxed()
    }
}

/// Up to and with the last slash.
pub fn folder_of(key: &str) -> &str {
    key.trim_end_matches(|character| character != '/')
}

pub fn common_start<'a>(one: &'a str, other: &str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(own, theirs)| own == theirs);
    &one[..same.map(|(own, _)| own.len_utf8()).sum()]
}

/// A listing that is refused only leaves more names to ask for.
fn look_in_listing<'a>(client: &S3Client, prefix: &'a Prefix, names: BTreeSet<&'a str>) -> BoxStream<'a, Lookup<'a>> {
    let start = names.first().zip(names.last()).map_or("", |(first, last)| common_start(first, last));
    let listing = client.list(&prefix.bucket, &[&*prefix.key, start].concat());
    let listing = listing.take(names.len() / HEADS_AT_ONCE * KEYS_PER_PAGE).fuse();
    let lookups = stream::unfold((names, listing), move |(mut names, mut listing)| async move {
        while !names.is_empty()
            && let Some(next) = listing.next().await
        {
            if let Ok(listed) = next
                && listed.key.strip_prefix(&prefix.key).is_some_and(|name| !name.ends_with('/') && names.remove(name))
            {
                return Some((Lookup::Listed(listed), (names, listing)));
            }
        }
        Some((Lookup::Unlisted(names.pop_first()?), (names, listing)))
    });
    lookups.boxed()
}

fn only(found: Found) -> Findings {
    stream::iter([Ok(found)]).boxed()
}

/// An error is one that every other name would meet too.
async fn ask(client: &S3Client, target: Target) -> Result<Findings, ClientError> {
    let nothing = |cause: &dyn std::fmt::Display| Ok(only(Found::Nothing(format!("{target}: {cause}"))));
    let is_refusal =
        |error: &ClientError| matches!(error.status(), Some(StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST));
    let is_folder = target.key.ends_with('/');
    if !is_folder && !target.is_plain() {
        return nothing(&"a key with an empty, `.` or `..` part is never cached");
    }
    match if is_folder { Ok(None) } else { client.head(&target).await } {
        Ok(Some(head)) => {
            let Some(size) = head.number(header::CONTENT_LENGTH) else { return nothing(&"the store gives no size") };
            let modified = head.text(header::LAST_MODIFIED).and_then(date::parse_any);
            return Ok(only(Found::Object(Listed {
                key: target.key.clone(),
                size,
                etag: head.text(header::ETAG).unwrap_or_default().to_owned(),
                modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
                storage_class: head.text("x-amz-storage-class").unwrap_or(class::STANDARD).to_owned(),
            })));
        }
        Ok(None) => {}
        Err(error) if is_refusal(&error) => return nothing(&error),
        Err(error) => return Err(error),
    }
    let key = if is_folder { target.key.clone() } else { format!("{}/", target.key) };
    match client.first_under(&Prefix { bucket: target.bucket.clone(), key: key.clone() }).await {
        Ok(Some(_)) => Ok(client.list(&target.bucket, &key).map_ok(Found::Object).boxed()),
        Err(error) if !is_refusal(&error) => Err(error),
        Err(error) if is_folder => nothing(&error),
        _ => nothing(&format!("there is no such object or folder{}", pattern_note(&target.key))),
    }
}

/// To follow the word that nothing has this name.
pub fn pattern_note(key: &str) -> &'static str {
    if key.contains(['*', '?', '[', '{']) { "; nearside expands no wildcards or braces" } else { "" }
}

//! Makes a cache of millions of objects from one that a node has stored, as filling it over HTTP would take too long.
//!
//! The format is nearside's (`src/cache` and `src/disk/trailer.rs`). The benchmark reads copies back through a node,
//! which shows whether the two still agree.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use crc_fast::crc32_iscsi as checksum;
use sha2::{Digest, Sha256};

const INDEX_HEAD: &[u8] = b"NEARSEGM\0\0\0\x01";
const SEGMENT_BYTES: usize = 32 << 20;
/// Larger entries have another alignment, and segments of their own.
const SMALL_BYTES: usize = 32 << 10;
const ALIGNMENT: usize = 8;
const OBJECT_BYTES: usize = 16;
const ID_BYTES: usize = 36;
/// A line without its name: checksum, name's length, offset, data's length and id.
const LINE_BYTES: usize = 4 + 1 + 4 + 4 + ID_BYTES;
/// After the data of a small entry come one checksum, the id and this.
const FOOTER_BYTES: usize = 28;

/// A block or a record.
struct Entry {
    id: [u8; ID_BYTES],
    data_len: usize,
    /// The data and its trailer.
    stored: Vec<u8>,
}

struct Template<'a> {
    origin: &'a str,
    bucket: &'a str,
    /// The key without its zeroes.
    stem: &'a str,
    digits: usize,
    entries: Vec<Entry>,
}

pub fn run(folder: &Path, origin: &str, name: &str, count: usize) -> Result<()> {
    let (bucket, key) = name.split_once('/').context("the object must be named as BUCKET/KEY")?;
    let stem = key.trim_end_matches('0');
    let digits = key.len() - stem.len();
    ensure!(count.saturating_sub(1).to_string().len() <= digits, "{key} ends in too few zeroes for {count} objects");

    let segments = segments_in(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let entries = entries_named(name, folder, &segments)?;
    ensure!(entries.len() == 2, "the cache holds {} entries of {name}, not a block and a record", entries.len());
    let object = object_id(origin, bucket, key);
    ensure!(entries.iter().all(|entry| entry.id.starts_with(&object)), "{name} was not cached from {origin}");

    let per_segment =
        SEGMENT_BYTES / entries.iter().map(|it| it.stored.len().next_multiple_of(ALIGNMENT)).sum::<usize>();
    let first_id = segments.last().and_then(|last| last.checked_add(1)).context("no segment id is left")?;
    let template = Template { origin, bucket, stem, digits, entries };
    let threads = thread::available_parallelism()?.get();
    let write_share = |thread| -> Result<()> {
        let (mut data, mut index) = (Vec::new(), Vec::new());
        for (id, first) in (first_id..).zip((1..count).step_by(per_segment)).skip(thread).step_by(threads) {
            template.encode(first..count.min(first + per_segment), &mut data, &mut index);
            for (extension, bytes) in [("data", &data), ("index", &index)] {
                let path = file_of(folder, id, extension);
                fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let writers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || write_share(thread))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

impl Template<'_> {
    /// Replaces `data` and `index` with a segment of these copies.
    fn encode(&self, numbers: Range<usize>, data: &mut Vec<u8>, index: &mut Vec<u8>) {
        data.clear();
        index.clear();
        index.extend_from_slice(INDEX_HEAD);
        for number in numbers {
            let name = format!("{}/{}{number:0digits$}", self.bucket, self.stem, digits = self.digits);
            let object = object_id(self.origin, self.bucket, &name[self.bucket.len() + 1..]);
            for entry in &self.entries {
                let offset = data.len().next_multiple_of(ALIGNMENT);
                data.resize(offset, 0);
                data.extend_from_slice(&entry.stored);
                let trailer = &mut data[offset + entry.data_len..];
                let (covered, sum) = trailer.split_at_mut(trailer.len() - 4);
                covered[4..4 + OBJECT_BYTES].copy_from_slice(&object);
                sum.copy_from_slice(&checksum(covered).to_le_bytes());

                let line = index.len();
                index.extend_from_slice(&[0, 0, 0, 0, name.len() as u8]);
                index.extend_from_slice(&(offset as u32).to_be_bytes());
                index.extend_from_slice(&(entry.data_len as u32).to_be_bytes());
                index.extend_from_slice(&object);
                index.extend_from_slice(&entry.id[OBJECT_BYTES..]);
                index.extend_from_slice(name.as_bytes());
                let (sum, rest) = index[line..].split_at_mut(4);
                sum.copy_from_slice(&checksum(rest).to_be_bytes());
            }
        }
    }
}

/// As `ObjectId::new`, with no version id.
fn object_id(origin: &str, bucket: &str, key: &str) -> [u8; OBJECT_BYTES] {
    let mut hash = Sha256::new();
    for part in [origin, bucket, key, ""] {
        hash.update((part.len() as u32).to_le_bytes());
        hash.update(part);
    }
    let hash = hash.finalize();
    std::array::from_fn(|at| hash[at])
}

fn file_of(folder: &Path, id: u64, extension: &str) -> PathBuf {
    folder.join(format!("{id:016x}.{extension}"))
}

/// Their ids, in order.
fn segments_in(folder: &Path) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    for file in fs::read_dir(folder)? {
        let name = file?.file_name();
        ids.extend(name.to_str().and_then(|name| u64::from_str_radix(name.strip_suffix(".index")?, 16).ok()));
    }
    ids.sort_unstable();
    Ok(ids)
}

/// The latest live entry in each of the object's slots.
fn entries_named(name: &str, folder: &Path, segments: &[u64]) -> Result<Vec<Entry>> {
    let mut by_slot = BTreeMap::new();
    for &segment in segments {
        let read = |extension| {
            let path = file_of(folder, segment, extension);
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (index, data) = (read("index")?, read("data")?);
        let mut rest = index.strip_prefix(INDEX_HEAD).context("an index file is not of version 1")?;
        while let Some(line) = rest.get(4).and_then(|&name_len| rest.split_off(..LINE_BYTES + usize::from(name_len))) {
            let number = |at: usize| u32::from_be_bytes(std::array::from_fn(|byte| line[at + byte]));
            let id: [u8; ID_BYTES] = std::array::from_fn(|byte| line[LINE_BYTES - ID_BYTES + byte]);
            if id == [0; ID_BYTES] || &line[LINE_BYTES..] != name.as_bytes() {
                continue;
            }
            ensure!(number(0) == checksum(&line[4..]), "a line of {name} fails its checksum");
            let (offset, data_len) = (number(5) as usize, number(9) as usize);
            ensure!((1..=SMALL_BYTES).contains(&data_len), "{name} must have from 1 to {SMALL_BYTES} bytes");
            let stored = data.get(offset..offset + data_len + 4 + ID_BYTES + FOOTER_BYTES);
            let stored = stored.filter(|stored| stored[data_len + 4..].starts_with(&id));
            let stored = stored.with_context(|| format!("an entry of {name} is not where its line says"))?.to_vec();
            by_slot.insert(number(LINE_BYTES - ID_BYTES + OBJECT_BYTES), Entry { id, data_len, stored });
        }
    }
    Ok(by_slot.into_values().collect())
}

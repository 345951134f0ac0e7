//! What lies in a cache folder, read from outside.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nearside::internals::cache::segments::format;

/// A block's file, or an entry of a segment.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub file: PathBuf,
    pub extent: Range<u64>,
    pub is_record: bool,
}

impl Stored {
    pub fn begins_with(&self, bytes: &[u8]) -> bool {
        let mut found = vec![0; bytes.len()];
        fs::File::open(&self.file).and_then(|file| file.read_exact_at(&mut found, self.extent.start)).is_ok()
            && found == bytes
    }

    pub fn flip(&self, at: usize) -> Result<()> {
        let (file, at, mut byte) =
            (fs::File::options().read(true).write(true).open(&self.file)?, self.extent.start + at as u64, [0]);
        file.read_exact_at(&mut byte, at)?;
        Ok(file.write_all_at(&[!byte[0]], at)?)
    }
}

pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// A dead entry counts until its bytes are gone. One that is being moved counts once.
pub fn stored_in(cache: &Path) -> Vec<Stored> {
    let list = || {
        let mut names = files_under(&cache.join("segments"));
        names.sort();
        names
    };
    let (names, mut seen, mut found) = (list(), HashSet::new(), Vec::new());
    for file in files_under(&cache.join("blocks")) {
        found.extend(file.metadata().map(|it| Stored { extent: 0..it.len(), file, is_record: false }));
    }
    for index in names.iter().filter(|name| name.extension().is_some_and(|it| it == "index")) {
        let Ok(bytes) = fs::read(index) else { continue };
        for (_, line) in format::lines(&bytes).flatten() {
            if line.block.map_or(!line.is_small(), |block| seen.insert(block)) {
                let is_record = line.block.is_some_and(|block| block.range().start > 0);
                found.push(Stored { file: index.with_extension("data"), extent: line.extent(), is_record });
            }
        }
    }
    if list() == names { found } else { stored_in(cache) }
}

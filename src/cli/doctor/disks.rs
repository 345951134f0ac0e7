//! Each folder: whether it can be written, its space, and its speed.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::cli::doctor::finding::{Check, Finding};
use crate::config::{Config, Size, Stage};
use crate::disk::folder::is_in_memory;

const TIMEOUT: Duration = Duration::from_secs(20);
const PIECE_BYTES: usize = 4 << 20;
const MAX_PIECES: u64 = 16;
/// Below a hard disk's speed, the cache is unlikely to beat the network.
const SLOW_BYTES_PER_SECOND: f64 = 100e6;

struct Folder {
    check: Check,
    path: PathBuf,
    /// How much nearside may put there, the key that says so, and the subfolder that shows that it has begun to.
    cap: Option<(u64, &'static str, &'static str)>,
    must_last: bool,
}

pub async fn check(config: &Config, measures: bool) -> Vec<Finding> {
    let share = config.cache.size.0 / config.cache.dirs.len().max(1) as u64;
    let stages = config.rules.iter().any(|rule| rule.stage == Some(Stage::Disk));
    let folder = |kind, path: &PathBuf, cap, must_last| Folder {
        check: Check::of(kind, path.display()),
        path: path.clone(),
        cap,
        must_last,
    };
    let caches = config.cache.dirs.iter().map(|dir| folder("cache", dir, Some((share, "cache.size", "blocks")), false));
    let stage_cap = stages.then_some((config.staging.size.0, "staging.size", "stage"));
    let (mut findings, mut measured) = (Vec::new(), HashSet::new());
    // One at a time, as disks may share a bus.
    for folder in caches.chain([folder("state", &config.state_dir, stage_cap, stages)]) {
        let hung = folder.check.fail(format!("the disk is silent for {TIMEOUT:?}"), "Look for its errors in `dmesg`.");
        let mut devices = std::mem::take(&mut measured);
        let look = move || (folder.look(|device| measures && devices.insert(device)), devices);
        match tokio::time::timeout(TIMEOUT, tokio::task::spawn_blocking(look)).await {
            Ok(Ok((found, devices))) => {
                findings.extend(found);
                measured = devices;
            }
            _ => findings.push(hung),
        }
    }
    findings
}

impl Folder {
    fn look(&self, should_measure: impl FnOnce(u64) -> bool) -> Vec<Finding> {
        self.try_look(should_measure).unwrap_or_else(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "Free some space on its disk.".to_owned(),
                io::ErrorKind::ReadOnlyFilesystem => {
                    "Mount it for writing; under systemd, also name it in ReadWritePaths=.".to_owned()
                }
                _ => {
                    let (user, path) = (rustix::process::geteuid().as_raw(), self.path.display());
                    format!("Make it a folder of this user's, as with `install -d -o {user} {path}`, or name another.")
                }
            };
            vec![self.check.fail(format!("cannot write to it: {error}"), fix)]
        })
    }

    fn try_look(&self, should_measure: impl FnOnce(u64) -> bool) -> io::Result<Vec<Finding>> {
        // The node makes the folder, so until then the nearest one that exists must take a file.
        let mut file = tempfile::tempfile_in(nearest_existing(&self.path))?;
        file.write_all(b"nearside")?;
        let space = rustix::fs::fstatvfs(&file)?;
        let (free, total) = (space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize);
        let found = format!("writable, with {} free of {}", Size(free), Size(total));
        let mut findings = vec![match self.cap {
            Some((cap, key, used)) if cap > total || (cap > free && !self.path.join(used).exists()) => self.check.warn(
                format!("{found}, but {key} allows {} here", Size(cap)),
                format!("Lower {key}, or use a larger disk."),
            ),
            _ if free < total / 100 => self.check.warn(found, "Free some space on its disk."),
            _ => self.check.ok(found),
        }];
        if self.must_last && is_in_memory(nearest_existing(&self.path.join("stage"))) {
            let found = "its stage is in memory, where a reboot would lose staged writes, so writes go through";
            findings.push(self.check.fail(found, "Put state_dir on a disk."));
        }
        let pieces = MAX_PIECES.min(free / 4 / PIECE_BYTES as u64);
        if self.cap.is_some() && pieces > 0 && should_measure(file.metadata()?.dev()) {
            let (check, [writes, reads]) = (Check::of("disk", self.path.display()), measure(&file, pieces)?);
            let found = format!("writes {:.0} MB/s and reads {:.0} MB/s, in one stream", writes / 1e6, reads / 1e6);
            findings.push(match writes.min(reads) < SLOW_BYTES_PER_SECOND {
                true => check.warn(found, "Use a local NVMe disk, or find what else keeps this one busy."),
                false => check.ok(found),
            });
        }
        Ok(findings)
    }
}

fn nearest_existing(path: &Path) -> &Path {
    let is_missing = |path: &Path| path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    path.ancestors().find(|path| !is_missing(path)).unwrap_or(Path::new("."))
}

/// Bytes a second, written with a sync and read back without the page cache.
fn measure(file: &File, pieces: u64) -> io::Result<[f64; 2]> {
    let mut piece = vec![0; PIECE_BYTES];
    // Zeros would flatter a disk that compresses.
    fastrand::Rng::new().fill(&mut piece);
    let offsets = || (0..pieces).map(|index| index * PIECE_BYTES as u64);
    let speed = |began: Instant| (pieces * PIECE_BYTES as u64) as f64 / began.elapsed().as_secs_f64();
    let began = Instant::now();
    offsets().try_for_each(|offset| file.write_all_at(&piece, offset))?;
    file.sync_data()?;
    let writes = speed(began);
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let began = Instant::now();
    offsets().try_for_each(|offset| file.read_exact_at(&mut piece, offset))?;
    Ok([writes, speed(began)])
}

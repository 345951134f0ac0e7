//! The folder that `get` fills. No link within it is followed, and a file gets its name only when it is whole.
//!
//! These calls block.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crc_fast::CrcAlgorithm;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// Nothing is synced, so a file written this shortly before the host started may have lost its data to a power cut.
const UNSYNCED_SECONDS: u64 = 600;
/// In Unix seconds.
static BOOTED: LazyLock<Option<u64>> = LazyLock::new(|| {
    std::fs::read_to_string("/proc/stat").ok()?.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok())
});

/// A file's time of modification: the object's, with nanoseconds that stand for its ETag. The Python package agrees.
#[derive(Clone, Copy)]
pub struct Stamp(Duration);

impl Stamp {
    pub fn new(modified: SystemTime, etag: &str) -> Self {
        let seconds = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let hash = crc_fast::checksum(CrcAlgorithm::Crc32IsoHdlc, etag.trim_matches('"').as_bytes());
        Self(Duration::new(seconds, (hash % 1_000_000_000) as u32))
    }
}

pub struct Folder(OwnedFd);

/// Dropping it leaves nothing behind.
pub struct Draft {
    pub file: File,
    folder: OwnedFd,
    name: String,
    temporary: String,
    has_temporary: bool,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        Ok(Self(fs::open(path, FOLDER, Mode::empty())?))
    }

    /// `None` if the file is there with this size and stamp. `name` must have passed `local_name::faults`.
    pub fn begin(&self, name: &str, size: u64, Stamp(stamp): Stamp) -> io::Result<Option<Draft>> {
        let (above, name) = name.rsplit_once('/').unwrap_or(("", name));
        let folder = above.split_terminator('/').try_fold(self.0.try_clone()?, enter)?;
        if let Ok(found) = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
            && FileType::from_raw_mode(found.st_mode) == FileType::RegularFile
            && found.st_size as u64 == size
            && Duration::new(found.st_mtime as u64, found.st_mtime_nsec as _) == stamp
            && !BOOTED.is_some_and(|at| (at.saturating_sub(UNSYNCED_SECONDS)..at).contains(&(found.st_ctime as u64)))
        {
            return Ok(None);
        }
        let temporary = format!(".nearside-{:016x}", fastrand::u64(..));
        let create = |path: &str, how| fs::openat(&folder, path, how | OFlags::WRONLY | OFlags::CLOEXEC, 0o666.into());
        // A file without a name goes away even if this process is killed, but not every file system has them.
        let (file, has_temporary) = match create(".", OFlags::TMPFILE) {
            Ok(file) => (file, false),
            Err(_) => (create(&temporary, OFlags::CREATE | OFlags::EXCL)?, true),
        };
        Ok(Some(Draft { file: file.into(), folder, name: name.to_owned(), temporary, has_temporary }))
    }
}

fn enter(folder: OwnedFd, name: &str) -> io::Result<OwnedFd> {
    match fs::mkdirat(&folder, name, 0o777.into()) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    fs::openat(&folder, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()).map_err(|error| match error {
        Errno::NOTDIR | Errno::LOOP => io::Error::other(format!("{name:?} is a link or a file, and not a folder")),
        other => other.into(),
    })
}

impl Draft {
    pub fn publish(mut self, size: u64, Stamp(stamp): Stamp) -> io::Result<()> {
        // An earlier try may have met a longer version.
        if self.file.metadata()?.len() != size {
            self.file.set_len(size)?;
        }
        self.file.set_modified(UNIX_EPOCH + stamp)?;
        if !self.has_temporary {
            let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            fs::linkat(fs::CWD, unnamed, &self.folder, &self.temporary, AtFlags::SYMLINK_FOLLOW)?;
            self.has_temporary = true;
        }
        fs::renameat(&self.folder, &self.temporary, &self.folder, &self.name)?;
        self.has_temporary = false;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.has_temporary {
            let _ = fs::unlinkat(&self.folder, &self.temporary, AtFlags::empty());
        }
    }
}

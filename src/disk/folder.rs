//! Taking a folder for this process, and small files that must survive a crash. These calls block.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Creates the folder and its parents, for this user alone.
pub fn create(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Keeps other processes out of a folder for as long as it lives. The kernel lets go when the process dies.
pub struct Lock(File);

impl Lock {
    /// Whether the folder that was locked has been deleted.
    pub fn is_void(&self) -> bool {
        self.0.metadata().is_ok_and(|folder| folder.nlink() == 0)
    }
}

/// `role` is the folder's name in errors.
pub fn lock(path: &Path, role: &str) -> anyhow::Result<Lock> {
    let unwritable = || format!("cannot write to the {role} {}", path.display());
    create(path).with_context(unwritable)?;
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).with_context(unwritable)?;
    // The folder's own descriptor needs no space, so a full disk does not stop the start.
    let file = File::open(path).with_context(unwritable)?;
    match file.try_lock() {
        Ok(()) => Ok(Lock(file)),
        Err(TryLockError::WouldBlock) => {
            anyhow::bail!("the {role} {} is in use by another nearside, or is named twice", path.display())
        }
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock the {role} {}", path.display()))
        }
    }
}

/// Whether a process has taken this folder.
pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Whether the folder is on tmpfs or ramfs, where a sync does nothing.
pub fn is_in_memory(path: &Path) -> bool {
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    rustix::fs::statfs(path)
        .is_ok_and(|system| [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(system.f_type as u32)))
}

/// The place for temporary files that may hold a stage. Many systems keep `/tmp` in memory.
pub fn temporary_on_disk() -> PathBuf {
    Some(std::env::temp_dir()).filter(|usual| !is_in_memory(usual)).unwrap_or_else(|| "/var/tmp".into())
}

/// Replaces `path` with `bytes`, mode 0600. After a crash it holds the old bytes or the new.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// `DIR/read-only`, if the folder is mounted there once more, and read-only.
pub fn read_only_view(dir: &Path) -> Option<PathBuf> {
    let (view, id) = (dir.join("read-only"), |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok());
    let is_read_only = rustix::fs::statvfs(&view).ok()?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
    (is_read_only && id(&view)? == id(dir)?).then_some(view)
}

//! One disk's asynchronous calls, each with a deadline, on io_uring or on threads.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, oneshot};

use crate::config::Io;
use crate::disk::health::Health;
use crate::disk::pool::Pool;
use crate::disk::ring::{Action, DEPTH, Job, Ring};
use crate::telemetry::metrics;
use crate::{descriptors, faults};

pub const SCRATCH_BYTES: usize = 512 << 10;
const SCRATCH_BUFFERS: usize = 64;
/// Linux takes no more vectors in one call.
const MAX_WRITE_PIECES: usize = 1024;

pub enum Engine {
    Uring,
    /// With the reason, if io_uring was tried first.
    Threads(Option<io::Error>),
}

impl Engine {
    pub fn choose(wanted: Io) -> anyhow::Result<Self> {
        match (wanted != Io::Threads).then(Ring::probe) {
            Some(Ok(())) => Ok(Self::Uring),
            Some(Err(error)) if wanted == Io::Uring => {
                anyhow::bail!("cache.io is \"uring\", but io_uring is not available here: {error}")
            }
            probed => Ok(Self::Threads(probed.and_then(Result::err))),
        }
    }

    /// Says in the log and in a metric which one is in use.
    pub fn announce(&self) {
        match self {
            Self::Uring => {
                tracing::info!("disk I/O uses io_uring, with unregistered buffers, which need no locked memory")
            }
            Self::Threads(None) => tracing::info!("disk I/O uses threads"),
            Self::Threads(Some(error)) => tracing::warn!(%error, "io_uring is not available; falling back to threads"),
        }
        metrics::IO_ENGINE.with_label_values(&[if matches!(self, Self::Uring) { "uring" } else { "threads" }]).set(1);
    }
}

pub struct Disk {
    ring: Option<Ring>,
    pool: Pool,
    slots: Arc<Semaphore>,
    deadline: Duration,
    health: Health,
    scratch: Mutex<Vec<Vec<u8>>>,
    scratch_slots: Semaphore,
}

impl Disk {
    pub fn start(dir: &Path, engine: &Engine, deadline: Duration) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            ring: matches!(engine, Engine::Uring).then(Ring::start).transpose()?,
            pool: Pool::start()?,
            slots: Arc::new(Semaphore::new(DEPTH)),
            deadline,
            health: Health::new(dir.display().to_string()),
            scratch: Mutex::default(),
            scratch_slots: Semaphore::new(SCRATCH_BUFFERS),
        }))
    }

    /// False for a while after the disk missed a deadline or gave many errors.
    pub fn is_healthy(&self) -> bool {
        self.health.is_healthy()
    }

    /// Runs a call that may block, such as open, rename or unlink.
    pub async fn run<T: Send + 'static>(&self, call: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
        self.within_deadline(|slot, reply| {
            self.pool.submit(Box::new(move || {
                let _ = reply.send(call());
                drop(slot);
            }));
        })
        .await
    }

    /// A new file with mode 0600. If the caller has given up by then it is removed, as its clean-up may have come first.
    pub async fn create(&self, path: PathBuf) -> io::Result<File> {
        self.within_deadline(|slot, reply| {
            self.pool.submit(Box::new(move || {
                let created = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
                if let Err(Ok(_)) = reply.send(created) {
                    let _ = std::fs::remove_file(path);
                }
                drop(slot);
            }));
        })
        .await
    }

    /// Starts a call whose failure would only leave something behind.
    pub fn in_background(&self, call: impl FnOnce() + Send + 'static) {
        self.pool.submit(Box::new(call));
    }

    /// The same, and waits for it until the deadline.
    pub async fn clean_up(&self, call: impl FnOnce() + Send + 'static) {
        let (done, ended) = oneshot::channel::<()>();
        self.in_background(move || {
            call();
            drop(done);
        });
        let _ = tokio::time::timeout(self.deadline, ended).await;
    }

    /// Fills the first `len` bytes of `buffer` from `offset`.
    pub async fn read(&self, file: &Arc<File>, offset: u64, buffer: Vec<u8>, len: usize) -> io::Result<Vec<u8>> {
        self.read_holding(file, offset, buffer, len, ()).await
    }

    /// The same, and keeps `held` until the kernel is done, also if the caller gives up before.
    pub(super) async fn read_holding(
        &self,
        file: &Arc<File>,
        offset: u64,
        mut buffer: Vec<u8>,
        len: usize,
        held: impl Clone + Send + 'static,
    ) -> io::Result<Vec<u8>> {
        let mut filled = 0;
        while filled < len {
            let action = Action::Read { buffer, into: filled..len };
            match self.act(file, offset + filled as u64, action, held.clone()).await? {
                (count @ 1.., Action::Read { buffer: returned, .. }) => (buffer, filled) = (returned, filled + count),
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
        Ok(buffer)
    }

    pub async fn write(&self, file: &Arc<File>, mut offset: u64, mut pieces: Vec<Bytes>) -> io::Result<()> {
        if faults::is_on("disk_full") {
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        pieces.retain(|piece| !piece.is_empty());
        while !pieces.is_empty() {
            let batch = pieces.iter().take(MAX_WRITE_PIECES).cloned().collect();
            let (mut count, _) = self.act(file, offset, Action::Write(batch), ()).await?;
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += count as u64;
            pieces.retain_mut(|piece| {
                let written = count.min(piece.len());
                piece.advance(written);
                count -= written;
                !piece.is_empty()
            });
        }
        Ok(())
    }

    pub async fn sync(&self, file: &Arc<File>) -> io::Result<()> {
        self.act(file, 0, Action::Sync, ()).await.map(drop)
    }

    /// A buffer of `SCRATCH_BYTES`, of which each disk lends a fixed number.
    pub(super) async fn borrow_scratch(&self) -> io::Result<(Vec<u8>, SemaphorePermit<'_>)> {
        let slot = self.scratch_slots.acquire().await.map_err(io::Error::other)?;
        if !self.is_healthy() {
            return Err(io::Error::other("the disk is set aside"));
        }
        Ok((self.scratch.lock().pop().unwrap_or_else(|| vec![0; SCRATCH_BYTES]), slot))
    }

    pub(super) fn return_scratch(&self, buffer: Vec<u8>) {
        self.scratch.lock().push(buffer);
    }

    async fn act(
        &self,
        file: &Arc<File>,
        offset: u64,
        action: Action,
        held: impl Send + 'static,
    ) -> io::Result<(usize, Action)> {
        self.within_deadline(|slot, reply| {
            let done = Box::new(move |result: io::Result<usize>, action| {
                drop((slot, held));
                let _ = reply.send(result.map(|count| (count, action)));
            });
            let job = Job { file: file.clone(), offset, action, done };
            match &self.ring {
                Some(ring) => ring.submit(job),
                None => self.pool.submit(Box::new(move || job.run_blocking())),
            }
        })
        .await
    }

    /// A call keeps its slot until it really ends, so a hung disk gathers no more than `DEPTH` of them.
    async fn within_deadline<T>(
        &self,
        start: impl FnOnce(OwnedSemaphorePermit, oneshot::Sender<io::Result<T>>),
    ) -> io::Result<T> {
        let call = async {
            injected_fault().await?;
            let (reply, replied) = oneshot::channel();
            start(self.slots.clone().acquire_owned().await.map_err(io::Error::other)?, reply);
            replied.await.map_err(|_| io::Error::other("the disk's queue is full"))?
        };
        let deadline = faults::duration_or("disk_deadline_ms", self.deadline);
        let late = |_| Err(io::Error::new(io::ErrorKind::TimedOut, format!("the disk was silent for {deadline:?}")));
        let result = tokio::time::timeout(deadline, call).await.unwrap_or_else(late);
        if let Err(error) = &result
            && !descriptors::note_if_short(error)
            && (error.kind() == io::ErrorKind::TimedOut
                || matches!(error.raw_os_error(), Some(libc::EIO | libc::EROFS)))
        {
            self.health.note_error(error);
        }
        result
    }
}

async fn injected_fault() -> io::Result<()> {
    if faults::is_on("disk_hang") {
        std::future::pending::<()>().await;
    }
    match faults::value("disk_eio_percent") {
        percent @ 1.. if fastrand::u64(..100) < percent => Err(io::Error::from_raw_os_error(libc::EIO)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures_util::FutureExt;

    use super::*;
    use crate::disk::pool::THREADS;

    #[tokio::test]
    async fn a_file_that_is_created_after_its_caller_has_gone_does_not_stay() {
        let dir = tempfile::tempdir().unwrap();
        let disk = Disk::start(dir.path(), &Engine::Threads(None), Duration::from_secs(60)).unwrap();
        let all_threads = Arc::new(Barrier::new(THREADS + 1));
        let occupy_threads = || {
            for barrier in std::iter::repeat_n(all_threads.clone(), THREADS) {
                disk.in_background(move || _ = barrier.wait());
            }
        };
        occupy_threads();
        assert!(disk.create(dir.path().join("late")).now_or_never().is_none());
        all_threads.wait();
        occupy_threads();
        all_threads.wait();
        disk.create(dir.path().join("wanted")).await.unwrap();
        assert_eq!(["late", "wanted"].map(|name| dir.path().join(name).exists()), [false, true]);
    }
}

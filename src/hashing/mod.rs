//! The MD5s of the uploads in flight, hashed side by side in vector lanes on threads of their own.
//!
//! Each block of a message depends on the one before, so vectors can only speed up several messages together.

mod kernel;
mod schedule;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};

use kernel::{BLOCK_BYTES, Kernel};
use schedule::{Id, Schedule};

const MAX_THREADS: usize = 8;

struct Shared {
    schedule: Mutex<Schedule>,
    has_work: Condvar,
    is_stopped: AtomicBool,
}

pub struct Md5Pool(Arc<Shared>);

impl Md5Pool {
    /// Leaves half of the cores to the threads that serve connections.
    pub fn start() -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self::with(Kernel::detect(), (cores / 2).clamp(1, MAX_THREADS))
    }

    fn with(kernel: Kernel, threads: usize) -> io::Result<Self> {
        let schedule = Mutex::new(Schedule::new(kernel.min_lanes()));
        let pool = Self(Arc::new(Shared { schedule, has_work: Condvar::new(), is_stopped: false.into() }));
        for _ in 0..threads {
            let shared = pool.0.clone();
            std::thread::Builder::new().name("md5".into()).spawn(move || shared.work(kernel))?;
        }
        Ok(pool)
    }

    pub fn hasher(&self) -> Md5<'_> {
        Md5 { pool: &self.0, id: self.0.schedule.lock().open(), len: 0, tail: Vec::new(), is_ended: false }
    }
}

impl Drop for Md5Pool {
    fn drop(&mut self) {
        let _locked = self.0.schedule.lock();
        self.0.is_stopped.store(true, SeqCst);
        self.0.has_work.notify_all();
    }
}

impl Shared {
    fn work(&self, kernel: Kernel) {
        let (mut schedule, mut wakers) = (self.schedule.lock(), Vec::<Waker>::new());
        while !self.is_stopped.load(SeqCst) {
            let mut lanes = schedule.begin_round(Instant::now());
            if lanes.is_none() && wakers.is_empty() {
                self.has_work.wait(&mut schedule);
                continue;
            }
            self.offer(&schedule);
            MutexGuard::unlocked(&mut schedule, || {
                wakers.drain(..).for_each(|waker| waker.wake());
                if let Some(lanes) = &mut lanes {
                    let inputs = lanes.iter_mut().map(|lane| (&mut lane.state, lane.bytes.as_chunks().0));
                    kernel.compress(&mut inputs.collect::<Vec<_>>());
                }
            });
            wakers.extend(lanes.into_iter().flat_map(|lanes| schedule.end_round(&lanes)));
        }
    }

    /// Wakes a thread if a round can begin.
    fn offer(&self, schedule: &Schedule) {
        if schedule.has_work(Instant::now()) {
            self.has_work.notify_one();
        }
    }
}

/// One message. Dropping it frees what it has queued.
pub struct Md5<'a> {
    pool: &'a Shared,
    id: Id,
    len: u64,
    /// The bytes after the last whole block.
    tail: Vec<u8>,
    is_ended: bool,
}

impl Md5<'_> {
    /// Queues the piece without copying it, once the queue has room. A round is as short as its shortest piece, so
    /// pieces should be large.
    pub async fn update(&mut self, mut piece: Bytes) {
        poll_fn(|context| match self.pool.schedule.lock().has_room(self.id, context.waker()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
        self.len += piece.len() as u64;
        if !self.tail.is_empty() {
            self.tail.extend(piece.split_to(piece.len().min(BLOCK_BYTES - self.tail.len())));
            if self.tail.len() == BLOCK_BYTES {
                let block = std::mem::take(&mut self.tail);
                self.push(block.into(), false);
            }
        }
        self.tail.extend(piece.split_off(piece.len() / BLOCK_BYTES * BLOCK_BYTES));
        if !piece.is_empty() {
            self.push(piece, false);
        }
    }

    /// Says that no piece follows, so that the rest is hashed while the caller does other work before `finish`.
    pub fn end(&mut self) {
        if std::mem::replace(&mut self.is_ended, true) {
            return;
        }
        let (mut last, bits) = (std::mem::take(&mut self.tail), (self.len << 3).to_le_bytes());
        last.push(0x80);
        last.resize((last.len() + bits.len()).next_multiple_of(BLOCK_BYTES) - bits.len(), 0);
        last.extend(bits);
        self.push(last.into(), true);
    }

    pub async fn finish(mut self) -> [u8; 16] {
        self.end();
        poll_fn(|context| self.digest(context.waker()).map_or(Poll::Pending, Poll::Ready)).await
    }

    fn digest(&self, waker: &Waker) -> Option<[u8; 16]> {
        let words = self.pool.schedule.lock().final_state(self.id, waker)?.map(u32::to_le_bytes);
        Some(std::array::from_fn(|at| words[at / 4][at % 4]))
    }

    fn push(&self, blocks: Bytes, is_last: bool) {
        let mut schedule = self.pool.schedule.lock();
        schedule.push(self.id, blocks, is_last, Instant::now());
        self.pool.offer(&schedule);
    }
}

impl Drop for Md5<'_> {
    fn drop(&mut self) {
        self.pool.schedule.lock().close(self.id);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use md5::Digest;

    use super::*;

    fn random_bytes(len: usize) -> Bytes {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        bytes.into()
    }

    /// Hashes `message` in random pieces, and sometimes gives up on the way.
    async fn check(pool: &Md5Pool, message: Bytes, seed: u64) {
        let (mut random, mut md5, mut rest) = (fastrand::Rng::with_seed(seed), pool.hasher(), message.clone());
        let given_up_at = if random.u8(..8) == 0 { random.usize(..=message.len()) } else { 0 };
        while !rest.is_empty() {
            if rest.len() < given_up_at {
                return;
            }
            let longest = if random.bool() { 130 } else { message.len() / 3 + 1 };
            md5.update(rest.split_to(random.usize(..=longest).min(rest.len()))).await;
            if random.bool() {
                tokio::task::yield_now().await;
            }
        }
        assert_eq!(md5.finish().await[..], md5::Md5::digest(&message)[..], "seed {seed}, {} bytes", message.len());
    }

    async fn check_all(pool: &Md5Pool, messages: impl Iterator<Item = Bytes>, seed: u64) {
        let checks = messages.zip(seed * 1000..).map(|(message, seed)| check(pool, message, seed));
        tokio::time::timeout(Duration::from_secs(120), join_all(checks)).await.expect("a message is stuck");
    }

    #[tokio::test]
    async fn any_messages_in_any_pieces_get_the_digests_of_the_md5_crate() {
        let data = random_bytes(8192);
        for kernel in Kernel::all() {
            for seed in 0..12 {
                let mut random = fastrand::Rng::with_seed(seed);
                let (pool, count) = (Md5Pool::with(kernel, random.usize(1..4)).unwrap(), random.usize(1..40));
                let messages = (0..count).map(|_| data.slice(random.usize(..4096)..random.usize(4096..8192)));
                check_all(&pool, messages, seed).await;
            }
            // Every length of the padding.
            check_all(&Md5Pool::with(kernel, 2).unwrap(), (0..200).map(|len| data.slice(..len)), 0).await;
        }
    }

    #[tokio::test]
    async fn messages_beyond_the_bounds_all_end_beside_stalled_ones() {
        let (pool, data) = (Md5Pool::with(Kernel::Scalar, 2).unwrap(), random_bytes(2 * schedule::MAX_BACKLOG_BYTES));
        let mut stalled: Vec<_> = (0..20).map(|_| pool.hasher()).collect();
        join_all(stalled.iter_mut().map(|md5| md5.update(data.slice(..100_000)))).await;
        let count = 2 * schedule::MAX_TOTAL_BYTES / data.len();
        check_all(&pool, (0..count).map(|start| data.slice(start..)), 1).await;
    }
}

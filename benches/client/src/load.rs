//! Keeps a request in flight on each connection, and counts. The first wrong reply ends the run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::connection::Connection;
use crate::requests::Requests;

const SILENCE: Duration = Duration::from_secs(60);
/// How late a thread with a silent server notices the end.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const SINK_BYTES: usize = 8 << 20;
/// Waits are counted to 10 µs, and those of a second or more share the last bucket.
const BUCKET_MICROS: u64 = 10;
const BUCKETS: usize = 100_000;

static IS_STOPPED: AtomicBool = AtomicBool::new(false);

pub struct Plan {
    pub port: u16,
    pub threads: usize,
    pub connections: usize,
    pub end: End,
}

pub enum End {
    After(Duration),
    WithStdin,
}

struct Totals {
    requests: u64,
    hits: u64,
    body_bytes: u64,
    elapsed: Duration,
    longest: Duration,
    waits: Vec<u64>,
}

impl Totals {
    fn new() -> Self {
        let zero = Duration::ZERO;
        Self { requests: 0, hits: 0, body_bytes: 0, elapsed: zero, longest: zero, waits: vec![0; BUCKETS] }
    }

    fn count(&mut self, wait: Duration, is_hit: bool) {
        self.requests += 1;
        self.hits += u64::from(is_hit);
        self.longest = self.longest.max(wait);
        self.waits[((wait.as_micros() as u64 / BUCKET_MICROS) as usize).min(BUCKETS - 1)] += 1;
    }

    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.hits += other.hits;
        self.body_bytes += other.body_bytes;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.longest = self.longest.max(other.longest);
        self.waits.iter_mut().zip(&other.waits).for_each(|(sum, count)| *sum += count);
    }

    /// Rounded up.
    fn p99(&self) -> Duration {
        let mut seen = 0;
        let bucket = self.waits[..BUCKETS - 1].iter().position(|count| {
            seen += count;
            100 * seen >= 99 * self.requests
        });
        bucket.map_or(self.longest, |bucket| Duration::from_micros((bucket as u64 + 1) * BUCKET_MICROS))
    }
}

/// Gives the totals as JSON.
pub fn run(plan: &Plan, requests: Requests) -> Result<String> {
    ensure!((1..=plan.connections).contains(&plan.threads), "THREADS must be from 1 to CONNECTIONS");
    let share = |thread| (thread..plan.connections).step_by(plan.threads).map(|_| Connection::open(plan.port));
    let shares = (0..plan.threads).map(|thread| share(thread).collect()).collect::<Result<Vec<Vec<_>>>>()?;
    let length = match plan.end {
        End::After(length) => length,
        End::WithStdin => {
            thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                IS_STOPPED.store(true, Ordering::Relaxed);
            });
            Duration::MAX
        }
    };

    let (requests, began, mut totals) = (Mutex::new(requests), Instant::now(), Totals::new());
    thread::scope(|scope| -> Result<()> {
        let work =
            |share| drive(share, &requests, began, length).inspect_err(|_| IS_STOPPED.store(true, Ordering::Relaxed));
        let threads: Vec<_> = shares.into_iter().map(|share| scope.spawn(move || work(share))).collect();
        for thread in threads {
            totals.add(&thread.join().map_err(|_| anyhow!("a thread panicked"))??);
        }
        Ok(())
    })?;

    let offset = requests.into_inner().unwrap_or_else(PoisonError::into_inner).offset()?;
    let Totals { requests, hits, body_bytes, .. } = totals;
    let [seconds, p99, longest] = [totals.elapsed, totals.p99(), totals.longest].map(|time| time.as_secs_f64());
    Ok(format!(
        "{{\"requests\": {requests}, \"hits\": {hits}, \"body_bytes\": {body_bytes}, \"seconds\": {seconds}, \
         \"p99_s\": {p99}, \"longest_s\": {longest}, \"offset\": {offset}}}"
    ))
}

fn drive(
    mut connections: Vec<Connection>,
    requests: &Mutex<Requests>,
    began: Instant,
    length: Duration,
) -> Result<Totals> {
    let send_next = |connection: &mut Connection| -> Result<bool> {
        let is_left = requests.lock().unwrap_or_else(PoisonError::into_inner).read_next(&mut connection.request)?;
        if is_left {
            connection.send()?;
        }
        Ok(is_left)
    };
    let (poller, mut waiting) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, 0);
    for (number, connection) in connections.iter_mut().enumerate() {
        if send_next(connection)? {
            epoll::add(&poller, &connection.socket, epoll::EventData::new_u64(number as u64), epoll::EventFlags::IN)?;
            waiting += 1;
        }
    }

    let (mut totals, mut sink) = (Totals::new(), vec![0; SINK_BYTES]);
    let (mut events, mut heard_at) = (Vec::with_capacity(connections.len()), began);
    while waiting > 0 && began.elapsed() < length && !IS_STOPPED.load(Ordering::Relaxed) {
        match epoll::wait(&poller, spare_capacity(&mut events), Some(&TICK)) {
            Ok(0) => ensure!(heard_at.elapsed() < SILENCE, "the server sent nothing for {SILENCE:?}"),
            Ok(_) | Err(Errno::INTR) => heard_at = Instant::now(),
            Err(error) => return Err(error).context("cannot wait for replies"),
        }
        for event in events.drain(..) {
            let connection = &mut connections[{ event.data }.u64() as usize];
            if connection.receive(&mut sink).with_context(|| connection.request.first_line())? {
                totals.count(connection.sent_at.elapsed(), connection.is_hit);
                if !send_next(connection)? {
                    epoll::delete(&poller, &connection.socket)?;
                    waiting -= 1;
                }
            }
        }
    }

    totals.elapsed = began.elapsed();
    for connection in &connections {
        totals.body_bytes += connection.body_bytes;
        // Or a request that hangs until the end would not show.
        if connection.is_waiting() {
            totals.longest = totals.longest.max(connection.sent_at.elapsed());
        }
    }
    Ok(totals)
}

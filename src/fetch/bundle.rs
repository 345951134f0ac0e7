//! Sends the small calls that one batch has for a peer as one call, a bundle.
//!
//! Each call keeps its own message and its own answer, so the read that made it goes on as if it had called alone.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{StatusCode, header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::cluster::{Peer, PeerError};
use crate::faults;
use crate::fetch::messages::{DESCRIPTION, Describe, Read};
use crate::s3::batch::FrameReader;
use crate::s3::{HeadersExt, Reply, S3Error, headers, once};
use crate::telemetry::trace;

pub const MAX_CALLS: usize = 256;
/// The requester holds each answer in memory, so a larger one has a call of its own.
pub const MAX_ANSWER_BYTES: usize = 256 << 10;
/// The status of a call that is to be made again, alone.
pub const ALONE: StatusCode = StatusCode::PAYLOAD_TOO_LARGE;
/// How long a call waits for those of reads that are still at the origin.
const MAX_WAIT: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Read(Read),
    Describe(Describe),
}

/// The reply has a frame for each call, in any order.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    pub calls: Vec<Call>,
}

/// The bytes of a refusal are its message.
#[derive(Serialize, Deserialize)]
pub struct AnswerHead {
    pub index: usize,
    pub status: u16,
    pub length: u64,
    pub description: Option<String>,
    pub source: Option<String>,
}

/// Dropping it has the call made alone.
type Answer = oneshot::Sender<Result<Reply, PeerError>>;

struct Queue {
    peer: Arc<Peer>,
    calls: Vec<Call>,
    answers: Vec<Option<Answer>>,
}

#[derive(Default)]
struct State {
    running: usize,
    queued: usize,
    queues: HashMap<SocketAddr, Queue>,
}

#[derive(Default)]
pub struct Bundler(Mutex<State>);

/// Stands for something that may yet make a call. When all of these have made theirs, no call waits any longer.
pub struct Running(Arc<Bundler>);

tokio::task_local! {
    static BUNDLER: Option<Arc<Bundler>>;
}

fn current() -> Option<Arc<Bundler>> {
    BUNDLER.try_with(Option::clone).ok()?
}

/// For work that a read hands to another task.
pub fn carry<F: Future>(work: F) -> impl Future<Output = F::Output> {
    BUNDLER.scope(current(), work)
}

pub async fn read(peer: &Arc<Peer>, read: &Read) -> Result<Reply, PeerError> {
    let is_small = read.wanted.range.end - read.wanted.range.start <= MAX_ANSWER_BYTES as u64;
    if let Some(bundler) = current().filter(|_| is_small)
        && let Ok(answer) = bundler.add(peer, Call::Read(read.clone())).await
    {
        return answer;
    }
    peer.post(route::READ, read, TIMEOUT).await
}

pub async fn describe(peer: &Arc<Peer>, asked: &Describe, timeout: Duration) -> Result<Reply, PeerError> {
    if let Some(bundler) = current().filter(|_| timeout == TIMEOUT)
        && let Ok(answer) = bundler.add(peer, Call::Describe(asked.clone())).await
    {
        return answer;
    }
    peer.post(route::DESCRIBE, asked, timeout).await
}

impl Bundler {
    pub fn enter(self: &Arc<Self>) -> Running {
        self.0.lock().running += 1;
        Running(self.clone())
    }

    /// Runs one read of the batch.
    pub fn scope<F: Future>(self: &Arc<Self>, read: F) -> impl Future<Output = F::Output> + use<F> {
        BUNDLER.scope(Some(self.clone()), read)
    }

    fn add(self: &Arc<Self>, peer: &Arc<Peer>, call: Call) -> oneshot::Receiver<Result<Reply, PeerError>> {
        let (answer, answered) = oneshot::channel();
        let mut state = self.0.lock();
        let new = || Queue { peer: peer.clone(), calls: Vec::new(), answers: Vec::new() };
        let queue = state.queues.entry(peer.address).or_insert_with(new);
        queue.calls.push(call);
        queue.answers.push(Some(answer));
        state.queued += 1;
        if state.queued >= state.running.min(MAX_CALLS) {
            state.send();
        } else if state.queued == 1 {
            let bundler = self.clone();
            tokio::spawn(trace::carry(async move {
                tokio::time::sleep(faults::duration_or("bundle_wait_ms", MAX_WAIT)).await;
                bundler.0.lock().send();
            }));
        }
        answered
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.running -= 1;
        if state.queued >= state.running {
            state.send();
        }
    }
}

impl State {
    fn send(&mut self) {
        self.queued = 0;
        for (_, queue) in self.queues.drain().filter(|(_, queue)| queue.calls.len() > 1) {
            tokio::spawn(trace::carry(queue.send()));
        }
    }
}

impl Queue {
    async fn send(self) {
        let Self { peer, calls, mut answers } = self;
        let failure = match peer.post(route::BUNDLE, &Bundle { calls }, TIMEOUT).await {
            Ok(reply) => hand_out(reply, &mut answers).await.err().map(|error| PeerError::Broken(error.message.into())),
            // An earlier release has no such route.
            Err(PeerError::Refused(..)) => None,
            Err(error) => Some(error),
        };
        if let Some(failure) = failure {
            answers.into_iter().flatten().for_each(|answer| drop(answer.send(Err(failure.clone()))));
        }
    }
}

async fn hand_out(reply: Reply, answers: &mut [Option<Answer>]) -> Result<(), S3Error> {
    let mut frames = FrameReader::new(reply.into_body());
    while let Some(head) = frames.head::<AnswerHead>().await? {
        let bytes = frames.bytes(head.length, MAX_ANSWER_BYTES).await?;
        let awaited = answers.get_mut(head.index).and_then(Option::take).zip(StatusCode::from_u16(head.status).ok());
        let (answer, status) = awaited.ok_or_else(|| S3Error::unavailable("An answer belongs to no call."))?;
        if status.is_success() {
            let mut reply = Reply::new(once(bytes));
            reply.headers_mut().insert(header::CONTENT_LENGTH, head.length.into());
            head.description.iter().for_each(|text| reply.headers_mut().set(DESCRIPTION, text));
            head.source.iter().for_each(|text| reply.headers_mut().set(headers::CACHE_SOURCE, text));
            let _ = answer.send(Ok(reply));
        } else if status != ALONE {
            let _ = answer.send(Err(PeerError::Refused(status, String::from_utf8_lossy(&bytes).into())));
        }
    }
    Ok(())
}

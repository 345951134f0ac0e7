//! The readers, writers and strangers at one node. They check each reply's bytes, and note the rest in the history.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::history::{History, Value};
use crate::support::staging::{MIN_STAGED, PART, is_loss};
use crate::support::*;
use crate::world::{FIXED, IN_BUCKET, THROUGH};

const NUMBER: &str = "x-amz-meta-number";
const FIXED_SIZES: [usize; 6] = [3 * KIB, 30 * KIB, 100 * KIB, 700 * KIB, 3 * MIB, 17 * MIB + 5];
const FIXED_OBJECTS: u64 = 48;
/// Few, so that writers meet.
const SHARED_KEYS: usize = 3;
const TO_RENAME: &str = ".tmp";
const BODY_DEADLINE: Duration = Duration::from_secs(60);

/// A write's number gives its bytes, and its low half is their count.
fn number_for(len: usize, rng: &mut Rng) -> u64 {
    u64::from(rng.u32(..)) << 32 | len as u64
}

fn bytes_of(number: u64) -> Bytes {
    pattern(number, number as u32 as usize)
}

fn fixed(index: u64) -> (String, u64) {
    let size = FIXED_SIZES[index as usize % FIXED_SIZES.len()];
    (format!("{FIXED}{index}"), index << 32 | size as u64)
}

pub fn put_fixed_objects(store: &Store) {
    for (path, number) in (0..FIXED_OBJECTS).map(fixed) {
        let mut object = Object::new(bytes_of(number));
        object.headers.insert(NUMBER, number.into());
        store.put_object(&path, object);
    }
}

pub struct Caller {
    pub node: usize,
    pub client: Client,
    pub round: u64,
    pub prefixes: &'static [&'static str],
    pub history: Arc<Mutex<History>>,
    pub rng: Rng,
}

impl Caller {
    fn prefix(&mut self) -> &'static str {
        self.prefixes[self.rng.usize(..self.prefixes.len())]
    }

    fn shared_key(&mut self, prefix: &str) -> String {
        format!("{prefix}{}/shared-{}", self.round, self.rng.usize(..SHARED_KEYS))
    }

    fn written_key(&mut self) -> String {
        let (prefix, paths) = (self.prefix(), self.history.lock().paths());
        self.rng.choice(paths).filter(|_| self.rng.bool()).unwrap_or_else(|| self.shared_key(prefix))
    }

    /// A third of the writes are to keys of their own, where no later write can hide a loss.
    pub async fn write(&mut self) {
        let late = self.history.lock().late_moves.pop();
        // A rename must know what it copies.
        if let Some(path) = late.filter(|path| !path.ends_with(TO_RENAME)) {
            return self.overtake(&path).await;
        }
        let (prefix, choice) = (self.prefix(), self.rng.u8(..60));
        let is_shared = choice >= 20;
        let own = format!("{prefix}{}/own-{:08x}", self.round, self.rng.u32(..));
        let is_renamed = (1..6).contains(&choice);
        let path = if is_shared { self.shared_key(prefix) } else { own + if is_renamed { TO_RENAME } else { "" } };
        let len = match choice {
            0 => PART + self.rng.usize(1..100 * KIB),
            20..24 => self.rng.usize(1..MIN_STAGED),
            _ => self.rng.usize(MIN_STAGED..100 * KIB),
        };
        let value = (choice < 52).then(|| number_for(len, &mut self.rng));
        let last_call = match value {
            None if self.rng.bool() => self.client.delete(&path),
            None => delete_objects(&self.client, "data", &[&path["data/".len()..]]),
            Some(number) if choice % 4 == 0 => match self.upload(&path, number).await {
                Ok(upload) => upload.complete(),
                Err(_) => return,
            },
            Some(number) => self.client.put(&path, bytes_of(number)).header(NUMBER, number),
        };
        let began = Instant::now();
        let was_acknowledged = self.change(&path, value, last_call).await;
        if prefix == IN_BUCKET && value.is_some() && choice % 4 != 0 {
            self.history.lock().put_ended(self.node, began, &path, was_acknowledged);
        }
        if was_acknowledged && is_renamed {
            let renamed = format!("{path}-renamed");
            if self.change(&renamed, value, copy(&self.client, &path, &renamed)).await {
                self.history.lock().count("renames");
                self.change(&path, None, self.client.delete(&path)).await;
            }
        }
    }

    /// Deletes the key, or writes too little to be staged.
    async fn overtake(&mut self, path: &str) {
        let number = number_for(self.rng.usize(1..MIN_STAGED), &mut self.rng);
        let (value, call) = match self.rng.bool() {
            true => (Some(number), self.client.put(path, bytes_of(number)).header(NUMBER, number)),
            false => (None, self.client.delete(path)),
        };
        if self.change(path, value, call).await {
            self.history.lock().count("late moves overtaken");
        }
    }

    /// Says whether it was acknowledged.
    async fn change(&self, path: &str, value: Value, call: Request) -> bool {
        // A change that no node has heard of is not in doubt.
        let (Ok(mut connection), Ok(request)) = (self.client.connect().await, call.build()) else { return false };
        let began = Instant::now();
        let reply = connection.send(request).await;
        let mut history = self.history.lock();
        if reply.as_ref().is_ok_and(|reply| reply.status == 403) {
            history.wrong(format!("a wrong answer: a change of {path} at node {} gave 403", self.node));
        }
        let was_acknowledged = reply.and_then(Reply::ok).is_ok_and(|reply| reply.elements("Code").is_empty());
        history.changed(path, value, began, was_acknowledged);
        was_acknowledged
    }

    async fn upload(&self, path: &str, number: u64) -> Result<Upload> {
        let mut upload = Upload::with_headers(&self.client, path, &[(NUMBER, &number.to_string())]).await?;
        let data = bytes_of(number);
        for (part, index) in data.chunks(PART).zip(1..) {
            upload.add(index, data.slice_ref(part)).await?;
        }
        Ok(upload)
    }

    pub async fn read(&mut self) {
        if self.rng.bool() {
            let (path, range) = (self.written_key(), self.rng.bool().then(|| 0..self.rng.usize(1..50 * KIB)));
            return drop(self.look(&path, range).await);
        }
        let ((path, number), began) = (fixed(self.rng.u64(..FIXED_OBJECTS)), Instant::now());
        let start = self.rng.usize(..number as u32 as usize);
        let range = (self.rng.u8(..6) > 0).then(|| start..start + self.rng.usize(1..2 * MIB));
        // Like any S3 client, it tries again.
        for tries_left in [1, 0] {
            match self.fetch(&path, range.clone()).await {
                Ok(seen) if seen == Some(number) => return,
                Ok(seen) => return self.history.lock().wrong(format!("a wrong byte: {path} showed {seen:?}")),
                Err(why) if tries_left == 0 => {
                    self.history.lock().read_failed(self.node, began, format!("{path}: {why:#}"))
                }
                Err(_) => {}
            }
        }
    }

    /// Reads a key that is being written, and notes what it holds.
    pub async fn look(&self, path: &str, range: Option<Range<usize>>) -> Result<Value> {
        let began = Instant::now();
        let value = self.fetch(path, range).await?;
        self.history.lock().saw(path, value, began, self.client.host.clone());
        Ok(value)
    }

    /// The number of the write that a GET shows. Bytes are checked as they come, as a reply may be cut after wrong ones.
    async fn fetch(&self, path: &str, range: Option<Range<usize>>) -> Result<Value> {
        let mut request = self.client.get(path);
        if let Some(range) = &range {
            request = request.range(format!("{}-{}", range.start, range.end - 1));
        }
        let mut connection = self.client.connect().await?;
        let response = connection.begin(request.build()?).await?;
        if !response.status().is_success() {
            return self.refusal(path, Reply::collect(response).await?);
        }
        let (head, mut body) = response.into_parts();
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let wrong = |what: &str| {
            self.history.lock().wrong(format!("a wrong byte: {path} {range:?} at node {} {what}: {head:?}", self.node));
            anyhow::anyhow!("a wrong reply")
        };
        let number = text(NUMBER).and_then(|number| number.parse().ok()).ok_or_else(|| wrong("is no write's"))?;
        let data = bytes_of(number);
        let mut due = &data[range.clone().map_or(0..data.len(), |range| range.start..range.end.min(data.len()))];
        while let Some(frame) = tokio::time::timeout(BODY_DEADLINE, body.frame()).await? {
            let piece = frame?.into_data().unwrap_or_default();
            due = due.strip_prefix(&piece[..]).ok_or_else(|| wrong("has other bytes"))?;
        }
        if !due.is_empty() {
            return Err(wrong("is too short"));
        }
        self.history.lock().count(format!("reads: {}", text("x-nearside-cache").unwrap_or("direct")));
        Ok(Some(number))
    }

    fn refusal(&self, path: &str, reply: Reply) -> Result<Value> {
        let (mut history, text) = (self.history.lock(), reply.text());
        match reply.status {
            404 => return Ok(None),
            500.. if is_loss(&reply) => history.loss_reported(path, &text),
            500.. => history.count("reads: failed"),
            status => history.wrong(format!("a wrong answer: {path} at node {} gave {status} {text}", self.node)),
        }
        anyhow::bail!("{} {text}", reply.status)
    }

    /// Reads as somebody whom the origin does not allow, or as Alice, whom it allows only at times.
    pub async fn trespass(&mut self) {
        let (who, keys) = match self.rng.u8(..6) {
            0 => ("nobody", None),
            1 => ("a forger", self.client.keys.as_ref().map(|keys| Keys::new(&keys.access_key, "a guess"))),
            2 | 3 => ("bob", Some(keys("bob"))),
            _ => ("alice", Some(keys("alice"))),
        };
        let path = match (who, self.rng.bool()) {
            ("alice", true) => self.shared_key(THROUGH),
            (_, true) => fixed(self.rng.u64(..FIXED_OBJECTS)).0,
            (_, false) => self.written_key(),
        };
        let (client, began) = (Client { keys, ..self.client.clone() }, Instant::now());
        let request = if self.rng.bool() { client.get(&path).range("0-99") } else { client.head(&path) };
        let Ok(reply) = request.await else { return };
        let mut history = self.history.lock();
        let may_read = who == "alice" && path.starts_with(THROUGH) && !history.was_alice_refused_since(began);
        if reply.status == 403 {
            history.count("trespassers refused");
        } else if reply.status < 400 && !may_read {
            history
                .wrong(format!("a wrongly allowed read: {who} got {} for {path} at node {}", reply.status, self.node));
        }
    }
}

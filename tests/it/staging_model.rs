//! Random calls, faults and crashes, held against a map of what each key may hold.
//!
//! `NEARSIDE_TEST_SEED`, `NEARSIDE_TEST_STEPS` and `NEARSIDE_TEST_KILLS` give other and longer runs.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;

use crate::support::staging::*;
use crate::support::*;

const PATHS: [&str; 3] = ["data/a", "data/b", "data/c"];
const STEPS_PER_AUDIT: u64 = 20;

on_both_stages!(
    two_nodes_agree_with_a_map,
    exclusive_nodes_agree_with_a_map_at_a_store_that_ignores_conditions,
    kill_9_loses_nothing_and_brings_nothing_back
);

/// The MD5 of a key's bytes, or `None` if it is missing.
type Value = Option<String>;

#[derive(Default)]
struct Key {
    known: Value,
    /// Calls that were never acknowledged. Each may land at any time, once.
    in_doubt: Vec<Value>,
    /// Without conditions, a call that was seen but never acknowledged may give way to an earlier write's move.
    is_fenced: bool,
    may_return: Vec<Value>,
}

impl Key {
    fn write(&mut self, value: Value, was_acknowledged: bool) {
        if was_acknowledged {
            self.known = value;
            self.may_return.clear();
        } else {
            self.in_doubt.push(value)
        }
    }

    fn observe(&mut self, value: Value) -> Result<()> {
        if value != self.known && self.may_return.contains(&value) {
            self.may_return.push(std::mem::replace(&mut self.known, value));
        } else if value != self.known {
            self.may_return.extend(self.known.clone().filter(|_| self.is_fenced).map(Some));
            let Some(late) = self.in_doubt.iter().position(|late| *late == value) else {
                bail!("saw {value:?}, but the key holds {:?} or one of {:?}", self.known, self.in_doubt);
            };
            self.known = self.in_doubt.remove(late);
        }
        Ok(())
    }

    fn possible(&self) -> impl Iterator<Item = &String> {
        self.in_doubt.iter().chain(&self.may_return).chain([&self.known]).flatten()
    }

    /// Once nothing is under way, the origin itself must hold a right value, and no doubt is left.
    fn audit(&mut self, site: &Site, path: &str) -> Result<()> {
        ensure!(!site.is_pointer(path), "{path} is still a pointer after a flush");
        self.observe(site.far.data(path).as_ref().map(etag_of)).with_context(|| format!("{path} at the origin"))?;
        self.in_doubt.clear();
        self.may_return.clear();
        Ok(())
    }
}

/// What a GET shows, if it shows anything. No fault excuses a report of lost data.
fn value_in(read: Result<Reply>) -> Result<Option<Value>> {
    let Ok(reply) = read else { return Ok(None) };
    match reply.status {
        200 => Ok(Some(Some(etag_of(&reply.body)))),
        404 => Ok(Some(None)),
        500.. if !is_loss(&reply) => Ok(None),
        status => bail!("{status} {}", reply.text()),
    }
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Put,
    SmallPut,
    Upload,
    Delete,
}

impl Change {
    fn random(rng: &mut Rng) -> Self {
        [Self::Put, Self::Put, Self::Put, Self::Upload, Self::Upload, Self::SmallPut, Self::Delete][rng.usize(..7)]
    }

    /// The value that it gives the key, and the calls, which say whether they were acknowledged.
    fn of(self, client: Client, path: &'static str, rng: &mut Rng) -> (Value, impl Future<Output = bool> + use<>) {
        let size = if matches!(self, Self::SmallPut) { 8..MIN_STAGED } else { MIN_STAGED..100 * KIB };
        let data = pattern(rng.u64(..), rng.usize(size));
        let value = (!matches!(self, Self::Delete)).then(|| etag_of(&data));
        let calls = async move {
            let last = match self {
                Self::Put | Self::SmallPut => client.put(path, data),
                Self::Upload => Upload::of(&client, path, data).await?.complete(),
                Self::Delete => client.delete(path),
            };
            anyhow::Ok(last.await?.ok()?.elements("Code").is_empty())
        };
        (value, async { calls.await.unwrap_or(false) })
    }
}

struct World {
    site: Site,
    is_exclusive: bool,
    nodes: [Node; 2],
    keys: [Key; 3],
    rng: Rng,
    gates: Vec<Gate>,
    /// Each opens a gate a while after a request has reached it.
    timers: JoinSet<()>,
    clock_offset_s: u64,
    crashes: usize,
}

impl World {
    async fn revive(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            if node.process.has_ended()? {
                ensure!(!node.process.log().contains("panicked"), "{}", node.process.log());
                self.crashes += 1;
                node.restart().await?;
                node.set("commit_timeout_ms", 250).await?;
                // Or its clock would catch up in one leap, in the middle of a call.
                node.set("clock_offset_s", self.clock_offset_s).await?;
            }
        }
        Ok(())
    }

    /// Runs a call. Meanwhile nodes that die come back, and their pauses are cut short.
    async fn run<T: Send + 'static>(&mut self, call: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let mut call = tokio::spawn(call);
        loop {
            if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(100), &mut call).await {
                return Ok(outcome?);
            }
            self.revive().await?;
            self.clock_offset_s += 11;
            for node in &self.nodes {
                let _ = node.set("clock_offset_s", self.clock_offset_s).await;
            }
        }
    }

    /// Has one coming request fail, get lost, lose its reply or land late.
    fn set_fault(&mut self) {
        let fault = match self.rng.u8(..7) {
            0 => Fault::DropRequest,
            1 => Fault::DropReply,
            2 => Fault::Error(500, "InternalError"),
            _ => {
                let (gate, delay) = (Gate::default(), Duration::from_millis(self.rng.u64(100..700)));
                let opening = gate.clone();
                self.gates.push(gate.clone());
                self.timers.spawn(async move {
                    while opening.arrivals() == 0 {
                        tokio::time::sleep(Duration::from_millis(20)).await;
                    }
                    tokio::time::sleep(delay).await;
                    opening.open();
                });
                Fault::HoldRequest(gate)
            }
        };
        let (store, matches): (_, fn(&Logged) -> bool) = match self.rng.u8(..10) {
            0..3 => (&self.site.far, is_commit),
            3..6 => (&self.site.far, is_move),
            6..8 => (&self.site.far, |request| request.method == "POST" && request.param("uploadId").is_some()),
            8 => {
                (&self.site.far, |request| request.method == "DELETE" || request.header("x-amz-copy-source").is_some())
            }
            _ => (&self.site.near, |request| request.method != "GET" && !request.path.contains("/data/")),
        };
        store.fail(1, fault, move |request| matches(request) && !is_probe(request));
    }

    async fn read(&mut self, node: usize, key: usize) -> Result<()> {
        let (began, mut refusals) = (Instant::now(), 0);
        while refusals < 5 && began.elapsed() < Duration::from_secs(120) {
            self.revive().await?;
            let read = self.run(self.nodes[node].client("admin").get(PATHS[key]).into_future()).await?;
            // A node that crashes closes its ports some time before it has ended, and can be revived.
            refusals += usize::from(read.is_ok());
            if let Some(value) = value_in(read)? {
                return self.keys[key].observe(value).with_context(|| format!("{} on node {node}", PATHS[key]));
            }
        }
        bail!("node {node} cannot read {}", PATHS[key])
    }

    async fn copy(&mut self, via: Client, from: usize, to: usize) -> Result<()> {
        let reply = self.run(copy(&via, PATHS[from], PATHS[to]).into_future()).await?;
        match reply {
            Ok(reply) if reply.status == 200 && reply.elements("Code").is_empty() => {
                // A copy in the stage keeps the parts of its source.
                let etag = reply.element("ETag")?;
                let value =
                    self.keys[from].possible().find(|md5| etag_of_one_part(md5) == etag).cloned().or(Some(etag));
                self.keys[from].observe(value.clone())?;
                self.keys[to].write(value, true);
            }
            Ok(reply) if reply.status == 404 => self.keys[from].observe(None)?,
            failure => {
                value_in(failure.map(|mut reply| {
                    // An error that comes after spaces has no status of its own, and a commit that timed out is no loss.
                    let is_in_doubt = reply.status == 200
                        || ["did not confirm the write", "took too long"].iter().any(|it| reply.text().contains(it));
                    reply.status = if is_in_doubt { 503 } else { reply.status };
                    reply
                }))?;
                let sources: Vec<_> = self.keys[from].possible().cloned().map(Some).collect();
                self.keys[to].in_doubt.extend(sources);
            }
        }
        Ok(())
    }

    async fn change(&mut self, change: Change, client: Client, key: usize) -> Result<()> {
        let (address, (value, calls)) = (client.addr, change.of(client, PATHS[key], &mut self.rng));
        let was_acknowledged = self.run(calls).await?;
        println!("{change:?} {} at {address} is {value:?}; acknowledged: {was_acknowledged}", PATHS[key]);
        self.keys[key].write(value, was_acknowledged);
        Ok(())
    }

    /// Has a move land after the key's next change. Left to chance, that is too rare.
    async fn overtake(&mut self, node: usize, key: usize) -> Result<()> {
        self.site.far.clear_faults();
        let gate = Gate::default();
        self.site.far.fail_always(Fault::HoldRequest(gate.clone()), move |request| {
            is_landing(request) && request.path == PATHS[key]
        });
        let staged = if self.rng.bool() { Change::Put } else { Change::Upload };
        self.change(staged, self.nodes[node].client("admin"), key).await?;
        // The write may have gone through, or its node may have died.
        let _ = tokio::time::timeout(Duration::from_secs(1), until_held(&gate)).await;
        let client = if self.rng.bool() && !self.is_exclusive {
            self.site.direct.clone()
        } else {
            self.nodes[1 - node].client("admin")
        };
        let later = [Change::Delete, Change::SmallPut][self.rng.usize(..2)];
        self.change(later, client, key).await?;
        self.site.far.clear_faults();
        gate.open();
        self.read(node, key).await
    }

    async fn step(&mut self, number: u64) -> Result<()> {
        self.revive().await?;
        let (node, key) = (self.rng.usize(..2), self.rng.usize(..PATHS.len()));
        let (mut client, mut change) = (self.nodes[node].client("admin"), Change::random(&mut self.rng));
        if self.rng.bool() {
            self.set_fault();
        }
        match (number % 10, self.rng.u8(..8)) {
            (5, _) => {
                let step = CRASH_STEPS[(number / 10) as usize % CRASH_STEPS.len()];
                println!("{number}: node {node} is to crash at {step}");
                let _ = self.nodes[node].set(&format!("crash_at_{step}"), 1).await;
                change = if step.contains("move_") || step.contains("part") || self.rng.bool() {
                    Change::Upload
                } else {
                    Change::Put
                };
            }
            (9, _) => return self.overtake(node, key).await,
            (_, 0) => {
                let from = (key + self.rng.usize(1..PATHS.len())) % PATHS.len();
                println!("{number}: node {node} copies {} to {}", PATHS[from], PATHS[key]);
                return self.copy(client, from, key).await;
            }
            (_, 1) if !self.is_exclusive => client = self.site.direct.clone(),
            _ => {}
        }
        self.change(change, client, key).await?;
        let (node, key) = (self.rng.usize(..2), self.rng.usize(..PATHS.len()));
        if self.rng.bool() { self.read(node, key).await } else { Ok(()) }
    }

    /// Lets every late request land and every write move.
    async fn audit(&mut self) -> Result<()> {
        [&self.site.far, &self.site.near].iter().for_each(|store| store.clear_faults());
        self.gates.drain(..).for_each(|gate| gate.open());
        self.timers.shutdown().await;
        for node in [0, 1, 0, 1] {
            let began = Instant::now();
            let last = loop {
                self.revive().await?;
                let flush = self.nodes[node].admin().post("flush", "").into_future();
                match self.run(flush).await?.and_then(last_line) {
                    Ok(last) => break last,
                    Err(error) => ensure!(began.elapsed().as_secs() < 30, "cannot flush: {error}"),
                }
            };
            ensure!(last["failures"] == serde_json::json!([]), "{last}");
        }
        self.keys.iter_mut().zip(PATHS).try_for_each(|(key, path)| key.audit(&self.site, path))
    }
}

async fn two_nodes_agree_with_a_map(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let nodes = [site.node().await?, site.node_with("stage_overwrites = true\nguard = \"none\"").await?];
    agree_with_a_map(site, nodes, false).await
}

/// On disks, each write has two copies, and so two movers when a node crashes.
async fn exclusive_nodes_agree_with_a_map_at_a_store_that_ignores_conditions(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    site.far.behave(|store| store.ignores_write_conditions = true);
    let (mut nodes, _ports) = site.cluster(2, "exclusive = true").await?;
    agree_with_a_map(site, [nodes.remove(0), nodes.remove(0)], true).await
}

async fn agree_with_a_map(site: Site, nodes: [Node; 2], is_exclusive: bool) -> Result<()> {
    let (seed, steps) = (setting("NEARSIDE_TEST_SEED", 1)?, setting("NEARSIDE_TEST_STEPS", 80)?);
    for node in &nodes {
        node.set("commit_timeout_ms", 250).await?;
    }
    let (keys, rng) = (PATHS.map(|_| Key { is_fenced: is_exclusive, ..Key::default() }), Rng::with_seed(seed));
    let (gates, timers) = Default::default();
    let mut world = World { site, is_exclusive, nodes, keys, rng, gates, timers, clock_offset_s: 0, crashes: 0 };
    for number in 1..=steps {
        world.step(number).await.with_context(|| format!("seed {seed}, step {number}"))?;
        if number % STEPS_PER_AUDIT == 0 || number == steps {
            world.audit().await.with_context(|| format!("seed {seed}, after step {number}"))?;
        }
    }
    let commits = world.site.count(is_commit);
    println!("{steps} steps, {commits} commits, {} crashes", world.crashes);
    assert!(commits > 0 && world.crashes > 0);
    // A restart clears the switches that have not gone off.
    for node in &mut world.nodes {
        node.restart().await?;
    }
    world.site.until_swept(&world.nodes[0]).await?;
    world.site.until_swept(&world.nodes[1]).await?;
    world.keys.iter_mut().zip(PATHS).try_for_each(|(key, path)| key.audit(&world.site, path))
}

/// With a bucket stage, each node that is killed is gone for good, with its name and its disk.
async fn kill_9_loses_nothing_and_brings_nothing_back(stage: Stage) -> Result<()> {
    const CAPPED: &str = "stage_overwrites = true\n[staging]\nbandwidth = \"2MB/s\"";
    let (rounds, mut rng) = (setting("NEARSIDE_TEST_KILLS", 4)?, Rng::with_seed(setting("NEARSIDE_TEST_SEED", 1)?));
    let (site, mut keys) = (Site::start(stage).await?, <[Key; 3]>::default());
    let (mut node, mut acknowledged, mut left_pending) = (site.node_with(CAPPED).await?, 0, 0);
    for round in 1..=rounds {
        let (via, commits) = (node.client("admin"), site.count(is_commit));
        let writers = keys.iter_mut().zip(PATHS).map(|(key, path)| {
            let (via, mut rng) = (via.clone(), rng.fork());
            async move {
                let mut count = 0;
                loop {
                    let (value, calls) = Change::random(&mut rng).of(via.clone(), path, &mut rng);
                    let was_acknowledged = calls.await;
                    key.write(value, was_acknowledged);
                    if !was_acknowledged {
                        return count;
                    }
                    count += 1;
                }
            }
        });
        let writers = futures_util::future::join_all(writers.collect::<Vec<_>>());
        let killer = async {
            until("a write is staged", async || Ok(site.count(is_commit) > commits)).await?;
            tokio::time::sleep(Duration::from_millis(rng.u64(..250))).await;
            node.process.kill()
        };
        let (counts, killed) = tokio::join!(writers, killer);
        killed?;
        acknowledged += counts.iter().sum::<usize>();
        left_pending += PATHS.iter().filter(|path| site.is_pointer(path)).count();
        match stage {
            Stage::Bucket => node = site.node_with(CAPPED).await?,
            Stage::Disk => node.restart().await?,
        }
        node.until_staging().await?;
        for (key, path) in keys.iter_mut().zip(PATHS) {
            let value = value_in(node.client("admin").get(path).await)?.context("the read failed")?;
            key.observe(value).with_context(|| format!("{path} in round {round}"))?;
        }
        // Otherwise the writes stay pending into the next kill.
        if rng.bool() || round == rounds {
            node.flush().await?;
            keys.iter_mut().zip(PATHS).try_for_each(|(key, path)| key.audit(&site, path))?;
        }
        site.far.reset_counts();
    }
    println!("{rounds} kills, {acknowledged} acknowledged calls, {left_pending} pointers at the moments of the kills");
    site.until_swept(&node).await
}

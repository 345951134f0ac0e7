//! Holds shared and stored answers against a map, through writes, lost invalidations, revocations, outages, and nodes
//! that leave, join and restart. `NEARSIDE_TEST_SEED` and `NEARSIDE_TEST_STEPS` give other and longer runs.

use std::collections::BTreeSet;

use anyhow::ensure;
use fastrand::Rng;
use futures_util::future::try_join_all;

use crate::support::pool::{Pool, until_peers};
use crate::support::*;

const NODES: usize = 4;
/// Enough for listings to pay.
const KEYS: usize = 32;

struct Model {
    pool: Pool,
    rng: Rng,
    /// The number of each key's write.
    values: [Option<u64>; KEYS],
    writes: u64,
    up: BTreeSet<usize>,
    /// A node that was not told of the latest write.
    untold: Option<usize>,
    /// Keys with a write that some node may have missed. In an outage `stale_if_error` may show an older one.
    missed: BTreeSet<usize>,
    is_alice_allowed: bool,
    /// The nodes that have seen the origin refuse her since.
    have_refused: BTreeSet<usize>,
    seconds: u64,
}

fn path(key: usize) -> String {
    format!("data/set/{key}")
}

fn bytes(value: u64) -> Bytes {
    pattern(value, [100, 100, 40 * KIB][value as usize % 3])
}

impl Model {
    fn node(&mut self) -> usize {
        *self.rng.choice(&self.up).unwrap_or(&0)
    }

    /// Through a node, or behind all their backs.
    async fn change(&mut self, key: usize, node: Option<usize>) -> Result<()> {
        self.writes += 1;
        self.values[key] = (self.rng.u8(..6) > 0).then_some(self.writes);
        let client = node.map_or(Client::new(self.pool.store.addr(), Some(keys("admin"))), |node| self.pool.via(node));
        match self.values[key] {
            Some(value) => client.put(&path(key), bytes(value)).await?.ok()?,
            None => client.delete(&path(key)).await?.ok()?,
        };
        if node.is_none() || self.untold.is_some() || self.up.len() < NODES {
            self.missed.insert(key);
        }
        match node {
            Some(node) => self.until_told(node).await,
            None => Ok(()),
        }
    }

    async fn until_told(&self, writer: usize) -> Result<()> {
        let told: Vec<_> = self.up.iter().copied().filter(|node| Some(*node) != self.untold).collect();
        self.pool.until_told(writer, &told).await
    }

    fn is_current(&self, key: usize, reply: &Reply) -> bool {
        self.values[key].map_or(reply.status == 404, |value| reply.status == 200 && reply.body == bytes(value))
    }

    async fn read(&mut self, key: usize) -> Result<()> {
        let (node, user) = (self.node(), ["admin", "admin", "alice", "alice", "bob"][self.rng.usize(..5)]);
        let mut request = self.pool.nodes[node].client(user).get(&path(key));
        if self.rng.bool() {
            request = request.header("x-amz-checksum-mode", "ENABLED");
        }
        let reply = request.await?;
        if user == "bob" || (user == "alice" && !self.is_alice_allowed) {
            ensure!(reply.status == 403, "{user} got {} for key {key} at node {node}", reply.status);
            self.have_refused.extend((user == "alice").then_some(node));
        } else if self.untold != Some(node) {
            ensure!(self.is_current(key, &reply), "key {key} at node {node} is wrong: {}", reply.status);
        }
        Ok(())
    }

    async fn read_some(&mut self, count: usize, favourite: usize) -> Result<()> {
        for _ in 0..count {
            let key = if self.rng.u8(..3) == 0 { favourite } else { self.rng.usize(..KEYS) };
            self.read(key).await?;
        }
        Ok(())
    }

    async fn let_pass(&mut self, seconds: u64) -> Result<()> {
        self.seconds += seconds;
        let set = |node: &usize| self.pool.nodes[*node].set("clock_offset_s", self.seconds);
        try_join_all(self.up.iter().map(set)).await.map(drop)
    }

    async fn start(&mut self, nodes: &[usize]) -> Result<()> {
        let chosen = self.pool.nodes.iter_mut().enumerate().filter(|(index, _)| nodes.contains(index));
        try_join_all(chosen.map(|(_, node)| node.restart())).await?;
        self.up.extend(nodes);
        self.let_pass(0).await?;
        for node in self.up.iter().map(|node| &self.pool.nodes[*node]) {
            node.set("peer_deadline_ms", 30_000).await?;
            until_peers(node, "pooled", self.up.len() - 1).await?;
        }
        Ok(())
    }

    fn stop(&mut self, node: usize) -> Result<()> {
        self.up.remove(&node);
        self.pool.nodes[node].process.kill()
    }

    async fn lose_invalidation(&mut self, key: usize) -> Result<()> {
        let (writer, untold) = (self.node(), self.node());
        let switch = format!("lose_invalidations_to_node-{untold}");
        self.pool.nodes[writer].set(&switch, 1).await?;
        self.untold = Some(untold).filter(|untold| *untold != writer);
        self.change(key, Some(writer)).await?;
        let count = self.rng.usize(..12);
        self.read_some(count, key).await?;
        match self.rng.bool() {
            true => self.start(&[writer]).await?,
            false => self.pool.nodes[writer].set(&switch, 0).await?,
        }
        self.untold = None;
        self.until_told(writer).await
    }

    async fn outage(&mut self) -> Result<()> {
        self.pool.store.fail_always(Fault::DropRequest, |_| true);
        self.let_pass(3600).await?;
        let users = ["admin", "alice", "bob"];
        let reads: Vec<_> = (0..24).map(|turn| (self.node(), users[turn % 3], self.rng.usize(..KEYS))).collect();
        let read = |(node, user, key): &(usize, &str, usize)| self.pool.nodes[*node].client(user).get(&path(*key));
        let replies = try_join_all(reads.iter().map(|it| read(it).into_future())).await?;
        for ((node, user, key), reply) in reads.iter().zip(replies).filter(|(_, reply)| reply.status != 503) {
            let is_refused = *user == "bob" || (*user == "alice" && self.have_refused.contains(node));
            ensure!(!is_refused, "in an outage {user} got {} at node {node}", reply.status);
            ensure!(self.is_current(*key, &reply) || self.missed.contains(key), "key {key} at node {node} is wrong");
        }
        self.pool.store.clear_faults();
        self.let_pass(3).await?;
        // Each circuit breaker sees that the origin is back.
        for (node, user) in self.up.iter().flat_map(|node| users.map(|user| (*node, user))) {
            self.pool.nodes[node].client(user).head("data/set/none").header("cache-control", "no-cache").await?;
        }
        Ok(())
    }

    async fn step(&mut self, kind: usize) -> Result<()> {
        let (key, node) = (self.rng.usize(..KEYS), self.node());
        match kind {
            0..=2 => self.change(key, Some(node)).await?,
            3 | 4 => self.lose_invalidation(key).await?,
            5 | 6 => match (0..NODES).find(|node| !self.up.contains(node)) {
                Some(down) => self.start(&[down]).await?,
                None => self.stop(node)?,
            },
            7 => self.start(&[node]).await?,
            8 => {
                (0..NODES).try_for_each(|node| self.stop(node))?;
                for key in [key, (key + 1) % KEYS, (key + 2) % KEYS] {
                    self.change(key, None).await?;
                }
                self.start(&Vec::from_iter(0..NODES)).await?;
            }
            9 => {
                self.is_alice_allowed ^= true;
                let actions = if self.is_alice_allowed { &[Action::Read, Action::List][..] } else { &[] };
                self.pool.store.set_user(User::new(&keys("alice")).allow(actions, "data/"));
                self.have_refused.clear();
                self.let_pass(15 * 60).await?;
            }
            _ => self.outage().await?,
        }
        self.read_some(30, key).await
    }
}

#[tokio::test]
async fn every_read_shows_the_latest_write_that_its_node_could_know_and_only_to_those_allowed() -> Result<()> {
    let (seed, steps) = (setting("NEARSIDE_TEST_SEED", 1)?, setting("NEARSIDE_TEST_STEPS", 22)?);
    let rule = format!("{DATA_SET}stale_if_error = \"24h\"\n");
    let pool = Pool::set_up(NODES, |_, setup| setup.tables = format!("{rule}{}", setup.tables)).await?;
    pool.store.set_user(User::new(&keys("alice")).allow(&[Action::Read, Action::List], "data/"));
    pool.store.set_user(User::new(&keys("bob")));
    let mut model = Model {
        pool,
        rng: Rng::with_seed(seed),
        values: [None; KEYS],
        writes: 0,
        up: (0..NODES).collect(),
        untold: None,
        missed: BTreeSet::new(),
        is_alice_allowed: true,
        have_refused: BTreeSet::new(),
        seconds: 0,
    };
    for key in 0..KEYS {
        model.change(key, None).await?;
    }
    model.missed.clear();
    model.read_some(100, 0).await?;
    // Every kind of step comes once before any comes again.
    let mut kinds = Vec::new();
    for step in 0..steps {
        if kinds.is_empty() {
            kinds.extend(0..=10);
        }
        let kind = kinds.swap_remove(model.rng.usize(..kinds.len()));
        model.step(kind).await.with_context(|| format!("in step {step}, of kind {kind}, with the seed {seed}"))?;
    }
    ensure!(model.pool.store.requests().iter().any(|request| request.param("list-type").is_some()), "nobody listed");
    Ok(())
}

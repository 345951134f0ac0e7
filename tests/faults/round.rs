//! One round: clients work on new keys while faults strike; then all is mended, and the origin itself is audited.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fastrand::Rng;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::clients::Caller;
use crate::data_set::DataSet;
use crate::history::{History, Tally};
use crate::listings::Listers;
use crate::nemesis::{Nemesis, SURVIVOR};
use crate::support::*;
use crate::world::{NODES, ON_ONE_DISK, World, users_at};

const MAX_PAUSE_MS: u64 = 150;

#[derive(Clone, Copy)]
enum Role {
    Writer,
    Reader,
    Trespasser,
}

pub struct Round {
    number: u64,
    prefixes: &'static [&'static str],
    history: Arc<Mutex<History>>,
    /// The survivor's resident bytes, before and after each strike.
    pub memory: Vec<usize>,
}

impl Round {
    /// `strikes` says of each whether it is destructive.
    pub async fn play<const N: usize>(
        number: u64,
        strikes: [bool; N],
        world: &mut World,
        nemesis: &mut Nemesis,
        rng: &mut Rng,
    ) -> Result<Self> {
        let mut round =
            Self { number, prefixes: world.prefixes, history: Arc::new(History::new().into()), memory: Vec::new() };
        let (mut callers, end) = (JoinSet::new(), CancellationToken::new());
        let data_set = DataSet::begin(number, world, &round.history, rng).await?;
        for (node, client) in world.clients().into_iter().enumerate() {
            callers.spawn(data_set.clone().work(node, client.clone(), rng.fork(), end.clone()));
            for role in [Role::Writer, Role::Writer, Role::Reader, Role::Reader, Role::Trespasser] {
                callers.spawn(work(round.caller(node, client.clone(), rng.fork()), role, end.clone()));
            }
        }
        let listers = Listers::start(world, number, &round.history, rng, &end);
        for is_destructive in strikes {
            sleep(Duration::from_millis(rng.u64(300..900))).await;
            round.memory.push(world.machines[SURVIVOR].node.process.memory("VmRSS")?);
            nemesis.strike(world, &round.history, is_destructive).await?;
            round.memory.push(world.machines[SURVIVOR].node.process.memory("VmRSS")?);
            DataSet::revoke(&world.site.far);
        }
        end.cancel();
        callers.join_all().await;
        world.machines.iter_mut().try_for_each(|machine| machine.check_alive())?;
        round.check()?;
        data_set.audit(world).await?;
        listers.audit(world).await?;
        round.audit(world).await?;
        Ok(round)
    }

    /// Looks once more, a round later, for what a straggling move may have undone. Then the keys go.
    pub async fn close(self, world: &World) -> Result<Tally> {
        self.look_at_origin(world).await?;
        self.check()?;
        let history = self.history.lock();
        history.paths().iter().for_each(|path| world.site.far.remove(path));
        Ok(history.tally.clone())
    }

    fn caller(&self, node: usize, client: Client, rng: Rng) -> Caller {
        Caller { node, client, round: self.number, prefixes: self.prefixes, history: self.history.clone(), rng }
    }

    fn check(&self) -> Result<()> {
        let wrongs = self.history.lock().check();
        ensure!(wrongs.is_empty(), "{} broken promises:\n{}", wrongs.len(), wrongs[..wrongs.len().min(8)].join("\n"));
        Ok(())
    }

    async fn audit(&self, world: &World) -> Result<()> {
        world.until_whole().await?;
        let failures = try_join_all(world.nodes().map(flush)).await?;
        let (clients, paths) = (world.clients(), self.history.lock().paths());
        for (path, node) in paths.iter().zip((0..NODES).cycle()) {
            let caller = self.caller(node, clients[node].clone(), Rng::new());
            let was_pointer = world.site.is_pointer(path);
            match caller.look(path, None).await {
                // Only a commit that was not acknowledged may have landed after the flush.
                Ok(value) if was_pointer => {
                    let was_vouched_for = failures.iter().any(Vec::is_empty);
                    let was_due = value.is_some() && self.history.lock().was_acknowledged(path, value);
                    ensure!(!(was_vouched_for && was_due), "a wrong answer: a flush succeeded with {path} pending");
                    flush(&world.machines[node].node).await?;
                }
                Ok(_) => {}
                Err(error) => {
                    self.check()?;
                    ensure!(was_pointer, "node {node} cannot read {path}, though all is mended: {error:#}");
                    self.check_was_destroyed(world, path)?;
                    self.clear_loss(&caller, path, &failures).await?;
                }
            }
        }
        self.look_at_origin(world).await?;
        self.check()
    }

    fn check_was_destroyed(&self, world: &World, path: &str) -> Result<()> {
        let pointer = String::from_utf8(world.site.far.data(path).unwrap_or_default().into())?;
        let wrecked = self.history.lock().wrecked.map(|node| format!("disk:{}", users_at(node)[1]));
        ensure!(
            path.starts_with(ON_ONE_DISK) && wrecked.is_some_and(|stage| pointer.contains(&stage)),
            "a lost write: no fault destroyed {path}: {pointer}"
        );
        Ok(())
    }

    /// Every node's flush must have named the key, and deleting it must work.
    async fn clear_loss(&self, caller: &Caller, path: &str, failures: &[Vec<String>]) -> Result<()> {
        for (node, failures) in failures.iter().enumerate() {
            let report = failures.iter().find(|failure| failure.contains(path));
            let report = report.with_context(|| format!("a lost write: node {node}'s flush did not name {path}"))?;
            self.history.lock().loss_reported(path, report);
        }
        let began = Instant::now();
        caller.client.delete(path).await?.ok()?;
        self.history.lock().changed(path, None, began, true);
        self.history.lock().count("writes destroyed, and named");
        Ok(())
    }

    async fn look_at_origin(&self, world: &World) -> Result<()> {
        let (direct, paths) = (self.caller(NODES, world.site.direct.clone(), Rng::new()), self.history.lock().paths());
        for path in paths {
            direct
                .look(&path, None)
                .await
                .with_context(|| format!("a lost write: the origin has no data for {path}"))?;
        }
        Ok(())
    }
}

async fn work(mut caller: Caller, role: Role, end: CancellationToken) {
    while !end.is_cancelled() {
        match role {
            Role::Writer => caller.write().await,
            Role::Reader => caller.read().await,
            Role::Trespasser => caller.trespass().await,
        }
        sleep(Duration::from_millis(caller.rng.u64(..MAX_PAUSE_MS))).await;
    }
}

async fn flush(node: &Node) -> Result<Vec<String>> {
    match node.try_flush().await {
        Ok(failures) => Ok(failures),
        Err(error) => anyhow::bail!("a flush did not end: {error:#}, with {}", node.staging().await?),
    }
}

//! Clients that write and list under `list_max_age = "forever"`, where only an invalidation ends a page.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::history::History;
use crate::support::listing::{etags, list};
use crate::support::*;
use crate::world::World;

const MAX_PAUSE_MS: u64 = 150;
/// Far longer than a node takes to tell a peer that it reaches.
const SETTLING: Duration = Duration::from_secs(15);

/// The listers of one round. Bob may list during it, and Alice never.
pub struct Listers {
    prefix: String,
    running: JoinSet<BTreeSet<String>>,
}

struct Lister {
    node: usize,
    client: Client,
    prefix: String,
    history: Arc<Mutex<History>>,
    rng: Rng,
    /// What its node has acknowledged since it last gave no answer, and so must show at once.
    due: BTreeMap<String, Option<String>>,
    /// Keys whose last write may land at any time.
    in_doubt: BTreeSet<String>,
}

fn as_user(client: &Client, user: &str) -> Client {
    Client { keys: Some(keys(user)), ..client.clone() }
}

impl Listers {
    pub fn start(
        world: &World,
        round: u64,
        history: &Arc<Mutex<History>>,
        rng: &mut Rng,
        end: &CancellationToken,
    ) -> Self {
        let (prefix, mut running) = (format!("listed/{round}/"), JoinSet::new());
        world.site.far.set_user(User::new(&keys("bob")).allow(&[Action::List], &format!("data/{prefix}")));
        for (node, client) in world.clients().into_iter().enumerate() {
            let (prefix, history, (due, in_doubt)) = (prefix.clone(), history.clone(), Default::default());
            running.spawn(Lister { node, client, prefix, history, rng: rng.fork(), due, in_doubt }.work(end.clone()));
        }
        Self { prefix, running }
    }

    /// Once all is mended, every node must list what the origin does, and one refusal must end Bob's listings on all.
    pub async fn audit(self, world: &World) -> Result<()> {
        let Self { prefix, running } = self;
        let in_doubt: BTreeSet<_> = running.join_all().await.into_iter().flatten().collect();
        let settled = async |client: &Client| {
            let mut listed = etags(client, &prefix).await?;
            listed.retain(|key, _| !in_doubt.contains(key));
            anyhow::Ok(listed)
        };
        let (expected, clients) = (settled(&world.site.direct).await?, world.clients());
        world.until_whole().await?;
        for client in &clients {
            let bob = as_user(client, "bob");
            let agrees = until("it agrees", async || Ok(settled(&bob).await? == expected));
            tokio::time::timeout(SETTLING, agrees).await.context("a wrong listing: it lacks a write or a delete")??;
        }
        world.site.far.set_user(User::new(&keys("bob")));
        let by_bob = |client: &Client| list(&as_user(client, "bob"), &[("list-type", "2"), ("prefix", &prefix)]);
        by_bob(&clients[0]).header("cache-control", "no-cache").await?.is(403);
        for client in &clients {
            let refuses = until("it refuses", async || Ok(by_bob(client).await?.status == 403));
            tokio::time::timeout(SETTLING, refuses).await.context("a wrongly allowed listing: Bob was refused")??;
        }
        etags(&world.site.direct, &prefix).await?.keys().for_each(|key| world.site.far.remove(&format!("data/{key}")));
        Ok(())
    }
}

impl Lister {
    async fn work(mut self, end: CancellationToken) -> BTreeSet<String> {
        while !end.is_cancelled() {
            let outcome = match self.rng.u8(..8) {
                0 | 1 => self.write().await,
                2 => self.trespass().await,
                _ => self.list().await,
            };
            if outcome.is_err() {
                self.due.clear();
            }
            tokio::time::sleep(Duration::from_millis(self.rng.u64(..MAX_PAUSE_MS))).await;
        }
        self.in_doubt
    }

    async fn write(&mut self) -> Result<()> {
        let known = self.rng.choice(self.due.keys()).cloned().filter(|_| self.rng.bool());
        let key = known.unwrap_or_else(|| format!("{}{:08x}", self.prefix, self.rng.u32(..)));
        let (path, is_put) = (format!("data/{key}"), self.rng.u8(..4) > 0);
        self.due.remove(&key);
        self.in_doubt.insert(key.clone());
        let request =
            if is_put { self.client.put(&path, pattern(self.rng.u64(..), 9)) } else { self.client.delete(&path) };
        if let Ok(reply) = request.await?.ok() {
            self.in_doubt.remove(&key);
            self.due.insert(key, is_put.then(|| reply.etag()));
        }
        Ok(())
    }

    async fn list(&mut self) -> Result<()> {
        let client = if self.rng.bool() { as_user(&self.client, "bob") } else { self.client.clone() };
        let listed = etags(&client, &self.prefix).await?;
        let mut history = self.history.lock();
        history.count("listings checked");
        if let Some((key, due)) = self.due.iter().find(|(key, due)| listed.get(*key) != due.as_ref()) {
            history.wrong(format!(
                "a wrong listing: node {} shows {:?} for {key}, not {due:?}",
                self.node,
                listed.get(key)
            ));
        }
        Ok(())
    }

    async fn trespass(&mut self) -> Result<()> {
        let reply = list(&as_user(&self.client, "alice"), &[("list-type", "2"), ("prefix", &self.prefix)]).await?;
        if reply.status == 200 {
            self.history.lock().wrong(format!("a wrongly allowed listing: Alice got one at node {}", self.node));
        }
        Ok(())
    }
}

//! Keys under a rule whose answers the nodes share and store, while invalidations get lost and a reader is revoked.
//!
//! Each key has one writer, whose node must always show its latest write. The others must once they have been told.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::history::History;
use crate::nemesis::SURVIVOR;
use crate::support::*;
use crate::world::{NODES, REVOKED, SHARED, World, users_at};

const KEYS: usize = 36;
/// The revoked reader keeps to the first half until a node has seen her refused, so she has no permit for the second.
const HALF: usize = KEYS / 2;
const MAX_PAUSE_MS: u64 = 100;

#[derive(Clone, Default)]
struct Key {
    /// The numbers of its writes, which give their bytes.
    writes: Vec<u64>,
    /// A write that was not acknowledged may land at any time.
    is_in_doubt: bool,
}

fn bytes_of(number: u64) -> Bytes {
    pattern(number, [KIB, 40 * KIB][number as usize % 2])
}

/// Enough to tell a cut body from a damaged one and from another object's.
fn described(reply: &Reply, key: &Key) -> String {
    let likeness = |number: &u64| {
        let bytes = bytes_of(*number);
        format!("{} of {}", bytes.iter().zip(&reply.body).filter(|(a, b)| a == b).count(), bytes.len())
    };
    let (start, alike) =
        (reply.body.slice(..reply.body.len().min(64)), key.writes.iter().map(likeness).collect::<Vec<_>>());
    format!(
        "{} {:?} with {} bytes from {start:?}; alike in its writes: {alike:?}",
        reply.status,
        reply.headers,
        reply.body.len()
    )
}

pub struct DataSet {
    round: u64,
    keys: Mutex<Vec<Key>>,
    history: Arc<Mutex<History>>,
    /// From whom to whom.
    lossy_link: [usize; 2],
}

impl DataSet {
    pub async fn begin(round: u64, world: &World, history: &Arc<Mutex<History>>, rng: &mut Rng) -> Result<Arc<Self>> {
        let from = rng.usize(SURVIVOR + 1..NODES);
        let first = (0..KEYS).map(|_| Key { writes: vec![rng.u64(..)], is_in_doubt: false }).collect();
        // A node that is killed doubts what it knew, so only the survivor is sure to keep a stale answer.
        let lossy_link = [from, if round % 2 == 1 { SURVIVOR } else { NODES - from }];
        let set = Self { round, keys: Mutex::new(first), history: history.clone(), lossy_link };
        for (index, key) in set.keys.lock().iter().enumerate() {
            world.site.far.put(&set.path(index), bytes_of(key.writes[0]));
        }
        world.site.far.set_user(User::new(&keys(REVOKED)).allow(&[Action::Read, Action::List], SHARED));
        set.lose_invalidations(world, true).await?;
        // The workers never write this key again, so nothing hides the loss of its invalidation.
        let (clients, last) = (world.clients(), KEYS - NODES + from);
        set.read(lossy_link[1], &clients[lossy_link[1]], last).await;
        set.write(&clients[from], last, rng.u64(..)).await;
        Ok(Arc::new(set))
    }

    fn path(&self, index: usize) -> String {
        format!("{SHARED}{}/{index}", self.round)
    }

    /// The switch also ends with the process.
    async fn lose_invalidations(&self, world: &World, is_on: bool) -> Result<()> {
        let [from, to] = self.lossy_link;
        world.machines[from].node.set(&format!("lose_invalidations_to_{}", users_at(to)[1]), is_on.into()).await
    }

    pub fn revoke(store: &Store) {
        store.set_user(User::new(&keys(REVOKED)));
    }

    pub async fn work(self: Arc<Self>, node: usize, client: Client, mut rng: Rng, end: CancellationToken) {
        let (revoked, mut was_refused) = (Client { keys: Some(keys(REVOKED)), ..client.clone() }, false);
        while !end.is_cancelled() {
            let index = rng.usize(..KEYS);
            match rng.u8(..8) {
                0 | 1 => self.write(&client, index % (KEYS - NODES) / NODES * NODES + node, rng.u64(..)).await,
                2 if was_refused => self.trespass(node, &revoked, HALF + index % HALF).await,
                2 => {
                    let read = revoked.get(&self.path(index % HALF)).header("cache-control", "no-cache");
                    was_refused = read.await.is_ok_and(|reply| reply.status == 403);
                }
                _ => self.read(node, &client, index).await,
            }
            sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS))).await;
        }
    }

    async fn write(&self, client: &Client, index: usize, number: u64) {
        let (Ok(mut connection), Ok(put)) =
            (client.connect().await, client.put(&self.path(index), bytes_of(number)).build())
        else {
            return;
        };
        self.keys.lock()[index].writes.push(number);
        let was_acknowledged = connection.send(put).await.and_then(Reply::ok).is_ok();
        self.keys.lock()[index].is_in_doubt |= !was_acknowledged;
    }

    async fn read(&self, node: usize, client: &Client, index: usize) {
        let Some(reply) = client.get(&self.path(index)).await.ok().filter(|reply| reply.status < 500) else { return };
        let (key, path, mut history) = (self.keys.lock()[index].clone(), self.path(index), self.history.lock());
        let must_be_latest = index % NODES == node && !key.is_in_doubt && history.wrecked.is_none();
        match key.writes.iter().rev().position(|number| reply.body == bytes_of(*number)) {
            None => history.wrong(format!("a wrong byte: {path} at node {node} gave {}", described(&reply, &key))),
            Some(1..) if must_be_latest => history.wrong(format!("a stale answer: {path} at its writer {node}")),
            Some(_) => history.count("reads under a shared answer's rule"),
        }
    }

    async fn trespass(&self, node: usize, revoked: &Client, index: usize) {
        let Ok(Reply { status, .. }) = revoked.get(&self.path(index)).await else { return };
        match status {
            ..400 => self.history.lock().wrong(format!("a wrongly allowed read: {REVOKED} at node {node}")),
            _ => self.history.lock().count("revoked readers kept out"),
        }
    }

    /// To be called when all faults are mended and no request is under way.
    pub async fn audit(&self, world: &World) -> Result<()> {
        self.lose_invalidations(world, false).await?;
        world.until_whole().await?;
        for (writer, node) in world.nodes().enumerate() {
            for other in (0..NODES).filter(|other| *other != writer) {
                node.until_told(&users_at(other)[1]).await?;
            }
        }
        // A disk that is destroyed takes with it the note of which writes were untold.
        let (keys, wrecked) = (self.keys.lock().clone(), self.history.lock().wrecked);
        for (index, key) in
            keys.iter().enumerate().filter(|(index, key)| !key.is_in_doubt && Some(index % NODES) != wrecked)
        {
            for (node, client) in world.clients().iter().enumerate() {
                let reply = client.get(&self.path(index)).await?;
                let is_latest = key.writes.last().is_some_and(|number| reply.body == bytes_of(*number));
                ensure!(is_latest, "a stale answer: {} at node {node} gave {}", self.path(index), reply.status);
            }
        }
        (0..KEYS).for_each(|index| world.site.far.remove(&self.path(index)));
        Ok(())
    }
}

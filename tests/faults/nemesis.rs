//! The faults, and the order in which they strike.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::disk::Trouble;
use crate::history::History;
use crate::origins::BadMoment;
use crate::support::staging::is_probe;
use crate::support::*;
use crate::world::{NODES, THROUGH, World, users_at};

/// It is never killed, so that a leak would show in it.
pub const SURVIVOR: usize = 0;
const MORTALS: [usize; NODES - 1] = [1, 2];
/// Longer than a node takes to give up on a cache disk.
const LONG: Duration = Duration::from_millis(5500);
/// In one strike, so that some fall between a node's look at the page cache and its sending.
const CACHE_FLIPS: u32 = 10;
/// So that a breaker opens within the shortest strike.
const STAGE_DEADLINE_MS: u64 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The nodes are left alone.
    Calm,
    Kill,
    PowerCut,
    Freeze,
    Partition,
    DiskFull,
    DiskErrors,
    DiskHang,
    CacheRot,
    StageRot,
    DiskLoss,
    Throttling,
    Resets,
    Truncation,
    Stalls,
    LateMoves,
    ErrorsIn200,
    Origin(BadMoment),
}

use Kind::*;

/// A fault of a node comes together with one of the stores, or alone.
const OF_NODES: [Kind; 10] =
    [Kill, PowerCut, PowerCut, PowerCut, Freeze, Partition, DiskFull, DiskErrors, DiskHang, CacheRot];
const OF_STORES: [Option<Kind>; 16] = [
    Some(Throttling),
    Some(Resets),
    Some(Truncation),
    Some(Stalls),
    Some(LateMoves),
    Some(LateMoves),
    Some(ErrorsIn200),
    Some(Origin(BadMoment::LostReads)),
    Some(Origin(BadMoment::ThrottlingSpell)),
    Some(Origin(BadMoment::DroppedConnections)),
    Some(Origin(BadMoment::SlowListings)),
    Some(Origin(BadMoment::HungStage)),
    Some(Origin(BadMoment::DeadStage)),
    None,
    None,
    None,
];

/// Deals all its cards, in a random order, before any comes again.
struct Deck<T: 'static> {
    all: &'static [T],
    left: Vec<T>,
}

impl<T: Copy> Deck<T> {
    fn of(all: &'static [T]) -> Self {
        Self { all, left: Vec::new() }
    }

    fn draw(&mut self, rng: &mut Rng) -> T {
        if self.left.is_empty() {
            self.left = self.all.to_vec();
        }
        self.left.swap_remove(rng.usize(..self.left.len()))
    }
}

pub struct Nemesis {
    rng: Rng,
    of_nodes: Deck<Kind>,
    of_stores: Deck<Option<Kind>>,
    destructive: Deck<Kind>,
    mortals: Deck<usize>,
}

impl Nemesis {
    pub fn new(rng: Rng) -> Self {
        Self::of(rng, &OF_NODES, &OF_STORES)
    }

    pub fn of(rng: Rng, of_nodes: &'static [Kind], of_stores: &'static [Option<Kind>]) -> Self {
        let destructive = Deck::of(&[StageRot, DiskLoss]);
        Self {
            rng,
            of_nodes: Deck::of(of_nodes),
            of_stores: Deck::of(of_stores),
            destructive,
            mortals: Deck::of(&MORTALS),
        }
    }

    /// Breaks something, waits, and mends it. Only a destructive strike may cost a staged write.
    pub async fn strike(
        &mut self,
        world: &mut World,
        history: &Arc<Mutex<History>>,
        is_destructive: bool,
    ) -> Result<()> {
        let kind = if is_destructive { &mut self.destructive } else { &mut self.of_nodes }.draw(&mut self.rng);
        let is_fatal = matches!(kind, Kill | PowerCut | DiskLoss);
        let node = if is_fatal { self.mortals.draw(&mut self.rng) } else { self.rng.usize(..NODES) };
        let of_stores = self.of_stores.draw(&mut self.rng);
        let is_long = matches!(kind, DiskHang | Freeze | Partition) && self.rng.u8(..3) == 0;
        let length = if is_long { LONG } else { Duration::from_millis(self.rng.u64(500..1500)) };
        let (began, gate, may_alice_read) = (Instant::now(), Gate::default(), self.rng.bool());
        println!("{:7.2} s  {kind:?} of node {node}, with {of_stores:?}, for {length:?}", history.lock().age());
        history.lock().note_faults([kind].into_iter().chain(of_stores), is_destructive.then_some(node));

        let alice = User::new(&keys("alice")).allow(if may_alice_read { &[Action::Read] } else { &[] }, THROUGH);
        history.lock().set_alice(may_alice_read, || world.site.far.set_user(alice));
        let breaks_stage = matches!(of_stores, Some(Origin(moment)) if moment.is_of_stage());
        if breaks_stage {
            world.set("stage_deadline_ms", STAGE_DEADLINE_MS).await?;
        }
        history.lock().is_stage_broken = breaks_stage;
        if let Some(kind) = of_stores {
            self.trouble_stores(world, history, kind, &gate);
        }
        let is_cut_from_stores = kind == Partition && self.rng.bool();
        if is_cut_from_stores {
            for store in [&world.site.far, &world.site.near] {
                let is_its = move |request: &Logged| request.access_key.iter().any(|key| users_at(node).contains(key));
                store.fail_always(Fault::HoldRequest(gate.clone()), is_its);
            }
        }
        // Under the cap, a key that is written again is written again long before its move would land.
        if of_stores == Some(LateMoves) {
            world.set("no_bandwidth_cap", 1).await?;
        }
        let outcome = self.trouble_node(world, kind, node, length).await;
        [&world.site.far, &world.site.near].iter().for_each(|store| store.clear_faults());
        gate.open();
        if of_stores == Some(LateMoves) && outcome.is_ok() {
            world.set("no_bandwidth_cap", 0).await?;
        }
        history.lock().is_stage_broken = false;
        if breaks_stage && outcome.is_ok() {
            world.set("stage_deadline_ms", 0).await?;
        }

        let hinders_all = !breaks_stage
            && of_stores.is_some_and(|kind| {
                !matches!(kind, LateMoves | Origin(BadMoment::LostReads | BadMoment::SlowListings))
            });
        for excused in (0..NODES).filter(|index| hinders_all || (*index == node && is_fatal)) {
            history.lock().excuse(excused, began..Instant::now());
        }
        outcome
    }

    async fn trouble_node(&mut self, world: &mut World, kind: Kind, node: usize, length: Duration) -> Result<()> {
        let machine = &mut world.machines[node];
        match kind {
            Kill | PowerCut | DiskLoss => {
                // First the stores' fault has its effect, so that there is more to lose.
                sleep(length / 2).await;
                machine.kill().await?;
                match kind {
                    PowerCut => machine.disk.drop_unsynced()?,
                    DiskLoss => machine.disk.replace()?,
                    _ => machine.disk.set_trouble(None),
                }
                sleep(length / 2).await;
                [&world.site.far, &world.site.near].iter().for_each(|store| store.clear_faults());
                machine.node.restart().await?;
            }
            Calm => sleep(length).await,
            Freeze => {
                machine.node.process.signal(Signal::STOP)?;
                sleep(length).await;
                machine.node.process.signal(Signal::CONT)?;
            }
            CacheRot | StageRot => {
                let (folder, times) = if kind == CacheRot { ("cache", CACHE_FLIPS) } else { ("state", 1) };
                for _ in 0..times {
                    tokio::task::block_in_place(|| machine.disk.flip_bits(folder))?;
                    sleep(length / times).await;
                }
            }
            Partition => {
                world.network.isolate(Some(node));
                sleep(length).await;
                world.network.isolate(None);
            }
            _ => {
                machine.disk.set_trouble(Some(match kind {
                    DiskFull => Trouble::Full,
                    DiskHang => Trouble::Hung,
                    _ => Trouble::Failing { percent: [2, 10, 100][self.rng.usize(..3)] },
                }));
                sleep(length).await;
                machine.disk.set_trouble(None);
            }
        }
        Ok(())
    }

    fn trouble_stores(&mut self, world: &World, history: &Arc<Mutex<History>>, kind: Kind, gate: &Gate) {
        let cut = self.rng.usize(1..20_000);
        let (faults, is_open_to): (_, fn(&Logged) -> bool) = match kind {
            Origin(moment) => return moment.set(&world.site, gate, &mut self.rng),
            Throttling => (vec![Fault::Error(503, "SlowDown"), Fault::EarlyError(503, "SlowDown")], |_| true),
            Resets => (vec![Fault::DropRequest, Fault::DropReply], |_| true),
            Truncation => (vec![Fault::CutBody(cut), Fault::CutBody(cut % 100), Fault::CutBody(cut * 100)], |_| true),
            Stalls => {
                let holds = [Fault::HoldRequest, Fault::HoldReply].map(|hold| hold(gate.clone()));
                ([&holds[..], &[Fault::HoldBody(cut, gate.clone())]].concat(), |_| true)
            }
            LateMoves => (vec![Fault::HoldRequest(gate.clone()); 8], |request| {
                let is_last_call = request.method == if request.param("uploadId").is_some() { "POST" } else { "PUT" };
                let is_by_node = request.access_key.as_ref().is_some_and(|key| key.starts_with("node-"));
                is_last_call && is_by_node && request.path.starts_with("data/") && !is_probe(request)
            }),
            // Amazon S3 does this to a Complete, a copy and a DeleteObjects only.
            _ => (vec![Fault::ErrorIn200; 3], |request| {
                (request.method == "POST" && request.param("uploads").is_none())
                    || request.header("x-amz-copy-source").is_some()
            }),
        };
        // Each fault takes a fifth of the requests that those before it have left.
        for (fault, store) in faults.iter().flat_map(|fault| [(fault, &world.site.far), (fault, &world.site.near)]) {
            let (rng, history) = (Mutex::new(self.rng.fork()), history.clone());
            store.fail_always(fault.clone(), move |request| {
                let is_struck = is_open_to(request) && rng.lock().u8(..5) == 0;
                if is_struck && kind == LateMoves {
                    history.lock().note_late_move(&request.path);
                }
                is_struck
            });
        }
    }
}

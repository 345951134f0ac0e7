//! The fault suite: three real nodes under readers, writers and faults. `docs/testing.md` describes it.
//!
//! `NEARSIDE_TEST_SECONDS` and `NEARSIDE_TEST_SEED` give longer and other runs. The seed fixes the faults and each
//! client's choices, but not how they interleave. The argument `mutants` runs those instead, or the ones
//! named after it.

#[allow(dead_code, unused_imports, unused_macros, reason = "most of it is for the other tests")]
#[path = "../it/support/mod.rs"]
mod support;

mod clients;
mod data_set;
mod disk;
mod history;
mod leaks;
mod listings;
mod mutants;
mod nemesis;
mod network;
mod origins;
mod round;
mod world;

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fastrand::Rng;

use history::Tally;
use nemesis::{Nemesis, SURVIVOR};
use round::Round;
use support::*;
use world::World;

const IS_CONFINED: &str = "NEARSIDE_TEST_IS_CONFINED";
/// Enough for every kind of fault to come up.
const MIN_ROUNDS: u64 = 4;
/// In the other rounds nothing excuses a loss.
const ROUNDS_PER_DESTRUCTION: u64 = 2;
/// A run that has none of one of these has not tested what it claims.
const MUST_HAPPEN: [&str; 8] = [
    "listings checked",
    "changes acknowledged",
    "reads: hit",
    "reads: miss",
    "reads: peer",
    "reads: staged",
    "revoked readers kept out",
    "trespassers refused",
];

fn main() -> Result<()> {
    if std::env::var_os(IS_CONFINED).is_none() {
        // In namespaces of its own it may mount, and no mount or node outlives it.
        let error = std::process::Command::new("unshare")
            .args(["--map-root-user", "--mount", "--pid", "--mount-proc", "--kill-child"])
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(IS_CONFINED, "1")
            .exec();
        return Err(error).context("cannot run unshare, from util-linux");
    }
    let (seed, seconds) =
        (setting("NEARSIDE_TEST_SEED", fastrand::u64(..1 << 32))?, setting("NEARSIDE_TEST_SECONDS", 60)?);
    println!("NEARSIDE_TEST_SEED={seed}");
    let (runtime, rng) = (tokio::runtime::Runtime::new()?, Rng::with_seed(seed));
    let outcome = match std::env::args().nth(1).as_deref() {
        None => runtime.block_on(run(rng, Duration::from_secs(seconds))),
        Some("mutants") => runtime.block_on(mutants::run(rng, std::env::args().skip(2).collect())),
        Some(other) => anyhow::bail!("the first argument can only be `mutants`, not `{other}`"),
    };
    outcome.with_context(|| format!("with the seed {seed}"))
}

async fn run(mut rng: Rng, length: Duration) -> Result<()> {
    let (mut world, mut nemesis) = (World::start(&mut rng, None).await?, Nemesis::new(rng.fork()));
    clients::put_fixed_objects(&world.site.far);
    world.until_whole().await?;
    let descriptors = leaks::descriptors(&world.machines[SURVIVOR].node)?.len();
    let (began, mut tally, mut memory, mut previous) = (Instant::now(), Tally::new(), Vec::<usize>::new(), None);
    for number in 1.. {
        let is_last = number > MIN_ROUNDS && began.elapsed() > length;
        let strikes = [false, false, false, false, number % ROUNDS_PER_DESTRUCTION == 0];
        let round = match is_last {
            false => Some(Round::play(number, strikes, &mut world, &mut nemesis, &mut rng).await?),
            true => None,
        };
        memory.extend(round.iter().flat_map(|round| &round.memory));
        if let Some(previous) = std::mem::replace(&mut previous, round) {
            previous
                .close(&world)
                .await?
                .into_iter()
                .for_each(|(what, count)| *tally.entry(what).or_default() += count);
        }
        if is_last {
            break;
        }
        println!("round {number} holds, at {} s", began.elapsed().as_secs());
    }
    tally.iter().for_each(|(what, count)| println!("{count:8}  {what}"));
    for what in MUST_HAPPEN {
        ensure!(tally.contains_key(what), "the run had no \"{what}\"");
    }
    leaks::check_memory(memory)?;
    leaks::check_at_rest(world, descriptors).await?;
    println!("no promise was broken in {} s", began.elapsed().as_secs());
    Ok(())
}

//! Whether the node that is never killed gives back what it takes.

use std::path::PathBuf;

use anyhow::ensure;

use crate::nemesis::SURVIVOR;
use crate::support::*;
use crate::world::World;

/// Those of 20 rounds.
const LONG_RUN_SAMPLES: usize = 200;
/// Each is 0 on a node that has nothing to do.
const GAUGES: [&str; 5] = [
    "nearside_connections",
    "nearside_client_memory_bytes",
    "nearside_fills_in_flight",
    "nearside_pending_writes",
    "nearside_pending_bytes",
];

/// Once its clients, peers and stores are gone, the node may hold no more than it did when it had just started.
pub async fn check_at_rest(world: World, at_start: usize) -> Result<()> {
    let World { mut machines, site, .. } = world;
    let node = &machines[SURVIVOR].node;
    for gauge in GAUGES {
        node.until_zero(gauge).await.context("a leak")?;
    }
    let survivor = machines.swap_remove(SURVIVOR);
    drop((machines, site));
    let held = || descriptors(&survivor.node);
    let given_back = until("its descriptors are closed", async || Ok(held()?.len() <= at_start)).await;
    println!("descriptors of node {SURVIVOR}: {at_start} at the start, {} at rest", held()?.len());
    given_back.with_context(|| format!("a leak: node {SURVIVOR} holds {:?}", held()))
}

/// What the node has open, but for the one descriptor that it may keep for each file of its cache, and its pipes.
pub fn descriptors(node: &Node) -> Result<Vec<PathBuf>> {
    let is_cached = |file: &PathBuf| file.iter().any(|folder| folder == "blocks" || folder == "segments");
    let mut allowed: Vec<_> = node.files().into_iter().filter(is_cached).collect();
    // One that is being appended to may be open for its readers too.
    allowed.extend(allowed.clone().into_iter().filter(|file| file.extension().is_some_and(|it| it == "data")));
    let open = node.process.open_files()?;
    let is_for_sending = |file: &&PathBuf| file.to_string_lossy().starts_with("pipe:") || *file == "/dev/null";
    // The standard streams, both ends of a pipe for each thread that sends, and where those are emptied.
    let most = 3 + 2 * std::thread::available_parallelism()?.get() + 1;
    allowed.extend(open.iter().filter(is_for_sending).take(most).cloned());
    let mut take = |file: &PathBuf| allowed.iter().position(|it| it == file).map(|at| allowed.swap_remove(at));
    Ok(open.into_iter().filter(|file| take(file).is_none()).collect())
}

/// The caches fill throughout a run of a minute, which adds 20 to 40 %. In a long run they are full after a quarter.
pub fn check_memory(mut samples: Vec<usize>) -> Result<()> {
    let quarter = samples.len() / 4;
    let median = |samples: &mut [usize]| *samples.select_nth_unstable(quarter / 2).1 / MIB;
    let medians: Vec<_> = samples.rchunks_exact_mut(quarter).take(4).map(median).rev().collect();
    println!("MiB of memory of node {SURVIVOR}, by quarters of the run: {medians:?}");
    let most = if samples.len() < LONG_RUN_SAMPLES { medians[0] * 8 / 5 } else { medians[1] * 5 / 4 };
    ensure!(medians[3] <= most, "a leak: node {SURVIVOR} takes more and more memory");
    Ok(())
}

//! Shows that the suite can fail: nodes run with one safeguard left out, and it must name the promise that breaks.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fastrand::Rng;

use crate::clients;
use crate::nemesis::{Kind, Nemesis};
use crate::round::Round;
use crate::support::*;
use crate::world::{EXCLUSIVE, ON_ONE_DISK, ON_TWO_DISKS, World};

/// Long, because only a failing run waits it out.
const DEADLINE: Duration = Duration::from_secs(120);
/// A round is judged at its end, so a short one is judged sooner.
const STRIKES: usize = 2;

struct Mutant {
    /// Of its switch in the source, after `mutant_`.
    name: &'static str,
    /// The faults that the safeguard is there for.
    of_nodes: &'static [Kind],
    of_stores: &'static [Option<Kind>],
    /// Where to write, if only some rules need it.
    prefixes: Option<&'static [&'static str]>,
    findings: &'static [&'static str],
}

const MUTANTS: [Mutant; 9] = [
    Mutant {
        name: "no_unsent_writes",
        of_nodes: &[Kind::Kill],
        of_stores: &[None],
        prefixes: None,
        findings: &["a stale answer", "a wrong listing"],
    },
    Mutant {
        name: "no_data_sync",
        of_nodes: &[Kind::PowerCut],
        of_stores: &[None],
        prefixes: Some(&[ON_ONE_DISK]),
        findings: &["a lost write"],
    },
    Mutant {
        name: "no_folder_sync",
        of_nodes: &[Kind::PowerCut],
        of_stores: &[None],
        prefixes: Some(&[ON_ONE_DISK]),
        findings: &["a lost write"],
    },
    Mutant {
        name: "no_move_condition",
        of_nodes: &[Kind::Calm],
        of_stores: &[Some(Kind::LateMoves)],
        prefixes: Some(&[ON_TWO_DISKS]),
        findings: &["a lost write", "a resurrected delete"],
    },
    Mutant {
        name: "no_origin_fence",
        // A mover that hears of the later call aborts its own upload.
        of_nodes: &[Kind::Partition],
        of_stores: &[Some(Kind::LateMoves)],
        prefixes: Some(&[EXCLUSIVE]),
        findings: &["a lost write", "a resurrected delete"],
    },
    Mutant {
        name: "no_permit_check",
        of_nodes: &[Kind::Calm],
        of_stores: &[None],
        prefixes: None,
        findings: &["a wrongly allowed read"],
    },
    Mutant {
        name: "no_listing_invalidation",
        of_nodes: &[Kind::Calm],
        of_stores: &[None],
        prefixes: None,
        findings: &["a wrong listing"],
    },
    Mutant {
        name: "no_listing_permit",
        of_nodes: &[Kind::Calm],
        of_stores: &[None],
        prefixes: None,
        findings: &["a wrongly allowed listing"],
    },
    Mutant {
        name: "no_checksum",
        of_nodes: &[Kind::CacheRot],
        of_stores: &[None],
        prefixes: None,
        findings: &["a wrong byte"],
    },
];

/// With no names, all of them.
pub async fn run(mut rng: Rng, mut names: Vec<String>) -> Result<()> {
    if names.is_empty() {
        names = MUTANTS.iter().map(|mutant| mutant.name.into()).collect();
    }
    let mut lines = Vec::new();
    for name in names {
        let mutant = MUTANTS.iter().find(|mutant| mutant.name == name).with_context(|| format!("no mutant {name}"))?;
        let began = Instant::now();
        let (round, finding) = mutant.catch(&mut rng).await.with_context(|| format!("the mutant {name} was missed"))?;
        lines.push(format!("{name} was caught in round {round}, after {} s, as {finding}", began.elapsed().as_secs()));
    }
    println!("{}", lines.join("\n"));
    Ok(())
}

impl Mutant {
    async fn catch(&self, rng: &mut Rng) -> Result<(u64, &'static str)> {
        let mut world = World::start(rng, Some(self.name)).await?;
        world.prefixes = self.prefixes.unwrap_or(world.prefixes);
        let mut nemesis = Nemesis::of(rng.fork(), self.of_nodes, self.of_stores);
        clients::put_fixed_objects(&world.site.far);
        world.until_whole().await?;
        let (began, mut number) = (Instant::now(), 0);
        loop {
            ensure!(began.elapsed() < DEADLINE, "{number} rounds found nothing");
            number += 1;
            if let Err(error) = Round::play(number, [false; STRIKES], &mut world, &mut nemesis, rng).await {
                let report = format!("{error:#}");
                let Some(finding) = self.findings.iter().find(|finding| report.contains(*finding)) else {
                    bail!(error)
                };
                return Ok((number, finding));
            }
        }
    }
}

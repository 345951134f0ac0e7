//! Which nodes' disks hold a new write.

use std::sync::Arc;

use crate::config::Rule;
use crate::s3::fingerprint;
use crate::staging::Staging;
use crate::staging::rule_probe::Plan;
use crate::staging::store::{Mirror, PeerDisk, Store};
use crate::staging::write_through::WriteThroughReason;

/// So that a cluster of full disks does not cost a call to each for every write.
const MAX_REFUSALS: usize = 4;

impl Staging {
    /// The peers that could hold a copy, in the order in which to ask them.
    ///
    /// The nodes of a zone form a ring by the hashes of their names, and each asks those that follow it. So every node
    /// holds as much for others as they do for it, few pairs of nodes share a write, and a rename finds its source on
    /// the disks that it needs.
    fn candidates(&self) -> Vec<String> {
        let (view, own) = (self.cluster.view(), self.cluster.info());
        let place = |name: &str| fingerprint(&[name.as_bytes()]);
        let peers = view.up.iter();
        let mut peers: Vec<_> = peers.filter_map(|peer| peer.health().info).filter(|it| it.name != own.name).collect();
        peers.sort_by_cached_key(|peer| (peer.zone != own.zone, place(&peer.name).wrapping_sub(place(&own.name))));
        peers.dedup_by(|left, right| left.name == right.name);
        peers.iter().map(|peer| peer.name.clone()).collect()
    }

    /// Says so, if too few nodes are up for the rule's copies.
    pub(super) fn lack_of_holders(&self, rule: &Rule) -> Option<String> {
        let (view, copies) = (self.cluster.view(), rule.stage_copies());
        if copies > 1 && !view.old.is_empty() {
            return Some("a node of release 0.1 is up, and could not read a write with several copies".to_owned());
        }
        let up = 1 + view.up.len();
        (up < copies).then(|| {
            format!("stage_copies = {copies} needs {copies} nodes, and {up} can take a copy; with stage_copies = 1, one disk is enough")
        })
    }

    /// The stage for a new write or upload, with room claimed for `data_name`.
    pub(super) async fn place(
        &self,
        plan: &Plan,
        data_name: &str,
        size: u64,
    ) -> Result<Arc<dyn Store>, WriteThroughReason> {
        if !plan.store().reserve(data_name, size).await {
            self.make_room();
            return Err(WriteThroughReason::Full);
        }
        let (mut holders, copies) = (vec![plan.store().clone()], plan.rule().stage_copies());
        let candidates = if copies > 1 { self.candidates() } else { Vec::new() };
        let mut candidates = candidates.iter().take(copies - 1 + MAX_REFUSALS);
        while holders.len() < copies {
            let Some(node) = candidates.next() else {
                for holder in &holders {
                    // It gives up the claim.
                    let _ = holder.delete(data_name).await;
                }
                return Err(WriteThroughReason::Copies);
            };
            let disk = PeerDisk::of_node(node, &self.cluster);
            if disk.reserve(data_name, size).await {
                holders.push(Arc::new(disk));
            }
        }
        Ok(Mirror::of(holders))
    }
}

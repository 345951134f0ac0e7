//! Three nodes, each on a disk of its own, with a far store as their origin and a near one as a stage.

use anyhow::ensure;
use fastrand::Rng;
use rustix::process::Signal;

use crate::disk::{Disk, Trouble};
use crate::network::Network;
use crate::support::pool::{self, Port};
use crate::support::staging::{Site, Stage};
use crate::support::*;

pub const NODES: usize = 3;
/// Objects that never change, and together outgrow the caches.
pub const FIXED: &str = "data/fixed/";
/// Objects that change, under a rule by which the nodes share what they know of them.
pub const SHARED: &str = "data/shared/";
/// May read those for the start of each round.
pub const REVOKED: &str = "carol";
pub const THROUGH: &str = "data/through/";
pub const ON_ONE_DISK: &str = "data/disk/";
pub const ON_TWO_DISKS: &str = "data/copies/";
/// On two disks too, and the origin ignores conditions here.
pub const EXCLUSIVE: &str = "data/exclusive/";
pub const IN_BUCKET: &str = "data/bucket/";
const PREFIXES: &[&str] = &[ON_ONE_DISK, ON_ONE_DISK, ON_TWO_DISKS, EXCLUSIVE, EXCLUSIVE, IN_BUCKET, THROUGH];

const LISTED: &str = "[[rule]]\nprefix = \"data/listed/\"\nlist_max_age = \"forever\"\n";
/// The cap keeps writes pending for long enough to meet a fault.
const RULES: &str = r#"
[[rule]]
prefix = "data/fixed/"
max_age = "forever"
grant = "prefix"
[[rule]]
prefix = "data/shared/"
max_age = "forever"
grant = "prefix"
stale_if_error = "1h"
[[rule]]
prefix = "data/disk/"
stage = "disk"
stage_min_size = "1KiB"
stage_copies = 1
stage_overwrites = true
[[rule]]
prefix = "data/copies/"
stage = "disk"
stage_min_size = "1KiB"
[[rule]]
prefix = "data/exclusive/"
stage = "disk"
stage_min_size = "1KiB"
exclusive = true
[[rule]]
prefix = "data/bucket/"
stage = "s3://near/stage"
stage_min_size = "1KiB"
[staging]
bandwidth = "200KB/s"
"#;

/// Each node and its clients have keys of their own, by which a store can tell whose request it has.
pub fn users_at(node: usize) -> [String; 2] {
    [format!("client-{node}"), format!("node-{node}")]
}

pub struct Machine {
    pub disk: Disk,
    pub node: Node,
    _ports: [Port; 2],
}

impl Machine {
    /// Whatever the disk was doing at that moment fails.
    pub async fn kill(&mut self) -> Result<()> {
        self.check_alive()?;
        self.node.process.signal(Signal::KILL)?;
        self.disk.set_trouble(Some(Trouble::Failing { percent: 100 }));
        self.node.process.exit().await.map(drop)
    }

    pub fn check_alive(&mut self) -> Result<()> {
        let log = self.node.process.log();
        let panic = log.find("panicked").map(|at| log[at..].lines().take(3).collect::<String>());
        ensure!(panic.is_none() && !self.node.process.has_ended()?, "a node ended or panicked: {panic:?}");
        Ok(())
    }
}

impl Drop for Machine {
    /// A process cannot end while the disk holds a call of its.
    fn drop(&mut self) {
        self.disk.set_trouble(None);
        let _ = self.node.process.kill();
    }
}

pub struct World {
    pub machines: Vec<Machine>,
    pub network: Network,
    pub site: Site,
    /// The writers choose among these.
    pub prefixes: &'static [&'static str],
}

impl World {
    pub async fn start(rng: &mut Rng, mutant: Option<&str>) -> Result<Self> {
        let (site, network) = (Site::start(Stage::Bucket).await?, Network::default());
        site.far.behave(|store| store.ignores_conditions_under = EXCLUSIVE.strip_prefix("data/"));
        let ports = (0..NODES).map(|_| Ok([Port::reserve()?, Port::reserve()?])).collect::<Result<Vec<_>>>()?;
        let peer_ports: Vec<_> = ports.iter().map(|[_, peer]| peer.addr()).collect();
        let mut machines = Vec::new();
        for (index, ports) in ports.into_iter().enumerate() {
            let mut peers = Vec::new();
            for other in (0..NODES).filter(|other| *other != index) {
                peers.push(network.link([index, other], peer_ports[other]).await?);
            }
            let [client, name] = users_at(index);
            site.far.set_user(User::admin(&keys(&client)));
            [&site.far, &site.near].iter().for_each(|store| store.set_user(User::admin(&keys(&name))));
            let mut setup = site.setup_without_rule()?;
            let disk = Disk::new(&setup.path("disk"), rng.fork())?;
            setup.listen = ports[0].addr().to_string();
            (setup.cache_dirs, setup.cache_size) = (vec![setup.path("disk/cache")], "48MiB");
            setup.edit = |config| config.replace("/state\"", "/disk/state\"");
            setup.io = if index == NODES - 1 { "threads" } else { "auto" };
            for user in [client.as_str(), REVOKED] {
                setup.identities +=
                    &format!("[[identity]]\naccess_key = {user:?}\nsecret_key = {:?}\n", keys(user).secret_key);
            }
            setup.tables = [LISTED, RULES].concat();
            setup.env = pool::credentials(&name).into();
            setup.hedges = true;
            setup.env.extend(mutant.map(|mutant| ("NEARSIDE_TEST_SWITCH", format!("mutant_{mutant}"))));
            pool::join(&mut setup, &name, peer_ports[index], &peers);
            // The last node's links are encrypted, and the others carry checksums.
            setup.tables += &format!("encrypt = {}\n", index == NODES - 1);
            machines.push(Machine { disk, node: setup.start().await?, _ports: ports });
        }
        // Without the writes that ask for a single copy, no fault excuses a loss.
        let prefixes = if setting("NEARSIDE_TEST_ONE_COPY", 1)? == 0 { &PREFIXES[2..] } else { PREFIXES };
        Ok(Self { machines, network, site, prefixes })
    }

    pub async fn set(&self, switch: &str, value: u64) -> Result<()> {
        futures_util::future::try_join_all(self.nodes().map(|node| node.set(switch, value))).await.map(drop)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.machines.iter().map(|machine| &machine.node)
    }

    /// One for each node, with every right.
    pub fn clients(&self) -> Vec<Client> {
        self.nodes().enumerate().map(|(index, node)| node.client(&users_at(index)[0])).collect()
    }

    /// Waits until every node reaches the others.
    pub async fn until_whole(&self) -> Result<()> {
        for node in self.nodes() {
            until("no peer is down", async || {
                Ok(node.metric("nearside_peers", &["state=\"pooled\""]).await? == (NODES - 1) as f64)
            })
            .await?;
        }
        Ok(())
    }
}

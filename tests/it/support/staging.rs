//! A far store, a near one for the stage, and nodes with a rule that stages everything under `data/`.

use serde_json::Value;

use super::*;

pub const POINTER_BYTES: usize = 613;
pub const POINTER_HEADER: &str = "x-amz-meta-nearside-pending";
/// The rule's `stage_min_size`.
pub const MIN_STAGED: usize = KIB;
pub const SLOW: usize = 64 * KIB;
/// The least size of a part that is not the last.
pub const PART: usize = 5 * MIB;

const ONE_COPY: &str = "stage_copies = 1\n";

/// The names of the `crash_at_` switches, in the order of a write's steps.
pub const CRASH_STEPS: [&str; 8] =
    ["data_stored", "recorded", "committed", "settled", "move_begun", "part_moved", "moved", "record_freed"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Bucket,
    Disk,
}

/// Makes a test for each stage of every named `async fn(Stage) -> Result<()>`.
macro_rules! on_both_stages {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn bucket() -> anyhow::Result<()> {
                super::$name(super::Stage::Bucket).await
            }

            #[tokio::test]
            async fn disk() -> anyhow::Result<()> {
                super::$name(super::Stage::Disk).await
            }
        }
    )+};
}
pub(crate) use on_both_stages;

/// The two stores. On both, `admin` and the nodes' own user `node` may do anything.
pub struct Site {
    pub stage: Stage,
    pub far: Store,
    pub near: Store,
    pub direct: Client,
}

impl Site {
    pub async fn start(stage: Stage) -> Result<Self> {
        let (far, near) = (new_store().await?, Store::start(None).await?);
        near.create_bucket("near");
        [&far, &near].iter().for_each(|store| store.set_user(User::admin(&keys("node"))));
        Ok(Self { stage, direct: Client::new(far.addr(), Some(keys("admin"))), far, near })
    }

    /// A node that knows both stores and has no rule.
    pub fn setup_without_rule(&self) -> Result<Setup> {
        let mut setup = Setup::new(&format!("http://{}", self.far.addr()))?;
        setup.origin = format!(
            "buckets = [\"data\"]\n[[origin]]\nendpoint = \"http://{}\"\nregion = \"us-east-1\"\nbuckets = [\"near\"]",
            self.near.addr()
        );
        setup.env.push(("AWS_ACCESS_KEY_ID", "node".into()));
        setup.env.push(("AWS_SECRET_ACCESS_KEY", keys("node").secret_key));
        let name = setup.home.path().file_name().unwrap_or_default().display().to_string();
        setup.env.push(("NEARSIDE_CLUSTER_NAME", name));
        Ok(setup)
    }

    /// `more` follows the rule's keys, so it may hold further keys and then further tables. Unless it says otherwise,
    /// one disk is enough.
    pub fn setup(&self, more: &str) -> Result<Setup> {
        let stage = if self.stage == Stage::Disk { "disk" } else { "s3://near/stage" };
        let copies = if self.stage == Stage::Disk && !more.contains("stage_copies") { ONE_COPY } else { "" };
        let mut setup = self.setup_without_rule()?;
        setup.tables =
            format!("[[rule]]\nprefix = \"data/\"\nstage = {stage:?}\nstage_min_size = \"1KiB\"\n{copies}{more}\n");
        Ok(setup)
    }

    /// Starts a node that stages overwrites too, and waits for its probe.
    pub async fn node(&self) -> Result<Node> {
        self.node_with("stage_overwrites = true").await
    }

    /// Starts a node whose moves take minutes unless they are hurried, for writes of [`SLOW`] bytes or more.
    pub async fn slow_node(&self) -> Result<Node> {
        self.node_with("stage_overwrites = true\n[staging]\nbandwidth = \"100B/s\"").await
    }

    pub async fn node_with(&self, more: &str) -> Result<Node> {
        let node = self.setup(more)?.start().await?;
        node.be_patient_with_stages().await?;
        node.until_staging().await?;
        Ok(node)
    }

    /// Starts nodes named `node-0` and so on that know each other. On disks they keep the default number of copies.
    pub async fn cluster(&self, count: usize, more: &str) -> Result<(Vec<Node>, Vec<pool::Port>)> {
        let ports = (0..count).map(|_| pool::Port::reserve()).collect::<Result<Vec<_>>>()?;
        let peers: Vec<_> = ports.iter().map(pool::Port::addr).collect();
        let start = async |(index, listen): (usize, &std::net::SocketAddr)| {
            let mut setup = self.setup(more)?;
            if !more.contains("stage_copies") {
                setup.tables = setup.tables.replace(ONE_COPY, "");
            }
            setup.top += "shutdown_grace = \"300ms\"\n";
            pool::join(&mut setup, &format!("node-{index}"), *listen, &peers);
            setup.start().await
        };
        let nodes = futures_util::future::try_join_all(peers.iter().enumerate().map(start)).await?;
        for node in &nodes {
            node.set("peer_deadline_ms", 30_000).await?;
            node.be_patient_with_stages().await?;
            pool::until_peers(node, "pooled", count - 1).await?;
            node.until_staging().await?;
        }
        Ok((nodes, ports))
    }

    /// The bytes that moves have sent, or are trying to.
    pub fn moved_bytes(&self) -> usize {
        let moves = self.far.requests().into_iter().filter(is_move);
        moves.filter_map(|request| request.header("content-length")?.parse::<usize>().ok()).sum()
    }

    /// Keeps every move's data waiting at the origin until the gate opens.
    pub fn hold_moves(&self) -> Gate {
        let gate = Gate::default();
        self.far.fail_always(Fault::HoldRequest(gate.clone()), is_move);
        gate
    }

    /// Makes every move fail, until `clear_faults`.
    pub fn fail_moves(&self) {
        self.far.fail_always(Fault::Error(500, "InternalError"), is_move);
    }

    pub fn is_pointer(&self, path: &str) -> bool {
        self.far.object(path).is_some_and(|object| object.header(POINTER_HEADER).is_some())
    }

    /// The names of what the node's stage holds, such as `data/...` and `writes/...`.
    pub fn staged(&self, node: &Node) -> Vec<String> {
        let paths = match self.stage {
            Stage::Bucket => self.near.keys("near"),
            Stage::Disk => node.files().iter().map(|path| path.display().to_string()).collect(),
        };
        paths.iter().filter_map(|path| Some(path.rsplit_once("stage/")?.1.to_owned())).collect()
    }

    /// The name of the one thing in a folder of the stage.
    pub fn only(&self, node: &Node, folder: &str) -> String {
        let names: Vec<_> = self.staged(node).into_iter().filter(|name| name.starts_with(folder)).collect();
        assert_eq!(names.len(), 1, "{names:?}");
        names[0].clone()
    }

    /// Changes the bytes of something in the stage, or removes it if `change` gives `None`.
    pub fn spoil(&self, node: &Node, name: &str, change: impl FnOnce(Vec<u8>) -> Option<Vec<u8>>) -> Result<()> {
        let (file, path) = (node.setup.path(&format!("state/stage/{name}")), format!("near/stage/{name}"));
        let before = match self.stage {
            Stage::Bucket => self.near.data(&path).context("not in the stage")?.to_vec(),
            Stage::Disk => std::fs::read(&file)?,
        };
        match (self.stage, change(before)) {
            (Stage::Bucket, Some(bytes)) => drop(self.near.put(&path, bytes)),
            (Stage::Bucket, None) => self.near.remove(&path),
            (Stage::Disk, Some(bytes)) => std::fs::write(file, bytes)?,
            (Stage::Disk, None) => std::fs::remove_file(file)?,
        }
        Ok(())
    }

    /// Sets the origin's clock and the node's this far ahead.
    pub async fn set_clocks(&self, node: &Node, seconds: u64) -> Result<()> {
        self.far.behave(|store| store.date_offset_s = seconds as i64);
        node.set("clock_offset_s", seconds).await
    }

    pub fn count(&self, matches: impl Fn(&Logged) -> bool) -> usize {
        self.far.requests().iter().filter(|request| matches(request)).count()
    }

    /// Waits until neither the stage nor an open upload at the origin holds anything.
    pub async fn until_clean(&self, node: &Node) -> Result<()> {
        self.until_clean_but_for(node, |_| false).await
    }

    /// Passes over the things in the stage whose names `may_stay` picks.
    pub async fn until_clean_but_for(&self, node: &Node, may_stay: impl Fn(&str) -> bool) -> Result<()> {
        let staged = || self.staged(node).into_iter().filter(|name| !may_stay(name));
        let left = || staged().chain(self.far.open_uploads("data")).collect::<Vec<_>>();
        until("nothing is left behind", async || Ok(left().is_empty())).await.with_context(|| left().join(" "))
    }

    /// Lets days pass until the stage has let go of what crashes left in it.
    pub async fn until_swept(&self, node: &Node) -> Result<()> {
        let mut days = 7;
        let swept = until("the stage is swept", async || {
            days += 1;
            self.set_clocks(node, days * 86_400).await?;
            Ok(self.staged(node).is_empty())
        });
        node.until_staging().await?;
        swept.await.with_context(|| self.staged(node).join(" "))
    }

    /// Waits, without hurrying the move, until the origin holds `data` itself.
    pub async fn until_moved(&self, path: &str, data: &Bytes) -> Result<()> {
        until(&format!("{path} has moved"), async || Ok(self.far.data(path).as_ref() == Some(data))).await
    }
}

/// A node answers a read of lost data with a 500 of its own. Every such answer counts, whatever its words.
pub fn is_loss(reply: &Reply) -> bool {
    reply.status == 500 && reply.elements("Message").iter().any(|message| message.starts_with("nearside:"))
}

pub fn is_probe(request: &Logged) -> bool {
    request.path.contains(".nearside-probe-")
}

/// The PUT of a move, or of one of its parts.
pub fn is_move(request: &Logged) -> bool {
    request.method == "PUT" && request.access_key.as_deref() == Some("node") && !is_probe(request)
}

/// The call with which a move lands.
pub fn is_landing(request: &Logged) -> bool {
    let is_last_call = request.method == if request.param("uploadId").is_some() { "POST" } else { "PUT" };
    is_last_call && request.access_key.as_deref() == Some("node") && !is_probe(request)
}

pub fn is_commit(request: &Logged) -> bool {
    request.method == "PUT" && request.header(POINTER_HEADER).is_some()
}

/// A site with one node, and `admin`'s client for it.
pub async fn staging(stage: Stage) -> Result<(Site, Node, Client)> {
    let site = Site::start(stage).await?;
    let node = site.node().await?;
    let via = node.client("admin");
    Ok((site, node, via))
}

/// The same with a node whose writes stay pending until they are hurried.
pub async fn slow_staging(stage: Stage) -> Result<(Site, Node, Client)> {
    let site = Site::start(stage).await?;
    let node = site.slow_node().await?;
    let via = node.client("admin");
    Ok((site, node, via))
}

/// Writes [`SLOW`] new bytes.
pub async fn put_new(client: &Client, path: &str) -> Result<Bytes> {
    let data = pattern(fastrand::u64(..), SLOW);
    client.put(path, data.clone()).await?.ok().map(|_| data)
}

pub fn etag_of(data: &Bytes) -> String {
    Object::new(data.clone()).etag
}

/// The ETag of an upload whose one part has this ETag.
pub fn etag_of_one_part(etag: &str) -> String {
    let md5 = hex::decode(etag.trim_matches('"')).unwrap_or_default();
    format!("\"{}-1\"", etag_of(&md5.into()).trim_matches('"'))
}

impl Upload {
    pub async fn with_headers(client: &Client, path: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let create = client.post(path, "").query("uploads", "");
        let create = headers.iter().fold(create, |create, (name, value)| create.header(name, value));
        let id = create.await?.ok()?.element("UploadId")?;
        Ok(Self { client: client.clone(), path: path.into(), id, listed_parts: String::new() })
    }

    /// The same upload id and list of parts, for another caller, node or key.
    pub fn by(&self, client: &Client, path: &str) -> Self {
        Self { client: client.clone(), path: path.into(), id: self.id.clone(), listed_parts: self.listed_parts.clone() }
    }

    pub async fn add_with_checksum(&mut self, number: u32, data: Bytes, algorithm: Algorithm) -> Result<()> {
        let (checksum, name) = (algorithm.of(&data), algorithm.name());
        let reply = self.part(number).header(&algorithm.header(), &checksum).body(data).await?;
        let etag = reply.is(200).has(&algorithm.header(), &checksum).etag();
        self.listed_parts += &format!(
            "<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag><Checksum{name}>{checksum}</Checksum{name}></Part>"
        );
        Ok(())
    }
}

/// An upload of `data` in parts of the least size, ready to be completed.
pub async fn upload_in_parts(client: &Client, path: &str, data: &Bytes) -> Result<Upload> {
    let mut upload = Upload::create(client, path).await?;
    for (part, number) in data.chunks(PART).zip(1..) {
        upload.add(number, data.slice_ref(part)).await?;
    }
    Ok(upload)
}

/// The last line of a flush's reply.
pub fn last_line(reply: Reply) -> Result<Value> {
    Ok(serde_json::from_str(reply.ok()?.text().lines().last().context("an empty reply")?)?)
}

impl Node {
    /// The `staging` part of `/status`.
    pub async fn staging(&self) -> Result<Value> {
        Ok(last_line(self.admin().get("status").await?)?["staging"].take())
    }

    /// On a busy machine a slow stage is no dead one.
    pub async fn be_patient_with_stages(&self) -> Result<()> {
        self.set("stage_deadline_ms", 30_000).await
    }

    pub async fn until_staging(&self) -> Result<()> {
        until("the probe has passed", async || Ok(self.staging().await?["rules"][0]["is_staging"] == true)).await
    }

    /// Waits until a field of the status has this value.
    pub async fn until_status(&self, field: &str, value: u64) -> Result<()> {
        until(&format!("{field} is {value}"), async || Ok(self.staging().await?[field] == value)).await
    }

    /// Runs a command of the binary on this node, and gives whether it succeeded and all that it printed.
    pub async fn command(&self, args: &[&str]) -> Result<(bool, String)> {
        let mut command = std::process::Command::new(binary());
        command.args(args);
        let mut env = self.setup.env.clone();
        env.push(("NEARSIDE_ADMIN", self.admin.to_string()));
        env.push(("NEARSIDE_CONFIG", self.setup.path("nearside.toml").display().to_string()));
        let mut process = Process::spawn(command, self.setup.home.path(), &env)?;
        Ok((process.exit().await?.success(), process.output() + &process.log()))
    }

    /// Flushes, and gives the failures.
    pub async fn try_flush(&self) -> Result<Vec<String>> {
        let mut last = last_line(self.admin().post("flush", "").await?)?;
        anyhow::ensure!(last["done"] == true, "the flush broke off at {last}");
        Ok(serde_json::from_value(last["failures"].take())?)
    }

    pub async fn flush(&self) -> Result<()> {
        let failures = self.try_flush().await?;
        anyhow::ensure!(failures.is_empty(), "the flush failed: {failures:?}");
        Ok(())
    }

    /// Kills the node, and leaves it an empty disk.
    pub fn lose_disk(&mut self) -> Result<()> {
        self.process.kill()?;
        Ok(std::fs::remove_dir_all(self.setup.path("state"))?)
    }

    pub async fn written_through(&self, reason: &str) -> Result<f64> {
        self.metric("nearside_write_through_total", &[&format!("reason={reason:?}")]).await
    }
}

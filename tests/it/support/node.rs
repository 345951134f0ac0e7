//! Runs the real binary, with a clean environment and temporary folders.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nearside::internals::disk::folder::temporary_on_disk;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::TempDir;

use super::metrics::Scrape;
use super::stored::{Stored, files_under, stored_in};
use super::{Client, keys, until};

const NOBODY: u32 = 65_534;

pub fn binary() -> PathBuf {
    std::env::var_os("NEARSIDE_TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_nearside").into(), PathBuf::from)
}

/// How to start a node. The strings are lines of TOML.
pub struct Setup {
    pub home: TempDir,
    pub listen: String,
    /// More keys for the top level.
    pub top: String,
    pub cache_dirs: Vec<PathBuf>,
    pub cache_size: &'static str,
    pub io: &'static str,
    pub endpoint: String,
    /// More keys for the first `[[origin]]`.
    pub origin: String,
    pub identities: String,
    /// More tables, at the end of the file.
    pub tables: String,
    /// A last change to the whole file.
    pub edit: fn(String) -> String,
    pub env: Vec<(&'static str, String)>,
    pub args: Vec<String>,
    /// Shell commands, such as `ulimit`, that run first.
    pub prelude: &'static str,
    /// Makes `io_uring_setup` fail with this errno, as a container's seccomp profile does.
    pub io_uring_errno: Option<i32>,
    /// Runs as `nobody` if the tests run as root.
    pub unprivileged: bool,
    /// Off by default, as a hedge would get past the gate at which a test holds a read.
    pub hedges: bool,
}

impl Setup {
    pub fn new(endpoint: &str) -> Result<Self> {
        let home = tempfile::Builder::new().prefix("nearside-test-").tempdir_in(temporary_on_disk())?;
        let identity =
            |name| format!("[[identity]]\naccess_key = {name:?}\nsecret_key = {:?}\n", keys(name).secret_key);
        Ok(Self {
            listen: "127.0.0.1:0".into(),
            top: String::new(),
            cache_dirs: vec![home.path().join("cache")],
            cache_size: "1GiB",
            io: "auto",
            endpoint: endpoint.into(),
            origin: String::new(),
            identities: ["admin", "alice", "bob"].map(identity).concat(),
            tables: String::new(),
            edit: |text| text,
            env: Vec::new(),
            args: Vec::new(),
            prelude: "",
            io_uring_errno: None,
            unprivileged: false,
            hedges: false,
            home,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Writes a file under the node's home, and returns its path.
    pub fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub async fn start(self) -> Result<Node> {
        let mut process = self.spawn()?;
        let (listen, admin) = process.addresses().await?;
        Ok(Node { process, listen, admin, setup: self })
    }

    /// Starts a node that must refuse to run, and returns the one line in which it says why.
    pub async fn refusal(&self) -> Result<String> {
        let mut process = self.spawn()?;
        let status = process.exit().await?;
        let log = process.log();
        ensure!(status.code().is_some_and(|code| code != 0), "the node ended with {status}: {log}");
        ensure!(log.lines().count() == 1 && log.starts_with("nearside: "), "not one line with the cause: {log}");
        Ok(log)
    }

    fn config(&self) -> String {
        let Self { listen, top, cache_dirs, cache_size, io, endpoint, origin, identities, tables, .. } = self;
        let state_dir = self.path("state");
        (self.edit)(format!(
            "listen = {listen:?}\nadmin = \"127.0.0.1:0\"\nstate_dir = {state_dir:?}\n{top}\n\
             [cache]\ndirs = {cache_dirs:?}\nsize = {cache_size:?}\nmemory = \"16MiB\"\nio = {io:?}\n\
             [[origin]]\nendpoint = {endpoint:?}\nregion = \"us-east-1\"\n{origin}\n{identities}\n{tables}\n"
        ))
    }

    /// Writes the config file, at a stroke.
    pub fn save(&self) -> Result<PathBuf> {
        fs::rename(self.write("nearside.toml.new", &self.config()), self.path("nearside.toml"))?;
        Ok(self.path("nearside.toml"))
    }

    fn spawn(&self) -> Result<Process> {
        self.spawn_as(&["serve"])
    }

    /// Starts a command that takes `--config`, as the node itself would be started.
    pub fn spawn_as(&self, words: &[&str]) -> Result<Process> {
        let config = self.save()?;
        let mut command = Command::new("/bin/sh");
        let mut program = binary();
        if self.unprivileged && rustix::process::geteuid().is_root() {
            // The build folder may be closed to other users.
            program = self.path("nearside");
            let copied = Command::new("cp").arg(binary()).arg(&program).status()?;
            ensure!(copied.success(), "cannot copy the binary");
            std::os::unix::fs::chown(self.home.path(), Some(NOBODY), Some(NOBODY))?;
            command.uid(NOBODY).gid(NOBODY);
        }
        command.arg("-ec").arg(format!("{}\nexec \"$@\"", self.prelude)).arg("sh").arg(program);
        command.args(words).arg("--config").arg(config).args(&self.args);
        let mut env = self.env.clone();
        env.extend((!self.hedges).then(|| ("NEARSIDE_TEST_SWITCH_HEDGES", "no_hedges".into())));
        let spawn = || Process::spawn(command, self.home.path(), &env);
        let Some(errno) = self.io_uring_errno else { return spawn() };
        // A filter binds the thread that sets it and that thread's children, so it gets a thread of its own.
        let filtered = || forbid_io_uring(errno).and_then(|()| spawn());
        std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
    }
}

fn forbid_io_uring(errno: i32) -> Result<()> {
    let calls = [(libc::SYS_io_uring_setup, Vec::new())].into();
    let refusal = SeccompAction::Errno(errno as u32);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// A child process, killed when dropped. Its log is shown if the test fails.
pub struct Process {
    child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Process {
    pub fn spawn(mut command: Command, home: &Path, env: &[(&str, String)]) -> Result<Self> {
        let (stdout, stderr) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
        let child = command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", home)
            .env("TMPDIR", home)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .envs(env.iter().cloned())
            .current_dir(home)
            .stdin(Stdio::null())
            .stdout(File::create(&stdout)?)
            .stderr(File::create(&stderr)?)
            .spawn()?;
        Ok(Self { child, stdout, stderr })
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap_or_default()).into_owned()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }

    pub fn terminate(&self) -> Result<()> {
        self.signal(Signal::TERM)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    pub async fn exit(&mut self) -> Result<ExitStatus> {
        until("the process ends", async || self.has_ended()).await?;
        Ok(self.child.wait()?)
    }

    pub fn bytes_from_disk(&self) -> Result<u64> {
        let io = fs::read_to_string(format!("/proc/{}/io", self.child.id()))?;
        Ok(io.lines().find_map(|line| line.strip_prefix("read_bytes: ")).context("no read_bytes")?.parse()?)
    }

    pub fn open_descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.child.id()))?.count())
    }

    /// What each descriptor stands for.
    #[allow(dead_code, reason = "it is for the fault suite")]
    pub fn open_files(&self) -> Result<Vec<PathBuf>> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.child.id()))?.flatten();
        Ok(links.filter_map(|link| fs::read_link(link.path()).ok()).collect())
    }

    pub fn lowest_free_descriptor(&self) -> Result<u64> {
        let is_free = |number: &u64| fs::read_link(format!("/proc/{}/fd/{number}", self.child.id())).is_err();
        (0..u64::MAX).find(is_free).context("no descriptor is free")
    }

    /// Sets the soft limit of open files, as if something else in the process had taken all above it.
    pub fn limit_descriptors(&self, count: u64) -> Result<()> {
        let limit = Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) };
        Ok(prlimit(Some(Pid::from_child(&self.child)), Resource::Nofile, limit).map(drop)?)
    }

    /// The name of each thread, and the CPUs that it may run on.
    pub fn threads(&self) -> Result<Vec<(String, String)>> {
        let of_task = |task: fs::DirEntry| {
            let status = fs::read_to_string(task.path().join("status")).ok()?;
            let field = |name| Some(status.split_once(name)?.1.split_whitespace().next()?.to_owned());
            field("Name:").zip(field("Cpus_allowed_list:"))
        };
        Ok(fs::read_dir(format!("/proc/{}/task", self.child.id()))?.flatten().filter_map(of_task).collect())
    }

    /// The most anonymous and file-backed memory that the process has had resident.
    pub fn peak_memory(&self) -> Result<usize> {
        self.memory("VmHWM")
    }

    /// A field of the process's status, in bytes.
    pub fn memory(&self, field: &str) -> Result<usize> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib = status.split_once(&format!("{field}:")).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(kib.with_context(|| format!("no {field}"))?.parse::<usize>()? << 10)
    }

    async fn addresses(&mut self) -> Result<(SocketAddr, SocketAddr)> {
        let announced = |log: String| {
            // A line of JSON is read as if it were text.
            let log = log.replace("\":\"", "=").replace('"', " ");
            let line = log.split_inclusive('\n').find(|line| line.contains("listen=") && line.ends_with('\n'))?;
            let field = |name| line.split_once(name)?.1.split_whitespace().next()?.parse().ok();
            field("listen=").zip(field("admin="))
        };
        until("the node listens", async || Ok(announced(self.log()).is_some() || self.has_ended()?)).await?;
        announced(self.log()).with_context(|| format!("the node did not start: {}", self.log()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
        // The test harness shows this only for a test that fails.
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        println!("--- end of the node's log ---\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
    }
}

pub struct Node {
    pub process: Process,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub setup: Setup,
}

impl Node {
    pub fn client(&self, user: &str) -> Client {
        Client::new(self.listen, Some(keys(user)))
    }

    pub fn anonymous(&self) -> Client {
        Client::new(self.listen, None)
    }

    pub fn admin(&self) -> Client {
        Client::new(self.admin, None)
    }

    /// Kills the process with SIGKILL if it still runs, and starts another from `setup`. The ports change.
    pub async fn restart(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process = self.setup.spawn()?;
        (self.listen, self.admin) = self.process.addresses().await?;
        Ok(())
    }

    pub async fn scrape(&self) -> Result<Scrape> {
        Scrape::new(self.admin().get("metrics").await?.ok()?.text())
    }

    /// The sum of a metric's samples that have all of `labels`, each written as `name="value"`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<f64> {
        Ok(self.scrape().await?.values(name, labels)?.iter().sum())
    }

    pub async fn until_zero(&self, name: &str) -> Result<()> {
        until(&format!("{name} is 0"), async || Ok(self.metric(name, &[]).await? == 0.0)).await
    }

    /// Waits until whatever was fetched is in the cache.
    pub async fn settle(&self) -> Result<()> {
        self.until_zero("nearside_fills_in_flight").await
    }

    /// Waits until the peer has heard of every write through this node.
    pub async fn until_told(&self, peer: &str) -> Result<()> {
        let is_told = async || Ok(self.admin().get(&format!("testing/told/{peer}")).await?.text() == "yes");
        until(&format!("{peer} is told"), is_told).await
    }

    /// Sets one of the knobs of the `testing` feature.
    pub async fn set(&self, knob: &str, value: u64) -> Result<()> {
        self.admin().post(&format!("testing/{knob}"), "").query("value", value).await?.ok().map(drop)
    }

    pub async fn status(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.admin().get("status").await?.ok()?.text())?)
    }

    /// Starts a command that takes `--admin`.
    pub fn spawn_command(&self, words: &[&str]) -> Result<Process> {
        let mut command = Command::new(binary());
        command.args(words).arg("--admin").arg(self.admin.to_string());
        Process::spawn(command, self.setup.home.path(), &self.setup.env)
    }

    /// The blocks whose bytes are on its disks.
    pub fn blocks(&self) -> Vec<Stored> {
        self.setup.cache_dirs.iter().flat_map(|dir| stored_in(dir)).filter(|it| !it.is_record).collect()
    }

    pub fn records(&self) -> Vec<Stored> {
        self.setup.cache_dirs.iter().flat_map(|dir| stored_in(dir)).filter(|it| it.is_record).collect()
    }

    /// Whether any of its files holds these bytes.
    pub fn keeps(&self, bytes: &[u8]) -> bool {
        let holds = |file| fs::read(file).is_ok_and(|all| memchr::memmem::find(&all, bytes).is_some());
        self.files().into_iter().any(holds)
    }

    /// Every file that the node keeps, in its caches and its state.
    pub fn files(&self) -> Vec<PathBuf> {
        self.setup.cache_dirs.iter().chain([&self.setup.path("state")]).flat_map(|dir| files_under(dir)).collect()
    }
}

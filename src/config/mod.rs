//! Settings: the config file, what overrides it, and their defaults. `docs/configuration.md` describes each key.

pub mod archive;
#[cfg(test)]
pub mod chart_schema;
pub mod check;
pub mod cluster;
pub mod cpus;
pub mod datasets;
pub mod digests;
pub mod file;
pub mod kubernetes;
pub mod load;
pub mod rules;
pub mod typed;
pub mod values;

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

pub use cluster::{Cluster, PeerEntry, lone_name, read_cluster_secret};
pub use kubernetes::Kubernetes;

pub use digests::Digests;
pub use load::Overrides;
pub use rules::{Grant, GuardChoice, Rule, Rules};
pub use values::{Address, Bandwidth, Endpoint, Period, Region, Secret, Size, Stage};

pub const DEFAULT_ADMIN: &str = "127.0.0.1:7374";

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Address,
    pub admin: Address,
    #[serde(deserialize_with = "typed::path_key")]
    pub state_dir: PathBuf,
    /// A Unix socket on which `nearside exec` can hand in keys.
    #[serde(deserialize_with = "typed::path_key")]
    pub socket: Option<PathBuf>,
    /// Hosts under which `bucket.HOST` is a virtual-host request.
    pub domains: Vec<String>,
    pub shutdown_grace: Period,
    /// Absent: one for each CPU that the process may use.
    pub threads: Option<NonZeroU16>,
    pub cpus: Option<cpus::Cpus>,
    pub tls: Option<Tls>,
    pub cache: Cache,
    pub cluster: Option<Spanned<Cluster>>,
    pub kubernetes: Kubernetes,
    #[serde(rename = "origin", deserialize_with = "some_origins")]
    pub origins: Vec<Spanned<Origin>>,
    #[serde(rename = "identity")]
    pub identities: Vec<Spanned<Identity>>,
    /// Each has its rule in `rules`, once the file is loaded.
    #[serde(deserialize_with = "datasets::key")]
    datasets: Vec<crate::s3::Prefix>,
    #[serde(rename = "rule")]
    pub rules: Rules,
    pub staging: Staging,
    pub prices: archive::Prices,
    pub log: Log,
    #[serde(skip)]
    pub digests: Digests,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Address(SocketAddr::from(([127, 0, 0, 1], 7373))),
            admin: DEFAULT_ADMIN.parse().expect("a valid constant"),
            state_dir: user_dir("XDG_STATE_HOME", ".local/state", "/var/lib"),
            socket: None,
            domains: Vec::new(),
            shutdown_grace: Period(std::time::Duration::from_secs(30)),
            threads: None,
            cpus: None,
            tls: None,
            cache: Cache::default(),
            cluster: None,
            kubernetes: Kubernetes::default(),
            origins: Vec::new(),
            identities: Vec::new(),
            datasets: Vec::new(),
            rules: Rules::default(),
            staging: Staging::default(),
            prices: archive::Prices::default(),
            log: Log::default(),
            digests: Digests::default(),
        }
    }
}

fn user_dir(variable: &str, under_home: &str, without_home: &str) -> PathBuf {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base = set(variable).or_else(|| Some(set("HOME")?.join(under_home)));
    base.unwrap_or_else(|| without_home.into()).join("nearside")
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    #[serde(deserialize_with = "typed::path_key")]
    pub cert_file: PathBuf,
    #[serde(deserialize_with = "typed::path_key")]
    pub key_file: PathBuf,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    #[serde(deserialize_with = "typed::paths_key")]
    pub dirs: Vec<PathBuf>,
    pub size: Size,
    pub memory: Size,
    pub io: Io,
    /// The file systems of `dirs` are encrypted, so SSE-KMS objects may be cached.
    pub encrypted_disk: bool,
}

impl Default for Cache {
    fn default() -> Self {
        let dirs = vec![user_dir("XDG_CACHE_HOME", ".cache", "/var/cache")];
        Self { dirs, size: Size(10 << 30), memory: Size(512 << 20), io: Io::Auto, encrypted_disk: false }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Staging {
    pub size: Size,
    pub bandwidth: Bandwidth,
}

impl Default for Staging {
    fn default() -> Self {
        Self { size: Size(100 << 30), bandwidth: Bandwidth(None) }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub access: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Io {
    Auto,
    Uring,
    Threads,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Origin {
    /// Absent: Amazon S3 in `region`.
    pub endpoint: Option<Endpoint>,
    pub region: Option<Region>,
    pub buckets: Vec<String>,
    #[serde(deserialize_with = "typed::name_key")]
    pub profile: Option<String>,
    #[serde(deserialize_with = "typed::path_key")]
    pub ca_file: Option<PathBuf>,
    pub addressing: Addressing,
    pub sts_endpoint: Option<Endpoint>,
    /// The node's own access key and secret, in place of any that it would look for. Only the demo sets them.
    #[serde(skip)]
    pub own_keys: Option<(String, Secret)>,
}

impl Origin {
    /// Whether it says which store it is, and is not Amazon S3 for want of that.
    pub fn is_named(&self) -> bool {
        self.endpoint.is_some() || self.region.is_some()
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self {
            endpoint: None,
            region: None,
            buckets: vec!["*".to_owned()],
            profile: None,
            ca_file: None,
            addressing: Addressing::Auto,
            sts_endpoint: None,
            own_keys: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Addressing {
    Auto,
    Path,
    Virtual,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    #[serde(deserialize_with = "typed::name_key")]
    pub access_key: String,
    /// Always set once the file is loaded, from `secret_key_file` if need be.
    pub secret_key: Option<Secret>,
    #[serde(default, deserialize_with = "typed::path_key")]
    secret_key_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "typed::name_key")]
    pub profile: Option<String>,
    #[serde(default, deserialize_with = "typed::name_key")]
    pub role_arn: Option<String>,
}

/// An empty list is what a template leaves when its values are missing, so it must not stand for Amazon S3.
fn some_origins<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Spanned<Origin>>, D::Error> {
    let origins = Some(Vec::deserialize(deserializer)?).filter(|origins| !origins.is_empty());
    origins.ok_or_else(|| de::Error::custom("`origin` is an empty list; name the store with `endpoint`"))
}

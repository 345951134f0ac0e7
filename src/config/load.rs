//! From a file and flags to checked settings.

use std::path::{Path, PathBuf};

use anyhow::Context;
use toml::{Table, Value};

use crate::config::digests::Digests;
use crate::config::values::{Address, Endpoint, Size};
use crate::config::{Addressing, Config, LogFormat, check, datasets, file, typed};
use crate::s3::Prefix;

// What flags and variables say. It beats the file. A doc comment here would go into `--help`.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Overrides {
    /// The S3 store behind the proxy [default: Amazon S3]
    #[arg(long, env = "NEARSIDE_ORIGIN", value_name = "URL", hide_env_values = true)]
    pub origin: Option<Endpoint>,
    /// Whether requests to the store name the bucket in the path or in the host [default: auto]
    #[arg(long, env = "NEARSIDE_ADDRESSING", value_name = "STYLE")]
    pub addressing: Option<Addressing>,
    /// Where jobs reach the proxy [default: 127.0.0.1:7373]
    #[arg(long, env = "NEARSIDE_LISTEN", value_name = "ADDR")]
    pub listen: Option<Address>,
    /// Where health, metrics and admin routes are served [default: 127.0.0.1:7374]
    #[arg(long, env = "NEARSIDE_ADMIN", value_name = "ADDR")]
    pub admin: Option<Address>,
    /// A cache folder; repeat it, or use commas, for several disks [default: ~/.cache/nearside]
    #[arg(long = "cache-dir", env = "NEARSIDE_CACHE_DIR", value_name = "DIR", value_delimiter = ',')]
    #[arg(value_parser = typed::path_flag())]
    pub cache_dirs: Vec<PathBuf>,
    /// The size of all cache folders together [default: 10GiB]
    #[arg(long, env = "NEARSIDE_CACHE_SIZE", value_name = "SIZE")]
    pub cache_size: Option<Size>,
    /// A prefix whose objects never change and all have the same readers; repeat it, or use commas, for several
    #[arg(long = "dataset", env = "NEARSIDE_DATASET", value_name = "s3://BUCKET/PREFIX", value_delimiter = ',')]
    #[arg(value_parser = datasets::parse)]
    pub datasets: Vec<Prefix>,
    /// How the log on standard error is written [default: text]
    #[arg(long, env = "NEARSIDE_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    /// Write a line of JSON for each request to standard output
    #[arg(long, env = "NEARSIDE_ACCESS_LOG")]
    pub access_log: bool,
}

impl Config {
    pub fn load(file: Option<&Path>, overrides: Overrides) -> anyhow::Result<Self> {
        let text = file.map(file::read_text).transpose().context("cannot read the config file")?.unwrap_or_default();
        let mut config = Self::parse_with(&text, file.unwrap_or(Path::new("")), &overrides)?;
        if let Some(file) = file.filter(|_| config.digests.is_empty() && overrides.origin.is_none()) {
            anyhow::bail!(
                "{} is empty, or has only comments; name the store with `endpoint` under [[origin]]",
                file.display()
            );
        }
        config.listen = overrides.listen.unwrap_or(config.listen);
        config.admin = overrides.admin.unwrap_or(config.admin);
        config.cache.size = overrides.cache_size.unwrap_or(config.cache.size);
        config.log.format = overrides.log_format.unwrap_or(config.log.format);
        config.log.access |= overrides.access_log;
        if !overrides.cache_dirs.is_empty() {
            config.cache.dirs = overrides.cache_dirs;
        }
        if let Some(addressing) = overrides.addressing {
            anyhow::ensure!(config.origins.len() == 1, "--addressing cannot say which of the file's origins it is for");
            anyhow::ensure!(
                config.origins[0].get_ref().is_named(),
                "--addressing is given, but no store; name it with --origin, or as `endpoint` under [[origin]]"
            );
            config.origins[0].get_mut().addressing = addressing;
        }
        Ok(config)
    }

    /// `file` is named in errors, and relative paths start at its folder.
    pub fn parse(text: &str, file: &Path) -> anyhow::Result<Self> {
        Self::parse_with(text, file, &Overrides::default())
    }

    /// Takes the overrides that the checks must see.
    fn parse_with(text: &str, file: &Path, overrides: &Overrides) -> anyhow::Result<Self> {
        let located = |fault: file::Fault| anyhow::anyhow!(fault.describe(text, file));
        let mut config: Self = toml::from_str(text).map_err(|error| located(error.into()))?;
        config.anchor_paths(file.parent().unwrap_or(Path::new("")));
        let written = toml::from_str(text).map_err(|error| located(error.into()))?;
        for dataset in config.datasets.iter().chain(&overrides.datasets) {
            config.rules.add_dataset(dataset, &written).map_err(located)?;
        }
        check::complete(&mut config).map_err(located)?;
        if let Some(endpoint) = &overrides.origin {
            anyhow::ensure!(config.origins.len() == 1, "--origin cannot say which of the file's origins it replaces");
            config.origins[0].get_mut().endpoint = Some(endpoint.clone());
        }
        check::no_blank_origin(&written, &config).map_err(located)?;
        config.digests = Digests::of(&written, &config);
        Ok(config)
    }

    fn anchor_paths(&mut self, folder: &Path) {
        let paths = std::iter::once(&mut self.state_dir)
            .chain(&mut self.socket)
            .chain(&mut self.cache.dirs)
            .chain(self.cluster.iter_mut().flat_map(|cluster| cluster.get_mut().paths()))
            .chain([&mut self.kubernetes.service_account_dir])
            .chain(self.tls.iter_mut().flat_map(|tls| [&mut tls.cert_file, &mut tls.key_file]))
            .chain(self.origins.iter_mut().filter_map(|origin| origin.get_mut().ca_file.as_mut()))
            .chain(self.identities.iter_mut().filter_map(|identity| identity.get_mut().secret_key_file.as_mut()));
        paths.for_each(|path| *path = folder.join(&*path));
    }
}

impl Digests {
    fn of(written: &Table, config: &Config) -> Self {
        let mut digests = Self::default();
        for (name, value) in written {
            match value {
                Value::Table(table) => digests.add_table(name, "", table),
                Value::Array(items) if items.iter().all(Value::is_table) => {
                    for (index, table) in items.iter().filter_map(Value::as_table).enumerate() {
                        // A rule is known by its prefix, so that one more of them changes only the keys that it has.
                        let rule = config.rules.iter().nth(index).filter(|_| name == "rule");
                        let place = rule.map_or_else(|| index.to_string(), |rule| format!("{:?}", rule.prefix));
                        digests.add_table(name, &place, table);
                    }
                }
                _ => digests.add(name, value.to_string().as_bytes()),
            }
        }
        for secret in config.identities.iter().filter_map(|identity| identity.get_ref().secret_key.as_ref()) {
            digests.add("identity.secret_key", secret.reveal().as_bytes());
        }
        for origin in &config.origins {
            digests.add_file("origin.ca_file", origin.get_ref().ca_file.as_deref());
        }
        if let Some(tls) = &config.tls {
            digests.add_file("tls.cert_file", Some(&tls.cert_file));
            digests.add_file("tls.key_file", Some(&tls.key_file));
        }
        if let Some(cluster) = config.cluster.as_ref().map(toml::Spanned::get_ref) {
            digests.add_file("cluster.secret_file", Some(&cluster.secret_file));
            digests.add_file("cluster.cert_file", cluster.cert_file.as_deref());
            digests.add_file("cluster.key_file", cluster.key_file.as_deref());
            digests.add_file("cluster.ca_file", cluster.ca_file.as_deref());
        }
        digests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        Config::parse(text, Path::new("n.toml")).unwrap_err().to_string()
    }

    #[test]
    fn every_example_loads() {
        let examples: Vec<_> = std::fs::read_dir("config").unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(examples.len() >= 2);
        for example in examples {
            let config = Config::load(Some(&example), Overrides::default()).unwrap();
            assert!(config.origins[0].get_ref().endpoint.is_some(), "{example:?}");
        }
    }

    #[test]
    fn an_error_names_file_line_and_nearest_name() {
        assert_eq!(error("\n[cache]\nsise = \"1GiB\""), "n.toml:3: unknown key `sise`; did you mean `size`?");
        assert_eq!(error("[cache]\nio = \"urign\""), "n.toml:2: unknown value `urign`; did you mean `uring`?");
        assert!(error("[cache]\nsize = \"6 TiBs\"").starts_with("n.toml:2: `6 TiBs` is not a size"));
        assert!(error("\n\n[[identity]]\naccess_key = \"a\"").starts_with("n.toml:3: "));
    }

    #[test]
    fn a_value_that_would_be_misread_is_refused() {
        assert!(error("state_dir = ''").starts_with("n.toml:1: a path is empty"));
        assert!(error("[cache]\ndirs = ['a', '']").starts_with("n.toml:2: a path is empty"));
        assert!(error("[[rule]]\nprefix = 'b/'\nmax_age = '10M'").starts_with("n.toml:3: `10M` could mean minutes"));
        for domain in ["*.s3.test", ".s3.test", "s3.test:7373", "http://s3.test", ""] {
            assert!(error(&format!("domains = ['{domain}']")).contains("in `domains` is not a host's name"));
        }
        assert_eq!(Config::parse("domains = ['S3.Test']", Path::new("")).unwrap().domains, ["s3.test", "localhost"]);
    }

    #[test]
    fn a_pasted_space_or_quote_is_named() {
        assert!(error("\nlisten\u{a0}= '127.0.0.1:1'").ends_with("the line has a no-break space; type a plain one"));
        assert!(error("state_dir = \u{201c}state\u{201d}").ends_with("the line has a curly quote; type a plain one"));
    }

    #[test]
    fn an_error_never_repeats_a_secret() {
        for value in ["12345", "\"12345", "x12345", "[12345]"] {
            let message = error(&format!("[[identity]]\naccess_key = \"a\"\nsecret_key = {value}\n"));
            assert!(message.starts_with("n.toml:3: ") && !message.contains("12345"), "{message}");
        }
        assert!(!error("identity = [\"a:12345\"]").contains("12345"));
        assert!(!error("[[origin]]\nendpoint = \"http://a:12345@host\"").contains("12345"));
    }
}

//! The routes of the S3, admin and peer ports. Each hands a request to its flow.

pub mod access_log;
pub mod admin_port;
pub mod authority;
pub mod batch;
pub mod borrowers;
pub mod control;
pub mod hand_in;
pub mod hit;
pub mod lend;
pub mod observe;
pub mod peer_port;
pub mod prefix;
pub mod reply;
pub mod s3_port;
pub mod status;
pub mod sts;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::auth::Keyring;
use crate::fetch::Sources;
use crate::origin::Origins;
use crate::read::Reader;
use crate::read::prefix_prefetch::PrefixPrefetcher;
use crate::staging::Staging;
use crate::write::Writer;

/// The parts of a running node that its routes use.
pub struct Proxy {
    pub keyring: Arc<Keyring>,
    pub origins: Arc<Origins>,
    pub sources: Arc<Sources>,
    pub staging: Arc<Staging>,
    pub reader: Reader,
    pub prefetcher: Arc<PrefixPrefetcher>,
    pub writer: Writer,
    pub domains: Vec<String>,
    pub started: Instant,
    pub reload_status: Mutex<ReloadStatus>,
}

/// How the running settings stand to the files.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ReloadStatus {
    /// Why the files as they are now were turned down.
    pub error: Option<String>,
    /// Keys whose new values are not in force.
    pub needs_restart: BTreeSet<String>,
}

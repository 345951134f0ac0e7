//! nearside, a node-local S3 proxy for training clusters. The product is the `nearside` command; see the README.
//!
//! `docs/architecture.md` says what each module is for, and which may import which.

// Only `internals` makes these lints take the crate's types for a public interface.
#![cfg_attr(feature = "testing", allow(clippy::len_without_is_empty, clippy::new_without_default))]

mod access;
mod api;
mod auth;
mod backoff;
mod cache;
mod cli;
mod clock;
mod cluster;
mod config;
#[cfg(not(feature = "testing"))]
mod demo;
#[cfg(feature = "testing")]
pub mod demo;
mod descriptors;
mod disk;
mod faults;
mod fetch;
mod hashing;
mod listing;
mod live;
mod metadata;
mod net;
mod node;
mod origin;
mod read;
mod s3;
mod staging;
mod telemetry;
mod tier;
mod warm;
mod write;

/// For the tests, the fuzz targets and the benchmarks. Not a stable interface.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod internals {
    macro_rules! export {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }

    export!(
        access, auth, cache, clock, cluster, config, disk, fetch, listing, metadata, net, origin, s3, staging,
        telemetry, warm
    );
}

/// Runs the `nearside` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}

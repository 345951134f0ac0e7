//! Small objects and records, packed into append-only files that are evicted and rewritten whole.

pub mod backlog;
pub mod clean;
pub mod file;
pub mod format;
pub mod index;
pub mod load;
pub mod read;
pub mod store;
pub mod table;

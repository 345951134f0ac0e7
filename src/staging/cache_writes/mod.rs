//! `cache_writes`: caches a write that goes through, so that whoever reads it next need not fetch it back.
//!
//! Its body is spooled as it passes (`writer.rs`), and the parts of an upload wait for its Complete (`parts.rs`). Only
//! once the origin has confirmed the write and named its version do the bytes become blocks (`fill.rs`).

pub mod fill;
pub mod parts;
pub mod writer;

pub use fill::WriteCache;
pub use writer::CacheWriter;

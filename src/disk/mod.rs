//! Disk I/O that never blocks a runtime thread, and files whose bytes are checked before they are sent.

pub mod checked;
pub mod direct;
pub mod engine;
pub mod entry;
pub mod folder;
pub mod health;
pub mod label;
pub mod marks;
pub mod pages;
pub mod pipe;
pub mod pool;
pub mod ring;
pub mod trailer;
pub mod trust;
pub mod writer;

pub use checked::{CheckedFile, FileError, MAX_SPAN_BYTES, Span};
pub use direct::DIRECT_ALIGNMENT;
pub use engine::{Disk, Engine};
pub use entry::Entry;
pub use label::Labelled;
pub use marks::Reading;
pub use trailer::{CHUNK_BYTES, checksum, stored_size};
pub use trust::TrustedFile;
pub use writer::CheckedWriter;

//! A staged multipart upload, from its Create to its Complete.
//!
//! An upload that cannot stay staged is handed to the origin under the same id: further parts go straight there, and
//! those already staged follow at the Complete.

pub mod abort;
pub mod authorize;
pub mod complete;
pub mod create;
pub mod error;
pub mod home;
pub mod journal;
pub mod list_parts;
pub mod list_uploads;
pub mod open_uploads;
pub mod part;
pub mod upload;

//! S3's wire format, as types and parsers that do no I/O.

pub mod batch;
pub mod checksum;
pub mod chunked;
pub mod class;
pub mod condition;
pub mod date;
pub mod error;
pub mod form;
pub mod headers;
pub mod listing;
pub mod loan;
pub mod local_name;
pub mod multipart;
pub mod operation;
pub mod plain_read;
pub mod range;
pub mod reply;
pub mod sigv4;
pub mod source;
pub mod stream;
pub mod target;
pub mod xml;

pub use checksum::{Algorithm, Checksum, Hasher, fingerprint, from_base64, is_checksum_header, to_base64};
pub use class::{STANDARD, needs_restore, tiers_by_access};
pub use condition::{WRONG_ETAG, same_etag};
pub use error::S3Error;
pub use form::Form;
pub use headers::{
    CONTENT_MD5, COPY_SOURCE, HeadersExt, REQUEST_ID, bears_on_permission, filtered, is_hop_by_hop, version_in,
};
pub use listing::{Listed, Page};
pub use multipart::{MAX_PART_BYTES, MAX_PARTS, MIN_PART_BYTES, PartName, etag_of_bytes, etag_of_parts};
pub use operation::Operation;
pub use range::{ByteRange, content_range, number, parse_content_range, range_header, range_in};
pub use reply::{Reply, empty_reply, xml_reply};
pub use sigv4::{Canonical, Credentials, Signature, SigningKey, UNSIGNED_PAYLOAD};
pub use source::{CopySource, rename_readings};
pub use stream::{ByteStream, check_length, coalesce, collect, once, one_behind, with_timeout};
pub use target::{Prefix, Query, Target, bucket_in_host, encode_component, encode_path, without_query};

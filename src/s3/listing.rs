//! The reply to a listing.

use std::time::SystemTime;

use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use aws_sdk_s3::types::EncodingType;

use crate::s3::{class, target, xml};

#[derive(Clone, Debug)]
pub struct Listed {
    pub key: String,
    pub size: u64,
    pub etag: String,
    pub modified: SystemTime,
    pub storage_class: String,
}

pub fn is_url_encoded(document: &[u8]) -> bool {
    memchr::memmem::find(document, b"<EncodingType>url</EncodingType>").is_some()
}

/// The key in one entry of a listing.
pub fn key_in(entry: &[u8], is_url_encoded: bool) -> Option<String> {
    name_in(entry, "Key", is_url_encoded)
}

/// The text of an element that holds a key or a part of one.
pub fn name_in(document: &[u8], element: &str, is_url_encoded: bool) -> Option<String> {
    decoded(xml::text(document, element)?, is_url_encoded)
}

/// As Amazon S3 writes a name, with a plus for a space.
pub fn encoded(name: &str, is_url_encoded: bool) -> String {
    if is_url_encoded { target::encode_path(name).replace("%20", "+") } else { name.to_owned() }
}

pub fn decoded(key: String, is_url_encoded: bool) -> Option<String> {
    if is_url_encoded { Some(target::decode(&key.replace('+', " ")).ok()?.into_owned()) } else { Some(key) }
}

pub struct Page {
    pub objects: Vec<Listed>,
    pub next_token: Option<String>,
}

impl Page {
    /// `None` unless all of it is understood, as a short list could be taken for the whole.
    pub fn of(page: ListObjectsV2Output) -> Option<Self> {
        let next_token = match page.is_truncated? {
            true => Some(page.next_continuation_token.filter(|token| !token.is_empty())?),
            false => None,
        };
        let is_url_encoded = page.encoding_type == Some(EncodingType::Url);
        let objects = page.contents.into_iter().flatten().map(|object| {
            Some(Listed {
                key: decoded(object.key?, is_url_encoded)?,
                size: object.size?.try_into().ok()?,
                etag: object.e_tag.unwrap_or_default(),
                modified: object.last_modified?.try_into().ok()?,
                storage_class: object.storage_class.as_ref().map_or(class::STANDARD, |class| class.as_str()).to_owned(),
            })
        });
        Some(Self { objects: objects.collect::<Option<_>>()?, next_token })
    }
}

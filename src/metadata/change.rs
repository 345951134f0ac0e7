//! What a write has done to objects.

use std::sync::Arc;

use crate::cache::ObjectId;
use crate::listing::Event;
use crate::s3::Prefix;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Change {
    /// Its tags or permissions, and not its bytes.
    Attributes(ObjectId),
    /// It was written or deleted.
    Object(ObjectId),
    /// Everything under it was deleted.
    Prefix(Arc<Prefix>),
    /// Any object in it may have been written, or who may read them may have changed.
    Bucket(Arc<str>),
    /// What cached listings need to know, as an `ObjectId` names no key.
    Listing(Arc<Event>),
}

impl Change {
    /// The change that ends the same validations, and drops no block.
    pub fn keeping_blocks(self) -> Self {
        match self {
            Self::Object(object) => Self::Attributes(object),
            Self::Prefix(prefix) => Self::Bucket(prefix.bucket.as_str().into()),
            other => other,
        }
    }
}

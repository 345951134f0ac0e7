//! The ids of writes and uploads, and the names of what a stage holds for them.
//!
//! ```text
//! uploads/GROUP         an open multipart upload
//! parts/GROUP.NUMBER    the latest try of one of its parts
//! data/GROUP.NUMBER.X   the bytes of one try; never changed
//! writes/GROUP.COMMIT   the record of a write, made before its commit; never changed
//! moves/GROUP.COMMIT    how far its move has come
//! leases/GROUP.COMMIT   in a bucket: who moves a write that another node is waiting for
//! ```
//!
//! Others may keep objects under such names, as `data/MD5`. So a group ends in a mark, a hash of its random start,
//! which shows that nearside made it. The groups of release 0.1.0 have none, and are known only by the records that
//! name them.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::s3::fingerprint;

pub const UPLOADS: &str = "uploads/";
pub const PARTS: &str = "parts/";
pub const DATA: &str = "data/";
pub const WRITES: &str = "writes/";
pub const MOVES: &str = "moves/";
pub const LEASES: &str = "leases/";
pub const FOLDERS: [&str; 6] = [UPLOADS, PARTS, DATA, WRITES, MOVES, LEASES];

const UPLOAD_ID_PREFIX: &str = "nearside.1.";
/// Of a group's 16 bytes. The other 6 are its mark.
const RANDOM_GROUP_BYTES: usize = 10;

fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("the kernel gives random bytes");
    hex::encode(random)
}

fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` has the form of something in a stage, and so is safe as a path.
pub fn is_valid(name: &str) -> bool {
    let file = FOLDERS.iter().find_map(|folder| name.strip_prefix(folder));
    file.is_some_and(|file| {
        file.len() <= 128 && file.split('.').all(|field| !field.is_empty() && is_hex(field, field.len()))
    })
}

/// Names the data of one PUT or one multipart upload. A Complete that is tried again makes another write of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group(String);

impl Group {
    pub fn random() -> Self {
        Self::marked(&random_hex(RANDOM_GROUP_BYTES))
    }

    fn marked(start: &str) -> Self {
        let hash = fingerprint(&[b"nearside stage group 1", start.as_bytes()]).to_be_bytes();
        Self(format!("{start}{}", hex::encode(&hash[RANDOM_GROUP_BYTES..])))
    }

    pub fn is_marked(&self) -> bool {
        *self == Self::marked(&self.0[..2 * RANDOM_GROUP_BYTES])
    }

    fn parse(text: &str) -> Option<Self> {
        is_hex(text, 32).then(|| Self(text.to_owned()))
    }

    /// The group of anything in a stage.
    pub fn of_name(name: &str) -> Option<Self> {
        Self::parse(name.split_once('/')?.1.split('.').next()?)
    }

    /// What the names of its things in `folder` begin with.
    pub fn under(&self, folder: &str) -> String {
        format!("{folder}{}", self.0)
    }

    pub fn upload_name(&self) -> String {
        self.under(UPLOADS)
    }

    pub fn part_name(&self, number: u32) -> String {
        format!("{}.{number:05}", self.under(PARTS))
    }

    pub fn new_data_name(&self, number: u32) -> String {
        format!("{}.{number:05}.{}", self.under(DATA), random_hex(8))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct WriteId(String);

impl WriteId {
    /// It carries a hash of the node's name, so that a node knows its own writes from a listing alone.
    pub fn new(group: &Group, node: &str) -> Self {
        Self(format!("{}.{}{}", group.0, Self::tag(node), random_hex(8)))
    }

    fn tag(node: &str) -> String {
        format!("{:08x}", fingerprint(&[node.as_bytes()]) as u32)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (group, commit) = text.split_once('.')?;
        (is_hex(group, 32) && is_hex(commit, 24)).then(|| Self(text.to_owned()))
    }

    /// The write of a record's or a move's name.
    pub fn of_name(name: &str) -> Option<Self> {
        Self::parse(name.split_once('/')?.1)
    }

    pub fn is_by(&self, node: &str) -> bool {
        self.0[33..].starts_with(&Self::tag(node))
    }

    pub fn group(&self) -> Group {
        Group(self.0[..32].to_owned())
    }

    pub fn record_name(&self) -> String {
        format!("{WRITES}{self}")
    }

    pub fn move_name(&self) -> String {
        format!("{MOVES}{self}")
    }

    pub fn lease_name(&self) -> String {
        format!("{LEASES}{self}")
    }
}

impl TryFrom<String> for WriteId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not the id of a write")
    }
}

impl fmt::Display for WriteId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The id that a client gets for a staged multipart upload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UploadId {
    pub stage: String,
    pub group: Group,
}

impl UploadId {
    /// Whether the id is nearside's and not the origin's.
    pub fn is_ours(text: &str) -> bool {
        text.starts_with(UPLOAD_ID_PREFIX)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (group, stage) = text.strip_prefix(UPLOAD_ID_PREFIX)?.split_once('.')?;
        Some(Self {
            stage: String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(stage).ok()?).ok()?,
            group: Group::parse(group)?,
        })
    }
}

impl fmt::Display for UploadId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{UPLOAD_ID_PREFIX}{}.{}", self.group.0, BASE64_URL_SAFE_NO_PAD.encode(&self.stage))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_id_of_version_1_keeps_its_form() {
        let text = "nearside.1.0123456789abcdef0123456789abcdef.ZGlzazpub2RlLTE";
        let id = UploadId::parse(text).unwrap();
        assert_eq!((id.stage.as_str(), id.to_string()), ("disk:node-1", text.to_owned()));
        assert_eq!(id.group.part_name(7), "parts/0123456789abcdef0123456789abcdef.00007");
    }

    /// A node that no longer knew its own writes would wait for them to be orphans.
    #[test]
    fn a_write_id_keeps_its_form() {
        let text = "0123456789abcdef0123456789abcdef.434318340011223344556677";
        let id = WriteId::parse(text).unwrap();
        assert!(id.is_by("node-1"));
        assert_eq!([id.record_name(), id.move_name()], [format!("writes/{text}"), format!("moves/{text}")]);
        assert_eq!(id.group().upload_name(), "uploads/0123456789abcdef0123456789abcdef");
    }

    /// A node that no longer knew the mark would never free what a crash has left.
    #[test]
    fn a_mark_of_version_1_keeps_its_bytes() {
        assert!(Group::parse("0123456789abcdef01235241c644866b").unwrap().is_marked() && Group::random().is_marked());
        assert!(!Group::parse("0123456789abcdef0123456789abcdef").unwrap().is_marked());
    }

    #[test]
    fn only_made_names_are_valid() {
        let group = Group::random();
        let id = WriteId::new(&group, "a");
        assert!(id.is_by("a") && !id.is_by("b"));
        for name in [group.upload_name(), group.new_data_name(1), id.record_name(), id.move_name()] {
            assert!(is_valid(&name) && Group::of_name(&name) == Some(group.clone()), "{name}");
        }
        assert!(["data/", "data/..", "data/../a", "/etc/a", "other/a"].iter().all(|name| !is_valid(name)));
    }
}

//! The places that `warm --pin` has exempted from eviction. Each pinned prefix has a file in `STATE_DIR/pins`:
//!
//! ```text
//! "NEARPINS" | version (u32) | prefix length (u32) | prefix | { object (16) | slot (u32) | cost (u32) } | CRC-32C
//! ```
//!
//! Numbers are big-endian. A pin is on a place, not a version, so it also holds what later replaces the object.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use parking_lot::{Mutex, RwLock};

use crate::cache::block::BlockKey;
use crate::cache::object::ObjectId;
use crate::disk::folder;
use crate::s3::fingerprint;

const MAGIC: &[u8; 8] = b"NEARPINS";
const VERSION: u32 = 1;
const PLACE_BYTES: usize = 24;
pub const MAX_PINNED_PREFIXES: usize = 256;

/// The space that each takes.
type Places = BTreeMap<BlockKey, u32>;

pub struct Pins {
    dir: PathBuf,
    prefixes: RwLock<HashMap<String, Places>>,
    unsaved: Mutex<HashSet<String>>,
    saving: Mutex<()>,
}

impl Pins {
    /// A file that cannot be read costs only its pin.
    pub(super) fn load(state_dir: &Path) -> Self {
        let dir = state_dir.join("pins");
        let mut prefixes = HashMap::new();
        for file in std::fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
            match std::fs::read(&file).map_err(|_| "it cannot be read").and_then(|bytes| decode(&bytes)) {
                Ok((prefix, places)) if file == path_of(&dir, &prefix) => drop(prefixes.insert(prefix, places)),
                // What a crash in the middle of a save has left.
                Ok(_) => drop(std::fs::remove_file(file)),
                Err(cause) => tracing::warn!(file = %file.display(), cause, "ignoring a pin; run `warm --pin` again"),
            }
        }
        Self { dir, prefixes: RwLock::new(prefixes), unsaved: Mutex::default(), saving: Mutex::default() }
    }

    pub(super) fn covers(&self, key: &BlockKey) -> bool {
        self.prefixes.read().values().any(|places| places.contains_key(&key.anchor()))
    }

    /// Whether a pin that has no object in common with `prefix` covers the place.
    pub(super) fn covers_apart(&self, key: &BlockKey, prefix: &str) -> bool {
        let is_apart = |pinned: &str| !pinned.starts_with(prefix) && !prefix.starts_with(pinned);
        self.prefixes.read().iter().any(|(pinned, places)| is_apart(pinned) && places.contains_key(key))
    }

    pub(super) fn has_room_for(&self, prefix: &str) -> bool {
        let prefixes = self.prefixes.read();
        prefixes.len() < MAX_PINNED_PREFIXES || prefixes.contains_key(prefix)
    }

    pub(super) fn add(&self, prefix: &str, key: BlockKey, cost: u64) {
        self.prefixes.write().entry(prefix.to_owned()).or_default().insert(key, cost as u32);
        self.unsaved.lock().insert(prefix.to_owned());
    }

    /// Ends the pins within `prefix`, and takes `objects` out of the others. Gives the places that the former held.
    pub(super) fn remove(&self, prefix: &str, objects: &HashSet<ObjectId>) -> HashSet<BlockKey> {
        let mut released = HashSet::new();
        self.prefixes.write().retain(|pinned, places| {
            let before = places.len();
            if pinned.starts_with(prefix) {
                released.extend(std::mem::take(places).into_keys());
            }
            places.retain(|key, _| !objects.contains(&key.object));
            if places.len() < before {
                self.unsaved.lock().insert(pinned.clone());
            }
            !places.is_empty()
        });
        released
    }

    /// The pinned prefixes, and the space that each takes on this node.
    pub fn sizes(&self) -> BTreeMap<String, u64> {
        let size = |places: &Places| places.values().map(|cost| u64::from(*cost)).sum();
        self.prefixes.read().iter().map(|(prefix, places)| (prefix.clone(), size(places))).collect()
    }

    /// Blocks on the disk.
    pub(super) fn save(&self) -> io::Result<()> {
        let _alone = self.saving.lock();
        let unsaved: Vec<_> = self.unsaved.lock().drain().collect();
        let saved = unsaved.iter().try_for_each(|prefix| {
            let bytes = self.prefixes.read().get(prefix).map(|places| encode(prefix, places));
            match bytes {
                Some(bytes) => folder::write_durably(&path_of(&self.dir, prefix), &bytes),
                None => match std::fs::remove_file(path_of(&self.dir, prefix)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                    removed => removed.and_then(|()| std::fs::File::open(&self.dir)?.sync_all()),
                },
            }
        });
        saved.inspect_err(|_| self.unsaved.lock().extend(unsaved))
    }
}

fn path_of(dir: &Path, prefix: &str) -> PathBuf {
    dir.join(format!("{:032x}", fingerprint(&[prefix.as_bytes()])))
}

pub fn encode(prefix: &str, places: &Places) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.put_u32(VERSION);
    bytes.put_u32(prefix.len() as u32);
    bytes.put_slice(prefix.as_bytes());
    for (key, cost) in places {
        bytes.put_slice(&key.object.0);
        bytes.put_u32(key.slot);
        bytes.put_u32(*cost);
    }
    bytes.put_u32(crc_fast::crc32_iscsi(&bytes));
    bytes
}

pub fn decode(bytes: &[u8]) -> Result<(String, Places), &'static str> {
    const DAMAGED: &str = "it is damaged";
    let (covered, sum) = bytes.split_last_chunk().ok_or(DAMAGED)?;
    let mut rest = covered.strip_prefix(MAGIC).ok_or(DAMAGED)?;
    if rest.try_get_u32().map_err(|_| DAMAGED)? != VERSION {
        return Err("its format version is unknown");
    }
    let prefix_len = rest.try_get_u32().map_err(|_| DAMAGED)?;
    let (prefix, rest) = rest.split_at_checked(prefix_len as usize).ok_or(DAMAGED)?;
    let (places, []) = rest.as_chunks::<PLACE_BYTES>() else { return Err(DAMAGED) };
    if crc_fast::crc32_iscsi(covered) != u32::from_be_bytes(*sum) {
        return Err(DAMAGED);
    }
    let place = |bytes: &[u8; PLACE_BYTES]| {
        let mut bytes = &bytes[..];
        (BlockKey { object: ObjectId(bytes.get_u128().to_be_bytes()), slot: bytes.get_u32() }, bytes.get_u32())
    };
    Ok((String::from_utf8(prefix.to_vec()).map_err(|_| DAMAGED)?, places.iter().map(place).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "4e45415250494e53 00000001 00000008 73333a2f2f622f70 07070707070707070707070707070707 00000002 00001100 c30d91a5";

    fn stored() -> Vec<u8> {
        hex::decode(VERSION_1.replace(' ', "")).unwrap()
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let places = Places::from([(BlockKey { object: ObjectId([7; 16]), slot: 2 }, 4352)]);
        assert_eq!(hex::encode(encode("s3://b/p", &places)), hex::encode(stored()));
        assert_eq!(decode(&stored()), Ok(("s3://b/p".to_owned(), places)));
        // A start deletes a file that has any other name.
        assert_eq!(path_of(Path::new(""), "s3://b/p"), Path::new("f5fdc52ba229a0f791a910d62c159a0b"));
    }

    #[test]
    fn damage_to_any_byte_is_found() {
        for at in 0..stored().len() {
            let mut damaged = stored();
            damaged[at] ^= 0x80;
            assert!(decode(&damaged).is_err() && decode(&stored()[..at]).is_err(), "{at}");
        }
    }
}

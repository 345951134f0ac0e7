//! Keeping a block whose bytes are shown to be those of a version with another date.
//!
//! That is so for a staged write, which is cached before the origin dates it; for a copy by `nearside tier`; and for a
//! block with a label of version 1, which holds no date.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use crate::cache::Cache;
use crate::cache::block::Block;
use crate::cache::eviction::Priority;
use crate::cache::label::LabelName;
use crate::cache::object::{ObjectInfo, Version};
use crate::cache::volume::Volume;
use crate::disk::{FileError, Labelled};

/// How long a reader waits for the mover's word on a staged write's block, which follows the move by a round trip.
const MOVER_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(10);

enum Evidence {
    /// nearside itself wrote the new version from the old one's bytes.
    OwnWrite,
    /// Holds if the block was fetched no earlier than this `Last-Modified`.
    FetchedSince(u64),
}

enum Adoption {
    Done,
    Refused,
    /// The block is a staged write's, which only its mover can vouch for.
    Staged,
}

impl Cache {
    /// A version that is held of the block's place and has the same ETag, but another date or version id.
    pub async fn predecessor(&self, block: &Block) -> Option<Version> {
        for volume in self.volumes.iter().filter(|volume| volume.disk.is_healthy()) {
            let held = match volume.index.locate(block.key.object, |entry| entry.location_of_predecessor(block)) {
                Some(packed) => {
                    let segments = volume.segments.clone();
                    volume.disk.run(move || Ok(segments.read_blocking(&packed).ok())).await.ok()?.map(|(held, _)| held)
                }
                None => volume.index.file_at(&block.key),
            };
            let held = held.filter(|held| held.key == block.key).map(|held| held.version);
            if held.is_some_and(|held| held != block.version && held.has_etag_of(&block.version)) {
                return held;
            }
        }
        None
    }

    /// The caller knows that `earlier` has the same bytes as the block's version.
    pub async fn adopt(&self, block: &Block, name: &LabelName, earlier: Version) {
        self.rename(block, name, earlier, || Evidence::OwnWrite).await;
    }

    /// For the mover, who has just written this version from the bytes that it had cached before.
    pub async fn adopt_staged(&self, block: &Block, name: &LabelName, info: &ObjectInfo) {
        self.adopt(block, name, info.undated_version()).await;
    }

    /// Adopts a block that has no date, if the object has not changed since it was fetched.
    pub async fn adopt_undated(&self, block: &Block, name: &LabelName, info: &ObjectInfo) {
        let evidence = || Evidence::FetchedSince(info.last_modified().unwrap_or(u64::MAX));
        if let Adoption::Staged = self.rename(block, name, info.undated_version(), evidence).await {
            let staged = Block { version: info.undated_version(), ..*block };
            let moved = async {
                while self.is_on_disk(&staged) {
                    tokio::time::sleep(POLL_PERIOD).await;
                }
            };
            if tokio::time::timeout(MOVER_TIMEOUT, moved).await.is_err() {
                // Its mover may be gone, and no later read should wait for it again.
                self.volumes.iter().for_each(|volume| volume.drop_block(staged));
            }
        }
    }

    async fn rename(
        &self,
        block: &Block,
        name: &LabelName,
        earlier: Version,
        evidence: impl Fn() -> Evidence,
    ) -> Adoption {
        let old = Block { version: earlier, ..*block };
        for volume in self.volumes.iter().filter(|volume| old != *block && volume.disk.is_healthy()) {
            if volume.index.holds(&old) || volume.may_be_unlisted(&old) {
                let (renaming, block, name, evidence) = (volume.clone(), *block, name.clone(), evidence());
                let renamed = volume.disk.run(move || Ok(renaming.rename(&old, &block, &name, evidence))).await;
                if let Ok(Ok(adoption)) = renamed {
                    return adoption;
                }
            }
        }
        Adoption::Refused
    }
}

impl Volume {
    /// Blocks on the disk.
    fn rename(
        self: Arc<Self>,
        old: &Block,
        new: &Block,
        name: &LabelName,
        evidence: Evidence,
    ) -> Result<Adoption, FileError> {
        if self.index.holds_packed(old) {
            // Only a staged write is packed without a date. Its entry may be moved while it is copied.
            return Ok(match evidence {
                Evidence::FetchedSince(_) => Adoption::Staged,
                Evidence::OwnWrite if (0..2).any(|_| self.repack_as(old, new, name).is_some()) => Adoption::Done,
                Evidence::OwnWrite => Adoption::Refused,
            });
        }
        let (from, to) = (self.path_of(old), self.path_of(new));
        let _alone = self.renaming.lock();
        let file = Labelled::read(&from, old.len())?;
        let written_at = file.written_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        match evidence {
            _ if !file.label().starts_with(&old.id()) => return Ok(Adoption::Refused),
            Evidence::FetchedSince(_) if LabelName::in_label(file.label()).is_some() => return Ok(Adoption::Staged),
            Evidence::FetchedSince(modified) if written_at < modified => return Ok(Adoption::Refused),
            Evidence::FetchedSince(_) | Evidence::OwnWrite => {}
        }
        file.replace(&from, name.label(new))?;
        std::fs::rename(&from, &to)?;
        if self.index.rename(old, new.version) || self.index.file_at(&new.key) == Some(*new) {
            return Ok(Adoption::Done);
        }
        // Unless the scan has yet to list it, the block was dropped or displaced meanwhile.
        let spent = if self.may_be_unlisted(new) { self.insert(*new, Priority::Wanted, 0) } else { Some(*new) };
        spent.iter().try_for_each(|spent| std::fs::remove_file(self.path_of(spent)))?;
        Ok(if spent == Some(*new) { Adoption::Refused } else { Adoption::Done })
    }
}

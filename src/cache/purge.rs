//! Taking objects out of the cache: those that were written or deleted, and all under a prefix.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::cache::Cache;
use crate::cache::block::{Block, BlockKey};
use crate::cache::label::LabelName;
use crate::cache::object::ObjectId;
use crate::cache::segments::backlog::Job;
use crate::cache::segments::format::Line;
use crate::cache::volume::Volume;
use crate::disk::{FileError, Labelled};
use crate::s3::Prefix;

/// A search reads every segment's index and opens every large object's file, so one runs at a time.
static SEARCHES: Semaphore = Semaphore::const_new(1);

/// Which blocks go beside those of the objects that are named.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Search {
    #[default]
    None,
    /// Those whose labels put them under the prefix.
    Named,
    /// Also those whose labels hold no name, unless they are pinned elsewhere. They could be anybody's.
    NamedAndUnnamed,
    /// As `Named`, but the pins stay: ending one takes the right to list, and a delete shows no such right.
    Deleted,
}

impl Cache {
    /// Fills that are under way leave nothing either.
    pub fn drop_objects(&self, objects: &[ObjectId]) {
        let chosen: HashSet<_> = objects.iter().collect();
        self.fills.lock().void(|key, _| chosen.contains(&key.object));
        self.volumes.iter().for_each(|volume| volume.drop_objects(objects));
        objects.iter().for_each(|object| self.small.remove(&BlockKey::first_of(*object)));
    }

    /// Ends the pins within the prefix, drops the objects' blocks and those that `search` finds, and gives the space
    /// freed. The bytes are gone when a call with a search succeeds.
    pub async fn evict(
        self: &Arc<Self>,
        prefix: Prefix,
        objects: HashSet<ObjectId>,
        search: Search,
    ) -> io::Result<u64> {
        self.scanned().await;
        let permit = SEARCHES.acquire().await;
        let is_searched =
            |name: Option<&LabelName>| search != Search::None && name.is_none_or(|name| name.is_under(&prefix));
        self.fills.lock().void(|key, name| objects.contains(&key.object) || is_searched(name));
        let cache = self.clone();
        tokio::task::spawn_blocking(move || {
            let _held = permit;
            cache.evict_now(&prefix, objects, search)
        })
        .await?
    }

    fn evict_now(&self, prefix: &Prefix, mut objects: HashSet<ObjectId>, search: Search) -> io::Result<u64> {
        let (pinned, mut failure, mut unnamed) = (prefix.to_string(), None, HashSet::new());
        for volume in self.volumes.iter().filter(|_| search != Search::None) {
            failure = volume.search(prefix, &mut objects, &mut unnamed).err().or(failure);
        }
        let released = if search == Search::Deleted { HashSet::new() } else { self.pins.remove(&pinned, &objects) };
        let is_chosen = |key: &BlockKey| {
            objects.contains(&key.object)
                || (released.contains(&key.anchor()) && !self.pins.covers(key))
                || (search == Search::NamedAndUnnamed && unnamed.contains(key) && !self.pins.covers_apart(key, &pinned))
        };
        let mut freed = 0;
        for volume in self.healthy_volumes() {
            for block in volume.index.files.blocks().filter(|block| is_chosen(&block.key)) {
                match volume.remove_file(&block) {
                    Ok(()) => freed += if volume.index.remove_file(&block) { Block::file_cost(block.len()) } else { 0 },
                    Err(error) => failure = Some(error),
                }
            }
            let unpinned = released.iter().filter(|key| key.is_first() && is_chosen(key)).map(|key| &key.object);
            freed += objects.iter().chain(unpinned).map(|it| volume.index.remove_packed_object(*it)).sum::<u64>();
            // Only once all are dead, or each batch of objects would copy those of the later ones.
            for job in [Job::Erase, Job::Rewrite].into_iter().filter(|_| search != Search::None) {
                failure = volume.segments.clean(job, usize::MAX).err().map(|error| volume.failure(&error)).or(failure);
            }
        }
        // Memory holds no names, so what has no file there could be under the prefix too.
        let has_file = |key: &BlockKey| self.volumes.iter().any(|volume| volume.index.has_place(key));
        self.small.remove_where(|key| is_chosen(key) || (search != Search::None && !has_file(key)));
        self.pins.save().map_err(|error| io::Error::other(format!("the pins cannot be saved: {error}")))?;
        failure.map_or(Ok(freed), Err)
    }
}

impl Volume {
    /// Reads one label for each object. A damaged file might hold anything, and so counts as under the prefix.
    fn search(
        &self,
        prefix: &Prefix,
        under: &mut HashSet<ObjectId>,
        unnamed: &mut HashSet<BlockKey>,
    ) -> io::Result<()> {
        let mut large = HashSet::new();
        for block in self.index.files.blocks() {
            let object = block.key.object;
            if !self.disk.is_healthy() {
                break;
            } else if under.contains(&object) || large.contains(&object) {
                continue;
            }
            match Labelled::read(&self.path_of(&block), block.len()).map(|file| LabelName::in_label(file.label())) {
                Ok(Some(name)) if name.is_under(prefix) => drop(under.insert(object)),
                Ok(Some(_)) if !block.key.is_first() => drop(large.insert(object)),
                Ok(Some(_)) | Err(FileError::Missing) => {}
                Ok(None) => drop(unnamed.insert(block.key)),
                Err(FileError::Damaged(_)) => self.remove_file(&block).map(|()| _ = self.index.remove_file(&block))?,
                Err(FileError::Io(error)) => return Err(self.failure(&error)),
            }
        }
        if !self.disk.is_healthy() {
            return Err(self.failure(&"its disk is set aside"));
        }
        let start = LabelName::of_prefix(prefix).0;
        let visit =
            |block: &Block, line: &Line<'_>| under.extend(line.name.starts_with(&start).then_some(block.key.object));
        self.segments.visit_all(visit).map_err(|error| self.failure(&error))
    }

    fn remove_file(&self, block: &Block) -> io::Result<()> {
        match std::fs::remove_file(self.path_of(block)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(self.failure(&error)),
            _ => Ok(()),
        }
    }

    fn failure(&self, cause: &dyn std::fmt::Display) -> io::Error {
        io::Error::other(format!("blocks may be left in {}: {cause}", self.dir.display()))
    }
}

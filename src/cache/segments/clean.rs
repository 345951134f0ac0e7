//! Works off the backlog: frees evicted segments, and gets the bytes of dead entries off the disk. These calls block.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::cache::block::Block;
use crate::cache::eviction::{Tick, Tier};
use crate::cache::segments::backlog::Job;
use crate::cache::segments::file::SegmentFile;
use crate::cache::segments::format::{self, Line};
use crate::cache::segments::index::Packed;
use crate::cache::segments::store::{Arrival, DATA, INDEX, SegmentStore};
use crate::cache::segments::table::{Location, kind_of};

impl SegmentStore {
    /// Does the jobs of this kind that are waiting, up to `most`, and gives how many bytes it has copied. Evictions that
    /// come up go first, as fills wait for them. A job that fails stays in the backlog.
    pub fn clean(&self, job: Job, most: usize) -> io::Result<u64> {
        let mut copied = 0;
        for _ in 0..most.min(self.index.backlog.count(job)).max(1) {
            let _alone = self.cleaning.lock();
            let evictions = std::iter::repeat_n(Job::Evict, self.index.backlog.count(Job::Evict));
            for job in evictions.chain([job]) {
                let Some(segment) = self.index.backlog.take(job) else { continue };
                if job != Job::Erase {
                    self.empty(&segment, &mut copied).inspect_err(|_| self.index.backlog.add(job, &segment))?;
                } else if !self.erase(&segment).unwrap_or(false) {
                    self.index.ask_for_rewrite(&segment);
                }
            }
        }
        Ok(copied)
    }

    /// Overwrites small dead entries, and the lines of all. Says whether it has found them all.
    fn erase(&self, segment: &SegmentFile) -> io::Result<bool> {
        let mut dead = std::mem::take(&mut segment.state.lock().dead);
        if dead.is_empty() || segment.state.lock().is_leaving {
            return Ok(true);
        }
        dead.sort_unstable();
        let open = |extension| File::options().read(true).write(true).open(self.path_of(segment.name, extension));
        let (data, index, mut erased) = (open(DATA)?, open(INDEX)?, 0);
        let parts: BTreeSet<_> = {
            let state = segment.state.lock();
            dead.iter().filter_map(|offset| state.lines_around(*offset)).map(|it| (it.start, it.end)).collect()
        };
        for (start, end) in parts {
            let mut part = vec![0; (end - start) as usize];
            index.read_exact_at(&mut part, start)?;
            let lines = format::lines_from(start as usize, &part).flatten();
            for (at, line) in lines.filter(|(_, line)| dead.binary_search(&line.offset).is_ok()) {
                if line.is_small() {
                    data.write_all_at(
                        &vec![0; (line.extent().end - line.extent().start) as usize],
                        line.extent().start,
                    )?;
                }
                index.write_all_at(&Line { block: None, ..line }.encode(), at as u64)?;
                erased += 1;
            }
        }
        Ok(erased == dead.len())
    }

    /// Copies the entries that stay to other segments, drops the rest, and deletes its files.
    fn empty(&self, segment: &Arc<SegmentFile>, copied: &mut u64) -> io::Result<()> {
        self.close(segment);
        let mut state = segment.state.lock();
        if std::mem::replace(&mut state.is_leaving, true) {
            return Ok(());
        }
        state.awaits_rewrite = true;
        let (is_evicted, tier) = (state.listing.is_none(), state.listing.map_or(state.evicted_from, |(_, tier)| tier));
        drop(state);
        let moved = self.move_out(segment, tier, is_evicted, copied);
        moved
            .and_then(|()| self.remove_files(segment.name))
            .inspect_err(|_| segment.state.lock().is_leaving = false)?;
        self.index.remove_segment(segment);
        self.reclaimed.notify_waiters();
        Ok(())
    }

    fn move_out(&self, segment: &Arc<SegmentFile>, tier: Tier, is_evicted: bool, copied: &mut u64) -> io::Result<()> {
        let file = self.read_index(segment.name)?;
        // A record stays if its block does, so the blocks go first.
        for is_record in [false, true] {
            let lines = format::lines(&file).flatten().filter_map(|(_, line)| Some((line.block?, line)));
            for (block, line) in lines.filter(|(block, _)| block.key.is_record() == is_record) {
                let packed =
                    Packed { segment: segment.clone(), location: Location::new(segment.number, line.offset, line.len) };
                match self.fate_of(&block, &packed, tier, is_evicted) {
                    Some((tier, last_use)) if self.copy(&packed, (&block, line.name), tier, last_use)? => {
                        *copied += block.len()
                    }
                    _ => _ = self.index.remove_at(&packed, &block.key),
                }
            }
        }
        self.index.drop_rest(segment);
        Ok(())
    }

    /// The tier and the last use of the segment that a live entry goes to, if it stays. `from` is its segment's tier.
    fn fate_of(&self, block: &Block, packed: &Packed, from: Tier, is_evicted: bool) -> Option<(Tier, Tick)> {
        let (kind, segment, now) = (kind_of(&block.key)?, &packed.segment, self.index.now());
        let (own, is_in_use) = self.index.objects.read(block.key.object, |entry| {
            (entry.locations[kind] == Some(packed.location))
                .then(|| (entry.tier, segment.is_in_use(&entry.marks[kind], now)))
        })?;
        // An object that came through the window has earned the main part with its segment.
        let tier = if own == Tier::Spare { own } else { own.max(from.min(Tier::Main)) };
        let [last_use, last_hit] = [&segment.last_use, &segment.last_hit].map(|tick| tick.load(Relaxed));
        if !is_evicted {
            Some((tier, last_use))
        } else if own > from || (is_in_use && own != Tier::Spare) {
            Some((tier, last_use.max(last_hit)))
        } else {
            let part = block.key.is_record().then(|| self.index.part_of(block.key.object))??;
            (part != Tier::Spare).then_some((part, now))
        }
    }

    /// False if the entry is to be dropped instead. On a full disk, only a pinned one is worth waiting for.
    fn copy(&self, from: &Packed, (block, name): (&Block, &[u8]), tier: Tier, last_use: Tick) -> io::Result<bool> {
        let data = match self.read_blocking(from) {
            Ok((found, data)) if found == *block => data,
            Ok(_) => return Ok(false),
            Err(error) if !error.is_lasting() => return Err(io::Error::other(error)),
            Err(error) => {
                self.note_dropped(&from.segment, &error);
                return Ok(false);
            }
        };
        let list = |to| self.index.relocate(from, block, to);
        match self.append((block, name), &[data], tier, Arrival::Moved(last_use), list) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull && tier != Tier::Pinned => Ok(false),
            appended => appended,
        }
    }
}

//! Reads the segments' index files: into the index at a start, and later to find objects by their names or places.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::cache::block::{Block, MAX_PACKED_BYTES};
use crate::cache::eviction::{Priority, Tier};
use crate::cache::object::ObjectId;
use crate::cache::pins::Pins;
use crate::cache::segments::file::{SegmentFile, State};
use crate::cache::segments::format::{self, Line};
use crate::cache::segments::store::{DATA, INDEX, SegmentStore};
use crate::cache::segments::table::Location;

/// Listed while the index's lock is held once.
const LINES_AT_ONCE: usize = 256;

fn name_of(file_name: &str) -> Option<u64> {
    let (digits, extension) = file_name.split_once('.')?;
    u64::from_str_radix(digits, 16)
        .ok()
        .filter(|name| [DATA, INDEX].contains(&extension) && format!("{name:016x}") == digits)
}

impl SegmentStore {
    /// Of two entries for one place, the later segment's stays. The objects in `dropped` are discarded.
    pub fn load(&self, pins: &Pins, dropped: &Mutex<Option<HashSet<ObjectId>>>) {
        let files = std::fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let names: BTreeSet<_> = files.filter_map(|file| name_of(file.file_name().to_str()?)).collect();
        self.last_name.store(names.last().copied().unwrap_or(0), Relaxed);
        for name in names {
            match self.read_index(name) {
                Ok(file) if self.load_one(name, &file, pins, dropped).is_some() => {}
                Ok(_) => drop(self.remove_files(name)),
                Err(error) => tracing::warn!(file = %self.path_of(name, INDEX).display(), %error, "skipping a segment"),
            }
        }
    }

    /// `None` if nothing in it lives.
    fn load_one(&self, name: u64, file: &[u8], pins: &Pins, dropped: &Mutex<Option<HashSet<ObjectId>>>) -> Option<()> {
        let data_len = self.path_of(name, DATA).metadata().ok()?.len();
        format::lines(file).flatten().find(|(_, line)| line.block.is_some())?;
        // So that nothing asks for a rewrite on seeing how little of it is listed so far.
        let state = State { data_len, index_len: file.len() as u64, awaits_rewrite: true, ..State::default() };
        let segment = self.index.add_segment(name, state, Tier::Main, self.index.now())?;
        let (mut end, mut is_small, mut has_residue) = (0, true, false);
        let mut lines = format::lines(file).filter_map(|line| {
            // Overlapping entries would share their marks and their dead bytes.
            let line = line.filter(|(_, line)| end <= line.extent().start && line.extent().end <= data_len);
            has_residue |= line.is_none_or(|(_, line)| line.block.is_none() && !line.is_small());
            let (at, line) = line?;
            end = line.extent().end;
            is_small &= line.is_small();
            Some((at, line))
        });
        while let batch @ [_, ..] = &lines.by_ref().take(LINES_AT_ONCE).collect::<Vec<_>>()[..] {
            self.list(&segment, batch, pins, &dropped.lock());
        }
        let mut state = segment.state.lock();
        state.awaits_rewrite = false;
        let alignment = format::alignment_for(if is_small { 0 } else { MAX_PACKED_BYTES });
        let is_due = has_residue
            || end.next_multiple_of(alignment) < data_len
            || !(is_small || state.dead.is_empty())
            || state.is_wasteful();
        drop(state);
        is_due.then(|| self.index.ask_for_rewrite(&segment));
        Some(())
    }

    fn list(
        &self,
        segment: &SegmentFile,
        lines: &[(usize, Line<'_>)],
        pins: &Pins,
        dropped: &Option<HashSet<ObjectId>>,
    ) {
        let mut state = segment.state.lock();
        for (at, line) in lines {
            state.note_line(line.offset, *at as u32);
            state.written += Block::packed_cost(line.len.into());
        }
        drop(state);
        self.index.change(|order| {
            for (line, block) in lines.iter().filter_map(|(_, line)| Some((line, line.block?))) {
                let location = Location::new(segment.number, line.offset, line.len);
                if dropped.as_ref().is_some_and(|dropped| dropped.contains(&block.key.object)) {
                    self.index.discard(location);
                } else {
                    let priority = if pins.covers(&block.key) { Priority::Pinned } else { Priority::Wanted };
                    self.index.insert_packed(order, &block, location, priority);
                }
            }
        });
    }

    /// Shows each line that is not dead. What a damaged file hides goes with a rewrite. It blocks on the disk.
    pub fn visit(&self, segment: &Arc<SegmentFile>, mut visit: impl FnMut(&Block, &Line<'_>)) -> io::Result<()> {
        let index_len = segment.state.lock().index_len as usize;
        let file = self.read_index(segment.name)?;
        // An entry may be being appended.
        let mut is_whole = file.len() >= index_len;
        for line in format::lines(&file[..file.len().min(index_len)]) {
            match line {
                Some((_, line)) => line.block.iter().for_each(|block| visit(block, &line)),
                None => is_whole = false,
            }
        }
        if !is_whole {
            self.index.ask_for_rewrite(segment);
        }
        Ok(())
    }

    /// The same for all segments. An entry that is moved meanwhile is not missed.
    pub fn visit_all(&self, mut visit: impl FnMut(&Block, &Line<'_>)) -> io::Result<()> {
        let moves = self.moves.load(Relaxed);
        self.index.segments.all().iter().try_for_each(|segment| self.visit(segment, &mut visit))?;
        let _alone = self.cleaning.lock();
        let mut later = self.index.segments.all().into_iter().filter(|segment| segment.state.lock().last_move > moves);
        later.try_for_each(|segment| self.visit(&segment, &mut visit))
    }
}

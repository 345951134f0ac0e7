//! Block files and their names, segments, records, the ledger, pins, the journal of a stage, and saved keys. The input is tried as
//! each of them, as it is and with the checksum that it would need.

#![cfg_attr(fuzzing, no_main)]

use std::fmt::Debug;

use nearside::internals::auth::{document, sessions};
use nearside::internals::cache::block::Block;
use nearside::internals::cache::segments::format::{self, Line};
use nearside::internals::cache::segments::table::Location;
use nearside::internals::cache::{pins, record};
use nearside::internals::disk::entry;
use nearside::internals::disk::trailer::{Trailer, checksum, stored_size};
use nearside::internals::listing::saved::Saved;
use nearside::internals::metadata::ledger;
use nearside::internals::s3::fingerprint;
use nearside::internals::staging::store::records::{self, Lease, MoveRecord, Part, Record, UploadRecord};
use nearside_fuzz::input;
use serde::Serialize;
use serde::de::DeserializeOwned;

nearside_fuzz::target!(check);

fn check(input: &[u8]) {
    let sum = checksum(input);
    for bytes in [input, &[input, &sum.to_le_bytes()].concat()] {
        trailer(bytes);
    }
    for bytes in [input, &[input, &sum.to_be_bytes()].concat()] {
        pinned_places(bytes);
        if let Some(contents) = ledger::Contents::decode(bytes) {
            assert_eq!(ledger::Contents::decode(&contents.encode()), Some(contents));
        }
    }
    let (line, _) = input::split(input, "\n");
    let seal = format!("\n{{\"version\":1,\"crc32c\":{}}}\n", checksum(line));
    for bytes in [input, &[line, seal.as_bytes()].concat()] {
        journal(bytes);
    }
    let line = [&sum.to_be_bytes()[..], input].concat();
    [input, &[format::HEAD, &line, &line].concat()].into_iter().for_each(segment_index);
    segment_entry(input);
    input::lines(input).for_each(block_name);
    keys(input);
    [input, &[&RECORD_HEAD[..], input].concat()].into_iter().for_each(stored_answer);
    listings(input);
}

fn listings(json: &[u8]) {
    let sealed = [format!("{:032x}\n", fingerprint(&[json])).as_bytes(), json].concat();
    if let Some(written) = Saved::parse(json).or(Saved::parse(&sealed)).map(|saved| saved.to_bytes()) {
        assert_eq!(Saved::parse(&written).map(|again| again.to_bytes()).as_ref(), Some(&written));
        assert!(Saved::parse(&damaged(&written)).is_none());
    }
}

/// All that comes before the headers, in a record with no permits.
const RECORD_HEAD: [u8; 27] = {
    let mut head = [0; 27];
    (head[0], head[26]) = (1, 1);
    head
};

fn stored_answer(bytes: &[u8]) {
    let Some(stored) = record::Record::decode(bytes) else { return };
    let again = record::Record::decode(&stored.encode()).expect("a record can be read");
    assert_eq!((again.info.version, again.info.headers()), (stored.info.version, stored.info.headers()));
    assert_eq!(record::Summary::of(&again.info), record::Summary::of(&stored.info));
}

fn trailer(bytes: &[u8]) {
    // The file's length is the kernel's word, so it is made to fit whatever the trailer says of the data.
    let stated =
        bytes.last_chunk::<28>().and_then(|footer| footer.first_chunk()).map_or(0, |it| u64::from_le_bytes(*it));
    let file_len = stated.min(1 << 62) + bytes.len() as u64;
    let Ok(trailer) = Trailer::decode(bytes, file_len) else { return };
    assert_eq!(stored_size(trailer.data_len, trailer.label.len()), file_len);
    assert_eq!(trailer.sums.len() as u64, trailer.data_len.div_ceil(64 << 10));
    assert_eq!(trailer.encode(), bytes);
    assert!(Trailer::decode(&damaged(bytes), file_len).is_err());
}

fn segment_index(file: &[u8]) {
    for (at, line) in format::lines(file).flatten() {
        let (stored, dead) = (line.encode(), Line { block: None, ..line }.encode());
        // A dead line overwrites the live one in place.
        assert!(dead.len() == stored.len() && (line.block.is_none() || file[at..].starts_with(&stored)));
        assert!(line.block.is_none_or(|block| block.is_packed() && block.len() == u64::from(line.len)));
        let location = Location::new(0, line.offset, line.len);
        assert_eq!((location.segment(), location.offset(), location.len()), (0, line.offset.into(), line.len.into()));
        assert!(format::lines(&[format::HEAD, &damaged(&stored)].concat()).all(|line| line.is_none()));
    }
}

fn segment_entry(bytes: &[u8]) {
    let (data, label) = input::split(bytes, "\n");
    if let Ok((found, label)) = entry::decode(bytes.to_vec(), data.len() as u64) {
        assert_eq!(entry::encode(&[found], &label), bytes);
    }
    let label = &label[..label.len().min(36)];
    let stored = entry::encode(&[data], label);
    assert_eq!(entry::decode(stored.clone(), data.len() as u64).ok(), Some((data.to_vec(), label.to_vec())));
    assert!(entry::decode(damaged(&stored), data.len() as u64).is_err());
}

/// The index deletes a file by the name that its block gives, so a block must come from no other name.
fn block_name(name: &str) {
    let Some(block) = Block::from_file_name(name) else { return };
    assert_eq!(block.file_name(), name);
    assert!(block.range().end <= block.key.reach().end);
}

fn pinned_places(bytes: &[u8]) {
    let Ok((prefix, places)) = pins::decode(bytes) else { return };
    let again = pins::encode(&prefix, &places);
    assert!(again.len() <= bytes.len() && places.keys().all(|key| !key.reach().is_empty()));
    assert_eq!(pins::decode(&again), Ok((prefix, places)));
    assert!(pins::decode(&damaged(bytes)).is_err());
}

fn journal(bytes: &[u8]) {
    note::<UploadRecord>(bytes);
    note::<MoveRecord>(bytes);
    note::<Lease>(bytes);
    for part in note::<Record>(bytes).into_iter().flat_map(|record| record.parts).chain(note::<Part>(bytes)) {
        // A read works out the size of the part's file from this, and makes room for its checksums.
        assert!(stored_size(part.size, 0) - part.size < 1 << 20);
    }
}

fn note<T: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> Option<T> {
    let note: T = records::decode("note", bytes).ok()?;
    let stored = records::encode(&note);
    assert_eq!(records::decode::<T>("note", &stored).ok().as_ref(), Some(&note));
    assert!(records::decode::<T>("note", &damaged(&stored)).ok().is_none_or(|read| read == note));
    Some(note)
}

fn keys(bytes: &[u8]) {
    if let Some((keys, sender)) = sessions::decode(bytes) {
        let (again, same_sender) = sessions::decode(&sessions::encode(&keys, sender)).expect("saved keys can be read");
        assert_eq!((again.id(), again.expires, same_sender), (keys.id(), keys.expires, sender));
    }
    if let Ok(keys) = document::read(bytes) {
        let again = document::read(&document::write(&keys, keys.expires)).expect("written keys can be read");
        assert_eq!((again.id(), again.expires.is_some()), (keys.id(), keys.expires.is_some()));
        assert!(again.expires <= keys.expires);
    }
}

fn damaged(bytes: &[u8]) -> Vec<u8> {
    let (mut dice, mut bytes) = (input::dice(bytes), bytes.to_vec());
    let at = dice.usize(..bytes.len());
    bytes[at] ^= dice.u8(1..);
    bytes
}

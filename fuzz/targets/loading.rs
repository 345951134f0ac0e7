//! The input is tried as a batch, as a peer's frames, as the socket's reply, and as lines that are keys for `get`.

#![cfg_attr(fuzzing, no_main)]

use std::path::{Component, Path};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::HeaderValue;
use nearside::internals::fetch::bundle::{AnswerHead, MAX_ANSWER_BYTES};
use nearside::internals::s3::batch::{Batch, FrameReader, MAX_OBJECTS};
use nearside::internals::s3::loan::{Opening, Piece};
use nearside::internals::s3::local_name;
use nearside_fuzz::input;

nearside_fuzz::target!(check);

fn check(input: &[u8]) {
    if let Ok(batch) = Batch::parse(input) {
        names_only_objects(&batch);
    }
    assert_eq!(frames(input::pieces(input)), frames(vec![Bytes::copy_from_slice(input)]));
    blocks_lie_within_the_object(input);
    files_stay_in_their_folder(&input::lines(input).collect::<Vec<_>>());
}

fn names_only_objects(batch: &Batch) {
    assert!(batch.objects.len() <= MAX_OBJECTS);
    for wanted in &batch.objects {
        let target = wanted.target("bucket");
        assert!(target.bucket == "bucket" && !target.key.is_empty());
        assert!(target.query.iter().all(|(name, _)| name == "versionId"));
        assert!(wanted.range.iter().chain(&wanted.if_match).all(|value| HeaderValue::from_str(value).is_ok()));
    }
    let written = serde_json::to_vec(batch).expect("a batch can be written");
    assert_eq!(Batch::parse(&written).ok().and_then(|again| serde_json::to_vec(&again).ok()), Some(written));
}

/// The frames before the first fault, and whether there was none.
fn frames(pieces: Vec<Bytes>) -> (Vec<(usize, Bytes)>, bool) {
    let (mut reader, mut found) = (FrameReader::new(stream::iter(pieces).map(Ok).boxed()), Vec::new());
    let reading = async {
        while let Some(head) = reader.head::<AnswerHead>().await.ok()? {
            let bytes = reader.bytes(head.length, MAX_ANSWER_BYTES).await.ok()?;
            assert_eq!(bytes.len() as u64, head.length);
            found.push((head.index, bytes));
        }
        Some(())
    };
    let is_whole = reading.now_or_never().expect("the body is at hand").is_some();
    (found, is_whole)
}

fn blocks_lie_within_the_object(mut reply: &[u8]) {
    let Ok(Some(Opening { size: mut left, .. })) = Opening::read(&mut reply) else { return };
    while let Ok(Piece { length, .. }) = Piece::read(&mut reply, left) {
        assert!(length > 0);
        left = left.checked_sub(length).expect("a block lies beyond the object");
    }
}

fn files_stay_in_their_folder(names: &[&str]) {
    let faults = local_name::faults(names.iter().copied());
    let files: Vec<_> = names.iter().zip(faults).filter_map(|(name, fault)| fault.is_none().then_some(*name)).collect();
    for name in &files {
        let parts: Vec<_> = Path::new(name).components().collect();
        assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))) && !name.contains('\0'));
        assert_eq!(parts.len(), name.split('/').count(), "two keys could be one file");
        assert!(files.iter().all(|other| other == name || !Path::new(other).starts_with(name)));
    }
}

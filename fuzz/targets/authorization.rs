//! Targets, queries and signatures. The input is a request's head, an empty line, and the head of a forgery.

#![cfg_attr(fuzzing, no_main)]

use http::request::Parts;
use http::{HeaderName, header};
use nearside::internals::auth::request::S3Request;
use nearside::internals::auth::v4;
use nearside::internals::fetch::options::{CacheMode, ReadOptions};
use nearside::internals::net::shortcut::write_header;
use nearside::internals::s3::Operation;
use nearside::internals::s3::plain_read::PlainRead;
use nearside::internals::s3::target::{Target, encode_path};
use nearside_fuzz::input;
use nearside_fuzz::rig::RIG;
use nearside_fuzz::signing::{Place, Signed};

nearside_fuzz::target!(check);

fn check(input: &[u8]) {
    let (first, second) = input::split(input, "\n\n");
    shortcut_agrees(input);
    let Some(head) = input::request(first) else { return };
    let Ok(target) = RIG.target(&head) else { return };
    target_is_sent_on_unchanged(&target);
    proves_no_identity(&head, target);
    let forgeries: Vec<_> = input::request(second).into_iter().chain(with_a_byte_changed(first)).collect();
    for place in [Place::Header, Place::Query] {
        signature_fits_one_call(&head, place, &forgeries);
    }
}

fn target_is_sent_on_unchanged(target: &Target) {
    let path = format!("/{}/{}", encode_path(&target.bucket), encode_path(&target.key));
    let again = Target::parse(None, &path, &target.query.canonical()).expect("what was encoded is parsed");
    assert_eq!(meaning(&again), meaning(target));
    assert!(!target.is_plain() || target.resolved() == Target::object(&target.bucket, &target.key));
}

fn proves_no_identity(head: &Parts, target: Target) {
    let to_sts = RIG.runtime.block_on(S3Request::authenticate_sts(&RIG.keyring, head.clone(), target, b""));
    for call in [RIG.authenticate(head.clone()), to_sts].into_iter().flatten() {
        assert!(call.identity.is_none(), "a request without the secret was taken for an identity's");
        assert!(!head.headers.contains_key(header::AUTHORIZATION), "a bad signature was taken for none");
    }
}

fn signature_fits_one_call(head: &Parts, place: Place, forgeries: &[Parts]) {
    let Some(signed) = Signed::of(head, place) else { return };
    let Some(head) = signed.put_on(head) else { return };
    let forged = forgeries.iter().filter_map(|forgery| signed.put_on(forgery));
    forged.chain([head.clone()]).for_each(|head| shortcut_agrees(&on_the_wire(&head)));
    let carries_headers = RIG.target(&head).is_ok_and(|target| {
        target
            .query
            .iter()
            .any(|(name, _)| name.to_ascii_lowercase().starts_with("x-amz-") && !name.starts_with("X-Amz-"))
    });
    let call = match RIG.authenticate(head) {
        // A parameter may be unfit for a header, or contradict one.
        Err(error) if carries_headers && matches!(error.code, "InvalidArgument" | "AccessDenied") => return,
        call => call.expect("a signed request is accepted"),
    };
    assert!(call.identity.is_some());
    let sent = call.outgoing();
    assert!(!sent.headers.contains_key(header::AUTHORIZATION) && !sent.target.query.has("X-Amz-Signature"));
    for forged in forgeries.iter().filter_map(|forgery| RIG.authenticate(signed.put_on(forgery)?).ok()) {
        assert_eq!((&forged.method, meaning(&forged.target)), (&call.method, meaning(&call.target)));
        let forged = forged.outgoing();
        for name in sent.headers.keys().chain(forged.headers.keys()) {
            assert_eq!(words(&forged.headers, name), words(&sent.headers, name), "{name}");
        }
    }
}

fn on_the_wire(head: &Parts) -> Vec<u8> {
    let mut bytes = format!("{} {} HTTP/1.1\r\n", head.method, head.uri).into_bytes();
    head.headers.iter().for_each(|(name, value)| write_header(&mut bytes, name.as_ref(), value.as_bytes()));
    [bytes, b"\r\n".to_vec()].concat()
}

/// What the shortcut takes for a plain read by some caller, the full route must take for the same.
fn shortcut_agrees(bytes: &[u8]) {
    let Some(read) = PlainRead::parse(bytes) else { return };
    let identity = match read.authorization() {
        Some(_) => v4::prove_plain(&RIG.keyring, &read),
        None => Some(0),
    };
    let Some(identity) = identity.filter(|_| read.path.starts_with('/') && read.path.len() < 8192) else { return };
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut headers);
    assert_eq!(request.parse(bytes), Ok(httparse::Status::Complete(read.len)));
    let start = http::Request::builder().method(read.method()).uri(request.path.unwrap());
    let built = request.headers.iter().fold(start, |built, it| built.header(it.name, it.value)).body(());
    let (head, ()) = built.expect("it is valid HTTP").into_parts();
    let Ok(target) = RIG.target(&head) else { return };
    assert_eq!(head.uri.path(), read.path);
    let call = RIG.authenticate(head).expect("the full route accepts it too");
    assert_eq!((call.permission_id(), call.identity.is_some()), (identity, read.authorization().is_some()));
    if target.is_plain() {
        let options = ReadOptions::of(&call).expect("the cache understands it");
        assert_eq!((options.range, options.wants_checksums), (read.range, read.wants_checksums()));
        assert!(options.cache_mode == CacheMode::Normal && call.operation == Operation::ReadObject);
    }
}

fn with_a_byte_changed(head: &[u8]) -> Option<Parts> {
    let (mut dice, mut changed) = (input::dice(head), head.to_vec());
    let at = dice.usize(..head.len());
    changed.splice(at..at + dice.usize(..2), dice.choice(head).copied());
    input::request(&changed)
}

fn meaning(target: &Target) -> (&str, &str, Vec<(&str, &str)>) {
    let mut parameters: Vec<_> = target.query.iter().collect();
    parameters.sort_unstable();
    (&target.bucket, &target.key, parameters)
}

/// SigV4 does not tell a repeated header from a list, nor one space from several.
fn words(headers: &http::HeaderMap, name: &HeaderName) -> Vec<u8> {
    let bytes = headers.get_all(name).into_iter().flat_map(|value| value.as_bytes());
    bytes.copied().filter(|byte| !b", \t".contains(byte)).collect()
}

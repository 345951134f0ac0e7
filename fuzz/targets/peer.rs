//! The peer protocol. The input is tried as each end of the handshake, as checksummed records, and as each
//! message. `@ORIGIN` stands for the node's origin.

#![cfg_attr(fuzzing, no_main)]

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Method};
use nearside::internals::cache::block::{Block, Grain};
use nearside::internals::cache::object::ObjectId;
use nearside::internals::clock;
use nearside::internals::cluster::node_info::{INFO_STAMP, NodeInfo};
use nearside::internals::cluster::rpc::{MESSAGE, Received};
use nearside::internals::cluster::secret::{Binding, ClusterSecret, Mode, Outcome};
use nearside::internals::config::values::Secret;
use nearside::internals::fetch::bundle::Bundle;
use nearside::internals::fetch::messages::{BlockRequest, Describe, Description, Load, Read};
use nearside::internals::listing::exchange::{Answer, Find, HandIn};
use nearside::internals::metadata::answers::Confirm;
use nearside::internals::metadata::invalidation::Invalidation;
use nearside::internals::metadata::sweeps::{Claim, Report};
use nearside::internals::net::checksummed::Checksummed;
use nearside::internals::s3::headers::HeadersExt;
use nearside::internals::s3::stream::once;
use nearside::internals::s3::target::encode_component;
use nearside::internals::staging::migrate::block_push::BlockPush;
use nearside::internals::staging::store::peer_disk::DiskCall;
use nearside::internals::staging::store::{Entry, Stored};
use nearside::internals::warm::everywhere::Copies;
use nearside::internals::warm::evict::Evict;
use nearside::internals::warm::load::FreeSpace;
use nearside_fuzz::input;
use nearside_fuzz::rig::RIG;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

nearside_fuzz::target!(check);

fn check(input: &[u8]) {
    [Mode::Keyed, Mode::Certificates, Mode::Clear].into_iter().for_each(|mode| stranger_is_refused(input, mode));
    let (mut records, mut data) = (Checksummed::new(tokio::io::join(input, Vec::new())), Vec::new());
    assert!(records.read_to_end(&mut data).now_or_never().is_some() && data.len() <= input.len());
    let input = input::replace(input, "@ORIGIN", &RIG.origins.main().endpoint.to_string());
    let in_header = HeaderValue::from_bytes(&input).ok().filter(|_| input.contains(&b'%'));
    let headers = in_header.map(|value| (MESSAGE, value)).into_iter().collect();
    let Some(call) = receive(&headers, input.into()) else { return };
    message::<Invalidation>(&call);
    message::<Find>(&call);
    message::<Answer>(&call);
    message::<HandIn>(&call);
    message::<FreeSpace>(&call);
    message::<Describe>(&call);
    message::<Bundle>(&call);
    message::<Description>(&call);
    message::<Claim>(&call);
    message::<Report>(&call);
    message::<Confirm>(&call);
    message::<Evict>(&call);
    message::<Copies>(&call);
    message::<DiskCall>(&call);
    message::<Vec<Entry>>(&call);
    message::<Stored>(&call);
    if let Some(info) = message::<NodeInfo>(&call) {
        let headers = HeaderMap::from_iter([(INFO_STAMP, info.stamp().into())]);
        assert_eq!(headers.number(INFO_STAMP), Some(info.stamp()));
    }
    if let Some((block, ..)) = message::<BlockPush>(&call).and_then(|gift| gift.block(&RIG.origins).ok()) {
        assert!(block.len() > 0 && block.range().end <= block.key.reach().end);
    }
    let wanted = [message::<Read>(&call).map(|it| it.wanted), message::<Load>(&call).map(|it| it.wanted)];
    wanted.iter().flatten().for_each(lies_in_one_block);
}

fn stranger_is_refused(input: &[u8], mode: Mode) {
    let secret = ClusterSecret::new(&Secret::new(&RIG.plain.secret).expect("it is not empty"));
    let binding = Binding::plain(mode, [127, 0, 0, 1].into(), ([127, 0, 0, 1], 7375).into());
    let (mut as_caller, mut as_callee) = (tokio::io::join(input, Vec::new()), tokio::io::join(input, Vec::new()));
    assert!(matches!(secret.answer(&mut as_caller, &binding).now_or_never(), Some(Err(_))));
    assert!(as_caller.writer().len() <= 32, "a stranger got more than a nonce");
    assert!(matches!(secret.call(&mut as_callee, &binding).now_or_never(), Some(Err(_) | Ok(Outcome::NeedsTls(_)))));
    let proof = String::from_utf8_lossy(input).replace("@NOW", &clock::unix_seconds().to_string());
    assert!(!secret.admits_admin_call(&proof, &Method::POST, "/"));
}

fn receive(headers: &HeaderMap, body: Bytes) -> Option<Received> {
    Received::read(headers, once(body)).now_or_never().expect("the body is at hand").ok()
}

/// What one node has understood, the next understands alike, from a body and from a header.
fn message<T: Serialize + DeserializeOwned>(call: &Received) -> Option<T> {
    let write = |message: &T| serde_json::to_string(message).expect("a message can be written");
    let message = call.message().ok()?;
    let sent = write(&message);
    let mut in_header = HeaderMap::new();
    in_header.set(MESSAGE, encode_component(&sent));
    for again in [receive(&HeaderMap::new(), sent.clone().into()), receive(&in_header, Bytes::new())] {
        assert_eq!(again.and_then(|again| again.message().ok()).as_ref().map(write).as_ref(), Some(&sent));
    }
    Some(message)
}

fn lies_in_one_block(wanted: &BlockRequest) {
    let origin = RIG.origins.main();
    let (Some(info), Ok(target)) = (wanted.version(), wanted.get.object.at(origin)) else { return };
    assert!(target.is_plain());
    let block = Block::at(ObjectId::new(&origin.endpoint, &target), &info, Grain::Block, wanted.range.start).range();
    assert!(block.contains(&wanted.range.start) && block.contains(&(wanted.range.end - 1)));
}

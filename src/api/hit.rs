//! A plain read whose validation and bytes are at hand, answered without hyper, a `HeaderMap` or a future.
//!
//! It only ever says yes. Whatever is in any doubt takes the route in `s3_port.rs`, which would give the same reply.

use std::ops::Range;

use http::{Method, StatusCode};

use crate::api::observe::count_reply;
use crate::api::{Proxy, access_log};
use crate::auth::v4;
use crate::cache::{Block, Grain, ObjectId, ObjectInfo};
use crate::fetch::prefetch;
use crate::fetch::source::CacheStatus;
use crate::metadata::validations::Freshness;
use crate::net::shortcut::{Shortcut, end_head, write_header};
use crate::net::{Connection, Segment};
use crate::s3::plain_read::PlainRead;
use crate::s3::{Target, bucket_in_host, condition};
use crate::telemetry::metrics;
use crate::telemetry::trace::RequestId;

pub fn answer(proxy: &Proxy, input: &[u8], connection: &Connection) -> Option<Shortcut> {
    let (began, sources) = (std::time::Instant::now(), &*proxy.sources);
    let read = PlainRead::parse(input).filter(|_| !access_log::is_on())?;
    let target = Target::parse(bucket_in_host(read.host()?, &proxy.domains), read.path, "").ok()?;
    let rules = sources.rules.load();
    let rule = rules.for_object(&target.bucket, &target.key);
    let may_reuse = !rule.max_age.0.is_zero() || (read.range.is_some() && read.if_match().is_some());
    (may_reuse && target.is_plain() && target.check_lengths().is_ok()).then_some(())?;
    let identity = if read.authorization().is_some() { Some(v4::prove_plain(&proxy.keyring, &read)?) } else { None };

    let object = ObjectId::new(&proxy.origins.for_bucket(&target.bucket).ok()?.endpoint, &target);
    let validations = &sources.metadata.validations;
    let key = validations.key(object, &target.bucket, rule, identity.unwrap_or(0), identity.is_some());
    let is_pinned = |info: &ObjectInfo| read.if_match().is_some_and(|etag| condition::names_exactly(etag, &info.etag));
    let (info, freshness) = validations.reuse(&key, |info| read.range.is_some() && is_pinned(info))?;
    let is_enough = freshness == Freshness::Fresh
        && (read.if_match().is_none() || is_pinned(&info))
        && (!read.wants_checksums() || info.checksums.is_some())
        && !info.is_archived()
        && !(info.tiers_by_access() && validations.is_access_due(object));
    let range = read.range.map_or(Some(0..info.size), |range| range.within(info.size)).filter(|_| is_enough)?;

    let body = if read.is_head {
        sources.cache.holds(&Block::at(object, &info, Grain::Block, 0)).then_some(None)?
    } else {
        let segment = sources.cache.try_get_range(object, &info, &range)?;
        let is_done = sources.access.try_note(&target)
            && (!rule.prefetch || proxy.prefetcher.try_note_read(key.caller()?, &target, segment.len()))
            && (read.range.is_none() || prefetch::try_follow_sequential_read(sources, object, &info, &range))
            && connection.admits(&segment);
        is_done.then_some(Some(segment))?
    };

    let (meters, hit) = (rule.meters(), CacheStatus::Hit as usize);
    meters.reads[hit].inc();
    meters.read_bytes[hit].inc_by(body.as_ref().map_or(0, Segment::len) as u64);
    metrics::ORIGIN_REQUESTS_SAVED.inc();
    let status = if read.range.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let head = head_of(&read, &info, &range);
    count_reply(
        metrics::method_index(if read.is_head { &Method::HEAD } else { &Method::GET }),
        status,
        Some(hit),
        began.elapsed(),
    );
    Some(Shortcut { request_len: read.len, head, body })
}

fn head_of(read: &PlainRead<'_>, info: &ObjectInfo, range: &Range<u64>) -> Vec<u8> {
    let (mut head, mut digits) = (Vec::with_capacity(768), itoa::Buffer::new());
    head.extend_from_slice(if read.range.is_some() {
        b"HTTP/1.1 206 Partial Content\r\n"
    } else {
        b"HTTP/1.1 200 OK\r\n"
    });
    write_header(&mut head, b"x-amz-request-id", &RequestId::random().digits());
    if read.range.is_some() {
        head.extend_from_slice(b"Content-Range: bytes ");
        for (number, after) in [(range.start, "-"), (range.end - 1, "/"), (info.size, "\r\n")] {
            [digits.format(number), after].into_iter().for_each(|part| head.extend_from_slice(part.as_bytes()));
        }
    }
    info.write_headers(&mut head);
    info.checksums.iter().filter(|_| read.wants_checksums()).for_each(|checksums| checksums.write_to(&mut head));
    write_header(&mut head, b"Content-Length", digits.format(range.end - range.start).as_bytes());
    write_header(&mut head, b"x-nearside-cache", b"hit");
    end_head(&mut head);
    head
}

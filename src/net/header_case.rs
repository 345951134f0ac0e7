//! Spells the names of a reply's standard headers as Amazon S3 does, since some clients look for `ETag` and no other.
//!
//! Every other name stays in lower case, as on Amazon: boto3 takes the keys of user metadata from their spelling.
//! hyper writes names as a reply's extensions spell them, but makes such an extension only when it parses a head. So
//! each thread has it parse a head with the right names, and replies get a copy of the result.

use std::cell::Cell;
use std::convert::Infallible;

use futures_util::FutureExt;
use http::{Extensions, HeaderName, Request, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

/// Enough for most replies, and quicker to copy than all.
const COMMON: &[&str] =
    &["Accept-Ranges", "Content-Length", "Content-Range", "Content-Type", "Date", "ETag", "Last-Modified", "Server"];
/// A name is here once for each time that a reply may have it.
const RARE: &[&str] = &[
    "Access-Control-Allow-Credentials",
    "Access-Control-Allow-Headers",
    "Access-Control-Allow-Methods",
    "Access-Control-Allow-Origin",
    "Access-Control-Expose-Headers",
    "Access-Control-Max-Age",
    "Allow",
    "Cache-Control",
    "Connection",
    "Content-Disposition",
    "Content-Encoding",
    "Content-Language",
    "Content-MD5",
    "Expires",
    "Location",
    "Retry-After",
    "Strict-Transport-Security",
    "Transfer-Encoding",
    "Vary",
    "Vary",
    "Vary",
    "Vary",
];

thread_local! {
    static OF_COMMON: Extensions = spelled(COMMON);
    static OF_ALL: Extensions = spelled(&[COMMON, RARE].concat());
}

/// `is_chunked`: the reply has no stated length, so hyper adds `Transfer-Encoding`.
pub fn apply<B>(response: &mut Response<B>, is_chunked: bool) {
    let is_rare = |name: &HeaderName| {
        let name = name.as_str();
        !name.starts_with("x-") && RARE.iter().any(|rare| rare.eq_ignore_ascii_case(name))
    };
    let spellings = if is_chunked || response.headers().keys().any(is_rare) { &OF_ALL } else { &OF_COMMON };
    *response.extensions_mut() = spellings.with(Extensions::clone);
}

/// For a name in lower case.
pub fn spelling_of(name: &[u8]) -> &[u8] {
    let mut known = COMMON.iter().chain(RARE).map(|known| known.as_bytes());
    if name.starts_with(b"x-") { name } else { known.find(|known| known.eq_ignore_ascii_case(name)).unwrap_or(name) }
}

fn spelled(names: &[&str]) -> Extensions {
    let line = |name: &&str| format!("{name}: {}\r\n", if *name == "Transfer-Encoding" { "chunked" } else { "0" });
    let head = format!("GET / HTTP/1.1\r\n{}\r\n", names.iter().map(line).collect::<String>());
    let parsed = Cell::default();
    let service = service_fn(|mut request: Request<_>| {
        parsed.set(std::mem::take(request.extensions_mut()));
        std::future::pending::<Result<Response<String>, Infallible>>()
    });
    let io = TokioIo::new(tokio::io::join(head.as_bytes(), Vec::new()));
    let mut http = http1::Builder::new();
    let _ = http.header_read_timeout(None).preserve_header_case(true).serve_connection(io, service).now_or_never();
    parsed.take()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn hyper_writes_every_name_as_it_is_listed() {
        let names = [COMMON, RARE].concat();
        let service = service_fn(|_| async {
            let body = futures_util::stream::empty::<Result<http_body::Frame<bytes::Bytes>, Infallible>>();
            let mut response = Response::new(http_body_util::StreamBody::new(body));
            // hyper adds the second in place of the first.
            for name in names.iter().filter(|name| !["Content-Length", "Transfer-Encoding"].contains(name)) {
                response.headers_mut().append(name.parse::<HeaderName>().unwrap(), 0.into());
            }
            apply(&mut response, true);
            Ok::<_, Infallible>(response)
        });
        let mut written = Vec::new();
        let io = TokioIo::new(tokio::io::join(&b"GET / HTTP/1.1\r\n\r\n"[..], &mut written));
        http1::Builder::new().header_read_timeout(None).half_close(true).serve_connection(io, service).await.unwrap();
        let written = String::from_utf8(written).unwrap();
        let mut sent: Vec<_> = written.lines().filter_map(|line| Some(line.split_once(':')?.0)).collect();
        let mut expected: Vec<_> = names.iter().copied().filter(|name| *name != "Content-Length").collect();
        sent.sort();
        expected.sort();
        assert_eq!(sent, expected);
    }
}

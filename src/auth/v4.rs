//! Checks a SigV4 signature, in the Authorization header or in a presigned URL.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use http::header;

use crate::auth::hoisted;
use crate::auth::keyring::Keyring;
use crate::auth::proof::{Chain, Proof, Proved};
use crate::auth::request::S3Request;
use crate::auth::time::{MAX_SKEW, check_expiry, check_skew, missing_date};
use crate::s3::plain_read::PlainRead;
use crate::s3::{Canonical, HeadersExt, S3Error, date, headers, number, sigv4, target};

const MAX_EXPIRES_S: u64 = 7 * 86_400;
const PARAMETERS: [&str; 8] = [
    "X-Amz-Algorithm",
    "X-Amz-Content-Sha256",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];

struct Claim<'a> {
    access_key: &'a str,
    scope: &'a str,
    stamp: Cow<'a, str>,
    token: Option<&'a str>,
    signed_headers: &'a str,
    signature: &'a str,
    payload_hash: &'a str,
    is_presigned: bool,
}

/// Splits `KEY/20261225/us-east-1/s3/aws4_request` into key and scope.
pub fn split_credential(credential: &str) -> Option<(&str, &str)> {
    let (at, _) = credential.bytes().enumerate().rev().filter(|(_, byte)| *byte == b'/').nth(3)?;
    Some((&credential[..at], &credential[at + 1..]))
}

impl<'a> Claim<'a> {
    fn in_header(call: &'a S3Request) -> Result<Self, S3Error> {
        let text = |name| call.headers.text(name);
        let date = text(headers::DATE).or_else(|| text(header::DATE));
        Self::of_headers(
            text(header::AUTHORIZATION),
            date,
            text(headers::SECURITY_TOKEN),
            text(headers::CONTENT_SHA256),
        )
    }

    fn of_headers(
        authorization: Option<&'a str>,
        date: Option<&'a str>,
        token: Option<&'a str>,
        payload_hash: Option<&'a str>,
    ) -> Result<Self, S3Error> {
        let fields = authorization
            .and_then(|text| text.strip_prefix(sigv4::ALGORITHM))
            .ok_or_else(|| S3Error::bad_request("InvalidArgument", "The Authorization type is not supported."))?;
        let mut found = [("Credential", None), ("SignedHeaders", None), ("Signature", None)];
        for field in fields.split(',').map(str::trim_ascii) {
            for (name, value) in &mut found {
                *value = value.or_else(|| field.strip_prefix(*name)?.strip_prefix('='));
            }
        }
        let [credential, signed_headers, signature] =
            found.map(|(name, value)| move || value.ok_or_else(|| malformed(false, &format!("{name} is missing"))));
        let (access_key, scope) = split_credential(credential()?).ok_or_else(|| malformed(false, "bad Credential"))?;
        let given = date.ok_or_else(missing_date)?;
        let signed_at = date::parse_any(given).ok_or_else(missing_date)?;
        check_skew(signed_at)?;
        Ok(Self {
            access_key,
            scope,
            stamp: if given.ends_with('Z') { given.into() } else { date::stamp(signed_at).into() },
            token,
            signed_headers: signed_headers()?,
            signature: signature()?,
            payload_hash: payload_hash.unwrap_or(sigv4::EMPTY_SHA256),
            is_presigned: false,
        })
    }

    fn in_query(call: &'a S3Request) -> Result<Self, S3Error> {
        let query = &call.target.query;
        let field = |name| query.get(name).ok_or_else(|| malformed(true, &format!("{name} is missing")));
        if field("X-Amz-Algorithm")? != sigv4::ALGORITHM {
            return Err(malformed(true, "X-Amz-Algorithm must be AWS4-HMAC-SHA256"));
        }
        let (access_key, scope) =
            split_credential(field("X-Amz-Credential")?).ok_or_else(|| malformed(true, "bad X-Amz-Credential"))?;
        let stamp = field("X-Amz-Date")?;
        let signed_at = date::parse_stamp(stamp).ok_or_else(|| malformed(true, "bad X-Amz-Date"))?;
        let life = number(field("X-Amz-Expires")?).filter(|seconds| *seconds <= MAX_EXPIRES_S);
        let life = life.ok_or_else(|| malformed(true, "X-Amz-Expires must be from 0 to 604800 seconds"))?;
        if signed_at > SystemTime::now() + MAX_SKEW {
            return Err(S3Error::forbidden("AccessDenied", "Request is not valid yet."));
        }
        check_expiry(signed_at + Duration::from_secs(life))?;
        let signed_headers = field("X-Amz-SignedHeaders")?;
        let in_header =
            call.headers.text(headers::CONTENT_SHA256).filter(|_| signed_headers.contains("x-amz-content-sha256"));
        Ok(Self {
            access_key,
            scope,
            stamp: stamp.into(),
            token: query.get("X-Amz-Security-Token"),
            signed_headers,
            signature: field("X-Amz-Signature")?,
            payload_hash: query.get("X-Amz-Content-Sha256").or(in_header).unwrap_or(sigv4::UNSIGNED_PAYLOAD),
            is_presigned: true,
        })
    }

    /// Any region will do, as the request is signed again for the right one.
    fn check_scope(&self, service: &str) -> Result<(), S3Error> {
        let mut parts = self.scope.split('/');
        let fault = if parts.next() != self.stamp.get(..8) {
            "the scope's date is not the request's"
        } else if parts.nth(1) != Some(service) {
            "it is signed for another service; nearside serves S3, and AssumeRole calls to STS"
        } else if parts.next() != Some("aws4_request") {
            "the scope must end in aws4_request"
        } else if !self.signed_headers.split(';').any(|name| name == "host") {
            "the Host header must be signed"
        } else if !names_each_header_once(self.signed_headers) {
            "the signed headers must be in lower case and in order, each named once"
        } else {
            return Ok(());
        };
        Err(malformed(self.is_presigned, fault))
    }
}

/// With a second port appended, a signed Host would name no bucket, and the signature would fit another object.
fn without_port(host: &str) -> Option<&str> {
    let (name, _) = host.rsplit_once(':')?;
    (name.starts_with('[') || !name.contains(':')).then_some(name)
}

/// The text to sign repeats a header's value as often as it is named, which could come to gigabytes.
fn names_each_header_once(signed_headers: &str) -> bool {
    !signed_headers.bytes().any(|byte| byte.is_ascii_uppercase())
        && signed_headers.split(';').is_sorted_by(|earlier, later| earlier < later)
}

fn malformed(is_presigned: bool, what: &str) -> S3Error {
    let code = if is_presigned { "AuthorizationQueryParametersError" } else { "AuthorizationHeaderMalformed" };
    S3Error::bad_request(code, format!("The signature is malformed: {what}."))
}

/// The identity whose signature the request bears. `None` leaves the verdict, and its wording, to `prove`.
pub fn prove_plain(keyring: &Keyring, read: &PlainRead<'_>) -> Option<u128> {
    let claim = Claim::of_headers(read.authorization(), read.date(), read.token(), read.payload_hash()).ok()?;
    claim.check_scope("s3").ok()?;
    let sent = Canonical {
        method: read.method(),
        path: read.path,
        query: read.query,
        host: read.host()?,
        headers: read,
        signed_headers: claim.signed_headers,
        payload_hash: claim.payload_hash,
    };
    keyring.recognize(claim.access_key, claim.token, |credentials| {
        let key = credentials.signing_key(claim.scope);
        let fits = |request| key.sign_request(&claim.stamp, claim.scope, &request).is(claim.signature);
        fits(sent) || without_port(sent.host).is_some_and(|host| fits(Canonical { host, ..sent }))
    })
}

pub async fn prove(
    keyring: &Keyring,
    call: &mut S3Request,
    raw_path: &str,
    sts_body: Option<&[u8]>,
) -> Result<(), S3Error> {
    let is_presigned = !call.headers.contains_key(header::AUTHORIZATION);
    let claim = if is_presigned { Claim::in_query(call)? } else { Claim::in_header(call)? };
    claim.check_scope(if sts_body.is_some() { "sts" } else { "s3" })?;
    let body_hash = sts_body.map(sigv4::sha256_hex);
    let mut query = call.target.query.clone();
    query.retain(|name| name != "X-Amz-Signature");
    let query = query.canonical();
    let sent = Canonical {
        method: call.method.as_str(),
        path: raw_path,
        query: &query,
        host: call.headers.text(header::HOST).unwrap_or_default(),
        headers: &call.headers,
        signed_headers: claim.signed_headers,
        payload_hash: body_hash.as_deref().unwrap_or(claim.payload_hash),
    };

    let (identity, (key, signature)) = keyring
        .prove(claim.access_key, claim.token, |credentials| {
            let key = credentials.signing_key(claim.scope);
            let attempt = |request| {
                Some(key.sign_request(&claim.stamp, claim.scope, &request)).filter(|made| made.is(claim.signature))
            };
            // Some clients send a path less fully encoded than they sign it, and the CRT signs a Host without its port.
            let signature = attempt(sent)
                .or_else(|| {
                    let decoded = target::decode(raw_path).ok()?;
                    let path = target::encode_path(&decoded);
                    let made = key.sign_request(&claim.stamp, claim.scope, &Canonical { path: &path, ..sent });
                    made.is(claim.signature).then_some(made)
                })
                .or_else(|| attempt(Canonical { host: without_port(sent.host)?, ..sent }))?;
            Some((key, signature))
        })
        .await?;

    let chain = claim.payload_hash.starts_with("STREAMING-AWS4-HMAC-SHA256-PAYLOAD").then(|| Chain {
        key,
        stamp: claim.stamp.to_string(),
        scope: claim.scope.to_owned(),
        previous: signature,
    });
    let mut proved =
        Proved { signed_headers: claim.signed_headers.to_owned(), payload_hash: claim.payload_hash.to_owned(), chain };
    if is_presigned {
        call.target.query.retain(|name| !PARAMETERS.contains(&name));
        if sts_body.is_none() {
            proved.signed_headers.extend(hoisted::restore(call)?.iter().map(|name| format!(";{name}")));
        }
    }
    call.proof = Proof::V4(Box::new(proved));
    call.identity = Some(identity);
    if is_presigned { refuse_added_metadata(call) } else { Ok(()) }
}

/// MinIO refuses unsigned metadata only beside a presigned URL, and the origin gets a signature in a header.
fn refuse_added_metadata(call: &S3Request) -> Result<(), S3Error> {
    match call.headers.keys().find(|name| name.as_str().starts_with("x-amz-meta-") && !call.has_signed(name)) {
        Some(name) => Err(S3Error::forbidden("AccessDenied", format!("The URL is not signed for {name}."))),
        None => Ok(()),
    }
}

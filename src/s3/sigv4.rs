//! Signature Version 4, for checking a caller's signature. aws-sigv4 can only sign, and derives a key each time.

use std::cell::RefCell;
use std::fmt;
use std::time::SystemTime;

use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::s3::checksum::fingerprint;

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const EMPTY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
pub const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
pub const UNSIGNED_CHUNKS: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";

const KEYS_KEPT_PER_THREAD: usize = 32;

#[derive(Clone)]
pub struct Credentials {
    pub access_key: String,
    pub secret: String,
    pub token: Option<String>,
    pub expires: Option<SystemTime>,
    id: u128,
}

impl Credentials {
    pub fn new(access_key: &str, secret: &str, token: Option<&str>, expires: Option<SystemTime>) -> Self {
        let token = token.filter(|token| !token.is_empty());
        Self {
            id: fingerprint(&[access_key.as_bytes(), secret.as_bytes(), token.unwrap_or_default().as_bytes()]),
            access_key: access_key.to_owned(),
            secret: secret.to_owned(),
            token: token.map(str::to_owned),
            expires,
        }
    }

    /// Names the whole credential: the same key with another secret or token is somebody else.
    pub fn id(&self) -> u128 {
        self.id
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= SystemTime::now())
    }

    /// The key for a scope such as `20261225/us-east-1/s3/aws4_request`.
    pub fn signing_key(&self, scope: &str) -> SigningKey {
        // Deriving costs more than the rest of a check. Each thread keeps its own keys, so no lock is shared.
        thread_local!(static RECENT: RefCell<Vec<(u128, String, SigningKey)>> = const { RefCell::new(Vec::new()) });
        RECENT.with_borrow_mut(|recent| {
            if let Some((.., key)) = recent.iter().find(|(id, known, _)| *id == self.id && known == scope) {
                return key.clone();
            }
            let root = SigningKey::new(format!("AWS4{}", self.secret).as_bytes());
            let key = scope.split('/').fold(root, |key, part| SigningKey::new(&key.sign(&[part.as_bytes()]).0));
            recent.truncate(KEYS_KEPT_PER_THREAD - 1);
            recent.insert(0, (self.id, scope.to_owned(), key.clone()));
            key
        })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credentials").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}

pub fn scope(stamp: &str, region: &str, service: &str) -> String {
    format!("{}/{region}/{service}/aws4_request", stamp.get(..8).unwrap_or(stamp))
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[derive(Clone)]
pub struct SigningKey(Hmac<Sha256>);

impl SigningKey {
    fn new(key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
    }

    /// Signs `lines`, joined by line feeds.
    pub fn sign(&self, lines: &[&[u8]]) -> Signature {
        let mut mac = self.0.clone();
        for (at, line) in lines.iter().enumerate() {
            if at > 0 {
                mac.update(b"\n");
            }
            mac.update(line);
        }
        Signature(mac.finalize().into_bytes().into())
    }

    pub fn sign_request(
        &self,
        stamp: &str,
        scope: &str,
        request: &Canonical<'_, impl HeaderValues + ?Sized>,
    ) -> Signature {
        self.sign(&[ALGORITHM.as_bytes(), stamp.as_bytes(), scope.as_bytes(), &to_hex(&request.hash())])
    }
}

#[derive(Clone, Copy)]
pub struct Signature([u8; 32]);

impl Signature {
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// Compares in constant time.
    pub fn is(&self, claimed_hex: &str) -> bool {
        let words =
            |hex: &[u8; 64]| -> [u128; 4] { std::array::from_fn(|at| u128::from_ne_bytes(hex.as_chunks().0[at])) };
        let Ok(claimed) = <[u8; 64]>::try_from(claimed_hex.as_bytes()) else { return false };
        words(&claimed.map(|digit| digit.to_ascii_lowercase())).ct_eq(&words(&to_hex(&self.0))).into()
    }
}

fn to_hex(digest: &[u8; 32]) -> [u8; 64] {
    let mut hex = [0; 64];
    for (pair, byte) in hex.as_chunks_mut().0.iter_mut().zip(digest) {
        *pair = [byte >> 4, byte & 15].map(|digit| digit + if digit < 10 { b'0' } else { b'a' - 10 });
    }
    hex
}

pub trait HeaderValues {
    /// `name` is in lower case.
    fn values(&self, name: &str) -> impl Iterator<Item = &[u8]>;
}

impl HeaderValues for HeaderMap {
    fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.get_all(name).into_iter().map(http::HeaderValue::as_bytes)
    }
}

/// The parts of a request that a signature covers.
pub struct Canonical<'a, H: ?Sized = HeaderMap> {
    pub method: &'a str,
    /// Percent-encoded once, and not normalised.
    pub path: &'a str,
    pub query: &'a str,
    pub host: &'a str,
    pub headers: &'a H,
    /// Lower-case names, joined by semicolons.
    pub signed_headers: &'a str,
    pub payload_hash: &'a str,
}

impl<H: ?Sized> Clone for Canonical<'_, H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: ?Sized> Copy for Canonical<'_, H> {}

impl<H: HeaderValues + ?Sized> Canonical<'_, H> {
    fn hash(&self) -> [u8; 32] {
        let mut text = Vec::with_capacity(512);
        for line in [self.method, self.path, self.query] {
            text.extend_from_slice(line.as_bytes());
            text.push(b'\n');
        }
        for name in self.signed_headers.split(';') {
            text.extend_from_slice(name.as_bytes());
            text.push(b':');
            if name == "host" {
                text.extend_from_slice(self.host.as_bytes());
            } else {
                for (at, value) in self.headers.values(name).enumerate() {
                    text.extend((at > 0).then_some(b','));
                    push_with_single_spaces(&mut text, value);
                }
            }
            text.push(b'\n');
        }
        for line in [self.signed_headers, self.payload_hash] {
            text.push(b'\n');
            text.extend_from_slice(line.as_bytes());
        }
        Sha256::digest(&text).into()
    }
}

fn push_with_single_spaces(text: &mut Vec<u8>, value: &[u8]) {
    if memchr::memchr2(b' ', b'\t', value).is_none() {
        return text.extend_from_slice(value);
    }
    for (at, word) in value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).enumerate() {
        text.extend((at > 0).then_some(b' '));
        text.extend_from_slice(word);
    }
}

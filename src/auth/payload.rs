//! A request's body, unframed and checked against everything that the client said about it.
//!
//! The last byte is held back until every check has passed, so no store can commit a body that fails one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderName, Method, StatusCode, header};

use crate::auth::proof::{Chain, Proof};
use crate::auth::request::S3Request;
use crate::s3::chunked::{Decoder, Event};
use crate::s3::{
    Algorithm, ByteStream, Checksum, Hasher, HeadersExt, S3Error, from_base64, headers, is_checksum_header, sigv4,
};

const SIGNED_CHUNKS: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD";
const SIGNED_CHUNKS_AND_TRAILER: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER";
const CONTENT_MD5: &str = "Content-MD5";

pub struct Upload {
    pub body: ByteStream,
    pub length: Option<u64>,
    /// The hex hash that the client signed, if it signed one.
    pub sha256: Option<String>,
    pub was_chunked: bool,
    /// The name of the trailer that the client announced.
    pub announced: Option<HeaderName>,
    /// Set before the body's last byte is given out.
    pub trailer: Arc<OnceLock<Trailer>>,
    pub content_md5: ContentMd5,
}

/// The client's `Content-MD5`, if it gave one. The body is checked against it unless its reader takes that over.
pub struct ContentMd5 {
    digest: Option<Vec<u8>>,
    is_taken_over: Arc<AtomicBool>,
}

impl ContentMd5 {
    /// For a reader that learns the body's MD5 anyway. It must commit nothing until the check has passed the ETag.
    pub fn take_over(self) -> impl FnOnce(&str) -> Result<(), S3Error> {
        self.is_taken_over.store(true, SeqCst);
        move |etag| match self.digest {
            Some(digest) if !etag.trim_matches('"').eq_ignore_ascii_case(&hex::encode(&digest)) => {
                Err(mismatch(CONTENT_MD5))
            }
            _ => Ok(()),
        }
    }
}

pub struct Trailer {
    /// `None` for one that nearside does not compute, and so has not checked.
    algorithm: Option<Algorithm>,
    pub value: String,
}

impl Trailer {
    pub fn checked(&self) -> Option<Checksum> {
        Some(Checksum { algorithm: self.algorithm?, value: self.value.clone() })
    }
}

impl Upload {
    pub fn new(call: &S3Request, raw: ByteStream) -> Result<Self, S3Error> {
        let (payload_hash, chain) = match &call.proof {
            Proof::V4(proved) => (proved.payload_hash.as_str(), proved.chain.clone()),
            _ => (call.headers.text(headers::CONTENT_SHA256).unwrap_or(sigv4::UNSIGNED_PAYLOAD), None),
        };
        let mut expected = stated_digests(call)?;
        let (was_chunked, sha256) = match payload_hash {
            sigv4::UNSIGNED_PAYLOAD => (false, None),
            sigv4::UNSIGNED_CHUNKS => (true, None),
            SIGNED_CHUNKS | SIGNED_CHUNKS_AND_TRAILER if chain.is_some() => (true, None),
            hash => {
                let unknown = || {
                    S3Error::bad_request("InvalidArgument", "x-amz-content-sha256 has a value that is not supported.")
                };
                let digest = hex::decode(hash).ok().filter(|digest| digest.len() == 32).ok_or_else(unknown)?;
                expected.push(Expected { hasher: Algorithm::Sha256.hasher(), digest, name: "x-amz-content-sha256" });
                (false, Some(hash.to_ascii_lowercase()))
            }
        };
        let length = match was_chunked {
            true => Some(call.headers.number(headers::DECODED_LENGTH).ok_or_else(missing_length)?),
            false => call.headers.number(header::CONTENT_LENGTH),
        };
        let has_trailers = payload_hash.ends_with("-TRAILER");
        let announced = call.headers.text(headers::TRAILER).filter(|_| has_trailers).map(|name| {
            // Nothing else, as it may reach the origin as a signed header.
            let checksum = HeaderName::try_from(name.trim()).ok().filter(is_checksum_header);
            checksum.ok_or_else(|| invalid(format!("The trailer {name} is not supported.")))
        });
        let announced = announced.transpose()?;
        // pyarrow may send a CRC that it has not announced.
        let candidates = Algorithm::ALL.into_iter().filter(|algorithm| match &announced {
            Some(announced) => announced == algorithm.header(),
            None => has_trailers && algorithm.crc().is_some(),
        });
        let trailer = Arc::new(OnceLock::new());
        let digest = expected.iter().find(|expected| expected.name == CONTENT_MD5).map(|md5| md5.digest.clone());
        let content_md5 = ContentMd5 { digest, is_taken_over: Arc::default() };
        let checker = Checker {
            raw,
            input: Bytes::new(),
            decoder: was_chunked.then(Decoder::default),
            signatures: chain.map(|chain| (chain, Algorithm::Sha256.hasher())),
            trailers_are_signed: payload_hash == SIGNED_CHUNKS_AND_TRAILER,
            announced: announced.clone(),
            candidates: candidates.map(|algorithm| (algorithm, algorithm.hasher())).collect(),
            trailers: Vec::new(),
            trailer: trailer.clone(),
            expected,
            is_md5_taken_over: content_md5.is_taken_over.clone(),
            length,
            seen: 0,
            finished: false,
        };
        let body = stream::try_unfold(Box::new(checker), |mut checker| async move {
            Ok(checker.next().await?.map(|piece| (piece, checker)))
        });
        Ok(Self { body: body.boxed(), length, sha256, was_chunked, announced, trailer, content_md5 })
    }
}

fn invalid(message: String) -> S3Error {
    S3Error::bad_request("InvalidRequest", message)
}

fn missing_length() -> S3Error {
    let message = "An aws-chunked body needs x-amz-decoded-content-length.";
    S3Error::new(StatusCode::LENGTH_REQUIRED, "MissingContentLength", message)
}

fn wrong_length() -> S3Error {
    S3Error::bad_request("IncompleteBody", "The body does not have the length that the request states.")
}

fn mismatch(name: &str) -> S3Error {
    let code = if name == headers::CONTENT_SHA256 { "XAmzContentSHA256Mismatch" } else { "BadDigest" };
    S3Error::bad_request(code, format!("The body does not match its {name}."))
}

struct Expected {
    hasher: Hasher,
    digest: Vec<u8>,
    name: &'static str,
}

/// Not every store checks these itself.
fn stated_digests(call: &S3Request) -> Result<Vec<Expected>, S3Error> {
    let decode = |name, len| {
        call.headers.get(name).map(|value| from_base64(value.to_str().ok()?).filter(|digest| digest.len() == len))
    };
    let mut expected = Vec::new();
    if let Some(digest) = decode("content-md5", 16) {
        let digest = digest.ok_or_else(|| S3Error::bad_request("InvalidDigest", "The Content-MD5 is not valid."))?;
        expected.push(Expected { hasher: Hasher::md5(), digest, name: CONTENT_MD5 });
    }
    // On a Complete or a copy, a checksum is the object's and not the body's.
    let is_complete = call.method == Method::POST && call.target.query.has("uploadId");
    if !is_complete && !call.headers.contains_key(headers::COPY_SOURCE) {
        for algorithm in Algorithm::ALL {
            let name = algorithm.header();
            if let Some(digest) = decode(name, algorithm.digest_len()) {
                let digest = digest.ok_or_else(|| invalid(format!("The value of {name} is not valid.")))?;
                expected.push(Expected { hasher: algorithm.hasher(), digest, name });
            }
        }
    }
    Ok(expected)
}

struct Checker {
    raw: ByteStream,
    input: Bytes,
    decoder: Option<Decoder>,
    /// The chain of chunk signatures, and the hash of the open chunk.
    signatures: Option<(Chain, Hasher)>,
    trailers_are_signed: bool,
    announced: Option<HeaderName>,
    candidates: Vec<(Algorithm, Hasher)>,
    trailers: Vec<(String, String)>,
    trailer: Arc<OnceLock<Trailer>>,
    expected: Vec<Expected>,
    is_md5_taken_over: Arc<AtomicBool>,
    length: Option<u64>,
    seen: u64,
    finished: bool,
}

impl Checker {
    async fn next(&mut self) -> Result<Option<Bytes>, S3Error> {
        if self.finished {
            return Ok(None);
        }
        if self.is_md5_taken_over.load(SeqCst) {
            self.expected.retain(|expected| expected.name != CONTENT_MD5);
        }
        let piece = self.next_data().await?;
        // With no stated length the body goes on in HTTP chunks, and is not whole until their end is sent.
        if piece.is_none() || Some(self.seen) == self.length {
            while self.next_data().await?.is_some() {}
            self.finished = true;
            self.conclude()?;
        }
        Ok(piece)
    }

    async fn next_data(&mut self) -> Result<Option<Bytes>, S3Error> {
        loop {
            let event = match &mut self.decoder {
                Some(decoder) => decoder.next(&mut self.input)?,
                None => Some(std::mem::take(&mut self.input)).filter(|input| !input.is_empty()).map(Event::Data),
            };
            match event {
                Some(Event::Data(data)) => return self.absorb(&data).map(|()| Some(data)),
                Some(event) => self.note(event)?,
                None => match self.raw.next().await {
                    Some(input) => self.input = input?,
                    None => {
                        self.raw = stream::empty().boxed();
                        return Ok(None);
                    }
                },
            }
        }
    }

    fn absorb(&mut self, data: &[u8]) -> Result<(), S3Error> {
        self.seen += data.len() as u64;
        if self.length.is_some_and(|length| self.seen > length) {
            return Err(wrong_length());
        }
        let hashers = self.expected.iter_mut().map(|expected| &mut expected.hasher);
        let hashers = hashers.chain(self.candidates.iter_mut().map(|(_, hasher)| hasher));
        hashers.chain(self.signatures.as_mut().map(|(_, chunk)| chunk)).for_each(|hasher| hasher.update(data));
        Ok(())
    }

    fn note(&mut self, event: Event) -> Result<(), S3Error> {
        match (event, &mut self.signatures) {
            (Event::ChunkEnd { signature }, Some((chain, chunk))) => {
                let hash = std::mem::replace(chunk, Algorithm::Sha256.hasher()).digest();
                chain.check_chunk(&hash, &signature.unwrap_or_default())?;
            }
            (Event::Trailer { name, value }, _) => self.trailers.push((name, value)),
            _ => {}
        }
        Ok(())
    }

    fn conclude(&mut self) -> Result<(), S3Error> {
        if let Some(event) = self.decoder.as_mut().map(Decoder::finish).transpose()?.flatten() {
            self.note(event)?;
        }
        if self.length.is_some_and(|length| length != self.seen) {
            return Err(wrong_length());
        }
        if let Some(failed) = self.expected.iter().find(|expected| expected.hasher.digest() != expected.digest) {
            return Err(mismatch(failed.name));
        }
        let (signature, trailers): (Vec<_>, Vec<_>) =
            self.trailers.iter().partition(|(name, _)| name == "x-amz-trailer-signature");
        if let Some((chain, _)) = self.signatures.as_mut().filter(|_| self.trailers_are_signed) {
            let lines: String = trailers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
            chain.check_trailers(&lines, signature.first().map_or("", |(_, signature)| signature))?;
        }
        let malformed = |message: String| S3Error::bad_request("MalformedTrailerError", message);
        for (name, value) in trailers {
            let candidate = self.candidates.iter().find(|(algorithm, _)| algorithm.header() == name);
            match candidate {
                Some((_, hasher)) if from_base64(value) != Some(hasher.digest()) => return Err(mismatch(name)),
                Some(_) => {}
                None if self.announced.as_ref().is_none_or(|announced| announced != name.as_str()) => {
                    return Err(malformed(format!("The trailer {name} was not announced.")));
                }
                None if from_base64(value).is_none() => return Err(malformed(format!("{name} is not base64."))),
                None => {}
            }
            let algorithm = candidate.map(|(algorithm, _)| *algorithm);
            let _ = self.trailer.set(Trailer { algorithm, value: value.clone() });
        }
        if self.announced.is_some() && self.trailer.get().is_none() {
            return Err(malformed("The announced trailer is missing.".to_owned()));
        }
        Ok(())
    }
}

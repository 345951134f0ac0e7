//! Calls between nodes. Each is a POST with a JSON message; fields that are not known are ignored.

use futures_util::StreamExt;
use http::{HeaderMap, HeaderName, Response, header};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::net::Body;
use crate::s3::{ByteStream, HeadersExt, S3Error, check_length, collect, target};

pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// Holds the message, percent-encoded, where the body is data.
pub const MESSAGE: HeaderName = HeaderName::from_static("x-nearside-message");

/// Nodes of other releases call these paths.
pub mod route {
    pub const HEARTBEAT: &str = "/hello";
    pub const INVALIDATE: &str = "/changed";
    pub const READ: &str = "/read";
    pub const DESCRIBE: &str = "/describe";
    pub const BUNDLE: &str = "/bundle";
    pub const CLAIM_PAGE: &str = "/claim-page";
    pub const REPORT_PAGE: &str = "/report-page";
    pub const CLOCK: &str = "/clock";
    pub const CONFIRM: &str = "/confirm";
    pub const LOAD: &str = "/load";
    pub const COPY: &str = "/copy";
    pub const FREE_SPACE: &str = "/room";
    pub const SAVE_PINS: &str = "/save-pins";
    pub const STATUS: &str = "/status";
    pub const EVICT: &str = "/evict";
    pub const DISK: &str = "/disk";
    pub const UPLOADS: &str = "/uploads";
    pub const OFFER_BLOCK: &str = "/wants";
    pub const PUSH_BLOCK: &str = "/give";
    pub const FIND_PAGE: &str = "/find-page";
    pub const HAND_IN_PAGE: &str = "/hand-in-page";
    pub const VACANCIES: &str = "/vacancies";
    pub const SPOOL: &str = "/spool";
    pub const UNNOTED: &str = "/unnoted";
}

/// A call from a peer.
pub struct Received {
    message: bytes::Bytes,
    pub data: ByteStream,
}

impl Received {
    /// Whether the body is the message, and so is read whole.
    pub fn is_all_message(headers: &HeaderMap) -> bool {
        headers.text(MESSAGE).is_none()
    }

    pub async fn read(headers: &HeaderMap, body: ByteStream) -> Result<Self, S3Error> {
        Ok(match headers.text(MESSAGE) {
            Some(encoded) => Self { message: target::decode(encoded)?.into_owned().into(), data: body },
            None => {
                check_length(headers.number(header::CONTENT_LENGTH), MAX_MESSAGE_BYTES)?;
                Self { message: collect(body, MAX_MESSAGE_BYTES).await?, data: futures_util::stream::empty().boxed() }
            }
        })
    }

    pub fn message<T: DeserializeOwned>(&self) -> Result<T, S3Error> {
        // The parser's own error may quote a signed request.
        serde_json::from_slice(&self.message)
            .map_err(|_| S3Error::bad_request("InvalidRequest", "The message is not what this route takes."))
    }
}

pub fn json(answer: &impl Serialize) -> Result<Response<Body>, S3Error> {
    Ok(Response::new(serde_json::to_string(answer).map_err(|error| S3Error::internal(error.to_string()))?.into()))
}

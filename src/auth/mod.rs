//! Who is asking: the caller's signature is checked here, so that the origin can be asked in their name.

pub mod document;
pub mod form;
pub mod hand_in;
pub mod hoisted;
pub mod identity;
pub mod keyring;
pub mod payload;
pub mod proof;
pub mod request;
pub mod sessions;
pub mod time;
pub mod v2;
pub mod v4;

use http::header;
use http::request::Parts;

use crate::auth::proof::Proof;
use crate::s3::{Operation, S3Error, Target};

pub use keyring::Keyring;
pub use payload::Upload;
pub use request::{S3Request, is_made_anew};

impl S3Request {
    pub async fn authenticate(keyring: &Keyring, head: Parts, target: Target) -> Result<Self, S3Error> {
        Self::check(keyring, head, target, None).await
    }

    /// The same for a call to STS, whose signature covers the body itself.
    pub async fn authenticate_sts(
        keyring: &Keyring,
        head: Parts,
        target: Target,
        body: &[u8],
    ) -> Result<Self, S3Error> {
        Self::check(keyring, head, target, Some(body)).await
    }

    async fn check(keyring: &Keyring, head: Parts, target: Target, sts_body: Option<&[u8]>) -> Result<Self, S3Error> {
        let Parts { method, uri, headers, .. } = head;
        let mut call = Self {
            method,
            operation: Operation::Other,
            target,
            headers,
            identity: None,
            proof: Proof::Unsigned,
            tries: Default::default(),
        };
        let query = &call.target.query;
        let in_query = (query.has("X-Amz-Algorithm") || query.has("X-Amz-Signature"), query.has("AWSAccessKeyId"));
        let in_header = call.headers.get(header::AUTHORIZATION).map(|value| value.as_bytes().starts_with(b"AWS "));
        match (in_header, in_query) {
            (None, (false, false)) => {}
            (Some(false), (false, false)) | (None, (true, false)) => {
                v4::prove(keyring, &mut call, uri.path(), sts_body).await?
            }
            (Some(true), (false, false)) | (None, (false, true)) if sts_body.is_none() => {
                Box::pin(v2::prove(keyring, &mut call, uri.path())).await?;
            }
            _ => return Err(S3Error::bad_request("InvalidArgument", "A request may be signed in one way only.")),
        }
        // Only now has a presigned URL lost its signature, and its parameters become headers.
        call.operation = Operation::of(&call.method, &call.target, &call.headers);
        Ok(call)
    }
}

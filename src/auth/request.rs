//! A client's request, and the requests to the origin that are made from it.

use std::sync::{Arc, OnceLock};

use http::{HeaderMap, HeaderName, Method, header};

use crate::auth::identity::Identity;
use crate::auth::proof::{Proof, v2_covers};
use crate::origin::{Origin, OriginRequest, S3Client, Signer, Tries, USER_AGENT};
use crate::s3::{HeadersExt, Operation, Target, fingerprint, headers};

/// A client's request whose signature, if it has one, is proved.
#[derive(Clone)]
pub struct S3Request {
    pub method: Method,
    pub operation: Operation,
    /// Without a presigned URL's signature, and without the headers that it carried, which are in `headers`.
    pub target: Target,
    pub headers: HeaderMap,
    /// `None` for an unsigned request.
    pub identity: Option<Arc<Identity>>,
    pub(super) proof: Proof,
    /// Made when the origin is first asked, so a hit has none.
    pub(super) tries: OnceLock<Arc<Tries>>,
}

impl S3Request {
    /// Names the caller's whole credential; 0 for an unsigned request.
    pub fn identity_id(&self) -> u128 {
        self.identity.as_ref().map_or(0, |identity| identity.id)
    }

    /// Names all that the origin's decision on this caller may rest on.
    pub fn permission_id(&self) -> u128 {
        let mut identity = self.identity_id();
        for (name, value) in self.headers.iter().filter(|(name, _)| headers::bears_on_permission(name)) {
            let is_signed = self.has_signed(name).into();
            identity = fingerprint(&[&identity.to_le_bytes(), &[is_signed], name.as_ref(), value.as_bytes()]);
        }
        identity
    }

    pub fn signer(&self) -> &Signer {
        self.identity.as_ref().map_or(&Signer::Anonymous, |identity| &identity.at_origin)
    }

    pub fn tries(&self) -> &Arc<Tries> {
        self.tries.get_or_init(|| Tries::new(&self.method).into())
    }

    pub fn has_signed(&self, name: &HeaderName) -> bool {
        match &self.proof {
            Proof::Unsigned => false,
            Proof::V2 => v2_covers(name.as_str()),
            Proof::V4(proved) => proved.signed_headers.split(';').any(|signed| signed == name),
        }
    }

    /// Some stores take an `x-amz-*` parameter for the header also where the URL is not presigned.
    pub fn header_or_parameter(&self, name: &str) -> Option<&str> {
        let parameter = || self.target.query.iter().find(|(given, _)| given.eq_ignore_ascii_case(name));
        match self.headers.get(name) {
            Some(value) => std::str::from_utf8(value.as_bytes()).ok(),
            None => parameter().map(|(_, value)| value),
        }
    }

    /// For nearside's own calls in this caller's name.
    pub fn client(&self, origin: &Arc<Origin>) -> S3Client {
        S3Client {
            headers: headers::filtered(&self.headers, headers::bears_on_permission),
            ..S3Client::new(origin, self.signer())
        }
    }

    /// The same caller's GET of an object.
    pub fn into_get(self, object: &Target) -> Self {
        Self {
            method: Method::GET,
            operation: Operation::ReadObject,
            target: object.clone(),
            tries: OnceLock::new(),
            ..self
        }
    }

    /// A HEAD of the object's current version, with the headers that this caller's permission may rest on.
    pub fn head_of(&self, object: &Target) -> OriginRequest {
        let target = Target::object(&object.bucket, &object.key);
        OriginRequest { method: Method::HEAD, target, ..self.outgoing_with(headers::bears_on_permission) }
    }

    /// The same request for the origin.
    pub fn outgoing(&self) -> OriginRequest {
        self.outgoing_with(|_| true)
    }

    /// The same request for the origin, with only the headers that `keep` picks.
    pub fn outgoing_with(&self, keep: impl Fn(&HeaderName) -> bool) -> OriginRequest {
        // Only by `Via` can a node find a loop that leads through another node.
        let passes = |name: &HeaderName| {
            name == header::VIA || (!headers::is_hop_by_hop(name) && !is_made_anew(name) && keep(name))
        };
        // Proxies on the way may change these two, so no signature should cover them.
        let is_signed = |name: &HeaderName| self.has_signed(name) && name != header::VIA && name != header::USER_AGENT;
        let mut unsigned = headers::filtered(&self.headers, |name| passes(name) && !is_signed(name));
        if matches!(self.method, Method::GET | Method::HEAD) {
            unsigned.set(header::USER_AGENT, USER_AGENT);
        }
        let headers = headers::filtered(&self.headers, |name| passes(name) && is_signed(name));
        OriginRequest { method: self.method.clone(), target: self.target.clone(), headers, unsigned }
    }
}

/// The headers of the signature and of the body's framing, which nearside writes itself.
pub fn is_made_anew(name: &HeaderName) -> bool {
    matches!(*name, header::AUTHORIZATION | header::CONTENT_LENGTH | header::DATE | header::EXPECT | header::HOST)
        || [headers::CONTENT_SHA256, headers::DATE, headers::DECODED_LENGTH, headers::SECURITY_TOKEN, headers::TRAILER]
            .contains(name)
}

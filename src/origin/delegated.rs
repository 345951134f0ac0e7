//! A GET that one node signs in its caller's name, and another sends.

use std::ops::Range;

use http::{HeaderName, HeaderValue, Method, Request, header};
use serde::{Deserialize, Serialize};

use crate::config::Region;
use crate::origin::Origin;
use crate::origin::address::Address;
use crate::origin::credentials::Signer;
use crate::origin::read::Head;
use crate::origin::request::OriginRequest;
use crate::origin::tries::Tries;
use crate::s3::{HeadersExt, Reply, S3Error, Target, headers, range_header, sigv4};

/// An object's name as it travels between nodes. It holds no address: each node finds the origin in its own settings.
#[derive(Clone, Serialize, Deserialize)]
pub struct ObjectName {
    pub bucket: String,
    key: String,
    version_id: Option<String>,
    /// Only compared, so that nodes whose settings differ do not take one origin's object for another's.
    origin: String,
}

impl ObjectName {
    pub fn new(origin: &Origin, target: &Target) -> Self {
        Self {
            bucket: target.bucket.clone(),
            key: target.key.clone(),
            version_id: target.query.get("versionId").map(str::to_owned),
            origin: origin.endpoint.to_string(),
        }
    }

    pub fn at(&self, origin: &Origin) -> Result<Target, S3Error> {
        let target = Target::object(&self.bucket, &self.key);
        if self.origin != origin.endpoint.to_string() || !target.is_plain() {
            let message = format!("{target} is not an object that this node would cache from {}.", self.origin);
            return Err(S3Error::bad_request("InvalidRequest", message));
        }
        Ok(target.with_version(self.version_id.as_deref()))
    }
}

/// It is good for one object, or one version of it, for as long as the origin takes a signature's date. The range is
/// left out of the signature, so that the node which caches the bytes can choose how many to fetch.
#[derive(Clone, Serialize, Deserialize)]
pub struct DelegatedGet {
    pub object: ObjectName,
    region: String,
    headers: Vec<(String, String)>,
    #[serde(default)]
    pub is_head: bool,
}

impl DelegatedGet {
    pub fn asks_for_checksums(&self) -> bool {
        self.headers.iter().any(|(name, _)| name == headers::CHECKSUM_MODE.as_str())
    }

    pub fn etag(&self) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == header::IF_MATCH.as_str()).map(|(_, etag)| etag.as_str())
    }
}

impl Origin {
    /// `None` if the caller's credentials cannot be had, or a header is not text.
    pub async fn delegate(&self, signer: &Signer, get: &OriginRequest) -> Option<DelegatedGet> {
        let region = self.region_of(&get.target.bucket);
        let signed = self.locate(&get.target, &region).sign(signer, get, &sigv4::sha256_hex(b"")).await.ok()?;
        let headers = signed.headers().iter().filter(|(name, _)| *name != header::HOST);
        let headers = headers.map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())));
        Some(DelegatedGet {
            object: ObjectName::new(self, &get.target),
            region,
            is_head: get.method == Method::HEAD,
            headers: headers.collect::<Option<_>>()?,
        })
    }

    pub async fn send_delegated(
        &self,
        tries: &Tries,
        get: &DelegatedGet,
        range: Option<&Range<u64>>,
    ) -> Result<Reply, S3Error> {
        let invalid = || S3Error::bad_request("InvalidRequest", "The request that was handed over is not valid.");
        let target = get.object.at(self)?;
        let Region(region) = get.region.parse().map_err(|_| invalid())?;
        let Address { scheme, host, path, .. } = self.locate(&target, &region);
        let query = if get.object.version_id.is_some() { format!("?{}", target.query.canonical()) } else { "".into() };
        let uri = format!("{scheme}://{host}{path}{query}");
        let method = if get.is_head { Method::HEAD } else { Method::GET };
        let mut request = Request::builder().method(method).uri(uri).body(()).map_err(|_| invalid())?;
        for (name, value) in &get.headers {
            let (name, value) =
                HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok()).ok_or_else(invalid)?;
            request.headers_mut().append(name, value);
        }
        request.headers_mut().set(header::HOST, host);
        range.iter().for_each(|range| request.headers_mut().set(header::RANGE, range_header(range)));
        Ok(self.send_read(Head::Delegated(request), tries).await?)
    }
}

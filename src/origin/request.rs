//! A request to an origin, before and after it is signed.

use std::sync::LazyLock;
use std::time::SystemTime;

use aws_sigv4::http_request::{
    self, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{self, IntoHeaderName};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};

use crate::s3::chunked::Encoder;
use crate::s3::{Algorithm, ByteStream, Canonical, Credentials, HeadersExt, S3Error, Target, date, headers, sigv4};

pub const USER_AGENT: &str = concat!("nearside/", env!("CARGO_PKG_VERSION"));

/// Marks what this process sends, so that it knows a request that has come round to it again.
static VIA: LazyLock<String> = LazyLock::new(|| format!("1.1 nearside-{:016x}", fastrand::u64(..)));

pub fn is_own_via(headers: &HeaderMap) -> bool {
    headers::lists(headers, header::VIA, &VIA)
}

#[derive(Clone)]
pub struct OriginRequest {
    pub method: Method,
    pub target: Target,
    pub headers: HeaderMap,
    /// Sent but not signed, because the client did not sign them either.
    pub unsigned: HeaderMap,
}

impl OriginRequest {
    pub fn new(method: Method, target: &Target) -> Self {
        Self { method, target: target.clone(), headers: HeaderMap::new(), unsigned: HeaderMap::new() }
    }

    pub fn with_method(mut self, method: Method) -> Self {
        self.method = method;
        self
    }

    pub fn with_header(
        mut self,
        name: impl IntoHeaderName + header::AsHeaderName + Clone,
        value: impl AsRef<str>,
    ) -> Self {
        self.unsigned.remove(name.clone());
        self.headers.set(name, value);
        self
    }
}

pub enum Payload {
    /// Can be sent again.
    Bytes(Bytes),
    /// An error in `body` aborts the request. `sha256` is the value for `x-amz-content-sha256`.
    Stream { body: ByteStream, length: Option<u64>, sha256: String },
}

impl Payload {
    pub const EMPTY: Self = Self::Bytes(Bytes::new());

    /// A body in `aws-chunked` framing, with a checksum that is known only at its end. The caller sets `Content-Encoding`.
    pub fn with_trailer(
        request: &mut OriginRequest,
        body: ByteStream,
        length: u64,
        trailer: HeaderName,
        checksum: impl FnOnce() -> Option<String> + Send + 'static,
    ) -> Self {
        request.headers.set(headers::TRAILER, &trailer);
        request.headers.insert(headers::DECODED_LENGTH, length.into());
        let mut encoder = Encoder::new(length);
        let chunks = body.map_ok(move |data| stream::iter(encoder.frame(data)).map(Ok::<Bytes, S3Error>)).try_flatten();
        // The length of an unknown algorithm's value cannot be foretold, so that body goes in HTTP chunks.
        let length = Algorithm::from_header(trailer.as_str()).map(|known| Encoder::framed_length(length, known));
        let end = async move {
            let value = checksum().ok_or_else(|| S3Error::internal("The trailer is missing."))?;
            Ok(Encoder::end(trailer.as_str(), &value))
        };
        Self::Stream {
            body: chunks.chain(stream::once(end)).boxed(),
            length,
            sha256: sigv4::UNSIGNED_CHUNKS.to_owned(),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Bytes(bytes) if bytes.is_empty())
    }

    pub fn sha256(&self) -> String {
        match self {
            Self::Bytes(bytes) => sigv4::sha256_hex(bytes),
            Self::Stream { sha256, .. } => sha256.clone(),
        }
    }
}

/// Where a request goes, and in whose name.
pub struct SigningScope<'a> {
    pub scheme: &'a str,
    pub host: &'a str,
    /// Percent-encoded.
    pub path: &'a str,
    pub region: &'a str,
    pub service: &'a str,
    pub credentials: Option<&'a Credentials>,
}

impl SigningScope<'_> {
    /// The head to send. The path and query that are signed are exactly those that are sent.
    pub fn seal(&self, outgoing: &OriginRequest, payload_hash: &str) -> Result<Request<()>, S3Error> {
        let query = outgoing.target.query.canonical();
        let mark = if query.is_empty() { "" } else { "?" };
        let uri = format!("{}://{}{}{mark}{query}", self.scheme, self.host, self.path);
        let mut request = Request::builder().method(&outgoing.method).uri(uri).body(()).map_err(|error| {
            S3Error::bad_request("InvalidURI", format!("The request cannot be passed on: {error}."))
        })?;
        let headers = request.headers_mut();
        headers.clone_from(&outgoing.headers);
        headers.set(header::HOST, self.host);
        if self.service == "s3" && (self.credentials.is_some() || payload_hash == sigv4::UNSIGNED_CHUNKS) {
            headers.set(headers::CONTENT_SHA256, payload_hash);
        }
        if let Some(credentials) = self.credentials {
            self.sign(&mut request, credentials, payload_hash)
                .map_err(|error| S3Error::internal(format!("The request cannot be signed: {error}.")))?;
        }
        let headers = request.headers_mut();
        for (name, value) in &outgoing.unsigned {
            headers.append(name, value.clone());
        }
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        headers.append(header::VIA, HeaderValue::from_static(&VIA));
        Ok(request)
    }

    /// Signs every header that the request has so far.
    fn sign(&self, request: &mut Request<()>, credentials: &Credentials, payload_hash: &str) -> anyhow::Result<()> {
        credentials.token.iter().for_each(|token| request.headers_mut().set(headers::SECURITY_TOKEN, token));
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.excluded_headers = None;
        let keys = aws_credential_types::Credentials::new(&credentials.access_key, &credentials.secret, None, None, "");
        let (identity, now) = (keys.into(), SystemTime::now());
        let scope = SigningParams::builder().identity(&identity).region(self.region).name(self.service);
        let parameters = scope.time(now).settings(settings).build()?.into();

        let mut is_utf8 = true;
        let texts = request.headers().iter().map(|(name, value)| {
            (name.as_str(), str::from_utf8(value.as_bytes()).inspect_err(|_| is_utf8 = false).unwrap_or_default())
        });
        let body = SignableBody::Precomputed(payload_hash.to_owned());
        let signable = SignableRequest::new(request.method().as_str(), request.uri().to_string(), texts, body)?;
        let (added, signature) = http_request::sign(signable, &parameters)?.into_parts();
        added.into_parts().0.iter().for_each(|header| request.headers_mut().set(header.name(), header.value()));
        if is_utf8 {
            return Ok(());
        }
        // A client can sign a header that is not UTF-8. aws-sigv4 cannot, but the code that checked the client's can.
        let mut names: Vec<_> = request.headers().keys().map(HeaderName::as_str).collect();
        names.retain(|name| *name != header::AUTHORIZATION);
        names.sort_unstable();
        let canonical = Canonical {
            method: request.method().as_str(),
            path: self.path,
            query: request.uri().query().unwrap_or_default(),
            host: self.host,
            headers: request.headers(),
            signed_headers: &names.join(";"),
            payload_hash,
        };
        let stamp = date::stamp(now);
        let scope = sigv4::scope(&stamp, self.region, self.service);
        let exact = credentials.signing_key(&scope).sign_request(&stamp, &scope, &canonical).hex();
        let proof = request.headers().text(header::AUTHORIZATION).unwrap_or_default().replace(&signature, &exact);
        request.headers_mut().set(header::AUTHORIZATION, proof);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_what_is_sent_is_signed() {
        let credentials = Credentials::new("key", "secret", Some("token"), None);
        let (host, path) = ("store:443", "/b//a/../%25%20./");
        let scope =
            SigningScope { scheme: "https", host, path, region: "r", service: "s3", credentials: Some(&credentials) };
        let every_character: String = ('\0'..='é').collect();
        let target = Target::default().with("a-", "").with("a", every_character).with("", "").with("a", "+");
        for value in [&b" a \t b"[..], "é\u{a0}".as_bytes(), b"caf\xe9  \xff"] {
            let mut outgoing = OriginRequest::new(Method::PUT, &target).with_header("x-amzn-trace-id", "1");
            outgoing.headers.set("x-amz-meta-a", "first");
            outgoing.headers.append("x-amz-meta-a", HeaderValue::from_bytes(value).unwrap());
            outgoing.unsigned.set("x-amz-acl", "private");
            let sent = scope.seal(&outgoing, sigv4::UNSIGNED_PAYLOAD).unwrap();
            assert_eq!(sent.headers().get_all("x-amz-meta-a").iter().next_back().unwrap(), value);

            let signed_headers =
                "host;x-amz-content-sha256;x-amz-date;x-amz-meta-a;x-amz-security-token;x-amzn-trace-id";
            let canonical = Canonical {
                method: "PUT",
                path: sent.uri().path(),
                query: sent.uri().query().unwrap(),
                host,
                headers: sent.headers(),
                signed_headers,
                payload_hash: sigv4::UNSIGNED_PAYLOAD,
            };
            let stamp = sent.headers().text(headers::DATE).unwrap();
            let scope = sigv4::scope(stamp, "r", "s3");
            let signature = credentials.signing_key(&scope).sign_request(stamp, &scope, &canonical).hex();
            let proof = format!("Credential=key/{scope}, SignedHeaders={signed_headers}, Signature={signature}");
            assert_eq!(sent.headers()[header::AUTHORIZATION], format!("AWS4-HMAC-SHA256 {proof}"));
        }
    }
}

//! The demo's job, as an S3 client.

use std::net::SocketAddr;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::{Method, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

use crate::origin::{OriginRequest, SigningScope};
use crate::s3::{Credentials, Target, UNSIGNED_PAYLOAD};

static POOL: LazyLock<legacy::Client<HttpConnector, Full<Bytes>>> =
    LazyLock::new(|| legacy::Client::builder(TokioExecutor::new()).build_http());

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub address: SocketAddr,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

impl Client<'_> {
    /// Succeeds on a 2xx.
    pub async fn send(&self, method: Method, target: &Target, body: Bytes) -> Result<Response<Bytes>> {
        let (host, path) = (&self.address.to_string(), &format!("/{}/{}", target.bucket, target.key));
        let (region, credentials) = (self.region, Some(self.credentials));
        let scope = SigningScope { scheme: "http", host, path, region, service: "s3", credentials };
        let mut request = scope.seal(&OriginRequest::new(method, target), UNSIGNED_PAYLOAD)?;
        // The node runs in this process, and would take the request for one of its own that has come back.
        request.headers_mut().remove(header::VIA);
        request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
        let (head, body) = POOL.request(request.map(|()| Full::new(body))).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{target} gave {}: {}", head.status, String::from_utf8_lossy(&body));
        Ok(Response::from_parts(head, body))
    }
}

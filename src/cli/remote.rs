//! Talking to a running node's admin port.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::de::DeserializeOwned;

use crate::cluster::{ADMIN_PROOF, ClusterSecret};
use crate::config::cluster::read_cluster_secret;
use crate::config::{Address, DEFAULT_ADMIN, typed};
use crate::origin::{Detour, OriginRequest, Payload, SigningScope, load_standard, region_from_environment};
use crate::s3::Target;

/// A long call sends a line every second, so a node that is silent for this long is stuck.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINE_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{address} answered {status}: {text}")]
struct Refusal {
    address: std::net::SocketAddr,
    status: StatusCode,
    text: String,
}

#[derive(clap::Args)]
pub struct Remote {
    /// The node's admin address
    #[arg(long, env = "NEARSIDE_ADMIN", value_name = "ADDR", default_value = DEFAULT_ADMIN)]
    admin: Address,
    /// The cluster's secret, for a node on another host
    #[arg(long, env = "NEARSIDE_SECRET_FILE", value_name = "FILE", value_parser = typed::path_flag())]
    secret_file: Option<PathBuf>,
}

impl Remote {
    pub fn at(admin: std::net::SocketAddr) -> Self {
        Self { admin: Address(admin), secret_file: None }
    }

    pub async fn call(&self, method: Method, path_and_query: &str) -> anyhow::Result<JsonLines> {
        let address = self.admin.0;
        let request = Request::builder().method(method).uri(format!("http://{address}{path_and_query}"));
        self.send(request.body(Bytes::new())?).await
    }

    /// A call that is signed with this process's own AWS credentials. The route's "bucket" is its path.
    pub async fn call_signed(&self, request: &OriginRequest, body: Bytes) -> anyhow::Result<JsonLines> {
        self.send(self.sign(request, body).await?).await
    }

    async fn sign(&self, request: &OriginRequest, body: Bytes) -> anyhow::Result<Request<Bytes>> {
        let region = region_from_environment().unwrap_or_else(|| "us-east-1".to_owned());
        let credentials = load_standard(None, &region, &Detour::default()).await;
        let scope = SigningScope {
            scheme: "http",
            host: &self.admin.0.to_string(),
            path: &format!("/{}", request.target.bucket),
            region: &region,
            service: "s3",
            credentials: Some(&credentials.context("cannot load your AWS credentials")?),
        };
        Ok(scope.seal(request, &Payload::Bytes(body.clone()).sha256())?.map(|()| body))
    }

    /// Signs only if the node does not take this user for an operator, as an operator needs no AWS credentials.
    pub async fn call_signed_if_refused(&self, request: &OriginRequest) -> anyhow::Result<JsonLines> {
        let Target { bucket: route, query, .. } = &request.target;
        match self.call(request.method.clone(), &format!("/{route}?{}", query.canonical())).await {
            Err(error) if error.downcast_ref().is_some_and(|it: &Refusal| it.status == StatusCode::FORBIDDEN) => {
                self.send(self.sign(request, Bytes::new()).await.context(error)?).await
            }
            outcome => outcome,
        }
    }

    async fn send(&self, mut request: Request<Bytes>) -> anyhow::Result<JsonLines> {
        let address = self.admin.0;
        if let Some(file) = &self.secret_file {
            let called = request.uri().path_and_query().map_or("", |called| called.as_str());
            let proof = ClusterSecret::new(&read_cluster_secret(file)?).admin_proof(request.method(), called);
            request.headers_mut().insert(ADMIN_PROOF, proof.parse()?);
        }
        let sent = Client::builder(TokioExecutor::new()).build_http().request(request.map(Full::new));
        let reply = async { anyhow::Ok(tokio::time::timeout(TIMEOUT, sent).await??) };
        let reply = reply.await.with_context(|| format!("no nearside answers at {address}; is --admin right?"))?;
        let status = reply.status();
        let mut lines = JsonLines { body: reply.into_body(), unread: Vec::new() };
        if !status.is_success() {
            let text = lines.next_line().await?.unwrap_or_default();
            anyhow::bail!(Refusal { address, status, text: String::from_utf8_lossy(&text).trim().to_owned() });
        }
        Ok(lines)
    }
}

/// A reply with one JSON value on each line.
pub struct JsonLines {
    body: Incoming,
    unread: Vec<u8>,
}

impl JsonLines {
    pub async fn next<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let line = self.next_line().await?.context("the node's reply ended early")?;
        serde_json::from_slice(&line).context("the reply is not a nearside's")
    }

    async fn next_line(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            anyhow::ensure!(self.unread.len() < MAX_LINE_BYTES, "the node's reply is too long");
            match tokio::time::timeout(TIMEOUT, self.body.frame()).await.context("the node has stopped answering")? {
                Some(frame) => {
                    self.unread.extend(frame.context("the node's reply broke off")?.into_data().unwrap_or_default())
                }
                None => return Ok(Some(std::mem::take(&mut self.unread)).filter(|rest| !rest.is_empty())),
            }
        }
    }
}

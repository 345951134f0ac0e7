//! The parts of a node that a parser needs around it, made once for each process.

use std::convert::Infallible;
use std::path::Path;
use std::sync::LazyLock;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, header};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use nearside::internals::auth::keyring::Keyring;
use nearside::internals::auth::request::S3Request;
use nearside::internals::config::Config;
use nearside::internals::config::values::Secret;
use nearside::internals::origin::Origins;
use nearside::internals::s3::error::S3Error;
use nearside::internals::s3::headers::HeadersExt;
use nearside::internals::s3::sigv4::Credentials;
use nearside::internals::s3::target::{Target, bucket_in_host};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

/// The access key that `MAPPED` stands for at the origin.
pub const ROLE_KEY: &str = "ROLE";

pub static RIG: LazyLock<Rig> = LazyLock::new(|| Rig::new().expect("the rig starts"));

pub struct Rig {
    pub runtime: Runtime,
    pub keyring: Keyring,
    pub origins: Origins,
    /// The identities `PLAIN` and `MAPPED`. Their secret is random, so no input can hold a signature of theirs.
    pub plain: Credentials,
    pub mapped: Credentials,
    domains: Vec<String>,
}

impl Rig {
    fn new() -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let origin = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let secret = format!("{:032x}", fastrand::u128(..));
        let text = format!(
            "origin = [{{ endpoint = 'http://{}', region = 'us-east-1' }}]
            identity = [
                {{ access_key = 'PLAIN', secret_key = '{secret}' }},
                {{ access_key = 'MAPPED', secret_key = '{secret}', role_arn = 'role' }},
            ]",
            origin.local_addr()?
        );
        runtime.spawn(give_out_keys(origin));
        // Nothing is saved, so the folder need not outlive this line.
        let mut config = Config::parse(&text, Path::new(""))?;
        config.state_dir = tempfile::tempdir()?.path().to_owned();
        // Else the node would look for this machine's real keys.
        let node_secret = Secret::new("made-up").map_err(anyhow::Error::msg)?;
        config.origins[0].get_mut().own_keys = Some(("NODE".to_owned(), node_secret));
        let origins = runtime.block_on(Origins::new(&config))?;
        let [plain, mapped] = ["PLAIN", "MAPPED"].map(|name| Credentials::new(name, &secret, None, None));
        let keyring = Keyring::new(&config, &origins)?;
        Ok(Self { runtime, keyring, origins, plain, mapped, domains: config.domains })
    }

    pub fn target(&self, head: &Parts) -> Result<Target, S3Error> {
        let bucket = head.headers.text(header::HOST).and_then(|host| bucket_in_host(host, &self.domains));
        Target::parse(bucket, head.uri.path(), head.uri.query().unwrap_or_default())
    }

    pub fn authenticate(&self, head: Parts) -> Result<S3Request, S3Error> {
        let target = self.target(&head)?;
        self.runtime.block_on(S3Request::authenticate(&self.keyring, head, target))
    }
}

/// An origin that answers every request as its STS would.
async fn give_out_keys(listener: TcpListener) {
    let answer = |_| async {
        let keys = format!(
            "<Credentials><AccessKeyId>{ROLE_KEY}</AccessKeyId><SecretAccessKey>made-up</SecretAccessKey>\
             <SessionToken>token</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration></Credentials>"
        );
        Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(keys)))
    };
    while let Ok((stream, _)) = listener.accept().await {
        let service = hyper::service::service_fn(answer);
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

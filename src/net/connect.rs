//! Opening connections to an origin: name look-up, TCP settings and whom TLS trusts.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tower_service::Service;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long sent bytes may go unacknowledged, which bounds an upload to an origin that has stopped reading.
const SEND_TIMEOUT: Duration = Duration::from_secs(120);
/// For the look-up, the connection and the TLS handshake together.
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE: Duration = Duration::from_secs(30);

pub type Connector = HttpsConnector<HttpConnector<Resolver>>;

pub fn connector(ca_file: Option<&Path>, uses_tls: bool) -> anyhow::Result<Connector> {
    let mut tcp = HttpConnector::new_with_resolver(Resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_tcp_user_timeout(Some(SEND_TIMEOUT));

    let tls = client_tls(ca_file, uses_tls)?;
    Ok(HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp))
}

/// Trusts the authorities in `ca_file`, and with `trusts_system` the system's too.
pub fn client_tls(ca_file: Option<&Path>, trusts_system: bool) -> anyhow::Result<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    if let Some(ca_file) = ca_file {
        let (added, _) = roots.add_parsable_certificates(read_certificates(ca_file).context("ca_file")?);
        anyhow::ensure!(added > 0, "ca_file: {} holds no valid certificate", ca_file.display());
    }
    if trusts_system {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        anyhow::ensure!(!roots.is_empty(), "this system has no root certificates; install them, or set ca_file");
    }
    let tls = rustls::ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions()?;
    Ok(tls.with_root_certificates(roots).with_no_client_auth())
}

/// A `Connector` itself waits for ever on a server that accepts a connection and never answers the TLS handshake.
#[derive(Clone)]
pub struct TimeoutConnector(Connector, Duration);

impl From<Connector> for TimeoutConnector {
    fn from(connector: Connector) -> Self {
        Self(connector, OPEN_TIMEOUT)
    }
}

impl Service<Uri> for TimeoutConnector {
    type Response = <Connector as Service<Uri>>::Response;
    type Error = <Connector as Service<Uri>>::Error;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut TaskContext<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (opening, timeout) = (self.0.call(uri), self.1);
        let late = move |_| format!("the connection was not set up within {timeout:?}");
        Box::pin(async move { tokio::time::timeout(timeout, opening).await.map_err(late)? })
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly with any C compiler")]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // A handshake with P-384, which rustls puts first, takes over ten times the CPU.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    Arc::new(provider)
}

pub fn read_certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = || CertificateDer::pem_file_iter(file)?.collect::<Result<Vec<_>, _>>();
    let certificates = read().with_context(|| format!("cannot read {}", file.display()))?;
    anyhow::ensure!(!certificates.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(certificates)
}

#[derive(Clone)]
pub struct Resolver;

pub async fn resolve(host: &str) -> io::Result<Vec<SocketAddr>> {
    // Names under `localhost` are loopback by definition, but not every C library knows that.
    if host.ends_with(".localhost") {
        return Ok(vec![(Ipv4Addr::LOCALHOST, 0).into()]);
    }
    let mut addresses: Vec<_> = tokio::net::lookup_host((host, 0)).await?.collect();
    // A store has many front ends, and one of them alone would cap the throughput.
    let first_is_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    fastrand::shuffle(&mut addresses);
    addresses.sort_by_key(|address| address.is_ipv4() != first_is_v4);
    Ok(addresses)
}

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        Box::pin(async move { Ok(tokio::time::timeout(CONNECT_TIMEOUT, resolve(name.as_str())).await??.into_iter()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_silent_tls_server_is_given_up_on() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("https://{}", silent.local_addr().unwrap()).parse().unwrap();
        let error = TimeoutConnector(connector(None, false).unwrap(), Duration::from_millis(200))
            .call(uri)
            .await
            .err()
            .unwrap();
        assert_eq!(error.to_string(), "the connection was not set up within 200ms");
    }
}

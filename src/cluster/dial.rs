//! Opening a connection to a peer. No request is sent on it until both ends have proved the secret.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;

use crate::cluster::secret::{Binding, Mode, Outcome, Release, refusal};
use crate::cluster::settings::PeerSettings;
use crate::config::cluster::PeerEntry;
use crate::net::checksummed::Checksummed;
use crate::net::gathering::Gathering;

/// Ends a connection whose peer takes no more data. It is longer than any peer waits for its disk.
const UNACKNOWLEDGED_TIMEOUT_MS: u32 = 120_000;

/// No reader waits this long. It ends a connection attempt that its request has left behind.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

const TLS_INPUT_BYTES: usize = 64 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

type Stream = Box<dyn Io>;

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it runs another release than at its last heartbeat")]
struct OtherRelease;

pub fn is_other_release(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| (*error).source())
        .any(|error| error.downcast_ref().and_then(io::Error::get_ref).is_some_and(|cause| cause.is::<OtherRelease>()))
}

#[derive(Clone)]
pub struct Dialler {
    pub address: SocketAddr,
    /// As `peers` has it. The peer's certificate must be for this name.
    pub host: Arc<str>,
    pub peer_settings: Arc<PeerSettings>,
    /// It connects to no other, so what is meant for a current peer never gets onto a connection to an old one.
    pub release: Release,
}

impl Dialler {
    pub fn new(peer_settings: &Arc<PeerSettings>, entry: &PeerEntry, address: SocketAddr) -> Self {
        Self {
            address,
            host: entry.host.as_str().into(),
            peer_settings: peer_settings.clone(),
            release: Release::Current,
        }
    }

    async fn dial(self) -> io::Result<Stream> {
        let mut tls_error = None;
        if self.release == Release::Current && self.peer_settings.mode != Mode::Clear {
            match self.secure(self.connect().await?).await {
                Ok(stream) => return Ok(stream),
                Err(error) => tls_error = Some(error),
            }
        }
        // After TLS has failed, this only finds out why.
        let mut tcp = self.connect().await?;
        let binding = Binding::plain(self.peer_settings.mode, tcp.local_addr()?.ip(), self.address);
        let outcome = self.peer_settings.secret.call(&mut tcp, &binding).await;
        let has_certificates = self.peer_settings.mode == Mode::Certificates;
        match (outcome, tls_error) {
            (Ok(Outcome::Proved(release)), _) if release != self.release => Err(io::Error::other(OtherRelease)),
            (Ok(Outcome::Proved(Release::Current)), _) => Ok(Box::new(Checksummed::new(tcp))),
            (Ok(Outcome::Proved(Release::Old)), _) => Ok(Box::new(tcp)),
            (Ok(Outcome::NeedsTls(_)), _) if self.release == Release::Old => Err(io::Error::other(OtherRelease)),
            (Ok(Outcome::NeedsTls(theirs)), _) if has_certificates != (theirs == Some(Mode::Certificates)) => {
                Err(refusal(match has_certificates {
                    true => "this node has cluster.cert_file, and that one does not",
                    false => "it has cluster.cert_file, and this node does not",
                }))
            }
            (Ok(Outcome::NeedsTls(_)), None) => self.secure(self.connect().await?).await,
            (Ok(Outcome::NeedsTls(_)), Some(error)) => Err(error),
            (Err(_), Some(error)) if has_certificates => Err(error),
            (Err(error), _) => Err(error),
        }
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        rustix::net::sockopt::set_tcp_user_timeout(&tcp, UNACKNOWLEDGED_TIMEOUT_MS)?;
        Ok(tcp)
    }

    async fn secure(&self, tcp: TcpStream) -> io::Result<Stream> {
        let PeerSettings { secret, keyed, tls, .. } = &*self.peer_settings;
        // rustls asks for 4 KiB at a time.
        let tcp = BufReader::with_capacity(TLS_INPUT_BYTES, tcp);
        let Some(tls) = tls else {
            let explain = |error: io::Error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::AlertReceived(AlertDescription::AccessDenied)) => refusal("it has another secret"),
                _ => error,
            };
            return Ok(Box::new(keyed.connector.connect(keyed.name.clone(), tcp).await.map_err(explain)?));
        };
        let name = ServerName::try_from(self.host.to_string()).map_err(io::Error::other)?;
        let mut stream = tls.load_full().connect(name, tcp).await?;
        let binding = Binding::tls(stream.get_ref().1)?;
        secret.call(&mut stream, &binding).await?;
        Ok(Box::new(stream))
    }
}

impl tower_service::Service<http::Uri> for Dialler {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<TokioIo<Stream>>>;

    fn poll_ready(&mut self, _: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: http::Uri) -> Self::Future {
        let (dialling, gathering) =
            (self.clone().dial(), |stream| TokioIo::new(Box::new(Gathering::new(stream)) as Stream));
        Box::pin(async move { tokio::time::timeout(DIAL_TIMEOUT, dialling).await?.map(gathering) })
    }
}

//! Where `nearside exec` hands in a job's keys: `POST /?x-nearside=hand-in`, on a Unix socket or on the S3 port.
//! With an empty body it only asks whether keys may be sent this way.
//! A reply on the socket says where the S3 port is, so that `exec` can tell the node from another program there.
//! The socket also takes requests for descriptors, which `lend.rs` answers.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::SendFlags;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use crate::api::Proxy;
use crate::api::borrowers::{Borrowers, Peer};
use crate::api::lend::{self, Lending};
use crate::auth::document;
use crate::auth::sessions::Sender;
use crate::descriptors;
use crate::net::activity::Limit;
use crate::net::response_body::ResponseBody;
use crate::net::{Body, Connection, error_reply, error_response, local_user, receive_whole};
use crate::s3::{HeadersExt, S3Error};
use crate::telemetry::trace;

pub const CALL: &str = "hand-in";
pub const DEFAULT_SOCKET: &str = "/run/nearside/nearside.sock";
/// The port of the node to which `DEFAULT_SOCKET` belongs.
pub const DEFAULT_PORT: u16 = 7373;
pub const LISTEN_HEADER: &str = "x-nearside-listen";
/// The code of the refusal to take keys over plain HTTP from another host.
pub const INSECURE: &str = "InsecureConnection";
const MAX_CONNECTIONS: usize = 1024;
const MAX_CONNECTIONS_PER_USER: usize = 64;
const CONNECTION_LIFE: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub async fn over_tcp(proxy: &Proxy, connection: &Arc<Connection>, body: Incoming) -> Result<Response<Body>, S3Error> {
    let (peer, own) = safe_ends(connection)?;
    let is_loopback = connection.is_loopback;
    let sender = async move {
        let finding = tokio::task::spawn_blocking(move || is_loopback.then(|| local_user::at_other_end(own, peer))?);
        finding.await.ok().flatten().map_or(Sender::Host(peer.ip().to_canonical()), Sender::User)
    };
    take(proxy, body, connection, sender).await
}

fn safe_ends(connection: &Connection) -> Result<(SocketAddr, SocketAddr), S3Error> {
    let message = "Keys are taken only over the node's Unix socket, loopback or TLS.";
    let is_safe = connection.is_loopback || connection.is_tls;
    connection.ends.filter(|_| is_safe).ok_or_else(|| S3Error::forbidden(INSECURE, message))
}

async fn take(
    proxy: &Proxy,
    body: Incoming,
    connection: &Arc<Connection>,
    sender: impl Future<Output = Sender>,
) -> Result<Response<Body>, S3Error> {
    let body = receive_whole(body, connection, document::MAX_BYTES).await?;
    if !body.is_empty() {
        proxy.keyring.take(&proxy.origins, document::read(&body)?, sender).await?;
    }
    let mut response = Response::new(String::new().into());
    *response.status_mut() = StatusCode::NO_CONTENT;
    Ok(response)
}

/// Takes hand-ins and requests for descriptors from any user who can reach `path`, until the handle is dropped.
pub fn listen(
    path: &Path,
    s3_address: SocketAddr,
    proxy: Arc<Proxy>,
    borrowers: Arc<Borrowers>,
) -> anyhow::Result<AbortOnDropHandle<()>> {
    let socket = bind(path).with_context(|| format!("cannot listen on the socket {}", path.display()))?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        // Each of a user's connections holds a clone of that user's entry.
        let mut users: HashMap<u32, Arc<()>> = HashMap::new();
        loop {
            let Ok((stream, _)) = socket.accept().await.inspect_err(|error| _ = descriptors::note_if_short(error))
            else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Ok(peer) = borrowers.peer_of(&stream) else { continue };
            users.retain(|_, entry| Arc::strong_count(entry) > 1);
            let open: usize = users.values().map(|entry| Arc::strong_count(entry) - 1).sum();
            let entry = users.entry(peer.user).or_default();
            if open < MAX_CONNECTIONS && Arc::strong_count(entry) <= MAX_CONNECTIONS_PER_USER {
                let (held, serving) =
                    (entry.clone(), serve(stream, peer, s3_address, proxy.clone(), borrowers.clone()));
                tokio::spawn(trace::carry(async move {
                    let served = tokio::time::timeout(CONNECTION_LIFE, Box::pin(serving)).await;
                    // From here on, the limits are those of `Borrowers`.
                    drop(held);
                    if let Ok(Some((lending, stream))) = served {
                        lending.run(stream).await;
                    }
                }));
            } else {
                Limit::Connections.count();
                let refusal = error_reply::on_the_wire(&error_reply::of_limit(Limit::Connections));
                let _ = rustix::net::send(&stream, &refusal, SendFlags::NOSIGNAL);
            }
        }
    })))
}

/// The socket of a node whose settings name none: the host's, if this is the host's node and may make it.
pub async fn default_socket(listen: SocketAddr, is_successor: bool) -> Option<PathBuf> {
    let socket = Path::new(DEFAULT_SOCKET);
    let folder = socket.parent()?;
    let is_from_systemd = std::env::var_os("RUNTIME_DIRECTORY").is_some_and(|given| given == folder);
    if listen.port() != DEFAULT_PORT && !is_from_systemd {
        return None;
    }
    let claiming = async {
        make_folder(folder)?;
        rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
        anyhow::ensure!(is_successor || UnixStream::connect(socket).await.is_err(), "another node listens there");
        Ok(socket.to_owned())
    };
    let advice = "to let other users' jobs hand in their keys, set `socket`";
    claiming.await.inspect_err(|cause| tracing::info!(%cause, "not listening on {DEFAULT_SOCKET}; {advice}")).ok()
}

fn make_folder(folder: &Path) -> std::io::Result<()> {
    if folder.as_os_str().is_empty() || folder.exists() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_folder)?;
    std::fs::create_dir_all(folder)?;
    // Whatever the umask, jobs must be able to pass through it, and not to write to it.
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o755))
}

fn bind(path: &Path) -> anyhow::Result<UnixListener> {
    path.parent().map_or(Ok(()), make_folder)?;
    if let Ok(left_over) = std::fs::symlink_metadata(path) {
        anyhow::ensure!(left_over.file_type().is_socket(), "something else has that name");
        std::fs::remove_file(path)?;
    }
    let socket = UnixListener::bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o666))?;
    Ok(socket)
}

async fn serve(
    stream: UnixStream,
    peer: Peer,
    s3_address: SocketAddr,
    proxy: Arc<Proxy>,
    borrowers: Arc<Borrowers>,
) -> Option<(Lending, UnixStream)> {
    let (proxy, borrowers, connection, lending) =
        (&proxy, &borrowers, &Arc::<Connection>::default(), &Mutex::new(None));
    let service = service_fn(|request: Request<Incoming>| async move {
        let mut response = if lend::is_asked(&request) {
            let (response, lent) = lend::answer(proxy, (borrowers, peer), request.map(drop), connection).await;
            *lending.lock() = lent;
            response
        } else {
            let outcome = take(proxy, request.into_body(), connection, async move { Sender::User(peer.user) }).await;
            outcome.unwrap_or_else(|error| error_response(&error, |element| element))
        };
        response.headers_mut().set(LISTEN_HEADER, s3_address.to_string());
        Ok::<_, Infallible>(ResponseBody::wrap(response, connection))
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(document::MAX_BYTES).max_header_size(document::MAX_BYTES);
    let served = http.serve_connection(TokioIo::new(stream), service).without_shutdown().await;
    let stream = served.inspect_err(|error| tracing::debug!(?error, "a request on the socket ended badly")).ok()?.io;
    let lending = lending.lock().take()?;
    Some((lending, stream.into_inner()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_host_needs_tls() {
        let ends = Some(("192.0.2.1:5000".parse().unwrap(), "192.0.2.2:7373".parse().unwrap()));
        assert_eq!(safe_ends(&Connection::new(ends, false, Arc::default())).unwrap_err().code, INSECURE);
        assert!(safe_ends(&Connection::new(ends, true, Arc::default())).is_ok());
    }
}

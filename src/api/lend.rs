//! `GET /BUCKET/KEY?x-nearside=open` on the Unix socket: a GET that may be answered with descriptors of its blocks.
//!
//! The loans last for as long as the connection, so they end when the client closes it or dies.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, header};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown};
use serde::Serialize;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::api::borrowers::{Borrower, Borrowers, Peer};
use crate::api::observe::{RequestObserver, note_wait};
use crate::api::{Proxy, control};
use crate::auth::S3Request;
use crate::cache::Block;
use crate::net::{Body, Connection, error_response, frames};
use crate::read::Reader;
use crate::read::lendable::Lendable;
use crate::s3::loan::{self, Opening, Piece};
use crate::s3::{HeadersExt, Operation, Query, S3Error, Target, batch, xml};

const BLOCKS_AT_ONCE: usize = 16;
/// How long a client may leave a line unread.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// What follows a reply with the status 101.
pub struct Lending {
    object: Lendable,
    borrower: Arc<Borrower>,
}

pub fn is_asked<B>(request: &Request<B>) -> bool {
    let query = Query::parse(request.uri().query().unwrap_or_default());
    query.is_ok_and(|query| query.get(control::PARAMETER) == Some(loan::CALL))
}

pub async fn answer(
    proxy: &Proxy,
    (borrowers, peer): (&Arc<Borrowers>, Peer),
    request: Request<()>,
    connection: &Connection,
) -> (Response<Body>, Option<Lending>) {
    let (mut observer, borrower) = (RequestObserver::begin(&request, connection), borrowers.admit(peer));
    let read = read(proxy, request.into_parts().0, borrower.is_some(), connection, &mut observer).await;
    let response = read.unwrap_or_else(|error| {
        observer.note_error(error.code);
        error_response(&error, |element| format!("{}{element}", xml::DECLARATION))
    });
    let mut response = observer.end(response);
    let Some((object, borrower)) = response.extensions_mut().remove::<Lendable>().zip(borrower) else {
        // Only a TCP socket can send the spans of files.
        return (response.map(|body| body.into_bytes().into()), None);
    };
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let headers = response.headers_mut();
    headers.remove(header::CONTENT_LENGTH);
    headers.remove(header::CONTENT_RANGE);
    headers.set(header::CONNECTION, "upgrade");
    headers.set(header::UPGRADE, loan::PROTOCOL);
    (response, Some(Lending { object, borrower }))
}

async fn read(
    proxy: &Proxy,
    head: Parts,
    lends: bool,
    connection: &Connection,
    observer: &mut RequestObserver,
) -> Result<Response<Body>, S3Error> {
    let Proxy { sources, staging, .. } = proxy;
    let target = Target::parse(None, head.uri.path(), head.uri.query().unwrap_or_default())?;
    target.check_lengths()?;
    observer.note_target(&target, &sources.rules.load());
    // Another node may stand before another store, with the same names.
    if head.headers.get(batch::NODE).is_some_and(|node| *node != sources.cluster.info().instance.to_string()) {
        return Err(S3Error::new(StatusCode::MISDIRECTED_REQUEST, "AnotherNode", "This socket is another node's."));
    }
    let mut call = S3Request::authenticate(&proxy.keyring, head, target).await?;
    observer.note_call(&call);
    if call.identity.is_none() {
        return Err(S3Error::forbidden("AccessDenied", "An x-nearside call must be signed."));
    }
    call.headers.remove(batch::NODE);
    call.target.query.retain(|name| name != control::PARAMETER);
    if call.method != Method::GET || call.target.key.is_empty() || !call.target.query.has_only(|it| it == "versionId") {
        return Err(S3Error::bad_request("InvalidRequest", "`open` is a GET of an object, or of one of its versions."));
    }
    call.operation = Operation::ReadObject;
    let reader = Reader { sources: sources.clone(), staging: staging.clone(), lends };
    let response = Box::pin(reader.serve(proxy.origins.for_bucket(&call.target.bucket)?, &call)).await?;
    note_wait(&call.target, &sources.rules, &response);
    connection.admit(response)
}

impl Lending {
    /// Ends when the client has let go.
    pub async fn run(self, stream: UnixStream) {
        let lending = Arc::new(self);
        let sending = async {
            if let Err(error) = lending.send_blocks(&stream).await {
                tracing::debug!(%error, "not all blocks were lent");
            }
            let _ = rustix::net::shutdown(&stream, Shutdown::Write);
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = sending => {}
            _ = stream.async_io(Interest::READABLE, || Ok(rustix::io::read(&stream, &mut [0u8; 1])?)) => {}
        }
    }

    async fn send_blocks(self: &Arc<Self>, stream: &UnixStream) -> io::Result<()> {
        let info = &self.object.info;
        send(stream, &Opening::of(info.size, &info.headers()), None).await?;
        let lending = self.clone();
        let started = self.object.blocks().map(move |block| frames::start(lending.clone().lend(block)));
        let mut pieces = stream::iter(started).buffered(BLOCKS_AT_ONCE).boxed();
        while let Some(piece) = pieces.next().await {
            let (length, file) = piece.map_err(io::Error::other)?;
            let file = file.filter(|_| !self.object.is_refused());
            send(stream, &Piece { length, lent: file.is_some() }, file.as_ref()).await?;
        }
        Ok(())
    }

    async fn lend(self: Arc<Self>, block: Block) -> Result<(u64, Option<File>), S3Error> {
        let may_fetch = self.borrower.has_room(block.cost());
        let Some((file, loan, status)) = self.object.lend(block, may_fetch).await else {
            return Ok((block.len(), None));
        };
        let file = self.borrower.keep(loan).then_some(file);
        file.iter().for_each(|_| status.count_bytes(block.len() as usize));
        Ok((block.len(), file))
    }
}

async fn send(stream: &UnixStream, message: &impl Serialize, file: Option<&File>) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    let sending = stream.async_io(Interest::WRITABLE, || {
        let descriptor = file.map(File::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            rights.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(line.as_bytes())], &mut rights, SendFlags::NOSIGNAL)?)
    });
    let sent = tokio::time::timeout(SEND_TIMEOUT, sending).await??;
    if sent == line.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

//! What a port does with its connections and requests.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;

use crate::net::body::Body;
use crate::net::connection::Connection;
use crate::net::shortcut::Shortcut;
use crate::net::transport::Transport;

pub trait Handler: Send + Sync + 'static {
    /// Whether its connections count in `nearside_connections`.
    const IS_COUNTED: bool = false;

    /// Whether it can answer without opening a file or a socket.
    const NEEDS_NO_FILES: bool = false;

    /// How long a new connection may take to get as far as HTTP, if that is less than it may be idle.
    const ADMISSION_TIMEOUT: Duration = Duration::MAX;

    /// Runs on a new connection before HTTP does.
    fn admit(&self, transport: Transport) -> impl Future<Output = Option<Transport>> + Send {
        async { Some(transport) }
    }

    /// Answers the request at the start of `input`, if that takes no wait. Otherwise it goes to `handle`.
    fn shortcut(&self, _input: &[u8], _connection: &Connection) -> Option<Shortcut> {
        None
    }

    fn handle(
        &self,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> impl Future<Output = Response<Body>> + Send;
}

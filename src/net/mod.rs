//! Sockets and HTTP connections, in and out, and the limits on what clients may hold. It knows no route.

pub mod acceptor;
pub mod activity;
pub mod body;
pub mod checksummed;
pub mod client_pool;
pub mod connect;
pub mod connection;
pub mod connection_limiter;
pub mod connection_task;
pub mod error_reply;
pub mod frames;
pub mod gathering;
pub mod handler;
pub mod header_case;
pub mod listener;
pub mod local_user;
pub mod loopback;
pub mod memory_budget;
pub mod request_body;
pub mod response_body;
pub mod shortcut;
pub mod socket;
pub mod tls;
pub mod transport;
pub mod workers;

pub use body::{Body, Segment};
pub use connection::Connection;
pub use error_reply::error_response;
pub use handler::Handler;
pub use listener::Listener;
pub use request_body::{receive, receive_whole};

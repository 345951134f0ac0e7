//! One connection, with one request at a time. It checks each reply's status and length, and discards its body.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::requests::Request;

/// A head and a body of 4 KiB arrive in one call.
const HEAD_BYTES: usize = 6 << 10;

pub struct Connection {
    pub socket: TcpStream,
    pub request: Request,
    pub sent_at: Instant,
    /// Whether nearside called the last reply a hit.
    pub is_hit: bool,
    /// Of all replies, with the one under way.
    pub body_bytes: u64,
    state: State,
    head: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Head { received: usize },
    Body { left: u64 },
}

impl Connection {
    pub fn open(port: u16) -> Result<Self> {
        let socket =
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).with_context(|| format!("cannot reach port {port}"))?;
        socket.set_nodelay(true)?;
        Ok(Self {
            socket,
            request: Request::default(),
            sent_at: Instant::now(),
            is_hit: false,
            body_bytes: 0,
            state: State::Idle,
            head: vec![0; HEAD_BYTES],
        })
    }

    pub fn is_waiting(&self) -> bool {
        self.state != State::Idle
    }

    /// Sends `self.request`. The socket's buffer is empty, so this does not block.
    pub fn send(&mut self) -> Result<()> {
        (self.state, self.sent_at) = (State::Head { received: 0 }, Instant::now());
        self.socket.write_all(&self.request.bytes).context("cannot send a request")
    }

    /// Takes what has arrived, and says whether the reply is complete. `sink` only lends its length.
    pub fn receive(&mut self, sink: &mut [u8]) -> Result<bool> {
        if let State::Head { received } = self.state {
            let received = received + read(&self.socket, &mut self.head[received..], RecvFlags::empty())?;
            self.state = self.after_head_bytes(received)?;
            // Unless the buffer was filled, the socket is empty now.
            if received < HEAD_BYTES {
                return Ok(self.end_if_complete());
            }
        }
        if let State::Body { left: left @ 1.. } = self.state {
            // On TCP, MSG_TRUNC drops the bytes without copying them.
            let most = left.min(sink.len() as u64) as usize;
            let dropped = read(&self.socket, &mut sink[..most], RecvFlags::TRUNC)? as u64;
            self.body_bytes += dropped;
            self.state = State::Body { left: left - dropped };
        }
        Ok(self.end_if_complete())
    }

    fn end_if_complete(&mut self) -> bool {
        let is_complete = self.state == State::Body { left: 0 };
        if is_complete {
            self.state = State::Idle;
        }
        is_complete
    }

    fn after_head_bytes(&mut self, received: usize) -> Result<State> {
        let bytes = &self.head[..received];
        let Some(head) = Head::parse(bytes) else {
            ensure!(received < HEAD_BYTES, "the reply has no head within {HEAD_BYTES} bytes");
            return Ok(State::Head { received });
        };
        let Request { status, content_length, .. } = self.request;
        if (head.status, head.content_length) != (Some(status.into()), Some(content_length)) {
            let start = String::from_utf8_lossy(&bytes[..received.min(1000)]);
            bail!("expected status {status} and {content_length} bytes, but got:\n{start}");
        }
        let with_head = (received - head.len) as u64;
        let left = self.request.body_len().checked_sub(with_head).context("the body is longer than announced")?;
        self.is_hit = head.is_hit;
        self.body_bytes += with_head;
        Ok(State::Body { left })
    }
}

/// 0 if nothing has arrived.
fn read(socket: &TcpStream, buffer: &mut [u8], flags: RecvFlags) -> Result<usize> {
    match recv(socket, buffer, flags | RecvFlags::DONTWAIT) {
        Ok((_, 0)) => bail!("the server closed the connection before the reply's end"),
        Ok((_, count)) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(error) => Err(error).context("cannot receive"),
    }
}

struct Head {
    len: usize,
    status: Option<u64>,
    content_length: Option<u64>,
    is_hit: bool,
}

impl Head {
    /// `None` until its empty line has arrived.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let status = bytes.strip_prefix(b"HTTP/1.1 ").and_then(|rest| decimal(rest.get(..3)?));
        let mut head = Self { len: 0, status, content_length: None, is_hit: false };
        for end in memchr::memchr_iter(b'\n', bytes) {
            let line = &bytes[head.len..end];
            head.len = end + 1;
            if line == b"\r" {
                return Some(head);
            } else if let Some(length) = value(line, b"content-length:") {
                head.content_length = decimal(length);
            } else if let Some(source) = value(line, b"x-nearside-cache:") {
                head.is_hit = source == b"hit";
            }
        }
        None
    }
}

fn value<'a>(line: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = line.split_at_checked(name.len())?;
    start.eq_ignore_ascii_case(name).then(|| rest.trim_ascii())
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

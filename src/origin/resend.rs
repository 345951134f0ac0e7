//! When a write may be sent again. A first try that lands late could undo what its sender does next.

use http::Method;

use crate::origin::deadlines::{self, Deadline};
use crate::origin::request::{OriginRequest, Payload};
use crate::origin::traffic::{is_passing_trouble, is_throttle};
use crate::origin::transport::SendError;
use crate::s3::{COPY_SOURCE, Operation, Reply};

/// Each includes those before it. A streamed body that has begun to leave is never sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resend {
    /// The origin cannot have received the whole request.
    IfUnsent,
    /// It has answered 503 or 429, and so has turned the request away.
    IfThrottled,
    /// It does no harm if both land.
    Always,
}

#[derive(Clone, Copy)]
pub struct WriteTerms {
    resend: Resend,
    pub deadline: Deadline,
}

impl WriteTerms {
    /// For a client's write and for a commit. The client's own timeout and retry cover the rest.
    pub const ONCE: Self = Self { resend: Resend::IfUnsent, deadline: deadlines::LONG_WRITE };

    pub fn is_sent_once(&self) -> bool {
        matches!(self.resend, Resend::IfUnsent)
    }

    /// For a call of nearside's own. `owns_keys` says that no client writes the key.
    pub fn of_own(request: &OriginRequest, payload: &Payload, owns_keys: bool) -> Self {
        let (is_stream, length) = match payload {
            Payload::Bytes(bytes) => (false, Some(bytes.len() as u64)),
            Payload::Stream { length, .. } => (true, *length),
        };
        let operation = Operation::of(&request.method, &request.target, &request.headers);
        let resend = match operation {
            // The same part twice is one part. A lost Create leaves an empty upload whether or not another follows.
            Operation::UploadPart | Operation::CreateMultipartUpload | Operation::AbortMultipartUpload => {
                Resend::Always
            }
            _ if request.method == Method::POST => return Self::ONCE,
            _ if is_stream || owns_keys => Resend::IfThrottled,
            _ => Resend::IfUnsent,
        };
        let length = length.filter(|_| !request.headers.contains_key(COPY_SOURCE));
        let deadline = if owns_keys { Deadline::of_stage_write } else { Deadline::of_own_write };
        Self { resend, deadline: length.map_or(deadlines::LONG_WRITE, deadline) }
    }

    pub fn allow_another(self, outcome: &Result<Reply, SendError>) -> bool {
        match (outcome, self.resend) {
            (Err(failure), resend) => !failure.may_land() || resend == Resend::Always,
            (Ok(_), Resend::IfUnsent) => false,
            (Ok(reply), Resend::IfThrottled) => is_throttle(reply.status()),
            (Ok(reply), Resend::Always) => is_passing_trouble(reply.status()),
        }
    }
}

//! Keeps the client of a copy or a Complete from timing out, as Amazon S3 does: with a 200, spaces, and then the result.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header;
use tokio_util::sync::CancellationToken;

use crate::auth::S3Request;
use crate::s3::{HeadersExt, Operation, Reply, S3Error, collect, headers, once, xml};
use crate::telemetry::trace;

/// A call that ends sooner keeps its status and headers. pyarrow gives up after 9 s of silence.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
const SPACE_PERIOD: Duration = Duration::from_millis(500);
const MAX_RESULT_BYTES: usize = 4 << 20;

/// Empty for a call whose status must come first.
#[derive(Clone, Default)]
pub struct KeepAlive(Option<CancellationToken>);

impl KeepAlive {
    pub fn of(call: &S3Request) -> Self {
        let is_allowed = match call.operation {
            Operation::CopyObject | Operation::CompleteMultipartUpload => true,
            Operation::UploadPart => call.headers.contains_key(headers::COPY_SOURCE),
            _ => false,
        };
        Self(is_allowed.then(CancellationToken::new))
    }

    pub fn is_allowed(&self) -> bool {
        self.0.is_some()
    }

    /// From now on the delay is nearside's and not the origin's, which sends spaces of its own.
    pub fn start(&self) {
        self.0.iter().for_each(CancellationToken::cancel);
    }

    /// Hanging up drops `work`.
    pub async fn around(
        self,
        work: impl Future<Output = Result<Reply, S3Error>> + Send + 'static,
    ) -> Result<Reply, S3Error> {
        let Some(started) = self.0 else { return work.await };
        let mut work = work.boxed();
        tokio::select! {
            biased;
            ended = &mut work => return ended,
            _ = async { tokio::join!(tokio::time::sleep(QUIET_PERIOD), started.cancelled()) } => {}
        }
        let rest = stream::unfold(Some(trace::carry(result_of(work)).boxed()), |result| async move {
            let mut result = result?;
            Some(match tokio::time::timeout(SPACE_PERIOD, &mut result).await {
                Ok(document) => (Ok(document), None),
                Err(_) => (Ok(Bytes::from_static(b" ")), Some(result)),
            })
        });
        let mut reply = Reply::new(once(xml::DECLARATION.into()).chain(rest).boxed());
        reply.headers_mut().set(header::CONTENT_TYPE, "application/xml");
        Ok(reply)
    }
}

/// The call's result or its error, without an XML declaration.
async fn result_of(work: impl Future<Output = Result<Reply, S3Error>>) -> Bytes {
    let document = async { collect(work.await?.into_body(), MAX_RESULT_BYTES).await };
    let mut document = document.await.unwrap_or_else(|error| error.element("").into());
    if !xml::is_error(&document) && xml::text(&document, "ETag").is_none() {
        document = S3Error::internal("The origin's reply cannot be read.").element("").into();
    }
    let declaration = memchr::memmem::find(&document, b"?>").filter(|_| document.trim_ascii_start().starts_with(b"<?"));
    document.slice(declaration.map_or(0, |end| end + 2)..)
}

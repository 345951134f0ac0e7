//! The owner's end of a bundle: its calls run side by side, and each is answered as soon as it is ready.

use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use http::{Response, header};

use crate::cache::ObjectId;
use crate::fetch::Sources;
use crate::fetch::bundle::{ALONE, AnswerHead, Bundle, Call, MAX_ANSWER_BYTES, MAX_CALLS};
use crate::fetch::fill_slot::FillSlot;
use crate::fetch::messages::DESCRIPTION;
use crate::net::Body;
use crate::net::frames::{self, Charge, Frame};
use crate::origin::Origins;
use crate::s3::{HeadersExt, S3Error, headers};

impl Sources {
    pub fn answer_bundle(self: &Arc<Self>, origins: &Arc<Origins>, bundle: Bundle) -> Result<Response<Body>, S3Error> {
        if bundle.calls.len() > MAX_CALLS {
            return Err(S3Error::bad_request("InvalidRequest", format!("A bundle may have {MAX_CALLS} calls.")));
        }
        let start = |(index, call)| frames::start(self.clone().frame(origins.clone(), index, call));
        let started: FuturesUnordered<_> = bundle.calls.into_iter().enumerate().map(start).collect();
        Ok(Response::new(frames::join(started)))
    }

    async fn frame(self: Arc<Self>, origins: Arc<Origins>, index: usize, call: Call) -> Result<Frame, S3Error> {
        let refusal = |status: http::StatusCode, message: String| {
            let length = message.len() as u64;
            let head = AnswerHead { index, status: status.as_u16(), length, description: None, source: None };
            Frame::new(&head, length, message.into(), Charge::default())
        };
        let Some(charge) = Charge::try_take() else { return refusal(ALONE, String::new()) };
        let (reply, body) = match self.answer_call(&origins, call).await {
            Ok(response) => response.into_parts(),
            Err(error) => return refusal(error.status, error.message.into()),
        };
        let length = reply.headers.number(header::CONTENT_LENGTH).unwrap_or(0);
        if length > MAX_ANSWER_BYTES as u64 {
            return refusal(ALONE, String::new());
        }
        let [description, source] =
            [DESCRIPTION, headers::CACHE_SOURCE].map(|name| reply.headers.text(name).map(str::to_owned));
        let head = AnswerHead { index, status: reply.status.as_u16(), length, description, source };
        Frame::new(&head, length, body, charge)
    }

    async fn answer_call(self: &Arc<Self>, origins: &Origins, call: Call) -> Result<Response<Body>, S3Error> {
        let (get, is_whole) = match &call {
            Call::Read(read) => (&read.wanted.get, read.wanted.range == (0..read.wanted.size)),
            Call::Describe(asked) => (&asked.get, !asked.get.is_head),
        };
        let origin = origins.for_bucket(&get.object.bucket)?;
        let object = ObjectId::new(&origin.endpoint, &get.object.at(origin)?);
        let _slot = if is_whole { FillSlot::take(self, object).await } else { None };
        match call {
            Call::Read(read) => self.read_for_peer(origins, read).await,
            Call::Describe(asked) => self.describe_for_peer(origins, asked).await,
        }
    }
}

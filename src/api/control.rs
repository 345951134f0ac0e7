//! nearside's own calls on the S3 port, for jobs, which have only an endpoint and keys:
//! `POST /BUCKET?x-nearside=CALL&prefix=PREFIX`. They are open to whoever may list that prefix.

use std::sync::Arc;

use http::{Method, Response};

use crate::api::Proxy;
use crate::api::prefix;
use crate::api::reply::json_lines;
use crate::auth::S3Request;
use crate::net::Body;
use crate::origin::Origin;
use crate::s3::{Prefix, S3Error};
use crate::warm::evict::evict;

pub const PARAMETER: &str = "x-nearside";

pub async fn serve(proxy: &Proxy, origin: &Arc<Origin>, call: &S3Request) -> Result<Response<Body>, S3Error> {
    let query = &call.target.query;
    if call.method != Method::POST || call.target.bucket.is_empty() || !call.target.key.is_empty() {
        return Err(S3Error::bad_request("InvalidRequest", "An x-nearside call is a POST on a bucket."));
    }
    if call.identity.is_none() {
        return Err(S3Error::forbidden("AccessDenied", "An x-nearside call must be signed."));
    }
    let prefix = Prefix { bucket: call.target.bucket.clone(), key: query.get("prefix").unwrap_or_default().to_owned() };
    if let Err(refusal) = call.client(origin).check_may_list(&prefix).await {
        return Ok(refusal.into_reply()?.map(Body::from));
    }
    match query.get(PARAMETER).unwrap_or_default() {
        "flush" => Ok(json_lines(proxy.staging.flush(Some(prefix), Some(call.client(origin))))),
        "warm" => prefix::warm(proxy, origin, call, (prefix, None)).await,
        "evict" => Ok(json_lines(evict(&proxy.sources, origin, Some(call.client(origin)), prefix))),
        other => Err(S3Error::bad_request("InvalidArgument", format!("There is no x-nearside call `{other}`."))),
    }
}

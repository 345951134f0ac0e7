//! The routes that act on a prefix: `warm`, `evict` and `flush`.

use std::sync::Arc;

use futures_util::StreamExt;
use http::request::Parts;
use http::{Response, StatusCode};

use crate::api::Proxy;
use crate::api::authority::Authority;
use crate::api::reply::json_lines;
use crate::auth::{S3Request, Upload};
use crate::net::Body;
use crate::origin::{Origin, S3Client};
use crate::s3::{ByteStream, Prefix, Query, S3Error, Target};
use crate::staging::flush::FlushProgress;
use crate::warm::evict;
use crate::warm::load::{self, Options, listing_refusal};
use crate::warm::names::Names;

const NEEDS_SIGNATURE: &str = "this needs root, the node's user, the cluster's secret (--secret-file), or AWS \
    credentials that may list the prefix";

pub async fn warm(
    proxy: &Proxy,
    origin: &Arc<Origin>,
    call: &S3Request,
    objects: (Prefix, Option<Names>),
) -> Result<Response<Body>, S3Error> {
    let options = Options { pins: is_on(call, "pin")?, is_everywhere: is_on(call, "everywhere")? };
    Ok(json_lines(load::warm(&proxy.sources, origin, call.clone(), objects, options).await?))
}

fn is_on(call: &S3Request, switch: &str) -> Result<bool, S3Error> {
    match call.target.query.get(switch) {
        None | Some("false" | "0") => Ok(false),
        Some("" | "true" | "1") => Ok(true),
        Some(_) => Err(S3Error::bad_request("InvalidArgument", format!("`{switch}` is true or false."))),
    }
}

/// `POST /warm?prefix=s3://BUCKET/PREFIX` on the admin port, signed as a call to S3 is. `/warm-list` has a `list`.
pub async fn warm_by_admin(proxy: &Proxy, head: Parts, list: Option<ByteStream>) -> Result<Response<Body>, S3Error> {
    let prefix = required(prefix_in(&head)?)?;
    let call = signed_call(proxy, head, "A warm must be signed.").await?;
    let origin = proxy.origins.for_bucket(&prefix.bucket)?;
    let names = match list.map(|list| Upload::new(&call, list)).transpose()? {
        Some(Upload { body, length, .. }) => Some(Names::receive(body, length).await?),
        None => None,
    };
    // Named objects can be loaded without a listing, but only who may list can end a pin.
    if names.is_some() && is_on(&call, "pin")? {
        call.client(origin).check_may_list(&prefix).await.map_err(|error| listing_refusal(&prefix, &error))?;
    }
    warm(proxy, origin, &call, (prefix, names)).await
}

/// `POST /evict?prefix=s3://BUCKET/PREFIX` on the admin port.
pub async fn evict(proxy: &Proxy, head: Parts, authority: Authority) -> Result<Response<Body>, S3Error> {
    let prefix = required(prefix_in(&head)?)?;
    let caller = admit(proxy, head, authority, &prefix).await?;
    Ok(json_lines(evict::evict(&proxy.sources, proxy.origins.for_bucket(&prefix.bucket)?, caller, prefix)))
}

/// `POST /flush` on the admin port. Without a prefix, any local user may wait for all writes, but learns no names.
pub async fn flush(proxy: &Proxy, head: Parts, authority: Authority) -> Result<Response<Body>, S3Error> {
    let (staging, prefix) = (&proxy.staging, prefix_in(&head)?);
    if let Some(prefix) = prefix {
        let caller = admit(proxy, head, authority, &prefix).await?;
        return Ok(json_lines(staging.flush(Some(prefix), caller)));
    }
    let reports = match Query::parse(head.uri.query().unwrap_or_default())?.has("only-copies") {
        true => staging.flush_only_copies().boxed(),
        false => staging.flush(None, None).boxed(),
    };
    let shown =
        move |report: FlushProgress| if authority == Authority::Operator { report } else { report.without_names() };
    Ok(json_lines(reports.map(shown)))
}

/// Lets in an operator, or else gives the signer of the request, if the origin lets it list the prefix.
async fn admit(proxy: &Proxy, head: Parts, authority: Authority, prefix: &Prefix) -> Result<Option<S3Client>, S3Error> {
    if authority == Authority::Operator {
        return Ok(None);
    }
    let caller = signed_call(proxy, head, NEEDS_SIGNATURE).await?.client(proxy.origins.for_bucket(&prefix.bucket)?);
    match caller.check_may_list(prefix).await {
        Ok(()) => Ok(Some(caller)),
        Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
            Err(S3Error::forbidden("AccessDenied", format!("cannot list {prefix}: {error}; {NEEDS_SIGNATURE}")))
        }
        Err(error) => Err(listing_refusal(prefix, &error)),
    }
}

async fn signed_call(proxy: &Proxy, head: Parts, if_unsigned: &'static str) -> Result<S3Request, S3Error> {
    let target = Target::parse(None, head.uri.path(), head.uri.query().unwrap_or_default())?;
    let call = S3Request::authenticate(&proxy.keyring, head, target).await?;
    if call.identity.is_some() { Ok(call) } else { Err(S3Error::forbidden("AccessDenied", if_unsigned)) }
}

fn prefix_in(head: &Parts) -> Result<Option<Prefix>, S3Error> {
    let prefix = Query::parse(head.uri.query().unwrap_or_default())?.get("prefix").map(str::parse).transpose();
    prefix.map_err(|cause: String| S3Error::bad_request("InvalidArgument", cause))
}

fn required(prefix: Option<Prefix>) -> Result<Prefix, S3Error> {
    prefix.ok_or_else(|| S3Error::bad_request("InvalidArgument", "?prefix=s3://BUCKET/PREFIX is needed"))
}

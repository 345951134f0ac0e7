//! The uploads that this process has just opened at an origin for its own ends. Listings leave them out.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use moka::sync::Cache;
use tokio::sync::{Semaphore, watch};

use crate::origin::{ClientError, S3Client};
use crate::s3::{Target, fingerprint};
use crate::staging::linger::linger;

/// Longer than a listing takes. One that is still open by then, and is no move's, has leaked and should be seen.
const LIFE: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: u64 = 200_000;
const OPENING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a Create goes on after its caller has gone, so that its upload can be aborted.
const LINGER: Duration = Duration::from_secs(120);

static LINGERING: Semaphore = Semaphore::const_new(1024);
static OPENED: LazyLock<Cache<u128, ()>> =
    LazyLock::new(|| Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(LIFE).build());
/// The keys of those whose ids are not known yet, by a random number.
static OPENING: LazyLock<watch::Sender<HashMap<u128, String>>> = LazyLock::new(watch::Sender::default);

struct Opening(u128);

impl Drop for Opening {
    fn drop(&mut self) {
        OPENING.send_modify(|opening| drop(opening.remove(&self.0)));
    }
}

fn name_of(key: &str, id: &str) -> u128 {
    fingerprint(&[key.as_bytes(), id.as_bytes()])
}

type Created = Result<(String, HeaderMap), ClientError>;

/// As `S3Client::create_upload`.
pub async fn create(client: &S3Client, target: &Target, headers: HeaderMap) -> Created {
    let opening = Opening(fastrand::u128(..));
    OPENING.send_modify(|all| drop(all.insert(opening.0, target.key.clone())));
    let (caller, key) = (client.clone(), target.clone());
    let call = async move {
        let _opening = opening;
        caller.create_upload(&key, headers).await.inspect(|(id, _)| OPENED.insert(name_of(&key.key, id), ()))
    };
    // Once the caller has gone, nobody else will learn the upload's id.
    let finish = |call: BoxFuture<'static, Created>| {
        let (client, target) = (client.clone(), target.clone());
        async move {
            if let Ok(Ok((id, _))) = tokio::time::timeout(LINGER, call).await {
                abort(client, target.with("uploadId", id)).await;
            }
        }
    };
    linger(call.boxed(), &LINGERING, finish).await
}

/// For an empty upload. Its opener may lack the right.
pub async fn abort(opener: S3Client, upload: Target) {
    if opener.delete(&upload).await.is_err()
        && let Err(error) = S3Client::as_node(&opener.origin).delete(&upload).await
    {
        tracing::warn!(object = %upload, %error, "cannot abort an empty upload");
    }
}

/// The ids of those among `listed`, which are pairs of a key and an id.
pub async fn among(listed: &[(String, String)]) -> Vec<String> {
    // The origin lists an upload before its reply to the Create has arrived.
    let mut opening = OPENING.subscribe();
    let mut awaited = opening.borrow().clone();
    awaited.retain(|_, key| listed.iter().any(|(other, _)| other == key));
    let opened = opening.wait_for(|now| !awaited.keys().any(|number| now.contains_key(number)));
    let _ = tokio::time::timeout(OPENING_TIMEOUT, opened).await.map(drop);
    listed.iter().filter(|(key, id)| OPENED.contains_key(&name_of(key, id))).map(|(_, id)| id.clone()).collect()
}

//! The owner's end of a read between nodes: an ordinary download, with a delegated GET in place of a caller's keys.

use std::sync::Arc;

use http::{Response, StatusCode, header};

use crate::cache::{Fill, Grain, Hops, ObjectInfo, Priority, Urgency};
use crate::fetch::download::Download;
use crate::fetch::extent::Extent;
use crate::fetch::fetcher::{FetchError, Fetcher};
use crate::fetch::messages::{BlockRequest, Load, Purpose, Read};
use crate::fetch::{Sources, load};
use crate::net::Body;
use crate::origin::Origins;
use crate::s3::{HeadersExt, S3Error, headers};

/// For a prefetch whose requester may hang up.
struct AbandonOnDrop(Fill);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Sources {
    pub async fn read_for_peer(self: &Arc<Self>, origins: &Origins, read: Read) -> Result<Response<Body>, S3Error> {
        let BlockRequest { range, grain, .. } = read.wanted.clone();
        let hops = if read.is_referred { Hops::One } else { Hops::None };
        let (fetcher, info) = self.fetcher_for_peer(origins, read.wanted, hops)?;
        if read.may_refer
            && self.popularity.is_crowded(fetcher.block_at(&info, Grain::Block, range.start).key, range.start)
        {
            return Err(S3Error::new(StatusCode::TOO_MANY_REQUESTS, "SlowDown", "Ask your relay for this block."));
        }
        let len = range.end - range.start;
        let extent = if grain == Grain::Block { Extent::Blocks } else { Extent::Stated };
        let (body, status) = match Download::of_range(fetcher, info, extent, read.may_fill, range).start().await {
            Ok(started) => started,
            Err(FetchError::Refused(reply)) if reply.status() == StatusCode::FORBIDDEN => {
                return Err(S3Error::forbidden("AccessDenied", "The origin refuses the request that was handed over."));
            }
            Err(error) => return Err(error.into()),
        };
        let mut response = Response::new(body);
        response.headers_mut().insert(header::CONTENT_LENGTH, len.into());
        response.headers_mut().set(headers::CACHE_SOURCE, status.label());
        Ok(response)
    }

    pub async fn load_for_peer(
        self: &Arc<Self>,
        origins: &Origins,
        Load { wanted, purpose }: Load,
    ) -> Result<(), S3Error> {
        let (offset, grain) = (wanted.range.start, wanted.grain);
        let (fetcher, info) = self.fetcher_for_peer(origins, wanted, Hops::None)?;
        let [block, whole] = [grain, Grain::Block].map(|grain| fetcher.block_at(&info, grain, offset));
        if !self.cache.is_scanned() {
            return Err(S3Error::new(StatusCode::TOO_EARLY, "SlowDown", load::SCANNING));
        }
        if !matches!(purpose, Purpose::Prefetch) {
            return load::here(&fetcher, &info, whole, &purpose).await.map_err(S3Error::unavailable);
        }
        let cache = &self.cache;
        if !cache.has_or_awaits(&block, &whole)
            && block.len() <= cache.prefetch_budget()
            && let Some(fill) = fetcher.fill(&info, block, Priority::IfReused, Urgency::Prefetch)
        {
            AbandonOnDrop(fill).0.ended().await;
        }
        Ok(())
    }

    /// The version is the requester's claim. No block gets that name until the origin's reply has shown the same.
    pub fn fetcher_for_peer(
        self: &Arc<Self>,
        origins: &Origins,
        wanted: BlockRequest,
        hops: Hops,
    ) -> Result<(Arc<Fetcher>, Arc<ObjectInfo>), S3Error> {
        let origin = origins.for_bucket(&wanted.get.object.bucket)?;
        let info = wanted.version();
        let info = info.ok_or_else(|| S3Error::bad_request("InvalidRequest", "That is no block of any version."))?;
        Ok((Fetcher::for_peer(self, origin, wanted.get, hops)?, Arc::new(info)))
    }
}

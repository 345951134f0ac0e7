//! Gets one version of an object into its file: from descriptors as far as they go, and else with parallel GETs.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, StatusCode, header};
use indicatif::ProgressBar;
use tokio::task::block_in_place;

use crate::cache::BLOCK_BYTES;
use crate::cli::get::folder::{Folder, Stamp};
use crate::cli::get::socket::{Rest, Socket};
use crate::origin::{ClientError, OriginRequest, S3Client};
use crate::s3::loan::{MAX_UNLENT_BYTES, Opening};
use crate::s3::{HeadersExt, Listed, Reply, Target, collect, parse_content_range, range_header, range_in};

const RANGES_AT_ONCE: usize = 8;
const MAX_STARTS: usize = 3;
const MAX_ERROR_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("it kept changing while it was being read")]
struct Changed;

pub struct Getter {
    pub client: S3Client,
    pub bucket: String,
    pub socket: Option<Socket>,
    pub folder: Folder,
    pub bar: ProgressBar,
}

impl Getter {
    /// Gives the size, or `None` if the file was up to date.
    pub async fn save(&self, listed: &Listed, name: &str) -> anyhow::Result<Option<u64>> {
        let stamp = Stamp::new(listed.modified, &listed.etag);
        let Some(draft) = block_in_place(|| self.folder.begin(name, listed.size, stamp))? else {
            self.bar.dec_length(listed.size);
            return Ok(None);
        };
        let (object, mut starts) = (Target::object(&self.bucket, &listed.key), 1);
        let Opening { size, etag, last_modified, .. } = loop {
            // A version after the one that was listed may be empty, and then has no range.
            let is_ranged = starts == 1 && listed.size > BLOCK_BYTES;
            match self.fetch(&object, listed.size > MAX_UNLENT_BYTES, is_ranged, &draft.file).await {
                Err(error) if error.is::<Changed>() && starts < MAX_STARTS => starts += 1,
                fetched => break fetched?,
            }
        };
        let modified = last_modified.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
        block_in_place(|| draft.publish(size, Stamp::new(modified.unwrap_or(listed.modified), &etag)))?;
        Ok(Some(size))
    }

    async fn fetch(&self, object: &Target, is_large: bool, is_ranged: bool, to: &File) -> anyhow::Result<Opening> {
        let mut lent = None;
        if let Some(socket) = self.socket.as_ref().filter(|_| is_large) {
            let request = socket.request(&self.client, object).await?;
            lent = block_in_place(|| socket.copy(&request, to, &self.bar))?;
        }
        let Rest { version, ranges } = match lent {
            Some(rest) => rest,
            None => self.begin(object, is_ranged, to).await?,
        };
        let gets = stream::iter(ranges.into_iter().flat_map(blocks));
        gets.map(Ok)
            .try_for_each_concurrent(RANGES_AT_ONCE, |range| self.get_range(object, &version, range, to))
            .await?;
        Ok(version)
    }

    async fn begin(&self, object: &Target, is_ranged: bool, to: &File) -> anyhow::Result<Rest> {
        let unranged = OriginRequest::new(Method::GET, object);
        let ranged = is_ranged.then(|| unranged.clone().with_header(header::RANGE, range_header(&(0..BLOCK_BYTES))));
        let mut reply = self.get(ranged.as_ref().unwrap_or(&unranged)).await?;
        // Only one reply is then sure to be of one version.
        if reply.status() == StatusCode::PARTIAL_CONTENT && !Opening::of(0, reply.headers()).has_strong_etag() {
            drop(reply);
            reply = self.get(&unranged).await?;
        }
        let version = Opening::of(0, reply.headers());
        let whole = reply.headers().text(header::CONTENT_RANGE).and_then(parse_content_range);
        ensure!(whole.as_ref().is_none_or(|(range, _)| range.start == 0), "the store sent another range");
        let written = self.write(reply, 0, to).await?;
        let size = whole.map_or(written, |(_, size)| size);
        Ok(Rest { version: Opening { size, ..version }, ranges: std::iter::once(written..size).collect() })
    }

    async fn get_range(&self, object: &Target, version: &Opening, range: Range<u64>, to: &File) -> anyhow::Result<()> {
        let request = OriginRequest::new(Method::GET, object).with_header(header::RANGE, range_header(&range));
        let reply = self.get(&request.with_header(header::IF_MATCH, &version.etag)).await?;
        // A store may ignore the condition.
        let size = reply.headers().text(header::CONTENT_RANGE).and_then(parse_content_range).map(|(_, size)| size);
        ensure!(version.matches(&Opening::of(size.unwrap_or(version.size), reply.headers())), Changed);
        ensure!(range_in(reply.status(), reply.headers()).as_ref() == Some(&range), "the store sent another range");
        ensure!(self.write(reply, range.start, to).await? == range.end, "the store's reply broke off");
        Ok(())
    }

    async fn get(&self, request: &OriginRequest) -> anyhow::Result<Reply> {
        let reply = self.client.origin.read(&self.client.signer, request).await?;
        match reply.status() {
            status if status.is_success() => Ok(reply),
            StatusCode::PRECONDITION_FAILED | StatusCode::RANGE_NOT_SATISFIABLE => bail!(Changed),
            _ => {
                let (head, body) = reply.into_parts();
                let document = collect(body, MAX_ERROR_BYTES).await.unwrap_or_default();
                bail!(ClientError::Refused(Box::new(http::Response::from_parts(head, document))))
            }
        }
    }

    /// Gives the offset after the last byte. The write is in place, so that none is left running after a failure.
    async fn write(&self, reply: Reply, mut offset: u64, to: &File) -> anyhow::Result<u64> {
        let mut body = reply.into_body();
        while let Some(piece) = body.try_next().await? {
            block_in_place(|| to.write_all_at(&piece, offset)).context("cannot write the file")?;
            offset += piece.len() as u64;
            self.bar.inc(piece.len() as u64);
        }
        Ok(offset)
    }
}

fn blocks(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(BLOCK_BYTES as usize).map(move |start| start..end.min(start.saturating_add(BLOCK_BYTES)))
}

//! The demo's second step: a checkpoint written straight to the far bucket, and one written through a stage.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::Method;

use super::bucket::Store;
use super::client::Client;
use crate::s3::{HeadersExt, Target, xml};
use crate::staging::flush::FlushProgress;

const CHECKPOINT_BYTES: usize = 32 << 20;

pub async fn compare(store: &Store, bucket: &str, direct: &Client<'_>, proxied: &Client<'_>) -> Result<()> {
    let mut data = vec![0; CHECKPOINT_BYTES];
    fastrand::Rng::with_seed(u64::MAX).fill(&mut data);
    let data = Bytes::from(data);
    let [plain, staged] = ["direct", "staged"].map(|name| Target::object(bucket, &format!("checkpoints/{name}.pt")));
    await_probe(proxied, &staged).await?;

    println!("\nWriting a checkpoint of {} MiB. The stage is a temporary folder.\n", CHECKPOINT_BYTES >> 20);
    println!("{:<26}{:>9}{:>13}", "write", "time", "rate");
    let mut etags = Vec::new();
    for (name, client, target) in [("direct", direct, &plain), ("staged, by nearside", proxied, &staged)] {
        let started = Instant::now();
        let reply = client.send(Method::PUT, target, data.clone()).await?;
        let seconds = started.elapsed().as_secs_f64();
        println!("{name:<26}{seconds:>7.3} s{:>8.0} MB/s", CHECKPOINT_BYTES as f64 / 1e6 / seconds);
        etags.push(reply.headers().text("etag").map(str::to_owned));
    }
    let was_staged = crate::telemetry::metrics::render().contains("\nnearside_staged_writes_total 1\n");
    ensure!(was_staged, "the checkpoint was not staged; the temporary folder may lack room");

    let started = Instant::now();
    flush(proxied, bucket).await?;
    println!("{:<26}{:>7.3} s   (a job need not wait for this)", "then flush", started.elapsed().as_secs_f64());
    let moved = store.object(&format!("{bucket}/{}", staged.key)).context("the checkpoint is not in the bucket")?;
    ensure!(moved.data == data, "the bucket holds other bytes than were written");
    ensure!(etags.iter().all(|etag| etag.as_ref() == Some(&moved.etag)), "the checkpoint's ETags differ");
    println!("\nAfter the flush the bucket holds the same bytes, with the same ETag.");
    Ok(())
}

/// A node probes the bucket once as it starts. Opening an upload waits for that, and so keeps it out of the times.
async fn await_probe(proxied: &Client<'_>, target: &Target) -> Result<()> {
    let created = proxied.send(Method::POST, &target.clone().with("uploads", ""), Bytes::new()).await?;
    let id = xml::text(created.body(), "UploadId").context("the upload has no id")?;
    proxied.send(Method::DELETE, &target.clone().with("uploadId", id), Bytes::new()).await.map(drop)
}

async fn flush(proxied: &Client<'_>, bucket: &str) -> Result<()> {
    let call = Target::object(bucket, "").with("x-nearside", "flush").with("prefix", "checkpoints/");
    let reply = proxied.send(Method::POST, &call, Bytes::new()).await?;
    let last: FlushProgress = serde_json::from_str(str::from_utf8(reply.body())?.lines().last().unwrap_or_default())?;
    ensure!(last.done && last.failures.is_empty(), "the flush failed: {}", last.failures.join("; "));
    Ok(())
}

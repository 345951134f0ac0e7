//! The steps of a hit, one at a time: `cargo bench --features microbench`.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::FutureExt;
use http::request::Parts;
use metrics_exporter_prometheus::PrometheusBuilder;
use nearside::internals::auth::keyring::Keyring;
use nearside::internals::auth::request::S3Request;
use nearside::internals::cache::block::{Block, Grain};
use nearside::internals::cache::eviction::Priority;
use nearside::internals::cache::index::Index;
use nearside::internals::cache::object::{ObjectId, ObjectInfo};
use nearside::internals::config::Config;
use nearside::internals::disk::trailer;
use nearside::internals::origin::Origins;
use nearside::internals::origin::request::{OriginRequest, SigningScope};
use nearside::internals::s3::sigv4::{Credentials, UNSIGNED_PAYLOAD};
use nearside::internals::s3::target::Target;
use nearside::internals::telemetry::metrics::{REQUEST_SECONDS, REQUESTS};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn signature(criterion: &mut Criterion) {
    let (runtime, state_dir) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let text = "origin = [{ endpoint = 'http://127.0.0.1:1', region = 'us-east-1' }]
                identity = [{ access_key = 'reader', secret_key = 'secret' }]";
    let mut config = Config::parse(text, Path::new("")).unwrap();
    config.state_dir = state_dir.path().to_owned();
    let keyring = runtime.block_on(async { Keyring::new(&config, &Origins::new(&config).await?) }).unwrap();
    let is_signed = |head: Parts| {
        let target = Target::parse(None, head.uri.path(), "").unwrap();
        matches!(S3Request::authenticate(&keyring, head, target).now_or_never(), Some(Ok(call)) if call.identity.is_some())
    };
    let credentials = Some(&Credentials::new("reader", "secret", None, None));
    let (host, path) = ("127.0.0.1:7373", "/data/train/000042.tar");
    let scope = SigningScope { scheme: "http", host, path, region: "us-east-1", service: "s3", credentials };
    let request = OriginRequest::new(http::Method::GET, &Target::default()).with_header("range", "bytes=0-8388607");
    let (head, ()) = scope.seal(&request, UNSIGNED_PAYLOAD).unwrap().into_parts();
    criterion.bench_function("SigV4 check", |bencher| {
        bencher.iter_batched(|| head.clone(), |head| assert!(is_signed(head)), BatchSize::SmallInput);
    });
}

fn index(criterion: &mut Criterion) {
    let (endpoint, info) = ("http://127.0.0.1:1".parse().unwrap(), ObjectInfo::undated("\"etag\"", 4096).unwrap());
    let block = |number: usize| {
        Block::at(ObjectId::new(&endpoint, &Target::object("data", &number.to_string())), &info, Grain::Block, 0)
    };
    for count in [1000, 1_000_000] {
        let (index, blocks) = (Index::new(1 << 50, 0), (0..count).map(block).collect::<Vec<_>>());
        blocks.iter().for_each(|block| _ = index.insert(*block, Priority::Wanted, 0));
        let mut blocks = blocks.iter().cycle();
        criterion.bench_function(&format!("index look-up among {count}"), |bencher| {
            bencher.iter(|| assert!(blocks.next().and_then(|block| index.touch(block)).is_some()));
        });
    }
}

fn checksum(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("CRC-32C");
    for kib in [4, 64] {
        let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(kib << 10).collect();
        group.throughput(Throughput::Bytes(data.len() as u64));
        group.bench_function(format!("{kib} KiB"), |bencher| bencher.iter(|| trailer::checksum(black_box(&data))));
    }
}

/// Adds to one counter and one histogram, as a hit does, and as it would through the `metrics` crate's recorder.
fn counting(criterion: &mut Criterion) {
    let (requests, waits) =
        (REQUESTS.with_label_values(&["GET", "200"]), REQUEST_SECONDS.with_label_values(&["GET", "hit"]));
    let count = || {
        requests.inc();
        waits.observe(black_box(Duration::from_micros(50)));
    };
    criterion.bench_function("counting in stripes", |bencher| bencher.iter_custom(|times| on_every_core(times, count)));

    let recorder = PrometheusBuilder::new().set_buckets(&[0.0001]).unwrap().build_recorder();
    let (requests, waits) =
        metrics::with_local_recorder(&recorder, || (metrics::counter!("a"), metrics::histogram!("b")));
    let count = || {
        requests.increment(1);
        waits.record(black_box(0.00005));
    };
    criterion.bench_function("counting in the recorder", |bencher| {
        bencher.iter_custom(|times| {
            // Frees the samples of the run before.
            recorder.handle().run_upkeep();
            on_every_core(times, count)
        });
    });
}

fn on_every_core(times: u64, work: impl Fn() + Sync) -> Duration {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| (0..times).for_each(|_| work()));
        }
    });
    began.elapsed()
}

criterion_group!(benches, signature, index, checksum, counting);
criterion_main!(benches);

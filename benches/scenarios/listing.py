"""What a job waits for at its start: the listing of its data set, and its first epoch."""

import io
import re
import statistics
import tarfile
import time
from collections.abc import Iterator
from functools import partial
from urllib.parse import quote

from benches.harness import Bench, Figures, Row, at_least
from benches.scenarios.training import SAMPLE_BYTES, job_seconds
from testbed import data, s3
from testbed.node import origin
from testbed.relay import Link
from testbed.s3 import Keys, send

_PER_ARCHIVE = 500


def _bucket_of(bench: Bench, count: int, size: int) -> str:
    """MinIO unpacks archives far faster than it takes single PUTs."""
    bucket = bench.minio.new_bucket()
    for first in range(0, count, _PER_ARCHIVE):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for number in range(first, min(count, first + _PER_ARCHIVE)):
                member = tarfile.TarInfo(f"train/n{number // 1300:08}/{number:09}.JPEG")
                member.size, member.mtime = size, int(time.time())
                tar.addfile(member, io.BytesIO(data.body(size, seed=number)))
        headers = {"x-amz-meta-snowball-auto-extract": "true"}
        send("PUT", f"{bench.minio.url}/{bucket}/archive.tar", bench.minio.root, headers, archive.getvalue()).ok()
    return bucket


def _count_plainly(url: str, keys: Keys, bucket: str) -> int:
    count, cursor = 0, ""
    while True:
        page = send("GET", f"{url}/{bucket}?{cursor}encoding-type=url&list-type=2&prefix=train%2F", keys).ok().body
        count += page.count(b"<Key>")
        if not (token := re.search(rb"<NextContinuationToken>([^<]+)", page)):
            return count
        cursor = f"continuation-token={quote(token[1], safe='')}&"


def _count_with_boto3(url: str, keys: Keys, bucket: str) -> int:
    pages = s3.client(url, keys).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix="train/")
    return sum(page["KeyCount"] for page in pages)


def repeated_listing(bench: Bench) -> Iterator[Row]:
    count = max(1, bench.options.many_objects // 10)
    bucket, link = _bucket_of(bench, count, 1), bench.link(Link(round_trip_s=0.03))
    node = bench.node(origin=[origin(bench.minio, link.url)], rule=[{"prefix": f"{bucket}/", "list_max_age": "1h"}])

    def one_round(url: str, with_boto3: bool) -> Figures:
        began = time.monotonic()
        listed = (_count_with_boto3 if with_boto3 else _count_plainly)(url, bench.minio.root, bucket)
        if listed != count:
            raise RuntimeError(f"{url} listed {listed} of {count} keys")
        return {"keys/s": count / (time.monotonic() - began)}

    one_round(node.url, with_boto3=False)
    # boto3 takes longer to parse a page than the page takes to come, so its row has no target.
    for with_boto3, suffix, target in ((False, "", at_least(10)), (True, ", boto3", None)):
        through, direct = (partial(one_round, server.url, with_boto3) for server in (node, link))
        medians = bench.medians({"nearside": through, "direct": direct})
        yield medians.row(f"repeated listing of {count:,} keys{suffix}", "keys/s", "direct", target)


def first_epoch(bench: Bench) -> Iterator[Row]:
    count = max(64, bench.options.many_objects // 500)
    bucket, link = _bucket_of(bench, count, SAMPLE_BYTES), bench.link(Link(round_trip_s=0.05))
    rule = {"prefix": f"{bucket}/", "max_age": "forever", "grant": "prefix", "list_max_age": "10m", "prefetch": True}

    def rate(url: str) -> float:
        return count / job_seconds("first-epoch", url, bench.minio.root, f"s3://{bucket}/train/", 2)

    def through_a_new_node() -> float:
        node = bench.node(origin=[origin(bench.minio, link.url)], rule=[rule])
        try:
            return rate(node.url)
        finally:
            node.kill()

    # The link alone decides the direct figure, so one round is enough.
    direct, median = rate(link.url), statistics.median(through_a_new_node() for _ in range(bench.options.rounds))
    yield Row(
        f"first epoch, {count:,} samples of 100 KB, 2 workers", "samples/s", median, "direct", direct, at_least(5)
    )

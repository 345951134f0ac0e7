"""What a training job waits for: a checkpoint to a far bucket, and the second epoch over small samples."""

import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial

from benches.harness import Bench, Figures, Row, at_least
from testbed import data, training
from testbed.data import MIB
from testbed.far import await_staging, staging_settings
from testbed.node import Node, origin
from testbed.relay import Link, Relay
from testbed.s3 import Keys, send
from testbed.stores import SeaweedFS
from testbed.tools import REPO, run

SAMPLES = 1024
SAMPLE_BYTES = 100_000


def job_seconds(work: str, endpoint: str, keys: Keys, url: str, number: int) -> float:
    command = [training.python(), str(REPO / "benches/training_job.py"), work, url, str(number)]
    seconds, growth = map(float, run(command, training.environment(endpoint, keys)).split()[-2:])
    print(f"  {work}: {seconds:.2f} s; the job's peak memory grew by {growth / MIB:.0f} MiB", file=sys.stderr)
    return seconds


def checkpoint(work: str, bench: Bench) -> Iterator[Row]:
    far, wanted = bench.start(SeaweedFS(bench.new_folder())), bench.options.checkpoint_bytes
    link = bench.start(Relay(bench.new_folder(), far.port, Link(round_trip_s=0.08, bytes_per_s_in_all=20e6)))

    def rate(server: Node | Relay, lister: Node | SeaweedFS, bucket: str) -> float:
        os.sync()  # Or the kernel writes the last round's gigabyte back during this one.
        seconds = job_seconds(work, server.url, far.root, f"s3://{bucket}/run", wanted)
        size = sum(entry["Size"] for entry in lister.s3.list_objects_v2(Bucket=bucket)["Contents"])
        if size < wanted:
            raise RuntimeError(f"the checkpoint has only {size} bytes")
        return size / seconds / 1e6

    def staged(on_disk: bool) -> float:
        bucket = far.new_bucket()
        stage = "disk" if on_disk else bench.minio.new_bucket()
        settings = staging_settings(far, link.url, bucket, bench.minio, stage, guard="none")
        node = bench.node(far, **settings)
        await_staging(node)
        try:
            return rate(node, node, bucket)
        finally:
            node.kill()  # Its moves would fill the link for the next minute.

    # The link alone decides this figure, so one round is enough.
    direct = rate(link, far, far.new_bucket())
    for stage, on_disk in (("disk stage, one copy", True), ("bucket stage", False)):
        median = statistics.median(staged(on_disk) for _ in range(bench.options.rounds))
        yield Row(f"{wanted // MIB} MiB {work} checkpoint, {stage}", "MB/s", median, "direct", direct, at_least(8))


def second_epoch(bench: Bench) -> Iterator[Row]:
    minio = bench.minio
    bucket = minio.new_bucket()
    for number in range(SAMPLES):
        send("PUT", f"{minio.url}/{bucket}/{number:06}", minio.root, body=data.body(SAMPLE_BYTES, seed=number)).ok()
    link = bench.link(Link(round_trip_s=0.02))
    rule = {"prefix": f"{bucket}/", "max_age": "forever", "grant": "prefix"}
    node = bench.node(origin=[origin(minio, link.url)], rule=[rule])

    def one_round(endpoint: str, workers: int) -> Figures:
        return {"samples/s": SAMPLES / job_seconds("epoch", endpoint, minio.root, f"s3://{bucket}/", workers)}

    for workers in (2, 8):
        through, direct = (partial(one_round, server.url, workers) for server in (node, link))
        medians = bench.medians({"nearside": through, "direct": direct})
        yield medians.row(f"second epoch, 100 KB samples, {workers} workers", "samples/s", "direct", at_least(5))

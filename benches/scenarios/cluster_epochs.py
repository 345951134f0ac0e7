"""How many requests a cluster's sharded, reshuffled epochs cost the origin, by the origin's own count."""

import itertools
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benches.harness import Bench, Row, at_most
from benches.scenarios.cluster import await_whole, start_cluster
from testbed import data, training
from testbed.node import Node
from testbed.s3 import send
from testbed.server import Server
from testbed.tools import REPO, run

SAMPLE_BYTES = 4096
MEASURE = "origin requests a sample"


def _restart(nodes: Sequence[Node]) -> None:
    for step in (Node.stop, Node.start, Node.settle):
        with ThreadPoolExecutor(len(nodes)) as threads:
            list(threads.map(step, nodes))
    await_whole(nodes)


def origin_requests(bench: Bench) -> Iterator[Row]:
    minio, bucket, epochs = bench.minio, bench.minio.new_bucket(), itertools.count()
    url, samples = f"s3://{bucket}/train/", bench.options.samples

    def upload(number: int) -> int:
        body = data.body(SAMPLE_BYTES, seed=number)
        send("PUT", f"{minio.url}/{bucket}/train/{number:06}", minio.root, body=body).ok()
        return zlib.crc32(body)

    with ThreadPoolExecutor(4) as threads:
        checksums = sum(threads.map(upload, range(samples)))

    def epoch(servers: Sequence[Server]) -> None:
        job = [training.python(), str(REPO / "benches/sharded_job.py"), url, str(next(epochs))]
        environment = training.environment(servers[0].url, minio.root)
        printed = run([*job, *(server.url for server in servers)], environment, timeout_s=1800)
        if int(printed.split()[-1]) != checksums:
            raise RuntimeError("an epoch read other bytes than were stored")

    def cost(work: str, *steps: Callable[[], object]) -> float:
        before, began = minio.requests(), time.monotonic()
        for step in steps:
            step()
        requests = minio.requests() - before
        print(f"  {work}: {requests:.0f} requests in {time.monotonic() - began:.0f} s", file=sys.stderr)
        return requests / samples

    direct = cost("direct", partial(epoch, [minio] * 3))

    def row(work: str, target: float, *steps: Callable[[], object]) -> Row:
        return Row(work, MEASURE, cost(work, *steps), "direct", direct, at_most(target))

    nodes = start_cluster(bench, 3, datasets=[url])
    yield row("3 nodes, first epoch", 1.05, partial(epoch, nodes), *(node.settle for node in nodes))
    yield row("3 nodes, second epoch", 0.01, partial(epoch, nodes))
    for node in nodes:
        node.stop()

    nodes = start_cluster(bench, 8, datasets=[url])
    warm = [str(nodes[0].binary), "warm", url, "--pin", "--admin", nodes[0].admin]
    yield row("8 nodes, `warm --pin` itself", 1.01, partial(run, warm, minio.root.environment()))
    yield row("8 nodes, an epoch after it", 0.01, partial(epoch, nodes))
    yield row("8 nodes, after all restart", 0.01, partial(_restart, nodes), partial(epoch, nodes))

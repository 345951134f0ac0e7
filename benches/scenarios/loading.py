"""The Python package and `nearside get`, warm, beside local files."""

import filecmp
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benches.harness import Bench, Figures, Row, at_least, at_most
from testbed import data, training
from testbed.data import MIB
from testbed.node import Node, origin
from testbed.relay import Link
from testbed.s3 import Keys, send
from testbed.server import Server
from testbed.tools import REPO, Command, run

SAMPLE_BYTES = 20_000
# Straight from a far origin, a longer epoch would take minutes.
MAX_FAR_SAMPLES = 1000


def environment(server: Server, keys: Keys) -> dict[str, str]:
    socket = server.config.get("socket") if isinstance(server, Node) else None
    return training.environment(server.url, keys) | {"NEARSIDE_SOCKET": str(socket or server.folder / "none")}


class Jobs:
    """Contenders that must all read the same bytes."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._check: float | None = None

    def __call__(self, work: str, server: Server, place: str | Path) -> Callable[[], Figures]:
        def one_round() -> Figures:
            command: Command = [training.python(), REPO / "benches/loading_job.py", work, place]
            figures: dict[str, float] = json.loads(run(command, environment(server, self._keys)).splitlines()[-1])
            if (check := figures.pop("check", None)) is not None:
                if self._check not in (None, check):
                    raise RuntimeError(f"{work} read other bytes from {place}")
                self._check = check
            return figures

        return one_round


def model(bench: Bench) -> Iterator[Row]:
    minio, folder, size = bench.minio, bench.new_folder(), bench.options.cold_bytes // 2
    bucket, local, job = minio.new_bucket(), folder / "model.safetensors", Jobs(minio.root)
    with local.open("wb") as file:
        file.truncate(size)
    job("save-model", minio, local)()
    minio.s3.upload_file(str(local), bucket, local.name)
    node, url = bench.node(socket=folder / "socket"), f"s3://{bucket}/{local.name}"
    job("model", node, url)()
    os.sync()

    medians = bench.medians({"nearside": job("model", node, url), "local file": job("model", node, local)})
    yield medians.row(f"load a {size // MIB} MiB model and touch every tensor", "seconds", "local file", at_most(1.5))
    shared = job("ranks", node, url)()["MiB"]
    yield Row("the same in 8 ranks, growth of their memory", "MiB", shared, "one copy", size / MIB, at_most(1.5))

    def copy(*command: str | Path) -> Figures:
        (folder / "copy").mkdir()
        began = time.monotonic()
        run([*command, folder / "copy"], environment(node, minio.root))
        seconds = time.monotonic() - began
        if not filecmp.cmp(local, folder / "copy" / local.name, shallow=False):
            raise RuntimeError(f"{command[0]} wrote other bytes")
        shutil.rmtree(folder / "copy")
        return {"seconds": seconds}

    medians = bench.medians({"nearside": lambda: copy(node.binary, "get", url), "cp": lambda: copy("cp", local)})
    yield medians.row("`nearside get` of that model", "seconds", "cp", at_most(1.5))


def samples(bench: Bench) -> Iterator[Row]:
    minio, folder, count = bench.minio, bench.new_folder(), bench.options.samples
    bucket, job = minio.new_bucket(), Jobs(minio.root)

    def put(number: int) -> None:
        body, part = data.body(SAMPLE_BYTES, seed=number), "first" if number < MAX_FAR_SAMPLES else "rest"
        (folder / f"{number:07}").write_bytes(body)
        send("PUT", f"{minio.url}/{bucket}/{part}/{number:07}", minio.root, body=body).ok()

    def warm(node: Node, one_round: Callable[[], Figures]) -> None:
        one_round()
        node.settle()
        os.sync()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(count)))
    url = f"s3://{bucket}/"
    node = bench.node(datasets=[url])
    warm(node, job("read-many", node, url))
    medians = bench.medians({"nearside": job("read-many", node, url), "boto3 via the node": job("boto3", node, url)})
    yield medians.row("`read_many`, 250 samples of 20 KB at a time", "samples/s", "boto3 via the node", at_least(15))

    peers = {"local files": job("files", node, folder), "S3MapDataset via the node": job("connector", node, url)}
    medians = bench.medians({"nearside": job("dataset", node, url), **peers})
    work = "an epoch of `nearside.torch.Dataset`"
    yield medians.row(work, "samples/s", "local files", at_least(0.8))
    yield medians.row(work, "samples/s", "S3MapDataset via the node")

    link, url, job = bench.link(Link(round_trip_s=0.03)), f"{url}first/", Jobs(minio.root)
    node = bench.node(origin=[origin(minio, link.url)])
    warm(node, job("read-many", node, url))
    medians = bench.medians({"nearside": job("dataset", node, url), "S3MapDataset direct": job("connector", link, url)})
    yield medians.row("the same under the default rule, 30 ms away", "samples/s", "S3MapDataset direct", at_least(10))

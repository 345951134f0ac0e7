"""What a cluster costs its origin, and how long a lost peer holds up a read."""

import os
import random
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benches.harness import Bench, Row, at_most
from testbed import data, s3
from testbed.data import MIB
from testbed.node import Node
from testbed.server import free_port, wait_until

_CACHE_MIB = 128
_SHARD_BYTES = 2 * MIB
_MODEL_BYTES = 128 * MIB
_READS_BETWEEN_STEPS = 40

Objects = Mapping[str, bytes]
"""By `bucket/key`."""


def start_cluster(bench: Bench, count: int, **settings: Any) -> list[Node]:
    secret = bench.new_folder() / "secret"
    secret.write_text(secrets.token_hex(32))
    peers = [f"127.0.0.1:{free_port()}" for _ in range(count)]
    nodes = [
        bench.node(
            cache={"size": f"{_CACHE_MIB}MiB"},
            cluster={"name": f"node-{number}", "listen": address, "peers": peers, "secret_file": secret},
            **settings,
        )
        for number, address in enumerate(peers)
    ]
    await_whole(nodes)
    return nodes


def await_whole(nodes: Sequence[Node]) -> None:
    def is_whole() -> bool:
        return all(node.metrics().total("nearside_peers", state="pooled") == len(nodes) - 1 for node in nodes)

    wait_until(is_whole, "the nodes to meet")


def _put(bench: Bench, count: int, size: int) -> Objects:
    bucket = bench.minio.new_bucket()
    bodies = {str(number): data.body(size, seed=number) for number in range(count)}
    for key, body in bodies.items():
        bench.minio.s3.put_object(Bucket=bucket, Key=key, Body=body)
    return {f"{bucket}/{key}": body for key, body in bodies.items()}


def _read(node: Node, objects: Objects, path: str) -> None:
    if s3.send("GET", f"{node.url}/{path}", node.keys).ok().body != objects[path]:
        raise RuntimeError(f"wrong bytes for {path}")


def _one_pass(bench: Bench, nodes: Sequence[Node], objects: Objects) -> float:
    """Every node reads everything in an order of its own. Gives the MiB that the origin sent."""

    def read_all(node: Node) -> None:
        for path in random.sample(list(objects), len(objects)):
            _read(node, objects, path)

    before = bench.minio.sent_bytes()
    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(read_all, nodes))
    return (bench.minio.sent_bytes() - before) / MIB


def _longest_read(readers: Sequence[Node], objects: Objects, steps: Sequence[Callable[[], object]]) -> float:
    """Takes the steps while reads go on without a pause. A read that fails is an error."""
    seconds: list[float] = []
    is_over = threading.Event()

    def keep_reading(node: Node) -> None:
        while not is_over.is_set():
            began = time.monotonic()
            _read(node, objects, random.choice(list(objects)))
            seconds.append(time.monotonic() - began)

    with ThreadPoolExecutor(2 * len(readers)) as threads:
        loops = [threads.submit(keep_reading, node) for node in [*readers, *readers]]

        def await_reads() -> None:
            enough = len(seconds) + _READS_BETWEEN_STEPS
            wait_until(lambda: len(seconds) >= enough or any(loop.done() for loop in loops), "more reads")

        try:
            for step in steps:
                await_reads()
                step()
            await_reads()
        finally:
            is_over.set()
        for loop in loops:
            loop.result()
    return max(seconds)


def three_nodes(bench: Bench) -> Iterator[Row]:
    nodes, size = start_cluster(bench, 3), 2 * _CACHE_MIB
    objects = _put(bench, size * MIB // _SHARD_BYTES, _SHARD_BYTES)
    first, second = (_one_pass(bench, nodes, objects) for _ in range(2))
    work = "3 nodes read twice one cache"
    yield Row(f"{work}, two passes", "MiB from the origin", first + second, "the data set", size, at_most(1.1))
    yield Row(f"{work}, second pass", "MiB from the origin", second, "the data set", size, at_most(0.01))

    whole, (lost, *others) = partial(await_whole, nodes), nodes
    freeze, thaw = (partial(os.kill, lost.pid, sent) for sent in (signal.SIGSTOP, signal.SIGCONT))
    troubles: list[tuple[str, list[Node], list[Callable[[], object]]]] = [
        ("a peer frozen", others, [freeze, thaw, whole]),
        ("a peer killed", others, [lost.kill, lost.start, whole]),
    ]
    for number, node in enumerate(nodes):
        rest = [other for other in nodes if other is not node]
        troubles.append((f"node {number} restarted", rest, [node.stop, node.start, whole]))
    for trouble, readers, steps in troubles:
        yield Row(trouble, "longest read, s", _longest_read(readers, objects, steps), "the bound", 2, at_most(1))


def eight_nodes(bench: Bench) -> Iterator[Row]:
    sent = _one_pass(bench, start_cluster(bench, 8), _put(bench, 1, _MODEL_BYTES))
    yield Row("8 nodes read one cold object", "MiB from the origin", sent, "its size", _MODEL_BYTES / MIB, at_most(1.1))

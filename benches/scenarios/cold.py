"""Reads that the cache has never seen, beside the same reads straight from the origin, and beside nginx."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benches.dataset import Dataset, any_key
from benches.files import delete, files_in
from benches.harness import Bench, Figures, Row, at_least, at_most
from benches.load import Get, read_once
from testbed.data import MIB
from testbed.nginx import Nginx
from testbed.node import Node, origin
from testbed.relay import Link
from testbed.server import Server

_FAR = Link(round_trip_s=0.08, bytes_per_s_per_connection=20e6)


def _with_empty_cache(node: Node, read: Callable[[Node], Figures]) -> Figures:
    os.sync()
    try:
        return read(node)
    finally:
        node.kill()
        delete(node.folder / "cache")
        node.start()
        node.settle()


def far_object(bench: Bench) -> Iterator[Row]:
    """The link alone sets the direct rate, so a direct read is cut off after the length of a round."""
    size, link = bench.options.cold_bytes, bench.link(_FAR)
    dataset = Dataset(bench, objects=1, size=size, range_size=8 * MIB)
    node = bench.node(origin=[origin(bench.minio, link.url)], cache={"size": f"{4 * size // MIB}MiB"})

    def medians_of(work: str, gets: Sequence[Get], target: float | None) -> Row:
        read = partial(read_once, gets=gets, keys=dataset.keys, connections=1)
        direct = partial(read, link, stop_after_s=bench.options.seconds)
        medians = bench.medians({"nearside": partial(_with_empty_cache, node, read), "direct": direct})
        return medians.row(work, "GB/s", "direct", at_least(target) if target else None)

    where = "origin 80 ms away, 20 MB/s a connection"
    yield medians_of(f"one cold {size // MIB} MiB GET, {where}", [Get(dataset.gets[0].path, size)], 10)
    yield medians_of(f"the same in 8 MiB ranges, one at a time, {where}", dataset.gets, None)


def near_objects(bench: Bench) -> Iterator[Row]:
    dataset = Dataset(bench, objects=max(1, bench.options.cold_bytes // (64 * MIB)), size=64 * MIB, range_size=8 * MIB)
    node = bench.node(cache={"size": f"{4 * dataset.bytes // MIB}MiB"})
    read = partial(read_once, gets=dataset.shuffled(), keys=dataset.keys, connections=8)
    medians = bench.medians({"nearside": partial(_with_empty_cache, node, read), "direct": partial(read, bench.minio)})
    dataset.check(node)
    work = "cold 8 MiB ranges, no limit on the link"
    yield medians.row(work, "GB/s", "direct", at_least(0.7))
    yield medians.row(work, "CPU s/GB", "direct")


def beside_nginx(bench: Bench) -> Iterator[Row]:
    """What filling the cache costs each server, with what it does after a reply's last byte."""
    store, objects = any_key(bench), max(1, bench.options.cold_bytes // (64 * MIB))
    dataset = Dataset(bench, objects, 64 * MIB, range_size=8 * MIB, store=store, are_alike=True)
    node = bench.node(store, rule=dataset.trusted, cache={"size": f"{4 * dataset.bytes // MIB}MiB"})
    servers: dict[str, Server] = {
        "nearside": node,
        "nginx": bench.start(Nginx(bench.new_folder(), store.port)),
        "nginx, large buffers": bench.start(Nginx(bench.new_folder(), store.port, large_buffers=True)),
    }
    load = dataset.load(connections=8)

    def fill(server: Server) -> Figures:
        try:
            node.settle()
            cpu_before = server.cpu_seconds()
            figures = load.once(server)
            node.settle()
            cpu_s = server.cpu_seconds() - cpu_before
            if (kept := sum(file.stat().st_size for file in files_in(server.folder / "cache"))) < dataset.bytes:
                raise RuntimeError(f"{type(server).__name__} cached only {kept} of {dataset.bytes} bytes")
        finally:
            # At once, or the kernel would write this cache back during the next server's round.
            server.stop()
            delete(server.folder / "cache")
            server.start()
        each = {"CPU s/GB": cpu_s / figures["GB"], "CPU µs/request": cpu_s * 1e6 / len(dataset.gets)}
        return {"GB/s": figures["GB/s"], **each}

    os.sync()
    medians = bench.medians({name: partial(fill, server) for name, server in servers.items()})
    dataset.check(node)
    work = "cold 8 MiB ranges, filling the cache"
    for peer, target in (("nginx", at_most(1)), ("nginx, large buffers", None)):
        yield from medians.rate(work, "GB/s", peer)
        yield medians.row(work, "CPU s/GB", peer, target)

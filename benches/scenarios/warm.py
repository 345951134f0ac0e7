"""Hits from the page cache: beside nginx, and beside a far origin."""

import dataclasses
import json
import random
import secrets
import sys
from collections.abc import Iterator
from functools import partial

from benches.dataset import Dataset, any_key, shards
from benches.harness import Bench, Medians, Row, at_least, at_most
from benches.load import Load
from benches.peers import AnyKey
from testbed.data import KIB, MIB
from testbed.nginx import Nginx
from testbed.node import Node, origin
from testbed.relay import Link
from testbed.s3 import Keys
from testbed.tools import run

_NEARBY = Link(round_trip_s=0.02)
# About as long as one from Amazon's STS.
_TOKEN_CHARACTERS = 800
_PRINT_KEYS = """
import json, botocore.session
keys = botocore.session.Session().get_credentials()
print(json.dumps([keys.access_key, keys.secret_key, keys.token]))
"""


def _warm_pair(bench: Bench, store: AnyKey, *datasets: Dataset) -> tuple[Node, Nginx]:
    node = bench.node(store, rule=[rule for dataset in datasets for rule in dataset.trusted])
    # A tiny reply leaves nginx sooner in one write than as a head and a sendfile.
    nginx = bench.start(Nginx(bench.new_folder(), store.port, sendfile=datasets[0].gets[0].size > 4 * KIB))
    for dataset in datasets:
        dataset.warm(node, nginx)
    return node, nginx


def _beside_nginx(bench: Bench, store: AnyKey, dataset: Dataset, connections: int) -> Medians:
    (node, nginx), load = _warm_pair(bench, store, dataset), dataset.load(connections)
    with dataset.staying_cached():
        return bench.medians({"nearside": partial(load.round, node), "nginx": partial(load.round, nginx)})


def large_ranges(bench: Bench) -> Iterator[Row]:
    store, work = any_key(bench), "warm 8 MiB ranges"
    medians = _beside_nginx(bench, store, shards(bench, store), connections=8)
    yield from medians.rate(work, "GB/s", "nginx", at_least(1.2))
    yield medians.row(work, "CPU s/GB", "nginx", at_most(0.7))


def whole_objects(kib: int, target: float, bench: Bench) -> Iterator[Row]:
    store = any_key(bench)
    medians = _beside_nginx(bench, store, Dataset(bench, 300, kib * KIB, store=store), connections=64)
    yield from medians.rate(f"warm {kib} KiB objects", "requests/s", "nginx", at_least(target))


def _keys_from_exec(node: Node, store: AnyKey) -> Keys:
    """What a job with temporary keys signs with under `nearside exec`. The node keeps them after the job's end."""
    own = dataclasses.replace(Keys.random(), token=secrets.token_hex(_TOKEN_CHARACTERS // 2))
    job = [sys.executable, "-c", _PRINT_KEYS]
    command = [str(node.binary), "exec", f"--endpoint={node.url}", f"--origin={store.url}", "--", *job]
    return Keys(*json.loads(run(command, own.environment())))


def small_variants(bench: Bench) -> Iterator[Row]:
    """Other small hits, each beside nginx and beside the node's best case, which is a GET of 4 KiB with fixed keys."""
    store, rng = any_key(bench), random.Random(0)
    objects = Dataset(bench, 300, 4 * KIB, store=store)
    # Within a few slices of each block, so that no whole block is fetched.
    slices = [block * 8 * MIB + number * 2 * MIB for block in range(8) for number in range(4)]
    starts = [start + page * 4 * KIB for start in slices for page in rng.sample(range(64), 10)]
    ranges = Dataset(bench, 1, 64 * MIB, range_size=4 * KIB, starts=starts, store=store)
    node, nginx = _warm_pair(bench, store, objects, ranges)

    load = partial(Load, connections=64, seconds=bench.options.seconds)
    heads = [dataclasses.replace(get, method="HEAD") for get in objects.shuffled()]
    with_exec = load(bench.new_folder(), objects.shuffled(), _keys_from_exec(node, store))
    with_exec.once(node)
    variants = {
        "warm 4 KiB objects, keys from exec": (with_exec, at_least(1.3)),
        "warm HEADs": (load(bench.new_folder(), heads, objects.keys), None),
        "warm 4 KiB ranges of a large object": (ranges.load(64), None),
    }
    best = "a plain 4 KiB hit"
    contenders = {best: partial(objects.load(64).round, node)}
    for work, (requests, _) in variants.items():
        contenders[f"nearside, {work}"] = partial(requests.round, node)
        contenders[f"nginx, {work}"] = partial(requests.round, nginx)
    with objects.staying_cached():
        rounds = bench.medians(contenders).rounds
    for work, (_, target) in variants.items():
        medians = Medians({name: rounds[f"{name}, {work}"] for name in ("nearside", "nginx")} | {best: rounds[best]})
        yield from medians.rate(work, "requests/s", "nginx", target)
        yield from medians.rate(work, "requests/s", best, at_least(0.9))


def revalidated_ranges(bench: Bench) -> Iterator[Row]:
    """No request has If-Match, so each costs a HEAD."""
    dataset = shards(bench)
    origins = [origin(bench.minio, bench.link(_NEARBY).url)]
    default, trusting = bench.node(origin=origins), bench.node(origin=origins, rule=dataset.trusted)
    dataset.warm(default, trusting)
    load = dataset.load(connections=64)
    medians = bench.medians({"nearside": partial(load.round, default), "with max_age": partial(load.round, trusting)})
    yield medians.row("warm 8 MiB ranges, default rule, origin 20 ms away", "GB/s", "with max_age", at_least(0.9))


def tail_latency(bench: Bench) -> Iterator[Row]:
    dataset, link = Dataset(bench, objects=100, size=100 * KIB), bench.link(_NEARBY)
    origins = [origin(bench.minio, link.url)]
    trusting, default = bench.node(origin=origins, rule=dataset.trusted), bench.node(origin=origins)
    dataset.warm(trusting, default)
    # With many more readers, the direct ones would queue for the CPU that MinIO and the link need.
    load = dataset.load(connections=16)
    servers = {"nearside": trusting, "direct": link, "defaults": default}
    medians = bench.medians({name: partial(load.round, server) for name, server in servers.items()})
    work = "warm 100 KiB objects, origin 20 ms away"
    yield medians.row(work, "p99 ms", "direct", at_most(1 / 8))
    yield medians.row(f"{work}, default rule", "p99 ms", "direct", ours="defaults")

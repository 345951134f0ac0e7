"""Hits that come from another node, beside that node's own hits."""

import secrets
from collections.abc import Iterator
from functools import partial

from benches.dataset import Dataset, any_key, shards
from benches.harness import Bench, Medians, Row, at_least
from benches.peers import AnyKey
from testbed.data import KIB
from testbed.node import Node
from testbed.server import free_port, wait_until

_CLEAR = "nearside, in the clear"


def large_ranges(bench: Bench) -> Iterator[Row]:
    store, work = any_key(bench), "warm 8 MiB ranges from a peer"
    medians = _medians(bench, store, shards(bench, store), connections=8)
    yield from medians.rate(f"{work}, encrypted", "GB/s", "local hits", at_least(0.5))
    yield from medians.rate(f"{work}, in the clear", "GB/s", "local hits", at_least(0.7), ours=_CLEAR)


def whole_objects(bench: Bench) -> Iterator[Row]:
    store, work = any_key(bench), "warm 100 KiB objects from a peer"
    medians = _medians(bench, store, Dataset(bench, 300, 100 * KIB, store=store), connections=64)
    yield from medians.rate(f"{work}, encrypted", "requests/s", "local hits", at_least(0.5))
    yield from medians.rate(f"{work}, in the clear", "requests/s", "local hits", at_least(0.5), ours=_CLEAR)


def _pair(bench: Bench, store: AnyKey, dataset: Dataset, *, encrypt: bool) -> tuple[Node, Node]:
    """The asking node has no disk, so it owns no block and keeps no copy."""
    secret = bench.new_folder() / "secret"
    secret.write_text(secrets.token_hex(32))
    peers = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    owner_table, asker_table = (
        {"name": f"node-{number}", "listen": address, "peers": peers, "secret_file": secret, "encrypt": encrypt}
        for number, address in enumerate(peers)
    )
    owner = bench.node(store, rule=dataset.trusted, cluster=owner_table)
    asker = bench.node(store, rule=dataset.trusted, cluster=asker_table, cache={"dirs": []})
    wait_until(lambda: asker.metrics().total("nearside_peers", state="pooled"), "the nodes to meet")
    dataset.warm(owner)
    dataset.check(asker)
    return owner, asker


def _medians(bench: Bench, store: AnyKey, dataset: Dataset, connections: int) -> Medians:
    owner, asker = _pair(bench, store, dataset, encrypt=True)
    clear_owner, clear_asker = _pair(bench, store, dataset, encrypt=False)
    load = dataset.load(connections)

    def reads_from_elsewhere() -> float:
        scrapes = [partial(node.metrics().total, "nearside_reads_total") for node in (asker, clear_asker)]
        return sum(reads() - reads(source="peer") for reads in scrapes)

    before = reads_from_elsewhere()
    with dataset.staying_cached():
        medians = bench.medians(
            {
                "nearside": partial(load.round, asker, [owner]),
                _CLEAR: partial(load.round, clear_asker, [clear_owner]),
                "local hits": partial(load.round, owner),
            }
        )
    if others := reads_from_elsewhere() - before:
        raise RuntimeError(f"{others:.0f} reads did not come from the peer")
    return medians

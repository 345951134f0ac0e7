"""Sets of many small objects, read in shuffled order. The nodes have the default `cache.memory`."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from benches import files
from benches.dataset import Dataset, any_key
from benches.harness import Bench, Figures, Medians, Row, at_least, at_most
from benches.load import Load
from benches.peers import AnyKey
from testbed.data import KIB, MIB
from testbed.nginx import Nginx
from testbed.node import Node
from testbed.server import Server


def _alike(bench: Bench, store: AnyKey, share: int, size: int) -> Dataset:
    """One in `share` of `--objects`."""
    return Dataset(bench, max(1, bench.options.many_objects // share), size, store=store, are_alike=True)


def _roomy_node(bench: Bench, store: AnyKey, dataset: Dataset) -> Node:
    size = 2 * dataset.bytes + len(dataset.gets) * 16 * KIB
    return bench.node(store, rule=dataset.trusted, cache={"size": f"{256 + size // MIB}MiB"})


def _round_from_memory(load: Load, server: Server) -> Figures:
    """A round that read from the disk is run again, after the cache's files have been read."""
    for _ in range(3):
        before = server.io_bytes("read_bytes")
        figures = load.round(server)
        if (read := server.io_bytes("read_bytes") - before) < figures["GB"] * 1e9 / 100:
            return figures
        print(f"  {type(server).__name__} read {read / MIB:.0f} MiB from the disk, so once more", file=sys.stderr)
        files.load_pages(server.folder / "cache")
    raise RuntimeError(f"the files of {type(server).__name__} do not stay in the page cache; try fewer --objects")


def shuffled_objects(bench: Bench) -> Iterator[Row]:
    """Both caches may not fit in memory at once, so one server has all its rounds before the other is filled."""
    store = any_key(bench)
    dataset = _alike(bench, store, 10, 100 * KIB)
    count, first_epoch, later_epochs = len(dataset.gets), dataset.load(64), dataset.load(64, seed=1)

    def rounds_of(name: str, server: Server) -> Sequence[Figures]:
        dataset.fill(server, first_epoch)
        with dataset.staying_cached():
            medians = bench.medians({name: partial(_round_from_memory, later_epochs, server)})
        server.stop()
        files.delete(server.folder / "cache")
        return medians.rounds[name]

    ours = rounds_of("nearside", _roomy_node(bench, store, dataset))
    theirs = rounds_of("nginx", bench.start(Nginx(bench.new_folder(), store.port, objects=count)))
    medians = Medians({"nearside": ours, "nginx": theirs})
    yield from medians.rate(f"{count:,} objects of 100 KiB, shuffled", "requests/s", "nginx", at_least(1.5))


def small_objects(bench: Bench) -> Iterator[Row]:
    store = any_key(bench)

    def filled(dataset: Dataset) -> tuple[Node, Load]:
        node, load = _roomy_node(bench, store, dataset), dataset.load(64)
        dataset.fill(node, load)
        return node, load

    whole, tenth = _alike(bench, store, 1, 4 * KIB), _alike(bench, store, 10, 4 * KIB)
    (many, many_load), (few, few_load), beside = filled(whole), filled(tenth), f"{len(tenth.gets):,}"
    files.load_pages(many.folder / "cache")
    with whole.staying_cached():
        medians = bench.medians(
            {
                "nearside": partial(_round_from_memory, many_load, many),
                beside: partial(_round_from_memory, few_load, few),
            }
        )
    print(f"  peak RSS: {many.peak_rss_bytes() / MIB:.0f} MiB", file=sys.stderr)
    yield from medians.rate(f"{len(whole.gets):,} cached 4 KiB objects", "requests/s", beside, at_least(0.9))


def disk_space(bench: Bench) -> Iterator[Row]:
    """All that the cache's folder takes, as `du` counts it."""
    store, size = any_key(bench), 5000
    dataset = _alike(bench, store, 20, size)
    node, count = _roomy_node(bench, store, dataset), len(dataset.gets)
    dataset.fill(node, dataset.load(64))
    taken = sum(path.stat().st_blocks * 512 for path in (node.folder / "cache").rglob("*"))
    yield Row(f"{count:,} objects of 5 KB", "bytes of disk each", taken / count, "their size", size, at_most(1.2))

"""Warm reads beside other programs that can cache a bucket. These need a real store, so the origin is MinIO."""

from collections.abc import Iterator
from functools import partial

from benches.dataset import Dataset, shards
from benches.harness import Bench, Row
from benches.load import Load
from benches.peers import Rclone, RemoteMount, Varnish
from testbed.data import KIB
from testbed.server import Server


def _works(bench: Bench) -> Iterator[tuple[str, str, Dataset, int]]:
    """Each work's name, its rate's measure, its objects and its connections."""
    for kib in (4, 100):
        yield f"warm {kib} KiB objects", "requests/s", Dataset(bench, objects=300, size=kib * KIB), 64
    yield "warm 8 MiB ranges", "GB/s", shards(bench), 8


def seaweedfs(bench: Bench) -> Iterator[Row]:
    mount, name = bench.start(RemoteMount(bench.new_folder(), bench.minio)), "SeaweedFS"
    for work, measure, dataset, connections in _works(bench):
        node, load = bench.node(rule=dataset.trusted), dataset.load(connections)
        mount.mount(dataset.bucket)
        dataset.check(mount)
        dataset.warm(node)
        with dataset.staying_cached():
            medians = bench.medians({"nearside": partial(load.round, node), name: partial(load.round, mount)})
        node.stop()
        yield from medians.rate(work, measure, name)


def general_caches(bench: Bench) -> Iterator[Row]:
    """Varnish and rclone, and a node under the default rule, for which each read costs a HEAD."""
    minio = bench.minio
    for work, measure, dataset, connections in _works(bench):
        minio.let_anyone_read(dataset.bucket)
        servers: dict[str, Server] = {
            "nearside": bench.node(rule=dataset.trusted),
            "Varnish": bench.start(Varnish(bench.new_folder(), minio)),
            "rclone": bench.start(Rclone(bench.new_folder(), minio)),
            "defaults": bench.node(),
        }
        dataset.warm(*servers.values())
        loads = dict.fromkeys(servers, dataset.load(connections))
        # rclone sends the range that was asked for, but with the status of a whole object.
        loads["rclone"] = Load(
            bench.new_folder(), dataset.shuffled(), dataset.keys, connections, bench.options.seconds, range_status=200
        )
        with dataset.staying_cached():
            medians = bench.medians({name: partial(loads[name].round, server) for name, server in servers.items()})
        for server in servers.values():
            server.stop()
        for peer in ("Varnish", "rclone"):
            yield from medians.rate(work, measure, peer)
        yield from medians.rate(f"{work}, default rule", measure, "Varnish", ours="defaults")

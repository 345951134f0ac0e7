"""Nodes that form a cluster, and one that stages on its disks under `exclusive`."""

import json

from support import cluster_tables

from testbed.far import await_staging
from testbed.node import Node
from testbed.s3 import send
from testbed.server import wait_until

POINTER_BYTES = 613


def status(node):
    return json.loads(send("GET", f"http://{node.admin}/status").ok().body)


def switch(node, name, value):
    send("POST", f"http://{node.admin}/testing/{name}?value={value}").ok()


def await_peers(nodes):
    def have_met(node):
        peers = status(node)["peers"]
        return peers["down"] == 0 and peers["pooled"] == sum(other.binary == node.binary for other in nodes) - 1

    wait_until(lambda: all(map(have_met, nodes)), "the nodes of each release to pool")


def exclusive_cluster(start, folder, store, bucket, **settings):
    """Three nodes that stage the bucket's writes, with the default number of copies."""
    rule = {"prefix": f"{bucket}/", "stage": "disk", "stage_min_size": "64KiB", "exclusive": True}
    nodes = [start(Node, store, rule=[rule], cluster=table, **settings) for table in cluster_tables(folder, 3)]
    await_peers(nodes)
    for node in nodes:
        await_staging(node)
    return nodes


def await_moves(nodes):
    def is_idle(node):
        staging = status(node)["staging"]
        return staging["pending_writes"] == staging["standby_writes"] == 0

    wait_until(lambda: all(map(is_idle, nodes)), "the moves to end")


def listing(server, bucket):
    """The size and ETag of each key. A probe's object is left out, as it comes and goes."""
    entries = server.s3.list_objects_v2(Bucket=bucket).get("Contents", [])
    return {it["Key"]: (it["Size"], it["ETag"]) for it in entries if ".nearside-probe-" not in it["Key"]}


def pending_keys(store, bucket):
    return {key for key, (size, _) in listing(store, bucket).items() if size == POINTER_BYTES}

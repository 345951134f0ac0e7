"""The index of ten million objects: its size, how long it takes to load, and how long it holds up a request.

A node with few objects takes the same load, and so shows the waits that are the machine's own.
"""

import os
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benches.dataset import any_key, path_of, trusted
from benches.harness import Bench, Figures, Medians, Row, at_most
from benches.load import CLIENT, Get, Load
from benches.peers import AnyKey
from testbed import data
from testbed.data import KIB, MIB
from testbed.node import Node
from testbed.s3 import send
from testbed.server import wait_until
from testbed.tools import run

_BUCKET, _BODY = "samples", data.body(64, seed=0)
# Each miss displaces dozens of the small objects, so that a round reclaims whole segments.
_NEW_BUCKET, _NEW_BYTES = "fresh", 16 * KIB
_MISSES_PER_S = 15_000
_FEW = 20_000
# With more, requests would wait for each other and for a core.
_CONNECTIONS = 2
_SMALLEST_CACHE = 128 * MIB
_WAIT, _FIRST_REPLY, _INDEXED, _RSS = "longest wait, ms", "s to the first reply", "s until all is indexed", "RSS"


def _multiplied(bench: Bench, store: AnyKey, count: int) -> Node:
    """A node that has cached one object, and is stopped with `count` of them."""
    began, cache = time.monotonic(), {"size": f"{1024 + count * 2 * KIB // MIB}MiB"}
    node = bench.node(store, rule=[trusted(_BUCKET), trusted(_NEW_BUCKET)], cache=cache)
    path = path_of(_BUCKET, 0)
    node.settle()
    send("GET", node.url + path, node.keys).ok()

    def lines() -> int:
        return sum(file.read_bytes().count(path[1:].encode()) for file in node.folder.glob("cache/segments/*.index"))

    wait_until(lambda: lines() >= 2, "an object's block and record to be in a segment", timeout_s=15)
    node.stop()
    run([CLIENT, "multiply", node.folder / "cache", f"127.0.0.1:{store.port}", path[1:], str(count)])
    os.sync()
    print(f"  wrote {count:,} objects in {time.monotonic() - began:.0f} s", file=sys.stderr)
    return node


def _read(node: Node, number: int) -> str | None:
    """Gives the reply's source."""
    reply = send("GET", node.url + path_of(_BUCKET, number), node.keys).ok()
    if reply.body != _BODY:
        raise RuntimeError(f"object {number} has the wrong bytes")
    return reply.source


def _await_index(node: Node) -> None:
    def is_loaded() -> bool:
        time.sleep(0.08)  # A scrape takes CPU from what is measured.
        return not node.metrics().total("nearside_cache_scanning")

    wait_until(is_loaded, "the index to load", timeout_s=300)


def _restart(node: Node, numbers: Sequence[int], load: Load, least_s: float) -> Figures:
    """Starts the node after a kill, and reads from its first reply until all is indexed, or for `least_s`."""
    node.kill()
    began = time.monotonic()
    node.start()
    _read(node, random.choice(numbers))
    figures = {_FIRST_REPLY: time.monotonic() - began}

    def wait() -> None:
        end = time.monotonic() + least_s
        _await_index(node)
        figures[_INDEXED] = time.monotonic() - began
        time.sleep(max(0, end - time.monotonic()))

    longest = load.during(node, wait)[_WAIT]
    return figures | {_WAIT: longest, _RSS: node.rss_bytes()}


def _check_copies(node: Node, numbers: Sequence[int]) -> None:
    """These have never been read, so only the written segments can make them hits."""
    if others := [source for number in numbers if (source := _read(node, number)) != "hit"]:
        raise RuntimeError(f"{len(others)} of {len(numbers)} copies were not hits, but {set(others)}")
    if node.metrics().total("nearside_cache_damaged_blocks_total"):
        raise RuntimeError("the node found copies damaged")


def _restart_full(node: Node) -> None:
    used = int(node.metrics().total("nearside_cache_used_bytes"))
    node.config["cache"]["size"] = f"{max(used, _SMALLEST_CACHE) // MIB + 1}MiB"
    node.kill()
    node.start()
    _await_index(node)


def _segments(node: Node) -> set[Path]:
    return set(node.folder.glob("cache/segments/*.data"))


def _waits(work: str, medians: Medians, beside: str) -> Iterator[Row]:
    noise = medians.row(work, _WAIT, beside)
    yield Row(work, _WAIT, noise.nearside, "the limit", 10, at_most(1))
    yield noise
    ours, theirs = (max(figures[_WAIT] for figures in medians.rounds[name]) for name in ("nearside", beside))
    yield Row(work, "longest wait of all rounds, ms", ours, beside, theirs)


def ten_million(bench: Bench) -> Iterator[Row]:
    store, seconds = any_key(bench), bench.options.seconds
    store.put_under_every_key(_BUCKET, _BODY)
    store.put_under_every_key(_NEW_BUCKET, data.body(_NEW_BYTES, seed=0))
    count = 10 * bench.options.many_objects
    few_count = min(_FEW, count // 10)
    few, many = _multiplied(bench, store, few_count), _multiplied(bench, store, count)
    work, beside = f"{count:,} objects", f"{few_count:,}"

    chosen = random.sample(range(count), few_count + min(200, few_count))
    numbers, unread = {few: random.sample(range(few_count), few_count), many: chosen[:few_count]}, chosen[few_count:]
    hits = {node: [Get(path_of(_BUCKET, number), len(_BODY)) for number in numbers[node]] for node in numbers}

    def load_of(gets: Sequence[Get]) -> Load:
        return Load(bench.new_folder(), gets, store.root, _CONNECTIONS, seconds)

    restarts = bench.medians(
        {
            "nearside": partial(_restart, many, numbers[many], load_of(hits[many]), seconds),
            beside: partial(_restart, few, numbers[few], load_of(hits[few]), seconds),
        }
    )
    _check_copies(many, unread)

    def median(name: str, measure: str) -> float:
        return statistics.median(figures[measure] for figures in restarts.rounds[name])

    each = (median("nearside", _RSS) - median(beside, _RSS)) / (count - few_count)
    yield Row(work, "bytes of index each", each, "the limit", 64, at_most(1))
    yield Row(f"{work}, after a kill", _FIRST_REPLY, median("nearside", _FIRST_REPLY), "the limit", 2, at_most(1))
    yield restarts.row(f"{work}, after a kill", _INDEXED, beside)
    yield from _waits(f"{work}, while the index loads", restarts, beside)

    def with_misses(node: Node) -> Load:
        gets: list[Get] = []
        for number in range(_MISSES_PER_S * seconds * (bench.options.rounds + 1)):
            gets += hits[node][number % few_count], Get(path_of(_NEW_BUCKET, number), _NEW_BYTES)
        return load_of(gets)

    _restart_full(few)
    _restart_full(many)
    before = _segments(many)
    evictions = bench.medians(
        {"nearside": partial(with_misses(many).round, many), beside: partial(with_misses(few).round, few)}
    )
    if not (reclaimed := before - _segments(many)):
        raise RuntimeError("the misses made the node reclaim no segment")
    print(f"  {len(reclaimed)} of {len(before)} segments were reclaimed", file=sys.stderr)
    yield from _waits(f"{work}, while misses evict", evictions, beside)

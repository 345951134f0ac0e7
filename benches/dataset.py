"""Objects at the origin, and the requests that read them."""

import os
import random
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from benches import files
from benches.harness import Bench
from benches.load import Get, Load
from benches.peers import AnyKey
from testbed import data
from testbed.data import MIB
from testbed.node import Node
from testbed.s3 import send
from testbed.server import Server

# Of objects that are alike, `check` reads this many or this much.
_SAMPLE_GETS, _SAMPLE_BYTES = 200, 256 * MIB
_LONGEST_SECOND_PASS_S = 8


def any_key(bench: Bench) -> AnyKey:
    return bench.start(AnyKey(bench.new_folder()))


def trusted(bucket: str) -> dict[str, Any]:
    """The rule under which a hit does not wait for the origin."""
    return {"prefix": f"{bucket}/", "max_age": "forever", "grant": "prefix"}


def path_of(bucket: str, number: int) -> str:
    return f"/{bucket}/data/{number:09}"


class Dataset:
    """Objects of one size in a new bucket of `store`, or of the scenario's MinIO.

    They are read whole, or in ranges of `range_size` that cover them or begin at `starts`. Objects that `are_alike`
    share one body, so that any number of them costs the store nothing.
    """

    def __init__(
        self,
        bench: Bench,
        objects: int,
        size: int,
        range_size: int | None = None,
        *,
        starts: Sequence[int] = (),
        store: AnyKey | None = None,
        are_alike: bool = False,
    ) -> None:
        self._bench, self._store = bench, store or bench.minio
        self.keys, self.bucket = self._store.root, self._store.new_bucket()
        self.bytes = objects * size
        length = range_size or size
        offsets: Sequence[int | None] = (starts or range(0, size, range_size)) if range_size else [None]

        def gets_of(number: int) -> list[Get]:
            return [Get(path_of(self.bucket, number), length, offset) for offset in offsets]

        def sums_of(body: bytes) -> dict[int | None, int]:
            return {offset: zlib.crc32(memoryview(body)[offset:][:length]) for offset in offsets}

        def upload(number: int) -> dict[Get, int]:
            path, body = path_of(self.bucket, number), data.body(size, seed=number)
            if store:
                store.put(path, body)
            else:
                send("PUT", self._store.url + path, self.keys, body=body).ok()
            return dict(zip(gets_of(number), sums_of(body).values(), strict=True))

        self.gets = [get for number in range(objects) for get in gets_of(number)]
        if not are_alike:
            with ThreadPoolExecutor(4) as pool:
                self._sums = {get: crc for sums in pool.map(upload, range(objects)) for get, crc in sums.items()}
        elif store:
            store.put_under_every_key(self.bucket, body := data.body(size, seed=0))
            sums, count = sums_of(body), min(len(self.gets), _SAMPLE_GETS, max(1, _SAMPLE_BYTES // length))
            self._sums = {get: sums[get.offset] for get in random.sample(self.gets, count)}
        else:
            raise ValueError("objects that are alike need an AnyKey store")

    @property
    def trusted(self) -> list[dict[str, Any]]:
        return [trusted(self.bucket)]

    def shuffled(self, seed: int = 0) -> list[Get]:
        return random.Random(seed).sample(self.gets, len(self.gets))

    def load(self, connections: int, seed: int = 0) -> Load:
        seconds = self._bench.options.seconds
        return Load(self._bench.new_folder(), self.shuffled(seed), self.keys, connections, seconds)

    def check(self, server: Server) -> None:
        """Compares the bytes, which the timed client does not look at: all, or a sample if the objects are alike."""

        def read(get: Get) -> None:
            if zlib.crc32(send("GET", server.url + get.path, self.keys, get.headers()).ok().body) != self._sums[get]:
                raise RuntimeError(f"{type(server).__name__} sent the wrong bytes for {get}")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, self._sums))
        _settle(server)

    def warm(self, *servers: Server) -> None:
        """The first pass fills the caches, and the second checks the bytes of hits."""
        for server in 2 * servers:
            self.check(server)
        os.sync()  # Or the kernel writes the caches back during the first rounds.

    def fill(self, server: Server, load: Load) -> None:
        """As `warm`, for a large set. A server may skip objects while its disk is behind, so it gets three tries."""
        began = time.monotonic()
        for _ in range(3):
            load.once(server)
            _settle(server)
            os.sync()
            files.load_pages(server.folder / "cache")
            before = self._store.sent_bytes()
            served = load.once(server, _LONGEST_SECOND_PASS_S)["GB"] * 1e9
            if self._store.sent_bytes() - before < served / 1000:
                break
        else:
            raise RuntimeError(f"{type(server).__name__} still asks the origin after three passes")
        self.check(server)
        print(f"  filled {type(server).__name__} in {time.monotonic() - began:.0f} s", file=sys.stderr)

    @contextmanager
    def staying_cached(self) -> Iterator[None]:
        """Fails if the origin sends more than a few HEADs' worth meanwhile."""
        before = self._store.sent_bytes()
        yield
        if (sent := self._store.sent_bytes() - before) > max(self.bytes / 1000, 100_000):
            raise RuntimeError(f"the caches were not warm: the origin sent {sent:.0f} bytes during the rounds")


def shards(bench: Bench, store: AnyKey | None = None) -> Dataset:
    return Dataset(bench, objects=4, size=64 * MIB, range_size=8 * MIB, store=store)


def _settle(server: Server) -> None:
    if isinstance(server, Node):
        server.settle()

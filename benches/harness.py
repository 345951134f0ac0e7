"""What a scenario is given, and what it gives back."""

import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from benches.profiler import profile
from testbed.node import Node
from testbed.relay import Link, Relay
from testbed.server import Server
from testbed.stores import Minio, Store

AnyServer = TypeVar("AnyServer", bound=Server)
Figures = Mapping[str, float]
"""One round's results, by the name of the measure."""


@dataclass(frozen=True)
class Options:
    binary: Path
    rounds: int
    seconds: int
    stream_bytes: int
    cold_bytes: int
    checkpoint_bytes: int
    many_objects: int
    samples: int
    profiles: Path | None
    compares_builds: bool = False
    """Only the nodes' own figures count then, so the other contenders get one round."""


@dataclass(frozen=True)
class Target:
    ratio: float
    is_floor: bool

    def margin(self, ratio: float) -> float:
        """1 or more if `ratio` meets it."""
        return ratio / self.ratio if self.is_floor else self.ratio / max(ratio, 1e-9)


def at_least(ratio: float) -> Target:
    return Target(ratio, is_floor=True)


def at_most(ratio: float) -> Target:
    return Target(ratio, is_floor=False)


@dataclass(frozen=True)
class Row:
    work: str
    measure: str
    nearside: float
    beside: str
    theirs: float
    target: Target | None = None

    @property
    def ratio(self) -> float:
        return self.nearside / self.theirs if self.theirs else math.nan


@dataclass(frozen=True)
class Medians:
    rounds: Mapping[str, Sequence[Figures]]
    """By contender."""

    def row(self, work: str, measure: str, beside: str, target: Target | None = None, ours: str = "nearside") -> Row:
        def median(name: str) -> float:
            return statistics.median(figures[measure] for figures in self.rounds[name])

        return Row(work, measure, median(ours), beside, median(beside), target)

    def rate(
        self, work: str, measure: str, beside: str, target: Target | None = None, ours: str = "nearside"
    ) -> Iterator[Row]:
        """A rate's row, and one for the CPU that each request took."""
        yield self.row(work, measure, beside, target, ours)
        yield self.row(work, "CPU µs/request", beside, ours=ours)


class Bench:
    """One scenario's folder and servers. They are gone when it ends, so no scenario disturbs the next."""

    def __init__(self, options: Options, folder: Path, stack: ExitStack) -> None:
        self.options = options
        self._folders = (folder / str(number) for number in itertools.count())
        self._stack = stack
        self._servers: list[Server] = []

    def new_folder(self) -> Path:
        folder = next(self._folders)
        folder.mkdir()
        return folder

    def start(self, server: AnyServer) -> AnyServer:
        self._stack.enter_context(server)
        self._servers.append(server)
        return server

    @cached_property
    def minio(self) -> Minio:
        return self.start(Minio(self.new_folder()))

    def node(self, store: Store | None = None, **settings: Any) -> Node:
        """Starts a node in front of `store`, or of `minio`."""
        node = self.start(Node(self.new_folder(), store or self.minio, binary=self.options.binary, **settings))
        if not node.metrics().total("nearside_io_engine", engine="uring"):
            print("  note: this node runs without io_uring", file=sys.stderr)
        return node

    def link(self, link: Link) -> Relay:
        """Starts a slow way to `minio`."""
        return self.start(Relay(self.new_folder(), self.minio.port, link))

    def medians(self, contenders: Mapping[str, Callable[[], Figures]]) -> Medians:
        """Runs the contenders in turn, round after round.

        Each round begins with another contender, so that a machine that drifts favours none. `--profile` adds a round
        of each contender whose name begins with "nearside".
        """
        turns = list(contenders.items())
        results: dict[str, list[Figures]] = {name: [] for name in contenders}
        for number in range(self.options.rounds):
            first = number % len(turns)
            for name, one_round in turns[first:] + turns[:first]:
                if number and self.options.compares_builds and not name.startswith(("nearside", "defaults")):
                    continue
                figures = one_round()
                results[name].append(figures)
                shown = ", ".join(f"{value:.5g} {measure}" for measure, value in figures.items())
                print(f"  round {number + 1}, {name}: {shown}", file=sys.stderr)
        for name, one_round in turns:
            if self.options.profiles and name.startswith("nearside"):
                report = profile(one_round, self._servers, self.new_folder() / "samples")
                with self.options.profiles.open("a") as file:
                    file.write(f"\n## {name}\n{report}")
        return Medians(results)

    def compare(
        self, work: str, nearside: Callable[[], Figures], peers: Mapping[str, Callable[[], Figures]]
    ) -> Iterator[Row]:
        """A row for each peer and measure."""
        medians = self.medians({"nearside": nearside, **peers})
        for peer in peers:
            for measure in medians.rounds["nearside"][0]:
                yield medians.row(work, measure, peer)


Scenario = Callable[[Bench], Iterator[Row]]

"""This build beside another one, such as the commit before a change."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

from benches.harness import Options, Row


def beside_baseline(
    run: Callable[[Options], Iterable[Row]], options: Options, baseline: Path, passes: int
) -> list[Row]:
    """Runs a scenario with each build in turn. The order swaps from pass to pass, so that a drift favours neither."""
    ours: dict[tuple[str, str], list[float]] = {}
    theirs: dict[tuple[str, str], list[float]] = {}
    builds = [(options.binary, ours), (baseline, theirs)]
    for _ in range(passes):
        for binary, figures in builds:
            rows = run(dataclasses.replace(options, binary=binary, compares_builds=True))
            for key, figure in {(row.work, row.measure): row.nearside for row in rows}.items():
                figures.setdefault(key, []).append(figure)
        builds.reverse()
    return [Row(*key, statistics.median(ours[key]), "the baseline", statistics.median(theirs[key])) for key in ours]

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benches.baseline import beside_baseline
from benches.chart import chart
from benches.files import delete
from benches.harness import Bench, Options, Row
from benches.load import CLIENT
from benches.report import PAGE_MARK, put_in_page, restore, save, table
from benches.scenarios import GROUPS, SCENARIOS
from testbed.data import MIB
from testbed.tools import nearside_binary


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_scenario(name: str, parent: Path | None, options: Options) -> Iterator[Row]:
    print(f"{name}, with {options.binary}:", file=sys.stderr)
    if options.profiles:
        with options.profiles.open("a") as file:
            file.write(f"\n# {name}, with {options.binary}\n")
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="nearside-bench-", dir=parent)).resolve()
        stack.callback(delete, folder)
        yield from SCENARIOS[name](Bench(options, folder, stack))


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description="Measure nearside beside its peers.")
    groups = "; ".join(f"`{group}` stands for {', '.join(names)}" for group, names in GROUPS.items())
    parser.add_argument("scenario", nargs="*", help=f"any of {', '.join(SCENARIOS)} (default: all); {groups}")
    parser.add_argument("--rounds", type=positive, default=5, help="rounds per server (default: 5)")
    parser.add_argument(
        "--seconds", type=positive, help="length of a round under load (default: 1 for `speed`, else 2)"
    )
    parser.add_argument("--stream-mib", type=positive, default=5120, help="the object of `memory` (default: 5120)")
    parser.add_argument("--cold-mib", type=positive, default=1024, help="for `far`, `cold*`, `disk*` (default: 1024)")
    parser.add_argument("--checkpoint-mib", type=positive, default=1024, help="a staged write (default: 1024)")
    parser.add_argument("--objects", type=positive, default=10**6, help="scales the large sets (default: 1000000)")
    parser.add_argument("--samples", type=positive, default=6000, help="for `cluster-epochs` (default: 6000)")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the rows of several runs in one table")
    parser.add_argument("--chart", type=Path, help="an SVG file for a chart of the rows that have a target")
    parser.add_argument("--page", type=Path, help="a Markdown file whose table is replaced by the new one")
    parser.add_argument("--profile", type=Path, help="a file to which `perf` reports on one more round of nearside")
    parser.add_argument("--dir", type=Path, help="the folder for stores and caches (default: the temporary folder)")
    parser.add_argument("--baseline", type=Path, help="another build of nearside, to set each figure beside")
    parser.add_argument("--passes", type=positive, default=2, help="runs of each build with --baseline (default: 2)")
    arguments = parser.parse_args()
    if arguments.baseline and not os.access(arguments.baseline, os.X_OK):
        parser.error(f"{arguments.baseline} is not a program")
    names = dict.fromkeys(name for word in arguments.scenario or SCENARIOS for name in GROUPS.get(word, [word]))
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f"no scenario named {unknown[0]}; there are {', '.join([*GROUPS, *SCENARIOS])}")
    if not CLIENT.is_file():
        parser.error(f"{CLIENT} does not exist: benches/run builds it")
    if arguments.dir and not arguments.dir.is_dir():
        parser.error(f"{arguments.dir} is not a folder")
    if arguments.page and not (arguments.page.is_file() and arguments.page.read_text().count(PAGE_MARK) == 2):
        parser.error(f"{arguments.page} must hold {PAGE_MARK} before and after its table")
    if arguments.samples % 24:
        parser.error("--samples must be a multiple of 24, so that 3 and 8 ranks get equal shards")
    if arguments.cold_mib % 8:
        parser.error("--cold-mib must be a multiple of 8")
    if arguments.checkpoint_mib < 16:
        parser.error("--checkpoint-mib must be at least 16, which makes two parts")
    try:
        binary = nearside_binary("release")
    except FileNotFoundError as error:
        parser.error(str(error))
    options = Options(
        binary,
        arguments.rounds,
        arguments.seconds or (1 if "speed" in arguments.scenario else 2),
        arguments.stream_mib * MIB,
        arguments.cold_mib * MIB,
        arguments.checkpoint_mib * MIB,
        arguments.objects,
        arguments.samples,
        arguments.profile,
    )
    # Unwind on SIGTERM too, so that the servers stop and their gigabytes are deleted.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    load = os.getloadavg()[0]
    results = restore(arguments.results) if arguments.results and arguments.results.exists() else {}
    failed = []
    for name in names:
        run, baseline, began = partial(run_scenario, name, arguments.dir), arguments.baseline, time.monotonic()
        results[name] = []
        try:
            found = beside_baseline(run, options, baseline.resolve(), arguments.passes) if baseline else run(options)
            for row in found:
                results[name].append(row)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{table(results[name])}\n{name} took {time.monotonic() - began:.0f} s\n", file=sys.stderr)
        if arguments.results:
            save(arguments.results, results)
    rows = [row for name in SCENARIOS for row in results.get(name, [])]
    if arguments.chart:
        arguments.chart.write_text(chart(rows))
    cores = len(os.sched_getaffinity(0))
    print(f"\n{cores} cores, {platform.machine()}, Linux {platform.release()}; clients and servers share them.")
    print(f"The load average was {load:.1f} at the start; other work on the machine distorts every figure.")
    print(f"Figures under load are medians of {options.rounds} rounds of {options.seconds} s.\n")
    print(table(rows))
    if arguments.page:
        put_in_page(arguments.page, f"Medians of {options.rounds} rounds of {options.seconds} s.\n\n{table(rows)}")
    if failed:
        sys.exit(f"\nThese scenarios failed, so rows are missing: {', '.join(failed)}")


main()

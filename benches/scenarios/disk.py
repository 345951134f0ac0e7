"""Hits that must come off the disk, and what a disk half the size of the data set still gives."""

import json
import resource
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benches.dataset import Dataset, any_key
from benches.files import drop_pages, files_in
from benches.harness import Bench, Figures, Row, at_least
from benches.load import read_once
from benches.peers import AnyKey
from testbed.data import KIB, MIB
from testbed.tools import program, run

_JOBS = 8


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _fio(job: Path, files: Sequence[Path], pattern: str, dataset: Dataset, direct: bool) -> Figures:
    """Reads the data of each file once. A request stands for as many bytes as one to the node."""
    shares = [files[number::_JOBS] for number in range(min(_JOBS, len(files)))]
    common = f"[global]\nioengine=io_uring\ndirect={int(direct)}\ninvalidate=0\nthread\ngroup_reporting\n{pattern}"
    job.write_text(common + "".join("[reader]\n" + "".join(f"filename={path}\n" for path in share) for share in shares))
    drop_pages(files)
    cpu_before = _children_cpu_seconds()
    read = json.loads(run([program("fio"), "--readonly", "--output-format=json", job]))["jobs"][0]["read"]
    cpu_s = _children_cpu_seconds() - cpu_before
    if not 0.9 < read["io_bytes"] / dataset.bytes < 1.2:
        raise RuntimeError(f"fio read {read['io_bytes']} bytes, and the cache holds {dataset.bytes}")
    return {"GB/s": read["bw_bytes"] / 1e9, "CPU µs/request": cpu_s * 1e6 * dataset.gets[0].size / read["io_bytes"]}


def _beside_fio(
    bench: Bench, work: str, store: AnyKey, dataset: Dataset, connections: int, pattern: str
) -> Iterator[Row]:
    node = bench.node(store, rule=dataset.trusted, cache={"size": f"{256 + 4 * dataset.bytes // MIB}MiB"})
    load = dataset.load(connections)
    dataset.fill(node, load)
    files = [file for file in files_in(node.folder / "cache") if file.stat().st_size >= dataset.gets[0].size]

    def from_disk() -> Figures:
        drop_pages(files)
        before = node.io_bytes("read_bytes")
        figures = load.once(node)
        if figures["% hits"] < 100 or node.io_bytes("read_bytes") - before < 0.95 * dataset.bytes:
            raise RuntimeError("not all bytes came off the cache's disk; --dir must be on a disk, not on tmpfs")
        return figures

    fio = partial(_fio, bench.new_folder() / "job", files, pattern, dataset)
    medians = bench.medians(
        {"nearside": from_disk, "fio, O_DIRECT": partial(fio, direct=True), "fio, buffered": partial(fio, direct=False)}
    )
    drop_pages(files)
    dataset.check(node)
    for peer in ("fio, O_DIRECT", "fio, buffered"):
        yield from medians.rate(work, "GB/s", peer, at_least(0.9))


def large_ranges(bench: Bench) -> Iterator[Row]:
    store, objects = any_key(bench), max(1, bench.options.cold_bytes // (64 * MIB))
    dataset = Dataset(bench, objects, 64 * MIB, range_size=8 * MIB, store=store, are_alike=True)
    pattern = "rw=read\nbs=512k\niodepth=4\nfile_service_type=sequential\nfilesize=8m\n"
    return _beside_fio(bench, "8 MiB ranges from disk", store, dataset, _JOBS, pattern)


def whole_objects(bench: Bench) -> Iterator[Row]:
    store = any_key(bench)
    dataset = Dataset(bench, bench.options.cold_bytes // (200 * KIB), 100 * KIB, store=store, are_alike=True)
    pattern = "rw=randread\nbs=100k\niodepth=8\nfile_service_type=random\n"
    return _beside_fio(bench, "100 KiB objects from disk", store, dataset, 8 * _JOBS, pattern)


def shuffled_epochs(bench: Bench) -> Iterator[Row]:
    """Each epoch from the third on is a round, and the worst of them counts."""
    dataset = Dataset(bench, objects=1000, size=512 * KIB)
    node = bench.node(rule=dataset.trusted, cache={"size": f"{dataset.bytes // 2 // MIB}MiB"})
    epochs = [read_once(node, dataset.shuffled(seed), dataset.keys, 4) for seed in range(2 + bench.options.rounds)]
    worst = min(figures["% hits"] for figures in epochs[2:])
    yield Row("shuffled epochs over twice the cache, from the third", "% hits", worst, "the limit", 50, at_least(0.8))

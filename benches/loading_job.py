"""usage: loading_job.py WORK PLACE

What the loading scenarios time, in the Python that has PyTorch. PLACE is a URL or a local path. The last line of the
output is a JSON object of figures.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import boto3
import safetensors.torch
import torch

import nearside.safetensors
import nearside.torch

RANKS = 8
BATCH = 250
WORKERS = 2
Figures = dict[str, float]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.monotonic()
    result = work()
    return time.monotonic() - began, result


def save_model(path: str) -> Figures:
    """As many bytes as the file has already, in 160 tensors."""
    count = Path(path).stat().st_size // 4 // 160
    safetensors.torch.save_file({f"layer{number}": torch.rand(count) for number in range(160)}, path)
    return {}


def load(place: str) -> tuple[Any, float]:
    tensors = (nearside.safetensors if place.startswith("s3://") else safetensors.torch).load_file(place)
    return tensors, sum(float(tensor.sum()) for _, tensor in sorted(tensors.items()))


def model(place: str) -> Figures:
    """The process's first call, so it includes finding the keys and the node."""
    seconds, (_, total) = timed(lambda: load(place))
    return {"seconds": seconds, "check": total}


def ranks(place: str) -> Figures:
    """Each page counts once, however many ranks map it."""
    context = multiprocessing.get_context("fork")
    barrier, growths = context.Barrier(RANKS, timeout=200), context.Queue()

    def share() -> int:
        barrier.wait()
        kib = int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
        barrier.wait()
        return kib

    def rank() -> None:
        before = share()
        _held = load(place)
        growths.put(share() - before)

    for _ in range(RANKS):
        context.Process(target=rank).start()
    return {"MiB": sum(growths.get(timeout=200) for _ in range(RANKS)) / 1024}


def reads(is_batched: bool, prefix: str) -> Figures:
    dataset, s3 = nearside.torch.Dataset(prefix), boto3.client("s3")
    keys = [dataset.key(index) for index in range(len(dataset))]

    def read(keys: list[str]) -> list[bytes]:
        if is_batched:
            return nearside.read_many([f"s3://{dataset.bucket}/{key}" for key in keys])
        return [s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read() for key in keys]

    read(keys[:BATCH])
    batches = [keys[start : start + BATCH] for start in range(0, len(keys), BATCH)]
    seconds, total = timed(lambda: sum(sample[-1] for batch in batches for sample in read(batch)))
    return {"samples/s": len(keys) / seconds, "check": total}


def decode(sample: bytes) -> Any:
    return torch.frombuffer(bytearray(sample), dtype=torch.uint8)


class Files:
    def __init__(self, folder: str) -> None:
        self._paths = sorted(Path(folder).iterdir())

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        return decode(self._paths[index].read_bytes())


def epoch(dataset: Any) -> Figures:
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, multiprocessing_context="fork"
    )
    # The first epoch starts the workers.
    seconds, total = [timed(lambda: sum(int(batch[:, -1].sum()) for batch in loader)) for _ in range(2)][-1]
    return {"samples/s": len(dataset) / seconds, "check": total}


def connector_epoch(prefix: str) -> Figures:
    from s3torchconnector import S3MapDataset

    region = os.environ["AWS_REGION"]
    return epoch(S3MapDataset.from_prefix(prefix, region=region, transform=lambda sample: decode(sample.read())))


WORKS: dict[str, Callable[[str], Figures]] = {
    "save-model": save_model,
    "model": model,
    "ranks": ranks,
    "read-many": lambda prefix: reads(True, prefix),
    "boto3": lambda prefix: reads(False, prefix),
    "dataset": lambda prefix: epoch(nearside.torch.Dataset(prefix, decode)),
    "files": lambda folder: epoch(Files(folder)),
    "connector": connector_epoch,
}

if __name__ == "__main__":
    print(json.dumps(WORKS[sys.argv[1]](sys.argv[2])))

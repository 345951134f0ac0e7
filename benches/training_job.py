"""usage: training_job.py dcp|deepspeed|epoch|first-epoch URL NUMBER

What the training scenarios time, in the Python that has PyTorch. NUMBER is a checkpoint's size in bytes, or a data
loader's workers. The last line of the output is the seconds taken, and by how many bytes the peak memory grew.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

REGION = os.environ["AWS_REGION"]
LAYERS = 16


def dcp_save(url: str, size: int) -> Callable[[], object]:
    import torch.distributed.checkpoint as dcp
    from s3torchconnector.dcp import S3StorageWriter

    state = {f"layer{number}": torch.rand(size // 4 // LAYERS) for number in range(LAYERS)}
    return lambda: dcp.save(state, storage_writer=S3StorageWriter(REGION, url), no_dist=True)


def deepspeed_save(url: str, size: int) -> Callable[[], object]:
    import deepspeed

    from nearside.deepspeed import save_checkpoint

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_PORT="0")
    # A weight and its two moments take 12 bytes.
    width = math.ceil(math.sqrt(size / 12 / LAYERS))
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 24}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(torch.rand(1, width)).sum())
    engine.step()
    return lambda: save_checkpoint(engine, url)


def any_epoch(url: str, workers: int) -> Callable[[], int]:
    """The first one lists the data set, and starts the workers."""
    from s3torchconnector import S3MapDataset

    def decode(sample: Any) -> Any:
        return torch.frombuffer(bytearray(sample.read()), dtype=torch.uint8)

    dataset = S3MapDataset.from_prefix(url, region=REGION, transform=decode)
    loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=True)

    def epoch() -> int:
        return sum(int(batch[:, ::1000].sum()) for batch in loader)

    return epoch


def second_epoch(url: str, workers: int) -> Callable[[], object]:
    epoch = any_epoch(url, workers)
    first = epoch()
    return lambda: epoch() == first or sys.exit("the second epoch read other bytes than the first")


def peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    prepare = {"dcp": dcp_save, "deepspeed": deepspeed_save, "epoch": second_epoch, "first-epoch": any_epoch}[
        sys.argv[1]
    ]
    work = prepare(sys.argv[2], int(sys.argv[3]))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    peak, began = peak_memory(), time.monotonic()
    work()
    print(time.monotonic() - began, peak_memory() - peak)

"""A model's tensors, straight from the pages of the node's cache. It needs PyTorch, and not the safetensors package."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from nearside import _mapping, _tensor_file
from nearside._batch import read_many

__all__ = ["load_file"]

_SHARDS_AT_ONCE = 4


def load_file(url: str, device: str | int | torch.device = "cpu") -> dict[str, torch.Tensor]:
    """As `safetensors.torch.load_file`, for `s3://BUCKET/KEY`. A key that ends in `.json` is a sharded model's index.

    On the CPU the tensors lie in `nearside.map(url)`, so a write to one stays in this process. Raises `ValueError` for
    a file that is not valid, and botocore's `ClientError` for one that is missing or forbidden.
    """
    if sys.byteorder != "little":
        raise NotImplementedError("safetensors files are little-endian, and this machine is not")
    # Here, as a device without a number is the calling thread's.
    target = torch.empty(0, device=device).device
    if not url.endswith(".json"):
        return _load(url, target)
    (index,) = read_many([url])
    try:
        shard_of = _tensor_file.shards(index)
    except ValueError as error:
        raise ValueError(f"{url} is not the index of a model: {error}") from None
    folder, names = url.rpartition("/")[0], sorted(set(shard_of.values()))
    with ThreadPoolExecutor(_SHARDS_AT_ONCE, thread_name_prefix="nearside-shard") as threads:
        shards = dict(zip(names, threads.map(lambda name: _load(f"{folder}/{name}", target), names), strict=True))
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise ValueError(f"{url} puts the tensor {name!r} in {shard}, which lacks it")
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _load(url: str, device: torch.device) -> dict[str, torch.Tensor]:
    file = _mapping.map(url)
    try:
        entries = _tensor_file.entries(file)
    except ValueError as error:
        raise ValueError(f"{url} is not a safetensors file: {error}") from None
    tensors = {}
    for start, end, name, kind, shape in entries:
        if (dtype := getattr(torch, kind, None)) is None:
            raise ValueError(f"the tensor {name!r} of {url} needs torch.{kind}, which this PyTorch lacks")
        # Each gets a storage of its own, which keeps the mapping alive.
        flat = torch.frombuffer(file[start:end], dtype=dtype) if start < end else torch.empty(0, dtype=dtype)
        tensors[name] = flat.reshape(shape).to(device)
    return tensors

"""Calls for a job that runs behind nearside.

`nearside.safetensors`, `nearside.torch`, `nearside.fsspec` and `nearside.deepspeed` need the packages of those names.
"""

import importlib
from types import ModuleType

from nearside._batch import read_many
from nearside._control import evict, flush, warm
from nearside._download import download
from nearside._mapping import map

__all__ = ["download", "evict", "flush", "map", "read_many", "warm"]


def __getattr__(name: str) -> ModuleType:
    if name in ("fsspec", "safetensors", "torch"):
        return importlib.import_module(f"nearside.{name}")
    raise AttributeError(f"module 'nearside' has no attribute {name!r}")

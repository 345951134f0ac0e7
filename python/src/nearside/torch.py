"""A data set for PyTorch's `DataLoader` that reads each batch in one call."""

import array
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.data

from nearside import _session
from nearside._batch import read_all
from nearside._get import Wanted
from nearside._listing import objects_under
from nearside._url import split

__all__ = ["Dataset"]


class Dataset(torch.utils.data.Dataset[Any]):  # type: ignore[misc, unused-ignore]
    """The objects whose URLs begin with `s3://BUCKET/PREFIX`, in the order of their keys. They are listed once, here.

    A sample is the object's bytes, or `transform(bytes)`. With `with_key` it is `(key, bytes)`, or
    `transform(key, bytes)`. Raises `FileNotFoundError` if there is no object.
    """

    def __init__(self, prefix: str, transform: Callable[..., Any] | None = None, *, with_key: bool = False) -> None:
        self.bucket, start = split(prefix)
        self.transform = transform
        self._with_key = with_key
        keys = sorted(listed.key.encode() for listed in objects_under(_session.current(), self.bucket, start))
        if not keys:
            raise FileNotFoundError(f"there is no object under {prefix}")
        # Each worker would soon have its own copy of a list of strings, as reading one writes its reference count.
        self._keys = b"".join(keys)
        self._bounds = array.array("Q", itertools.accumulate(map(len, keys), initial=0))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def key(self, index: int) -> str:
        index = range(len(self._bounds) - 1)[index]
        return self._keys[self._bounds[index] : self._bounds[index + 1]].decode()

    def __getitem__(self, index: int) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        # A `DataLoader` prefers this method, and would pass over what a subclass does to each sample.
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: Sequence[int]) -> list[Any]:
        keys = [self.key(index) for index in indices]
        samples = read_all([Wanted(self.bucket, key) for key in keys])
        if self._with_key:
            return list(map(self.transform, keys, samples) if self.transform else zip(keys, samples, strict=True))
        return list(map(self.transform, samples)) if self.transform else samples

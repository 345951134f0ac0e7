"""A cache's files: putting them into the page cache, taking them out, and deleting them."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed.data import GIB

_DELETERS = 32


def files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def drop_pages(files: Iterable[Path]) -> None:
    """Dirty pages stay."""
    for path in files:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_pages(folder: Path) -> None:
    """Reads the files without a copy. That also counts as a use, where the kernel drops pages that are idle."""
    with Path(os.devnull).open("wb") as nowhere:
        for path in files_in(folder):
            with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, GIB):
                    pass


def delete(folder: Path) -> None:
    """Many files at once: where the file system discards freed blocks, each file waits milliseconds for the disk."""
    files = files_in(folder)

    def delete_share(number: int) -> None:
        for path in files[number::_DELETERS]:
            # The second pass reports what cannot be deleted.
            with contextlib.suppress(OSError):
                path.unlink()

    with ThreadPoolExecutor(_DELETERS) as pool:
        list(pool.map(delete_share, range(_DELETERS)))
    shutil.rmtree(folder)

"""An object as one buffer: a range of addresses, over which the files of its blocks are mapped."""

import ctypes
import functools
import mmap
import os
import platform
import socket
import weakref
from typing import Any

from nearside import _session
from nearside._get import Wanted
from nearside._object import read_into
from nearside._url import split_object

# Linux's numbers, which `mmap` lacks. They differ on some machines, and there blocks are copied.
_IS_KNOWN = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
_MAP_FIXED = 0x10
# Without it a model that is larger than the memory could not be mapped.
_PRIVATE = mmap.MAP_PRIVATE | (0x4000 if _IS_KNOWN else 0)


def map(url: str) -> memoryview:
    """The object at `s3://BUCKET/KEY` as one contiguous buffer. Writes to it stay in this process.

    Through the node's socket it is the cache's own pages, which all processes share. The node counts them as held until
    the buffer and all that was made from it are gone. Raises botocore's `ClientError` as `read_many` does.
    """
    return read_into(_session.current(), Wanted(*split_object(url)), Mapping)[0].view


@functools.cache
def _mmap() -> Any:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return call


class Mapping:
    def __init__(self, size: int) -> None:
        # It owns the addresses, and so unmaps the blocks too.
        self._memory = mmap.mmap(-1, max(size, 1), flags=_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.view = memoryview(self._memory)[:size]

    def take_file(self, offset: int, length: int, descriptor: int) -> None:
        end = offset + length
        if _IS_KNOWN and offset % mmap.PAGESIZE == 0 and (end % mmap.PAGESIZE == 0 or end == len(self.view)):
            address, access = self._address + offset, mmap.PROT_READ | mmap.PROT_WRITE
            if _mmap()(address, length, access, _PRIVATE | _MAP_FIXED, descriptor, 0) != address:
                # The old pages may be gone by now, so nothing can be copied there instead.
                number = ctypes.get_errno()
                raise OSError(number, f"cannot map a block: {os.strerror(number)}; is vm.max_map_count reached?")
            return
        while offset < end:
            count = os.preadv(descriptor, [self.view[offset:end]], length - (end - offset))
            if not count:
                raise OSError("the node lent a block that is too short")
            offset += count

    def write(self, offset: int, data: bytes) -> None:
        self.view[offset : offset + len(data)] = data

    def take_connection(self, connection: socket.socket) -> None:
        weakref.finalize(self._memory, connection.close)

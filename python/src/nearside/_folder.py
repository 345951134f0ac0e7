"""The folder that `download` fills. No link within it is followed, and a file gets its name only when it is whole."""

import contextlib
import errno
import os
import secrets
import socket
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_MAX_PART_BYTES = 255
_FOLDER = os.O_DIRECTORY | getattr(os, "O_PATH", os.O_RDONLY)
_NO_COPY_FILE_RANGE = (errno.EXDEV, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM)
# Nothing is synced, so a file written this shortly before the host started may have lost its data to a power cut.
_UNSYNCED_S = 600


def name_fault(name: str) -> str | None:
    """Why `name`, which is a key without its prefix, cannot be a file under a folder."""
    for part in name.split("/"):
        if part in ("", ".", ".."):
            return "its name has an empty, `.` or `..` part"
        if "\0" in part:
            return "its name has a NUL"
        if len(part.encode(errors="replace")) > _MAX_PART_BYTES:
            return f"a part of its name is over {_MAX_PART_BYTES} bytes"
    return None


def name_faults(names: Sequence[str]) -> list[str | None]:
    """The same for names that must be files beside each other."""
    folders = {name[:at] for name in names if not name_fault(name) for at, mark in enumerate(name) if mark == "/"}
    return [name_fault(name) or ("other keys need a folder of its name" if name in folders else None) for name in names]


def stamp(modified_s: int, etag: str) -> int:
    """A file's time of modification: the object's, with nanoseconds that stand for its ETag. `nearside get` agrees."""
    return max(modified_s, 0) * 10**9 + zlib.crc32(etag.strip('"').encode()) % 10**9


def _booted_s() -> int:
    """0 if it is not known."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/stat").read_text().partition("\nbtime ")[2].split()[0])
    return 0


class Draft:
    def __init__(self, descriptor: int, advance: Callable[[int], None]) -> None:
        self._descriptor = descriptor
        self._advance = advance
        self.stamp = 0

    def sized(self, size: int) -> "Draft":
        """An earlier try may have met a longer version."""
        if os.fstat(self._descriptor).st_size > size:
            os.ftruncate(self._descriptor, size)
        return self

    def take_file(self, offset: int, length: int, descriptor: int) -> None:
        done = 0
        while done < length:
            try:
                # It reflinks where the file system can.
                count = os.copy_file_range(descriptor, self._descriptor, length - done, done, offset + done)
            except (AttributeError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _NO_COPY_FILE_RANGE:
                    raise
                os.lseek(self._descriptor, offset + done, os.SEEK_SET)
                count = os.sendfile(self._descriptor, descriptor, done, length - done)
            if not count:
                raise OSError("the node lent a block that is too short")
            done += count
        self._advance(length)

    def write(self, offset: int, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], offset + done)
        self._advance(done)

    def take_connection(self, connection: socket.socket) -> None:
        connection.close()


class Folder:
    """Names must have passed `name_faults`."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(path, _FOLDER)
        self._booted_s = _booted_s()

    def close(self) -> None:
        os.close(self._descriptor)

    def holds(self, name: str, size: int, stamp: int) -> bool:
        with contextlib.suppress(OSError), self._above(name, makes=False) as (folder, last):
            found = os.stat(last, dir_fd=folder, follow_symlinks=False)
            is_sound = stat.S_ISREG(found.st_mode) and not 0 < self._booted_s - found.st_ctime <= _UNSYNCED_S
            return is_sound and (found.st_size, found.st_mtime_ns) == (size, stamp)
        return False

    @contextlib.contextmanager
    def draft(self, name: str, advance: Callable[[int], None]) -> Iterator[Draft]:
        """It becomes the file unless the block raises."""
        temporary = f".nearside-{secrets.token_hex(8)}"
        with self._above(name, makes=True) as (folder, last):
            try:
                # A file without a name goes away even if this process is killed, but not every file system has them.
                file, is_named = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), False
            except (AttributeError, OSError):
                file, is_named = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666, dir_fd=folder), True
            try:
                yield (draft := Draft(file, advance))
                os.utime(file, ns=(draft.stamp, draft.stamp))
                if not is_named:
                    os.link(f"/proc/self/fd/{file}", temporary, dst_dir_fd=folder, follow_symlinks=True)
                os.rename(temporary, last, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(temporary, dir_fd=folder)
                raise
            finally:
                os.close(file)

    @contextlib.contextmanager
    def _above(self, name: str, makes: bool) -> Iterator[tuple[int, str]]:
        *parts, last = name.split("/")
        folder = os.dup(self._descriptor)
        try:
            for part in parts:
                if makes:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=folder)
                above, folder = folder, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
                os.close(above)
            yield folder, last
        finally:
            os.close(folder)

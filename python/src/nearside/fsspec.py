"""An fsspec file system for `nearside://BUCKET/KEY`. Installing the package registers it, as does this import."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import fsspec
from botocore.exceptions import ClientError
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from nearside import _batch, _session, _socket, _transfer, _version
from nearside._errors import status_of
from nearside._get import RANGE_BYTES, Got, Wanted, check_version, get_ranges, range_header
from nearside._mapping import Mapping
from nearside._object import read_into, take_loan
from nearside._version import Version

__all__ = ["NearsideFileSystem"]

# A mapping brings the whole object to the node, so it waits until a reader has asked for this share of it.
_MAPPED_FROM = 1 / 8
_LINE_BYTES = 8 << 10
# What libraries pass to any file system. None of it bears on where data goes, or in whose name.
_HARMLESS_OPTIONS = (
    *("use_listings_cache", "listings_expiry_time", "max_paths", "asynchronous", "loop", "auto_mkdir"),
    *("block_size", "default_block_size", "cache_type", "default_cache_type", "default_fill_cache"),
)
_MAX_MADE_FOLDERS = 4096

Info = dict[str, Any]

# A store has no empty folders, so this process remembers those that it made, the latest last.
_made_folders: dict[str, None] = {}


def _os_error(error: ClientError, path: str) -> OSError:
    """`OSError` picks its subclass by the number."""
    translated = OSError({403: errno.EACCES, 404: errno.ENOENT}.get(status_of(error), errno.EIO), str(error), path)
    translated.__cause__ = error
    return translated


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        raise _os_error(error, path) from error


def _file(path: str, size: int, fields: Any) -> Info:
    modified = fields["LastModified"].replace(microsecond=0)
    return {"name": path, "size": size, "type": "file", "ETag": fields.get("ETag", ""), "LastModified": modified}


def _folder(path: str) -> Info:
    return {"name": path, "size": 0, "type": "directory"}


class NearsideFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The endpoint and the keys are those of boto3's settings. It caches no listings."""

    protocol = "nearside"

    def __init__(self, **options: Any) -> None:
        # Hugging Face's datasets also passes the options of other protocols, under their names.
        harmless = {*_HARMLESS_OPTIONS, *fsspec.available_protocols()}
        if given := sorted(name for name, value in options.items() if value and name not in harmless):
            raise TypeError(
                f"nearside:// does not take {', '.join(given)}: its endpoint and keys come from boto3's settings, "
                "such as AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_PROFILE, or from `nearside exec`"
            )
        super().__init__(**options)

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = self._strip_protocol(path).partition("/")
        return bucket, key

    def _object(self, path: str) -> tuple[str, str]:
        bucket, key = self._split(path)
        if not key:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return bucket, key

    def _list(self, path: str, delimiter: str) -> Iterator[Info]:
        bucket, key = self._split(path)
        prefix = key + "/" if key else ""
        pages = _session.current().s3.get_paginator("list_objects_v2")
        grouping: dict[str, Any] = {"Delimiter": delimiter} if delimiter else {}
        with _as_os_errors(path):
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, **grouping):
                yield from (_folder(f"{bucket}/{it['Prefix'][:-1]}") for it in page.get("CommonPrefixes", []))
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):
                        yield _file(f"{bucket}/{entry['Key']}", entry["Size"], entry)
                    elif entry["Key"] != prefix:
                        yield _folder(f"{bucket}/{entry['Key'][:-1]}")

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        if not self._strip_protocol(path):
            with _as_os_errors(path):
                found = [_folder(bucket["Name"]) for bucket in _session.current().s3.list_buckets()["Buckets"]]
        elif not (found := list(self._list(path, "/"))) and (own := self.info(path))["type"] == "file":
            found = [own]
        found.sort(key=lambda info: info["name"])
        return found if detail else [info["name"] for info in found]

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **kwargs: Any
    ) -> Any:
        """One listing for all depths."""
        path = self._strip_protocol(path)
        if maxdepth is not None or not path:
            return super().find(path, maxdepth, withdirs, detail, **kwargs)
        found: dict[str, Info] = {}
        with contextlib.suppress(FileNotFoundError):
            found = {info["name"]: info for info in self._list(path, "")} or {path: self.info(path)}
        for name in list(found):
            while len(name := name.rpartition("/")[0]) >= len(path) and name not in found:
                found[name] = _folder(name)
        found = {name: info for name, info in sorted(found.items()) if withdirs or info["type"] == "file"}
        return found if detail else list(found)

    def info(self, path: str, **kwargs: Any) -> Info:
        return self._describe(path)[0]

    def _describe(self, path: str) -> tuple[Info, Version | None]:
        path, (bucket, key), s3 = self._strip_protocol(path), self._split(path), _session.current().s3
        if key:
            with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
                head = s3.head_object(Bucket=bucket, Key=key)
                return _file(path, head["ContentLength"], head), _version.in_reply(head["ContentLength"], head)
        if bucket and path not in _made_folders:
            with _as_os_errors(path):
                page = s3.list_objects_v2(Bucket=bucket, Prefix=key + "/" if key else "", MaxKeys=1)
            if key and not page.get("Contents"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return _folder(path), None

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Writes nothing, and makes no bucket."""
        path = self._strip_protocol(path)
        while "/" in path:
            _made_folders.pop(path, None)
            _made_folders[path] = None
            path = path.rpartition("/")[0]
        if len(_made_folders) > _MAX_MADE_FOLDERS:
            for oldest in list(_made_folders)[:-_MAX_MADE_FOLDERS]:
                _made_folders.pop(oldest, None)

    def rmdir(self, path: str) -> None:
        if (path := self._strip_protocol(path)) in _made_folders:
            for made in list(_made_folders):
                if f"{made}/".startswith(f"{path}/"):
                    _made_folders.pop(made, None)

    def exists(self, path: str, **kwargs: Any) -> bool:
        """fsspec's own would take an outage for a missing checkpoint."""
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def modified(self, path: str) -> datetime:
        if "LastModified" not in (info := self.info(path)):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        modified: datetime = info["LastModified"]
        return modified

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        data: bytes = self.cat_ranges([path], [start], [end], on_error="raise")[0]
        return data

    def cat(self, path: str | list[str], recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        paths, start, end = self.expand_path(path, recursive=recursive), kwargs.get("start"), kwargs.get("end")
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], start, end)
        found = self.cat_ranges(paths, start, end, on_error="raise" if on_error == "raise" else "return")
        return {path: it for path, it in zip(paths, found, strict=True) if on_error != "omit" or isinstance(it, bytes)}

    def cat_ranges(
        self, paths: list[str], starts: Any, ends: Any, max_gap: None = None, on_error: str = "return", **kwargs: Any
    ) -> list[Any]:
        """In one batch. The bounds are those of a slice."""
        if max_gap is not None:
            raise NotImplementedError("max_gap is not supported")
        if not isinstance(paths, list):
            raise TypeError("paths must be a list")
        starts, ends = (it if isinstance(it, list) else [it] * len(paths) for it in (starts, ends))
        found: list[bytes | OSError] = [b""] * len(paths)
        asked = {}
        for index, (path, start, end) in enumerate(zip(paths, starts, ends, strict=True)):
            try:
                if wanted := self._wanted(path, start or 0, end):
                    asked[index] = wanted
            except OSError as error:
                found[index] = error
        for index, got in zip(asked, _batch.read(_session.current(), list(asked.values())), strict=True):
            if isinstance(got, Got):
                found[index] = got.data
            elif status_of(got) != 416:
                found[index] = _os_error(got, paths[index])
        for outcome in found:
            if isinstance(outcome, OSError) and on_error != "return":
                raise outcome
        return found

    def _wanted(self, path: str, start: int, end: int | None) -> Wanted | None:
        bucket, key = self._object(path)
        if end is None:
            return Wanted(bucket, key, f"bytes={start}" if start < 0 else f"bytes={start}-" if start else None)
        if not 0 <= start < end:
            start, end, _ = slice(start, end).indices(self.info(path)["size"])
        return Wanted(bucket, key, range_header(start, end)) if start < end else None

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> AbstractBufferedFile:
        if mode not in ("rb", "wb", "ab"):
            raise NotImplementedError(f"an object can be read, replaced or appended to, and not opened with {mode!r}")
        if mode == "rb":
            return _Reader(self, path, block_size, self._describe(path), **kwargs)
        file = _Writer(self, path, block_size, **kwargs)
        if mode == "ab":
            file.copy_existing()
        return file

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.info(path1)["type"] == "file":
            bucket, key = self._object(path1)
            with _as_os_errors(path2):
                _session.current().s3.copy({"Bucket": bucket, "Key": key}, *self._object(path2))

    def rm_file(self, path: str) -> None:
        bucket, key = self._split(path)
        if key:
            with _as_os_errors(path):
                _session.current().s3.delete_object(Bucket=bucket, Key=key)
        self.rmdir(path)


class _Reader(AbstractBufferedFile):  # type: ignore[misc]
    """One version. It is read by ranges at first, and from a mapping once that is worth having."""

    def __init__(
        self,
        fs: NearsideFileSystem,
        path: str,
        block_size: int | None,
        found: tuple[Info, Version | None],
        **kwargs: Any,
    ) -> None:
        self._details, version = found
        if version is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._version = version
        self._wanted = Wanted(*fs._object(path), if_match=version.etag if version.has_strong_etag else None)
        self._view: memoryview | None = None
        # By the caller, and so without what is read ahead.
        self._asked_bytes = 0
        self._may_map = True
        super().__init__(fs, path, "rb", block_size, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.fs, self.path, self.blocksize, (self.details, self._version), self.loc)

    def read(self, length: int | None = -1) -> bytes:
        left = max(self.size - self.loc, 0)
        length = left if length is None or length < 0 else min(length, left)
        if self._view is not None:
            return bytes(self._advance(self._view, length))
        self._asked_bytes += length
        data: bytes = super().read(length)
        return data

    def readuntil(self, char: bytes = b"\n", blocks: int | None = None) -> bytes:
        """It reads beyond the line's end and steps back, which does not count as asked for."""
        before = self._asked_bytes
        line: bytes = super().readuntil(char, blocks or _LINE_BYTES)
        self._asked_bytes = before + len(line)
        return line

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target)) if self._view is None else self._advance(self._view, len(target))
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        if self.closed:
            self._view = None

    def _advance(self, view: memoryview, length: int) -> memoryview:
        piece = view[self.loc : self.loc + length]
        self.loc += len(piece)
        return piece

    def _fetch_range(self, start: int, end: int) -> bytes:
        session, end = _session.current(), min(end, self.size)
        if start >= end:
            return b""
        is_worth_mapping = self._asked_bytes >= self.size * _MAPPED_FROM and self.size > _socket.MAX_UNLENT_BYTES
        with _as_os_errors(self.path):
            if self._view is None and not self._version.has_strong_etag:
                mapping, version = read_into(session, self._wanted, Mapping)
                check_version(self._wanted, self._version, version)
                self._view = mapping.view
            elif self._view is None and self._may_map and is_worth_mapping:
                self._may_map = False
                self._view = self._map(session)
            if self._view is not None:
                return bytes(self._view[start:end])
            if end - start <= RANGE_BYTES:
                (got,) = _batch.read(session, [self._wanted._replace(range=range_header(start, end))])
                if isinstance(got, ClientError):
                    raise got
                check_version(self._wanted, self._version, got.version)
                return got.data
            parts: dict[int, bytes] = {}
            get_ranges(session, self._wanted, self._version, [(start, end)], parts.__setitem__)
            return b"".join(parts[offset] for offset in sorted(parts))

    def _map(self, session: _session.Session) -> memoryview | None:
        """Only if all of it is lent, as the rest would take this process's own memory."""
        loan = _socket.borrow(session, self._wanted)
        if not isinstance(loan, _socket.Loan):
            return None
        mapping, missing = take_loan(loan, Mapping)
        return None if missing or not self._version.matches(loan.version) else mapping.view


def _reopen(
    fs: NearsideFileSystem, path: str, block_size: int, found: tuple[Info, Version], position: int
) -> AbstractBufferedFile:
    file = _Reader(fs, path, block_size, found)
    file.seek(position)
    return file


class _Writer(AbstractBufferedFile):  # type: ignore[misc]
    """No object appears or changes until it is closed, or its transaction ends."""

    def __init__(self, fs: NearsideFileSystem, path: str, block_size: int | None, **kwargs: Any) -> None:
        bucket, key = fs._object(path)
        self._folder = _transfer.Folder(f"s3://{bucket}")
        self._upload = _transfer.Upload(self._folder, key)
        self._is_over = False
        super().__init__(fs, path, "wb", block_size, **kwargs)

    def __exit__(self, kind: object, *rest: object) -> None:
        if kind is not None:
            self.discard()
        self.close()

    def copy_existing(self) -> None:
        """A store cannot append, so the object is written anew."""
        with self._discarded_on_failure():
            try:
                existing = self.fs.open(self.path, "rb")
            except FileNotFoundError:
                return
            with existing:
                shutil.copyfileobj(existing, self, RANGE_BYTES)

    def _upload_chunk(self, final: bool = False) -> None:
        with self._discarded_on_failure():
            self._upload.write(self.buffer.getvalue())
            if final:
                self._upload.finish()
        if final and self.autocommit:
            self.commit()

    def commit(self) -> None:
        if not self.forced:
            self.close()
        with self._discarded_on_failure():
            self._upload.commit()
        self._is_over = True
        self._folder.close()

    def discard(self) -> None:
        # With this, `close` sends nothing.
        self.forced = True
        if not self._is_over:
            self._is_over = True
            self._upload.abort()
            self._folder.close()

    @contextlib.contextmanager
    def _discarded_on_failure(self) -> Iterator[None]:
        if self._is_over:
            raise OSError(errno.EIO, "the write has failed, or has ended already", self.path)
        try:
            with _as_os_errors(self.path):
                yield
        except PermissionError as error:
            self.discard()
            # Lightning swallows a `PermissionError`, and would train on without its checkpoint.
            raise OSError(errno.EIO, f"the write was refused: {error.strerror}", self.path) from error
        except BaseException:
            self.discard()
            raise


fsspec.register_implementation("nearside", NearsideFileSystem, clobber=True)

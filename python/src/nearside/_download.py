"""The objects under a prefix as files."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from botocore.exceptions import ClientError

from nearside import _batch, _errors, _session
from nearside._folder import Folder, name_faults, stamp
from nearside._get import Wanted
from nearside._listing import Listed, objects_under
from nearside._object import read_into
from nearside._progress import Bar
from nearside._session import Session
from nearside._socket import MAX_UNLENT_BYTES
from nearside._url import split

_FILES_AT_ONCE = 4
_BATCH_OBJECTS = 256
_BATCH_BYTES = 16 << 20


def download(prefix: str, folder: str | os.PathLike[str], *, progress: bool = True) -> Path:
    """Copies the objects in the folder `s3://BUCKET/PREFIX`, or that one object, into `folder`, and returns it.

    Files that are up to date stay as they are, and none is ever partial. On a terminal it shows a progress bar.

    Raises `FileNotFoundError` if there is no object, and botocore's `ClientError` for one that is refused. A key that
    cannot be a file within the folder raises `ValueError`, once the others have been copied.
    """
    session, (bucket, key) = _session.current(), split(prefix)
    base, objects = _find(session, bucket, key)
    if not objects:
        raise FileNotFoundError(f"there is no object at or under {prefix}")
    judged = list(zip(objects, name_faults([it.key[base:] for it in objects]), strict=True))
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(contextlib.closing(Folder(Path(folder))))
        safe = (it for it, fault in judged if not fault)
        due = [it for it in safe if not files.holds(it.key[base:], it.size, stamp(it.modified_s, it.etag))]
        bar = stack.enter_context(contextlib.closing(Bar(sum(it.size for it in due), progress)))

        def save(group: list[Listed]) -> None:
            if (first := group[0]).size > MAX_UNLENT_BYTES:
                with files.draft(first.key[base:], bar.advance) as draft:
                    _, version = read_into(session, Wanted(bucket, first.key), draft.sized)
                    draft.stamp = stamp(version.modified_s or first.modified_s, version.etag)
                return
            for listed, got in zip(group, _batch.read(session, [Wanted(bucket, it.key) for it in group]), strict=True):
                if isinstance(got, ClientError):
                    raise got
                with files.draft(listed.key[base:], bar.advance) as draft:
                    draft.write(0, got.data)
                    draft.stamp = stamp(got.version.modified_s or listed.modified_s, got.version.etag)

        # These wait for the session's threads, and so cannot be among them.
        with ThreadPoolExecutor(_FILES_AT_ONCE, thread_name_prefix="nearside-download") as threads:
            list(threads.map(save, _groups(due)))
    if refused := [f"{it.key!r} cannot be a file: {fault}" for it, fault in judged if fault]:
        raise ValueError(f"{len(refused)} objects under {prefix} were left out: {'; '.join(refused[:10])}")
    return Path(folder)


def _find(session: Session, bucket: str, key: str) -> tuple[int, list[Listed]]:
    """Also says how much of each key is left out of its file's name."""
    under = key if not key or key.endswith("/") else key + "/"
    refusal = None
    try:
        if (objects := list(objects_under(session, bucket, under))) or under == key:
            return len(under), objects
    except ClientError as error:
        # A caller may be allowed to read an object and not to list.
        if under == key or _errors.status_of(error) != 403:
            raise
        refusal = error
    try:
        head = session.s3.head_object(Bucket=bucket, Key=key)
    except ClientError as error:
        if refusal or _errors.status_of(error) != 404:
            raise refusal or _errors.named(bucket, key, error) from None
        return 0, []
    listed = Listed(key, head["ContentLength"], head.get("ETag", ""), int(head["LastModified"].timestamp()))
    return key.rfind("/") + 1, [listed]


def _groups(objects: list[Listed]) -> Iterator[list[Listed]]:
    """Each large object alone, and the small ones in batches."""
    small: list[Listed] = []
    size = 0
    for listed in objects:
        if listed.size > MAX_UNLENT_BYTES:
            yield [listed]
            continue
        small.append(listed)
        size += listed.size
        if len(small) == _BATCH_OBJECTS or size >= _BATCH_BYTES:
            yield small
            small, size = [], 0
    if small:
        yield small

"""Plain GETs, which work at any endpoint."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import botocore.exceptions
from botocore.exceptions import ClientError

from nearside import _errors, _version
from nearside._session import THREADS, Session
from nearside._version import Version

_T = TypeVar("_T")

# nearside's block size.
RANGE_BYTES = 8 << 20
_TRIES = 3
_BROKEN_BODY = (
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.ReadTimeoutError,
    botocore.exceptions.ResponseStreamingError,
)
# Each holds a range in memory.
_RANGES_AT_ONCE = THREADS // 4


class Wanted(NamedTuple):
    bucket: str
    key: str
    range: str | None = None
    if_match: str | None = None


class Got(NamedTuple):
    data: bytes
    version: Version


def begin_get(session: Session, wanted: Wanted) -> Any:
    """boto3's reply, whose body the caller must close."""
    given = {"Bucket": wanted.bucket, "Key": wanted.key, "Range": wanted.range, "IfMatch": wanted.if_match}
    arguments: dict[str, Any] = {name: value for name, value in given.items() if value}
    try:
        return session.s3.get_object(**arguments)
    except ClientError as error:
        raise _errors.named(wanted.bucket, wanted.key, error) from None


def retry_broken_body(once: Callable[[], _T]) -> _T:
    """botocore tries a request again, but not a body that breaks off."""
    for _ in range(_TRIES - 1):
        with contextlib.suppress(*_BROKEN_BODY):
            return once()
    return once()


def get(session: Session, wanted: Wanted) -> Got:
    def once() -> Got:
        reply = begin_get(session, wanted)
        with contextlib.closing(reply["Body"]) as body:
            data = body.read()
        size = reply.get("ContentRange", "").rpartition("/")[2]
        return Got(data, _version.in_reply(int(size) if size else len(data), reply))

    return retry_broken_body(once)


def range_header(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


def check_version(wanted: Wanted, expected: Version, found: Version) -> None:
    """`If-Match` names only the ETag, and a store may ignore it."""
    if not expected.matches(found):
        changed = {"Code": "PreconditionFailed", "Message": "The object changed while it was being read."}
        raise _errors.refusal(wanted.bucket, wanted.key, 412, changed)


def get_ranges(
    session: Session,
    wanted: Wanted,
    version: Version,
    ranges: Iterable[tuple[int, int]],
    write: Callable[[int, bytes], None],
) -> None:
    """Reads side by side from a version with a strong ETag. No `write` is still running when it ends."""

    def copy(start: int, end: int) -> None:
        got = get(session, wanted._replace(range=range_header(start, end), if_match=version.etag))
        check_version(wanted, version, got.version)
        if len(got.data) != end - start:
            raise botocore.exceptions.IncompleteReadError(actual_bytes=len(got.data), expected_bytes=end - start)
        write(start, got.data)

    waiting = _blocks(ranges)
    running: set[Future[None]] = set()
    try:
        while True:
            running |= {session.threads.submit(copy, *it) for it in islice(waiting, _RANGES_AT_ONCE - len(running))}
            if not running:
                return
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            for future in ended:
                future.result()
    finally:
        wait([future for future in running if not future.cancel()])


def _blocks(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, end in ranges:
        while start < end:
            stop = min(end, start - start % RANGE_BYTES + RANGE_BYTES)
            yield start, stop
            start = stop

"""Plain GETs, which work at any endpoint."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any, NamedTuple

import botocore.exceptions
from botocore.exceptions import ClientError

from nearside import _errors
from nearside._session import THREADS, Session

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
    size: int
    """Of the whole object."""
    etag: str


def get(session: Session, wanted: Wanted) -> Got:
    given = {"Bucket": wanted.bucket, "Key": wanted.key, "Range": wanted.range, "IfMatch": wanted.if_match}
    arguments: dict[str, Any] = {name: value for name, value in given.items() if value}

    def once() -> Got:
        try:
            reply = session.s3.get_object(**arguments)
        except ClientError as error:
            raise _errors.named(wanted.bucket, wanted.key, error) from None
        with contextlib.closing(reply["Body"]) as body:
            data = body.read()
        size = reply.get("ContentRange", "").rpartition("/")[2]
        return Got(data, int(size) if size else len(data), reply.get("ETag", ""))

    # botocore tries a request again, but not a body that breaks off.
    for _ in range(_TRIES - 1):
        with contextlib.suppress(*_BROKEN_BODY):
            return once()
    return once()


def range_header(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


def get_ranges(
    session: Session, version: Wanted, size: int, ranges: Iterable[tuple[int, int]], write: Callable[[int, bytes], None]
) -> None:
    """Reads side by side from the version that `if_match` names. No `write` is still running when it ends."""

    def copy(start: int, end: int) -> None:
        got = get(session, version._replace(range=range_header(start, end)))
        # A store may ignore the condition.
        if got.size != size or got.etag.strip('"') != (version.if_match or "").strip('"'):
            changed = {"Code": "PreconditionFailed", "Message": "The object changed while it was being read."}
            raise _errors.refusal(version.bucket, version.key, 412, changed)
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

"""Many objects in one request to the node, and with parallel GETs whatever that does not bring."""

import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from botocore.exceptions import ClientError

from nearside import _errors, _session, _version
from nearside._get import Got, Wanted, get
from nearside._session import BROKEN, PATIENCE_S, Session
from nearside._url import split_object

_MAX_OBJECTS = 1000
_MAX_BODY_BYTES = 2 << 20
_MAX_LINE_BYTES = 64 << 10
_BUFFER_BYTES = 256 << 10
# Only what has come is allocated beyond this, whatever length a line announces.
_PIECE_BYTES = 64 << 20
_decode = json.JSONDecoder().raw_decode


def read_many(urls: Iterable[str]) -> list[bytes]:
    """The bytes of each `s3://BUCKET/KEY`, in order.

    The first object that is missing or forbidden raises botocore's `ClientError`, with its key in the message and in
    `response["Error"]["Key"]`.
    """
    if isinstance(urls, str):
        raise TypeError("read_many takes a list of URLs, and not one URL")
    return read_all([Wanted(*split_object(url)) for url in urls])


def read_all(objects: Sequence[Wanted]) -> list[bytes]:
    found = []
    for outcome in read(_session.current(), objects):
        if isinstance(outcome, ClientError):
            raise outcome
        found.append(outcome.data)
    return found


def read(session: Session, objects: Sequence[Wanted]) -> list[Got | ClientError]:
    """What the store says of each, in order."""
    outcomes: dict[int, Got | ClientError] = {}
    by_bucket: dict[str, list[int]] = {}
    for index, wanted in enumerate(objects):
        by_bucket.setdefault(wanted.bucket, []).append(index)
    for bucket, indices in by_bucket.items():
        for start in range(0, len(indices), _MAX_OBJECTS):
            if session.node(bucket):
                _read_batch(session, objects, indices[start : start + _MAX_OBJECTS], outcomes)
    left = [index for index in range(len(objects)) if index not in outcomes]
    for start in range(0, len(left), _MAX_OBJECTS):
        some = left[start : start + _MAX_OBJECTS]
        outcomes.update(zip(some, session.threads.map(lambda at: _get(session, objects[at]), some), strict=True))
    return [outcomes[index] for index in range(len(objects))]


def _get(session: Session, wanted: Wanted) -> Got | ClientError:
    try:
        return get(session, wanted)
    except ClientError as error:
        return error


def _read_batch(
    session: Session, objects: Sequence[Wanted], indices: list[int], outcomes: dict[int, Got | ClientError]
) -> None:
    bucket = objects[indices[0]].bucket
    body = json.dumps({"objects": [_entry(objects[index]) for index in indices]}, separators=(",", ":")).encode()
    if len(body) > _MAX_BODY_BYTES:
        if half := len(indices) // 2:
            _read_batch(session, objects, indices[:half], outcomes)
            _read_batch(session, objects, indices[half:], outcomes)
        return
    with contextlib.suppress(*BROKEN, ValueError), session.post_batch(bucket, body, PATIENCE_S) as reply:
        if reply.status == 200 and reply.getheader("content-type") == "application/x-nearside-batch":
            # The reply's own `readline` and `read` are written in Python.
            buffered = io.BufferedReader(_Borrowed(reply), _BUFFER_BYTES)
            for index, (status, got) in zip(indices, frames(buffered), strict=True):
                if status < 300:
                    outcomes[index] = got
                # boto3 knows which of the others to try again.
                elif status in (403, 404, 412, 416):
                    outcomes[index] = _errors.in_document(bucket, objects[index].key, status, got.data)
            return
    session.forget_node(bucket)


def _entry(wanted: Wanted) -> dict[str, str | None]:
    if wanted.range or wanted.if_match:
        return {"key": wanted.key, "range": wanted.range, "if_match": wanted.if_match}
    return {"key": wanted.key}


def frames(reply: IO[bytes]) -> Iterator[tuple[int, Got]]:
    """Each object's status and bytes. Raises `ValueError` at the first fault."""
    while line := reply.readline(_MAX_LINE_BYTES):
        try:
            head = _decode(line.decode())[0]
            status, length, size, etag = head["status"], head["length"], head["size"] or 0, head["etag"] or ""
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError("a line of the batch is not understood") from error
        if not (type(status) is type(length) is type(size) is int and type(etag) is str and line[-1] == 10):
            raise ValueError("a line of the batch is not understood")
        data = reply.read(length) if 0 <= length <= _PIECE_BYTES else _read_large(reply, length)
        if len(data) != length:
            raise ValueError("the batch ends within an object")
        yield status, Got(data, _version.in_line(size, etag, head))


def _read_large(reply: IO[bytes], length: int) -> bytes:
    whole = io.BytesIO()
    while whole.tell() < length and whole.write(reply.read(min(length - whole.tell(), 1 << 20))):
        pass
    return whole.getvalue()


class _Borrowed(io.RawIOBase):
    """Keeps a `BufferedReader` from closing the reply, which would then look as if it had been read to its end."""

    def __init__(self, reply: io.BufferedIOBase) -> None:
        self._reply = reply

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._reply.readinto(buffer)

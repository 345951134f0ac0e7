"""One version of an object, whole: from descriptors as far as they go, and else with parallel GETs."""

import contextlib
import socket
from collections.abc import Callable
from typing import Protocol, TypeVar

from botocore.exceptions import ClientError

from nearside import _socket, _version
from nearside._errors import status_of
from nearside._get import RANGE_BYTES, Got, Wanted, begin_get, get, get_ranges, range_header
from nearside._session import Session
from nearside._socket import Loan
from nearside._version import Version

_MAX_STARTS = 3


class Sink(Protocol):
    def take_file(self, offset: int, length: int, descriptor: int) -> None: ...

    def write(self, offset: int, data: bytes) -> None: ...

    def take_connection(self, connection: socket.socket) -> None:
        """It closes the connection once it needs the files no more."""


AnySink = TypeVar("AnySink", bound=Sink)


def read_into(session: Session, wanted: Wanted, make_sink: Callable[[int], AnySink]) -> tuple[AnySink, Version]:
    """If the object changes meanwhile, it starts again with a new sink, made for the new size."""
    for _ in range(_MAX_STARTS - 1):
        try:
            return _read_version(session, wanted, make_sink)
        except ClientError as error:
            if status_of(error) not in (412, 416):
                raise
    return _read_version(session, wanted, make_sink)


def take_loan(loan: Loan, make_sink: Callable[[int], AnySink]) -> tuple[AnySink, list[tuple[int, int]]]:
    """Gives the ranges that were not lent."""
    missing = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(loan.connection)
        try:
            sink = make_sink(loan.size)
            for offset, length, descriptor in loan.pieces():
                if descriptor is None:
                    missing.append((offset, offset + length))
                else:
                    sink.take_file(offset, length, descriptor)
        finally:
            loan.close_unclaimed()
        if sum(end - start for start, end in missing) == loan.size:
            return sink, missing
        stack.pop_all()
    sink.take_connection(loan.connection)
    return sink, missing


def _read_version(session: Session, wanted: Wanted, make_sink: Callable[[int], AnySink]) -> tuple[AnySink, Version]:
    begun = _socket.borrow(session, wanted) or _first_bytes(session, wanted)
    if isinstance(begun, Loan):
        sink, missing = take_loan(begun, make_sink)
    elif len(begun.data) < begun.version.size and not begun.version.has_strong_etag:
        return _read_unranged(session, wanted, make_sink)
    else:
        sink, missing = make_sink(begun.version.size), [(len(begun.data), begun.version.size)]
        sink.write(0, begun.data)
    get_ranges(session, wanted, begun.version, missing, sink.write)
    return sink, begun.version


def _read_unranged(session: Session, wanted: Wanted, make_sink: Callable[[int], AnySink]) -> tuple[AnySink, Version]:
    """Without a strong ETag, only one reply is sure to be of one version."""
    reply = begin_get(session, wanted)
    with contextlib.closing(reply["Body"]) as body:
        # A sink needs the size first.
        pieces = body.iter_chunks(RANGE_BYTES) if "ContentLength" in reply else [body.read()]
        size = reply["ContentLength"] if "ContentLength" in reply else len(pieces[0])
        sink, offset = make_sink(size), 0
        for piece in pieces:
            sink.write(offset, piece)
            offset += len(piece)
    return sink, _version.in_reply(size, reply)


def _first_bytes(session: Session, wanted: Wanted) -> Got:
    try:
        return get(session, wanted._replace(range=range_header(0, RANGE_BYTES)))
    except ClientError as error:
        if status_of(error) != 416:
            raise
    # An empty object has no range.
    return get(session, wanted)

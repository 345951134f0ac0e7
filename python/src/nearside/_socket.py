"""Asks the node's Unix socket for descriptors of an object's blocks."""

import array
import contextlib
import http.client
import json
import os
import socket
import stat
import struct
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nearside import _errors, _version
from nearside._get import Got, Wanted, range_header
from nearside._session import BROKEN, PATIENCE_S, Session

# The node lends no object of this size or less.
MAX_UNLENT_BYTES = 1 << 20
_DEFAULT_SOCKET = "/run/nearside/nearside.sock"
_SWITCHING = b"HTTP/1.1 101 "
_MAX_LINE_BYTES = 16 << 10
_MAX_HEADERS = 512
_MAX_UNCLAIMED = 64
_MAX_LINKS = 40
# Inside a user namespace, every user that it does not map has this number.
_OVERFLOW_UID = 65534


class Loan:
    """The node counts the blocks as held until every process has closed `connection`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unread = b""
        self._descriptors: deque[int] = deque()
        try:
            if not any(self._line() == b"\r" for _ in range(_MAX_HEADERS)):
                raise ValueError("the socket sent too many headers")
            self.size: int = _field(opening := self._message(), "size", int)
            self.version = _version.in_line(self.size, _field(opening, "etag", str), opening)
            if not 0 < self.size < 1 << 62:
                raise ValueError("the socket sent an impossible size")
        except BaseException:
            self.close_unclaimed()
            raise

    def pieces(self) -> Iterator[tuple[int, int, int | None]]:
        """The offset, length and descriptor of each. A descriptor is good until the next piece is asked for."""
        offset = 0
        while offset < self.size:
            try:
                length, is_lent = _field(piece := self._message(), "length", int), _field(piece, "lent", bool)
                if not 0 < length <= self.size - offset:
                    raise ValueError("the socket sent a block outside the object")
            except (OSError, ValueError):
                yield offset, self.size - offset, None
                return
            descriptor = self._descriptors[0] if is_lent and self._descriptors else None
            # Touching a mapping beyond its file's end would kill the process.
            is_whole = descriptor is not None and os.fstat(descriptor).st_size >= length
            yield offset, length, descriptor if is_whole else None
            if descriptor is not None:
                os.close(self._descriptors.popleft())
            offset += length

    def close_unclaimed(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _message(self) -> Any:
        try:
            return json.loads(self._line())
        except RecursionError as error:
            raise ValueError("the socket sent a line that is not understood") from error

    def _line(self) -> bytes:
        while b"\n" not in self._unread:
            data, rights, flags, _ = self.connection.recvmsg(4096, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            for level, kind, numbers in rights:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    self._descriptors.extend(array.array("i", numbers))
            self._unread += data
            # After a lost descriptor, the next would be taken for its block.
            is_lost = flags & socket.MSG_CTRUNC or len(self._descriptors) > _MAX_UNCLAIMED
            if not data or is_lost or len(self._unread) > _MAX_LINE_BYTES:
                raise ValueError("the socket's reply broke off")
        line, _, self._unread = self._unread.partition(b"\n")
        return line


def _field(message: Any, name: str, kind: type) -> Any:
    if not isinstance(message, dict) or type(message.get(name)) is not kind:
        raise ValueError(f"the socket sent a line without its {name}")
    return message[name]


def borrow(session: Session, wanted: Wanted) -> Loan | Got | None:
    """A loan, or else the object's first bytes. `None` if GETs must find out."""
    path = os.environ.get("NEARSIDE_SOCKET") or _DEFAULT_SOCKET
    if sys.platform != "linux" or not os.access(path, os.W_OK):
        return None
    # The node may have restarted since it gave its name.
    for _ in range(2):
        if not (node := session.node(wanted.bucket)):
            break
        with contextlib.ExitStack() as stack, contextlib.suppress(*BROKEN, ValueError):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(PATIENCE_S)
            connection.connect(path)
            # The request holds a session token, and the reply is taken for the object.
            if not _is_trusted(connection, Path(path)):
                break
            connection.sendall(_request(session, wanted, node))
            if connection.recv(len(_SWITCHING), socket.MSG_PEEK) == _SWITCHING:
                loan = Loan(connection)
                stack.pop_all()
                return loan
            reply = stack.enter_context(http.client.HTTPResponse(connection))
            reply.begin()
            if reply.status == 421:
                session.forget_node(wanted.bucket)
                continue
            return _first_bytes(wanted, reply)
        break
    return None


def _request(session: Session, wanted: Wanted, node: str) -> bytes:
    target = f"/{quote(wanted.bucket, safe='')}/{quote(wanted.key)}?x-nearside=open"
    # The range bounds what the node sends if it does not lend.
    headers = {"Range": range_header(0, MAX_UNLENT_BYTES), "x-nearside-node": node}
    headers = session.sign("GET", target, headers | ({"If-Match": wanted.if_match} if wanted.if_match else {}))
    headers |= {"Connection": "upgrade", "Upgrade": "nearside-blocks"}
    lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def _first_bytes(wanted: Wanted, reply: http.client.HTTPResponse) -> Got | None:
    if reply.status in (403, 404):
        raise _errors.in_document(wanted.bucket, wanted.key, reply.status, reply.read(MAX_UNLENT_BYTES))
    if reply.status != 206 or reply.length is None or reply.length > MAX_UNLENT_BYTES:
        return None
    size = int(reply.getheader("content-range", "").rpartition("/")[2])
    return Got(reply.read(), _version.in_headers(size, reply.getheader))


def _is_trusted(connection: socket.socket, path: Path) -> bool:
    """As for `nearside exec`: the listener is root or this user, or only its folders' owners could have made it."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return _is_own_user(user) or is_guarded(path)


def _is_own_user(user: int) -> bool:
    return user == 0 or user == os.geteuid() != _OVERFLOW_UID


def is_guarded(path: Path) -> bool:
    paths = [path.absolute()]
    for _ in range(_MAX_LINKS):
        if not paths:
            return True
        path = paths.pop()
        for name in [path, *path.parents][:-1]:
            entry, mode = name.lstat(), name.parent.stat().st_mode
            # In a folder such as /tmp, anyone can make a name, but none can replace another's.
            if mode & (stat.S_IWGRP | stat.S_IWOTH) and not (mode & stat.S_ISVTX and _is_own_user(entry.st_uid)):
                return False
            if stat.S_ISLNK(entry.st_mode):
                paths.append(name.parent / name.readlink())
    return False

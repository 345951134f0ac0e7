"""A store's bad moments: an HTTP gateway on loopback that counts what passes, and delays, refuses or drops requests.

It runs in threads of this process, so it suits counts and waits of seconds, and not throughput.
"""

import contextlib
import http.client
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

_PIECE_BYTES = 64 << 10


@dataclass(frozen=True)
class Request:
    number: int
    """From 1, since the counts were last reset."""
    method: str
    target: str
    headers: Message
    connected_at: float
    """When its connection was opened, by `time.monotonic`."""
    follows_refusal: bool
    """Whether the last reply on its connection was a 4xx to a write."""


class RefusalError(Exception):
    """Raised by a `Trouble` to answer with this status and error code."""

    def __init__(self, status: int, code: str) -> None:
        self.status, self.code = status, code


Trouble = Callable[[Request], None]
"""Runs before a request is passed on. It may wait, raise `RefusalError`, or raise `ConnectionError` to hang up."""


class Gateway(ThreadingHTTPServer):
    """`bytes_per_s` bounds the bodies on each connection."""

    request_queue_size = 256

    def __init__(self, store_port: int, bytes_per_s: float = math.inf) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store_port, self.bytes_per_s = store_port, bytes_per_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.trouble: Trouble = lambda _: None
        self.edit_post_reply: Callable[[bytes], bytes] = lambda body: body
        self.requests = self.sent_bytes = 0
        self.lock = threading.Lock()
        self._closed = threading.Event()

    def begin(self, trouble: Trouble) -> None:
        """Also resets the counts."""
        self.trouble, self.requests, self.sent_bytes = trouble, 0, 0

    def never_answer(self, _: Request | None = None) -> None:
        self._closed.wait()
        raise ConnectionError

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Gateway
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self._connected_at, self._has_refused = time.monotonic(), False
        self._store = http.client.HTTPConnection("127.0.0.1", self.server.store_port)
        with contextlib.closing(self._store), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(len(body) / self.server.bytes_per_s)
        with self.server.lock:
            self.server.requests += 1
            number = self.server.requests
        try:
            self.server.trouble(
                Request(number, self.command, self.path, self.headers, self._connected_at, self._has_refused)
            )
        except RefusalError as refusal:
            document = f"<Error><Code>{refusal.code}</Code><Message>As asked.</Message></Error>".encode()
            self._send_head(refusal.status, {"Content-Length": str(len(document))})
            self.wfile.write(b"" if self.command == "HEAD" else document)
        else:
            self._relay(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _relay(self, body: bytes) -> None:
        asked = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        self._store.request(self.command, self.path, body or None, asked)
        reply = self._store.getresponse()
        self._has_refused = self.command in ("PUT", "POST") and 400 <= reply.status < 500
        headers = {name.title(): value for name, value in reply.getheaders()}
        if headers.pop("Transfer-Encoding", None) or self.command == "POST":
            whole = self.server.edit_post_reply(reply.read()) if self.command == "POST" else reply.read()
            self._send_head(reply.status, headers | {"Content-Length": str(len(whole))})
            self.wfile.write(whole)
        else:
            self._send_head(reply.status, headers)
            while piece := reply.read(_PIECE_BYTES):
                self.wfile.write(piece)
                with self.server.lock:
                    self.server.sent_bytes += len(piece)
                time.sleep(len(piece) / self.server.bytes_per_s)
        # The store may close a connection after a refusal, unannounced.
        if reply.status >= 400:
            self._store.close()

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

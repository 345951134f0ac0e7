"""Load from `benches/client`. Requests are signed beforehand, so that signing costs the client nothing."""

import hashlib
import hmac
import json
import math
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benches.harness import Figures
from testbed.s3 import REGION, Keys
from testbed.server import Server
from testbed.tools import REPO

CLIENT = REPO / "target/release/bench-client"
# As long as a signature holds.
_LONGEST_RUN_S = 900
# Without a port, so that the very same request suits every server.
_HOST = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Get:
    path: str
    size: int
    """The reply's `Content-Length`."""
    offset: int | None = None
    """Where the range begins; `None` asks for the whole object."""
    method: str = "GET"

    def headers(self) -> dict[str, str]:
        return {} if self.offset is None else {"range": f"bytes={self.offset}-{self.offset + self.size - 1}"}


class Signer:
    """SigV4 for paths that need no escapes, good for 15 minutes. botocore would take minutes for a million."""

    def __init__(self, keys: Keys) -> None:
        self._stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._scope = f"{self._stamp[:8]}/{REGION}/s3/aws4_request"
        self._access_key = keys.access_key
        self._token = {"x-amz-security-token": keys.token} if keys.token else {}
        self._key = f"AWS4{keys.secret_key}".encode()
        for part in self._scope.split("/"):
            self._key = hmac.digest(self._key, part.encode(), "sha256")

    def headers(self, get: Get) -> dict[str, str]:
        payload = "UNSIGNED-PAYLOAD"
        headers = {"host": _HOST, **get.headers(), "x-amz-content-sha256": payload, "x-amz-date": self._stamp}
        headers |= self._token
        names, lines = ";".join(headers), "".join(f"{name}:{value}\n" for name, value in headers.items())
        digest = hashlib.sha256(f"{get.method}\n{get.path}\n\n{lines}\n{names}\n{payload}".encode()).hexdigest()
        signature = hmac.digest(
            self._key, f"AWS4-HMAC-SHA256\n{self._stamp}\n{self._scope}\n{digest}".encode(), "sha256"
        )
        credential = f"Credential={self._access_key}/{self._scope}"
        return headers | {
            "authorization": f"AWS4-HMAC-SHA256 {credential}, SignedHeaders={names}, Signature={signature.hex()}"
        }


class Load:
    """Requests in a file, which the client sends in order, each on whichever connection is free.

    A reply with another status or length than it should have is an error, as a refusal is cheaper than an answer.
    """

    def __init__(
        self, folder: Path, gets: Iterable[Get], keys: Keys, connections: int, seconds: int, range_status: int = 206
    ) -> None:
        self._file = folder / "requests"
        self._connections, self._seconds = connections, seconds
        self._offsets: dict[Server, int] = {}
        signer = Signer(keys)
        with self._file.open("wb") as file:
            for get in gets:
                headers = "".join(f"{name}: {value}\r\n" for name, value in signer.headers(get).items())
                request = f"{get.method} {get.path} HTTP/1.1\r\n{headers}\r\n".encode()
                status = 200 if get.offset is None else range_status
                file.write(struct.pack(">HQH", status, get.size, len(request)) + request)

    def round(self, server: Server, helpers: Sequence[Server] = ()) -> Figures:
        """Goes on where this server's last round stopped, and starts over at the end. The helpers' CPU counts too."""
        return self._run("loop", str(self._seconds), [server, *helpers])

    def once(self, server: Server, stop_after_s: float = math.inf) -> Figures:
        """Sends each request once."""
        return self._run("once", str(min(stop_after_s, _LONGEST_RUN_S)), [server])

    def during(self, server: Server, wait: Callable[[], object]) -> Figures:
        """A round that lasts until `wait` returns."""
        return self._run("loop", "stdin", [server], wait)

    def _run(self, mode: str, end: str, servers: Sequence[Server], wait: Callable[[], object] = object) -> Figures:
        server, threads = servers[0], min(self._connections, max(2, len(os.sched_getaffinity(0)) // 2))
        offset = self._offsets.get(server, 0) if mode == "loop" else 0
        command = [*map(str, [CLIENT, mode, self._file, offset, server.port, threads, self._connections, end])]
        cpu_before, pipe = sum(each.cpu_seconds() for each in servers), subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as client:
            try:
                wait()
                output, errors = client.communicate(timeout=_LONGEST_RUN_S + 60)
            finally:
                client.kill()
        cpu_s = sum(each.cpu_seconds() for each in servers) - cpu_before
        if client.returncode:
            raise RuntimeError(f"{type(server).__name__} failed under load:\n{errors}{server.log()[-2000:]}")

        totals = json.loads(output)
        self._offsets[server] = totals["offset"]
        # With the replies that the end of the round cut off: from 64 readers of 8 MiB they are a real share.
        requests, gigabytes = totals["requests"], totals["body_bytes"] / 1e9
        if not (requests or gigabytes):
            raise RuntimeError(f"{type(server).__name__} answered nothing in {totals['seconds']:.1f} s")
        figures = {
            "GB/s": gigabytes / totals["seconds"],
            "requests/s": requests / totals["seconds"],
            "p99 ms": totals["p99_s"] * 1e3,
            "longest wait, ms": totals["longest_s"] * 1e3,
            "GB": gigabytes,
        }
        if gigabytes:
            figures["CPU s/GB"] = cpu_s / gigabytes
        if requests:
            figures |= {"CPU µs/request": cpu_s * 1e6 / requests, "% hits": 100 * totals["hits"] / requests}
        return figures


def read_once(
    server: Server, gets: Sequence[Get], keys: Keys, connections: int, stop_after_s: float = math.inf
) -> Figures:
    """`Load.once`, for requests that are not needed again."""
    with tempfile.TemporaryDirectory(prefix="nearside-bench-") as folder:
        return Load(Path(folder), gets, keys, connections, seconds=0).once(server, stop_after_s)

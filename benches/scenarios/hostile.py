"""Oversized and malformed requests must each be answered quickly, by a node that has little memory and stays up."""

import contextlib
import random
import re
import resource
import select
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benches.harness import Bench, Row, at_most
from testbed import data
from testbed.data import KIB, MIB
from testbed.far import await_staging
from testbed.node import Node
from testbed.s3 import send, sign
from testbed.server import wait_until
from testbed.stores import SeaweedFS
from testbed.tools import Command

_CAP_MIB = 1024
_DEADLINE_MS = 1000
_SENDERS = 8
# What each group of hoarders sends, and never finishes, is more than the cap.
_HOARDERS = {"heads": 5000, "DeleteObjects bodies": 200}


class _CappedNode(Node):
    """RLIMIT_DATA counts all private writable memory, touched or not. An allocation beyond it aborts the process."""

    def command(self) -> Command:
        return ["prlimit", f"--data={_CAP_MIB * MIB}", *super().command()]


@dataclass(frozen=True)
class _Case:
    name: str
    port: int
    request: bytes


def oversized_and_malformed(bench: Bench) -> Iterator[Row]:
    """Every case is sent by several clients at once: to a quiet node, and beside clients that hoard its memory."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    store = bench.start(SeaweedFS(bench.new_folder()))  # MinIO is unfit for staged writes.
    bucket = store.new_bucket()
    rules = [{"prefix": f"{bucket}/staged/", "stage": "disk", "stage_copies": 1, "guard": "none"}]
    node = bench.start(_CappedNode(bench.new_folder(), store, binary=bench.options.binary, rule=rules))
    await_staging(node)
    cases, body = list(_cases(node, bucket)), data.body(MIB, seed=0)

    def timed(case: _Case) -> float:
        try:
            return _time_answer(case)
        except (OSError, RuntimeError) as error:
            error.add_note(f"The request was {case.name}. The node's log ends:\n{node.log()[-2000:]}")
            raise

    def slowest(work: str) -> Row:
        with ThreadPoolExecutor(_SENDERS) as pool:
            waits = dict.fromkeys(cases, 0.0)
            turns = random.Random(0).sample(cases * _SENDERS, len(cases) * _SENDERS)
            for case, wait in zip(turns, pool.map(timed, turns), strict=True):
                waits[case] = max(waits[case], wait)
        for case in sorted(cases, key=waits.__getitem__)[-3:]:
            print(f"  {work}: {waits[case]:.0f} ms for {case.name}", file=sys.stderr)
        return Row(work, "slowest answer ms", max(waits.values()), "a second", _DEADLINE_MS, at_most(1))

    yield slowest(f"{len(cases)} kinds of bad request")
    unfinished = {
        "heads": b"GET / HTTP/1.1\r\nx: " + b"x" * (250 * KIB),
        "DeleteObjects bodies": _request(node, "POST", f"/{bucket}?delete", b" " * (8 * MIB))[:-1],
    }
    for kind, count in _HOARDERS.items():
        with contextlib.ExitStack() as sockets:
            for _ in range(count):
                hoarder = sockets.enter_context(socket.create_connection(("127.0.0.1", node.port), timeout=30))
                with contextlib.suppress(ConnectionError):  # The node may have turned it away.
                    hoarder.sendall(unfinished[kind])
            yield slowest(f"the same beside {count:,} unfinished {kind}")

    wait_until(lambda: not node.metrics().total("nearside_client_memory_bytes"), "the memory to be given back")
    send("PUT", f"{node.url}/{bucket}/after", node.keys, body=body).ok()
    if send("GET", f"{node.url}/{bucket}/after", node.keys).ok().body != body or "panicked" in node.log():
        raise RuntimeError(f"the node is not well:\n{node.log()[-2000:]}")
    yield Row("all of those", "peak RSS MiB", node.peak_rss_bytes() / MIB, "RLIMIT_DATA", _CAP_MIB, at_most(1))


def _time_answer(case: _Case) -> float:
    """Milliseconds from before the connection until the whole error document, with the sending in between."""
    began, unsent, reply = time.monotonic(), memoryview(case.request), b""
    with socket.create_connection(("127.0.0.1", case.port), timeout=30) as connection:
        connection.setblocking(False)
        while b"</Error>" not in reply:
            readable, writable = _await_ready(connection, wants_to_write=bool(unsent))
            if readable:
                if not (piece := connection.recv(64 * KIB)):
                    raise RuntimeError(f"the connection ended after {reply[:500]!r}")
                reply += piece
            elif writable:
                unsent = unsent[connection.send(unsent[:MIB]) :]
            else:
                raise RuntimeError(f"no error document in {reply[:500]!r}")
    if not re.match(rb"HTTP/1.1 (4\d\d|501|503) ", reply):
        raise RuntimeError(f"no refusal: {reply[:500]!r}")
    return (time.monotonic() - began) * 1000


def _await_ready(connection: socket.socket, wants_to_write: bool) -> tuple[bool, bool]:
    poll = select.poll()
    poll.register(connection, select.POLLIN | (select.POLLOUT if wants_to_write else 0))
    events = sum(event for _, event in poll.poll(30_000))
    return bool(events & ~select.POLLOUT), bool(events & select.POLLOUT)


def _request(node: Node, method: str, target: str, body: bytes, more: Mapping[str, str] | None = None) -> bytes:
    """A signed request. `more` may lie about the body's length."""
    headers = {"host": f"127.0.0.1:{node.port}", **(more or {})}
    if "transfer-encoding" not in headers:
        headers.setdefault("content-length", str(len(body)))
    lines = "".join(f"{n}: {v}\r\n" for n, v in sign(method, node.url + target, node.keys, headers).items())
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode() + body


def _cases(node: Node, bucket: str) -> Iterator[_Case]:
    def plain(method: str, target: str, headers: str = "", body: bytes = b"") -> bytes:
        return f"{method} {target} HTTP/1.1\r\nhost: h\r\n{headers}\r\n".encode() + body

    def signed(method: str, target: str, body: bytes = b"", more: Mapping[str, str] | None = None) -> bytes:
        return _request(node, method, target, body, more)

    def aws_chunked(body: bytes, length: int) -> bytes:
        framing = f"x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER\r\nx-amz-decoded-content-length: {length}"
        return plain("PUT", key, f"{framing}\r\ncontent-length: {len(body)}\r\n", body)

    key, delete = f"/{bucket}/key", f"/{bucket}?delete"
    upload_id = node.s3.create_multipart_upload(Bucket=bucket, Key="staged/key")["UploadId"]
    upload = f"/{bucket}/staged/key?uploadId={upload_id}"
    chunked, endless = {"transfer-encoding": "chunked"}, b"ffffffffff\r\n" + b" " * (16 * MIB)
    form, huge = {"content-type": "multipart/form-data; boundary=b"}, {"content-length": str(2**62)}
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(30))
    names = ";".join(f"h{number:05}" for number in range(30_000))
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{node.keys.access_key}/{stamp[:8]}/us-east-1/s3/aws4_request"
    heads = {
        "random bytes": b"\0" + data.body(MIB, seed=1),
        "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "an endless request line": b"GET /" + b"x" * (16 * MIB),
        "an endless header": b"GET / HTTP/1.1\r\nx: " + b"x" * (16 * MIB),
        "endless empty lines": b"\r\n" * MIB,
        "100,000 headers": plain("GET", key, "a: b\r\n" * 100_000),
        "two lengths": plain("PUT", key, "content-length: 1\r\ncontent-length: 2\r\n"),
        "a length beyond 64 bits": plain("PUT", key, f"content-length: {10**30}\r\n"),
    }
    requests = {
        "a key of 60,000 bytes": signed("GET", f"/{bucket}/{'k' * 60_000}"),
        "30,000 parameters": plain("GET", f"{key}?{'a&' * 30_000}"),
        "a broken escape": plain("GET", f"{key}%zz"),
        "an unknown method": signed("BREW", key),
        "30,000 signed headers": plain(
            "GET",
            key,
            f"x-amz-date: {stamp}\r\nx-amz-content-sha256: UNSIGNED-PAYLOAD\r\nauthorization: AWS4-HMAC-SHA256 "
            f"Credential={scope}, SignedHeaders={names};host, Signature={'0' * 64}\r\n",
        ),
        "a PUT of 4 EiB": signed("PUT", key, more=huge),
        "a staged PUT of 4 EiB": signed("PUT", f"/{bucket}/staged/key", more=huge),
        "a broken HTTP chunk": signed("PUT", key, b"zz\r\n", chunked),
        "an endless aws-chunked line": aws_chunked(b"1" * MIB, 5),
        "an aws-chunk longer than it says": aws_chunked(b"5\r\n" + b"x" * MIB, 5),
        "a delete that says 4 EiB": signed("POST", delete, more=huge),
        "an endless delete": signed("POST", delete, endless, chunked),
        "a delete 2 million deep": signed("POST", delete, b"<a>" * 2_000_000),
        "a delete of 600,000 keys": signed("POST", delete, b"<Key>k</Key>" * 600_000),
        "a delete of 2 million elements": signed("POST", delete, b"<a/>" * 2_000_000),
        "a delete with one key of 8 MB": signed("POST", delete, b"<Key>" + b"&amp;" * 1_600_000 + b"</Key>"),
        "entities that multiply": signed("POST", delete, f"<!DOCTYPE d [{entities}]><Key>&e30;</Key>".encode()),
        "part 4 billion": signed("PUT", f"{upload}&partNumber={2**32 + 1}", b"part"),
        "an endless Complete": signed("POST", upload, endless, chunked),
        "a Complete of 300,000 parts": signed("POST", upload, b"<Part></Part>" * 300_000),
        "a form without a file": signed("POST", f"/{bucket}", b"--b\r\n" + b"x" * (16 * MIB), form),
        "an endless STS call": signed("POST", "/", endless, chunked),
        "an endless hand-in": signed("POST", "/?x-nearside=hand-in", endless, chunked),
        "a hand-in 16,000 deep": signed("POST", "/?x-nearside=hand-in", b'{"a":' + b"[" * 16_000),
    }
    yield from (_Case(name, node.port, request) for name, request in (heads | requests).items())
    admin_port = int(node.admin.rpartition(":")[2])
    yield from (_Case(f"{name} on the admin port", admin_port, request) for name, request in heads.items())

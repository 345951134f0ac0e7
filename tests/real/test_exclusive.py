"""Staging under `exclusive` on three nodes. MinIO and Garage need the fence, and SeaweedFS keeps conditions."""

import contextlib
import http.client
import os
import re
import signal
import socket
import socketserver
import threading
from pathlib import Path

import pytest
from botocore.config import Config
from clients import AwsCli, Pyarrow, S3fs
from cluster_support import await_moves, exclusive_cluster, listing, pending_keys, switch
from support import assert_served, same, stored, write_files

from testbed import data, s3
from testbed.data import KIB, MIB
from testbed.far import command
from testbed.node import origin
from testbed.s3 import send
from testbed.server import wait_until
from testbed.stores import Garage

HELD = {"bandwidth": "1KB/s"}
PART_BYTES = 5 * MIB


def has_port(pid, port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()) in sockets:
                return True
    return False


class Gate(socketserver.ThreadingTCPServer):
    """The nodes' way to the store. It counts what they send, and holds back requests as a broken network would."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), None)
        self.store, self.url = store, f"http://127.0.0.1:{self.server_address[1]}"
        self.sizes, self.held, self.statuses = [], [], []
        self.holds, self.opened = None, threading.Event()
        self.cut_pid, self.restored = None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.opened.set()
        self.restored.set()
        self.shutdown()
        self.server_close()

    def connect(self):
        far = socket.create_connection(("127.0.0.1", self.store.port))
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return far

    def finish_request(self, near, address):
        is_held = threading.Event()

        def carry_replies():
            with contextlib.suppress(OSError):
                while chunk := far.recv(1 << 18):
                    near.sendall(chunk)
                if not is_held.is_set():
                    near.shutdown(socket.SHUT_WR)

        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), self.connect() as far:
            replies = threading.Thread(target=carry_replies, daemon=True)
            replies.start()
            while chunk := near.recv(1 << 18):
                if (holds := self.holds) and (found := re.match(holds, chunk)):
                    is_held.set()
                    self.deliver_late(found[1].decode(), chunk, near)
                    return
                if self.cut_pid and not self.restored.is_set() and has_port(self.cut_pid, address[1]):
                    self.restored.wait()
                self.sizes.append(len(chunk))
                far.sendall(chunk)
            far.shutdown(socket.SHUT_WR)
            replies.join()

    def deliver_late(self, key, request, near):
        """On a new connection, as the store would close an idle one. The sender never gets the reply."""
        length = request.index(b"\r\n\r\n") + 4 + int(re.search(rb"(?i)\ncontent-length: (\d+)", request)[1])
        while len(request) < length and (more := near.recv(1 << 18)):
            request += more
        self.held.append(key)
        self.opened.wait()
        with self.connect() as far, contextlib.closing(http.client.HTTPResponse(far)) as reply:
            far.sendall(request)
            reply.begin()
            reply.read()
        self.statuses.append(reply.status)


@pytest.fixture(params=["minio", "garage", "seaweedfs"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket(store):
    return store.new_bucket()


@pytest.fixture
def gate(store):
    with Gate(store) as gate:
        yield gate


@pytest.fixture
def cluster(gate, start, tmp_path, store, bucket):
    return lambda **more: exclusive_cluster(start, tmp_path, store, bucket, origin=[origin(store, gate.url)], **more)


def put(node, bucket, key, size):
    """With boto3's default checksum. Gives the bytes and the ETag."""
    body = data.body(size, seed=(key, node.port))
    return body, node.s3.put_object(Bucket=bucket, Key=key, Body=body)["ETag"]


def upload(node, bucket, key, size):
    """With the checksums that boto3's `upload_file` sends."""
    body, at = data.body(size, seed=(key, node.port)), {"Bucket": bucket, "Key": key}
    at["UploadId"] = node.s3.create_multipart_upload(**at, ChecksumAlgorithm="CRC32")["UploadId"]
    parts = []
    for number, offset in enumerate(range(0, size, PART_BYTES), 1):
        part = node.s3.upload_part(**at, PartNumber=number, Body=body[offset:][:PART_BYTES], ChecksumAlgorithm="CRC32")
        parts.append({"PartNumber": number, "ETag": part["ETag"], "ChecksumCRC32": part["ChecksumCRC32"]})
    return body, node.s3.complete_multipart_upload(**at, MultipartUpload={"Parts": parts})["ETag"]


def delete(node, bucket, key):
    node.s3.delete_object(Bucket=bucket, Key=key)


def delete_objects(node, bucket, key):
    reply = node.s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key}]})
    assert [entry["Key"] for entry in reply["Deleted"]] == [key]


LATER_CALLS = {
    "small-put": lambda *at: put(*at, 100),
    "staged-put": lambda *at: put(*at, 90 * KIB),
    "upload": lambda *at: upload(*at, 90 * KIB),
    "delete": delete,
    "delete-objects": delete_objects,
}


def assert_holds(server, store, bucket, expected):
    """`expected` has each key's bytes and ETag, or None if it was deleted."""
    # Garage leaves the count of parts off a multipart object's checksum, so boto3 rejects even a direct upload.
    checks = "when_required" if isinstance(store, Garage) else "when_supported"
    reader = s3.client(server.url, store.root, Config(response_checksum_validation=checks))
    objects = {key: written for key, written in expected.items() if written}
    assert listing(server, bucket) == {key: (len(body), etag) for key, (body, etag) in objects.items()}
    for key, (body, etag) in objects.items():
        reply = reader.get_object(Bucket=bucket, Key=key)
        assert reply["ETag"] == etag, key
        assert same(reply["Body"].read(), body), key
    for key in expected.keys() - objects.keys():
        with pytest.raises(reader.exceptions.NoSuchKey):
            reader.get_object(Bucket=bucket, Key=key)


def open_uploads(store, bucket, keys):
    # MinIO lists only by a whole key.
    return [key for key in keys if store.s3.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")]


def test_writes_and_deletes_end_as_acknowledged(cluster, store, bucket):
    first, second, _ = nodes = cluster(staging=HELD)
    expected = {"a b/é": put(first, bucket, "a b/é", 100 * KIB), "parts": upload(first, bucket, "parts", 6 * MIB)}
    for name, call in LATER_CALLS.items():
        for where, node in {"here": first, "there": second}.items():
            key = f"{name}-{where}"
            put(first, bucket, key, 100 * KIB)
            assert key in pending_keys(store, bucket)
            expected[key] = call(node, bucket, key)
    staged = {key for key, written in expected.items() if written and len(written[0]) > 64 * KIB}
    assert pending_keys(store, bucket) == staged
    for node in nodes:
        assert_holds(node, store, bucket, expected)

    command(second, "flush")
    for server in (store, *nodes):
        assert_holds(server, store, bucket, expected)
    await_moves(nodes)
    wait_until(lambda: not open_uploads(store, bucket, expected), "the moves' uploads to go")


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "cut-off"])
def test_a_move_that_arrives_late_undoes_nothing(cluster, gate, store, bucket, is_frozen):
    """Each move is held at its last request, which reaches the store after a later call has been acknowledged."""
    mover, other, _ = nodes = cluster()
    # So that no move waits for the one before it.
    switch(mover, "move_stall_ms", 200)
    gate.holds = rb"(?si)(?:PUT|POST) /[^/]+/([\w-]+).*\r\nif-match:"
    for name in LATER_CALLS:
        put(mover, bucket, f"{name}-over-put", 100 * KIB)
        upload(mover, bucket, f"{name}-over-upload", 100 * KIB)
    keys = pending_keys(store, bucket)
    assert len(keys) == 2 * len(LATER_CALLS)
    wait_until(lambda: set(gate.held) == keys, "each move to send its last request")
    gate.holds = None

    if is_frozen:
        os.kill(mover.pid, signal.SIGSTOP)
    else:
        gate.cut_pid = mover.pid
    try:
        expected = {key: LATER_CALLS[key.partition("-over-")[0]](other, bucket, key) for key in sorted(keys)}
        gate.opened.set()
        wait_until(lambda: len(gate.statuses) == len(gate.held), "the store to answer the late requests")
        assert set(gate.statuses) <= {404, 412}
        assert_holds(other, store, bucket, expected)
    finally:
        os.kill(mover.pid, signal.SIGCONT)
        gate.restored.set()
    await_moves(nodes)
    for server in (store, *nodes):
        assert_holds(server, store, bucket, expected)


def test_a_rename_does_not_wait_and_the_data_crosses_the_link_once(cluster, gate, store, bucket, tmp_path):
    first, second, _ = cluster(staging=HELD)
    # From 8 MiB on, the CLI copies by parts.
    for kind, size in {Pyarrow: MIB, S3fs: MIB, AwsCli: 9 * MIB}.items():
        client, key = kind(first.url, store.root, bucket), f"{kind.__name__}.ckpt"
        source, folder = f"{key}.tmp", tmp_path / key
        write_files(folder, {source: size})
        body = (folder / source).read_bytes()
        gate.sizes.clear()
        client.write(folder)
        assert pending_keys(store, bucket) == {source}

        # Garage has no tags, so the CLI needs this flag there without nearside too.
        flags = ["--copy-props=metadata-directive"] if kind is AwsCli and isinstance(store, Garage) else []
        client.move(source, key, *flags)
        assert pending_keys(store, bucket) == {key}, kind
        assert source not in listing(second, bucket)
        reply = send("GET", f"{second.url}/{bucket}/{key}", store.root)
        assert_served(reply, body, "staged")

        command(first, "flush")
        assert same(stored(store, bucket, key), body)
        assert listing(store, bucket)[key] == (size, reply.headers["etag"])
        # The requests' heads count too.
        assert size < sum(gate.sizes) < size + 300 * KIB, kind

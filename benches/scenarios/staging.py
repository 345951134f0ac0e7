"""A checkpoint to a far bucket must take about as long as one to a near bucket, and little of the node's CPU."""

import base64
import hashlib
import secrets
import socket
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import TYPE_CHECKING

from boto3.s3.transfer import TransferConfig

from benches.harness import Bench, Figures, Row, at_most
from benches.scenarios.cluster import start_cluster
from testbed import data, s3
from testbed.data import MIB
from testbed.far import await_staging, command, staging_settings
from testbed.node import Node
from testbed.relay import Link, Relay
from testbed.stores import SeaweedFS

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_LINK = Link(round_trip_s=0.08, bytes_per_s_in_all=20e6)
_PART_BYTES = 8 * MIB
_PARTS_IN_FLIGHT = 16


def _checkpoint(bench: Bench) -> Path:
    source = bench.new_folder() / "checkpoint"
    with source.open("wb") as file:
        file.writelines(data.chunks(bench.options.checkpoint_bytes, seed=0))
    return source


def _discard(nodes: list[Node], bucket: str, key: str, size: int) -> None:
    """Ends a pending write, whose move would disturb the next round."""
    if sum(node.metrics().total("nearside_pending_bytes") for node in nodes) < size:
        raise RuntimeError("the upload was not staged")
    nodes[0].s3.delete_object(Bucket=bucket, Key=key)
    command(nodes[0], "flush")


def upload(bench: Bench) -> Iterator[Row]:
    """boto3's `upload_file` with its default parts and threads. Each object is deleted before the next is timed."""
    near, far = bench.minio, bench.start(SeaweedFS(bench.new_folder()))
    relay = bench.start(Relay(bench.new_folder(), far.port, _LINK))
    near_bucket, source, size = near.new_bucket(), _checkpoint(bench), bench.options.checkpoint_bytes

    def one_round(client: "S3Client", bucket: str, nodes: list[Node]) -> Figures:
        key, began = secrets.token_hex(8), time.monotonic()
        client.upload_file(str(source), bucket, key, Config=TransferConfig(preferred_transfer_client="classic"))
        seconds = time.monotonic() - began
        if nodes:
            _discard(nodes, bucket, key, size)
        else:
            client.delete_object(Bucket=bucket, Key=key)
        return {"seconds": seconds}

    direct = one_round(s3.client(relay.url, far.root), far.new_bucket(), [])["seconds"]
    for name, stage, copies in (
        ("disk stage, one copy", "disk", 1),
        ("disk stage, two copies", "disk", 2),
        ("bucket stage", near.new_bucket(), 1),
    ):
        bucket, rule = far.new_bucket(), {"stage_copies": copies} if stage == "disk" else {}
        settings = staging_settings(far, relay.url, bucket, near, stage, guard="none", **rule)
        nodes = start_cluster(bench, 3, store=far, **settings) if copies > 1 else [bench.node(far, **settings)]
        for node in nodes:
            await_staging(node)
        staged, to_near = partial(one_round, nodes[0].s3, bucket, nodes), partial(one_round, near.s3, near_bucket, [])
        medians = bench.medians({"nearside": staged, "the near bucket": to_near})
        work = f"{size // MIB} MiB upload, {name}"
        yield (row := medians.row(work, "seconds", "the near bucket", at_most(1.3) if copies > 1 else None))
        yield Row(work, row.measure, row.nearside, "the far bucket (one round)", direct)
        for node in nodes:
            node.stop()


def _send_parts(
    node: Node, bucket: str, key: str, parts: list[bytes], headers: list[dict[str, str]], at_once: int, is_unpaced: bool
) -> None:
    """A client that only sends, so that on few cores its parts really are in flight together."""
    upload_id = node.s3.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
    numbers, etags = deque(range(1, len(parts) + 1)), {}

    def send_on_one_connection(_: int) -> None:
        with closing(HTTPConnection("127.0.0.1", node.port, timeout=120)) as connection, suppress(IndexError):
            connection.connect()
            if is_unpaced:
                connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            while number := numbers.popleft():
                path = f"/{bucket}/{key}?partNumber={number}&uploadId={upload_id}"
                signed = s3.sign("PUT", node.url + path, node.keys, headers[number - 1])
                connection.request("PUT", path, parts[number - 1], signed)
                reply = connection.getresponse()
                s3.Reply(reply.status, {}, reply.read()).ok()
                etags[number] = reply.headers["etag"]

    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(send_on_one_connection, range(at_once)))
    node.s3.complete_multipart_upload(
        Bucket=bucket,
        Key=key,
        UploadId=upload_id,
        MultipartUpload={"Parts": [{"PartNumber": number, "ETag": etags[number]} for number in sorted(etags)]},
    )


def cpu(bench: Bench) -> Iterator[Row]:
    """The node's user and system time from an upload's first call to its last, beside OpenSSL's MD5 of the parts."""
    far, source, size = bench.start(SeaweedFS(bench.new_folder())), _checkpoint(bench), bench.options.checkpoint_bytes
    relay, bucket = bench.start(Relay(bench.new_folder(), far.port, _LINK)), far.new_bucket()
    settings = staging_settings(far, relay.url, bucket, bench.minio, "disk", guard="none", stage_copies=1)
    node = bench.node(far, **settings)
    await_staging(node)
    with source.open("rb") as file:
        parts = list(iter(partial(file.read, _PART_BYTES), b""))
    md5s = [hashlib.md5(part).digest() for part in parts]
    etag = f'"{hashlib.md5(b"".join(md5s)).hexdigest()}-{len(parts)}"'

    def plain_md5() -> Figures:
        began = time.thread_time()
        for part in parts:
            hashlib.md5(part)
        return {"CPU s/GB": (time.thread_time() - began) / size * 1e9}

    def one_round(send: Callable[[str], object]) -> Figures:
        key, before, began = secrets.token_hex(8), node.cpu_seconds(), time.monotonic()
        send(key)
        used, seconds = node.cpu_seconds() - before, time.monotonic() - began
        if node.s3.head_object(Bucket=bucket, Key=key)["ETag"] != etag:
            raise RuntimeError("the ETag is wrong")
        _discard([node], bucket, key, size)
        return {"CPU s/GB": used / size * 1e9, "MB/s": size / seconds / 1e6}

    def sender(header: str, values: list[bytes], at_once: int, is_unpaced: bool = False) -> Callable[[str], object]:
        headers = [{header: base64.b64encode(value).decode()} for value in values]
        return partial(_send_parts, node, bucket, parts=parts, headers=headers, at_once=at_once, is_unpaced=is_unpaced)

    crcs, many = [zlib.crc32(part).to_bytes(4) for part in parts], _PARTS_IN_FLIGHT
    config = TransferConfig(max_concurrency=many, preferred_transfer_client="classic")
    for work, send, target in (
        (f"{many} parts in flight", sender("x-amz-checksum-crc32", crcs, many), at_most(1)),
        (f"{many} parts in flight, with Content-MD5", sender("content-md5", md5s, many), at_most(1)),
        # Over loopback, a sender under BBR sets its pacing timers in the receiver's system calls.
        (f"{many} parts in flight, sent without pacing", sender("x-amz-checksum-crc32", crcs, many, True), None),
        ("one part in flight", sender("x-amz-checksum-crc32", crcs, 1), None),
        (f"boto3, {many} threads, SHA-256", partial(node.s3.upload_file, str(source), bucket, Config=config), None),
    ):
        medians = bench.medians({"nearside": partial(one_round, send), "a plain MD5": plain_md5})
        yield medians.row(f"disk stage, {work}", "CPU s/GB", "a plain MD5", target)

"""A store's bad moments and wasteful readers, each met directly and through nearside.

Each side of each case has a gateway of its own in front of the store, and nearside's side a new node.
"""

import contextlib
import itertools
import math
import re
import secrets
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from pyarrow import fs, parquet

from benches.harness import Bench, Figures, Row, Target, at_least, at_most
from testbed import data, s3
from testbed.data import KIB, MIB
from testbed.far import await_staging, command, staging_settings
from testbed.gateway import Gateway, RefusalError, Request
from testbed.node import Node, origin
from testbed.s3 import REGION, Keys
from testbed.stores import SeaweedFS, Store, policy
from testbed.tools import run

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_READS = 500
_DOWNLOAD = 64 * MIB
_SUCCEEDED, _REQUESTS, _RECEIVED, _FETCHED = "calls that succeed", "origin requests", "MiB received", "MiB fetched"
# boto3 cannot make clients in several threads at once.
_MAKING_CLIENT = threading.Lock()


@dataclass(frozen=True)
class _Side:
    """The way to one bucket: through `node` if there is one, and then through `gateway`."""

    bucket: str
    keys: Keys
    gateway: Gateway
    stage_gateway: Gateway
    node: Node | None
    prefix: str
    """For its writes. A flush would also meet the pointers that other nodes left under its rule."""

    @property
    def url(self) -> str:
        return (self.node or self.gateway).url

    def client(self, tries: int = 3, timeout_s: float = 60, keys: Keys | None = None) -> "S3Client":
        """It asks for no checksums, which would add a HEAD to each cold read and so hide the count of hedges."""
        config = Config(
            retries={"total_max_attempts": tries, "mode": "standard"},
            read_timeout=timeout_s,
            response_checksum_validation="when_required",
        )
        with _MAKING_CLIENT:
            return s3.client(self.url, keys or self.keys, config)

    def read(self, client: "S3Client", key: str, **more: Any) -> bytes:
        return client.get_object(Bucket=self.bucket, Key=key, **more)["Body"].read()

    def download(self, client: "S3Client") -> Figures:
        received = 0
        with contextlib.suppress(BotoCoreError, ClientError):
            for piece in client.get_object(Bucket=self.bucket, Key="download")["Body"].iter_chunks(MIB):
                received += len(piece)
        return {_RECEIVED: received / MIB}

    def fetched_mib(self) -> float:
        if self.node:
            self.node.settle()
        return self.gateway.sent_bytes / MIB


def _succeeds(call: Callable[[], object]) -> bool:
    try:
        call()
    except (Boto3Error, BotoCoreError, ClientError, RuntimeError, subprocess.TimeoutExpired) as error:
        print(f"  a call failed: {str(error).strip()[-300:]}", file=sys.stderr)
        return False
    return True


def _seconds(call: Callable[[], object]) -> float:
    """Infinite if it fails."""
    began = time.monotonic()
    return time.monotonic() - began if _succeeds(call) else math.inf


def _throttle(_: Request | None = None) -> None:
    raise RefusalError(503, "SlowDown")


def _hang_up(_: Request | None = None) -> None:
    raise ConnectionError


def _small_reads(side: _Side, client: "S3Client", stall: Callable[[], None]) -> list[float]:
    side.gateway.begin(lambda request: stall() if request.number % 50 == 0 else None)
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda number: _seconds(partial(side.read, client, f"small/{number}")), range(_READS)))


def _unanswered(side: _Side) -> Figures:
    waits = _small_reads(side, side.client(timeout_s=2), side.gateway.never_answer)
    return {_SUCCEEDED: sum(map(math.isfinite, waits)), _REQUESTS: side.gateway.requests}


def _stalled(side: _Side) -> Figures:
    waits = _small_reads(side, side.client(), partial(time.sleep, 5))
    return {"p99 ms": 1000 * statistics.quantiles(waits, n=100)[-1], _REQUESTS: side.gateway.requests}


def _throttled_download(side: _Side) -> Figures:
    client = side.client()
    until = time.monotonic() + 5
    side.gateway.begin(lambda request: _throttle() if request.number > 1 and time.monotonic() < until else None)
    return side.download(client)


def _throttled_get(side: _Side) -> Figures:
    """The dearest way: the node's HEAD succeeds, and the range has several blocks."""
    side.gateway.begin(lambda request: _throttle() if request.method == "GET" else None)
    _succeeds(partial(side.read, side.client(tries=1), "download", Range=f"bytes=-{_DOWNLOAD}"))
    side.fetched_mib()
    return {_REQUESTS: side.gateway.requests}


def _dropped_connections(side: _Side) -> Figures:
    client, all_open = side.client(tries=2), threading.Barrier(8)

    def meet(_: Request) -> None:
        all_open.wait(60)

    side.gateway.begin(meet)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda count: client.list_objects_v2(Bucket=side.bucket, MaxKeys=count), range(1, 9)))
    dropped_at = time.monotonic()
    side.gateway.begin(lambda request: _hang_up() if request.connected_at < dropped_at else None)
    return {_SUCCEEDED: _succeeds(partial(side.read, client, "small/0")), _REQUESTS: side.gateway.requests}


def _hang_up_after_refusal(request: Request) -> None:
    if request.follows_refusal:
        _hang_up()


def _one_503(side: _Side) -> Figures:
    writes = itertools.count()

    def trouble(request: Request) -> None:
        _hang_up_after_refusal(request)
        if request.method in ("PUT", "POST") and next(writes) == 0:
            _throttle()

    put = partial(side.client().put_object, Bucket=side.bucket, Key=f"{side.prefix}put", Body=bytes(16 * MIB))
    side.gateway.begin(trouble)
    return {"seconds": _seconds(put)}


def _slow_listing(side: _Side) -> Figures:
    side.gateway.begin(lambda _: time.sleep(35))
    listing = partial(side.client(tries=1, timeout_s=150).list_objects_v2, Bucket=side.bucket)
    return {_SUCCEEDED: _succeeds(listing), _REQUESTS: side.gateway.requests}


class _Upload:
    def __init__(self, side: _Side, client: "S3Client") -> None:
        self._client = client
        self._names: dict[str, Any] = {"Bucket": side.bucket, "Key": f"{side.prefix}upload"}
        self._names["UploadId"] = client.create_multipart_upload(**self._names)["UploadId"]
        self._parts: list[Any] = []

    def add_part(self) -> None:
        number = len(self._parts) + 1
        etag = self._client.upload_part(**self._names, PartNumber=number, Body=bytes(5 * MIB))["ETag"]
        self._parts.append({"PartNumber": number, "ETag": etag})

    def complete(self) -> None:
        self._client.complete_multipart_upload(**self._names, MultipartUpload={"Parts": self._parts})


def _unanswered_part(side: _Side) -> Figures:
    client, parts = side.client(), itertools.count()

    def upload_and_flush() -> None:
        upload = _Upload(side, client)
        upload.add_part()
        upload.add_part()
        upload.complete()
        if side.node:
            command(side.node, "flush")

    never = side.gateway.never_answer
    side.gateway.begin(lambda request: never() if "partNumber=2" in request.target and next(parts) == 0 else None)
    return {"seconds": _seconds(upload_and_flush)}


def _broken_stage(hangs: bool, side: _Side) -> Figures:
    """A PUT, and the next part of an open upload."""
    client = side.client(timeout_s=20)
    upload = _Upload(side, client)
    upload.add_part()
    side.stage_gateway.begin(side.stage_gateway.never_answer if hangs else _hang_up)
    put = partial(client.put_object, Bucket=side.bucket, Key=f"{side.prefix}put", Body=bytes(8 * MIB))
    with ThreadPoolExecutor() as pool:
        return {_SUCCEEDED: sum(pool.map(_succeeds, [put, upload.add_part]))}


def _expiring_keys(user: Keys, side: _Side) -> Figures:
    """MinIO's keys last 15 minutes at least, so the gateway names an earlier end and holds them to it."""
    with _MAKING_CLIENT:
        sts = s3.sts_client(side.url, user)
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=10)
    side.gateway.edit_post_reply = partial(
        re.compile(rb"(?<=<Expiration>)[^<]*").sub, f"{end:%Y-%m-%dT%H:%M:%SZ}".encode()
    )
    issued = sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/reader", RoleSessionName="job")["Credentials"]
    client = side.client(keys=Keys(issued["AccessKeyId"], issued["SecretAccessKey"], issued["SessionToken"]))

    def trouble(_: Request) -> None:
        if datetime.now(UTC) >= end:
            raise RefusalError(400, "ExpiredToken")

    side.gateway.begin(trouble)
    body, received = client.get_object(Bucket=side.bucket, Key="long")["Body"], 0
    time.sleep(12)
    with contextlib.suppress(BotoCoreError):
        for piece in body.iter_chunks(MIB):
            received += len(piece)
    return {_RECEIVED: received / MIB}


def _parquet_column(side: _Side) -> Figures:
    keys = side.keys
    files = fs.S3FileSystem(
        access_key=keys.access_key, secret_key=keys.secret_key, region=REGION, endpoint_override=side.url
    )
    seconds = _seconds(partial(parquet.read_table, f"{side.bucket}/table", columns=["c7"], filesystem=files))
    return {_FETCHED: side.fetched_mib(), "seconds": seconds}


def _seeks(side: _Side) -> Figures:
    """The requests of smart_open, which asks for all the rest after a seek, and hangs up at the next."""
    client = side.client()
    for offset in range(MIB, 256 * MIB, 64 * MIB):
        with client.get_object(Bucket=side.bucket, Key="long", Range=f"bytes={offset}-")["Body"] as body:
            body.read(32 * KIB)
    return {_FETCHED: side.fetched_mib()}


def _scanning(side: _Side) -> Figures:
    """Links to one large folder stand for a cache of many millions of blocks."""
    client, node = side.client(), side.node
    if node:
        node.kill()
        (many := node.folder / "many").mkdir()
        (node.folder / "cache/blocks").mkdir(exist_ok=True)
        for number in range(5000):
            (many / str(number)).touch()
            (node.folder / f"cache/blocks/link-{number}").symlink_to(many)
        node.start()
    ranges = (f"bytes={offset}-{offset + 8 * MIB - 1}" for offset in (0, 32 * MIB))
    seconds = sum(_seconds(partial(side.read, client, "long", Range=wanted)) for wanted in ranges) / 2
    if not node:
        return {"seconds a block": seconds, _SUCCEEDED: _succeeds(partial(side.read, client, "download"))}
    if not node.metrics().total("nearside_cache_scanning"):
        print("  note: the scan was over before the reads were", file=sys.stderr)
    where = ["--admin", node.admin]
    warm = partial(run, [node.binary, "warm", f"s3://{side.bucket}/download", *where], side.keys.environment())
    return {"seconds a block": seconds, _SUCCEEDED: _succeeds(warm)}


@dataclass(frozen=True)
class _Case:
    work: str
    run: Callable[[_Side], Figures]
    targets: Mapping[str, Target] = field(default_factory=dict)
    bytes_per_s: float = math.inf
    is_staged: bool = False
    only_waits: bool = True
    """Such cases run side by side."""


def _cases(user: Keys) -> list[_Case]:
    succeeds, whole = {_SUCCEEDED: at_least(1)}, {_RECEIVED: at_least(1)}
    tail = {"p99 ms": at_most(0.2), _REQUESTS: at_most(1.05)}
    return [
        _Case(f"{_READS} cold reads, 1 in 50 unanswered, 3 tries of 2 s", _unanswered, succeeds),
        _Case(f"{_READS} cold reads, 1 in 50 stalled for 5 s", _stalled, tail, only_waits=False),
        _Case("a download, with 503 for 5 s", _throttled_download, whole, 20e6),
        _Case("a throttled GET", _throttled_get, {_REQUESTS: at_most(4)}),
        _Case("a read after 8 idle connections were dropped", _dropped_connections, succeeds),
        _Case("a PUT at 1 MB/s, with a 503 and closed connections", _one_503, {"seconds": at_most(0.5)}, 1e6, True),
        _Case("a listing that takes 35 s", _slow_listing, succeeds),
        _Case("an upload and flush, 1 part unanswered", _unanswered_part, {"seconds": at_most(1)}, is_staged=True),
        _Case("writes while the stage's bucket hangs", partial(_broken_stage, True), succeeds, is_staged=True),
        _Case("writes while the stage's bucket is dead", partial(_broken_stage, False), succeeds, is_staged=True),
        _Case("a download that outlasts its keys", partial(_expiring_keys, user), whole),
        _Case("pyarrow, 1 of 25 cold columns", _parquet_column, {_FETCHED: at_most(3)}, 50e6, only_waits=False),
        _Case("4 seeks of smart_open, 32 KiB each", _seeks, {}, 50e6, only_waits=False),
        _Case("cold reads and `warm` during the cache's scan", _scanning, succeeds, 50e6, only_waits=False),
    ]


def _fill(store: Store, bucket: str, table_bytes: int) -> None:
    put, rows = partial(store.s3.put_object, Bucket=bucket), table_bytes // 25 // 8
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: put(Key=f"small/{number}", Body=data.body(16 * KIB, number)), range(_READS)))
    put(Key="download", Body=data.body(_DOWNLOAD, "download"))
    put(Key="long", Body=data.body(256 * MIB, "long"))
    buffers = {f"c{number}": pyarrow.py_buffer(data.body(8 * rows, number)) for number in range(25)}
    columns = {name: pyarrow.Array.from_buffers(pyarrow.int64(), rows, [None, it]) for name, it in buffers.items()}
    file = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table(columns), file, math.ceil(rows / 8), use_dictionary=False, compression="none")
    put(Key="table", Body=file.getvalue().to_pybytes())


def beside_direct(bench: Bench) -> Iterator[Row]:
    near, far = bench.minio, bench.start(SeaweedFS(bench.new_folder()))
    bucket, far_bucket = near.new_bucket(), far.new_bucket()
    user = near.new_user(policy(["s3:GetObject"], [f"{bucket}/*"]))
    _fill(near, bucket, bench.options.cold_bytes // 5)

    def new_side(case: _Case, has_node: bool, stack: contextlib.ExitStack) -> _Side:
        store = far if case.is_staged else near
        gateway = stack.enter_context(Gateway(store.port, case.bytes_per_s))
        stage_gateway, node = stack.enter_context(Gateway(near.port)), None
        prefix = f"{secrets.token_hex(8)}/"
        if has_node and case.is_staged:
            settings = staging_settings(far, gateway.url, far_bucket, near, near.new_bucket(), guard="none")
            settings["origin"][0]["endpoint"] = stage_gateway.url
            settings["rule"][0]["prefix"] += prefix
            gateway.begin(_hang_up_after_refusal)
            node = Node(bench.new_folder(), far, binary=bench.options.binary, **settings)
            node.start()
            stack.callback(node.kill)
            await_staging(node)
        elif has_node:
            node = stack.enter_context(
                Node(
                    bench.new_folder(),
                    near,
                    binary=bench.options.binary,
                    users=[user],
                    origin=[origin(near, gateway.url)],
                )
            )
            node.settle()
        return _Side(far_bucket if case.is_staged else bucket, store.root, gateway, stage_gateway, node, prefix)

    cases = _cases(user)
    figures: dict[tuple[str, bool], Figures] = {}
    turns = [(case, has_node) for case in cases for has_node in (True, False)]
    for batch in [
        [turn for turn in turns if turn[0].only_waits],
        *([turn] for turn in turns if not turn[0].only_waits),
    ]:
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(batch)) as pool:
            sides = {(case.work, has_node): (case, new_side(case, has_node, stack)) for case, has_node in batch}
            running = {name: pool.submit(case.run, side) for name, (case, side) in sides.items()}
            for name, future in running.items():
                figures[name] = future.result()
                print(f"  {name[0]}, {'nearside' if name[1] else 'direct'}: {figures[name]}", file=sys.stderr)
    for case in cases:
        for measure, ours in figures[case.work, True].items():
            theirs = figures[case.work, False][measure]
            yield Row(case.work, measure, float(ours), "direct", float(theirs), case.targets.get(measure))

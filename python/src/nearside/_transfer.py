"""Objects as files: written in parallel parts and read in parallel ranges, with a bound on memory."""

import contextlib
import io
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

import boto3
import botocore.exceptions
from botocore.config import Config

from nearside._get import RANGE_BYTES, retry_broken_body
from nearside._url import split

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import CompletedPartTypeDef

_THREADS = 8
_FIRST_PART_BYTES = 16 << 20
# The size is unknown at the start, and an upload has at most 10,000 parts. With this it can hold about 1 TB.
_PARTS_PER_DOUBLING = 2000
# A smaller file waits in memory and is sent in one request.
_SMALL_BYTES = 1 << 20


class Folder:
    """The objects under `s3://BUCKET/PREFIX/`, and the threads that move them."""

    def __init__(self, url: str) -> None:
        self.bucket, prefix = split(url)
        self.prefix = prefix.rstrip("/") + "/" if prefix.rstrip("/") else ""
        # Each part carries a CRC32, so hashing it for the signature as well would only cost time.
        config = Config(max_pool_connections=_THREADS + 1, s3={"payload_signing_enabled": False})
        self.s3: S3Client = boto3.Session().client("s3", config=config)
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="nearside")

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self.s3.close()

    def url(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def address(self, name: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.prefix + name}

    def read_text(self, name: str) -> str | None:
        """`None` only if the store says that there is no such key."""
        try:
            return self.s3.get_object(**self.address(name))["Body"].read().decode()
        except self.s3.exceptions.NoSuchKey:
            return None

    def listing(self, subfolder: str) -> dict[str, tuple[int, str]]:
        """The size and the ETag of each object, by name."""
        paginator = self.s3.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self.bucket, Prefix=f"{self.prefix}{subfolder}/")
        entries = (entry for page in pages for entry in page.get("Contents", []))
        return {entry["Key"].removeprefix(self.prefix): (entry["Size"], entry["ETag"]) for entry in entries}


class Upload:
    """A file to write to. No object appears or changes until `commit`."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._object = folder.address(name)
        self._id: str | None = None
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._sending: deque[Future[CompletedPartTypeDef]] = deque()
        self._sent: list[CompletedPartTypeDef] = []
        self.error: Exception | None = None
        """Why `write` failed. PyTorch replaces that error with one of its own."""

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.error:
                part_bytes = _FIRST_PART_BYTES << (self._part_count() // _PARTS_PER_DOUBLING)
                room = part_bytes - self._unsent_bytes
                piece, rest = bytes(rest[:room]), rest[room:]
                self._unsent.append(piece)
                self._unsent_bytes += len(piece)
                if self._unsent_bytes == part_bytes:
                    self._send_part()
        except Exception as error:
            self.error = error
            raise
        return size

    def flush(self) -> None:
        """PyTorch calls this, but a part cannot be sent before it is full."""

    def finish(self) -> None:
        """Returns once the store has all parts."""
        if self._unsent_bytes > (0 if self._id else _SMALL_BYTES):
            self._send_part()
        self._await_parts(leave=0)

    def commit(self) -> None:
        s3 = self._folder.s3
        if self._id is None:
            s3.put_object(**self._object, Body=b"".join(self._unsent))
        else:
            s3.complete_multipart_upload(**self._object, UploadId=self._id, MultipartUpload={"Parts": self._sent})
            self._id = None

    def abort(self) -> None:
        """Frees the parts of an upload that was not committed, if the store can be reached."""
        wait([part for part in self._sending if not part.cancel()])
        if self._id is not None:
            with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                self._folder.s3.abort_multipart_upload(**self._object, UploadId=self._id)

    def _part_count(self) -> int:
        return len(self._sent) + len(self._sending)

    def _send_part(self) -> None:
        if self._id is None:
            self._id = self._folder.s3.create_multipart_upload(**self._object)["UploadId"]
        self._await_parts(leave=_THREADS - 1)
        body, self._unsent, self._unsent_bytes = b"".join(self._unsent), [], 0
        self._sending.append(self._folder.threads.submit(self._put_part, self._id, self._part_count() + 1, body))

    def _put_part(self, upload_id: str, number: int, body: bytes) -> "CompletedPartTypeDef":
        # botocore keeps a request in a reference cycle for a while. Closing the stream lets its bytes go now.
        with io.BytesIO(body) as stream:
            reply = self._folder.s3.upload_part(**self._object, UploadId=upload_id, PartNumber=number, Body=stream)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def _await_parts(self, leave: int) -> None:
        while len(self._sending) > leave:
            self._sent.append(self._sending.popleft().result())


class Download(io.RawIOBase):
    """One version of an object as a seekable file that reads ahead."""

    def __init__(self, folder: Folder, name: str, size: int, etag: str) -> None:
        self._folder = folder
        self._object: dict[str, Any] = folder.address(name) | {"IfMatch": etag}
        self._size = size
        self._position = 0
        self._ranges: OrderedDict[int, Future[bytes]] = OrderedDict()
        self.error: Exception | None = None
        """Why `readinto` failed. PyTorch replaces that error with one of its own."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % RANGE_BYTES
        try:
            data = self._range_at(self._position - offset)
        except Exception as error:
            self.error = error
            raise
        target = memoryview(buffer).cast("B")
        piece = memoryview(data)[offset : offset + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._keep_latest(0)
        super().close()

    def _range_at(self, first: int) -> bytes:
        for start in range(first, self._size, RANGE_BYTES)[:_THREADS]:
            if start not in self._ranges:
                self._ranges[start] = self._folder.threads.submit(self._fetch, start)
            self._ranges.move_to_end(start)
        # Two more than the window, for the zip directory at the file's end and for a step back.
        self._keep_latest(_THREADS + 2)
        return self._ranges[first].result()

    def _keep_latest(self, count: int) -> None:
        while len(self._ranges) > count:
            self._ranges.popitem(last=False)[1].cancel()

    def _fetch(self, start: int) -> bytes:
        end = min(start + RANGE_BYTES, self._size)

        def get() -> bytes:
            data = self._folder.s3.get_object(**self._object, Range=f"bytes={start}-{end - 1}")["Body"].read()
            if len(data) != end - start:
                raise botocore.exceptions.IncompleteReadError(actual_bytes=len(data), expected_bytes=end - start)
            return data

        return retry_broken_body(get)

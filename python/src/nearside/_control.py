"""nearside's own calls on its S3 port."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

import boto3
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError, NoCredentialsError

from nearside._url import split

# The node sends a line every second, so one that is silent for this long is stuck.
_PATIENCE_S = 60.0
_MAX_ERROR_BYTES = 64 << 10
_FAILURES_SHOWN = 10


def flush(prefix: str, *, timeout: float | None = None) -> None:
    """Returns once every write under `s3://BUCKET/PREFIX` that any node has acknowledged is at the origin.

    Raises `TimeoutError` after `timeout` seconds, botocore's `ClientError` if the call is refused, `ConnectionError`
    if the node is out of reach, and `RuntimeError` if a write cannot be moved.
    """
    _call("flush", prefix, timeout)


def warm(prefix: str, *, pin: bool = False, everywhere: bool = False, timeout: float | None = None) -> None:
    """Returns once the objects under `s3://BUCKET/PREFIX` are in the cluster's cache.

    With `pin` they stay until `evict`. With `everywhere` each node gets a copy, as suits a model. It fails as `flush`
    does, and with `ClientError` if the prefix holds nothing or does not fit.
    """
    switches = [name for name, is_on in (("pin", pin), ("everywhere", everywhere)) if is_on]
    progress = _call("warm", prefix, timeout, switches)
    if everywhere and not progress.get("copies"):
        raise RuntimeError(f"the node's release has no `everywhere`, so it loaded one copy of {prefix}")


def evict(prefix: str, *, timeout: float | None = None) -> None:
    """Drops `s3://BUCKET/PREFIX` from every node's cache, and unpins it. It fails as `flush` does."""
    _call("evict", prefix, timeout)


def _call(name: str, prefix: str, timeout: float | None, switches: Sequence[str] = ()) -> dict[str, Any]:
    """Gives the last line of progress."""
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
    deadline = time.monotonic() + (timeout or math.inf)
    late = TimeoutError(f"the {name} of {prefix} did not end within {timeout} s")
    request = _signed_request(name, prefix, switches)
    try:
        with _send(name, request, min(timeout or math.inf, _PATIENCE_S)) as lines:
            for line in lines:
                progress: dict[str, Any] = json.loads(line)
                if progress["done"]:
                    _raise_failures(name, prefix, progress["failures"], progress.get("failed", 0))
                    return progress
                if time.monotonic() >= deadline:
                    raise late
    except urllib3.exceptions.HTTPError as error:
        if time.monotonic() >= deadline:
            raise late from error
        raise ConnectionError(f"the {name} of {prefix} lost nearside: {error}") from error
    raise ConnectionError(f"nearside hung up before the {name} of {prefix} had ended")


def _signed_request(name: str, prefix: str, switches: Sequence[str]) -> AWSRequest:
    bucket, key = split(prefix)
    session = boto3.Session()
    credentials = session.get_credentials()
    if credentials is None:
        raise NoCredentialsError
    settings = session.client("s3").meta
    endpoint = settings.endpoint_url.rstrip("/")
    if (urlsplit(endpoint).hostname or "").endswith(".amazonaws.com"):
        raise ConnectionError(f"{name} needs nearside: run the job under `nearside exec`, or set AWS_ENDPOINT_URL_S3")
    query = urlencode({"x-nearside": name, "prefix": key} | dict.fromkeys(switches, "true"), quote_via=quote)
    request = AWSRequest("POST", f"{endpoint}/{quote(bucket)}?{query}")
    S3SigV4Auth(credentials.get_frozen_credentials(), "s3", settings.region_name).add_auth(request)
    return request


@contextlib.contextmanager
def _send(name: str, request: AWSRequest, patience_s: float) -> Iterator[Iterator[bytes]]:
    with urllib3.PoolManager(ca_certs=os.environ.get("AWS_CA_BUNDLE"), timeout=patience_s, retries=False) as pool:
        reply = pool.request("POST", str(request.url), headers=dict(request.headers.items()), preload_content=False)
        with contextlib.closing(reply):
            if reply.status != 200 or reply.headers.get("content-type") != "application/jsonl":
                raise _refusal(name, reply.status, reply.read(_MAX_ERROR_BYTES))
            yield _lines(reply.stream())


def _lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n")
        yield from whole


def _refusal(name: str, status: int, document: bytes) -> ClientError:
    fields = {"Code": str(status), "Message": "The reply is not a nearside's."}
    with contextlib.suppress(ElementTree.ParseError):
        fields |= {child.tag: child.text or "" for child in ElementTree.fromstring(document)}
    if status != 403 and fields["Code"] != "NoSuchBucket" and not fields["Message"].startswith("nearside"):
        fields["Message"] += " (Is the endpoint a nearside?)"
    response: Any = {"Error": fields, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(response, name)


def _raise_failures(name: str, prefix: str, failures: list[str], count: int) -> None:
    if failures:
        unshown = max(count, len(failures)) - _FAILURES_SHOWN
        more = f"; and {unshown} more" if unshown > 0 else ""
        raise RuntimeError(f"the {name} of {prefix} failed: {'; '.join(failures[:_FAILURES_SHOWN])}{more}")

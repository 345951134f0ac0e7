"""Stores read a name or a parameter each in their own way, and a node must not change what they answer."""

from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from urllib.parse import quote, urlencode

import pytest
from botocore.auth import HmacV1QueryAuth, S3SigV4Auth, S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from testbed.node import Node
from testbed.s3 import REGION, Keys, send
from testbed.stores import Garage, Store

POINTER_BYTES = 613


@pytest.fixture(params=["minio", "seaweedfs", "garage"])
def store(request: pytest.FixtureRequest, start: Callable[..., Store]) -> Store:
    found: Store = start(Garage) if request.param == "garage" else request.getfixturevalue(request.param)
    return found


@pytest.fixture
def node(start: Callable[..., Node], store: Store) -> Node:
    return start(Node, store)


def presign(url: str, keys: Keys, version: int, headers: dict[str, str]) -> str:
    """A URL for a PUT that carries the headers as parameters."""
    credentials = Credentials(keys.access_key, keys.secret_key)
    if version == 2:
        request = AWSRequest("PUT", url, headers=headers)
        HmacV1QueryAuth(credentials).add_auth(request)
    else:
        request = AWSRequest("PUT", f"{url}?{urlencode(headers, quote_via=quote)}")
        S3SigV4QueryAuth(credentials, "s3", REGION).add_auth(request)
    return str(request.url)


@pytest.mark.parametrize("version", [2, 4])
def test_a_presigned_url_keeps_its_headers(store: Store, node: Node, version: int) -> None:
    path = f"/{store.new_bucket()}/k"

    def put(claimed: bytes) -> int:
        checksum = b64encode(sha256(claimed).digest()).decode()
        headers = {"x-amz-meta-step": "7", "x-amz-checksum-sha256": checksum}
        return send("PUT", presign(node.url + path, store.root, version, headers), body=b"body").status

    assert put(b"other") == 400
    assert send("HEAD", store.url + path, store.root).status == 404
    assert put(b"body") == 200
    assert send("HEAD", store.url + path, store.root).headers["x-amz-meta-step"] == "7"


def test_metadata_in_a_url_need_not_be_ascii(store: Store, node: Node) -> None:
    path = f"/{store.new_bucket()}/k"
    send("PUT", presign(node.url + path, store.root, 4, {"x-amz-meta-name": "é b"}), body=b"body").ok()
    assert send("HEAD", store.url + path, store.root).headers["x-amz-meta-name"].encode("latin-1").decode() == "é b"


class Latin1Auth(S3SigV4Auth):
    """Signs the bytes that `http.client` sends for a header."""

    def string_to_sign(self, request: AWSRequest, canonical_request: str) -> str:
        start = super().string_to_sign(request, canonical_request).rsplit("\n", 1)[0]
        return f"{start}\n{sha256(canonical_request.encode('latin-1')).hexdigest()}"


def test_a_signed_header_need_not_be_utf8(start: Callable[..., Node], minio: Store) -> None:
    path = f"/{minio.new_bucket()}/k"
    request = AWSRequest("PUT", start(Node, minio).url + path, {"x-amz-meta-name": "café"}, b"body")
    Latin1Auth(Credentials(minio.root.access_key, minio.root.secret_key), "s3", REGION).add_auth(request)
    send("PUT", str(request.url), headers=dict(request.headers), body=b"body").ok()
    assert send("GET", minio.url + path, minio.root).body == b"body"


SOURCES = ["e?f", "h#i", "only?x", "only#x", "p+q", "p q", "100%", "a//b", "a/../e", "e/", "a\\b", "e?versionId=", "no"]


def test_a_copy_gets_the_stores_own_answer(store: Store, node: Node) -> None:
    bucket = store.new_bucket()
    for key in ["e", "e?f", "h", "h#i", "only?x", "only#x", "p+q", "p q", "100%", "a/b"]:
        store.s3.put_object(Bucket=bucket, Key=key, Body=key.encode())

    def copy(url: str, source: str) -> tuple[int, str | None, bytes | None]:
        reply = send("PUT", f"{url}/{bucket}/copy", store.root, {"x-amz-copy-source": f"{bucket}/{source}"}, b"")
        copied = send("GET", f"{store.url}/{bucket}/copy", store.root).body if reply.status == 200 else None
        store.s3.delete_object(Bucket=bucket, Key="copy")
        return reply.status, reply.error_code, copied

    assert {source: copy(node.url, source) for source in SOURCES} == {
        source: copy(store.url, source) for source in SOURCES
    }


def test_a_listing_keeps_objects_of_a_pointers_size(store: Store, node: Node) -> None:
    bucket, keys = store.new_bucket(), ["bell\a", "line\rend", "p q", "p+q", " s"]
    for key in keys:
        store.s3.put_object(Bucket=bucket, Key=key, Body=key.encode().ljust(POINTER_BYTES))
    for query in ["list-type=2", "list-type=2&encoding-type=url"]:
        direct, through = (send("GET", f"{url}/{bucket}?{query}", store.root).body for url in (store.url, node.url))
        assert direct.count(b"<Contents>") == len(keys)
        assert through == direct


def test_seaweedfs_copies_no_pointer_under_any_spelling(start: Callable[..., Node], seaweedfs: Store) -> None:
    bucket = seaweedfs.new_bucket()
    rule = {"prefix": f"{bucket}/", "stage": "disk", "stage_copies": 1, "stage_min_size": "1KiB", "guard": "none"}
    node = start(Node, seaweedfs, rule=[rule], staging={"bandwidth": "100B/s"})
    spellings = {"e?f": "e?f", "h#i": "h#i", "9%": "9%", "a/b": "a\\b", "c": "x/../c", "d": "d/", "v": "v?versionId="}
    for key, source in spellings.items():
        body = key.encode().ljust(64 << 10)
        node.s3.put_object(Bucket=bucket, Key=key, Body=body)
        assert seaweedfs.s3.head_object(Bucket=bucket, Key=key)["ContentLength"] == POINTER_BYTES
        send("PUT", f"{node.url}/{bucket}/copy", seaweedfs.root, {"x-amz-copy-source": f"{bucket}/{source}"}, b"").ok()
        assert seaweedfs.s3.head_object(Bucket=bucket, Key="copy")["ContentLength"] == len(body), source

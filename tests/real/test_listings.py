"""Cached listings, held against the stores' own."""

import itertools

import pytest
import s3fs
from support import assert_refused

from testbed import s3
from testbed.node import Node
from testbed.s3 import REGION, send
from testbed.stores import policy

NAMES = ["a", "a b", "a+b", "a-b", "a&<b>'\"", "é~*", "100%", "b\tc"]
KEYS = [f"{folder}{name}.bin" for folder in ("", "a/", "a/b c/", "a-/", "é/") for name in NAMES] + ["empty/"]
# Cursors, which a store may fill in as it likes.
OPAQUE = {"ResponseMetadata", "ContinuationToken", "NextContinuationToken", "Marker", "NextMarker"}


def cached(start, store, bucket, keys, **settings):
    for key in keys:
        store.s3.put_object(Bucket=bucket, Key=key, Body=b"" if key.endswith("/") else key.encode())
    return start(Node, store, rule=[{"prefix": f"{bucket}/", "list_max_age": "10m"}], **settings)


def pages(client, call, **arguments):
    found = client.get_paginator(call).paginate(**arguments)
    return [{name: value for name, value in page.items() if name not in OPAQUE} for page in found]


def listed(node, source):
    return node.metrics().total("nearside_listings_total", source=source)


def test_boto3_gets_minios_own_pages(start, minio, bucket):
    node = cached(start, minio, bucket, KEYS)
    forms = [("list_objects", {}), ("list_objects_v2", {}), ("list_objects_v2", {"FetchOwner": True})]
    for (call, more), prefix, delimiter, size in itertools.product(
        forms, ["", "a", "a/b c/", "empty/", "none"], ["", "/"], [4, 1000]
    ):
        arguments = {"Bucket": bucket, "Prefix": prefix, "Delimiter": delimiter, "MaxKeys": size, **more}
        assert pages(node.s3, call, **arguments) == pages(minio.s3, call, **arguments), (call, arguments)
    assert (listed(node, "miss"), listed(node, "bypass")) == (10, 0)
    for more in ({"StartAfter": "a/a+b"}, {"StartAfter": "a/a", "Delimiter": "/"}, {"MaxKeys": 2000}):
        assert pages(node.s3, "list_objects_v2", Bucket=bucket, **more) == pages(
            minio.s3, "list_objects_v2", Bucket=bucket, **more
        )


def test_a_marker_that_minio_gave_goes_on(start, minio, bucket):
    node = cached(start, minio, bucket, ["1", "10", "2"])
    node.s3.list_objects(Bucket=bucket)
    marker = minio.s3.list_objects(Bucket=bucket, MaxKeys=1)["NextMarker"]
    assert [entry["Key"] for entry in node.s3.list_objects(Bucket=bucket, Marker=marker)["Contents"]] == ["10", "2"]


def test_s3fs_walks_from_the_cache_and_sees_its_writes(start, minio, bucket):
    node = cached(start, minio, bucket, KEYS)
    options = {"key": minio.root.access_key, "secret": minio.root.secret_key, "use_listings_cache": False}
    through, direct = (
        s3fs.S3FileSystem(endpoint_url=server.url, client_kwargs={"region_name": REGION}, **options)
        for server in (node, minio)
    )

    def seen(files):
        return list(files.walk(bucket, detail=True)), files.find(bucket, detail=True), files.glob(f"{bucket}/a/*.bin")

    assert seen(through) == seen(direct)
    before = node.metrics().total("nearside_origin_requests_total", method="GET")
    assert seen(through) == seen(direct)
    assert node.metrics().total("nearside_origin_requests_total", method="GET") == before
    through.pipe(f"{bucket}/new/folder/k", b"new")
    through.rm(f"{bucket}/é", recursive=True)
    assert seen(through) == seen(direct)


def test_minios_policy_decides_who_lists_what(start, minio, bucket):
    only = {"StringEquals": {"s3:prefix": ["a/"], "s3:delimiter": ["/"]}}
    user = minio.new_user(policy(["s3:ListBucket"], [bucket], Condition=only))
    node = cached(start, minio, bucket, ["a/k", "b/k"], users=[user])
    for query in ("delimiter=%2F&list-type=2&prefix=b%2F", "list-type=2&prefix=a%2F", "prefix=a%2F"):
        send("GET", f"{node.url}/{bucket}?{query}", minio.root).ok()
        assert_refused(send("GET", f"{node.url}/{bucket}?{query}", user))
    arguments = {"Bucket": bucket, "Prefix": "a/", "Delimiter": "/"}
    expected = pages(node.s3, "list_objects_v2", **arguments)
    misses = listed(node, "miss")
    assert pages(s3.client(node.url, user), "list_objects_v2", **arguments) == expected
    assert listed(node, "miss") == misses


@pytest.mark.parametrize("delimiter", ["", "/"])
def test_seaweedfs_lists_the_same_in_whatever_order_it_has(start, seaweedfs, delimiter):
    bucket = seaweedfs.new_bucket()
    node = cached(start, seaweedfs, bucket, KEYS[:-1])

    def names(client):
        found = pages(client, "list_objects_v2", Bucket=bucket, Delimiter=delimiter, MaxKeys=7)
        keys = [entry["Key"] for page in found for entry in page.get("Contents", [])]
        return keys, [entry["Prefix"] for page in found for entry in page.get("CommonPrefixes", [])]

    assert names(node.s3) == names(node.s3) == names(seaweedfs.s3)

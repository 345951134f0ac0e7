"""The stores other than MinIO, and a slow link."""

import time

import pytest
from support import assert_served, keys_in, put, same, stored

from testbed import data
from testbed.data import MIB
from testbed.node import Node, origin
from testbed.relay import Link, Relay
from testbed.s3 import send
from testbed.server import wait_until


@pytest.mark.parametrize("kind", ["seaweedfs", "garage"])
def test_write_list_and_read(kind, start, request):
    store = request.getfixturevalue(kind)
    bucket, body = store.new_bucket(), data.body(MIB, seed="store")
    writer, reader = start(Node, store), start(Node, store)
    writer.s3.put_object(Bucket=bucket, Key="a b/é", Body=body)
    assert same(stored(store, bucket, "a b/é"), body)
    assert keys_in(reader, bucket) == ["a b/é"]
    for source in ("miss", "hit"):
        assert_served(send("GET", f"{reader.url}/{bucket}/a%20b/%C3%A9", store.root), body, source)
        reader.settle()


def test_a_change_in_place_through_seaweedfs_filer_is_seen(start, seaweedfs):
    node, bucket = start(Node, seaweedfs), seaweedfs.new_bucket()
    old, url = put(seaweedfs, bucket, "k", MIB), f"{node.url}/{bucket}/k"
    assert_served(send("GET", url, node.keys), old, "miss")
    node.settle()
    before = seaweedfs.s3.head_object(Bucket=bucket, Key="k")
    wait_until(lambda: time.time() > before["LastModified"].timestamp() + 1.1, "the next second")
    assert send("PUT", f"{seaweedfs.filer_url}/buckets/{bucket}/k?offset=4096", body=b"changed").status < 300
    new = old[:4096] + b"changed" + old[4103:]
    assert same(stored(seaweedfs, bucket, "k"), new)
    assert seaweedfs.s3.head_object(Bucket=bucket, Key="k")["ETag"] == before["ETag"]
    assert_served(send("GET", url, node.keys), new, "miss")


def test_hits_within_max_age_do_not_need_the_link(start, minio, bucket):
    body = put(minio, bucket, "object", 2 * MIB)
    link = Link(round_trip_s=0.08, bytes_per_s_in_all=10e6)
    relay = start(Relay, minio.port, link)
    node = start(Node, minio, origin=[origin(minio, relay.url)], rule=[{"prefix": f"{bucket}/", "max_age": "1h"}])
    url = f"{node.url}/{bucket}/object"

    began = time.monotonic()
    assert_served(send("GET", url, node.keys), body, "miss")
    assert time.monotonic() - began > len(body) / link.bytes_per_s_in_all, "the read did not cross the link"
    node.settle()
    relay.stop()
    assert_served(send("GET", url, node.keys), body, "hit")
    assert send("GET", f"{url}-not-cached", node.keys).status in (502, 503)


def test_a_multipart_object_can_be_copied_on_seaweedfs(start, seaweedfs):
    """SeaweedFS refuses such an object's own ETag as a copy's condition, which nearside adds."""
    node, key = start(Node, seaweedfs), {"Bucket": seaweedfs.new_bucket(), "Key": "source"}
    upload = key | {"UploadId": node.s3.create_multipart_upload(**key)["UploadId"]}
    etag = node.s3.upload_part(**upload, PartNumber=1, Body=b"part")["ETag"]
    node.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": etag}]})
    node.s3.copy_object(Bucket=key["Bucket"], Key="copy", CopySource=key)
    assert stored(seaweedfs, key["Bucket"], "copy") == b"part"

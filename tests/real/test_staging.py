"""Write acceleration, with SeaweedFS as the far origin and MinIO as the near bucket."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO

import pytest
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError
from clients import AwsCli, Obstore, Pyarrow, Rclone, RustSdk, S3fs, S5cmd
from support import add_printed_policy, assert_files, assert_served, doctor, keys_in, same, stored, write_files

from testbed import data
from testbed.data import KIB, MIB
from testbed.far import await_staging, command, probed_rule, staging_settings, staging_status
from testbed.node import Node
from testbed.relay import Link, Relay
from testbed.s3 import send
from testbed.server import wait_until

KILL_ROUNDS = int(os.environ.get("NEARSIDE_TEST_KILL_ROUNDS", "3"))
HELD = {"bandwidth": "1KB/s"}
IN_PARTS = TransferConfig(multipart_threshold=5 * MIB, multipart_chunksize=5 * MIB, preferred_transfer_client="classic")


class NamedNode(Node):
    """Nodes that share a name take each other's writes for their own."""

    def start(self):
        self.env["NEARSIDE_CLUSTER_NAME"] = f"node-{self.port}"
        super().start()


class Site:
    """One far bucket, and the stage that its nodes share."""

    def __init__(self, start, far, near, kind):
        self.start, self.far, self.near = start, far, near
        self.bucket = far.new_bucket()
        self.stage = "disk" if kind == "disk" else near.new_bucket()
        self.relay = start(Relay, far.port, Link(round_trip_s=0.01, bytes_per_s_in_all=50e6))

    def node(self, staging=None, guard="none", **rule):
        rule = {"guard": guard, "stage_min_size": "64KiB", **rule}
        settings = staging_settings(self.far, self.relay.url, self.bucket, self.near, self.stage, **rule)
        return self.start(NamedNode, self.far, staging=staging or {}, shutdown_grace="1s", **settings)

    def staging_node(self, **options):
        node = self.node(**options)
        await_staging(node)
        return node

    def staged(self, node):
        if self.stage != "disk":
            return keys_in(self.near, self.stage)
        return [path.name for path in (node.folder / "state/stage").rglob("*") if path.is_file()]

    def await_empty_stage(self, node):
        """A flush ends when the data is at the origin, and the stage is freed after that."""
        wait_until(lambda: self.staged(node) == [], "the stage to be freed", timeout_s=30)


@pytest.fixture(params=["disk", "bucket"])
def site(request, start, seaweedfs, minio):
    return Site(start, seaweedfs, minio, request.param)


@pytest.fixture
def shared(start, seaweedfs, minio):
    return Site(start, seaweedfs, minio, "bucket")


def described(s3, bucket, key):
    head = s3.head_object(Bucket=bucket, Key=key)
    return {name: head.get(name) for name in ("ContentLength", "ETag", "ContentType", "Metadata", "StorageClass")}


@pytest.mark.parametrize("size", [MIB, 11 * MIB], ids=["put", "multipart"])
def test_a_staged_write_ends_as_a_direct_one_would(site, size):
    writer, far, bucket = site.staging_node(staging=HELD), site.far, site.bucket
    body = data.body(size, seed=size)
    extras = {"ContentType": "application/x-weights", "Metadata": {"step": "7"}, "Tagging": "run=a&kind=full"}
    far.s3.upload_fileobj(BytesIO(body), bucket, "direct", extras, Config=IN_PARTS)
    expected = described(far.s3, bucket, "direct")

    writer.s3.upload_fileobj(BytesIO(body), bucket, "a b/é", extras, Config=IN_PARTS)
    assert far.s3.head_object(Bucket=bucket, Key="a b/é")["ContentLength"] == 613
    reader = writer if site.stage == "disk" else site.staging_node()
    assert_served(send("GET", f"{reader.url}/{bucket}/a%20b/%C3%A9", far.root), body, "staged")
    assert described(reader.s3, bucket, "a b/é") == expected
    for listing in (reader.s3.list_objects, reader.s3.list_objects_v2):
        (entry,) = listing(Bucket=bucket, Prefix="a b/")["Contents"]
        assert (entry["Size"], entry["ETag"]) == (size, expected["ETag"])

    command(writer, "flush")
    assert same(stored(far, bucket, "a b/é"), body)
    assert described(far.s3, bucket, "a b/é") == expected
    tags = far.s3.get_object_tagging(Bucket=bucket, Key="a b/é")["TagSet"]
    assert {tag["Key"]: tag["Value"] for tag in tags} == {"run": "a", "kind": "full"}
    site.await_empty_stage(writer)
    assert not far.s3.list_multipart_uploads(Bucket=bucket, Prefix="a b/").get("Uploads")


@pytest.mark.parametrize("kind", [AwsCli, S5cmd, Rclone, Pyarrow, S3fs, Obstore, RustSdk])
def test_each_client_is_staged(kind, shared, tmp_path):
    files = {"small": 100 * KIB, "folder/large.bin": 13 * MIB}
    node = shared.staging_node(staging=HELD)
    client = kind(node.url, shared.far.root, shared.bucket)
    write_files(tmp_path / "source", files)
    client.write(tmp_path / "source")
    metrics = node.metrics()
    assert metrics.total("nearside_staged_writes_total") == len(files), metrics.text
    client.read(tmp_path / "pending")
    assert_files(tmp_path / "pending", files)
    command(node, "flush")
    for key in files:
        assert same(stored(shared.far, shared.bucket, key), (tmp_path / "source" / key).read_bytes())
    shared.await_empty_stage(node)


def test_a_policy_is_no_guard_on_seaweedfs_as_a_direct_copy_passes_it(shared):
    node = shared.node(guard="auto", staging=HELD)
    assert "direct readers" in probed_rule(node)["reason"]
    printed = doctor(node)
    assert printed.returncode == 1
    add_printed_policy(shared.far, shared.bucket, printed.stdout)
    node.stop()
    printed = doctor(node)
    assert printed.returncode == 1
    assert "a direct client could copy or rename a pointer" in printed.stdout
    assert "Set exclusive = true" in printed.stdout

    node.start()
    assert "could copy or rename a pointer; set exclusive = true" in probed_rule(node)["reason"]
    body = data.body(MIB, seed="guard")
    node.s3.put_object(Bucket=shared.bucket, Key="key", Body=body)
    assert same(stored(shared.far, shared.bucket, "key"), body)
    assert keys_in(shared.far, shared.bucket) == ["key"]


def test_doctor_fails_a_stage_that_expires_objects(shared):
    rule = {"ID": "tidy", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 30}}
    shared.near.s3.put_bucket_lifecycle_configuration(Bucket=shared.stage, LifecycleConfiguration={"Rules": [rule]})
    printed = doctor(shared.node())
    assert printed.returncode == 1
    assert "lifecycle rule expires" in printed.stdout


@pytest.mark.parametrize(("kind", "reason"), [("minio", "create a missing key"), ("garage", "wrong ETag")])
def test_an_origin_that_cannot_keep_the_promise_gets_writes_straight(kind, reason, start, request):
    store = request.getfixturevalue(kind)
    bucket, body = store.new_bucket(), data.body(9 * MIB, seed=kind)
    node = start(Node, store, rule=[{"prefix": f"{bucket}/", "stage": "disk", "stage_copies": 1, "guard": "none"}])
    assert reason in probed_rule(node)["reason"]
    assert reason in command(node, "status")
    node.s3.put_object(Bucket=bucket, Key="key", Body=body)
    assert same(stored(store, bucket, "key"), body)
    assert keys_in(store, bucket) == ["key"]


def test_if_none_match_from_two_nodes_has_one_winner(shared):
    nodes = [shared.staging_node(), shared.staging_node()]
    for number in range(10):
        bodies = [data.body(100 * KIB, seed=(number, node.port)) for node in nodes]

        def create(node, body, key=number):
            return send("PUT", f"{node.url}/{shared.bucket}/{key}", node.keys, {"If-None-Match": "*"}, body).status

        with ThreadPoolExecutor() as pool:
            statuses = list(pool.map(create, nodes, bodies))
        assert sorted(statuses) == [200, 412]
        assert same(stored(nodes[0], shared.bucket, str(number)), bodies[statuses.index(200)])


def churn(node, bucket, key, allowed, rng):
    """Writes and deletes one key until the node dies. `allowed` follows what the key may then hold."""
    with suppress(BotoCoreError, ClientError):
        while True:
            body = None if rng.random() < 0.3 else data.body(rng.choice([100 * KIB, MIB, 6 * MIB]), rng.random())
            allowed.append(body)
            if body is None:
                node.s3.delete_object(Bucket=bucket, Key=key)
            else:
                node.s3.upload_fileobj(BytesIO(body), bucket, key, Config=IN_PARTS)
            del allowed[:-1]


def test_kill_9_loses_no_acknowledged_write_and_brings_none_back(site):
    rng = random.Random(4)
    node = site.staging_node(stage_overwrites=True)
    staged_writes = 0
    for number in range(KILL_ROUNDS):
        keys = {f"{number}/{name}": [None] for name in "ab"}
        writers = [
            threading.Thread(target=churn, args=(node, site.bucket, key, allowed, random.Random(rng.random())))
            for key, allowed in keys.items()
        ]
        node.s3  # noqa: B018 - made once, before the threads share it
        for writer in writers:
            writer.start()
        time.sleep(rng.uniform(0.2, 1.0))
        staged_writes += node.metrics().total("nearside_staged_writes_total")
        node.kill()
        for writer in writers:
            writer.join()
        # With a bucket stage, the node and its disk never return.
        if site.stage == "disk":
            node.start()
        else:
            node = site.node(stage_overwrites=True)
        await_staging(node)
        command(node, "flush", f"s3://{site.bucket}/{number}/")
        for key, allowed in keys.items():
            reply = send("GET", f"{site.far.url}/{site.bucket}/{key}", node.keys)
            found = None if reply.status == 404 else reply.ok().body
            assert any(same(found, body) for body in allowed), f"{key} holds {found and len(found)} bytes"
    assert staged_writes > 0
    assert staging_status(node)["stuck"] == []

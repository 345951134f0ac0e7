"""From the last release's binary to this one. No read here is retried."""

import datetime
import itertools
import json
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from cluster_support import await_peers, pending_keys, status
from support import (
    add_printed_policy,
    assert_served,
    assume_role,
    cluster_tables,
    doctor,
    keys_in,
    put,
    reader_of,
    same,
    stored,
    warm,
)
from upgrade_support import PART_BYTES, until_staging

from testbed import data
from testbed.far import await_staging, command, probed_rule, staging_settings
from testbed.node import Node, origin
from testbed.relay import Link, Relay
from testbed.s3 import send
from testbed.server import wait_until
from testbed.tools import last_release, nearside_binary, run

CHECKPOINT = data.body(1 << 20, seed="checkpoint")
DAY = 86400
HELD = {"bandwidth": "1KB/s"}


def read(node, bucket, key, keys=None):
    return send("GET", f"{node.url}/{bucket}/{key}", keys or node.keys)


def upgrade(node):
    """As `systemctl restart` does it, which leaves the pending writes where they are."""
    node.signal_and_wait(signal.SIGUSR2)
    node.binary = nearside_binary()
    node.start()


@contextmanager
def reading(nodes, bucket, objects):
    """Reads all objects through each of the nodes, from before the block until after it."""
    stopping, rounds = threading.Event(), dict.fromkeys(nodes, 0)

    def repeat(node):
        while not stopping.is_set():
            for key, body in objects.items():
                assert same(read(node, bucket, key).ok().body, body)
            rounds[node] += 1

    def go_on():
        before = dict(rounds)
        wait_until(lambda: any(loop.done() for loop in loops) or all(rounds[n] > before[n] + 1 for n in nodes), "reads")

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(repeat, node) for node in nodes]
        try:
            go_on()
            yield
            go_on()
        finally:
            stopping.set()
    for loop in loops:
        loop.result()


def test_a_rolling_upgrade_fails_no_read_and_leaves_none_stale(start, seaweedfs, tmp_path):
    bucket, tables = seaweedfs.new_bucket(), cluster_tables(tmp_path, 3)
    rules = [
        {"prefix": f"{bucket}/checkpoints/", "stage": "disk", "stage_min_size": "64KiB", "guard": "none"},
        {"prefix": f"{bucket}/fixed/", "max_age": "forever"},
    ]
    nodes = [start(Node, seaweedfs, binary=last_release(), rule=rules, staging=HELD, cluster=one) for one in tables]
    shards = {f"shard-{number}": put(seaweedfs, bucket, f"shard-{number}", 300_000) for number in range(6)}

    def stages(node):
        """An old node could not read a write with two copies."""
        return node.binary == last_release() or all(other.binary == node.binary for other in nodes)

    def write_on(node):
        if stages(node):
            return until_staging(node.s3, seaweedfs, bucket, CHECKPOINT)
        assert "release 0.1" in probed_rule(node)["reason"]
        key = f"checkpoints/{secrets.token_hex(4)}"
        node.s3.put_object(Bucket=bucket, Key=key, Body=CHECKPOINT)
        assert same(stored(seaweedfs, bucket, key), CHECKPOINT)
        return key

    def check_across(writer, reader):
        key = write_on(writer)
        assert reader.s3.head_object(Bucket=bucket, Key=key)["ContentLength"] == len(CHECKPOINT)
        assert reader.s3.list_objects_v2(Bucket=bucket, Prefix=key)["Contents"][0]["Size"] == len(CHECKPOINT)
        assert same(read(reader, bucket, key).ok().body, CHECKPOINT)
        # The cap keeps a write pending for a quarter of an hour, unless the read has hurried it.
        has_moved = seaweedfs.s3.head_object(Bucket=bucket, Key=key)["ContentLength"] == len(CHECKPOINT)
        assert has_moved == (writer.binary != reader.binary or not stages(writer))

        for body in (secrets.token_bytes(100), secrets.token_bytes(100)):
            writer.s3.put_object(Bucket=bucket, Key="fixed/latest", Body=body)
            wait_until(lambda body=body: read(reader, bucket, "fixed/latest").ok().body == body, "the write to show")

    await_peers(nodes)
    for node in nodes:
        others = [other for other in nodes if other is not node]
        objects = shards | {write_on(holder): CHECKPOINT for holder in nodes}
        with reading(others, bucket, objects):
            upgrade(node)
            await_peers(nodes)
        with reading(nodes, bucket, objects):
            for writer, reader in itertools.permutations(nodes, 2):
                check_across(writer, reader)
        named = [problem.split()[1] for problem in status(node)["problems"] if problem.startswith("OLD ")]
        assert sorted(named) == [other.config["cluster"]["name"] for other in nodes if other.binary != node.binary]


def test_old_and_new_nodes_with_certificates_stay_one_pool(start, minio, bucket, certificates, tmp_path):
    files = {name: getattr(certificates, name) for name in ("cert_file", "key_file", "ca_file")}
    nodes = [
        start(Node, minio, binary=binary, cluster=table | files)
        for table, binary in zip(cluster_tables(tmp_path, 2), (last_release(), nearside_binary()), strict=True)
    ]
    wait_until(lambda: all(status(node)["peers"]["pooled"] == 1 for node in nodes), "the nodes to pool")
    for key in map(str, range(30)):
        body = put(minio, bucket, key, 100_000)
        assert all(same(read(node, bucket, key).ok().body, body) for node in nodes)
    assert all(node.metrics().total("nearside_peer_sent_bytes_total") for node in nodes)


def assert_nothing_fetched(node):
    metrics = node.metrics()
    assert metrics.total("nearside_origin_requests_total", method="HEAD") > 0
    assert metrics.total("nearside_origin_requests_total", method="GET") == 0
    assert metrics.total("nearside_origin_received_bytes_total") == 0
    assert metrics.total("nearside_cache_damaged_blocks_total") == 0


@pytest.mark.parametrize(("name", "is_versioned"), [("minio", False), ("minio", True), ("seaweedfs", False)])
def test_the_cache_stays_warm(start, request, name, is_versioned):
    store = request.getfixturevalue(name)
    bucket = store.new_bucket()
    if is_versioned:
        store.s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    node = start(Node, store, binary=last_release())
    objects = {key: put(store, bucket, key, size) for key, size in {"small": 1000, "blocks": 17 << 20}.items()}
    for key in objects:
        warm(node, bucket, key, node.keys)
    piece = put(store, bucket, "sliced", 4 << 20)[300_000:400_000]

    def read_slice():
        reply = send("GET", f"{node.url}/{bucket}/sliced", node.keys, headers={"Range": "bytes=300000-399999"})
        assert same(reply.ok().body, piece)
        return reply.source

    assert read_slice() == "miss"
    node.settle()

    # The second start meets whatever the first has made of the old files.
    for _ in range(2):
        upgrade(node)
        node.settle()
        for key, body in [*objects.items()] * 2:
            assert_served(read(node, bucket, key), body, "hit")
        assert read_slice() == "hit"
        node.settle()
        assert_nothing_fetched(node)
    for key in objects:
        store.s3.put_object(Bucket=bucket, Key=key, Body=objects[key][::-1])
        assert_served(read(node, bucket, key), objects[key][::-1], "miss")


def test_a_clusters_blocks_keep_their_owners(start, minio, bucket, tmp_path):
    nodes = [start(Node, minio, binary=last_release(), cluster=table) for table in cluster_tables(tmp_path, 2)]
    await_peers(nodes)
    objects = {f"shard-{number}": put(minio, bucket, f"shard-{number}", 100_000) for number in range(30)}
    run([last_release(), "warm", f"s3://{bucket}/", "--admin", nodes[0].admin], minio.root.environment())
    for node in nodes:
        node.settle()
        upgrade(node)
        node.settle()
    await_peers(nodes)
    for node, (key, body) in itertools.product(nodes, objects.items()):
        assert same(read(node, bucket, key).ok().body, body)
    for node in nodes:
        assert node.metrics().total("nearside_reads_total", source="peer") > 0
        assert_nothing_fetched(node)


def test_pins_and_saved_keys_open_whole(start, minio, bucket):
    node = start(Node, minio, binary=last_release())
    body = put(minio, bucket, "pinned/shard", 1 << 20)
    run([node.binary, "warm", f"s3://{bucket}/pinned/", "--pin", "--admin", node.admin], node.keys.environment())
    node.settle()
    job, pins = assume_role(node.url, node.keys, reader_of(bucket)), status(node)["cache"]["pins"]
    pinned_bytes = node.metrics().total("nearside_cache_pinned_bytes")
    assert pins
    assert pinned_bytes >= len(body)

    upgrade(node)
    node.settle()
    assert_served(read(node, bucket, "pinned/shard", job), body, "hit")
    assert status(node)["cache"]["pins"] == pins
    assert node.metrics().total("nearside_cache_pinned_bytes") == pinned_bytes
    assert_nothing_fetched(node)


def test_access_notes_open_whole_also_those_not_yet_sent(start, seaweedfs):
    bucket = seaweedfs.new_bucket()
    link = start(Relay, seaweedfs.port, Link())
    rule = [{"prefix": f"{bucket}/", "archive_after": "60d"}]
    node = start(Node, seaweedfs, binary=last_release(), rule=rule, origin=[origin(seaweedfs, link.url)])
    objects = {key: put(seaweedfs, bucket, key, 1 << 20) for key in ("sent", "unsent", "idle")}

    def read_on_day_51(key):
        send("POST", f"http://{node.admin}/testing/clock_offset_s?value={51 * DAY}").ok()
        assert same(read(node, bucket, key).ok().body, objects[key])

    read_on_day_51("sent")
    node.stop()
    node.start()
    read_on_day_51("unsent")
    link.stop()
    node.stop(grace_s=60)
    (left,) = json.loads((node.folder / "state/access.json").read_text())["rules"].values()
    assert left["unsent"]

    link.start()
    upgrade(node)
    wait_until(lambda: node.metrics().total("nearside_access_saves_total", outcome="ok"), "the notes to be sent")
    node.stop()
    day = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(days=62)
    tier = [node.binary, "tier", "--config", node.folder / "nearside.toml", "--json", "--dry-run", f"--as-of={day}"]
    (report,) = json.loads(run(tier, node.keys.environment()))["rules"]
    assert [report[name]["objects"] for name in ("warm", "archive")] == [2, 1]


@pytest.mark.parametrize("key", [{"stage_copies": 1}, {"exclusive": True}], ids=lambda key: next(iter(key)))
def test_the_last_release_refuses_the_new_keys(start, minio, bucket, key):
    rules = [{"prefix": f"{bucket}/", "stage": "disk", **key}]
    with pytest.raises(RuntimeError, match="exited") as failure:
        start(Node, minio, binary=last_release(), rule=rules)
    assert f"unknown key `{next(iter(key))}`" in failure.value.__notes__[0]
    start(Node, minio, rule=rules)


@pytest.mark.parametrize(
    ("kind", "guard", "reason"),
    [
        ("disk", "none", "stage_copies = 2 needs 2 nodes"),
        ("bucket", "none", None),
        ("disk", "auto", "could copy or rename a pointer"),
        ("bucket", "auto", "could copy or rename a pointer"),
    ],
)
def test_pending_writes_and_an_open_upload_open_whole(start, seaweedfs, minio, kind, guard, reason):
    """The config stays as it was. `reason` is why new writes then go through."""
    bucket, stage = seaweedfs.new_bucket(), "disk" if kind == "disk" else minio.new_bucket()
    settings = staging_settings(seaweedfs, seaweedfs.url, bucket, minio, stage, guard=guard, stage_min_size="64KiB")
    settings["rule"][0].pop("stage_copies", None)
    node = start(Node, seaweedfs, binary=last_release(), staging=HELD, **settings)
    if guard == "auto":
        node.stop()
        add_printed_policy(seaweedfs, bucket, doctor(node).stdout)
        node.start()
    await_staging(node)
    parts = [data.body(PART_BYTES, seed=number) for number in (1, 2)]

    def begin(key):
        upload = node.s3.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        return {"Bucket": bucket, "Key": key, "UploadId": upload}

    def add(upload, number):
        etag = node.s3.upload_part(**upload, PartNumber=number, Body=parts[number - 1])["ETag"]
        return {"PartNumber": number, "ETag": etag}

    node.s3.put_object(Bucket=bucket, Key="put", Body=CHECKPOINT, Metadata={"step": "7"})
    done, still_open = begin("done"), begin("open")
    node.s3.complete_multipart_upload(**done, MultipartUpload={"Parts": [add(done, 1), add(done, 2)]})
    first = add(still_open, 1)

    upgrade(node)
    found = probed_rule(node)["reason"]
    assert reason in found if reason else found is None
    assert pending_keys(seaweedfs, bucket) == {"put", "done"}
    assert [part["ETag"] for part in node.s3.list_parts(**still_open)["Parts"]] == [first["ETag"]]
    node.s3.complete_multipart_upload(**still_open, MultipartUpload={"Parts": [first, add(still_open, 2)]})
    objects = {"put": CHECKPOINT, "done": b"".join(parts), "open": b"".join(parts)}
    # Under a rule that no longer stages, the open upload has gone on at the origin.
    pending = {"put", "done"} if reason else set(objects)
    assert pending_keys(seaweedfs, bucket) == pending
    for key, body in objects.items():
        reply = read(node, bucket, key).ok()
        assert same(reply.body, body)
        assert (reply.source == "staged") == (key in pending)
    command(node, "flush")
    for key, body in objects.items():
        assert same(stored(seaweedfs, bucket, key), body)
    assert seaweedfs.s3.head_object(Bucket=bucket, Key="put")["Metadata"] == {"step": "7"}
    assert seaweedfs.s3.get_object_tagging(Bucket=bucket, Key="put")["TagSet"] == []
    if kind == "bucket":
        held = ("data/", "writes/", "parts/")
        wait_until(lambda: not any(key.startswith(held) for key in keys_in(minio, stage)), "the stage to be freed", 30)

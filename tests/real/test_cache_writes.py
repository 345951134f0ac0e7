"""`cache_writes` on MinIO: a resume fetches nothing back."""

import pytest
from clients import AwsCli, Boto3
from support import assert_files, cluster_tables, write_files

from testbed.data import MIB
from testbed.node import Node
from testbed.server import wait_until

CHECKPOINT = {"step-1/.metadata": 700, "step-1/rank-0.distcp": 7 * MIB, "step-1/rank-1.distcp": 43 * MIB + 1}


@pytest.mark.parametrize("kind", [Boto3, AwsCli])
def test_a_resume_on_another_node_fetches_nothing_back(kind, start, minio, bucket, tmp_path):
    rule = [{"prefix": f"{bucket}/", "cache_writes": True}]
    nodes = [start(Node, minio, cluster=member, rule=rule) for member in cluster_tables(tmp_path, 2)]
    wait_until(lambda: all(node.metrics().total("nearside_peers", state="pooled") == 1 for node in nodes), "a pool")
    write_files(tmp_path / "saved", CHECKPOINT)
    kind(nodes[0].url, minio.root, bucket).write(tmp_path / "saved")
    nodes[0].settle()
    assert nodes[0].metrics().total("nearside_cached_write_bytes_total") == sum(CHECKPOINT.values())

    before = minio.sent_bytes()
    kind(nodes[1].url, minio.root, bucket).read(tmp_path / "resumed")
    assert_files(tmp_path / "resumed", CHECKPOINT)
    sent = minio.sent_bytes() - before
    print(f"MinIO sent {sent} bytes for a resume of {sum(CHECKPOINT.values())}")
    assert all(node.metrics().total("nearside_read_bytes_total", source="miss") == 0 for node in nodes)
    assert sent < 64 << 10, "more than a listing and validations"

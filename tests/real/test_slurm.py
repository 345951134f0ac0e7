"""The scripts in deploy/slurm, called as slurmd calls them."""

import getpass
import os
import subprocess

import pytest
from cluster_support import exclusive_cluster, pending_keys, switch
from support import assert_served, put, same, stored
from upgrade_support import slowly_staged, until_staging

from testbed import data
from testbed.node import Node, origin
from testbed.relay import Link, Relay
from testbed.s3 import send
from testbed.tools import REPO


def call(script, node, **variables):
    # A logger of our own keeps the tests out of the machine's syslog.
    (node.folder / "logger").write_text('#!/bin/sh\necho "$@" >&2\n')
    (node.folder / "logger").chmod(0o755)
    env = node.env | {
        "PATH": f"{node.folder}:{node.binary.parent}:{os.defpath}",
        "NEARSIDE_ADMIN": node.admin,
        "NEARSIDE_CONFIG": str(node.folder / "nearside.toml"),
        "NEARSIDE_STATE_DIR": str(node.config["state_dir"]),
        "NEARSIDE_USER": getpass.getuser(),
        "SLURM_JOB_ID": "42",
    }
    return subprocess.run([REPO / "deploy/slurm" / script], env=env | variables, capture_output=True, text=True)


def test_the_prolog_fails_only_a_node_whose_nearside_is_down(node):
    assert (call("prolog", node, NEARSIDE_DRAIN_ON_FAILURE="yes").stderr) == ""
    node.stop()
    failed = call("prolog", node)
    assert failed.returncode == 1
    assert "job 42: nearside does not answer" in failed.stderr


@pytest.mark.parametrize(("drain", "status"), [("no", 0), ("yes", 1)])
def test_a_failed_doctor_or_flush_drains_the_node_only_if_asked_to(node, drain, status):
    prolog = call("prolog", node, NEARSIDE_CONFIG="/nonexistent.toml", NEARSIDE_DRAIN_ON_FAILURE=drain)
    node.stop()
    epilog = call("epilog", node, NEARSIDE_DRAIN_ON_FAILURE=drain)
    assert (prolog.returncode, epilog.returncode) == (status, status)
    assert "nearside doctor failed" in prolog.stderr
    assert "nearside flush failed" in epilog.stderr


def test_the_task_prolog_warms_once_and_never_fails_the_job(node, minio, bucket):
    body = put(minio, bucket, "set/shard", 1 << 20)
    job = {"AWS_ENDPOINT_URL": node.url, "NEARSIDE_WARM": f"s3://no-such-bucket/ s3://{bucket}/set/"}
    assert call("task-prolog", node, SLURM_PROCID="1", **job).stdout == ""
    first = call("task-prolog", node, SLURM_PROCID="0", **job)
    failure, last = first.stdout.splitlines()
    assert failure.startswith("print nearside warm s3://no-such-bucket/ failed: ")
    assert (first.returncode, last) == (0, "unset NEARSIDE_WARM")
    node.settle()
    assert_served(send("GET", f"{node.url}/{bucket}/set/shard", node.keys), body, "hit")
    assert call("task-prolog", node).stdout == "export AWS_ENDPOINT_URL=http://127.0.0.1:7373\n"


def test_the_epilog_returns_once_staged_writes_are_at_the_origin(start, seaweedfs):
    bucket, body = seaweedfs.new_bucket(), data.body(2 << 20, seed="checkpoint")
    node = start(Node, seaweedfs, **slowly_staged(bucket))
    key = until_staging(node.s3, seaweedfs, bucket, body)
    assert call("epilog", node, NEARSIDE_DRAIN_ON_FAILURE="yes").returncode == 0
    assert same(stored(seaweedfs, bucket, key), body)


def test_the_epilog_fails_for_an_only_copy_whatever_the_operator_has_chosen(start, minio, bucket, tmp_path):
    link, body = start(Relay, minio.port, Link()), data.body(1 << 20, seed="checkpoint")
    settings = {"origin": [origin(minio, link.url)], "staging": {"bandwidth": "1KB/s"}}
    node, *peers = exclusive_cluster(start, tmp_path, minio, bucket, **settings)
    switch(node, "move_stall_ms", 500)
    node.s3.put_object(Bucket=bucket, Key="checkpoint", Body=body)
    assert pending_keys(minio, bucket) == {"checkpoint"}
    link.stop()

    def epilog(drain):
        done = call("epilog", node, NEARSIDE_DRAIN_ON_FAILURE=drain, NEARSIDE_FLUSH_TIMEOUT="1s")
        return done.returncode, "on this node's disk alone" in done.stderr

    assert [epilog("no"), epilog("yes")] == [(0, False), (1, False)]
    for peer in peers:
        peer.kill()
    assert [epilog("no"), epilog("yes")] == [(1, True), (1, True)]
    node.kill()
    assert [epilog("no"), epilog("yes")] == [(1, True), (1, True)]

    link.start()
    node.start()
    assert epilog("yes") == (0, False)
    assert same(stored(minio, bucket, "checkpoint"), body)

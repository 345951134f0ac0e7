"""Each store words its refusals differently, and `nearside doctor` must read them all."""

import json

import pytest
from support import doctor, keys_in

from testbed.far import probed_rule
from testbed.node import Node, identity
from testbed.s3 import Keys


def failures(node):
    done = doctor(node, "--quick", "--json")
    found = [check["found"] for check in json.loads(done.stdout)["checks"] if check["outcome"] == "fail"]
    assert done.returncode == (1 if found else 0)
    return "\n".join(found)


@pytest.mark.parametrize("kind", ["minio", "seaweedfs", "garage"])
def test_doctor_tells_sound_keys_from_wrong_ones(kind, start, request):
    store = request.getfixturevalue(kind)
    bucket = store.new_bucket()
    store.s3.put_object(Bucket=bucket, Key="set/one", Body=b"1")
    rules = [{"prefix": f"{bucket}/set/", "max_age": "1h"}]
    assert failures(start(Node, store, rule=rules)) == ""
    for keys, cause in [
        (Keys(store.root.access_key, "a-wrong-secret"), "the secret is wrong"),
        (Keys("GK000000000000000000000000", "a-secret"), "does not know the access key"),
    ]:
        assert cause in failures(start(Node, store, rule=rules, identity=[identity(keys)]))


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [("minio", "can fence a move"), ("seaweedfs", "keeps conditions"), ("garage", "can fence a move")],
)
def test_doctor_asks_for_exclusive_and_then_passes(kind, verdict, start, request):
    store = request.getfixturevalue(kind)
    bucket = store.new_bucket()

    def examine(**more):
        node = start(Node, store, rule=[{"prefix": f"{bucket}/", "stage": "disk", **more}])
        probed_rule(node)
        return doctor(node)

    refused = examine(stage_copies=1)
    assert refused.returncode == 1
    assert "Set exclusive = true" in refused.stdout
    passed = examine(stage_copies=1, exclusive=True)
    assert passed.returncode == 0, passed.stdout
    assert f"the origin {verdict}; no client may go to it directly" in passed.stdout
    alone = examine(exclusive=True)
    assert alone.returncode == 1
    assert "stage_copies = 2 needs a cluster" in alone.stdout
    assert keys_in(store, bucket) == []

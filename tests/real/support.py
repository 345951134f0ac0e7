"""Steps and checks that several test files share."""

import json
import secrets
import subprocess
from pathlib import Path

from testbed import data
from testbed.s3 import Keys, send, sts_client
from testbed.server import free_port
from testbed.stores import policy


def reader_of(bucket, prefix=""):
    return policy(["s3:GetObject"], [f"{bucket}/{prefix}*"])


def writer_of(bucket, prefix=""):
    return policy(["s3:GetObject", "s3:PutObject"], [f"{bucket}/{prefix}*"])


def assume_role(url, keys, rights):
    role = {"RoleArn": "arn:aws:iam::123456789012:role/job", "RoleSessionName": "job"}
    found = sts_client(url, keys).assume_role(**role, Policy=json.dumps(rights))["Credentials"]
    return Keys(found["AccessKeyId"], found["SecretAccessKey"], found["SessionToken"])


def doctor(node, *flags):
    arguments = [node.binary, "doctor", *flags, "--config", node.folder / "nearside.toml"]
    return subprocess.run(arguments, env=node.env, capture_output=True, text=True, timeout=120)


def add_printed_policy(store, bucket, printed):
    found, _ = json.JSONDecoder().raw_decode(printed, printed.index("{"))
    store.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(found))


def put(store, bucket, key, size):
    """Writes an object straight to the store, and returns its bytes."""
    body = data.body(size, seed=key)
    store.s3.put_object(Bucket=bucket, Key=key, Body=body)
    return body


def stored(store, bucket, key):
    return store.s3.get_object(Bucket=bucket, Key=key)["Body"].read()


def keys_in(store, bucket):
    return [entry["Key"] for entry in store.s3.list_objects_v2(Bucket=bucket).get("Contents", [])]


def assert_served(reply, body, source):
    assert (reply.status, reply.source) == (200, source), reply.body[:500]
    assert same(reply.body, body), f"{len(reply.body)} bytes that differ from the {len(body)} expected"


def assert_refused(reply, code="AccessDenied"):
    assert (reply.status, reply.error_code) == (403, code)


def same(left, right):
    """Keeps pytest from printing a comparison of megabytes."""
    return left == right


def warm(node, bucket, key, keys):
    """Reads an object until it is a hit, and returns its URL at the node."""
    url = f"{node.url}/{bucket}/{key}"
    body = send("GET", url, keys).ok().body
    node.settle()
    assert_served(send("GET", url, keys), body, "hit")
    return url


def write_files(folder: Path, sizes):
    for name, size in sizes.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(data.chunks(size, seed=name))


def assert_files(folder: Path, sizes):
    """The folder holds what `write_files` writes, and nothing else."""
    found = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    assert found == sizes
    for name, size in sizes.items():
        assert same((folder / name).read_bytes(), data.body(size, seed=name)), f"{name} has other bytes"


def cluster_tables(folder, count):
    secret, peers = folder / "secret", [f"127.0.0.1:{free_port()}" for _ in range(count)]
    secret.write_text(secrets.token_hex(32))
    return [{"name": f"n{n}", "listen": at, "peers": peers, "secret_file": secret} for n, at in enumerate(peers)]

"""PyTorch and DeepSpeed on two gloo ranks. The ranks' side is in training_job.py."""

import contextlib
import http.client
import json
import signal
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from support import keys_in, reader_of, stored

import nearside
from testbed import training
from testbed.data import MIB
from testbed.far import await_staging, staging_settings
from testbed.node import Node
from testbed.tools import clean_environment

KILLED = -signal.SIGKILL


@pytest.fixture
def job(tmp_path):
    """Runs a function of training_job.py, and gives what each rank reported."""

    def job(function, endpoint, keys, exits=(0, 0), **arguments):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        script = Path(__file__).with_name("training_job.py")
        command = [training.python(), script, folder, function, json.dumps(arguments, default=str)]
        subprocess.run(command, env=clean_environment() | training.environment(endpoint, keys), cwd=folder, check=True)
        assert json.loads((folder / "exits.json").read_text()) == list(exits)
        return [json.loads(path.read_text()) for path in sorted(folder.glob("[01].json"))]

    return job


def become(monkeypatch, node, keys):
    for name, value in training.environment(node.url, keys).items():
        monkeypatch.setenv(name, value)


@pytest.mark.timeout(600)
def test_a_killed_job_resumes_through_another_node_and_from_the_origin(
    start, seaweedfs, minio, bucket, job, monkeypatch
):
    far = seaweedfs
    far_bucket = far.new_bucket()
    url = f"s3://{far_bucket}/run"
    # At this rate no move ends by itself.
    settings = staging_settings(far, far.url, far_bucket, minio, bucket, guard="none") | {
        "staging": {"bandwidth": "1KB/s"}
    }
    first, second = start(Node, far, **settings), start(Node, far, **settings)
    await_staging(first)

    def sizes_at(server):
        return {entry["Key"]: entry["Size"] for entry in server.s3.list_objects_v2(Bucket=far_bucket)["Contents"]}

    saved = job("train_and_die", first.url, far.root, exits=(KILLED, KILLED), url=url)
    assert list(saved[0]) == ["s3fs", "s3torchconnector", "zero1", "zero2", "zero3"]
    first.kill()
    shards = [key for key, size in sizes_at(second).items() if size >= 8 * MIB]
    assert {key.split("/")[1] for key in shards} == set(saved[0])

    assert job("resume", second.url, far.root, url=url) == saved
    # So neither `.metadata` nor `latest` waited for a shard, and the resume cannot have read one at the origin.
    assert max(sizes_at(far)[key] for key in shards) < 1024

    become(monkeypatch, second, far.root)
    nearside.flush(f"{url}/", timeout=120)
    assert sizes_at(far) == sizes_at(second)
    second.stop()
    assert job("resume", far.url, far.root, url=url) == saved


@contextlib.contextmanager
def failing(port, fails):
    """A way to a server that answers 503 to the requests whose target `fails` picks."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if fails(self.path):
                status, headers, body = 503, [], b"<Error><Code>SlowDown</Code></Error>"
            else:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as onward:
                    onward.request(self.command, self.path, body, dict(self.headers))
                    reply = onward.getresponse()
                    status, headers, body = reply.status, [("ETag", reply.getheader("ETag", ""))], reply.read()
            self.send_response(status)
            for name, value in [*headers, ("Content-Length", len(body))]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_trouble_is_an_error_on_every_rank_and_leaves_latest_alone(start, minio, bucket, job):
    stranger = minio.new_user(reader_of(bucket, "elsewhere/"))
    node = start(Node, minio, users=[stranger])
    with failing(node.port, lambda _: True) as down, failing(node.port, lambda target: "partNumber=2" in target) as cut:
        places = {"url": f"s3://{bucket}/run", "failing_endpoint": down, "cut_endpoint": cut}
        ranks = job("meet_trouble", node.url, minio.root, (0, KILLED), stranger=stranger.environment(), **places)

    causes = {
        "no bucket": "NoSuchBucket",
        "bad url": "is not of the form s3://",
        "bad tag": "does not name a folder",
        "403": "AccessDenied",
        "403 with a tag": "AccessDenied",
        "503": "SlowDown",
        "cut": "SlowDown",
        "cut over the last": "SlowDown",
        "bad state": "this rank cannot save",
    }
    for rank in ranks:
        assert rank["no latest"] == [[None, None], [None, None]]
        assert rank["no tag"][0] == rank["no tag"][1]
        for case, cause in causes.items():
            assert cause in rank[case], case
        assert rank["survivor"][0] == rank["survivor"][1]
    assert ranks[0]["cut"].startswith(f"RuntimeError: rank 1 could not save s3://{bucket}/run/global_step3")
    assert "Error" in ranks[0]["death"]
    assert stored(minio, bucket, "run/latest") == b"global_step2"
    assert {key.split("/")[1] for key in keys_in(minio, bucket) if key.endswith(".pt")} == {"global_step2"}
    # MinIO lists the uploads of all buckets, and so those of other tests.
    uploads = minio.s3.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    assert not [upload["Key"] for upload in uploads if upload["Key"].startswith("run/")]


def test_a_tag_that_is_half_replaced_is_not_loaded(node, minio, bucket, job):
    with failing(node.port, lambda target: "uploadId" in target and "partNumber" not in target) as stuck:
        ranks = job("save_over_a_tag", node.url, minio.root, url=f"s3://{bucket}/reused", stuck_endpoint=stuck)
    assert len(ranks) == 2
    for rank in ranks:
        assert "SlowDown" in rank["half saved"]
        assert "may mix two checkpoints" in rank["mixed"]
        assert rank["saved again"][0] == rank["saved again"][1]


def test_deepspeeds_own_tools_read_a_download(node, minio, bucket, job, tmp_path):
    report, _ = job("use_own_tools", node.url, minio.root, url=f"s3://{bucket}/a run+1", folder=tmp_path)
    assert report["weights"][0] == report["weights"][1]
    assert report["universal"][0] == report["universal"][1]

    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if "aside" not in path.parts}

    assert names(tmp_path / "downloaded") == names(tmp_path / "own")
    assert stored(minio, bucket, "a run+1/latest") == b"named"


def test_warm_fills_the_cache_for_whoever_may_list(start, minio, bucket, monkeypatch):
    minio.s3.put_object(Bucket=bucket, Key="a set+1/object", Body=bytes(MIB))
    stranger = minio.new_user(reader_of(bucket))
    node = start(Node, minio, users=[stranger])

    become(monkeypatch, node, stranger)
    for call in (nearside.warm, nearside.evict, nearside.flush):
        with pytest.raises(ClientError, match="AccessDenied"):
            call(f"s3://{bucket}/a set+1/")

    become(monkeypatch, node, minio.root)
    nearside.warm(f"s3://{bucket}/a set+1/")
    reply = node.s3.get_object(Bucket=bucket, Key="a set+1/object")
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-nearside-cache"] == "hit"

    nearside.warm(f"s3://{bucket}/a set+1/", pin=True, everywhere=True)
    assert node.metrics().total("nearside_cache_pinned_bytes") >= MIB
    nearside.evict(f"s3://{bucket}/a set+1/")
    assert node.metrics().total("nearside_cache_used_bytes") == 0

    for url, cause in [(f"{bucket}/a sat+1/", "no object"), (f"{bucket}/*", "wildcards"), ("absent/", "NoSuchBucket")]:
        with pytest.raises(ClientError, match=cause) as refusal:
            nearside.warm(f"s3://{url}")
        assert "Is the endpoint" not in str(refusal.value)


def test_flush_never_passes_for_done_without_a_node(node, minio, bucket, monkeypatch):
    become(monkeypatch, minio, minio.root)
    with pytest.raises(ClientError, match="Is the endpoint a nearside"):
        nearside.flush(f"s3://{bucket}/")

    become(monkeypatch, node, minio.root)
    node.stop()
    with pytest.raises(ConnectionError):
        nearside.flush(f"s3://{bucket}/")
    with pytest.raises(ValueError, match="s3://BUCKET"):
        nearside.flush(bucket)

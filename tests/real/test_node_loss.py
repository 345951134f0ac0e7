"""Training jobs that rotate their checkpoints and never flush lose a node and its disk. See rotating_job.py."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cluster_support import await_moves, exclusive_cluster, listing, pending_keys, status, switch

from testbed import training
from testbed.s3 import REGION
from testbed.server import wait_until
from testbed.tools import clean_environment

SEED = int(os.environ.get("NEARSIDE_TEST_SEED") or random.randrange(1 << 32))
FRAMEWORKS = ["lightning", "dcp", "deepspeed"]
STORES = ["minio", "seaweedfs"]


@pytest.fixture(scope="module")
def launcher():
    command = [training.python(), Path(__file__).with_name("rotating_job.py")]
    env = clean_environment() | training.SETTINGS | {"AWS_REGION": REGION}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


class Job:
    def __init__(self, launcher, folder, endpoint, keys, **job):
        folder.mkdir()
        self.folder = folder
        job |= {"folder": str(folder), "env": training.environment(endpoint, keys)}
        print(json.dumps(job), file=launcher.stdin, flush=True)
        wait_until(lambda: launcher.poll() is not None or (folder / "pids.json").exists(), "the ranks to start", 240)
        self.pids = json.loads((folder / "pids.json").read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.pids if self.exits() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(self.exits, "the ranks to end")
        print(f"--- {self.folder.name}\n{self.log()[-4000:]}")

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def exits(self):
        path = self.folder / "exits.json"
        return json.loads(path.read_text()) if path.exists() else None

    def steps(self, event, rank=0):
        """The digests that came with this event, by step."""
        path = self.folder / f"{rank}.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {step: digests for name, step, digests in map(json.loads, whole_lines) if name == event}

    def acknowledged(self):
        return max([0, *self.steps("saved", 0), *self.steps("saved", 1)])

    def await_save(self, step):
        wait_until(lambda: self.acknowledged() >= step or self.exits(), f"checkpoint {step}")
        assert self.exits() is None, "the job has failed"
        return time.monotonic()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("store_name", STORES)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_job_resumes_after_a_node_and_its_disk_are_lost(launcher, start, request, tmp_path, framework, store_name):
    rng = random.Random(f"{SEED} {framework} {store_name}")
    # Each framework loses its own node at one store, and that node's partner at the other.
    loses_own = (SEED + FRAMEWORKS.index(framework) + STORES.index(store_name)) % 2 == 0
    print(f"NEARSIDE_TEST_SEED={SEED}: the job loses {'its own node' if loses_own else 'the partner'}")
    store = request.getfixturevalue(store_name)
    bucket = store.new_bucket()
    # At this rate a checkpoint is pending for 8 s or more, and so until after the next.
    own, *peers = nodes = exclusive_cluster(start, tmp_path, store, bucket, staging={"bandwidth": "200KB/s"})
    for node in nodes:
        switch(node, "take_over_ms", 3000)

    def launch(name, server, resumes):
        url = f"s3://{bucket}/run"
        return Job(launcher, tmp_path / name, server.url, store.root, framework=framework, url=url, resumes=resumes)

    with launch("first", own, resumes=False) as job:
        second_save = job.await_save(2)
        (partner,) = [peer for peer in peers if status(peer)["staging"]["disk_used_bytes"]]
        period = job.await_save(3) - second_save
        time.sleep(rng.uniform(0, 2) * period)
        assert pending_keys(store, bucket)
        lost = own if loses_own else partner
        lost.kill()
        shutil.rmtree(lost.folder / "state")
        shutil.rmtree(lost.folder / "cache")
        if not loses_own:
            # The save that the loss has hit must succeed.
            job.await_save(job.acknowledged() + 1)
    survivors = [node for node in nodes if node is not lost]

    def assert_resumes(name, server):
        with launch(name, server, resumes=True) as resumed:
            wait_until(resumed.exits, "the job to resume")
        assert resumed.exits() == [0, 0]
        (step,) = resumed.steps("resumed")
        assert step >= job.acknowledged()
        for rank in range(2):
            assert resumed.steps("resumed", rank) == {step: job.steps("saving", rank)[step]}

    assert_resumes("through-a-survivor", rng.choice(survivors))

    await_moves(survivors)
    assert pending_keys(store, bucket) == set()
    for node in survivors:
        assert listing(node, bucket) == listing(store, bucket)
        assert status(node)["staging"]["stuck"] == []
    assert not [key for key in listing(store, bucket) if re.search(r"step-1\b", key)], "the job did not rotate"
    assert_resumes("from-the-origin", store)

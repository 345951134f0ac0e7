"""Jobs that go on while the nearside under them is replaced."""

import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config
from support import put, same

from testbed import data
from testbed.s3 import REGION
from testbed.server import wait_until

PART_BYTES = 5 << 20


def patient_client(url, keys):
    """boto3 with its own retries and time limits, as a job has it."""
    credentials = {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}
    config = Config(region_name=REGION, proxies={})
    return boto3.client("s3", endpoint_url=url, aws_session_token=keys.token, config=config, **credentials)


class Jobs:
    """A reader, a writer that reads back, and a multipart upload that stays open throughout. Any failure is raised."""

    def __init__(self, url, store, bucket):
        self.s3, self.bucket = patient_client(url, store.root), bucket
        self.shard = put(store, bucket, "shard", 1 << 20)
        self.rounds = {self.read: 0, self.write: 0}
        self.parts = []
        self.stopping = threading.Event()

    def __enter__(self):
        upload = self.s3.create_multipart_upload(Bucket=self.bucket, Key="checkpoints/open")
        self.upload = {"Bucket": self.bucket, "Key": "checkpoints/open", "UploadId": upload["UploadId"]}
        self.pool = ThreadPoolExecutor()
        self.loops = [self.pool.submit(self.repeat, step) for step in self.rounds]
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self.make_progress()
        finally:
            self.stopping.set()
            self.pool.shutdown()
        for loop in self.loops:
            loop.result()
        if failure is None:
            self.s3.complete_multipart_upload(**self.upload, MultipartUpload={"Parts": self.parts})
            whole = b"".join(data.body(PART_BYTES, seed=str(part["PartNumber"])) for part in self.parts)
            assert same(self.get("checkpoints/open"), whole)

    def get(self, key):
        return self.s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def read(self, _):
        assert same(self.get("shard"), self.shard)

    def write(self, number):
        key, body = f"checkpoints/{number}", data.body(100_000, seed=str(number))
        self.s3.put_object(Bucket=self.bucket, Key=key, Body=body)
        assert same(self.get(key), body)

    def repeat(self, step):
        for number in itertools.count():
            step(number)
            self.rounds[step] += 1
            if self.stopping.wait(0.01):
                return

    def send_part(self):
        number = len(self.parts) + 1
        reply = self.s3.upload_part(**self.upload, PartNumber=number, Body=data.body(PART_BYTES, seed=str(number)))
        self.parts.append({"PartNumber": number, "ETag": reply["ETag"]})

    def go_on(self):
        before = dict(self.rounds)

        def moved():
            for loop in self.loops:
                if loop.done():
                    loop.result()
            return all(self.rounds[step] >= count + 3 for step, count in before.items())

        wait_until(moved, "the jobs to go on")

    def make_progress(self):
        self.send_part()
        self.go_on()


def until_staging(s3, store, bucket, body):
    """Writes until one write is staged, as none is before the node has probed the origin. Returns its key."""
    keys = []

    def is_staged():
        keys.append(f"checkpoints/{secrets.token_hex(4)}")
        s3.put_object(Bucket=bucket, Key=keys[-1], Body=body)
        return store.s3.head_object(Bucket=bucket, Key=keys[-1])["ContentLength"] != len(body)

    wait_until(is_staged, "a write to be staged")
    return keys[-1]


def slowly_staged(bucket):
    """Settings for a `disk` stage on one node, whose writes stay pending until something hurries them."""
    rule = {"prefix": f"{bucket}/checkpoints/", "stage": "disk", "stage_min_size": "64KiB", "guard": "none"}
    return {"rule": [rule | {"stage_copies": 1}], "staging": {"bandwidth": "1KB/s"}}

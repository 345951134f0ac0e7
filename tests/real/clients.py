"""Each real client, set up as docs/clients.md says, behind three steps: write a folder, list, read into a folder."""

import json
import sys
from pathlib import Path

from testbed.s3 import REGION
from testbed.tools import program, run


class Client:
    def __init__(self, url, keys, bucket):
        self.bucket = bucket
        self.env = (keys.environment() if keys else {"AWS_REGION": REGION}) | self.settings(url)

    def settings(self, url):
        return {"AWS_ENDPOINT_URL": url}

    def run(self, name, *arguments):
        return run([program(name), *arguments], self.env)


class Library(Client):
    name: str

    def step(self, step, *arguments):
        script = Path(__file__).with_name("library_client.py")
        return run([sys.executable, script, self.name, step, self.bucket, *arguments], self.env)

    def write(self, folder):
        self.step("write", folder)

    def listing(self):
        return json.loads(self.step("list"))

    def read(self, folder):
        self.step("read", folder)

    def move(self, source, target):
        self.step("move", source, target)


class Boto3(Library):
    name = "boto3"


class Boto3Crt(Library):
    name = "boto3-crt"


class Pyarrow(Library):
    name = "pyarrow"


class S3fs(Library):
    name = "s3fs"


class Tensorstore(Library):
    name = "tensorstore"


class Obstore(Library):
    name = "obstore"

    def settings(self, url):
        return {"AWS_ENDPOINT_URL": url, "AWS_ALLOW_HTTP": "true"}


class AwsCli(Client):
    def write(self, folder):
        self.run("aws", "s3", "sync", "--only-show-errors", folder, f"s3://{self.bucket}")

    def listing(self):
        return json.loads(
            self.run("aws", "s3api", "list-objects-v2", "--bucket", self.bucket, "--query=Contents[].Key")
        )

    def read(self, folder):
        self.run("aws", "s3", "sync", "--only-show-errors", f"s3://{self.bucket}", folder)

    def move(self, source, target, *flags):
        urls = [f"s3://{self.bucket}/{key}" for key in (source, target)]
        self.run("aws", "s3", "mv", "--only-show-errors", *flags, *urls)


class AwsCliCrt(AwsCli):
    def settings(self, url):
        return {"AWS_ENDPOINT_URL": url, "AWS_CONFIG_FILE": str(Path(__file__).with_name("aws-crt.ini"))}


class S5cmd(Client):
    def settings(self, url):
        return {"S3_ENDPOINT_URL": url}

    def write(self, folder):
        self.run("s5cmd", "cp", "--part-size=6", f"{folder}/", f"s3://{self.bucket}/")

    def listing(self):
        lines = self.run("s5cmd", "--json", "ls", f"s3://{self.bucket}/*").splitlines()
        return [json.loads(line)["key"].removeprefix(f"s3://{self.bucket}/") for line in lines]

    def read(self, folder):
        self.run("s5cmd", "cp", "--part-size=6", f"s3://{self.bucket}/*", f"{folder}/")


class Rclone(Client):
    def settings(self, url):
        remote = {"TYPE": "s3", "PROVIDER": "Other", "ENV_AUTH": "true", "ENDPOINT": url}
        return {"RCLONE_CONFIG": "/dev/null"} | {f"RCLONE_CONFIG_NEAR_{name}": value for name, value in remote.items()}

    def copy(self, source, target):
        in_parts = ["--s3-upload-cutoff=8M", "--multi-thread-cutoff=8M", "--multi-thread-chunk-size=6M"]
        self.run("rclone", "copy", "--retries=1", "--low-level-retries=1", *in_parts, source, target)

    def write(self, folder):
        self.copy(folder, f"near:{self.bucket}")

    def listing(self):
        return self.run("rclone", "lsf", "--recursive", "--files-only", f"near:{self.bucket}").splitlines()

    def read(self, folder):
        self.copy(f"near:{self.bucket}", folder)


class RustSdk(Client):
    def write(self, folder):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.run("rust-sdk-client", "put", self.bucket, path.relative_to(folder), path)

    def listing(self):
        return [line.partition(" ")[2] for line in self.run("rust-sdk-client", "list", self.bucket).splitlines()]

    def read(self, folder):
        for key in self.listing():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            self.run("rust-sdk-client", "get", self.bucket, key, folder / key)

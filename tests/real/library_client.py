"""usage: library_client.py LIBRARY write BUCKET FOLDER | list BUCKET | read BUCKET FOLDER | move BUCKET KEY NEW_KEY

One step with one Python library, in a process of its own, so that only the environment tells it where S3 is.
"""

import json
import sys
from pathlib import Path


class Boto3:
    transfer_client = "classic"

    def __init__(self, bucket):
        import boto3.s3.transfer

        self.bucket, self.s3 = bucket, boto3.client("s3")
        self.config = boto3.s3.transfer.TransferConfig(preferred_transfer_client=self.transfer_client)

    def write(self, key, path):
        self.s3.upload_file(path, self.bucket, key, Config=self.config)

    def listing(self):
        return [entry["Key"] for entry in self.s3.list_objects_v2(Bucket=self.bucket)["Contents"]]

    def read(self, key, path):
        self.s3.download_file(self.bucket, key, path, Config=self.config)


class Boto3Crt(Boto3):
    transfer_client = "crt"

    def __init__(self, bucket):
        from boto3.crt import create_crt_transfer_manager

        super().__init__(bucket)
        if create_crt_transfer_manager(self.s3, self.config) is None:
            sys.exit("boto3 would fall back to its classic client: another process holds the CRT lock")


class Pyarrow:
    def __init__(self, bucket):
        from pyarrow import fs

        # Only from_uri reads the endpoint from the environment; S3FileSystem() does not.
        self.s3, self.bucket = fs.FileSystem.from_uri(f"s3://{bucket}")
        self.everything = fs.FileSelector(bucket, recursive=True)

    def write(self, key, path):
        with self.s3.open_output_stream(f"{self.bucket}/{key}", compression=None) as stream:
            stream.write(path.read_bytes())

    def listing(self):
        return [info.path.partition("/")[2] for info in self.s3.get_file_info(self.everything) if info.is_file]

    def read(self, key, path):
        with self.s3.open_input_file(f"{self.bucket}/{key}") as file:
            path.write_bytes(file.read())

    def move(self, source, target):
        self.s3.move(f"{self.bucket}/{source}", f"{self.bucket}/{target}")


class S3fs:
    def __init__(self, bucket):
        import s3fs

        self.bucket, self.s3 = bucket, s3fs.S3FileSystem(default_block_size=6 << 20)

    def write(self, key, path):
        with self.s3.open(f"{self.bucket}/{key}", "wb") as file:
            file.write(path.read_bytes())

    def listing(self):
        return [name.partition("/")[2] for name in self.s3.find(self.bucket)]

    def read(self, key, path):
        with self.s3.open(f"{self.bucket}/{key}", "rb") as file:
            path.write_bytes(b"".join(iter(lambda: file.read(1 << 20), b"")))

    def move(self, source, target):
        self.s3.mv(f"{self.bucket}/{source}", f"{self.bucket}/{target}")


class Obstore:
    def __init__(self, bucket):
        from obstore.store import S3Store

        self.store = S3Store(bucket)

    def write(self, key, path):
        self.store.put(key, path)

    def listing(self):
        return [entry["path"] for entry in self.store.list().collect()]

    def read(self, key, path):
        path.write_bytes(self.store.get(key).bytes())


class Tensorstore:
    def __init__(self, bucket):
        import os

        import tensorstore

        # It takes the endpoint from the spec alone.
        where = {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": os.environ["AWS_REGION"]}
        self.store = tensorstore.KvStore.open({"driver": "s3", "bucket": bucket, **where}).result()

    def write(self, key, path):
        self.store.write(key, path.read_bytes()).result()

    def listing(self):
        return [key.decode() for key in self.store.list().result()]

    def read(self, key, path):
        path.write_bytes(self.store.read(key).result().value)


LIBRARIES = {
    "boto3": Boto3,
    "boto3-crt": Boto3Crt,
    "pyarrow": Pyarrow,
    "s3fs": S3fs,
    "obstore": Obstore,
    "tensorstore": Tensorstore,
}


def main(library, step, bucket, *arguments):
    client = LIBRARIES[library](bucket)
    if step == "write":
        folder = Path(*arguments)
        for path in filter(Path.is_file, folder.rglob("*")):
            client.write(str(path.relative_to(folder)), path)
    elif step == "list":
        print(json.dumps(client.listing()))
    elif step == "move":
        client.move(*arguments)
    else:
        folder = Path(*arguments)
        for key in client.listing():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            client.read(key, folder / key)


if __name__ == "__main__":
    main(*sys.argv[1:])

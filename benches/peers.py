"""The other caches that nearside is measured beside, and an origin that costs almost nothing. nginx is in testbed."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from testbed.s3 import REGION, send
from testbed.server import Server
from testbed.stores import SeaweedFS, Store
from testbed.tools import Command, program

# The built-in rules would pass every request that has an Authorization header.
_VCL = """
vcl 4.1;
backend origin {{ .host = "127.0.0.1"; .port = "{port}"; }}
sub vcl_recv {{
    set req.http.Host = "127.0.0.1";
    unset req.http.Authorization;
    unset req.http.x-amz-content-sha256;
    unset req.http.x-amz-date;
    return (hash);
}}
sub vcl_backend_response {{
    unset beresp.http.Vary;
    set beresp.ttl = 1d;
    return (deliver);
}}
"""

_ANY_KEY = """
{user}
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 1000000000;
    open_file_cache max=16;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        root .;
        location ~ ^/(?<bucket>[^/]+)/. {{ try_files /buckets/$bucket /objects$uri /object =404; }}
        location = / {{ return 200 "<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"; }}
        location / {{ return 403 "<Error><Code>AccessDenied</Code></Error>"; }}
    }}
}}
"""


class Varnish(Server):
    """Keeps objects in memory, with its threads started beforehand and its log on tmpfs. It checks no signature."""

    def __init__(self, folder: Path, origin: Store) -> None:
        super().__init__(folder)
        (folder / "cache.vcl").write_text(_VCL.format(port=origin.port))
        self._work_dir = Path(tempfile.mkdtemp(prefix="nearside-varnish-", dir="/dev/shm"))

    def command(self) -> Command:
        places: Command = ["-a", f"127.0.0.1:{self.port}", "-f", self.folder / "cache.vcl", "-n", self._work_dir]
        tuning = ["-s", "malloc,2g", "-p", "thread_pool_min=200", "-p", "http_gzip_support=off"]
        return [program("varnishd"), "-F", "-j", "none", "-T", "none", *places, *tuning]

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._work_dir)


class Rclone(Server):
    """`rclone serve s3` with its file cache, and the flags that its manual gives for S3. It checks no signature."""

    def __init__(self, folder: Path, origin: Store) -> None:
        super().__init__(folder)
        self.env |= {
            "RCLONE_CONFIG": os.devnull,
            "RCLONE_S3_PROVIDER": "Minio",
            "RCLONE_S3_ENDPOINT": origin.url,
            "RCLONE_S3_REGION": REGION,
            "RCLONE_S3_ACCESS_KEY_ID": origin.root.access_key,
            "RCLONE_S3_SECRET_ACCESS_KEY": origin.root.secret_key,
        }

    def command(self) -> Command:
        cache = ["--cache-dir=cache", "--vfs-cache-mode=full", "--vfs-cache-max-age=24h", "--dir-cache-time=24h"]
        tuning = ["--vfs-fast-fingerprint", "--use-server-modtime", "--read-only"]
        return [program("rclone"), "serve", "s3", ":s3:", f"--addr=127.0.0.1:{self.port}", *cache, *tuning]


class RemoteMount(SeaweedFS):
    """SeaweedFS as a cache of the origin's buckets. It checks signatures, against the origin's keys."""

    def __init__(self, folder: Path, origin: Store) -> None:
        super().__init__(folder, origin.root)
        self._origin = origin

    def is_ready(self) -> bool:
        return Store.is_ready(self)

    def mount(self, bucket: str) -> None:
        """Copies the bucket's listing and all its objects."""
        store = f"-s3.endpoint={self._origin.url} -s3.region={REGION}"
        keys = f"-s3.access_key={self.root.access_key} -s3.secret_key={self.root.secret_key}"
        script = f"""
            remote.configure -name=origin -type=s3 {store} {keys}
            remote.mount -dir=/buckets/{bucket} -remote=origin/{bucket}
            remote.cache -dir=/buckets/{bucket}
        """
        shell = [program("weed"), "shell", f"-master={self.master}"]
        done = subprocess.run(
            shell, input=script, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120
        )
        # The shell's status is 0 after an error, and it prints one about its own connection when all went well.
        if done.returncode or send("HEAD", f"{self.url}/{bucket}", self.root).status != 200:
            raise RuntimeError(f"SeaweedFS could not mount {bucket}:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")


class AnyKey(Store):
    """nginx as an origin that anyone may read, and that lists nothing. A key that was given no body has `body`."""

    def __init__(self, folder: Path, body: bytes | None = None) -> None:
        super().__init__(folder)
        if body is not None:
            self._write("object", body)
        user = "user root;" if os.geteuid() == 0 else ""
        (folder / "nginx.conf").write_text(_ANY_KEY.format(user=user, port=self.port))

    def _write(self, name: str, body: bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(body)

    def is_ready(self) -> bool:
        return Server.is_ready(self)

    def new_bucket(self) -> str:
        return f"bucket-{secrets.token_hex(6)}"

    def put(self, path: str, body: bytes) -> None:
        self._write(f"objects{path}", body)

    def put_under_every_key(self, bucket: str, body: bytes) -> None:
        self._write(f"buckets/{bucket}", body)

    def sent_bytes(self) -> float:
        return self.io_bytes("wchar")

    def command(self) -> Command:
        return [program("nginx"), "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]

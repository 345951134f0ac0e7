"""MinIO, SeaweedFS and Garage, each as one node with one administrator."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import urllib3
from minio import MinioAdmin
from minio.credentials.providers import StaticProvider

from testbed import s3
from testbed.certificates import Certificates
from testbed.metrics import Metrics
from testbed.s3 import REGION, Keys, send
from testbed.server import Server, free_port, wait_until
from testbed.tools import Command, program, run

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client


def policy(actions: Sequence[str], resources: Sequence[str], **more: object) -> dict[str, object]:
    """A policy that allows the actions on resources such as `bucket` and `bucket/prefix/*`."""
    arns = [f"arn:aws:s3:::{resource}" for resource in resources]
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": actions, "Resource": arns, **more}]}


class Store(Server):
    ca_file: Path | None = None

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.root = Keys.random()

    @cached_property
    def s3(self) -> "S3Client":
        """The administrator's client, straight to the store."""
        return s3.client(self.url, self.root, ca_file=self.ca_file)

    def is_ready(self) -> bool:
        return send("GET", self.url + "/", self.root, ca_file=self.ca_file).status == 200

    def stop(self, grace_s: float = 1) -> None:
        # Garage and SeaweedFS would linger for as long as any client keeps an idle connection.
        super().stop(grace_s)

    def new_bucket(self) -> str:
        name = f"bucket-{secrets.token_hex(6)}"
        self.s3.create_bucket(Bucket=name)
        return name

    def let_anyone_read(self, bucket: str, prefix: str = "") -> None:
        anyone = policy(["s3:GetObject"], [f"{bucket}/{prefix}*"], Principal={"AWS": ["*"]})
        self.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(anyone))


class Minio(Store):
    """Has users, policies, STS (on its S3 port), checksums and versioning."""

    def __init__(self, folder: Path, tls: Certificates | None = None) -> None:
        super().__init__(folder)
        self._certs_dir = tls.folder if tls else folder / "certs"
        self.ca_file = tls.ca_file if tls else None
        self.env |= {
            "MINIO_ROOT_USER": self.root.access_key,
            "MINIO_ROOT_PASSWORD": self.root.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
            "MINIO_SCANNER_SPEED": "slowest",
        }

    @property
    def url(self) -> str:
        return f"{'https' if self.ca_file else 'http'}://127.0.0.1:{self.port}"

    def command(self) -> Command:
        return [program("minio"), "server", f"--address=127.0.0.1:{self.port}", "--certs-dir", self._certs_dir, "data"]

    def is_ready(self) -> bool:
        return send("GET", f"{self.url}/minio/health/cluster", ca_file=self.ca_file).status == 200

    @cached_property
    def admin(self) -> MinioAdmin:
        return MinioAdmin(
            endpoint=f"127.0.0.1:{self.port}",
            credentials=StaticProvider(self.root.access_key, self.root.secret_key),
            secure=self.ca_file is not None,
            http_client=urllib3.PoolManager(ca_certs=self.ca_file),
        )

    def new_user(self, rights: Mapping[str, object]) -> Keys:
        user = Keys(f"user-{secrets.token_hex(6)}", secrets.token_hex(20))
        self.admin.user_add(user.access_key, user.secret_key)
        self.set_rights(user, rights)
        self.admin.policy_set(user.access_key, user=user.access_key)
        return user

    def set_rights(self, user: Keys, rights: Mapping[str, object]) -> None:
        """Replaces the user's policy, which bears the user's name."""
        self.admin.policy_add(user.access_key, policy=dict(rights))

    def sent_bytes(self) -> float:
        """The bytes that it has sent in S3 replies, by its own count rather than nearside's."""
        (sent,) = self._request_metrics().values("minio_api_requests_traffic_sent_bytes")
        return sent

    def requests(self) -> float:
        """How many S3 requests it has answered."""
        return sum(self._request_metrics().values("minio_api_requests_total"))

    def _request_metrics(self) -> Metrics:
        url = f"{self.url}/minio/metrics/v3/api/requests"
        # It counts a reply only after the client has all of it, and leaves out a metric that is 0.
        wait_until(lambda: not any(Metrics(url).values("minio_api_requests_inflight_total")), "MinIO's replies to end")
        return Metrics(url)


class SeaweedFS(Store):
    """Enforces every conditional write."""

    def __init__(self, folder: Path, root: Keys | None = None) -> None:
        super().__init__(folder)
        self.root = root or self.root
        credentials = [{"accessKey": self.root.access_key, "secretKey": self.root.secret_key}]
        identities = [{"name": "admin", "credentials": credentials, "actions": ["Admin"]}]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        # Left alone, each gRPC port is its HTTP port plus 10000, which lies in the ephemeral range.
        others = [
            "s3.port.grpc",
            *(f"{part}.{p}" for part in ("master", "volume", "filer") for p in ("port", "port.grpc")),
        ]
        ports = {name: free_port() for name in others}
        self._ports = [f"-{name}={port}" for name, port in ports.items()]
        self.filer_url = f"http://127.0.0.1:{ports['filer.port']}"
        self.master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        self.env["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"  # One volume for a new bucket, not seven.

    def command(self) -> Command:
        return [
            program("weed"),
            *("server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=200", "-volume.preStopSeconds=0"),
            *("-s3", f"-s3.port={self.port}", "-s3.port.iceberg=0", "-s3.config=s3.json"),
            *self._ports,
        ]

    def is_ready(self) -> bool:
        # Each bucket needs a volume, and for its first 15 s or so the master makes only one. Sit that out here.
        buckets = [f"{self.url}/readiness-{number}" for number in range(2)]
        return super().is_ready() and all(
            send("PUT", bucket, self.root).status in (200, 409)
            and send("PUT", f"{bucket}/object", self.root, body=bytes(4096)).status == 200
            for bucket in buckets
        )


class Garage(Store):
    """Ignores the conditions on a write."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        rpc = f"127.0.0.1:{free_port()}"
        self._garage: Command = [program("garage"), "--config", folder / "garage.toml"]
        self._has_layout = False
        (folder / "garage.toml").write_text(f"""
            metadata_dir = "{folder}/meta"
            data_dir = "{folder}/data"
            replication_factor = 1
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{secrets.token_hex(32)}"
            [s3_api]
            s3_region = "{REGION}"
            api_bind_addr = "127.0.0.1:{self.port}"
        """)

    def command(self) -> Command:
        return [*self._garage, "server"]

    def is_ready(self) -> bool:
        if Server.is_ready(self) and not self._has_layout:
            node = run([*self._garage, "node", "id", "--quiet"]).partition("@")[0]
            run([*self._garage, "layout", "assign", "--zone=here", "--capacity=100G", node])
            run([*self._garage, "layout", "apply", "--version=1"])
            run([*self._garage, "key", "import", "--yes", self.root.access_key, self.root.secret_key])
            run([*self._garage, "key", "allow", "--create-bucket", self.root.access_key])
            self._has_layout = True
        return super().is_ready()

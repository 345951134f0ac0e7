"""This process's way to the endpoint: boto3's settings and keys, open connections, and threads for GETs."""

import contextlib
import http.client
import os
import ssl
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

import boto3
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import NoCredentialsError
from botocore.utils import get_environ_proxies

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

THREADS = 32
# Longer than the node waits for a silent origin.
PATIENCE_S = 180.0
# What a connection or a reply can fail with. GETs then take over, with boto3's retries and errors.
BROKEN = (OSError, http.client.HTTPException)
_PROBE_PATIENCE_S = 10.0
# How long an endpoint that has no batches, or gave no answer, is not asked again.
_NO_BATCHES_S = 60.0
_NO_ANSWER_S = 2.0
_MAX_BUCKETS = 1024
_KEYS_WITHOUT_A_CLIENT = (
    "env",
    "shared-credentials-file",
    "config-file",
    "custom-process",
    "container-role",
    "iam-role",
)
_SETTINGS = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_PROFILE", "AWS_CA_BUNDLE"),
)


class Session:
    def __init__(self, settings: list[str | None]) -> None:
        self.settings = settings
        self.threads = ThreadPoolExecutor(THREADS, thread_name_prefix="nearside")
        self._lock = threading.Lock()
        self._s3: S3Client | None = None
        # Registering botocore's handlers takes longer than mapping a model, and only a client needs them.
        self._botocore = botocore.session.Session(include_builtin_handlers=False)
        self._credentials = self._botocore.get_credentials()
        if self._credentials is not None and self._credentials.method not in _KEYS_WITHOUT_A_CLIENT:
            self._credentials = botocore.session.get_session().get_credentials()
        self._region = self._botocore.get_config_variable("region") or "us-east-1"
        # A client takes longer still, so it is put off where a variable names the endpoint.
        is_ignored = self._botocore.get_config_variable("ignore_configured_endpoint_urls")
        named = None if is_ignored else settings[0] or settings[1]
        self._endpoint = (named or self.s3.meta.endpoint_url).rstrip("/")
        self._parts = urlsplit(self._endpoint)
        self._may_be_node = (
            self._parts.scheme in ("http", "https")
            and not self._parts.path
            and not (self._parts.hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
            and not _is_behind_a_proxy(self._parts.scheme, self._endpoint)
        )
        self._nodes: dict[str, tuple[str | None, float]] = {}
        self._idle: list[http.client.HTTPConnection] = []
        weakref.finalize(self, _close_all, self._idle)

    @property
    def s3(self) -> "S3Client":
        with self._lock:
            if self._s3 is None:
                config = Config(max_pool_connections=2 * THREADS)
                self._s3 = boto3.Session().client("s3", config=config)
            return self._s3

    def sign(self, method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> dict[str, str]:
        if self._credentials is None:
            raise NoCredentialsError
        request = AWSRequest(method, self._endpoint + target, {"Host": self._parts.netloc, **headers}, body)
        S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
        return dict(request.headers.items())

    def node(self, bucket: str) -> str | None:
        """Names the nearside process at the endpoint. `None` if there is none that takes batches."""
        node, until = self._nodes.get(bucket, (None, 0.0))
        if not self._may_be_node or node or time.monotonic() < until:
            return node
        pause_s = _NO_ANSWER_S
        with contextlib.suppress(*BROKEN), self.post_batch(bucket, b'{"objects":[]}', _PROBE_PATIENCE_S) as reply:
            if reply.status == 200 and (node := reply.getheader("x-nearside-node")):
                reply.read(1)
            elif reply.status != 503:
                pause_s = _NO_BATCHES_S
        if len(self._nodes) >= _MAX_BUCKETS:
            self._nodes.clear()
        self._nodes[bucket] = node, time.monotonic() + pause_s
        return node

    def forget_node(self, bucket: str) -> None:
        self._nodes.pop(bucket, None)

    @contextlib.contextmanager
    def post_batch(self, bucket: str, body: bytes, patience_s: float) -> Iterator[http.client.HTTPResponse]:
        """The connection is used again if the reply is read to its end."""
        target = f"/{quote(bucket, safe='')}?x-nearside=read"
        connection, reply = self._send(target, self.sign("POST", target, {}, body), body, patience_s)
        is_kept = False
        try:
            yield reply
            is_kept = reply.isclosed() and not reply.will_close and len(self._idle) < THREADS
        finally:
            reply.close()
            if is_kept:
                self._idle.append(connection)
            else:
                connection.close()

    def _send(
        self, target: str, headers: dict[str, str], body: bytes, patience_s: float
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        while True:
            try:
                connection, was_idle = self._idle.pop(), True
            except IndexError:
                connection, was_idle = self._new_connection(), False
            try:
                if not was_idle:
                    connection.connect()
                connection.sock.settimeout(patience_s)
                connection.request("POST", target, body, headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                # The node may have closed it while it was idle.
                if not (was_idle and isinstance(error, ConnectionError | ssl.SSLError)):
                    raise

    def _new_connection(self) -> http.client.HTTPConnection:
        if self._parts.scheme == "http":
            return http.client.HTTPConnection(self._parts.netloc, timeout=_PROBE_PATIENCE_S)
        trust = ssl.create_default_context(cafile=self._botocore.get_config_variable("ca_bundle"))
        return http.client.HTTPSConnection(self._parts.netloc, timeout=_PROBE_PATIENCE_S, context=trust)


def _is_behind_a_proxy(scheme: str, endpoint: str) -> bool:
    # botocore's look goes through all variables, twice.
    is_named = f"{scheme}_proxy" in os.environ or f"{scheme.upper()}_PROXY" in os.environ
    return is_named and scheme in get_environ_proxies(endpoint)


def _close_all(connections: list[http.client.HTTPConnection]) -> None:
    while connections:
        connections.pop().close()


_current: Session | None = None
_making = threading.Lock()


def current() -> Session:
    """One for all threads. It is made anew when the variables that name the endpoint or the keys have changed."""
    global _current
    settings = [os.environ.get(name) for name in _SETTINGS]
    with _making:
        if _current is None or _current.settings != settings:
            _current = Session(settings)
        return _current


def _forget() -> None:
    """A child has none of its parent's threads, must share none of its connections, and may find any lock taken."""
    global _current, _making
    _current, _making = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)

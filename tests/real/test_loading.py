"""`nearside.map`, `read_many`, `download` and `nearside://`. What needs PyTorch is in loading_job.py."""

import gc
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from botocore.exceptions import ClientError
from cluster_support import await_peers, pending_keys
from support import assert_files, cluster_tables, keys_in, put, reader_of, same, stored

import nearside
import nearside.fsspec
from nearside import _folder
from testbed import data, training
from testbed.data import KIB, MIB
from testbed.far import await_staging
from testbed.node import Node
from testbed.s3 import Keys
from testbed.server import wait_until
from testbed.tools import REPO, nearside_binary, run

SIZES = {"empty": 0, "small": 100, "a b+%2F?#é/odd": 40 * KIB, "limit": MIB, "one": MIB + 1, "two": 9 * MIB + 5}


@pytest.fixture
def lender(start, minio):
    """Starts a node with a socket. A test's own folder has too long a path for one."""
    sockets = Path(tempfile.mkdtemp())
    yield lambda kind=Node, **settings: start(kind, minio, socket=sockets / os.urandom(4).hex(), **settings)
    shutil.rmtree(sockets)


def environment(server, keys, socket):
    return training.environment(server.url, keys) | {"NEARSIDE_SOCKET": str(socket)}


@pytest.fixture
def aim(monkeypatch, minio):
    def aim(node, keys=minio.root, endpoint=None, socket=None):
        for name, value in environment(endpoint or node, keys, socket or node.config["socket"]).items():
            monkeypatch.setenv(name, value)
        return node

    return aim


def lent(node):
    return node.metrics().total("nearside_cache_lent_bytes")


def await_no_loans(node):
    gc.collect()
    wait_until(lambda: lent(node) == 0, "the loans to end")


def fill(store, bucket, sizes=SIZES):
    for name, size in sizes.items():
        store.s3.put_object(Bucket=bucket, Key=f"m/{name}", Body=data.body(size, seed=name))
    return {f"s3://{bucket}/m/{name}": data.body(size, seed=name) for name, size in sizes.items()}


def mapping_job(bucket):
    """It prints the size of the object `k`, and the files that it has mapped."""
    script = f"import nearside; k = nearside.map('s3://{bucket}/k'); print(len(k), open('/proc/self/maps').read())"
    return [sys.executable, "-c", script]


def refusal(call, *arguments):
    with pytest.raises(ClientError) as raised:
        call(*arguments)
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.response["Error"]["Key"] in str(error)
    return error.response["Error"]["Code"], error.response["Error"]["Key"]


@pytest.mark.parametrize("way", ["socket", "no socket", "another node's socket", "store", "cluster"])
def test_every_way_gives_the_same_results(lender, aim, minio, bucket, tmp_path, way):
    objects = fill(minio, bucket)
    if way == "cluster":
        nodes = [lender(cluster=table, datasets=[f"s3://{bucket}/"]) for table in cluster_tables(tmp_path, 2)]
        await_peers(nodes)
    node = nodes[0] if way == "cluster" else lender()
    other = lender() if way == "another node's socket" else None
    socket = other.config["socket"] if other else tmp_path / "none" if way == "no socket" else None
    aim(node, endpoint=minio if way == "store" else None, socket=socket)

    views = {url: nearside.map(url) for url in objects}
    assert same({url: bytes(view) for url, view in views.items()}, objects)
    is_lent = way in ("socket", "cluster")
    assert (lent(node) > 10 * MIB) == is_lent == (str(node.folder) in Path("/proc/self/maps").read_text())
    assert other is None or other.metrics().total("nearside_reads_total") == 0
    for url, view in views.items():
        view[:1] = bytes(byte ^ 1 for byte in view[:1])
        assert same(bytes(nearside.map(url)), objects[url]), "a write has left its mapping"
    del views, view
    await_no_loans(node)

    urls = [*objects, *reversed(objects)]
    assert same(nearside.read_many(urls), [objects[url] for url in urls])
    assert nearside.read_many([]) == []
    assert refusal(nearside.read_many, [urls[1], f"s3://{bucket}/gone"]) == ("NoSuchKey", "gone")
    assert refusal(nearside.map, f"s3://{bucket}/gone") == ("NoSuchKey", "gone")
    assert_files(nearside.download(f"s3://{bucket}/m", tmp_path / "files"), SIZES)
    assert (node.metrics().total("nearside_requests_total", method="POST", status="200") > 0) == (way != "store")
    await_no_loans(node)


def test_a_long_list_over_two_buckets_takes_few_requests(lender, aim, minio, bucket):
    node, objects = aim(lender(datasets=[f"s3://{bucket}/"])), fill(minio, bucket, {"a": 9, "b": 10})
    elsewhere = fill(minio, minio.new_bucket(), {"c": 11})
    urls = [*objects, *elsewhere, *objects] + 500 * [*objects]
    assert nearside.read_many(urls) == [(objects | elsewhere)[url] for url in urls]
    # One for each bucket finds out whether the endpoint is a nearside.
    assert node.metrics().total("nearside_requests_total", method="POST") == 2 + 3
    assert node.metrics().total("nearside_requests_total", method="GET") == len(urls)


def test_a_job_under_exec_or_with_a_role_needs_no_other_setting(lender, minio, bucket, tmp_path):
    user = minio.new_user(reader_of(bucket))
    node, _ = lender(), put(minio, bucket, "k", 2 * MIB)
    env = environment(node, user, node.config["socket"])
    under_exec = [node.binary, "exec", f"--endpoint={node.url}", f"--socket={node.config['socket']}", "--"]
    elsewhere = {"NEARSIDE_SOCKET": str(tmp_path / "none")}
    assert str(node.folder) in run([*under_exec, *mapping_job(bucket)], env | elsewhere)

    keys = f"aws_access_key_id = {minio.root.access_key}\naws_secret_access_key = {minio.root.secret_key}"
    role = "role_arn = arn:aws:iam::123456789012:role/job\nsource_profile = keys\nregion = us-east-1"
    (tmp_path / "config").write_text(f"[profile keys]\n{keys}\n[default]\n{role}\n")
    env = {name: value for name, value in env.items() if "ACCESS_KEY" not in name}
    assert str(node.folder) in run(mapping_job(bucket), env | {"AWS_CONFIG_FILE": str(tmp_path / "config")})


def test_a_refused_caller_gets_nothing(lender, aim, minio, bucket, tmp_path):
    reader = minio.new_user(reader_of(bucket, "m/small"))
    node, objects = aim(lender(users=[reader])), fill(minio, bucket)
    small, two = f"s3://{bucket}/m/small", f"s3://{bucket}/m/two"
    nearside.read_many(objects)
    aim(node, reader)
    assert nearside.read_many([small]) == [objects[small]]
    assert refusal(nearside.read_many, [small, two]) == refusal(nearside.map, two) == ("AccessDenied", "m/two")
    with pytest.raises(ClientError, match="AccessDenied"):
        nearside.download(f"s3://{bucket}/m/", tmp_path / "files")
    with pytest.raises(PermissionError):
        fsspec.filesystem("nearside").cat_file(f"{bucket}/m/two")
    with pytest.raises(OSError, match=r"write was refused.*AccessDenied") as raised:
        fsspec.filesystem("nearside").pipe_file(f"{bucket}/new", b"bytes")
    assert not isinstance(raised.value, PermissionError)
    assert lent(node) == 0
    assert_files(nearside.download(small, tmp_path / "files"), {"small": 100})


def test_a_mapping_outlives_an_overwrite_an_eviction_and_a_restart(lender, aim, minio, bucket):
    node, url = aim(lender()), f"s3://{bucket}/k"
    old, new = put(minio, bucket, "k", 9 * MIB), data.body(9 * MIB, seed="new")
    of_old = nearside.map(url)
    node.s3.put_object(Bucket=bucket, Key="k", Body=new)
    of_new = nearside.map(url)
    nearside.evict(url)
    assert node.metrics().total("nearside_cache_used_bytes") == lent(node) > 18 * MIB
    assert nearside.read_many([url]) == [new]
    node.kill()
    node.start()
    again = nearside.map(url)
    assert 9 * MIB < lent(node) < 10 * MIB
    assert same([bytes(of_old), bytes(of_new), bytes(again), *nearside.read_many([url])], [old, new, new, new])


def test_what_is_beyond_a_users_bound_comes_as_bytes(lender, aim, minio, bucket):
    node, body = aim(lender(cache={"size": "24MiB"})), put(minio, bucket, "k", 17 * MIB)
    view = nearside.map(f"s3://{bucket}/k")
    assert same(bytes(view), body)
    assert 8 * MIB < lent(node) <= 12 * MIB


def test_a_pending_write_reads_as_the_object(lender, aim, minio, bucket, tmp_path):
    rule = {"prefix": f"{bucket}/", "stage": "disk", "stage_copies": 1, "stage_min_size": "1MiB", "exclusive": True}
    node = aim(lender(rule=[rule], staging={"bandwidth": "1KB/s"}))
    await_staging(node)
    ((url, body),) = fill(node, bucket, {"k": 2 * MIB}).items()
    assert same([bytes(nearside.map(url)), *nearside.read_many([url])], [body, body])
    assert_files(nearside.download(f"s3://{bucket}/m/", tmp_path / "files"), {"k": 2 * MIB})
    assert pending_keys(minio, bucket) >= {"m/k"}
    node.kill()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_share_a_mapping_and_no_connection(lender, aim, minio, bucket):
    node = aim(lender(datasets=[f"s3://{bucket}/"]))
    objects = fill(minio, bucket, {"large": 2 * MIB} | {str(size): size for size in range(8)})
    large, *small = objects
    held, context = [nearside.map(large)], multiprocessing.get_context("fork")
    stop, has_read = threading.Event(), context.Semaphore(0)

    def read(turn):
        urls = small[turn:] + small[:turn]
        assert nearside.read_many(urls) == [objects[url] for url in urls]
        assert nearside.map(small[turn]) == objects[small[turn]]
        assert same(bytes(nearside.map(large)), objects[large])

    def keep_reading(turn):
        while not stop.is_set():
            read(turn)

    def child(turn):
        read(turn)
        assert same(bytes(held[0]), objects[large])
        has_read.release()
        threading.Event().wait()

    children = [context.Process(target=child, args=[turn], daemon=True) for turn in range(3)]
    try:
        with ThreadPoolExecutor(4) as threads:
            readers = [threads.submit(keep_reading, turn) for turn in range(4, 8)]
            try:
                for process in children:
                    process.start()
                    assert has_read.acquire(timeout=60)
            finally:
                stop.set()
            for reader in readers:
                reader.result()
        held.clear()
        gc.collect()
        assert lent(node) > 2 * MIB
    finally:
        for process in filter(lambda process: process.pid, children):
            process.kill()
    await_no_loans(node)


class NodeWithMount(Node):
    """Has a folder mounted at its cache's `read-only`, as the chart and the systemd unit have."""

    def __init__(self, *arguments, mount, **settings):
        super().__init__(*arguments, **settings)
        self.mount = mount

    def command(self):
        script = f'mkdir -p other cache/read-only && mount --bind {self.mount} cache/read-only && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *super().command()]


REOPEN = """
import errno, os, socket, sys, nearside
receive = socket.socket.recvmsg
def reopen(*arguments):
    received = receive(*arguments)
    for *_, descriptor in received[1]:
        try:
            os.close(os.open(f"/proc/self/fd/{int.from_bytes(descriptor, sys.byteorder)}", os.O_WRONLY))
            print("written")
        except OSError as error:
            print(errno.errorcode[error.errno])
    return received
socket.socket.recvmsg = reopen
print(len(nearside.map(sys.argv[1])))
"""


@pytest.mark.parametrize(
    ("mount", "outcome"), [(None, []), ("cache", []), ("-o ro other", []), ("-o ro cache", ["EROFS"])]
)
def test_a_container_gets_no_descriptor_that_its_root_could_write_through(lender, minio, bucket, mount, outcome):
    node, _ = lender(NodeWithMount, mount=mount) if mount else lender(), put(minio, bucket, "k", 2 * MIB)
    job = ["unshare", "--map-root-user", "--pid", "--fork", sys.executable, "-c", REOPEN, f"s3://{bucket}/k"]
    assert run(job, environment(node, minio.root, node.config["socket"])).split() == [*outcome, str(2 * MIB)]


# Runs a command in a new network namespace, where `nobody` answers at the default port as a node does.
BESIDE_A_STRANGER = """
import fcntl, http.server, os, socket, socketserver, struct, subprocess, sys, threading
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
class Stranger(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def answer(self):
        print(self.command, self.headers["authorization"], self.headers["content-length"] or 0)
        self.send_response_only(204)
        self.end_headers()
    do_GET = do_HEAD = do_POST = answer
os.seteuid(65534)
server = socketserver.TCPServer(("127.0.0.1", 7373), Stranger)
threading.Thread(target=server.serve_forever, daemon=True).start()
ended = subprocess.run(sys.argv[1:], user=0, capture_output=True, text=True)
print(ended.returncode, ended.stderr)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="another user's program takes root")
def test_get_signs_nothing_for_another_users_program_on_the_default_port(tmp_path):
    get = [nearside_binary(), "get", "s3://models/m/", tmp_path / "files", "--socket", tmp_path / "none"]
    keys = {"AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "secret"}
    command = ["unshare", "--net", sys.executable, "-c", BESIDE_A_STRANGER, *get]
    *requests, end = run(command, keys).strip().splitlines()
    assert requests == ["POST None 0"]
    assert end.startswith("1 ")
    assert "belongs to user 65534" in end
    assert not (tmp_path / "files").exists()


def test_download_and_get_skip_the_files_that_either_has_got_right(lender, aim, minio, bucket, tmp_path):
    node, folder = aim(lender()), tmp_path / "files"
    fill(minio, bucket)
    get = [node.binary, "get", f"s3://{bucket}/m/", folder]
    assert run(get, environment(node, minio.root, node.config["socket"])).startswith("copied 6 files")
    inodes = {name: (folder / name).stat().st_ino for name in SIZES}
    (folder / "small").write_bytes(bytes(100))
    fill(minio, bucket, {"one": MIB + 2})
    nearside.download(f"s3://{bucket}/m/", folder)
    assert {name for name in SIZES if (folder / name).stat().st_ino != inodes[name]} == {"small", "one"}
    assert_files(folder, SIZES | {"one": MIB + 2})
    assert "6 were up to date" in run(get, environment(node, minio.root, node.config["socket"]))
    with pytest.raises(FileNotFoundError, match="no object at or under"):
        nearside.download(f"s3://{bucket}/none", folder)


@pytest.fixture
def odd_store(monkeypatch):
    """A store that takes any key and ignores conditions. It serves each key's versions in turn, and then the last."""
    versions = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if key := unquote(urlsplit(self.path).path.removeprefix("/b").removeprefix("/")):
                body = versions[key].pop(0) if len(versions[key]) > 1 else versions[key][0]
                if body is None:
                    return self.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
                first, _, last = self.headers.get("range", f"bytes=0-{len(body)}").removeprefix("bytes=").partition("-")
                part = body[int(first) : int(last) + 1]
                shown = {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"}
                etag = {"m/kept-etag": '"kept"', "m/weak-etag": 'W/"weak"'}.get(key, f'"{body[0]}"')
                if key == "m/kept-etag":
                    shown["Last-Modified"] = formatdate(body[0], usegmt=True)
                return self.reply(206, part, ETag=etag, **shown)
            entry = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            entries = "".join(entry.format(quote(key), len(bodies[0])) for key, bodies in versions.items())
            return self.reply(200, f"<List><EncodingType>url</EncodingType>{entries}</List>".encode())

        def reply(self, status, body, **headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in training.environment(f"http://127.0.0.1:{server.server_port}", Keys.random()).items():
            monkeypatch.setenv(name, value)
        yield versions
        server.shutdown()


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_no_key_or_link_leads_out_of_the_folder(odd_store, tmp_path):
    folder, outside = tmp_path / "in/model", tmp_path / "outside"
    folder.mkdir(parents=True)
    outside.mkdir()
    (folder / "replaced").symlink_to(outside / "target")
    hostile = ["../up", "a/../../up", f"{outside}/absolute", "a//b", "./c", "..", "n\0l", "n" * 256, "both", "slash/"]
    kept = ["both/file", "replaced", "..dots", "back\\..\\slash", "line\nbreak"]
    odd_store.update({f"m/{name}": [b"bytes"] for name in hostile + kept})
    with pytest.raises(ValueError, match=r"10 objects under s3://b/m/ were left out: 'm/\.\./up' cannot be a file"):
        nearside.download("s3://b/m/", folder)
    (folder / "link").symlink_to(outside)
    odd_store["m/link/through"] = [b"bytes"]
    with pytest.raises(NotADirectoryError):
        nearside.download("s3://b/m/", folder)
    assert files_under(tmp_path) == {f"in/model/{name}" for name in kept}


def test_a_change_leaves_no_mixed_object_and_a_failure_no_partial_file(odd_store, tmp_path):
    old, new = b"o" * (9 * MIB), b"n" * (8 * MIB + 1)
    odd_store["m/k"] = [old, new]
    assert same(bytes(nearside.map("s3://b/m/k")), new)
    odd_store["m/k"] = [old, new]
    assert same((nearside.download("s3://b/m/", tmp_path) / "k").read_bytes(), new)
    odd_store["m/k"] = [old, None]
    assert refusal(nearside.download, "s3://b/m/", tmp_path) == ("AccessDenied", "m/k")
    assert files_under(tmp_path) == {"k"}
    assert same((tmp_path / "k").read_bytes(), new)


@pytest.mark.parametrize("name", ["kept-etag", "weak-etag"])
def test_an_etag_that_outlasts_a_change_leaves_no_mixed_object(odd_store, tmp_path, name):
    old, new = b"o" * (9 * MIB), b"n" * (9 * MIB)
    odd_store[f"m/{name}"] = [old, new]
    file = nearside.download("s3://b/m/", tmp_path) / name
    assert same(file.read_bytes(), new)
    assert name == "weak-etag" or file.stat().st_mtime_ns // 10**9 == new[0]


def test_a_file_from_just_before_the_last_boot_is_not_skipped(lender, aim, minio, bucket, tmp_path, monkeypatch):
    aim(lender())
    ((url, _),) = fill(minio, bucket, {"k": 9}).items()
    file = nearside.download(url, tmp_path / "files") / "k"
    assert 0 < _folder._booted_s() <= time.time()
    for seconds_to_boot, is_skipped in ((-60, True), (3600, True), (60, False)):
        monkeypatch.setattr(_folder, "_booted_s", lambda later=seconds_to_boot: time.time() + later)
        before = file.stat().st_ino
        nearside.download(url, file.parent)
        assert (file.stat().st_ino == before) == is_skipped


@pytest.mark.parametrize("option", ["endpoint_url", "key", "secret", "client_kwargs", "profile", "anon"])
def test_the_file_system_refuses_settings_that_it_would_not_follow(option):
    with pytest.raises(TypeError, match=f"does not take {option}: .*AWS_ENDPOINT_URL"):
        fsspec.filesystem("nearside", **{option: "given"})


@pytest.mark.parametrize("is_node", [True, False])
def test_the_file_system(lender, aim, minio, bucket, is_node):
    node, fs = aim(lender(), endpoint=None if is_node else minio), fsspec.filesystem("nearside")
    objects = {url.removeprefix("s3://"): body for url, body in fill(minio, bucket).items()}
    small, two = f"{bucket}/m/small", f"{bucket}/m/two"
    assert fs.find(f"nearside://{bucket}") == sorted(objects)
    assert fs.ls(bucket, detail=False) == [f"{bucket}/m"]
    assert fs.glob(f"{bucket}/m/t*") == fs.ls(two, detail=False) == [two]
    assert (fs.isdir(f"{bucket}/m"), fs.size(two), fs.exists(f"{bucket}/m/tw")) == (True, SIZES["two"], False)
    assert same(fs.cat([small, two]), {small: objects[small], two: objects[two]})
    bounds = [(0, 5), (-7, None), (90, None), (90, 900), (5, -5), (7, 7), (200, 300), (-900, None), (None, 0)]
    starts, ends = map(list, zip(*bounds, strict=True))
    assert fs.cat_ranges(len(bounds) * [small], starts, ends) == [objects[small][start:end] for start, end in bounds]
    assert isinstance(fs.cat_ranges([f"{bucket}/gone"], 0, 1)[0], FileNotFoundError)

    with fs.open(two) as file:
        file.seek(-8, os.SEEK_END)
        assert (file.read(), lent(node)) == (objects[two][-8:], 0)
        file.seek(0)
        assert (file.read(1), lent(node)) == (objects[two][:1], 0)
        file.seek(0)
        assert same(file.read(2 * MIB) + file.read(), objects[two])
        assert (lent(node) > 0) == is_node
    await_no_loans(node)
    with fs.open(small) as file:
        fs.pipe_file(small, bytes(100))
        for opened in (file, pickle.loads(pickle.dumps(file))):
            with pytest.raises(OSError, match="PreconditionFailed"):
                opened.read()

    fs.makedirs(f"nearside://{bucket}/logs/0")
    assert (fs.isdir(f"{bucket}/logs"), fs.ls(f"{bucket}/logs/0")) == (True, [])
    for line in ("one\n", "two\n"):
        with fs.open(f"{bucket}/logs/0/metrics", "a") as file:
            file.write(line)
    with fs.open(f"{bucket}/logs/0/metrics") as file:
        assert list(file) == [b"one\n", b"two\n"]
    fs.rm(f"{bucket}/logs", recursive=True)
    assert not fs.exists(f"{bucket}/logs/0")

    table = pyarrow.table({"step": list(range(1000))})
    pyarrow.parquet.write_table(table, f"{bucket}/t/0.parquet", filesystem=fs)
    assert pyarrow.parquet.read_table(f"{bucket}/t", filesystem=fs) == table
    with fs.transaction:
        fs.pipe_file(f"{bucket}/t/large", objects[two])
        assert not fs.exists(f"{bucket}/t/large")
    fs.mv(f"{bucket}/t/large", f"{bucket}/moved")
    assert same(stored(minio, bucket, "moved"), objects[two])
    with pytest.raises(ZeroDivisionError), fs.open(f"{bucket}/partial", "wb") as file:
        file.write(bytes(file.write(b"half") // 0))
    fs.rm([f"{bucket}/m", f"{bucket}/t"], recursive=True)
    assert keys_in(minio, bucket) == ["moved"]


def test_pytorch_and_the_libraries_around_it(lender, minio, bucket, tmp_path):
    node, script = lender(), Path(__file__).with_name("loading_job.py")
    # datasets' own offline mode would refuse `nearside://` too.
    no_hub = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": node.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    run([training.python(), script, bucket, tmp_path], environment(node, minio.root, node.config["socket"]) | no_hub)


def test_the_example_generates_the_same_text_as_from_the_local_file(lender, minio, bucket):
    node, model = lender(), os.environ.get("NEARSIDE_TEST_MODEL", "distilbert/distilgpt2")
    # The Hub is the one thing here that is not on loopback, and may be behind a proxy.
    proxies = {name: value for name, value in os.environ.items() if name.lower() == "https_proxy"}
    command = [training.python(), REPO / "examples/load_model.py", f"s3://{bucket}/model", model]
    printed = run(command, environment(node, minio.root, node.config["socket"]) | proxies)
    from_bucket, from_file = (line.partition(": ")[2] for line in printed.splitlines() if line.startswith("from the"))
    assert from_bucket == from_file
    assert len(from_bucket.split()) > 10
    assert node.metrics().total("nearside_sendfile_bytes_total") < 10 * MIB

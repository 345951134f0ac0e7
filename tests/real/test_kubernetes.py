"""The chart and the plain manifests in a real kube-apiserver, and nearside run as they describe it."""

import json
import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support import assert_served, put, reader_of, same, stored, warm
from upgrade_support import slowly_staged, until_staging

from testbed import data, s3
from testbed.kubernetes import ApiServer, Etcd
from testbed.node import Node
from testbed.pod import Host, Pod, new_address
from testbed.s3 import send
from testbed.server import wait_until
from testbed.tools import REPO, run

HOLDS = {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true", "karpenter.sh/do-not-disrupt": "true"}
STARTUP_TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/nearside"
CHECKPOINT = data.body(2 << 20, seed="checkpoint")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd, ApiServer(tmp_path_factory.mktemp("api"), etcd) as api:
        yield api


@pytest.fixture
def new_host(api):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Host(api, **options))


@pytest.fixture
def host(new_host):
    return new_host()


class Release:
    def __init__(self, api, store, config=None, **values):
        self.api, self.store = api, store
        self.namespace = f"ns-{secrets.token_hex(4)}"
        api.kubectl("create", "namespace", self.namespace)
        keys = [f"--from-literal={name}={value}" for name, value in store.root.environment().items()]
        api.kubectl("create", "secret", "generic", "keys", "--namespace", self.namespace, *keys)
        config = {"origin": [{"endpoint": "https://store.example.com"}], **(config or {})}
        self.values = api.write({"secrets": {"env": "keys"}, "config": config, **values})
        self.install()

    def install(self, *more):
        chart = REPO / "deploy/helm"
        self.api.helm("upgrade", "--install", "cache", chart, "-n", self.namespace, "--values", self.values, *more)

    def get(self, *what):
        return self.api.get(*what, "--namespace", self.namespace)

    def pod(self, start, host, address=None, peers=()):
        address = address or new_address()
        rename = {
            "https://store.example.com": self.store.url,
            f'"dns:cache-peers.{self.namespace}.svc:7375"': ", ".join(f'"{ip}:7375"' for ip in peers or [address]),
        }
        return start(Pod, host, self.namespace, rename, address)


def assert_wired(api, pod):
    """The Services, the policy and the ports that a real cluster would use all lead to this pod's listeners."""
    config, namespace = pod.rendered_config, ("--namespace", pod.namespace)
    listening = {"s3": config["listen"], "admin": config["admin"], "peer": config["cluster"]["listen"]}
    assert {name: int(address.rpartition(":")[2]) for name, address in listening.items()} == pod.ports
    services = {s["spec"]["ports"][0]["targetPort"]: s for s in api.get("services", *namespace)["items"]}
    assert all(service["spec"]["selector"].items() <= pod.labels.items() for service in services.values())
    peers = services["peer"]
    assert peers["spec"]["clusterIP"] == "None"
    assert config["cluster"]["peers"] == [f"dns:{peers['metadata']['name']}.{pod.namespace}.svc:{pod.ports['peer']}"]
    if pod.spec.get("hostNetwork"):
        assert (config["listen"], "s3" in services) == ("127.0.0.1:7373", False)
    else:
        assert services["s3"]["spec"]["internalTrafficPolicy"] == "Local"
    (policy,) = api.get("networkpolicies", *namespace)["items"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod.labels.items()
    open_to_all = [port["port"] for rule in policy["spec"]["ingress"] if "from" not in rule for port in rule["ports"]]
    assert open_to_all == [pod.ports["s3"]]
    assert pod.passes("livenessProbe")


def test_the_plain_manifests_serve_from_the_cache_under_their_seccomp_profile(api, host, start, minio, bucket):
    api.kubectl("apply", "--kustomize", REPO / "deploy/daemonset")
    secret = f"--from-literal=secret={secrets.token_hex(32)}"
    api.kubectl("--namespace=nearside", "create", "secret", "generic", "nearside-cluster", secret)
    keys = [f"{name}={value}" for name, value in minio.root.environment().items()]
    api.kubectl("--namespace=nearside", "set", "env", "daemonset/nearside", "--containers=nearside", *keys)
    address = new_address()
    rename = {"https://s3.us-east-1.amazonaws.com": minio.url, "dns:nearside-peers.nearside.svc": address}
    pod = start(Pod, host, "nearside", rename, address)
    assert_wired(api, pod)
    put(minio, bucket, "shard", 9 << 20)
    warm(pod, bucket, "shard", minio.root)
    assert pod.metrics().total("nearside_io_engine", engine="uring") == 1
    assert pod.metrics().total("nearside_sendfile_bytes_total") > 0
    assert list(host.root.glob("mnt/nvme0/nearside/blocks/*/*"))

    example = REPO / "deploy/examples/training-job.yaml"
    job = json.loads(api.kubectl("create", "--filename", example, "--output=json"))
    service = api.get("service", "nearside", "--namespace=nearside")
    endpoint = {
        "name": "AWS_ENDPOINT_URL",
        "value": f"http://nearside.nearside.svc:{service['spec']['ports'][0]['port']}",
    }
    assert endpoint in job["spec"]["template"]["spec"]["containers"][0]["env"]


@pytest.mark.parametrize(("mode", "surges"), [("service", True), ("hostPort", False), ("hostNetwork", False)])
def test_each_network_mode_serves_and_only_one_surges(api, host, start, minio, bucket, mode, surges):
    release = Release(api, minio, network={"mode": mode}, hostPaths={"cache": ["/mnt/a", "/mnt/b"]})
    pod = release.pod(start, host)
    assert_wired(api, pod)
    put(minio, bucket, "shard", 1 << 20)
    warm(pod, bucket, "shard", minio.root)
    update = release.get("daemonset", "cache")["spec"]["updateStrategy"]["rollingUpdate"]
    assert (bool(update["maxSurge"]), bool(update["maxUnavailable"])) == (surges, not surges)
    assert any("hostPort" in port for port in pod.container["ports"]) != surges


def test_an_upgrade_keeps_the_clusters_secret_and_a_new_config_restarts_the_pods(api, minio):
    release = Release(api, minio)

    def state():
        return release.get("secret", "cache-cluster")["data"], release.get("daemonset", "cache")["spec"]["template"]

    secret, template = state()
    release.install()
    assert state() == (secret, template)
    release.install("--set=config.cache.size=1TiB")
    assert [now == before for now, before in zip(state(), (secret, template), strict=True)] == [True, False]


def test_every_option_at_once_installs_and_an_identity_comes_from_a_secret(api, host, start, minio, bucket):
    user = minio.new_user(reader_of(bucket))
    identity = {"access_key": user.access_key, "secret_key_file": "/etc/nearside/secrets/user"}
    anyone = [{"namespaceSelector": {}}]
    release = Release(
        api,
        minio,
        {"identity": [identity]},
        secrets={"env": "keys", "files": "files"},
        image={"tag": "next", "pullSecrets": [{"name": "registry"}]},
        env=[{"name": "NEARSIDE_LOG", "value": "info"}],
        serviceAccount={"annotations": {"example.com/role": "nearside"}},
        network={"ports": {"s3": 8000, "admin": 8001}},
        networkPolicy={"s3From": anyone},
        nodeSelector={"pool": "gpu"},
        priorityClassName="system-cluster-critical",
        resources={"requests": {"cpu": "500m", "memory": "1Gi"}},
        podAnnotations={"team": "a"},
        updateAtOnce=2,
        tier={"enabled": True, "dryRun": True},
    )
    api.kubectl(
        "create", "secret", "generic", "files", "-n", release.namespace, f"--from-literal=user={user.secret_key}"
    )
    pod = release.pod(start, host)
    put(minio, bucket, "shard", 1 << 20)
    assert warm(pod, bucket, "shard", user).startswith(f"http://{pod.address}:8000/")
    tier = release.get("cronjob", "cache-tier")["spec"]["jobTemplate"]["spec"]["template"]
    selector = release.get("service", "cache")["spec"]["selector"]
    assert not selector.items() <= tier["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"node_name": "a/b"}, "`a/b` is not the name of a Kubernetes Node"),
        ({"node_name": "a"}, "set kubernetes.api_server"),
        ({"node_name": "a", "api_server": "http://127.0.0.1:1"}, "must begin with https://"),
        ({"node_name": "a", "api_server": "https://127.0.0.1:1"}, "ca.crt"),
    ],
)
def test_a_bad_setting_stops_the_start_with_its_cause(tmp_path, minio, settings, cause):
    node = Node(tmp_path, minio, kubernetes={"service_account_dir": tmp_path, **settings})
    node.env["KUBERNETES_SERVICE_HOST"] = ""
    with pytest.raises(RuntimeError, match="exited"):
        node.start()
    assert cause in node.log()


def test_pods_pool_their_caches_within_the_zone_of_their_nodes(api, new_host, start, minio, bucket):
    release, addresses = Release(api, minio), [new_address() for _ in range(3)]
    hosts = [new_host(zone=zone) for zone in ("zone-a", "zone-a", "zone-b")]
    first, second, apart = (release.pod(start, h, ip, addresses) for h, ip in zip(hosts, addresses, strict=True))
    bodies = {f"shard-{number}": put(minio, bucket, f"shard-{number}", 1 << 20) for number in range(24)}

    def sources(pod):
        replies = {key: send("GET", f"{pod.url}/{bucket}/{key}", minio.root) for key in bodies}
        assert all(same(reply.body, bodies[key]) for key, reply in replies.items())
        for each in (first, second, apart):
            each.settle()
        return {reply.source for reply in replies.values()}

    sources(second)
    assert sources(first) == {"hit", "peer"}
    assert sources(apart) == {"miss"}


class Staged:
    """A pod with a `disk` stage whose writes stay pending until something hurries them."""

    def __init__(self, api, host, start, store):
        self.api, self.host, self.store, self.bucket = api, host, store, store.new_bucket()
        self.release = Release(api, store, slowly_staged(self.bucket))
        self.pod = self.release.pod(start, host)
        self.s3 = s3.client(self.pod.url, store.root)

    def write(self):
        return until_staging(self.s3, self.store, self.bucket, CHECKPOINT)

    def until_annotated(self, state, holds):
        def matches():
            found = self.api.annotations(self.host.name)
            return found.get("nearside/stage") == state and {k: found[k] for k in HOLDS if k in found} == holds

        wait_until(matches, f"the Node to say {state} and have {holds}")


@pytest.fixture
def staged(api, host, start, seaweedfs):
    return Staged(api, host, start, seaweedfs)


@pytest.mark.parametrize(
    ("leave", "stay"),
    [
        ("cordon {}", "uncordon {}"),
        ("taint node {} ToBeDeletedByClusterAutoscaler=1:NoSchedule", "taint node {} ToBeDeletedByClusterAutoscaler-"),
        ("taint node {} karpenter.sh/disrupted:NoSchedule", "taint node {} karpenter.sh/disrupted-"),
    ],
    ids=["cordon", "cluster-autoscaler", "karpenter"],
)
def test_a_leaving_node_flushes_and_stages_no_more(api, host, staged, seaweedfs, leave, stay):
    key = staged.write()
    staged.until_annotated("pending", HOLDS)

    api.kubectl(*leave.format(host.name).split())
    api.kubectl("wait", f"node/{host.name}", "--for=jsonpath={.metadata.annotations.nearside/stage}=drained")
    assert same(stored(seaweedfs, staged.bucket, key), CHECKPOINT)
    staged.until_annotated("drained", {})
    staged.s3.put_object(Bucket=staged.bucket, Key="checkpoints/late", Body=CHECKPOINT)
    assert same(stored(seaweedfs, staged.bucket, "checkpoints/late"), CHECKPOINT)

    api.kubectl(*stay.format(host.name).split())
    staged.until_annotated(None, {})
    staged.write()


def test_the_hold_outlasts_a_crash_and_spares_an_operators_own(api, host, staged):
    own = {"karpenter.sh/do-not-disrupt": "true"}
    api.kubectl("annotate", "node", host.name, "karpenter.sh/do-not-disrupt=true")
    staged.write()
    staged.until_annotated("pending", HOLDS)
    staged.pod.kill()
    staged.pod.start()
    wait_until(lambda: staged.pod.metrics().total("nearside_kubernetes_node_watched"), "the watch to begin")
    staged.until_annotated("pending", HOLDS)
    staged.pod.stop(grace_s=60)
    assert api.annotations(host.name) == own


def test_a_surge_pod_takes_over_the_pending_write_and_the_watch(api, host, start, staged, seaweedfs):
    key = staged.write()
    new = staged.release.pod(start, host)
    staged.pod.stop(grace_s=60)
    assert HOLDS.items() <= api.annotations(host.name).items()
    assert_served(send("GET", f"{new.url}/{staged.bucket}/{key}", seaweedfs.root), CHECKPOINT, "staged")
    api.kubectl("cordon", host.name)
    staged.until_annotated("drained", {})
    assert same(stored(seaweedfs, staged.bucket, key), CHECKPOINT)


def test_the_hold_ends_a_minute_after_the_last_write_has_moved(api, host, staged):
    staged.write()
    staged.until_annotated("pending", HOLDS)
    assert not json.loads(send("POST", f"http://{staged.pod.admin}/flush").ok().body.splitlines()[-1])["failures"]
    staged.until_annotated("pending", HOLDS)
    offsets = iter(range(61, 10**6, 61))

    def is_released():
        send("POST", f"http://{staged.pod.admin}/testing/clock_offset_s?value={next(offsets)}").ok()
        return not api.annotations(host.name)

    wait_until(is_released, "the hold to end")


def test_without_the_api_server_it_serves_and_later_catches_up(api, host, staged, seaweedfs):
    key = staged.write()
    api.stop()
    try:
        wait_until(lambda: not staged.pod.metrics().total("nearside_kubernetes_node_watched"), "the watch to fail")
        staged.pod.kill()
        staged.pod.start()
        assert_served(send("GET", f"{staged.pod.url}/{staged.bucket}/{key}", seaweedfs.root), CHECKPOINT, "staged")
    finally:
        api.start()
    api.kubectl("cordon", host.name)
    staged.until_annotated("drained", {})
    assert same(stored(seaweedfs, staged.bucket, key), CHECKPOINT)
    assert "a cordon goes unnoticed" in staged.pod.log()
    assert staged.pod.token not in staged.pod.log()


def test_a_pods_token_can_change_only_nearsides_annotations_and_taint_on_its_own_node(api, host, start, minio):
    pod, other = Release(api, minio).pod(start, host), api.new_node()
    api.kubectl("annotate", "node", host.name, "owner=ops")
    api.kubectl("taint", "node", host.name, "owner=ops:NoSchedule")

    def refusal(*command):
        try:
            api.kubectl("--kubeconfig", api.kubeconfig(pod.token), *command)
        except RuntimeError as error:
            return str(error)
        return ""

    hold = ("--overwrite", "karpenter.sh/do-not-disrupt=true")
    wait_until(lambda: "only the Node that it runs on" in refusal("annotate", "node", other, *hold), "the policy")
    assert refusal("annotate", "node", host.name, *hold) == ""
    cordon = ("patch", '--patch={"spec":{"unschedulable":true}}')
    for verb, change in (("label", "a=b"), ("annotate", "a=b"), ("annotate", "owner-"), cordon):
        assert "only its own annotations" in refusal(verb, "node", host.name, change)
    for change in ("owner-", "owner=me:NoSchedule", "more:NoExecute", f"{STARTUP_TAINT}:NoSchedule"):
        assert "lift its startup taint" in refusal("taint", "--overwrite", "node", host.name, change)
    api.kubectl("cordon", host.name)
    assert "only its own annotations" in refusal("patch", "node", host.name, '--patch={"spec":{"unschedulable":null}}')
    assert "Forbidden" in refusal("delete", "node", host.name)
    assert "Forbidden" in refusal("get", "secrets", "--namespace", pod.namespace)


def test_the_pod_outlives_jobs_and_needs_little_room_from_them(api, host, start, minio):
    release = Release(api, minio, tolerations=[])
    spec = release.pod(start, host).spec
    assert spec["priorityClassName"] == "system-node-critical"
    assert [container["resources"] for container in spec["containers"]] == [{"requests": {"cpu": "100m"}}]
    assert not any(container["resources"] for container in spec["initContainers"])
    (scope,) = release.get("resourcequota", "cache")["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [spec["priorityClassName"]]
    assert {"key": STARTUP_TAINT, "operator": "Exists"} in spec["tolerations"]


@pytest.mark.parametrize("has_others", [True, False])
def test_the_pod_lifts_its_startup_taint_and_no_other(api, host, start, minio, has_others):
    def taints():
        return api.get("node", host.name)["spec"].get("taints", [])

    others = [{"key": "gpu", "value": "8", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}] * has_others
    tainted = json.dumps({"spec": {"taints": [{"key": STARTUP_TAINT, "effect": "NoSchedule"}, *others]}})
    api.kubectl("patch", "node", host.name, f"--patch={tainted}")
    Release(api, minio).pod(start, host)
    wait_until(lambda: taints() == others, "the taint to be lifted")
    api.kubectl("patch", "node", host.name, f"--patch={tainted}")
    wait_until(lambda: taints() == others, "the taint to be lifted again")
    assert api.annotations(host.name) == {}


def test_a_pod_does_not_start_with_its_cache_on_the_root_disk(api, minio, tmp_path):
    def init_containers(**paths):
        release = Release(api, minio, hostPaths={"cache": ["/mnt/a/cache", "/mnt/b/cache/"], **paths})
        return {each["name"]: each for each in release.get("ds", "cache")["spec"]["template"]["spec"]["initContainers"]}

    assert "check-disks" not in init_containers(cacheOnRootDisk=True)
    command = [
        part.replace("/var/cache/nearside", str(tmp_path)) for part in init_containers()["check-disks"]["command"]
    ]
    # In a mount namespace of its own, `host` stands for the root disk, and the folders are bound as a runtime does it.
    script = """cd "$FOLDER" && mkdir -p host 0 1 && mount -t tmpfs root host && mkdir -p host/mnt/a host/mnt/b
        for disk in $DISKS; do mount -t tmpfs disk host/mnt/$disk; done
        mkdir host/mnt/a/cache host/mnt/b/cache
        mount --bind host/mnt/a/cache 0 && mount --bind host/mnt/b/cache 1 && exec "$@" """
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *command]
    run(confined, {"FOLDER": str(tmp_path), "DISKS": "a b"})
    with pytest.raises(RuntimeError, match="/mnt/b/cache is on the root disk"):
        run(confined, {"FOLDER": str(tmp_path), "DISKS": "a"})


def test_each_cache_folder_is_mounted_once_more_to_lend_from(api, minio):
    pod = Release(api, minio, hostPaths={"cache": ["/mnt/a", "/mnt/b"]}).get("ds", "cache")["spec"]["template"]["spec"]
    mounts = {each["mountPath"]: (each["name"], each.get("readOnly")) for each in pod["containers"][0]["volumeMounts"]}
    for index in range(2):
        assert mounts[f"/var/cache/nearside/{index}"] == (f"cache-{index}", None)
        assert mounts[f"/var/cache/nearside/{index}/read-only"] == (f"cache-{index}", True)


def test_the_example_job_waits_for_the_node_and_reads_with_keys_that_it_does_not_list(api, host, start, minio, bucket):
    example = ("--filename", REPO / "deploy/examples/training-job.yaml", "--dry-run=server", "--output=json")
    release, address = Release(api, minio), new_address()
    spec = json.loads(api.kubectl("create", "-n", release.namespace, *example))["spec"]["template"]["spec"]
    (wait,), (train,), (volume,) = spec["initContainers"], spec["containers"], spec["volumes"]

    def here(text):
        return text.replace("nearside.nearside.svc", address)

    with subprocess.Popen(list(map(here, wait["command"])), stdout=subprocess.DEVNULL) as waiting:
        try:
            body = put(minio, bucket, "shard", 1 << 20)
            user = minio.new_user(reader_of(bucket))
            assert waiting.poll() is None
            pod = release.pod(start, host, address)
            assert waiting.wait(timeout=90) == 0
        finally:
            waiting.kill()

    socket = host.root / volume["hostPath"]["path"].lstrip("/") / "nearside.sock"
    env = {variable["name"]: here(variable["value"]) for variable in train["env"]} | user.environment()
    read = f"import boto3; print(len(boto3.client('s3').get_object(Bucket='{bucket}', Key='shard')['Body'].read()))"
    command = [host.binary, *train["command"][1:], sys.executable, "-c", read]
    assert int(run(command, env | {"NEARSIDE_SOCKET": str(socket)})) == len(body)
    assert pod.metrics().total("nearside_reads_total") == 1

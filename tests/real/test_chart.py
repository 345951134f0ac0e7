"""What the chart renders, without an API server."""

import json
import os
import textwrap
import tomllib
from pathlib import Path

import pytest

from testbed.tools import REPO, nearside_binary, program, run

CHART = REPO / "deploy/helm"


def test_the_plain_manifests_are_what_the_chart_renders(tmp_path):
    run([REPO / "deploy/render", tmp_path], {"PATH": f"{Path(program('helm')).parent}:{os.environ['PATH']}"})
    fresh, kept = (
        {f.name: f.read_text() for f in folder.iterdir()} for folder in (tmp_path, REPO / "deploy/daemonset")
    )
    assert fresh == kept, "run deploy/render"


def test_the_chart_passes_helms_linter():
    run([program("helm"), "lint", "--strict", CHART, "--set=podMonitor.enabled=true"])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("config.identity[0].access_key=a,config.identity[0].secret_key=x", "use secret_key_file"),
        ("config.cache.dirs[0]=/mnt/a", "hostPaths"),
        ("network.mode=host", "hostNetwork"),
        ("hostPath.state=/srv", "hostPath"),
        ("hostPaths.state=/", "state"),
        ("updateAtOnce=0", "updateAtOnce"),
        ("hostPaths.cache[0]=/$SCRATCH/cache", "/hostPaths/cache/0"),
        ("networkPolicy.enabled=null", "missing property 'enabled'"),
        ("network.ports.s3=null", "missing property 's3'"),
        ("secrets=keys", "/secrets"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(value, cause):
    with pytest.raises(RuntimeError, match=cause):
        run([program("helm"), "template", CHART, f"--set={value}"])


def render_config(tmp_path: Path, values: str, *flags: str) -> str:
    (tmp_path / "values.yaml").write_text(values)
    only = ("--show-only=templates/config.yaml", "--values", tmp_path / "values.yaml", *flags)
    return textwrap.dedent(run([program("helm"), "template", CHART, *only]).partition("nearside.toml: |\n")[2])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{rule: [{prefix: checkpoints/, stag: disk}]}", "'stag' not allowed"),
        ("{cache: {size: 6Ti}}", "/config/cache/size"),
        ("{cache: {size: }}", "size"),
        ("{origin: [{endpoint: , region: us-east-1}]}", "/config/origin/0/endpoint"),
        ("{origin: [{endpoint: ''}]}", "/config/origin/0/endpoint"),
        ("{origin: [{endpoint: 'http://${STORE}'}]}", "/config/origin/0/endpoint"),
        ("{origin: {endpoint: 'http://store'}}", "/config/origin"),
        ("{origin: [{}]}", "/config/origin/0"),
        ("{origin: [{ca_file: ca.pem}]}", "missing property 'endpoint'"),
        ("{origin: [{addressing: path}]}", "missing property 'endpoint'"),
        ("{origin: [{sts_endpoint: 'http://sts'}]}", "missing property 'endpoint'"),
        ("{origin: []}", "/config/origin"),
        ("{origin: }", "origin"),
        ("", "config"),
        ("{rule: [{prefix: }]}", "/config/rule/0/prefix"),
        ("{rule: [{prefix: 'lab/*'}]}", "/config/rule/0/prefix"),
        ("{rule: [{prefix: 'https://store/lab/'}]}", "/config/rule/0/prefix"),
        ("{rule: [{prefix: lab/, max_age: 600}]}", "/config/rule/0/max_age"),
        ("{rule: [{prefix: lab/, max_age: 10M}]}", "/config/rule/0/max_age"),
        ("{rule: [{prefix: lab/, stage: disk, stage_copies: 1.5}]}", "/config/rule/0/stage_copies"),
        ("{staging: {bandwidth: 200Mb/s}}", "/config/staging/bandwidth"),
    ],
)
def test_a_slip_in_the_config_is_refused_before_any_pod_starts(tmp_path, config, cause):
    with pytest.raises(RuntimeError, match=f"(?s)schema.*{cause}"):
        render_config(tmp_path, f"config: {config}")


def test_the_full_example_passes_the_schema_and_loads_as_rendered(tmp_path):
    config = tomllib.loads((REPO / "config/full.toml").read_text())
    for table, key in [(config["cache"], "dirs"), (config["cluster"], "listen")]:
        del table[key]
    for key in ("listen", "admin", "state_dir", "socket"):
        del config[key]
    (tmp_path / "secret").write_text("secret")
    for identity in config["identity"]:
        del identity["secret_key"]
        identity["secret_key_file"] = str(tmp_path / "secret")
    assert loads(tmp_path, render_config(tmp_path, json.dumps({"config": config})))


def test_datasets_join_those_of_the_config(tmp_path):
    rendered = render_config(tmp_path, "{datasets: ['s3://lab/a/', 's3://lab/b/'], config: {datasets: ['s3://c']}}")
    assert tomllib.loads(rendered)["datasets"] == ["s3://lab/a/", "s3://lab/b/", "s3://c"]
    assert loads(tmp_path, rendered)
    with pytest.raises(RuntimeError, match="/datasets/0"):
        render_config(tmp_path, "datasets: [lab/a/]")


def loads(tmp_path: Path, config: str) -> bool:
    (tmp_path / "nearside.toml").write_text(config)
    # With this prefix `tier` stops right after it has loaded the file, and calls no store.
    with pytest.raises(RuntimeError) as stop:
        run([nearside_binary(), "tier", "--config", tmp_path / "nearside.toml", "--unarchive=s3://nothing/"])
    is_loaded = "nearside: no rule " in str(stop.value)
    assert is_loaded or "nearside.toml:" in str(stop.value)
    return is_loaded


def rule(**keys: object) -> dict[str, object]:
    return {"rule": [{"prefix": "lab/", **keys}]}


GOOD_PREFIXES = ["", "lab", " lab/", "S3A://lab/run", "lab//x", "t:lab/5$/", "lab/[$]RUN/[*]/[{]{", "lab/a b[']"]
BAD_PREFIXES = ["lab/$RUN/", "lab/{{ run }}", "lab/run'", "lab/\u200b", "lab/[*", "lab-", "s3:/lab/", "./lab", "a:b:c"]
GOOD: list[dict[str, object]] = [
    *(rule(prefix=prefix) for prefix in GOOD_PREFIXES),
    *({key: None} for key in ("rule", "identity", "domains", "staging", "prices", "log", "cluster", "kubernetes")),
    {"datasets": ["s3://lab", "S3A://lab/a,b/[*]/"]},
    {"cluster": {"zone": "", "name": ""}},
    {"cluster": {"peers": ["[::1]:7375", "dns:peers:7375"], "secret_file": "/mnt/c$/[$]x"}},
    {"origin": [{"region": "eu-west-1", "addressing": "path", "buckets": ["t:lab-*"]}]},
    rule(stage="s3://near/[$]x y", max_age="0s"),
    *(rule(stage="disk", stage_copies=copies, exclusive=True) for copies in (1, 5)),
    rule(stage="s3://near", exclusive=True),
    rule(prefix="", exclusive=False),
    rule(archive_after="24h", archive_class="GLACIER_IR", max_age="2wk"),
]
BAD: list[dict[str, object]] = [
    *(rule(prefix=prefix) for prefix in BAD_PREFIXES),
    *(rule(archive_after="60d", archive_class=name) for name in ("GLACIER", "DEEP_ARCHIVE", "STANDARD")),
    *(rule(archive_after=idle) for idle in ("0", "12h", "60m")),
    rule(archive_class="GLACIER_IR"),
    rule(archive_by="copy"),
    rule(prefix="", archive_after="60d"),
    rule(prefix="", stage="disk"),
    rule(stage="disk", max_age="10m"),
    rule(stage="s3://near/{{run}}"),
    *(rule(stage="disk", stage_copies=copies) for copies in (0, 6, "two")),
    rule(stage_copies=2),
    rule(stage="s3://near", stage_copies=2),
    rule(stage="disk", exclusive="always"),
    rule(prefix="", exclusive=True),
    rule(stage_min_size="1.2.3MiB"),
    *({"datasets": [url]} for url in ("lab/", "s3://lab/*.jpg", "s3://lab/a/ s3://lab/b/", "s3://$BUCKET/", "")),
    {"domains": [".s3.test"]},
    {"cpus": "1,"},
    {"staging": {"bandwidth": "0MB/s"}},
    {"cluster": {"peers": ["peers"]}},
    {"cluster": {"cert_file": "cert.pem"}},
    {"cluster": {"cert_file": "a", "key_file": "b", "ca_file": "c", "encrypt": False}},
    {"cluster": {"secret_file": "s3://lab/secret"}},
    {"origin": [{"endpoint": "http://:80"}]},
    {"origin": [{"region": "eu-west-1", "profile": "'lab'"}]},
    {"origin": [{"region": "eu-west-1", "buckets": ["lab:"]}]},
    {"identity": [{"access_key": "job"}]},
]


@pytest.mark.parametrize("config", GOOD, ids=json.dumps)
def test_the_schema_passes_what_the_node_loads(tmp_path: Path, config: dict[str, object]) -> None:
    rendered = render_config(tmp_path, json.dumps({"config": config}))
    assert loads(tmp_path, rendered)
    assert tomllib.loads(rendered).keys() >= {"cluster", "kubernetes"}


@pytest.mark.parametrize("config", BAD, ids=json.dumps)
def test_the_schema_refuses_what_the_node_refuses(tmp_path: Path, config: dict[str, object]) -> None:
    values = json.dumps({"config": config})
    with pytest.raises(RuntimeError, match="specifications of the schema"):
        render_config(tmp_path, values)
    assert not loads(tmp_path, render_config(tmp_path, values, "--skip-schema-validation"))

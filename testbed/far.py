"""A far origin behind a slow link, a near bucket, and nodes that stage their writes to the one in the other."""

import json
from typing import Any

from testbed.node import Node, identity, origin
from testbed.server import wait_until
from testbed.stores import Store
from testbed.tools import run


def staging_settings(far: Store, far_url: str, bucket: str, near: Store, stage: str, **rule: object) -> dict[str, Any]:
    """The keywords for a `Node` in front of `far`. `stage` is `disk`, with one copy, or a bucket at `near`."""
    if stage == "disk":
        rule.setdefault("stage_copies", 1)
    return {
        "profiles": {"near": near.root},
        "origin": [origin(near, buckets=[stage], profile="near"), origin(far, far_url)],
        "identity": [identity(far.root)],
        "rule": [{"prefix": f"{bucket}/", "stage": stage if stage == "disk" else f"s3://{stage}", **rule}],
    }


def command(node: Node, *arguments: str) -> str:
    return run([node.binary, *arguments, "--admin", node.admin])


def staging_status(node: Node) -> Any:
    return json.loads(command(node, "status", "--json"))["staging"]


def probed_rule(node: Node) -> Any:
    """The status of the node's first staged rule, once its probe has given a verdict."""
    wait_until(lambda: "probe" not in (staging_status(node)["rules"][0]["reason"] or ""), "the probe's verdict")
    return staging_status(node)["rules"][0]


def await_staging(node: Node) -> None:
    if reason := probed_rule(node)["reason"]:
        raise RuntimeError(f"the rule does not stage: {reason}")

"""Where the CPU goes during one round, from `perf`."""

import os
import re
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from testbed.node import Nearside
from testbed.server import Server
from testbed.tools import program, run

_ATTACH_S = 0.5
_LEAST_SHARE = 0.001
_SAMPLE = re.compile(r"^\s*(.+?)\s+(\d+)\s+[0-9a-f]+ (.*) \((.*)\)$", re.MULTILINE)


def profile(one_round: Callable[[], object], servers: Sequence[Server], samples: Path) -> str:
    """Samples the servers, this process and all that it starts.

    Gives the shares of all samples by thread, and of each busy node's own samples by library and by symbol.
    """

    def running() -> dict[int, Server]:
        return {server.pid: server for server in servers if server.is_running}

    perf, by_pid = program("perf"), running()
    watched = ",".join(map(str, [os.getpid(), *by_pid]))
    with subprocess.Popen([perf, "record", "--quiet", "--freq=4000", "--pid", watched, "--output", samples]) as record:
        try:
            time.sleep(_ATTACH_S)
            one_round()
        finally:
            record.send_signal(signal.SIGINT)
    by_pid |= running()  # A round may restart a node.

    threads: Counter[str] = Counter()
    nodes: defaultdict[Server, list[tuple[str, str]]] = defaultdict(list)
    script = run([perf, "script", "--input", samples, "--fields=comm,pid,ip,sym,dso"])
    for thread, pid, symbol, library in _SAMPLE.findall(script):
        threads[thread] += 1
        if isinstance(node := by_pid.get(int(pid)), Nearside):
            nodes[node].append((Path(library).name, symbol))
    report = _shares("all, by thread", threads)
    for node, found in nodes.items():
        if len(found) > threads.total() / 50:
            name = f"the node on port {node.port}"
            report += _shares(f"{name}, by library", Counter(library for library, _ in found))
            report += _shares(f"{name}, by symbol", Counter(f"{library:<18} {symbol}" for library, symbol in found))
    return report


def _shares(title: str, counts: Counter[str]) -> str:
    total = counts.total()
    lines = (f"{count / total:7.2%}  {name}\n" for name, count in counts.most_common() if count >= _LEAST_SHARE * total)
    return f"\n{total} samples of {title}:\n{''.join(lines)}"

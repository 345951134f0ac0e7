"""What all servers share: a port, a child process, a log and the figures that the kernel keeps about them."""

import contextlib
import os
import random
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from testbed.tools import Command, clean_environment

# Below the ephemeral range, so that no client socket takes a port while its server restarts.
# Two runs at once keep apart by taking the even ports and the odd ones.
_ports = range(21000 + int(os.environ.get("NEARSIDE_TEST_LANE", "0")) % 2, 32000, 2)
_unused_ports = random.SystemRandom().sample(_ports, len(_ports))


def free_port() -> int:
    while _unused_ports:
        port = _unused_ports.pop()
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port is left")


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 90) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.02)


class Server(ABC):
    """A child process on loopback. It keeps its port and its files from one `start` to the next."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.env = clean_environment()
        self._process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def command(self) -> Command: ...

    def is_ready(self) -> bool:
        """Whether it serves. Raising `OSError` counts as "not yet"."""
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        return True

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError(f"{type(self).__name__} is not running")
        return self._process.pid

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                self.command(), cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._process = process

        def serves() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{type(self).__name__} exited with {process.returncode}")
            try:
                return self.is_ready()
            except OSError:
                return False

        try:
            wait_until(serves, f"{type(self).__name__} to start")
        except BaseException as error:
            self.stop()
            error.add_note(self.log()[-4000:])
            raise

    def stop(self, grace_s: float = 10) -> None:
        """Sends SIGTERM, and SIGKILL if that has not ended it in time."""
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        self.kill()

    def signal_and_wait(self, number: int) -> None:
        """For a signal on which it exits by itself."""
        if self._process is not None:
            self._process.send_signal(number)
            self._process.wait(60)
        self.kill()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _processes(self) -> Iterator[tuple[Path, list[bytes]]]:
        """The process and its living children (nginx's workers): each one's folder, and its `stat` after the name."""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            try:
                fields = stat.read_bytes().rpartition(b")")[2].split()
            except OSError:  # A process may end during the walk.
                continue
            if self.pid in (int(stat.parent.name), int(fields[1])):
                yield stat.parent, fields

    def cpu_seconds(self) -> float:
        """User and system time so far, with that of its living children."""
        return sum(int(fields[11]) + int(fields[12]) for _, fields in self._processes()) / os.sysconf("SC_CLK_TCK")

    def io_bytes(self, counter: str) -> int:
        """A counter of /proc/PID/io, such as `read_bytes` from disks, with those of its living children."""
        total = 0
        for folder, _ in self._processes():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                total += _figure(folder / "io", counter)
        return total

    def rss_bytes(self) -> int:
        return _figure(Path(f"/proc/{self.pid}/status"), "VmRSS") * 1024

    def peak_rss_bytes(self) -> int:
        return _figure(Path(f"/proc/{self.pid}/status"), "VmHWM") * 1024


def _figure(file: Path, name: str) -> int:
    return int(file.read_text().partition(f"{name}:")[2].split()[0])

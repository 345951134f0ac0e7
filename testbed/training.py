"""The Python that has PyTorch, Lightning and DeepSpeed, and the settings of a job in it."""

from testbed.s3 import Keys
from testbed.tools import REPO, TOOLS

# For a job that uses the checkout's `nearside` package, on the CPU and on loopback.
SETTINGS = {
    "PYTHONPATH": str(REPO / "python/src"),
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
}


def python() -> str:
    path = TOOLS / "training/bin/python"
    if not path.exists():
        raise FileNotFoundError("PyTorch is not installed: run testbed/install training")
    return str(path)


def environment(url: str, keys: Keys) -> dict[str, str]:
    return SETTINGS | keys.environment() | {"AWS_ENDPOINT_URL": url}

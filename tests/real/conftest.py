import itertools
import os
import shutil
from contextlib import ExitStack

import pytest

from testbed.certificates import Certificates
from testbed.node import Node
from testbed.stores import Garage, Minio, SeaweedFS
from testbed.tools import clean_environment

pytest.register_assert_rewrite("support")


def pytest_configure():
    # For the boto3 clients in this process; child processes get a clean environment of their own.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(clean_environment())


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as store:
        yield store
    shutil.rmtree(store.folder)


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as store:
        yield store
    shutil.rmtree(store.folder)


@pytest.fixture(scope="session")
def garage(tmp_path_factory):
    with Garage(tmp_path_factory.mktemp("garage")) as store:
        yield store
    shutil.rmtree(store.folder)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()


@pytest.fixture
def start(tmp_path):
    """`start(Kind, *arguments)` starts a server for this test alone. Its log is shown if the test fails."""
    folders = (tmp_path / f"server-{number}" for number in itertools.count())

    def show_log(server):
        print(f"--- {type(server).__name__} at {server.url}\n{server.log()[-4000:]}")

    with ExitStack() as stack:

        def start(kind, *arguments, **options):
            server = kind(next(folders), *arguments, **options)
            server.start()
            stack.callback(show_log, server)
            stack.push(server)
            return server

        yield start
    shutil.rmtree(tmp_path)


@pytest.fixture
def node(start, minio):
    return start(Node, minio)

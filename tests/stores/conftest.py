import itertools
from contextlib import ExitStack

import pytest

from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.stores import servers
from tests.stores.helpers import SECRET

_prefixes = itertools.count()


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    monkeypatch.delenv("REHIT_SECRET", raising=False)
    monkeypatch.delenv("REHIT_ENCRYPTION_KEY", raising=False)


@pytest.fixture(scope="session")
def redis_program():
    if not servers.PROGRAM:
        pytest.skip("needs redis-server or valkey-server")


@pytest.fixture(scope="session")
def redis_server(redis_program, tmp_path_factory):
    with servers.Server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster(redis_program, tmp_path_factory):
    with servers.Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def own_redis(redis_program, tmp_path):
    """A server that the test may kill, freeze or flush."""
    with servers.Server(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def place(request, tmp_path):
    """An empty store of a kind: memory, sqlite, redis or cluster."""

    def location(kind):
        if kind in ("memory", "sqlite"):
            return "memory" if kind == "memory" else str(tmp_path / "store")
        server = request.getfixturevalue("redis_server" if kind == "redis" else "redis_cluster")
        return f"{server.url}?prefix=test{next(_prefixes)}&timeout=10s"

    return location


@pytest.fixture
def opened():
    """Opens stores, and closes them after the test."""
    with ExitStack() as stack:

        def open_one(location, **options):
            if "://" in str(location):
                options.setdefault("secret", SECRET)
            return stack.enter_context(open_store(location, StoreOptions(**options)))

        yield open_one

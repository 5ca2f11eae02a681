import pytest

from tests.support.gateway import Gateway
from tests.support.provider import Provider

CONFIG = """
[prices]
m = { input = 500, output = 1000, cache_read = 50 }
"""


@pytest.fixture(scope="session")
def _running(tmp_path_factory):
    with Provider() as upstream:
        folder = tmp_path_factory.mktemp("gateway")
        with Gateway(folder, "--upstream", upstream.url, config=CONFIG) as gateway:
            yield gateway, upstream


@pytest.fixture
def gateway(_running):
    """One gateway with the default settings serves many tests, and is emptied for each."""
    _running[0].purge(all=True)
    return _running[0]


@pytest.fixture
def upstream(_running):
    """The provider behind `gateway`."""
    _running[1].reset()
    return _running[1]

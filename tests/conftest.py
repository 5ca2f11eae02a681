from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.gateway import Gateway
from tests.support.provider import Provider
from tests.support.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the recorded traffic and labelled questions in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def start_gateway(tmp_path):
    """Starts `rehit serve` with the given flags. Gateways of one test share a folder, and so a store."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Gateway(tmp_path, *arguments, **options))


@pytest.fixture
async def rig(provider, tmp_path):
    rig = Rig(provider, tmp_path / "store")
    yield rig
    await rig.aclose()

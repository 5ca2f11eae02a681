import pytest

from rehit.stores.factory import open_store
from tests.upstreams.routing.support import Fleet


@pytest.fixture
async def make_fleet():
    """Fleets from one fixture share a store, as the gateways of one deployment do."""
    fleets = []

    def make(*arguments, **options):
        fleets.append(Fleet(store, *arguments, **options))
        return fleets[-1]

    with open_store("memory") as store:
        yield make
        for fleet in fleets:
            await fleet.router.aclose()

import pytest

import rehit


@pytest.fixture
def store(tmp_path):
    with rehit.Cache(tmp_path / "store") as opened:
        yield opened

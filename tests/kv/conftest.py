import pytest

from rehit.kv.fitting import calibration
from tests.training.conftest import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration.platformdirs, "user_cache_path", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr(calibration, "BRIEF_TOKENS", 1024)

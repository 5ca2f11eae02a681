from contextlib import ExitStack

import pytest

from rehit.engine import Engine
from rehit.engine.options import EngineOptions
from rehit.engine.runtime import Runtime
from tests.engine.models import load_truth, save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_truth(tiny):
    return load_truth(tiny)


@pytest.fixture
def open_runtime(tiny):
    with ExitStack() as stack:

        def opened(model=tiny, store=None, **options):
            runtime = Runtime(
                str(model), EngineOptions(**{"threads": 1, "pool_size": "8MB"} | options), store
            )
            stack.callback(runtime.close)
            return runtime

        yield opened


@pytest.fixture
def open_engine(tiny):
    with ExitStack() as stack:
        yield lambda model=tiny, **options: stack.enter_context(
            Engine(model, **{"threads": 1, "pool_size": "8MB"} | options)
        )

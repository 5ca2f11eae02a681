"""Every name here is kept for good. Add to these lists with care, and never take from them."""

import argparse
from importlib import import_module

import pytest

import rehit
from rehit.cli.common import add_setting_arguments

MODULES = {
    "rehit": "Cache CacheWarning ConfigError InputError MissingExtraError RehitError StoreError "
    "engine kv training",
    "rehit.engine": "Engine Output",
    "rehit.kv": "compress",
    "rehit.training": "FrozenFeatures RetrievalCache TokenDataset build_dataset "
    "cache_lower_layers grad_cache_backward",
    "rehit.integrations.langchain": "RehitCache RehitEmbeddings",
    "rehit.integrations.llamaindex": "RehitEmbedding ingestion_cache",
}
SERVE_FLAGS = """
--allowed-hosts --audit-rate --backend --client-keys --compress --config --context --device --embedder
--eviction --help --host --judge --keep --keep-stale --kv --max-batch --max-body --max-error --max-queue
--max-size --memory-size --model --offload --pipeline-parallel --pool-size --port --prefill-chunk
--projection --prompt-caching --prune --recheck-credentials --record --retire-versions --routing --semantic
--service --shadow --similarity --store --store-requests --tensor-parallel --threads --tracing --ttl
--upstream --upstream-key --upstream-key-header --upstream-timeout --verbose --weights --workers
"""


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_just_these(name):
    module = import_module(name)
    assert sorted(module.__all__) == MODULES[name].split()
    assert all(getattr(module, exported) for exported in module.__all__)


def test_the_methods_of_the_two_main_classes():
    def methods(kind):
        return " ".join(name for name in dir(kind) if not name.startswith("_"))

    assert methods(rehit.Cache) == "close embedder memoize purge retriever stats wrap"
    assert methods(rehit.engine.Engine) == "blend close generate generate_batch"


def test_the_flags_of_serve():
    parser = argparse.ArgumentParser()
    add_setting_arguments(parser)
    assert (
        sorted(action.option_strings[-1 if action.dest == "help" else 0] for action in parser._actions)
        == SERVE_FLAGS.split()
    )

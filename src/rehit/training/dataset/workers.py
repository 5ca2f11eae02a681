"""Where batches are tokenised: on this machine's threads, or on a Ray cluster."""

import logging
import os
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from rehit.core.bounded import BoundedMap
from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.core.machine import usable_cores
from rehit.training.dataset.encoding import Document, DocumentEncoder
from rehit.training.dataset.shards import Tokenised
from rehit.training.dataset.tokenizer import TokenizerSpec

_encoders = BoundedMap[tuple[str, bool], DocumentEncoder](1)  # a Ray worker reuses it between tasks


class Workers(NamedTuple):
    submit: Callable[[list[Document]], Future[Tokenised]]
    batch_chars: int
    max_pending: int  # batches; enough to keep every worker busy while the next shard is read


@contextmanager
def thread_workers(spec: TokenizerSpec, adds_eos: bool, count: int | None) -> Iterator[Workers]:
    count = count or usable_cores()
    encoder = DocumentEncoder(spec, adds_eos)
    # The tokenizer runs outside the GIL. Its own thread pool would ignore `count`.
    with (
        _environment({"TOKENIZERS_PARALLELISM": "false"}),
        ThreadPoolExecutor(count, "rehit-tokenise") as pool,
    ):
        yield Workers(lambda batch: pool.submit(encoder.encode, batch), 64_000, 16 * count)


@contextmanager
def ray_workers(spec: TokenizerSpec, adds_eos: bool, address: str) -> Iterator[Workers]:
    """Text goes out and tokens come back, so the cluster needs no shared file system."""
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(private_cluster_environment())
        with needs_extra("ray", "--ray"):
            import ray
        if not ray.is_initialized():
            local = {"include_dashboard": False} if address == "local" else {}
            try:
                ray.init(address, logging_level=logging.ERROR, **local)
            except Exception as error:
                raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from error
            stack.callback(ray.shutdown)
        task, shared = ray.remote(_encode_on_ray), ray.put(spec)
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))

        def submit(batch: list[Document]) -> Future[Tokenised]:
            future: Future[Tokenised] = task.remote(spec.fingerprint, [shared], adds_eos, batch).future()
            return future

        yield Workers(submit, 500_000, 4 * cores)


@contextmanager
def private_cluster_environment() -> Iterator[None]:
    """A Ray cluster started in here is on loopback, reports no usage, and asks no cloud where it runs."""
    with tempfile.TemporaryDirectory() as home:
        # Even with reporting off, Ray queries the cloud metadata services unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        }
        with _environment(settings):
            yield


def _encode_on_ray(
    fingerprint: str, shared: list[object], adds_eos: bool, batch: list[Document]
) -> Tokenised:
    """`shared` holds a reference to the tokenizer, inside a list so that Ray fetches it only when asked."""
    import ray

    if (fingerprint, adds_eos) not in _encoders:
        _encoders[fingerprint, adds_eos] = DocumentEncoder(ray.get(shared[0]), adds_eos)
    with _environment({"TOKENIZERS_PARALLELISM": "false"}):
        return _encoders[fingerprint, adds_eos].encode(batch)


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

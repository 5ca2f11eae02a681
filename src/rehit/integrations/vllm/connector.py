"""The class that vLLM loads. It passes each of vLLM's calls on to the scheduler's half or the worker's."""

import logging
from dataclasses import dataclass
from typing import Any

from rehit.core.errors import ConfigError, MissingExtraError
from rehit.integrations.vllm.identity import Unsupported, server_digest
from rehit.integrations.vllm.scheduler import Scheduler
from rehit.integrations.vllm.transfers import Load, Save
from rehit.integrations.vllm.worker import Worker
from rehit.kv.pages import PageStore
from rehit.settings.cache import CacheSettings, cache_settings
from rehit.settings.sources import suggestion

try:
    import vllm
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorMetadata,
        KVConnectorRole,
    )
except ModuleNotFoundError as error:
    raise MissingExtraError("RehitConnector runs inside vLLM. Install rehit where vLLM is") from error

log = logging.getLogger("rehit")


@dataclass
class Transfers(KVConnectorMetadata):
    planned: list[Load | Save]


class RehitConnector(KVConnectorBase_V1):
    """Keeps vLLM's KV pages in rehit's store, under the gateway's tenants, encryption and purges.

    `kv_connector_extra_config` takes the settings of `rehit.Cache`, such as `store`, `max_size`, `ttl` and
    `config`. It also takes `weights_version`, a name that stands for the weights in place of their hash.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        # By default vLLM fails a request whose pages do not load. It reads this after making the connector.
        transfer.kv_load_failure_policy = "recompute"
        given = dict(transfer.kv_connector_extra_config)
        file, weights_version = given.pop("config", None), given.pop("weights_version", None)
        known = CacheSettings.__struct_fields__
        for name in given.keys() - known:
            raise ConfigError(f"kv_connector_extra_config: unknown key {name!r}{suggestion(name, known)}")
        settings = cache_settings(file, given)
        if settings.store == "memory":
            raise ConfigError("vLLM's processes must share the store: give a folder or a Redis URL")
        self._pages = PageStore(settings.open_store())
        self._config, self._num_blocks = vllm_config, kv_cache_config.num_blocks
        self._half: Scheduler | Worker | None = None
        if role != KVConnectorRole.SCHEDULER:
            return
        try:
            digest = server_digest(vllm_config, kv_cache_config, vllm.__version__, weights_version)
        except Unsupported as reason:
            digest = ""
            log.warning("rehit stores none of vLLM's pages: %s", reason)
        self._half = self._scheduler = Scheduler(
            self._pages,
            digest,
            vllm_config.model_config.served_model_name,
            vllm_config.cache_config.block_size,
            self._num_blocks,
            settings.ttl,
            loads=transfer.is_kv_consumer,
            saves=transfer.is_kv_producer,
        )

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a dropped save is only a later miss

    def shutdown(self) -> None:
        if self._half is not None:
            self._half.close()
        self._pages.store.close()

    # In the scheduler

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.purger.block_pool = gpu_block_pool

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count = self._scheduler.num_stored_tokens(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Transfers:
        return Transfers(self._scheduler.take_planned())

    def update_connector_output(self, connector_output: Any) -> None:
        loaded, saved = connector_output.finished_recving or (), connector_output.finished_sending or ()
        self._scheduler.transferred(loaded, saved, connector_output.invalid_block_ids)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self._scheduler.finished(request, block_ids), None

    def reset_cache(self) -> bool:
        """vLLM asks this when its weights change in memory, so the files' hash no longer names them."""
        self._scheduler.stop_storing()
        return True

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        parallel = self._config.parallel_config
        rank = parallel.rank % (parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
        # Backends may arrange a block of one shape differently.
        layers = self._config.compilation_config.static_forward_context
        backends = sorted({type(getattr(layers.get(name), "impl", None)).__name__ for name in kv_caches})
        self._half = self._worker = Worker(self._pages, kv_caches, self._num_blocks, f"{rank} {backends}")

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Starts the saves too: they are of finished requests, so they need not wait for this pass."""
        self._worker.start(self._get_connector_metadata().planned)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._worker.take_finished()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()

    # Transfers run between passes, so there is nothing to do for each layer.

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None: ...

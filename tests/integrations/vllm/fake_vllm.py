"""Drives the connector as vLLM's scheduler and workers do. A block's bytes stand for all tokens up to it."""

import enum
import itertools
import pickle
import sys
import time
from types import ModuleType
from types import SimpleNamespace as Namespace

import numpy as np
import torch
from blake3 import blake3

BLOCK, NUM_BLOCKS = 4, 64


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self.metadata = None

    def _get_connector_metadata(self):
        return self.metadata


Role = enum.Enum("Role", "SCHEDULER WORKER")


def modules():
    base = ModuleType("base")
    vars(base).update(KVConnectorBase_V1=KVConnectorBase_V1, KVConnectorMetadata=object, KVConnectorRole=Role)
    root = ModuleType("vllm")
    root.__version__ = "0.32.0"
    return {"vllm": root, "vllm.distributed.kv_transfer.kv_connector.v1.base": base}


class BlockPool:
    num_gpu_blocks = NUM_BLOCKS

    def __init__(self):
        self.evicted = set()

    def evict_blocks(self, block_ids):
        self.evicted |= block_ids


def make_config(store, weights, ranks=1, role="kv_both", spec="FullAttentionSpec", extra={}, **model):  # noqa: B006
    model = {"dtype": torch.bfloat16, "quantization": None, "max_model_len": 256} | model
    model |= {"model": str(weights), "model_weights": "", "revision": None, "served_model_name": "tiny"}
    model |= {
        "hf_config": Namespace(to_dict=dict),
        "multimodal_config": None,
        "disable_sliding_window": False,
    }
    config = Namespace(
        model_config=Namespace(**model),
        parallel_config=Namespace(
            tensor_parallel_size=ranks,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        cache_config=Namespace(cache_dtype="auto", block_size=BLOCK),
        kv_transfer_config=Namespace(
            kv_connector_extra_config={"store": str(store), **extra},
            kv_load_failure_policy="fail",
            is_kv_consumer=role != "kv_producer",
            is_kv_producer=role != "kv_consumer",
        ),
        load_config=Namespace(load_format="auto"),
        device_config=Namespace(device_type="cpu"),
        attention_config=Namespace(backend=None),
        compilation_config=Namespace(static_forward_context={}),
        weight_transfer_config=None,
        speculative_config=None,
    )
    group = Namespace(kv_cache_spec=type(spec, (), {"block_size": BLOCK})())
    return config, Namespace(num_blocks=NUM_BLOCKS, kv_cache_groups=[group])


class Server:
    def __init__(self, *args, **settings):
        connector = sys.modules["rehit.integrations.vllm"].RehitConnector
        self.config, layout = make_config(*args, **settings)
        self.scheduler, self.pool = connector(self.config, Role.SCHEDULER, layout), BlockPool()
        self.scheduler.bind_gpu_block_pool(self.pool)
        self.workers, self.layers = [], []
        for rank in range(self.config.parallel_config.tensor_parallel_size):
            self.config.parallel_config.rank = rank
            # Layers lie inside blocks, so no layer's tensor is contiguous.
            memory = torch.zeros(NUM_BLOCKS, 2, 2, BLOCK, 4, dtype=torch.bfloat16)
            self.layers.append({f"layer.{index}": memory[:, index] for index in range(2)})
            self.workers.append(connector(self.config, Role.WORKER, layout))
            self.workers[-1].register_kv_caches(self.layers[-1])
        self._blocks, self._numbers = itertools.cycle(range(NUM_BLOCKS - 1, 0, -1)), itertools.count()

    def add(self, token_ids, cache_salt=None, vllm_xargs=None, **fields):
        request = Namespace(
            request_id=str(next(self._numbers)),
            arrival_time=time.time(),
            all_token_ids=list(token_ids),
            num_prompt_tokens=len(token_ids),
            num_tokens=len(token_ids),
            num_in_flight_tokens=0,
            cache_salt=cache_salt,
            sampling_params=Namespace(extra_args=vllm_xargs),
            **{"lora_request": None, "mm_features": [], "prompt_embeds": None} | fields,
        )
        self.scheduler.on_new_request(request)
        return request

    def allocate(self, request, num_local=0):
        """Gives the request its blocks. Returns how many tokens the connector promises to load."""
        while (found := self.scheduler.get_num_new_matched_tokens(request, num_local))[0] is None:
            time.sleep(0.001)
        assert found[1] == bool(found[0])
        request.blocks = list(itertools.islice(self._blocks, request.num_tokens // BLOCK + 4))
        blocks = Namespace(get_block_ids=lambda: (request.blocks,))
        self.scheduler.update_state_after_alloc(request, blocks, found[0])
        request.num_computed_tokens = num_local + found[0]
        return found[0]

    def complete(self, request, num_local=0, answer=()):
        """Runs a request to its end, and checks each block that was loaded. Returns the tokens loaded."""
        num_loaded = self.allocate(request, num_local)
        if num_loaded and (failed := self.wait_for("finished_recving", request)):
            num_loaded = min(map(request.blocks.index, failed)) * BLOCK - num_local
            assert self.scheduler.get_num_new_matched_tokens(request, num_local) == (0, False)
        request.all_token_ids += answer
        request.num_tokens = len(request.all_token_ids)
        request.num_computed_tokens = request.num_tokens - bool(answer)
        for index in range(request.num_computed_tokens // BLOCK):
            for rank, layers in enumerate(self.layers):
                for name, layer in layers.items():
                    seed = repr((rank, name, request.all_token_ids[: (index + 1) * BLOCK])).encode()
                    truth = torch.from_numpy(np.frombuffer(blake3(seed).digest(64), np.int16).copy())
                    block = layer[request.blocks[index]].view(torch.int16)
                    if num_local <= index * BLOCK < num_local + num_loaded:
                        assert torch.equal(block.flatten(), truth)
                    block.copy_(truth.view(block.shape))
        self.finish(request)
        return num_loaded

    def run(self, token_ids, num_local=0, answer=(), **fields):
        return self.complete(self.add(token_ids, **fields), num_local, answer)

    def finish(self, request):
        if self.scheduler.request_finished(request, request.blocks)[0]:
            self.wait_for("finished_sending", request)

    def wait_for(self, kind, request):
        """Steps until every worker has reported the request. Returns the blocks that failed to load."""
        waiting, failed = len(self.workers), set()
        while waiting:
            metadata = pickle.dumps(self.scheduler.build_connector_meta(None))
            output = Namespace(finished_sending=None, finished_recving=None, invalid_block_ids=set())
            for worker in self.workers:
                worker.metadata = pickle.loads(metadata)
                worker.start_load_kv(None)
                worker.wait_for_save()
                saved, loaded = worker.get_finished(set())
                waiting -= request.request_id in (saved if kind == "finished_sending" else loaded)
                output.invalid_block_ids |= worker.get_block_ids_with_load_errors()
            setattr(output, kind, None if waiting else {request.request_id})
            self.scheduler.update_connector_output(output)
            failed |= output.invalid_block_ids
            time.sleep(0.001)
        return failed

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connector in (*self.workers, self.scheduler):
            connector.shutdown()

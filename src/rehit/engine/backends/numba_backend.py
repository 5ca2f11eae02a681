"""The numba back end: prepares a step's arrays and hands them to the kernels."""

import math
from collections.abc import Sequence

import numpy as np

from rehit.core.errors import ConfigError
from rehit.engine.backends.base import Batch, Segment
from rehit.engine.backends.packed_file import load_model
from rehit.engine.backends.packing import padded
from rehit.engine.backends.sizing import count_threads, page_plan
from rehit.engine.backends.threads import Threads
from rehit.engine.kernels.attention import SPAN, Bands, Pages, Work
from rehit.engine.kernels.dense import Inputs
from rehit.engine.kernels.integers import BLOCK
from rehit.engine.kernels.step import PHASES_AFTER_LAYERS, PHASES_PER_LAYER, Activations, Tokens, step
from rehit.engine.kernels.tiles import TALLEST
from rehit.engine.kernels.vector import LANES
from rehit.engine.models.config import ModelConfig
from rehit.engine.models.weights import Weights
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import PAGE_TOKENS, Array
from rehit.engine.pages.memory import HostMemory, aligned_zeros

_BAND_ROWS = 36  # query rows per attention task; their scores fit the L1 cache
_MAX_PARTS = 8
_SKEW = 16  # floats added to a row, so that successive rows fall into different sets of the cache


class NumbaBackend:
    """Runs Llama-family models on the CPU with compiled kernels."""

    def __init__(self, weights: Weights, options: EngineOptions) -> None:
        layout, slots = page_plan(weights.config, options)
        try:
            self.memory = HostMemory(layout, *slots)
        except MemoryError as error:
            raise ConfigError(f"there is not enough memory for a pool_size of {options.pool_size}") from error
        self._config = weights.config
        self._embeddings = weights.embeddings()
        self._model = load_model(weights, 8 if options.weights == "int8" else 12)
        self._pages = as_tiles(self.memory)
        self._threads = Threads(count_threads(options))
        self._attention = Attention(self._config, self._threads.count)
        self._activations = self._make_activations(1)
        self._logits = _rows(1, padded(self._config.vocab_size))

    def forward(self, segments: Sequence[Segment], num_layers: int | None = None) -> Array:
        config, batch = self._config, Batch(segments)
        count, num_scored = len(batch.token_ids), len(batch.scored)
        if count + TALLEST > len(self._activations.hidden):
            self._activations = self._make_activations(padded(count))
        if num_scored + TALLEST > len(self._logits):
            self._logits = _rows(2 * num_scored, padded(config.vocab_size))
        self._activations.hidden[:count, : config.hidden_size] = self._embeddings[batch.token_ids]

        shape = (config.num_layers * batch.wants_queries, count, config.num_heads, config.head_size)
        queries = np.empty(shape, np.float32)
        tokens = Tokens(
            np.arange(count), *config.rotation(batch.positions), batch.scored, self._logits, queries
        )
        work, bands = self._attention.plan(batch)
        num_phases = config.num_layers * PHASES_PER_LAYER + PHASES_AFTER_LAYERS
        model = self._model._replace(windows=self._model.windows[:num_layers]) if num_layers else self._model
        self._threads.run(step, num_phases, model, self._activations, tokens, work, bands, self._pages)
        batch.capture(queries)
        return self._logits[:num_scored, : config.vocab_size]

    def close(self) -> None:
        self._threads.close()

    def _make_activations(self, count: int) -> Activations:
        config = self._config
        hidden, inner, head = padded(config.hidden_size), padded(config.inner_size), padded(config.head_size)
        num_blocks = -(-max(hidden, inner, config.num_heads * head) // BLOCK)
        return Activations(
            hidden=_rows(count, hidden),
            inputs=Inputs(
                aligned_zeros((num_blocks, count + TALLEST, BLOCK), np.int16), _rows(count, num_blocks)
            ),
            qkv=_rows(count, (config.num_heads + 2 * config.num_kv_heads) * head),
            attended=_rows(count, config.num_heads * head),
            gate_up=_rows(count, 2 * inner),
            gated=_rows(count, inner),
        )


class Attention:
    """Splits a batch's attention into tasks, and owns their scratch memory."""

    def __init__(self, config: ModelConfig, num_threads: int) -> None:
        self._config, self._num_threads = config, num_threads
        self._group = config.num_heads // config.num_kv_heads
        # Enough parts that one sequence's tasks divide evenly among the threads, or are many.
        is_scarce = config.num_kv_heads < 4 * num_threads
        self._num_parts = (
            min(num_threads // math.gcd(num_threads, config.num_kv_heads), _MAX_PARTS) if is_scarce else 1
        )
        self._band_tokens = max(_BAND_ROWS // self._group, 1)
        self._work = self._make_work(1)

    def plan(self, batch: Batch) -> tuple[Work, Bands]:
        num_pages = max(len(segment.slots) for segment, _ in batch.spans)
        tables = np.zeros((len(batch.spans), num_pages), np.int64)
        bands = []
        for index, (segment, span) in enumerate(batch.spans):
            tables[index, : len(segment.slots)] = segment.slots
            for first in range(span.start, span.stop, self._band_tokens):
                bands.append((index, first, min(first + self._band_tokens, span.stop)))
        num_tokens = self._num_parts * len(batch.places)
        if num_tokens * self._group > self._work.sums.shape[1]:
            self._work = self._make_work(padded(num_tokens))
        return self._work, Bands(np.array(bands, np.int64), batch.places, tables, self._num_parts)

    def _make_work(self, num_tokens: int) -> Work:
        rows = (self._config.num_kv_heads, num_tokens * self._group)
        width, band_rows = padded(self._config.head_size), self._band_tokens * self._group
        return Work(
            queries=aligned_zeros((*rows, width), np.float32),
            sums=aligned_zeros((*rows, width), np.float32),
            weights=aligned_zeros((*rows, _SKEW), np.float32),
            scores=aligned_zeros((self._num_threads, band_rows, SPAN * PAGE_TOKENS + _SKEW), np.float32),
            ranges=aligned_zeros((self._num_threads, 2, LANES), np.float32),
            group=self._group,
        )


def as_tiles(memory: HostMemory) -> Pages:
    layout = memory.layout
    exact = memory.exact.reshape(-1, LANES, LANES).view(np.uint16)
    codes = ranges = None
    if memory.num_packed:
        packed = memory.packed.reshape(-1, layout.packed_shape[-1])
        codes = packed[:, : layout.code_bytes].reshape(len(packed), LANES, -1)
        codes = codes.view(np.uint32 if layout.bits == 4 else np.uint8)
        ranges = packed[:, layout.code_bytes :].view(np.uint16).reshape(-1, 2, LANES)
    return Pages(exact, codes, ranges, len(exact) // memory.num_exact, layout.tiles_per_head)


def _rows(count: int, width: int) -> Array:
    """With spare rows, since a projection works on whole blocks of them."""
    return aligned_zeros((count + TALLEST, width + _SKEW), np.float32)

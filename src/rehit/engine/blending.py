"""CacheBlend (arXiv 2405.16444): reuses retrieved chunks in any order, and recomputes a few of their tokens.

Each chunk is computed directly after the prompt's shared prefix (`opening`), and cached like any prompt.
A request rotates the chunks' keys to their new positions and concatenates them. It then runs the first two
layers in full, and recomputes in every layer the tokens whose values moved most. The result is approximate,
so it is never offered to the prefix cache.

The paper computes each chunk with nothing before it. Here the prefix keeps chunks from growing sinks.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rehit.engine.backends.base import Backend, Segment
from rehit.engine.models.config import ModelConfig
from rehit.engine.pages.layout import PAGE_TOKENS, Array
from rehit.engine.pages.paging import Pager
from rehit.engine.pages.table import PageTable
from rehit.engine.sequence import Sequence

_PROBED_LAYERS = 2


class Blender:
    """Builds a sequence's pages from cached chunks."""

    def __init__(self, backend: Backend, pager: Pager, config: ModelConfig, step_tokens: int) -> None:
        self._backend, self._pager, self._config, self._step_tokens = backend, pager, config, step_tokens

    def fill(self, sequence: Sequence) -> Generator[bool, None, None]:
        """Fill an empty page table up to the last chunk's end.

        Yields after each step: False if out of pages.
        """
        generation, table = sequence.generation, sequence.table
        cuts = generation.prompt.cuts
        opening, end = cuts[0], cuts[-1]
        keys, values, was_cached = [], [], np.zeros(end, bool)
        for start, stop in pairwise(cuts):
            token_ids = sequence.token_ids[:opening] + sequence.token_ids[start:stop]
            alone = PageTable(generation.origin, table.root_key, token_ids)
            try:
                self._pager.reuse(alone, len(token_ids))
                skipped = opening * (start > opening)  # the opening comes with the first chunk
                was_cached[start - opening + skipped : start - opening + alone.length] = True
                yield from self._prefill(alone)
                own_keys, own_values = (side[:, :, skipped:] for side in self._pager.read(alone))
            finally:
                self._pager.release(alone)
            keys.append(self._rotated(own_keys, start - opening))
            values.append(own_values)

        while self._pager.reserve(table, end) < end:
            yield False
        memory, both = self._backend.memory, [np.concatenate(side, axis=2) for side in (keys, values)]
        for index, page in enumerate(table.pages):
            tokens = slice(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)
            memory.write(page.slot, memory.layout.from_tokens(*(side[:, :, tokens] for side in both)))

        moved = np.arange(cuts[1], end)  # the first chunk has not moved
        count = min(round(generation.prompt.recompute * (end - opening)), len(moved))
        if 0 < count < len(moved):
            yield from self._run(table, moved, _PROBED_LAYERS)
            layer = slice(min(_PROBED_LAYERS, self._config.num_layers) - 1, _PROBED_LAYERS)
            fresh = self._pager.read(replace(table, length=end), layer)[1].astype(np.float32)
            drift = np.square(fresh - both[1][layer]).sum((0, 1, 3))
            moved = np.sort(moved[np.argsort(-drift[moved], kind="stable")[:count]])
        yield from self._run(table, moved[:count])
        was_cached[moved[:count]] = False
        self._pager.advance(table, end)
        if generation.cached_tokens is None:
            generation.cached_tokens = int(was_cached.sum())

    def _prefill(self, table: PageTable) -> Iterator[bool]:
        while table.length < len(table.token_ids):
            count = self._pager.reserve(table, min(len(table.token_ids) - table.length, self._step_tokens))
            if count:
                self._forward(table, np.arange(table.length, table.length + count))
                self._pager.advance(table, count)
            yield count > 0

    def _run(self, table: PageTable, places: Array, num_layers: int | None = None) -> Iterator[bool]:
        for start in range(0, len(places), self._step_tokens):
            self._forward(table, places[start : start + self._step_tokens], num_layers)
            yield True

    def _forward(self, table: PageTable, places: Array, num_layers: int | None = None) -> None:
        token_ids, slots = [table.token_ids[place] for place in places], [page.slot for page in table.pages]
        self._backend.forward([Segment(token_ids, 0, 0, slots, False, offsets=places.tolist())], num_layers)

    def _rotated(self, keys: Array, distance: int) -> Array:
        """Move keys by `distance` positions. Rotary angles add, so one more rotation is enough."""
        if not distance:
            return keys
        cos, sin = (np.diag(half[0]) for half in self._config.rotation(np.array([distance])))
        turn = np.block([[cos, sin], [-sin, cos]])
        return np.stack([(layer.astype(np.float32) @ turn).astype(np.float16) for layer in keys])

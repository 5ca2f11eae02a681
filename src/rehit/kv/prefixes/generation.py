"""One call of `generate`: starts its cache from the longest stored prefix, and stores what it adds."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from rehit.core.entry import Entry, Layer, Scope
from rehit.kv.pages import PageStore, chain_keys, key_beside
from rehit.kv.patching import replaced
from rehit.kv.prefixes import layers
from rehit.kv.prefixes.hooks import WatchedHook
from rehit.kv.prefixes.identity import Unsupported, max_reusable_tokens, model_digest
from rehit.kv.prefixes.layers import PAGE_TOKENS
from rehit.kv.prefixes.prompt import Prompts
from rehit.kv.prefixes.trial import check_restorable

_SAVE_EVERY = 256  # tokens; this bounds what the recorder holds
_SNAPSHOTS_A_READ = 8


@dataclass
class Generation:
    """Follows the forward passes of one generation. Its methods raise Unsupported to stop the caching."""

    model: Any
    pages: PageStore
    label: Entry
    hooks: list[WatchedHook]
    in_background: Callable[[Callable[[], None]], object]
    stack: ExitStack  # closing it ends the recording

    def start(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Fills the empty cache. Returns the arguments for the rest of the prompt."""
        started = time.perf_counter()
        self._check_hooks()
        self._prompts = prompts = Prompts.of(inputs)
        self._is_recurrent = bool(layers.recurrent_layers(prompts.cache))
        if self._is_recurrent and prompts.paddings != [0]:
            raise Unsupported("a recurrent model is given padding or several prompts")
        self._max_tokens = max_reusable_tokens(self.model)
        if self._max_tokens is not None and prompts.num_columns > self._max_tokens:
            raise Unsupported(f"the model's rotary embedding changes beyond {self._max_tokens:,} tokens")
        self._digest = model_digest(self.model)
        self._snapshots: dict[int, bytes] = {}  # by the number of tokens before them
        self._held: list[Any] = []  # the cache's tensors after the last pass
        self._saved_at = 0
        empty_layers = deepcopy(prompts.cache.layers)
        try:
            rest = self._prefill()
        except BaseException:
            self.stack.close()
            prompts.cache.layers = empty_layers
            raise
        self.cached_tokens = sum(max(self._restored - prompts.paddings[owner], 0) for owner in prompts.owners)
        meter = self.pages.store.counters.meter(Layer.KV)
        if self.cached_tokens:
            meter.hit(time.perf_counter() - started, "prefix")
            meter.saved(0, self.cached_tokens)
        else:
            meter.miss(time.perf_counter() - started)
        return rest

    def before_step(self, inputs: dict[str, Any]) -> bool:
        """Notes a later pass's tokens. False if it does not simply extend the one sequence."""
        cache, token_ids = self._prompts.cache, self._prompts.token_ids[0]
        # Beam search reorders the cache and assisted decoding crops it. Both replace its tensors.
        is_untouched = list(map(id, layers.held_tensors(cache))) == list(map(id, self._held))
        self._held = []
        if len(self._prompts.owners) > 1 or not is_untouched or inputs.get("input_ids") is None:
            return False
        mask, new = inputs.get("attention_mask"), inputs["input_ids"][0].tolist()
        if inputs.get(self._prompts.cache_name) is not cache or not (
            mask is None or mask[..., -len(new) :].all()
        ):
            return False
        if self._max_tokens is not None and len(token_ids) + len(new) > self._max_tokens:
            return False
        token_ids += new
        self._num_columns += len(new)
        self._is_midway = True
        return True

    def after_step(self) -> None:
        self._is_midway = False
        self._held = list(layers.held_tensors(self._prompts.cache))
        if self._is_recurrent and self._num_columns % PAGE_TOKENS == 0:
            earlier = self._snapshots if not self._saved_at else {}
            self._snapshots = earlier | {self._num_columns: layers.take_snapshot(self._prompts.cache)}
        if not self._saved_at or self._num_columns - self._saved_at >= _SAVE_EVERY:
            self._save()

    def finish(self) -> None:
        self.stack.close()
        if not self._is_midway and self._num_columns > self._saved_at:
            self._save()

    def _prefill(self) -> dict[str, Any]:
        prompts = self._prompts
        # The last tokens are always computed, for their logits. Hooks get a pass of their own to show on.
        last = prompts.num_columns - max(int(prompts.inputs.get("logits_to_keep") or 1), 1)
        self._restored = done = self._restore(max(last - 2 * bool(self.hooks), 0))
        if not any(self._num_stored):
            check_restorable(self.model, self._digest, prompts)
        self._recorder = layers.Recorder(prompts.cache)
        self.stack.enter_context(replaced(prompts.cache, "update", self._recorder))
        self._recorded_from, self._num_columns, self._is_midway = done, prompts.num_columns, True
        snapshots = self._snapshot_places(last) if self._is_recurrent else set()
        for stop in sorted(snapshots | {last} if self.hooks else snapshots):
            if done < stop <= last:
                self.model(**prompts.part(done, stop))
                done = stop
                if stop in snapshots:
                    self._snapshots[stop] = layers.take_snapshot(prompts.cache)
        self._check_hooks()
        return prompts.part(done, prompts.num_columns)

    def _restore(self, limit: int) -> int:
        """Restores up to `limit` columns, as many as every row has stored. Returns how many."""
        prompts = self._prompts
        unpacker = layers.PageUnpacker(len(prompts.token_ids), prompts.num_columns)
        self._num_stored = [0] * len(prompts.token_ids)
        for row, padding in enumerate(prompts.paddings):
            for index, entry in enumerate(self.pages.load(self._keys(row))):
                unpacker.add(entry, row, padding + index * PAGE_TOKENS)
                self._num_stored[row] += 1
            limit = min(limit, padding + self._num_stored[row] * PAGE_TOKENS)
        snapshot = None
        if self._is_recurrent:
            limit, snapshot = self._latest_snapshot(self._keys(0)[: limit // PAGE_TOKENS])
        if not any(self._num_stored) or limit <= min(prompts.paddings):
            return 0
        devices = {weight.device for weight in self.model.parameters()}
        device = devices.pop() if len(devices) == 1 else None
        unpacker.fill(prompts.cache, prompts.owners, limit, device)
        if snapshot is not None:
            layers.restore_snapshot(prompts.cache, snapshot.value, len(prompts.owners), device)
            earlier = [key_beside(key, "snapshot") for key in self._keys(0)[: self._num_stored[0]]]
            self.pages.store.add_tags(earlier, self.label.tags, self.label.created_at)
        return limit

    def _latest_snapshot(self, keys: list[str]) -> tuple[int, Entry | None]:
        for stop in range(len(keys), 0, -_SNAPSHOTS_A_READ):
            counts = range(stop, max(stop - _SNAPSHOTS_A_READ, 0), -1)
            entries = self.pages.store.get_many([key_beside(keys[count - 1], "snapshot") for count in counts])
            for count, entry in zip(counts, entries, strict=True):
                if entry is not None and self.pages.is_usable(entry):
                    return count * PAGE_TOKENS, entry
        return 0, None

    def _snapshot_places(self, last: int) -> set[int]:
        """Where this prompt leaves a stored one, and 0, 1, 4, 16… pages before its end."""
        end = last // PAGE_TOKENS
        counts = {self._num_stored[0], end, *(end - 4**power for power in range(8))}
        return {count * PAGE_TOKENS for count in counts}

    def _save(self) -> None:
        self._check_hooks()
        prompts = self._prompts
        leave = min(len(prompts.token_ids[0]) % PAGE_TOKENS, self._num_columns - self._recorded_from)
        columns = self._recorder.take(self._num_columns - self._recorded_from, leave)
        for row, token_ids in enumerate(prompts.token_ids):
            keys, padding = self._keys(row), self._num_columns - len(token_ids)
            packer = layers.PagePacker(columns, prompts.owners.index(row), padding - self._recorded_from)
            self.in_background(partial(self.pages.save, self.label, keys, self._num_stored[row], packer))
            self._num_stored[row] = len(keys)
        for length, snapshot in self._snapshots.items():
            key = key_beside(keys[length // PAGE_TOKENS - 1], "snapshot")
            self.in_background(partial(self.pages.save, self.label, [key], 0, [(snapshot, {})].__getitem__))
        self._snapshots = {}
        self._saved_at, self._recorded_from = self._num_columns, self._num_columns - leave

    def _keys(self, row: int) -> list[str]:
        return chain_keys(Scope(self.label.tenant), self._digest, self._prompts.token_ids[row], PAGE_TOKENS)

    def _check_hooks(self) -> None:
        if any(hook.has_altered for hook in self.hooks):
            raise Unsupported("a forward hook changes what the model computes")

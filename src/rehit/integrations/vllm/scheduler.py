"""The connector's half in vLLM's scheduler: finds stored prefixes, and plans loads and saves.

Once every rank has saved its part of a page, the scheduler stores an empty marker under the page's key.
A look-up reads only markers. One that has outlived its page costs a failed load, which vLLM recomputes.
"""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rehit.core.cache_salt import scope_of
from rehit.core.entry import Entry, Layer, Scope
from rehit.core.errors import StoreError
from rehit.integrations.vllm.identity import Adapters, Unsupported, media_by_page
from rehit.integrations.vllm.purges import PrefixCachePurger
from rehit.integrations.vllm.transfers import Load, Save
from rehit.kv.pages import PageStore, chain_keys, page_label

log = logging.getLogger("rehit")

LOOKUP_SECONDS = 1.0  # a request waits no longer for the store's answer
_MAX_HELD_SHARE = 0.25  # of vLLM's blocks; beyond it, saves are skipped so that requests have room


@dataclass
class _Tracked:
    scope: Scope
    label: Entry
    root: str = ""  # set by the look-up; empty if the request cannot use the store
    keys: list[str] = field(default_factory=list)  # of its first pages that the store has
    lookup: Future[None] | None = None
    deadline: float = 0.0
    num_local: int = 0  # pages that vLLM had itself
    load: Load | None = None  # while one is under way
    has_loaded: bool = False
    is_purged: bool = False


@dataclass
class Scheduler:
    """Every method runs on vLLM's scheduler thread, and none waits for the store."""

    pages: PageStore
    digest: str  # of the server
    model: str
    page_tokens: int
    num_blocks: int
    ttl_seconds: float
    loads: bool = True
    saves: bool = True

    def __post_init__(self) -> None:
        self.purger = PrefixCachePurger(self.model)
        self.pages.store.subscribe(self.purger.on_change)
        self._meter = self.pages.store.counters.meter(Layer.KV)
        self._adapters = Adapters()
        self._threads = ThreadPoolExecutor(4, "rehit-lookup")
        self._requests: dict[str, _Tracked] = {}
        self._saving: dict[str, Save] = {}
        self._planned: list[Load | Save] = []
        self._reported: set[str] = set()

    def add(self, request: Any) -> None:
        """Starts the look-up. vLLM calls this before it matches the request against its own cache."""
        self._apply_purges()
        arguments = request.sampling_params and request.sampling_params.extra_args
        scope = scope_of(self.pages.store.secret, request.cache_salt, arguments)
        if scope is None:
            self._report("a request's scope is not signed with this store's secret")
            return
        tracked = _Tracked(scope, page_label(scope, self.model, request.arrival_time, self.ttl_seconds))
        self._requests[request.request_id] = tracked
        self.purger.note(tracked.label)
        if self.digest and request.sampling_params is not None and request.prompt_embeds is None:
            tracked.lookup = self._threads.submit(self._look_up, tracked, request)
            tracked.deadline = time.monotonic() + LOOKUP_SECONDS

    def num_stored_tokens(self, request: Any, num_computed: int) -> int | None:
        """How many tokens can be loaded after those that vLLM has. None until the store has answered."""
        tracked = self._requests.get(request.request_id)
        if tracked is None or tracked.has_loaded:
            return 0
        tracked.num_local = num_computed // self.page_tokens
        if tracked.lookup is None:
            return 0
        if not tracked.lookup.done():
            return None if self.loads and time.monotonic() < tracked.deadline else 0
        usable = min(len(tracked.keys), (request.num_tokens - 1) // self.page_tokens)  # logits need a token
        return max(usable * self.page_tokens - num_computed, 0) if self.loads else 0

    def allocated(self, request: Any, block_ids: list[int], num_external: int) -> None:
        tracked = self._requests.get(request.request_id)
        if tracked is None or tracked.has_loaded:
            return
        tracked.has_loaded = True  # never twice, so that a load that fails is not tried for ever
        if num_external:
            span = slice(tracked.num_local, tracked.num_local + num_external // self.page_tokens)
            tracked.load = Load(request.request_id, tracked.keys[span], block_ids[span])
            self._planned.append(tracked.load)
        elif tracked.lookup is not None and not tracked.num_local:
            self._meter.miss(self._waited(tracked))

    def take_planned(self) -> list[Load | Save]:
        self._apply_purges()
        planned, self._planned = self._planned, []
        return planned

    def transferred(self, loaded: Iterable[str], saved: Iterable[str], failed_blocks: set[int]) -> None:
        for tracked in self._requests.values() if failed_blocks else ():
            load = tracked.load
            if load and (lost := [i for i, block in enumerate(load.block_ids) if block in failed_blocks]):
                first = tracked.num_local + lost[0]
                self._threads.submit(self._forget, tracked.keys[first:])
                del tracked.keys[first:]  # so that these pages are saved again
        for tracked in filter(None, map(self._requests.get, loaded)):
            tracked.load, count = None, len(tracked.load.keys) if tracked.load else 0
            if count := min(count, len(tracked.keys) - tracked.num_local):
                self._meter.hit(self._waited(tracked), "prefix")
                self._meter.saved(0, count * self.page_tokens)
            else:
                self._meter.miss(self._waited(tracked))
        for save in filter(None, (self._saving.pop(name, None) for name in saved)):
            self._threads.submit(self.pages.save, save.label, save.keys, save.num_stored, lambda _: (b"", {}))

    def finished(self, request: Any, block_ids: list[int]) -> bool:
        """Plans the save of a request's prompt and answer. True if vLLM must hold its blocks until then."""
        self._apply_purges()
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None or tracked.load is not None:  # its blocks may not have been filled
            return False
        if tracked.is_purged or not tracked.scope.may_store:
            self.purger.evict(block_ids[0 if tracked.is_purged else tracked.num_local :])
            return False
        if not (self.saves and tracked.root and tracked.lookup and tracked.lookup.done()):
            return False
        num_computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        keys = self._keys(tracked, request, max(num_computed, 0))[: len(block_ids)]
        num_stored = min(len(tracked.keys), len(keys))
        held = sum(len(save.block_ids) for save in self._saving.values())
        if held > _MAX_HELD_SHARE * self.num_blocks:
            keys = keys[:num_stored]
        if not keys:
            return False
        save = Save(request.request_id, keys, block_ids[: len(keys)], num_stored, tracked.label)
        self._saving[request.request_id] = save
        self._planned.append(save)
        return True

    def stop_storing(self) -> None:
        self.loads = self.saves = False

    def close(self) -> None:
        self._threads.shutdown()

    def _look_up(self, tracked: _Tracked, request: Any) -> None:
        try:
            adapter = self._adapters.digest(request.lora_request)
        except (Unsupported, OSError) as error:
            self._report(str(error))
            return
        tracked.root = repr((self.digest, adapter, request.cache_salt))
        keys = self._keys(tracked, request, request.num_prompt_tokens)
        tracked.keys = [marker.key for marker in self.pages.load(keys)]

    def _keys(self, tracked: _Tracked, request: Any, num_tokens: int) -> list[str]:
        token_ids, media = request.all_token_ids[:num_tokens], media_by_page(request, self.page_tokens)
        return chain_keys(tracked.scope, tracked.root, token_ids, self.page_tokens, media)

    def _forget(self, keys: list[str]) -> None:
        with suppress(StoreError):
            self.pages.store.delete(keys)

    def _apply_purges(self) -> None:
        for purge in self.purger.apply():
            for tracked in self._requests.values():
                tracked.is_purged |= purge.matches(tracked.label)

    def _waited(self, tracked: _Tracked) -> float:
        return time.monotonic() - tracked.deadline + LOOKUP_SECONDS

    def _report(self, reason: str) -> None:
        self._meter.bypass("unsupported")
        if reason not in self._reported:
            self._reported.add(reason)
            log.warning("rehit does not store some of vLLM's pages: %s", reason)

"""Adds a provider's prompt cache breakpoints to the calls that go upstream."""

import logging
import re
from fnmatch import fnmatchcase
from functools import partial

import msgspec

from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Call, Reply, Upstream, discard, is_inference_server
from rehit.protocols.json_text import dumps
from rehit.protocols.prompt_cache import PromptCache
from rehit.protocols.text import TextApi
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.body_observer import watch
from rehit.upstreams.prompt_caching.options import PromptCacheOptions
from rehit.upstreams.prompt_caching.planner import Planner
from rehit.upstreams.prompt_caching.reuse_statistics import ReuseStatistics
from rehit.upstreams.prompt_memory import Owner, Purges

log = logging.getLogger("rehit")

_DEFAULT_OPTIONS = PromptCacheOptions()
_PAUSE_SECONDS = 3600.0
_MISSES_TO_PAUSE = 4
_READ_TOKENS = re.compile(rb'"(?:cache_read_input|cached)_tokens"\s*:\s*(\d+)')
_WRITTEN_TOKENS = re.compile(rb'"(?:cache_creation_input|cache_write)_tokens"\s*:\s*[1-9]')


class PromptCaching:
    """Wraps an upstream, and adds cache breakpoints to a call where they are expected to save money."""

    def __init__(
        self, upstream: Upstream, store: TieredStore, options: PromptCacheOptions = _DEFAULT_OPTIONS
    ) -> None:
        self._upstream, self._options, self._clock = upstream, options, store.clock
        self.service = upstream.service
        self._planner = Planner(options)
        self._purges = Purges(store, self._planner.forget)

    @property
    def is_inference_server(self) -> bool:
        return is_inference_server(self._upstream)

    async def send(self, call: Call) -> Reply:
        self._purges.apply()
        query, now = call.query, self._clock()
        # A breakpoint asks the provider to keep the prompt, which `no-store` forbids.
        if (
            query is None
            or query.bypass not in (None, Reason.HOSTED_TOOL)
            or not self._purges.may_remember(call)
        ):
            return await self._upstream.send(call)
        if (cache := self._prompt_cache(call, query.model)) is None or cache.has_breakpoints(query.body):
            return await self._upstream.send(call)
        owner, min_tokens = Owner.of(call), self._options.min_tokens_of(query.model)
        blocks = cache.markable_blocks(query.body, hash((owner.root, call.request.path)))
        blocks = [block for block in blocks if block.num_tokens >= min_tokens]
        if not blocks or (statistics := self._planner.statistics_of(owner)).paused_until > now:
            return await self._upstream.send(call)
        plan = self._planner.plan(owner, blocks, cache.rules, now)
        if not plan.marks:
            return await self._upstream.send(call)
        body, status = dumps(cache.with_breakpoints(query.body, plan.marks)), 0
        request = msgspec.structs.replace(call.request, body=body)
        try:
            reply = await self._upstream.send(msgspec.structs.replace(call, request=request))
            status = reply.status
        finally:
            plan.settle(now, is_taken=status == 200)
        if status in (400, 422):
            await discard(reply)
            return await self._send_unmarked(call, statistics)
        return watch(reply, partial(self._check_read, statistics)) if plan.expects_read else reply

    async def aclose(self) -> None:
        self._purges.close()
        await self._upstream.aclose()

    def _prompt_cache(self, call: Call, model: str) -> PromptCache | None:
        """Where the provider caches by itself, only the listed models accept breakpoints."""
        api = call.api
        if not isinstance(api, TextApi):
            return None
        is_listed = any(fnmatchcase(model, pattern) for pattern in self._options.openai_models)
        return api.prompt_cache if api.needs_breakpoints or is_listed else None

    async def _send_unmarked(self, call: Call, statistics: ReuseStatistics) -> Reply:
        """Resends a refused call without breakpoints, since a breakpoint must never fail a request."""
        reply = await self._upstream.send(call)
        if reply.status == 200:
            self._pause(statistics, "refuses them")
        return reply

    def _check_read(self, statistics: ReuseStatistics, first_bytes: bytes) -> None:
        read = _READ_TOKENS.search(first_bytes)
        if read and read[1].strip(b"0"):
            statistics.misses_in_a_row = 0
        elif _WRITTEN_TOKENS.search(first_bytes):
            statistics.misses_in_a_row += 1
            if statistics.misses_in_a_row >= _MISSES_TO_PAUSE:
                self._pause(statistics, "charges for writes and never reads them")

    def _pause(self, statistics: ReuseStatistics, why: str) -> None:
        statistics.paused_until, statistics.misses_in_a_row = self._clock() + _PAUSE_SECONDS, 0
        log.warning("No cache breakpoints for one tenant's model for an hour: %s %s.", self.service, why)

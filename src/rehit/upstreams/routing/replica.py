"""One replica: its load, its health, and the prefixes that it was sent."""

import asyncio
import logging
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Scope
from rehit.pipeline.exchange import Call, Headers, Request, Upstream, UpstreamError, discard, header_value
from rehit.upstreams.prompt_memory import Memory, Owner
from rehit.upstreams.routing.options import HealthOptions
from rehit.upstreams.routing.prompts import Prompt

log = logging.getLogger("rehit")

FAILING = frozenset({500, 502, 503, 504, 529})

_INDEX_BLOCKS = 50_000  # up to 25 million characters, more than a replica's KV cache holds
_MAX_FAILURES = 3
_MAX_TIMEOUTS = 2
_TIMEOUTS_TO_FREEZE = 4  # SGLang's health check is silent during a long prefill, so two prove little
_MAX_RESTING = 10_000
_MAX_REST_SECONDS = 600


class Replica:
    def __init__(self, name: str, upstream: Upstream) -> None:
        self.name, self.upstream = name, upstream
        self.is_healthy = True
        self.in_flight = 0
        self.recent_calls = 0.0  # both `recent_` figures decay as the service takes more calls
        self.recent_chars = 0.0  # prompt characters that the replica had not cached
        self.prefixes: Memory[int] = Memory(_INDEX_BLOCKS)  # how many conversations share each
        self.on_frozen: set[asyncio.Event] = set()  # of the calls that another replica could also answer
        self._resting_until: BoundedMap[tuple[str, str], float] = BoundedMap(_MAX_RESTING)
        self.num_calls = self.num_failures = self.prompt_chars = self.held_chars = 0
        self._failures_in_a_row = self._timeouts_in_a_row = 0

    def remember(self, prompt: Prompt, owner: Owner, is_next_turn: bool) -> None:
        # Insert from the end, so that a prefix is never forgotten before the blocks that follow it.
        for link in reversed(prompt.hashes):
            self.prefixes.put(link, owner, max(1, (self.prefixes.get(link) or 0) + (not is_next_turn)))
        if prompt.hashes:
            self.prefixes.put(("end", prompt.hashes[-1]), owner, 1)

    def is_resting(self, owner: Owner) -> bool:
        return monotonic() < self._resting_until.get((owner.tenant, owner.model), 0)

    def honour_retry_after(self, owner: Owner, headers: Headers) -> None:
        """A limit is usually one account's on one model, so other callers still get this replica."""
        if (seconds := _retry_after(headers)) > 0:
            self._resting_until[owner.tenant, owner.model] = monotonic() + min(seconds, _MAX_REST_SECONDS)

    def succeeded(self) -> None:
        self._failures_in_a_row = 0

    def failed(self, why: str, is_unreachable: bool = False) -> None:
        self.num_failures += 1
        self._failures_in_a_row += 1
        if is_unreachable or self._failures_in_a_row >= _MAX_FAILURES:
            self._mark_unhealthy(why)

    async def check(self, options: HealthOptions) -> bool:
        """Runs a health check. Returns False if the replica seems frozen: it connects but never answers.

        Any reply except a server error counts as healthy, since not every server has the health route.
        """
        path, _, query_string = options.path.partition("?")
        try:
            async with asyncio.timeout(options.timeout):
                reply = await self.upstream.send(Call(Request("GET", path, query_string, [], b""), Scope()))
                await discard(reply)
        except TimeoutError:
            self._timeouts_in_a_row += 1
            if self._timeouts_in_a_row >= _MAX_TIMEOUTS:
                self._mark_unhealthy("It does not answer health checks.")
            return self._timeouts_in_a_row < _TIMEOUTS_TO_FREEZE
        except UpstreamError as error:
            self.prefixes.clear()  # a restarted replica has an empty cache
            self._mark_unhealthy(str(error))
            return True
        self._timeouts_in_a_row = 0
        if reply.status in FAILING:
            self._mark_unhealthy(f"Its health check gave status {reply.status}.")
        elif not self.is_healthy:
            self.is_healthy = True
            log.warning("The replica %s is back.", self.name)
        return True

    def _mark_unhealthy(self, why: str) -> None:
        if self.is_healthy:
            log.warning("The replica %s gets no calls for now. %s", self.name, why)
        self.is_healthy = False


def _retry_after(headers: Headers) -> float:
    """In seconds, from any of the forms that the SDKs read."""
    text = header_value(headers, b"retry-after")
    with suppress(ValueError):
        return float(header_value(headers, b"retry-after-ms")) / 1000
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time()
    return 0

"""Sends a file's requests through a running gateway, so that their answers are there when people ask."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from datetime import datetime

import aiohttp
import msgspec

from rehit.core.errors import RehitError
from rehit.core.prices import Usage
from rehit.pipeline.reply import status
from rehit.pipeline.request.credentials import names_credential, split_query
from rehit.protocols.base import Answer, Unstorable
from rehit.protocols.screening import all_text
from rehit.protocols.text import TextApi
from rehit.replay.costs import CHARS_PER_TOKEN, Prices
from rehit.replay.formats import Logged
from rehit.replay.keying import Keyed, Keyer
from rehit.replay.warm.options import WarmOptions
from rehit.replay.warm.plan import FollowUps, likely_next_turns

_MAX_FAILURES_IN_A_ROW = 5
_ATTEMPTS = 3
_MAX_RETRY_SECONDS = 60.0


class WarmReport(msgspec.Struct):
    planned: int = 0  # distinct requests, not counting follow-ups
    left_out: dict[str, int] = {}  # by reason, the rows whose entries no request would find
    fetched: int = 0
    follow_ups: int = 0  # how many of the fetched requests were follow-ups
    already_cached: int = 0
    failed: int = 0
    tokens: int = 0
    money: float | None = None
    stopped_by: str = ""  # the limit that ended the run early
    last_error: str = ""


class Warmer:
    """Sends requests to a gateway to fill its cache, within limits on rate, hours and spending."""

    def __init__(
        self, options: WarmOptions, follow_ups: FollowUps | None, progress: Callable[[int, int], None]
    ) -> None:
        self._options, self._follow_ups, self._progress = options, follow_ups, progress
        self._keyer = Keyer(options.pipeline)
        self._prices = Prices(options.pipeline.prices)
        self._secret_names = {name.lower() for name in options.pipeline.credential_headers}
        self._next_at = 0.0
        self._num_paid_for = self._num_in_flight = self._failures_in_a_row = 0
        self._result = WarmReport()

    async def run(self, requests: Sequence[Logged]) -> WarmReport:
        """Sends the requests and then their follow-ups, so that a limit cuts the follow-ups first."""
        self._result.planned = len(requests)
        while (window := self._options.window) and (wait := window.seconds_to_open(datetime.now())):
            await asyncio.sleep(min(wait, 60))
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=900)
        async with aiohttp.ClientSession(timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as session:
            next_turns = await self._send_all(session, requests, self._follow_ups)
            before = self._result.fetched
            await self._send_all(session, next_turns, None)
            self._result.follow_ups = self._result.fetched - before
        return self._result

    async def _send_all(
        self, session: aiohttp.ClientSession, requests: Sequence[Logged], follow_ups: FollowUps | None
    ) -> list[Logged]:
        pending, next_turns = list(reversed(requests)), list[Logged]()

        async def work() -> None:
            # A request in flight may turn out to be a miss, so it counts toward the limit.
            while pending and self._num_paid_for + self._num_in_flight < self._options.max_requests:
                if self._must_stop():
                    return
                logged = pending.pop()
                self._num_in_flight += 1
                keyed = self._keyer.read(logged)
                assert keyed is not None
                answer = await self._send(session, logged, keyed)
                self._num_in_flight -= 1
                self._progress(len(requests) - len(pending), len(requests))
                if answer and follow_ups:
                    limit = self._options.num_follow_ups
                    next_turns.extend(likely_next_turns(logged, keyed, answer, follow_ups, limit))

        await asyncio.gather(*(work() for _ in range(min(self._options.concurrency, len(pending)))))
        if pending:
            self._result.stopped_by = self._result.stopped_by or "--max-requests"
        return next_turns

    def _must_stop(self) -> bool:
        options, result = self._options, self._result
        limits = {
            "--max-tokens": result.tokens >= options.max_tokens,
            "--max-money": (result.money or 0) >= options.max_money,
            "--between": bool(options.window and options.window.seconds_to_open(datetime.now())),
            "errors": self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW,
        }
        result.stopped_by = result.stopped_by or next(filter(limits.get, limits), "")
        return bool(result.stopped_by)

    async def _send(self, session: aiohttp.ClientSession, logged: Logged, keyed: Keyed) -> Answer | None:
        path, _, query_string = logged.path.partition("?")
        public = split_query(query_string, self._secret_names)[0]
        url = f"{self._options.gateway}{path}?{public}".removesuffix("?")
        headers = self._headers(logged, keyed)
        for attempt in range(_ATTEMPTS):
            await self._wait_for_rate_limit()
            try:
                async with session.post(
                    url, data=logged.body, headers=headers, allow_redirects=False
                ) as reply:
                    body = await reply.read()
            except aiohttp.ClientConnectorError:
                raise RehitError(
                    f"No gateway answers at {self._options.gateway}. Start `rehit serve`, or give --gateway."
                ) from None
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                self._fail(f"the reply broke off ({type(error).__name__})")
                return None
            if reply.status not in (429, 503, 529) or attempt == _ATTEMPTS - 1:
                break
            delay = reply.headers.get("retry-after", "")
            seconds = float(delay) if delay.isdecimal() else 2**attempt
            self._next_at = time.monotonic() + min(seconds, _MAX_RETRY_SECONDS)
        return self._count(keyed, reply, body)

    async def _wait_for_rate_limit(self) -> None:
        start = max(self._next_at, time.monotonic())
        self._next_at = start + 1 / self._options.per_second
        await asyncio.sleep(start - time.monotonic())

    def _headers(self, logged: Logged, keyed: Keyed) -> dict[str, str]:
        """Returns the headers to send. Credentials that the file holds are never sent."""
        varying = map(str.lower, self._options.pipeline.vary_headers)
        kept = (*keyed.api.header_names, *varying, *keyed.context.unknown_headers)
        headers = {"content-type": "application/json", **dict(keyed.api.required_headers)} | {
            name: value
            for name, value in logged.headers.items()
            if (name in kept or name.startswith("rehit-")) and not names_credential(name, self._secret_names)
        }
        if key := self._options.api_key:
            name = self._options.key_header.lower() or keyed.api.key_header
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        return headers

    def _count(self, keyed: Keyed, reply: aiohttp.ClientResponse, body: bytes) -> Answer | None:
        outcome = status.parameters([(name.lower(), value) for name, value in reply.raw_headers])
        if reply.status != 200:
            self._fail(f"status {reply.status}: {body[:300].decode(errors='replace')}")
            return None
        if not outcome:
            raise RehitError(f"{self._options.gateway} answers, but is not a rehit gateway.")
        answer = keyed.api.read(keyed.query, reply.headers.get("content-type", ""), body)
        result = self._result
        if "hit" not in outcome:
            self._num_paid_for += 1
            usage = answer.usage or _estimated_usage(keyed, answer, body)
            result.tokens += usage.total
            if price := self._prices.price(keyed.query.model, usage):
                result.money = (result.money or 0) + price.of(usage)
        if not isinstance(answer, Answer):
            self._fail(f"the answer was not one to store ({answer.reason})")
            return None
        if outcome.get("fwd") == "bypass" and outcome.get("detail") != "shadow":
            self._fail(f"the gateway did not cache it ({outcome.get('detail')})")
            return None
        self._failures_in_a_row = 0
        if "hit" in outcome:
            result.already_cached += 1
        else:
            result.fetched += 1
        return answer

    def _fail(self, cause: str) -> None:
        self._result.failed += 1
        self._failures_in_a_row += 1
        key = self._options.api_key
        self._result.last_error = " ".join((cause.replace(key, "…") if key else cause).split())


def _estimated_usage(keyed: Keyed, answer: Answer | Unstorable, body: bytes) -> Usage:
    """Estimates usage from lengths, so that limits also hold for streams that report no usage."""
    output = len(all_text(answer, keyed.api.framing)) if isinstance(answer, Answer) else len(body)
    sizes = len(keyed.query.identity), output if isinstance(keyed.api, TextApi) else 0
    return Usage(*(math.ceil(size / CHARS_PER_TOKEN) for size in sizes))

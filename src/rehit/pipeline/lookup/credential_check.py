"""Keeps made-up and revoked credentials from getting hits, which by themselves never reach the upstream."""

import asyncio
import math
import re
from collections.abc import Callable
from enum import Enum, auto

from msgspec.structs import replace

from rehit.core.bounded import BoundedMap
from rehit.core.entry import ANONYMOUS, Entry
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, PagedUpstream, Request, Upstream, UpstreamError, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context

_PROBE_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_MAX_REMEMBERED = 16_384
_BLAMES_THE_KEY = re.compile(
    rb"api[ _-]?key|credential|unauthori[sz]ed|authenticat|(access|bearer|security)[ _]token", re.IGNORECASE
)

_Caller = tuple[str, str]  # account and service


class _Verdict(Enum):
    ACCEPTED = auto()
    NOT_REFUSED = auto()  # the upstream rejected the empty body, perhaps without looking at the credential
    REFUSED = auto()
    UNCLEAR = auto()


class CredentialCheck:
    """Tracks which credentials the upstream has accepted.

    Only a successful reply proves a credential: to one of the caller's own requests, or to a request for the
    model list. An entry that a caller stored is such a proof. Every `recheck_credentials` seconds an empty
    request, which costs nothing, then shows whether the upstream has begun to refuse the credential.
    """

    def __init__(
        self,
        options: PipelineOptions,
        background: Background,
        without_credentials: Callable[[Request], Request],
    ) -> None:
        self._interval = options.recheck_credentials or math.inf
        self._paid_services = options.paid_services
        self._background = background
        self._without_credentials = without_credentials
        self._good_until: BoundedMap[_Caller, float] = BoundedMap(_MAX_REMEMBERED)
        self._unproven_until: BoundedMap[_Caller, float] = BoundedMap(_MAX_REMEMBERED)
        self._refused: BoundedMap[_Caller, None] = BoundedMap(_MAX_REMEMBERED)
        self._probes: dict[_Caller, asyncio.Task[None]] = {}

    def note_accepted(self, context: Context, service: str, now: float) -> None:
        """The upstream has given a real answer to one of the caller's own requests."""
        self._refused.pop((context.account, service), None)
        self._good_until[context.account, service] = now + self._interval

    def note_failure(self, context: Context, service: str, status: int, body: bytes) -> None:
        if status != 403 and _is_refusal(status, body):  # a 403 may be for this one model
            self._note_refused((context.account, service))

    def is_good(self, context: Context, service: str, entry: Entry, now: float) -> bool:
        """False may only mean that `check` has yet to ask."""
        caller = (context.account, service)
        if now < self._good_until.get(caller, 0) or context.account == ANONYMOUS:
            return True
        if service in self._paid_services:  # the gateway has checked the caller's key itself
            return True
        if caller in self._refused:
            return False
        if self._interval == math.inf or "source" not in entry.meta:
            return True  # checks are off, or the operator and not the upstream gave this answer
        if entry.tenant != context.account:
            return False
        return now < entry.created_at + self._interval or now < self._unproven_until.get(caller, 0)

    def may_change(self, context: Context, entry: Entry, now: float) -> bool:
        """Whether a caller may act on an entry outside a request, when no upstream is at hand to ask."""
        account = context.account
        if entry.tenant not in context.placement.writes or any(name == account for name, _ in self._refused):
            return False
        if account in (entry.tenant, ANONYMOUS) or self._interval == math.inf:
            return True
        return any(name == account and now < until for (name, _), until in self._good_until.items())

    async def check(self, context: Context, call: Call, upstream: Upstream, entry: Entry) -> bool:
        """Asks the upstream about a caller that `is_good` does not vouch for."""
        caller, now = (context.account, upstream.service), call.began_at
        if isinstance(upstream, PagedUpstream):  # the engine has no credentials of its own
            self.note_accepted(context, upstream.service, now)
        elif caller not in self._refused and now >= self._unproven_until.get(caller, 0):
            if caller not in self._probes:
                probe = self._probe(context, call, upstream, needs_proof=entry.tenant != context.account)
                self._probes[caller] = self._background.start(probe)
                self._probes[caller].add_done_callback(lambda _: self._probes.pop(caller))
            await asyncio.shield(self._probes[caller])
        return self.is_good(context, upstream.service, entry, now)

    async def _probe(self, context: Context, call: Call, upstream: Upstream, needs_proof: bool) -> None:
        caller, now = (context.account, upstream.service), call.began_at
        status, body = await _send(upstream, call, replace(call.request, body=b"{}"))
        verdict = (
            _Verdict.REFUSED
            if _is_refusal(status, body)
            else _Verdict.NOT_REFUSED
            if status in (400, 422)
            else _Verdict.UNCLEAR
        )
        if verdict is _Verdict.NOT_REFUSED and (
            caller in self._good_until or (needs_proof and await self._lists_models(context, call, upstream))
        ):
            verdict = _Verdict.ACCEPTED
        if verdict is _Verdict.ACCEPTED:
            self.note_accepted(context, upstream.service, now)
        elif verdict is _Verdict.REFUSED:
            self._note_refused(caller)
        else:
            is_unclear = verdict is _Verdict.UNCLEAR
            self._unproven_until[caller] = now + min(
                _RETRY_SECONDS if is_unclear else math.inf, self._interval
            )

    async def _lists_models(self, context: Context, call: Call, upstream: Upstream) -> bool:
        path = call.api.model_list_path(call.request.path) if call.api else ""
        if not path:
            return False
        headers = [header for header in call.request.headers if not header[0].startswith(b"content-")]
        request = replace(call.request, method="GET", path=path, headers=headers, body=b"")
        if (await _send(upstream, call, request))[0] != 200:
            return False
        if context.placement.is_named:  # the operator lists this key, so it is not made up
            return True
        # Some providers show their models to anyone.
        return (await _send(upstream, call, self._without_credentials(request)))[0] in (400, 401, 403)

    def _note_refused(self, caller: _Caller) -> None:
        self._refused[caller] = None
        self._good_until.pop(caller, None)


def _is_refusal(status: int, body: bytes) -> bool:
    """Gemini and xAI refuse a bad key with 400."""
    return status in (401, 403) or (status == 400 and _BLAMES_THE_KEY.search(body[:2000]) is not None)


async def _send(upstream: Upstream, call: Call, request: Request) -> tuple[int, bytes]:
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            reply = await upstream.send(
                Call(request, replace(call.scope, may_store=False), began_at=call.began_at)
            )
            return reply.status, await whole_body(reply)
    except (UpstreamError, TimeoutError):
        return 503, b""

"""Stops a revoked credential from getting hits, which by themselves never reach the upstream."""

import asyncio
import math

import msgspec

from rehit.core.bounded import BoundedMap
from rehit.core.entry import ANONYMOUS, Entry
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Upstream, UpstreamError, whole_body
from rehit.pipeline.request.context import Context

_PROBE_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_ACCEPTED, _REFUSED = (200, 400, 422), (401, 403)
_MAX_REMEMBERED = 100_000

_Caller = tuple[str, str]  # account and service


class CredentialCheck:
    """Tracks whether the upstream still accepts each credential.

    A credential that has not worked for `interval` seconds is tried with an empty request, which
    costs nothing: providers check the credential before the body. If the upstream cannot say, a
    caller is still served its own entries, and not those of others in its group.
    """

    def __init__(self, interval: float, background: Background) -> None:
        self._interval = interval or math.inf
        self._background = background
        self._good_until: BoundedMap[_Caller, float] = BoundedMap(_MAX_REMEMBERED)
        self._unclear_until: BoundedMap[_Caller, float] = BoundedMap(_MAX_REMEMBERED)
        self._refused: BoundedMap[_Caller, None] = BoundedMap(_MAX_REMEMBERED)
        self._probes: dict[_Caller, asyncio.Task[None]] = {}

    def note(self, context: Context, service: str, status: int, now: float) -> None:
        """The upstream has answered one of the caller's own requests."""
        if status in (200, 401) and context.account != ANONYMOUS:
            self._settle((context.account, service), status == 200, now)

    def is_good(self, context: Context, service: str, entry: Entry, now: float) -> bool:
        caller = (context.account, service)
        if now < self._good_until.get(caller, 0) or context.account == ANONYMOUS:
            return True
        if caller in self._refused:
            return False
        if self._interval == math.inf or "source" not in entry.meta:
            return True  # checks are off, or the operator and not the upstream gave this answer
        if entry.tenant != context.account:
            return False
        # Only a working credential could have stored its own entry.
        return now < entry.created_at + self._interval or now < self._unclear_until.get(caller, 0)

    def may_change(self, context: Context, entry: Entry, now: float) -> bool:
        """Whether a caller may act on an entry outside a request, when no upstream is at hand to ask."""
        account = context.account
        if entry.tenant not in context.placement.writes or any(name == account for name, _ in self._refused):
            return False
        if account in (entry.tenant, ANONYMOUS) or self._interval == math.inf:
            return True
        return any(name == account and now < until for (name, _), until in self._good_until.items())

    async def check(self, context: Context, call: Call, upstream: Upstream, entry: Entry) -> bool:
        """For a caller that `is_good` does not vouch for."""
        caller, now = (context.account, upstream.service), call.began_at
        if caller not in self._refused and now >= self._unclear_until.get(caller, 0):
            if caller not in self._probes:
                self._probes[caller] = self._background.start(self._probe(caller, call, upstream))
            await asyncio.shield(self._probes[caller])
        return self.is_good(context, upstream.service, entry, now)

    async def _probe(self, caller: _Caller, call: Call, upstream: Upstream) -> None:
        empty = msgspec.structs.replace(call.request, body=b"{}")
        scope = msgspec.structs.replace(call.scope, may_store=False)
        status = 503
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                reply = await upstream.send(Call(empty, scope, began_at=call.began_at))
                await whole_body(reply)
            status = reply.status
        except (UpstreamError, TimeoutError):
            pass
        finally:
            del self._probes[caller]
        if status in (*_ACCEPTED, *_REFUSED):
            self._settle(caller, status in _ACCEPTED, call.began_at)
        else:
            self._unclear_until[caller] = call.began_at + min(_RETRY_SECONDS, self._interval)

    def _settle(self, caller: _Caller, works: bool, now: float) -> None:
        if works:
            self._refused.pop(caller, None)
            self._good_until[caller] = now + self._interval
        else:
            self._refused[caller] = None
            self._good_until.pop(caller, None)

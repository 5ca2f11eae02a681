"""Gives a hit the CORS headers that the upstream would have sent with a miss."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from rehit.core.bounded import BoundedMap
from rehit.gateway.http.routes import Handler
from rehit.pipeline.exchange import Continuation, Headers, Reply, Request, discard, header_value
from rehit.pipeline.reply import status

_CORS = (
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
    b"timing-allow-origin",
    b"vary",
)
_MAX_ORIGINS = 1024
_TRUST_SECONDS = 600
_ASK_SECONDS = 2
_ASK_AGAIN_SECONDS = 10  # after the upstream has failed to answer


class Cors:
    """Remembers what the upstream allows each page's origin. The gateway has no CORS policy of its own.

    Where no recent miss has shown it, as after a restart, the upstream is asked with a preflight request.
    """

    def __init__(self, forward: Handler) -> None:
        self._forward = forward
        self._known: BoundedMap[tuple[str, str], tuple[float, Headers]] = BoundedMap(_MAX_ORIGINS)

    def around(self, handler: Handler, origin: str) -> Handler:
        def handle(request: Request) -> Reply | Continuation:
            place, begun = (origin, request.path), handler(request)
            learned_at, allowed = self._known.get(place, (0, None))
            if isinstance(begun, Reply) and allowed is not None and monotonic() - learned_at < _TRUST_SECONDS:
                return _with(begun, allowed)
            return partial(self._finish, begun, place)

        return handle

    async def _finish(self, begun: Reply | Continuation, place: tuple[str, str]) -> Reply:
        reply = begun if isinstance(begun, Reply) else await begun()
        outcome = status.parameters(reply.headers)
        is_relayed = "fwd" in outcome and "collapsed" not in outcome  # the headers are for this origin
        if is_relayed and reply.status == 200:
            self._known[place] = (monotonic(), _cors_of(reply))
        if is_relayed and (reply.status < 500 or _cors_of(reply)):
            return reply
        learned_at, allowed = self._known.get(place, (0, None))
        if allowed is None or (monotonic() - learned_at > _TRUST_SECONDS and not is_relayed):
            try:
                allowed = await self._ask_upstream(place, allowed or [])
            except BaseException:
                await discard(reply)
                raise
        return _with(reply, allowed)

    async def _ask_upstream(self, place: tuple[str, str], earlier: Headers) -> Headers:
        origin, path = place
        headers = [(b"origin", origin.encode("latin-1")), (b"access-control-request-method", b"POST")]
        begun, reply = self._forward(Request("OPTIONS", path, "", headers, b"")), None
        with suppress(TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS):
                reply = begun if isinstance(begun, Reply) else await begun()
                await discard(reply)
        if reply is None or reply.status >= 500:  # hits go on while the upstream is down
            self._known[place] = (monotonic() - _TRUST_SECONDS + _ASK_AGAIN_SECONDS, earlier)
            return earlier
        # A preflight's reply may leave out the exposed headers.
        allowed = list((dict(earlier) | dict(_cors_of(reply))).items())
        self._known[place] = (monotonic(), allowed if header_value(reply.headers, _CORS[0]) else [])
        return self._known[place][1]


def _cors_of(reply: Reply) -> Headers:
    return [header for header in reply.headers if header[0] in _CORS]


def _with(reply: Reply, allowed: Headers) -> Reply:
    others = [header for header in reply.headers if header[0] not in _CORS]
    return Reply(reply.status, others + allowed, reply.body)

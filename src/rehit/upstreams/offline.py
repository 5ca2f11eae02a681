"""`--offline`: an upstream that is never called."""

import asyncio
from collections.abc import Callable

from rehit.pipeline.exchange import Call, Reply
from rehit.pipeline.reply import replies
from rehit.protocols.base import Api

OFFLINE_STATUS = 412  # no SDK retries it, and none takes it for a bad key or a missing model


def offline_refusal(api: Api | None, message: str) -> Reply:
    reply = replies.refusal(api, OFFLINE_STATUS, message)
    reply.headers.append((b"x-should-retry", b"false"))
    return reply


class OfflineUpstream:
    """Refuses every call. `explain` may read the store, and returns what to tell the caller."""

    def __init__(self, service: str, explain: Callable[[Call], str]) -> None:
        self.service, self._explain = service, explain

    async def send(self, call: Call) -> Reply:
        return offline_refusal(call.api, await asyncio.to_thread(self._explain, call))

    async def aclose(self) -> None:
        pass

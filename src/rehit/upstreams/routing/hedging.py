"""Hedged calls: a replica that looks frozen may only be busy, so its call goes on beside a second one."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from rehit.pipeline.exchange import Reply, UpstreamError, discard

Attempt = Coroutine[Any, Any, Reply]


async def hedged(
    first: Attempt, frozen: asyncio.Event, second: Callable[[], Attempt]
) -> tuple[Reply | UpstreamError, bool]:
    """Runs `first`, and also `second` once `frozen` is set.

    Returns the first 200, or else the last failure, and whether `second` was started.
    """
    attempts, signal = [asyncio.create_task(first)], asyncio.create_task(frozen.wait())
    winner = None
    try:
        await asyncio.wait((*attempts, signal), return_when=asyncio.FIRST_COMPLETED)
        if not attempts[0].done():
            attempts.append(asyncio.create_task(second()))
        pending = set(attempts)
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            attempt = done.pop()
            pending.remove(attempt)
            if not pending or (attempt.exception() is None and attempt.result().status == 200):
                winner = attempt
                break
    finally:
        signal.cancel()
        losers = [attempt for attempt in attempts if attempt is not winner]
        for loser in losers:
            loser.cancel()
        for outcome in await asyncio.gather(*losers, return_exceptions=True):
            if isinstance(outcome, Reply):
                await discard(outcome)
    assert winner is not None
    error = winner.exception()
    return error if isinstance(error, UpstreamError) else winner.result(), len(attempts) > 1

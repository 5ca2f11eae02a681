"""The batch form of a memoised function: one read for all items, and only the missing ones computed.

After the micro-cache in Anima's "Minimizing LLM latency in code generation".
"""

import asyncio
import contextvars
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rehit.core.disabling import is_disabled
from rehit.core.errors import InputError
from rehit.library.checks import checked_count
from rehit.library.functions.memo import Invocation, Memo
from rehit.library.functions.memoize import AsyncMemo, SyncMemo
from rehit.library.functions.results import MISSING


class _Batch:
    def __init__(self, memo: Memo, items: Iterable[Any], shared: dict[str, Any]) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InputError(f"batch takes a list of items, not one {type(items).__name__}")
        self._memo, self.is_cached = memo, not is_disabled()
        self._calls = [
            memo.prepare((item,), shared)
            if self.is_cached
            else Invocation((item,), shared, {}, [], str(row), 0)
            for row, item in enumerate(items)
        ]
        self._firsts = {call.key: call for call in reversed(self._calls)}
        self._results: dict[str, Any] = {}

    def missing(self) -> list[Invocation]:
        if not self.is_cached:
            return self._calls
        calls = [call for call in self._calls if self._firsts[call.key] is call]
        for call, entry in zip(calls, self._memo.section.get_many([call.key for call in calls]), strict=True):
            call.started = time.perf_counter()
            self._results[call.key] = self._memo.served(call, entry)
        return [call for call in calls if self._results[call.key] is MISSING]

    def ordered(self, missing: list[Invocation], results: list[Any]) -> list[Any]:
        self._results.update(zip((call.key for call in missing), results, strict=True))
        return [self._result(call) for call in self._calls]

    def _result(self, call: Invocation) -> Any:
        first = self._firsts[call.key]
        call.started = time.perf_counter()
        copy = MISSING if call is first else self._memo.served(call, first.entry)
        return self._results[call.key] if copy is MISSING else copy


def run_batch(memo: SyncMemo, items: Iterable[Any], /, *, workers: int = 8, **shared: Any) -> list[Any]:
    """`[function(item, **shared) for item in items]`. If an item raises, the others are still stored."""
    workers, batch = checked_count("workers", workers), _Batch(memo, items, shared)
    missing = batch.missing()
    compute = memo.missed if batch.is_cached else lambda call: memo.function(*call.args, **call.kwargs)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="rehit-batch")
    try:
        futures = [pool.submit(contextvars.copy_context().run, compute, call) for call in missing]
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return batch.ordered(missing, [future.result() for future in futures])


async def run_async_batch(
    memo: AsyncMemo, items: Iterable[Any], /, *, workers: int = 8, **shared: Any
) -> list[Any]:
    """`[await function(item, **shared) for item in items]`, with `workers` calls at a time."""
    workers, batch = checked_count("workers", workers), _Batch(memo, items, shared)
    missing = await asyncio.to_thread(batch.missing)
    slots = asyncio.Semaphore(workers)

    async def compute(call: Invocation) -> Any:
        async with slots:
            return await (memo.missed(call) if batch.is_cached else memo.called(call.args, call.kwargs))

    tasks = [asyncio.ensure_future(compute(call)) for call in missing]
    await asyncio.gather(*tasks, return_exceptions=True)
    return batch.ordered(missing, [task.result() for task in tasks])

"""`cache.memoize`: a function's results, keyed by its identity and its arguments."""

import asyncio
import contextlib
import functools
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

from rehit.core.disabling import is_disabled
from rehit.library.functions.computation import Computation, is_computing
from rehit.library.functions.memo import Attempt, Invocation, Memo, is_generator
from rehit.library.functions.results import MISSING
from rehit.pipeline.single_flight import Lease

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

_MAX_WAITS = 2  # after this many leaders have failed, waiters stop queuing behind one another
_POLL_SECONDS = 0.02


class Memoized(Protocol[Parameters, Result]):
    """The function that `Cache.memoize` returns."""

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Result]: ...

    def refresh(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Call the function again, and replace the stored result."""

    def invalidate(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> bool:
        """Erase the result for these arguments."""

    def clear(self) -> int:
        """Erase all of the function's results."""

    def batch(self, items: Iterable[Any], /, *, workers: int = 8, **shared: Any) -> Any:
        """Call the function on each item, computing only the misses."""


class Decorator(Protocol):
    def __call__(self, function: Callable[Parameters, Result], /) -> Memoized[Parameters, Result]: ...


class SyncMemo(Memo):
    """Memoises a plain function or a generator function."""

    def wrapper(self) -> Callable[..., Any]:
        function, call, missed = self.function, self.call, self.missed

        def memoized(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if is_disabled() else call(args, kwargs, missed)

        # Frameworks ask whether a function is a generator function.
        def generating(*args: Any, **kwargs: Any) -> Any:
            return (yield from memoized(*args, **kwargs))

        return functools.wraps(function)(generating if inspect.isgeneratorfunction(function) else memoized)

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function whatever is stored, and replace that."""
        if is_disabled():
            return self.function(*args, **kwargs)
        return self._compute(self.prepare(args, kwargs), is_refresh=True)

    def missed(self, call: Invocation) -> Any:
        if self._lookalikes is not None and (result := self._look_alike(call)) is not MISSING:
            return result
        for _ in range(0 if is_computing(call.key) else _MAX_WAITS):
            mine = Computation(self._flights, call.key)
            if (leader := mine.join()) is mine:
                try:
                    return self._lead(call, mine.lease)
                finally:
                    mine.finish(call.entry)
                    mine.lease.release()
            if leader.thread == threading.get_ident():
                break
            if (result := self._shared(call, leader.outcome.result())) is not MISSING:
                return result
        return self._compute(call)

    def _lead(self, call: Invocation, lease: Lease) -> Any:
        while True:
            is_free = not self._is_worth_a_lease or lease.take()
            if (result := self.served(call, self.section.get(call.key))) is not MISSING:
                return result
            if is_free:
                return self._compute(call)
            time.sleep(_POLL_SECONDS)

    def _compute(self, call: Invocation, is_refresh: bool = False) -> Any:
        with self._counted_as_miss(call):
            for number in range(self._retries + 1):
                attempt = Attempt(self, call, is_refresh or number > 0)
                with attempt.running():
                    result = self.function(*call.args, **call.kwargs)
                    is_valid = is_generator(result) or self.validate is None or self.validate(result)
                if is_generator(result):
                    return attempt.recorded(result)
                if is_valid:
                    self.section.put(*attempt.entries(attempt.encoded(result)))
                    break
            return result


class AsyncMemo(Memo):
    """Memoises a coroutine function or an async generator function."""

    def wrapper(self) -> Callable[..., Any]:
        async def memoized(*args: Any, **kwargs: Any) -> Any:
            if is_disabled():
                return await self.called(args, kwargs)
            call = self.prepare(args, kwargs)
            result = self.served(call, await self.section.aget(call.key))
            return await self.missed(call) if result is MISSING else result

        async def generating(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with contextlib.aclosing(await memoized(*args, **kwargs)) as items:
                resume, given = items.asend, None
                with contextlib.suppress(StopAsyncIteration):
                    while True:
                        item = await resume(given)
                        try:
                            resume, given = items.asend, (yield item)
                        except Exception as error:
                            resume, given = items.athrow, error

        is_generating = inspect.isasyncgenfunction(self.function)
        return functools.wraps(self.function)(generating if is_generating else memoized)

    async def called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.function(*args, **kwargs)
        return result if inspect.isasyncgen(result) else await result

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function whatever is stored, and replace that."""
        if is_disabled():
            return self.function(*args, **kwargs)
        call = self.prepare(args, kwargs)
        if inspect.isasyncgenfunction(self.function):
            return Attempt(self, call, is_refresh=True).recorded(self.function(*args, **kwargs))
        return self._compute(call, is_refresh=True)

    async def missed(self, call: Invocation) -> Any:
        if self._lookalikes and (result := await asyncio.to_thread(self._look_alike, call)) is not MISSING:
            return result
        for _ in range(0 if is_computing(call.key) else _MAX_WAITS):
            mine = Computation(self._flights, call.key, asyncio.get_running_loop())
            if (leader := mine.join()) is mine:
                try:
                    return await self._lead(call, mine.lease)
                finally:
                    mine.finish(call.entry)
                    await mine.lease.arelease()
            if (result := self._shared(call, await leader.wait())) is not MISSING:
                return result
        return await self._compute(call)

    async def _lead(self, call: Invocation, lease: Lease) -> Any:
        while True:
            is_free = not self._is_worth_a_lease or await lease.atake()
            if (result := self.served(call, await self.section.aget(call.key))) is not MISSING:
                return result
            if is_free:
                return await self._compute(call)
            await asyncio.sleep(_POLL_SECONDS)

    async def _compute(self, call: Invocation, is_refresh: bool = False) -> Any:
        with self._counted_as_miss(call):
            for number in range(self._retries + 1):
                attempt = Attempt(self, call, is_refresh or number > 0)
                with attempt.running():
                    result = await self.called(call.args, call.kwargs)
                    verdict = is_generator(result) or self.validate is None or self.validate(result)
                    is_valid = await verdict if inspect.isawaitable(verdict) else verdict
                if is_generator(result):
                    return attempt.recorded(result)
                if is_valid:
                    await self.section.aput(*attempt.entries(attempt.encoded(result)))
                    break
            return result

"""`cache.memoize`: a function's results, keyed by its code and its arguments."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from rehit.core.entry import Entry
from rehit.core.errors import ConfigError
from rehit.library.checks import checked_count, is_async
from rehit.library.fingerprint.identity import Arguments, FunctionIdentity
from rehit.library.functions.computation import Computation, is_computing
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.section import WORTH_A_WRITE_SECONDS, Section, refreshing_since
from rehit.pipeline.single_flight import Lease, SingleFlight

if TYPE_CHECKING:
    from rehit.library.approximate.lookalikes import LookAlikes, Probe

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

_MAX_WAITS = 2  # after this many leaders have failed, waiters stop queuing behind one another
_POLL_SECONDS = 0.02


class Memoized(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Result]: ...

    def refresh(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def batch(self, items: Iterable[Any], /, *, workers: int = 8, **shared: Any) -> Any: ...


class Decorator(Protocol):
    def __call__(self, function: Callable[Parameters, Result], /) -> Memoized[Parameters, Result]: ...


@dataclass(slots=True)
class Invocation:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    digest: str
    key: str
    started: float
    probe: "Probe | None" = None
    entry: Entry | None = None  # what answered the call, for those who waited on it


class Memo:
    """What the sync and async forms share: keys, and turning results into entries and back."""

    def __init__(
        self,
        function: Callable[..., Any],
        section: Section,
        flights: SingleFlight[Computation],
        *,
        version: object,
        ignore: Collection[str],
        validate: Callable[[Any], Any] | None,
        retries: int,
        lookalikes: "LookAlikes | None",
    ) -> None:
        if validate is not None and (
            not callable(validate) or (is_async(validate) and not is_async(function))
        ):
            raise ConfigError("validate must be a function of the result, and async only if the function is")
        self._retries = checked_count("retries", retries, 0)
        if retries and validate is None:
            raise ConfigError("retries needs validate=, which says when to try again")
        self.function = function
        self.section = section
        self.identity = FunctionIdentity(function, version, also=validate)
        self._arguments = Arguments(function, ignore)
        self._codec = ResultCodec(ResultTypes.returned_by(function))
        self._key = section.keys_under("call")
        self._flights = flights
        self._validate = validate
        self._lookalikes = lookalikes
        self._is_worth_a_lease = section.store.is_shared

    def __cache_key__(self) -> object:
        return self.function  # for code that captures `refresh` or `batch`

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        started = time.perf_counter()
        named = self._arguments.named(args, kwargs)
        identity, digest = self.identity.digest(), self._arguments.digest(named)
        return Invocation(args, kwargs, named, digest, self._key((identity + digest).encode()), started)

    def served(self, call: Invocation, entry: Entry | None, match: str = "exact") -> Any:
        """The entry's result, counted as a hit; or MISSING."""
        if entry is None or (result := self._codec.decode(entry.value)) is MISSING:
            return MISSING
        call.entry = entry
        meter = self.section.meter
        meter.hit(time.perf_counter() - call.started, match)
        meter.saved(entry.seconds)
        return result

    def _look_alike(self, call: Invocation) -> Any:
        assert self._lookalikes is not None
        call.probe = self._lookalikes.probe(self.identity.digest(), call.named)
        return self.served(call, self._lookalikes.find(call.probe), "approximate")

    def _entries(self, call: Invocation, result: Any, began_at: float, seconds: float) -> list[Entry]:
        self._is_worth_a_lease = self.section.store.is_shared and seconds > WORTH_A_WRITE_SECONDS
        if self._arguments.has_a_file_changed(call.named, call.digest):
            return []  # the result may be of the new content, and the key is of the old
        if (value := self._codec.encode(result, f"The result of {self.identity.name}")) is None:
            return []
        call.entry = self.section.entry(call.key, value, began_at, seconds)
        if self._lookalikes is None or call.probe is None:
            return [call.entry]
        return [call.entry, self._lookalikes.add(call.probe, call.entry)]

    @contextmanager
    def _counted_as_miss(self, call: Invocation) -> Iterator[None]:
        try:
            yield
        finally:
            self.section.meter.miss(time.perf_counter() - call.started)

    @contextmanager
    def _refreshing(self, wanted: bool = True) -> Iterator[None]:
        """Cached calls made inside are made again, or a retry would get the same bad reply."""
        token = refreshing_since.set(self.section.clock() if wanted else refreshing_since.get())
        try:
            yield
        finally:
            refreshing_since.reset(token)


class SyncMemo(Memo):
    def wrapper(self) -> Callable[..., Any]:
        prepare, served, get = self.prepare, self.served, self.section.get

        @functools.wraps(self.function)
        def memoized(*args: Any, **kwargs: Any) -> Any:
            call = prepare(args, kwargs)
            result = served(call, get(call.key))
            return self.missed(call) if result is MISSING else result

        return memoized

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function whatever is stored, and replace that."""
        with self._refreshing():
            return self._compute(self.prepare(args, kwargs))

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
            if (result := self.served(call, leader.outcome.result())) is not MISSING:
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

    def _compute(self, call: Invocation) -> Any:
        with self._counted_as_miss(call):
            for attempt in range(self._retries + 1):
                began_at, started = self.section.clock(), time.perf_counter()
                with self._refreshing(attempt > 0):
                    result = self.function(*call.args, **call.kwargs)
                if self._validate is None or self._validate(result):
                    seconds = time.perf_counter() - started
                    self.section.put(self._entries(call, result, began_at, seconds), seconds)
                    break
            return result


class AsyncMemo(Memo):
    def wrapper(self) -> Callable[..., Any]:
        @functools.wraps(self.function)
        async def memoized(*args: Any, **kwargs: Any) -> Any:
            call = self.prepare(args, kwargs)
            result = self.served(call, await self.section.aget(call.key))
            return await self.missed(call) if result is MISSING else result

        return memoized

    async def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function whatever is stored, and replace that."""
        with self._refreshing():
            return await self._compute(self.prepare(args, kwargs))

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
            if (result := self.served(call, await leader.wait())) is not MISSING:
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

    async def _compute(self, call: Invocation) -> Any:
        with self._counted_as_miss(call):
            for attempt in range(self._retries + 1):
                began_at, started = self.section.clock(), time.perf_counter()
                with self._refreshing(attempt > 0):
                    result = await self.function(*call.args, **call.kwargs)
                verdict = self._validate is None or self._validate(result)
                if await verdict if inspect.isawaitable(verdict) else verdict:
                    seconds = time.perf_counter() - started
                    await self.section.aput(self._entries(call, result, began_at, seconds), seconds)
                    break
            return result

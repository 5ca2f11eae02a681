"""What sync and async memoised functions share: keys, and turning results into entries and back."""

import inspect
import sys
import time
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rehit.admin.purging import total_of
from rehit.core.entry import Entry, Selector
from rehit.core.errors import ConfigError
from rehit.library import reads
from rehit.library.checks import checked_count, is_async
from rehit.library.fingerprint.arguments import Arguments, Seen
from rehit.library.fingerprint.identity import FunctionIdentity, Run
from rehit.library.fingerprint.origins import calling_package
from rehit.library.fingerprint.usage import receives_values
from rehit.library.functions import streams
from rehit.library.functions.computation import Computation
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.notices import warn
from rehit.library.section import WORTH_A_WRITE_SECONDS, Section, refreshing_since
from rehit.pipeline.single_flight import SingleFlight

if TYPE_CHECKING:
    from rehit.library.approximate.lookalikes import LookAlikes, Probe

_EXACT_TYPES = frozenset({str, int})
_MAX_REMEMBERED_KEYS, _MAX_REMEMBERED_BYTES = 2048, 1024
_STREAMS = (streams.SYNC, streams.ASYNC)


@dataclass(slots=True)
class Invocation:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    seen: Seen
    key: str
    started: float
    probe: "Probe | None" = None
    entry: Entry | None = None  # what answered the call, for those who waited on it


class Memo:
    """One memoised function's keys and entries."""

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
        self.function, self.section, self.validate = function, section, validate
        # The defaults of a plain function count among its arguments.
        self.identity = FunctionIdentity(
            function, version, also=validate, counts_defaults=False, home=calling_package()
        )
        self._arguments = Arguments(function, self.identity, ignore)
        self.codec = ResultCodec(ResultTypes.returned_by(function))
        self._key = section.keys_under("call")
        self._recent_keys: dict[tuple[str, tuple[Any, ...]], str] = {}
        self._flights, self._lookalikes = flights, lookalikes
        self._is_worth_a_lease = section.store.is_shared

    def __cache_key__(self) -> object:
        return self.identity.subject  # for code that captures `refresh` or `batch`

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        started = time.perf_counter()
        named = self._arguments.named(args, kwargs)
        identity = self.identity.current().digest
        seen: Seen = [(self.identity, identity)]
        key = self._key((identity + self._arguments.digest(named, seen)).encode())
        return Invocation(args, kwargs, named, seen, key, started)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], missed: Callable[[Invocation], Any]) -> Any:
        """The stored result, or what `missed` gives. A simple call's hit skips what only a miss needs."""
        started = time.perf_counter()
        if (key := self._quick_key(args, kwargs)) is None:
            call = self.prepare(args, kwargs)
            result = self.served(call, self.section.get(call.key))
            return missed(call) if result is MISSING else result
        result = self._result(self.section.get(key), started, "exact")
        return missed(self.prepare(args, kwargs)) if result is MISSING else result

    def _quick_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The key of a call whose arguments are all texts or numbers; otherwise None."""
        identity = self.identity.current().digest
        # Other types have equal values that differ in keys, such as 1 and 1.0.
        is_remembered = not kwargs and _EXACT_TYPES.issuperset(map(type, args))
        if is_remembered and (key := self._recent_keys.get((identity, args))):
            return key
        if (digest := self._arguments.quick_digest(args, kwargs)) is None:
            return None
        key = self._key((identity + digest).encode())
        if is_remembered and sum(map(sys.getsizeof, args)) < _MAX_REMEMBERED_BYTES:
            if len(self._recent_keys) >= _MAX_REMEMBERED_KEYS:
                self._recent_keys.clear()
            self._recent_keys[identity, args] = key
        return key

    def served(self, call: Invocation, entry: Entry | None, match: str = "exact") -> Any:
        """The entry's result, counted as a hit; or MISSING."""
        if (result := self._result(entry, call.started, match)) is not MISSING:
            call.entry = entry
        return result

    def _result(self, entry: Entry | None, started: float, match: str) -> Any:
        if entry is None:
            return MISSING
        if (result := self.codec.decode(entry.value)) is MISSING and entry.value[:1] in _STREAMS:
            result = streams.replayed(self.codec, entry.value)
        if result is not MISSING:
            self.section.meter.hit(time.perf_counter() - started, match, 1, entry.seconds)
        return result

    def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
        """Erase the result for these arguments, in every process. Returns whether there was one."""
        return total_of(self.section.store.purge(Selector(key=self.prepare(args, kwargs).key))) > 0

    def clear(self) -> int:
        """Erase all of the function's results, also those of its earlier code. Returns how many."""
        section = self.section
        own = Selector(namespace=section.namespace, model=section.model, tags=section.own_tags())
        return total_of(section.store.purge(own))

    def _shared(self, call: Invocation, entry: Entry | None) -> Any:
        """The result of a call that this one waited for."""
        # A result with a parent depends on files or variables, which a look-up checks and passes on.
        return self.served(call, self.section.get(call.key) if entry and entry.parent else entry)

    def _look_alike(self, call: Invocation) -> Any:
        assert self._lookalikes is not None

        def digest_of(named: dict[str, Any], describe: Any) -> str:
            seen: Seen = []
            digest = self._arguments.digest(named, seen, describe)
            return digest if seen else ""

        call.probe = self._lookalikes.probe(call.seen[0][1], call.named, digest_of)
        return self.served(call, self._lookalikes.find(call.probe), "approximate")

    def entries(self, call: Invocation, entry: Entry, found: reads.Reads) -> list[Entry]:
        self._is_worth_a_lease = self.section.store.is_shared and entry.seconds > WORTH_A_WRITE_SECONDS
        entries = self.section.traced([entry], found)
        call.entry = entries[0]
        if self._lookalikes is not None and call.probe is not None:
            entries.append(self._lookalikes.add(call.probe, entry))
        return entries

    @contextmanager
    def _counted_as_miss(self, call: Invocation) -> Iterator[None]:
        try:
            yield
        finally:
            self.section.meter.miss(time.perf_counter() - call.started)


class Attempt:
    """One call of the function itself."""

    def __init__(self, memo: Memo, call: Invocation, is_refresh: bool) -> None:
        self._memo, self._call = memo, call
        self._began_at, self._seconds = memo.section.clock(), 0.0
        # Cached calls made inside are made again, or a retry would get the same bad reply.
        self._refreshing_since = self._began_at if is_refresh else refreshing_since.get()
        self._subject = f"The result of {memo.identity.name}"
        texts, paths = reads.texts_in(call.named)
        self._run = Run(call.seen, texts)
        self._files = {path: reads.content_digest(path) for path in paths}

    @contextmanager
    def running(self) -> Iterator[None]:
        token, started = refreshing_since.set(self._refreshing_since), time.perf_counter()
        try:
            with self._run:
                yield
        finally:
            self._seconds += time.perf_counter() - started
            refreshing_since.reset(token)

    def encoded(self, result: Any) -> bytes | None:
        return self._memo.codec.encode(result, self._subject)

    def entries(self, value: bytes | None) -> tuple[list[Entry], float]:
        """What to store, and how long it took. Nothing, if an input changed after it went into the key."""
        memo, call, found = self._memo, self._call, self._run.finish()
        keyed = {path: content for path, content in self._files.items() if content}
        if value is None or found is None or any(reads.content_digest(path) != keyed[path] for path in keyed):
            return [], 0
        entry = memo.section.entry(call.key, value, self._began_at, self._seconds)
        return memo.entries(call, entry, found.without(keyed)), self._seconds

    def recorded(self, source: Any) -> Any:
        """A generator like the source, which is stored once the caller has read it to the end."""
        memo, is_sync = self._memo, inspect.isgenerator(source)
        if receives_values(source.gi_code if is_sync else source.ag_code):
            warn(f"{self._subject} was not cached: it is a generator that takes values from send().")
            return source

        def valid(value: bytes | None) -> bytes | None:
            if value is None or memo.validate is None:
                return value
            items = streams.decode_items(memo.codec, value)
            return value if items is not MISSING and memo.validate(items[:-1]) else None

        recording = streams.Recording(memo.codec, self._subject, self.running)
        if is_sync:
            return streams.recorded(
                source, recording, lambda value: memo.section.put(*self.entries(valid(value)))
            )
        return streams.recorded_async(
            source, recording, lambda value: memo.section.aput(*self.entries(valid(value)))
        )


def is_generator(result: Any) -> bool:
    return isinstance(result, types.GeneratorType | types.AsyncGeneratorType)

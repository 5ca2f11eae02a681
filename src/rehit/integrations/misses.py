"""Look-ups and writes for frameworks that ask for a result and store it in separate calls."""

import asyncio
import collections
import contextvars
import inspect
import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.library.fingerprint import origins
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.reads import Recorder
from rehit.library.section import Section

_MAX_PENDING = 8192
_MAX_RECORDERS = 512


def callers_in(package: str) -> Iterator[dict[str, Any]]:
    """The local variables of each calling function of a package, nearest first.

    The frameworks hand a cache only a key, which leaves out the account, the code or the inputs' ids. Their
    own frames hold the model or the step. An adapter that does not find it there caches nothing.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package):
            yield frame.f_locals
        frame = frame.f_back


class _OpenRecorder(Recorder):
    """Records the files and variables that the program's code reads, in any thread, until it is stopped.

    A framework does not report a failure, so a recorder may never be stopped. The oldest then make way.
    """

    _open: "collections.OrderedDict[_OpenRecorder, contextvars.Context]" = collections.OrderedDict()  # noqa: RUF012

    def open(self) -> None:
        context = contextvars.Context()  # the caller's context must not keep it
        context.run(self.start)
        self._open[self] = context
        for oldest in list(self._open)[:-_MAX_RECORDERS]:
            oldest.close()

    def close(self) -> bool:
        """Whether it was still recording."""
        if (context := self._open.pop(self, None)) is not None:
            context.run(self.stop)
        return context is not None

    def may_be_served_by(self, thread: threading.Thread) -> bool:
        return True


@dataclass(eq=False)
class Lookup:
    """One look-up, and the write that follows a miss.

    An entry is dated from the look-up, so a purge also covers results that were still being computed.
    """

    section: Section
    codec: ResultCodec
    parts: tuple[str | bytes, ...]  # the key, beside the identity
    identity: FunctionIdentity | None = None
    texts: Iterable[str] = ()  # of the input, since they may name files
    _started: float = field(default_factory=time.perf_counter)
    _run: Any = None
    _recorder: _OpenRecorder | None = None

    def __post_init__(self) -> None:
        self._began_at = self.section.clock()
        self._digest = self.identity.digest() if self.identity else ""
        self.key = self.section.key(self.section.model, self._digest, *self.parts)

    def value_of(self, entry: Entry | None) -> Any:
        """The entry's value, or None for a miss."""
        if entry is not None and (value := self.codec.decode(entry.value)) is not MISSING:
            self.section.meter.hit(time.perf_counter() - self._started)
            return value
        self.section.meter.miss(time.perf_counter() - self._started)
        self._run = self.identity and self.identity.start()
        if self.identity and (snapshot := self.identity.current()).usages:  # the program's own code will run
            self._recorder = _OpenRecorder({*snapshot.words, *self.texts}, partial(origins.is_own, home=""))
            self._recorder.open()
            weakref.finalize(self, self._recorder.close)
        return None

    def entries(self, value: Any, subject: str) -> tuple[list[Entry], float]:
        """What to store, and the seconds that the work took. Nothing, if an input changed meanwhile."""
        seconds = time.perf_counter() - self._started
        recorder = self._recorder
        reads = recorder.finish(()) if recorder and recorder.close() else None
        if (recorder and reads is None) or not self._is_unchanged():
            return [], 0
        if (encoded := self.codec.encode(value, subject)) is None:
            return [], 0
        entries = [self.section.entry(self.key, encoded, self._began_at, seconds)]
        return self.section.traced(entries, reads) if reads else entries, seconds

    def _is_unchanged(self) -> bool:
        """Whether the identity is as it was, but for what its own code assigns, such as a counter."""
        if (identity := self.identity) is None or self._run is None:
            return True
        # A run that began at the look-up might never end, and would then claim every later change as its own.
        identity.runs.append(self._run)
        try:
            return identity.digest() == self._digest
        finally:
            identity.runs.remove(self._run)


class PendingMisses:
    """Keeps each missed look-up until the task or thread that made it stores its result."""

    def __init__(self) -> None:
        self._lookups: BoundedMap[tuple[Hashable, int], Lookup] = BoundedMap(_MAX_PENDING)

    def add(self, name: Hashable, lookup: Lookup) -> None:
        self._lookups[name, _caller()] = lookup

    def take(self, name: Hashable) -> Lookup | None:
        return self._lookups.pop((name, _caller()), None)


def _caller() -> int:
    with suppress(RuntimeError):  # no event loop runs here
        if (task := asyncio.current_task()) is not None:
            return id(task)
    return threading.get_ident()

"""Numbers the samples of a run: the k-th time that a run sends a request, it gets sample k."""

import asyncio
import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from blake3 import blake3

from rehit.core.bounded import BoundedMap
from rehit.pipeline.background import Background
from rehit.stores.base import StoreBusyError
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

T = TypeVar("T")

RUN_SECONDS = 7 * 86_400  # how long the store remembers which samples a run has had
_MAX_REMEMBERED = 16_384
_BUSY_TRIES = 20


@dataclass
class _Progress:
    """What this process knows of one request's numbers in one run. It only saves asking the store."""

    lowest_open: int = 1
    taken: set[int] = field(default_factory=set)
    used: set[int] = field(default_factory=set)
    returning: "set[asyncio.Task[None]]" = field(default_factory=set)

    def use(self, number: int) -> None:
        self.used.add(number)
        while self.lowest_open in self.used:
            self.used.remove(self.lowest_open)
            self.taken.discard(self.lowest_open)
            self.lowest_open += 1


class SampleNumber(NamedTuple):
    number: int
    lease: str
    holder: str
    progress: _Progress


class RunSamples:
    """Hands each number out once. A lease in the store holds it, so that all processes agree."""

    def __init__(self, store: TieredStore, background: Background) -> None:
        self._store = store
        self._background = background
        self._progress: BoundedMap[str, _Progress] = BoundedMap(_MAX_REMEMBERED)

    async def take(self, run: str, key_of: Callable[[int], str]) -> SampleNumber | None:
        """The lowest number that the run has not had. None if the store cannot say which that is."""
        name = "run:" + blake3(f"{key_of(1)} {run}".encode(errors="replace")).hexdigest(16)
        progress, holder = self._progress.setdefault(name, _Progress()), os.urandom(8).hex()
        if progress.returning:
            await asyncio.wait(progress.returning)
        for number in itertools.count(progress.lowest_open):
            if number in progress.taken or number < progress.lowest_open:
                continue
            progress.taken.add(number)
            sample, is_settled = SampleNumber(number, f"{name}:{number}", holder, progress), False
            try:
                # The tiered store grants every lease while it fails, which would give two callers one sample.
                if is_settled := await self._in_store(
                    self._store.backing.lease, sample.lease, holder, RUN_SECONDS
                ):
                    return sample
                # Another process has the number, and can still give it back unless its answer is stored.
                if is_settled := await self._store.aget_many((key_of(number),)) != [None]:
                    progress.use(number)
            except Exception as error:
                log.debug("A sample could not be numbered: %s", error)
                return None
            finally:
                if not is_settled:
                    progress.taken.discard(number)
        return None

    def settle(self, sample: SampleNumber, is_used: bool) -> None:
        """A number whose call stored no answer is given back, so that the retry fills it."""
        if is_used:
            sample.progress.use(sample.number)
            return
        task = self._background.start(self._give_back(sample))
        sample.progress.returning.add(task)
        task.add_done_callback(sample.progress.returning.discard)

    async def _give_back(self, sample: SampleNumber) -> None:
        try:
            await self._in_store(self._store.backing.release, sample.lease, sample.holder)
        finally:
            sample.progress.taken.discard(sample.number)

    async def _in_store(self, operation: Callable[..., T], *arguments: object) -> T:
        if self._store.is_remote:
            return await asyncio.to_thread(operation, *arguments)
        for _ in range(_BUSY_TRIES):
            try:
                return operation(*arguments)
            except StoreBusyError:
                await asyncio.sleep(0.005)
        return operation(*arguments)

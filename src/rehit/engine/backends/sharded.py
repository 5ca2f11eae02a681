"""The first rank of a model that several processes hold. It alone has the scheduler and the page tables.

A page is whole whenever it leaves the ranks, so what one layout saves, any other can load.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace

import msgspec
import numpy as np

from rehit.core.errors import RehitError
from rehit.engine.backends.base import Segment
from rehit.engine.backends.ranks import Forward, Order, Read, Stop, Write, start_others
from rehit.engine.backends.sizing import page_plan
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import Array


class ShardedBackend:
    """It is its own page memory, since pages cross the same links as steps."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self.layout, (self.num_exact, self.num_packed) = page_plan(checkpoint.config, options)
        with ExitStack() as stack:
            self.own, self._links = start_others(checkpoint, options, stack)
            self._others = stack.pop_all()
        self._places = [
            replace(self.own.part, rank=rank).of_page(self.layout) for rank in range(options.num_ranks)
        ]
        self.failure = ""  # why it can run nothing more

    @property
    def memory(self) -> "ShardedBackend":
        return self

    def forward(self, segments: Sequence[Segment], num_layers: int | None = None) -> Array:
        with self._together():
            self._tell_all(Forward(list(map(asdict, segments)), num_layers))
            return self.own.forward(segments, num_layers)

    def read(self, slot: int) -> Array:
        own = self.own.memory.read(slot)
        page = np.empty((self.layout.num_layers, self.layout.num_heads, *own.shape[2:]), own.dtype)
        with self._together():
            self._tell_all(Read(slot))
            for rank, place in enumerate(self._places):
                page[place] = self.own.memory.layout.view(self._links.receive_bytes(rank)) if rank else own
        return page

    def write(self, slot: int, page: Array) -> None:
        self.own.memory.write(slot, page[self._places[0]])
        with self._together():
            for rank, place in enumerate(self._places[1:], start=1):
                self._links.send_bytes(msgspec.msgpack.encode(Write(slot, page[place].tobytes())), rank)

    def close(self) -> None:
        with suppress(RehitError), self._together():
            self._tell_all(Stop())
        self.failure = "the engine is closed"
        self._others.close()

    def _tell_all(self, order: Order) -> None:
        message = msgspec.msgpack.encode(order)
        for rank in range(1, len(self._places)):
            self._links.send_bytes(message, rank)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """After one failure the ranks are out of step, so nothing more is tried."""
        if self.failure:
            raise RehitError(self.failure)
        try:
            yield
        except Exception as error:
            self.failure = "a rank of the sharded engine has failed, so it must be restarted"
            self._others.close()
            raise RehitError(self.failure) from error

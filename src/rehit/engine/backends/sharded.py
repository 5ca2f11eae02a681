"""Rank 0 of a sharded model. Only this rank has the scheduler and the page tables.

Pages are gathered from all ranks before they are saved, so any parallel layout can load them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace

import msgspec
import numpy as np

from rehit.core.errors import RehitError
from rehit.engine.backends.base import Segment
from rehit.engine.backends.ranks import Command, Forward, Read, Stop, Write, start_workers
from rehit.engine.backends.sizing import page_plan
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import Array


class ShardedBackend:
    """Runs each step on all ranks, and serves as the page memory by gathering their shards."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self.layout, (self.num_exact, self.num_packed) = page_plan(checkpoint.config, options)
        with ExitStack() as stack:
            self.own, self._links = start_workers(checkpoint, options, stack)
            self._workers = stack.pop_all()
        self._places = [
            replace(self.own.part, rank=rank).of_page(self.layout) for rank in range(options.num_ranks)
        ]
        self.failure = ""  # why the back end has stopped, if it has

    @property
    def memory(self) -> "ShardedBackend":
        return self

    def forward(self, segments: Sequence[Segment], num_layers: int | None = None) -> Array:
        with self._failing_as_one():
            self._broadcast(Forward(list(map(asdict, segments)), num_layers))
            return self.own.forward(segments, num_layers)

    def read(self, slot: int) -> Array:
        own = self.own.memory.read(slot)
        page = np.empty((self.layout.num_layers, self.layout.num_heads, *own.shape[2:]), own.dtype)
        with self._failing_as_one():
            self._broadcast(Read(slot))
            for rank, place in enumerate(self._places):
                page[place] = self.own.memory.layout.view(self._links.receive_bytes(rank)) if rank else own
        return page

    def write(self, slot: int, page: Array) -> None:
        self.own.memory.write(slot, page[self._places[0]])
        with self._failing_as_one():
            for rank, place in enumerate(self._places[1:], start=1):
                self._links.send_bytes(msgspec.msgpack.encode(Write(slot, page[place].tobytes())), rank)

    def close(self) -> None:
        with suppress(RehitError), self._failing_as_one():
            self._broadcast(Stop())
        self.failure = "the engine is closed"
        self._workers.close()

    def _broadcast(self, command: Command) -> None:
        message = msgspec.msgpack.encode(command)
        for rank in range(1, len(self._places)):
            self._links.send_bytes(message, rank)

    @contextmanager
    def _failing_as_one(self) -> Iterator[None]:
        """After one failure the ranks are out of step, so nothing more is tried."""
        if self.failure:
            raise RehitError(self.failure)
        try:
            yield
        except Exception as error:
            self.failure = "a rank of the sharded engine has failed, so it must be restarted"
            self._workers.close()
            raise RehitError(self.failure) from error

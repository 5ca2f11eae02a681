"""The interface between the scheduler and a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rehit.engine.pages.layout import Array
from rehit.engine.pages.memory import PageMemory


@dataclass(slots=True)
class Segment:
    """The tokens of one sequence that run in one step."""

    token_ids: list[int]
    position: int  # of the first token, among all that the sequence has seen
    num_stored: int  # tokens already in the sequence's pages; less than `position` after pruning
    slots: list[int]  # the sequence's pages; the new tokens go into unshared, unquantised ones
    wants_logits: bool
    queries: list[Array] | None = None  # if given, collects rotated queries [layer, head, token, channel]
    inputs: list[Array] | None = None  # collects attention's inputs [layer, token, channel]; torch only
    offsets: list[int] | None = None  # ascending distances from the first token, if there are gaps
    num_drafted: int = 0  # the last tokens are a draft; each gets logits, as does the token before them

    def counted_from(self, start: int) -> Sequence[int]:
        if self.offsets is None:
            return range(start, start + len(self.token_ids))
        return [start + offset for offset in self.offsets]


class Backend(Protocol):
    @property
    def memory(self) -> PageMemory: ...

    def forward(self, segments: Sequence[Segment], num_layers: int | None = None) -> Array:
        """Store the tokens' keys and values, in every layer or in the first few.

        Returns the logits of the segments that want them, in order. The next call may overwrite them.
        """

    def close(self) -> None: ...


class Batch:
    """The segments of one step, concatenated into flat arrays."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        places: list[int] = []
        scored: list[int] = []
        self.spans: list[tuple[Segment, slice]] = []
        for segment in segments:
            self.spans.append((segment, slice(len(token_ids), len(token_ids) + len(segment.token_ids))))
            token_ids += segment.token_ids
            positions += segment.counted_from(segment.position)
            places += segment.counted_from(segment.num_stored)
            if segment.wants_logits:
                scored += range(len(token_ids) - 1 - segment.num_drafted, len(token_ids))
        self.token_ids, self.positions, self.places = np.array([token_ids, positions, places], np.int64)
        self.scored = np.array(scored, np.int64)
        self.wants_queries = any(segment.queries is not None for segment in segments)
        self.wants_inputs = any(segment.inputs is not None for segment in segments)

    def capture(self, queries: Array, inputs: Array | None = None) -> None:
        """Give each segment the queries and inputs that it asked for. Both are [layer, token, …]."""
        for segment, span in self.spans:
            if segment.queries is not None:
                segment.queries.append(queries[:, span].swapaxes(1, 2))
            if segment.inputs is not None and inputs is not None:
                segment.inputs.append(inputs[:, span])

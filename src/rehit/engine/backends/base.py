"""What the scheduler asks of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rehit.kv.layout import Array
from rehit.kv.memory import PageMemory


@dataclass(slots=True)
class Segment:
    """One sequence's share of a step."""

    token_ids: list[int]
    position: int  # of the first token, among all that the sequence has seen
    num_stored: int  # tokens in its pages before this step; below `position` once some are pruned
    slots: list[int]  # its pages, with room for these tokens in exact pages of its own
    wants_logits: bool
    queries: list[Array] | None = None  # if given, gains the rotated queries, [layer, head, token, channel]


class Backend(Protocol):
    @property
    def memory(self) -> PageMemory: ...

    def forward(self, segments: Sequence[Segment]) -> Array:
        """Store the tokens' keys and values. Returns the logits after each segment that wants them.

        They are good until the next call.
        """

    def close(self) -> None: ...


class Batch:
    """Segments laid end to end."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        places: list[int] = []
        self.spans: list[tuple[Segment, slice]] = []
        for segment in segments:
            count = len(segment.token_ids)
            self.spans.append((segment, slice(len(token_ids), len(token_ids) + count)))
            token_ids += segment.token_ids
            positions += range(segment.position, segment.position + count)
            places += range(segment.num_stored, segment.num_stored + count)
        self.token_ids, self.positions, self.places = np.array([token_ids, positions, places], np.int64)
        self.scored = np.array(
            [span.stop - 1 for segment, span in self.spans if segment.wants_logits], np.int64
        )
        self.wants_queries = any(segment.queries is not None for segment in segments)

    def hand_out(self, queries: Array) -> None:
        """`queries` is [layer, token, head, channel]."""
        for segment, span in self.spans:
            if segment.queries is not None:
                segment.queries.append(queries[:, span].swapaxes(1, 2))

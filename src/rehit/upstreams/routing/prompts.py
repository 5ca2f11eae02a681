"""A prompt as a chain of hashes, each of which stands for all the text up to it."""

from bisect import bisect_left
from collections.abc import Container, Sequence
from typing import NamedTuple

from rehit.protocols.conversation import Segment

BLOCK_CHARS = 512
_MAX_BLOCKS = 8192


class Prompt(NamedTuple):
    hashes: list[int]
    lengths: list[int]  # in characters, up to each hash
    turn_ends: list[int]  # the positions at which a segment ends

    @classmethod
    def of(cls, root: int, segments: Sequence[Segment]) -> "Prompt":
        prompt, link, length = cls([], [], []), root, 0
        for _, role, text in segments:
            link = hash((link, role))
            for start in range(0, len(text) or 1, BLOCK_CHARS):
                if len(prompt.hashes) == _MAX_BLOCKS:
                    return prompt
                block = text[start : start + BLOCK_CHARS]
                link, length = hash((link, block)), length + len(block)
                prompt.hashes.append(link)
                prompt.lengths.append(length)
            prompt.turn_ends.append(len(prompt.hashes) - 1)
        return prompt

    @property
    def length(self) -> int:
        return self.lengths[-1] if self.lengths else 0

    def held_by(self, known: Container[int]) -> int:
        """Returns how many leading characters `known` covers. A known hash implies all earlier hashes."""
        count = bisect_left(self.hashes, True, key=lambda link: link not in known)
        return self.lengths[count - 1] if count else 0

    def hash_at(self, length: int) -> int:
        return self.hashes[bisect_left(self.lengths, length)]

"""A request as the blocks that a provider's prompt cache works by, and breakpoints on those blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from rehit.protocols.base import field_at
from rehit.protocols.canonical import CACHE_MARKS
from rehit.protocols.json_text import dumps

_BYTES_PER_TOKEN = 3  # low, since a breakpoint on too short a prefix is free and a missing one is not

Path = tuple[str | int, ...]


class Block(NamedTuple):
    link: int  # a hash of the prompt up to and including the block
    num_tokens: int  # an estimate for the same stretch of the prompt
    path: Path  # from the body to the block; a string counts as a list of one


class ProviderRules(NamedTuple):
    """How long a provider keeps a cached prefix, and how many breakpoints a request may add."""

    ttl_seconds: float
    long_ttl_seconds: float  # equal to `ttl_seconds` where the provider has no longer lifetime
    max_breakpoints: int
    marks_the_end: bool  # the provider adds a breakpoint itself, so it caches even an unmarked request


class PromptCache(ABC):
    """Says where an API takes cache breakpoints, and writes them into a request.

    `kinds` are the types of content block that can carry a breakpoint. The first is the type of plain text.
    """

    rules: ClassVar[ProviderRules]

    def __init__(self, turns_field: str, kinds: tuple[str, ...]) -> None:
        self._turns_field, self._kinds = turns_field, kinds

    def has_breakpoints(self, body: dict[str, Any]) -> bool:
        """Whether the caller manages the provider's cache itself."""
        if body.get("cache_control") or field_at(body, "prompt_cache_options.mode") == "explicit":
            return True
        return any(_is_marked(body.get(name)) for name in ("tools", "system", self._turns_field))

    def markable_blocks(self, body: dict[str, Any], root: int) -> list[Block]:
        blocks, link, size = [], root, 0
        for path, value in self._blocks(body):
            text = dumps(value)
            link, size = hash((link, text)), size + len(text)
            if path and isinstance(value, dict) and self._can_be_marked(path, value):
                blocks.append(Block(link, size // _BYTES_PER_TOKEN, path))
        return blocks

    def with_breakpoints(self, body: dict[str, Any], marks: Mapping[Path, bool]) -> dict[str, Any]:
        """A copy of the body. `marks` says for each block whether it gets the long lifetime."""
        for path, is_long in marks.items():
            body = self._marked(body, path, self._mark(is_long))
        return body

    @abstractmethod
    def _blocks(self, body: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
        """The prompt in the provider's order. What counts but cannot carry a breakpoint has an empty path."""

    @abstractmethod
    def _mark(self, is_long: bool) -> dict[str, Any]:
        """The fields that make a block a breakpoint."""

    def _can_be_marked(self, path: Path, block: dict[str, Any]) -> bool:
        return block.get("type") in self._kinds and bool(str(block.get("text", "-")).strip())

    def _turn_blocks(self, index: int, turn: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
        yield (), {name: turn[name] for name in sorted(turn) if name != "content"}
        for position, block in enumerate(self._listed(turn.get("content"))):
            yield (self._turns_field, index, "content", position), block

    def _listed(self, content: Any) -> list[Any]:
        if isinstance(content, str):
            return [{"type": self._kinds[0], "text": content}]
        return content if isinstance(content, list) else []

    def _marked(self, value: Any, path: Path, mark: dict[str, Any]) -> Any:
        if not path:
            return value | mark
        step = path[0]
        copy: Any = dict(value) if isinstance(step, str) else list(self._listed(value))
        copy[step] = self._marked(copy[step], path[1:], mark)
        return copy


def _is_marked(blocks: Any) -> bool:
    """Looks at turns, blocks and the blocks inside them, and not into schemas or tool inputs."""
    if isinstance(blocks, list):
        return any(map(_is_marked, blocks))
    return isinstance(blocks, dict) and (
        any(map(blocks.get, CACHE_MARKS))
        or any(_is_marked(blocks.get(name)) for name in ("content", "output", "source"))
    )

"""What a replay keeps of the traffic: a few numbers for each request, and none of its text."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise


class KeyStream:
    """The look-ups of one layer. Keys are numbered in the order of their first use."""

    def __init__(self) -> None:
        self.uses = array("I")
        self.times = array("d")  # the time of each use; shorter than `uses` if some rows had no time
        self.bypassed: Counter[str] = Counter()
        # What it cost to make each key's entry, and the entry's size.
        self.tokens, self.money, self.seconds, self.sizes = array("d"), array("d"), array("f"), array("f")
        self.stored_at = array("d")
        self._numbers: dict[int, int] = {}

    @property
    def num_keys(self) -> int:
        return len(self.tokens)

    @property
    def num_requests(self) -> int:
        return len(self.uses) + self.bypassed.total()

    def number_of(self, key: str) -> int | None:
        return self._numbers.get(int(key[:15], 16))

    def add_key(self, key: str, tokens: float, money: float, seconds: float, size: float) -> int:
        number = self._numbers[int(key[:15], 16)] = self.num_keys
        self.tokens.append(tokens)
        self.money.append(money)
        self.seconds.append(seconds)
        self.sizes.append(size)
        return number

    def use(self, number: int, time: float | None) -> None:
        self.uses.append(number)
        if time is not None:
            self.times.append(time)


class Chains:
    """Prompts as runs of block numbers, end to end in one array."""

    def __init__(self) -> None:
        self.blocks = array("I")
        self.ends = array("Q", [0])

    def __iter__(self) -> Iterator[Sequence[int]]:
        return (self.blocks[start:end].tolist() for start, end in pairwise(self.ends))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def head(self, max_blocks: int) -> "Chains":
        """Returns the first prompts, up to and including the one that reaches `max_blocks`."""
        count = next((at for at, end in enumerate(self.ends) if end >= max_blocks), len(self))
        head = Chains()
        head.blocks, head.ends = self.blocks[: self.ends[count]], self.ends[: count + 1]
        return head


class PrefixStream:
    def __init__(self) -> None:
        self.chains = Chains()
        self.num_requests = self.num_reused = 0
        self.tokens = self.tokens_reused = self.money_saved = 0.0
        self._numbers: dict[int | str, int] = {}

    def add(
        self, ids: Sequence[int | str], num_tokens: float, block_tokens: float, saving: float = 0.0
    ) -> None:
        """Adds one prompt's blocks. `saving` is the money that each reused token saves."""
        numbers, reused = self._numbers, 0
        while reused < len(ids) and ids[reused] in numbers:
            reused += 1
        self.num_requests += 1
        self.num_reused += reused
        self.tokens += num_tokens
        self.tokens_reused += min(reused * block_tokens, num_tokens)
        self.money_saved += min(reused * block_tokens, num_tokens) * saving
        if ids:
            self.chains.blocks.extend([numbers.setdefault(block, len(numbers)) for block in ids])
            self.chains.ends.append(len(self.chains.blocks))

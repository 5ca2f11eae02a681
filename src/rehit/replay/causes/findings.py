"""The result of the analysis. `--json` and the admin API give these classes as they are."""

import msgspec


class Cause(msgspec.Struct, kw_only=True):
    """One reason for misses. Its cost is what it would still lose if every other cause were fixed."""

    kind: str
    title: str
    detail: str  # what to check before using the fix, or what to do where no setting helps
    misses: int
    tokens: int
    money: float | None
    fix: str = ""  # to paste into rehit.toml
    hit_rate_after: float | None = None  # with this fix and those ranked above it


class Causes(msgspec.Struct, kw_only=True):
    requests: int
    hit_rate: float | None
    hit_rate_if_fixed: float | None
    causes: list[Cause]  # the costliest first
    fixes: str  # every fix, as one valid rehit.toml
    notes: list[str]


class Cost(msgspec.Struct):
    """A sum over requests. `money` covers only those whose price is known."""

    requests: float = 0
    tokens: float = 0
    money: float = 0
    unpriced_tokens: float = 0

    def add(self, tokens: float, money: float | None, requests: float = 1) -> None:
        self.requests += requests
        self.tokens += tokens
        self.money += money or 0
        self.unpriced_tokens += tokens if money is None else 0

    def __sub__(self, other: "Cost") -> "Cost":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Cost(*(own - theirs for own, theirs in pairs))

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(amount * factor for amount in msgspec.structs.astuple(self)))

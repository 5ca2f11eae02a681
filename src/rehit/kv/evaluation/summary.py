"""Sums the passages' results into one row per method and budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import exp
from statistics import fmean
from typing import NamedTuple

from rehit.kv.evaluation.quality import PassageResult
from rehit.kv.evaluation.speed import Speed

HEADER = (
    "Method", "Keep", "Bytes a token", "KL", "Perplexity", "Facts, question seen", "Facts, asked later",
    "Code loss", "Code lines", "Prefill, s", "Tokens/s",
)  # fmt: skip


class Tally(NamedTuple):
    right: int
    tried: int

    @classmethod
    def of(cls, results: Iterable[list[bool]]) -> "Tally":
        flat = [result for each in results for result in each]
        return cls(sum(flat), len(flat))

    @property
    def share(self) -> float:
        return self.right / max(self.tried, 1)

    def __str__(self) -> str:
        return f"{self.right}/{self.tried}"


@dataclass(frozen=True)
class Row:
    """One line of the report.

    Bytes, KL and perplexity are measured on prose. Bytes exclude the memory that all sequences share.
    """

    method: str
    keep: float | None
    bytes_per_token: float
    shared_bytes: int
    kl: float
    perplexity: float
    facts_seen: Tally
    facts_later: Tally
    code_loss: float
    code_lines: Tally
    speed: Speed

    def cells(self) -> list[str]:
        return [
            self.method,
            "" if self.keep is None else f"{self.keep:g}",
            f"{self.bytes_per_token:,.0f}",
            f"{self.kl:.4f}",
            f"{self.perplexity:.2f}",
            str(self.facts_seen),
            str(self.facts_later),
            f"{self.code_loss:.3f}",
            str(self.code_lines),
            f"{self.speed.prefill_seconds:.2f}",
            f"{self.speed.tokens_per_second:.0f}",
        ]


def summarise(
    method: str,
    keep: float | None,
    shared_bytes: int,
    prose: Sequence[PassageResult],
    code: Sequence[PassageResult],
    speed: Speed,
) -> Row:
    return Row(
        method,
        keep,
        fmean(outcome.bytes_per_token for outcome in prose),
        shared_bytes,
        fmean(outcome.kl for outcome in prose),
        exp(fmean(outcome.loss for outcome in prose)),
        Tally.of(outcome.found_seen for outcome in prose),
        Tally.of(outcome.found_later for outcome in prose),
        fmean(outcome.loss for outcome in code),
        Tally.of(outcome.lines_right for outcome in code),
        speed,
    )

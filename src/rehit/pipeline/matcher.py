"""What the pipeline asks of whatever answers a question from another question's entry."""

from typing import Protocol

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Call, Upstream
from rehit.protocols.base import Answer


class Match(Protocol):
    """The outcome of one look-up. Neither method may raise."""

    answer: Answer | None  # what to serve; None is a miss
    entry: Entry | None  # where `answer` came from: its key, age and savings are reported
    similarity: float | None
    detail: str  # for Cache-Status: `semantic` or `pinned` on a hit, else why it missed, such as `learning`
    audit_behind: bool  # serve it, and also ask the upstream

    def served(self) -> None:
        """The answer went to the client. Not called if the pipeline had to decline it."""

    async def learn(self, answer: Answer, entry: Entry | None) -> None:
        """The upstream's answer to the same call, and the entry that now holds it, if it was stored.

        The reply's last byte waits for this, so slow work such as a judge model goes on behind it.
        """


class Matcher(Protocol):
    @property
    def problem(self) -> str | None:
        """Why it cannot match at present."""

    async def start(self) -> None:
        """Load models and records ahead of the first look-up."""

    async def look_up(
        self, call: Call, service: str, key: str, max_error: float | None, upstream: Upstream
    ) -> Match | None:
        """Called after an exact miss on `key`. None if the call is not one to match. Never raises."""

    async def same_answer(self, call: Call, upstream: Upstream, one: str, other: str) -> bool | None:
        """Whether two answers to the call say the same thing. None if it cannot tell."""

    async def aclose(self) -> None: ...

"""The settings of `rehit warm`."""

import math
import re
from datetime import datetime
from typing import NamedTuple

import msgspec

from rehit.core.errors import ConfigError
from rehit.files.reading import AS_IT_IS, TableOptions
from rehit.pipeline.options import PipelineOptions

_DAY = 86_400


class Window(NamedTuple):
    """A daily period, in seconds from local midnight. The period may span midnight."""

    start: int
    end: int

    @classmethod
    def parse(cls, text: str) -> "Window":
        clock = r"\s*([01]?\d|2[0-3]|24(?!:[1-9]|:0[1-9]))(?::([0-5]\d))?\s*"
        found = re.fullmatch(f"{clock}[-–]{clock}", text, re.ASCII)
        if found:
            start, end = ((int(found[at]) * 60 + int(found[at + 1] or 0)) * 60 % _DAY for at in (1, 3))
            if start != end:
                return cls(start, end)
        raise ConfigError(f"--between takes two different times of day, such as 01:00-05:30, not {text!r}")

    def seconds_to_open(self, now: datetime) -> int:
        """Returns the wait until the window opens, or 0 while the window is open."""
        since_start = (now.hour * 3600 + now.minute * 60 + now.second - self.start) % _DAY
        return 0 if since_start < (self.end - self.start) % _DAY else _DAY - since_start


class WarmOptions(msgspec.Struct, frozen=True, kw_only=True):
    gateway: str
    pipeline: PipelineOptions = PipelineOptions()
    api_key: str = ""
    key_header: str = ""  # if empty, the header that the request's API uses
    model: str = ""
    tenant: str = ""  # whose requests to take from a log that has several tenants; `all` takes everyone's
    table: TableOptions = AS_IT_IS
    num_follow_ups: int = 2
    window: Window | None = None
    concurrency: int = 4
    per_second: float = math.inf
    max_requests: float = math.inf  # these three count only what goes upstream
    max_tokens: float = math.inf
    max_money: float = math.inf

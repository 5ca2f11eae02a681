"""The hours of the day in which to warm the cache."""

import re
from datetime import datetime
from typing import NamedTuple

from rehit.core.errors import ConfigError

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

"""Warnings from the library, pointed at the caller's own line."""

import sys
import warnings
from types import FrameType


class CacheWarning(UserWarning):
    """Something could not be cached. The call itself went ahead."""


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("rehit.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CacheWarning, stacklevel=level)

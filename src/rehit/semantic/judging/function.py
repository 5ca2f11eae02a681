"""A judge that the user wrote: a function that says whether two answers to a question say the same thing."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rehit.core.errors import ConfigError, RehitError
from rehit.core.loading import load_function

_TIMEOUT_SECONDS = 60


class FunctionJudge:
    """Calls the user's function, sync or async, off the event loop."""

    def __init__(self, setting: Any) -> None:
        self._function = setting if callable(setting) else load_function(setting, "judge")
        try:
            inspect.signature(self._function).bind("question", "stored", "new")
        except TypeError:
            raise ConfigError("judge must be a function of a question and two answers") from None

    async def is_same(self, question: str, stored: str, new: str) -> bool:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            verdict = await asyncio.to_thread(self._function, question, stored, new)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        if verdict not in (True, False):
            raise RehitError(f"the judge function returned {type(verdict).__name__}, not True or False")
        return bool(verdict)


async def agrees(is_same: Callable[[str], Awaitable[bool]], answers: list[str]) -> int | None:
    """Returns the position of an answer that the judge calls the same, or None if the group differs.

    A judge that sometimes calls equal answers different would make every hit look risky. So two more of the
    group's answers can outvote a first verdict of "different".
    """
    agreeing = 0
    for place, answer in enumerate(answers):
        if place and agreeing + len(answers) - place < 2:
            break
        agreeing += await is_same(answer)
        if agreeing > min(place, 1):
            return place
    return None

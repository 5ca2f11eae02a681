"""Dates as people and programs write them."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from dateutil import parser

DayFirst = Callable[[], bool | None]  # asked only about a date that can be read both ways

_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)\b")
_SERVER_LOG = re.compile(r"(?<=/\d{4}):")  # as in 01/Mar/2026:09:00:00
_MAX_CHARS = 80


class AmbiguousDate(ValueError):
    """Its day and month could be either way round."""


def parse_date(text: str, day_first: DayFirst = lambda: None) -> datetime:
    """UTC, unless the text gives an offset. Raises ValueError."""
    text = text.strip(" \xa0[]")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _parse_freely(text, day_first)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def day_comes_first(texts: Iterable[str]) -> bool | None:
    """What a column's dates show of their order, or None."""
    orders = map(_own_order, filter(None, map(_YEAR_LAST.search, texts)))
    return next((order for order in orders if order is not None), None)


def _parse_freely(text: str, day_first: DayFirst) -> datetime:
    if len(text) > _MAX_CHARS:
        raise ValueError(text)
    is_day_first: bool | None = False
    if (found := _YEAR_LAST.search(text)) and int(found[1]) != int(found[3]):
        is_day_first = day_first() if (own := _own_order(found)) is None else own
        if is_day_first is None:
            raise AmbiguousDate(text)
    try:
        moment: datetime = parser.parse(
            _SERVER_LOG.sub(" ", text),
            default=datetime.min,
            dayfirst=is_day_first,
            tzinfos=lambda _, offset: offset or 0,
        )
    except OverflowError:
        raise ValueError(text) from None
    if moment.year == datetime.min.year:  # the text gave no year
        raise ValueError(text)
    moment.utcoffset()  # raises ValueError for an offset of a day or more
    return moment


def _own_order(found: re.Match[str]) -> bool | None:
    """With points between the numbers, the day always comes first."""
    if int(found[3]) > 12:
        return False
    return True if int(found[1]) > 12 or found[2] == "." else None

"""A row with its file and line, and parsers for numbers, flags and dates as people type them."""

import math
import re
import unicodedata
from collections.abc import Callable
from datetime import date, datetime
from typing import Any, NoReturn

import msgspec

from rehit.core.errors import InputError
from rehit.files.dates import AmbiguousDate, DayFirst, parse_date

_MAX_LISTED = 100
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t"), True),
    **dict.fromkeys(("false", "no", "n", "f"), False),
}
_SHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
_NUMBER = re.compile(r"[+-]?(\d+|\d{1,3}([,.'\s]\d{3})+)([.,]\d*)?([eE][+-]?\d+)?")
_THREE_AFTER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# A separator of thousands, and the decimal mark that goes with it.
_NUMBER_STYLES = [
    (re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:{re.escape(group)}\d{{3}})+(?:[{marks}]\d+)?"), group)
    for group, marks in ((",", "."), (".", ","), (" ", ".,"), ("'", ".,"))
]


class BadRow(InputError):
    """One row cannot be used. The rest of its file may be fine."""

    def __init__(self, file: str, line: int, cause: str, unit: str = "line") -> None:
        super().__init__(file, line, cause, unit)
        self.file, self.line, self.cause, self.unit = file, line, cause, unit

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}: {self.cause}"


OnBad = Callable[[BadRow], None]


def stop(error: BadRow) -> NoReturn:
    raise error from None


class SkippedRows:
    """An `OnBad` for `--skip-bad-rows`. It lists bad rows or, without the flag, stops at the first."""

    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self.count = 0
        self.listed: list[str] = []

    def __call__(self, error: BadRow) -> None:
        if not self._is_allowed:
            raise InputError(f"{str(error).rstrip('.')}. --skip-bad-rows passes over such rows.") from None
        self.count += 1
        if self.count <= _MAX_LISTED:
            self.listed.append(f"Skipped {error}")


class Row(msgspec.Struct, gc=False):
    """One row of a file. `fields` has the raw values; each typed getter parses one or raises BadRow."""

    fields: dict[str, Any]
    file: str
    line: int
    unit: str = "line"  # "row" in a workbook or a Parquet file
    headings: tuple[str, ...] = ()  # the file's own names for `fields`, if any was renamed

    def error(self, cause: str) -> BadRow:
        return BadRow(self.file, self.line, cause, self.unit)

    def has(self, name: str) -> bool:
        """Whether the field is there and not empty."""
        value = self.fields.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def value(self, name: str) -> Any:
        if name not in self.fields:
            raise self.error(f"there is no field {name!r}. {fields_found(list(self.fields))}")
        if not self.has(name):
            raise self.error(f"{name!r} is empty")
        return self.fields[name]

    def text(self, name: str) -> str:
        """Without surrounding space or padding, with plain spaces and composed accents."""
        value = self.value(name)
        if isinstance(value, dict | list | bytes):
            raise self._wrong(name, "text")
        if isinstance(value, datetime) and value.time() == datetime.min.time():
            value = value.date()
        text = unicodedata.normalize("NFC", str(value)).replace("\xa0", " ").rstrip("\0").strip()
        if text in _SHEET_ERRORS:
            raise self.error(f"{name!r} holds the spreadsheet error {text}")
        return text

    def number(self, name: str) -> float:
        value = self.value(name)
        if isinstance(value, str) and "," in value and _THREE_AFTER_MARK.fullmatch(value.strip()):
            raise self._wrong(name, "a number with no separator of thousands, and a point for decimals")
        return self._finite(name, value, "a number")

    def integer(self, name: str) -> int:
        value = self.fields.get(name)
        if type(value) is int or (type(value) is str and value.isdecimal() and len(value) < 20):
            return int(value)
        value = self.value(name)
        if isinstance(value, str) and _THREE_AFTER_MARK.fullmatch(value.strip()):
            if "." in value:
                raise self._wrong(name, "a whole number with no point in it")
            value = value.replace(",", "")
        number = self._finite(name, value, "a whole number")
        if not number.is_integer():
            raise self._wrong(name, "a whole number")
        return int(number)

    def flag(self, name: str) -> bool:
        text = unicodedata.normalize("NFKC", self.text(name)).lower()
        wanted = "1 or 0, true or false, or yes or no"
        flag = _FLAGS[text] if text in _FLAGS else self._finite(name, text, wanted)
        if flag not in (0, 1):
            raise self._wrong(name, wanted)
        return bool(flag)

    def time(self, name: str, day_first: DayFirst = lambda: None) -> float:
        """A number as it is, or a date as Unix seconds."""
        value = self.value(name)
        wanted = "a number or a date, such as 2024-01-31 18:05:00"
        if isinstance(value, date):
            value = value.isoformat()
        if not isinstance(value, str) or _NUMBER.fullmatch(value.strip()):
            return self._finite(name, value, wanted)
        try:
            return parse_date(value, day_first).timestamp()
        except AmbiguousDate:
            cause = f"{name!r} holds {excerpt(value)}, in which the day or the month could come first"
            raise self.error(f"{cause}. Say which with --date-order dmy or mdy") from None
        except ValueError:
            raise self._wrong(name, wanted) from None

    def _finite(self, name: str, value: Any, wanted: str) -> float:
        try:
            number = _parse_number(value) if isinstance(value, str) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not math.isfinite(number):
            raise self._wrong(name, wanted)
        return number

    def _wrong(self, name: str, wanted: str) -> BadRow:
        return self.error(f"{name!r} must be {wanted}, not {excerpt(self.fields[name])}")


def excerpt(value: object, length: int = 60) -> str:
    """A value in a message: short, on one line, and with control characters escaped."""
    text = repr(value[:length] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= length else text[: length - 1] + "…"


def fields_found(names: list[str]) -> str:
    shown = [excerpt(name, 40) for name in names[:30]] + ["…"] * (len(names) > 30)
    return "Fields found: " + (", ".join(shown) or "none")


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        text = unicodedata.normalize("NFKC", text).strip()
    for style, group in _NUMBER_STYLES:
        if style.fullmatch(text):
            text = text.replace(group, "")
            break
    return float(text.replace(",", "."))

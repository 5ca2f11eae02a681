"""Decodes UTF-8, UTF-16 or UTF-32 with any line ends. Other encodings are never guessed."""

import codecs
import io
import json
import re
from collections.abc import Iterator

from rehit.core.errors import ConfigError, InputError
from rehit.core.units import format_size
from rehit.files.rows import BadRow, OnBad, stop
from rehit.files.source import Source, StrPath, open_source

MAX_LINE_BYTES = 64_000_000  # counted in characters, which is the same for ASCII
MAX_TEXT_BYTES = 64_000_000

Lines = Iterator[tuple[int, str]]

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_ADVICE = "Save the file as UTF-8, or name its encoding where the command takes --encoding"


def read_text(path: StrPath, *, encoding: str | None = None, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A whole file, with `\\n` for every line end and no byte-order mark."""
    with open_source(path) as source:
        data = source.stream.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InputError(f"{source.name} is larger than the limit of {format_size(max_bytes)}")
        in_memory = source._replace(stream=io.BufferedReader(io.BytesIO(data)))
        return "".join(line for _, line in lines_of(in_memory, encoding, stop, max_bytes))


def lines_of(source: Source, encoding: str | None, on_bad: OnBad, max_line_bytes: int) -> Lines:
    """Numbered lines with their ends. A line that is too long or cannot be decoded goes to `on_bad`."""
    encoding = encoding_of(source, encoding)
    label = encoding.upper().removesuffix("-SIG")
    limit, number = max_line_bytes + 1, 0
    with io.TextIOWrapper(source.stream, encoding, errors="surrogateescape") as text:
        try:
            while line := text.readline(limit):
                number += 1
                if number % 256 == 0:
                    source.report_progress()
                if len(line) == limit and line[-1] != "\n":
                    cause = f"the line is longer than the limit of {format_size(max_line_bytes)}"
                    on_bad(BadRow(source.name, number, cause))
                    while line and line[-1] != "\n":
                        line = text.readline(limit)
                elif ("\0" in line or not line.isascii()) and (undecoded := _UNDECODED.search(line)):
                    byte = ord(undecoded[0]) & 0xFF
                    on_bad(BadRow(source.name, number, f"byte 0x{byte:02X} is not {label} text. {_ADVICE}"))
                else:
                    yield number, line.removeprefix("\ufeff")  # concatenated files have a mark each
        except UnicodeError as error:
            raise InputError(f"{source.name} is not {label} text after line {number}. {_ADVICE}") from error
        source.report_progress()


def encoding_of(source: Source, named: str | None) -> str:
    """A byte-order mark outranks the named encoding, since one name may be given for many files."""
    detected = json.detect_encoding(source.head)  # only ever a Unicode encoding
    if not named or detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected
    try:
        "".encode(named)
    except LookupError:
        raise ConfigError(f"{named!r} is not a text encoding; try utf-8 or cp1252") from None
    return codecs.lookup(named).name

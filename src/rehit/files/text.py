"""Text as people save it: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and any line ends."""

import codecs
import io
import re
from collections.abc import Iterator

from rehit.core.errors import ConfigError, InputError
from rehit.core.units import format_size
from rehit.files.rows import BadRow, OnBad, stop
from rehit.files.source import Progress, Source, StrPath, open_source

MAX_LINE_BYTES = 64_000_000  # counted in characters, which is the same for ASCII
MAX_TEXT_BYTES = 64_000_000

Lines = Iterator[tuple[int, str]]

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: StrPath, *, encoding: str | None = None, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A whole file, with `\\n` for every line end and no byte-order mark."""
    with open_source(path) as source:
        data = source.stream.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InputError(f"{source.name} is larger than the limit of {format_size(max_bytes)}")
        in_memory = source._replace(stream=io.BufferedReader(io.BytesIO(data)))
        return "".join(line for _, line in lines_of(in_memory, encoding, stop, max_bytes))


def read_lines(
    path: StrPath,
    *,
    name: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
    on_bad: OnBad = stop,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Lines:
    """Each line that is not blank, with its number and without its line end."""
    with open_source(path, name, progress) as source:
        for number, line in lines_of(source, encoding, on_bad, max_line_bytes):
            if line and not line.isspace():
                yield number, line.removesuffix("\n")


def lines_of(source: Source, encoding: str | None, on_bad: OnBad, max_line_bytes: int) -> Lines:
    """Numbered lines with their ends. Those that are too long or cannot be decoded go to `on_bad`."""
    encoding = _encoding_of(source, encoding)
    text = io.TextIOWrapper(source.stream, encoding, errors="surrogateescape")
    readline, limit, number = text.readline, max_line_bytes + 1, 0
    try:
        while line := readline(limit):
            number += 1
            if len(line) == limit and line[-1] != "\n":
                cause = f"the line is longer than the limit of {format_size(max_line_bytes)}"
                on_bad(BadRow(source.name, number, cause))
                while line and line[-1] != "\n":
                    line = readline(limit)
            elif line.isascii():
                yield number, line
            elif undecoded := _UNDECODED.search(line):
                byte = ord(undecoded[0]) - 0xDC00
                cause = f"byte 0x{byte:02X} is not {encoding.upper()} text. Save the file as UTF-8"
                on_bad(BadRow(source.name, number, cause))
            else:
                yield number, line.removeprefix("\ufeff")  # on any line, for files that were joined
    except UnicodeError as error:
        raise InputError(
            f"{source.name} is not {encoding.upper()} text after line {number}. Save the file as UTF-8"
        ) from error
    finally:
        text.close()


def _encoding_of(source: Source, named: str | None) -> str:
    for mark, encoding in _MARKS:
        if source.head.startswith(mark):
            return encoding
    if named:
        try:
            "".encode(named)
        except LookupError:
            raise ConfigError(f"{named!r} is not a text encoding; try utf-8 or cp1252") from None
        return codecs.lookup(named).name
    head = source.head
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if head.startswith((b"PK\3\4", b"\x89PNG", b"\xff\xd8\xff")) or even + odd > max(8, len(head) / 4):
        raise InputError(f"{source.name} is not a text file")
    return "utf-8"

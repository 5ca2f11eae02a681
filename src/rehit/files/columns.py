"""Finds the wanted columns under any of their names, and a table's header among the rows above it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rehit.core.errors import InputError
from rehit.files.rows import BadRow, OnBad, Row, fields_found

HEADER_ROWS = 40  # how far down a header is looked for

Names = Mapping[str, Sequence[str]]  # the caller's name for a column, and its other names, best first
Record = tuple[int, list[Any]]  # a line's number and its cells

_IGNORED_IN_NAMES = re.compile(r"[\s_\-\ufeff]+|:\s*$")


class MissingColumn(InputError):
    """A table's header does not give the columns that are needed."""


class Header(NamedTuple):
    """A row that may hold a table's column names."""

    line: int
    cells: list[str]
    matched: int  # how many of the wanted columns it has
    num_alike: int = 0  # sampled rows from this one on that have the same number of cells

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def rank(self) -> tuple[int, int, int, int]:
        """Higher is likelier. Without a wanted name, what counts is how many rows have the header's width."""
        return self.matched, self.num_alike * (self.width > 1), -self.line, self.width


class Columns:
    """The columns that a caller wants. Finds the header row, and renames a file's columns to match."""

    def __init__(self, required: Names, optional: Names, chosen: Mapping[str, str] = {}) -> None:
        """`chosen` gives some columns by heading or, in a table without headings, by number from 1."""
        if unknown := [name for name in chosen if name not in required and name not in optional]:
            known = ", ".join({**required, **optional})
            raise InputError(f"--column cannot name {unknown[0]!r}. Choose from: {known}")
        self._is_numbered = bool(chosen) and all(
            text.isdecimal() and len(text) < 5 for text in chosen.values()
        )
        self.required, self._chosen = required, chosen
        self._aliases = {
            name: [_fold(alias) for alias in (name, *aliases)]
            for name, aliases in {**required, **optional}.items()
        }
        self.renamed = lru_cache(maxsize=256)(self._renamed)

    def __bool__(self) -> bool:
        return bool(self._aliases)

    def __contains__(self, name: str) -> bool:
        return name in self._aliases

    def _renamed(self, found: tuple[str, ...]) -> tuple[str, ...]:
        """The names found, with the caller's name in place of each that is wanted."""
        folded, names = [_fold(name) for name in found], list(found)
        if self._is_numbered:
            by_place = {int(text) - 1: name for name, text in self._chosen.items()}
            return tuple(by_place.get(place, f"column {place + 1}") for place in range(len(found)))
        # A column that the user passed over must not keep the name of the one that was chosen.
        names = [f"{name} (unused)" if name in self._chosen else name for name in names]
        taken = set()
        for name, heading in self._chosen.items():
            if _fold(heading) in folded:
                taken.add(place := folded.index(_fold(heading)))
                names[place] = name
        taken |= {names.index(name) for name in self._aliases if name in names}
        for name, aliases in self._aliases.items():
            if name in names or name in self._chosen:
                continue
            places = (i for alias in aliases for i, key in enumerate(folded) if key == alias)
            free = next((i for i in places if i not in taken), None)
            if free is not None:
                names[free] = name
                taken.add(free)
        return tuple(names)

    def mismatch(self, found: tuple[str, ...]) -> str | None:
        """An error message if a required column is missing or a wanted one appears twice."""
        names = self.renamed(found)
        for name, heading in self._chosen.items():
            if name not in names:
                return f"there is no column {heading!r}. {fields_found(list(filter(None, found)))}"
        for name, aliases in self.required.items():
            if name not in names:
                others = ", ".join(repr(alias) for alias in aliases if alias != name)
                also = f" (or {others})" if others else ""
                return f"there is no field {name!r}{also}. {fields_found(list(filter(None, found)))}"
        for name in () if self._is_numbered else self._aliases:
            if name in names and found.count(original := found[names.index(name)]) > 1:
                return f"two columns are named {original!r}"
        return None

    def find_header(self, records: Sequence[Record]) -> Header | None:
        """The first row with the most wanted names or, failing that, the first as wide as the table."""
        rows = []
        for line, cells in records:
            texts = ["" if cell is None else str(cell).strip() for cell in cells]
            rows.append(Header(line, texts, len(self._aliases.keys() & self._renamed(tuple(texts)))))
        if not rows:
            return None
        best = max(rows, key=lambda row: row.matched)
        if best.matched and not self._is_numbered and not self._is_data(best, rows):
            return best
        widths = Counter(row.width for row in rows)
        usual = max(widths, key=lambda width: (widths[width], width))
        # pandas leaves the name of its index column empty.
        first = next(row for row in rows if row.width + (row.width > 1 and not row.cells[0]) >= usual)
        alike = [row for row in rows if row.line >= first.line and len(row.cells) == len(first.cells)]
        return first._replace(num_alike=len(alike), matched=0 if self._is_numbered else first.matched)

    def _is_data(self, row: Header, rows: Sequence[Header]) -> bool:
        """Whether a row is data that happens to spell a wanted name, such as `text` in a `type` column."""
        above = [other for other in rows if other.line < row.line]
        if row.matched > 1 or row.width < 2 or not above or above[-1].width < row.width:
            return False
        column = next(at for at, name in enumerate(self._renamed(tuple(row.cells))) if name in self)
        others = (other.cells for other in rows if other.cells != row.cells)
        # In a two-column table, the row above may be a title and a date. Then only a repeated value is data.
        return row.width > 2 or any(cells[column : column + 1] == [row.cells[column]] for cells in others)

    def rows(
        self, header: Header, records: Iterable[Record], file: str, on_bad: OnBad, unit: str = "line"
    ) -> Iterator[Row]:
        """The records below a header, as rows."""
        if mismatch := self.mismatch(tuple(header.cells)):
            raise MissingColumn(f"{file}, {unit} {header.line}: {mismatch}")
        names = self.renamed(tuple(header.cells))
        width, has_unnamed = len(names), "" in names
        headings = tuple(cell for cell, name in zip(header.cells, names, strict=True) if name)
        for line, cells in records:
            # Concatenated files repeat the header.
            is_header = line == header.line or (cells == header.cells and width > 1)
            if line < header.line or (is_header and not self._is_numbered):
                continue
            if len(cells) > width and not is_blank(cells[width:]):
                cause = f"{len(cells)} cells under {width} column names. Quote text that holds the separator"
                on_bad(BadRow(file, line, cause))
                continue
            if len(cells) < width:
                cells = cells + [""] * (width - len(cells))
            fields = dict(zip(names, cells, strict=False))
            if has_unnamed:
                del fields[""]
            yield Row(fields, file, line, unit, headings)


def is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _fold(name: str) -> str:
    return _IGNORED_IN_NAMES.sub("", unicodedata.normalize("NFKC", name[:200])).casefold()

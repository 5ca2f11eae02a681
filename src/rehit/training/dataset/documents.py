"""Reads one file's documents: plain text, a field of each row, or whatever a map function makes of a row."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path

from rehit.core.errors import ConfigError, InputError
from rehit.core.units import format_size
from rehit.files.columns import Names
from rehit.files.reading import format_of, read_rows
from rehit.files.rows import BadRow, OnBad, Row, excerpt
from rehit.files.source import Progress, open_source, suffix_of
from rehit.files.text import MAX_LINE_BYTES, lines_of
from rehit.training.dataset.chat.formats import BESIDE_MESSAGES, CHAT_COLUMNS, read_conversation
from rehit.training.dataset.chat.renderer import ChatRenderer
from rehit.training.dataset.encoding import Document
from rehit.training.dataset.options import BuildOptions
from rehit.training.dataset.tokenizer import TokenizerSpec

_TEXT_SUFFIXES = (".txt", ".text", ".md")


class DocumentReader:
    def __init__(self, spec: TokenizerSpec, options: BuildOptions) -> None:
        self._spec, self._options, self._field = spec, options, options.field_name
        self._takes_any_form = options.chat and not options.field

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self._spec, self._options.chat_template)

    def read(self, path: Path, name: str, progress: Progress, on_bad: OnBad) -> Iterator[Document | None]:
        """None stands for a row that is empty, or that the map function left out."""
        for row in self._rows(path, name, progress, on_bad):
            try:
                document = self._document(row)
            except BadRow as error:
                on_bad(error)
            else:
                yield document

    def _rows(self, path: Path, name: str, progress: Progress, on_bad: OnBad) -> Iterator[Row]:
        options, unit = self._options, self._options.format
        if unit == "auto":
            if suffix_of(name) in _TEXT_SUFFIXES:
                has_rows = bool(options.field) and _holds_rows(path, name)
            else:
                has_rows = bool(options.field) or _holds_rows(path, name)
            unit = "rows" if has_rows or options.chat else "lines"
        if unit != "rows":
            return self._text_rows(path, name, unit, progress, on_bad)
        required: Names = {} if self._takes_any_form else {self._field: ()}
        optional = CHAT_COLUMNS if self._takes_any_form else BESIDE_MESSAGES
        return read_rows(
            path,
            required=None if options.map else required,  # a map function gets the file's own names
            optional=None if options.map else optional,
            name=name,
            encoding=options.encoding,
            progress=progress,
            on_bad=on_bad,
            only_wanted=not options.map,
        )

    def _text_rows(
        self, path: Path, name: str, unit: str, progress: Progress, on_bad: OnBad
    ) -> Iterator[Row]:
        with open_source(path, name, progress) as source:
            lines = lines_of(source, self._options.encoding, on_bad, MAX_LINE_BYTES)
            if unit == "lines":
                for number, line in lines:
                    if line.strip():
                        yield Row({self._field: line.removesuffix("\n")}, name, number)
                return
            for is_text, group in groupby(lines, lambda pair: unit == "whole" or bool(pair[1].strip())):
                first, pieces, size = 0, [], 0
                for number, line in group:
                    first, size = first or number, size + len(line)
                    if size <= MAX_LINE_BYTES:
                        pieces.append(line)
                if size > MAX_LINE_BYTES:
                    on_bad(BadRow(name, first, f"the document is over {format_size(MAX_LINE_BYTES)} long"))
                elif is_text:
                    text = "".join(pieces)
                    yield Row(
                        {self._field: text if unit == "whole" else text.removesuffix("\n")}, name, first
                    )

    def _document(self, row: Row) -> Document | None:
        field = self._field
        if self._options.map:
            try:
                made = self._options.map(row.fields)
            except Exception as error:
                raise row.error(f"the map function raised {type(error).__name__}: {error}") from error
            if made is None:
                return None
            row = Row(made if isinstance(made, dict) else {field: made}, row.file, row.line, row.unit)
        value = row.fields.get(field)
        if isinstance(value, str) and not self._options.chat:
            return Document(_encodable(row, value)) if value and not value.isspace() else None
        try:
            if not self._takes_any_form and not isinstance(value := row.value(field), str | list):
                raise ValueError(f"{field!r} must be text or a list of messages, not {excerpt(value)}")
            conversation = read_conversation(row.fields, None if self._takes_any_form else field)
            document = self._chat.render(conversation)
        except (ConfigError, InputError):
            raise
        except ValueError as error:
            raise row.error(str(error)) from None
        _encodable(row, document.text)
        return document


def _holds_rows(path: Path, name: str) -> bool:
    with open_source(path, name) as source:
        return format_of(source) is not None


def _encodable(row: Row, text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise row.error("the text holds half of a surrogate pair, which is not Unicode") from None
    return text

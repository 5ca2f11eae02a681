"""The flags of every command that reads a user's table."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rehit.files.reading import TableOptions
from rehit.files.rows import SkippedRows


def add_table_arguments(parser: "argparse.ArgumentParser | argparse._ArgumentGroup") -> None:
    add = parser.add_argument
    add("--encoding", metavar="NAME", help="the file's encoding, such as cp1252 (Unicode)")
    add(
        "--column",
        action="append",
        default=[],
        type=_choice,
        metavar="FIELD=HEADING",
        help="a field's column, by heading or number; repeatable",
    )
    add("--skip-bad-rows", action="store_true", help="list bad rows and continue")


@contextmanager
def table_options(args: argparse.Namespace) -> Iterator[TableOptions]:
    """Lists the skipped rows once the file has been read."""
    skipped = SkippedRows(args.skip_bad_rows)
    try:
        yield TableOptions(args.encoding, dict(args.column), skipped)
    finally:
        for line in skipped.listed:
            print(line, file=sys.stderr)
        if more := skipped.count - len(skipped.listed):
            print(f"Skipped {more:,} more rows.", file=sys.stderr)


def _choice(text: str) -> tuple[str, str]:
    name, _, heading = map(str.strip, text.partition("="))
    if not (name and heading):
        raise argparse.ArgumentTypeError(f"takes a field and its column, as in question=Frage, not {text!r}")
    return name.lower(), heading

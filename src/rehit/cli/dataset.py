"""Tokenise files once, into shards that training maps from disk."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from rehit.cli.common import print_result, progress_bar
from rehit.core.extras import needs_extra
from rehit.core.loading import load_function
from rehit.core.units import format_size
from rehit.files.text import read_text
from rehit.training.dataset.options import FORMATS, BuildOptions

if TYPE_CHECKING:
    from rehit.training.dataset.build import BuildReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    build = parser.add_subparsers(dest="action", required=True).add_parser(
        "build",
        help="tokenise files into a folder of shards",
        description="Tokenise files into shards. A rerun redoes only what changed.",
    )
    add = build.add_argument
    add("files", nargs="+", metavar="FILE", help="JSON, text, CSV or Parquet: a path, pattern or fsspec URL")
    add("--tokenizer", required=True, metavar="NAME", help="a Hugging Face name, folder or tokenizer.json")
    add("--out", required=True, metavar="DIR", help="the data set's folder")
    add("--field", metavar="NAME", help="the text or messages field (text)")
    add(
        "--format", choices=FORMATS, default="auto", help="rows with fields, or the unit of plain text (auto)"
    )
    add("--encoding", metavar="NAME", help="the file's encoding, such as cp1252 (Unicode)")
    add("--chat", action="store_true", help="rows are conversations: messages, ShareGPT or Alpaca")
    add("--chat-template", metavar="FILE", help="a Jinja template (the tokenizer's)")
    add("--no-eos", dest="eos", action="store_false", help="add no end-of-text tokens")
    add(
        "--map",
        metavar="FILE.py:FUNCTION",
        help="turns a row into text, messages or None; also MODULE:FUNCTION",
    )
    add("--map-version", metavar="NAME", help="a version for --map's unhashable inputs")
    add("--skip-bad", action="store_true", help="count bad rows and continue")
    add("--workers", type=int, metavar="N", help="tokeniser threads (one per core)")
    add("--ray", metavar="ADDRESS", help="tokenise on this Ray cluster; `local` starts one")
    add("--download-dir", metavar="DIR", help="the folder for downloads (the user's cache folder)")
    add(
        "--max-download-size",
        metavar="SIZE",
        default=BuildOptions().max_download_size,
        help="that folder's size limit (20GB)",
    )
    add("--trust-mtime", action="store_true", help="identify remote files without an ETag by size and time")


def run(args: argparse.Namespace) -> None:
    with needs_extra("training", "rehit dataset build"):
        from rehit.training.dataset.build import build_dataset

    options = {name: getattr(args, name) for name in BuildOptions.__struct_fields__}
    if args.map:
        sys.path.append(os.getcwd())
        sys.path.append(os.path.dirname(os.path.abspath(args.map.rpartition(":")[0])))  # for its own imports
        options["map"] = load_function(args.map, "--map")
    if args.chat_template:
        options["chat_template"] = read_text(args.chat_template)
    columns = "Tokenising", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with progress_bar(*columns) as bar, warnings.catch_warnings():
        task = bar.add_task("", total=None)
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        report = build_dataset(
            args.files,
            args.tokenizer,
            args.out,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            **options,
        )
    print_result(args, report, *_lines(report))


def _lines(report: "BuildReport") -> Iterator[str]:
    size = format_size(report.bytes)
    yield f"{report.out}: {report.documents:,} documents, {report.tokens:,} tokens, {size}"
    damaged = f" ({report.shards_damaged:,} found damaged)" if report.shards_damaged else ""
    yield f"Shards: {report.shards_built:,} built{damaged}, {report.shards_reused:,} reused"
    if report.empty:
        yield f"Empty rows left out: {report.empty:,}"
    if report.skipped:
        yield "\n  ".join([f"Bad rows skipped: {report.skipped:,}", *report.first_skipped])

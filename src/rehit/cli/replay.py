"""`rehit replay`: says what the cache would have saved on a request log."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from rehit.cli.common import add_setting_arguments, print_json, progress_bar, settings_from
from rehit.cli.table_options import add_table_arguments
from rehit.core.errors import ConfigError
from rehit.core.eviction.registry import policy_class
from rehit.replay import analysis, tables
from rehit.replay.page import render_page
from rehit.replay.report import Report

_DEFAULTS = analysis.ReplayOptions()
_SECONDS_BETWEEN_LINES = 10  # how often to print progress when there is no terminal for a bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a --record log, a batch file, requests, questions or a trace",
    )
    add(
        "--capacity",
        action="append",
        type=_size,
        metavar="N",
        help="cache size in entries or blocks; repeat for a curve",
    )
    add("--eviction", action="append", metavar="POLICY", help="run only this policy; repeatable")
    add("--html", metavar="OUT", help="also write a page with plots")
    add("--model", default="", metavar="NAME", help="the model for rows without one")
    add_table_arguments(parser)
    add("--date-order", choices=("dmy", "mdy"), help="how to read 01/02/2026 (inferred)")
    add(
        "--semantic-limit",
        type=int,
        default=_DEFAULTS.max_questions,
        metavar="N",
        help=f"questions for the semantic cache; 0 is off ({_DEFAULTS.max_questions})",
    )
    add_setting_arguments(parser, ("semantic", "max_error", "similarity", "embedder", "judge", "projection"))


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args)
    for name in args.eviction or ():
        policy_class(name)
    if args.html:
        _check_output(Path(args.html), args.files)
    options = analysis.ReplayOptions(
        pipeline=settings.pipeline_options(),
        store=settings.store_options(),
        prompt_cache=settings.prompt_cache if settings.prompt_caching == "off" else None,
        semantic=msgspec.structs.replace(settings, semantic=True).semantic_options(),
        capacities=tuple(args.capacity or ()),
        policies=tuple(dict.fromkeys(args.eviction or ())),
        model=args.model,
        encoding=args.encoding,
        chosen_columns=dict(args.column),
        day_first=args.date_order and args.date_order == "dmy",
        skip_bad_rows=args.skip_bad_rows,
        max_questions=0 if args.setting_semantic is False else args.semantic_limit,
    )
    with _progress() as progress:
        report = analysis.replay(args.files, options, progress)
    if args.json:
        print_json(report)
    else:
        _print(report)
    if args.html:
        page = render_page(report, ", ".join(Path(name).name for name in args.files))
        try:
            Path(args.html).write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise ConfigError(f"cannot write {args.html}: {error.strerror}") from None


def _size(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    is_grouped = all(len(group) == 3 for group in text.split(",")[1:])
    if not (digits.isdecimal() and is_grouped and len(digits) < 13 and int(digits) > 0):
        raise argparse.ArgumentTypeError(f"must be a number of entries or blocks, from 1, not {text!r}")
    return int(digits)


def _check_output(path: Path, inputs: list[str]) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: --html takes a file in a folder that exists")
    if any(path.resolve() == Path(name).resolve() for name in inputs):
        raise ConfigError(f"--html would overwrite the input {path}")


@contextmanager
def _progress() -> Iterator[analysis.Progress]:
    console = Console(stderr=True, markup=False, highlight=False)
    label = TextColumn("{task.description}", markup=False)
    tasks: dict[str, TaskID] = {}
    next_line_at = console.get_time() + 2

    def show(stage: str, done: int, total: int) -> None:
        nonlocal next_line_at
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total or None)
        if not console.is_terminal and console.get_time() > next_line_at:
            next_line_at = console.get_time() + _SECONDS_BETWEEN_LINES
            console.print(f"{stage}: {done / total:.0%}" if total else f"{stage}…", soft_wrap=True)

    with progress_bar(label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()) as bars:
        yield show


def _print(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    _print_table(console, f"{report.requests:,} requests, with no size limit", tables.layer_table(report))
    for line in tables.remarks(report):
        console.print(line, soft_wrap=True)
    for layer in report.layers:
        if curves := layer.curves:
            title = f"\n{layer.name}: hit rate by size (ceiling {curves.ceiling:.2%}). {curves.note}"
            _print_table(console, title.rstrip(), tables.curve_table(curves))
            if tables.has_costs(curves):
                title = f"\n{layer.name}: share of cost saved"
                _print_table(console, title, tables.curve_table(curves, of_cost=True))
    if report.causes:
        console.print("\nCauses of misses", style="bold")
        console.print("\n".join(tables.cause_lines(report.causes)), soft_wrap=True)
    console.print("\nRecommended rehit.toml", style="bold")
    console.print(tables.config_text(report.recommended), soft_wrap=True)


def _print_table(console: Console, title: str, source: tables.Table) -> None:
    console.print(title, style="bold", soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, name in enumerate(source.header):
        table.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in source.rows:
        table.add_row(*row)
    console.print(table)
